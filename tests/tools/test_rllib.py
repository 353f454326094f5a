"""ppo-config.json is `PPOConfig().to_dict()` of Ray 2.61 with a dozen settings changed, and classes by name."""

import json
import re
from pathlib import Path

import pytest
from support import PROJECT, read_lines, summary
from support.commands import call

import steadyrl as rl
from steadyrl.core.documents import Document
from steadyrl.core.tree import dotted
from steadyrl.rllib import convert, experiments_in

REAL_FILES = PROJECT.parent / "shared" / "rllib-configs"
NEEDS_RAYS_CODE = "multi-agent-cartpole-appo"
EAGER = {"numerics.compile": False, "numerics.threads": 1, "resources.workers": 0}
SMALL = """\
pole:
    env: CartPole-v1
    run: PPO
    stop:
        training_iteration: 2
    config:
        lr: .0001
        num_workers: 0
        train_batch_size: 64
        sgd_minibatch_size: 32
        num_sgd_iter: 2
        model:
            fcnet_hiddens: [8]
            vf_share_layers: true
"""
needs_real_files = pytest.mark.skipif(not REAL_FILES.is_dir(), reason="RLlib's own files are not here")


def conversions_of(document):
    return [it for name, experiment in experiments_in(document).items() for it in convert(name, experiment)]


def settings(algorithm, env="CartPole-v1", stop=None, **config):
    return dotted(rl.from_rllib({"env": env, **config}, algorithm, stop=stop).config)


def fates(conversion):
    return {entry.key.removeprefix("config."): entry.fate for entry in conversion.entries}


def assert_starts_training(config, out):
    """Only sizes are cut."""
    config = config | {"env": config["env"]["grid_search"][0]} if isinstance(config["env"], dict) else config
    if config["algorithm"]["name"] in ("ppo", "appo", "impala"):
        sizes = {"algorithm.minibatch_size": 8, "algorithm.epochs": 1}
    else:
        sizes = {"algorithm.batch_size": 2, "algorithm.updates_per_step": 0.125, "algorithm.learning_starts": 8}
        sizes |= {"algorithm.replay.capacity": 64}
    brief = {"num_envs": 1, "collect_steps": 16, "stop": {"steps": 16}, "evaluation": {}, "resources.cpus": 1}
    config = rl.Config({key: it for key, it in config.items() if key != "tune"}, EAGER | sizes | brief)
    assert rl.Trainer(config, out=out).run()["policies"]["default"]["updates"] > 0


@needs_real_files
@pytest.mark.parametrize("name", sorted({path.stem for path in REAL_FILES.glob("*.yaml")} - {NEEDS_RAYS_CODE}))
def test_a_real_file_converts_with_every_key_accounted_for(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    document = Document.read(REAL_FILES / f"{name}.yaml")
    (conversion,), (experiment,) = conversions_of(document), document.data.values()
    keys = {re.sub(r"\.grid_search$|(?<=env_config)\..*", "", key) for key in dotted(experiment)}
    assert {entry.key for entry in conversion.entries} == keys
    assert not conversion.unsupported
    assert_starts_training(conversion.config, tmp_path / "run")


@needs_real_files
def test_policies_are_carried_over_and_their_mapping_function_is_named_as_missing():
    data = Document.read(REAL_FILES / f"{NEEDS_RAYS_CODE}.yaml").data[NEEDS_RAYS_CODE]
    data["config"]["multiagent"]["policies_to_train"] = ["p0", "p1", "p2"]
    conversion = rl.from_rllib(data)
    assert conversion.config["policies"] == {"p0": {}, "p1": {}, "p2": {}, "p3": {"algorithm": {"lr": 0}}}
    assert conversion.config["env"] == "ray.rllib.examples.env.multi_agent:MultiAgentCartPole"
    assert [entry.key for entry in conversion.unsupported] == ["config.multiagent.policy_mapping_fn.type"]


@pytest.mark.parametrize(
    ("workers", "samples", "other"), [(0, 256, "37 at 7"), (2, 128, "37 at 7"), (7, 37, "128 at 2")]
)
def test_the_ratio_that_rllib_used_is_reported_and_fixed(workers, samples, other):
    config = {"env": "CartPole-v1", "num_workers": workers, "train_batch_size": 256, "rollout_fragment_length": 1}
    conversion = rl.from_rllib(config, "SAC")
    assert f"{samples} samples per step at {workers} workers" in conversion.notes[0]
    assert other in conversion.notes[0]
    assert conversion.config["algorithm"]["updates_per_step"] == 1 / max(workers, 1)


def test_a_training_intensity_is_taken_at_its_word_though_one_worker_got_twice_it():
    conversion = rl.from_rllib({"env": "CartPole-v1", "num_workers": 1, "training_intensity": 32}, "DQN")
    assert conversion.config["algorithm"]["updates_per_step"] == 1
    assert "64 samples per step at 1 workers, though training_intensity asks for 32" in conversion.notes[0]


def test_an_ape_x_dict_keeps_its_logging_and_videos_but_not_its_secret(tmp_path):
    config = {"env": "PongNoFrameskip-v4", "num_workers": 4, "num_envs_per_worker": 8, "train_batch_size": 64}
    config |= {"lr": 5e-5, "target_network_update_freq": 20_000, "monitor": True}
    conversion = rl.from_rllib(config | {"logger_config": {"wandb": {"project": "pong", "api_key": "s3cret"}}}, "APEX")
    wanted = {"algorithm.name": "apex", "num_envs": 32, "collect_steps": 1600, "algorithm.updates_per_step": 3 / 64}
    wanted |= {"algorithm.target_sync_every": 6667, "evaluation.video": True, "loggers.wandb.project": "pong"}
    assert wanted.items() <= dotted(conversion.config).items()
    assert "s3cret" not in f"{conversion} {conversion.config}"
    assert_starts_training(conversion.config | {"loggers": []}, tmp_path)


def test_a_whole_ppo_config_has_its_untouched_defaults_listed_apart(tmp_path):
    conversion = rl.from_rllib(json.loads(Path(__file__).with_name("ppo-config.json").read_text()))
    touched = {key for key, fate in fates(conversion).items() if fate != "untouched default"}
    assert touched == {
        *("run", "env", "seed", "lr", "entropy_coeff", "clip_param", "num_epochs", "_train_batch_size_per_learner"),
        *(
            "num_env_runners",
            "num_envs_per_env_runner",
            "_model_config.fcnet_hiddens",
            "_model_config.fcnet_activation",
        ),
    }
    wanted = {"collect_steps": 2048, "num_envs": 8, "model.hidden": [64, 64], "algorithm.kl_penalty": 0.2}
    assert wanted.items() <= dotted(conversion.config).items()
    assert_starts_training(conversion.config, tmp_path)


def test_an_untouched_default_that_cannot_be_kept_is_unsupported():
    whole = json.loads(Path(__file__).with_name("ppo-config.json").read_text())
    conversion = rl.from_rllib(whole | {"policies": ["a", "b"]})
    assert [entry.key for entry in conversion.unsupported] == ["config.policy_mapping_fn"]


def test_rllibs_defaults_apply_where_it_is_silent_and_not_ours(tmp_path):
    with rl.Trainer(rl.Config(rl.from_rllib({"env": "Pendulum-v1"}, "PPO").config, EAGER), out=tmp_path) as trainer:
        used = dotted(trainer.config.to_dict())
    algorithm = {"lr": 5e-5, "gamma": 0.99, "epochs": 30, "minibatch_size": 128, "clip": 0.3, "gae_lambda": 1.0}
    algorithm |= {"value_coef": 1.0, "kl_penalty": 0.2, "target_kl": None, "grad_clip": None}
    wanted = {"algorithm": algorithm, "model": {"hidden": [256, 256], "std": "state"}, "collect_steps": 4000}
    assert dotted(wanted | {"observations": {"normalize": False}, "stop": {"steps": None}}).items() <= used.items()


@pytest.mark.parametrize(
    ("algorithm", "config", "wanted"),
    [
        ("PPO", {"env": "Humanoid-v1"}, {"env": "Humanoid-v5"}),
        ("PPO", {"env": "HalfCheetah-v3"}, {"env": "HalfCheetah-v5"}),
        ("PPO", {"env": "Pendulum-v0"}, {"env": "Pendulum-v1"}),
        ("PPO", {"env": "CartPole-v0"}, {"env": "CartPole-v0"}),
        ("DQN", {"env": "PongDeterministic-v4"}, {"env": "PongNoFrameskip-v4", "algorithm.reward_clip": 1.0}),
        ("PPO", {"horizon": 100}, {"max_episode_steps": 100}),
        ("PPO", {"lr": 1, "lr_schedule": [[0, 0.1], [1e6, 0]]}, {"algorithm.lr": [[0, 0.1], [1_000_000, 0]]}),
        ("PPO", {"train_batch_size_per_learner": 500, "num_learners": 2}, {"collect_steps": 1000}),
        ("PPO", {"sample_batch_size": 200, "vf_clip_param": 5}, {"algorithm.value_clip": 5}),
        ("PPO", {"model": {"use_lstm": True}}, {"model.memory": "lstm", "model.sequence_length": 16}),
        ("PPO", {"stop": {"time_total_s": 90, "training_iteration": 3}}, {"stop.minutes": 1.5, "stop.steps": 12_000}),
        (
            "PPO",
            {"evaluation_interval": 1, "stop": {"evaluation/sampler_results/episode_reward_mean": -3}},
            {"stop.evaluation.return_mean": -3},
        ),
        ("IMPALA", {}, {"collect_steps": 500, "policy_lag": 1, "algorithm.value_coef": 0.25, "model.shared": True}),
        (
            "IMPALA",
            {"num_workers": 7, "num_envs_per_worker": 3},
            {"collect_steps": 1500, "algorithm.minibatch_size": 500},
        ),
        ("IMPALA", {"train_batch_size": 300, "stop": {"training_iteration": 2}}, {"stop.steps": 20_400}),
        ("APPO", {"circular_buffer_iterations_per_batch": 3, "num_epochs": 2}, {"algorithm.epochs": 6}),
        ("APPO", {"num_workers": 1}, {"algorithm.epochs": 1, "algorithm.clip": 0.4}),
        (None, {"vtrace": True, "clip_param": 0.1}, {"algorithm.name": "appo", "algorithm.epochs": 2}),
        ("DQN", {"num_atoms": 51, "noisy": True}, {"algorithm.name": "rainbow", "algorithm.support": [-10, 10]}),
        ("DQN", {"n_step": 5}, {"collect_steps": 5, "algorithm.updates_per_step": 0.2}),
        (
            "DQN",
            {"schedule_max_timesteps": 2e6, "exploration_fraction": 0.1, "exploration_final_eps": 0.01},
            {"algorithm.epsilon": [[0, 1], [200_000, 0.01]]},
        ),
        ("SAC", {"replay_buffer_config": {"prioritized_replay": False}}, {"algorithm.replay.prioritized": True}),
        ("SAC", {"buffer_size": 1000}, {"algorithm.replay.prioritized": False}),
        ("SAC", {"actor_lr": 3e-5}, {"algorithm.actor_lr": 3e-5, "algorithm.critic_lr": 3e-4}),
        ("APEX", {"training_intensity": 4, "target_network_update_freq": 500}, {"algorithm.target_sync_every": 125}),
    ],
)
def test_keys_keep_their_meaning(algorithm, config, wanted):
    assert wanted.items() <= settings(algorithm, **config).items()


def test_what_v_trace_here_cannot_do_is_named_and_the_rest_trains(tmp_path):
    lacking = {"vtrace": False, "use_kl_loss": True, "vtrace_clip_rho_threshold": 2, "replay_proportion": 0.5}
    rest = {"env": "CartPole-v1", "opt_type": "rmsprop", "decay": 0.9, "broadcast_interval": 3, "kl_coeff": 0.5}
    conversion = rl.from_rllib(lacking | rest, "APPO")
    assert {key for key, fate in fates(conversion).items() if fate == "unsupported"} == lacking.keys()
    assert conversion.config["algorithm"]["optimizer_config"] == {"alpha": 0.9, "momentum": 0, "eps": 0.1}
    assert_starts_training(conversion.config, tmp_path)


def test_a_grid_stays_one_unless_it_decides_several_settings():
    config = {"env": "CartPole-v1", "lr": {"grid_search": [0.1, 0.2]}, "num_workers": {"grid_search": [2, 7]}}
    two, seven = conversions_of(Document.of({"cars": {"run": "DQN", "config": config}}))
    assert (two.name, seven.name) == ("cars-num_workers=2", "cars-num_workers=7")
    assert [it.config["algorithm"]["updates_per_step"] for it in (two, seven)] == [1 / 2, 1 / 7]
    assert seven.config["algorithm"]["lr"] == {"grid_search": [0.1, 0.2]}


def test_train_takes_an_rllib_file_and_prints_the_account_that_import_does(tmp_path):
    (file := tmp_path / "pole.yaml").write_text(SMALL)
    imported = call("import-rllib", file, "--out", tmp_path / "ours.yaml")
    eager = [f"{key}={value}" for key, value in EAGER.items()]
    direct = call("train", file, *eager, "--out", tmp_path / "direct")
    assert "sgd_minibatch_size: 32 -> algorithm.minibatch_size" in direct.stderr
    assert direct.stderr.strip() in imported.stdout
    call("train", tmp_path / "ours.yaml", *eager, "--out", tmp_path / "converted")
    assert summary(tmp_path / "direct")["steps"] == 128
    assert summary(tmp_path / "direct")["policies"] == summary(tmp_path / "converted")["policies"]


def test_tune_takes_an_rllib_grid_and_train_points_to_it(tmp_path):
    (file := tmp_path / "pole.yaml").write_text(SMALL.replace("num_sgd_iter: 2", "num_sgd_iter: {grid_search: [1, 3]}"))
    assert "Use: steadyrl tune" in call("train", file).stderr
    tuned = call("tune", file, "numerics.compile=false", "--out", tmp_path / "study")
    assert (tuned.returncode, "Carried over" in tuned.stderr) == (0, True), tuned.stderr
    trials = sorted((tmp_path / "study" / "trials").iterdir())
    assert [read_lines(trial / "metrics.jsonl")[-1]["policies"]["default"]["updates"] for trial in trials] == [4, 12]


def test_several_experiments_get_a_file_each_though_one_is_refused(tmp_path):
    others = SMALL.replace("pole:", "../second:") + SMALL.replace("pole:", "third:").replace("PPO", "A3C")
    (file := tmp_path / "all.yaml").write_text(SMALL + others)
    result = call("import-rllib", file, "--out", tmp_path / "new" / "c.yaml")
    assert (result.returncode, result.stderr) == (
        2,
        f"Error: {file}:31: run is A3C, which steadyrl cannot convert. The nearest is IMPALA.\n",
    )
    assert sorted(path.name for path in (tmp_path / "new").iterdir()) == ["c-_second.yaml", "c-pole.yaml"]


def test_an_unsupported_key_stops_train_and_is_written_into_the_converted_file(tmp_path):
    (file := tmp_path / "pole.yaml").write_text(SMALL + "        entropy_coef: 0.01\n")
    refused = call("train", file, "--out", tmp_path / "run")
    assert (refused.returncode, (tmp_path / "run").exists()) == (2, False)
    assert "Did you mean entropy_coeff?" in refused.stderr
    assert "# LEFT OUT: config.entropy_coef" in call("import-rllib", file).stdout
    assert "exists, and differs" in call("import-rllib", file, "--out", file).stderr


@pytest.mark.parametrize(
    "saved",
    [
        SMALL.replace("\n", "\r\n").encode("utf-8-sig"),
        SMALL.encode("utf-16"),
        SMALL.replace(".0001", "1e-4").replace("true", "True").replace("PPO", "ppo").encode(),
        SMALL.replace("64", '"64"').replace("true", "yes").replace("[8]", "[8.0]").encode(),
    ],
)
def test_a_file_as_people_save_it_converts_the_same(saved, tmp_path):
    (tmp_path / "clean.yaml").write_text(SMALL)
    (tmp_path / "saved.yaml").write_bytes(saved)
    assert (
        call("import-rllib", tmp_path / "saved.yaml").stdout
        == call("import-rllib", tmp_path / "clean.yaml").stdout
        != ""
    )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (".0001", "fast", r":7: config.lr is 'fast', but it must be a number"),
        ("64", "0", r":9: config.train_batch_size is 0, but it must be at least 1"),
        ("    run: PPO\n", "", r":1: run is missing"),
        ("    env: CartPole-v1\n", "", r":1: env must name the env"),
        ("[8]", "{grid_search: 8}", r":13: config.model.fcnet_hiddens must be \{grid_search: \[...\]\}"),
        ("    config:", "config:", r":6: config is no experiment"),
        ("PPO\n", "DQN\n    config.exploration_config.type: Curiosity\n", "Curiosity, which steadyrl does not have"),
    ],
)
def test_a_mistake_is_named_with_its_line(old, new, message, tmp_path):
    (file := tmp_path / "pole.yaml").write_text(SMALL.replace(old, new))
    result = call("import-rllib", file)
    assert result.returncode == 2
    assert re.search(message, result.stderr), result.stderr
