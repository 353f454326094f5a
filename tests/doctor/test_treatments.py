import math

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from support import small, train
from support.faults import Target

import steadyrl as rl
from steadyrl.core.spaces import Spaces
from steadyrl.nets.observations import ObservationSettings, Preprocessor

SPACE = Dict(arm=Dict(force=Box(-np.inf, np.inf, (3,))), goal=Box(-np.inf, np.inf, (2,)), mode=Discrete(2))
EVERY_KIND = [{"components": [0, 1], "clip_keeping_ratios": 0.5}, {"components": [2], "log": 0.1}, {"clip": 1.5}]


def reader(*treatments, **settings):
    return Preprocessor(Spaces.of(SPACE, Discrete(2)), ObservationSettings(treatments=treatments, **settings))


@pytest.mark.parametrize(
    ("treatment", "force", "goal"),
    [
        ({"clip": 4}, [4, 4, -4], [0.5, -0.25]),
        ({"clip_keeping_ratios": 1, "components": [0, 1]}, [1, 0.05, -200], [0.5, -0.25]),
        ({"clip_keeping_ratios": 0.25, "key": "goal"}, [100, 5, -200], [0.25, -0.125]),
        ({"log": 5, "key": "arm"}, [math.log(21), math.log(2), -math.log(41)], [0.5, -0.25]),
    ],
)
def test_a_treatment_changes_its_group_and_nothing_else(treatment, force, goal):
    features = reader(treatment)({"arm/force": torch.tensor([[100.0, 5, -200]]), "goal": torch.tensor([[0.5, -0.25]])})
    assert features["arm/force"][0].tolist() == pytest.approx(force)
    assert features["goal"][0].tolist() == pytest.approx(goal)


def test_each_frame_of_a_stack_is_treated_alone():
    features = reader({"clip_keeping_ratios": 1}, frame_stack=2)({"goal": torch.tensor([[[100.0, 5], [0.5, 0]]])})
    assert features["goal"].flatten().tolist() == pytest.approx([1, 0.05, 0.5, 0])


def test_the_running_statistics_see_treated_values():
    observations = reader({"clip": 3}, normalize=True)
    raw = {"arm/force": np.zeros((2, 3), np.float32), "goal": np.array([[1, 0], [500, 0]], np.float32)}
    observations.update(raw, np.ones(2, bool), 0)
    assert observations({"goal": torch.tensor([[1.0, 0], [2, 0], [99, 0]])})["goal"][:, 0].tolist() == [-1, 0, 1]


@pytest.mark.parametrize(
    ("treatment", "problem"),
    [
        ({"key": "ob", "clip": 1}, "Did you mean obs"),
        ({"components": [3], "clip": 1}, "each from 0 to 2"),
        ({"clip": 1, "log": 1}, "exactly one of"),
    ],
)
def test_a_treatment_that_fits_nothing_is_refused(treatment, problem, tmp_path):
    with pytest.raises(rl.InputError, match=problem):
        train(small(Target, observations={"treatments": [treatment]}), tmp_path)


@pytest.fixture(scope="module")
def treated(tmp_path_factory):
    run = tmp_path_factory.mktemp("treated")
    train(small(Target, observations={"treatments": EVERY_KIND}, numerics={"compile": True}), run)
    return run


def test_treatments_compile_and_travel_with_the_policy(treated):
    assert "eager" not in (treated / "events.jsonl").read_text()
    policy = rl.load_policy(treated / "policy")
    assert policy.act([100, 5, 9]) == pytest.approx(policy.act([0.5, 0.025, 900]), abs=1e-7)
    assert policy.act([100, 5, 9]) != pytest.approx(policy.act([0.5, 0.5, 9]), abs=1e-7)


def test_treatments_are_exported(treated, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    policy, raw = rl.load_policy(treated), np.array([[100, 5, 9], [0.1, -0.2, -0.1], [np.nan, 1, 0]], np.float32)
    policy.export_onnx(tmp_path / "policy.onnx")
    (actions,) = runtime.InferenceSession(tmp_path / "policy.onnx").run(None, {"obs": raw})
    assert actions == pytest.approx(np.array([policy.act(row) for row in np.nan_to_num(raw)]), abs=1e-5)
