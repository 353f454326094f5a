import signal

import numpy as np
import pytest

from steadyrl.core.errors import Damaged, InputError, RunError
from steadyrl.core.tree import Segment
from steadyrl.runs.checkpoints import Checkpoints
from steadyrl.runs.state import save_state


def segment(name, value, reads=None):
    def read():
        if reads is not None:
            reads.append(name)
        return {"x": np.full(4, value)}

    return Segment(name, read)


def test_the_newest_are_kept_and_a_second_save_replaces(tmp_path):
    checkpoints = Checkpoints(tmp_path / "c")
    for steps, state in [(9, "a"), (10, "b"), (100, "c"), (100, "d")]:
        checkpoints.save(steps, state, keep=2)
    assert (checkpoints.steps(), checkpoints.latest()) == ([10, 100], (100, "d", []))
    with pytest.raises(InputError, match=r"no checkpoint at step 9.*10, 100"):
        checkpoints.load(9)


def test_a_damaged_checkpoint_is_named_skipped_and_set_aside(tmp_path):
    checkpoints = Checkpoints(tmp_path)
    for steps in (1, 5):
        checkpoints.save(steps, steps, keep=2)
    damaged = max(tmp_path.glob("*/state.json"))
    damaged.write_text("")
    steps, state, (problem,) = checkpoints.latest()
    assert (steps, state) == (1, 1)
    assert str(damaged) in problem
    checkpoints.discard_after(1)
    checkpoints.save(2, 2, keep=1)
    assert checkpoints.steps() == [2]
    max(tmp_path.glob("*/state.json")).unlink()
    with pytest.raises(InputError, match="no usable checkpoint"):
        checkpoints.latest()


def test_a_disk_that_takes_no_more_leaves_earlier_checkpoints_and_no_litter(tmp_path):
    resource = pytest.importorskip("resource")
    checkpoints = Checkpoints(tmp_path)
    checkpoints.save(1, [segment("a", 1)], keep=1)
    before, limits = set(tmp_path.rglob("*")), resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    try:
        for steps in (1, 2):
            with pytest.raises(RunError, match="Free some space"):
                checkpoints.save(steps, [segment("b", 2), np.zeros(2**18)], keep=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert set(tmp_path.rglob("*")) == before
    checkpoints.save(2, [segment("b", 2)], keep=1)
    assert checkpoints.load(2)[0].read()["x"][0] == 2


def test_a_segment_is_written_once_and_deleted_with_its_last_checkpoint(tmp_path):
    reads = []
    for steps, names in enumerate(["ab", "bc", "cd", "de"]):
        checkpoints = Checkpoints(tmp_path)
        if steps:
            checkpoints.latest()
        checkpoints.save(steps, {"replay": [segment(name, ord(name), reads) for name in names]}, keep=2)
    assert reads == list("abcde")
    assert len(list((tmp_path / "segments").iterdir())) == 3
    assert [(part.name, part.read()["x"][0]) for part in checkpoints.load(2)["replay"]] == [("c", 99), ("d", 100)]


def test_a_name_that_recurs_after_going_back_gets_its_new_content(tmp_path):
    checkpoints = Checkpoints(tmp_path)
    checkpoints.save(1, [], keep=3)
    checkpoints.save(2, [segment("a", 1)], keep=3)
    checkpoints.load(1)
    checkpoints.save(3, [segment("a", 2)], keep=3)
    assert [checkpoints.load(steps)[0].read()["x"][0] for steps in (2, 3)] == [1, 2]


def test_two_owners_may_give_their_segments_one_name(tmp_path):
    reads = []
    for steps in (1, 2):
        checkpoints = Checkpoints(tmp_path)
        if steps > 1:
            checkpoints.latest()
        checkpoints.save(steps, {"a": [segment("rows", 1, reads)], "b": [segment("rows", 2, reads)]}, keep=1)
        assert [own[0].read()["x"][0] for own in checkpoints.load(steps).values()] == [1, 2]
    assert len(reads) == 2


def test_a_segment_that_format_1_took_for_another_owners_is_reported_as_lost(tmp_path):
    save_state(tmp_path / "segments" / "one", segment("rows", 1).read())
    save_state(tmp_path / "step-000000000001", {"a": [segment("rows", 1)], "b": [segment("rows", 2)]}, lambda _: "one")
    state = Checkpoints(tmp_path).load(1)
    assert state["a"][0].read()["x"][0] == 1
    with pytest.raises(Damaged, match="another policy's rows"):
        state["b"][0].read()


def test_a_damaged_segment_is_reported_and_written_afresh(tmp_path):
    checkpoints = Checkpoints(tmp_path)
    checkpoints.save(1, segment("a", 1), keep=2)
    next(tmp_path.glob("segments/*/*.safetensors")).write_bytes(b"")
    with pytest.raises(Damaged, match="segments"):
        checkpoints.load(1).read()
    checkpoints.save(2, segment("a", 1), keep=2)
    assert checkpoints.load(2).read()["x"][0] == 1
