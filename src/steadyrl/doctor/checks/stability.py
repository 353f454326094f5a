"""Checks of the updates: too few of them, or too violent."""

import math
import statistics
from collections.abc import Iterator

from steadyrl.doctor.chart import Chart
from steadyrl.doctor.checks.rewards import slower
from steadyrl.doctor.findings import UPDATE, Finding

BLOW_UPS = ("kl_spike", "value_divergence", "gradient_explosion")

_KL_SPIKE = 1.0
_GRADIENT_GROWTH, _LARGE_GRADIENT = 100, 100
_VALUE_MARGIN, _FIRST_VALUES = 3, 5  # an untrained network's outputs are about 1, whatever the rewards
_LEAST_SAMPLES, _MOST_STEPS_PER_UPDATE = 1.0, 2000
_MOVED = 10
# Upstream first, which settles a tie.
_SIGNALS = {
    "health.observation_size": "the largest observation",
    "health.reward_size": "the size of the rewards",
    "log_std_min": "the least log standard deviation",
    "logit_size_max": "the policy's largest output",
    "temperature": "the temperature",
    "kl_max": "the KL",
    "value_mean": "the mean value",
    "q_max": "the greatest Q-value",
    "grad_norm": "the gradient's norm",
}


def low_update_ratio(chart: Chart) -> Iterator[Finding]:
    if chart.last("frozen") or chart.last("lr") == 0:
        return
    if (ratio := chart.last("updates_per_step")) is not None:
        batch, start = chart.setting("algorithm.batch_size"), chart.setting("algorithm.learning_starts")
        began = chart.since("updates_per_step", lambda value: 0 < value * batch < _LEAST_SAMPLES, 4000)
        if began is not None and chart.last("steps") > start:
            problem = (
                f"{ratio:g} updates per step × batch {batch} is {ratio * batch:.3g} samples trained per step. Most of "
                "what is collected is never learned from."
            )
            yield Finding("low_update_ratio", problem, "", {"algorithm.updates_per_step": min(1, 16 / batch)}, began)
        return
    steps, updates = chart.last("steps"), chart.last("updates", 0)
    was_frozen = any(value for _, value in chart.series("frozen"))
    if chart.last("epochs") and not was_frozen and steps >= 20_000 and 0 < updates < steps / _MOST_STEPS_PER_UPDATE:
        problem = f"There have been only {updates:,} updates in {steps:,} steps."
        overrides = {"algorithm.epochs": 10, "algorithm.minibatch_size": 256}
        yield Finding("low_update_ratio", problem, "Learn more from each collection.", overrides)


def non_finite(chart: Chart) -> Iterator[Finding]:
    """The guards tell of what they catch themselves. This is for a run without them."""
    finite = dict(chart.series("loss"))
    for row in chart.rows:
        if "loss" in row["policies"][chart.policy] and row["steps"] not in finite:
            problem = f"The loss is not finite, and nor are the weights. {first_mover(chart, row['steps'])}"
            yield Finding("non_finite", problem, "", {"algorithm.guards": True}, row["steps"], "error", UPDATE)
            return


def kl_spike(chart: Chart) -> Iterator[Finding]:
    for steps, kl in chart.series("kl_max"):
        if kl > _KL_SPIKE:
            problem = (
                f"One iteration moved the policy by a KL of {kl:.3g}, where 0.01 to 0.1 is usual. The step is too big "
                f"for how sharp the policy is. {first_mover(chart, steps)}"
            )
            can_stop = chart.last("target_kl") is None and chart.setting("algorithm.guards")
            stop = {"algorithm.target_kl": 0.05} if can_stop else {}
            yield Finding("kl_spike", problem, "", slower(chart) | stop, steps)
            return


def gradient_explosion(chart: Chart) -> Iterator[Finding]:
    norms = chart.series("grad_norm")
    for index, (steps, norm) in enumerate(norms):
        if index and norm > _LARGE_GRADIENT:
            before = statistics.median(value for _, value in norms[max(0, index - 5) : index])
            if norm > _GRADIENT_GROWTH * before:
                problem = f"The gradient's mean norm leapt from {before:.3g} to {norm:.3g}. {first_mover(chart, steps)}"
                can_clip = chart.last("grad_clip") is None and chart.setting("algorithm.guards")
                clip = {"algorithm.grad_clip": 10} if can_clip else {}
                yield Finding("gradient_explosion", problem, "", slower(chart) | clip, steps)
                return


def value_divergence(chart: Chart) -> Iterator[Finding]:
    path = "q_mean" if chart.series("q_mean") else "value_mean"
    if chart.last("health.reward_max") is None or not chart.series(path):
        return
    reward = max(-chart.last("health.reward_min"), chart.last("health.reward_max"))
    reward = min(reward * chart.setting("algorithm.reward_scale", 1), chart.setting("algorithm.reward_clip", 1e300))
    entropies = dict(chart.series("entropy"))
    bonus = max((it * abs(entropies.get(steps, 0)) for steps, it in chart.series("temperature")), default=0)
    gamma = max(value for _, value in chart.series("gamma"))
    longest = max((value for _, value in chart.series("length_mean")), default=chart.last("steps"))
    allowed = (reward + bonus) * (1 / (1 - gamma) if gamma < 1 else 2 * longest)
    for steps, value in chart.series(path):
        if abs(value) > _VALUE_MARGIN * allowed + _FIRST_VALUES:
            problem = (
                f"The mean value is {value:.4g}, but rewards within ±{reward:.3g} at gamma {gamma:g} allow only "
                f"±{allowed:.4g}. The critic is feeding on its own errors. {first_mover(chart, steps)}"
            )
            overrides: dict[str, float] = {"algorithm.gamma": 0.99} if gamma == 1 else slower(chart)
            if chart.last("tau", 0) > 0.05 and chart.last("target_sync_every") < 100:
                overrides["algorithm.tau"] = 0.005
            yield Finding("value_divergence", problem, "", overrides, steps)
            return


def first_mover(chart: Chart, until: int) -> str:
    """Which signal first grew tenfold past its recent size, and stayed there up to a blow-up."""
    moves = []
    for request, (path, name) in enumerate(_SIGNALS.items()):
        series = [point for point in chart.series(path) if point[0] <= until][-20:]
        sizes = [_size(path, value) for _, value in series]
        for index in range(1, len(series)):
            if min(sizes[index:]) > _MOVED * max(sizes[:index]) > 0:
                moves.append((series[index][0], request, name, series[index - 1][1], series[index][1]))
                break
    if not moves:
        return "No other signal had moved before it."
    steps, _, name, before, after = min(moves)
    return f"The first signal to move was {name}, from {before:.3g} to {after:.3g} by step {steps:,}."


def _size(path: str, value: float) -> float:
    """A standard deviation goes wrong by shrinking."""
    return math.exp(min(-value, 100)) if path == "log_std_min" else abs(value)
