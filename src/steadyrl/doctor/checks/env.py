"""Checks of the env and its observations."""

from collections.abc import Iterator
from typing import Any

from steadyrl.doctor.chart import Chart, rounded
from steadyrl.doctor.findings import Finding

SEED_REMEDY = "Call super().reset(seed=seed), draw only from self.np_random, and keep nothing from earlier episodes."

_SCALE_RATIO, _LARGE = 1000, 100
_ENDLESS_STEPS = 5000  # in each env
_MOST_NAMED = 8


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
    if scale["greatest"] > max(_LARGE, _SCALE_RATIO * scale["least"]):
        problem = (
            f"{scale['greatest_at']} is usually about {scale['greatest']:.3g} and {scale['least_at']} about "
            f"{scale['least']:.3g}, and nothing normalises them. The network sees only the large one."
        )
        yield Finding("observation_scale", problem, overrides={"observations.normalize": True})


def endless_episodes(chart: Chart) -> Iterator[Finding]:
    each = chart.last("steps", 0) // chart.setting("num_envs")
    if each >= _ENDLESS_STEPS and not chart.last("episodes") and not chart.setting("max_episode_steps"):
        yield endless(each)


def endless(steps: int) -> Finding:
    problem = f"No episode has ended in {steps:,} steps of an env, so there is no return to report and no fresh start."
    return Finding("endless_episodes", problem, "Give episodes a limit.", {"max_episode_steps": 1000})


def named(key: str, components: list[int]) -> str:
    more = ", ..." * (len(components) > _MOST_NAMED)
    return f"{key}[{', '.join(map(str, components[:_MOST_NAMED]))}{more}]"


def _first_by_key(chart: Chart, path: str) -> dict[str, tuple[int, dict[str, Any]]]:
    return {key: (steps, seen) for steps, by_key in reversed(chart.series(path)) for key, seen in by_key.items()}
