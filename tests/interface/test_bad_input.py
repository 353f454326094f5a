"""Bad input gets one message with the place, the cause and the remedy, before anything starts."""

import importlib.util
import sys

import pytest
from support import small, summary
from support.envs import Walk

import steadyrl as rl
from steadyrl.cli import main


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs the command line in this process, and returns its exit status and what it said."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["steadyrl", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_:
            main()
        return exit_.value.code, "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("algorithm:\n  gama: 0.9", "bad.yaml:3: algorithm.gama is not a setting. Did you mean gamma?"),
        ("num_env: 4", "bad.yaml:2: num_env is not a setting. Did you mean num_envs?"),
        ("algorithm: {lr: fast}", "bad.yaml:2: algorithm.lr is 'fast', but it must be a number"),
        ("algorithm: {gamma: 1.5}", "must be at most 1"),
        ("algorithm: pop", "Did you mean ppo?"),
        ("collect_steps: 64\nalgorithm:\n  minibatch_size: 128", "bad.yaml:4: algorithm.minibatch_size is 128, but"),
        ("model:\n  initial_log_std: -1", "bad.yaml:3: model.initial_log_std would have no effect"),
        ("model: {shared: true, value_hidden: [8]}", "model.value_hidden would have no effect"),
        ("model: {memory: lstm}\nalgorithm: {minibatch_size: 100}", "multiple of model.sequence_length"),
        ("env_config: {gravty: 3}", "bad.yaml:2: env_config.gravty is not an argument of the env"),
        ("stop: {return: 100}", "Did you mean return_"),
        ("stop: {evaluation: {return_mean: 1}}", "Set evaluation.every"),
        ("seed: 1\nseed: 2", "bad.yaml:3"),
        ("numerics: {device: 'cuda:99'}", "Use cpu"),
        ("policies: {a: {}}\npolicy_map: {agent: b}", "not under policies"),
        ("policies:\n  a:\n    algorithm:\n      clp: 1", "bad.yaml:5: policies.a.algorithm.clp"),
    ],
)
def test_a_mistake_in_a_file(cli, text, message, tmp_path):
    (tmp_path / "bad.yaml").write_text(f"env: CartPole-v1\n{text}\n")
    status, said = cli("train", "bad.yaml")
    assert (status, said.count("\n")) == (2, 1), said
    assert message in said
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "Cartpole-v1"], "Did you mean CartPole-v1?"),
        (["train", "LunarLander-v2"], "LunarLander-v3"),
        (["train", "HalfCheetah-v3"], "HalfCheetah-v5"),
        (["train", "missing.py:Env"], "there is no"),
        (["train", "no_such_package:Env"], "cannot be found"),
        (["train", "support.envs:Wlak"], "Did you mean Walk?"),
        (["train", "missing.yaml"], "does not exist"),
        (["train", "CartPole-v1", "lr=0.1"], "algorithm.lr"),
        (["train", "CartPole-v1", "--workers", "-1"], "at least 0"),
        (["train", "CartPole-v1", "--resume"], "--out"),
        (["train", "CartPole-v1", "--seed", "3"], "without dashes: seed=3"),
        (["train", "CartPole-v1", "--total_timesteps=1000"], "without dashes: stop.steps=1000"),
        (["train", "CartPole-v1", "--model.hidden", "[8, 8]"], "without dashes: 'model.hidden=[8, 8]'"),
        (["eval", "run", "--seed", "--json"], "without dashes: evaluation.seed=VALUE"),
        (["train", "CartPole-v1", "stop.steps=50k"], "as in 50_000 or 5e4"),
        (["resume", "nowhere"], "does not exist"),
        (["eval", "."], "not a run"),
    ],
)
def test_a_mistake_on_the_command_line(cli, arguments, message):
    status, said = cli(*arguments)
    assert (status, said.count("\n")) == (2, 1), said
    assert message in said


def test_a_missing_extra_gives_the_command_that_installs_it(cli, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "mujoco" else find(name))
    status, said = cli("train", "Hopper-v5")
    assert (status, "steadyrl[mujoco]" in said) == (2, True)


@pytest.mark.parametrize("workers", [0, 2])
def test_an_exception_in_the_env_shows_the_users_own_traceback(cli, workers, tmp_path):
    (tmp_path / "own.py").write_text(
        "from support.envs import Walk\n\nclass Own(Walk):\n    def __init__(self, env_index):\n"
        "        super().__init__()\n        self.index = env_index\n\n"
        "    def step(self, action):\n        1 / (self.index - 5)\n        return super().step(action)\n"
    )
    status, said = cli("train", "own.py:Own", "numerics.compile=false", "--workers", workers, "--out", "run")
    error = said[said.index("Error: ") :]
    assert (status, summary(tmp_path / "run")["status"]) == (1, "failed")
    assert all(part in error for part in ("Env 5", 'own.py", line 9', "1 / (self.index - 5)", "ZeroDivisionError"))
    assert "steadyrl/" not in error.replace(str(tmp_path), "")


@pytest.mark.parametrize(
    ("result", "message"),
    [((1, 2), "must return .*returned 2 values"), (([1.0], 0, False, False, {}), r"shape is \(1,\), not \(2,\)")],
)
def test_an_env_that_breaks_its_api_is_told_how(result, message, tmp_path):
    class Broken(Walk):
        def step(self, action):
            return result

    with pytest.raises(rl.RunError, match=message):
        rl.Trainer(small(Broken), out=tmp_path).run()


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbfenv: CartPole-v1\r\nalgorithm: {name: PPO, lr: 3e-4}\r\nstop: {steps: 100_000}\r\n",
        "env: CartPole-v1\nalgorithm: {name: ppo, lr: 0.0003}\nstop: {steps: 1e5}\n".encode("utf-16"),
        b'{"env": "CartPole-v1", "algorithm": {"lr": 3e-4}, "stop": {"steps": 100000}}',
    ],
)
def test_a_file_as_people_save_it_gives_the_same_run(content, tmp_path):
    (tmp_path / "config.yaml").write_bytes(content)
    for name, config in [
        ("clean", rl.Config("CartPole-v1", {"algorithm.lr": 3e-4, "stop.steps": 100_000})),
        ("saved", tmp_path / "config.yaml"),
    ]:
        rl.Trainer(config, out=tmp_path / name).close()
    assert (tmp_path / "saved/config.yaml").read_text() == (tmp_path / "clean/config.yaml").read_text()
