"""What the tasks' settings have in common."""

import math
import time
from typing import Any

import numpy as np

from steadyrl.core.errors import SettingError

_DISTRIBUTIONS = ("fixed", "exponential")


def check_number(name: str, value: Any, least: float, most: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not least <= value <= most or value == math.inf:
        allowed = f"from {least:g}" + (f" to {most:g}" if most < math.inf else " up")
        raise SettingError(f"env_config.{name}", f"is {value!r}. Use a number {allowed}.")


def check_delay(seconds: Any, distribution: Any) -> None:
    check_number("step_delay", seconds, 0)
    if distribution not in _DISTRIBUTIONS:
        raise SettingError("env_config.delay_distribution", f"is {distribution!r}. Use {' or '.join(_DISTRIBUTIONS)}.")


def delay(seconds: float, distribution: str, generator: np.random.Generator) -> None:
    """Takes as long as a slow simulator's step. It always draws, so that the delay cannot change an episode."""
    stretch = generator.standard_exponential()
    if seconds:
        time.sleep(seconds * stretch if distribution == "exponential" else seconds)
