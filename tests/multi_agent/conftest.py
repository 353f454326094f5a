import numpy as np
import pytest

from steadyrl.learning.learner import Learner


@pytest.fixture
def transitions(monkeypatch):
    """By learner, in the order of the policies: (observation, reward, next observation, end) of all that it gets."""
    seen, learn = {}, Learner.learn

    def noting(self, rollout, steps, live):
        own = seen.setdefault(self, [])
        for row in np.flatnonzero(rollout.acted) if rollout else ():
            obs = rollout.obs["obs"]
            own.append((obs[row].tolist(), rollout.reward[row], obs[row + 1].tolist(), rollout.end[row + 1]))
        learn(self, rollout, steps, live)

    monkeypatch.setattr(Learner, "learn", noting)
    return seen.values()
