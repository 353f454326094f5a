"""`record`: writes a saved policy's episodes as a Minari data set."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch

from steadyrl.core.envs import ONGOING, TERMINATED, TRUNCATED
from steadyrl.core.errors import InputError, import_extra
from steadyrl.core.experience import Rollout
from steadyrl.core.parts import nested
from steadyrl.core.spaces import MASK, Spaces
from steadyrl.core.tree import Tree, concatenate, section, take, unnest
from steadyrl.core.urls import refuse_url
from steadyrl.data.formats import METADATA, open_minari
from steadyrl.driver.saved_policies import Checkpoint, policy_name
from steadyrl.envs.source import EnvSource
from steadyrl.evaluating import open_evaluation
from steadyrl.nets.actor import ActionCodec
from steadyrl.runs.folder import RunFolder

_DATA = "data"  # the folder in which Minari keeps a set's files


def record(
    run: str | os.PathLike[str],
    out: str | os.PathLike[str],
    overrides: Mapping[str, Any] | None = None,
    *,
    episodes: int | None = None,
    checkpoint: Checkpoint = "last",
    policy: str | None = None,
    append: bool = False,
    trust_code: bool = False,
) -> dict[str, Any]:
    """Plays episodes as `evaluate` does, and writes them as a Minari data set.

    Args:
        run: A run's folder or URL.
        out: The data set's folder.
        overrides: Settings by dotted path.
        episodes: How many to play.
        checkpoint: `"last"`, `"best"` or a step.
        policy: Which policy to record. Each agent that it plays gives an episode of its own.
        append: Adds to a data set that is there already.
        trust_code: Lets the code run that someone else's run holds.

    Returns:
        The `episodes`, `steps` and `return_mean` of what was written.
    """
    minari = import_extra("minari", "data", "Recording")
    import_extra("h5py", "data", "Recording")
    refuse_url(out, "A data set")
    folder = Path(out).expanduser().absolute()
    earlier = _earlier_set(folder, append)
    number = earlier.total_episodes if earlier else 0
    asked = {**(overrides or {}), **({} if episodes is None else {"evaluation.episodes": episodes})}
    with open_evaluation(run, asked, checkpoint, trust_code, recording=number) as evaluation:
        evaluator, name = evaluation.evaluator, policy_name(evaluation.policies, policy)
        agent = next(it for assignment in evaluator.match.assignments for it in assignment if assignment[it] == name)
        spaces, codec = evaluator.agents[agent], evaluation.policies[name].actor().codec
        _check_spaces(spaces, earlier)
        rollouts = (it.rollouts[name] for it in evaluator.play(evaluation.snapshot) if name in it.rollouts)
        returns, lengths = [], []

        def noted(rows: Tree) -> Any:
            returns.append(rows["reward"].sum())
            lengths.append(len(rows["reward"]) - 1)
            return minari.data_collector.EpisodeBuffer(**_as_minari(rows, spaces, codec))

        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=f".{folder.name}-", dir=folder.parent) as staging:
                storage = _open_storage(minari, Path(staging) / _DATA, folder, spaces, evaluation.env.source)
                storage.update_episodes(map(noted, _episodes(rollouts)))
                folder.mkdir(exist_ok=True)
                if earlier:
                    (folder / _DATA).rename(Path(staging) / "earlier")
                (Path(staging) / _DATA).rename(folder / _DATA)
        except OSError as error:
            raise InputError(f"{out} cannot be written: {error.strerror}. Name another place.") from None
    return {"episodes": len(returns), "steps": sum(lengths), "return_mean": float(np.mean(returns))}


def _earlier_set(folder: Path, append: bool) -> Any:
    if RunFolder.owns(folder):
        raise InputError(f"{folder} is among the files that a run consists of. Name another place.")
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return None
    if not (folder / _DATA / METADATA).is_file():
        raise InputError(f"{folder} exists, and is no Minari data set. Name a new folder.")
    if not append:
        raise InputError(f"{folder} holds a data set already. Name a new folder, or add to it with --append.")
    return open_minari(folder / _DATA / METADATA)


def _check_spaces(spaces: Spaces, earlier: Any) -> None:
    for padding in spaces.observation.paddings:
        if padding.kind != "text":
            raise InputError("Minari cannot store a Sequence or a Graph. Wrap the env to give arrays of fixed shapes.")
    own = spaces.own_observation.to_gymnasium(), spaces.action.to_gymnasium()
    if earlier and (theirs := (earlier.observation_space, earlier.action_space)) != own:
        raise InputError(f"The data set has the spaces {theirs}, but this env has {own}. Name a new folder.")


def _open_storage(minari: Any, staging: Path, folder: Path, spaces: Spaces, env: EnvSource) -> Any:
    """A copy is written, so that a recording that is cut short leaves nothing half done."""
    storages = minari.dataset.minari_storage.MinariStorage
    if (folder / _DATA).exists():
        return storages.read(shutil.copytree(folder / _DATA, staging))
    is_plain = not (env.config or env.wrappers or env.frame_stack > 1)
    env_spec = gymnasium.registry.get(env.named) if is_plain and isinstance(env.named, str) else None
    if env_spec and env.max_episode_steps:
        env_spec = replace(env_spec, max_episode_steps=env.max_episode_steps)
    observations, actions = spaces.own_observation.to_gymnasium(), spaces.action.to_gymnasium()
    storage = storages.new(staging, observations, actions, env_spec, jpeg_encoding=False)  # JPEG is lossy
    name = re.sub(r"[^-\w]", "-", folder.name)
    name += "" if re.search(r".-v\d+$", name) else "-v0"
    storage.update_metadata({"dataset_id": name, "minari_version": minari.__version__})
    return storage


def _episodes(rollouts: Iterable[Rollout]) -> Iterator[Tree]:
    """Each one's rows as it ends: one for every action, and then its last observation."""
    begun: dict[int, list[Tree]] = {}
    for rollout in rollouts:
        columns = {"reward": rollout.reward, "end": rollout.end} | unnest(obs=rollout.obs, action=rollout.action)
        start = 0
        for last in (~rollout.acted).nonzero()[0].tolist():
            slot, is_over = rollout.slot.item(last), rollout.end[last] != ONGOING
            begun.setdefault(slot, []).append(take(columns, np.arange(start, last + is_over)))
            if is_over and len((rows := concatenate(begun.pop(slot)))["end"]) > 1:
                yield rows
            start = last + 1


def _as_minari(rows: Tree, spaces: Spaces, codec: ActionCodec) -> dict[str, Any]:
    obs, space = section("obs", rows), spaces.own_observation
    actions = codec.forward({kind: torch.from_numpy(it[:-1]) for kind, it in section("action", rows).items()})
    by_path: dict[Any, Any] = {part.path: obs[key] for key, part in space.parts.items() if not space.padding_of(key)}
    for text in space.paddings:
        by_path[text.path] = [text.unpad({key: obs[key][row] for key in text.parts}) for row in range(len(rows["end"]))]
    return {
        "observations": nested(dict(sorted(by_path.items()))),
        "actions": spaces.action.nest({key: it.numpy() for key, it in actions.items()}),
        "rewards": rows["reward"][:-1],
        "terminations": rows["end"][1:] == TERMINATED,
        "truncations": rows["end"][1:] == TRUNCATED,
        "infos": {MASK: obs[MASK].astype(np.int8)} if MASK in obs else {},
    }
