"""Stable-Baselines3, and SBX, which has the same interface over JAX."""

import importlib
from contextlib import closing, contextmanager

import stable_baselines3
import torch
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack

THEIR_NAMES = {
    "lr": "learning_rate",
    "gamma": "gamma",
    "gae_lambda": "gae_lambda",
    "epochs": "n_epochs",
    "minibatch_size": "batch_size",
    "batch_size": "batch_size",
    "clip": "clip_range",
    "entropy_coef": "ent_coef",
    "value_coef": "vf_coef",
    "grad_clip": "max_grad_norm",
    "target_kl": "target_kl",
    "n_step": "n_steps",
    "learning_starts": "learning_starts",
    "tau": "tau",
    "target_sync_every": "target_update_interval",
}


@contextmanager
def start(work, which, threads, workers):
    torch.set_num_threads(threads)
    library = importlib.import_module("sbx") if which == "sbx" else stable_baselines3
    with closing(_envs(work, workers)) as envs:
        policy = "CnnPolicy" if work.kind == "atari" else "MlpPolicy"
        algorithm = getattr(library, work.algorithm["name"].upper())
        settings = _settings(work, which)
        model = algorithm(policy, envs, policy_kwargs=_network(work, which), seed=0, device="cpu", **settings)
        model.set_logger(Logger(None, []))

        def train_chunk():
            model.learn(max(work.collect_steps, 128), reset_num_timesteps=False)
            return model.num_timesteps, _count_updates(model, which)

        yield train_chunk, lambda: _count_parameters(model.policy, which)


def _envs(work, workers):
    """With workers, each env gets a process: the library has no other way."""
    options = {"n_envs": work.num_envs, "seed": 0}
    if workers:  # forked, or each would spend seconds on importing torch
        options |= {"vec_env_cls": SubprocVecEnv, "vec_env_kwargs": {"start_method": "fork"}}
    if work.kind == "atari":
        return VecFrameStack(make_atari_env(f"ale_py:{work.env}", **options), 4)
    return make_vec_env(work.env, **options)


def _settings(work, which):
    ours, steps_per_env = work.algorithm, work.collect_steps // work.num_envs
    settings = {THEIR_NAMES[key]: value for key, value in ours.items() if key in THEIR_NAMES}
    if ours["name"] == "ppo":
        return settings | {"n_steps": steps_per_env}
    if ours["name"] == "dqn":  # as for most of a run; a random action skips the network
        settings |= {"exploration_initial_eps": 0.05, "exploration_final_eps": 0.05}
        if which == "sbx":
            del settings["max_grad_norm"]  # it cannot clip
    return settings | {
        "buffer_size": ours["replay"]["capacity"],
        "train_freq": steps_per_env,
        "gradient_steps": round(ours["updates_per_step"] * work.collect_steps),
    }


def _network(work, which):
    if work.kind == "atari":
        return {}
    if which == "sbx":
        activation = getattr(importlib.import_module("flax.linen"), work.model["activation"])
    else:
        activation = {"tanh": torch.nn.Tanh, "relu": torch.nn.ReLU}[work.model["activation"]]
    return {"net_arch": work.model["hidden"], "activation_fn": activation}


def _count_updates(model, which):
    """As the optimiser counts them."""
    policy = model.policy
    if which == "sbx":
        return int((policy.actor_state if hasattr(policy, "actor_state") else policy.qf_state).step)
    states = getattr(policy, "actor", policy).optimizer.state.values()
    return int(next(iter(states), {"step": 0})["step"])


def _count_parameters(policy, which):
    if which == "sb3":
        return sum(tensor.numel() for name, tensor in policy.named_parameters() if "target" not in name)
    trees = [state.params for name, state in vars(policy).items() if name.endswith("_state")]
    return sum(leaf.size for leaf in importlib.import_module("jax").tree.leaves(trees))
