"""Builds a worker's envs, and picks the adapter for their kind."""

from contextlib import ExitStack
from typing import Any

from steadyrl.core.envs import EnvError, Envs
from steadyrl.core.errors import InputError, SettingError
from steadyrl.core.references import user_traceback
from steadyrl.core.streams import derive_seed
from steadyrl.envs.env_list import EnvList
from steadyrl.envs.multi import MultiAgentEnvs, SimultaneousEnvs, TurnBasedEnvs, has_several_agents
from steadyrl.envs.randomness import GlobalGenerators
from steadyrl.envs.single import SingleAgentEnvs
from steadyrl.envs.source import EnvSource


def open_envs(source: EnvSource, numbers: range, seed: int, *, isolate_all: bool) -> Envs:
    source.factory.load()  # so that what its module draws at import belongs to no env
    generators, envs = GlobalGenerators(len(numbers), always=isolate_all), []
    with generators.set_aside(), ExitStack() as on_failure:
        for env, number in enumerate(numbers):
            generators.seed(env, derive_seed(seed, "make", number))
            generators.enter(env)
            try:
                envs.append(source.make(number))
            except InputError:
                raise
            except Exception as error:
                raise EnvError(number, "its constructor", user_traceback(error)) from None
            on_failure.callback(getattr(envs[-1], "close", lambda: None))
        if len(set(map(id, envs))) < len(envs):
            raise SettingError("env", "returns the same object each time. Make it build a new env on every call.")
        adapter = _adapter_for(envs[0])(envs, numbers.start, generators, source.config)
        if isinstance(adapter, MultiAgentEnvs):
            adapter.with_global_state = source.global_state
        elif source.global_state:
            raise SettingError("central_critic", "needs an env with several agents. For one, use model.critic_keys.")
        on_failure.pop_all()
    return adapter


def _adapter_for(env: Any) -> type[EnvList]:
    if not (hasattr(env, "reset") and hasattr(env, "step")):
        raise SettingError("env", f"returns a {type(env).__name__}, which has no reset and step. Return an env.")
    if hasattr(type(env), "agent_iter"):
        return TurnBasedEnvs
    if has_several_agents(env):
        return SimultaneousEnvs
    for name in ("observation_space", "action_space"):
        if getattr(env, name, None) is None:
            raise SettingError("env", f"returns an env with no {name}. Set it in the constructor.")
    return SingleAgentEnvs
