"""`initial_weights`: starts a new run from another's networks, or from a plain `state_dict`."""

import pickle
from collections.abc import Mapping
from pathlib import Path

import safetensors
import safetensors.torch
import torch

from steadyrl.core.errors import InputError, SettingError
from steadyrl.core.tree import State
from steadyrl.learning.learner import Learner
from steadyrl.runs.files import refuse_newer
from steadyrl.runs.folder import INITIAL_WEIGHTS, RunFolder
from steadyrl.runs.state import load_state, save_state

_KEY, _FORMAT_VERSION = "initial_weights", 1


def load_initial_weights(path: Path, learners: Mapping[str, Learner]) -> None:
    """A run gives each policy its namesake, or its only one, with the normalisers. A file goes to every policy."""
    if not path.exists():
        raise SettingError(_KEY, f"names {path}, which does not exist. Give a run's folder or a state_dict file.")
    try:
        if path.is_file():
            weights = _read_state_dict(path)
            for learner in learners.values():
                learner.load_state_dict(weights, str(path))
            return
        saved = _read_learners(path)
        for name, learner in learners.items():
            if name not in saved and len(saved) > 1:
                raise InputError(f"{path} has no policy {name}. It has: {', '.join(saved)}.")
            learner.load_networks(saved.get(name) or next(iter(saved.values())), str(path))
    except InputError as error:
        raise SettingError(_KEY, f"cannot be used. {error}") from None


def keep_initial_weights(folder: RunFolder, learners: Mapping[str, Learner]) -> None:
    networks = {name: learner.networks_state() for name, learner in learners.items()}
    save_state(folder.path / INITIAL_WEIGHTS, {"format_version": _FORMAT_VERSION, "learners": networks})


def _read_learners(path: Path) -> dict[str, State]:
    if path.name != INITIAL_WEIGHTS:
        return RunFolder.open(path).checkpoints.latest()[1]["run"]["learners"]
    state = load_state(path)
    refuse_newer(path, state["format_version"], _FORMAT_VERSION)
    return state["learners"]


def _read_state_dict(path: Path) -> Mapping[str, torch.Tensor]:
    try:
        is_safetensors = path.suffix == ".safetensors"
        weights = safetensors.torch.load_file(path) if is_safetensors else torch.load(path, "cpu", weights_only=True)
    except (safetensors.SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError, LookupError, OSError):
        weights = None
    if not isinstance(weights, Mapping) or not all(isinstance(it, torch.Tensor) for it in weights.values()):
        raise InputError(f"{path} holds no plain state_dict. Save one with torch.save(model.state_dict(), path).")
    return weights
