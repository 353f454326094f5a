"""PPO's defaults follow the kind of space, as the manual's table has them."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from support import small
from support.envs import AnySpaces

import steadyrl as rl


@pytest.mark.parametrize(
    ("observation", "expected"),
    [
        (Box(-1, 1, (5, 5)), (1e-3, 10, 0, 0)),
        (Box(0, 1, (6, 7, 2), np.int8), (1e-3, 10, 0, 0)),
        (Box(0, 9, (7, 7, 3), np.uint8), (1e-3, 4, 0.01, 0)),
        (Box(0, 1, (10, 10, 4), np.int8), (2e-3, 4, 0.01, 1)),
        (Box(0, 255, (24, 24, 3), np.uint8), (2.5e-4, 4, 0.01, 3)),
    ],
)
def test_a_kind_of_observation_has_its_own_defaults(observation, expected, tmp_path):
    config = small(lambda: AnySpaces(observation, Discrete(3))) | {"algorithm": {}}
    with rl.Trainer(config, out=tmp_path) as trainer:
        algorithm, model = trainer.config.algorithm, trainer.config.model
    assert (algorithm.lr, algorithm.epochs, algorithm.entropy_coef, len(model.conv or ())) == expected
