"""Replay alone: its memory with a million Pong frames, and the cost of a prioritized batch as it grows."""

import json
import time
from pathlib import Path

import numpy as np
import psutil
from gymnasium.spaces import Box, Discrete

from steadyrl.buffers.replay_feed import ReplayFeed
from steadyrl.buffers.settings import FeedSettings
from steadyrl.core.experience import Rollout
from steadyrl.core.spaces import Spaces
from steadyrl.envs.atari import make_atari
from steadyrl.nets.algorithm import FeedContext
from steadyrl.nets.columns import fetch

BATCH = 256


def filled(spaces, frames, frame_stack, capacity):
    """Returns a function that draws a batch and sets its priorities. The frames are one episode, stored repeatedly."""
    settings = FeedSettings(
        name="dqn", batch_size=BATCH, n_step=3, learning_starts=0, replay={"capacity": capacity, "prioritized": True}
    )
    generator, rows = np.random.default_rng(0), len(frames)
    replay = ReplayFeed(spaces, frame_stack, settings, FeedContext(generator, 1, rows, None))
    live = dict(settings.live_settings()) | {"replay.importance_exponent": 0.4}
    acted, action = np.arange(rows) < rows - 1, {"discrete": np.zeros((rows, 1), int)}
    episode = Rollout(np.zeros(rows, int), acted, ~acted * 1, {"obs": frames}, {}, action, {}, np.zeros(rows))
    for _ in range(capacity // rows):
        list(replay.batches(episode, range(0), live))

    def draw():
        (_,) = map(fetch, replay.batches(None, range(1), live))
        replay.feedback({"finite": [True], "priority": generator.random((1, BATCH))})

    return draw


def pong_gigabytes():
    env = make_atari("PongNoFrameskip-v4")
    frames = np.array([env.reset(seed=0)[0]] + [env.step(step % 6)[0] for step in range(499)])
    before = psutil.Process().memory_info().rss
    draw = filled(Spaces.of(env.observation_space, env.action_space), frames, 4, 1_000_000)
    draw()
    return (psutil.Process().memory_info().rss - before) / 1e9


def microseconds_a_batch(*capacities):
    spaces = Spaces.of(Box(-1, 1, (4,)), Discrete(2))
    draws = [filled(spaces, np.ones((1000, 4), np.float32), 1, capacity) for capacity in capacities]
    rounds = [[_time(draw, 200) for draw in draws] for _ in range(15)]  # in turns, so that a drift falls on both
    return np.median(rounds, 0).tolist()


def _time(function, times):
    began = time.process_time()
    for _ in range(times):
        function()
    return (time.process_time() - began) / times * 1e6


if __name__ == "__main__":
    Path("result.json").write_text(json.dumps([pong_gigabytes(), *microseconds_a_batch(1_000_000, 10_000_000)]))
