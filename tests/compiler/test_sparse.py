"""Products that skip the zeros of a ReLU give the bits of those that do not."""

import pytest
import torch
from compiler.twins import compiled_results, same_bits
from torch.nn.functional import conv2d

from steadyrl.compiler import toolchain


@pytest.fixture(params=["", "-mno-avx512f"])
def assert_same_as_in_full(request, monkeypatch):
    monkeypatch.setenv("CC", f"cc {request.param}")
    if toolchain() is None:
        pytest.skip("needs an x86 compiler")

    def check(function):
        skipping = compiled_results(function, threads=2, native=True)
        torch.testing.assert_close(skipping, function(), rtol=1e-3, atol=1e-3, equal_nan=True)
        monkeypatch.setenv("CC", f"cc {request.param} -U__AVX2__")  # which only sparse.h looks at
        in_full = compiled_results(function)
        assert [name for name in in_full if not same_bits(in_full[name], skipping[name])] == []

    torch.manual_seed(0)
    return check


def mostly_zeros(*shape):
    return torch.randn(shape) * (torch.rand(shape) < 0.25)


def test_matrix_products(assert_same_as_in_full):
    shapes = [(100, 64, 64), (64, 192, 100), (530, 320, 130), (70, 128, 33)]
    pairs = [(mostly_zeros(m, k), torch.randn(k, n)) for m, n, k in shapes]
    pairs += [(a.T.contiguous().T, b.T.contiguous().T) for a, b in pairs]
    for value in (torch.inf, torch.nan):
        a, b = mostly_zeros(64, 64), torch.randn(64, 128)
        a[5, 7] = b[40, 100] = value
        pairs.append((a, b))
    underflowing = torch.zeros(64, 64)
    underflowing[:, 0] = 1e-30
    pairs.append((underflowing, torch.ones(64, 128).index_fill(0, torch.tensor(0), -1e-30)))
    assert_same_as_in_full(lambda: {n: a @ b for n, (a, b) in enumerate(pairs)})


def test_convolutions_and_their_gradients(assert_same_as_in_full):
    cases = []
    for channels, side, kernel, stride in [(32, 20, 4, 2), (64, 11, 3, 1), (16, 12, 4, 1)] * 2:
        x, weight = mostly_zeros(21, channels, side, side), torch.randn(64, channels, kernel, kernel)
        if len(cases) >= 3:
            x[3, 1, 4, 1] = weight[5, 9, 2, 1] = torch.nan
        inputs = [it.to(memory_format=torch.channels_last).requires_grad_() for it in (x, weight)]
        gradient = mostly_zeros(*conv2d(*inputs, None, stride).shape).to(memory_format=torch.channels_last)
        cases.append((inputs, stride, gradient))

    def function():
        results = {}
        for n, (inputs, stride, gradient) in enumerate(cases):
            y = conv2d(*inputs, None, stride)
            results |= {f"{n} {k}": it for k, it in enumerate((y, *torch.autograd.grad(y, inputs, gradient)))}
        return results

    assert_same_as_in_full(function)
