import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from support import off_policy, parts, small, train
from support.envs import AnySpaces, Walk
from support.games import TakeTurns

import steadyrl as rl
from steadyrl.buffers import replay_size
from steadyrl.core.errors import InputError


def test_a_capacity_that_cannot_fit_is_refused_with_its_size(tmp_path):
    def frames():
        return AnySpaces(Box(0, 255, (4, 84, 84), np.uint8), Discrete(3))

    with pytest.raises(InputError, match=r"algorithm.replay.capacity .* needs 28,26\d\.\d GB when full, and"):
        rl.Trainer(off_policy("dqn", frames, algorithm={"replay": {"capacity": 10**9}}), out=tmp_path)


def test_replay_must_fit_for_all_policies_together(tmp_path, monkeypatch):
    config = off_policy(
        "dqn", TakeTurns, policies={"small": {}, "large": {"algorithm": {"replay": {"capacity": 2000}}}}
    )
    config["policy_map"] = dict(zip(TakeTurns().possible_agents, config["policies"]))
    monkeypatch.setattr(replay_size, "_machine_bytes", lambda: 120_000)  # a row takes between 40 and 60 bytes
    with pytest.raises(InputError, match=r"policies.large.algorithm.replay.capacity .* with the other policies'"):
        rl.Trainer(config, out=tmp_path / "both")
    config["policies"]["small"] = {"algorithm": {"name": "ppo", "minibatch_size": 16}}
    rl.Trainer(config, out=tmp_path / "one").close()


@pytest.mark.parametrize("key", ["minibatch_size", "batch_size"])
def test_batch_norm_on_one_row_is_refused(key, tmp_path):
    settings = {"algorithm": {key: 1}, "model": {"encoder": parts.Noisy}}
    config = small(Walk, **settings) if key == "minibatch_size" else off_policy("dqn", Walk, **settings)
    with pytest.raises(InputError, match=f"algorithm.{key} is 1, but the model has batch norm"):
        train(config, tmp_path)
