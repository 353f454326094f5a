import gymnasium
import numpy as np
import pytest

from steadyrl.core.errors import SettingError
from steadyrl.envs.atari import _Resizer, make_atari
from steadyrl.runs.state import load_state, save_state

pytest.importorskip("ale_py")
cv2 = pytest.importorskip("cv2")

ACTIONS = np.random.default_rng(0).integers(4, size=150).tolist()


def play(env, actions):
    return [env.step(action)[:4] for action in actions]


@pytest.mark.parametrize("env_id", ["ALE/Pong-v5", "PongNoFrameskip-v4"])
def test_frames_and_rewards_are_those_of_gymnasiums_preprocessing(env_id):
    ours = make_atari(env_id, frame_size=42, noop_max=0, fire_to_start=False, repeat_action_probability=0)
    raw = gymnasium.make("PongNoFrameskip-v4")
    theirs = gymnasium.wrappers.AtariPreprocessing(raw, noop_max=0, screen_size=42)
    assert ours.reset(seed=0)[0] in ours.observation_space
    theirs.reset(seed=0)
    play(raw, [0, 0])
    steps = play(ours, ACTIONS)
    np.testing.assert_equal(steps, play(theirs, ACTIONS))
    assert any(step[1] for step in steps)


@pytest.mark.parametrize("height", [210, 214, 230, 250])
def test_resizing_what_has_changed_equals_resizing_the_whole_screen(height):
    generator = np.random.default_rng(0)
    for size in range(8, 161):
        resize, screen, frames, expected = _Resizer((height, 160), size), np.zeros((height, 160), np.uint8), [], []
        for rows in (0, height, 1, 0, 20):
            screen[generator.choice(height, rows, replace=False)] = generator.integers(256, size=(rows, 160))
            frames.append(resize(screen.copy()))
            expected.append(cv2.resize(screen, (size, size), interpolation=cv2.INTER_AREA))
        assert np.array_equal(frames, expected), size


def test_a_seed_repeats_a_sticky_game_whatever_was_played_before():
    env, games = make_atari("ALE/Pong-v5"), []
    for seed in (1, 2, 1):
        games.append(np.array([env.reset(seed=seed)[0]] + [step[0] for step in play(env, ACTIONS[:60])]))
    assert (games[0] == games[2]).all() and (games[0] != games[1]).any()


def test_the_id_decides_whether_actions_stick():
    def ends(env_id):
        env = make_atari(env_id, noop_max=0)
        return {(env.reset(seed=seed), play(env, ACTIONS[:40]))[1][-1][0].tobytes() for seed in range(4)}

    assert len(ends("PongNoFrameskip-v4")) == 1 < len(ends("ALE/Pong-v5"))


def test_a_saved_state_goes_on_in_another_env(tmp_path):
    env, other = make_atari("ALE/Breakout-v5"), make_atari("ALE/Breakout-v5")
    env.reset(seed=1)
    other.reset(seed=2)
    play(env, ACTIONS[:50])
    save_state(tmp_path / "state", env.get_state())
    other.set_state(load_state(tmp_path / "state"))
    np.testing.assert_equal(play(other, ACTIONS[50:]), play(env, ACTIONS[50:]))


def test_an_episode_is_a_whole_game_with_unclipped_rewards():
    env = make_atari("ALE/MsPacman-v5", frame_size=8)
    env.reset(seed=0)
    rewards, lives, terminated = [], set(), False
    while not terminated:
        _, reward, terminated, _, _ = env.step(ACTIONS[len(rewards) % len(ACTIONS)])
        rewards.append(reward)
        lives.add(env._ale.lives())
    assert lives >= {3, 2, 1} and max(rewards) >= 10


def test_a_game_that_waits_for_fire_goes_on_after_each_life():
    env = make_atari("BreakoutNoFrameskip-v4", frame_size=8)
    env.reset(seed=0)
    assert any(env.step(0)[2] for _ in range(1000))


@pytest.mark.parametrize(
    "config",
    [{"frame_size": 0}, {"frame_size": "84"}, {"frame_skip": 2.5}, {"repeat_action_probability": 2}, {"mode": 9}],
)
def test_a_bad_setting_is_named(config):
    with pytest.raises(SettingError, match=f"env_config.{next(iter(config))} is"):
        make_atari("ALE/Pong-v5", **config)
