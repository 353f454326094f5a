"""The doctor in a run: adds evidence to the rows, tells findings as they come, and ends a run that cannot learn."""

from collections.abc import Callable
from typing import Any

import numpy as np

from steadyrl.core.experience import CollectResult
from steadyrl.core.tree import State
from steadyrl.doctor import probe
from steadyrl.doctor.blow_up import BlowUp
from steadyrl.doctor.checks import BLOW_UPS, dead_parameters
from steadyrl.doctor.findings import UPDATE, Finding, as_event, explained
from steadyrl.doctor.incidents import env_habit, non_finite_from_env, skipped_update
from steadyrl.doctor.rollout_stats import RolloutStats
from steadyrl.doctor.settings import DoctorSettings
from steadyrl.learning.incidents import REWARD
from steadyrl.learning.learner import Learner
from steadyrl.loop import Event, Hook, Row, Run
from steadyrl.runs.folder import RunFolder

_FIRST_PROBE, _PROBE_GROWTH = 4096, 4  # probes on real observations grow ever rarer
_MOST_NON_FINITE_STEPS = 2000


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
                learner.incidents.reset_idle()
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
