"""Finds the callbacks in a config, and tells from their code whether they can be called as RLlib calls them."""

import inspect
import itertools
from collections.abc import Iterator
from functools import partial
from types import MethodType
from typing import Any

from steadyrl.core.provenance import instructions_of
from steadyrl.core.references import parameters_of
from steadyrl.rllib.envs import EnvInfo
from steadyrl.rllib.keys import Mapper
from steadyrl.rllib.running_callbacks import Callbacks, EpisodeEnd
from steadyrl.rllib.stacks import matches
from steadyrl.rllib.stand_ins import Algorithm, BaseEnv, EnvRunner, EpisodeV2, MetricsLogger, RLModule, StandIn

_OF_EPISODES = ("on_episode_created", "on_episode_start", "on_episode_step", "on_episode_end")
_BESIDE_ENV = {"old": _OF_EPISODES, "new": (*_OF_EPISODES, "on_environment_created", "on_sample_end")}
_IN_TRAINER = ("on_algorithm_init", "on_train_result", "on_evaluate_end", "on_checkpoint_loaded")
_NOT_IN_EPISODES = ("module_for", "get_extra_model_outputs", "extra_model_outputs", "set_")  # and longer
_NOT_IN_RESULTS = (  # patterns of keys
    "learners learner learner_group hist_stats timers perf sampler_perf fault_tolerance *_this_iter *_this_iter_s "
    "agent_episode_returns_mean agent_steps policy_reward_m[ia][nx] episode_len_m[ia][nx] episode_duration_sec_mean "
    "num_episodes num_env_steps_sampled num_*_steps_trained* num_agent_steps_* num_module_steps_*"
)
_INSTEAD = "write a callback of ours for that"


def translate_callbacks(mapper: Mapper, info: EnvInfo) -> None:
    """A key's callbacks all run or, if one needs what is not here, none does."""
    classes: list[Any] = []
    functions: list[tuple[str, Any]] = []
    methods: list[tuple[str, Any]] = []
    origins = []
    for name in ("callbacks", *mapper.under("callbacks_on_")):
        found = mapper.read(Any, None, name)
        listed = list(found.value) if isinstance(found.value, list | tuple) else [found.value]
        if not all(map(callable, listed)):
            continue
        own = [*_methods(listed)] if name == "callbacks" else [(name.removeprefix("callbacks_"), it) for it in listed]
        problems = [problem for method, function in own for problem in _problems(mapper, method, function)]
        if problems := [*problems, *_silent_problems(own)]:
            mapper.record(found.key, "unsupported", f"{'; '.join(dict.fromkeys(problems))}; {_INSTEAD}")
        elif own:
            classes += listed * (name == "callbacks")
            functions += own * (name != "callbacks")
            methods += own
            origins.append(found)
    if not methods:
        return
    config, names = mapper.config, {name for name, _ in methods}
    num_envs = config.get("num_envs", 0)
    source = Callbacks(
        tuple(classes),
        tuple(functions),
        _readable(mapper),
        mapper.is_new,
        num_envs,
        -(-config["collect_steps"] // (num_envs or 1)),
        any(name == "on_sample_end" and _may_read(it, "samples") for name, it in methods),
        len(info.agents) or 1,
        config["episode_window"],
    )
    callbacks: list[Any] = [source.for_trainer()]
    if names.intersection(_BESIDE_ENV[mapper.stack]) and "env" in config:
        config["wrappers"] = [source, *config.get("wrappers", ())]
        callbacks.append(EpisodeEnd)
        mapper.note("For the callbacks, each env is an env runner of its own, whose samples are whole episodes.")
        if info.continuous:
            mapper.note("A callback's episode has the actions that the env got. RLlib's has them before scaling.")
        if "evaluation.every" in config:
            mapper.note("Of what callbacks log in an evaluation, only means are reported: no sums, minima or maxima.")
    config["callbacks"] = callbacks
    for origin in origins:
        mapper.record(origin.key, "changed", "callbacks (they need Ray, and their metrics are reported under custom)")


def _readable(mapper: Mapper) -> dict[str, Any]:
    """The config with RLlib's defaults, and under the names of AlgorithmConfig's attributes too."""
    given = mapper.experiment["config"]
    config = {key: it for key, it in mapper.rllib_defaults.items() if key.isidentifier()} | given
    config |= {key[1:]: it for key, it in given.items() if key.startswith("_") and it is not None}
    return {f"{key}_": config[key] for key in ("lambda", "input") if key in config} | config


def _methods(makers: list[Any]) -> Iterator[tuple[str, Any]]:
    """Those that are not the empty ones of RLlib's base class."""
    for make in makers:
        kind = make if isinstance(make, type) else type(make())
        if getattr(kind, "IS_CALLBACK_CONTAINER", False):  # from make_multi_callbacks
            yield from _methods([type(it) for it in make()._callback_list])
            continue
        bases = [base for base in kind.__mro__ if base.__name__ not in ("RLlibCallback", "DefaultCallbacks")]
        own = {name: it for base in reversed(bases) for name, it in vars(base).items()}
        for name, it in own.items():
            if name.startswith("on_") and callable(it):
                yield name, MethodType(it, kind)  # so that its helpers can be found


def _problems(mapper: Mapper, method: str, function: Any) -> Iterator[str]:
    """By its code, which is not run. What it hands on to other functions fails by name when it is used."""
    if method not in (*_BESIDE_ENV[mapper.stack], *_IN_TRAINER):
        yield f"{method} would never be called"
        return
    stand_ins: dict[str, type[StandIn]] = {"algorithm": Algorithm, "trainer": Algorithm, "base_env": BaseEnv}
    stand_ins |= {"env_runner": EnvRunner, "worker": EnvRunner, "rl_module": RLModule, "policies": RLModule}
    stand_ins |= {} if method in _IN_TRAINER else {"metrics_logger": MetricsLogger}
    stand_ins |= {"metrics_logger": RLModule} if method == "on_environment_created" else {}  # no episode carries them
    stand_ins |= {} if mapper.is_new else {"episode": EpisodeV2}
    for first, then in itertools.pairwise(_steps(function)):
        name = _last_name(first)
        if not first.opname.startswith(("LOAD_FAST", "LOAD_DEREF")):
            continue
        if name in ("rl_module", "policies") and then.opname == "LOAD_CONST":
            yield f"{method} uses {name}"
        elif (
            then.opname in ("LOAD_ATTR", "LOAD_METHOD")
            and name in stand_ins
            and then.argval not in stand_ins[name].offered()
        ):
            yield f"{method} uses {name}.{then.argval}"


def _silent_problems(methods: list[tuple[str, Any]]) -> Iterator[str]:
    """Those that need not fail in the run, as `result.get("learners", {})` does not. So helpers are read too."""
    code = [(method, it) for method, function in methods for it in _with_helpers(function)]
    logged = {key for method, it in code if method not in _IN_TRAINER for key, _ in _texts(it)}
    logged |= {key for _, it in code for key, then in _texts(it) if then == "STORE_SUBSCR"}
    for method, function in code:
        for first, then in itertools.pairwise(_steps(function)):
            if _last_name(first) == "episode" and str(then.argval).startswith(_NOT_IN_EPISODES):
                yield f"{method} uses episode.{then.argval}"
        for key, _ in _texts(function) if method in _IN_TRAINER else ():
            if key not in logged and matches(key, _NOT_IN_RESULTS):
                yield f"{method} reads {key} of the result"


def _with_helpers(function: Any) -> list[Any]:
    """The function, and the methods of its class and functions of its module that it names, however indirectly."""
    owner, found = getattr(function, "__self__", None), [function.func if isinstance(function, partial) else function]
    for each in found:
        scope = getattr(each, "__globals__", {})
        for name in sorted(_mentions(each)):
            helper = inspect.getattr_static(owner, name, None) or scope.get(name)
            helper = getattr(helper, "__func__", helper)
            if inspect.isfunction(helper) and helper not in found and not helper.__module__.startswith("ray.rllib."):
                found += [helper] * (name not in scope or helper.__globals__ is scope)
    return found


def _texts(function: Any) -> Iterator[tuple[str, str]]:
    """Its strings, given in place or as global constants, each with the operation that follows."""
    for step, then in itertools.pairwise(_steps(function)):
        is_global = step.opname == "LOAD_GLOBAL"
        value = getattr(function, "__globals__", {}).get(step.argval) if is_global else step.argval
        if isinstance(value, str) and (is_global or step.opname == "LOAD_CONST"):
            yield value, then.opname


def _last_name(step: Any) -> Any:
    """From Python 3.13, one instruction may load two variables."""
    return step.argval[-1] if isinstance(step.argval, tuple) and step.argval else step.argval


def _steps(function: Any) -> list[Any]:
    code = getattr(function.func if isinstance(function, partial) else function, "__code__", None)
    return instructions_of(code) if code else []


def _may_read(function: Any, argument: str) -> bool:
    """By its name, or through `**kwargs`."""
    rest = [name for name, it in parameters_of(function).items() if it.kind is it.VAR_KEYWORD]
    return not _steps(function) or not _mentions(function).isdisjoint([argument, *rest])


def _mentions(function: Any) -> set[str]:
    named = (step.argval if isinstance(step.argval, tuple) else [step.argval] for step in _steps(function))
    return {name for names in named for name in names if isinstance(name, str)}
