"""Runs RLlib's callbacks: those of episodes in a wrapper round each env, and the rest in the trainer.

Each env counts as an env runner of its own, so that no result depends on the workers. What a callback logs there is
sent to the trainer when the episode ends, where RLlib's own MetricsLogger reduces it.
"""

import importlib
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import gymnasium
import numpy as np

from steadyrl.core.envs import as_number, numbers_in
from steadyrl.core.tree import State, dotted, merged
from steadyrl.core.values import from_stored, to_stored
from steadyrl.rllib.attributes import changes_since, copies_of, restore
from steadyrl.rllib.episodes import RecordingEnv
from steadyrl.rllib.results import under_rllibs_names
from steadyrl.rllib.stand_ins import Algorithm, BaseEnv, Config, EnvRunner, EpisodeV2, MetricsLogger, RLModule

_FINISH = "_finish_rllib_episode"  # on the unwrapped env, which is what our callbacks get


@dataclass(frozen=True)
class Callbacks:
    """The user's, with what they need to know of the run. As a wrapper, it runs them beside an env."""

    classes: tuple[Callable[[], Any], ...]
    functions: tuple[tuple[str, Callable[..., Any]], ...]  # each with the name of its method
    config: Mapping[str, Any]
    is_new: bool
    num_envs: int
    sample_steps: int  # of one env
    keeps_samples: bool  # no checkpoint can hold them, so only for a callback that reads them
    agents: int
    window: int  # of episodes

    def __call__(self, env: Any, env_index: int) -> "_CallingEnv":
        return _CallingEnv(env, env_index, self)

    def call(self, objects: list[Any], method: str, **arguments: Any) -> None:
        own = [getattr(it, method) for it in objects]
        for function in (*own, *(it for name, it in self.functions if name == method)):
            function(**arguments)

    def for_trainer(self) -> type:
        """A class, so that each run has an object of its own."""
        return _Described("RLlibCallbacks", (_InTrainer,), {"source": self, "__qualname__": "<RLlibCallbacks>"})


class _Described(type):
    """A search tells converted configs apart by their text."""

    def __repr__(cls) -> str:
        return repr(vars(cls)["source"])


class _CallingEnv(RecordingEnv):
    """A sample is of whole episodes, as with RLlib's batch_mode complete_episodes."""

    def __init__(self, env: Any, index: int, source: Callbacks) -> None:
        super().__init__(env)
        self._objects = [make() for make in source.classes]
        self._call = partial(source.call, self._objects)
        self._is_new, self._sample_steps = source.is_new, source.sample_steps
        self._keeps_samples, self._sampled_steps = source.keeps_samples, 0
        self._samples: list[Any] = []
        self._log, vector = MetricsLogger(calls=[]), self._as_vector(env)
        config = Config(source.config, in_evaluation=index >= source.num_envs)
        runner = EnvRunner(config=config, metrics=self._log, env=vector, worker_index=index + 1)
        if source.is_new:
            self._call = partial(self._call, env_runner=runner, metrics_logger=self._log)
            self._call("on_environment_created", env=vector, env_context=config.get("env_config", {}))
            given = {"env": vector, "rl_module": RLModule()}
        else:
            given = {"worker": runner, "base_env": BaseEnv(envs=[env]), "policies": RLModule()}
        self._call_with_env = partial(self._call, env_index=0, **given)
        setattr(self.unwrapped, _FINISH, self.finish)

    def before_reset(self) -> None:
        self._log.calls, record = [], self.episode
        old = EpisodeV2(_record=record, custom_metrics={}, user_data={}, episode_id=int(record.id_[:15], 16))
        self._tell = partial(self._call_with_env, episode=record if self._is_new else old)
        self._tell("on_episode_created")

    def after_reset(self, obs: Any) -> Any:
        self._tell("on_episode_start")
        return obs

    def after_step(self, obs: Any) -> Any:
        self._tell("on_episode_step")
        return obs

    def finish(self) -> tuple[list[State], dict[str, Any] | None]:
        """Returns the calls of the logger, and the old stack's custom metrics."""
        if not self._is_new:
            self._tell("on_episode_end")
            return [], self._tell.keywords["episode"].custom_metrics
        self._tell("on_episode_end", prev_episode_chunks=[])
        self._samples += [self.episode] * self._keeps_samples
        self._sampled_steps += len(self.episode)
        if self._sampled_steps >= self._sample_steps:
            samples, self._samples, self._sampled_steps = self._samples, [], 0
            self._call("on_sample_end", samples=samples)
        return self._log.calls, None

    def _as_vector(self, env: Any) -> Any:
        if self.is_multi_agent:
            module = importlib.import_module("ray.rllib.env.vector.sync_vector_multi_agent_env")
            vector = module.SyncVectorMultiAgentEnv([lambda: env])
        else:
            vector = gymnasium.vector.SyncVectorEnv([lambda: env])
        vector.closed = True  # or it would close the env when it is collected
        return vector


class EpisodeEnd:
    """Only here is it known that an episode is over for whatever reason, and is not being re-simulated."""

    def on_episode_end(self, env: Any, episode: Any) -> dict[str, Any]:
        """An evaluation sends nothing, so it also gets the episode's mean of each number that is to be averaged."""
        calls, metrics = getattr(env, _FINISH)()
        averaged = defaultdict(list)
        for call in calls:
            if call["options"].get("reduce") in (None, "mean", "ema") and isinstance(call["value"], int | float):
                averaged[".".join(call["key"])].append(call["value"])
        if calls:
            episode.send({"rllib": calls})
        if metrics is not None:
            episode.send({"custom_metrics": (metrics := _lists_of_numbers(metrics))})
        return {name: sum(values) / len(values) for name, values in (averaged | (metrics or {})).items()}


def _lists_of_numbers(metrics: Mapping[str, Any]) -> dict[str, list[float]]:
    """On the old stack a metric may be a list, and one with a NaN is left out."""
    found = {name: list(map(as_number, np.ravel(value))) for name, value in dotted(metrics).items()}
    return {name: it for name, it in found.items() if it and None not in it and not np.isnan(it).any()}  # type: ignore


class _InTrainer:
    source: Callbacks

    def __init__(self) -> None:
        logger = importlib.import_module("ray.rllib.utils.metrics.metrics_logger").MetricsLogger
        self._loggers = {"root": logger(root=True), "env_runners": logger()}
        self._objects = [make() for make in self.source.classes]
        self._as_built = [copies_of(it) for it in self._objects]
        self._iteration = self._videos = 0
        self._earlier: list[State] = []  # the old stack's custom metrics, by episode
        self._latest: list[State] = []
        self._call("on_algorithm_init")

    def on_message(self, run: Any, message: Any) -> None:
        message = message if isinstance(message, dict) else {}
        self._latest += [message["custom_metrics"]] if "custom_metrics" in message else []
        for call in message.get("rllib", ()):
            if np.ndim(videos := call["value"]) in (4, 5):  # [video, frame, channel, height, width]
                for frames in np.reshape(videos, (-1, *np.shape(videos)[-4:])):
                    self._videos += 1
                    run.video(np.moveaxis(frames, 1, -1), "-".join([*call["key"], str(self._videos)]))
            else:
                self._loggers["env_runners"].log_value(tuple(call["key"]), call["value"], **call["options"])

    def on_report(self, run: Any, row: dict[str, Any]) -> dict[str, float]:
        self._iteration += 1
        self._loggers["root"].aggregate([self._loggers["env_runners"].reduce()], key="env_runners")
        logged = self._loggers["root"].compile()
        if not self.source.is_new:
            logged = merged(logged, {"env_runners": {"custom_metrics": self._custom_metrics()}})
        result = merged(self._result(row), logged)
        if "evaluation" in result:
            result["evaluation"]["env_runners"] |= self._of_evaluation(row["evaluation"])
        result |= {"training_iteration": self._iteration, "time_total_s": row["time"]["seconds"], "done": False}
        result["custom_metrics"] = dict(result["env_runners"].get("custom_metrics", {}))
        added = self._added("on_train_result", "result", result)
        if result["done"]:
            run.stop("it set done in the result")
        return _finite(logged.pop("env_runners", {})) | _finite(logged) | added

    def on_evaluation(self, run: Any, evaluation: dict[str, Any]) -> dict[str, float]:
        result = self._result(evaluation)
        result["env_runners"] |= self._of_evaluation(evaluation)
        return self._added("on_evaluate_end", "evaluation_metrics", result)

    def state_dict(self) -> State:
        loggers = {name: to_stored(_with_lists(it.get_state()), mid_run=True) for name, it in self._loggers.items()}
        objects = list(map(changes_since, self._as_built, self._objects))
        counts = {"iteration": self._iteration, "videos": self._videos}
        return {"loggers": loggers, "objects": objects, "episodes": [self._earlier, self._latest], **counts}

    def load_state_dict(self, state: State) -> None:
        self._iteration, self._videos = state["iteration"], state["videos"]
        self._earlier, self._latest = map(list, state["episodes"])
        for name, saved in state["loggers"].items():
            self._loggers[name].set_state(from_stored(saved))
        for own, changes in zip(self._objects, state["objects"]):
            restore(own, changes)
        self.source.call(self._objects, "on_checkpoint_loaded", algorithm=self._algorithm())

    def _custom_metrics(self) -> dict[str, Any]:
        """Over this iteration's episodes, and as many earlier ones as fill the window."""
        episodes = [*self._earlier, *self._latest][-max(self.source.window, len(self._latest)) :]
        self._earlier, self._latest = episodes[-self.source.window :], []
        values: dict[str, list[float]] = defaultdict(list)
        for episode in episodes:
            for name, own in episode.items():
                values[name] += own
        if self.source.config.get("keep_per_episode_custom_metrics"):
            return dict(values)
        reductions: dict[str, Any] = {"mean": np.mean, "min": min, "max": max}
        return {f"{name}_{how}": reduce(own) for name, own in values.items() for how, reduce in reductions.items()}

    def _of_evaluation(self, evaluation: dict[str, Any]) -> dict[str, Any]:
        means = evaluation["custom"]
        return means if self.source.is_new else {"custom_metrics": {f"{name}_mean": it for name, it in means.items()}}

    def _result(self, row: dict[str, Any]) -> dict[str, Any]:
        """Where no episode has ended yet, RLlib has NaN."""
        result: dict[str, Any] = {"env_runners": {}}
        for path, value in under_rllibs_names(row, self.source.agents).items():
            *parents, name = path.split(".")
            section = result
            for parent in parents:
                section = section.setdefault(parent, {})
            section[name] = np.nan if value is None else value
        return result

    def _added(self, method: str, name: str, result: dict[str, Any]) -> dict[str, float]:
        """The numbers that the callbacks write into the result."""
        before = dotted(result)
        self._call(method, **{name: result})
        written = {path: it for path, it in dotted(result).items() if it is not before.get(path) and path != "done"}
        return _finite(written)

    def _call(self, method: str, **arguments: Any) -> None:
        given = {"algorithm": self._algorithm(), "metrics_logger": self._loggers["root"]}
        self.source.call(self._objects, method, **given, **arguments)

    def _algorithm(self) -> Algorithm:
        counts = dict.fromkeys(("iteration", "training_iteration"), self._iteration)
        return Algorithm(config=Config(self.source.config), metrics=self._loggers["root"], **counts)


def _with_lists(state: Any) -> Any:
    """Percentiles and series over a window leave a deque in a logger's state."""
    if isinstance(state, dict):
        return {key: _with_lists(it) for key, it in state.items()}
    return list(state) if isinstance(state, deque) else state


def _finite(metrics: Mapping[str, Any]) -> dict[str, float]:
    """By their names under `custom`."""
    numbers = {name: it for name, it in numbers_in(metrics).items() if np.isfinite(it)}
    return {name.removeprefix("env_runners.").removeprefix("custom_metrics."): it for name, it in numbers.items()}
