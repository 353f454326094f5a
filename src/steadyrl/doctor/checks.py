"""The built-in checks. Each is a function of a `Chart` that yields findings, as a user's own check is."""

import itertools
import math
import statistics
from collections.abc import Iterator
from typing import Any

from steadyrl.core.schedules import is_env_schedule
from steadyrl.doctor import task_checks
from steadyrl.doctor.findings import UPDATE, Chart, Finding, Severity
from steadyrl.doctor.needs import only_for
from steadyrl.doctor.task_checks import PATIENCE

SEED_REMEDY = "Call super().reset(seed=seed), draw only from self.np_random, and keep nothing from earlier episodes."

_SCALE_RATIO, _LARGE_OBSERVATION = 1000, 100
_ENDLESS_STEPS = 5000  # in each env
_MOST_NAMED = 8
_LARGE_REWARD, _SMALL_REWARD, _SMALL_IF_NORMALIZED = 1000, 1e-3, 1e-6
_LOST_SHARE = 0.75
_STANDARD_ERRORS = 6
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


def nondeterministic_env(chart: Chart) -> Iterator[Finding]:
    for event in chart.events:
        if event["kind"] == "episode_cut" and event.get("reproducible") is False:
            problem = f"The env does not repeat from its seed, so the run cannot either. {event['message']}"
            yield Finding("nondeterministic_env", problem, SEED_REMEDY, began=event["steps"])
            return


def observation_out_of_space(chart: Chart) -> Iterator[Finding]:
    for key, (steps, seen) in _first_by_key(chart, "health.outside").items():
        problem = (
            f"{named(key, seen['components'])} left the observation space in {seen['count']:,} of {seen['rows']:,} "
            f"observations: component {seen['worst']} was {seen['value']:.6g}, and its bounds are "
            f"[{seen['low']}, {seen['high']}]. Whatever trusts the space is then wrong."
        )
        remedy = "Correct the observation in the env, or widen its observation_space."
        yield Finding("observation_out_of_space", problem, remedy, began=steps, subject=key)


def observation_outliers(chart: Chart) -> Iterator[Finding]:
    for key, (steps, seen) in _first_by_key(chart, "health.outliers").items():
        components = seen["components"]
        harm = "swamp the running statistics" if chart.setting("observations.normalize") else "swamp the network"
        problem = (
            f"{named(key, components)} reached {seen['largest']:.4g}, where values are usually within "
            f"±{seen['usual']:.3g}. The {seen['count']:,} such observations in {seen['rows']:,} {harm}."
        )
        how = "clip_keeping_ratios" if len(components) > 1 else "clip"
        treatment = {"key": key, "components": components, how: rounded(1.5 * seen["usual"])}
        overrides = {"observations.treatments": [*chart.setting("observations.treatments", []), treatment]}
        yield Finding("observation_outliers", problem, "Clip them, in a new run.", overrides, steps, subject=key)


def observation_scale(chart: Chart) -> Iterator[Finding]:
    if chart.setting("observations.normalize") or not (scale := chart.last("health.scale")):
        return
    if scale["greatest"] > max(_LARGE_OBSERVATION, _SCALE_RATIO * scale["least"]):
        problem = (
            f"{scale['greatest_at']} is usually about {scale['greatest']:.3g} and {scale['least_at']} about "
            f"{scale['least']:.3g}, and nothing normalises them. The network sees only the large one."
        )
        yield Finding("observation_scale", problem, overrides={"observations.normalize": True})


@only_for("envs")
def endless_episodes(chart: Chart) -> Iterator[Finding]:
    if _has_no_ends(chart):
        yield endless(chart.last("steps") // chart.setting("num_envs"))


@only_for("simulators")
def clients_never_end(chart: Chart) -> Iterator[Finding]:
    if _has_no_ends(chart):
        problem = f"No client has ended an episode in {chart.last('steps'):,} steps, so there is no return to report."
        yield Finding("endless_episodes", problem, "Have clients send /end, with truncated: true at a time limit.")


def _has_no_ends(chart: Chart) -> bool:
    is_late = chart.last("steps", 0) // chart.setting("num_envs") >= _ENDLESS_STEPS
    return is_late and not chart.last("episodes") and not chart.setting("max_episode_steps")


def endless(steps: int) -> Finding:
    problem = f"No episode has ended in {steps:,} steps of an env, so there is no return to report and no fresh start."
    return Finding("endless_episodes", problem, "Give episodes a limit.", {"max_episode_steps": 1000})


def named(key: str, components: list[int]) -> str:
    more = ", ..." * (len(components) > _MOST_NAMED)
    return f"{key}[{', '.join(map(str, components[:_MOST_NAMED]))}{more}]"


def _first_by_key(chart: Chart, path: str) -> dict[str, tuple[int, dict[str, Any]]]:
    return {key: (steps, seen) for steps, by_key in reversed(chart.series(path)) for key, seen in by_key.items()}


def reward_scale(chart: Chart) -> Iterator[Finding]:
    if not (usual := chart.last("health.reward_size")):
        return
    scale, normalized = chart.setting("algorithm.reward_scale", 1), chart.setting("algorithm.normalize_returns")
    largest = max(-chart.last("health.reward_min"), chart.last("health.reward_max"))
    if usual * scale > _LARGE_REWARD and not normalized and not chart.setting("algorithm.reward_clip"):
        problem = f"Rewards are usually about {usual:.3g}. A network takes very long to reach values of that size."
    elif (
        largest * scale < (_SMALL_IF_NORMALIZED if normalized else _SMALL_REWARD)
        and chart.last("steps") >= PATIENCE / 2
    ):
        problem = f"No reward has been larger than {largest:.3g}. The networks' own noise drowns values of that size."
    else:
        return
    yield Finding("reward_scale", problem, overrides={"algorithm.reward_scale": rounded(1 / usual)})


def performance_collapse(chart: Chart) -> Iterator[Finding]:
    returns = chart.series("return_mean")
    # Against a rival that learns, or an env that is being changed, a falling return is no fault.
    is_moving = chart.setting("self_play") or len(chart.config.get("policies", ())) > 1 or _env_changes(chart)
    if len(returns) < 6 or is_moving:
        return
    values = [value for _, value in returns]
    best, peak = max((min(pair), index) for index, pair in enumerate(itertools.pairwise(values)))
    gain = best - statistics.fmean(values[:2])
    spread = max(value for _, value in chart.series("return_std")[: peak + 1])
    noise = spread / math.sqrt(chart.setting("episode_window"))
    if gain <= _STANDARD_ERRORS * noise:
        return
    lasting = max(PATIENCE // 2, returns[-1][0] // 5)
    began = chart.since("return_mean", lambda value: value < best - _LOST_SHARE * gain, lasting)
    if began is not None and began > returns[peak][0]:
        problem = (
            f"The return rose from {best - gain:.4g} to {best:.4g} at step {returns[peak][0]:,}, then fell to "
            f"{values[-1]:.4g} and has stayed there. The policy has lost what it had learned."
        )
        remedy = "Take smaller steps. With evaluation.every, the best policy is kept."
        yield Finding("performance_collapse", problem, remedy, slower(chart), began)


def slower(chart: Chart) -> dict[str, float]:
    return {"algorithm.lr": min(rounded(chart.last("lr", 3e-4) / 3), 3e-4)}


def _has(chart: Chart, hyperparameter: str) -> bool:
    """Whether the algorithm has it and uses it, even if it is null."""
    return hyperparameter in chart.setting("algorithm", {})


def _env_changes(chart: Chart) -> bool:
    changed = (key for event in chart.events for key in event.get("changes", ()))
    scheduled = map(is_env_schedule, chart.setting("env_config", {}).values())
    return any(scheduled) or any(key.startswith("env_config") for key in changed)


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


@only_for("envs", "simulators")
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


@only_for("envs", "simulators")
def entropy_frozen(chart: Chart) -> Iterator[Finding]:
    entropy = chart.series("entropy")
    if len(entropy) < 4 or entropy[-1][0] - entropy[0][0] < _FROZEN_STEPS or chart.last("updates") < _FROZEN_UPDATES:
        return
    values, rate = [value for _, value in entropy], chart.last("actor_lr") or chart.last("lr")
    had_no_choice, was_trained = values[0] == 0, chart.setting("initial_weights")
    if max(values) - min(values) < _FROZEN_RANGE and rate and not had_no_choice and not was_trained:
        problem = (
            f"The entropy has stayed at {values[-1]:.4g}, within {max(values) - min(values):.1g}, through "
            f"{chart.last('updates'):,} updates. The policy is as random as it began."
        )
        remedy = "Check that the model's standard deviation, or its logits, come from a trained parameter."
        if too_low := rate < 1e-5:
            remedy = f"The learning rate, {rate:g}, is too low to move it."
        yield Finding("entropy_frozen", problem, remedy, {"algorithm.lr": 3e-4} if too_low else {}, entropy[0][0])


@only_for("envs", "simulators")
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
        more = {"algorithm.epochs": 10} if _has(chart, "clip") else {}  # only a clipped objective bears so many
        overrides = more | {"algorithm.minibatch_size": min(256, chart.setting("collect_steps", 256))}
        yield Finding("low_update_ratio", problem, "Learn more from each collection.", overrides)


def non_finite(chart: Chart) -> Iterator[Finding]:
    """For a run with algorithm.guards off. What the guards catch is reported by the doctor's hook."""
    finite = dict(chart.series("loss"))
    for row in chart.rows:
        if "loss" in row["policies"][chart.policy] and row["steps"] not in finite:
            problem = f"The loss is not finite, and nor are the weights. {earliest_signal(chart, row['steps'])}"
            yield Finding("non_finite", problem, "", {"algorithm.guards": True}, row["steps"], "error", UPDATE)
            return


def kl_spike(chart: Chart) -> Iterator[Finding]:
    for steps, kl in chart.series("kl_max"):
        if kl > _KL_SPIKE:
            problem = (
                f"One iteration moved the policy by a KL of {kl:.3g}, where 0.01 to 0.1 is usual. The step is too big "
                f"for how sharp the policy is. {earliest_signal(chart, steps)}"
            )
            can_stop = chart.last("target_kl") is None and _has(chart, "target_kl")
            stop = {"algorithm.target_kl": 0.05} if can_stop else {}
            yield Finding("kl_spike", problem, "", slower(chart) | stop, steps)
            return


def gradient_explosion(chart: Chart) -> Iterator[Finding]:
    norms = chart.series("grad_norm")
    for index, (steps, norm) in enumerate(norms):
        if index and norm > _LARGE_GRADIENT:
            before = statistics.median(value for _, value in norms[max(0, index - 5) : index])
            if norm > _GRADIENT_GROWTH * before:
                problem = (
                    f"The gradient's mean norm leapt from {before:.3g} to {norm:.3g}. {earliest_signal(chart, steps)}"
                )
                can_clip = chart.last("grad_clip") is None and chart.setting("algorithm.guards")
                clip = {"algorithm.grad_clip": 10} if can_clip else {}
                yield Finding("gradient_explosion", problem, "", slower(chart) | clip, steps)
                return


def value_divergence(chart: Chart) -> Iterator[Finding]:
    path = "q_mean" if chart.series("q_mean") else "value_mean"
    if chart.last("health.reward_max") is None or not chart.series(path):
        return
    reward = max(-chart.last("health.reward_min"), chart.last("health.reward_max"))
    reward = max(reward, bool(chart.setting("algorithm.replay.hindsight")))  # a new goal may pay what none has yet
    reward *= chart.setting("algorithm.reward_scale", 1)
    reward += max((it for _, it in chart.series("curiosity_bonus_max")), default=0)
    reward = min(reward, chart.setting("algorithm.reward_clip", 1e300))
    entropies = dict(chart.series("entropy"))
    bonus = max((it * abs(entropies.get(steps, 0)) for steps, it in chart.series("temperature")), default=0)
    gamma = max(value for _, value in chart.series("gamma"))
    longest = max((value for _, value in chart.series("length_mean")), default=chart.last("steps"))
    allowed = (reward + bonus) * (1 / (1 - gamma) if gamma < 1 else 2 * longest)
    for steps, value in chart.series(path):
        if abs(value) > _VALUE_MARGIN * allowed + _FIRST_VALUES:
            problem = (
                f"The mean value is {value:.4g}, but rewards within ±{reward:.3g} at gamma {gamma:g} allow only "
                f"±{allowed:.4g}. The critic is feeding on its own errors. {earliest_signal(chart, steps)}"
            )
            overrides: dict[str, float] = {"algorithm.gamma": 0.99} if gamma == 1 else slower(chart)
            if _has(chart, "target_sync_every") and chart.last("target_sync_every") < 100 and chart.last("tau") > 0.05:
                overrides["algorithm.tau"] = 0.005
            yield Finding("value_divergence", problem, "", overrides, steps)
            return


def earliest_signal(chart: Chart, until: int) -> str:
    """Which signal first grew tenfold past its recent size, and stayed there up to a blow-up."""
    moves = []
    for order, (path, name) in enumerate(_SIGNALS.items()):
        series = [point for point in chart.series(path) if point[0] <= until][-20:]
        sizes = [_size(path, value) for _, value in series]
        for index in range(1, len(series)):
            if min(sizes[index:]) > _MOVED * max(sizes[:index]) > 0:
                moves.append((series[index][0], order, name, series[index - 1][1], series[index][1]))
                break
    if not moves:
        return "No other signal had moved before it."
    steps, _, name, before, after = min(moves)
    return f"The first signal to move was {name}, from {before:.3g} to {after:.3g} by step {steps:,}."


def _size(path: str, value: float) -> float:
    """A standard deviation goes wrong by shrinking."""
    return math.exp(min(-value, 100)) if path == "log_std_min" else abs(value)


def rounded(value: float) -> float:
    """To one digit, for a setting that a person will read."""
    value = float(f"{value:.0e}")
    return int(value) if 1 <= abs(value) < 1e15 else value


CHECKS = (
    nondeterministic_env,
    observation_out_of_space,
    observation_outliers,
    observation_scale,
    endless_episodes,
    clients_never_end,
    task_checks.goal_not_reached,
    task_checks.no_reward_signal,
    task_checks.sparse_reward,
    task_checks.deceptive_reward,
    task_checks.partial_observability,
    reward_scale,
    performance_collapse,
    dead_parameters,
    entropy_target,
    action_saturation,
    std_collapse,
    entropy_frozen,
    low_update_ratio,
    non_finite,
    kl_spike,
    value_divergence,
    gradient_explosion,
)
