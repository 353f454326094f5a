"""Networks and observations."""

from typing import Any, Literal

from steadyrl.rllib.common import EnvInfo
from steadyrl.rllib.keys import Found, KeyMapper, Layers, Size

_Activation = Literal["tanh", "relu", "elu", "swish", "silu", "linear"]
_FILTER = tuple[Size, Size | tuple[Size, Size], Size]


def model_keys(name: str) -> tuple[str, ...]:
    """On the old stack and on the new."""
    return f"_model_config.{name}", f"model_config.{name}", f"model.{name}"


def translate_observations(mapper: KeyMapper) -> None:
    kinds = Literal["NoFilter", "MeanStdFilter", "ConcurrentMeanStdFilter"]
    found = mapper.read(kinds, "NoFilter", "observation_filter")
    normalizes = found.value != "NoFilter"
    mapper.put("observations.normalize", normalizes, found, how="also clipped to ±10" * normalizes)
    mapper.put("model.layer_norm", False)


def ppo_model(mapper: KeyMapper, info: EnvInfo) -> None:
    _body(mapper, info)
    mapper.carry("model.shared", bool, False, "vf_share_layers", *model_keys("vf_share_layers"))
    free = mapper.read(bool, False, *model_keys("free_log_std"))
    if info.continuous or (info.continuous is None and free.value):
        mapper.put("model.std", "free" if free.value else "state", free)
        mapper.put("model.initial_log_std", 0.0)
    else:
        mapper.record(free.key, "not needed", "only continuous actions have a standard deviation")
    lstm = mapper.read(bool, False, *model_keys("use_lstm"))
    if lstm.value:
        mapper.put("model.memory", "lstm", lstm)
        mapper.carry("model.memory_size", Size, 256, *model_keys("lstm_cell_size"))
        longest = mapper.read(Size, 20, *model_keys("max_seq_len"))
        minibatch = mapper.config["algorithm.minibatch_size"]
        length = next(it for it in range(min(longest.value, 1024), 0, -1) if minibatch % it == 0)
        how = "it must divide the minibatch" * (length != longest.value)
        mapper.put("model.sequence_length", length, longest, how=how)


def q_model(mapper: KeyMapper, info: EnvInfo) -> None:
    activation = _body(mapper, info)
    heads = mapper.read(Layers, [256], "hiddens")
    mapper.put("model.head_hidden", heads.value, heads)
    if heads.value and activation != "relu":
        mapper.notes.append(f"The layers of head_hidden use {activation} like the rest, where RLlib's used relu.")


def sac_model(mapper: KeyMapper, info: EnvInfo) -> None:
    networks = {"": ("policy_model_config", "policy_model"), "critic_": ("q_model_config", "Q_model")}
    for prefix, sections in networks.items():
        layers = (f"{section}.{key}" for section in sections for key in ("fcnet_hiddens", "hidden_layer_sizes"))
        mapper.carry(f"model.{prefix}hidden", Layers, [256, 256], *layers)
        kinds = (f"{section}.{key}" for section in sections for key in ("fcnet_activation", "hidden_activation"))
        _activation(mapper, f"model.{prefix}activation", "relu", *kinds)
    unread = (*model_keys("fcnet_hiddens"), *model_keys("fcnet_activation"))
    mapper.drop("RLlib's SAC takes its layers from policy_model_config and q_model_config", *unread)
    if info.images:
        _convolutions(mapper)
    if info.continuous:
        mapper.put("model.std", "state")
        mapper.put("model.log_std_bounds", [-20.0, 2.0])


def _body(mapper: KeyMapper, info: EnvInfo) -> str:
    after = mapper.read(Layers, [], "model.post_fcnet_hiddens", "_model_config.head_fcnet_hiddens")
    if info.images:
        layers = _convolutions(mapper)
        mapper.drop("RLlib ignores it for images", *model_keys("fcnet_hiddens"), *model_keys("fcnet_activation"))
    else:
        layers = mapper.read(Layers, [256, 256], *model_keys("fcnet_hiddens"))
    mapper.put("model.hidden", layers.value + after.value, layers, after, how="joined" * bool(after.value))
    name, default = ("conv_activation", "relu") if info.images else ("fcnet_activation", "tanh")
    return _activation(mapper, "model.activation", default, *model_keys(name))


def _activation(mapper: KeyMapper, target: str, default: str, *names: str) -> Any:
    found = mapper.read(_Activation | None, default, *names, nullable=True)
    mapper.put(target, {None: "linear", "swish": "silu"}.get(found.value, found.value), found)
    return mapper.config[target]


def _convolutions(mapper: KeyMapper) -> Found:
    """RLlib's last filter covers all that is left of the image, so it is a dense layer. Returns that."""
    first = [16, 8, 4] if mapper.config.get("env_config.frame_size", 0) >= 64 else [16, 4, 2]
    found = mapper.read(list[_FILTER], [first, [32, 4, 2], [256, 11, 1]], *model_keys("conv_filters"))
    filters = [[width, max(size) if isinstance(size, tuple) else size, stride] for width, size, stride in found.value]
    is_dense = len(filters) > 1 and found.key not in model_keys("conv_filters")[:2]
    mapper.put("model.conv", filters[:-1] if is_dense else filters, found, how="square and unpadded")
    return Found([filters[-1][0]] if is_dense else [], found.key)
