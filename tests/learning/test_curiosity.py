"""Curiosity, against random network distillation written out plainly, and through whole runs."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from support import events, off_policy, outcome, rows, same_bits, small, train

import steadyrl as rl
from steadyrl.core.envs import ONGOING, TERMINATED
from steadyrl.core.experience import Rollout
from steadyrl.learning.curiosity import Curiosity
from steadyrl.nets.numerics import Numerics

CURIOUS = {"curiosity": 1}


def rollout_of(generator):
    """Two slots. The first has an episode's end in it."""
    slot, end = np.repeat([0, 1], [12, 8]), np.full(20, ONGOING)
    end[5] = TERMINATED
    acted = ~np.isin(np.arange(20), [5, 11, 19])
    obs = np.float32(generator.normal(3, [1, 10, 100, 0.1], (20, 4)))
    return Rollout(slot, acted, end, {"obs": obs}, {}, {}, {}, generator.normal(size=20) * acted)


@pytest.mark.parametrize("compiled", [False, True])
def test_the_bonus_is_that_of_a_plain_distillation(tmp_path, monkeypatch, compiled):
    monkeypatch.setattr("steadyrl.learning.curiosity._RECENT_ROWS", 34)  # two rollouts
    with rl.Trainer(small("CartPole-v1"), out=tmp_path) as trainer:
        algorithm = trainer._session.run.learners["default"].algorithm
    curiosity = Curiosity(algorithm, Numerics(compile=compiled, threads=1, device="cpu"), seed=0)
    networks = curiosity._make_novelty().networks
    target, predictor = (
        copy.deepcopy(torch.nn.Sequential(it.dense, it.head)) for it in (networks.target, networks.predictor)
    )
    adam = torch.optim.Adam(predictor.parameters(), 1e-3, eps=1e-5)
    generator, seen, novelties, rewards = np.random.default_rng(0), [], [], []
    earlier, recent = None, 0.0
    for number in range(4):
        rollout = rollout_of(generator)
        rollout.obs["obs"][1, 0] = 50 if number == 3 else 3  # beyond the clip
        obs, repeats = rollout.obs["obs"], [3]
        obs[[3, 8, 14]] = obs[2]  # again in its episode, in the next one, and in another slot
        if earlier is not None:
            obs[[4, 9, 16]] = earlier[[7, 10, 13]]  # an episode goes on from one rollout to the next
            repeats += [4, 16]
        earlier = obs
        before, reached = rollout.reward.copy(), rollout.obs["obs"][1:][rollout.acted[:-1]]
        seen += list(reached)
        inputs = torch.tensor((reached - np.mean(seen, 0)) / np.std(seen, 0)).clamp(-5, 5)
        errors = (predictor(inputs) - target(inputs)).square().mean(-1)
        adam.zero_grad()
        errors.mean().backward()
        adam.step()
        novelty = errors.detach().sqrt().numpy() * ~np.isin(np.flatnonzero(rollout.acted) + 1, repeats)
        recent = (recent + novelty.mean()) / 2 if number else novelty.mean()
        novelties, rewards = [*novelties, *novelty], [*rewards, *before[rollout.acted]]
        wanted = before.copy()
        wanted[rollout.acted] += 0.5 * (novelty - recent) / np.mean(novelties) * np.abs(rewards).mean()

        found = curiosity(rollout, {"curiosity": 0.5, "curiosity_lr": 1e-3, "frozen": False})
        np.testing.assert_allclose(found.reward, wanted, atol=1e-4)
        np.testing.assert_array_equal(rollout.reward, before)
    assert curiosity.why_eager is None


class Television(gym.Env):
    """Pays 0 whatever happens. Action 1 shows a picture that is always new, and action 0 a blank one."""

    observation_space, action_space = spaces.Box(-1, 1, (16,), np.float32), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(16, np.float32), {}

    def step(self, action):
        return np.float32(self.np_random.uniform(-1, 1, 16) * action), 0.0, True, False, {"metrics": {"on": action}}


def test_it_draws_the_agent_to_what_is_new_and_returns_stay_the_env_s(tmp_path):
    train(small(Television, algorithm=CURIOUS | {"lr": 0.02}, stop={"steps": 640}), tmp_path)
    last = rows(tmp_path)[-1]
    assert last["custom"]["on"] > 0.9
    assert last["return_min"] == last["return_max"] == 0 < last["policies"]["default"]["curiosity_bonus"]


def test_it_is_turned_on_mid_run_and_neither_workers_nor_a_resume_change_anything(tmp_path):
    config = off_policy("dqn", "FrozenLake-v1", changes=[{"steps": 64, "set": {"algorithm.curiosity": 1}}])
    train(config, tmp_path / "whole")
    train(config | {"stop": {"steps": 128}}, tmp_path / "parts", workers=2)
    rl.Trainer.resume(tmp_path / "parts", {"stop.steps": 256}, workers=0).run()
    assert outcome(tmp_path / "parts") == outcome(tmp_path / "whole")
    assert ["curiosity_bonus" in row["policies"]["default"] for row in rows(tmp_path / "whole")] == [False] + [True] * 3

    train(config | {"changes": []}, tmp_path / "plain")
    curious, plain = (rl.load_policy(tmp_path / name).state_dict() for name in ("whole", "plain"))
    assert curious.keys() == plain.keys() and not same_bits(curious, plain)


class Assorted(gym.Env):
    """Every kind of observation, and now and then a NaN."""

    action_space = spaces.Discrete(2)
    observation_space = spaces.Dict(
        picture=spaces.Box(0, 255, (10, 10, 3), np.uint8),
        grid=spaces.Box(0, 5, (3, 3), np.int64),
        choice=spaces.Discrete(4),
        bits=spaces.MultiBinary(3),
        time=spaces.Box(1e9, 1e9 + 1, (), np.float64),
        vector=spaces.Box(-1, 1, (2,), np.float32),
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        obs, is_faulty = self.observation_space.sample(), self.np_random.random() < 0.1
        obs["vector"][0] = np.nan if is_faulty else obs["vector"][0]
        return obs, np.inf if is_faulty else 1.0, False, False, {}


@pytest.mark.filterwarnings("ignore")
def test_it_reads_every_kind_of_observation_and_stays_finite(tmp_path):
    config = small(Assorted, algorithm=CURIOUS, observations={"frame_stack": 2}, stop={"steps": 128})
    train(config | {"max_episode_steps": 10}, tmp_path)
    first, second = (row["policies"]["default"] for row in rows(tmp_path))
    assert 0 < second["curiosity_loss"] < first["curiosity_loss"]
    assert second["skipped_updates"] == 0 and 0 < second["curiosity_bonus"] < 1
    assert not events(tmp_path, "eager")


def test_its_learning_rate_alone_is_refused(tmp_path):
    with pytest.raises(rl.InputError, match=r"curiosity_lr would have no effect, since algorithm\.curiosity is 0"):
        train(small("CartPole-v1", algorithm={"curiosity_lr": 1e-4}), tmp_path)
