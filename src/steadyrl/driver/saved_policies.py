"""The format of `policy/`, which holds all that inference needs, and how a new run starts from it or a `state_dict`."""

import os
import pickle
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch

from steadyrl.config.observations import resolve_policy
from steadyrl.config.policies import PolicyConfig, policy_sections
from steadyrl.config.stored_code import names_in_section
from steadyrl.config.storing import stored_name
from steadyrl.core.errors import Damaged, InputError, SettingError, suggestion
from steadyrl.core.references import Reference
from steadyrl.core.spaces import Spaces
from steadyrl.core.tree import State, Tree
from steadyrl.envs.statistics import of_observations
from steadyrl.importing.reading import IMPORTED, is_foreign, read_foreign
from steadyrl.learning.learner import Learner
from steadyrl.loop import Run
from steadyrl.nets.actor import Actor
from steadyrl.nets.policy_spec import PolicySpec
from steadyrl.nets.python_state import unpacked, without_python_state
from steadyrl.nets.weights import NOT_NETWORKS, acting_tensors, check_fit, network_tensors
from steadyrl.runs.files import refuse_newer
from steadyrl.runs.folder import INITIAL_WEIGHTS, RunFolder
from steadyrl.runs.migrations import FORMAT_VERSION, upgraded_policies
from steadyrl.runs.state import load_state, save_state
from steadyrl.runs.storage import local_path
from steadyrl.runs.trust import StoredCode, refuse_foreign

_SOURCE = "source files"
_UNTRUSTED = "untrusted"  # of a state that has been read: its folder and format, unless the user has opted in
_CODE_FOR_LEARNING = ("optimizer", "optimizer_config", "extra_loss", "extra_loss_coef")

Checkpoint = str | int  # "last", "best" or a step
_KEY, _INITIAL_VERSION = "initial_weights", 1
_ASSUMED_COUNT = 100_000  # a file does not say how much its normalisers have seen, and they should move slowly


@dataclass(frozen=True)
class SavedPolicy:
    policy_spec: PolicySpec
    tensors: Tree
    live: dict[str, float]  # the acting settings of the least exploring env
    statistics: State  # of the env's wrappers that normalised its observations

    def actor(self) -> Actor:
        actor = self.policy_spec.build()
        actor.load(self.tensors)
        return actor


def policies_state(run: Run) -> State:
    policies = {}
    for name, learner in run.learners.items():
        live = run.acting_settings(name, run.steps)
        config = policy_sections(learner.policy_spec, _with_source)
        config["algorithm"] = {key: it for key, it in config["algorithm"].items() if key not in _CODE_FOR_LEARNING}
        policies[name] = {
            "spaces": learner.policy_spec.spaces.state(),
            "config": config,
            "tensors": learner.policy_arrays(),
            "live": {key: float(by_env[-1]) for key, by_env in live.items()},
        }
    state = {"format_version": FORMAT_VERSION, "steps": run.steps, "policies": policies, "lineup": run.assignment}
    return state | {"statistics": of_observations(run.source.statistics)}


def read_policies_state(path: str | os.PathLike[str], checkpoint: Checkpoint, *, trust_code: bool = False) -> State:
    """`path` is a run, a policy folder or another library's checkpoint. Reading runs no code; `read_policy` does."""
    folder = local_path(path, checkpoints=checkpoint not in ("last", "best"))
    if not RunFolder.holds_run(folder) and (is_foreign(folder) or any(folder.glob("*.safetensors"))):
        if checkpoint != "last":
            raise InputError(f"{path} holds one policy, so there is no checkpoint to choose. Give the run's folder.")
        state = read_foreign(folder) if is_foreign(folder) else load_state(folder)
        state = state.get("policy", state)
        if "policies" not in state:
            raise InputError(f"{path} holds no policy. Give a run's folder, or its policy/ or policy-best/.")
        source = (folder.parent if RunFolder.holds_run(folder.parent) else folder), state["format_version"]
    else:
        state = _from_run(run := RunFolder.open(folder), checkpoint)
        source = folder, run.format_version
    refuse_newer(folder, state["format_version"], FORMAT_VERSION)
    return upgraded_policies(state) | {_UNTRUSTED: None if trust_code else source}


def split_checkpoint(name: str) -> tuple[str, str]:
    """RUN@CHECKPOINT, unless a folder has that whole name."""
    run, at, checkpoint = name.rpartition("@")
    return (run, checkpoint) if at and "/" not in checkpoint and not Path(name).exists() else (name, "last")


def policy_name(policies: Collection[str], name: str | None) -> str:
    """The one that is named, or else the only one."""
    names = list(policies)
    if name is None and len(names) > 1:
        raise InputError(f"There are several policies. Name one: {', '.join(names)}.")
    if name is not None and name not in names:
        raise InputError(f"There is no policy {name!r}.{suggestion(name, names) or f' There are: {names}.'}")
    return name or names[0]


def read_policy(state: State, name: str | None, given: Mapping[str, Callable[..., Any]]) -> SavedPolicy:
    """`given` holds code that cannot be imported, by the last part of its key."""
    saved = state["policies"][name := policy_name(state["policies"], name)]
    sections = {
        section: {key: _code(f"{section}.{key}", value, given) for key, value in own.items()}
        for section, own in saved["config"].items()
    }
    if source := state.get(_UNTRUSTED):
        refuse_foreign(_stored_code(sections), *source)
    config = PolicyConfig.read(name, sections, {}, Path.cwd())
    policy_spec = resolve_policy(config, Spaces.from_state(saved["spaces"]), {})
    return SavedPolicy(policy_spec, saved["tensors"], saved["live"], state.get("statistics", {}))


def _from_run(run: RunFolder, checkpoint: Checkpoint) -> State:
    if checkpoint == "best":
        if not run.best_policy_path.exists():
            raise InputError(f"{run.path} has no best policy, since it was never evaluated. Set evaluation.every.")
        return load_state(run.best_policy_path)
    if checkpoint == "last":
        if not run.policy_path.exists() and not run.checkpoints.steps():
            raise InputError(f"{run.path} has not been saved yet. Wait for a checkpoint, or lower checkpoint.every.")
        return load_state(run.policy_path) if run.policy_path.exists() else run.checkpoints.latest()[1]["policy"]
    step = str(checkpoint).replace("_", "").replace(",", "")
    if not step.isdigit():
        raise InputError(f"The checkpoint is {checkpoint!r}, but it must be last, best or a step.")
    return run.checkpoints.load(int(step))["policy"]


def _with_source(reference: Reference) -> Any:
    return {"name": reference.target, _SOURCE: reference.files} if reference.files else stored_name(reference)


def _stored_code(sections: Mapping[str, Mapping[str, Any]]) -> Iterator[StoredCode]:
    for section, own in sections.items():
        for key, value in own.items():
            if isinstance(value, Reference) and value.files:
                yield StoredCode.of(value)
            else:
                named = value.target if isinstance(value, Reference) else value
                yield from (StoredCode(*it) for it in names_in_section(f"{section}.{key}", named))


def _code(key: str, value: Any, given: Mapping[str, Callable[..., Any]]) -> Any:
    if key in given and value is not None:
        return given[key]
    return Reference(key, value["name"], value[_SOURCE]) if isinstance(value, dict) and _SOURCE in value else value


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
    """Where there is more than a saved policy: a checkpoint has the targets and the normalisers' counts too."""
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
