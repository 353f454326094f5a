"""The user's callbacks. Those on an episode's end run beside the env: see `collect/episode_callbacks.py`."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from steadyrl.core.envs import numbers_in
from steadyrl.core.errors import InputError, SettingError, SteadyError, suggestion
from steadyrl.core.experience import CollectResult
from steadyrl.core.references import Reference, name_of, parameters_of, user_traceback
from steadyrl.core.schedules import FROZEN
from steadyrl.core.tree import State, numbered
from steadyrl.core.values import attributes_digest
from steadyrl.loop import Event, Hook, Row, Run
from steadyrl.runs.videos import VideoWriter

MOMENTS = ("on_episode_end", "on_message", "on_report", "on_evaluation", "on_checkpoint")
_UNSAVED = "$unsaved"  # stands for the state of a callback that has changed, but has no state_dict

Setter = Callable[[Mapping[str, Any], str | None], Any]


class RunControl:
    """The `run` that a callback gets: what it may see of the run, such as its folder `out`, and do to it."""

    def __init__(self, run: Run, setter: Setter, out: Path) -> None:
        self._run, self._setter, self.out = run, setter, out

    @property
    def steps(self) -> int:
        """The env steps so far."""
        return self._run.steps

    def set(self, changes: Mapping[str, Any] | None = None, /, *, policy: str | None = None, **by_name: Any) -> None:
        """Changes settings from the next iteration, as `Trainer.set` does."""
        self._setter({**(changes or {}), **by_name}, policy)

    def freeze(self, policy: str | None = None) -> None:
        """The policy goes on playing, but stops learning."""
        self._setter({FROZEN: True}, policy)

    def unfreeze(self, policy: str | None = None) -> None:
        """Lets a frozen policy learn again."""
        self._setter({FROZEN: False}, policy)

    def stop(self, reason: str = "no reason given") -> None:
        """Ends the run after this iteration. The summary has `reason`."""
        self._run.stop(f"a callback's stop ({reason})")

    def video(self, frames: Iterable[Any], name: str, fps: float = 30) -> None:
        """Saves frames [height, width, channel] in the run's videos/, where its loggers and its report find them."""
        file = f"videos/step-{self.steps:010d}-{re.sub(r'[^A-Za-z0-9_]+', '-', name)}.mp4"
        with closing(VideoWriter(self.out / file, fps)) as writer:
            for frame in frames:
                writer.add(frame)
        self._run.emit("video", f"Recorded {file}.", file=file)


class Callbacks(Hook):
    """One that fails ends the run only once the iteration is over, so that the run can be saved."""

    key = "Callbacks"

    def __init__(self, references: Sequence[Reference], control: RunControl) -> None:
        self._callbacks = dict(zip(numbered(map(_name, references)), (it.instance() for it in references)))
        self._as_given = {name: attributes_digest(callback) for name, callback in self._callbacks.items()}
        self._control = control
        self._unclaimed: list[str] = []
        self._lost: list[str] = []

    def handles(self, event: str) -> bool:
        return super().handles(event) and (bool(self._callbacks) or event == "on_start")

    def on_start(self, run: Run) -> None:
        for name in self._lost:
            remedy = "Give it state_dict() and load_state_dict(state)."
            run.emit("state_lost", f"The callback {name} had state that no checkpoint holds. {remedy}", exact=False)
        for name in self._unclaimed:
            run.emit("state_unclaimed", f"The checkpoint has state for the callback {name}, which is gone.", key=name)

    def on_result(self, run: Run, result: CollectResult) -> None:
        for episode in result.episodes:
            for method, arguments, policy in episode.requests:
                try:
                    send = partial(self._call, run, "on_message")
                    request = send if method == "send" else getattr(self._control, method)
                    request(arguments, **({"policy": policy} if policy else {}))
                except InputError as error:
                    run.fail(f"A callback failed in on_episode_end: {error}")

    def on_report(self, run: Run, row: Row) -> None:
        row["custom"] |= self._metrics(run, "on_report", row)

    def on_event(self, run: Run, event: Event) -> None:
        if event["kind"] == "evaluation":
            event["evaluation"]["custom"] |= self._metrics(run, "on_evaluation", event["evaluation"])

    def on_checkpoint(self, run: Run) -> None:
        self._call(run, "on_checkpoint")

    def state(self) -> State:
        states: State = {}
        for name, callback in self._callbacks.items():
            if hasattr(callback, "state_dict"):
                states[name] = callback.state_dict()
            elif (now := attributes_digest(callback)) != self._as_given[name]:
                states[name] = {_UNSAVED: now}
        return states

    def restore(self, state: State) -> None:
        names = list(self._callbacks)
        for name, own in state.items():
            if name.isdigit() and int(name) < len(names):  # format 1 knew an object only by its place
                name = names[int(name)]
            if name not in self._callbacks:
                self._unclaimed.append(name)
            elif isinstance(own, dict) and _UNSAVED in own:
                self._lost += [name] if own[_UNSAVED] != self._as_given[name] else []
            elif own is not None and hasattr(self._callbacks[name], "load_state_dict"):
                self._callbacks[name].load_state_dict(own)

    def _metrics(self, run: Run, moment: str, figures: Row) -> dict[str, float]:
        metrics: dict[str, float] = {}
        for added in self._call(run, moment, figures):
            if not isinstance(added, Mapping | None):
                problem = f"A callback's {moment} returned a {type(added).__name__}."
                run.fail(f"{problem} Return a dict of metrics, or nothing. To stop the run, call run.stop().")
            metrics |= numbers_in(added)
        return metrics

    def _call(self, run: Run, moment: str, *details: Any) -> list[Any]:
        try:
            return [
                getattr(it, moment)(self._control, *details) for it in self._callbacks.values() if hasattr(it, moment)
            ]
        except Exception as error:
            told = f" {error}" if isinstance(error, SteadyError) else f"\n{user_traceback(error)}"
            run.fail(f"A callback failed in {moment}:{told}")
            return []


def _name(reference: Reference) -> str:
    """Without its file or module, which may move. An object that was given in Python goes by its class."""
    target = reference.target
    if not isinstance(target, str):
        target = name_of(target if isinstance(target, type) else type(target))
    return target.rpartition(":")[2]


def check_callback(reference: Reference) -> None:
    methods = [name for name in dir(reference.load()) if name.startswith("on_")]
    for name in (name for name in methods if name not in MOMENTS):
        hint = suggestion(name, MOMENTS) or f" Use {', '.join(MOMENTS)}."
        raise SettingError(reference.key, f"has a method {name}, which would never be called.{hint}")
    if not methods:
        raise SettingError(reference.key, f"must be a class or an object with any of {', '.join(MOMENTS)}.")
    if isinstance(found := reference.load(), type):
        for name, parameter in parameters_of(found).items():
            if parameter.default is parameter.empty and parameter.kind < parameter.VAR_POSITIONAL:
                problem = f"has a class that needs `{name}`, but it is built without arguments."
                raise SettingError(reference.key, f"{problem} Give that a default, or name an object of the class.")
