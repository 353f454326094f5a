"""Checks of rewards and returns."""

import itertools
import math
import statistics
from collections.abc import Iterator

from steadyrl.doctor.chart import Chart, rounded
from steadyrl.doctor.findings import Finding

_PATIENCE = 10_000  # steps
_LARGE, _SMALL, _SMALL_IF_NORMALIZED = 1000, 1e-3, 1e-6
_LOST_SHARE = 0.75
_STANDARD_ERRORS = 6


def no_reward_signal(chart: Chart) -> Iterator[Finding]:
    steps, least, greatest = chart.last("steps", 0), chart.last("health.reward_min"), chart.last("health.reward_max")
    if steps < _PATIENCE or least is None or least != greatest:
        return
    # A constant reward does teach, if actions decide when an episode ends.
    if least == 0 or not chart.last("health.terminations"):
        ends = "" if least == 0 else ", and no episode has terminated"
        problem = f"Every reward in {steps:,} steps was {least:g}{ends}, so no action looks better than another."
        remedy = "Check that the env pays. If its reward is rare, add one for progress, or start nearer to the goal."
        yield Finding("no_reward_signal", problem, remedy)


def reward_scale(chart: Chart) -> Iterator[Finding]:
    if not (usual := chart.last("health.reward_size")):
        return
    scale, normalized = chart.setting("algorithm.reward_scale", 1), chart.setting("algorithm.normalize_returns")
    largest = max(-chart.last("health.reward_min"), chart.last("health.reward_max"))
    if usual * scale > _LARGE and not normalized and not chart.setting("algorithm.reward_clip"):
        problem = f"Rewards are usually about {usual:.3g}. A network takes very long to reach values of that size."
    elif largest * scale < (_SMALL_IF_NORMALIZED if normalized else _SMALL) and chart.last("steps") >= _PATIENCE / 2:
        problem = f"No reward has been larger than {largest:.3g}. The networks' own noise drowns values of that size."
    else:
        return
    yield Finding("reward_scale", problem, overrides={"algorithm.reward_scale": rounded(1 / usual)})


def performance_collapse(chart: Chart) -> Iterator[Finding]:
    returns = chart.series("return_mean")
    # Against a rival that learns, or an env that is being changed, a falling return is no fault.
    is_moving = chart.setting("self_play") or len(chart.config.get("policies", "1")) > 1 or _env_changes(chart)
    if len(returns) < 6 or is_moving:
        return
    values = [value for _, value in returns]
    best, peak = max((min(pair), index) for index, pair in enumerate(itertools.pairwise(values)))
    gain = best - statistics.fmean(values[:2])
    noise = max(value for _, value in chart.series("return_std")[: peak + 1]) / math.sqrt(
        chart.setting("episode_window")
    )
    if gain <= _STANDARD_ERRORS * noise:
        return
    lasting = max(_PATIENCE // 2, returns[-1][0] // 5)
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


def _env_changes(chart: Chart) -> bool:
    changed = (key for event in chart.events for key in event.get("changes", ()))
    scheduled = (isinstance(it, dict) and "schedule" in it for it in chart.setting("env_config", {}).values())
    return any(scheduled) or any(key.startswith("env_config") for key in changed)
