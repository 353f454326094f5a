"""Whole steps: state changed in place, real models, and bit-identical results every time."""

import copy
import random

import numpy as np
import pytest
import torch
from compiler.twins import assert_matches_eager, compiled_results, same_bits
from torch import nn

from steadyrl.compiler import compile_step, parallel


class Recurrent(nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.cell = cell

    def forward(self, x):
        state = None
        for row in x:
            state = self.cell(row, state)
        return state[0] if isinstance(state, tuple) else state


class Frames(nn.Module):
    def forward(self, x):
        return x.contiguous(memory_format=torch.channels_last) / 255


def mlp(width=64):
    return nn.Sequential(nn.Linear(17, width), nn.Tanh(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 6))


def cnn():
    layers = Frames(), nn.Conv2d(4, 8, 4, 2), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(128, 9)
    return nn.Sequential(*layers, nn.LayerNorm(9), nn.Linear(9, 2))


def with_gradients(model, x, bfloat16=False):
    def function():
        with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
            y = model(x)
        y = (y[0] if isinstance(y, tuple) else y).float()
        gradients = torch.autograd.grad(y.square().mean(), list(model.parameters()))
        return {"y": y, "gradient": torch.cat([gradient.flatten() for gradient in gradients])}

    return function


MODELS = {  # The model, its input, and whether all of it runs as C.
    "mlp": lambda: (mlp(), torch.randn(50, 17), True),
    "cnn": lambda: (cnn(), torch.randint(256, (16, 4, 18, 18), dtype=torch.uint8), False),
    "lstm cell": lambda: (Recurrent(nn.LSTMCell(5, 20)), torch.randn(4, 7, 5), True),
    "gru": lambda: (nn.GRU(5, 20), torch.randn(4, 7, 5), True),
    "lstm": lambda: (nn.LSTM(5, 20), torch.randn(4, 7, 5), False),
    "attention": lambda: (nn.TransformerEncoderLayer(8, 2, 16, 0, "gelu"), torch.randn(5, 3, 8), False),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("name", MODELS)
def test_a_models_gradients_match(name):
    model, x, native = MODELS[name]()
    assert_matches_eager(with_gradients(model, x), native, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ["mlp", "cnn"])
def test_gradients_match_under_autocast(name):
    model, x, native = MODELS[name]()
    assert_matches_eager(with_gradients(model, x, bfloat16=True), native, rtol=0.02, atol=0.01)


def trainer(model, x, rate):
    """Gradient descent on one flat vector, which skips an update that is not finite."""
    flat = nn.utils.parameters_to_vector(model.parameters()).detach()
    nn.utils.vector_to_parameters(flat, model.parameters())

    def step():
        gradient = with_gradients(model, x)()["gradient"]
        flat.copy_(torch.where(gradient.norm().isfinite(), flat - rate * gradient, flat))

    return step, flat


def test_training_follows_its_inputs_and_guards():
    model, x, rate = mlp(), torch.zeros(32, 17), torch.tensor(0.0)
    (eager, expected), (step, weights) = trainer(copy.deepcopy(model), x, rate), trainer(model, x, rate)
    step = compile_step(step)
    for update in range(6):
        before = weights.clone()
        x.normal_()[3, 3] = torch.nan if update == 2 else 0
        rate.fill_(0.1 * update)
        eager(), step()
        assert same_bits(weights, before) == (update in (0, 2))
        torch.testing.assert_close(weights, expected)


def test_compiling_leaves_no_trace_and_random_draws_follow_eagers():
    model, x = nn.Sequential(mlp(), nn.BatchNorm1d(6), nn.Dropout(), nn.Linear(6, 1)), torch.randn(32, 17)
    twin = copy.deepcopy(model)
    (eager, _), (step, _) = trainer(twin, x, 0.1), trainer(model, x, 0.1)
    state = torch.get_rng_state()
    step = compile_step(step)
    assert torch.equal(torch.get_rng_state(), state)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)
    for run in (eager, step):
        torch.set_rng_state(state)
        run(), run()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_a_generator_is_restored_and_unused_draws_still_advance_it():
    generator, twin, out = torch.Generator().manual_seed(3), torch.Generator().manual_seed(3), torch.zeros(4)

    def draw(source):
        torch.rand(9, generator=source)
        return torch.randn(4, generator=source)

    compile_step(lambda: out.copy_(draw(generator)))()
    assert same_bits(out, draw(twin))


def test_constants_numpy_arrays_and_out_arguments_work_under_inference_mode():
    array, layer, out = np.zeros((3, 2), np.float32), nn.Linear(2, 1), torch.zeros(3, 1)

    @torch.inference_mode()
    def step():
        total = torch.tensor([1.0, 2.0])
        total += torch.from_numpy(array).sum(0) * torch.from_numpy(np.array([1, -1], np.float32))
        torch.cumsum(layer(total.expand(3, 2)), 0, out=out)

    compiled = compile_step(step)
    array += 2
    compiled(), compiled()
    torch.testing.assert_close(out[:, 0], layer(torch.tensor([7.0, -4.0])) * torch.arange(1, 4))


@pytest.mark.parametrize("seed", range(6))
def test_writes_through_overlapping_views_keep_their_order(seed, monkeypatch):
    for free in ("FORK", "SIGNAL", "BYTE_BETWEEN_CORES"):  # So that even these are shared out among threads.
        monkeypatch.setattr(parallel, free, 0)
    monkeypatch.setattr(parallel, "SHARING_OVERHEAD", 9)

    def step(state):
        rng = random.Random(seed)
        tensors = [state[0], state[1], state[0] + 1, state[1] * 2]

        def view(x, kind):
            i, j = rng.randrange(3), rng.randrange(3)
            squares = x[i : i + 4], x[i : i + 4].T, x.view(4, 20)[:, j : j + 4]
            return [x, x[j : j + 17], x[:, j], rng.choice(squares), x[i, j]][kind]

        for _ in range(60):
            kind, (target, source) = rng.randrange(5), rng.sample(tensors, 2)
            a, b = view(target, kind), view(source, rng.choice([kind, 4]))
            match rng.randrange(5):
                case 0:
                    a.copy_(b)
                case 1:
                    a.sub_(b).clamp_(-99, 99)
                case 2:
                    a.copy_(view(target, kind) + b)
                case 3:
                    a.add_(b.amax() - view(target, 4))
                case 4:
                    tensors.append(target - source)
        state[1].add_(sum(tensors[2:]))

    state = torch.randint(9, (2, 20, 4)).float()
    expected = state.clone()
    compiled = compile_step(lambda: step(state), threads=1 + seed % 3)
    for _ in range(2):
        compiled(), step(expected)
        assert torch.equal(state, expected)


@pytest.mark.parametrize("bfloat16", [False, True])
def test_threads_do_not_change_a_bit(bfloat16):
    function = with_gradients(mlp(200), torch.randn(203, 17), bfloat16)
    one, three = compiled_results(function), compiled_results(function, threads=3)
    assert all(same_bits(one[name], three[name]) for name in one)


@pytest.mark.parametrize("narrow", [False, True])
def test_a_rows_bits_depend_on_neither_its_place_nor_the_other_rows(narrow):
    model, width = (torch.nn.Linear(256, 6), 256) if narrow else (mlp(), 17)
    x, out = torch.randn(19, width), torch.zeros(19, 6)
    step = compile_step(lambda: out.copy_(model(x).detach().log_softmax(-1)))
    step()
    row, expected = x[0].clone(), out[0].clone()
    for place in range(19):
        x.fill_(torch.nan)[place] = row
        step()
        assert same_bits(out[place], expected)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_cuda_step_matches_eager():
    model, x = mlp().cuda(), torch.randn(32, 17).cuda()
    (eager, expected), (step, weights) = trainer(copy.deepcopy(model), x, 0.1), trainer(model, x, 0.1)
    step = compile_step(step)
    assert torch.equal(weights, expected)
    for _ in range(3):
        x.normal_()
        eager(), step()
    torch.testing.assert_close(weights, expected)
