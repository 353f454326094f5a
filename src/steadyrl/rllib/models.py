"""Networks and observations."""

from typing import Any, Literal

from steadyrl.rllib.envs import Task
from steadyrl.rllib.ledger import Found, Layers, Ledger, Size

_Activation = Literal["tanh", "relu", "elu", "swish", "silu", "linear"]
_FILTER = tuple[Size, Size | tuple[Size, Size], Size]


def model_keys(name: str) -> tuple[str, ...]:
    """On the old stack and on the new."""
    return f"_model_config.{name}", f"model_config.{name}", f"model.{name}"


def translate_observations(ledger: Ledger) -> None:
    kinds = Literal["NoFilter", "MeanStdFilter", "ConcurrentMeanStdFilter"]
    found = ledger.read(kinds, "NoFilter", "observation_filter")
    normalizes = found.value != "NoFilter"
    ledger.put("observations.normalize", normalizes, found, how="also clipped to ±10" * normalizes)
    ledger.put("model.layer_norm", False)


def ppo_model(ledger: Ledger, task: Task) -> None:
    _body(ledger, task)
    ledger.carry("model.shared", bool, False, "vf_share_layers", *model_keys("vf_share_layers"))
    free = ledger.read(bool, False, *model_keys("free_log_std"))
    if task.continuous or (task.continuous is None and free.value):
        ledger.put("model.std", "free" if free.value else "state", free)
        ledger.put("model.initial_log_std", 0.0)
    else:
        ledger.settle(free.key, "not needed", "only continuous actions have a standard deviation")
    lstm = ledger.read(bool, False, *model_keys("use_lstm"))
    if lstm.value:
        ledger.put("model.memory", "lstm", lstm)
        ledger.carry("model.memory_size", Size, 256, *model_keys("lstm_cell_size"))
        longest, minibatch = (
            ledger.read(Size, 20, *model_keys("max_seq_len")),
            ledger.config["algorithm.minibatch_size"],
        )
        length = next(it for it in range(min(longest.value, 1024), 0, -1) if minibatch % it == 0)
        ledger.put(
            "model.sequence_length", length, longest, how="it must divide the minibatch" * (length != longest.value)
        )


def q_model(ledger: Ledger, task: Task) -> None:
    activation = _body(ledger, task)
    heads = ledger.read(Layers, [256], "hiddens")
    ledger.put("model.head_hidden", heads.value, heads)
    if heads.value and activation != "relu":
        ledger.notes.append(f"The layers of head_hidden use {activation} like the rest, where RLlib's used relu.")


def sac_model(ledger: Ledger, task: Task) -> None:
    networks = {"": ("policy_model_config", "policy_model"), "critic_": ("q_model_config", "Q_model")}
    for prefix, sections in networks.items():
        layers = (f"{section}.{key}" for section in sections for key in ("fcnet_hiddens", "hidden_layer_sizes"))
        ledger.carry(f"model.{prefix}hidden", Layers, [256, 256], *layers)
        kinds = (f"{section}.{key}" for section in sections for key in ("fcnet_activation", "hidden_activation"))
        _activation(ledger, f"model.{prefix}activation", "relu", *kinds)
    unread = (*model_keys("fcnet_hiddens"), *model_keys("fcnet_activation"))
    ledger.drop("RLlib's SAC takes its layers from policy_model_config and q_model_config", *unread)
    if task.images:
        _convolutions(ledger)
    if task.continuous:
        ledger.put("model.std", "state")
        ledger.put("model.log_std_bounds", [-20.0, 2.0])


def _body(ledger: Ledger, task: Task) -> str:
    after = ledger.read(Layers, [], "model.post_fcnet_hiddens", "_model_config.head_fcnet_hiddens")
    if task.images:
        layers = _convolutions(ledger)
        ledger.drop("RLlib ignores it for images", *model_keys("fcnet_hiddens"), *model_keys("fcnet_activation"))
    else:
        layers = ledger.read(Layers, [256, 256], *model_keys("fcnet_hiddens"))
    ledger.put("model.hidden", layers.value + after.value, layers, after, how="joined" * bool(after.value))
    name, default = ("conv_activation", "relu") if task.images else ("fcnet_activation", "tanh")
    return _activation(ledger, "model.activation", default, *model_keys(name))


def _activation(ledger: Ledger, target: str, default: str, *names: str) -> Any:
    found = ledger.read(_Activation | None, default, *names, nullable=True)
    ledger.put(target, {None: "linear", "swish": "silu"}.get(found.value, found.value), found)
    return ledger.config[target]


def _convolutions(ledger: Ledger) -> Found:
    """RLlib's last filter covers all that is left of the image, so it is a dense layer. Returns that."""
    first = [16, 8, 4] if ledger.config.get("env_config.frame_size", 0) >= 64 else [16, 4, 2]
    found = ledger.read(list[_FILTER], [first, [32, 4, 2], [256, 11, 1]], *model_keys("conv_filters"))
    filters = [
        [width, max(kernel) if isinstance(kernel, tuple) else kernel, step] for width, kernel, step in found.value
    ]
    is_dense = len(filters) > 1 and found.key not in model_keys("conv_filters")[:2]
    ledger.put("model.conv", filters[:-1] if is_dense else filters, found, how="square and unpadded")
    return Found([filters[-1][0]] if is_dense else [], found.key)
