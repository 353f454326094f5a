"""Writes rllib-networks.json: the layers that real RLlib builds from each config. It starts no Ray cluster.

PYTHONPATH=tests PYTHON_WITH_RLLIB tests/tools/rllib_networks.py
"""

import json
from pathlib import Path

import gymnasium
import ray
import torch
from ray.rllib.algorithms.registry import ALGORITHMS
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from support.layers import Screen, Trace

POLES, PENDULUM = {"env": "CartPole-v1"}, {"env": "Pendulum-v1"}
HEADS = {"fcnet_hiddens": [32, 16], "fcnet_activation": "elu", "head_fcnet_hiddens": [8, 4]}
NORMED = HEADS | {"fcnet_use_layernorm": True, "head_fcnet_use_layernorm": True, "head_fcnet_activation": "swish"}
POST = {"fcnet_hiddens": [32, 16], "fcnet_activation": "relu", "post_fcnet_hiddens": [8]}


def screen(side):
    return {"env": "support.layers.Screen", "env_config": {"side": side}}


NEW = [
    *((name, env) for name in ("PPO", "SAC") for env in (POLES, PENDULUM)),
    *((name, POLES) for name in ("DQN", "APPO", "IMPALA")),
    *((name, env | {"_model_config": NORMED}) for name, env in (("PPO", PENDULUM), ("SAC", PENDULUM), ("DQN", POLES))),
    ("PPO", POLES | {"_model_config": DefaultModelConfig(**HEADS), "model": POST}),
    ("PPO", PENDULUM | {"_model_config": {"fcnet_activation": "linear", "free_log_std": True}}),
    ("PPO", screen(42)),
    ("PPO", screen(64) | {"_model_config": DefaultModelConfig(head_fcnet_hiddens=[16])}),
    ("PPO", screen(21) | {"_model_config": {"conv_filters": [[4, [4, 2], 2], [8, 3, 1, "valid"]]}}),
    ("SAC", POLES | {"_model_config": HEADS, "twin_q": False}),
    ("SAC", PENDULUM | {"_model_config": {"fusionnet_hiddens": [12], "fusionnet_activation": "relu"}}),
    ("SAC", screen(10)),
    ("DQN", POLES | {"_model_config": HEADS, "dueling": False, "hiddens": [99], "num_atoms": 5}),
    ("DQN", screen(84)),
]
OLD = [
    *((name, env) for name in ("PPO", "SAC") for env in (POLES, PENDULUM)),
    *((name, POLES) for name in ("DQN", "APPO", "IMPALA")),
    ("PPO", POLES | {"model": POST | {"vf_share_layers": True}, "_model_config": HEADS}),
    ("PPO", PENDULUM | {"model": {"fcnet_hiddens": [], "post_fcnet_hiddens": [8], "free_log_std": True}}),
    ("PPO", screen(84)),
    ("PPO", screen(42) | {"model": {"vf_share_layers": True, "conv_activation": "tanh"}}),
    ("SAC", PENDULUM | {"policy_model_config": POST, "q_model_config": {"fcnet_activation": "tanh"}}),
    ("SAC", screen(42)),
    ("DQN", POLES | {"model": {"fcnet_hiddens": [64], "fcnet_activation": "linear"}}),
    ("DQN", POLES | {"model": POST, "hiddens": [12, 6], "num_atoms": 5}),
    ("DQN", POLES | {"hiddens": [], "dueling": False}),
    ("DQN", screen(84) | {"model": {"fcnet_hiddens": [48]}}),
]


def on_the_new_stack(name, config, env, obs, action):
    spaces = {"default_policy": (env.observation_space, env.action_space)}
    module = config.get_multi_rl_module_spec(spaces=spaces).build()["default_policy"]
    batch = {"obs": obs} | ({} if action is None else {"actions": action})
    with Trace() as trace:
        if name == "SAC":
            module.pi(module.pi_encoder(batch)["encoder_out"])
            for critic in ("qf", "qf_twin")[: 1 + config.twin_q]:
                getattr(module, critic)(getattr(module, f"{critic}_encoder")(batch)["encoder_out"])
        elif name == "DQN":
            module.compute_q_values(batch)
        else:
            encoded = module.encoder(batch)["encoder_out"]
            module.pi(encoded["actor"])
            module.vf(encoded["critic"])
    return trace.lines()


def on_the_old_stack(name, config, env, obs, action):
    policy = config.algo_class.get_default_policy_class(config)
    model = policy(env.observation_space, env.action_space, config.to_dict()).model
    with Trace() as trace:
        features, _ = model({"obs": obs})
        if name == "SAC":
            model.get_action_model_outputs(features)
            model.get_q_values(features, action)
            model.get_twin_q_values(features, action)
        elif name == "DQN":
            model.get_q_value_distributions(features)
            if config.dueling:
                model.get_state_value(features)
        else:
            model.value_function()
    return trace.lines()


def case(name, given, is_new):
    given = given | dict.fromkeys(("enable_rl_module_and_learner", "enable_env_runner_and_connector_v2"), is_new)
    config = ALGORITHMS[name]()[1].update_from_dict({key: it for key, it in given.items() if key != "_model_config"})
    config.rl_module(model_config=given.get("_model_config", {}))
    env = Screen(given["env_config"]) if "env_config" in given else gymnasium.make(given["env"])
    obs = torch.zeros(2, *env.observation_space.shape)
    action = torch.zeros(2, *env.action_space.shape) if env.action_space.shape else None
    layers = (on_the_new_stack if is_new else on_the_old_stack)(name, config, env, obs, action)
    return {"algorithm": name, "config": given, "layers": layers}


if __name__ == "__main__":
    cases = [case(*it, is_new=True) for it in NEW] + [case(*it, is_new=False) for it in OLD]
    lines = ",\n".join(json.dumps(it, default=repr) for it in cases)  # a dataclass as Tune's params.json has it
    Path(__file__).with_name("rllib-networks.json").write_text(
        f'{{"ray": "{ray.__version__}", "cases": [\n{lines}\n]}}\n'
    )
