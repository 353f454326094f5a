"""What a check reads: one policy's view of a run's config, rows and events."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

Series = list[tuple[int, Any]]  # (steps, value)


class Chart:
    """A path such as `entropy` or `health.reward_max` is looked up in the policy's part of a row, then in the row."""

    def __init__(
        self, config: Mapping[str, Any], policy: str, rows: Sequence[dict[str, Any]], events: Sequence[dict[str, Any]]
    ) -> None:
        self.config, self.policy, self.rows, self.events = config, policy, rows, events
        self._own = config["policies"][policy] if "policies" in config else config
        self._series: dict[str, Series] = {}

    def setting(self, path: str, default: Any = None) -> Any:
        """As the run began with it. `last` has the present value of one that can change."""
        value = _find(self._own, path.split("."))
        value = _find(self.config, path.split(".")) if value is None else value
        return default if value is None else value

    def series(self, path: str) -> Series:
        """The rows that have a value for it, oldest first."""
        if path not in self._series:
            head, *rest = path.split(".")
            found = self._series[path] = []
            for row in self.rows:
                own = row["policies"][self.policy]
                value = own[head] if head in own else row.get(head)
                value = _find(value, rest) if rest else value
                if value is not None and (type(value) is not float or math.isfinite(value)):
                    found.append((row["steps"], value))
        return self._series[path]

    def last(self, path: str, default: Any = None) -> Any:
        return series[-1][1] if (series := self.series(path)) else default

    def since(self, path: str, condition: Callable[[Any], Any], lasting: int = 0) -> int | None:
        """The step from which the condition has held in every row, if that is at least `lasting` steps ago."""
        began, series = None, self.series(path)
        for steps, value in reversed(series):
            if not condition(value):
                break
            began = steps
        return began if began is not None and series[-1][0] - began >= lasting else None


def _find(value: Any, keys: Sequence[str]) -> Any:
    for key in keys:
        if not isinstance(value, dict):
            return None
        value = value.get(key)
    return value


def rounded(value: float) -> float:
    """To one digit, for a setting that a person will read."""
    value = float(f"{value:.0e}")
    return int(value) if 1 <= abs(value) < 1e15 else value
