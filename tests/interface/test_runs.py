"""The run folder, limits, evaluation and what the terminal shows."""

import json
import pickle
import re
from pathlib import Path

import gymnasium as gym
import pytest
import torch
from support import command, events, read_lines, rows, script, small, summary, train
from support.commands import call
from support.envs import Walk
from support.probes import Chain

import steadyrl as rl
from steadyrl.config.numerics import multiplies_bfloat16
from steadyrl.driver.assembly import evaluation_resources


def test_a_library_run_is_silent_and_returns_the_rows_it_writes(tmp_path, capfd):
    returned = []
    with rl.Trainer(small(Walk, report_every=100, stop={"steps": 300}), out=tmp_path) as trainer:
        while not trainer.done:
            returned.append(trainer.train())
    assert capfd.readouterr() == ("", "")
    assert returned == read_lines(tmp_path / "metrics.jsonl")
    assert [row["steps"] for row in returned] == [128, 256, 320]
    assert (returned[0]["return_mean"], returned[-1]["custom"].keys()) == (None, {"distance", "success"})
    assert {"seconds", "steps_per_second", "envs_seconds", "acting_seconds", "learning_seconds"} <= returned[0][
        "time"
    ].keys()
    assert summary(tmp_path)["status"] == "finished"
    assert trainer.config.algorithm.minibatch_size == 32
    with pytest.raises(rl.InputError, match="raise that limit"):
        trainer.train()


@pytest.mark.parametrize(
    ("stop", "steps"),
    [
        ({"return_mean": 3}, 128),  # the first iteration ends 20 episodes, but the window is 30
        ({"length_mean": {"below": 3}}, 128),
        ({"episodes": 1}, 64),
        ({"policies.default.updates": 9}, 192),
    ],
)
def test_any_metric_can_stop_a_run_whatever_the_reports(stop, steps, tmp_path):
    config = small(Chain, env_config={"rewards": [1, 1, 1]}, episode_window=30, report_every=1000, stop=stop)
    assert train(config, tmp_path)["steps"] == steps


def test_a_limit_on_a_metric_that_never_comes_is_pointed_out(tmp_path):
    with pytest.warns(RuntimeWarning, match="Did you mean custom.success"):
        train(small(Walk, env_config={"length": 2}, stop={"custom.sucess": 2}), tmp_path)


def test_a_factory_in_rllibs_style_gets_the_whole_mapping(tmp_path):
    seen = []

    def make(env_config):
        seen.append((env_config["length"], env_config.worker_index))
        return Walk(length=env_config["length"])

    evaluation = {"every": 64, "episodes": 2, "env_config": {"length": 9}}
    train(small(make, env_config={"length": 5}, evaluation=evaluation), tmp_path)
    assert seen == [(5, 1), (5, 2), (5, 3), (5, 4), (9, 5), (9, 6)]
    assert (rows(tmp_path)[-1]["length_mean"], rows(tmp_path)[-1]["evaluation"]["length_mean"]) == (5, 9)


@pytest.mark.parametrize(("by", "mode"), [("return_mean", "max"), ("custom.distance", "min")])
def test_the_best_policy_is_kept_and_scores_as_it_did(by, mode, tmp_path):
    evaluation = {"every": 64, "episodes": 5, "best_by": by, "best_mode": mode}
    train(small(Walk, evaluation=evaluation, checkpoint={"every": 64}, algorithm={"lr": 0.05}), tmp_path)
    scores = [event["evaluation"] for event in events(tmp_path, "evaluation")]
    best = max(scores, key=lambda it: it["return_mean"] if mode == "max" else -it["custom"]["distance"])
    assert rl.evaluate(tmp_path, checkpoint="best") == best
    assert rl.evaluate(tmp_path, {"resources.workers": 2}, checkpoint=192) == scores[2]
    assert rl.evaluate(tmp_path, {"evaluation.sample": True}) != rl.evaluate(tmp_path) == scores[3]


def test_a_loaded_policy_plays_as_it_is_evaluated_and_needs_no_pickle(tmp_path, monkeypatch):
    class SameStart(gym.Wrapper):
        def __init__(self):
            super().__init__(gym.make("Pendulum-v1"))

        def reset(self, **arguments):
            return self.env.reset(seed=1)

    train(small(SameStart), tmp_path)
    expected = rl.evaluate(tmp_path, {"env": SameStart}, episodes=1)["return_mean"]
    for name in ("load", "loads", "Unpickler"):
        monkeypatch.setattr(pickle, name, None)
    policy, env, total = rl.load_policy(tmp_path), SameStart(), 0
    observation, _ = env.reset()
    for _ in range(200):
        observation, reward, *_ = env.step(policy.act(observation))
        total += reward
    assert total == pytest.approx(expected, rel=1e-4)
    with pytest.raises(rl.InputError, match=r"shape is \(2,\), not \(3,\)"):
        policy.act([0, 0])


def test_the_command_line_trains_in_plain_lines_and_evaluates_as_json(tmp_path, monkeypatch):
    (tmp_path / "own.py").write_text(
        "import gymnasium\n\ndef make():\n    print('chatter')\n    return gymnasium.make('CartPole-v1')\n"
    )
    monkeypatch.chdir(tmp_path)
    trained = call("train", "own.py:make", "stop.steps=3e3", "numerics.compile=false", "algorithm.epochs=1")
    assert (trained.returncode, trained.stderr) == (0, "")
    assert "\x1b" not in trained.stdout
    assert re.search(r"step +3,072 +return", trained.stdout)
    suggested = re.search("steadyrl (eval .*) --episodes", trained.stdout)[1].split()
    assert json.loads(command(*suggested, "--episodes", 3, "--json", cwd=tmp_path).stdout)["episodes"] == 3


def test_a_terminal_gets_the_live_view(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    train(small(Walk, env_config={"length": 5}), tmp_path, verbose=True)
    shown = capsys.readouterr().out
    assert all(part in shown for part in ("progress", "256 of 256", "▁", "entropy", "envs", "acting", "learning"))


def test_help_imports_nothing_heavy(tmp_path):
    text = "import sys\nimport steadyrl.cli\nprint({'torch', 'numpy', 'pydantic', 'gymnasium'} & set(sys.modules))"
    assert script(text, tmp_path).stdout == "set()\n"


def test_evaluations_wait_until_training_looks_good(tmp_path):
    config = small(Walk, env_config={"length": 5}, stop={"steps": 128})
    earned = train(config, tmp_path / "plain")["return_mean"]
    for name, least in {"low": earned - 1000, "high": earned + 1000}.items():
        train(config | {"evaluation": {"every": 128, "episodes": 1, "from_return": least}}, tmp_path / name)
    assert [len(events(tmp_path / name, "evaluation")) for name in ("low", "high")] == [1, 0]


@pytest.mark.parametrize(("each", "workers"), [({}, 3), ({"gpus": 0.5}, 2), ({"custom": {"licence": 1}}, 2)])
def test_evaluation_takes_the_learners_core_only_if_a_worker_needs_nothing_else(each, workers):
    training = rl.Config(small(Walk, resources={"workers": 2, "backend": "ray", **each})).resources
    assert [evaluation_resources(training, lag).workers for lag in (0, 1)] == [2, workers]


def test_precision_is_resolved_on_a_torch_that_lists_no_capabilities(monkeypatch):
    expected = multiplies_bfloat16("cpu")
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: not expected)
    monkeypatch.delattr(torch.cpu, "get_capabilities", raising=False)
    assert multiplies_bfloat16("cpu") != expected


def test_a_run_starts_on_a_torch_that_lists_no_capabilities(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    monkeypatch.delattr(torch.cpu, "get_capabilities", raising=False)
    assert train(small(Walk, stop={"steps": 64}), tmp_path)["steps"] == 64


def test_automatic_precision_follows_the_cpu_and_is_recorded(tmp_path):
    info = Path("/proc/cpuinfo")
    if not info.exists():
        pytest.skip("needs Linux, to read the CPU's flags")
    train(small(Walk, stop={"steps": 1}, numerics={"precision": "auto", "compile": False, "device": "cpu"}), tmp_path)
    expected = "bf16" if "avx512_bf16" in info.read_text() else "fp32"
    assert rl.Config(tmp_path / "config.yaml").numerics.precision == expected
