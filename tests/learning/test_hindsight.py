"""Relabelled batches against the env's own rules, applied step by step; and the envs that cannot be relabelled."""

import json
from collections import Counter
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import wrappers
from support import events, off_policy, outcome, rows, summary, train
from support.batches import unstacked
from support.goals import Ledge, Ledges

import steadyrl as rl
from steadyrl.core.errors import InputError
from steadyrl.core.tree import merged
from steadyrl.runs.folder import RunFolder

GAMMA, STEPS = 0.5, 768


def config(env=Ledge, name="dqn", replay=None, **settings):
    usual = {"algorithm": {"replay": replay or {}}, "doctor": {"enabled": False}}
    return off_policy(name, env, **merged(usual, settings))


class Drawn:
    """Batches from a run's own feed, once it has played at random, with all that its envs have seen by name."""

    def __init__(self, out, kind=Ledge, env=None, **settings):
        self.seen, self.rules = {}, kind(**(env or {}))
        algorithm = {"gamma": GAMMA, "n_step": 3, "updates_per_step": 0, "epsilon": 1, "batch_size": 300}
        usual = {"algorithm": algorithm, "stop": {"steps": STEPS}, "report_every": STEPS}
        self.settings = config(partial(kind, **(env or {}), log=self.seen.update), **merged(usual, settings))
        with rl.Trainer(self.settings, out=out) as trainer:
            self.seen.clear()
            trainer.train()
            self.learner = trainer._session.run.learners["default"]
            live = dict(self.learner._values) | {"updates_per_step": 3}
            batches = unstacked(self.learner._feed.batches(None, range(STEPS, STEPS + 1), live))
        paths = [path for path in batches[0] if "obs/" in path or path in ("reward", "discount")]
        self.rows = [dict(zip(paths, row)) for batch in batches for row in zip(*(batch[path] for path in paths))]

    def expected(self, start, goal, paid):
        """The n-step return, its discount and its last step, had `goal` been set."""
        total, discount, name = 0.0, 1.0, start
        while name < start + 3 and name + 1 in self.seen and discount:
            name += 1
            reward, terminated = self.rules.outcome(*self.seen[name][:2], goal)
            total, discount = total + discount * paid(reward), discount * GAMMA * (not terminated)
        return total, discount, name


class SayingWhenItEnds(Ledge):
    """Its goal also ends an episode from afar, which no reward shows."""

    def outcome(self, place, move, goal):
        reward, terminated = super().outcome(place, move, goal)
        return reward, terminated or abs(place - goal) == 4

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return bool(abs(achieved_goal[0] - desired_goal[0]) in (0, 4))


class OneAtATime(Ledge):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return -float(achieved_goal[0] != desired_goal[0]) if np.ndim(achieved_goal) == 1 else np.zeros(len(info))


def doubled_and_raised(reward):
    return 2 * reward + 1


CASES = {
    "success terminates": {},
    "success goes on": {"env": {"ends": False}},
    "dense": {"env": {"dense": True}},
    "compute_terminated": {"kind": SayingWhenItEnds},
    "no batches": {"kind": OneAtATime},
    "wrapped round, with priorities": {"replay": {"capacity": 300, "prioritized": True}},
    "any goal of the episode": {"replay": {"capacity": 300, "hindsight_strategy": "episode"}},
    "final goals": {"replay": {"hindsight_strategy": "final"}},
    "cost of actions": {"env": {"cost": 0.25}, "replay": {"hindsight_extra_reward": True}},
    "wrapper and scale": {
        "wrappers": [partial(wrappers.TransformReward, func=doubled_and_raised)],
        "algorithm": {"reward_scale": 0.25, "reward_clip": 2},
        "paid": lambda reward: max(-2, doubled_and_raised(reward) / 4),
    },
}


@pytest.mark.parametrize("case", CASES)
def test_a_relabelled_transition_is_what_the_env_would_have_given_for_that_goal(case, tmp_path):
    settings = dict(CASES[case])
    paid = settings.pop("paid", float)
    drawn, strategy = Drawn(tmp_path, **settings), settings.get("replay", {}).get("hindsight_strategy", "future")
    offsets, ends = [], Counter()
    for row in drawn.rows:
        start, (goal, source) = int(row["obs/observation"][1]), row["obs/desired_goal"].astype(int)
        assert row["next_obs/desired_goal"].tolist() == [goal, source]
        assert goal == (drawn.seen[source][0] if source else drawn.seen[start][2])
        total, discount, last = drawn.expected(start, goal, paid)
        assert (row["reward"], row["discount"]) == pytest.approx((total, discount))
        assert row["next_obs/observation"][1] == row["next_obs/achieved_goal"][1] == last
        if source:
            assert source // 16 == start // 16
            assert strategy != "final" or source + 1 not in drawn.seen
            offsets.append(source - start)
            ends[discount] += 1
    assert len(offsets) / len(drawn.rows) == pytest.approx(0.8, abs=0.05)
    assert min(offsets) < 0 if strategy == "episode" else min(offsets) == 1
    assert max(offsets) > 6
    assert {0, GAMMA**3} <= ends.keys()


def test_future_goals_are_drawn_evenly_and_fill_a_stack_from_the_episodes_start(tmp_path):
    drawn, shares = Drawn(tmp_path, observations={"frame_stack": 3}, replay={"hindsight_share": 1}), []
    for row in drawn.rows:
        start, source = int(row["obs/observation"][-1, 1]), row["obs/desired_goal"][-1, 1]
        for side in ("obs", "next_obs"):
            is_frame = row[f"{side}/observation"][:, 1] > 0
            assert row[f"{side}/desired_goal"][:, 1].tolist() == (source * is_frame).tolist()
        later = sum(start + step in drawn.seen for step in range(1, 16 - start % 16))
        shares.append((source - start - 0.5) / later)
    assert np.mean(shares) == pytest.approx(0.5, abs=0.03)


def test_the_goals_normaliser_covers_the_goals_that_replace_it(tmp_path):
    """The real goals' second number is always 0, so their own statistics would clip every other."""
    drawn = Drawn(tmp_path, observations={"normalize": True})
    goals = np.array([row["obs/desired_goal"] for row in drawn.rows])
    features = drawn.learner.observations({"desired_goal": torch.tensor(goals)})["desired_goal"].numpy()
    assert abs(features).max() < 5
    assert np.corrcoef(features[:, 1], goals[:, 1])[0, 1] > 0.999


class Rounded(Ledge):
    """It judges by digits that the observation lacks, so a step at the edge of the goal can seem to be in it."""

    def compute_reward(self, achieved_goal, desired_goal, info):
        return (abs(achieved_goal[..., 0] - desired_goal[..., 0]) <= 1) - 1.0

    def reaches(self, place, goal):
        return abs(place - goal) <= 1 - 1e-9


def test_a_step_that_rounding_decides_is_no_mismatch_and_does_not_hide_that_success_terminates(tmp_path):
    drawn = Drawn(tmp_path, Rounded, algorithm={"n_step": 1})
    reached = [row for row in drawn.rows if row["next_obs/achieved_goal"][0] == row["obs/desired_goal"][0]]
    assert {row["discount"] for row in reached} == {0}


@pytest.mark.parametrize(("name", "env"), [("sac", {"continuous": True}), ("apex", {"dense": True})])
def test_it_is_on_by_default_and_neither_a_stop_nor_a_worker_changes_the_result(name, env, tmp_path):
    settings = config(name=name, env_config=env, replay={"capacity": 150})
    train(settings, tmp_path / "whole")
    train(merged(settings, {"stop": {"steps": 192}}), tmp_path / "cut")
    rl.Trainer.resume(tmp_path / "cut", {"stop.steps": 256}, workers=int(name == "apex")).run()
    train(merged(settings, {"algorithm": {"replay": {"hindsight": False}}}), tmp_path / "off")
    assert outcome(tmp_path / "whole") == outcome(tmp_path / "cut")
    assert summary(tmp_path / "whole")["policies"] != summary(tmp_path / "off")["policies"]
    assert 0 < max(row["success_rate"] for row in rows(tmp_path / "whole")) < 1


def test_each_of_several_policies_has_its_own_setting(tmp_path):
    policies = {"left": {}, "right": {"algorithm": {"replay": {"hindsight": False}}}}
    train(config(Ledges, policies=policies, stop={"steps": 64}), tmp_path)
    assert [it["message"].split(" gives")[0] for it in events(tmp_path, "hindsight")] == ["Hindsight replay for left"]


def test_a_run_from_before_the_setting_goes_on_without_it_until_it_is_asked_for(tmp_path):
    train(config(replay={"hindsight": False}), whole := tmp_path / "whole")
    train(config(replay={"hindsight": False}, stop={"steps": 128}), run := tmp_path / "stored")
    folder = RunFolder.open(run, write=True)
    folder.config_path.write_text(folder.config_path.read_text().replace("    hindsight: false\n", ""))
    state = folder.checkpoints.load(128)
    state["setup"]["config"] = state["setup"]["config"].replace('"hindsight": false, ', "")
    folder.checkpoints.save(128, state, keep=2)
    folder.close()
    assert "hindsight" not in folder.config_path.read_text() + json.dumps(state["setup"]["config"])
    rl.Trainer.resume(run, {"stop.steps": 256}).run()
    assert outcome(run) == outcome(whole)
    assert not events(run, "config_changed")
    rl.Trainer.resume(run, {"stop.steps": 320, "algorithm.replay.hindsight": True}).run()
    assert events(run, "hindsight")
    assert summary(run)["exact"]


class Scaling(gymnasium.Wrapper):
    """Until the first success, its rewards are the env's."""

    def step(self, action):
        obs, reward, *rest = self.env.step(action)
        return obs, reward + 10 * (reward == 0), *rest


class Shifting(gymnasium.ObservationWrapper):
    def observation(self, obs):
        return {key: 2 * value for key, value in obs.items()}


class Leaking(gymnasium.ObservationWrapper):
    def observation(self, obs):
        return obs | {"observation": obs["desired_goal"] - obs["achieved_goal"]}


class NeedingInfo(Ledge):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return info["is_success"] - 1.0


class IgnoringTheGoal(Ledge):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return super().compute_reward(achieved_goal, np.array([self.goal]), info)


class Hardware(Ledge):
    replayable = False


def vector():
    return gymnasium.vector.SyncVectorEnv([Ledge] * 4)


UNFIT = {
    "paid .* where compute_reward gives .*hindsight_extra_reward": {"env_config": {"cost": 0.25}},
    "a wrapper changes the reward .* algorithm.reward_scale": {"wrappers": [Scaling]},
    "a wrapper changes the goals": {"wrappers": [Shifting]},
    "changes the goals, .* frame_stack": {"wrappers": [{"FrameStackObservation": {"stack_size": 2}}]},
    "key observation also shows the goal": {"wrappers": [Leaking]},
    "mix the difference": {"wrappers": [{"ClipReward": {"min_reward": -50, "max_reward": 50}}]},
    "with an empty info(.|\n)*KeyError": {"env": NeedingInfo},
    "not from the env's own goal": {"env": IgnoringTheGoal},
    "A vector env": {"env": vector},
    "the stored memory has seen the real goal": {"model": {"memory": "gru"}},
}


@pytest.mark.parametrize("why", UNFIT)
def test_where_it_would_be_wrong_it_is_off_by_default_and_refused_if_asked_for(why, tmp_path):
    with pytest.warns(RuntimeWarning, match=f"Hindsight replay is off: .*{why}"):
        rl.Trainer(config(**UNFIT[why]), out=tmp_path / "auto").close()
    assert rl.Config(tmp_path / "auto" / "config.yaml").algorithm.replay.hindsight is False
    with pytest.raises(InputError, match=f"algorithm.replay.hindsight cannot be used.*{why}"):
        rl.Trainer(config(**UNFIT[why], replay={"hindsight": True}), out=tmp_path / "asked")


@pytest.mark.parametrize(
    ("settings", "why"),
    [
        ({"env": "CartPole-v1", "replay": {"hindsight": True}}, "no Dict with the keys"),
        ({"env_config": {"cost": 1}, "replay": {"hindsight_share": 0.5}}, "cannot be used"),
        ({"replay": {"hindsight": False, "hindsight_share": 0.5}}, "would have no effect"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused(settings, why, tmp_path):
    with pytest.raises(InputError, match=why):
        rl.Trainer(config(**settings), out=tmp_path)


def test_hardware_gets_one_more_env_only_if_asked(tmp_path):
    with pytest.warns(RuntimeWarning, match="not replayable"):
        rl.Trainer(config(Hardware), out=tmp_path / "auto").close()
    rl.Trainer(config(Hardware, replay={"hindsight": True}), out=tmp_path / "asked").close()
    assert "80%" in events(tmp_path / "asked", "hindsight")[0]["message"]


class PayingFarGoals(Ledge):
    def outcome(self, place, move, goal):
        reward, terminated = super().outcome(place, move, goal)
        return reward + 3 * (place == goal and self.steps > 6), terminated


def test_a_bonus_that_shows_only_later_ends_the_run_and_it_resumes_without_hindsight(tmp_path):
    with pytest.raises(InputError, match=r"resume with it set to false.* paid 3 where compute_reward gives 0"):
        train(config(PayingFarGoals, algorithm={"epsilon": 1}, stop={"steps": 4096}), tmp_path)
    failed_at = summary(tmp_path)["steps"]
    overrides = {"algorithm.replay.hindsight": False, "stop.steps": failed_at + 64, "env": PayingFarGoals}
    rl.Trainer.resume(tmp_path, overrides).run()
    assert events(tmp_path, "resume")[0]["steps"] == failed_at
