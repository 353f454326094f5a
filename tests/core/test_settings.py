from typing import Annotated

import pytest

from steadyrl.core.settings import Live, Scheduled, Settings, value_at


@pytest.mark.parametrize(("step", "value"), [(0, 1), (100, 1), (150, 2), (200, 3), (350, 1.5), (500, 0), (900, 0)])
def test_a_schedule_is_linear_between_points_and_level_beyond(step, value):
    assert value_at(((100, 1.0), (200, 3.0), (500, 0.0)), step) == value


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (-1, "at least 0"),
        ([[0, 11]], "at most 10"),
        (0.5, "whole number"),
        (10**400, "must be a number"),
        ([], "schedule such as"),
        ([[5, 1], [5, 2]], "steps that rise"),
        ([[0.5, 1]], "start each point"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_live_number_is_checked_alone_and_in_a_schedule(value, message):
    with pytest.raises(ValueError, match=message):
        Live(least=0, most=10, whole=True).read(value)


def test_live_settings_are_listed_by_dotted_path():
    class Inner(Settings):
        rate: Annotated[Scheduled, Live()] = 0.5
        size: int = 1

    class Outer(Settings):
        inner: Inner = Inner()

    assert dict(Outer().live_settings("a.")) == {"a.inner.rate": 0.5}
