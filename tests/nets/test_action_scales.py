import numpy as np
import pytest
import torch
from gymnasium.spaces import Box

from steadyrl.core.errors import InputError
from steadyrl.core.spaces import Spaces
from steadyrl.nets.actions import ActionSettings
from steadyrl.nets.actor import ActionCodec


def scaled(units, low, high, **settings):
    codec = ActionCodec(Spaces.of(Box(-1, 1), Box(low, high)), ActionSettings(**settings))
    return codec({"continuous": torch.tensor(units, dtype=torch.float32)[:, None]})["action"][:, 0].numpy()


def test_the_linear_scale_maps_the_unit_box_to_the_bounds():
    assert scaled([-9, -1, 0, 0.5, 1], -1, 3).tolist() == [-1, -1, 1, 2, 3]


@pytest.mark.parametrize("bound", [1, 0.1, 500])
def test_the_log_scale_gives_each_power_of_ten_an_equal_share(bound):
    actions = scaled([-1, -3 / 6, 0, 2 / 6, 4 / 6, 5 / 6, 1], -bound, bound, scale="log")
    assert actions / bound == pytest.approx([-1, -1e-3, 0, 1e-4, 1e-2, 1e-1, 1], rel=0.011)


def test_the_log_scale_is_finest_at_zero_between_uneven_bounds():
    assert scaled([-1, 0, 1], 0, 5, scale="log") == pytest.approx([0, 5e-3, 5], rel=0.002)
    # Two powers of ten below zero, and four above.
    actions = scaled([-1, -1 / 3, 1], -1, 100, scale="log", smallest=1e-4)
    assert actions == pytest.approx([-1, 0, 100], abs=2e-4)


@pytest.mark.parametrize(("low", "high"), [(-1, 1), (-3, -1), (0, 0), (2, 1000)])
def test_the_log_scale_rises_and_stays_in_bounds(low, high):
    actions = scaled([-1e30, *np.linspace(-1.5, 1.5, 301), 1e30], low, high, scale="log")
    assert (np.diff(actions) >= 0).all()
    assert (actions[0], actions[-1]) == (low, high)


def test_the_log_scale_makes_up_no_bounds():
    with pytest.raises(InputError, match="Give it bounds"):
        scaled([0], -np.inf, np.inf, scale="log")
