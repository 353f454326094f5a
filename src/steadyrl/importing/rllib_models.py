"""RLlib's default networks, from their weights. The weights show every size, so only activations and strides are read
from the model's config.
"""

import itertools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from steadyrl.importing.source import (
    OWN_MODEL,
    Layer,
    NamedArrays,
    Network,
    Unsupported,
    activation_named,
    output_shape,
)

Networks = tuple[Network, list[Network]]  # the actor and the critics

_DEFAULT_STRIDES = {96: (4, 2, 2), 84: (4, 2, 1), 64: (2, 2, 2, 2), 42: (2, 2, 1), 10: (2, 2)}  # by the image's side


class NewStack:
    """Of an `RLModule`."""

    def __init__(self, weights: NamedArrays, model: Mapping[str, Any], shape: tuple[int, ...]) -> None:
        self._weights, self._model, self._shape = weights, model, shape

    def actor_critic(self) -> Networks:
        if self._weights.has("_pi_head."):  # behaviour cloning
            return self._network("_encoder.", "_pi_head."), []
        is_shared = self._weights.has("encoder.encoder.")
        actor, critic = (f"encoder.{'' if is_shared else role}encoder." for role in ("actor_", "critic_"))
        return self._network(actor, "pi."), [self._network(critic, "vf.")] if self._weights.has("vf.") else []

    def q_network(self) -> Networks:
        # Its dueling value adds the same to every atom's logit, and so has no effect on a distribution.
        value = [self._network("encoder.", "vf.")] if self._weights.has("vf.") else []
        return self._network("encoder.", "af."), value if self._model.get("num_atoms", 1) == 1 else []

    def soft_actor_critic(self) -> Networks:
        critics = [self._critic(name) for name in ("qf", "qf_twin") if self._weights.has(f"{name}.")]
        return self._network("pi_encoder.", "pi."), critics

    def _critic(self, name: str) -> Network:
        weights, start = self._weights, f"{name}_encoder."
        if not weights.has(f"{start}base_encoders."):
            return self._network(start, f"{name}.")
        action = weights.layers(f"{start}base_encoders.actions.", self._activation("fcnet", "tanh"))
        between = self._activation("fusionnet", "tanh")
        fusion = weights.layers(f"{start}fusion_layers.", between) + weights.layers(f"{start}output_layer.", between)
        return replace(self._network(f"{start}base_encoders.obs.", f"{name}."), action=action, fusion=fusion)

    def _network(self, encoder: str, head: str) -> Network:
        lstm = self._weights.lstm(f"{encoder}lstm.")
        start = f"{encoder}tokenizer.net." if lstm else f"{encoder}net."
        body = self._weights.layers(f"{start}mlp.", self._activation("fcnet", "tanh"))
        convolutions = self._weights.layers(f"{start}0.cnn.", self._activation("conv", "relu"))
        images = {"obs": _strided(convolutions, self._model, self._shape)} if convolutions else {}
        own = self._weights.head(f"{head}net.mlp.", self._activation("head_fcnet", "relu"))
        return Network(body, own, images=images, lstm=lstm)

    def _activation(self, part: str, default: str) -> str:
        return activation_named(self._model.get(f"{part}_activation", default))


class OldStack:
    """Of a `Policy`."""

    def __init__(self, weights: NamedArrays, config: Mapping[str, Any], shape: tuple[int, ...]) -> None:
        self._weights, self._config, self._shape = weights, config, shape

    def actor_critic(self) -> Networks:
        weights, model = self._weights, self._config["model"]
        actor = self._network("", model)
        if weights.has("_value_branch_separate.") and not actor.lstm:
            critic = self._body("_value_branch_separate.", model)
        else:
            critic = replace(actor, head=actor.head[:-1])
        output = weights.layers("_value_branch.") + weights.layers("value_layer.")
        return _joined(actor), [_joined(replace(critic, head=critic.head + output))]

    def q_network(self) -> Networks:
        weights, streams = self._weights, []
        trunk = self._network("", self._config["model"])
        for module, letter in (("advantage_module", "A"), ("value_module", "V"))[: 1 + bool(self._config["dueling"])]:
            names = [f"{module}.dueling_{letter}_{index}." for index in range(len(self._config["hiddens"]))]
            own = [self._dense(name, "relu") for name in names]
            own += [self._dense(f"{module}.{letter}.", "linear")] if weights.has(f"{module}.{letter}.") else []
            streams.append(_joined(replace(trunk, head=trunk.head + own)))
        if len(streams) > 1 and not weights.has("value_module."):  # both streams are then the trunk's output itself
            count = len(output := streams[0].head[-1])
            return streams[0].with_output(output.then(2 * np.eye(count) - 1 / count)), []
        return streams[0], streams[1:]

    def soft_actor_critic(self) -> Networks:
        of_policy, of_q = (self._config["model"] | self._config[f"{it}_model_config"] for it in ("policy", "q"))
        critics = [self._network(it, of_q) for it in ("q_net.", "twin_q_net.") if self._weights.has(it)]
        return _joined(self._network("action_model.", of_policy)), list(map(_joined, critics))

    def _network(self, start: str, model: Mapping[str, Any]) -> Network:
        weights = self._weights
        for key in ("custom_model", "custom_action_dist", "use_attention"):
            if model.get(key):
                raise Unsupported(f"has model.{key}, which is no part of the built-in networks. {OWN_MODEL}")
        if weights.has(f"{start}post_fc_stack."):
            network = self._side_by_side(start, model)
        else:
            network = self._body(start + ("_convs." if weights.has(f"{start}_convs.") else "_hidden_layers."), model)
        names = "_logits.", "_logits_branch.", "logits_layer."
        output = [_as_dense(it) for name in names for it in weights.layers(start + name)]
        if not output and not weights.has("advantage_module."):
            raise Unsupported(
                f"has model.no_final_linear, and the built-in networks end in a linear layer. {OWN_MODEL}"
            )
        if lstm := weights.lstm(f"{start}lstm."):
            return Network(network.body + network.head, output, images=network.images, lstm=lstm)
        return replace(network, head=network.head + output)

    def _body(self, start: str, model: Mapping[str, Any]) -> Network:
        after = activation_named(model["post_fcnet_activation"])
        activation = activation_named(model["fcnet_activation"]) if model["fcnet_hiddens"] else after
        dense = self._weights.layers(start, activation)
        found = [
            replace(it, activation=activation_named(model["conv_activation"])) for it in dense if it.weight.ndim == 4
        ]
        if not found:
            return Network(dense, [])
        head = [replace(it, activation=after) for it in dense[len(found) :]]
        if start == "_value_branch_separate.":
            head = [replace(_as_dense(found.pop()), activation="linear")]
        elif head and not model["no_final_linear"]:  # its vision network leaves this one without
            head[-1] = replace(head[-1], activation="linear")
        *first, last = _strided(found, model, self._shape)
        last, (height, width, channels) = replace(last, padding="valid"), output_shape(first, self._shape)
        if not first or output_shape([last], (height, width, channels))[:2] != (1, 1):
            return Network([], head, images={"obs": [*first, last]})
        # A convolution with one place to be is a dense layer.
        whole = np.zeros((len(last), height, width, channels), np.float32)
        whole[:, : last.weight.shape[2], : last.weight.shape[3]] = last.weight.transpose(0, 2, 3, 1)
        return Network([replace(last, weight=whole.reshape(len(last), -1))], head, images={"obs": first})

    def _side_by_side(self, start: str, model: Mapping[str, Any]) -> Network:
        """`ComplexInputNetwork` gives each part of the input its own layers. Together they are block-diagonal."""
        weights, parts = self._weights, []
        if weights.has(f"{start}cnns."):
            raise Unsupported(f"has dense layers beside its convolutions, unlike the built-in networks. {OWN_MODEL}")
        activation = activation_named(model["fcnet_activation"])
        for index in itertools.count():
            names = (f"{start}{kind}.{index}._hidden_layers." for kind in ("flatten", "one_hot"))
            if not (own := [it for name in names for it in weights.layers(name, activation)]):
                break
            parts.append(own)
        body = [
            Layer(
                torch.block_diag(*(torch.tensor(it.weight) for it in layers)).numpy(),
                np.hstack([it.bias for it in layers]),
                layers[0].activation,
            )
            for layers in zip(*parts)
        ]
        after = activation_named(model["post_fcnet_activation"])
        return Network(body, weights.layers(f"{start}post_fc_stack._hidden_layers.", after))

    def _dense(self, start: str, activation: str) -> Layer:
        """Of a noisy layer, the mean."""
        if self._config["noisy"]:
            return Layer(self._weights.take(f"{start}w").T, self._weights.take(f"{start}b"), activation)
        return replace(self._weights.head(start)[0], activation=activation)


def _strided(layers: list[Layer], model: Mapping[str, Any], shape: tuple[int, ...]) -> list[Layer]:
    given = model.get("conv_filters")
    rest = [it[2:] for it in given] if given else [[it] for it in _DEFAULT_STRIDES[shape[1]]]
    return [
        replace(layer, stride=(step, step) if isinstance(step, int) else tuple(step), padding=[*padding, "same"][0])
        for layer, (step, *padding) in zip(layers, rest, strict=True)
    ]


def _as_dense(layer: Layer) -> Layer:
    """An output layer may be a convolution over one pixel."""
    return replace(layer, weight=layer.weight.reshape(len(layer), -1))


def _joined(network: Network) -> Network:
    """A head's layer that has no activation becomes a part of the next."""
    head = network.head[:1]
    for layer in network.head[1:]:
        if head[-1].activation == "linear":
            layer = replace(head.pop().then(layer.weight, layer.bias), activation=layer.activation)
        head.append(layer)
    return replace(network, head=head)
