"""rllib-networks.json has the layers that real RLlib builds from each config. rllib_networks.py writes it."""

import json
from pathlib import Path

import gymnasium
import pytest
import torch
from support.layers import Screen, Trace

import steadyrl as rl
from steadyrl.config.resolve import policy_spec_of
from steadyrl.core.spaces import Spaces
from steadyrl.nets.observations import Preprocessor

CASES = json.loads(Path(__file__).with_name("rllib-networks.json").read_text())["cases"]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["algorithm"])
def test_the_converted_network_has_the_layers_that_rllib_builds(case):
    given = case["config"]
    conversion = rl.from_rllib(given, case["algorithm"])
    assert not conversion.unsupported
    env = Screen(given["env_config"]) if "env_config" in given else gymnasium.make(given["env"])
    spaces = Spaces.of(env.observation_space, env.action_space)
    spec = policy_spec_of(rl.Config(conversion.config), "default", spaces, conversion.config["collect_steps"])
    observations = Preprocessor(spec.spaces, spec.observations)
    ours, features = spec.algorithm.load()(spec.spaces, observations, spec.model, spec.settings), observations.blank(2)
    with Trace() as trace:
        if case["algorithm"] == "SAC":
            ours.actor(features)
            ours.critics(features, *[torch.zeros(2, 1)] * spaces.continuous)
        else:
            ours.outputs(features, {})
    assert trace.lines() == case["layers"]
