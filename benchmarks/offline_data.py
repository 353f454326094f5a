"""Records episodes of mixed quality: python benchmarks/offline_data.py halfcheetah

Snapshots of one run of a recipe each play some episodes, drawing their actions as in training. It writes
NAME-mixed.npz, with D4RL's arrays. The offline recipes learn from the two small sets, offline.py from the third.
"""

import argparse
import tempfile

import gymnasium
import numpy as np

import steadyrl as rl

SEED = 100
SETS = {  # the recipe, the steps of its snapshots, and the episodes of each
    "cartpole": ("ppo-cartpole", (2048, 4096, 8192, 12_288, 30_720), 8),
    "pendulum": ("sac-pendulum", (2048, 4096, 6144, 8192, 12_288), 10),
    "halfcheetah": ("ppo-halfcheetah", (40_960, 102_400, 163_840, 266_240, 409_600), 40),
}


def episodes(policy: rl.Policy, env: str, count: int, seed: int) -> dict[str, np.ndarray]:
    """The first episode of each of so many envs, one after another."""
    envs, playing = gymnasium.make_vec(env, count, "sync"), np.ones(count, bool)
    obs, steps = envs.reset(seed=seed)[0], []
    while playing.any():
        action = policy.act_batch(obs, sample=True)[0]
        after, reward, terminated, truncated, _ = envs.step(action)
        steps.append((playing, obs, action, after, reward, terminated, truncated))
        obs, playing = after, playing & ~terminated & ~truncated
    kept, *columns = (np.concatenate(np.stack(column, 1)) for column in zip(*steps))
    names = "observations", "actions", "next_observations", "rewards", "terminals", "timeouts"
    return {
        name: it[kept].astype(np.float32 if it.dtype == np.float64 else it.dtype) for name, it in zip(names, columns)
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name", choices=SETS)
    name, parts = parser.parse_args().name, []
    recipe, snapshots, count = SETS[name]
    config = rl.Config(recipe, {"seed": SEED, "report_every": 2048})
    with tempfile.TemporaryDirectory() as run, rl.Trainer(config, out=run) as trainer:
        for steps in snapshots:
            while trainer.train()["steps"] < steps:
                pass
            trainer.save()
            parts.append(episodes(rl.load_policy(run, seed=SEED), config.env, count, steps))
            print(f"After {steps:,} steps: mean return {parts[-1]['rewards'].sum() / count:,.0f}", flush=True)
    np.savez_compressed(f"{name}-mixed.npz", **{key: np.concatenate([it[key] for it in parts]) for key in parts[0]})


if __name__ == "__main__":
    main()
