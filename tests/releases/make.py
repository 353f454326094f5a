"""Makes the stored runs of a release. Run it once, with that release installed: python make.py FOLDER.

The runs record where `parts.py` lay, so run a copy of this folder from a place that says nothing about you.
"""

import json
import sys
from pathlib import Path

import numpy as np
import safetensors.numpy

import steadyrl as rl
from steadyrl import tune

PARTS = Path(__file__).with_name("parts.py")
COMMON = {
    "num_envs": 2,
    "collect_steps": 32,
    "report_every": 32,
    "stop": {"steps": 96},
    "checkpoint": {"keep": 1},
    "numerics": {"compile": False, "threads": 1},
}
PPO = {"name": "ppo", "minibatch_size": 16, "epochs": 2}
REPLAY = {"batch_size": 8, "learning_starts": 32, "updates_per_step": 0.125, "replay": {"capacity": 128}}
TINY, CONV = {"hidden": [4]}, {"hidden": [4], "conv": [[2, 3, 2]]}
RUNS = {
    "ppo-memory": {
        "env": "CartPole-v1",
        "algorithm": PPO | {"kl_penalty": 0.2},
        "model": TINY | {"memory": "lstm", "memory_size": 4, "sequence_length": 4},
        "changes": [{"steps": 32, "set": {"algorithm.lr": 0.002}}],
    },
    "sac-compiled": {
        "env": "Pendulum-v1",
        "algorithm": REPLAY | {"name": "sac"},
        "model": TINY,
        "numerics": {"compile": True, "threads": 1},
    },
    "dqn-prioritized": {
        "env": f"{PARTS}:Dot",
        "algorithm": REPLAY | {"name": "dqn", "replay": {"capacity": 128, "prioritized": True}},
        "model": CONV,
        "observations": {"frame_stack": 2},
    },
    "apex-lagged": {"env": "CartPole-v1", "policy_lag": 1, "algorithm": REPLAY | {"name": "apex"}, "model": TINY},
    "self-play": {
        "env": "steadyrl.tasks:FiveInARow",
        "env_config": {"size": 5},
        "self_play": {"pool": 2, "every": 32},
        "algorithm": PPO,
        "model": TINY,
    },
    "evaluation-callbacks": {
        "env": f"{PARTS}:Tally",
        "env_config": {"length": 7},
        "evaluation": {"every": 32, "episodes": 2},
        "callbacks": [f"{PARTS}:Reports"],
        "algorithm": PPO,
        "model": TINY,
    },
    "assorted-built-in": {
        "env": f"{PARTS}:Assorted",
        "algorithm": PPO,
        "model": CONV,
        "observations": {"treatments": [{"key": "clock", "log": 1.0}]},
    },
    "assorted-own-encoder": {
        "env": f"{PARTS}:Assorted",
        "algorithm": PPO,
        "model": TINY | {"encoder": f"{PARTS}:Flat"},
        "observations": {"normalize": True},
    },
}


def record_answers(run):
    """What the policy makes of some observations, for later releases to match."""
    policy = rl.load_policy(run)
    policy.observation_space.seed(0)
    arrays, answers = {}, []
    for index in range(3):
        obs = policy.observation_space.sample()
        mask = None if not policy._spaces.masked else np.arange(policy.action_space.n) != index
        value, action = policy.value(obs, mask), policy.act(obs, mask)
        named = obs if isinstance(obs, dict) else {"": obs}
        arrays |= {f"{index}/{key}": np.array(it) for key, it in named.items()}
        parts = action if isinstance(action, dict) else {"": action}
        action = [[key, np.asarray(it).tolist()] for key, it in parts.items()]
        answers.append({"mask": None if mask is None else mask.tolist(), "value": value, "action": action})
    return arrays, answers


def main(folder):
    observations, answers = {}, {}
    for name, config in RUNS.items():
        rl.Trainer(COMMON | config, out=folder / name).run()
        arrays, answers[name] = record_answers(folder / name)
        observations |= {f"{name}/{key}": array for key, array in arrays.items()}
    safetensors.numpy.save_file(observations, folder / "observations.safetensors")
    (folder / "answers.json").write_text(json.dumps(answers))

    from parts import objective

    tune.run(objective, config={"x": tune.uniform(0, 2)}, num_samples=2, metric="score", out=folder / "function-study")
    space = {"env": "CartPole-v1", "model": TINY, "algorithm": PPO | {"lr": {"loguniform": [1e-4, 1e-2]}}}
    config = folder / "study.yaml"
    config.write_text(json.dumps(COMMON | space | {"tune": {"metric": "episodes", "num_samples": 1}}))
    tune.run(str(config), out=folder / "config-study")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
