"""What a resume does besides loading: it takes the user's overrides in, and says what has changed since."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from steadyrl.config.changes import FIXED_FOR_GOOD, leaves
from steadyrl.config.config import Config
from steadyrl.config.numerics import has_device, machine
from steadyrl.config.plan import Plan
from steadyrl.config.policies import DEFAULT_POLICY
from steadyrl.config.resolved import resolved_config
from steadyrl.config.schema import NEVER_CHANGE_A_RESULT, POLICY_SECTIONS, ResourceSettings
from steadyrl.config.storing import changed_original, plain, stored_name
from steadyrl.core.documents import Document
from steadyrl.core.errors import InputError, SettingError
from steadyrl.core.references import Reference
from steadyrl.core.timeline import ALGORITHM, ENV_CONFIG, FROZEN
from steadyrl.core.tree import State, dotted
from steadyrl.loop import Run
from steadyrl.runs.folder import RunFolder

# With any of these changed, the envs' bookmarks and the pending orders belong to another run.
_ENV_KEYS = ("num_envs", "env_config", "policy_map", "scripted", "teams", "self_play")
_OPPONENT = "evaluation.opponent"


@dataclass(frozen=True)
class Resumption:
    config: Config
    live_overrides: dict[str, Any]  # these become changes at the checkpoint's step, so that the config still repeats

    @classmethod
    def of(cls, folder: RunFolder, overrides: Mapping[str, Any], source: str) -> "Resumption":
        stored = replace(Document.read(folder.config_path), resolved=True)
        overrides = leaves(overrides)
        code = {key: value for key, value in overrides.items() if callable(value) or _holds_objects(value)}
        base = stored.overridden(_for_each_policy(stored, code), source)
        live_paths = {
            f"algorithm.{name}"
            for policy in Config(base)._policies.values()
            for name, _ in policy.sections({})["algorithm"].live_settings()
        }
        live: dict[str, Any] = {}
        fixed: dict[str, Any] = {}
        for key, value in overrides.items():
            tail = key.split(".", 2)[-1] if key.startswith("policies.") else key
            if tail in FIXED_FOR_GOOD and key not in code:
                raise InputError(f"{source}: {key} cannot change in a run. Start a new one, with initial_weights: RUN.")
            is_live = tail in live_paths or f"algorithm.{tail}" in live_paths or tail == FROZEN
            (live if is_live else fixed)[key] = from_working_directory(value)
        # An earlier change to an env's setting would be made again at the next reset, so it needs a later one.
        changed = {path for change in stored.data.get("changes", ()) for path in change["set"]}
        live |= {key: value for key, value in fixed.items() if key.startswith(ENV_CONFIG) and key in changed}
        if not has_device(stored.data.get("numerics", {}).get("device", "cpu")):
            fixed.setdefault("numerics.device", "auto")
        config = Config(base.overridden(_for_each_policy(stored, fixed), source))
        if _OPPONENT in fixed:
            config = Config(config, {_OPPONENT: config._evaluation_from(Path.cwd()).opponent})
        # What only the earlier back end could use does not stand in the way of another.
        left_behind = {
            f"resources.{key}": ResourceSettings.model_fields[key].default
            for key in config.resources.unused()
            if not any(f"{path}.".startswith(f"resources.{key}.") for path in fixed)
        }
        return cls(Config(config, left_behind) if left_behind else config, live)


def differences(given: Config, folder: RunFolder) -> dict[str, Any]:
    """What a repeated `train --resume` says that it has not said before."""
    stored = leaves(Document.read(folder.config_path).data)
    for change in (it for it in stored.get("changes", ()) if it.get("edited")):
        owner = f"policies.{change['policy']}." if change["policy"] else ""
        stored |= {owner + path: value for path, value in change["set"].items() if path.startswith(ALGORITHM)}
    sections = (*POLICY_SECTIONS, "policies", "changes")
    said = leaves({key: value for key, value in given.to_dict().items() if key not in sections})
    said |= _said_of_policies(given, stored)
    found = {}
    for key, value in said.items():
        value = given._evaluation_from(given._document.folder).opponent if key == _OPPONENT else value
        is_copied_file = '"code/' in json.dumps(stored.get(key)) or key in ("initial_weights", "env.folder")
        if (
            callable(value)
            or _holds_objects(value)
            or not (is_copied_file or (key in stored and _is_same(key, value, stored[key])))
        ):
            found[key] = value
    # The file holds a tuple as a list, and an env may care. One that was changed mid-run must not be set back.
    changed = {path for change in stored.get("changes", ()) for path in change["set"]}
    found |= {k: it for k, it in said.items() if k.startswith(ENV_CONFIG) and _has_tuple(it) and k not in changed}
    # A new `lr` clears the separate rates, which the config may still have.
    owners = tuple(key.removesuffix("lr") for key in found if key.endswith(f"{ALGORITHM}lr"))
    return found | {key: value for key, value in said.items() if key.startswith(owners) and key.endswith("_lr")}


def _said_of_policies(given: Config, stored: Mapping[str, Any]) -> dict[str, Any]:
    """Under the keys that the run stores them by, which leave out what a policy has no use for."""
    said = {}
    for name, policy in given._policies.items():
        owner = "" if list(given._policies) == [DEFAULT_POLICY] else f"policies.{name}."
        for key, value in leaves(policy.given).items():
            is_for_others = key not in policy.own_keys and any(path.endswith(f".{key}") for path in stored)
            if owner + key in stored or not (value is None or is_for_others):
                said[owner + key] = value.target if isinstance(value, Reference) else value
    return said


def setup_of(plan: Plan) -> State:
    spaces = {agent: own.state() for agent, own in plan.facts.agents.items()}
    return {
        "config": json.dumps(resolved_config(plan)[0]),
        "machine": machine(plan.settings.numerics),
        "spaces": spaces,
    }


def restore(run: Run, plan: Plan, folder: RunFolder, live_overrides: Mapping[str, Any]) -> None:
    if not folder.checkpoints.steps():  # killed before its first save: it starts again
        folder.metrics.truncate(0)
        folder.events.truncate(0)
        return
    steps, saved, problems = folder.checkpoints.latest()
    before, now = saved["setup"], setup_of(plan)
    changed = _changed(json.loads(before["config"]), json.loads(now["config"]))
    if set(saved["run"]["learners"]) != set(run.learners) or list(before["spaces"]) != list(now["spaces"]):
        raise SettingError("policies", "and the env's agents cannot change in a run. Start a new one.")
    if "seed" in changed:
        raise SettingError("seed", "cannot change in a run, whose random streams are under way. Start a new one.")
    for key, names in changed.items():
        classes = {str(name).replace("adamw", "adam").rpartition(":")[2] for name in names}
        if key.endswith(f"{ALGORITHM}optimizer") and len(classes) > 1:
            raise SettingError(key, "cannot change in a run. Start a new one, with initial_weights: RUN.")
    for_envs = {key: value for key, value in live_overrides.items() if key.startswith(ENV_CONFIG)}
    changed |= {key: ("what it was set to", value) for key, value in for_envs.items()}
    same_envs = not any(key.partition(".")[0] in _ENV_KEYS for key in changed)
    run.restore(saved["run"], same_envs=same_envs, overridden=[key.removeprefix(ENV_CONFIG) for key in for_envs])
    folder.checkpoints.discard_after(steps)
    for problem in problems:
        run.emit("damaged_checkpoint", f"{problem} The checkpoint at step {steps:,} is used instead.", warning=True)
    run.emit("resume", "Resumed.")
    if changed:
        told = ", ".join(f"{key} from {old} to {new}" for key, (old, new) in changed.items())
        cut = "" if same_envs else " Every env starts a new episode."
        run.emit(
            "config_changed", f"Changed {told}.{cut}", changes={k: it[1] for k, it in changed.items()}, exact=same_envs
        )
    for part, (old, new) in _changed(before["machine"], now["machine"]).items():
        run.emit(
            "machine_changed", f"The {part} was {old} and is {new}, so the bits may differ from here.", exact=False
        )
    _report_changed_files(run, resolved_config(plan)[1])


def _report_changed_files(run: Run, references: list[Reference]) -> None:
    for reference in {it.key: it for it in references}.values():
        if original := changed_original(reference):
            name = str(reference.target).rpartition(":")[2]
            message = f"{original}, or a file that it imports, has changed. The run goes on with its own copy."
            run.emit(
                "code_changed",
                f"{message} For the new one, resume with {reference.key}={original}:{name}".removesuffix(":"),
                warning=True,
            )


def _changed(before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    old, new = dotted(before), dotted(now)
    keys = [key for key in old | new if key.partition(".")[0] not in (*NEVER_CHANGE_A_RESULT, "changes")]
    return {key: (old.get(key), new.get(key)) for key in keys if old.get(key) != new.get(key)}


def _for_each_policy(stored: Document, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Several policies are stored whole, so an override at the top level must be given to each that has the key."""
    policies = stored.data.get("policies")
    spread: dict[str, Any] = {}
    for key, value in overrides.items():
        if policies and key.partition(".")[0] in POLICY_SECTIONS:
            held = {name: dotted(own)[key] for name, own in policies.items() if key in dotted(own)}
            with_code = [name for name, it in held.items() if callable(value) and ":" in str(it)]
            owners = with_code or held or policies
            spread |= {f"policies.{name}.{key}": value for name in owners}
        else:
            spread[key] = value
    return spread


def from_working_directory(value: Any) -> Any:
    """A file named on the command line lies in the working directory, not in the run."""
    names_a_file = isinstance(value, str) and (value.rpartition(":")[0].endswith(".py") or value.endswith(".jl"))
    return str(Path.cwd() / value) if names_a_file else value


def _holds_objects(value: Any) -> bool:
    return "<given in Python" in json.dumps(plain(value, stored_name))


def _has_tuple(value: Any) -> bool:
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return isinstance(value, tuple) or any(map(_has_tuple, inner))


def _is_same(key: str, said: Any, stored: Any) -> bool:
    if key.startswith(ENV_CONFIG):
        return plain(said, stored_name) == stored
    return said == "auto" or _spelt(said) == _spelt(stored)


def _spelt(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_spelt(inner) for inner in value]
    return value.lower() if isinstance(value, str) else value
