"""Runs with one known fault each, and healthy runs, in two halves that share no env.

The doctor's thresholds are set on the half `fitted`. The half `held-out` only measures them.
"""

from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from steadyrl import tasks
from steadyrl.core.tree import merged

THREE_NETWORKS = f"{Path(__file__).parents[1] / 'examples' / 'three_networks.py'}:ThreeNetworks"


class BangBang(gym.Env):
    """Pays for pushing as hard as possible in the direction shown, so the best action is always on a bound."""

    observation_space = action_space = gym.spaces.Box(-1, 1, (2,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.show(), {}

    def step(self, action):
        self.steps += 1
        reward = float(self.direction @ action) / 2
        return self.show(), reward, self.steps >= 10, False, {}

    def show(self):
        self.direction = np.sign(self.np_random.random(2) - 0.5).astype(np.float32)
        return self.direction


class Faulty(gym.Wrapper):
    def __init__(self, task, fault=None, reward_factor=1.0, bound=None):
        super().__init__(BangBang() if task == "BangBang" else getattr(tasks, task, lambda: gym.make(task))())
        self.fault, self.reward_factor, self.steps = fault, reward_factor, 0
        self.array = np.zeros(self.observation_space.shape, np.float32)
        if fault == "outliers":
            self.observation_space = gym.spaces.Box(-np.inf, np.inf, self.array.shape, np.float32)
        if fault == "small space":
            self.observation_space = gym.spaces.Box(-0.1, 0.1, self.array.shape, np.float32)
        if bound:
            self.action_space = gym.spaces.Box(-bound, bound, self.action_space.shape, np.float32)

    def reset(self, *, seed=None, options=None):
        self.chance = np.random.default_rng([seed, 1])
        observation, info = self.env.reset(seed=None if self.fault == "ignored seed" else seed)
        return self.show(observation), info

    def step(self, action):
        self.steps += 1
        if self.fault == "reversed controls" and self.steps > 2500:
            action = self.action_space.n - 1 - action if np.ndim(action) == 0 else -action
        observation, reward, *rest = self.env.step(action)
        if self.fault == "nan reward" and self.chance.random() < 0.001:
            reward = np.nan
        return self.show(observation), reward * self.reward_factor, *rest

    def show(self, observation):
        self.array[:] = observation
        if self.fault == "outliers" and self.chance.random() < 0.003:
            self.array *= self.chance.uniform(50, 500) / np.abs(self.array).max()
        if self.fault == "infinite observation" and self.chance.random() < 0.001:
            self.array[1] = np.inf
        return self.array if self.fault == "reused array" else self.array.copy()


# SAC is made small, so that the whole suite takes minutes. The others have their defaults.
_SAC = {"num_envs": 8, "algorithm": {"batch_size": 128, "updates_per_step": 0.25}, "model": {"hidden": [64, 64]}}


def run(task: str, name: str, steps: int = 12_000, seed: int = 0, model=None, env=None, **algorithm: Any) -> dict:
    config = {"env": Faulty, "env_config": {"task": task, **(env or {})}, "seed": seed, "stop": {"steps": steps}}
    config |= {"algorithm": {"name": name, **algorithm}, "model": model or {}}
    return merged(_SAC, config) if name == "sac" else config


def _planted(discrete: str, continuous: str, precise: str) -> dict[str, dict]:
    ramp = [[6000, 0.5], [6100, 1e7]]
    undiscounted = {"gamma": 1, "bootstrap_terminations": True, "tau": 1, "target_sync_every": 0, "lr": 0.003}
    return {
        "dead_parameters": run(continuous, "ppo", 4000, model={"custom": THREE_NETWORKS}),
        "std_collapse": run(continuous, "ppo", model={"initial_log_std": -8}),
        "entropy_frozen": run(discrete, "ppo", 14_000, lr=1e-9),
        "action_saturation": run(
            precise, "sac", 16_000, env={"bound": 0.03}, initial_alpha=0.003, updates_per_step=0.5
        ),
        "entropy_target": run(continuous, "sac", target_entropy=6),
        "observation_outliers": run(continuous, "ppo", 6000, env={"fault": "outliers"}),
        "observation_out_of_space": run(discrete, "ppo", 4000, env={"fault": "small space"}),
        "non_finite": run(discrete, "dqn", 6000, env={"fault": "infinite observation"}),
        "kl_spike": run(continuous, "ppo", lr=0.1, target_kl=None),
        "gradient_explosion": run(discrete, "ppo", value_coef=ramp),
        "value_divergence": run(discrete, "dqn", **undiscounted),
        "no_reward_signal": run(discrete, "ppo", env={"reward_factor": 0.0}),
        "reward_scale": run(discrete, "dqn", 6000, env={"reward_factor": 1e6}),
        "low_update_ratio": run(discrete, "dqn", updates_per_step=0.002),
        "nondeterministic_env": run(discrete, "ppo", 4000, env={"fault": "ignored seed"}),
        "reused_observation": run(continuous, "ppo", 4000, env={"fault": "reused array"}),
    }


def _collapse(task: str) -> dict:
    return run(task, "ppo", 36_000, env={"fault": "reversed controls"}, lr=[[19_000, 5e-4], [20_000, 0]])


PLANTED = {
    "fitted": _planted("CartPole-v1", "Pendulum-v1", "Docking") | {"performance_collapse": _collapse("CartPole-v1")},
    "held-out": _planted("LaneChange", "Spacecraft", "Spacecraft")
    | {
        "non_finite": run("LaneChange", "dqn", 6000, env={"fault": "nan reward"}),
        "no_reward_signal": run("MountainCar-v0", "ppo"),
        "reward_scale": run("Spacecraft", "sac", 8000, env={"reward_factor": 1e-6}),
        "low_update_ratio": run("Spacecraft", "sac", updates_per_step=0.002),
        "performance_collapse": _collapse("Spacecraft"),
    },
}


def _healthy(pairs: list[tuple[str, str]], seeds: range) -> dict[str, dict]:
    return {f"{task}-{name}-{seed}": run(task, name, 20_000, seed) for task, name in pairs for seed in seeds}


HEALTHY = {
    "fitted": _healthy(
        [
            ("CartPole-v1", "ppo"),
            ("CartPole-v1", "dqn"),
            ("Pendulum-v1", "ppo"),
            ("Pendulum-v1", "sac"),
            ("Docking", "sac"),
        ],
        range(1),
    )
    | _healthy([("BangBang", "ppo"), ("BangBang", "sac")], range(1)),
    "held-out": _healthy([("LaneChange", name) for name in ("ppo", "dqn", "sac", "rainbow", "apex")], range(2))
    | _healthy([("Spacecraft", "ppo"), ("Spacecraft", "sac")], range(3))
    | _healthy([("Acrobot-v1", "ppo"), ("Hopper-v5", "ppo")], range(2)),
}
