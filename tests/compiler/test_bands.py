"""Work that is run a few rows at a time gives the bits of work that is run whole."""

import math

import pytest
import torch
from compiler.twins import compiled_results, same_bits
from torch import nn

from steadyrl.compiler import bands, compile_step
from steadyrl.compiler.graph import Band
from steadyrl.compiler.lower import lower
from steadyrl.compiler.record import record
from steadyrl.compiler.schedule import schedule

ROWS = 96


@pytest.fixture(autouse=True)
def tiny_cache(monkeypatch):
    monkeypatch.setattr(bands, "FITS_THE_CACHE", 2048)
    monkeypatch.setattr(bands, "WORTH_PARTING", 1)


def bands_of(step, threads):
    return [node for node in bands.band(schedule(lower(record(step).calls)), threads) if isinstance(node, Band)]


def network_with_gradients(dtype):
    torch.manual_seed(0)
    layers = [nn.Conv2d(2, 16, 3, 2), nn.ReLU(), nn.Conv2d(16, 16, 3, padding=1), nn.Tanh(), nn.Flatten()]
    network = nn.Sequential(*layers, nn.Linear(256, 128), nn.LayerNorm(128), nn.ReLU(), nn.Linear(128, 3))
    network, images = network.to(memory_format=torch.channels_last), torch.randint(256, (ROWS, 2, 9, 9)).byte()

    def function():
        with torch.autocast("cpu", enabled=dtype == torch.bfloat16):
            result = network(images / 255).float().log_softmax(-1)
        gradients = torch.autograd.grad(result.square().mean(), list(network.parameters()))
        return {"result": result, **{str(n): gradient for n, gradient in enumerate(gradients)}}

    return function


def rows_that_need_other_rows():
    torch.manual_seed(0)
    x, order = torch.randn(ROWS, ROWS), torch.randperm(ROWS)

    def function():
        rowwise = [(x + n).softmax(-1) for n in range(6)]
        overwritten = rowwise[5].clone()
        seen = overwritten[0] * overwritten.exp().sum(-1, keepdim=True)
        overwritten[ROWS // 2 :] += 1
        return {
            "centred": (rowwise[0] - rowwise[0].mean(0)).softmax(-1),
            "transposed": rowwise[1] + rowwise[1].T,
            "shifted": (rowwise[2][2:] - rowwise[2][:-2]).softmax(-1),
            "gathered": rowwise[3][order].softmax(-1),
            "squared": (rowwise[4] @ rowwise[4]).tanh(),
            "seen": seen,
            "overwritten": overwritten,
        }

    return function


@pytest.mark.parametrize(
    ("make", "threads"),
    [
        (lambda: network_with_gradients(torch.float32), 3),
        (lambda: network_with_gradients(torch.bfloat16), 2),
        (rows_that_need_other_rows, 2),
    ],
)
def test_parting_changes_no_bit(make, threads, monkeypatch):
    function, places = make(), {}
    places |= {name: torch.zeros_like(value) for name, value in function().items()}
    found = bands_of(lambda: [places[name].copy_(value.detach()) for name, value in function().items()], threads)
    assert any(view.buffer.per_thread for band in found if band.parts > threads for view in band.writes)
    parted = compiled_results(function, threads)
    monkeypatch.setattr(bands, "WORTH_PARTING", math.inf)
    whole = compiled_results(function)
    assert [name for name in whole if not same_bits(whole[name], parted[name])] == []


def test_an_index_out_of_range_in_the_last_part_is_raised():
    x, index, out = torch.ones(ROWS, 32), torch.zeros(ROWS, 32, dtype=torch.int64), torch.zeros(ROWS)

    def step():
        out.copy_(x.gather(1, index).sum(-1))

    assert bands_of(step, 2)
    compiled = compile_step(step, threads=2)
    index[-1, 0] = 32
    with pytest.raises(IndexError):
        compiled()


def test_a_length_without_fitting_divisors_is_not_cut_into_single_elements():
    x, out = torch.ones(10_007), torch.zeros(10_007)
    assert bands_of(lambda: out.copy_(x.exp() * x.sum()), 2) == []


@pytest.mark.parametrize("rows", [16, 32])
def test_a_product_of_few_rows_has_the_same_bits_on_any_threads(rows):
    x, weight = torch.randn(rows, 256), torch.randn(16, 256)
    one, two = (compiled_results(lambda: {"y": (x.exp() @ weight.T).neg()}, threads) for threads in (1, 2))
    assert same_bits(one["y"], two["y"])
