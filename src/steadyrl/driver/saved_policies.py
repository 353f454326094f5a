"""The format of `policy/`, which holds all that inference needs: writing it, and reading it from a run."""

import os
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from steadyrl.config.observations import resolve_policy
from steadyrl.config.policies import PolicyConfig, policy_sections
from steadyrl.config.stored_code import names_in_section
from steadyrl.config.storing import stored_name
from steadyrl.core.errors import InputError, suggestion
from steadyrl.core.references import Reference
from steadyrl.core.spaces import Spaces
from steadyrl.core.tree import State, Tree
from steadyrl.envs.statistics import of_observations
from steadyrl.importing.reading import is_foreign, read_foreign
from steadyrl.loop import Run
from steadyrl.nets.actor import Actor
from steadyrl.nets.policy_spec import PolicySpec
from steadyrl.runs.files import refuse_newer
from steadyrl.runs.folder import RunFolder
from steadyrl.runs.migrations import FORMAT_VERSION, upgraded_policies
from steadyrl.runs.state import load_state
from steadyrl.runs.storage import local_path
from steadyrl.runs.trust import StoredCode, refuse_foreign

_SOURCE = "source files"
_UNTRUSTED = "untrusted"  # of a state that has been read: its folder and format, unless the user has opted in
_CODE_FOR_LEARNING = ("optimizer", "optimizer_config", "extra_loss", "extra_loss_coef")

Checkpoint = str | int  # "last", "best" or a step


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
    saved, prefix = state["policies"][name := policy_name(state["policies"], name)], f"policies.{name}."
    given = {**given, **{key.removeprefix(prefix): it for key, it in given.items() if key.startswith(prefix)}}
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
