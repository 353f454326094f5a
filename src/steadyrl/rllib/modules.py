"""The user's own RLModules and ModelV2s: as `model.custom`, or as scripted players if they give actions."""

import importlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np

from steadyrl.config.conversion import Found
from steadyrl.config.policies import PolicyConfig
from steadyrl.core.errors import SettingError
from steadyrl.core.generators import generators_kept, seed_generators
from steadyrl.core.spaces import ONE_HOT_KINDS, Spaces
from steadyrl.envs.copies import encoded
from steadyrl.rllib.attributes import changes_since, copies_of, restore
from steadyrl.rllib.envs import EnvInfo
from steadyrl.rllib.keys import Mapper
from steadyrl.rllib.plain import name_of, registered_with_ray

_CLASS, _OLD_CLASS = "rl_module_spec.module_class", "model.custom_model"
_NOT_FOR_THE_MODEL = ("custom_model", "custom_action_dist", "custom_preprocessor", "dim", "framestack")
_PREVIOUS = ("lstm_use_prev_action", "lstm_use_prev_reward", "use_attention")  # they need columns that no batch has


def is_default_module(kind: Any) -> bool:
    """RLlib's example of masking is the default network too, and our networks always apply a mask."""
    is_stock = str(getattr(kind, "__module__", "")).startswith("ray.rllib.algorithms.")
    return is_stock or name_of(kind) == "ActionMaskingTorchRLModule"


def is_random_module(kind: Any) -> bool:
    return name_of(kind) in ("RandomRLModule", "RandomPolicy")


def has_own_module(mapper: Mapper) -> bool:
    """For any of the policies."""
    return any(_is_own(mapper.given[key]) for key, it in mapper.names.items() if it.name == _CLASS)


def own_module(mapper: Mapper, info: EnvInfo, *, has_value: bool) -> Literal["recurrent", "stateless"] | None:
    """Makes the user's module `model.custom`, if there is one and it passes the trial that training would give it."""
    found = mapper.read(Any, None, _CLASS, _OLD_CLASS)
    kind = registered_with_ray("rllib_model", found.value) if isinstance(found.value, str) else found.value
    if not _is_own(kind):
        return None
    settings = _model_config(mapper)
    config = {name: _with_lists(it.value) for name, it in settings.items()}
    if mapper.algorithm == "ppo" or (mapper.algorithm == "appo" and mapper.is_new):  # as RLlib fills it in
        config.setdefault("vf_share_layers", False)
    try:
        has_state = _try_out(mapper, info, {"custom": kind, "config": config}, has_value)
    except SettingError as error:
        first, *traceback = error.problem.splitlines()
        subject = "its model_config" if error.key.startswith("model.config") else "it"
        mapper.record(found.key, "unsupported", " ".join([subject, first, *traceback[-1:]]))
        return None
    mapper.put("model.custom", kind, found)
    for name, origin in settings.items():
        how = "tuples become lists" * (repr(config[name]) != repr(origin.value))
        mapper.put(f"model.config.{name}", config[name], origin, how=how)
    mapper.config |= {f"model.config.{name}": config[name] for name in config.keys() - settings.keys()}
    mapper.note(f"{name_of(kind)} runs as it is, so the run and its saved policy need Ray.")
    _input_differences(mapper, info)
    return "recurrent" if has_state else "stateless"


def as_script(mapper: Mapper, own: Mapper, name: str, info: EnvInfo) -> bool:
    """Makes the policy a scripted player if its module gives actions. `own` reads that policy's keys."""
    found = own.read(Any, None, _CLASS)
    if not _is_own(found.value) or not info.spaces:
        return False
    settings, scales = _model_config(own), own.read(bool, True, "normalize_actions").value
    player = Player(found.value, {key: it.value for key, it in settings.items()}, info.spaces, scales)
    seen = info.spaces.own_observation
    try:
        player(seen.unflatten(seen.zeros(1), 0), np.random.default_rng(0), {})
    except Exception:  # it is tried as a network next, which says what is wrong
        return False
    how = "its attributes last for one agent's episode, and evaluations call forward_exploration too"
    mapper.put(f"scripted.{name}", player, found, how=how)
    for key in (it.key for it in settings.values() if it.key and mapper.names[it.key].policy == name):
        mapper.record(key, "carried over", f"scripted.{name}")
    return True


@dataclass(frozen=True, repr=False)
class Player:
    """A script that asks an RLModule. All envs share the module, so each call brings its own attributes and seed."""

    kind: type
    model_config: dict[str, Any]
    spaces: Spaces
    scales_actions: bool

    def __call__(self, obs: Any, rng: np.random.Generator, memory: dict[str, Any]) -> Any:
        tree, spaces = map(importlib.import_module, ("tree", "ray.rllib.utils.spaces.space_utils"))
        module, as_built = self._built
        tensor = importlib.import_module("torch").as_tensor if module.framework == "torch" else np.asarray
        batch = {"obs": tree.map_structure(lambda it: tensor(np.asarray(it)[None]), obs)}
        restore(module, memory)
        try:
            with generators_kept():
                seed_generators(int(rng.integers(2**32)))
                actions = module.forward_exploration(batch)["actions"]
        finally:
            memory.clear()
            memory |= changes_since(as_built, module)
            restore(module, {name: encoded(as_built[name]) for name in memory if name in as_built})
            for name in memory.keys() - as_built.keys():
                del vars(module)[name]
        action = tree.map_structure(lambda it: np.asarray(it)[0], actions)
        bounds = spaces.get_base_struct_from_space(module.action_space)
        return (spaces.unsquash_action if self.scales_actions else spaces.clip_action)(action, bounds)

    def __repr__(self) -> str:
        return f"Player({name_of(self.kind)}, {self.model_config!r})"

    @cached_property
    def _built(self) -> tuple[Any, dict[str, Any]]:
        seen, actions = self.spaces.own_observation.to_gymnasium(), self.spaces.action.to_gymnasium()
        with generators_kept():
            seed_generators(0)
            module = self.kind(observation_space=seen, action_space=actions, model_config=dict(self.model_config))
        return module, copies_of(module)


def _with_lists(value: Any) -> Any:
    """As a run stores it, so that the trial, the run and its saved policy all build the same module."""
    if type(value) is dict:
        return {key: _with_lists(it) for key, it in value.items()}
    return list(map(_with_lists, value)) if type(value) in (list, tuple) else value


def _input_differences(mapper: Mapper, info: EnvInfo) -> None:
    assert info.spaces
    if info.spaces.masked:
        mapper.note("The action_mask is applied to the module's logits, even if the module itself ignores it.")
    raw = mapper.read(bool, False, "disable_preprocessor_api")
    if (
        not mapper.is_new
        and raw.value
        and any(it.kind in ONE_HOT_KINDS for it in info.spaces.observation.parts.values())
    ):
        mapper.record(raw.key, "unsupported", "a ModelV2 gets discrete observations one-hot; make them an integer Box")
    elif raw.value:
        mapper.record(raw.key, "not needed", "the module gets the same observations either way")


def _is_own(kind: Any) -> bool:
    is_rllibs = isinstance(kind, type) and any(base.__module__.startswith("ray.rllib.") for base in kind.__mro__)
    return is_rllibs and not is_default_module(kind) and not is_random_module(kind)


def _model_config(mapper: Mapper) -> dict[str, Found]:
    """All that the module may read. A ModelV2 gets RLlib's defaults when it is built."""
    section = "model_config." if mapper.is_new else "model."
    keys = {name.removeprefix(section): mapper.keys[name] for name in mapper.under(section)}
    if not mapper.is_new:
        keys = {name: key for name, key in keys.items() if name not in (*_NOT_FOR_THE_MODEL, *_PREVIOUS)}
        keys = {name: key for name, key in keys.items() if key not in mapper.untouched}
    return {name: Found(mapper.given[key], key) for name, key in keys.items()}


def _try_out(mapper: Mapper, info: EnvInfo, model: dict[str, Any], has_value: bool) -> bool:
    """Returns whether it has a recurrent state."""
    from steadyrl.config.observations import resolve_policy  # it imports torch

    if info.spaces is None:
        raise SettingError("model.custom", "cannot be tried, since the env's spaces are unknown.")
    observations = {"frame_stack": mapper.config.get("observations.frame_stack", 1), "normalize": False}
    algorithm = {"name": "bc", "beta": float(has_value)} if mapper.is_offline else {"name": "ppo"}
    sections = {"algorithm": algorithm, "model": model, "observations": observations}
    policy = resolve_policy(PolicyConfig.read("default", sections, {}, Path()), info.spaces, {})
    if (has_state := bool(policy.build().algorithm.memory_sizes)) and mapper.is_offline:
        raise SettingError("model.custom", "has a recurrent state, which only PPO, APPO and IMPALA keep for it.")
    return has_state
