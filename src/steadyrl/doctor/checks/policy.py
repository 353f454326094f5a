"""Checks of the policy: its gradients, its randomness and its actions."""

import math
from collections.abc import Iterator
from typing import Any

from steadyrl.doctor.chart import Chart, rounded
from steadyrl.doctor.findings import Finding, Severity

_LASTING = 4000  # steps
_OUTPUTS = {
    "log_std": "the standard deviation (log_std)",
    "mean": "the action's mean",
    "q": "the Q-value",
    "value": "the value",
}
_COLLAPSED_LOG_STD = -6.0
_FROZEN_RANGE, _FROZEN_STEPS, _FROZEN_UPDATES = 1e-3, 10_000, 100
# Shares of actions at a bound. An untrained policy is there by noise alone: clipped 37% of the time, squashed 14%.
_CLIPPED_SHARE, _SQUASHED_SHARE, _LOG_SCALE_SHARE = 0.6, 0.4, 0.15
_RUNAWAY_MEAN = 8.0
_RANDOM_ENTROPY = math.log(2)  # of one component, uniform within ±1
_REACHABLE_SHARE = 0.98  # of a random policy's entropy. A squashed Gaussian has no more


def dead_parameters(chart: Chart) -> Iterator[Finding]:
    for steps, dead in chart.series("health.dead")[:1]:
        layers = dead["layers"]
        where = ", ".join(layers[:6]) + f" and {len(layers) - 6} more" * (len(layers) > 6)
        if not (output := dead.get("output")):
            problem = f"No gradient reaches {where}, so they cannot learn: nothing uses them, or their units are dead."
            remedy = "Look for a forgotten layer, a detach(), or a ReLU whose input is always negative."
            yield Finding("dead_parameters", problem, remedy, began=steps)
            continue
        problem = (
            f"The network for {_OUTPUTS.get(output, output)} cannot learn: its output is stuck at {dead['value']:.3g}, "
            f"and moves by at most {dead['slope']:.1g} when a parameter of {where} moves by 1. A tanh, a sigmoid or a "
            "clamp is saturated, and passes no gradient."
        )
        if steps == 0 and (bias := dead.get("bias")):
            problem += f" Its bias {bias} starts at {dead['bias_value']:.3g}."
            overrides = {f"model.initial_values.{bias}": math.copysign(1, dead["bias_value"])}
            yield Finding("dead_parameters", problem, "Start it where there is a slope.", overrides)
        else:
            remedy = "Keep what goes into it small: normalise the observations, and take smaller steps."
            yield Finding("dead_parameters", problem, remedy, {"observations.normalize": True}, steps)


def std_collapse(chart: Chart) -> Iterator[Finding]:
    began = chart.since("log_std_mean", lambda value: value < _COLLAPSED_LOG_STD, _LASTING)
    if began is None:
        return
    problem = (
        f"The policy's standard deviation is {math.exp(chart.last('log_std_mean')):.2g} of the action's bounds. "
        "It has stopped exploring, and the least change of its mean is a leap."
    )
    overrides: dict[str, Any] = {}
    if chart.setting("model.initial_log_std", 0) < -3:
        overrides["model.initial_log_std"] = -0.5
    if chart.last("entropy_coef", 0) < 0:
        overrides["algorithm.entropy_coef"] = 0
    if chart.last("alpha") is not None:
        overrides["algorithm.alpha"] = None
    floor = {"model.log_std_bounds": [-4, 2]} if chart.setting("algorithm.guards") else {"algorithm.guards": True}
    remedy = "If the task needs such precision near 0, actions.scale=log gives it with a wider standard deviation."
    yield Finding("std_collapse", problem, remedy, overrides or floor, began)


def entropy_frozen(chart: Chart) -> Iterator[Finding]:
    entropy = chart.series("entropy")
    if len(entropy) < 4 or entropy[-1][0] - entropy[0][0] < _FROZEN_STEPS or chart.last("updates") < _FROZEN_UPDATES:
        return
    values, rate = [value for _, value in entropy], chart.last("actor_lr") or chart.last("lr")
    had_no_choice = values[0] == 0
    if max(values) - min(values) < _FROZEN_RANGE and rate and not had_no_choice:
        problem = (
            f"The entropy has stayed at {values[-1]:.4g}, within {max(values) - min(values):.1g}, through "
            f"{chart.last('updates'):,} updates. The policy is as random as it began."
        )
        if rate < 1e-5:
            remedy, overrides = f"The learning rate, {rate:g}, is too low to move it.", {"algorithm.lr": 3e-4}
        else:
            remedy, overrides = (
                "Check that the model's standard deviation, or its logits, come from a trained parameter.",
                {},
            )
        yield Finding("entropy_frozen", problem, remedy, overrides, entropy[0][0])


def action_saturation(chart: Chart) -> Iterator[Finding]:
    """Nothing tells bounds that are too narrow from a best action on the bound, so it warns only once there is harm."""

    squashed = _LOG_SCALE_SHARE if chart.setting("actions.scale") == "log" else _SQUASHED_SHARE
    least = squashed if chart.series("logit_size_max") else _CLIPPED_SHARE

    def saturated(by_component: dict[str, Any]) -> dict[str, Any]:
        return {name: seen for name, seen in by_component.items() if seen["share"] >= least}

    if (began := chart.since("health.at_bound", saturated, _LASTING)) is None:
        return
    found = saturated(chart.last("health.at_bound"))
    shares = [f"{it['share']:.0%} of {name} (bounds [{it['low']:g}, {it['high']:g}])" for name, it in found.items()]
    problem = f"Actions sit at a bound: {', '.join(shares[:8])}. The policy wants more than the bounds allow."
    mean = chart.last("logit_size_max", 0)
    if is_harmful := mean > _RUNAWAY_MEAN:
        problem += f" Its means before the squash have run to {mean:.3g}, where no gradient passes."
    bounds = {abs(seen[side]) for seen in found.values() for side in ("low", "high")}
    settings = chart.setting("env_config", {}).items()
    overrides = {f"env_config.{key}": rounded(10 * it) for key, it in settings if _is_one_of(it, bounds)}
    remedy = (
        "Unless the best action is the bound itself, widen the env's action_space. With actions.scale=log, wide "
        "bounds keep their precision near 0."
    )
    severity: Severity = "warning" if is_harmful else "note"
    yield Finding("action_saturation", problem, remedy, overrides if len(overrides) == 1 else {}, began, severity)


def entropy_target(chart: Chart) -> Iterator[Finding]:
    temperatures, target = chart.series("temperature"), chart.last("entropy_target")
    if len(temperatures) < 2 or target is None or chart.last("alpha") is not None:
        return
    size, now = chart.last("health.continuous", 0), temperatures[-1][1]
    if began := chart.since("entropy", lambda entropy: entropy < target, _LASTING // 2):
        then = next(value for steps, value in temperatures if steps >= began)
        entropy = [value for steps, value in chart.series("entropy") if steps >= began]
        share = target / (size * _RANDOM_ENTROPY) if size else chart.last("target_entropy_share")
        gap, earlier_gap = target - entropy[-1], target - entropy[-2]
        has_stalled = now > 20 * then and gap > max(0.1 * (size or 0.5), 0.8 * earlier_gap)
        if not (share > _REACHABLE_SHARE and now > then) and not has_stalled:
            return
        harm = "The entropy bonus drowns the reward."
        harm += f" Even uniformly random actions have only {size * _RANDOM_ENTROPY:.3g}." * bool(size)
    elif size and (began := chart.since("entropy", lambda entropy: entropy > target + size, _LASTING)):
        then = next(value for steps, value in temperatures if steps >= began)
        if now > 1e-5 or now > then / 1000:
            return
        harm = "Nothing keeps the policy exploring."
    else:
        return
    problem = (
        f"The temperature has run from {then:.3g} to {now:.3g}, after an entropy of {target:.3g} that the policy "
        f"cannot reach: it stays at {chart.last('entropy'):.3g}. {harm}"
    )
    if not size:
        lower = {"algorithm.target_entropy_share": 0.3} if chart.last("target_entropy") is None else {}
        yield Finding("entropy_target", problem, "", lower or {"algorithm.target_entropy": None}, began)
        return
    each = -3 if chart.setting("actions.scale") == "log" else -1
    remedy = "The target is for bounds scaled to ±1, whatever the env's are."
    yield Finding("entropy_target", problem, remedy, {"algorithm.target_entropy": each * size}, began)


def _is_one_of(value: Any, numbers: set[float]) -> bool:
    return type(value) in (int, float) and value != 0 and any(math.isclose(value, it, rel_tol=1e-5) for it in numbers)
