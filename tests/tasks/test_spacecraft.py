import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from steadyrl.tasks import Spacecraft
from steadyrl.tasks.spacecraft import coast


def test_it_passes_gymnasiums_checks():
    check_env(Spacecraft(), skip_render_check=True)


def test_a_coast_follows_keplers_equation():
    radius, speed, time = 0.97, 1.04, 0.4  # at the lowest point of an ellipse
    axis = 1 / (2 / radius - speed**2)
    eccentricity, anomaly = 1 - radius / axis, 0.0
    for _ in range(50):
        anomaly = time * axis**-1.5 + eccentricity * np.sin(anomaly)
    place = axis * (np.cos(anomaly) - eccentricity + 1j * np.sqrt(1 - eccentricity**2) * np.sin(anomaly))
    from_the_station = place * np.exp(-1j * time) - 1
    x, y, *_ = coast([radius - 1, 0, 0, 0, speed - radius, 0], time)
    assert (x, y) == pytest.approx((from_the_station.real, from_the_station.imag), abs=2e-6)


def test_random_flights_last_about_seven_steps_and_stay_within_the_stated_ranges():
    env, lengths, endings = Spacecraft(), [], []
    env.action_space.seed(0)
    for seed in range(300):
        env.reset(seed=seed)
        info, length = {}, 0
        while not info:
            obs, reward, _, _, info = env.step(env.action_space.sample())
            ending = info.get("metrics", {"arrival": 0, "impact": 0})
            assert obs in env.observation_space
            assert -3 - 1e-9 <= reward - 10 * ending["arrival"] + 2 * ending["impact"] <= 5 + 1e-9
            length += 1
        lengths.append(length)
        endings.append([ending["arrival"], ending["impact"]])
    arrivals, impacts = np.mean(endings, 0)
    assert 6 < np.mean(lengths) < 8 and arrivals < 0.05 and impacts > 0.1
