"""Findings about a single incident, which the report rows that a check reads would not show."""

import numpy as np

from steadyrl.core.experience import Rollout
from steadyrl.doctor.checks import SEED_REMEDY, earliest_signal, named, slower
from steadyrl.doctor.findings import UPDATE, Chart, Finding
from steadyrl.learning.incidents import REWARD, NonFinite
from steadyrl.loop import Run


def non_finite_from_env(non_finite: NonFinite, rollout: Rollout, steps: range, run: Run) -> Finding:
    """Names the earliest value. An agent that took every step of its env shows which step that was."""
    num_envs, agents = run.loop_settings.num_envs, list(run.assignment)
    slots, turns_before = rollout.slot[non_finite.rows], np.cumsum(rollout.acted) - rollout.acted
    turns = turns_before[non_finite.rows] - turns_before[np.searchsorted(rollout.slot, slots)]
    first = int(turns.argmin())
    row, (env, agent) = non_finite.rows[first], divmod(int(slots[first]), len(agents))
    own_steps = steps[(env - steps.start) % num_envs :: num_envs]
    turn = int(turns[first]) - (non_finite.key != REWARD)  # an observation comes from the turn before its row
    if np.count_nonzero(rollout.acted[rollout.slot == slots[first]]) != len(own_steps):
        when = f"between steps {steps.start:,} and {steps.stop:,}"
    elif turn < 0:
        when = f"in the reset before step {steps.start:,}"
    else:
        is_reset = non_finite.key != REWARD and not rollout.acted[row - 1]
        when = f"{'in the reset after' if is_reset else 'at'} step {own_steps[turn]:,}"
    components = (~np.isfinite(non_finite.values[first])).nonzero()[0].tolist()
    what = "the reward" if non_finite.key == REWARD else named(non_finite.key, components)
    whose = f" of {agents[agent]}" if len(agents) > 1 else ""
    gave = f"Env {env} gave {non_finite.values[first, components[0]]} as {what}{whose}, {when}."
    problem = f"{gave} Such values are read as 0, so that they reach nothing."
    remedy = "Look in the env for a division by zero, an overflow or a solver that diverges."
    return Finding("non_finite", problem, remedy, severity="error", subject=non_finite.key or "reward")


def skipped_update(chart: Chart, count: int, steps: range) -> Finding:
    problem = (
        f"{count:,} update{' was' if count == 1 else 's were'} skipped, since the loss or its gradient was not finite. "
        f"{earliest_signal(chart, steps.stop)}"
    )
    remedy = "If the loss or the model is your own, look for a log, a root or a division that can meet 0."
    return Finding("non_finite", problem, remedy, slower(chart), steps.stop, "error", UPDATE)


def env_habit(code: str, what: str) -> Finding:
    if code == "nondeterministic_env":
        problem = f"The env ignores its seed: {what}. So the run cannot be repeated, or resumed exactly."
        return Finding(code, problem, SEED_REMEDY)
    problem = (
        f"The env rewrote {what} after it had returned it. steadyrl copies each observation at once, but a wrapper or "
        "a callback that keeps one sees it change."
    )
    return Finding(code, problem, "Return a copy.", severity="note")
