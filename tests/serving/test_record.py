"""`steadyrl record` writes what the env did, and Minari itself reads it."""

import gymnasium as gym
import minari
import numpy as np
import pytest
from gymnasium import spaces
from support import small, train
from support.commands import call
from support.crowds import RockPaperScissors

import steadyrl as rl


class Notes(gym.Env):
    """Shows the latest action, forbids it next, and ends after 3 steps."""

    observation_space = spaces.Dict(
        {"last": spaces.Discrete(3, start=5), "word": spaces.Text(4), "picture": spaces.Box(0, 255, (36, 36, 3), "u1")}
    )
    action_space = spaces.Discrete(3, start=5)

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return self._see(5)

    def step(self, action):
        self.steps += 1
        obs, info = self._see(action)
        return obs, float(action), self.steps == 3, False, info

    def _see(self, action):
        obs = {"last": action, "word": "a" * (self.steps + 1), "picture": PICTURE}
        return obs, {"action_mask": np.arange(5, 8) != action}


PICTURE = np.random.default_rng(0).integers(0, 256, (36, 36, 3), np.uint8)


@pytest.fixture(scope="module")
def pendulum(tmp_path_factory):
    train(small("Pendulum-v1", stop={"steps": 64}, num_envs=2), run := tmp_path_factory.mktemp("pendulum"))
    return run


def test_the_env_does_again_what_was_recorded(pendulum, tmp_path, monkeypatch):
    """Three episodes of 200 steps for each env cross the border between two rollouts."""
    done = call("record", pendulum, "--episodes", 6, "--sample", "--out", tmp_path / "mine" / "swing-v0")
    assert "6 episodes" in done.stdout and "1,200 steps" in done.stdout, done.stderr
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "mine"))
    dataset = minari.load_dataset("swing-v0")
    env = dataset.recover_environment().unwrapped
    assert (dataset.total_episodes, dataset.total_steps) == (6, 1200)
    for episode in dataset.iterate_episodes():
        assert episode.truncations.nonzero()[0].tolist() == [199] and not episode.terminations.any()
        for (x, y, speed), action, reward, after in zip(
            episode.observations, episode.actions, episode.rewards, episode.observations[1:]
        ):
            env.state = np.array([np.arctan2(y, x), speed])
            assert np.allclose(np.hstack(env.step(action)[:2]), [*after, reward], atol=1e-4)


def test_nested_observations_and_masks_are_stored_without_loss(tmp_path):
    train(small(Notes, stop={"steps": 64}), tmp_path / "run")
    done = rl.record(tmp_path / "run", tmp_path / "set", {"env": Notes, "evaluation.sample": True}, episodes=5)
    episodes = list(minari.MinariDataset(tmp_path / "set" / "data").iterate_episodes())
    assert done == {"episodes": 5, "steps": 15, "return_mean": np.mean([it.rewards.sum() for it in episodes])}
    for episode in episodes:
        obs = episode.observations
        assert obs["last"][1:].tolist() == episode.actions.tolist() == episode.rewards.tolist()
        assert obs["word"] == ["a", "aa", "aaa", "aaaa"] and (obs["picture"] == PICTURE).all()
        assert (episode.infos["action_mask"] == (np.arange(5, 8) != obs["last"][:, None]))[:-1].all()
        assert episode.terminations.tolist() == [False, False, True]


def test_a_set_is_added_to_only_when_asked_and_with_new_episodes(pendulum, tmp_path):
    arguments = "record", pendulum, "max_episode_steps=3", "--episodes", 2, "--out"
    assert call(*arguments, tmp_path / "set").returncode == 0
    assert "--append" in call(*arguments, tmp_path / "set").stderr
    assert "is no Minari data set" in call(*arguments, tmp_path, "--append").stderr
    assert call(*arguments, tmp_path / "set", "--append").returncode == 0
    starts = {it.observations[0].tobytes() for it in minari.MinariDataset(tmp_path / "set" / "data")}
    assert len(starts) == 4 and [it.name for it in tmp_path.iterdir()] == ["set"]


def test_each_agent_of_the_chosen_policy_gives_an_episode(tmp_path):
    train(small(RockPaperScissors, policies={"left": {}, "right": {}}, stop={"steps": 64}), run := tmp_path / "run")
    asked = {"env": RockPaperScissors, "evaluation.sample": True}
    with pytest.raises(rl.InputError, match="several policies"):
        rl.record(run, tmp_path / "set", asked)
    left, right = (rl.record(run, tmp_path / it, asked, episodes=7, policy=it) for it in ("left", "right"))
    assert left["episodes"] == right["episodes"] == 7 and left["return_mean"] == -right["return_mean"]
