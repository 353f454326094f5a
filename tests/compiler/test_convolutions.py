"""Convolutions and their gradients, run as C, give what PyTorch gives."""

import pytest
import torch
from compiler.twins import compiled_results, multiply_bfloat16_as, same_bits
from torch.nn.functional import conv2d

# images, channels, height, width; filters, their height and width; stride; padding
SHAPES = [
    ((6, 4, 20, 20), (16, 4, 4), (2, 2), (0, 0)),
    ((2, 16, 11, 9), (32, 3, 2), (2, 3), (0, 0)),  # strides that leave pixels unseen
    ((3, 3, 8, 7), (5, 3, 3), (1, 1), (1, 2)),
    ((2, 2, 9, 9), (80, 5, 5), (3, 3), (2, 2)),
    ((1, 1, 5, 5), (1, 5, 1), (1, 2), (0, 0)),
    ((4, 20, 16, 16), (16, 3, 3), (1, 1), (0, 0)),  # more rows, and more taps, than one block holds
]


def with_gradients(shapes, dtype=torch.float32, whole=True):
    """Small whole numbers have exact sums in any order, so that a single misplaced tap shows."""
    generator, cases = torch.Generator().manual_seed(0), []

    def draw(*shape):
        values = torch.randint(-2, 3, shape, generator=generator) if whole else torch.randn(shape, generator=generator)
        return values.to(dtype)

    for n, (images, (filters, *kernel), stride, padding) in enumerate(shapes):
        layout = torch.contiguous_format if n % 2 else torch.channels_last
        x, weight = (draw(*it).to(memory_format=layout) for it in (images, (filters, images[1], *kernel)))
        inputs = [it.requires_grad_() for it in (x, weight, draw(filters))]
        cases.append((inputs, stride, padding, draw(*conv2d(*inputs, stride, padding).shape)))

    def function(dtype=dtype):
        results = {}
        for n, (inputs, stride, padding, gradient) in enumerate(cases):
            y = conv2d(*(it.to(dtype) for it in inputs), stride, padding)
            results |= {f"{n} {k}": it for k, it in enumerate((y, *torch.autograd.grad(y, inputs, gradient)))}
        return results

    return function


def test_they_are_exact_on_whole_numbers():
    function = with_gradients(SHAPES)
    exact = {name: it.float() for name, it in function(torch.float64).items()}
    torch.testing.assert_close(compiled_results(function, native=True), exact, rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["floats", "pairs", "tiles"])
def test_bfloat16_is_rounded_once(kind, monkeypatch):
    multiply_bfloat16_as(kind, monkeypatch)
    function = with_gradients(SHAPES if kind == "tiles" else SHAPES[:3], torch.bfloat16)
    exact = {name: it.bfloat16() for name, it in function(torch.float64).items()}
    torch.testing.assert_close(compiled_results(function, native=True), exact, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_threads_do_not_change_a_bit(dtype):
    function = with_gradients(
        [((18, 16, 17, 17), (32, 3, 3), (1, 1), (0, 0))] if dtype == torch.bfloat16 else SHAPES[-1:], dtype, whole=False
    )
    one, two = compiled_results(function), compiled_results(function, threads=2)
    assert all(same_bits(one[name], two[name]) for name in one)


def test_other_kinds_are_left_to_pytorch():
    x, weight = torch.randn(2, 4, 9, 9, requires_grad=True), torch.randn(6, 2, 3, 3, requires_grad=True)

    def function():
        y = conv2d(x, weight, groups=2).sum() + conv2d(x[:, :2], weight, padding=1, dilation=2).square().sum()
        return dict(zip("yxw", (y, *torch.autograd.grad(y, (x, weight)))))

    torch.testing.assert_close(compiled_results(function), function(), rtol=1e-4, atol=1e-3)
