"""Lets a built-in check declare the sources of experience for which it makes sense."""

from collections.abc import Callable
from functools import wraps
from typing import Literal

from steadyrl.data.settings import is_offline
from steadyrl.doctor.findings import Chart, Check

SourceKind = Literal["envs", "simulators", "data"]


def only_for(*sources: SourceKind) -> Callable[[Check], Check]:
    """In a run with any other source, the check finds nothing."""

    def restrict(check: Check) -> Check:
        return wraps(check)(lambda chart: check(chart) if _source_of(chart) in sources else ())

    return restrict


def _source_of(chart: Chart) -> SourceKind:
    return "data" if is_offline(chart.setting("data")) else "simulators" if chart.setting("listen") else "envs"
