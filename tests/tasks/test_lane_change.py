import time

import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from steadyrl.core.errors import InputError
from steadyrl.tasks import LaneChange
from steadyrl.tasks.lane_change import FASTER, KEEP, KINDS, LEFT, RIGHT, SLOWER


def careful(obs):
    """Changes lane into a wide gap, and otherwise follows the traffic, drifting along it while it waits."""
    lanes = {RIGHT: obs[4:7], KEEP: obs[7:10], LEFT: obs[10:13]}
    room = {}
    for action, (ahead, behind, relative) in lanes.items():
        room[action] = 15 * (ahead + 1) + 9 * relative, 15 * (behind + 1) - 9 * relative
    wanted = LEFT if obs[0] > 0 else RIGHT
    if obs[0] and min(room[wanted]) > 9:
        return wanted
    closing = -9 * obs[9]
    if closing > 0 and room[KEEP][0] < 7 + 2 * closing:
        return SLOWER
    return FASTER if closing < 0 and room[KEEP][1] < 7 - 2 * closing else KEEP


def drive(policy, seed, **settings):
    env = LaneChange(**settings)
    obs, _ = env.reset(seed=seed)
    seen, total, ended = [obs], 0.0, False
    while not ended:
        obs, reward, ended, truncated, info = env.step(policy(obs))
        assert obs in env.observation_space
        assert not truncated
        seen.append(obs)
        total += reward
    return np.array(seen), total, info["metrics"]


def test_it_passes_gymnasiums_checks():
    check_env(LaneChange(), skip_render_check=True)


def test_success_takes_care():
    random = np.random.default_rng(0)
    policies = {
        "careful": careful,
        "blind": lambda obs: KEEP if not obs[0] else LEFT if obs[0] > 0 else RIGHT,
        "random": lambda obs: random.integers(5),
    }
    rates = {name: np.mean([drive(p, seed)[2]["success"] for seed in range(200)]) for name, p in policies.items()}
    assert rates["careful"] > 0.7
    assert rates["blind"] < 0.4
    assert rates["random"] < 0.05


def test_an_episode_reports_its_own_kind_and_pays_for_each_lane():
    returns = {}
    for seed in range(30):
        _, total, metrics = drive(careful, seed)
        (kind,) = (kind for kind in KINDS if f"success_{kind}" in metrics)
        if metrics[f"success_{kind}"]:
            returns[kind] = total
    assert returns == {"left": 1.25, "right": 1.25, "across": 1.5}


def test_staying_in_lane_is_safe_and_fails():
    assert drive(lambda obs: KEEP, 0)[1] == 0
    assert drive(lambda obs: FASTER, 0)[2]["crash"] == 1


@pytest.mark.parametrize(("distribution", "spread"), [("fixed", 0), ("exponential", 0.02)])
def test_the_delay_has_its_distribution_and_changes_no_episode(monkeypatch, distribution, spread):
    waits = []
    monkeypatch.setattr(time, "sleep", waits.append)
    for seed in range(60):
        slow = drive(careful, seed, step_delay=0.02, delay_distribution=distribution)
        assert np.array_equal(slow[0], drive(careful, seed)[0])
    assert (np.mean(waits), np.std(waits)) == pytest.approx((0.02, spread), abs=0.002)


@pytest.mark.parametrize("setting", [{"step_delay": -1}, {"step_delay": "20ms"}, {"delay_distribution": "normal"}])
def test_a_bad_setting_is_named(setting):
    with pytest.raises(InputError, match=f"env_config.{next(iter(setting))} is"):
        LaneChange(**setting)
