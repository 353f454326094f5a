"""Starts a run, or restores it from its checkpoint and says what has changed since."""

import json
import os
import shlex
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from steadyrl.config.changes import by_path
from steadyrl.config.config import Config
from steadyrl.config.edits import Edits, given_keys
from steadyrl.config.mutability import fixed_setting, mutability, refuse_fixed
from steadyrl.config.numerics import machine
from steadyrl.config.resolve import ResolvedConfig
from steadyrl.config.resuming import read_stored, resumed
from steadyrl.config.stored_code import code_in
from steadyrl.config.storing import follow_move
from steadyrl.core.errors import Damaged, InputError, SettingError
from steadyrl.core.schedules import ENV_CONFIG
from steadyrl.core.secrets import Secrets
from steadyrl.core.settings import Mutability
from steadyrl.core.spaces import Spaces
from steadyrl.core.tree import State
from steadyrl.core.urls import Place
from steadyrl.core.values import is_same, to_stored
from steadyrl.data.settings import is_offline
from steadyrl.driver.edited_code import code_digests, edits_since
from steadyrl.hooks.evaluation import forget_best_score
from steadyrl.loop import Event, Run
from steadyrl.runs.folder import RunFolder
from steadyrl.runs.state import read_tree
from steadyrl.runs.trust import StoredCode, remember

_EVALUATED_ON = ("env", "wrappers", "max_episode_steps", "policy_map", "scripted", "teams")
_HOW_EVALUATED = ("episodes", "sample", "seed", "max_episode_steps", "opponent", "policy", "best_by", "best_mode")


@dataclass(frozen=True)
class Start:
    """A new config, a resume's overrides, or a repeated command."""

    config: Config
    out: RunFolder | Place | None  # an open run to go on with, or the place for a new one
    given_keys: list[str] | None = None  # of the user's config, unless the run's own is all there is
    live_overrides: Mapping[str, Any] = field(default_factory=dict)
    edits: Edits | None = None
    asked: frozenset[str] = frozenset()  # the keys of the overrides

    @classmethod
    def new(cls, config: Config, out: str | os.PathLike[str] | None) -> "Start":
        if out is not None:
            RunFolder.check_free(out)
        return cls(config, out, given_keys(config))

    @classmethod
    def resumed(cls, run: str | os.PathLike[str], overrides: Mapping[str, Any], trust_code: bool) -> "Start":
        with _opened(run) as folder:
            config, live = resumed(read_stored(folder, trust_code), asked := by_path(overrides))
            return cls(config, folder, None, live, asked=frozenset(asked))

    @classmethod
    def repeated(cls, given: Config, out: str | os.PathLike[str]) -> "Start":
        if not RunFolder.holds_run(out):
            return cls.new(given, out)
        with _opened(out) as folder:
            if not folder.config_path.exists():  # it was killed as it began
                return cls(given, folder, given_keys(given))
            remember(code := list(_code_of(given)), folder.path)
            for it in code:
                if it.files and it.original:
                    follow_move(it.original, it.files, folder.code_path)
            edits = Edits(given, read_stored(folder, given._document.trusted), folder.read_given_keys())
            config, live = resumed(edits.stored, asked := edits.overrides())
            return cls(config, folder, given_keys(given), live, edits, frozenset(asked))

    def live_changes(self, resolved: ResolvedConfig) -> Mapping[str, Any]:
        """What is to be set at the checkpoint's step."""
        return self.edits.live_changes(resolved, self.live_overrides) if self.edits else self.live_overrides


def _code_of(config: Config) -> Iterator[StoredCode]:
    """A command is named as the run has it, with its folder's whole path."""
    data, env = config._document.data, config._env and config._env.named
    return code_in(data | ({"env": env} if isinstance(env, Mapping) else {}), config._document.folder)


@contextmanager
def _opened(run: str | os.PathLike[str]) -> Iterator[RunFolder]:
    """Opens and locks the run. It stays locked, unless something fails within."""
    folder = RunFolder.open(run, write=True)
    try:
        yield folder
    except BaseException:
        folder.close()
        raise


def setup_of(resolved: ResolvedConfig) -> State:
    """What a checkpoint keeps, for a resume to compare with its own."""
    spaces = {agent: own.state() for agent, own in resolved.env_info.agents.items()}
    setup = {"config": json.dumps(resolved.written.data), "machine": machine(resolved.settings.numerics)}
    return setup | {
        "spaces": spaces,
        "code": code_digests(resolved),
        "data": resolved.data and resolved.data.dataset.digest,
    }


def restore(
    run: Run,
    resolved: ResolvedConfig,
    folder: RunFolder,
    now: State,
    live_changes: Mapping[str, Any],
    asked: Collection[str],
) -> None:
    """`now` is the resolved config's setup, and `asked` has the keys of the overrides."""
    if not folder.checkpoints.steps():
        _start_again(folder, resolved)
        return
    steps, saved, problems = folder.checkpoints.latest()
    before = saved["setup"]
    changed = _changed(*(json.loads(it["config"]) | {"changes": None} for it in (before, now)))
    changed = {key: it for key, it in changed.items() if mutability(key, resolved.policies) is not Mutability.FREE}
    if set(saved["run"]["learners"]) != set(run.learners) or list(before["spaces"]) != list(now["spaces"]):
        raise SettingError("policies", "and the env's agents cannot change in a run. Start a new one.")
    refuse_fixed(changed, resolved.policies)
    if any(before["spaces"][agent]["masked"] != own["masked"] for agent, own in now["spaces"].items()):
        raise fixed_setting("spaces.action_mask")
    code_events = edits_since(before.get("code", {}), now["code"], resolved, asked)
    code_events += _changed_data(before, now, resolved, asked)
    for_envs = {key: value for key, value in live_changes.items() if key.startswith(ENV_CONFIG)}
    changed |= {key: ("what it was set to", to_stored(value)) for key, value in for_envs.items()}
    same_envs = all(mutability(key, resolved.policies) is not Mutability.RESTARTS_ENVS for key in changed)
    run.restore(saved["run"], same_envs=same_envs, overridden=[key.removeprefix(ENV_CONFIG) for key in for_envs])
    folder.checkpoints.discard_after(steps)
    for problem in problems:
        run.emit("damaged_checkpoint", f"{problem} The checkpoint at step {steps:,} is used instead.", warning=True)
    _keep_later_policy(run, folder)
    edited = {key.partition(".")[0] for event in code_events for key in event.get("keys", ())}
    _review_best(folder, resolved, json.loads(before["config"]), is_edited=not edited.isdisjoint(_EVALUATED_ON))
    run.emit("resume", "Resumed.")
    if changed:
        hidden = Secrets(json.loads(before["config"]), resolved.written.data).hidden
        told = ", ".join(f"{key} from {hidden(old, key)} to {hidden(new, key)}" for key, (old, new) in changed.items())
        cut = "" if same_envs else " Every env starts a new episode."
        changes = {key: new for key, (_, new) in changed.items()}
        run.emit("config_changed", f"Changed {told}.{cut}", changes=changes, exact=same_envs)
    for part, (old, new) in _changed(before["machine"], now["machine"]).items():
        message = f"The {part} was {old} and is {new}, so the bits may differ from here."
        run.emit("machine_changed", message, exact=False)
    for event in code_events:
        run.emit(**event)


def _changed_data(before: State, now: State, resolved: ResolvedConfig, asked: Collection[str]) -> list[Event]:
    """Refuses to go on with other data, unless an override names it."""
    if resolved.offline != is_offline(json.loads(before["config"]).get("data")):
        raise fixed_setting("data.share")
    if resolved.data is None or not before.get("data"):
        return []
    path, is_same_data = resolved.data.settings.path, before["data"] == now["data"]
    if not is_same_data and not {"data", "data.path"} & set(asked):
        remedy = f"Put it back, or name it to go on with it: steadyrl resume RUN {shlex.quote(f'data={path}')}"
        raise SettingError("data.path", f"is {path}, which has changed since the run was saved. {remedy}")
    if any(Spaces.from_state(own) != resolved.env_info.agents[agent] for agent, own in before["spaces"].items()):
        remedy = "Start a new run. An env, or data.action_bounds, keeps the spaces the same for any data."
        raise SettingError("data", f"now comes with other spaces than the run has. {remedy}")
    message = f"The data is not what the run began with, so it no longer repeats from its config: {path}"
    return [] if is_same_data else [{"kind": "data_changed", "message": message, "exact": False}]


def _start_again(folder: RunFolder, resolved: ResolvedConfig) -> None:
    """Clears a run that has no checkpoint, if it was killed or failed before its first save."""
    if folder.policy_path.exists() or folder.read_summary().get("status") in ("finished", "stopped"):
        raise InputError(
            f"{folder.shown_path} has been trained, but its checkpoints/ are gone, so it cannot go on. Put them back, "
            f"or start from its policy, with another --out and initial_weights={folder.shown_path}"
        )
    _review_best(folder, resolved)
    folder.metrics.truncate(0)
    folder.events.truncate(0)


def _keep_later_policy(run: Run, folder: RunFolder) -> None:
    """Sets aside a policy whose checkpoint is damaged or gone, before one with less training replaces it."""
    with suppress(Damaged):
        if (steps := read_tree(folder.policy_path)["dict"]["steps"]) > run.steps:
            kept = folder.set_aside(folder.policy_path, steps)
            message = f"The policy of step {steps:,} is ahead of the checkpoint, and is kept as {kept.name}/."
            run.emit("policy_kept", message)


def _review_best(
    folder: RunFolder, resolved: ResolvedConfig, *earlier: Mapping[str, Any], is_edited: bool = False
) -> None:
    """The best score counts only as long as policies are evaluated in the same way."""
    if folder.best_policy_path.exists():
        configs = [*earlier, *([folder.read_config().data] if folder.config_path.exists() else [])]
        now = _evaluation_of(resolved.written.data)
        if is_edited or not all(is_same(_evaluation_of(config), now) for config in configs):
            forget_best_score(folder.best_policy_path)


def _evaluation_of(config: Mapping[str, Any]) -> dict[str, Any]:
    own = config.get("evaluation", {})
    env_config = config.get("env_config", {}) | own.get("env_config", {})
    evaluation = {key: own.get(key) for key in _HOW_EVALUATED}
    return {key: config.get(key) for key in _EVALUATED_ON} | {"env_config": env_config, "evaluation": evaluation}


def _changed(before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    old, new = by_path(before), by_path(now)
    return {key: (old.get(key), new.get(key)) for key in old | new if not is_same(old.get(key), new.get(key))}
