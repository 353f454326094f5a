"""The value of every changeable setting at every step: the config's schedules, and the changes made to them."""

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import Field

from steadyrl.core.errors import SettingError
from steadyrl.core.settings import Settings, value_at
from steadyrl.core.tree import State
from steadyrl.core.values import from_stored, has_mark, names_in, to_stored

ALGORITHM, ENV_CONFIG, FROZEN = "algorithm.", "env_config.", "frozen"
ENV_ARGUMENTS = (ENV_CONFIG, f"evaluation.{ENV_CONFIG}")


class Change(Settings):
    """Settings that were changed mid-run."""

    steps: int = Field(ge=0, description="The change applies from the first end of an iteration at or after this step.")
    set: dict[str, Any] = Field(description="New values or schedules, by dotted path.")
    policy: str | None = Field(None, description="The policy that it is for; null is all of them.")
    edited: bool = Field(False, description="It came from an edit to a repeated `train --resume`.")


class Schedules:
    """The only place where a changeable setting lives. The update, the actors and the report all read it."""

    def __init__(
        self,
        policies: Mapping[str, Settings],
        env_schedules: Mapping[str, Any],
        changes: Sequence[Change],
    ) -> None:
        """`policies` has each one's hyperparameters."""
        self._policies: dict[str, dict[str, Any]] = {
            name: {**dict(it.live_settings()), FROZEN: False} for name, it in policies.items()
        }
        self._separate_rates = {name: it.separate_rates() for name, it in policies.items()}
        self._env = {name: stored_env_value(ENV_CONFIG + name, it) for name, it in env_schedules.items()}
        self.changes = sorted(changes, key=lambda change: change.steps)
        self._applied = 0
        self._find_scheduled()

    def at(self, policy: str, step: int) -> dict[str, Any]:
        values = self._policies[policy].copy()
        for name in self._scheduled[policy]:
            values[name] = value_at(values[name], step)
        return values

    def env_settings_at(self, step: int) -> dict[str, Any]:
        """In their stored form, since checkpoints hold them."""
        return {name: env_value(value, step) for name, value in self._env.items()}

    def with_changes(self, new: Sequence[Change]) -> list[Change]:
        """The list once `new`, made now, are in it. After a resume they may be waiting in it already.

        What was set before a kill waits for its step to come round again, and must not undo what is set since.
        """
        done, waiting = self.changes[: self._applied], self.changes[self._applied :]
        if done[-len(new) :] == list(new):
            return self.changes
        if all(change in self.changes for change in new):
            return [*done, *new, *(other for other in waiting if other not in new)]
        return [*done, *new, *(change for other in waiting for change in _giving_way(other, new))]

    def advance(self, step: int) -> list[Change]:
        """Applies the changes that are due, and returns them."""
        first = self._applied
        while self._applied < len(self.changes) and self.changes[self._applied].steps <= step:
            self._apply(self.changes[self._applied])
            self._applied += 1
        return self.changes[first : self._applied]

    def state(self) -> State:
        return {"applied": self._applied}

    def restore(self, state: State) -> None:
        self._applied = state["applied"]
        for change in self.changes[: self._applied]:
            self._apply(change)

    def _apply(self, change: Change) -> None:
        # `lr` goes first, because it clears the separate rates, which the same change may set again.
        for path, value in sorted(change.set.items(), key=lambda item: item[0] != f"{ALGORITHM}lr"):
            if path.startswith(ENV_CONFIG):
                self._env[path.removeprefix(ENV_CONFIG)] = value
                continue
            name = path.removeprefix(ALGORITHM)
            for policy, settings in self._policies.items():
                if change.policy in (None, policy) and name in settings:
                    if name == "lr":
                        settings.update(dict.fromkeys(self._separate_rates[policy]))
                    settings[name] = tuple(map(tuple, value)) if isinstance(value, list | tuple) else value
        self._find_scheduled()

    def _find_scheduled(self) -> None:
        self._scheduled = {
            policy: [name for name, value in settings.items() if type(value) is tuple]
            for policy, settings in self._policies.items()
        }


def _giving_way(waiting: Change, newer: Sequence[Change]) -> list[Change]:
    replaced = {path for change in newer if change.policy in (None, waiting.policy) for path in change.set}
    if not (rest := {path: value for path, value in waiting.set.items() if path not in replaced}):
        return []
    exceptions = [change for change in newer if waiting.policy is None and change.set.keys() & rest.keys()]
    return [waiting.model_copy(update={"set": rest})] + [
        change.model_copy(update={"steps": waiting.steps}) for change in exceptions
    ]


def is_env_schedule(value: Any) -> bool:
    """A list may be an env's own value, so a schedule for one is spelt `{schedule: [[step, value], ...]}`."""
    return isinstance(value, dict) and set(value) == {"schedule"}


def stored_env_value(key: str, value: Any) -> Any:
    """The stored form of an env setting that changes mid-run. A schedule stays a schedule."""
    if is_env_schedule(value):
        return {"schedule": [[step, stored_env_value(key, held)] for step, held in value["schedule"]]}
    if has_mark(stored := to_stored(value, mid_run=True)) or names_in(stored):
        raise SettingError(key, "must be numbers, text, lists or dicts, so that the run can record it.")
    try:
        from_stored(stored)
    except ValueError as error:
        raise SettingError(key, f"is not valid: {error}.") from None
    return stored


def env_value(value: Any, step: int) -> Any:
    if not is_env_schedule(value):
        return value
    points = tuple(map(tuple, value["schedule"]))
    if any(isinstance(point[1], float) for point in points):
        return float(value_at(points, step))
    # Whole numbers, names and switches cannot be blended: each holds until the next point.
    return next((held for start, held in reversed(points) if start <= step), points[0][1])
