"""The values that one parameter can take. A search draws a raw number or an index, and the domain gives its value."""

import difflib
import functools
import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from steadyrl.core.errors import InputError, SettingError
from steadyrl.core.references import parameters_of
from steadyrl.tune.values import is_number, joined, rebuilt


@dataclass(frozen=True)
class Choice:
    options: Sequence[Any]
    is_grid: bool = False

    def draw(self, generator: np.random.Generator) -> int:
        return int(generator.integers(len(self.options)))

    def value(self, raw: float) -> Any:
        return self.options[int(raw)]

    def sample(self) -> Any:
        return self.value(self.draw(_global_generator()))


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    log: bool = False
    whole: bool = False
    q: float | None = None

    def draw(self, generator: np.random.Generator) -> float:
        return self.at(generator.random())

    def at(self, share: float) -> float:
        """The raw number that lies so far through the range."""
        return self.low * (self.high / self.low) ** share if self.log else self.low + (self.high - self.low) * share

    def share(self, value: float) -> float:
        value = min(max(value, self.low), self.high)
        return (
            math.log(value / self.low, self.high / self.low)
            if self.log
            else (value - self.low) / (self.high - self.low)
        )

    def sample(self) -> float:
        return self.value(self.draw(_global_generator()))

    def value(self, raw: float) -> float:
        if self.q:
            first, last = self.multiples()
            return self.rounded(min(max(round(raw / self.q), first), last) * self.q)
        raw = min(max(raw, self.low), self.high)
        return min(math.floor(raw), int(self.high) - 1) if self.whole else float(raw)

    def rounded(self, number: float) -> float:
        """The nearest number of this kind, within the bounds or not."""
        if self.q:
            number = float(f"{round(number / self.q) * self.q:.15g}")  # 0.3, not 0.30000000000000004
        return round(number) if self.whole else float(number)

    def multiples(self) -> tuple[int, int]:
        """The first and the last multiple of `q` within the bounds."""
        return math.ceil(self.low / (self.q or 1) - 1e-9), math.floor(self.high / (self.q or 1) + 1e-9)


@dataclass(frozen=True)
class SampleFrom:
    function: Callable[..., Any]

    def call(self, spec: Any) -> Any:
        return self.function(spec) if parameters_of(self.function) else self.function()


def grid_search(values: Iterable[Any]) -> Choice:
    """Every one of `values`, in every combination with the other grids."""
    return Choice(_options("grid_search", values), is_grid=True)


def choice(categories: Iterable[Any]) -> Choice:
    """One of `categories`."""
    return Choice(_options("choice", categories))


def uniform(lower: float, upper: float) -> Range:
    """A float between `lower` and `upper`, all equally likely."""
    return _range("uniform", lower, upper)


def quniform(lower: float, upper: float, q: float) -> Range:
    """As `uniform`, rounded to a multiple of `q`."""
    return _range("quniform", lower, upper, q)


def loguniform(lower: float, upper: float) -> Range:
    """Each order of magnitude is as likely as the next. The bounds are values, not exponents."""
    return _range("loguniform", lower, upper)


def qloguniform(lower: float, upper: float, q: float) -> Range:
    """As `loguniform`, rounded to a multiple of `q`."""
    return _range("qloguniform", lower, upper, q)


def randint(lower: int, upper: int) -> Range:
    """A whole number from `lower` up to, but without, `upper`."""
    return _range("randint", lower, upper)


def qrandint(lower: int, upper: int, q: int = 1) -> Range:
    """A multiple of `q`, up to and including `upper`."""
    return _range("qrandint", lower, upper, q)


def lograndint(lower: int, upper: int) -> Range:
    """As `randint`, with each order of magnitude as likely as the next."""
    return _range("lograndint", lower, upper)


def qlograndint(lower: int, upper: int, q: int) -> Range:
    """As `lograndint`, rounded to a multiple of `q`."""
    return _range("qlograndint", lower, upper, q)


def sample_from(function: Callable[..., Any]) -> SampleFrom:
    """What `function(spec)` returns. It reads the trial's other values as `spec.config.a` or `spec["a"]`."""
    if not callable(function):
        raise InputError(f"sample_from takes a function, such as lambda spec: spec.config.a * 2, not {function!r}.")
    return SampleFrom(function)


def randn(mean: float = 0.0, sd: float = 1.0) -> SampleFrom:
    """Normally distributed. It has no bounds, so no searcher learns where it does well."""
    return qrandn(mean, sd, 0)


def qrandn(mean: float, sd: float, q: float) -> SampleFrom:
    """As `randn`, rounded to a multiple of `q`."""
    if not all(is_number(it) and math.isfinite(it) for it in (mean, sd, q)) or sd <= 0 or q < 0:
        raise InputError(f"A normal distribution needs finite numbers and an sd above 0, not {mean!r} and {sd!r}.")
    return SampleFrom(functools.partial(_normal, mean, sd, q))


def _normal(mean: float, sd: float, q: float) -> float:
    return Range(-math.inf, math.inf, q=q).rounded(np.random.normal(mean, sd))


def _global_generator() -> np.random.Generator:
    return np.random.default_rng(np.random.randint(2**31))


def from_ray(value: Any) -> Any:
    """One of Ray Tune's own domains as ours. Anything else comes back as it is."""
    if type(value).__module__ != "ray.tune.search.sample":
        return value
    kind = type(value).__name__
    sampler: Any = getattr(value, "sampler", None)
    if kind in ("Categorical", "Function"):
        return choice(value.categories) if kind == "Categorical" else sample_from(value.func)
    q = [sampler.q] if type(sampler).__name__ == "Quantized" else []
    sampler = sampler.sampler if q else sampler
    if (law := type(sampler).__name__) == "_Normal":
        return qrandn(sampler.mean, sampler.sd, *q or [0])
    if kind not in ("Float", "Integer") or law not in ("_Uniform", "_LogUniform", "NoneType"):
        raise InputError(f"Ray Tune's {kind} is not a domain that steadyrl knows. Use one from steadyrl.tune.")
    name = "q" * len(q) + "log" * (law == "_LogUniform") + ("uniform" if kind == "Float" else "randint")
    return _range(name, value.lower, value.upper, *q)


def _options(name: str, values: Any) -> Sequence[Any]:
    if isinstance(values, str | bytes | Mapping | set | frozenset) or not isinstance(values, Iterable):
        raise InputError(f"{name} takes a list of values, such as [32, 64], not {values!r}.")
    if not isinstance(values, range):  # which may be too long to hold
        values = values.tolist() if isinstance(values, np.ndarray) else list(values)
    if not values:
        raise InputError(f"{name} has no values. Give it at least one.")
    return values


def _range(name: str, *numbers: Any) -> Range:
    log, whole = "log" in name, name.endswith("int")
    call = f"{name}({', '.join(map(repr, numbers))})"
    if not all(is_number(number) and math.isfinite(number) and not (whole and number % 1) for number in numbers):
        raise InputError(f"{call} needs {'whole' if whole else 'finite'} numbers.")
    low, high, *q = map(float, numbers)
    if low >= high:
        raise InputError(f"{call} needs its lower bound first, and below its upper bound.")
    if log and low <= 0:
        raise InputError(f"{call} needs bounds above 0. Give the values themselves, such as 1e-5, not exponents.")
    domain = Range(low, high, log, whole, *q)
    if q and (q[0] <= 0 or domain.multiples()[0] > domain.multiples()[1]):
        raise InputError(f"{call} needs a step above 0 that has a multiple between the bounds.")
    return domain


_RANGES: Sequence[Any] = (uniform, quniform, loguniform, qloguniform, randint, qrandint, lograndint, qlograndint)
FORMS: dict[str, Any] = {form.__name__: form for form in (grid_search, choice, sample_from, *_RANGES)}


def read_forms(node: Any, find: Callable[[str, Any], Any], key: str = "") -> Any:
    """Turns a file's `{loguniform: [a, b]}` and the like into domains. `find(key, name)` loads a named function."""
    node = rebuilt(node, lambda name, child: read_forms(child, find, joined(key, name)))
    if not isinstance(node, dict) or len(node) != 1 or not key:
        return node
    [(name, given)] = node.items()
    if name not in FORMS:
        # An env's own one-key section, such as {choices: [...]}, must not be taken for a slip.
        forms = [form for form in FORMS if form != "choice" or "env_config" not in key]
        if isinstance(given, list) and (near := difflib.get_close_matches(str(name).lower(), forms, 1, cutoff=0.8)):
            raise SettingError(joined(key, name), f"is not a kind of search space. Did you mean {near[0]}?")
        return node
    form = FORMS[name]
    arguments = given if form in _RANGES else [find(joined(key, name), given) if form is sample_from else given]
    try:
        inspect.signature(form).bind(*arguments)
    except TypeError:
        example = f"{{{name}: [{', '.join(inspect.signature(form).parameters)}]}}"
        raise SettingError(joined(key, name), f"is {given!r}, but it must be written {example}.") from None
    try:
        return form(*arguments)
    except InputError as error:
        raise SettingError(key, f"is not valid: {error}") from None
