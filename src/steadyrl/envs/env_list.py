"""Python envs, called one after another. A subclass speaks the API of one kind: Gymnasium's is here."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import cached_property
from typing import Any, NoReturn

import numpy as np

from steadyrl.core.envs import ONGOING, TERMINATED, TRUNCATED, Agent, EnvError, Envs, TimeStep
from steadyrl.core.errors import InputError
from steadyrl.core.references import parameters_of, user_traceback
from steadyrl.core.spaces import MASK, Misfit, Spaces, SpaceSettings, given_mask
from steadyrl.core.state_codec import Unsaveable
from steadyrl.core.tree import State, Tree
from steadyrl.core.values import to_stored
from steadyrl.envs.attributes import Tracker, is_direct
from steadyrl.envs.copies import is_incidental
from steadyrl.envs.goals import goal_layers
from steadyrl.envs.layers import (
    close_env,
    end_children,
    layers_of,
    mask_method,
    missing_mask,
    offering,
    unexpected_mask,
    wrapper_names,
)
from steadyrl.envs.randomness import GlobalGenerators
from steadyrl.envs.statistics import SWITCH, load_statistics, read_statistics, running_statistics

AGENT = "agent"


class EnvList(Envs):
    def __init__(
        self,
        envs: list[Any],
        first: int,
        generators: GlobalGenerators,
        config: Mapping[str, Any],
        make: Callable[[int], Any],
        spaces: SpaceSettings,
    ) -> None:
        self._space_settings, self._checks_masks = spaces, spaces.action_mask == "auto"
        self._gave_masks: set[int] = set()  # by the id of an agent's `due`. Of several agents, some may never have one
        self.count, self._make, self._first_config = len(envs), make, config
        self._envs, self._first, self._generators = envs, first, generators
        self._configs = [dict(config) for _ in envs]
        self._with_state = [_saving_itself(env) for env in envs]
        self._trackers = [Tracker(env) for env in envs]
        self._has_statistics = bool(read_statistics(envs[0]))
        self._frozen_statistics: State | None = None
        self.time_steps, self.state = {}, {}
        self.configurable = (layer := offering(envs[0], "reconfigure")) is not None
        taken = parameters_of(layer.reconfigure) if self.configurable else {}
        self.settable = None if any(it.kind is it.VAR_KEYWORD for it in taken.values()) else list(taken)
        self.wrappers = wrapper_names(envs[0])
        self.rebuildable = all(it is None for it in self._with_state)  # one with a state may keep it across resets

    def reset(self, which: Sequence[int], seeds: Sequence[int]) -> None:
        for env, seed in zip(which, seeds):
            self._generators.seed(env, seed)
            self._clear(env)
            if (tracker := self._trackers[env]).is_needed:
                tracker.before_reset()
            self._call("reset", env, self._reset, seed)
            if tracker.is_needed:
                tracker.after_reset()

    def configure(self, env: int, settings: Mapping[str, Any]) -> None:
        config = self._configs[env]
        changed = {
            key: it for key, it in settings.items() if key not in config or to_stored(config[key]) != to_stored(it)
        }
        if changed:
            self._call("reconfigure", env, lambda _: offering(self._envs[env], "reconfigure").reconfigure(**changed))
            config |= changed

    def get_state(self, env: int) -> Any:
        if self._with_state[env] is None:
            return None
        try:
            own = _copied(self._call("get_state", env, lambda _: _own_state(self._with_state[env])))
        except Unsaveable:  # it serves some purpose of the env's own, such as a tree search
            self._with_state[env] = None
            return None
        elapsed = [limit._elapsed_steps for limit in _time_limits(self._envs[env])]
        state = {"env": own, "elapsed": elapsed, "generators": self._generators.state(env)}
        tracker = self._trackers[env]
        return state | {"wrappers": tracker.outside(self._with_state[env])} if tracker.is_needed else state

    def set_state(self, env: int, state: Any) -> None:
        if "wrappers" in state:
            self.set_attributes(env, state["wrappers"])
        self._call("set_state", env, lambda _: self._with_state[env].set_state(_copied(state["env"])))
        for limit, elapsed in zip(_time_limits(self._envs[env]), state["elapsed"]):
            limit._elapsed_steps = elapsed
        self._generators.restore(env, state["generators"])

    def attributes(self, env: int) -> Any:
        return self._trackers[env].latest

    def set_attributes(self, env: int, saved: State) -> None:
        self._call("reset", env, lambda _: self._trackers[env].restore(saved))

    def differences(self, env: int, saved: State) -> dict[str, bool]:
        tracker = self._trackers[env]
        found = {path: not is_incidental(value) for path, value in tracker.differences(saved).items()}
        return {tracker.named(path): it for path, it in (found | dict.fromkeys(saved["unsaved"], True)).items()}

    def start_over(self, env: int, seed: int) -> None:
        """It puts the attributes back where it can, since a new env may take long to build."""
        tracker = self._trackers[env]
        if changed := tracker.since_first_reset():
            tracker.restore_as_built(tracker.rebindable(changed))
            self.reset([env], [seed])
            changed = tracker.since_first_reset()
            changed = {path: it for path, it in changed.items() if not (is_direct(path) and is_incidental(it))}
        if any(map(tracker.is_its_own, changed)) or (tracker.latest and tracker.latest.unsaved):
            self.rebuild(env)
            self.reset([env], [seed])

    def statistics(self) -> State:
        return read_statistics(self._envs[0]) if self._has_statistics else {}

    def use_statistics(self, statistics: State, *, frozen: bool) -> None:
        if not self._has_statistics:
            return
        was_frozen, self._frozen_statistics = self._frozen_statistics is not None, statistics if frozen else None
        for env, own in enumerate(self._envs):
            load_statistics(own, statistics, frozen=frozen)
            if frozen and not was_frozen:
                self._trackers[env] = Tracker(own, [SWITCH, *running_statistics(own)])

    def rebuild(self, env: int) -> None:
        with suppress(Exception):  # it has failed already
            self._close(env)
        self._envs[env] = None  # so that it is not closed twice if making fails
        self._envs[env], self._configs[env] = self._make(env), dict(self._first_config)
        own, ignored = self._envs[env], []
        if self._frozen_statistics is not None:
            load_statistics(own, self._frozen_statistics, frozen=True)
            ignored = [SWITCH, *running_statistics(own)]
        self._with_state[env], self._trackers[env] = _saving_itself(own), Tracker(own, ignored)

    def can_replay(self, env: int) -> bool:
        return all(getattr(layer, "replayable", True) for layer in layers_of(self._envs[env]))

    def unwrap(self, env: int) -> Any:
        self._generators.enter(env)  # what a callback draws must not come from another env's stream
        return getattr(self._envs[env], "unwrapped", self._envs[env])

    def goal_layers(self, env: int) -> list[Any]:
        return goal_layers(self._envs[env])

    def in_use(self) -> AbstractContextManager[None]:
        return self._generators

    def close(self) -> None:
        with ExitStack() as closing:  # one that raises must not keep the others open
            for env in reversed(range(self.count)):
                closing.callback(self._close, env)

    def _close(self, env: int) -> None:
        if (own := self._envs[env]) is not None:
            try:
                close_env(own)
            finally:
                end_children(own)

    def _reset(self, env: int, seed: int) -> None:
        raise NotImplementedError

    def _call(self, doing: str, env: int, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            for _ in self._generators.in_turn((env,)):
                result = function(env, *arguments)
        except Exception as error:
            self._fail(doing, env, error)
        return result

    def _fail(self, doing: str, env: int, error: Exception) -> NoReturn:
        if isinstance(error, InputError):
            raise error
        text = str(error) if isinstance(error, _Misuse) else user_traceback(error)
        raise EnvError(self._first + env, doing, text) from None

    def _add_agents(self, spaces: Mapping[Agent, Spaces]) -> None:
        self.time_steps = {agent: TimeStep.blank(own, len(self._envs)) for agent, own in spaces.items()}

    def _clear(self, env: int) -> None:
        for time_step in self.time_steps.values():
            time_step.due[env], time_step.reward[env], time_step.end[env] = False, 0, 0

    def _show(self, time_step: TimeStep, env: int, observation: Any, info: Mapping[str, Any]) -> None:
        """Copies what an agent sees into its time step. Set `due` first."""
        time_step.info[env], time_step.given[env], spaces = info, observation, time_step.spaces
        key, dtype, shape = spaces.observation.sole_array
        if type(observation) is np.ndarray and observation.dtype is dtype and observation.shape == shape:
            time_step.obs[key][env] = observation
        else:
            _show_parts(time_step, env, observation)
        if spaces.masked:
            if (mask := given_mask(observation, info)) is not None:
                self._gave_masks.add(id(time_step.due))
            elif self._checks_masks and time_step.due[env] and id(time_step.due) in self._gave_masks:
                raise missing_mask()
            _show_mask(time_step, env, None if mask is None else spaces.flat_mask(mask))
        elif info and self._checks_masks and spaces.choices and time_step.due[env] and info.get(MASK) is not None:
            raise unexpected_mask()


class _Misuse(Exception):
    """The env broke its API. There is no traceback of the user's to show."""


def unpack(result: Any, names: str) -> tuple:
    """The values that `reset` or `step` must return."""
    if not isinstance(result, tuple | list) or len(result) != names.count(",") + 1:
        got = f"{len(result)} values" if isinstance(result, tuple) else f"a {type(result).__name__}"
        raise _Misuse(f"It must return ({names}), but it returned {got}.")
    return tuple(result)


def _show_parts(time_step: TimeStep, env: int, observation: Any) -> None:
    try:
        for key, value in time_step.spaces.observation.read(observation, acted_on=time_step.due.item(env)).items():
            time_step.obs[key][env] = value
    except Misfit as error:
        raise _Misuse(str(error)) from None


def _show_mask(time_step: TimeStep, env: int, mask: np.ndarray | None) -> None:
    row = time_step.obs[MASK][env]
    if mask is not None and mask.shape != row.shape:
        raise _Misuse(f"Its action mask has {mask.size} entries, but there are {row.size} actions. Give one for each.")
    row[:] = True if mask is None else mask
    start = 0
    for count in time_step.spaces.choices:
        if not row[start : start + count].any():
            if time_step.due[env]:
                raise _Misuse("Its action mask allows no action. Allow at least one, or end the episode.")
            row[start : start + count] = True  # an ended episode's last observation is still valued
        start += count


def _time_limits(env: Any) -> list[Any]:
    return [layer for layer in layers_of(env) if "_elapsed_steps" in vars(layer)]


def _saving_itself(env: Any) -> Any:
    """The layer with `get_state()` and `set_state(state)`. Methods of those names may take other arguments."""
    layer = offering(env, "get_state", "set_state")
    try:
        if layer is not None:
            inspect.signature(layer.get_state).bind()
            inspect.signature(layer.set_state).bind(None)
    except TypeError:
        return None
    except ValueError:
        pass  # compiled code may not tell
    return layer


def _own_state(layer: Any) -> Any:
    try:
        return layer.get_state()
    except NotImplementedError:
        return NotImplemented


def _copied(state: Any) -> Any:
    """Raises `Unsaveable` for anything that a checkpoint cannot hold."""
    if isinstance(state, Mapping) and all(isinstance(key, str) for key in state):
        return {key: _copied(value) for key, value in state.items()}
    if isinstance(state, list | tuple):
        return [_copied(value) for value in state]
    if isinstance(state, np.ndarray | np.generic) and state.dtype.kind in "biufc":
        return state.copy()
    if state is None or isinstance(state, int | float | str | bytes):
        return state
    raise Unsaveable


class SingleAgentEnvs(EnvList):
    """Gymnasium's API."""

    _asks_for_masks = False
    _actions: Tree | None = None

    def __init__(self, envs: list[Any], *others: Any) -> None:
        super().__init__(envs, *others)
        self._mask_methods: list[Any] = [None] * len(envs)

    def _reset(self, env: int, seed: int) -> None:
        own = self._envs[env]
        observation, info = unpack(own.reset(seed=seed), "observation, info")
        if not self.time_steps:
            has_method = given_mask(observation, info) is None and mask_method(own) is not None
            has_masks = MASK in info or has_method
            spaces = Spaces.of(own.observation_space, own.action_space, self._space_settings, mask_in_info=has_masks)
            self._asks_for_masks = has_method and spaces.masked
            self._add_agents({AGENT: spaces})
        if self._asks_for_masks:
            self._mask_methods[env] = mask_method(own)
            info = {**info, MASK: self._mask_methods[env]()}
        self.time_steps[AGENT].due[env] = True
        self._show(self.time_steps[AGENT], env, observation, info)

    def step(self, which: Sequence[int], actions: Mapping[Agent, Tree]) -> None:
        """This loop is most of what a small env costs, so a plain observation passes without a call."""
        time_step, envs = self.time_steps[AGENT], self._envs
        if actions[AGENT] is not self._actions:
            self._actions, self._action_of = actions[AGENT], time_step.spaces.action.row_reader(actions[AGENT])
        action_of, (rewards, ends, due, rows, dtype, shape) = self._action_of, self._targets
        try:
            for env, _ in self._generators.in_turn(which):
                result = envs[env].step(action_of(env))
                if type(result) is not tuple or len(result) != 5:
                    result = unpack(result, "observation, reward, terminated, truncated, info")
                observation, reward, terminated, truncated, info = result
                if isinstance(reward, float):
                    rewards[env] = reward
                else:
                    time_step.reward[env] = reward.item() if hasattr(reward, "item") else reward
                ends[env] = end = TERMINATED if terminated else TRUNCATED if truncated else ONGOING
                due[env] = not end
                is_plain = type(observation) is np.ndarray and observation.dtype is dtype and observation.shape == shape
                if is_plain and not (info and MASK in info):
                    rows[env], time_step.info[env], time_step.given[env] = observation, info, observation
                    continue
                if self._asks_for_masks and not terminated:
                    info = {**info, MASK: self._mask_methods[env]()}
                self._show(time_step, env, observation, info)
        except Exception as error:
            self._fail("step", env, error)

    @cached_property
    def _targets(self) -> tuple[Any, ...]:
        """Where a step's results go, and the dtype and shape of an observation that needs no reading."""
        own = self.time_steps[AGENT]
        key, dtype, shape = own.spaces.observation.sole_array
        plain_dtype = None if own.spaces.masked else dtype
        return own.reward.data, own.end.data, own.due.data, own.obs.get(key), plain_dtype, shape
