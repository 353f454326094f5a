"""RLlib's PPO, with its extra work (the KL penalty, value clipping, a learnt standard deviation head) turned off."""

import math
import pkgutil
from contextlib import contextmanager

import gymnasium
import ray
import torch
import tree
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.env.wrappers.pettingzoo_env import ParallelPettingZooEnv
from ray.tune.registry import register_env


@contextmanager
def start(work, which, threads, workers):
    ray.init(address="local", include_dashboard=False, num_cpus=workers + 1, object_store_memory=2**28)
    try:
        algorithm = _config(work, workers).build_algo()
        torch.set_num_threads(threads)
        yield (
            lambda: int(algorithm.train()["env_runners"]["num_env_steps_sampled_lifetime"]),
            lambda: sum(array.size for array in tree.flatten(algorithm.learner_group.get_weights())),
        )
    finally:
        ray.shutdown()


def _config(work, workers):
    ours = work.algorithm
    config = PPOConfig().debugging(seed=0).fault_tolerance(restart_failed_env_runners=False)
    config.env_runners(num_env_runners=workers, num_envs_per_env_runner=work.num_envs // max(workers, 1))
    config.training(
        train_batch_size_per_learner=work.collect_steps,
        minibatch_size=ours["minibatch_size"],
        num_epochs=ours["epochs"],
        lr=ours["lr"],
        gamma=ours["gamma"],
        lambda_=ours["gae_lambda"],
        clip_param=ours["clip"],
        entropy_coeff=ours["entropy_coef"],
        vf_loss_coeff=ours["value_coef"],
        grad_clip=ours["grad_clip"],
        use_kl_loss=False,
        vf_clip_param=math.inf,
    )
    if work.kind == "pettingzoo":
        factory = pkgutil.resolve_name(work.env)
        register_env("work", lambda _: ParallelPettingZooEnv(factory()))
        config.environment("work").multi_agent(policies={"shared"}, policy_mapping_fn=lambda *_, **__: "shared")
        is_continuous = False
    else:
        config.environment(work.env)
        is_continuous = isinstance(gymnasium.make(work.env).action_space, gymnasium.spaces.Box)
    model = DefaultModelConfig(
        fcnet_hiddens=work.model["hidden"],
        fcnet_activation=work.model["activation"],
        vf_share_layers=False,
        free_log_std=is_continuous,
    )
    return config.rl_module(model_config=model)
