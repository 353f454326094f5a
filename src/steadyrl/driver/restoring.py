"""Brings a run back from its checkpoint, and says what has changed since."""

import json
from collections.abc import Mapping
from typing import Any

from steadyrl.config.changes import by_path
from steadyrl.config.numerics import machine
from steadyrl.config.plan import Plan
from steadyrl.config.resuming import within_policy
from steadyrl.config.schema import NEVER_CHANGE_A_RESULT
from steadyrl.config.storing import changed_original
from steadyrl.core.errors import SettingError
from steadyrl.core.references import Reference
from steadyrl.core.timeline import ENV_CONFIG
from steadyrl.core.tree import State
from steadyrl.core.values import is_same
from steadyrl.loop import Run
from steadyrl.runs.folder import RunFolder

# With any of these changed, the envs' bookmarks and the pending orders belong to another run.
_ENV_KEYS = ("num_envs", "env_config", "wrappers", "policy_map", "scripted", "teams", "self_play")


def setup_of(plan: Plan) -> State:
    """What a checkpoint keeps, for a resume to compare with its own."""
    spaces = {agent: own.state() for agent, own in plan.facts.agents.items()}
    return {"config": json.dumps(plan.resolved.data), "machine": machine(plan.settings.numerics), "spaces": spaces}


def restore(run: Run, plan: Plan, folder: RunFolder, now: State, live_changes: Mapping[str, Any]) -> None:
    """`now` is the plan's setup."""
    if not folder.checkpoints.steps():  # killed before its first save: it starts again
        folder.metrics.truncate(0)
        folder.events.truncate(0)
        return
    steps, saved, problems = folder.checkpoints.latest()
    before = saved["setup"]
    changed = _changed(json.loads(before["config"]), json.loads(now["config"]))
    if set(saved["run"]["learners"]) != set(run.learners) or list(before["spaces"]) != list(now["spaces"]):
        raise SettingError("policies", "and the env's agents cannot change in a run. Start a new one.")
    _refuse_what_cannot_change(changed)
    for_envs = {key: value for key, value in live_changes.items() if key.startswith(ENV_CONFIG)}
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
    _report_changed_files(run, plan.resolved.references)


def _refuse_what_cannot_change(changed: Mapping[str, tuple[Any, Any]]) -> None:
    if "seed" in changed:
        raise SettingError("seed", "cannot change in a run, whose random streams are under way. Start a new one.")
    for key, values in changed.items():
        classes = {str(name).replace("adamw", "adam").rpartition(":")[2] for name in values}
        is_another_optimizer = within_policy(key) == "algorithm.optimizer" and len(classes) > 1
        if is_another_optimizer or within_policy(key) in ("algorithm.reward_scale", "central_critic"):
            raise SettingError(key, "cannot change in a run. Start a new one, with initial_weights: RUN.")


def _report_changed_files(run: Run, references: list[Reference]) -> None:
    for reference in {(it.key, str(it.target)): it for it in references}.values():
        if original := changed_original(reference):
            name = str(reference.target).rpartition(":")[2]
            message = f"{original}, or a file that it imports, has changed. The run goes on with its own copy."
            run.emit(
                "code_changed",
                f"{message} For the new one, resume with {reference.key}={original}:{name}".removesuffix(":"),
                warning=True,
            )


def _changed(before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    old, new = by_path(before), by_path(now)
    keys = [key for key in old | new if key.partition(".")[0] not in (*NEVER_CHANGE_A_RESULT, "changes")]
    return {key: (old.get(key), new.get(key)) for key in keys if not is_same(old.get(key), new.get(key))}
