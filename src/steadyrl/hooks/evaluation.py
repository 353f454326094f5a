"""Plays episodes with fixed seeds in envs of their own, so that training never feels it."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from steadyrl.collect.actors import ActorSpec, PolicyAssignment
from steadyrl.collect.env_group import EnvGroupSpec
from steadyrl.collect.env_pool import PRELOAD, EnvPool
from steadyrl.collect.episode_stats import EpisodeStats
from steadyrl.core.envs import Agent
from steadyrl.core.errors import Damaged, RunError, SettingError, SteadyError, suggestion
from steadyrl.core.experience import CollectRequest, CollectResult, Episode
from steadyrl.core.spaces import Spaces
from steadyrl.core.streams import derive_seed
from steadyrl.core.tree import State, Tree, dotted
from steadyrl.envs.filming import FilmedSource
from steadyrl.envs.source import EnvSource
from steadyrl.hooks.settings import EvaluationSettings
from steadyrl.loop import Event, Hook, Row, Run
from steadyrl.runs.folder import RunFolder
from steadyrl.runs.state import load_state, save_state
from steadyrl.runs.videos import Screen, VideoWriter, Window, WindowClosed, ffmpeg
from steadyrl.workers import Pool, open_pool

_TICKS_PER_REQUEST = 512
_NON_FINITE = "The env gave a NaN or an infinity as a reward: look in it for a division by zero or an overflow."
OPPONENT, _SCORED = "(opponent)", "scored"  # the first starts the names of the opponent's players


@dataclass(frozen=True)
class Match:
    """Who plays in an evaluation. `weights` and `live` are those of the players that were loaded for it."""

    actor_specs: dict[str, ActorSpec]
    assignments: list[PolicyAssignment]
    weights: dict[str, Tree] = field(default_factory=dict)
    live: dict[str, Mapping[str, float]] = field(default_factory=dict)
    copies: dict[str, str] = field(default_factory=dict)  # players that take the weights of one of the run's policies


class PolicySnapshot(NamedTuple):
    """A run's own policies, by name."""

    weights: dict[str, Tree]
    live: Mapping[str, Mapping[str, float]]  # the acting settings of the least exploring env
    statistics: State  # of the env's normalising wrappers


def policies_of(run: Run) -> PolicySnapshot:
    weights = {name: learner.weights.snapshot() for name, learner in run.learners.items()}
    live = {name: {key: float(it[-1]) for key, it in run.acting_settings(name, run.steps).items()} for name in weights}
    return PolicySnapshot(weights, live, run.source.statistics)


class Evaluator:
    def __init__(self, pool: Pool, workers: int, training: EnvGroupSpec, settings: EvaluationSettings) -> None:
        rounds = math.ceil(settings.episodes / training.num_envs)  # each env plays as many, so that none waits long
        self._spec = replace(
            training,
            source=replace(training.source, config={**training.source.config, **settings.env_config}),
            seed=derive_seed(settings.seed, "evaluation"),
            num_envs=math.ceil(settings.episodes / rounds),
            max_episode_steps=training.max_episode_steps or settings.max_episode_steps,
            first_number=training.num_envs,
            episodes=settings.episodes,
            policy_map=None if settings.opponent else training.policy_map,
        )
        self.env_pool = EnvPool(pool, self._spec, workers)
        self.agents = self.env_pool.env_info().agents
        self._used = False
        self.events: list[dict[str, Any]] = []  # the faults of the latest `score`

    def check(self, trained: Mapping[Agent, Spaces]) -> None:
        for agent, spaces in self.agents.items():
            if not fits(spaces, trained.get(agent)):
                problem = f"gives {agent} other spaces than those it was trained on. Keep their shapes the same."
                raise SettingError("evaluation.env_config", problem)

    def set_match(self, match: Match) -> None:
        self.match = match
        self.env_pool.set_actors(match.actor_specs)

    def play(self, own: PolicySnapshot) -> Iterator[CollectResult]:
        weights, live, statistics = own
        match = self.match
        weights = weights | match.weights | {copy: weights[name] for copy, name in match.copies.items()}
        live = {**live, **match.live, **{copy: live[name] for copy, name in match.copies.items()}}
        self.events = []
        if statistics:
            self.env_pool.use_statistics(statistics)
        if self._used or statistics:
            self.env_pool.restart(0)
        self._used, width, start = True, self.env_pool.spec.num_envs, 0
        rows = {name: {key: np.full(width, it, np.float32) for key, it in own.items()} for name, own in live.items()}
        while not start or not self.env_pool.idle:
            steps = range(start, start := start + width * _TICKS_PER_REQUEST)
            self.env_pool.submit(CollectRequest(steps, weights, rows, match.assignments, {}))
            result = self.env_pool.take()
            self.events += result.events
            yield result

    def score(self, own: PolicySnapshot) -> dict[str, Any]:
        width, episodes = self.env_pool.spec.num_envs, self._spec.episodes or 0
        played = [it for result in self.play(own) for it in result.episodes if it.number * width + it.env < episodes]
        if not played:
            raise RunError(f"No episode of the evaluation could be finished. {self.events[-1]['message']}")
        played.sort(key=lambda episode: (episode.number, episode.env))
        finite = [episode for episode in played if math.isfinite(sum(episode.returns.values()))]
        if not finite:
            raise RunError(f"No episode of the evaluation can be scored. {_NON_FINITE}")
        left_out = {"non_finite_episodes": len(played) - len(finite)} if len(finite) < len(played) else {}
        return _scores(finite, self.match.assignments, list(own.weights)) | left_out


class Evaluation(Hook):
    """Rows show the latest evaluation, with the step at which it was made. The best policy is kept."""

    key = "Evaluation"

    def __init__(
        self, evaluator: Evaluator, settings: EvaluationSettings, best_path: Path, policies: Callable[[Run], State]
    ) -> None:
        self._evaluator, self._settings, self._best_path, self._policies = evaluator, settings, best_path, policies
        self._latest: dict[str, Any] | None = None
        self._best, self._warned = -math.inf, False
        self._evaluated: State | None = None  # the policies, until their evaluation has been judged

    def on_start(self, run: Run) -> None:
        self._best = (_stored_best(self._best_path) or {}).get("best", {}).get("score", -math.inf)

    def on_iteration(self, run: Run) -> None:
        self.due_steps = run.next_multiple(self._settings.every)
        if not run.reached(self._settings.every) or not self._is_promising(run):
            return
        if not self._warned and (note := curriculum_note(run.schedules.env_settings_at(run.steps), self._settings)):
            self._warned = True
            run.emit("evaluation_level", note, warning=True)
        policies = self._policies(run)
        try:
            self._latest = {"steps": run.steps, **self._evaluator.score(policies_of(run))}
        except SteadyError as error:
            run.emit("evaluation_failed", f"The evaluation failed, and training goes on. {error}", warning=True)
            return
        finally:
            for event in self._evaluator.events + self._evaluator.env_pool.take_events():
                if not event.get("exact", True):  # what an evaluation loses is not training's
                    event |= {"exact": True, "warning": True}
                run.emit(**event)
        if note := non_finite_note(self._latest):
            run.emit("evaluation_non_finite", f"{note} This policy cannot be the best.", warning=True)
        message = f"Evaluation: return {self._latest['return_mean']:.5g} over {self._latest['episodes']} episodes."
        if (succeeded := self._latest.get("success_rate")) is not None:
            message += f" Succeeded in {succeeded:.1%}."
        if (won := self._latest.get("win_rate")) is not None:
            message += f" Won {won:.1%} and lost {self._latest['loss_rate']:.1%}."
        self._evaluated = None if note else policies
        run.emit("evaluation", message, evaluation=self._latest, best=False)

    def on_event(self, run: Run, event: Event) -> None:
        """By now the callbacks have added their metrics."""
        if event["kind"] == "evaluation" and (policies := self._evaluated):
            self._evaluated = None
            event["best"] = self._keep_if_best(run, dotted(event["evaluation"]), policies)

    def on_measure(self, run: Run, row: Row) -> None:
        row["evaluation"] = self._latest

    def state(self) -> State:
        return {"latest": self._latest}

    def restore(self, state: State) -> None:
        self._latest = state["latest"]

    def _is_promising(self, run: Run) -> bool:
        if (least := self._settings.from_return) is None:
            return True
        return (now := run.episode_stats.measure()["return_mean"]) is not None and now >= least

    def _keep_if_best(self, run: Run, metrics: dict[str, Any], policies: State) -> bool:
        by, mode = self._settings.best_by, self._settings.best_mode
        if (value := metrics.get(by)) is None:
            message = f"evaluation.best_by names {by}, which this evaluation did not report.{suggestion(by, metrics)}"
            run.emit("unknown_metric", message, warning=True)
            return False
        score = value if mode == "max" else -value
        if not score > self._best:
            return False
        if self._best == -math.inf and (earlier := _stored_best(self._best_path)):
            kept = RunFolder(self._best_path.parent).set_aside(self._best_path, earlier["steps"])
            run.emit("policy_kept", f"The best policy of the earlier evaluation is kept as {kept.name}/.")
        # The policy holds its own score, so that a resume from an earlier checkpoint cannot lose it.
        save_state(self._best_path, policies | {"best": {"score": score}})
        self._best = score
        return True


def forget_best_score(path: Path) -> None:
    """For when later scores cannot be compared with it. The policy stays the best until the next evaluation."""
    if best := _stored_best(path):
        save_state(path, best | {"best": {}})


def _stored_best(path: Path) -> State | None:
    try:
        return load_state(path)
    except Damaged:
        return None


def non_finite_note(scores: Mapping[str, Any]) -> str | None:
    if not (count := scores.get("non_finite_episodes")):
        return None
    return f"The evaluation leaves out {count} of {count + scores['episodes']} episodes. {_NON_FINITE}"


def curriculum_note(changing: Iterable[str], settings: EvaluationSettings) -> str | None:
    """Scores must be comparable, so evaluations stay at one level, which the user should choose."""
    keys = sorted(set(changing) - settings.env_config.keys())
    if not keys:
        return None
    names = ", ".join(f"env_config.{key}" for key in keys)
    return f"{names} changes in training, but is evaluated at its first value. Set evaluation.env_config.{keys[0]}."


def _scores(played: list[Episode], assignments: list[PolicyAssignment], policies: list[str]) -> dict[str, Any]:
    """Against an opponent, the figures at the top are those of the side that is scored."""
    episode_stats, by_side = EpisodeStats(len(played)), EpisodeStats(len(played))
    episode_stats.add(played)
    for episode in played:
        sides = {agent: OPPONENT if it.startswith(OPPONENT) else _SCORED for agent, it in episode.players.items()}
        by_side.add([episode._replace(players=sides)])
    scores: dict[str, Any] = {"episodes": len(played), **by_side.measure(_SCORED), "policies": {}}
    players = dict.fromkeys(name for assignment in assignments for name in assignment.values())
    for name in (name for name in players if not name.startswith(OPPONENT)):
        scores.setdefault("policies" if name in policies else "scripted", {})[name] = episode_stats.measure(name)
    return scores


def fits(spaces: Spaces, trained: Spaces | None) -> bool:
    """The bounds of observations may differ: no network depends on them."""
    if trained is None or (spaces.action, spaces.masked) != (trained.action, trained.masked):
        return False
    parts = (it.observation.parts for it in (spaces, trained))
    first, second = ({key: (part.shape, part.choices) for key, part in own.items()} for own in parts)
    return first == second


class VideoRecorder:
    """Films the first episodes of an evaluation, by playing them again in a process of their own."""

    def __init__(self, training: EnvGroupSpec, settings: EvaluationSettings) -> None:
        self._training = training
        self._settings = settings.model_copy(update={"episodes": settings.video_episodes})
        self._number = training.num_envs + min(settings.episodes, training.num_envs)  # after the evaluation's envs

    def check(self) -> None:
        """Refuses an env that cannot be filmed."""
        ffmpeg()
        with open_pool("process", preload=PRELOAD) as pool:
            self._evaluator(pool, None, {})

    def film(self, path: Path, match: Match, own: PolicySnapshot) -> None:
        ffmpeg()
        earlier = path.stat().st_mtime_ns if path.exists() else None
        self._play(partial(VideoWriter, path.absolute()), match, own)
        if not path.is_file() or path.stat().st_mtime_ns == earlier:
            raise RunError(f"{path} could not be written. Check that its folder is writable and has room.")

    def show(self, title: str, match: Match, own: PolicySnapshot) -> None:
        """In a window, which the user may close early."""
        with suppress(WindowClosed):
            self._play(partial(Window, title), match, own, needs_display=True)

    def _play(
        self, screen: Callable[[float], Screen], match: Match, own: PolicySnapshot, needs_display: bool = False
    ) -> None:
        with open_pool("process", preload=PRELOAD) as pool:
            evaluator = self._evaluator(pool, screen, own.statistics, needs_display)
            evaluator.set_match(match)
            try:
                evaluator.score(own._replace(statistics={}))  # its envs were made with them
            except KeyboardInterrupt:
                pool.kill()  # or it would play on to the end of its request
                raise

    def _evaluator(
        self, pool: Pool, screen: Callable[[float], Screen] | None, statistics: State, needs_display: bool = False
    ) -> Evaluator:
        training, most = replace(self._training, statistics=statistics), self._settings.video_steps
        common = {field.name: getattr(training.source, field.name) for field in fields(EnvSource)}
        source = FilmedSource(
            **common, original=training.source, number=self._number, screen=screen, needs_display=needs_display
        )
        limit = min(training.max_episode_steps or most, most)
        return Evaluator(pool, 1, replace(training, source=source, num_envs=1, max_episode_steps=limit), self._settings)


class Videos(Hook):
    due_steps = math.inf

    def __init__(self, recorder: VideoRecorder, match: Match, folder: RunFolder) -> None:
        self._recorder, self._match, self._folder = recorder, match, folder

    def on_event(self, run: Run, event: Event) -> None:
        if event["kind"] == "evaluation":
            run.make_due(self)

    def on_iteration(self, run: Run) -> None:
        self.due_steps = math.inf
        file = f"videos/step-{run.steps:010d}.mp4"
        try:
            self._recorder.film(self._folder.path / file, self._match, policies_of(run))
        except (SteadyError, OSError) as error:
            run.emit("video_failed", f"No video was made, and training goes on. {error}", warning=True)
        else:
            run.emit("video", f"Recorded {file}.", file=file)
