"""Every operator that runs as C gives what PyTorch gives."""

import random
from functools import partial
from itertools import product
from math import inf, nan

import pytest
import torch
import torch.nn.functional as F
from compiler.test_convolutions import SHAPES, with_gradients
from compiler.twins import assert_matches_eager, compiled_results, multiply_bfloat16_as, same_bits

from steadyrl.compiler import compile_step, products, toolchain
from steadyrl.compiler.decompose import DECOMPOSITIONS
from steadyrl.compiler.lower import LOWERINGS
from steadyrl.compiler.pointwise import OF_LIBM
from steadyrl.compiler.record import Recording, record

aten = torch.ops.aten
EDGES = [0.0, -0.0, 1.0, -1.0, 0.5, -0.3, 2.5, 1e-3, 7.0, -25.0, 100.0, inf, -inf, nan]

ANY_TYPE = {
    **{name: getattr(torch, name) for name in ["eq", "ne", "lt", "le", "gt", "ge", "maximum", "minimum", "mul"]},
    **{name: getattr(torch, name) for name in ["logical_and", "logical_or", "logical_xor", "sub", "rsub"]},
    "add": lambda x, y: x.add(y, alpha=2),
    "scalar comparison": lambda x, y: x > -0.3,
    "masks": lambda x, y: ~(x > 0) & (y > 0) | x.isnan() ^ y.logical_not(),
    "clamp": lambda x, y: x.clamp(-1, 2) + x.clamp(max=y) + x.clamp_min(1) * y.clamp_max(0),
    "where": lambda x, y: torch.where(x > y, x, 3).masked_fill(y == 1, 2),
    "relu": lambda x, y: x.relu(),
    "signs": lambda x, y: -x.abs() + y.sign() + y.sgn(),
    **{name: lambda x, y, name=name: getattr(x, name)(3) for name in ("fmod", "remainder", "floor_divide")},
    "isinf": lambda x, y: x.isinf(),
    "addcmul": lambda x, y: x.addcmul(x, y, value=2),
    "casts": lambda x, y: x.bool().double() + (y > 0).to(torch.uint8) + x.bfloat16(),
    "zeros": lambda x, y: torch.zeros(len(x)) + torch.zeros_like(x) + x.new_zeros(1) + x.clone().zero_(),
    "ones": lambda x, y: torch.ones(len(x)) + torch.ones_like(x) + x.new_ones(1) + x.clone().fill_(y[2]),
    "full": lambda x, y: torch.full((1,), 2.5) + torch.full_like(x, -3) + x.new_full((1,), 7),
}
FLOAT_ONLY = {
    **{
        name: lambda x, y, name=name: getattr(x, name)()
        for name in "exp expm1 log log1p tanh sqrt floor ceil round reciprocal rsqrt sigmoid nan_to_num".split()  # noqa: SIM905
    },
    **{f"power {n}": lambda x, y, n=n: x**n for n in (0, 1, 2, 3, -1, -2, 1.5)},
    **{f"power {n}": lambda x, y, n=n: x.abs() ** n for n in (0.5, -0.5)},
    **{name: lambda x, y, name=name: getattr(F, name)(x) for name in ("silu", "softplus", "leaky_relu", "elu")},
    **{name: lambda x, y, name=name: getattr(x, name)() for name in OF_LIBM},
    **{f"{name} of two": getattr(torch, name) for name in ("atan2", "hypot", "fmod", "remainder", "floor_divide")},
    "power of a number": lambda x, y: 0.9**x,
    "div": torch.div,
    "addcdiv": lambda x, y: x.addcdiv(x, y, value=0.5),
    "lerp": lambda x, y: x.clamp(-9, 9).lerp(y.clamp(-9, 9), 0.25) + x.clamp(-9, 9).lerp(y.clamp(-9, 9), 0.75),
    "threshold_backward": lambda x, y: aten.threshold_backward(x, y, 0),
    "tanh_backward": aten.tanh_backward,
    "sigmoid_backward": aten.sigmoid_backward,
}
WHOLE_ONLY = {"left": lambda x, y: x << y, "right": lambda x, y: x >> y}
DIFFERENTIABLE = {
    **{name: getattr(F, name) for name in ("silu", "softplus", "leaky_relu", "elu", "relu", "normalize")},
    **{
        f"{loss.__name__} {kind}": lambda x, loss=loss, kind=kind: loss(x, -0.5 * x.detach(), reduction=kind)
        for loss, kind in product((F.mse_loss, F.huber_loss, F.smooth_l1_loss), ("none", "mean", "sum"))
    },
    "elu in place": lambda x: F.elu(x * 2, 0.5, inplace=True),
    "softmax": lambda x: x.softmax(0),
    "log_softmax": lambda x: x.log_softmax(-1),
    "logsumexp": lambda x: x.logsumexp(1),
    "layer_norm": lambda x: F.layer_norm(x, [5], x[0], x[1]),
    "bare layer_norm": lambda x: F.layer_norm(x, [19, 5]),
    "cat": lambda x: torch.cat([x[:, 1:4:2], x], 1),
    "stack": lambda x: torch.stack([x[3], x[-1]], 1),
    "max": lambda x: x.max(1).values + x.min(),
    "spread": lambda x: x.var(0) + x.std(),
    "dot": lambda x: x[0] @ x[1],
    "gather": lambda x: x.gather(1, torch.tensor([[4, 4, 0], [1, 2, 1]])),
    "products": lambda x: torch.baddbmm(x[:, :1], x[None], x.T[None], alpha=2) + torch.addmm(x[:, 0], x, x.T),
}
REDUCTIONS = ["sum", "mean", "amax", "amin", "argmax", "argmin", "all", "any", "logsumexp", "var"]


def pointwise(dtype):
    values = torch.tensor(EDGES) if dtype.is_floating_point else torch.tensor([0, 1, -1, 2, -7, 100])
    x, y = torch.cartesian_prod(values, values).to(dtype).T.contiguous()
    table = ANY_TYPE | FLOAT_ONLY if dtype.is_floating_point else ANY_TYPE | WHOLE_ONLY
    return lambda: {name: function(x, y) for name, function in table.items()}


def gradients():
    x = torch.randn(19, 5, generator=torch.Generator().manual_seed(0)).requires_grad_()

    def function():
        values = {name: function(x) for name, function in DIFFERENTIABLE.items()}
        return values | {f"d {name}": torch.autograd.grad((y * y).sum(), x)[0] for name, y in values.items()}

    return function


def scrambled(rng, shape, dtype=torch.float32):
    """Random values with the dimensions in any order in memory, with gaps, and off alignment."""
    order, step = rng.sample(range(len(shape)), len(shape)), rng.choice([1, 1, 1, 2])
    sizes = [shape[dim] for dim in order]
    values = torch.randn(
        *sizes[:-1], sizes[-1] * step + 1, generator=torch.Generator().manual_seed(rng.getrandbits(32))
    )
    values = values.to(dtype)[..., 1::step]
    return (values.contiguous() if rng.random() < 0.5 else values).permute([order.index(d) for d in range(len(shape))])


def reductions(seed):
    rng, cases = random.Random(seed), []
    for name in REDUCTIONS * 3:
        x = scrambled(rng, rng.choice([(1100,), (150, 3), (2, 33, 5), (37, 140), (2, 1, 17)]))
        x = x.round_() if name in ("argmax", "argmin", "all", "any") else x  # Ties and zeros.
        if rng.random() < 0.4:
            x[tuple(rng.randrange(size) for size in x.shape)] = rng.choice([nan, inf, -inf])
        cases.append((name, x, rng.randrange(-x.dim(), x.dim()), rng.random() < 0.5))
    return lambda: {f"{n} {name}": getattr(x, name)(dim, keepdim=keep) for n, (name, x, dim, keep) in enumerate(cases)}


def indexing():
    x = scrambled(random.Random(0), (7, 5, 3))
    rows, columns = torch.tensor([[6, -1], [0, 3]]), torch.tensor([4, 0], dtype=torch.int32)
    places = torch.tensor([[[0, 4, 4], [1, 4, 0]]])
    return lambda: {
        "rows": x[rows],
        "middle": x.bfloat16()[:, columns],
        "both": x[rows, columns],
        "index_select": x.index_select(-2, columns),
        "embedding": F.embedding(columns, x[0]),
        "one_hot": F.one_hot(places, 6),
        "scatter": x.scatter(1, places[:, :1], x),
        "scatter_add": x.scatter_add(1, places, x),
        "counts": (x > 0).sum((0, 2)) + rows.amax() + rows.min(0).indices.sum(),
        "roll": x.roll((2, -6), (0, -1)) + x.roll(4) + x.roll(5, 1),
        "flip": x.flip(0, -1),
        "pad": F.pad(x, (2, -1, 0, 1), value=0.5),
        "repeat": x.repeat(2, 1, 3, 2),
        "cross": torch.linalg.cross(x, x[:1]),
        "bmm": x @ x.mT,
        "mm": x[0] @ x[1].T,
    }


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.int8], ids=str)
def test_pointwise_operators_match_at_nan_and_infinity_too(dtype):
    assert_matches_eager(pointwise(dtype))


def test_a_whole_number_divided_by_zero_raises_as_in_pytorch():
    x, y = torch.arange(4), torch.ones(4, dtype=torch.long)
    step = compile_step(lambda: x.copy_(x % y))
    y[2] = 0
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        step()


def test_gradients_match():
    assert_matches_eager(gradients(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_reductions_match_for_any_strides(seed):
    assert_matches_eager(reductions(seed), rtol=1e-5, atol=1e-4)


def test_indexing_matches():
    assert_matches_eager(indexing())


def test_the_cases_above_use_every_table_entry(monkeypatch):
    seen, dispatch = set(), Recording.__torch_dispatch__

    def watch(self, func, *rest):
        seen.update((name := func.__name__.partition(".")[0], name.removesuffix("_")))
        return dispatch(self, func, *rest)

    monkeypatch.setattr(Recording, "__torch_dispatch__", watch)
    pointwise_cases = pointwise(torch.float32), pointwise(torch.int64)
    for function in (*pointwise_cases, gradients(), reductions(0), indexing(), with_gradients(SHAPES[:1])):
        record(function)
    assert {*LOWERINGS, *DECOMPOSITIONS} - seen == set()


@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p", "tanh", "sigmoid"])
def test_functions_are_within_four_ulp_over_all_floats(name):
    x = torch.arange(-(2**31), 2**31, 8191).int().view(torch.float32)
    truth = getattr(x.double(), name)()
    result = compiled_results(lambda: {name: getattr(x, name)()})[name]
    tiniest = 1e-38 if name == "sigmoid" else 2e-45
    torch.testing.assert_close(result, truth.float(), rtol=4 * 2**-24, atol=tiniest, equal_nan=True)


def matrices(dtype, count):
    rng, sizes = random.Random(1), [1, 2, 3, 7, 8, 16, 17, 33, 48, 64, 70, 130, 258]
    shapes = [rng.choices(sizes, k=3) for _ in range(count)]
    return [(scrambled(rng, (m, k), dtype), scrambled(rng, (k, n), dtype)) for m, n, k in shapes]


@pytest.mark.parametrize("kind", ["float32", "floats", "pairs", "tiles"])
def test_matrix_products_are_right_for_any_shape_and_strides(kind, monkeypatch):
    multiply_bfloat16_as(kind, monkeypatch)
    pairs, rtol = (matrices(torch.float32, 300), 0) if kind == "float32" else (matrices(torch.bfloat16, 40), 2**-8)
    results = compiled_results(lambda: {n: a @ b for n, (a, b) in enumerate(pairs)}, native=True)
    for n, (a, b) in enumerate(pairs):
        torch.testing.assert_close(results[n].double(), a.double() @ b.double(), rtol=rtol, atol=2e-4)


def test_bfloat16_products_larger_than_a_block_are_exact_on_whole_numbers():
    generator = torch.Generator().manual_seed(0)
    shapes = [(1, 272, 288, 1088), (2, 301, 270, 600), (1, 32, 48, 64)]
    draw = partial(torch.randint, -2, 3, generator=generator, dtype=torch.bfloat16)
    pairs = [(draw((batch, m, k)), draw((batch, n, k)).mT) for batch, m, n, k in shapes]
    pairs += [(a, b.contiguous()) for a, b in pairs]
    results = compiled_results(lambda: {n: a @ b for n, (a, b) in enumerate(pairs)}, threads=2, native=True)
    for n, (a, b) in enumerate(pairs):
        assert torch.equal(results[n], (a.float() @ b.float()).bfloat16())


def test_a_number_copied_into_bfloat16_is_rounded():
    x = torch.zeros(40, dtype=torch.bfloat16)
    compile_step(lambda: x.copy_(0.1))()
    assert torch.equal(x, torch.full_like(x, 0.1))


def narrow_products(dtype):
    """A few rows or a few columns, each lying along the summed dimension. Whole numbers sum exactly in any order."""
    generator = torch.Generator().manual_seed(0)
    shapes = [(1, 1, 256), (1, 37, 256), (2, 70, 288), (4, 512, 512), (7, 3, 256), (8, 19, 320), (300, 6, 512)]
    return [[torch.randint(-2, 3, (rows, k), generator=generator).to(dtype) for rows in (m, n)] for m, n, k in shapes]


@pytest.mark.parametrize("without", ["", "-mno-avx512f", "-mno-avx"])
def test_narrow_products_are_exact_on_whole_numbers(without, monkeypatch):
    monkeypatch.setenv("CC", f"cc {without}")
    if toolchain() is None:
        pytest.skip("needs an x86 compiler")
    monkeypatch.setattr(products, "has_bfloat16_dot", lambda: True)
    pairs = narrow_products(torch.float32) + narrow_products(torch.bfloat16)
    results = compiled_results(lambda: {n: a @ b.T for n, (a, b) in enumerate(pairs)}, threads=2, native=True)
    for n, (a, b) in enumerate(pairs):
        assert torch.equal(results[n], (a.double() @ b.double().T).to(a.dtype))


@pytest.mark.parametrize("without", ["-mno-avx512f", "-mno-avx"])
def test_narrower_vectors_are_right_too(without, monkeypatch):
    monkeypatch.setenv("CC", f"cc {without}")
    if toolchain() is None:
        pytest.skip("needs an x86 compiler")
    pairs = matrices(torch.float32, 40) + matrices(torch.bfloat16, 4)
    assert_matches_eager(lambda: {n: (a @ b / 9).tanh() for n, (a, b) in enumerate(pairs)}, rtol=0.02, atol=1e-4)
    assert_matches_eager(with_gradients(SHAPES[3:4]))


def test_a_product_that_is_not_narrow_has_the_same_bits_in_any_layout():
    a, b = torch.randn(70, 304), torch.randn(304, 9)
    layouts = list(product((a, a.T.contiguous().T), (b, b.T.contiguous().T)))
    results = compiled_results(lambda: {n: left @ right for n, (left, right) in enumerate(layouts)})
    assert all(same_bits(results[0], result) for result in results.values())


@pytest.mark.parametrize("bad", [5, -6, 2**40])
def test_an_index_out_of_range_raises(bad):
    table, index, out = torch.arange(5.0), torch.zeros(40, dtype=torch.long), torch.zeros(40)
    step = compile_step(lambda: out.copy_(table[index]))
    index[21] = bad
    with pytest.raises(IndexError):
        step()
    index[21] = -1
    step()
    assert out[21] == 4
