"""`algorithm.random_shift`, against padding and cropping in NumPy."""

import itertools

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from support import events, off_policy, outcome, rows, train
from support.iterations import train_once

import steadyrl as rl
from steadyrl.core.tree import merged, nest
from steadyrl.nets.observations import SHIFT

PICTURE = (12, 9, 3)
MODEL = {"conv": [[4, 3, 2]]}
MEMORY = {"memory": "gru", "memory_size": 4, "sequence_length": 4, "burn_in": 2}


class Static(gymnasium.Env):
    observation_space = spaces.Dict(picture=spaces.Box(0, 255, PICTURE, np.uint8), speed=spaces.Box(0, 1, (2,)))

    def __init__(self, is_discrete=True):
        self.action_space = spaces.Discrete(2) if is_discrete else spaces.Box(-1, 1, (1,))

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action):
        picture, speed = self.np_random.integers(256, size=PICTURE, dtype=np.uint8), self.np_random.random(2, "f")
        return {"picture": picture, "speed": speed}, float(speed[0]), bool(speed[1] < 0.1), False, {}


def config_of(name="dqn", **settings):
    own = {"model": MODEL, "algorithm": {"random_shift": 2, "updates_per_step": 1 / 4}}
    own |= {"env_config": {"is_discrete": name in ("dqn", "iqn")}, "stop": {"steps": 128}}
    return merged(off_policy(name, Static, **own), settings)


def drawn(config, out):
    """The learner after an iteration, and that iteration's batches as [update, row, ...]."""
    with rl.Trainer(config, out=out) as trainer:
        learner, batches = train_once(trainer)
    return learner, nest({path: torch.tensor(it) for path, it in batches[-1].items()})


def test_normalised_frames_are_padded_with_their_edge_and_cropped_together(tmp_path):
    learner, batches = drawn(config_of(observations={"frame_stack": 2, "normalize": True}), tmp_path)
    observe = learner.algorithm.observe
    for name in ("obs", "next_obs"):
        raw = {key: it.flatten(0, 1) for key, it in batches[name].items()}
        shifted, plain = observe(raw), observe({key: raw[key] for key in ("picture", "speed")})
        assert shifted.keys() == plain.keys() and torch.equal(shifted["speed"], plain["speed"])
        for ours, image, (y, x) in zip(shifted["picture"], plain["picture"], raw[SHIFT].tolist()):
            padded = np.pad(image, ((0, 0), (2, 2), (2, 2)), "edge")
            np.testing.assert_array_equal(ours, padded[:, 2 + y : 14 + y, 2 + x : 11 + x])
    both = torch.cat([batches[name][SHIFT] for name in ("obs", "next_obs")]).flatten(0, 1)
    assert set(map(tuple, both.tolist())) == set(itertools.product(range(-2, 3), repeat=2))
    assert not torch.equal(batches["obs"][SHIFT], batches["next_obs"][SHIFT])


def test_a_sequence_moves_as_one(tmp_path):
    _, batches = drawn(config_of(model=MEMORY), tmp_path)
    shifts = batches["window"][SHIFT].unflatten(1, (-1, batches["times"]["obs"].shape[-1]))  # [update, time, sequence]
    assert (shifts == shifts[:, :1]).all() and (shifts != shifts[:, :, :1]).any()


@pytest.mark.parametrize(("name", "model"), [("iqn", {}), ("sac", {}), ("td7", {}), ("td3", MEMORY)])
def test_it_changes_what_is_learned(name, model, tmp_path):
    learner, batches = drawn(config_of(name, model=model), tmp_path)
    algorithm = learner.algorithm
    batch = torch.utils._pytree.tree_map(lambda it: it[0], batches)
    still = batch | {key: it | {SHIFT: 0 * it[SHIFT]} for key, it in batch.items() if type(it) is dict and SHIFT in it}
    first, live = algorithm.stages()[0], learner._update._live
    losses = [first.loss(algorithm.unroll(it), it.get("noise", {}), live).total for it in (batch, batch, still)]
    assert losses[0] == losses[1] != losses[2]


def test_it_is_compiled_in_shards_and_resumes_exactly(tmp_path):
    config = config_of(numerics={"compile": True, "shards": 2})
    train(config, tmp_path / "whole")
    train(config | {"stop": {"steps": 64}}, tmp_path / "halves")
    train(config, tmp_path / "halves", resume=True)
    assert outcome(tmp_path / "halves") == outcome(tmp_path / "whole") and not events(tmp_path / "whole", "eager")


def test_stored_data_is_shifted_for_training_but_not_for_validation(tmp_path):
    generator, steps = np.random.default_rng(0), np.arange(400)
    pictures = generator.integers(256, size=(400, *PICTURE), dtype=np.uint8)
    np.savez(tmp_path / "data.npz", obs=pictures, action=steps % 2, reward=0.0 * steps, terminated=steps % 10 == 9)
    found = []
    for shift in (None, 2):
        config = {"data": {"path": tmp_path / "data.npz", "validation": 0.25}, "model": MODEL, "stop": {"steps": 8}}
        config |= {"algorithm": {"name": "bc", "lr": 0, "random_shift": shift}, "numerics": {"compile": False}}
        train(config, out := tmp_path / f"shift-{shift}")
        found.append(rows(out)[-1]["policies"]["default"])
    assert found[0]["validation_loss"] == found[1]["validation_loss"]
    assert found[0]["policy_loss"] != found[1]["policy_loss"]


def test_it_is_refused_without_images(tmp_path):
    with pytest.raises(rl.InputError, match=r"random_shift would have no effect.*no image"):
        train(off_policy("dqn", "CartPole-v1", algorithm={"random_shift": 2}), tmp_path)
