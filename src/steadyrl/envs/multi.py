"""Several agents: PettingZoo's turn-based and parallel APIs, and RLlib's dicts with `__all__`."""

from collections.abc import Collection, Mapping, Sequence
from itertools import repeat
from typing import Any

from steadyrl.core.envs import METRICS, ONGOING, SUCCESS, TERMINATED, TRUNCATED, Agent, TimeStep, as_number, numbers_in
from steadyrl.core.errors import InputError, SettingError
from steadyrl.core.spaces import MASK, Spaces
from steadyrl.core.tree import Tree
from steadyrl.envs.env_list import EnvList, unpack
from steadyrl.envs.global_state import GlobalState

_ALL, _COMMON = "__all__", "__common__"
_MOST_IDLE_STEPS = 100_000


class MultiAgentEnvs(EnvList):
    """An env may name its agents by any key; everything else knows them by that key as text."""

    with_global_state = False
    _global_state: GlobalState | None = None
    _own_steps: dict[Any, TimeStep]  # by the env's key: the arrays of `time_steps`, without the global state

    @property
    def agent_keys(self) -> list[Any]:
        """The env's own, in the order of `time_steps`."""
        return list(self._own_steps)

    def step(self, which: Sequence[int], actions: Mapping[Agent, Tree]) -> None:
        for env in which:
            self._call("step", env, self._step, actions)

    def get_state(self, env: int) -> Any:
        """An agent that has left is never heard of again, so its metrics must be kept."""
        if (state := super().get_state(env)) is None:
            return None
        infos = [time_step.info[env] for time_step in self.time_steps.values()]
        successes = [as_number(info.get(SUCCESS)) for info in infos]
        return state | {"metrics": [numbers_in(info.get(METRICS)) for info in infos], "successes": successes}

    def set_state(self, env: int, state: Any) -> None:
        super().set_state(env, state)
        successes = state.get("successes", repeat(None))
        for time_step, metrics, success in zip(self.time_steps.values(), state["metrics"], successes):
            time_step.info[env] = {METRICS: metrics, SUCCESS: success}

    def _step(self, env: int, actions: Mapping[Agent, Tree]) -> None:
        raise NotImplementedError

    def _begin(self, env: int, seen: Collection[Any], infos: Mapping[Any, Any]) -> None:
        if not self.time_steps:
            self._meet_agents(self._envs[env], seen, infos)
        for time_step in self.time_steps.values():
            time_step.info[env] = {}

    def _meet_agents(self, own: Any, seen: Collection[Any], infos: Mapping[Any, Any]) -> None:
        keys = _announced_agents(own) or list(seen)
        if not keys:
            raise SettingError("env", "has no agents. List them in possible_agents.")
        masks = any(MASK in (infos.get(key) or {}) for key in keys)
        pairs = {str(key): (_space(own, "observation", key), _space(own, "action", key)) for key in keys}
        self._add_agents({key: Spaces.of(*it, self._space_settings, mask_in_info=masks) for key, it in pairs.items()})
        self._own_steps = dict(zip(keys, self.time_steps.values()))
        if self.with_global_state:
            self._global_state = GlobalState(own, self._own_steps)
            self.time_steps = self._global_state.time_steps

    def _time_step(self, key: Any) -> TimeStep:
        if key not in self._own_steps:
            raise InputError(f"The env has an agent {key!r} that it did not announce. List it in possible_agents.")
        return self._own_steps[key]

    def _action(self, key: Any, env: int, actions: Mapping[Agent, Tree]) -> Any:
        return self._own_steps[key].spaces.action.unflatten(actions[str(key)], env)

    def _pay(self, env: int, rewards: Mapping[Any, Any]) -> None:
        for key, reward in rewards.items():
            if key != _ALL:
                self._time_step(key).reward[env] += reward.item() if hasattr(reward, "item") else reward


class TurnBasedEnvs(MultiAgentEnvs):
    def observe(self, which: Sequence[int]) -> None:
        for env in which:
            self._call("observe", env, self._show_everyone)

    def _reset(self, env: int, seed: int) -> None:
        own = self._envs[env]
        own.reset(seed=seed)
        self._begin(env, own.agents, own.infos)
        self._pass_the_turn(env)

    def _step(self, env: int, actions: Mapping[Agent, Tree]) -> None:
        own = self._envs[env]
        own.step(self._action(own.agent_selection, env, actions))
        self._clear(env)
        self._pay(env, own.rewards)
        self._pass_the_turn(env)

    def _pass_the_turn(self, env: int) -> None:
        """A finished agent leaves by `step(None)` when it is next selected, and is paid until then."""
        own, finished = self._envs[env], set[Any]()
        while own.agents:
            key = own.agent_selection
            if key in finished and not (own.terminations[key] or own.truncations[key]):
                # It has reset itself, as under MultiEpisodeEnv. Its games are one episode, as in the parallel API.
                finished.clear()
                for playing in own.agents:
                    self._time_step(playing).end[env] = ONGOING
            elif key in finished:  # the env keeps its finished agents listed
                if not all(own.terminations[other] or own.truncations[other] for other in own.agents):
                    raise InputError(f"The env selects {key} again after its step(None). Call _was_dead_step in step.")
                self._show_everyone(env)
                return
            time_step = self._time_step(key)
            time_step.end[env] = end = _end(own.terminations[key], own.truncations[key])
            time_step.due[env] = not end
            self._show_agents(env, [key])
            if not end:
                return
            finished.add(key)
            self._dismiss(env)

    def _dismiss(self, env: int) -> None:
        """Some envs leave `rewards` as it was on such a step, so only the running sums tell what is new."""
        own = self._envs[env]
        before, leaving = dict(getattr(own, "_cumulative_rewards", {})), own.agent_selection
        own.step(None)
        after = getattr(own, "_cumulative_rewards", {})
        self._pay(env, {key: after[key] - before.get(key, 0) for key in after if key != leaving})

    def _show_everyone(self, env: int) -> None:
        own = self._envs[env]
        for key in own.agents:
            self._time_step(key).end[env] = _end(own.terminations[key], own.truncations[key])
        self._show_agents(env, own.agents)

    def _show_agents(self, env: int, keys: Collection[Any]) -> None:
        own, state = self._envs[env], self._global_state
        others = [key for key in own.agents if key not in keys] if state and state.joins_observations else ()
        for key in (*keys, *others):
            self._show(self._time_step(key), env, own.observe(key), own.infos.get(key) or {})
        if state:
            state.show(own, env, own.agents, to=keys)


class SimultaneousEnvs(MultiAgentEnvs):
    """Those agents act that were given an observation and have not ended."""

    def __init__(self, envs: list[Any], *others: Any) -> None:
        super().__init__(envs, *others)
        self._in_play: list[set[Any]] = [set() for _ in envs]  # seen, and not ended
        # PettingZoo's `agents` are those in play. RLlib's may be anything.
        self._is_pettingzoo = callable(getattr(envs[0], "observation_space", None))

    def get_state(self, env: int) -> Any:
        state = super().get_state(env)
        return state and state | {"in_play": [key in self._in_play[env] for key in self._own_steps]}

    def set_state(self, env: int, state: Any) -> None:
        super().set_state(env, state)
        self._in_play[env] = {key for key, playing in zip(self._own_steps, state["in_play"]) if playing}

    def _reset(self, env: int, seed: int) -> None:
        observations, infos = unpack(self._envs[env].reset(seed=seed), "observations, infos")
        self._begin(env, observations, infos or {})
        self._in_play[env].clear()
        if not self._take_in(env, observations, {}, {}, infos or {}):
            raise InputError("The env's reset gave no agent an observation. Give one to each agent that acts first.")

    def _step(self, env: int, actions: Mapping[Agent, Tree]) -> None:
        chosen = {key: self._action(key, env, actions) for key, step in self._own_steps.items() if step.due[env]}
        self._clear(env)
        for _ in range(_MOST_IDLE_STEPS):  # like `step(None)`, a step in which nobody acts is not counted
            names = "observations, rewards, terminations, truncations, infos"
            observations, rewards, terminations, truncations, infos = unpack(self._envs[env].step(chosen), names)
            self._pay(env, rewards)
            if self._take_in(env, observations, terminations, truncations, infos) or not self._in_play[env]:
                return
            chosen = {}
        raise InputError(f"The env asked no agent to act in {_MOST_IDLE_STEPS:,} steps. End the episode with __all__.")

    def _take_in(self, env: int, observations: dict, terminations: dict, truncations: dict, infos: dict) -> bool:
        """Returns whether any agent is due."""
        own, in_play, anyone_due = self._envs[env], self._in_play[env], False
        everyone = _end(terminations.get(_ALL), truncations.get(_ALL))
        listed = set(own.agents) if self._is_pettingzoo and hasattr(own, "agents") else None
        common = infos.get(_COMMON)
        for key in observations.keys() - self._own_steps.keys():
            self._time_step(key)
        present = []
        for key, time_step in self._own_steps.items():
            end = _end(terminations.get(key), truncations.get(key)) or everyone
            if not end and listed is not None and key not in listed:
                end = TERMINATED
            if key not in in_play and (end or key not in observations):
                continue  # it has yet to join, or left earlier
            time_step.info[env] = info = {**common, **(infos.get(key) or {})} if common else infos.get(key) or {}
            if end:
                time_step.end[env] = end
                in_play.remove(key)
            elif key in observations:
                time_step.due[env] = anyone_due = True
                in_play.add(key)
            if key in observations:
                self._show(time_step, env, observations[key], info)
                present.append(key)
        if self._global_state:
            self._global_state.show(own, env, present, to=present)
        return anyone_due


def is_turn_based(env: Any) -> bool:
    return hasattr(type(env), "agent_iter")


def has_several_agents(env: Any) -> bool:
    is_rllib = any(base.__name__ == "MultiAgentEnv" for base in type(env).__mro__)
    announces = any(hasattr(env, name) for name in ("possible_agents", "observation_spaces", "_agent_ids"))
    return is_rllib or announces or is_turn_based(env) or callable(getattr(env, "observation_space", None))


def _end(terminated: Any, truncated: Any) -> int:
    return TERMINATED if terminated else TRUNCATED if truncated else ONGOING


def _announced_agents(own: Any) -> list[Any]:
    for name in ("possible_agents", "observation_spaces", "_agent_ids", "agents"):
        if keys := getattr(own, name, None):
            return sorted(keys, key=str) if isinstance(keys, set | frozenset) else list(keys)
    return []


def _space(own: Any, kind: str, key: Any) -> Any:
    """A method of the agent, a dict by agent, or one space for all."""
    space = getattr(own, f"{kind}_space", None)
    if callable(space):
        return space(key)
    if by_agent := getattr(own, f"{kind}_spaces", None):
        space = by_agent.get(key)
    elif isinstance(inner := getattr(space, "spaces", None), Mapping) and key in inner:
        space = inner[key]
    if space is None:
        raise SettingError("env", f"has no {kind} space for {key}. Give it one in {kind}_spaces.")
    return space
