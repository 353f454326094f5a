"""Films the first episodes of an evaluation, by playing them again in a process of their own."""

import math
from dataclasses import fields, replace
from pathlib import Path

from steadyrl.collect.env_group import EnvGroupSpec
from steadyrl.collect.env_pool import PRELOAD
from steadyrl.core.errors import RunError, SteadyError
from steadyrl.core.tree import State
from steadyrl.envs.filming import FilmedSource
from steadyrl.envs.source import EnvSource
from steadyrl.hooks.evaluation import EvaluationSettings, Evaluator, Match, PolicySnapshot, policies_of
from steadyrl.loop import Event, Hook, Run
from steadyrl.runs.folder import RunFolder
from steadyrl.runs.videos import ffmpeg
from steadyrl.workers import Pool, open_pool


class VideoRecorder:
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
        with open_pool("process", preload=PRELOAD) as pool:
            evaluator = self._evaluator(pool, path.absolute(), own.statistics)
            evaluator.set_match(match)
            evaluator.score(own._replace(statistics={}))  # its envs were made with them
        if not path.is_file() or path.stat().st_mtime_ns == earlier:
            raise RunError(f"{path} could not be written. Check that its folder is writable and has room.")

    def _evaluator(self, pool: Pool, path: Path | None, statistics: State) -> Evaluator:
        training, most = replace(self._training, statistics=statistics), self._settings.video_steps
        common = {field.name: getattr(training.source, field.name) for field in fields(EnvSource)}
        source = FilmedSource(**common, original=training.source, number=self._number, path=path)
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
