"""`steadyrl check-gpu`, with the CPU as its device."""

import itertools

import pytest
import torch
from support.commands import call

from steadyrl.algorithms import BUILT_IN
from steadyrl.config import numerics
from steadyrl.gpu_check import GpuCheck
from steadyrl.learning.learner import Learner


def table(output):
    header, _, *lines = [[it.strip() for it in line.split("|")[1:-1]] for line in output.splitlines() if "|" in line]
    return {line[0]: dict(zip(header, line)) for line in lines}


@pytest.fixture
def no_compiler(monkeypatch):
    """Compiling takes seconds for each case, and has tests of its own."""
    monkeypatch.setattr(numerics, "toolchain", lambda: None)


def test_a_sound_device_passes(no_compiler):
    assert set(BUILT_IN) <= set(GpuCheck("cpu").cases)
    names = "td3_bc", "ppo-pixels", "tensor-env"
    result = call("check-gpu", "--device", "cpu", "--small", *names)
    assert result.returncode == 0, result.stdout
    assert f"- torch: {torch.__version__}" in result.stdout
    rows = table(result.stdout)
    assert tuple(rows) == names
    assert {(row["two runs"], row["resume"], row["result"]) for row in rows.values()} == {("same", "same", "ok")}


@pytest.mark.parametrize(("size", "two_runs", "message"), [(1e-7, "DIFFER", "not bit-identical"), (1, "", "the CPU")])
def test_a_device_with_errors_fails(size, two_runs, message, no_compiler, monkeypatch):
    learn, calls = Learner.learn, itertools.count()

    def learn_with_errors(self, *arguments):
        learn(self, *arguments)
        self.weights.groups["lr"].vector.add_(size * next(calls))

    monkeypatch.setattr(Learner, "learn", learn_with_errors)
    result = call("check-gpu", "--device", "cpu", "--small", "dqn")
    row = table(result.stdout)["dqn"]
    assert result.returncode == 1 and row["result"] == "FAILED" and message in result.stdout
    assert row["two runs"] == two_runs


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--device", "cuda:99"], "--device is cuda:99, but torch"), (["--device", "cpu", "sacc"], "Did you mean sac?")],
)
def test_bad_input_is_refused(arguments, message):
    result = call("check-gpu", *arguments)
    assert result.returncode == 2 and message in result.stderr and not result.stdout
