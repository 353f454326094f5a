"""What RLlib scripts put in a config: an API stack, creators, policies, connectors and Tune's ranges.

Classes with RLlib's names stand for its own, which the conversion knows only by name and attribute.
"""

import json
import random
from dataclasses import dataclass, field

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import steadyrl as rl
from steadyrl import tune
from steadyrl.core.tree import dotted
from steadyrl.tune.registry import ENVS
from steadyrl.tune.space import Space

NEW, OLD = ({"enable_rl_module_and_learner": it, "enable_env_runner_and_connector_v2": it} for it in (True, False))
TINY = {"num_env_runners": 0, "train_batch_size": 32, "minibatch_size": 16, "num_epochs": 1}
BRIEF = {"stop.steps": 32, "numerics.compile": False, "numerics.threads": 1, "episode_window": 4}


@dataclass
class DefaultModelConfig:
    fcnet_hiddens: list = field(default_factory=lambda: [256, 256])
    fcnet_bias_initializer_kwargs: dict | None = None
    vf_share_layers: bool = True
    fusionnet_hiddens: list = field(default_factory=lambda: [256, 256])


@dataclass
class RLModuleSpec:
    module_class: type | None = None
    model_config: object = None


@dataclass
class MultiRLModuleSpec:
    rl_module_specs: dict


@dataclass
class MeanStdFilter:
    clip_by_value: float = 10.0
    de_mean_to_zero: bool = True
    de_std_to_one = _update_stats = True


@dataclass
class FrameStacking:
    num_frames: int


class FlattenObservations:
    pass


class RandomRLModule:
    pass


class Trio:
    """One-step episodes. Agent i earns i, and the last has continuous actions."""

    def __init__(self, settings):
        self.observation_spaces = {agent: Box(0, 1, (1,)) for agent in range(3)}
        self.action_spaces = {0: Discrete(2), 1: Discrete(2), 2: Box(-1, 1, (1,))}

    def reset(self, *, seed=None, options=None):
        return {agent: np.zeros(1, np.float32) for agent in range(3)}, {}

    def step(self, actions):
        return self.reset()[0], {agent: agent for agent in actions}, {"__all__": True}, {"__all__": False}, {}


def converted(algorithm, config, **arguments):
    return rl.from_rllib({"env": "CartPole-v1"} | config, algorithm, **arguments)


def entry(conversion, key):
    return next(it for it in conversion.entries if it.key == f"config.{key}")


def trained(conversion, out):
    assert not conversion.unsupported
    with rl.Trainer(rl.Config(conversion.config, BRIEF), out=out, verbose=False) as trainer:
        return trainer.train(), trainer


@pytest.mark.parametrize(
    ("algorithm", "config", "stack"),
    [
        ("PPO", {}, "new"),
        ("PPO", {"model": {"fcnet_hiddens": [8]}}, "old"),
        ("PPO", {"model": {"fcnet_hiddens": [8]}, "train_batch_size_per_learner": 500}, "new"),
        ("PPO", {"model": {"fcnet_hiddens": [8]}, "_model_config": {}, "grad_clip_by": "value"}, "old"),
        ("PPO", {"num_workers": 2} | NEW, "new"),
        ("PPO", {"_model_config": {"fcnet_hiddens": [8]}, "enable_rl_module_and_learner": "false"}, "old"),
        ("PPO", {"framework": "tf2"}, "old"),
        ("IMPALA", {"epsilon": 0.1, "opt_type": "rmsprop"}, "old"),
        ("DQN", {"epsilon": 0.1, "num_workers": 1}, "new"),
        ("DQN", {"replay_buffer_config": {"type": "MultiAgentReplayBuffer"}}, "old"),
        ("DQN", {"replay_buffer_config": {"type": "EpisodeReplayBuffer"}, "hiddens": [8]}, "new"),
        ("TD3", {"env": "Pendulum-v1", "actor_lr": 0.1}, "old"),
    ],
)
def test_the_stack_is_decided_and_said(algorithm, config, stack):
    assert f"the {stack} API stack's rules" in converted(algorithm, config).notes[-1]


def test_switches_that_disagree_are_refused():
    with pytest.raises(rl.InputError, match="Give both the same value"):
        converted("PPO", NEW | {"enable_env_runner_and_connector_v2": False})


BOTH = {"actor_lr": 1e-5, "optimization": {"actor_learning_rate": 1e-3}, "observation_filter": "MeanStdFilter"}
BOTH |= {"clip_rewards": 2.0, "epsilon": 0.3, "exploration_config": {"final_epsilon": 0.1}, "noisy": True}


@pytest.mark.parametrize(
    ("algorithm", "config", "wanted"),
    [
        (
            "SAC",
            NEW | BOTH,
            {"algorithm.actor_lr": 1e-5, "observations.normalize": False, "algorithm.reward_clip": None},
        ),
        ("SAC", OLD | BOTH, {"algorithm.actor_lr": 1e-3, "observations.normalize": True, "algorithm.reward_clip": 2}),
        ("SAC", NEW | {"train_batch_size": 8}, {"algorithm.batch_size": 256, "algorithm.actor_lr": 3e-5}),
        ("DQN", NEW | BOTH, {"algorithm.epsilon": 0.3, "algorithm.noisy": False}),
        ("DQN", OLD | BOTH, {"algorithm.epsilon": [[0, 1], [10_000, 0.1]], "algorithm.noisy": True}),
        ("DQN", NEW, {"algorithm.epsilon": [[0, 1], [10_000, 0.05]], "algorithm.updates_per_step": 1}),
        ("DQN", {"learning_starts": 5}, {"algorithm.updates_per_step": 0.25}),
        ("DQN", {"n_step": (2, 5)}, {"algorithm.n_step": 4, "collect_steps": 5}),
        ("DQN", {"model_config": {"use_lstm": True, "max_seq_len": 5}}, {"algorithm.batch_size": 160}),
        ("PPO", {"_model_config": DefaultModelConfig()}, {"model.shared": True}),
        ("PPO", {"_model_config": {"fcnet_hiddens": [8]}}, {"model.shared": False}),
        ("PPO", {"minibatch_size": None}, {"algorithm.minibatch_size": 4000}),
        (
            "PPO",
            {"_model_config": {"fcnet_hiddens": [8]}, "_rl_module_spec": RLModuleSpec(None, DefaultModelConfig())},
            {"model.hidden": [256, 256]},
        ),
        (
            "PPO",
            {"num_learners": 2, "minibatch_size": 64},
            {"resources.learners": 2, "numerics.shards": 2, "algorithm.minibatch_size": 128, "collect_steps": 4000},
        ),
        (
            "PPO",
            {"num_cpus_per_worker": 4, "custom_resources_per_worker": {"sim.x": 1}},
            {"resources.cpus": 4, "resources.custom.sim.x": 1, "resources.backend": "ray"},
        ),
        ("TD3", {}, {"algorithm.policy_delay": 2, "algorithm.exploration_noise": 0.1, "model.hidden": [400, 300]}),
        ("DDPG", {}, {"algorithm.name": "td3", "algorithm.twin_critics": False, "algorithm.target_noise": 0}),
    ],
)
def test_each_stack_has_its_own_keys_and_defaults(algorithm, config, wanted):
    env = {"env": "CartPole-v1" if algorithm in ("PPO", "DQN") else "Pendulum-v1"}
    ours = converted(algorithm, env | config).config
    assert wanted.items() <= dotted(ours).items()
    rl.Config(ours)


def test_a_key_of_the_other_stack_is_said_to_be_ignored():
    ignored = entry(converted("PPO", NEW | {"model": {"fcnet_hiddens": [8]}}), "model.fcnet_hiddens")
    assert (ignored.fate, ignored.detail) == ("not needed", "RLlib's new API stack ignores it")


@pytest.mark.parametrize(("algorithm", "stack"), [("TD3", {}), ("DDPG", {}), ("SAC", NEW)])
def test_continuous_control_trains(algorithm, stack, tmp_path):
    config = {"env": "Pendulum-v1", "num_steps_sampled_before_learning_starts": 30, "train_batch_size_per_learner": 4}
    conversion = converted(algorithm, config | stack | {"min_sample_timesteps_per_iteration": 32})
    assert trained(conversion, tmp_path)[0]["policies"]["default"]["updates"] == 2


@pytest.mark.parametrize(
    "creator",
    [
        lambda cfg: gymnasium.make(cfg["game"]),
        lambda ctx, /, extra=1: gymnasium.make(ctx["game"], max_episode_steps=ctx.worker_index),
        lambda *arguments: gymnasium.make(arguments[0]["game"]),
    ],
)
def test_a_registered_creator_gets_env_config_whatever_it_calls_it(creator, tmp_path, monkeypatch):
    monkeypatch.setitem(ENVS, "mine", None)
    tune.register_env("mine", creator)
    conversion = converted("PPO", TINY | {"env": "mine", "env_config": {"game": "Pendulum-v1"}})
    assert conversion.config["model"]["std"] == "state"  # so the env was made, and seen to be continuous
    trained(conversion, tmp_path)


def test_a_class_named_in_a_file_gets_env_config_too():
    config = converted("PPO", {"env": f"{__name__}.Trio", "env_config": {"size": 1}}).config
    assert config["env_config"] == {"settings": {"size": 1}}


def test_a_lone_policy_that_is_not_to_be_trained_is_unsupported():
    assert [it.key for it in converted("PPO", {"policies_to_train": []}).unsupported] == ["config.policies_to_train"]


def test_each_policy_plays_its_agents_with_its_own_settings(tmp_path):
    specs = {"walk": RLModuleSpec(None, {"fcnet_hiddens": [4]}), "dice": RLModuleSpec(RandomRLModule)}
    config = TINY | {"env": Trio, "policies": {"walk", "dice", "steer", "spare"}, "policies_to_train": ["walk"]}
    config |= {"_rl_module_spec": MultiRLModuleSpec(specs), "_model_config": {"fcnet_hiddens": [6]}}
    config |= {"algorithm_config_overrides_per_module": {"walk": {"gamma": 0.5}}}
    config |= {"policy_mapping_fn": lambda agent, episode, worker, **_: ("dice", "walk", "steer")[agent]}
    stop = {"env_runners/episode_return_mean": 60, "env_runners/module_episode_returns_mean/walk": 7}
    conversion = converted("PPO", config, stop=stop)
    assert conversion.config["stop"] == {"return_mean": 20, "policies": {"walk": {"return_mean": 7}}}
    row, trainer = trained(conversion, tmp_path)
    assert {name: own["return_mean"] for name, own in row["policies"].items()} == {"walk": 1, "steer": 2}
    used = dotted(trainer.config.to_dict()["policies"])
    wanted = {"walk.model.hidden": [4], "steer.model.hidden": [6], "steer.model.std": "state"}
    wanted |= {"walk.algorithm.gamma": 0.5, "walk.algorithm.lr": 5e-5, "steer.algorithm.lr": 0}
    assert wanted.items() <= used.items()


@pytest.mark.parametrize(
    "choose", [lambda episode: hash(episode.id_), lambda episode: episode.episode_id, lambda _: random.randrange(2)]
)
def test_a_mapping_by_episode_or_by_chance_is_reproducible(choose):
    def mapping(agent, episode, **_):
        return "c" if agent == 2 else "ab"[choose(episode) % 2]

    seats = converted("PPO", {"env": Trio, "policies": list("abc"), "policy_mapping_fn": mapping}).config["policy_map"]
    first = [seats("0", episode) for episode in range(40)]
    assert 10 < first.count("a") < 30
    assert first == [seats("0", episode) for episode in range(40)]


@pytest.mark.parametrize(
    ("mapping", "why"),
    [
        (lambda agent, episode: episode.custom_data["side"], "no custom_data"),
        (lambda agent, episode, calls=iter(range(999)): "ab"[next(calls) % 2], "keeps state"),  # noqa: B008
        (lambda agent, episode: "z", "z, which is not in policies"),
    ],
)
def test_a_mapping_that_cannot_be_kept_is_unsupported(mapping, why):
    (unsupported,) = converted("PPO", {"env": Trio, "policies": ["a", "b"], "policy_mapping_fn": mapping}).unsupported
    assert why in unsupported.detail


def test_rllibs_own_connectors_become_settings():
    config = {"_env_to_module_connector": lambda *_: [FlattenObservations(), MeanStdFilter(5), FrameStacking(3)]}
    conversion = converted("PPO", config | {"_learner_connector": lambda seen, actions: FrameStacking(3)})
    assert conversion.config["observations"] == {"normalize": True, "normalized_limit": 5, "frame_stack": 3}
    assert not conversion.unsupported
    assert converted("PPO", {"env_to_module_connector": lambda env: MeanStdFilter(5, False)}).unsupported
    assert converted("PPO", {"_learner_connector": lambda seen, actions: FrameStacking(3)}).unsupported


def test_a_trial_of_the_converted_space_is_the_conversion_of_its_point():
    space = {
        "lr": tune.loguniform(1e-4, 1e-2),
        "vf_loss_coeff": tune.uniform(0.5, 2),
        "train_batch_size_per_learner": tune.qrandint(256, 2048, 64),
        "num_env_runners": tune.choice([0, 3]),
        "broadcast_interval": tune.randint(1, 5),
        "gamma": tune.sample_from(lambda spec: 1 - spec.config.vf_loss_coeff / 10),
        "_model_config": {
            "fcnet_hiddens": [tune.choice([8, 16]), 4],
            "fcnet_activation": tune.choice(["swish", "relu"]),
        },
        "env": "Pendulum-v1",
        "env_config": {"g": tune.grid_search([8, 10])},
    }
    conversion = converted("APPO", space, stop={"training_iteration": 2})
    assert not conversion.unsupported
    assert conversion.config.pop("tune") == {"metric": "return_mean"}
    assert conversion.config["algorithm"]["value_coef"] == tune.uniform(0.25, 1)
    ours, generator = Space(conversion.config, 0), np.random.default_rng(0)
    for number in range(4):
        trial, _ = ours.resolve(number, ours.draw(lambda _, domain: domain.draw(generator)), {})
        algorithm, model = trial["algorithm"], trial["model"]
        point = {"lr": algorithm["lr"], "vf_loss_coeff": 2 * algorithm["value_coef"], "env": "Pendulum-v1"}
        point |= {"gamma": 1 - point["vf_loss_coeff"] / 10, "env_config": trial["env_config"]}
        point |= {"train_batch_size_per_learner": algorithm["minibatch_size"]}
        point |= {"num_env_runners": trial["resources"]["workers"]}
        point |= {"_model_config": {"fcnet_hiddens": model["hidden"], "fcnet_activation": model["activation"]}}
        assert trial == converted("APPO", point, stop={"training_iteration": 2}).config


def test_a_range_that_no_setting_can_hold_is_unsupported():
    conversion = converted("DQN", OLD | {"rollout_fragment_length": tune.randint(1, 9), "num_envs_per_worker": 2})
    assert [it.key for it in conversion.unsupported] == ["config.rollout_fragment_length"]
    rl.Config(conversion.config)


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """As RLlib's JSON writer leaves them: a batch on each line."""
    folder, generator = tmp_path_factory.mktemp("episodes"), np.random.default_rng(0)
    for name, size, actions in (("CartPole-v1", 4, [0, 1] * 5), ("Pendulum-v1", 3, [[-0.5], [0.5]] * 5)):
        seen = generator.uniform(-0.1, 0.1, (11, size)).tolist()
        batch = {"type": "SampleBatch", "o": seen[:-1], "new_obs": seen[1:], "actions": actions, "rewards": [1] * 10}
        (folder / f"{name}.json").write_text(json.dumps(batch | {"eps_id": [7] * 10, "dones": [False] * 9 + [True]}))
    return folder


@pytest.mark.parametrize(
    ("algorithm", "config", "wanted"),
    [
        ("BC", {"env": "CartPole-v1", "gamma": 0.9}, {"algorithm.beta": 0, "algorithm.lr": 1e-4}),
        ("BC", OLD | {"action_space": Box(-2, 2, (1,))}, {"data.action_bounds": [[-2], [2]], "model.tanh_mean": False}),
        ("MARWIL", {"env": "Pendulum-v1"}, {"algorithm.advantage_scale": 10, "data.action_bounds": [-1, 1]}),
        ("IQL", {"env": "Pendulum-v1", "expectile": 0.9}, {"algorithm.expectile": 0.9, "algorithm.beta": 0.1}),
        ("CQL", OLD | {"env": "CartPole-v1", "q_model_config": {"fcnet_hiddens": [8]}}, {"model.hidden": [8]}),
    ],
)
def test_an_offline_algorithm_trains_on_its_input(algorithm, config, wanted, recorded, tmp_path):
    path = recorded / f"{config.get('env', 'Pendulum-v1')}.json"
    config = config | {
        "input": [f"local://{path}"],
        "input_read_schema": {"obs": "o"},
        "train_batch_size_per_learner": 4,
    }
    conversion = converted(algorithm, {"env": None} | config, stop={"num_env_steps_trained_lifetime": 12})
    assert not conversion.unsupported
    assert wanted.items() <= dotted(conversion.config).items()
    eager = {"numerics.compile": False, "numerics.threads": 1, "collect_steps": 1}
    row = rl.Trainer(rl.Config(conversion.config, eager), out=tmp_path, verbose=False).run()
    assert row["policies"]["default"]["updates"] == 3


def test_cql_for_continuous_actions_is_not_passed_off_as_ours():
    conversion = converted("CQL", {"env": "Pendulum-v1", "input": "episodes", "min_q_weight": 1})
    assert ([it.key for it in conversion.unsupported], conversion.config["algorithm"]["name"]) == (["run"], "iql")
