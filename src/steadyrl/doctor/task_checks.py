"""Checks of what makes a task hard, where nothing is broken: a reward that leads nowhere, or hidden state."""

from collections.abc import Iterator
from typing import Any

from steadyrl.doctor.findings import Chart, Finding
from steadyrl.doctor.needs import only_for

GOAL_ENV = "goal_env"  # the kind of an event

TRANSIENT = ("goal_not_reached", "no_reward_signal", "sparse_reward", "deceptive_reward")  # training may overcome these

PATIENCE = 10_000  # steps
_SPARSE_PATIENCE, _LEAST_EPISODES = 50_000, 100
_FLAT_SHARE = 0.98  # of the rewards
_RARE_SHARE = 0.1  # of the episodes
_ONLY_COST = 0.95  # a correlation
_LEAST_SUCCESS = 0.5
_HIDDEN_SHARE = 0.3  # of a variance. Markov envs reach about 0.1

_EXPLORATION = {"algorithm.noise_exponent": "pink noise", "algorithm.curiosity": "curiosity"}


@only_for("envs", "simulators")
def goal_not_reached(chart: Chart) -> Iterator[Finding]:
    suited = (it["algorithm"] for it in chart.events if it["kind"] == GOAL_ENV and it["policy"] == chart.policy)
    if not (name := next(suited, None)) or (steps := chart.last("steps", 0)) < PATIENCE:
        return
    if (success := chart.last("success_rate")) is not None:
        seen = success < _LEAST_SUCCESS and f"After {steps:,} steps, {success:.0%} of episodes reach their goal."
    else:
        seen = _is_flat(chart, PATIENCE // 2) and f"After {steps:,} steps, nearly every reward is the same."
    if seen:
        problem = f"{seen} An on-policy algorithm learns little from an episode that misses."
        remedy = "Hindsight replay learns from each, as if it had aimed where it went. It needs a replay buffer."
        yield Finding("goal_not_reached", problem, remedy, {"algorithm.name": name})


@only_for("envs", "simulators")
def no_reward_signal(chart: Chart) -> Iterator[Finding]:
    if (steps := chart.last("steps", 0)) < PATIENCE or not _never_varies(chart) or any(goal_not_reached(chart)):
        return
    if steps < _SPARSE_PATIENCE and chart.last("episodes", 0) < _LEAST_EPISODES:
        return
    reward = chart.last("health.reward_min")
    ends = "" if reward == 0 else ", and no episode has terminated"
    problem = f"Every reward in {steps:,} steps was {reward:g}{ends}, so no action looks better than another."
    remedy = "If the env does pay somewhere, the policy has not got there."
    yield _explore(chart, "no_reward_signal", problem, remedy)


@only_for("envs", "simulators")
def sparse_reward(chart: Chart) -> Iterator[Finding]:
    """A gain is a reward above the usual one or, where every step costs, a termination."""
    gains, episodes = chart.series("health.gains"), dict(chart.series("episodes"))
    if not gains or gains[-1][0] < _SPARSE_PATIENCE or not gains[-1][1] or any(goal_not_reached(chart)):
        return
    (now, total), (then, earlier) = gains[-1], next(it for it in gains if it[0] >= gains[-1][0] // 2)
    count, ended = total - earlier, episodes.get(now, 0) - episodes.get(then, 0)
    if _is_flat(chart, now - then) and count < _RARE_SHARE * ended:
        problem = (
            f"Nearly every reward is {chart.last('health.reward_median'):g}. The policy has done better than that "
            f"{total:,} time{'s' * (total > 1)}, but only {count:,} in the last {ended:,} episodes."
        )
        yield _explore(chart, "sparse_reward", problem, "That is too seldom to learn from.")


@only_for("envs", "simulators")
def deceptive_reward(chart: Chart) -> Iterator[Finding]:
    began = chart.since("health.action_cost", lambda correlation: correlation > _ONLY_COST, PATIENCE)
    if began is not None and not any(goal_not_reached(chart)):
        problem = (
            f"The reward is only a cost of acting: its correlation with the squared action is "
            f"{-chart.last('health.action_cost'):.2f}. So the policy learns to keep still, and will not find what pays."
        )
        yield _explore(chart, "deceptive_reward", problem, "", began)


def partial_observability(chart: Chart) -> Iterator[Finding]:
    tests = [seen for _, seen in chart.series("health.history")[-2:]]
    remembers = chart.setting("model.memory") or chart.setting("observations.frame_stack", 1) > 1
    if len(tests) < 2 or min(it["share"] for it in tests) < _HIDDEN_SHARE or remembers or chart.setting("model.custom"):
        return
    lag, target = tests[-1]["lag"], {"reward": "reward", "observation": "observation's change"}[tests[-1]["of"]]
    problem = (
        f"The observation of {lag} step{'s' * (lag > 1)} before explains {tests[-1]['share']:.0%} of the variance of "
        f"the {target}, beyond what the latest one and the action do. The policy cannot see it."
    )
    remedy = "Stack that many frames. For a longer past, set model.memory."
    yield Finding("partial_observability", problem, remedy, {"observations.frame_stack": lag + 1})


def _never_varies(chart: Chart) -> bool:
    """A constant reward other than 0 does teach, if actions decide when an episode ends."""
    least, greatest = chart.last("health.reward_min"), chart.last("health.reward_max")
    return least is not None and least == greatest and (least == 0 or not chart.last("health.terminations"))


def _is_flat(chart: Chart, lasting: int) -> bool:
    """Not where staying alive pays, or where a rare loss teaches what to avoid."""
    usual = chart.last("health.reward_median", 1)
    began = chart.since("health.reward_at_median", lambda share: share >= _FLAT_SHARE, lasting)
    return began is not None and usual <= 0 and usual == chart.last("health.reward_min")


def _explore(chart: Chart, code: str, problem: str, remedy: str, began: int = 0) -> Finding:
    """With the exploration that the run does not have yet."""
    overrides: dict[str, Any] = {}
    if not chart.setting("algorithm.replay.hindsight"):
        if chart.last("health.continuous") and not chart.last("noise_exponent"):
            overrides["algorithm.noise_exponent"] = 1
        if not chart.last("curiosity"):
            overrides["algorithm.curiosity"] = 1
    if overrides:
        advice = f"Explore further, with {' and '.join(_EXPLORATION[key] for key in overrides)}."
        return Finding(code, problem, f"{remedy} {advice}".strip(), overrides, began)
    advice = "The run has the usual remedies already. Give it time, reward progress, or start nearer to the goal."
    return Finding(code, problem, f"{remedy} {advice}".strip(), began=began, severity="note")
