"""Reads the zip that a Stable-Baselines3 model saves, and the `VecNormalize` that was saved beside it."""

import base64
import io
import json
import math
import re
import zipfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from steadyrl.core.errors import InputError
from steadyrl.core.parts import Part
from steadyrl.core.spaces import Spaces
from steadyrl.importing.pickles import Object, check_size, parse_pickle, read_pickle
from steadyrl.importing.source import (
    OWN_MODEL,
    Layer,
    NamedArrays,
    Network,
    Source,
    Unsupported,
    activation_named,
    numbers,
    output_shape,
    pickled_space,
    spaces_of,
)

# The modules of the policies that we know, and the algorithm here that has their networks.
_POLICIES = {
    "stable_baselines3.common.policies": "ppo",
    "stable_baselines3.dqn.policies": "dqn",
    "stable_baselines3.sac.policies": "sac",
    "stable_baselines3.td3.policies": "td3",
    "sb3_contrib.common.maskable.policies": "ppo",
    "sb3_contrib.common.recurrent.policies": "ppo",
    "sb3_contrib.qrdqn.policies": "dqn",
    "sb3_contrib.tqc.policies": "sac",
}
_PICKLED = ("policy_class", "policy_kwargs", "observation_space", "action_space", "_last_obs", "_last_original_obs")
_STRIDES = (4, 2, 1)  # of NatureCNN
_REMEDY = "Use steadyrl import-policy, with --normalizer FILE.pkl, or with --normalizer none if it had none."


def is_model(path: Path) -> bool:
    """What `torch.save` writes is a zip too, but has its members in a folder."""
    if not path.is_file():
        return False
    with suppress(OSError, ValueError, NotImplementedError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return not any(name.endswith("/data.pkl") for name in archive.namelist())
    return path.suffix.lower() == ".zip"


def read_model(path: Path, normalizer: str | None) -> Source:
    with _opened(path, path) as archive:
        if not {"data", "policy.pth"} <= set(archive.namelist()):
            problem = "is no zip of Stable-Baselines3's, since it lacks `data` or `policy.pth`."
            raise Unsupported(f"{problem} Give what model.save wrote, or unpack it if it holds a checkpoint.")
        data = json.loads(archive.read("data"))
        arrays, variables = (_tensors(archive, name) for name in ("policy.pth", "pytorch_variables.pth"))
    for key in _PICKLED:
        if isinstance(data.get(key), dict) and ":serialized:" in data[key]:
            data[key] = parse_pickle(base64.b64decode(data[key][":serialized:"]))  # the text beside it is rounded
    options, module = data["policy_kwargs"], data["policy_class"].name.rpartition(".")[0]
    extractor = options.get("features_extractor_class")
    if module not in _POLICIES:
        raise Unsupported(f"has the policy class {data['policy_class']}, whose code the file would run. {OWN_MODEL}")
    if extractor and not extractor.name.startswith("stable_baselines3.common.torch_layers."):
        raise Unsupported(f"has the features extractor {extractor}, whose code the file would run. {OWN_MODEL}")

    name, weights = _POLICIES[module], NamedArrays(arrays)
    observation = pickled_space(data["observation_space"])
    spaces = spaces_of(observation, pickled_space(data["action_space"]))
    networks = _Networks(weights, spaces, options, "tanh" if name == "ppo" else "relu")
    actor, critics = {"ppo": networks.actor_critic, "dqn": networks.q_network}.get(name, networks.off_policy)()
    algorithm = {"name": name} | numbers(data, gamma="gamma", lr="learning_rate")
    source = Source(
        f"Stable-Baselines3's {data['policy_class'].short_name}",
        replace(spaces, masked="maskable" in module),
        list(getattr(observation, "spaces", ["obs"])),
        actor,
        critics,
        {"algorithm": algorithm, "model": {}, "observations": {}, "actions": {}},
        steps=int(data["num_timesteps"]),
    )
    if name == "dqn":
        algorithm |= {"epsilon": data["exploration_final_eps"]}
    elif name == "sac":
        _read_soft_settings(source, weights, data, variables)
    elif name == "ppo" and spaces.continuous:
        _read_gaussian_settings(source, weights, data)
    weights.refuse_unread(r"_target\.|^features_extractor\.")
    if found := _find_normalizer(path, normalizer, data, source):
        _normalize(source, *found)
    _read_images(source, options.get("normalize_images", True))
    return source


def _opened(file: Path | io.BytesIO, what: object) -> zipfile.ZipFile:
    archive = zipfile.ZipFile(file)
    check_size(sum(it.file_size for it in archive.infolist() if "optimizer" not in it.filename), f"Unpacked, {what}")
    return archive


def _tensors(archive: zipfile.ZipFile, name: str) -> dict[str, np.ndarray]:
    if name not in archive.namelist():
        return {}
    with zipfile.ZipFile(content := io.BytesIO(archive.read(name))) as inner:
        check_size(sum(it.file_size for it in inner.infolist()), f"Unpacked, {name}")
    content.seek(0)
    tensors = {key: it for key, it in torch.load(content, "cpu", weights_only=True).items() if it is not None}
    check_size(4 * sum(it.numel() for it in tensors.values()), name)
    return {key: it.detach().float().numpy() for key, it in tensors.items()}


class _Networks:
    def __init__(self, weights: NamedArrays, spaces: Spaces, options: dict[str, Any], activation: str) -> None:
        self._weights, self._spaces, self._options = weights, spaces, options
        self._activation = activation_named(options.get("activation_fn", activation))

    def actor_critic(self) -> tuple[Network, list[Network]]:
        weights, networks = self._weights, []
        shared = weights.layers("mlp_extractor.shared_net.", self._activation)  # before version 1.8
        lstm, linear = weights.lstm("lstm_actor."), weights.layers("critic.")
        for role, hidden, output in (("pi_", "policy_net", "action_net"), ("vf_", "value_net", "value_net")):
            layers = [*shared, *weights.layers(f"mlp_extractor.{hidden}.", self._activation), *weights.head(output)]
            own = lstm if role == "pi_" else weights.lstm("lstm_critic.") or (linear or lstm)
            networks.append(self._network(role if weights.has(role) else "", layers, own))
        actor, critic = networks
        if next(iter(self._spaces.action.parts.values())).kind == "multi_binary":  # one logit a bit, and here two
            actor = actor.with_output(actor.head[-1].then(np.kron(np.eye(len(actor.head[-1])), [[0], [1]])))
        if [len(it) for it in actor.body] == [len(it) for it in critic.body]:
            actor, critic = _with_features_as_body(actor), _with_features_as_body(critic)
        return actor, [critic]

    def q_network(self) -> tuple[Network, list[Network]]:
        name = "q_net" if self._weights.has("q_net.") else "quantile_net"
        network = self._network(f"{name}.", self._weights.head(f"{name}.{name}.", self._activation))
        actions, outputs = self._spaces.choices[0], network.head[-1]
        mean = np.tile(np.eye(actions), len(outputs) // actions) * (actions / len(outputs))  # over any quantiles
        return _with_features_as_body(network.with_output(outputs.then(mean))), []

    def off_policy(self) -> tuple[Network, list[Network]]:
        weights, critics = self._weights, list[Network]()
        layers = weights.layers("actor.latent_pi.", self._activation) + weights.head("actor.mu.", self._activation)
        for log_std in weights.layers("actor.log_std."):
            mean = layers.pop()
            layers.append(Layer(np.vstack([mean.weight, log_std.weight]), np.hstack([mean.bias, log_std.bias])))
        while weights.has(start := f"critic.qf{len(critics)}."):
            *hidden, output = weights.head(start, self._activation)
            mean_of_quantiles = output.then(np.full((1, len(output)), 1 / len(output)))
            critics.append(self._network("critic.", [*hidden, mean_of_quantiles]))
        return self._network("actor.", layers), critics[:2]

    def _network(self, owner: str, layers: list[Layer], lstm: list[Layer] | None = None) -> Network:
        images = {}
        for key, part in self._spaces.observation.parts.items():
            start = f"{owner}features_extractor." + (f"extractors.{key}." if part.path else "")
            if found := self._weights.layers(f"{start}cnn.", "relu"):
                convolutions = [replace(it, stride=(step, step)) for it, step in zip(found, _STRIDES, strict=True)]
                (dense,) = self._weights.layers(f"{start}linear.", "relu")
                *sides, channels = output_shape(convolutions, part.shape[1:])
                by_pixel = dense.weight.reshape(len(dense), channels, *sides).transpose(0, 2, 3, 1)
                images[key] = [*convolutions, replace(dense, weight=by_pixel.reshape(len(dense), -1))]
        if lstm:
            return Network([], layers, images=images, lstm=lstm)
        return Network(layers[:-1], layers[-1:], images=images)


def _with_features_as_body(network: Network) -> Network:
    """Where one image is all there is, its dense layer is our `hidden`, which a policy and a value can share."""
    if list(network.images) != ["obs"] or network.lstm:
        return network
    *convolutions, dense = network.images["obs"]
    return Network([dense], network.body + network.head, images={"obs": convolutions})


def _read_gaussian_settings(source: Source, weights: NamedArrays, data: dict[str, Any]) -> None:
    (action,) = source.spaces.action.parts.values()
    source.tensors["log_std"] = weights.take("log_std")
    source.config["model"] |= {"log_std_bounds": [-20, 20]}
    if data["policy_kwargs"].get("squash_output"):
        source.config["model"] |= {"tanh_mean": True}
    elif (action.low != -1).any() or (action.high != 1).any():
        source.config["actions"] |= {"scale": "none"}


def _read_soft_settings(source: Source, weights: NamedArrays, data: dict[str, Any], variables: dict[str, Any]) -> None:
    is_learned = "log_ent_coef" in variables
    alpha = math.exp(variables["log_ent_coef"].item()) if is_learned else float(data["ent_coef"])
    source.tensors["log_alpha"] = np.log([max(alpha, 1e-12)])
    source.config["algorithm"] |= {} if is_learned else {"alpha": alpha}
    source.config["model"] |= {"log_std_bounds": [-20, 2]}
    if data.get("use_sde"):
        source.tensors["log_std"] = weights.take("actor.log_std")
        source.config["model"] |= {"mean_limit": data["policy_kwargs"].get("clip_mean", 2.0) or None}


def _read_images(source: Source, divides: bool) -> None:
    """It records an image with the channels first, and takes it either way. Most envs have them last."""
    parts, specs = dict(source.spaces.observation.parts), {}
    for key, part in parts.items():
        is_picture = len(part.shape) == 3 and part.dtype == np.uint8 and (part.low == 0).all()
        if is_picture and (part.high == 255).all():
            low, high = (np.moveaxis(it, 0, -1) for it in (part.low, part.high))
            parts[key] = replace(part, low=low, high=high, channels_either_end=True)
            specs[key] = {"kind": "image", "channel_axis": "last", "scale": 1 / 255 if divides else 1.0}
        elif key in source.actor.images:
            specs[key] = {"kind": "image", "channel_axis": "first", "scale": 1.0}
    source.spaces = replace(source.spaces, observation=replace(source.spaces.observation, parts=parts))
    source.config["observations"]["specs"] = specs


def _normalize(source: Source, file: Path, wrapper: dict[str, Any]) -> None:
    source.statistics = _statistics(wrapper)
    for key, (mean, _) in source.statistics.items():
        if key not in source.keys or mean.shape != source.spaces.observation.parts[key].shape:
            problem = f"reads {source.spaces.observation}, but {file} has statistics of {list(mean.shape)} for {key}."
            remedy = "Give its own. With VecFrameStack outside VecNormalize, an episode starts otherwise here."
            raise Unsupported(f"{problem} {remedy}")
    if source.statistics:
        source.config["observations"]["normalized_limit"] = min(wrapper["clip_obs"], 1e30)
    if wrapper["norm_reward"]:
        source.value_unit = math.sqrt(wrapper["ret_rms"].state["var"] + wrapper["epsilon"])
        if source.config["algorithm"]["name"] != "ppo":
            source.config["algorithm"]["reward_scale"] = 1 / source.value_unit
    source.notes.append(f"Its VecNormalize is from {file}.")


def _statistics(wrapper: dict[str, Any]) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    running = _by_key(wrapper["obs_rms"]) if wrapper["norm_obs"] else {}
    return {key: (it.state["mean"], np.sqrt(it.state["var"] + wrapper["epsilon"])) for key, it in running.items()}


def _by_key(observation: Any) -> dict[str, Any]:
    return observation if isinstance(observation, dict) else {} if observation is None else {"obs": observation}


def _find_normalizer(
    path: Path, given: str | None, data: dict[str, Any], source: Source
) -> tuple[Path, dict[str, Any]] | None:
    """The zip does not say whether it had one. But it keeps its last observation, as the policy saw it."""
    if given is not None:
        return None if given.lower() == "none" else (file := Path(given).expanduser(), _read_wrapper(file))
    seen, raw = (_by_key(data.get(key)) for key in ("_last_obs", "_last_original_obs"))
    is_on_policy = source.config["algorithm"]["name"] == "ppo"
    if is_on_policy and seen and not raw:
        return None
    files = *path.parent.glob("*.pkl"), *path.parent.glob("*/vecnormalize.pkl")
    nearby = sorted(it for it in files if it.is_file() and _holds_wrapper(it))
    for file in nearby:  # as CheckpointCallback and RL Zoo name it
        is_zoos = file.parent != path.parent and path.with_name(f"{file.parent.name}.zip").exists()
        if is_zoos or re.sub(r"(?i)[-_.]?vec[-_]?norm(alize)?", "", file.stem).strip("-_") == path.stem:
            return file, _read_wrapper(file)
    wrappers = {file: _read_wrapper(file) for file in nearby}
    for file, wrapper in wrappers.items():
        if seen and _error(wrapper, _by_key(wrapper.get("old_obs")), seen) < 1e-5:
            return file, wrapper
    pairs = [(source.spaces.observation.parts[key], seen[key], it) for key, it in raw.items() if key in seen]
    jump = max((np.abs(now - before).max() for _, now, before in pairs if now.dtype.kind == "f"), default=0)
    for file, wrapper in wrappers.items():
        if is_on_policy or not seen or _error(wrapper, raw, seen) < jump:
            raise Unsupported(f"may have been trained with {file}, but the two were not saved at one step. {_REMEDY}")
    # Without the wrapper, an on-policy algorithm keeps no raw observation, and the others keep the one before the last.
    if (is_on_policy and raw) or any(_cannot_be_raw(*it) for it in pairs):
        raise Unsupported(f"was trained behind VecNormalize, whose statistics are not in the zip. {_REMEDY}")
    if any(now.dtype.kind == "f" for _, now, _ in pairs):
        problem = "does not show whether it was trained behind VecNormalize, and is taken to have had none."
        source.warnings.append(f"{problem} {_REMEDY}")
    return None


def _holds_wrapper(file: Path) -> bool:
    """By its first bytes, since a replay buffer may lie there too."""
    with file.open("rb") as stream:
        return b"VecNormalize" in stream.read(200)


def _read_wrapper(file: Path) -> dict[str, Any]:
    if not file.is_file():
        raise InputError(f"{file} does not exist. Give the file that VecNormalize.save wrote.")
    wrapper = read_pickle(file)
    if not isinstance(wrapper, Object) or not re.fullmatch(r"stable_baselines3\..*\.VecNormalize", wrapper.name):
        raise InputError(f"{file} holds no VecNormalize of Stable-Baselines3's. Give what its save method wrote.")
    return wrapper.state


def _error(wrapper: dict[str, Any], raw: dict[str, Any], seen: dict[str, Any]) -> float:
    """How far what the policy saw is from `raw` behind that wrapper."""
    statistics, limit, errors = _statistics(wrapper), wrapper["clip_obs"], []
    for key in statistics or [key for key, it in seen.items() if it.ndim < 4]:  # a picture may have been transposed
        mean, divisor = statistics.get(key, (0, 1))
        if key not in raw or key not in seen or raw[key].shape != seen[key].shape:
            return math.inf
        if statistics and np.shape(mean) != raw[key].shape[1:]:  # another env's
            return math.inf
        expected = np.clip((raw[key] - mean) / divisor, -limit, limit) if statistics else raw[key]
        errors.append(np.abs(expected - seen[key].astype(float)).max())
    return max(errors, default=0)


def _cannot_be_raw(part: Part, seen: np.ndarray, raw: np.ndarray) -> bool:
    """The wrapper gives float32, and takes no notice of the bounds."""
    if part.kind != "box" or not seen.shape[1:] == raw.shape[1:] == part.shape:
        return False
    outside, was_outside = (((it < part.low) | (it > part.high)).any() for it in (seen, raw))
    return bool(seen.dtype != raw.dtype or (outside and not was_outside))
