"""RLlib, with its extra work (PPO's KL penalty, value clipping and standard deviation head; priorities) turned off."""

import math
import pkgutil
from contextlib import contextmanager

import gymnasium
import ray
import torch
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.env.wrappers.atari_wrappers import wrap_atari_for_new_api_stack
from ray.rllib.env.wrappers.pettingzoo_env import ParallelPettingZooEnv
from ray.tune.registry import register_env


@contextmanager
def start(work, which, threads, workers):
    ray.init(address="local", include_dashboard=False, num_cpus=workers + 1, object_store_memory=2**28)
    try:
        algorithm = _config(work, workers).build_algo()
        torch.set_num_threads(threads)
        optimizers = list(algorithm.learner_group._learner._named_optimizers.values())

        def train_chunk():
            steps = algorithm.train()["env_runners"]["num_env_steps_sampled_lifetime"]
            return int(steps), int(next(iter(optimizers[0].state.values()), {"step": 0})["step"])

        trained = {it for optimizer in optimizers for group in optimizer.param_groups for it in group["params"]}
        yield train_chunk, lambda: sum(it.numel() for it in trained)
    finally:
        ray.shutdown()


def _config(work, workers):
    ours = work.algorithm
    config = {"ppo": _ppo, "dqn": _dqn}[ours["name"]](work)
    config.training(gamma=ours["gamma"], grad_clip=ours.get("grad_clip"))
    config.debugging(seed=0).fault_tolerance(restart_failed_env_runners=False)
    config.env_runners(num_env_runners=workers, num_envs_per_env_runner=work.num_envs // max(workers, 1))
    if work.kind == "pettingzoo":
        factory = pkgutil.resolve_name(work.env)
        register_env("work", lambda _: ParallelPettingZooEnv(factory()))
        return config.environment("work").multi_agent(policies={"shared"}, policy_mapping_fn=lambda *_, **__: "shared")
    if work.kind == "atari":
        name = f"ale_py:{work.env}"
        register_env("work", lambda _: wrap_atari_for_new_api_stack(gymnasium.make(name), dim=84, framestack=4))
        return config.environment("work")
    return config.environment(work.env)


def _ppo(work):
    ours, hidden, activation = work.algorithm, work.model["hidden"], work.model["activation"]
    if work.kind == "atari":  # the dense layer is a convolution over the whole of the last 7×7 map
        filters = [[*layer, "valid"] for layer in [*work.model["conv"], [*hidden, 7, 1]]]
        model = DefaultModelConfig(conv_filters=filters, conv_activation=activation, vf_share_layers=True)
    else:
        is_box = work.kind == "gymnasium" and isinstance(gymnasium.make(work.env).action_space, gymnasium.spaces.Box)
        model = DefaultModelConfig(
            fcnet_hiddens=hidden, fcnet_activation=activation, vf_share_layers=False, free_log_std=is_box
        )
    return (
        PPOConfig()
        .rl_module(model_config=model)
        .training(
            train_batch_size_per_learner=work.collect_steps,
            minibatch_size=ours["minibatch_size"],
            num_epochs=ours["epochs"],
            lr=ours["lr"],
            lambda_=ours["gae_lambda"],
            clip_param=ours["clip"],
            entropy_coeff=ours["entropy_coef"],
            vf_loss_coeff=ours["value_coef"],
            use_kl_loss=False,
            vf_clip_param=math.inf,
        )
    )


def _dqn(work):
    """It makes one update after each collection, as the work does."""
    ours = work.algorithm
    model = DefaultModelConfig(fcnet_hiddens=work.model["hidden"], fcnet_activation=work.model["activation"])
    config = DQNConfig().rl_module(model_config=model)
    config.env_runners(rollout_fragment_length=work.collect_steps // work.num_envs)
    config.reporting(min_time_s_per_iteration=0, min_sample_timesteps_per_iteration=64)
    return config.training(
        lr=ours["lr"],
        double_q=ours["double"],
        dueling=ours["dueling"],
        epsilon=ours["epsilon"],
        target_network_update_freq=ours["target_sync_every"],
        train_batch_size_per_learner=ours["batch_size"],
        num_steps_sampled_before_learning_starts=ours["learning_starts"],
        n_step=ours["n_step"],
        replay_buffer_config={"type": "EpisodeReplayBuffer", "capacity": ours["replay"]["capacity"]},
    )
