"""An entry's `policy` and `policy_kwargs`: the networks and their optimiser."""

from typing import Any

from steadyrl.config.conversion import Found, Fraction, KeyMapper, Positive, Size
from steadyrl.core.errors import SettingError

_ACTIVATIONS = {
    "Tanh": "tanh",
    "ReLU": "relu",
    "ELU": "elu",
    "SiLU": "silu",
    "GELU": "gelu",
    "LeakyReLU": "leaky_relu",
    "Identity": "linear",
}
_NATURE = [[32, 8, 4], [64, 4, 2], [64, 3, 1]]
_POLICIES = ("mlppolicy", "cnnpolicy", "multiinputpolicy")


def translate_networks(mapper: KeyMapper, widths: list[int], after_cnn: list[int], critic: str | None) -> None:
    """`widths` and `after_cnn` are the default net_arch of each policy, and `critic` its key for the critic's."""
    policy, is_ppo = mapper.read(str, "MlpPolicy", "policy"), critic == "vf"
    is_cnn = policy.value.lower() == "cnnpolicy"
    if policy.value.lower() not in _POLICIES:
        mapper.record(policy.key, "unsupported", "MlpPolicy takes its place; for your own, see docs/customizing.md")
    elif not is_cnn:
        mapper.record(policy.key, "not needed", "the network follows from the observations, and convolves any image")
    arch = mapper.read(Any, after_cnn if is_cnn else widths, "policy_kwargs.net_arch")
    actor, value = _widths(arch.value, critic)
    activation = _activation(mapper, "Tanh" if is_ppo else "ReLU")
    shares = mapper.read(bool, is_ppo, "policy_kwargs.share_features_extractor")
    mapper.config["model.layer_norm"] = False
    if is_cnn:
        features = mapper.read(Size, 512, "policy_kwargs.features_extractor_kwargs.features_dim")
        mapper.put("model.conv", _NATURE, policy)
        mapper.put("model.hidden", [features.value], features)
        mapper.config["model.activation"] = "relu"
        mapper.put("model.head_hidden", actor, arch)
        if actor:
            mapper.put("model.head_activation", activation.value, activation)
        elif activation.key not in mapper.entries:
            mapper.record(activation.key, "not needed", "net_arch has no layers")
        if value != actor:
            mapper.record(arch.key, "unsupported", "after convolutions, the critic gets the policy's layers")
    else:
        mapper.put("model.hidden", actor, arch)
        mapper.put("model.activation", activation.value, activation)
        if value != actor:
            mapper.put("model.value_hidden" if is_ppo else "model.critic_hidden", value, arch)
    if is_ppo:
        mapper.put("model.shared", is_cnn and shares.value, shares)
    elif is_cnn and shares.value:
        mapper.record(shares.key, "unsupported", "the policy and each critic have their own convolutions")
    else:
        mapper.record(shares.key, "not needed", "no layers are shared")
    if mapper.read(bool, True, "policy_kwargs.normalize_images").value:
        mapper.drop("images of bytes are always scaled to at most 1", "policy_kwargs.normalize_images")
    _optimizer(mapper, is_ppo)


def _widths(arch: Any, critic: str | None) -> tuple[list[int], list[int]]:
    """Of the policy and of the critic."""
    if isinstance(arch, list | tuple) and len(arch) == 1 and isinstance(arch[0], dict):  # as before version 1.8
        arch = arch[0]
    is_split = critic and isinstance(arch, dict) and arch.keys() <= {"pi", critic}
    both = [arch.get("pi", []), arch.get(critic, [])] if is_split else [arch, arch]
    if not all(isinstance(own, list | tuple) and all(type(it) is int and it > 0 for it in own) for own in both):
        forms = "a list of widths" + f", or dict(pi=[...], {critic}=[...])" * bool(critic)
        raise SettingError("policy_kwargs.net_arch", f"is {arch!r}, but it must be {forms}.")
    return list(both[0]), list(both[1])


def _activation(mapper: KeyMapper, default: str) -> Found:
    found = mapper.read(str, default, "policy_kwargs.activation_fn")
    if (name := found.value.rpartition(".")[2]) not in _ACTIVATIONS:
        mapper.record(found.key, "unsupported", f"{default} takes its place; there are {', '.join(_ACTIVATIONS)}")
    return Found(_ACTIVATIONS.get(name, _ACTIVATIONS[default]), found.key)


def _optimizer(mapper: KeyMapper, is_ppo: bool) -> None:
    found, at = mapper.read(str, "Adam", "policy_kwargs.optimizer_class"), "policy_kwargs.optimizer_kwargs."
    name, keys = found.value.rpartition(".")[2], [key for key in mapper.given if key.startswith(at)]
    if name not in ("Adam", "AdamW") and "optim" in found.value.split("."):
        mapper.put("algorithm.optimizer", f"torch.optim:{name}", found)
        for key in keys:
            mapper.carry(f"algorithm.optimizer_config.{key.removeprefix(at)}", Any, None, key)
        return
    if name not in ("Adam", "AdamW"):
        mapper.record(found.key, "unsupported", "Adam takes its place; name yours as algorithm.optimizer")
    elif found.key:
        mapper.put("algorithm.optimizer", name.lower(), found)
    epsilon = 1e-5 if is_ppo and name == "Adam" and not keys else 1e-8
    mapper.carry("algorithm.adam_epsilon", Positive, epsilon, f"{at}eps")
    mapper.carry("algorithm.weight_decay", Positive, 0.01 if name == "AdamW" else None, f"{at}weight_decay")
    mapper.carry("algorithm.adam_betas", tuple[Fraction, Fraction], None, f"{at}betas")
