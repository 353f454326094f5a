"""`import_policy`: another library's checkpoint as a run that has a policy and a config, and no history."""

import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from steadyrl.collect.env_pool import EnvPool
from steadyrl.config.config import Config, ConfigSource, document_of
from steadyrl.config.policies import DEFAULT_POLICY
from steadyrl.config.resolve import env_spec_of
from steadyrl.config.resuming import with_absolute_paths
from steadyrl.config.schema import ResourceSettings
from steadyrl.config.stored_code import code_in
from steadyrl.config.storing import plain, stored_name
from steadyrl.core.documents import Document
from steadyrl.core.errors import InputError, SteadyError
from steadyrl.core.tree import State
from steadyrl.driver.assembly import pool_for
from steadyrl.importing.reading import IMPORTED, for_env, is_foreign, read_foreign
from steadyrl.runs.folder import RunFolder
from steadyrl.runs.state import save_state
from steadyrl.runs.trust import remember

_OF_THE_ENV = ("env", "env_config", "wrappers", "max_episode_steps", "policy_map", "scripted", "teams")


def import_policy(
    checkpoint: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    env: ConfigSource = None,
    policy: str | None = None,
    normalizer: str | os.PathLike[str] | None = None,
) -> list[str]:
    """Writes an RLlib checkpoint or a Stable-Baselines3 zip as a run, which can be scored, served and trained on.

    Args:
        checkpoint: RLlib's checkpoint folder, or Stable-Baselines3's zip file.
        out: The new run's folder.
        env: An env's name, or a config whose env is meant.
        policy: Which policy, if there are several.
        normalizer: A `VecNormalize` file, the agent whose `MeanStdFilter` applies, or `"none"`.

    Returns:
        Notes on the import, for the user to read.
    """
    if not is_foreign(path := Path(checkpoint).expanduser()):
        raise InputError(f"{checkpoint} {_why_no_checkpoint(path)}")
    RunFolder.check_free(out)
    state = read_foreign(path, policy, None if normalizer is None else os.fspath(normalizer))
    notes = [line for name, own in state["policies"].items() for line in _described(name, own)]
    config: dict[str, Any] = {}
    if env is not None:
        document = document_of(env)
        given = {key: it for key, it in document.data.items() if key in _OF_THE_ENV}
        state, config = _in_env(
            state, {key: with_absolute_paths(document.folder, key, it) for key, it in given.items()}
        )
    elif recorded := next(iter(state["policies"].values()))[IMPORTED]["env"]:
        try:
            state, config = _in_env(state, recorded)
        except SteadyError as error:
            notes.append(f"It names the env {recorded['env']}, which is left out of the config. {error}")
    config |= {"initial_weights": "policy", **_policy_settings(state)}
    with closing(RunFolder.create(out)) as folder:
        save_state(folder.policy_path, state)
        folder.write_config(config)
        remember(code_in(config, folder.path), folder.path)
    return notes


@contextmanager
def as_run(path: str | os.PathLike[str], overrides: Mapping[str, Any]) -> Iterator[str | os.PathLike[str]]:
    """Another library's checkpoint is imported for the while, with the env that the overrides name."""
    if not is_foreign(Path(path).expanduser()):
        yield path
        return
    with tempfile.TemporaryDirectory() as temporary:
        env = Document.of({}).overridden(overrides, "the overrides") if "env" in overrides else None
        import_policy(path, out := Path(temporary, "imported"), env=env)
        if "env" not in RunFolder(out).read_config().data:
            raise InputError(f"{path} names no env that can be made here. Name it, as in env=CartPole-v1.")
        yield out


def _in_env(state: State, settings: dict[str, Any]) -> tuple[State, dict[str, Any]]:
    env_spec = env_spec_of(Config(settings))
    with pool_for(ResourceSettings()) as pool:
        agents = EnvPool(pool, env_spec, 0).env_info().agents
    return for_env(state, agents.values()), plain(settings | {"env": env_spec.source.named}, stored_name)


def _policy_settings(state: State) -> dict[str, Any]:
    """The networks as they were, and of the hyperparameters only those that the checkpoint had."""
    policies = {}
    for name, own in state["policies"].items():
        algorithm = {key: it for key, it in own["config"]["algorithm"].items() if key in own[IMPORTED]["algorithm"]}
        policies[name] = own["config"] | {"algorithm": algorithm}
    is_masked = any(own["spaces"]["masked"] for own in state["policies"].values())
    spaces = {"spaces": {"action_mask": "optional" if is_masked else "ignored"}}
    return spaces | (policies[DEFAULT_POLICY] if list(policies) == [DEFAULT_POLICY] else {"policies": policies})


def _described(name: str, policy: State) -> list[str]:
    config, imported = policy["config"], policy[IMPORTED]
    normalised = "normalised" if config["observations"]["normalize"] else "not normalised"
    first = f"{name}: {imported['origin']} as {config['algorithm']['name']}, with observations {normalised}."
    return [first, *imported["notes"]]


def _why_no_checkpoint(path: Path) -> str:
    if not path.exists():
        return "does not exist." + f" Did you mean {path.name}.zip?" * Path(f"{path}.zip").exists()
    inside = sorted(it for pattern in ("*", "*/checkpoint_*") for it in path.glob(pattern) if is_foreign(it))
    if inside:
        return f"is no checkpoint, but it holds some. Give one of them, such as {inside[-1]}"
    return "is no checkpoint. Give the folder that RLlib saved, or the zip that Stable-Baselines3 did."
