import json
import os
import stat

import numpy as np
import pytest

from steadyrl.core.errors import Damaged, InputError, RunError
from steadyrl.runs.files import strict_json, write_atomically
from steadyrl.runs.state import load_state, save_state


def test_plain_values_come_back_exactly(tmp_path):
    state = {
        "numbers": [0, -(7**300), 0.1 + 0.2, -0.0, 5e-324, float("nan"), -float("inf"), True, None],
        "scalars": [np.float32(0.1), np.float64(2), np.uint64(2**64 - 1), np.bool_(True)],
        "text": ["", "é\ud800", b"", b"\0\xff"],
        "dict": {"array": {}, "a.b": b"1", "a": {"b": b"2"}},
        "generator": np.random.PCG64(0).state,
    }
    save_state(tmp_path / "s", state | {"tuple": (1,)})
    assert repr(load_state(tmp_path / "s")) == repr(state | {"tuple": [1]})


@pytest.mark.parametrize("dtype", ["?", "u1", "i2", "u8", "f2", "f4", "f8", ">f4", "c16", "longdouble"])
def test_arrays_of_any_layout_come_back_equal_and_writable(tmp_path, dtype):
    whole = np.arange(12).reshape(3, 4).astype(dtype)
    arrays = [whole, whole.T, whole[::-1, ::2], whole[:0], whole[1, 1, ...], np.broadcast_to(whole[0, 1], (2, 2))]
    save_state(tmp_path / "s", arrays)
    for loaded, array in zip(load_state(tmp_path / "s"), arrays, strict=True):
        np.testing.assert_array_equal(loaded, array, strict=True)
        assert loaded.flags.writeable


@pytest.mark.parametrize("value", [object(), {1: 2}, np.array([None]), {3}])
def test_anything_else_is_refused_by_path_and_the_old_state_stays(tmp_path, value):
    save_state(tmp_path / "s", 1)
    with pytest.raises(RunError, match=r"state\.envs\.1 cannot be saved"):
        save_state(tmp_path / "s", {"envs": [0, value]})
    assert load_state(tmp_path / "s") == 1


@pytest.mark.parametrize("pattern", ["*.json", "*.safetensors"])
@pytest.mark.parametrize("harm", ["flip", "cut", "delete"])
def test_damage_is_named(tmp_path, pattern, harm):
    save_state(tmp_path / "s", [np.full(3, 55, np.uint8), 777777])
    (path,) = (tmp_path / "s").glob(pattern)
    content = path.read_bytes()
    path.write_bytes(content.replace(b"777", b"776") if harm == "flip" else content[:20])
    if harm == "delete":
        path.unlink()
    with pytest.raises(Damaged, match=path.name):
        load_state(tmp_path / "s")


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "state.json").write_text('{"format_version": 2}')
    with pytest.raises(InputError, match=r"version 2.*upgrade"):
        load_state(tmp_path)


def test_the_folder_is_whole_around_every_step_of_a_replacement(tmp_path, monkeypatch):
    save_state(tmp_path / "s", b"old")
    seen = []

    def observed(call):
        def observe(*args, **options):
            seen.append(load_state(tmp_path / "s"))
            return call(*args, **options)

        return observe

    for name in ("replace", "rename", "unlink", "fsync"):
        monkeypatch.setattr(os, name, observed(getattr(os, name)))
    save_state(tmp_path / "s", b"new")
    assert set(seen) == {b"old", b"new"}
    assert seen == sorted(seen, reverse=True)
    assert len(list(tmp_path.rglob("*"))) == 3


def test_a_written_file_has_ordinary_permissions(tmp_path):
    write_atomically(tmp_path / "a", "é")
    (tmp_path / "b").write_text("")
    assert (tmp_path / "a").read_bytes() == "é".encode()
    assert stat.S_IMODE((tmp_path / "a").stat().st_mode) == stat.S_IMODE((tmp_path / "b").stat().st_mode)


def test_strict_json_has_null_for_what_is_not_finite():
    value = {"a": (np.float32("nan"), float("inf"), np.int64(3), np.array([1.5, -np.inf]))}
    assert json.loads(strict_json(value)) == {"a": [None, None, 3, [1.5, None]]}
