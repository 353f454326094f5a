"""Trains tiny policies with the real libraries, and packs their checkpoints with the actions that they take.

    python make_fixtures.py sb3|rllib [CASE ...]

Run it in an environment that has Stable-Baselines3 and sb3-contrib, or RLlib. It rewrites sb3.tar.xz or rllib.tar.xz,
or with CASEs only those in it. Optimisers are left out, and this machine's paths are blanked.
"""

import base64
import io
import json
import os
import re
import shutil
import sys
import tarfile
import tempfile
import time
import zipfile
from pathlib import Path

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from probes import flat, observations

VECTOR = Box(-3, 3, (3,))
LOPSIDED = Box(np.float32([-0.123456789, 0.05]), np.float32([0.3, 40]))
MIXED = Dict([("z", VECTOR), ("mode", Discrete(3)), ("dials", MultiDiscrete([2, 3])), ("a", Box(0, 2, (2,)))])


def pixels(*shape):
    return Box(0, 255, shape, np.uint8)


class Toy(gymnasium.Env):
    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        self.left = 10
        return self.observation_space.sample(), {}

    def step(self, action):
        self.left -= 1
        return self.observation_space.sample(), float(flat(action)[0]), False, not self.left, {}

    def action_masks(self):
        return np.ones(self.action_space.n, bool)


def make(env):
    return gymnasium.make(env) if isinstance(env, str) else Toy(*env)


def roughen(module):
    """Barely trained policies take one action everywhere, which would prove little. Few levels also pack well."""
    for name, it in module.named_parameters():
        if it.dim() > 1 and "log_std" not in name:
            noise, step = torch.randn(it.shape), 2 / it[0].numel() ** 0.5
            noise -= noise.flatten(1).mean(1).view(-1, *[1] * (it.dim() - 1))
            it.data = (it.data / step + noise * 0.6).round() * step + 0.0
        elif name.endswith("bias"):
            it.data *= 0.1


def expect(folder, actions, values=None, name="expected"):
    arrays = {"actions": np.float32([flat(it) for it in actions])}
    np.savez(folder / name, **arrays, **({} if values is None else {"values": np.float32(values).ravel()}))
    print(folder.name, distinct := len(np.unique(arrays["actions"], axis=0)), "distinct actions", flush=True)
    return distinct > 1


def sb3_cases():
    from sb3_contrib import QRDQN, TQC, MaskablePPO, RecurrentPPO
    from stable_baselines3 import A2C, DDPG, DQN, PPO, SAC, TD3
    from stable_baselines3.common.torch_layers import FlattenExtractor
    from torch import nn

    class Doubled(FlattenExtractor):
        def forward(self, obs):
            return 2 * super().forward(obs)

    small, apart = {"net_arch": [8, 6]}, {"net_arch": {"pi": [8], "qf": [6, 5]}}
    cnn = {"features_extractor_kwargs": {"features_dim": 8}}
    both = Dict([("speed", VECTOR), ("camera", pixels(36, 44, 3)), ("gear", Discrete(3))])
    normalized = {"normalize": {}}
    return {
        "ppo": (PPO, "CartPole-v1", {"net_arch": {"pi": [8, 6], "vf": [5]}}, {}),
        "ppo-normalized": (PPO, "Pendulum-v1", small, {"normalize": {"clip_obs": 1.5, "epsilon": 1e-3}}),
        "ppo-lopsided": (PPO, (Box(-3, 3, (2, 600)), LOPSIDED), {"net_arch": [2], "activation_fn": nn.ELU}, {}),
        "ppo-dict": (PPO, (MIXED, MultiDiscrete([3, 2])), small, {"normalize": {"norm_obs_keys": ["z"]}}),
        "ppo-binary": (PPO, (MultiBinary(6), MultiBinary(3)), {"net_arch": []}, {}),
        "ppo-sde": (PPO, "Pendulum-v1", small | {"log_std_init": -2}, {"use_sde": True}),
        "ppo-cnn": (PPO, (pixels(36, 44, 3), Discrete(4)), cnn, {"policy": "CnnPolicy"}),
        "ppo-stacked": (PPO, "CartPole-v1", small, {"stack": 3}),
        "ppo-flat-image": (PPO, (pixels(8, 9, 3), Discrete(4)), {"net_arch": [4]}, {}),
        "ppo-maskable": (MaskablePPO, (VECTOR, Discrete(4)), small, {}),
        "ppo-lstm": (RecurrentPPO, "Pendulum-v1", small | {"lstm_hidden_size": 5}, {"policy": "MlpLstmPolicy"}),
        "a2c": (A2C, (Discrete(7), LOPSIDED), small | {"activation_fn": nn.LeakyReLU}, {}),
        "a2c-camera": (A2C, (both, Discrete(3)), small | {"features_extractor_kwargs": {"cnn_output_dim": 6}}, {}),
        "dqn": (DQN, "CartPole-v1", {"net_arch": [12, 9]}, {}),
        "dqn-normalized": (DQN, "CartPole-v1", small | {"activation_fn": nn.SiLU}, normalized),
        "qrdqn": (QRDQN, "CartPole-v1", small | {"n_quantiles": 3}, {}),
        "sac": (SAC, (VECTOR, LOPSIDED), apart, {}),
        "sac-normalized": (SAC, "Pendulum-v1", small | {"activation_fn": nn.GELU}, normalized),
        "sac-sde": (SAC, "Pendulum-v1", small | {"clip_mean": 0.5}, {"use_sde": True}),
        "sac-three-critics": (SAC, (MIXED, LOPSIDED), small | {"n_critics": 3}, {}),
        "tqc": (TQC, "Pendulum-v1", small | {"n_quantiles": 3}, {}),
        "td3": (TD3, "Pendulum-v1", apart, {}),
        "ddpg": (DDPG, (MIXED, LOPSIDED), small, {}),
        "refused-extractor": (PPO, "CartPole-v1", small | {"features_extractor_class": Doubled}, {}),
        "refused-activation": (PPO, "CartPole-v1", small | {"activation_fn": nn.Softsign}, {}),
        "ppo-squashed-sde": (PPO, "Pendulum-v1", small | {"squash_output": True}, {"use_sde": True}),
    }


def make_sb3(folder, algorithm, env, network, options):
    from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

    options, probes = dict(options), observations(make(env).observation_space)
    envs, normalizer, frames = DummyVecEnv([lambda: make(env)]), options.pop("normalize", None), options.pop("stack", 1)
    if normalizer is not None:
        envs = normalizer = VecNormalize(envs, **normalizer)
    if frames > 1:
        envs, padded = VecFrameStack(envs, frames), [0 * probes[0]] * (frames - 1) + probes
        probes = [np.concatenate(padded[index : index + frames]) for index in range(len(probes))]
    policy = options.pop("policy", "MultiInputPolicy" if isinstance(envs.observation_space, Dict) else "MlpPolicy")
    on_policy = algorithm.__name__.endswith(("PPO", "A2C"))
    options |= {"n_steps": 64} if on_policy else {"learning_starts": 100, "batch_size": 16, "buffer_size": 200}
    model = algorithm(policy, envs, policy_kwargs=dict(network), seed=0, device="cpu", **options).learn(128)
    roughen(model.policy)
    model.save(folder / "model.zip")
    if normalizer is not None:
        normalizer.save(folder / "vec_normalize.pkl")
        probes = list(map(normalizer.normalize_obs, probes))
    actions, values, state = [], [], None
    for obs in probes:
        action, state = model.predict(obs, state, deterministic=True)
        actions.append(action)
    for obs in probes[:20] if state is None else ():
        seen = model.policy.obs_to_tensor(obs)[0]
        if on_policy:
            value = model.policy.predict_values(seen)
        elif hasattr(model, "critic"):
            each = model.critic(seen, model.policy._predict(seen, deterministic=True))
            value = min(each[:2]) if isinstance(each, tuple) else each.mean(-1).min()
        else:
            value = model.q_net(seen).max() if hasattr(model, "q_net") else model.quantile_net(seen).mean(1).max()
        values.append(value.item() * (np.sqrt(normalizer.ret_rms.var + normalizer.epsilon) if normalizer else 1))
    expect(folder, actions, values or None)

    with zipfile.ZipFile(folder / "model.zip") as archive:
        members = {name: archive.read(name) for name in ("data", "policy.pth", "_stable_baselines3_version")}
        members |= {name: archive.read(name) for name in archive.namelist() if name == "pytorch_variables.pth"}
    data = json.loads(members["data"])
    for value in (it for it in data.values() if isinstance(it, dict) and ":serialized:" in it):
        value[":serialized:"] = base64.b64encode(blanked(base64.b64decode(value[":serialized:"]))).decode()
    with zipfile.ZipFile(folder / "model.zip", "w") as archive:
        for name, content in (members | {"data": json.dumps(data)}).items():
            archive.writestr(name, content)


def rllib_cases():
    from ray.rllib.algorithms import APPOConfig, DQNConfig, IMPALAConfig, PPOConfig, SACConfig
    from ray.rllib.connectors.env_to_module import FlattenObservations, MeanStdFilter, PrevActionsPrevRewards
    from ray.rllib.connectors.env_to_module.frame_stacking import FrameStackingEnvToModule
    from ray.rllib.connectors.learner.frame_stacking import FrameStackingLearner
    from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
    from ray.rllib.utils.replay_buffers import MultiAgentPrioritizedReplayBuffer

    class Searchable(type(MultiAgentPrioritizedReplayBuffer)):
        """Ray 2.61's old-stack DQN looks for a word in its buffer's class, and cannot start otherwise."""

        def __contains__(cls, word):
            return False

    class Buffer(MultiAgentPrioritizedReplayBuffer, metaclass=Searchable):
        pass

    def new(config, env, model, *connectors):
        config = config.rl_module(model_config=model)
        if connectors:
            config = config.env_runners(env_to_module_connector=lambda *_: [it() for it in connectors])
        return config, env

    def old(config, env, model, **settings):
        config = config.api_stack(enable_rl_module_and_learner=False, enable_env_runner_and_connector_v2=False)
        if isinstance(config, DQNConfig | SACConfig):
            kind = "MultiAgentPrioritizedReplayBuffer" if isinstance(config, SACConfig) else Buffer
            settings["replay_buffer_config"] = {"type": kind, "capacity": 500}
        return config.update_from_dict({"model": model, **settings}), env

    def ppo():
        return PPOConfig().training(train_batch_size=64, minibatch_size=32, num_epochs=1)

    def replay(config, **settings):
        return config().training(train_batch_size=16, num_steps_sampled_before_learning_starts=32, **settings)

    def two(config):
        return config.multi_agent(policies={"left", "right"}, policy_mapping_fn=lambda agent, *_, **__: SEATS[agent])

    small = {"fcnet_hiddens": [8, 6]}
    heads = small | {"head_fcnet_hiddens": [5], "fcnet_activation": "swish"}
    norms = heads | {"fcnet_use_layernorm": True, "head_fcnet_use_layernorm": True, "free_log_std": True}
    lstm = small | {"use_lstm": True, "lstm_cell_size": 5, "max_seq_len": 4}
    conv = {"conv_filters": [[4, [4, 4], 2], [3, 3, 2], [6, [3, 3], 1]]}
    hybrid = Dict([("turn", LOPSIDED), ("gear", Discrete(3)), ("dials", MultiDiscrete([2, 3]))])
    image, grids = Box(-1, 1, (12, 12, 2)), Dict({"grid": Box(-1, 1, (2, 3)), "speed": VECTOR})
    soft = {"policy_model_config": small, "q_model_config": {"fcnet_hiddens": [5], "fcnet_activation": "tanh"}}
    filtered = {"observation_filter": "MeanStdFilter"}
    stacking = ppo().training(learner_connector=lambda *_: FrameStackingLearner(num_frames=3))
    stack = lambda: FrameStackingEnvToModule(num_frames=3)  # noqa: E731
    previous = lambda: PrevActionsPrevRewards(n_prev_rewards=1)  # noqa: E731
    actor_learner = {"train_batch_size": 50, "rollout_fragment_length": 50, "num_learners": 0, "num_gpus": 0}
    clipped = ppo().environment(normalize_actions=False, clip_actions=True)
    free, vision = {"free_log_std": True, "vf_share_layers": True}, {"conv_filters": [[4, [4, 4], 2], [6, [6, 6], 1]]}
    return {
        "new-ppo": new(ppo(), "CartPole-v1", small),
        "new-ppo-filtered": new(ppo(), "Pendulum-v1", DefaultModelConfig(**heads), MeanStdFilter),
        "new-ppo-layer-norm": new(clipped, (VECTOR, LOPSIDED), norms),
        "new-ppo-dict": new(ppo(), (MIXED, hybrid), small, FlattenObservations, MeanStdFilter),
        "new-ppo-tuple": new(ppo(), (Tuple([VECTOR, Discrete(2)]), Discrete(3)), small, FlattenObservations),
        "new-ppo-cnn": new(ppo(), (image, Discrete(4)), conv | {"head_fcnet_hiddens": [5], "vf_share_layers": True}),
        "new-ppo-stacked": new(stacking, (Box(-1, 1, (10, 10, 1)), Discrete(4)), {"vf_share_layers": True}, stack),
        "new-ppo-lstm": new(ppo(), "Pendulum-v1", DefaultModelConfig(**lstm)),
        "new-ppo-lstm-apart": new(ppo(), "CartPole-v1", lstm),
        "new-ppo-two": new(two(ppo()), None, small),
        "new-ppo-two-filtered": new(two(ppo()), None, small, lambda: MeanStdFilter(multi_agent=True)),
        "new-appo": new(APPOConfig().update_from_dict(actor_learner), "CartPole-v1", small),
        "new-dqn": new(replay(DQNConfig), "CartPole-v1", heads),
        "new-dqn-plain": new(replay(DQNConfig, dueling=False), "CartPole-v1", small),
        "new-dqn-atoms": new(replay(DQNConfig, num_atoms=5, v_min=-2, v_max=7), "CartPole-v1", small),
        "new-sac": new(replay(SACConfig), "Pendulum-v1", heads | {"fusionnet_hiddens": [4, 3]}),
        "new-sac-discrete": new(replay(SACConfig), "CartPole-v1", small),
        "refused-connector": new(ppo(), "CartPole-v1", small, previous, FlattenObservations),
        "old-ppo": old(ppo(), "CartPole-v1", small | {"post_fcnet_hiddens": [5], "fcnet_activation": "elu"}),
        "old-ppo-filtered": old(ppo(), "Pendulum-v1", small | free, **filtered),
        "old-ppo-dict": old(ppo(), (Dict(dict(MIXED.spaces)), hybrid), small, **filtered),
        "old-ppo-grids": old(ppo(), (grids, Discrete(3)), small | {"post_fcnet_hiddens": [5]}),
        "old-ppo-ram": old(ppo(), (pixels(128), Discrete(3)), {"fcnet_hiddens": [4]}),
        "old-ppo-cnn": old(ppo(), (image, Discrete(4)), vision),
        "old-ppo-lstm": old(ppo(), "Pendulum-v1", lstm),
        "old-ppo-two": old(two(ppo()), None, small),
        "old-impala": old(IMPALAConfig().update_from_dict(actor_learner), "CartPole-v1", small),
        "old-dqn": old(replay(DQNConfig, hiddens=[5]), "CartPole-v1", small),
        "old-dqn-headless": old(replay(DQNConfig, hiddens=[], dueling=False), "CartPole-v1", small),
        "old-dqn-atoms": old(replay(DQNConfig, hiddens=[5], num_atoms=5), "CartPole-v1", small),
        "old-dqn-cnn": old(replay(DQNConfig, hiddens=[5]), (image, Discrete(4)), small | vision),
        "old-sac": old(replay(SACConfig), "Pendulum-v1", {}, **soft),
        "old-sac-dict": old(replay(SACConfig), (Dict({"a": VECTOR, "b": VECTOR}), LOPSIDED), {}, **soft),
        "old-sac-discrete": old(replay(SACConfig), "CartPole-v1", {}, **soft),
    }


SEATS = {0: "left", 1: "right"}


def make_rllib(folder, config, env):
    import ray
    from ray import tune
    from ray.rllib.env.multi_agent_env import make_multi_agent

    # With no env runners, nothing leaves this process, so no cluster has to be started.
    ray.put = ray.get = lambda value, **_: value
    ray.wait = lambda *_, **__: ([], [])
    name, space = env, make(env or "CartPole-v1").observation_space
    if not isinstance(env, str):
        poles = make_multi_agent("CartPole-v1")
        tune.register_env(name := folder.name, lambda _: make(env) if env else poles({"num_agents": 2}))
    config = config.environment(name).env_runners(num_env_runners=0).debugging(seed=0, log_sys_usage=False)
    config = config.reporting(min_time_s_per_iteration=0, min_sample_timesteps_per_iteration=64)
    algorithm, is_new = config.build_algo(), config.enable_rl_module_and_learner
    algorithm.train()
    time.sleep(10 * hasattr(config, "vtrace"))  # its learner's thread goes on
    for name in SEATS.values() if env is None else ["default_policy"]:
        is_varied = folder.name.startswith("refused")
        while not is_varied:
            if is_new:
                roughen(learned := algorithm.learner_group._learner.module[name])
                acting = algorithm.env_runner.module
                (acting if env else acting[name]).set_state(learned.get_state(inference_only=True))
            else:
                roughen(algorithm.get_policy(name).model)
            answers = (_new_stack_answers if is_new else _old_stack_answers)(algorithm, name, observations(space))
            is_varied = expect(folder, *answers, name="expected" if env else name)
    algorithm.save(str(folder / "checkpoint"))
    algorithm.stop()
    for path in sorted((folder / "checkpoint").rglob("*.*")):
        if path.parent.name == "learner" and path.name == "state.pkl":
            path.unlink()
        else:
            path.write_bytes(blanked(path.read_bytes()))


def _new_stack_answers(algorithm, name, probes):
    """One episode through the env runner's own connectors and module, as in RLlib's evaluation."""
    import tree
    from ray.rllib.env.single_agent_episode import SingleAgentEpisode

    runner, learned = algorithm.env_runner, algorithm.learner_group._learner.module[name]
    if algorithm.config.is_multi_agent:
        for filters in (it._filters for it in runner._env_to_module.connectors if hasattr(it, "_filters")):
            probes = [filters[list(SEATS.values()).index(name)](obs, update=False) for obs in probes]
        outputs = runner.module[name].forward_inference({"obs": torch.tensor(np.array(probes))})
        return outputs["action_dist_inputs"].argmax(-1).numpy(), None
    for connector in runner._env_to_module.connectors:
        connector._update_stats = False
    env = runner.env.unwrapped
    episode = SingleAgentEpisode(observation_space=env.single_observation_space, action_space=env.single_action_space)
    episode.add_env_reset(probes[0])
    actions, values = [], []
    for after in [*probes[1:], probes[0]]:
        common = {"rl_module": runner.module, "episodes": [episode], "explore": False, "shared_data": {}}
        batch = runner._env_to_module(batch={}, **common)
        if len(values) < 20 and not learned.is_stateful():
            if hasattr(learned, "compute_values"):
                values.append(learned.compute_values(batch).item())
            elif hasattr(learned, "af"):
                values.append(learned.compute_q_values(batch)["qf_preds"].max().item())
        outputs = runner._module_to_env(batch=runner.module.forward_inference(batch), **common)
        own = outputs.pop("actions")
        actions.append(tree.map_structure(lambda it: it[0], outputs.pop("actions_for_env", own)))
        own = tree.map_structure(lambda it: it[0], own)
        episode.add_env_step(after, own, 0.0, extra_model_outputs={key: it[0] for key, it in outputs.items()})
    return actions, values or None


def _old_stack_answers(algorithm, name, probes):
    from ray.rllib.utils.policy import local_policy_inference

    policy = algorithm.get_policy(name)
    outputs = [local_policy_inference(policy, "env", "agent", obs, explore=False)[0] for obs in probes]
    values = [
        it["vf_preds"] if "vf_preds" in it else it.get("q_values", np.nan * np.ones(1)).max() for *_, it in outputs
    ]
    return [it[0] for it in outputs], None if np.isnan(values[0]) else values[:20]


def blanked(content):
    """Of the same length, so that a pickle stays whole."""
    roots = {Path(it).parts[1] for it in (__file__, sys.prefix, torch.__file__, Path.home(), tempfile.gettempdir())}
    paths = re.compile(rf"/(?:{'|'.join(map(re.escape, roots))})/[\w./@+-]*".encode())
    return paths.sub(lambda found: b"x" * len(found[0]), content)


def main(library, *chosen):
    os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"
    cases, maker = (sb3_cases(), make_sb3) if library == "sb3" else (rllib_cases(), make_rllib)
    packed = Path(__file__).with_name(f"{library}.tar.xz")
    with tempfile.TemporaryDirectory() as temporary:
        os.chdir(temporary)
        if chosen and packed.exists():
            shutil.unpack_archive(packed, filter="data")
        for name in chosen or cases:
            shutil.rmtree(name, ignore_errors=True)
            (folder := Path(name).absolute()).mkdir()
            maker(folder, *cases[name])
        with tarfile.open(packed, "w:xz", preset=9) as archive:
            for path in sorted(it for it in Path().rglob("*") if it.is_file()):
                member = tarfile.TarInfo(str(path))
                member.size = path.stat().st_size
                archive.addfile(member, io.BytesIO(path.read_bytes()))


if __name__ == "__main__":
    main(*sys.argv[1:])
