"""The tensor CartPole and Pendulum against Gymnasium's own."""

import gymnasium
import numpy as np
import pytest
import torch
from scipy import stats

from steadyrl import Noise
from steadyrl.tasks import TensorCartPole, TensorPendulum

TWINS = [(TensorCartPole, "CartPole-v1"), (TensorPendulum, "Pendulum-v1")]


@pytest.mark.parametrize(("make", "name"), TWINS)
def test_it_is_gymnasiums_step_for_step(make, name):
    ours, theirs = make(), gymnasium.make(name)
    assert (ours.observation_space, ours.action_space) == (theirs.observation_space, theirs.action_space)
    assert ours.max_episode_steps == theirs.spec.max_episode_steps
    theirs.reset(seed=0)
    theirs.action_space.seed(0)
    if name == "CartPole-v1":
        theirs.unwrapped.state = np.array([2.3, 2, 0, 0])  # so that one episode ends at the track's end
    steps = []
    for _ in range(1000):
        state, action = np.array(theirs.unwrapped.state, np.float32), theirs.action_space.sample()
        action = action * 1.5 if name == "Pendulum-v1" else action  # at times beyond the bounds
        obs, reward, terminated, truncated, _ = theirs.step(action)
        steps.append((state, action, obs, reward, terminated))
        if terminated or truncated:
            theirs.reset()
    states, actions, obs, rewards, terminations = (torch.tensor(np.array(it)) for it in zip(*steps))
    states, reward, terminated = ours.step(states, actions, Noise(torch.arange(1000)))
    np.testing.assert_allclose(ours.observe(states), obs, atol=1e-5)
    np.testing.assert_allclose(reward, rewards, atol=1e-4)
    assert terminated.equal(terminations) and terminated.any() == (name == "CartPole-v1")


@pytest.mark.parametrize(("make", "name"), TWINS)
def test_its_episodes_begin_as_gymnasiums_do(make, name):
    ours, theirs = make(), gymnasium.make(name)
    first = np.array([theirs.reset(seed=seed)[0] for seed in range(2000)])
    assert stats.ks_2samp(ours.observe(ours.reset(Noise(torch.arange(2000)))), first).pvalue.min() > 0.001


def test_the_pole_is_drawn_where_it_leans():
    columns = (TensorCartPole().render(torch.tensor([-1.2, 0, 0.2, 0]))[..., 1] < 255).nonzero()[1]
    assert (columns.min() / 100 - 2.4, columns.max() / 100 - 2.4) == pytest.approx((-1.3, -0.96), abs=0.03)
