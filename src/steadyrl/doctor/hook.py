"""The doctor in a run: adds evidence to the rows, tells findings as they come, and ends a run that cannot learn."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import safetensors.numpy

from steadyrl.core.envs import TERMINATED
from steadyrl.core.experience import CollectResult, Rollout
from steadyrl.core.parts import is_bounded
from steadyrl.core.spaces import Part
from steadyrl.core.tree import State, Tree
from steadyrl.doctor import probe
from steadyrl.doctor.checks import BLOW_UPS, SEED_REMEDY, dead_parameters, earliest_signal, named, slower
from steadyrl.doctor.findings import UPDATE, Chart, Finding, as_event, explained
from steadyrl.doctor.settings import DoctorSettings
from steadyrl.learning.learner import Learner
from steadyrl.learning.statistics import REWARD, NonFinite
from steadyrl.loop import Event, Hook, Row, Run
from steadyrl.nets.actions import ActionSettings
from steadyrl.nets.distributions import CONTINUOUS
from steadyrl.nets.observations import Preprocessor
from steadyrl.runs.files import explaining_disk_errors, write_atomically
from steadyrl.runs.folder import RunFolder
from steadyrl.runs.state import save_state

_FIRST_PROBE, _PROBE_GROWTH = 4096, 4  # probes on real observations grow ever rarer
_MOST_NON_FINITE_STEPS = 2000
_BLOW_UP_FOLDER, _FORMAT_VERSION = "blow-up", 1
_ROWS_AT_ONCE, _LEAST_ROWS = 2048, 512
_SAMPLE_ROWS, _USUAL_SHARE = 128, 0.8
_OUTLIER_RATIO, _LEAST_OUTLIER = 30, 10
_NEAR_BOUND = {"linear": 0.9, "log": 0.99}  # in the policy's units. Either is about nine tenths of the env's bound
_NOTABLE_SHARE = 0.1
_ROUNDING = 1e-6


class Doctor(Hook):
    """With `doctor.enabled` false, only what the guards caught is told."""

    key = "Doctor"

    def __init__(
        self, settings: DoctorSettings, config: State, run: Run, folder: RunFolder, policies: Callable[[Run], State]
    ) -> None:
        self._enabled, self._folder = settings.enabled, folder
        self._runner, self._blow_up = settings.runner(config), BlowUp(folder, policies)
        watched = run.learners.items() if settings.enabled else ()
        self._stats = {name: RolloutStats(it.observations, it.policy_spec.actions) for name, it in watched}
        self._dead: dict[str, Any] = {}  # by policy, until the next row
        self._next_probe = _FIRST_PROBE
        self._skipped = dict.fromkeys(run.learners, 0)
        self._non_finite_steps = dict.fromkeys(run.learners, 0)  # steps in a row whose every reward was non-finite

    def on_start(self, run: Run) -> None:
        for row in self._folder.metrics.read():
            self._runner.add_row(row)
        for event in self._folder.events.read():
            self._runner.add_event(event)
        self._blow_up.mark_healthy(run)
        for name, learner in run.learners.items():
            self._skipped[name] = learner.skipped_updates
            if learner.incidents.is_stuck:  # it stopped for that, and is being given another try
                learner.incidents.forgive()
            if self._enabled and not run.steps:
                seen = probe.synthetic_observations(learner.policy_spec.spaces)
                with learner.on_trial():
                    health = {"dead": probe.dead_parts(learner.algorithm, seen, real=False)}
                chart = self._runner.chart(name, {"steps": 0, "policies": {name: {"health": health}}})
                for finding in dead_parameters(chart):
                    self._tell(run, finding, name)

    def on_result(self, run: Run, result: CollectResult) -> None:
        for name, learner in run.learners.items():
            if self._enabled and name in result.rollouts:
                self._stats[name].add(result.rollouts[name])
            if learner.incidents.non_finite or self._non_finite_steps[name]:
                self._note_non_finite(run, name, result)
            if learner.skipped_updates != self._skipped[name] or learner.incidents.idle_iterations:
                self._note_skipped(run, name, learner, result.steps)
        if self._enabled and run.steps >= self._next_probe:
            self._next_probe = run.steps * _PROBE_GROWTH
            for name, rollout in result.rollouts.items():
                with (learner := run.learners[name]).on_trial():
                    self._dead[name] = probe.dead_parts(learner.algorithm, probe.sample_of(rollout), real=True)
        if result.habits and self._enabled:
            for code, what in result.habits.items():
                self._tell(run, env_habit(code, what), None)

    def on_report(self, run: Run, row: Row) -> None:
        for name, evidence in self._stats.items():
            dead = self._dead.pop(name, None)
            if health := (evidence.report() or {}) | ({"dead": dead} if dead else {}):
                row["policies"][name]["health"] = health
        if self._runner.add_row(row) or run.stop_reason:
            for finding in self._runner.examine() if self._enabled else ():
                self._emit(run, finding)
            self._blow_up.mark_healthy(run)

    def on_event(self, run: Run, event: Event) -> None:
        self._runner.add_event(event)

    def state(self) -> State:
        evidence = {name: own.state() for name, own in self._stats.items()}
        probes = {"dead": self._dead, "next_probe": self._next_probe}
        return {"evidence": evidence, "starved": self._non_finite_steps, "blown_up": self._blow_up.is_kept, **probes}

    def restore(self, state: State) -> None:
        for name in self._stats.keys() & state["evidence"].keys():
            self._stats[name].restore(state["evidence"][name])
        self._dead, self._next_probe = state["dead"], state["next_probe"]
        self._non_finite_steps, self._blow_up.is_kept = state["starved"], state["blown_up"]

    def _note_non_finite(self, run: Run, name: str, result: CollectResult) -> None:
        if (rollout := result.rollouts.get(name)) is None:
            return
        before, self._non_finite_steps[name] = self._non_finite_steps[name], 0
        for non_finite in run.learners[name].incidents.non_finite:
            finding = non_finite_from_env(non_finite, rollout, result.steps, run)
            self._tell(run, finding, name)
            if non_finite.key == REWARD and len(non_finite.rows) == np.count_nonzero(rollout.acted):
                self._non_finite_steps[name] = steps = before + len(result.steps)
                if steps >= _MOST_NON_FINITE_STEPS:
                    what = f"No reward has been finite for {steps:,} steps, so nothing can be learned."
                    run.fail(f"{what} {as_event(finding)['message']}")

    def _note_skipped(self, run: Run, name: str, learner: Learner, steps: range) -> None:
        count, self._skipped[name] = learner.skipped_updates - self._skipped[name], learner.skipped_updates
        is_first = count and count == learner.skipped_updates
        if is_first or learner.incidents.is_stuck:
            finding = skipped_update(self._runner.chart(name, run.measure()), count, steps)
        if is_first:
            self._tell(run, finding, name)
        if learner.incidents.is_stuck:
            halted = (
                "Each was stopped by the KL limit before it began, as happens when a model's dropout or batch norm "
                "changes its policy. Try: algorithm.target_kl=null"
            )
            idle = learner.incidents.idle_iterations
            what = f"No update of the policy {name} could be applied in {idle:,} iterations."
            cause = f"In the last, {as_event(finding)['message']}" if count else halted
            run.fail(f"{what} The weights are finite, and the run is saved. {cause}")

    def _tell(self, run: Run, finding: Finding, policy: str | None) -> None:
        if told := self._runner.tell(finding, policy):
            self._emit(run, told)

    def _emit(self, run: Run, finding: Event) -> None:
        if finding["code"] in BLOW_UPS or finding["subject"] == UPDATE:
            finding = explained(finding, self._blow_up.keep(run, finding["policy"] or next(iter(run.learners))))
        run.emit("finding", **finding, warning=finding["severity"] != "note")


class BlowUp:
    """Keeps what it takes to study a run's first blow-up: the last healthy policies, and the worst batch."""

    def __init__(self, folder: RunFolder, policies: Callable[[Run], State]) -> None:
        self._path, self._policies = folder.path / _BLOW_UP_FOLDER, policies
        self._steps = 0
        self._tensors: dict[str, Tree] = {}
        self.is_kept = False

    def mark_healthy(self, run: Run) -> None:
        self._steps = run.steps
        for name, learner in run.learners.items():
            self._tensors[name] = {} if self.is_kept else learner.policy_arrays()
            learner.incidents.forget_batch()

    def keep(self, run: Run, policy: str) -> str:
        """Returns a sentence that says where, or nothing after the first time."""
        if self.is_kept:
            return ""
        self.is_kept, state = True, self._policies(run)
        for name, tensors in self._tensors.items():
            state["policies"][name]["tensors"] = tensors
        save_state(self._path / "policy", state | {"steps": self._steps})
        batch = {path: np.array(array, order="C") for path, array in run.learners[policy].incidents.batch.items()}
        content = safetensors.numpy.save(batch, {"format_version": str(_FORMAT_VERSION), "policy": policy})
        with explaining_disk_errors(self._path):
            write_atomically(self._path / "batch.safetensors", content)
        healthy = f"the last healthy policy, of step {self._steps:,}"
        return f"The run's folder {_BLOW_UP_FOLDER}/ holds {healthy}, and the worst batch."


class RolloutStats:
    """What one policy's rollouts show, summarised for a row's `health`.

    Rollouts are put aside as they come and aggregated many at once, since an iteration may be only a few steps.
    """

    def __init__(self, observations: Preprocessor, actions: ActionSettings) -> None:
        self._near_bound = _NEAR_BOUND[actions.scale]
        self._observations, spaces = observations, observations.spaces
        images = observations.image_keys
        self._parts = {key: part for key, part in observations.parts.items() if key not in images and part.low.size}
        self._limits = {key: _limits(part) for key, part in self._parts.items()}
        self._actions = [
            (f"{key}[{index}]", bool(bounded), float(low), float(high))
            for key, part in spaces.action.parts.items()
            if part.kind == "box"
            for index, (bounded, low, high) in enumerate(zip(np.ravel(is_bounded(part)), part.low.flat, part.high.flat))
        ]
        self._pending: list[Tree] = []
        self._pending_rows = 0
        # Over the whole run:
        self._usual = {key: np.zeros(it.low.size) for key, it in self._parts.items() if it.kind == "box"}
        # The sizes of codes and flags mean nothing, and those of a key that normalises itself do no harm.
        self._sized = {key for key in self._usual if observations.specs[key].kind == "vector"}
        self._unscaled = {key for key in self._sized if not observations.specs[key].normalize}
        self._rewards: dict[str, Any] = {"reward_min": None, "reward_max": None, "terminations": 0}
        self._window = self._blank_window()

    def add(self, rollout: Rollout) -> None:
        piece = {"/acted": rollout.acted, "/end": rollout.end, "/reward": rollout.reward}
        for key in self._parts:
            piece[key] = rollout.obs[key]
        if self._actions:
            piece["/action"] = rollout.action[CONTINUOUS]
        self._pending.append(piece)
        self._pending_rows += len(rollout.acted)
        if self._pending_rows >= _ROWS_AT_ONCE:
            self._aggregate()

    def report(self, least_rows: int = _LEAST_ROWS) -> dict[str, Any] | None:
        """Nothing until there are enough rows to judge by."""
        if self._window["rows"] + self._pending_rows < least_rows:
            return None
        self._aggregate()
        window, self._window = self._window, self._blank_window()
        health: dict[str, Any] = self._rewards | {"observation_size": window["largest"], "scale": self._scale()}
        health["reward_size"] = window["paid"] / window["payments"] if window["payments"] else None
        for kind in ("outside", "outliers"):
            health[kind] = {key: seen | {"rows": window["rows"]} for key, seen in window[kind].items()} or None
        if self._actions:
            shares = (window["at_bound"] / max(window["turns"], 1)).tolist()
            health["continuous"] = len(self._actions)
            health["at_bound"] = {
                name: {"share": share, "low": low, "high": high}
                for (name, bounded, low, high), share in zip(self._actions, shares)
                if bounded and share >= _NOTABLE_SHARE
            }
        return {name: value for name, value in health.items() if value is not None}

    def state(self) -> State:
        pending = self._pending and [self._joined()]
        return {"pending": pending, "usual": self._usual, "rewards": self._rewards, "window": self._window}

    def restore(self, state: State) -> None:
        self._pending, self._usual = state["pending"], state["usual"]
        self._rewards, self._window = state["rewards"], state["window"]
        self._pending_rows = sum(len(piece["/acted"]) for piece in self._pending)

    def _blank_window(self) -> dict[str, Any]:
        counts = {"rows": 0, "turns": 0, "paid": 0.0, "payments": 0, "largest": 0.0}
        return counts | {"at_bound": np.zeros(len(self._actions)), "outside": {}, "outliers": {}}

    def _joined(self) -> Tree:
        if len(self._pending) == 1:
            return self._pending[0]
        return {path: np.concatenate([piece[path] for piece in self._pending]) for path in self._pending[0]}

    def _aggregate(self) -> None:
        if not self._pending_rows:
            return
        rows, window = self._joined(), self._window
        window["rows"] += self._pending_rows
        self._pending, self._pending_rows = [], 0
        self._rewards["terminations"] += int(np.count_nonzero(rows["/end"] == TERMINATED))
        if len(rewards := _finite(rows["/reward"][rows["/acted"]])):
            window["turns"] += len(rewards)
            window["paid"] += float(np.abs(rewards).sum())
            window["payments"] += int(np.count_nonzero(rewards))
            for name, now, extreme in (("reward_min", rewards.min(), min), ("reward_max", rewards.max(), max)):
                before = self._rewards[name]
                self._rewards[name] = float(now if before is None else extreme(before, now))
        if self._actions:  # rows that are no transition hold zeros
            window["at_bound"] = window["at_bound"] + (np.abs(rows["/action"].T, order="C") >= self._near_bound).sum(1)
        for key in self._parts:
            raw = _finite(rows[key])
            columns = _columns(raw)
            self._note_outside(key, columns, rows[key] is raw or _columns(np.isfinite(rows[key])))
            if key in self._sized:
                treated = self._observations.treated(key, raw)
                self._note_sizes(key, np.abs(columns if treated is raw else _columns(treated), dtype=np.float64))

    def _note_outside(self, key: str, columns: np.ndarray, given: Any) -> None:
        """`given` is false where a 0 stands in for a value that was not finite."""
        low, high = self._limits[key]
        if not np.count_nonzero((columns.min(1) < low) | (columns.max(1) > high)):
            return
        excess = np.maximum(low[:, None] - columns, columns - high[:, None]) * given
        if (excess > 0).any():
            worst, row = map(int, np.unravel_index(np.nanargmax(excess), excess.shape))
            part = self._parts[key]
            seen: dict[str, Any] = {"worst": worst, "value": float(columns[worst, row])}
            seen |= {"low": f"{part.low.flat[worst]:g}", "high": f"{part.high.flat[worst]:g}"}
            _merge(self._window["outside"], key, excess > 0, seen)

    def _note_sizes(self, key: str, sizes: np.ndarray) -> None:
        count, largest = sizes.shape[1], sizes.max(1)
        if count >= _SAMPLE_ROWS:
            # An odd stride, since rows often repeat with an even period.
            sample = np.sort(sizes[:, :: count // _SAMPLE_ROWS | 1])
            self._usual[key] = np.maximum(self._usual[key], sample[:, int(_USUAL_SHARE * sample.shape[1])])
        usual = self._usual[key]
        self._window["largest"] = max(self._window["largest"], float(largest.max()))
        limit = np.maximum(_OUTLIER_RATIO * usual, _LEAST_OUTLIER)
        # A component that is mostly 0 has no usual size to judge by.
        if np.count_nonzero(wild := (largest > limit) & (usual > 0)):
            seen = {"largest": float(largest[wild].max()), "usual": float(usual[wild].max())}
            _merge(self._window["outliers"], key, (sizes > limit[:, None]) & wild[:, None], seen)

    def _scale(self) -> dict[str, Any] | None:
        extremes = [
            (float(usual[index]), f"{key}[{index}]")
            for key, usual in self._usual.items()
            if key in self._unscaled and usual[greatest := usual.argmax()] > 0
            for index in (greatest, np.where(usual > 0, usual, np.inf).argmin())
        ]
        names = ("least", "least_at", "greatest", "greatest_at")
        return dict(zip(names, (*min(extremes), *max(extremes)))) if extremes else None


def _limits(part: Part) -> tuple[np.ndarray, np.ndarray]:
    low, high = part.low.astype(np.float64).ravel(), part.high.astype(np.float64).ravel()
    with np.errstate(over="ignore", invalid="ignore"):
        return low - _ROUNDING * np.abs(low), high + _ROUNDING * np.abs(high)


def _columns(rows: np.ndarray) -> np.ndarray:
    """[component, row], since NumPy reduces along the last axis many times faster."""
    return np.ascontiguousarray(rows.reshape(len(rows), math.prod(rows.shape[1:])).T)


def _finite(array: np.ndarray) -> np.ndarray:
    finite = np.isfinite(array)
    return array if np.count_nonzero(finite) == array.size else np.where(finite, array, 0)


def _merge(by_key: dict[str, Any], key: str, where: np.ndarray, seen: dict[str, Any]) -> None:
    """`where` is [component, row]. The first example is kept."""
    before = by_key.get(key, seen | {"components": [], "count": 0})
    components = sorted({*before["components"], *np.flatnonzero(where.any(1)).tolist()})
    by_key[key] = before | {"components": components, "count": before["count"] + int(where.any(0).sum())}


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
