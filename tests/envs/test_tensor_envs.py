"""Envs that are pure PyTorch functions, and the rollouts that are compiled from them."""

import random
import time

import gymnasium
import numpy as np
import pytest
import torch
from scipy import stats
from support import events, off_policy, outcome, small, train
from support.tensor_envs import Corridor, Drift, KeptCanvas, TensorCorridor

import steadyrl as rl
from steadyrl.core.envs import TERMINATED, TRUNCATED
from steadyrl.learning.learner import Learner
from steadyrl.nets.program import Program
from steadyrl.tasks import TensorCartPole

COMPILED = {"numerics": {"compile": True}}
RAGGED = {"num_envs": 5, "collect_steps": 48, "report_every": 48, "stop": {"steps": 192}}  # they end within ticks


def split_mix(seed, n):
    """The nth number of SplitMix64, as its authors' C has it."""
    z = (seed + n * 0x9E3779B97F4A7C15) % 2**64
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB % 2**64
    return z ^ (z >> 31)


def test_noise_is_split_mix():
    assert split_mix(1234567, 1) == 6457827717110365317  # the published first number
    noise = rl.Noise(torch.tensor([7, 2**40]), step=3)
    found = torch.cat([noise.uniform(2), noise.uniform(1)], 1)
    numbers = [[split_mix(split_mix(0, seed), 3 * 2**32 + n) for n in (1, 2, 3)] for seed in (7, 2**40)]
    assert found.tolist() == [[(it >> 40) / 2**24 for it in row] for row in numbers]


def test_noise_has_its_distributions_and_is_independent():
    first, second = (rl.Noise(torch.arange(20_000), step) for step in (1, 2))
    uniform, normal, whole = first.uniform(low=2, high=5), first.normal(2), first.integers(low=-1, high=4)
    assert stats.kstest(uniform, "uniform", (2, 3)).pvalue > 0.001
    assert stats.kstest(normal.ravel(), "norm").pvalue > 0.001
    assert whole.unique().tolist() == [-1, 0, 1, 2, 3] and stats.chisquare((whole + 1).bincount()).pvalue > 0.001
    correlations = np.corrcoef([uniform, uniform.roll(1), *normal.T, whole, second.uniform()])
    assert abs(correlations - np.eye(6)).max() < 0.03


class Tally:
    def on_episode_end(self, env, episode):
        return {"mix": episode.steps * episode.env_index + episode.number + episode.info["metrics"].get("none", 0)}


@pytest.mark.parametrize(
    "config",
    [
        small(None, **RAGGED, **COMPILED, observations={"frame_stack": 2}, callbacks=[Tally], policy_lag=1),
        small(None, **RAGGED, model={"memory": "gru", "sequence_length": 4}, max_episode_steps=5),
        off_policy("dqn", None, **RAGGED | {"collect_steps": 3}, evaluation={"every": 96, "episodes": 3}),
    ],
    ids=["frames", "memory", "dqn"],
)
def test_a_run_equals_one_on_the_same_game_in_gymnasium(config, tmp_path):
    train(config | {"env": Corridor}, tmp_path / "gymnasium")
    train(config | {"env": TensorCorridor}, tmp_path / "tensor")
    assert outcome(tmp_path / "tensor") == outcome(tmp_path / "gymnasium")
    assert "last.place" in outcome(tmp_path / "tensor")["rows"][-1]["custom"]


def test_an_env_whose_memory_is_not_the_hosts_gives_the_same_run(tmp_path):
    for name, device in ("host", "cpu"), ("apart", "cpu:0"):
        train(small(TensorCorridor, **RAGGED, env_config={"device": device}), tmp_path / name)
    assert outcome(tmp_path / "apart") == outcome(tmp_path / "host")


def test_a_compiled_rollout_is_one_native_call_of_gymnasiums_transitions(tmp_path, monkeypatch):
    rollouts, calls, repeat = [], [], Program.repeat
    monkeypatch.setattr(Learner, "learn", lambda self, rollout, steps, live: (self.use(live), rollouts.append(rollout)))
    monkeypatch.setattr(Program, "repeat", lambda self, *given: (calls.append(self), repeat(self, *given))[1])
    config = small(TensorCartPole, **COMPILED, collect_steps=256, report_every=256, max_episode_steps=25)
    with rl.Trainer(config | {"stop": {"steps": 512}}, out=tmp_path) as trainer:
        trainer.train()
        calls.clear()
        trainer.train()
    (program,), rollout, theirs = calls, rollouts[-1], gymnasium.make("CartPole-v1").unwrapped
    assert program.is_native
    assert rollout.acted.sum() == 256 and {TERMINATED, TRUNCATED} < set(rollout.end)
    obs = rollout.obs["obs"]
    for row in rollout.acted.nonzero()[0]:
        theirs.state, theirs.steps_beyond_terminated = obs[row], None
        expected, reward, terminated, _, _ = theirs.step(rollout.action["discrete"].item(row))
        np.testing.assert_allclose(obs[row + 1], expected, atol=1e-6)
        assert (rollout.reward[row], rollout.end[row + 1] == TERMINATED) == (reward, terminated)
    starts = obs[1:][(rollout.end[:-1] != 0) & (rollout.slot[1:] == rollout.slot[:-1])]
    assert abs(starts).max() <= 0.05 and len(np.unique(starts)) == starts.size > 16


def test_workers_and_a_resume_change_no_bit(tmp_path):
    """A wide network has small tiles, here of 16 rows, which the workers' borders cut."""
    config = small(Drift, **COMPILED, num_envs=21, collect_steps=100, report_every=100, model={"hidden": [200, 200]})
    config |= {"algorithm": {"minibatch_size": 100, "epochs": 1}}
    train(config | {"stop": {"steps": 600}}, tmp_path / "whole")
    train(config | {"stop": {"steps": 300}}, run := tmp_path / "resumed", workers=2)
    rl.Trainer.resume(run, {"stop.steps": 600}, workers=0).run()
    assert outcome(run) == outcome(tmp_path / "whole") and outcome(run)["exact"]
    assert not events(run, "eager")


def test_its_policy_is_evaluated_and_filmed_and_scores_alike_in_gymnasium(tmp_path):
    imageio_ffmpeg = pytest.importorskip("imageio_ffmpeg")
    train(small(KeptCanvas, stop={"steps": 64}), tmp_path)
    length = rl.evaluate(tmp_path, episodes=1, video=tmp_path / "pole.mp4")["length_mean"]
    assert imageio_ffmpeg.count_frames_and_secs(tmp_path / "pole.mp4")[0] == length + 1
    policy, env, lengths = rl.load_policy(tmp_path), gymnasium.make("CartPole-v1"), []
    for seed in range(40):
        (obs, _), ended, length = env.reset(seed=seed), False, 0
        while not ended:
            obs, _, terminated, truncated, _ = env.step(policy.act(obs))
            ended, length = terminated or truncated, length + 1
        lengths.append(length)
    ours = rl.evaluate(tmp_path, episodes=40)
    assert ours["return_mean"] == pytest.approx(np.mean(lengths), abs=np.std(lengths))


def spoilt(**methods):
    return type("Spoilt", (Drift,), methods)


def stepping(change):
    return spoilt(step=lambda self, *given: change(self, *Drift.step(self, *given)))


def counting(self, state, reward, ended):
    self.calls = getattr(self, "calls", 0) + 1
    return state, reward, ended


def gusty(self, state, action, noise):
    return Drift.step(self, state + noise.normal(2) if state[0, 0] > 0 else state, action, noise)


REFUSED = {
    "draws from torch.*noise.uniform": stepping(lambda _, s, r, t: (s + torch.randn_like(s), r, t)),
    "draws from random": stepping(lambda _, s, r, t: (s, r + random.random(), t)),
    "must not change, but env.calls does": stepping(counting),
    "must not change, but env.wind does": stepping(lambda self, s, r, t: (s + self.wind.mul_(0.9), r, t)),
    "gives another reward for the same arguments": stepping(lambda _, s, r, t: (s, r + time.time_ns() % 999_983, t)),
    "rows that depend on each other, as its reward": stepping(lambda _, s, r, t: (s, r - r.mean(), t)),
    "more noise in some calls of step": spoilt(step=gusty),
    r"reward as a torch.float32 tensor of shape \[46, 1\]": stepping(lambda _, s, r, t: (s, r[:, None], t)),
    "reward as a float in step": stepping(lambda _, s, r, t: (s, 1.0, t)),
    "terminated as a torch.float32 .* Give torch.bool": stepping(lambda _, s, r, t: (s, r, t.float())),
    "its result as a tuple of 5": stepping(lambda _, s, r, t: (s, r, t, t, {})),
    "info as a dict of score.*metrics": stepping(lambda _, s, r, t: (s, r, t, {"score": r})),
    "Give torch.float32, as reset does": stepping(lambda _, s, r, t: (s.double(), r, t)),
    r"has state\['x'\] after step": stepping(lambda _, s, r, t: ({"x": s}, r, t)),
    "state as a ndarray in reset": spoilt(reset=lambda self, noise: np.zeros((noise.rows, 2))),
    r"shape \[2\] in reset": spoilt(reset=lambda self, noise: torch.zeros(2)),
    r"the observation as .* Give a tensor of shape \[46, 2\]": spoilt(observe=lambda self, state: state[:, :1]),
    "observation as a torch.int64 .* Give torch.uint8": spoilt(
        observation_space=gymnasium.spaces.Box(0, 255, (2,), np.uint8), observe=lambda self, state: state.long() + 256
    ),
    r"shape \(-1, 1\).*name the bounds": spoilt(reset=lambda self, noise: noise.uniform(-1, 1)),
    r"shape \(\(2,\),\).*one row's sizes": spoilt(reset=lambda self, noise: noise.normal((2,))),
    "Give numbers or tensors": spoilt(reset=lambda self, noise: noise.uniform(2, high=[1, 2])),
    "whole numbers as bounds": spoilt(reset=lambda self, noise: noise.integers(2, high=torch.ones(2))),
    "high above low": spoilt(reset=lambda self, noise: noise.integers(2, low=3, high=1)),
    "max_episode_steps of 0.5": spoilt(max_episode_steps=0.5),
    "no action_space": spoilt(action_space=None),
    "Derive it from steadyrl.TensorEnv": type("Plain", (), dict(vars(Drift))),
    "has no step": spoilt(step=rl.TensorEnv.step),
}


@pytest.mark.parametrize("message", REFUSED)
def test_an_impure_or_ill_shaped_env_is_refused_before_anything_is_written(message, tmp_path):
    with pytest.raises(rl.InputError, match=message):
        rl.Trainer(small(REFUSED[message]), out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_an_if_on_a_tensor_is_shown_with_its_remedy(tmp_path):
    with pytest.raises(rl.RunError, match=r"(?s)r - 1 if t else r.*Write torch\.where"):
        rl.Trainer(small(stepping(lambda _, s, r, t: (s, r - 1 if t else r, t))), out=tmp_path)


def test_an_operator_that_fails_late_in_a_compiled_rollout_is_reported(tmp_path):
    class Countdown(Drift):
        max_episode_steps = np.int64(30)

        def reset(self, noise):
            return torch.full((noise.rows, 2), 12.0)

        def step(self, state, action, noise):
            return state - 1, 5 // state[:, 0].long(), state[:, 0] < -5

    with pytest.raises(rl.RunError, match=r"ZeroDivisionError\. Set numerics\.compile to false"):
        train(small(Countdown, **COMPILED), tmp_path)


def test_what_cannot_apply_to_a_tensor_env_is_refused(tmp_path):
    with pytest.raises(rl.InputError, match="cannot go round a tensor env"):
        rl.Trainer(small(Drift, wrappers=["ClipAction"]), out=tmp_path / "wrapped")
    made = []
    with rl.Trainer(small(lambda: made.append(Drift()) or made[-1]), out=tmp_path / "changed") as trainer:
        trainer.train()
        made[-1].wind = torch.zeros(2)
        with pytest.raises(rl.InputError, match=r"must not change, but env\.wind does"):
            trainer.train()


def test_an_observation_that_leaves_its_space_later_is_refused(tmp_path):
    class Clock(rl.TensorEnv):
        observation_space, action_space = gymnasium.spaces.Discrete(20), gymnasium.spaces.Discrete(2)

        def reset(self, noise):
            return noise.integers(high=1)

        def step(self, state, action, noise):
            return state + 1, action, state > 30

    with pytest.raises(rl.InputError, match="it holds 20, which is outside that space"):
        train(small(Clock), tmp_path)


def test_several_policies_take_turns_at_it_as_at_any_env(tmp_path):
    config = small(None, **RAGGED, policies={"a": {}, "b": {}}, policy_map=lambda agent, episode: "ab"[episode % 2])
    train(config | {"env": Corridor}, tmp_path / "gymnasium")
    train(config | {"env": TensorCorridor, "stop": {"steps": 96}}, run := tmp_path / "tensor")
    train(config | {"env": TensorCorridor}, run, resume=True)
    assert outcome(run) == outcome(tmp_path / "gymnasium")


def test_an_env_that_cannot_be_compiled_runs_eagerly_and_the_run_says_where(tmp_path):
    env = stepping(lambda _, s, r, t: (s, torch.where(t, r - 1, r) if t.any() else r, t))
    train(small(env, **COMPILED, stop={"steps": 64}, changes=[{"steps": 0, "set": {"frozen": True}}]), tmp_path)
    (event,) = events(tmp_path, "eager")
    assert "test_tensor_envs.py" in event["message"] and "torch.where" in event["message"]
