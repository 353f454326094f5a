"""Plays episodes with fixed seeds in envs of their own, so that training never feels it."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import Field

from steadyrl.collect.backend import Backend
from steadyrl.collect.stage import StageSpec
from steadyrl.core.envs import Agent
from steadyrl.core.errors import Damaged, SettingError, suggestion
from steadyrl.core.experience import Collection, Order
from steadyrl.core.settings import Settings
from steadyrl.core.spaces import Spaces
from steadyrl.core.streams import derive_seed
from steadyrl.core.tally import Tally
from steadyrl.core.tree import State, Tree, dotted
from steadyrl.loop import Hook, Row, Run
from steadyrl.runs.state import load_state, save_state
from steadyrl.workers import Pool

_TICKS_AN_ORDER = 512


class EvaluationSettings(Settings):
    """How a policy is scored, during training and by `steadyrl eval`."""

    every: int | None = Field(None, gt=0, description="Steps between evaluations; null is never.")
    episodes: int = Field(10, ge=1, le=1_000_000, description="Episodes in each.")
    env_config: dict[str, Any] = Field({}, description="Laid over env_config, for held-out data.")
    sample: bool = Field(False, description="Sample actions as in training, instead of taking the best.")
    seed: int = Field(0, ge=0, description="The same seed gives the same episodes, in every run.")
    max_episode_steps: int = Field(100_000, ge=1, description="For envs whose episodes have no limit otherwise.")
    best_by: str = Field("return_mean", description="The evaluation's metric by which the best policy is kept.")
    best_mode: Literal["max", "min"] = Field("max", description="Whether more or less of it is better.")


class Evaluator:
    def __init__(self, pool: Pool, workers: int, training: StageSpec, settings: EvaluationSettings) -> None:
        self._spec = replace(
            training,
            source=replace(training.source, config={**training.source.config, **settings.env_config}),
            seed=derive_seed(settings.seed, "evaluation"),
            num_envs=min(settings.episodes, training.num_envs),
            max_episode_steps=training.max_episode_steps or settings.max_episode_steps,
            first_number=training.num_envs,
            episodes=settings.episodes,
        )
        self.backend = Backend(pool, self._spec, workers)
        self.agents = self.backend.facts().agents
        self._used = False

    def check(self, trained: Mapping[Agent, Spaces]) -> None:
        for agent, spaces in self.agents.items():
            if not _fits(spaces, trained.get(agent)):
                problem = f"gives {agent} other spaces than those it was trained on. Keep their shapes the same."
                raise SettingError("evaluation.env_config", problem)

    def score(
        self,
        weights: dict[str, Tree],
        live: Mapping[str, Mapping[str, float]],
        lineups: list[dict[Agent, str]],
    ) -> dict[str, Any]:
        if self._used:
            self.backend.restart(0)
        self._used, width, episodes = True, self._spec.num_envs, self._spec.episodes or 0
        rows = {name: {key: np.full(width, it, np.float32) for key, it in own.items()} for name, own in live.items()}
        played, start = [], 0
        while len(played) < episodes:
            steps = range(start, start := start + width * _TICKS_AN_ORDER)
            self.backend.submit(Order(steps, weights, rows, lineups, {}))
            played += self.backend.take().episodes
        tally = Tally(episodes)
        tally.add(sorted(played, key=lambda episode: (episode.number, episode.env)))
        players = dict.fromkeys(player for lineup in lineups for player in lineup.values())
        return {"episodes": episodes, **tally.measure(), "policies": {name: tally.measure(name) for name in players}}


class Evaluation(Hook):
    """Rows show the latest evaluation, with the step at which it was made. The best policy is kept."""

    def __init__(
        self, evaluator: Evaluator, settings: EvaluationSettings, best_path: Path, policies: Callable[[Run], State]
    ) -> None:
        self._evaluator, self._settings, self._best_path, self._policies = evaluator, settings, best_path, policies
        self._latest: dict[str, Any] | None = None
        self._best = self._stored_best()

    def on_phase(self, run: Run, collection: Collection) -> None:
        if not run.reached(self._settings.every):
            return
        policies = self._policies(run)
        weights = {name: learner.weights.snapshot() for name, learner in run.learners.items()}
        live = {name: policy["live"] for name, policy in policies["policies"].items()}
        self._latest = {"steps": run.steps, **self._evaluator.score(weights, live, [run.lineup])}
        is_best = self._keep_if_best(run, dotted(self._latest), policies)
        message = f"Evaluation: return {self._latest['return_mean']:.5g} over {self._settings.episodes} episodes."
        run.emit("evaluation", message, evaluation=self._latest, best=is_best)

    def on_measure(self, run: Run, row: Row) -> None:
        row["evaluation"] = self._latest

    def state(self) -> State:
        return {"latest": self._latest}

    def restore(self, state: State) -> None:
        self._latest = state["latest"]

    def _keep_if_best(self, run: Run, metrics: dict[str, Any], policies: State) -> bool:
        by, mode = self._settings.best_by, self._settings.best_mode
        if (value := metrics.get(by)) is None:
            message = f"evaluation.best_by names {by}, which this evaluation did not report.{suggestion(by, metrics)}"
            run.emit("unknown_metric", message, warning=True)
            return False
        score = value if mode == "max" else -value
        if not score > self._best:
            return False
        save_state(self._best_path, policies | {"best": {"by": by, "mode": mode, "score": score}})
        self._best = score
        return True

    def _stored_best(self) -> float:
        """The kept policy holds its own score, so that a resume from an earlier checkpoint cannot lose it."""
        try:
            best = load_state(self._best_path)["best"] if self._best_path.exists() else None
        except Damaged:
            best = None
        comparable = best and (best["by"], best["mode"]) == (self._settings.best_by, self._settings.best_mode)
        return best["score"] if best and comparable else -np.inf


def _fits(spaces: Spaces, trained: Spaces | None) -> bool:
    """The bounds of observations may differ: no network depends on them."""
    if trained is None or (spaces.action, spaces.masked) != (trained.action, trained.masked):
        return False
    parts = (it.observation.parts for it in (spaces, trained))
    first, second = ({key: (part.shape, part.choices) for key, part in own.items()} for own in parts)
    return first == second
