"""Builds a worker's envs, and picks the adapter for their kind."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, cast

from gymnasium.vector import VectorEnv

from steadyrl.core.envs import EnvError, Envs
from steadyrl.core.errors import InputError, SettingError
from steadyrl.core.references import user_traceback
from steadyrl.core.streams import derive_seed
from steadyrl.core.tensor_env import TensorEnv
from steadyrl.envs.env_list import EnvList, SingleAgentEnvs
from steadyrl.envs.foreign.launch import Launch
from steadyrl.envs.foreign.served import ServedEnvs
from steadyrl.envs.layers import close_env
from steadyrl.envs.multi import MultiAgentEnvs, SimultaneousEnvs, TurnBasedEnvs, has_several_agents, is_turn_based
from steadyrl.envs.old_gym import modernised
from steadyrl.envs.randomness import GlobalGenerators
from steadyrl.envs.source import EnvSource
from steadyrl.envs.timed import CLOSE_TIMEOUT, TimedEnvs, Timeouts
from steadyrl.envs.vector import VectorEnvs
from steadyrl.workers import watchdog

TensorAdapter = Callable[[EnvSource, range], Envs]  # it needs torch, and so comes from a higher layer


def open_envs(
    source: EnvSource,
    numbers: range,
    seed: int,
    *,
    isolate_all: bool,
    timeouts: Timeouts | None = None,
    close_timeout: float = CLOSE_TIMEOUT,
    tensor_adapter: TensorAdapter | None = None,
) -> Envs:
    try:
        envs = _open(source, numbers, seed, isolate_all, timeouts, close_timeout, tensor_adapter)
    finally:
        watchdog.rest()
    if isinstance(envs, MultiAgentEnvs):
        envs.with_global_state = source.global_state
    elif source.global_state:
        envs.close()
        raise SettingError("central_critic", "needs an env with several agents. For one, use model.critic_keys.")
    return cast(Envs, TimedEnvs(envs, timeouts, one_by_one=isinstance(envs, EnvList))) if timeouts else envs


def _open(
    source: EnvSource,
    numbers: range,
    seed: int,
    isolate_all: bool,
    timeouts: Timeouts | None,
    close_timeout: float,
    tensor_adapter: TensorAdapter | None,
) -> Envs:
    source.factory.load()  # so that what its module draws at import belongs to no env
    generators = GlobalGenerators(len(numbers), always=isolate_all)
    seeds = [derive_seed(seed, "make", number) for number in numbers]

    def make(env: int) -> Any:
        if timeouts:
            watchdog.allow(timeouts.start)
        generators.seed(env, seeds[env])
        generators.enter(env)
        try:
            made = source.make(numbers[env])
        except InputError:
            raise
        except Exception as error:
            raise EnvError(numbers[env], "its constructor", user_traceback(error)) from None
        return made if isinstance(made, VectorEnv | TensorEnv) or has_several_agents(made) else modernised(made)

    with generators, ExitStack() as on_failure:
        envs = []
        for env in range(len(numbers)):
            envs.append(made := make(env))
            if isinstance(made, VectorEnv):
                return VectorEnvs(made, numbers.start, generators, source.spaces)
            if isinstance(made, Launch):
                watchdog.rest()  # it has a start-up timeout of its own
                return ServedEnvs(made, numbers, seeds, source.spaces, close_timeout)
            on_failure.callback(close_env, made)
            if isinstance(made, TensorEnv) and tensor_adapter:
                _check_spaces(made)
                return tensor_adapter(source, numbers)  # which makes its own
        if len(set(map(id, envs))) < len(envs):
            raise SettingError("env", "returns the same object each time. Make it build a new env on every call.")
        adapter = _adapter_for(envs[0])(envs, numbers.start, generators, source.config, make, source.spaces)
        on_failure.pop_all()
    return adapter


def _adapter_for(env: Any) -> type[EnvList]:
    if not (hasattr(env, "reset") and hasattr(env, "step")):
        raise SettingError("env", f"returns a {type(env).__name__}, which has no reset and step. Return an env.")
    if is_turn_based(env):
        return TurnBasedEnvs
    if has_several_agents(env):
        return SimultaneousEnvs
    _check_spaces(env)
    return SingleAgentEnvs


def _check_spaces(env: Any) -> None:
    for name in ("observation_space", "action_space"):
        if getattr(env, name, None) is None:
            raise SettingError("env", f"returns an env with no {name}. Set it in the constructor.")
