"""Layers in the heads, fusion layers and padded convolutions, against the same computation written out."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from support import off_policy, small, train
from torch.nn import functional

import steadyrl as rl
from steadyrl.core.spaces import Spaces
from steadyrl.nets.actor_critic import ActorCritic, ActorCriticSettings
from steadyrl.nets.encoders import Encoder, ModelSettings
from steadyrl.nets.observations import ObservationSettings, Preprocessor
from steadyrl.nets.off_policy import Critics, CriticSettings
from steadyrl.nets.q_network import QModelSettings, QNetwork

HEADS = {"hidden": (5,), "activation": "tanh", "head_hidden": (4,), "head_activation": "relu"}


def reading(observation, action):
    observations = Preprocessor(Spaces.of(observation, action), ObservationSettings())
    ((key, blank),) = observations.blank(6).items()
    return observations, {key: (x := torch.randn(blank.shape))}, x


def linear(network, name, x):
    return x @ network.get_parameter(f"{name}.weight").T + network.get_parameter(f"{name}.bias")


def test_the_policy_and_the_value_have_their_own_layers_over_a_shared_body():
    observations, features, x = reading(Box(-1, 1, (3,)), Discrete(2))
    settings = ActorCriticSettings(**HEADS, shared=True, head_layer_norm=True, layer_norm_epsilon=0.1)
    network = ActorCritic(observations, settings, {"logits": 2})
    outputs, body = network(features, {}, with_value=True), linear(network, "policy_body.dense.0", x).tanh()
    for name, layers, head in (
        ("logits", "policy_layers.0", "heads.logits"),
        ("value", "value_layers.0", "value_head"),
    ):
        own = functional.layer_norm(linear(network, layers, body), [4], eps=0.1).relu()
        torch.testing.assert_close(outputs[name], linear(network, head, own).squeeze(-1))


def test_a_stream_has_the_heads_activation():
    observations, features, x = reading(Box(-1, 1, (3,)), Discrete(2))
    settings = QModelSettings(**HEADS)
    network = QNetwork(observations, settings, 2, atoms=1, dueling=False, noise_scale=None)
    own = linear(network, "streams.0.hidden.0", linear(network, "body.dense.0", x).tanh())
    expected = linear(network, "streams.0.output", own.relu())
    torch.testing.assert_close(network(features).squeeze(-1), expected)


def test_each_fusion_layer_reads_both_encodings():
    observations, features, x = reading(Box(-1, 1, (3,)), Box(-1, 1, (2,)))
    settings, action = CriticSettings(**HEADS, fusion_hidden=(7, 6), fusion_activation="elu"), torch.randn(6, 2)
    (critic,) = Critics(observations.spaces, observations, settings, 1)
    both = torch.cat([linear(critic, "body.action.0", action), linear(critic, "body.dense.0", x)], -1).tanh()
    first = functional.elu(linear(critic, "body.fusion.0.0", both))
    second = functional.elu(linear(critic, "body.fusion.1.0", torch.cat([first, both], -1)))
    torch.testing.assert_close(
        critic(features, action), linear(critic, "head", linear(critic, "layers.0", second).relu())
    )


@pytest.mark.parametrize(
    ("kernel", "stride", "padding", "sides"),
    [(4, 2, (1, 1, 1, 2), (6, 5)), (3, 1, (1, 1, 1, 1), (11, 10)), ((2, 5), (1, 4), (1, 2, 0, 1), (11, 3))],
)
def test_a_padded_convolution_divides_each_side_by_its_stride(kernel, stride, padding, sides):
    observations, features, x = reading(Box(0, 255, (11, 10, 3), np.uint8), Discrete(2))
    encoder = Encoder(observations, ModelSettings(conv=[(2, kernel, stride, "same")]), ())
    expected = functional.conv2d(functional.pad(x, padding), *encoder.parameters(), stride).tanh()
    assert expected.shape[2:] == sides
    torch.testing.assert_close(encoder(features), expected.permute(0, 2, 3, 1).flatten(1))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (small("CartPole-v1", model={"head_activation": "relu"}), "model.head_hidden is empty"),
        (small("CartPole-v1", model={"conv": [[8, 3, 1, "full"]]}), "must list convolutions"),
        (off_policy("sac", "CartPole-v1", model={"fusion_hidden": [8]}), "not continuous"),
        (off_policy("td7", "Pendulum-v1", model={"head_hidden": [8]}), "no such layers"),
    ],
)
def test_layers_that_would_not_be_built_are_refused(config, message, tmp_path):
    with pytest.raises(rl.InputError, match=message):
        train(config, tmp_path / "run")
