"""However an env gives its mask, no illegal action is taken, in training or afterwards."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from support import off_policy, small, train

import steadyrl as rl


class Levers(gym.Env):
    """Its actions are not in alphabetical order, and it reads them by position."""

    action_space = Dict([("speed", Discrete(3)), ("gear", Discrete(2))])

    def __init__(self, form):
        self.form = form
        masks = {"action_mask": Dict(speed=MultiBinary(3), gear=MultiBinary(2))} if form == "observation" else {}
        self.observation_space = Dict({"clock": Box(0, 1, (1,))} | masks)
        if form == "method":
            self.action_masks = lambda: np.concatenate(list(self.legal.values()))

    def show(self):
        self.legal = {
            key: np.eye(it.n, dtype=np.int8)[self.np_random.integers(it.n)] for key, it in self.action_space.items()
        }
        pieces = tuple(self.legal.values())
        forms = {"dict": self.legal, "tuple": pieces, "joined": np.concatenate(pieces)}
        observation = {"clock": np.float32([0.5])} | ({"action_mask": self.legal} if self.form == "observation" else {})
        return observation, {"action_mask": forms[self.form]} if self.form in forms else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.show()

    def step(self, action):
        speed, gear = action.values()
        reward = float(self.legal["speed"][speed] and self.legal["gear"][gear])
        observation, info = self.show()
        return observation, reward, True, False, info


@pytest.mark.parametrize("form", ["dict", "tuple", "joined", "observation", "method"])
def test_every_form_of_mask_is_honoured(tmp_path, form):
    assert train(small(Levers, env_config={"form": form}, stop={"steps": 64}), tmp_path)["return_mean"] == 1
    policy, env = rl.load_policy(tmp_path), Levers(form)
    for seed in range(8):
        observation, info = env.reset(seed=seed)
        mask = env.action_masks() if form == "method" else info.get("action_mask")
        assert env.step(policy.act(observation, mask))[1] == 1


class Doors(gym.Env):
    observation_space, action_space = Box(0, 1, (1,)), Discrete(2)

    def __init__(self, at_reset=(1, 0), at_step=(1, 0)):
        self.infos = [{} if it is None else {"action_mask": np.array(it)} for it in (at_reset, at_step)]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.float32([0]), self.infos[0]

    def step(self, action):
        return np.float32([1]), float(action), bool(self.np_random.random() < 0.2), False, self.infos[1]


def test_a_masked_policy_does_nothing_without_its_mask(tmp_path):
    train(off_policy("dqn", Doors, stop={"steps": 64}), tmp_path)
    policy = rl.load_policy(tmp_path)
    for call in (lambda: policy.act([0]), lambda: policy.act_batch([[0]]), lambda: policy.value([0])):
        with pytest.raises(rl.InputError, match="trained with an action mask"):
            call()
    assert policy.act_batch([[0], [0]], [[0, 1], [1, 0]])[0].tolist() == [1, 0]


@pytest.mark.parametrize("missing", ["at_reset", "at_step"])
def test_a_mask_that_comes_and_goes_must_be_declared_optional(tmp_path, missing):
    config = small(Doors, env_config={missing: None}, stop={"steps": 64})
    with pytest.raises(rl.InputError, match=r"spaces\.action_mask"):
        train(config, tmp_path / "undeclared")
    assert train(config | {"spaces": {"action_mask": "optional"}}, tmp_path / "declared")["return_mean"] > 0


def test_a_mask_that_is_added_to_logits_is_not_read_backwards(tmp_path):
    with pytest.raises(rl.InputError, match="holds -inf"):
        train(small(Doors, env_config={"at_reset": [0, float("-inf")]}), tmp_path)
