"""A Gymnasium `VectorEnv`, stepped as one unit, in any autoreset mode."""

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from steadyrl.core.envs import METRICS, SUCCESS, Agent, EnvError
from steadyrl.core.errors import InputError, SettingError
from steadyrl.core.references import user_traceback
from steadyrl.core.spaces import MASK, SpaceSettings, given_mask
from steadyrl.core.tree import State, Tree
from steadyrl.envs.attributes import Tracker
from steadyrl.envs.batch import BatchEnvs
from steadyrl.envs.env_list import AGENT
from steadyrl.envs.layers import mask_method, wrapper_names
from steadyrl.envs.randomness import GlobalGenerators
from steadyrl.envs.statistics import SWITCH, load_statistics, read_statistics, running_statistics

_MOST_IDLE_STEPS = 100


class VectorEnvs(BatchEnvs):
    """Where single envs can be reset, they are, with their own seeds. Otherwise the env's autoreset stands in: in the
    same step, or in the next, which the agent sits out.
    """

    lockstep = True

    def __init__(self, env: VectorEnv, first: int, generators: GlobalGenerators, spaces: SpaceSettings) -> None:
        super().__init__(env.num_envs, spaces)
        self._env, self._first, self._generators = env, first, generators
        self._mode = AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self._seeds_each = isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv)
        # A wrapper with state of its own would take a partial reset for a whole one.
        self.resets_singly = self._mode is AutoresetMode.DISABLED or (self._seeds_each and env is env.unwrapped)
        # Without shared memory, an AsyncVectorEnv makes an autoreset that is due even after a reset.
        self._insists = self._mode is AutoresetMode.NEXT_STEP and not getattr(env.unwrapped, "shared_memory", True)
        self.resets_singly &= not self._insists
        self._ended = np.zeros(self.count, bool)  # in the latest step
        self._latest: tuple[Any, Any] = (None, None)  # its observations and masks
        self._has_statistics = bool(read_statistics(env))
        single = env.unwrapped.envs[0] if isinstance(env.unwrapped, SyncVectorEnv) else env
        self.wrappers = wrapper_names(env) + wrapper_names(single)
        self._mask_method: Callable[[], Any] | None = None
        self._tracker: Tracker | None = None  # only an evaluation's vector has a use for one
        self._has_mask: Any = None
        self._to_theirs: Callable[[np.ndarray], Any] = np.copy

    def reset(self, which: Sequence[int], seeds: Sequence[int]) -> None:
        if len(which):
            self._call("reset", self._reset, np.array(which), seeds)

    def step(self, which: Sequence[int], actions: Mapping[Agent, Tree]) -> None:
        """Envs that are left out are idle ones of an evaluation. They run on unseen."""
        self._call("step", self._step, np.arange(self.count) if len(which) == self.count else np.array(which), actions)

    def can_replay(self, env: int) -> bool:
        return False

    def statistics(self) -> State:
        return read_statistics(self._env) if self._has_statistics else {}

    def use_statistics(self, statistics: State, *, frozen: bool) -> None:
        load_statistics(self._env, statistics, frozen=frozen)
        if frozen and self._tracker is None:
            self._tracker = Tracker(self._env, [SWITCH, *running_statistics(self._env)])

    def start_over(self, env: int, seed: int) -> None:
        """For all the envs at once. They must be reset again afterwards."""
        if self._tracker:
            self._tracker.restore_as_built(self._tracker.since_first_reset())

    def unwrap(self, env: int) -> Any:
        return self._env.unwrapped

    def in_use(self) -> AbstractContextManager[None]:
        return self._generators

    def close(self) -> None:
        self._env.close()

    def _reset(self, rows: np.ndarray, seeds: Sequence[int]) -> None:
        if len(rows) == self.count:
            if self._insists:
                self._finish_autoresets()
            self._generators.seed(0, seeds[0])
            self._generators.enter(0)
            seed: Any = list(seeds) if self._seeds_each else seeds[0]
            if self._tracker:
                self._tracker.before_reset()
            observations, info = self._env.reset(seed=seed)
            if self._tracker:
                self._tracker.after_reset()
            self._ended[:] = False
            if not self.time_steps:
                spaces = self._env.single_observation_space, self._env.single_action_space
                method = mask_method(self._env) if given_mask(observations, info) is None else None
                self._add_agent(*spaces, has_masks=MASK in info or method is not None)
                self._mask_method = method if self.time_steps[AGENT].spaces.masked else None
                self._follow(next(iter(self.time_steps[AGENT].spaces.observation.parts.values())).pick(observations))
            self._keep(observations, info)
        elif self.resets_singly:
            self._reset_some(rows, dict(zip(rows.tolist(), seeds)))
        self._begin(rows)
        if self._mode is AutoresetMode.NEXT_STEP:
            self.time_steps[AGENT].due[rows] = ~self._ended[rows]
        self._show_latest(rows)

    def _finish_autoresets(self) -> None:
        for _ in range(_MOST_IDLE_STEPS):
            if not self._ended.any():
                return
            action = self.time_steps[AGENT].spaces.action
            self._ended = np.logical_or(*self._env.step(action.nest(action.zeros(self.count)))[2:4])
        raise SettingError("env", "is an AsyncVectorEnv that cannot be reset whole. Give it shared_memory=True.")

    def _keep(self, observations: Any, info: Mapping[str, Any]) -> None:
        info = {MASK: self._mask_method()} if self._mask_method else info
        self._latest, self._has_mask = (_to_numpy(observations), _to_numpy(info.get(MASK))), info.get(f"_{MASK}")

    def _show_latest(self, rows: np.ndarray) -> None:
        """Gymnasium fills the masks of envs that gave none with zeros."""
        groups = [(rows, self._latest)]
        if self._has_mask is not None and not (given := np.asarray(self._has_mask)[rows]).all():
            groups = [(rows[given], self._latest), (rows[~given], (self._latest[0], None))]
        for own, shown in groups:
            if len(own):
                self._show(own, *_select(shown, own))

    def _follow(self, shown: Any) -> None:
        """An env that shows torch tensors is given them, on the same device."""
        if hasattr(shown, "new_zeros"):
            self._to_theirs = lambda array: sys.modules["torch"].tensor(array, device=shown.device)
            self.device = str(shown.device) if shown.is_cuda else "cpu"

    def _reset_some(self, rows: np.ndarray, seeds: Mapping[int, int]) -> None:
        mask = np.zeros(self.count, bool)
        mask[rows], self._ended[rows] = True, False
        each = [seeds.get(env) for env in range(self.count)] if self._seeds_each else None
        observations, info = self._env.reset(seed=each, options={"reset_mask": self._to_theirs(mask)})  # type: ignore[arg-type]
        self._keep(observations, info)

    def _step(self, rows: np.ndarray, actions: Mapping[Agent, Tree]) -> None:
        time_step = self.time_steps[AGENT]
        if self._mode is AutoresetMode.DISABLED and self._ended.any():
            self._reset_some(self._ended.nonzero()[0], {})
        own = time_step.spaces.action.nest({key: self._to_theirs(array) for key, array in actions[AGENT].items()})
        *results, info = self._env.step(own)
        observations, rewards, terminated, truncated = _to_numpy(results)
        self._ended = np.logical_or(terminated, truncated).ravel()
        self._keep(observations, info)
        ended = rows[self._score(rows, *_select((rewards, terminated, truncated), rows))]
        self._show_latest(rows)
        if self._mode is AutoresetMode.SAME_STEP and len(ended):
            if "final_obs" not in info:
                raise ValueError("it resets in the same step, so info['final_obs'] must hold the last observations")
            self._show(ended, _select(_to_numpy(info["final_obs"]), ended), None)
            info = info.get("final_info", info)
        if len(ended):
            reported = {key: _to_numpy(it) for key, it in info.items() if str(key).lstrip("_") in (METRICS, SUCCESS)}
            for env in ended.tolist():
                time_step.info[env] = _info_of(reported, env)

    def _call(self, doing: str, function: Callable[..., None], *arguments: Any) -> None:
        try:
            for _ in self._generators.in_turn((0,)):
                function(*arguments)
        except InputError:
            raise
        except Exception as error:
            raise EnvError(self._first, doing, user_traceback(error)) from None


def _to_numpy(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _to_numpy(inner) for key, inner in value.items()}
    if isinstance(value, tuple | list):
        return tuple(_to_numpy(inner) for inner in value)
    return value.detach().cpu().numpy() if hasattr(value, "detach") else value


def _select(batch: Any, rows: np.ndarray) -> Any:
    if isinstance(batch, Mapping):
        return {key: _select(inner, rows) for key, inner in batch.items()}
    if isinstance(batch, tuple):
        return tuple(_select(inner, rows) for inner in batch)
    if isinstance(batch, np.ndarray) and batch.dtype == object:  # what Gymnasium could not stack, as tuples of masks
        return _stacked(_to_numpy(batch[rows].tolist()))
    return batch if batch is None or len(batch) == len(rows) else batch.take(rows, 0)


def _stacked(values: Sequence[Any]) -> Any:
    if isinstance(values[0], Mapping):
        return {key: _stacked([value[key] for value in values]) for key in values[0]}
    return tuple(map(_stacked, zip(*values))) if isinstance(values[0], tuple) else np.array(values)


def _info_of(info: Mapping[str, Any], env: int) -> dict[str, Any]:
    """Beside each key, Gymnasium puts one with a leading underscore that says which envs gave it."""
    return {
        key: _info_of(values, env) if isinstance(values, Mapping) else values[env] if _has_rows(values) else values
        for key, values in info.items()
        if not (str(key).startswith("_") and key[1:] in info) and (f"_{key}" not in info or info[f"_{key}"][env])
    }


def _has_rows(values: Any) -> bool:
    return isinstance(values, tuple) or getattr(values, "ndim", 0) > 0
