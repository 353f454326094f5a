"""Does fitted Q evaluation rank five policies in their true order, and come near their discounted returns?

For each seed, one run gives five policies of rising quality. Their sampled episodes make one mixed data set, from
which each policy is judged. The truth is the mean discounted return of that policy's own episodes in the env.

    python benchmarks/fitted_q.py [--seeds 11 12 13] [fqe.KEY=VALUE ...]
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import gymnasium as gym
import numpy as np

import steadyrl as rl
from steadyrl.core.documents import parse_overrides

ENV, GAMMA, STORED_EPISODES, TRUE_EPISODES = "Pendulum-v1", 0.99, 50, 400
# A policy is kept when its true discounted return first passes the next level, and is a gap better than the last.
LEVELS, GAP = (-np.inf, -480, -380, -280, -180), 30


def true_return(policy, episodes, seed):
    """Gymnasium's pendulum steps a whole array of states at once."""
    env, starts, returns = gym.make(ENV).unwrapped, [], np.zeros(episodes)
    for episode in range(episodes):
        env.reset(seed=seed + episode)
        starts.append(env.state)
    env.state = np.transpose(starts)
    obs = env._get_obs()
    for step in range(gym.spec(ENV).max_episode_steps):
        obs, rewards, *_ = env.step(policy.act_batch(obs.T)[0].T)
        returns += GAMMA**step * rewards
    return returns.mean(), returns.std() / episodes**0.5


def five_policies(seed, folder):
    steps, latest = [], -np.inf
    config = {"env": ENV, "seed": seed, "algorithm": "sac", "report_every": 100}
    config |= {"stop": {"steps": 50_000}, "checkpoint": {"keep": 1000}, "model": {"hidden": [64, 64]}}
    with rl.Trainer(config, out=folder / "run") as trainer:
        while len(steps) < 5:
            if trainer.train()["steps"] < 1000:
                continue
            trainer.save()
            score, _ = true_return(rl.load_policy(trainer.out), 20, 0)
            if score > max(LEVELS[len(steps)], min(latest, LEVELS[-1]) + GAP):
                steps, latest = [*steps, trainer.steps], score
    for step in steps:
        asked = {"evaluation.sample": True, "evaluation.seed": seed}
        rl.record(folder / "run", folder / "set", asked, episodes=STORED_EPISODES, checkpoint=step, append=True)
    return {step: true_return(rl.load_policy(folder / "run", None, step), TRUE_EPISODES, 1000) for step in steps}


def measure(seed, folder, overrides):
    if not (known := folder / "truth.json").exists():
        known.write_text(json.dumps(five_policies(seed, folder)))
    truths, estimates = [], []
    print(f"\n{ENV}, seed {seed}\n{'step':>7}{'true':>16}{'estimate':>10}{'error':>7}{'interval':>18}{'outside':>9}")
    for step, (truth, error) in json.loads(known.read_text()).items():
        started, asked = time.process_time(), {"fqe.gamma": GAMMA, "evaluation.seed": seed, **overrides}
        found = rl.evaluate_on_data(folder / "run", folder / "set", asked, checkpoint=step)
        estimate, (low, high) = found["discounted_return"], found["interval"]
        figures = (
            f"{truth:>9.1f} ± {error:<4.1f}{estimate:>10.1f}{abs(estimate / truth - 1):>7.1%}{low:>9.1f}{high:>9.1f}"
        )
        print(f"{step:>7}{figures}{found['outside_share']:>9.1%}  {time.process_time() - started:.0f} s", flush=True)
        truths.append(truth)
        estimates.append(estimate)
    is_ranked = (np.argsort(truths) == np.argsort(estimates)).all()
    print(f"true order: {is_ranked}; largest error: {np.abs(np.divide(estimates, truths) - 1).max():.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--seeds", type=int, nargs="+", default=[11, 12, 13])
    parser.add_argument("--keep", type=Path, help="A folder in which the policies and the data are kept, and reused.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for seed in arguments.seeds:
            folder = Path(arguments.keep or scratch, f"{ENV}-{seed}")
            measure(seed, folder, parse_overrides(arguments.overrides))
