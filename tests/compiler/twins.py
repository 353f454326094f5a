"""Runs the same function compiled and eagerly, on equal tensors."""

import pytest
import torch

from steadyrl.compiler import build, compile_step, products, program
from steadyrl.compiler.graph import Call
from steadyrl.compiler.lower import lower
from steadyrl.compiler.record import record


def compiled_results(function, threads=1, native=False):
    """What `function` returns, a dict of tensors, when it runs compiled."""
    outputs = {name: torch.zeros_like(value) for name, value in function().items()}

    def step():
        for name, value in function().items():
            outputs[name].copy_(value.detach())

    if native:
        assert [node.op for node in lower(record(step).calls) if isinstance(node, Call)] == []
    compile_step(step, threads=threads)()
    return outputs


def assert_matches_eager(function, native=True, **tolerances):
    compiled = compiled_results(function, native=native)
    torch.testing.assert_close(compiled, function(), equal_nan=True, **tolerances)


def multiply_bfloat16_as(kind, monkeypatch):
    """As floats, in pairs, or on AMX tiles."""
    if kind == "tiles" and not build.has_amx():
        pytest.skip("needs AMX")
    monkeypatch.setattr(products, "has_bfloat16_dot", lambda: kind != "floats")
    monkeypatch.setattr(program, "has_amx", lambda: kind == "tiles")


def same_bits(one, other):
    return torch.equal(*(x.contiguous().view(-1).view(torch.uint8) for x in (one, other)))
