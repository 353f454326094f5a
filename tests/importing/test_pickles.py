import collections
import contextlib
import pickle
import random

import numpy as np
import pytest

import steadyrl as rl
from steadyrl.importing import pickles

SHARED = np.arange(6.0).reshape(2, 3)
DATA = {
    "plain": [None, True, 2**70, -1.5, "é", b"\0", (), (1,), (1, 2, 3, 4), {3: {}}],
    "arrays": [SHARED, SHARED, SHARED.T, SHARED[:, ::2], SHARED.astype(">i2"), np.ones((2, 3, 4), bool).swapaxes(0, 1)],
    "scalar": np.float32(0.5),
    "ordered": collections.OrderedDict(b=1, a=2),
}


class Writes:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("protocol", [3, 4, 5])
def test_data_comes_as_it_was_pickled(protocol):
    np.testing.assert_equal(pickles.parse_pickle(pickle.dumps(DATA, protocol)), DATA)


def test_nothing_in_a_checkpoint_is_called(tmp_path):
    content = pickle.dumps({"weights": Writes(tmp_path / "proof"), "objects": np.array([{}])})
    assert pickles.parse_pickle(content)["weights"].args == (str(tmp_path / "proof"), "w")
    (tmp_path / "policy_state.pkl").write_bytes(content)
    with pytest.raises(rl.InputError, match="is damaged"):
        rl.load_policy(tmp_path)
    assert not (tmp_path / "proof").exists()


def test_a_damaged_pickle_is_read_or_refused(tmp_path):
    whole, rng = pickle.dumps(DATA, 5), random.Random(0)
    for _ in range(500):
        content = bytearray(whole)
        content[rng.randrange(len(whole))] = rng.randrange(256)
        (tmp_path / "state.pkl").write_bytes(content)
        with contextlib.suppress(rl.InputError):
            pickles.read_pickle(tmp_path / "state.pkl")


def test_a_pickle_past_a_limit_is_refused(tmp_path, monkeypatch):
    with (tmp_path / "policy_state.pkl").open("wb") as file:
        file.truncate(pickles.MAX_BYTES + 1)
    with pytest.raises(rl.InputError, match="the limit is"):
        rl.load_policy(tmp_path)
    monkeypatch.setattr(pickles, "_MAX_OPCODES", 100)
    with pytest.raises(rl.InputError, match="over 100 parts"):
        pickles.parse_pickle(pickle.dumps(list(range(100))))
