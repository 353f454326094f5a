"""Stable-Baselines3 with RL Zoo's CartPole settings, stopped as steadyrl is: zoo_cartpole.py RETURN SEED."""

import json
import statistics
import sys
from pathlib import Path

from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

WINDOW = 20

if __name__ == "__main__":
    solved, seed = map(int, sys.argv[1:])
    model = PPO(
        "MlpPolicy",
        make_vec_env("CartPole-v1", 8, seed=seed),
        n_steps=32,
        batch_size=256,
        n_epochs=20,
        gamma=0.98,
        gae_lambda=0.8,
        learning_rate=lambda remaining: 1e-3 * remaining,
        clip_range=lambda remaining: 0.2 * remaining,
        stats_window_size=WINDOW,
        seed=seed,
        device="cpu",
    )

    def return_mean():
        episodes = model.ep_info_buffer
        return statistics.fmean(episode["r"] for episode in episodes) if len(episodes) == WINDOW else 0.0

    model.learn(100_000, callback=lambda *_: return_mean() < solved)
    model.save("run/model")
    Path("run/summary.json").write_text(json.dumps({"return_mean": return_mean(), "steps": model.num_timesteps}))
