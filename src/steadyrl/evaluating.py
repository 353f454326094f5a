"""`evaluate`: scores a saved policy. `film` and `show` let it be watched."""

import os
import re
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from steadyrl.collect.actors import NetworkActorSpec
from steadyrl.collect.env_group import EnvGroupSpec
from steadyrl.config.changes import by_path
from steadyrl.config.config import Config
from steadyrl.config.policy_mapping import PolicyMapping
from steadyrl.config.resolve import env_spec_of
from steadyrl.config.resuming import with_absolute_paths, with_code
from steadyrl.config.stored_code import check_code, code_in, with_names
from steadyrl.core.documents import Document
from steadyrl.core.errors import InputError, SettingError
from steadyrl.core.provenance import is_users
from steadyrl.core.references import holds, is_loadable
from steadyrl.core.schedules import ENV_CONFIG
from steadyrl.core.spaces import Spaces
from steadyrl.core.streams import derive_seed
from steadyrl.core.urls import Place, refuse_url
from steadyrl.core.validation import located
from steadyrl.data.settings import DataSettings
from steadyrl.data.stored import widened
from steadyrl.driver.assembly import pool_for
from steadyrl.driver.edited_code import edited_modules
from steadyrl.driver.imported_runs import as_run
from steadyrl.driver.matches import Matchmaker
from steadyrl.driver.saved_policies import Checkpoint, SavedPolicy, read_policies_state, read_policy
from steadyrl.hooks.evaluation import Evaluator, PolicySnapshot, VideoRecorder, curriculum_note, fits, non_finite_note
from steadyrl.hooks.settings import EvaluationSettings
from steadyrl.nets.weights import Weights
from steadyrl.runs.files import json_copy
from steadyrl.runs.folder import RunFolder
from steadyrl.runs.videos import check_video_name

_MAY_BE_OVERRIDDEN = (
    "env",
    "env_config",
    "wrappers",
    "spaces",
    "evaluation",
    "max_episode_steps",
    "num_envs",
    "resources",
    "policy_map",
    "scripted",
    "teams",
)
_ENDLESS = 1_000_000  # episodes
_PLAYED_WITH = ("env", "wrappers", "scripted", "policy_map", "callbacks")


def evaluate(
    run: str | os.PathLike[str],
    overrides: Mapping[str, Any] | None = None,
    *,
    episodes: int | None = None,
    checkpoint: Checkpoint = "last",
    against: str | int | os.PathLike[str] | None = None,
    policy: str | None = None,
    video: str | os.PathLike[str] | None = None,
    trust_code: bool = False,
) -> dict[str, Any]:
    """Scores a saved policy on new episodes, under the run's `evaluation` settings.

    ```python
    rl.evaluate("runs/lander", {"env_config.enable_wind": True}, episodes=100)["return_mean"]
    ```

    Args:
        run: A run's folder or URL.
        overrides: Settings by dotted path. They may also give code that the run cannot import.
        episodes: How many to play. The default is `evaluation.episodes`.
        checkpoint: `"last"`, `"best"` or a step.
        against: Who plays the other agents: `"random"`, a player's name, a checkpoint of this run, `RUN` or
            `RUN@CHECKPOINT`.
        policy: The only policy that is then scored.
        video: An MP4 file to write, of the first `evaluation.video_episodes` episodes.
        trust_code: Lets the code run that someone else's run or opponent holds.

    Returns:
        What `steadyrl eval --json` prints, with `return_mean` and the checkpoint's `steps`.
    """
    refuse_url(video, "A video")
    check_video_name(video)
    options: dict[str, Any] = {"episodes": episodes, "checkpoint": checkpoint, "against": against, "policy": policy}
    return score(run, overrides, video=video, trust_code=trust_code, **options)


def score(
    run: Place, overrides: Mapping[str, Any] | None, video: Place | None = None, **options: Any
) -> dict[str, Any]:
    with _playing(run, overrides, "episodes", **options) as evaluation:
        evaluator, snapshot = evaluation.evaluator, evaluation.snapshot
        if video is not None:
            VideoRecorder(evaluation.env, evaluation.settings).film(Path(video).expanduser(), evaluator.match, snapshot)
        scores = evaluator.score(snapshot)
    if note := non_finite_note(scores):
        warnings.warn(note, RuntimeWarning, stacklevel=3)
    return json_copy({"steps": evaluation.steps, **scores})


def film(run: Place, overrides: Mapping[str, Any] | None, **options: Any) -> bytes:
    """The first episodes of an evaluation, as the content of an MP4 file."""
    with _playing(run, overrides, "video_episodes", **options) as evaluation, tempfile.TemporaryDirectory() as folder:
        recorder, path = VideoRecorder(evaluation.env, evaluation.settings), Path(folder, "video.mp4")
        recorder.film(path, evaluation.evaluator.match, evaluation.snapshot)
        return path.read_bytes()


def show(run: Place, overrides: Mapping[str, Any] | None, title: str, **options: Any) -> None:
    """The same in a window. Without `episodes`, it goes on until that is closed."""
    with _playing(run, overrides, "video_episodes", **options) as evaluation:
        settings = evaluation.settings.model_copy(update={"video_episodes": options["episodes"] or _ENDLESS})
        VideoRecorder(evaluation.env, settings).show(title, evaluation.evaluator.match, evaluation.snapshot)


@contextmanager
def _playing(
    run: Place,
    overrides: Mapping[str, Any] | None,
    episodes_key: str,
    *,
    episodes: int | None,
    checkpoint: Checkpoint,
    against: str | int | os.PathLike[str] | None,
    policy: str | None,
    trust_code: bool,
    code: Mapping[str, Any] | None = None,
) -> Iterator["OpenEvaluation"]:
    """Opens an evaluation with the options of `evaluate`. `code` has the run's own Python objects."""
    named = {f"evaluation.{episodes_key}": episodes, "evaluation.policy": policy}
    asked = {**(overrides or {}), **{key: it for key, it in named.items() if it is not None}}
    with (
        as_run(run, asked) as own,
        open_evaluation(own, asked, checkpoint, trust_code, against=against, objects=code) as evaluation,
    ):
        yield evaluation


@dataclass(frozen=True)
class OpenEvaluation:
    evaluator: Evaluator
    snapshot: PolicySnapshot
    policies: dict[str, SavedPolicy]
    steps: int  # at which they were saved
    env: EnvGroupSpec
    settings: EvaluationSettings


@contextmanager
def open_evaluation(
    run: str | os.PathLike[str],
    overrides: Mapping[str, Any],
    checkpoint: Checkpoint,
    trust_code: bool,
    *,
    against: str | int | os.PathLike[str] | None = None,
    recording: int | None = None,
    objects: Mapping[str, Any] | None = None,
) -> Iterator[OpenEvaluation]:
    """A saved run's policies in its envs. With a `recording`'s number, rollouts are kept and the seeds are its own."""
    folder = RunFolder.open(run)
    asked = {key: with_absolute_paths(Path.cwd(), key, value) for key, value in by_path(overrides).items()}
    if (against := asked.get("evaluation.opponent") if against is None else against) is not None:
        is_checkpoint = re.fullmatch(r"last|best|[\d_,]+", str(against)) and not isinstance(against, os.PathLike)
        named = os.fspath(against) if isinstance(against, os.PathLike) else str(against)
        asked["evaluation.opponent"] = f"{folder.path}@{named}" if is_checkpoint else named
    code = {key: value for key, value in asked.items() if callable(value)}
    for key in asked.keys() - code.keys():
        if key.partition(".")[0] not in _MAY_BE_OVERRIDDEN:
            hint = "Did you mean evaluation.seed?" if key == "seed" else f"These do: {', '.join(_MAY_BE_OVERRIDDEN)}."
            raise InputError(f"{key} has no effect on an evaluation. {hint}")
    # What is asked for now wins over the run's held-out settings too.
    asked |= {f"evaluation.{key}": value for key, value in asked.items() if key.startswith("env_config.")}
    stored, code = with_code(folder.read_config().trusting(trust_code), objects or {}), {**(objects or {}), **code}
    # Callbacks may add metrics, but one that was a Python object is no reason to refuse.
    importable = [it for it in stored.data.get("callbacks", []) if not isinstance(it, str) or is_loadable(it)]
    stored = replace(stored, data=stored.data | {"callbacks": importable})
    document = stored.overridden({"resources.workers": 0} | asked, "the overrides")
    config = Config(_with_edited_files(document, asked))
    if edited := edited_modules(folder):
        message = f"The code of {', '.join(edited)} has changed since training. The evaluation uses it as it is now."
        warnings.warn(message, RuntimeWarning, stacklevel=7)
    state = read_policies_state(folder.path, checkpoint, trust_code=trust_code)
    saved = {name: read_policy(state, name, code) for name in state["policies"]}
    settings, resources = config._evaluation_from(Path.cwd()), config.resources
    if recording is not None:  # a policy that learns from the data must not be scored on the same episodes
        settings = settings.model_copy(update={"seed": derive_seed(settings.seed, "record", recording)})

    changed = [path for change in config.changes for path in change.set if path.startswith(ENV_CONFIG)]
    if note := curriculum_note([*config._env_schedules, *(it.removeprefix(ENV_CONFIG) for it in changed)], settings):
        warnings.warn(note, RuntimeWarning, stacklevel=7)

    with pool_for(resources) as pool, located(config._document):
        evaluator = Evaluator(pool, resources.workers, env_spec_of(config), settings)
        policy_mapping = PolicyMapping.of(config._settings, config._players, saved, evaluator.agents)
        trained = {
            agent: it.policy_spec.spaces for name, it in saved.items() for agent in policy_mapping.agents_of(name)
        }
        if stored.data.get("env") is None and config.data:
            trained = {agent: _in_env(it, evaluator.agents[agent], config.data) for agent, it in trained.items()}
        evaluator.check(evaluator.agents | trained)
        actor_specs = {
            name: NetworkActorSpec(
                policy_mapping.agents_of(name),
                own.policy_spec,
                list(own.live),
                compiled=bool(config.numerics.compile),
                learns=recording is not None,
                greedy=not settings.sample,
                reproducible=config.numerics.reproducible,
            )
            for name, own in saved.items()
        }
        matchmaker = Matchmaker(settings, policy_mapping, saved, bool(config.numerics.compile), code, trust_code)
        evaluator.set_match(matchmaker.match(policy_mapping.script_actor_specs() | actor_specs))
        weights = {name: Weights(own.actor().algorithm).snapshot() for name, own in saved.items()}
        live = {name: own.live for name, own in saved.items()}
        snapshot = PolicySnapshot(weights, live, next(iter(saved.values())).statistics)
        yield OpenEvaluation(evaluator, snapshot, saved, state["steps"], env_spec_of(config), settings)


def _in_env(trained: Spaces, env: Spaces, data: DataSettings) -> Spaces:
    """Of a policy that was trained with no env. It goes on acting in the data's units."""
    if not fits(env, spaces := trained if data.action_bounds else widened(trained, env)):
        theirs, ours = (f"{it.action} for {it.observation}" + " with masks" * it.masked for it in (env, trained))
        remedy = "Train with this env named, so that the data is read in its spaces."
        raise SettingError("env", f"takes {theirs}, but the policy learned {ours} from the data alone. {remedy}")
    return spaces


def _with_edited_files(document: Document, asked: Mapping[str, Any]) -> Document:
    """Episodes are played with the user's files as they are now, as they would be with an edited package."""
    check_code(document)
    played_with = {key: document.data[key] for key in _PLAYED_WITH if key in document.data}
    edited = {}
    for code in code_in(played_with, document.folder):
        file, colon, name = code.name.rpartition(":") if ".py:" in code.name else (code.name, "", "")
        if not code.files or (original := code.original) is None or holds(original.parent, code.files):
            continue
        copy = f"{document.folder / file}{colon}{name}"
        if is_users(original, outside=document.folder / "code") and original.name == Path(file).name:
            edited[code.name] = f"{original}{colon}{name}"
            note = f"The evaluation uses it as it is now. For the run's own copy, give {code.key}={copy}"
        elif original.is_file():
            note = f"The evaluation uses the run's own copy. For the new one, give {code.key}={original}{colon}{name}"
        else:
            continue
        if code.key.partition(".")[0] in asked or code.key in asked:
            edited.pop(code.name, None)
        else:
            warnings.warn(f"{original}, or a file that it imports, has changed. {note}", RuntimeWarning, stacklevel=8)
    renamed = {key: with_names(value, lambda name: edited.get(name, name)) for key, value in played_with.items()}
    return replace(document, data=document.data | renamed, trusted=True)
