"""The experiment's env: its name today, its settings, and what its spaces allow in a config."""

import contextlib
import importlib.util
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium

from steadyrl.core.errors import SettingError
from steadyrl.envs.opening import open_envs
from steadyrl.envs.source import EnvSource
from steadyrl.rllib.ledger import Found, Ledger, Size

_ATARI = re.compile(r"(?:ale_py:)?(ALE/)?([A-Za-z0-9]+?)(NoFrameskip|Deterministic)?-v([045])")
_ATARI_ARGUMENTS = ("full_action_space", "repeat_action_probability", "mode", "difficulty")


@dataclass(frozen=True)
class Task:
    """What is known of the env."""

    continuous: bool | None = None
    images: bool = False
    atari: bool = False
    agents: int = 1
    time_limit: int | None = None


def translate_env(ledger: Ledger, folder: Path, seen: dict[str, Task]) -> Task:
    """`seen` holds the envs that have been made, since a grid would make each many times."""
    found = ledger.read(Any, None, "/env", "env")
    if not (isinstance(found.value, str) or callable(found.value)):
        raise SettingError(found.key or "env", "must name the env, such as CartPole-v1.")
    env, how, is_atari = _successor(found.value) if isinstance(found.value, str) else (found.value, "", False)
    ledger.put("env", env, found, how=how)
    arguments = ledger.read(dict[str, Any], {}, "env_config")
    if is_atari:
        _atari(ledger, arguments)
        task = Task(continuous=False, images=True, atari=True)
    else:
        ledger.config |= {f"env_config.{key}": value for key, value in arguments.value.items()}
        ledger.settle(arguments.key, "carried over", "env_config")
        if (identity := repr((env, arguments.value))) not in seen:
            seen[identity] = _look_at(env, arguments.value, folder)
        task = seen[identity]
    if task.continuous is None:
        ledger.notes.append(
            "The env could not be made here, so its actions are unknown. Name yours as env: file.py:factory (one that "
            "takes env_config works as it is) and convert again, so that the defaults that depend on it are written."
        )
    _horizon(ledger, task)
    return task


def _successor(name: str) -> tuple[str, str, bool]:
    if (atari := _ATARI.fullmatch(name)) and (atari[1] or atari[3] or _is_a_game(atari[2])):
        new = f"ALE/{atari[2]}-v5" if atari[1] else f"{atari[2]}NoFrameskip-v{atari[4]}"
        return new, "" if new == name else "the same game, with 4 frames to a step", True
    if re.fullmatch(r"[\w.]+\.\w+", name):
        return ":".join(name.rsplit(".", 1)), "a class is named as module:name", False
    base = re.fullmatch(r"(.+)-v\d+", name)
    versions = {spec.version: spec for spec in gymnasium.registry.values() if base and spec.name == base[1]}
    spec = gymnasium.registry.get(name)
    if versions and (spec is None or getattr(spec.entry_point, "__module__", "") == "gymnasium.envs"):
        return versions[max(it or 0 for it in versions)].id, "the old id is retired; scores may differ", False
    return name, "", False


def _is_a_game(name: str) -> bool:
    if importlib.util.find_spec("ale_py"):
        importlib.import_module("ale_py")
    return f"ALE/{name}-v5" in gymnasium.registry


def _atari(ledger: Ledger, arguments: Found) -> None:
    given = dict(arguments.value)
    if given.pop("nondeterministic", None) is False:
        given.setdefault("repeat_action_probability", 0.0)
    if (skip := given.pop("frameskip", 1)) not in (1, 4):  # with 1, RLlib's own wrapper skips 4
        ledger.config["env_config.frame_skip"] = skip
    ledger.config |= {f"env_config.{key}": given.pop(key) for key in _ATARI_ARGUMENTS if key in given}
    if given:
        ledger.settle(arguments.key, "unsupported", f"our Atari env has no {', '.join(given)}")
    else:
        kept = ", ".join(f"{key}={value}" for key, value in ledger.config.items() if key.startswith("env_config."))
        ledger.settle(arguments.key, "changed", kept or "our Atari env does the same unasked")
    ledger.carry("env_config.frame_size", Size, 84, "model.dim")
    stacks = ledger.read(bool, True, "model.framestack")
    ledger.put("observations.frame_stack", 4 if stacks.value else 1, stacks, how="a number of frames")
    ledger.drop("Atari frames are always grey, from 0 to 1", "model.grayscale", "model.zero_mean", "preprocessor_pref")
    ledger.notes.append("An Atari episode is a whole game here, where RLlib ends one with each life for learning.")


def _look_at(env: Any, arguments: dict[str, Any], folder: Path) -> Task:
    spec = gymnasium.registry.get(env) if isinstance(env, str) else None
    if spec and str(spec.entry_point).startswith("gymnasium.envs.mujoco"):  # known without the extra
        return Task(continuous=True, time_limit=spec.max_episode_steps)
    with contextlib.suppress(Exception):  # training will say what is wrong with it
        if not (isinstance(env, str) and env.startswith("ray.")):
            source = EnvSource.find(env, arguments, folder)
            with contextlib.closing(open_envs(source, range(1), 0, isolate_all=False)) as envs, envs.in_use():
                envs.reset([0], [0])
                spaces = next(iter(envs.time_steps.values())).spaces
                return Task(bool(spaces.continuous), spaces.has_images, False, len(envs.time_steps), source.time_limit)
    return Task(time_limit=spec.max_episode_steps if spec else None)


def _horizon(ledger: Ledger, task: Task) -> None:
    horizon = ledger.read(Size, None, "horizon")
    if horizon.key and task.time_limit and task.time_limit <= horizon.value:
        ledger.settle(horizon.key, "not needed", f"the env's own limit of {task.time_limit} steps comes no later")
    elif horizon.key:
        how = "a cut is a truncation, which bootstraps; RLlib took it for a true end unless told otherwise"
        ledger.put("max_episode_steps", horizon.value, horizon, how=how)
    ledger.carry("algorithm.bootstrap_terminations", bool, None, "no_done_at_end")
    if (soft := ledger.read(bool, False, "soft_horizon")).value:
        ledger.settle(soft.key, "unsupported", "an env is always reset when its episode is cut")
    else:
        ledger.settle(soft.key, "not needed", "an env is always reset when its episode is cut")
