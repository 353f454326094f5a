"""`initial_weights`: how a new run starts from another run, a saved policy or a `state_dict`."""

import pickle
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch

from steadyrl.config.config import Config
from steadyrl.config.policies import policy_sections
from steadyrl.config.storing import stored_name
from steadyrl.core.errors import Damaged, InputError, SettingError
from steadyrl.core.tree import State, Tree
from steadyrl.core.urls import from_folder
from steadyrl.driver.saved_policies import read_policies_state, split_checkpoint
from steadyrl.importing.reading import IMPORTED, is_foreign
from steadyrl.learning.learner import Learner
from steadyrl.nets.policy_spec import PolicySpec
from steadyrl.nets.python_state import unpacked, without_python_state
from steadyrl.nets.weights import NOT_NETWORKS, acting_tensors, check_fit, network_tensors
from steadyrl.runs.files import refuse_newer
from steadyrl.runs.folder import INITIAL_WEIGHTS, RunFolder
from steadyrl.runs.state import load_state, save_state
from steadyrl.runs.storage import local_path

_KEY, _INITIAL_VERSION = "initial_weights", 1
_ASSUMED_COUNT = 100_000  # a file does not say how much its normalisers have seen, and they should move slowly


def load_initial_weights(path: Path, learners: Mapping[str, Learner]) -> None:
    """A run or a policy folder gives each policy its namesake, or its only one. A file goes to every policy."""
    with _reading(path):
        if _is_state_dict(path):
            weights = _read_state_dict(path)
            for learner in learners.values():
                load_weights(learner, weights, str(path))
        elif saved := _read_learners(path):
            for name, learner in learners.items():
                learner.load_networks(_namesake(saved, name, path), str(path))
        else:
            state = read_policies_state(*split_checkpoint(str(path)))
            for name, learner in learners.items():
                _check_imported(policy := _namesake(state["policies"], name, path), learner.policy_spec, path)
                _load_policy(learner, policy["tensors"], state["steps"], str(path))


def source_policies(path: Path) -> State | None:
    """The saved policies that `path` names. A file, and a run's copy of its initial weights, hold only tensors."""
    with _reading(path):
        if _is_state_dict(path) or _is_own_copy(path):
            return None
        return read_policies_state(*split_checkpoint(str(path)))


def load_weights(learner: Learner, weights: Mapping[str, Any], what: str) -> None:
    """Takes the networks alone, as `Trainer.weights` gives them, or all that `Policy.state_dict` does."""
    is_policy = weights.keys() == acting_tensors(learner.algorithm).keys() != network_tensors(learner.algorithm).keys()
    if is_policy or any(str(name).startswith(NOT_NETWORKS) for name in weights):
        arrays = {name: torch.as_tensor(it).detach().cpu().numpy() for name, it in weights.items()}
        _load_policy(learner, arrays, _ASSUMED_COUNT, what)
    else:
        learner.load_state_dict(weights, what)


def keep_initial_weights(folder: RunFolder, learners: Mapping[str, Learner]) -> None:
    networks = {name: learner.networks_state() for name, learner in learners.items()}
    save_state(folder.path / INITIAL_WEIGHTS, {"format_version": _INITIAL_VERSION, "learners": networks})


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    if not Path(split_checkpoint(str(path))[0]).exists():
        remedy = "Give RUN, RUN@best, RUN@STEP, a policy folder or a state_dict file."
        raise SettingError(_KEY, f"names {path}, which does not exist. {remedy}")
    try:
        yield
    except (InputError, Damaged) as error:
        raise SettingError(_KEY, f"cannot be used. {error}") from None


def _is_state_dict(path: Path) -> bool:
    return path.is_file() and not is_foreign(path)


def _check_imported(policy: State, policy_spec: PolicySpec, path: Path) -> None:
    """Weights fit whatever the activations, and a config for another library's policy is a guess at its defaults."""
    if IMPORTED in policy:
        ours, theirs = map(_unseen_in_weights, (policy_sections(policy_spec, stored_name), policy["config"]))
        for key in (key for key in theirs if ours.get(key, theirs[key]) != theirs[key]):
            raise InputError(f"{path} was trained with {key} {theirs[key]}, not {ours[key]}. Leave {key} out.")


def _unseen_in_weights(sections: Mapping[str, Any]) -> dict[str, Any]:
    model = sections["model"]
    layers = {"hidden": "activation", "head_hidden": "head_activation", "conv": "conv_activation"}
    found = {f"model.{key}": model.get(key) or model["activation"] for own, key in layers.items() if model.get(own)}
    return found | {"actions.scale": sections.get("actions", {}).get("scale")}


def _is_own_copy(path: Path) -> bool:
    return path.name == INITIAL_WEIGHTS and not RunFolder.holds_run(path)


def _read_learners(path: Path) -> dict[str, State] | None:
    """The learners' states, if `path` has them. Unlike a saved policy, they have targets and normalisers' counts."""
    if _is_own_copy(path):
        state = load_state(path)
        refuse_newer(path, state["format_version"], _INITIAL_VERSION)
        return state["learners"]
    run, checkpoint = split_checkpoint(str(path))
    if checkpoint == "best" or not RunFolder.holds_run(run):
        return None
    steps, checkpoints = read_policies_state(run, checkpoint)["steps"], RunFolder.open(run).checkpoints
    with suppress(Damaged):
        return checkpoints.load(steps)["run"]["learners"] if steps in checkpoints.steps() else None
    return None


def _namesake(saved: Mapping[str, State], name: str, path: Path) -> State:
    if name not in saved and len(saved) > 1:
        raise InputError(f"{path} has no policy {name}. It has: {', '.join(saved)}.")
    return saved.get(name) or next(iter(saved.values()))


def _load_policy(learner: Learner, arrays: Tree, count: int, what: str) -> None:
    """Targets start as their networks, and normalisers go on as if they had seen `count` values."""
    python, arrays = unpacked(arrays), without_python_state(arrays)
    check_fit(arrays, acting_tensors(learner.algorithm), what)
    for name in (name for name, array in arrays.items() if np.isnan(array).any()):
        raise InputError(f"{what} has a NaN in {name}. Give finite weights.")
    state = learner.networks_state()
    tensors = {name: arrays.get(name.removeprefix("targets."), own) for name, own in state["tensors"].items()}
    for name, statistics in state["normalizers"].items():
        if f"{name}.mean" in arrays:
            mean, deviation = (np.array(arrays[f"{name}.{part}"], np.float64) for part in ("mean", "deviation"))
            seen = count if mean.any() or (deviation != 1).any() else 0
            statistics |= {"count": seen, "mean": mean, "squares": np.full(mean.shape, deviation**2 * seen)}
    learner.load_networks(state | {"tensors": tensors} | ({"python": python} if python else {}), what)


def _read_state_dict(path: Path) -> Mapping[str, torch.Tensor]:
    try:
        with path.open("rb") as file:
            is_safetensors = file.read(9)[8:] == b"{"  # an export may have any name
        weights = safetensors.torch.load_file(path) if is_safetensors else torch.load(path, "cpu", weights_only=True)
    except (safetensors.SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError, LookupError, OSError):
        weights = None
    if not isinstance(weights, Mapping) or not all(isinstance(it, torch.Tensor) for it in weights.values()):
        raise InputError(f"{path} holds no plain state_dict. Save one with torch.save(model.state_dict(), path).")
    return weights


def initial_weights_path(config: Config) -> Path | None:
    """The path that `initial_weights` names. For a URL, it is that of the local copy."""
    if not config.initial_weights:
        return None
    run = split_checkpoint(named := from_folder(config._document.folder, config.initial_weights))[0]
    return Path(f"{local_path(run)}{named.removeprefix(run)}")
