"""`steadyrl check-env`: plays a config's env with the untrained policy, and reports what the doctor finds."""

import os
import statistics
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from steadyrl.collect.snapshots import ATTRIBUTES
from steadyrl.config.config import Config
from steadyrl.config.resolve import ResolvedConfig
from steadyrl.core.errors import InputError, RunError
from steadyrl.core.experience import CollectResult
from steadyrl.core.schedules import FROZEN, Change
from steadyrl.core.tree import State
from steadyrl.core.validation import located
from steadyrl.data.settings import is_offline
from steadyrl.doctor import probe
from steadyrl.doctor.checks import SEED_REMEDY, endless
from steadyrl.doctor.findings import Event, Finding, as_event, ranked
from steadyrl.doctor.incidents import env_habit, non_finite_from_env
from steadyrl.doctor.rollout_stats import RolloutStats
from steadyrl.driver.assembly import build_run, start_source
from steadyrl.loop import Hook, Run

_STEPS, _ENDLESS_STEPS = 2048, 2000  # in all; in each env
_SECONDS = 15
_MOST_TICKS, _REPLAYS = 64, 4
_WORKER_SECONDS = 0.005  # of stepping in each iteration. With less, sending costs what the worker saves
_FAST_STEP_SECONDS = 50e-6


def check_env(config: Config) -> list[Event]:
    """Plays the env with the untrained policy, and re-simulates its episodes in a new one."""
    if is_offline(config._settings.data):
        raise InputError("An offline run steps no env. Check its data with steadyrl check-data, or name the env alone.")
    config = Config(config, {"numerics.compile": False, "numerics.device": "cpu", "listen": None})
    try:
        with _opened(config) as (resolved, run):
            run.use_hooks([check := _EnvCheck(resolved, run)])
            snapshots = _play(resolved, run)
            check.conclude(run)
        with _opened(config) as (_, fresh):
            check.tell(_replay(fresh, snapshots))
    except RunError as error:
        return [as_event(Finding("env_error", str(error), severity="error"))]
    return ranked(check.found)


@contextmanager
def _opened(config: Config) -> Iterator[tuple[ResolvedConfig, Run]]:
    with ExitStack() as cleanup, located(config._document):
        resolved, source = start_source(config, cleanup)
        yield resolved, build_run(resolved, source)


def _play(resolved: ResolvedConfig, run: Run) -> list[State]:
    """Iterations start at one step of each env and grow, so a slow env keeps to the time. Returns some snapshots."""
    run.schedules.changes = [Change(steps=0, set={FROZEN: True})]
    width, ticks, deadline = resolved.loop_settings.num_envs, 1, time.monotonic() + _SECONDS
    snapshots: list[State] = []
    limit = resolved.settings.max_episode_steps
    while run.steps < (_STEPS if run.episode_stats.episodes or limit else _ENDLESS_STEPS * width):
        run.loop_settings = replace(resolved.loop_settings, collect_steps=ticks * width, policy_lag=0)
        run.iterate()
        snapshots = [*snapshots[1 - _REPLAYS :], run.source.state()]
        if time.monotonic() > deadline:
            break
        ticks = min(2 * ticks + 1, _MOST_TICKS - 1)  # odd, so that iterations seldom end where episodes do
    return snapshots


def _replay(run: Run, snapshots: list[State]) -> Finding | None:
    deadline = time.monotonic() + _SECONDS
    for state in snapshots:
        for note in state["bookmarks"]["notes"]:  # the seed alone must do
            note.pop(ATTRIBUTES, None)
        run.source.restore(state)
        for event in run.source.take_events():
            if event.get("reproducible") is False:
                problem = f"The env does not repeat, so no run with it can. {event['problem']}"
                return Finding("nondeterministic_env", problem, SEED_REMEDY)
        if time.monotonic() > deadline:
            break
    return None


class _EnvCheck(Hook):
    def __init__(self, resolved: ResolvedConfig, run: Run) -> None:
        self._resolved, self._runner = resolved, resolved.settings.doctor.runner(resolved.written.data)
        self._stats = {name: RolloutStats(it.observations, it.policy_spec.actions) for name, it in run.learners.items()}
        self._samples = {name: probe.synthetic_observations(it.policy_spec.spaces) for name, it in run.learners.items()}
        self._step_seconds: list[float] = []  # of each iteration
        self.found: list[Event] = []

    def on_result(self, run: Run, result: CollectResult) -> None:
        self._step_seconds.append(result.seconds["envs"] / len(result.steps))
        for name, rollout in result.rollouts.items():
            self._stats[name].add(rollout)
            self._samples[name] = probe.sample_of(rollout)
            run.learners[name].observations.update(rollout.obs, rollout.acted, 0)
            for non_finite in run.learners[name].incidents.non_finite:
                self.tell(non_finite_from_env(non_finite, rollout, result.steps, run), name)
        for code, what in result.habits.items():
            self.tell(env_habit(code, what))

    def on_event(self, run: Run, event: Event) -> None:
        if event["kind"] == "restart":
            self.tell(Finding("env_error", event["fault"]))
        elif event["kind"] == "left_out":
            self.tell(Finding("left_out", event["message"], severity="note", subject=event["name"]))

    def conclude(self, run: Run) -> None:
        """All that was seen stands in one row at step 0, since nothing has been learned."""
        policies = {}
        for name, evidence in self._stats.items():
            with run.learners[name].on_trial():
                dead = probe.dead_parts(run.learners[name].algorithm, self._samples[name], real=True)
            policies[name] = {"health": (evidence.report(least_rows=1) or {}) | {"dead": dead}}
        self._runner.add_row({"steps": 0, "policies": policies})
        self.found += self._runner.examine()
        if not run.episode_stats.episodes and not self._resolved.settings.max_episode_steps:
            each = run.steps // run.loop_settings.num_envs
            self.tell(replace(endless(each), severity="warning" if each >= _ENDLESS_STEPS else "note"))
        self.tell(self._speed())

    def tell(self, finding: Finding | None, policy: str | None = None) -> None:
        if finding and (told := self._runner.tell(finding, policy)):
            self.found.append(told)

    def _speed(self) -> Finding:
        resolved, cores = self._resolved, os.cpu_count() or 1
        envs, steps = resolved.loop_settings.num_envs, resolved.loop_settings.collect_steps
        each = statistics.median(self._step_seconds[len(self._step_seconds) // 2 :]) * max(1, resolved.workers)
        useful = min(envs, steps, int(each * steps / _WORKER_SECONDS))
        problem = f"One process takes {1 / each:,.0f} steps of the env a second."
        if resolved.env_info.vector_size:
            return Finding("env_speed", problem, "A vector env steps in one process.", severity="note")
        if min(useful, cores) < 2 or each < _FAST_STEP_SECONDS:
            why = f"With {envs} envs and {steps:,} steps an iteration, workers would gain nothing."
            return Finding("env_speed", problem, why, severity="note")
        why = f"With {envs} envs, {min(useful, cores)} workers are worth using on these {cores} cores"
        why += f", and up to {useful} on more, or if the env mostly waits." if useful > cores else "."
        return Finding("env_speed", problem, why, {"resources.workers": min(useful, cores)}, severity="note")
