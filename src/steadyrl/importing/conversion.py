"""Finds the model settings under which our own networks are a `Source`'s, and fills them with its weights."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from steadyrl.config.observations import resolve_policy
from steadyrl.config.policies import PolicyConfig, policy_sections
from steadyrl.config.storing import stored_name
from steadyrl.core.spaces import ONE_HOT_KINDS
from steadyrl.core.tree import State, merged
from steadyrl.importing.source import OWN_MODEL, Layer, Network, Source, Unsupported, output_shape, width
from steadyrl.nets.program import Tensors
from steadyrl.nets.torch_settings import torch_threads
from steadyrl.nets.weights import acting_tensors, to_arrays

_ON_POLICY = ("ppo", "appo", "impala")
_PROBES, _LAST_STEP = 32, 2**62


def saved_policy(source: Source) -> State:
    """As in `policy/`. What is lost on the way is added to the source's notes."""
    algorithm = source.config["algorithm"]
    name = algorithm["name"]
    actor, *critics = (_in_our_order(it, source) for it in (source.actor, *source.critics))
    model = _actor_settings(actor)
    if name == "dqn":
        algorithm |= {"dueling": bool(critics)}
    else:
        own = _critic_settings(actor, critics[0], model, on_policy=name in _ON_POLICY) if critics else None
        if own is None:
            why = "do not fit the built-in ones" if critics else "are not in the checkpoint"
            source.notes.append(f"Its critics {why}. So value() is 0, and further training starts with new ones.")
            critics = []
        model |= own or {}
        algorithm |= {} if name in _ON_POLICY else {"twin_critics": len(critics) != 1}
    if source.spaces.continuous and name != "td3":
        model["std"] = "free" if "log_std" in source.tensors else "state"
    given = {"model": model, "observations": _observation_settings(source)}
    policy = PolicyConfig.read("imported", merged(given, source.config), {}, Path.cwd())
    policy_spec = resolve_policy(policy, source.spaces, {})
    built: Any = policy_spec.build().algorithm
    with torch.no_grad(), torch_threads(1):
        _fill_normalizers(built, source)
        fill = _fill_actor_critic if name in _ON_POLICY else _fill_q_network if name == "dqn" else _fill_off_policy
        fill(built, actor, critics, source)
    live = built.acting_settings(dict(built.settings), _LAST_STEP, 1)  # no schedule is imported
    return {
        "spaces": source.spaces.state(),
        "config": policy_sections(policy_spec, stored_name),
        "tensors": to_arrays(acting_tensors(built)),
        "live": {key: float(it[0]) for key, it in live.items()},
    }


def _observation_settings(source: Source) -> dict[str, Any]:
    """Nothing is left to inference, which might take a vector for codes, or rescale an image."""
    parts, specs = source.spaces.observation.parts, dict[str, Any]()
    normalized = [key for key in source.statistics if parts[key].kind not in ONE_HOT_KINDS]
    for key, part in parts.items():
        specs[key] = {"kind": "one_hot" if part.kind in ONE_HOT_KINDS else "vector", "channel_axis": "none"}
        specs[key]["dtype"] = "float64" if key in normalized and part.dtype == np.float64 else "float32"
        if normalized and key not in normalized and part.kind not in ONE_HOT_KINDS:
            specs[key]["normalize"] = False
        if key in normalized and key in source.actor.images:
            raise Unsupported(f"normalises each pixel of {key} apart, and here they share one divisor. {OWN_MODEL}")
    return {"normalize": bool(normalized), "specs": specs}


def _in_our_order(network: Network, source: Source) -> Network:
    """We read keys in sorted order. We also never normalise a one-hot code, whose two values a layer can absorb."""
    parts, observations = source.spaces.observation.parts, source.config.get("observations", {})
    widths, limit = {}, observations.get("normalized_limit", np.inf)
    for key in source.keys:
        layers, shape = network.images.get(key), (*parts[key].shape, 1)
        if layers and observations["specs"][key]["channel_axis"] == "first":
            shape = shape[1:]
        if layers:
            widths[key] = len(layers[-1]) if layers[-1].weight.ndim == 2 else np.prod(output_shape(layers, shape[:3]))
        else:
            widths[key] = width(parts[key]) * observations.get("frame_stack", 1)

    def reordered(layer: Layer) -> Layer:
        if layer.weight.shape[1] - sum(widths.values()) not in (0, source.spaces.continuous):
            problem = f"has {layer.weight.shape[1]} inputs, but its observation space gives {sum(widths.values())}."
            raise Unsupported(f"{problem} So something else has changed its observations. {OWN_MODEL}")
        *pieces, of_action = np.split(layer.weight, np.cumsum(list(widths.values())), 1)
        blocks, bias = dict(zip(widths, pieces)), layer.bias
        for key, (mean, divisor) in source.statistics.items():
            if parts[key].kind in ONE_HOT_KINDS:
                off, on = (np.clip((bit - mean) / divisor, -limit, limit) for bit in (0, 1))
                blocks[key], bias = blocks[key] * (on - off), bias + blocks[key] @ off
        return replace(layer, weight=np.hstack([*(blocks[key] for key in parts), of_action]), bias=bias)

    return network.with_first(reordered)


def _alike(layers: Iterable[Layer]) -> tuple[str | None, bool]:
    """The activation and the layer norm that all of them have."""
    kinds = {(layer.activation, bool(layer.norm)) for layer in layers}
    if len(kinds) > 1:
        names = " and ".join(sorted(name + " after layer norm" * has_norm for name, has_norm in kinds))
        raise Unsupported(f"mixes {names} in layers that are all alike in the built-in networks. {OWN_MODEL}")
    return kinds.pop() if kinds else (None, False)


def _actor_settings(actor: Network) -> dict[str, Any]:
    (activation, layer_norm), (of_head, head_norm) = _alike(actor.body), _alike(actor.head[:-1])
    of_images, _ = _alike(layer for layers in actor.images.values() for layer in layers)
    activation = activation or of_images or of_head or "tanh"
    model = {"hidden": list(map(len, actor.body)), "activation": activation, "layer_norm": layer_norm, "conv": []}
    if of_head:
        model |= {"head_hidden": list(map(len, actor.head[:-1])), "head_activation": of_head}
        model |= {"head_layer_norm": True} if head_norm else {}
    if actor.lstm:
        model |= {"memory": "lstm", "memory_size": len(actor.lstm[0]) // 4}
    for layers in actor.images.values():
        convolutions = [it for it in layers if it.weight.ndim == 4]
        model["conv"] = [[len(it), it.weight.shape[2:], it.stride, it.padding] for it in convolutions]
        model |= {"conv_activation": of_images, "image_features": next(map(len, layers[len(convolutions) :]), None)}
    return model


def _critic_settings(actor: Network, critic: Network, model: dict[str, Any], *, on_policy: bool) -> dict | None:
    """None unless it has what an actor and a critic have in common here."""

    def outline(layers: Sequence[Layer]) -> list[tuple]:
        return [(len(it), it.activation, bool(it.norm)) for it in layers]

    common = [[outline(it.head[:-1]), *map(outline, it.images.values())] for it in (actor, critic)]
    kinds = {(it.activation, bool(it.norm)) for it in critic.body} or {(model["activation"], model["layer_norm"])}
    (activation, layer_norm), *others = kinds
    if common[0] != common[1] or others or layer_norm != model["layer_norm"]:
        return None
    hidden = list(map(len, critic.body))
    if not on_policy:
        fusion = {"fusion_hidden": list(map(len, critic.fusion)), "fusion_activation": _alike(critic.fusion)[0]}
        return {"critic_hidden": hidden, "critic_activation": activation} | (fusion if critic.fusion else {})
    ours, theirs = ([*_layers_of_images(it), *it.body, *it.lstm] for it in (actor, critic))
    if ours and len(ours) == len(theirs) and all(np.array_equal(a.weight, b.weight) for a, b in zip(ours, theirs)):
        return {"shared": True}
    return None if actor.lstm or activation != model["activation"] else {"value_hidden": hidden}


def _layers_of_images(network: Network) -> list[Layer]:
    return [layer for key in sorted(network.images) for layer in network.images[key]]


def _fill(module: nn.Module, layers: Sequence[Layer]) -> None:
    """Our modules list their layers in the order in which they run."""
    parameters, arrays = list(module.parameters()), [it for own in layers for it in (own.weight, own.bias, *own.norm)]
    ours, theirs = ([list(it.shape) for it in each] for each in (parameters, arrays))
    if ours != theirs:
        raise Unsupported(f"has layers of {theirs!s:.200}, where its spaces and settings give {ours}. {OWN_MODEL}")
    for parameter, array in zip(parameters, arrays):
        parameter.copy_(torch.tensor(array))


def _fill_body(encoder: nn.Module, network: Network) -> None:
    _fill(encoder, [*_layers_of_images(network), *network.body, *network.action, *network.fusion])


def _fill_normalizers(algorithm: Any, source: Source) -> None:
    observations = algorithm.normalizers["observations"]
    for key, reader in zip(observations.parts, observations.readers):
        if normalizer := getattr(reader, "normalizer", None):
            for buffer, array in zip((normalizer.mean, normalizer.deviation), source.statistics[key]):
                buffer.copy_(torch.tensor(array))


def _fill_policy(policy: Any, body: nn.Module, layers: nn.Module, actor: Network, source: Source) -> None:
    _fill_body(body, actor)
    _fill(layers, actor.head[:-1])
    ends = np.cumsum([head.out_features for head in policy.heads.values()])
    rows = np.split(np.arange(len(actor.head[-1])), ends[:-1])
    _fill(policy.heads, [actor.head[-1].rows(it) for it in rows])


def _fill_log_std(policy: Any, latent: torch.Tensor, source: Source) -> None:
    """gSDE's noise is a random layer over the policy's last features. Ours is plain, and as large on average."""
    if (log_std := source.tensors.get("log_std")) is not None:
        if log_std.ndim == 2:
            log_std = 0.5 * np.log(latent.square().mean(0).numpy() @ np.exp(2 * log_std) + 1e-6)
            source.notes.append("It explored with gSDE. Its best actions are the same here; its noise is Gaussian.")
        policy.log_std.copy_(torch.tensor(log_std))


def _fill_actor_critic(algorithm: Any, actor: Network, critics: list[Network], source: Source) -> None:
    model, features = algorithm.model, _typical_features(algorithm, source)
    _fill_policy(model, model.policy_body, model.policy_layers, actor, source)
    latent = model.policy_body(features)
    memory = {key: torch.zeros(_PROBES, it) for key, it in algorithm.memory_sizes.items()}
    if actor.lstm:
        _fill(model.recurrent, actor.lstm)
        latent, _ = model.recurrent(latent, *memory.values())
    _fill_log_std(model, model.policy_layers(latent), source)
    model.value_head.weight.zero_()
    for critic in critics:
        if model.value_body:
            _fill_body(model.value_body, critic)
        _fill(nn.ModuleList([model.value_layers, model.value_head]), critic.head)
        # Our critics give values in units of the returns' size, which training goes on measuring.
        typical = float(algorithm.value(features, memory).square().mean().sqrt())
        size = max(typical, 1) if source.value_unit == 1 else 1.0
        algorithm.returns.deviation.fill_(size * source.value_unit)
        for parameter in model.value_head.parameters():
            parameter /= size


def _fill_q_network(algorithm: Any, actor: Network, critics: list[Network], source: Source) -> None:
    _fill_body(algorithm.model.body, actor)
    heads = [it.head for it in (actor, *critics)]
    if len(actor.head) == 1:  # streams that have no layers of their own are one matrix
        heads = [[Layer(np.vstack([it.weight for (it,) in heads]), np.hstack([it.bias for (it,) in heads]))]]
    _fill(algorithm.model.streams, [layer for head in heads for layer in head])


def _fill_off_policy(algorithm: Any, actor: Network, critics: list[Network], source: Source) -> None:
    policy = algorithm.actor
    if hasattr(policy, "heads"):
        _fill_policy(policy, policy.body, policy.layers, actor, source)
        _fill_log_std(policy, policy.layers(policy.body(_typical_features(algorithm, source))), source)
        algorithm.log_alpha.copy_(torch.tensor(source.tensors["log_alpha"]))
    else:
        _fill(policy, [*_layers_of_images(actor), *actor.body, *actor.head])
    for ours in algorithm.critics:
        _fill(ours.head, [Layer(np.zeros(ours.head.weight.shape), np.zeros(ours.head.bias.shape))])
    for ours, critic in zip(algorithm.critics, critics):
        _fill_body(ours.body, critic)
        _fill(nn.ModuleList([ours.layers, ours.head]), critic.head)


def _typical_features(algorithm: Any, source: Source) -> Tensors:
    """Of made-up observations, to see how large a network's outputs are."""
    rng, frames, raw = np.random.default_rng(0), algorithm.normalizers["observations"].settings.frame_stack, {}
    for key, part in source.spaces.observation.parts.items():
        shape = _PROBES, *[frames] * (frames > 1), *part.shape
        if part.dtype.kind == "f":
            mean, divisor = source.statistics.get(key, (0, 1))
            raw[key] = torch.tensor((mean + divisor * rng.standard_normal(shape)).clip(part.low, part.high))
        else:
            low, high = np.clip([part.low, part.high], -255.0, 255.0)
            raw[key] = torch.tensor((low + (high - low) * rng.random(shape)).round())
    return algorithm.observe(raw)
