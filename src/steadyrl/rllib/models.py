"""The networks that RLlib builds on each API stack, as our model settings."""

from typing import Any, Literal

from steadyrl.config.conversion import Count, Found, Layers, Positive, Size
from steadyrl.rllib.envs import EnvInfo
from steadyrl.rllib.keys import Mapper
from steadyrl.rllib.modules import is_default_module, own_module
from steadyrl.rllib.plain import name_of

_ACTIVATIONS = {name: name for name in ("tanh", "relu", "elu", "silu", "gelu", "linear")}
_ACTIVATIONS |= {"swish": "silu", "leakyrelu": "leaky_relu", "leaky_relu": "leaky_relu", "identity": "linear"}
_Sides = Size | tuple[Size, Size]
_Filter = tuple[Size, _Sides, _Sides] | tuple[Size, _Sides, _Sides, Literal["same", "valid"]]
_FILTERS = {  # by the side of a square image
    96: [[16, 8, 4], [32, 4, 2], [256, 11, 2]],
    84: [[16, 8, 4], [32, 4, 2], [256, 11, 1]],
    64: [[16, 4, 2], [32, 4, 2], [64, 4, 2], [128, 4, 2]],
    42: [[16, 4, 2], [32, 4, 2], [256, 11, 1]],
    10: [[16, 5, 2], [32, 5, 2]],
}
_LAYER_NORM_EPSILON = 1e-3
_LOG_STD_LIMIT = 20.0


def actor_critic_model(mapper: Mapper, info: EnvInfo, *, shared: bool, has_value: bool = True) -> None:
    section = _section(mapper)
    rows = mapper.config.get("algorithm.minibatch_size") or mapper.config["algorithm.batch_size"]
    if module := own_module(mapper, info, has_value=has_value):
        if module == "recurrent":
            _sequence_length(mapper, rows)
        if info.continuous:
            mapper.put("model.log_std_bounds", [-_LOG_STD_LIMIT, _LOG_STD_LIMIT])
        return
    _default_network(mapper, info)
    if mapper.is_new and mapper.config.get("model.head_hidden") and mapper.algorithm != "bc":
        _layer_norm(mapper, "model.head_layer_norm", "model_config.head_fcnet_use_layernorm")
    has_memory = _memory(mapper, rows)
    if has_memory and not mapper.is_new:
        mapper.put("model.shared", True)
        mapper.drop("the value reads the LSTM's output", "vf_share_layers", "model.vf_share_layers")
    elif has_value:
        is_shared = mapper.carry("model.shared", bool, shared, "vf_share_layers", f"{section}.vf_share_layers")
        if has_memory and not is_shared:
            mapper.note("RLlib gives the value function an LSTM of its own. Here it reads the policy's.")
    if info.continuous or (info.continuous is None and mapper.has(f"{section}.free_log_std")):
        _standard_deviation(mapper, None)


def q_model(mapper: Mapper, info: EnvInfo) -> None:
    if mapper.is_new:
        _default_network(mapper, info)
        if _memory(mapper, None):
            mapper.carry("model.burn_in", Count, 0, "burn_in_len")
            mapper.note("The LSTM here follows the first layer, and reads the previous action too.")
        return
    _old_body(mapper, info, "", ("model",), "tanh")
    heads = mapper.read(Layers, [256], "hiddens")
    mapper.put("model.head_hidden", heads.value, heads)
    if heads.value:
        mapper.put("model.head_activation", "relu")
        # RLlib sizes the body's last layer by fcnet_hiddens alone, even for an image.
        width = (mapper.read(Layers, [], "model.fcnet_hiddens").value or [256])[-1]
        mapper.config["model.hidden"] = [*mapper.config["model.hidden"][:-1], width]
    elif mapper.config["algorithm.dueling"]:
        mapper.note("Without hiddens, RLlib's dueling head has no value of its own. Here it has one.")


def sac_model(mapper: Mapper, info: EnvInfo) -> None:
    if mapper.is_new:
        _default_network(mapper, info)
        if info.continuous:
            fusion = mapper.read(Layers, [256, 256], "model_config.fusionnet_hiddens")
            mapper.put("model.fusion_hidden", fusion.value + mapper.config["model.hidden"][-1:], fusion)
            _activation(mapper, "model.fusion_activation", "tanh", "model_config.fusionnet_activation")
    else:
        _old_body(mapper, info, "", ("policy_model_config", "policy_model"), "relu")
        _old_body(mapper, info, "critic_", ("q_model_config", "Q_model"), "relu")
        why = "RLlib's SAC takes its layers from policy_model_config and q_model_config"
        mapper.drop(why, *mapper.under("model.fcnet_"), *mapper.under("model.post_fcnet_"))
    if info.continuous:
        _standard_deviation(mapper, 2.0)
        if info.image:
            mapper.note("Over an image, RLlib's critics join the action in other layers than ours do.")


def deterministic_model(mapper: Mapper) -> None:
    for prefix, network in (("", "actor"), ("critic_", "critic")):
        mapper.carry(f"model.{prefix}hidden", Layers, [400, 300], f"{network}_hiddens")
        _activation(mapper, f"model.{prefix}activation", "relu", f"{network}_hidden_activation")
    mapper.put("model.layer_norm", False)
    if not mapper.read(bool, False, "use_state_preprocessor").value:
        mapper.drop("RLlib takes the layers from actor_hiddens and critic_hiddens", *mapper.under("model.fcnet_"))


def _section(mapper: Mapper) -> str:
    return "model_config" if mapper.is_new else "model"


def _default_network(mapper: Mapper, info: EnvInfo) -> None:
    if not mapper.is_new:
        _old_body(mapper, info, "", ("model",), "tanh")
        return
    module = mapper.read(Any, None, "rl_module_spec.module_class")
    if is_default_module(module.value):
        mapper.record(module.key, "not needed", "it is the default network, and an action_mask is always applied")
    if info.image:
        filters = _filters(mapper, info, "model_config.conv_filters")
        mapper.put("model.hidden", [] if filters.value else [256])
        _convolutions(mapper, filters.value, filters)
        _activation(mapper, "model.activation", "relu", "model_config.conv_activation")
        mapper.drop("RLlib ignores it for images", *mapper.under("model_config.fcnet_"))
        mapper.put("model.layer_norm", False)
    else:
        mapper.carry("model.hidden", Layers, [256, 256], "model_config.fcnet_hiddens")
        _activation(mapper, "model.activation", "tanh", "model_config.fcnet_activation")
        _layer_norm(mapper, "model.layer_norm", "model_config.fcnet_use_layernorm")
    if mapper.carry("model.head_hidden", Layers, [], "model_config.head_fcnet_hiddens"):
        _activation(mapper, "model.head_activation", "relu", "model_config.head_fcnet_activation")
        mapper.drop("RLlib reads it only for a policy and a value function", "model_config.head_fcnet_use_layernorm")
    else:
        mapper.remove("model.head_hidden", "it is empty")
        unread = ("model_config.head_fcnet_activation", "model_config.head_fcnet_use_layernorm")
        mapper.drop("the heads have no layers", *unread)


def _old_body(mapper: Mapper, info: EnvInfo, prefix: str, sections: tuple[str, ...], activation: str) -> None:
    def names(*keys: str) -> list[str]:
        return [f"{section}.{key}" for section in sections for key in keys]

    mapper.put("model.layer_norm", False)
    own, own_activation = names("fcnet_hiddens", "hidden_layer_sizes"), names("fcnet_activation", "hidden_activation")
    after = mapper.read(Layers, [], *names("post_fcnet_hiddens"))
    if not info.image:
        layers = mapper.read(Layers, [256, 256], *own)
        mapper.put(f"model.{prefix}hidden", layers.value + after.value, layers, after)
        post = names("post_fcnet_activation")
        read, unread = (own_activation, post) if layers.value else (post, own_activation)
        _activation(mapper, f"model.{prefix}activation", activation if layers.value else "relu", *read)
        mapper.drop("RLlib gives all of the body's layers one activation", *unread)
        return
    # The last filter covers all that is left of the image, so it is a dense layer.
    filters = _filters(mapper, info, *dict.fromkeys([*names("conv_filters"), "model.conv_filters"]))
    *convolutions, last = filters.value or [[256]]
    _convolutions(mapper, convolutions if filters.value else None, filters)
    if (early := mapper.read(bool, False, "use_state_preprocessor")).value:
        after = mapper.read(Layers, [256, 256], *own)
        mapper.record(early.key, "not needed", "an image always goes through the convolutions")
    else:
        mapper.drop("RLlib ignores it for images", *own)
    mapper.put(
        f"model.{prefix}hidden", [last[0], *after.value], after, how="after the last filter, with its activation"
    )
    _activation(
        mapper,
        f"model.{prefix}activation",
        "relu",
        *dict.fromkeys([*names("conv_activation"), "model.conv_activation"]),
    )
    mapper.drop("all layers have conv_activation", *own_activation, *names("post_fcnet_activation"))


def _filters(mapper: Mapper, info: EnvInfo, *names: str) -> Found:
    assert info.image
    usual = _FILTERS.get(info.image[0]) if info.image[0] == info.image[1] else None
    found = mapper.read(list[_Filter], usual, *names)
    if not found.value:
        mapper.note("RLlib has no default convolutions for an image of this size, so ours are used.")
    if info.has_other_keys:
        mapper.note("The observation's other keys join the image's features here, with no layers of their own.")
    if not info.atari:
        mapper.note("An image of bytes is scaled to between 0 and 1 here, and not in RLlib.")
    return found


def _convolutions(mapper: Mapper, filters: list[Any] | None, origin: Found) -> None:
    if filters is not None:
        mapper.put("model.conv", [[*it, "same"][:4] for it in filters], origin)


def _activation(mapper: Mapper, target: str, default: str, *names: str) -> None:
    found = mapper.read(Any, default, *names, nullable=True)
    ours = _ACTIVATIONS.get("linear" if found.value is None else name_of(found.value).lower())
    if not ours:
        mapper.record(found.key, "unsupported", f"use one of {', '.join(sorted({*_ACTIVATIONS.values()}))}")
    mapper.put(target, ours or default, found)


def _layer_norm(mapper: Mapper, target: str, name: str) -> None:
    if mapper.carry(target, bool, False, name):
        mapper.put("model.layer_norm_epsilon", _LAYER_NORM_EPSILON)


def _standard_deviation(mapper: Mapper, most: float | None) -> None:
    free = mapper.read(bool, False, f"{_section(mapper)}.free_log_std")
    mapper.put("model.std", "free" if free.value else "state", free)
    mapper.put("model.initial_log_std", 0.0)
    limit = mapper.read(Positive, _LOG_STD_LIMIT, "model_config.log_std_clip_param")
    mapper.put("model.log_std_bounds", [-limit.value, min(limit.value, most or limit.value)], limit)


def _memory(mapper: Mapper, rows: int | None) -> bool:
    section = _section(mapper)
    lstm = mapper.read(bool, False, f"{section}.use_lstm")
    if lstm.value:
        mapper.put("model.memory", "lstm", lstm)
        mapper.carry("model.memory_size", Size, 256, f"{section}.lstm_cell_size")
        _sequence_length(mapper, rows)
    return lstm.value


def _sequence_length(mapper: Mapper, rows: int | None) -> None:
    """`rows` are those of a batch, which must hold whole sequences."""
    longest = mapper.read(Size, 20, f"{_section(mapper)}.max_seq_len")
    length = next(it for it in range(min(longest.value, 1024), 0, -1) if (rows or it) % it == 0)
    mapper.put("model.sequence_length", length, longest, how="it must divide the batch" * (length != longest.value))
    if length != longest.value:
        mapper.note(f"Sequences are {length} steps long, to divide the batch. RLlib's were up to {longest.value}.")
