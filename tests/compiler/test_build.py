"""Finding a compiler, and the cache of what it builds."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from steadyrl.compiler import NotCompilable, compile_step, toolchain, why_no_builds
from steadyrl.core.errors import RunError
from steadyrl.nets.program import Program

SCRIPT = """
import sys, torch
from steadyrl.compiler import compile_step
torch.manual_seed(0)
shift = int(sys.argv[1])
x, out = torch.zeros(5000 + shift)[shift:].copy_(torch.randn(5000)), torch.zeros(())
compile_step(lambda: out.copy_(x.tanh().sum() + x.view(50, 100).log_softmax(-1).mean()))()
assert "torch._dynamo" not in sys.modules and "sympy" not in sys.modules
print(out.item().hex())
"""


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("STEADYRL_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.delenv("CXX", raising=False)
    return tmp_path / "cache" / "kernels"


def doubled(threads=1):
    x = torch.ones(40_000)
    compile_step(lambda: x.mul_(2), threads=threads)()
    return bool((x == 2).all())


def use_compiler_without(flag, tmp_path, monkeypatch):
    script = tmp_path / "picky-cc"
    script.write_text(f'#!/bin/sh\ncase " $* " in *" {flag} "*) echo "no {flag}" >&2; exit 1;; esac\nexec cc "$@"\n')
    script.chmod(0o700)
    monkeypatch.setenv("CC", str(script))


@pytest.mark.parametrize(
    ("name", "value"), [("CC", "false"), ("CC", "true"), ("CXX", "/no/such"), ("PATH", "/no/such")]
)
def test_without_a_working_compiler_there_is_no_toolchain(name, value, monkeypatch):
    assert toolchain() is not None
    monkeypatch.setenv(name, value)
    assert toolchain() is None
    with pytest.raises(NotCompilable, match="no working C compiler"):
        doubled()


def test_a_cxx_compiler_serves(monkeypatch):
    monkeypatch.setenv("CXX", "c++")
    if toolchain() is None:
        pytest.skip("needs a C++ compiler")
    assert doubled()


def test_a_failing_compiler_is_quoted(tmp_path, monkeypatch):
    use_compiler_without("-shared", tmp_path, monkeypatch)
    with pytest.raises(NotCompilable, match=r"failed.*no -shared"):
        doubled()


def test_a_compiler_that_a_signal_kills_is_started_again(tmp_path, monkeypatch):
    script = tmp_path / "unlucky-cc"
    script.write_text('#!/bin/sh\n[ -e "$0.$#" ] || { : > "$0.$#"; kill -TERM $$; }\nexec cc "$@"\n')
    script.chmod(0o700)
    monkeypatch.setenv("CC", str(script))
    assert doubled()


def test_a_program_does_not_fall_back_because_of_its_machine(tmp_path, monkeypatch):
    use_compiler_without("-shared", tmp_path, monkeypatch)
    assert "no -shared" in why_no_builds()
    with pytest.raises(RunError, match=r"(?s)would change its result.*numerics\.compile"):
        Program(lambda inputs: {"y": inputs["x"] * 2}, {"x": np.ones(3, np.float32)}, compiled=True).run()


def test_threads_do_not_need_openmp(tmp_path, monkeypatch):
    use_compiler_without("-fopenmp", tmp_path, monkeypatch)
    assert doubled(threads=2)


def test_the_cache_is_private_reused_and_free_of_openmp_for_one_thread(cache):
    assert doubled()
    built = {path: path.stat().st_ino for path in cache.iterdir()}
    assert doubled()
    assert built
    assert {path: path.stat().st_ino for path in cache.iterdir()} == built
    assert cache.stat().st_mode & 0o777 == 0o700
    assert not any(b"GOMP" in path.read_bytes() for path in built)


def test_a_damaged_entry_is_rebuilt(cache):
    assert doubled()
    whole = {path: path.read_bytes() for path in cache.iterdir()}
    for path, content in whole.items():
        path.unlink()  # This process has the old file mapped.
        path.write_bytes(content[:5000])
    assert doubled()
    assert {path: path.read_bytes() for path in cache.iterdir()} == whole


def test_a_cache_that_cannot_be_made_is_done_without(cache):
    cache.parent.write_text("a file in the way")
    assert doubled()


def test_a_cache_that_others_can_write_is_not_used(cache):
    cache.mkdir(parents=True)
    cache.chmod(0o777)
    assert doubled()
    assert not list(cache.iterdir())


def test_processes_that_build_at_once_get_the_same_bits_at_any_address():
    runs = [
        subprocess.Popen(
            [sys.executable, "-c", SCRIPT, shift], stdout=subprocess.PIPE, env=os.environ | {"PYTHONHASHSEED": shift}
        )
        for shift in ("0", "3")
    ]
    first, second = (run.communicate(timeout=300)[0] for run in runs)
    assert [run.returncode for run in runs] == [0, 0]
    assert first == second
