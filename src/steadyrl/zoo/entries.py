"""From a file or a dict to conversions: its entries, each of which is for one env."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from steadyrl.config.conversion import Conversion, Count, Found, KeyMapper, Size, brief
from steadyrl.core.documents import Document
from steadyrl.core.errors import InputError, SettingError, suggestion
from steadyrl.core.validation import located
from steadyrl.zoo.algorithms import TRANSLATORS
from steadyrl.zoo.envs import is_atari, translate_env
from steadyrl.zoo.expressions import holds_code, parsed

_SECTIONS = ("policy_kwargs", "normalize", "replay_buffer_kwargs")  # Python as text, whose keys count one by one
_FOR_ANY_ENV = ("default", "atari")
_NEAREST = {
    "a2c": "ppo with n_epochs: 1, or steadyrl's impala",
    "trpo": "ppo",
    "ppo_lstm": "ppo, to which you then add model.memory: lstm",
    "qrdqn": "dqn, or steadyrl's iqn",
    "tqc": "sac",
    "crossq": "sac",
}
_NOT_NEEDED = {
    "it only sets what is printed": "verbose",
    "a run records its metrics itself; loggers: [tensorboard] adds TensorBoard": "tensorboard_log monitor_kwargs",
    "numerics.device chooses it, and it changes no hyperparameter": "device",
    "the replay buffer always stores each observation once": "optimize_memory_usage",
}
_UNSUPPORTED = {
    "callback": "Stable-Baselines3's callbacks do not run here; see `callbacks` in docs/live-control.md",
    "vec_env_wrapper": "there is no VecEnv here; wrap single envs with env_wrapper",
    "action_noise": "give noise_type and noise_std, as RL Zoo does",
    "policy_kwargs.features_extractor_class": "name your module as model.encoder; see docs/customizing.md",
}


def from_zoo(source: Any, env: str | None = None, algorithm: str | type | None = None) -> Conversion:
    """Converts one entry of RL Zoo's: from its YAML file, or a dict of Stable-Baselines3's arguments and n_timesteps.

    `algorithm` is a name or Stable-Baselines3's class, and by default the file's name. `print` the result for what
    became of each key, and pass its `config` to `Trainer`.
    """
    if not isinstance(source, str | os.PathLike | Mapping):
        raise InputError(f"from_zoo takes the path of a YAML file or a dict, not {brief(source)}.")
    if not isinstance(env, str | None):
        raise InputError(f"from_zoo takes the env as an id or as file.py:factory, not {brief(env)}.")
    document = Document.of(source) if isinstance(source, Mapping) else Document.read(source)
    (name, entry), *others = entries_in(document, env).items()
    if others:
        raise InputError(f"{document.origins['']} has {len(others) + 1} entries. Name one, as in env={name!r}.")
    return convert(name, entry, str(getattr(algorithm, "__name__", algorithm or "")))


def is_zoo(data: Mapping[str, Any]) -> bool:
    return any(isinstance(it, dict) and "n_timesteps" in it for it in (data, *data.values()))


def entries_in(document: Document, env: str | None = None) -> dict[str, Document]:
    """By env id: each that has an entry, or else the one that RL Zoo would choose for `env`."""
    data, file = document.data, document.origins[""]
    if not data.keys().isdisjoint({"n_timesteps", "policy"}):
        if env is None:
            raise InputError(f"{file} is one entry, and does not say for which env. Name it, as in --env CartPole-v1.")
        return {env: document}
    if not is_zoo(data):
        raise InputError(f"{file} has no entry of RL Zoo's: an env's id, with n_timesteps and more indented under it.")
    keys = {str(key): key for key in data if key not in _FOR_ANY_ENV}
    if env is not None:
        fallbacks = [key for key in ("atari" if is_atari(env) else "default",) if key in data]
        if env not in keys and not fallbacks:
            raise InputError(f"{file} has no entry for {env}.{suggestion(env, keys)}")
        keys = {env: keys.get(env) or fallbacks[0]}
    elif not keys:
        raise InputError(f"{file} has entries only for any env. Name one, as in --env CartPole-v1.")
    return {name: _entry(document, key) for name, key in keys.items()}


def convert(env: str, entry: Document, algorithm: str | None = None) -> Conversion:
    name = _algorithm(algorithm, entry)
    with located(entry):
        given = _given(entry.data)
        mapper = KeyMapper("Stable-Baselines3", {key: it for key, it in given.items() if not holds_code(it)})
        steps = mapper.read(Size, None, "n_timesteps")
        if steps.value is None:
            raise SettingError("n_timesteps", f"is missing from the entry for {env}. Give the steps to train for.")
        mapper.put("stop.steps", steps.value, steps)
        mapper.config["algorithm.name"] = "td3" if name == "ddpg" else name
        mapper.carry("seed", Count, None, "seed")
        mapper.carry("episode_window", Size, 100, "stats_window_size")
        TRANSLATORS[name](mapper, translate_env(mapper, Found(env, None)))
    for why, keys in _NOT_NEEDED.items():
        mapper.drop(why, *keys.split())
    mapper.given = given
    for key in mapper.unread():
        if given[key] is None:
            mapper.record(key, "not needed", "null is the default")
        elif holds_code(given[key]) and key not in _UNSUPPORTED:
            mapper.record(key, "unsupported", "it is Python code, which is never run; write its value")
        else:
            unknown = f"steadyrl's {name} has nothing like it.{suggestion(key, mapper.asked - given.keys())}"
            mapper.record(key, "unsupported", _UNSUPPORTED.get(key, unknown))
    if (used := entry.origins.get("entry", env)) != env:
        mapper.notes.insert(0, f"The file has no entry for {env}, so this is its `{used}` entry, as in RL Zoo.")
    return mapper.conversion(f"{name}-{env}", entry)


def _entry(document: Document, key: Any) -> Document:
    if not isinstance(document.data[key], dict):
        raise InputError(f"{document.where(str(key))}: {key} is no entry: it holds no keys. Is it indented too little?")
    inner = {path.removeprefix(f"{key}."): it for path, it in document.origins.items() if path.startswith(f"{key}.")}
    places = {"": document.where(str(key)), "file": document.origins[""], "entry": str(key)}
    return Document(document.data[key], document.folder, inner | places)


def _algorithm(given: str | None, entry: Document) -> str:
    """Only a file's name tells it."""
    file = entry.origins.get("file", entry.origins[""])
    text = (given or Path(file).stem).strip().lower()
    known = [name for name in (*_NEAREST, *TRANSLATORS) if re.search(rf"(?<![a-z]){name}(?![a-z])", text)]
    if known and known[0] in _NEAREST:
        raise InputError(f"{file} is for {known[0]}, which steadyrl lacks. The nearest is {_NEAREST[known[0]]}.")
    if len(known) != 1:
        problem = f"{given} is no algorithm that converts" if given else f"The name {file} does not tell the algorithm"
        raise InputError(f"{problem}. Give --algorithm, one of {', '.join(TRANSLATORS)}.")
    return known[0]


def _given(entry: Mapping[str, Any]) -> dict[str, Any]:
    """By dotted path. A class, as a dict from Python may hold, is known by its name."""
    given = {}
    for key, value in entry.items():
        if isinstance(value, str) and (key in _SECTIONS or key == "replay_buffer_class"):
            value = parsed(key, value)
        for path, own in _by_key(str(key), value) if key in _SECTIONS else [(str(key), value)]:
            given[path] = f"{own.__module__}.{own.__name__}" if isinstance(own, type) else own
    return given


def _by_key(key: str, value: Any) -> list[tuple[str, Any]]:
    if not isinstance(value, dict) or key.endswith("net_arch"):
        return [(key, value)]
    if not value:
        return [(key, True if key == "normalize" else None)]
    return [pair for name, inner in value.items() for pair in _by_key(f"{key}.{name}", inner)]
