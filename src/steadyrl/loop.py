"""The one loop of every algorithm and backend. Whatever else a run does is a hook."""

import math
import time
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from steadyrl.collect.episode_stats import EpisodeStats
from steadyrl.core.envs import Agent
from steadyrl.core.errors import RunError
from steadyrl.core.experience import CollectRequest, CollectResult
from steadyrl.core.schedules import Schedules
from steadyrl.core.tree import State

if TYPE_CHECKING:  # hooks are imported to check a config, which must not wait for torch
    from steadyrl.collect.source import Source
    from steadyrl.learning.learner import Learner

Row = dict[str, Any]  # of metrics.jsonl
Event = dict[str, Any]  # of events.jsonl


class Clock:
    """The time spent training. It stands still between calls of `train`, and goes on across resumes."""

    def __init__(self) -> None:
        self._earlier = 0.0
        self._started: float | None = None
        self._lap_seconds, self._lap_steps = 0.0, 0
        self._spent: defaultdict[str, float] = defaultdict(float)

    @property
    def seconds(self) -> float:
        return self._earlier + (0.0 if self._started is None else time.perf_counter() - self._started)

    @contextmanager
    def running(self) -> Iterator[None]:
        self._started = time.perf_counter()
        try:
            yield
        finally:
            self._earlier, self._started = self.seconds, None

    def spend(self, in_workers: Mapping[str, float], collecting: float, learning: float) -> None:
        spent = self._spent
        for part, seconds in in_workers.items():
            spent[part] += seconds
        spent["collecting"] += collecting
        spent["learning"] += learning

    def measure(self, steps: int) -> dict[str, float]:
        """The total, then the speed and the seconds of each part since the last lap."""
        seconds = self.seconds
        speed = (steps - self._lap_steps) / max(seconds - self._lap_seconds, 1e-9)
        parts = {f"{part}_seconds": round(spent, 6) for part, spent in self._spent.items()}
        return {"seconds": round(seconds, 6), "steps_per_second": round(speed, 2), **parts}

    def lap(self, steps: int) -> None:
        self._lap_seconds, self._lap_steps = self.seconds, steps
        self._spent.clear()

    def state(self) -> State:
        return {"seconds": self.seconds}

    def restore(self, state: State, steps: int) -> None:
        self._earlier = state["seconds"]
        self.lap(steps)


class Hook:
    """Reads the run between iterations. It writes only through the run's schedules, `emit`, `stop` and `fail`.

    An iteration may take under a millisecond, so a hook says when it is next due, and is not called until then.
    """

    key: ClassVar[str | None] = None  # of its state in a checkpoint, if it has any. Stored runs rely on it
    due_steps: float = 0  # `on_iteration` and `on_settled` wait for this step,
    due_time = math.inf  # or for this reading of `time.perf_counter`

    def handles(self, event: str) -> bool:
        return getattr(type(self), event) is not getattr(Hook, event)

    def on_start(self, run: "Run") -> None: ...

    def on_request(self, run: "Run", request: CollectRequest) -> None:
        """May add players, and change who plays whom."""

    def on_waiting(self, run: "Run") -> None:
        """The source waits for simulators, which may never call. The run can be saved, as between iterations."""

    def on_result(self, run: "Run", result: CollectResult) -> None:
        """Sees the data of every iteration, so it must be quick."""

    def on_iteration(self, run: "Run") -> None:
        """If due: after learning, and before the report."""

    def on_measure(self, run: "Run", row: Row) -> None:
        """May add to the row. Limits measure too, so this must change nothing else."""

    def on_report(self, run: "Run", row: Row) -> None: ...

    def on_settled(self, run: "Run") -> None:
        """If due: the iteration and its report are over, which is the moment to save."""

    def on_checkpoint(self, run: "Run") -> None: ...

    def on_event(self, run: "Run", event: Event) -> None: ...

    def on_pause(self, run: "Run") -> None:
        """The run has been saved, and may or may not go on."""

    def close(self) -> None: ...

    def state(self) -> Any: ...

    def restore(self, state: Any) -> None: ...


@dataclass(frozen=True)
class LoopSettings:
    num_envs: int
    collect_steps: int
    policy_lag: int
    report_every: int
    episode_window: int


class Run:
    """A source, a learner for each policy, and the hooks. `iterate` is the whole loop."""

    def __init__(
        self,
        loop_settings: LoopSettings,
        source: "Source",
        learners: dict[str, "Learner"],
        schedules: Schedules,
        assignment: dict[Agent, str],
    ) -> None:
        self.loop_settings, self.source, self.learners = loop_settings, source, learners
        self.schedules, self.assignment = schedules, assignment
        scored = {name: learner.algorithm.scored_envs(loop_settings.num_envs) for name, learner in learners.items()}
        self.episode_stats, self.clock = EpisodeStats(loop_settings.episode_window, scored), Clock()
        self.use_hooks(())
        self.steps = self._requested_steps = self._earlier_steps = 0
        self.iteration_started = 0.0  # by `time.perf_counter`
        self.exact = True  # no state has been lost
        self.whole = True  # no iteration is half done, so the run can be saved
        self.stop_reason: str | None = None
        self.failure: Exception | None = None  # why it cannot go on

    def use_hooks(self, hooks: Sequence[Hook]) -> None:
        self.hooks, self._due_steps, self._due_time = hooks, 0.0, math.inf
        events = (name for name in vars(Hook) if name.startswith("on_"))
        self._hooks_by_event = {event: [hook for hook in hooks if hook.handles(event)] for event in events}

    def iterate(self) -> Row | None:
        """Collects, learns, and calls the hooks. Returns the report, if one fell due."""
        self.iteration_started = started = time.perf_counter()
        if self.schedules.changes:
            self.apply_changes()
        while self.source.pending <= self.loop_settings.policy_lag:
            self.source.submit(self._next_request())
        result = self.source.take()
        collected, self.whole = time.perf_counter(), False
        self._earlier_steps, self.steps = self.steps, result.steps.stop
        for name, learner in self.learners.items():
            learner.learn(result.rollouts.get(name), result.steps, self.schedules.at(name, self.steps))
        learned = time.perf_counter()
        self.clock.spend(result.seconds, collected - started, learned - collected)
        if result.episodes:
            self.episode_stats.add(result.episodes)
        for event in result.events:
            self.emit(**event)
        self.notify("on_result", result)
        row = self._do_what_is_due() if self.steps >= self._due_steps or learned >= self._due_time else None
        self.whole = True
        return row

    def reached(self, every: int | None) -> bool:
        """Whether the latest iteration was the first to end at or after a multiple of `every`."""
        return every is not None and self.steps // every > self._earlier_steps // every

    def next_multiple(self, every: int | None) -> float:
        return math.inf if every is None else (self.steps // every + 1) * every

    def make_due(self, hook: Hook) -> None:
        hook.due_steps = self._due_steps = 0

    def measure(self, *, for_limits: bool = False) -> Row:
        """A report row. Limits see only full windows and the latest iteration, so that reports cannot move a stop."""
        stats = self.episode_stats
        row: Row = {"steps": self.steps, "episodes": stats.episodes, "return_sum": stats.return_sum}
        row |= stats.measure(full_only=for_limits)
        row |= {"evaluation": None, "policies": {}, "time": self.clock.measure(self.steps)}
        for name, learner in self.learners.items():
            statistics = learner.statistics.latest if for_limits else learner.statistics.since_report()
            row["policies"][name] = stats.measure(name, full_only=for_limits) | learner.report() | statistics
        self.notify("on_measure", row)
        return row

    def report(self) -> Row:
        row = self.measure()
        self.notify("on_report", row)
        self.clock.lap(self.steps)
        for learner in self.learners.values():
            learner.statistics.clear()
        return row

    def acting_settings(self, policy: str, step: int) -> dict[str, np.ndarray]:
        """The live settings that exploration needs, by env."""
        live = self.schedules.at(policy, step)
        return self.learners[policy].algorithm.acting_settings(live, step, self.loop_settings.num_envs)

    def apply_changes(self) -> None:
        for change in self.schedules.advance(self.steps):
            what = ", ".join(f"{path} = {value}" for path, value in change.set.items())
            whose = f" for {change.policy}" if change.policy else ""
            self.emit("set", f"Set {what}{whose}.", changes=change.set, policy=change.policy)

    def emit(self, kind: str, message: str, **details: Any) -> None:
        """Records an event. `exact=False` says that state was lost; `warning=True` that the user must see it."""
        self.exact &= details.get("exact", True)
        self.notify("on_event", {"steps": self.steps, "kind": kind, "message": message, **details})

    def stop(self, reason: str) -> None:
        self.stop_reason = self.stop_reason or reason

    def fail(self, why: str | Exception) -> None:
        """Ends the run with an error once the iteration is over, so that it can be saved."""
        self.failure = self.failure or (RunError(why) if isinstance(why, str) else why)

    def notify(self, event: str, *details: Any, if_due: bool = False) -> None:
        for hook in self._hooks_by_event[event]:
            if if_due and self.steps < hook.due_steps and time.perf_counter() < hook.due_time:
                continue
            try:
                getattr(hook, event)(self, *details)
            except Exception as error:
                if self.whole:
                    raise
                self.fail(error)  # to stop here would lose everything since the last checkpoint

    def state(self) -> State:
        return {
            "steps": self.steps,
            "ordered_steps": self._requested_steps,
            "exact": self.exact,
            "tally": self.episode_stats.state(),
            "clock": self.clock.state(),
            "timeline": self.schedules.state(),
            "backend": self.source.state(),
            "learners": {name: learner.state() for name, learner in self.learners.items()},
            "hooks": self.hooks_state(),
        }

    def hooks_state(self) -> State:
        return {hook.key: hook.state() for hook in self.hooks if hook.key}

    def restore(self, state: State, *, same_envs: bool, overridden: Container[str] = ()) -> None:
        """Without `same_envs` the snapshots are of no use, and every env starts a new episode.

        `overridden` names the env settings that the envs have just been made with, in the place of the schedules'.
        """
        self.steps = self._earlier_steps = state["steps"]
        self._requested_steps = state["ordered_steps"] if same_envs else self.steps
        self.exact = state["exact"]
        self.episode_stats.restore(state["tally"])
        self.clock.restore(state["clock"], self.steps)
        self.schedules.restore(state["timeline"])
        losses = [loss for name, learner in self.learners.items() for loss in learner.restore(state["learners"][name])]
        for name, learner in self.learners.items():
            learner.use(self.schedules.at(name, self.steps))
        unclaimed = {key: own for key, own in state["hooks"].items() if own is not None}
        for hook in self.hooks:
            if hook.key in unclaimed:
                hook.restore(unclaimed.pop(hook.key))
        if same_envs:
            self.source.restore(state["backend"])
        else:
            settings = {k: it for k, it in self.schedules.env_settings_at(self.steps).items() if k not in overridden}
            self.source.restart(self.episode_stats.episodes // self.loop_settings.num_envs + 1, settings)
            for learner in self.learners.values():
                learner.forget_open_episodes()
        for key in unclaimed:
            self.emit("state_unclaimed", f"The checkpoint has state for {key}, which this run does not use.", key=key)
        for loss in losses:
            self.emit("state_lost", loss, exact=False)
        for event in self.source.take_events():
            self.emit(**event)

    def _do_what_is_due(self) -> Row | None:
        self.notify("on_iteration", if_due=True)
        row = self.report() if self.reached(self.loop_settings.report_every) else None
        self.notify("on_settled", if_due=True)
        self._due_steps, self._due_time = self.next_multiple(self.loop_settings.report_every), math.inf
        for hook in self._hooks_by_event["on_iteration"] + self._hooks_by_event["on_settled"]:
            self._due_steps, self._due_time = min(self._due_steps, hook.due_steps), min(self._due_time, hook.due_time)
        return row

    def _next_request(self) -> CollectRequest:
        start = self._requested_steps
        self._requested_steps += self.loop_settings.collect_steps
        request = CollectRequest(
            range(start, self._requested_steps), {}, {}, [self.assignment], self.schedules.env_settings_at(start)
        )
        for name, learner in self.learners.items():
            request.weights[name] = learner.weights.snapshot(lasting=self.loop_settings.policy_lag > 0)
            live = self.schedules.at(name, start)
            request.live[name] = learner.algorithm.acting_settings(live, start, self.loop_settings.num_envs)
            request.noise_exponents[name] = learner.algorithm.noise_exponent(live)
        self.notify("on_request", request)
        return request
