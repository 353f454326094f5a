import subprocess
import sys

import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from steadyrl.tasks import Docking, FleetDocking


def best_moves(env, seed):
    env.reset(seed=seed)
    moves, ended = [], False
    while not ended:
        moves.append(-np.float32(env.offset))
        *_, terminated, truncated, info = env.step(moves[-1])
        ended = terminated or truncated
    return np.abs(moves).max(1), info["metrics"]


@pytest.mark.filterwarnings("ignore:.*infinity")
def test_it_passes_gymnasiums_checks():
    check_env(Docking(), skip_render_check=True)


def test_the_best_moves_run_from_a_half_down_to_the_tolerance():
    flights = [best_moves(Docking(), seed) for seed in range(100)]
    sizes = np.concatenate([moves for moves, _ in flights])
    assert all(metrics["success"] and metrics["distance"] < 1e-5 for _, metrics in flights)
    assert (sizes.max(), sizes.min()) == pytest.approx((0.5, 1e-5), rel=0.3)


def test_narrow_bounds_keep_the_craft_from_docking_in_time():
    moves, metrics = best_moves(Docking(max_thrust=0.1, start_offset=3), 0)
    assert len(moves) == 12
    assert not metrics["success"]


def test_outliers_keep_their_ratio_and_change_nothing_else():
    seen = []
    for rate in (0, 0.1):
        env = Docking(outlier_rate=rate, episode_steps=1000)
        env.reset(seed=0)
        seen.append(np.array([env.step(np.float32([1e-3, 0]))[0] for _ in range(1000)]))
    clean, noisy = seen
    is_outlier = (clean != noisy).any(1)
    sizes = np.abs(noisy[is_outlier]).max(1)
    assert is_outlier.mean() == pytest.approx(0.1, abs=0.03)
    assert 50 <= sizes.min() < sizes.max() <= 500
    assert noisy[:, 0] / noisy[:, 1] == pytest.approx(clean[:, 0] / clean[:, 1], rel=1e-5)


def test_the_fleet_passes_pettingzoos_checks():
    checks = pytest.importorskip("pettingzoo.test")
    checks.parallel_api_test(FleetDocking(), num_cycles=50)
    checks.parallel_seed_test(FleetDocking)


def test_a_craft_leaves_when_it_docks_and_the_rest_go_on():
    fleet = FleetDocking()
    obs, _ = fleet.reset(seed=0)
    ends = {}
    while fleet.agents:
        offset = np.sign(obs.get("craft_2", 0)) * 1e-6 * ((1e6 + 1) ** np.abs(obs.get("craft_2", 0)) - 1)
        obs, _, docked, late, _ = fleet.step({a: -offset if a == "craft_2" else np.zeros(2) for a in fleet.agents})
        ends |= {agent: docked[agent] for agent in obs if docked[agent] or late[agent]}
    assert list(ends.items()) == [("craft_2", True), *((f"craft_{n}", False) for n in (0, 1, 3, 4))]


def test_the_tasks_need_neither_torch_nor_pettingzoo():
    code = "import sys, steadyrl.tasks; assert not {'torch', 'pettingzoo'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
