"""PPO's defaults follow the kind of space, as the manual's table has them."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from support import small
from support.envs import AnySpaces
from support.iterations import train_once

import steadyrl as rl


@pytest.mark.parametrize(
    ("observation", "expected"),
    [
        (Box(-1, 1, (5, 5)), (1e-3, 10, 0, 0, 0)),
        (Box(0, 1, (6, 7, 2), np.int8), (1e-3, 10, 0, 0, 0)),
        (Box(0, 9, (7, 7, 3), np.uint8), (1e-3, 4, 0.01, 0, 0.3)),
        (Box(0, 1, (10, 10, 4), np.int8), (2e-3, 4, 0.01, 1, 0)),
        (Box(0, 255, (24, 24, 3), np.uint8), (2.5e-4, 4, 0.01, 3, 0)),
    ],
)
def test_a_kind_of_observation_has_its_own_defaults(observation, expected, tmp_path):
    config = small(lambda: AnySpaces(observation, Discrete(3))) | {"algorithm": {}}
    with rl.Trainer(config, out=tmp_path) as trainer:
        algorithm, model = trainer.config.algorithm, trainer.config.model
    found = algorithm.lr, algorithm.epochs, algorithm.entropy_coef, len(model.conv or ()), algorithm.advantage_floor
    assert found == expected


@pytest.mark.parametrize("floor", [0, 1e-3, 50])
def test_advantages_are_divided_by_their_standard_deviation_or_the_floor(floor, tmp_path):
    def advantages(out, **algorithm):
        config = small("CartPole-v1", algorithm=algorithm, observations={"normalize": False})
        with rl.Trainer(config, out=tmp_path / out) as trainer:
            learner, epochs = train_once(trainer)
        return epochs[0]["advantage"][epochs[0]["weight"] > 0], float(learner.algorithm.returns.deviation)

    (plain, scale), (ours, _) = (
        advantages("plain", normalize_advantages=False),
        advantages("ours", advantage_floor=floor),
    )
    assert (floor * scale > plain.std()) == (floor == 50)
    np.testing.assert_allclose(ours, (plain - plain.mean()) / max(plain.std(), floor * scale), atol=1e-4)


def test_a_stored_run_from_before_the_floor_resumes_without_it(tmp_path):
    config = small(lambda: AnySpaces(Box(0, 9, (7, 7, 3), np.uint8), Discrete(3)), stop={"steps": 64})
    rl.Trainer(rl.Config(config, {"algorithm.advantage_floor": 0}), out=tmp_path).run()
    stored = (tmp_path / "config.yaml").read_text()
    (tmp_path / "config.yaml").write_text(older := stored.replace("  advantage_floor: 0.0\n", ""))
    with rl.Trainer.resume(tmp_path, {"stop.steps": 128}, env=config["env"]) as trainer:
        assert older != stored and trainer.config.algorithm.advantage_floor == 0
