"""Run with `pytest`. A wrong env trains as readily as a right one, so test it first."""

from pathlib import Path

import numpy as np
from env import Cart
from gymnasium.utils.env_checker import check_env

import steadyrl as rl

CONFIG = Path(__file__).with_name("config.yaml")


def test_the_env_keeps_to_gymnasiums_api() -> None:
    check_env(Cart(), skip_render_check=True)


def test_a_simple_controller_reaches_the_target() -> None:
    """If none can, no agent will learn to."""
    env = Cart()
    (position, speed), _ = env.reset(seed=0)
    for _ in range(100):
        (position, speed), _, parked, _, _ = env.step(np.clip([-3 * position - 15 * speed], -1, 1))
        if parked:
            break
    assert parked


def test_the_config_trains(tmp_path: Path) -> None:
    config = rl.Config(CONFIG, {"stop.steps": 256, "collect_steps": 256, "numerics.compile": False})
    rl.Trainer(config, out=tmp_path / "run").run()
    obs, _ = Cart().reset(seed=0)
    assert rl.load_policy(tmp_path / "run").act(obs) in Cart().action_space
