"""A tensor env behind the `Envs` interface: eagerly, a step at a time, as evaluations and videos play it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from steadyrl.collect.tensor_functions import TensorFunctions
from steadyrl.collect.tensor_purity import Purity
from steadyrl.core.envs import METRICS, SUCCESS, Agent
from steadyrl.core.errors import SettingError
from steadyrl.core.generators import generators_seeded
from steadyrl.core.tensor_env import TensorEnv
from steadyrl.core.tree import Tree, section, take, under
from steadyrl.envs.batch import BatchEnvs
from steadyrl.envs.env_list import AGENT
from steadyrl.envs.layers import close_env
from steadyrl.envs.source import EnvSource
from steadyrl.nets.program import Tensors
from steadyrl.nets.torch_settings import torch_settings

_TILE = 64


class TensorEnvs(BatchEnvs):
    def __init__(self, source: EnvSource, numbers: range) -> None:
        super().__init__(len(numbers), source.spaces)
        with generators_seeded(0):  # one object serves all of a worker's rows, so every worker's must be alike
            env: TensorEnv = source.make(0)
        self._env, self._numbers, self.device = env, np.array(numbers), str(env.device)
        if self.device.startswith("cuda") and not torch.cuda.is_available():
            raise SettingError("env", f"has the device {self.device}, but PyTorch finds no GPU. Make it cpu.")
        self.metadata = getattr(env, "metadata", None)
        limit = source.max_episode_steps or env.max_episode_steps
        if limit is not None and not (isinstance(limit, int | np.integer) and limit > 0):
            raise SettingError("env", f"has a max_episode_steps of {limit!r}. Give it a whole number above 0, or None.")
        self._add_agent(env.observation_space, env.action_space, has_masks=False)
        self._time_step = self.time_steps[AGENT]
        self.functions = TensorFunctions(env, self._time_step.spaces, limit)
        self._purity, self._has_rendered = Purity(self.functions), False
        with torch_settings(self.device), torch.no_grad():
            self._purity.try_out()
            example = _on_host(self.functions.reset(torch.arange(_TILE, device=self.device)))
        self._point = take(example, np.zeros(self.count, np.int64)) | under("obs", self._time_step.obs)
        self.state = {path: array for path, array in self._point.items() if not path.startswith("obs/")}
        source.watch(self, "_keep")

    def reset(self, which: Sequence[int], seeds: Sequence[int]) -> None:
        self._begin(rows := np.array(which, np.int64))
        self._point["seed"][rows] = seeds
        for envs, places, padded in tiles(self._numbers, rows, _TILE):
            self._keep(envs, places, self.functions.reset(self._tensors(self._point, padded)["seed"]))

    def step(self, which: Sequence[int], actions: Mapping[Agent, Tree]) -> None:
        for envs, places, padded in tiles(self._numbers, np.array(which, np.int64), _TILE):
            point, results = self.functions.step(*(self._tensors(it, padded) for it in (self._point, actions[AGENT])))
            outcome, time_step = take(_on_host(results), places), self._time_step
            time_step.reward[envs], time_step.end[envs] = outcome["reward"], outcome["end"]
            time_step.due[envs] = outcome["end"] == 0
            for row in outcome["end"].nonzero()[0].tolist():
                time_step.info[envs[row]] = info_of(section("info", outcome), row)
            self._keep(envs, places, point)

    def render(self) -> np.ndarray:
        if type(self._env).render is TensorEnv.render:
            raise SettingError("evaluation.video", "needs frames. Give the env a render(self, state) that returns one.")
        self._has_rendered = True  # it may keep its canvas
        first = {path: torch.tensor(array[0], device=self.device) for path, array in self.state.items()}
        frame = self._env.render(self.functions.state_of(first))
        return frame.cpu().numpy() if isinstance(frame, torch.Tensor) else frame

    def can_replay(self, env: int) -> bool:
        return True

    def unwrap(self, env: int) -> Any:
        return self._env

    @contextmanager
    def in_use(self) -> Iterator[None]:
        if not self._has_rendered:
            self._purity.look()
        with torch_settings(self.device), torch.no_grad():
            yield

    def close(self) -> None:
        close_env(self._env)

    def _tensors(self, tree: Tree, rows: np.ndarray) -> Tensors:
        return {path: torch.tensor(array, device=self.device) for path, array in take(tree, rows).items()}

    def _keep(self, envs: np.ndarray, places: np.ndarray, point: Tensors) -> None:
        arrays = take(_on_host(point), places)
        self.functions.check_values(section("obs", arrays))
        for path, array in arrays.items():
            self._point[path][envs] = array


def tiles(numbers: np.ndarray, envs: np.ndarray, size: int) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Each one's envs, their rows, and the env of every row. Padding repeats an env, so its state is a real one."""
    tile, place = np.divmod(numbers[envs], size)
    for own in (tile == it for it in np.unique(tile)):
        padded = np.full(size, envs[own][0])
        padded[place[own]] = envs[own]
        yield envs[own], place[own], padded


def info_of(columns: Tree, row: int) -> dict[str, Any]:
    """As a Gymnasium env gives it, from the numbers by their dotted paths."""
    info: dict[str, Any] = {}
    for path, column in columns.items():
        own = info if path == SUCCESS else info.setdefault(METRICS, {})
        own[path.removeprefix(f"{METRICS}.")] = column.item(row)
    return info


def _on_host(tensors: Tensors) -> Tree:
    return {path: tensor.numpy(force=True) for path, tensor in tensors.items()}
