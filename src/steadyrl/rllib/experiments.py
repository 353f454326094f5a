"""From a file or a dict to conversions: its experiments, their algorithms and their grids."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from steadyrl.config.conversion import Conversion, Found, Fraction, Positive, brief
from steadyrl.core.documents import Document
from steadyrl.core.errors import InputError, SettingError, suggestion
from steadyrl.core.validation import located
from steadyrl.rllib.algorithms import translate_observations, translate_off_policy, translate_ppo, translate_v_trace
from steadyrl.rllib.common import EnvInfo, translate_env, translate_run
from steadyrl.rllib.keys import Mapper, record_unmapped

_TRANSLATORS = {
    "ppo": translate_ppo,
    "appo": translate_v_trace,
    "impala": translate_v_trace,
    "dqn": translate_off_policy,
    "apex": translate_off_policy,
    "sac": translate_off_policy,
}
_ALGORITHMS = {name.upper(): name for name in _TRANSLATORS} | {"APEX_DQN": "apex", "APEXDQN": "apex"}
_CONVERTED = ", ".join(map(str.upper, _TRANSLATORS))
_NEAREST = {
    "PPO, with policy_lag: 1 so that collecting overlaps learning": "DDPPO",
    "IMPALA": "A3C",
    "PPO": "A2C PG ES ARS MAML MBMPO MADDPG QMIX ALPHAZERO ALPHASTAR",
    "td3, set up by hand": "DDPG TD3 APEX_DDPG",
    "SAC": "RNNSAC TQC DREAMER DREAMERV3",
    "DQN": "SIMPLEQ R2D2 SLATEQ RAINBOW",
    "SAC, which needs a live env in place of stored data": "CQL CRR IQL BC MARWIL DT",
}
_TELLING_KEYS = {
    "APPO": "vtrace clip_param",
    "IMPALA": "vtrace",
    "PPO": "clip_param",
    "SAC": "twin_q",
    "DQN": "double_q",
}
_MOST_POINTS, _MOST_CONFIGS = 2000, 100
_ABSENT = object()

Place = tuple[Any, ...]  # keys and indices, from the experiment down
Point = tuple[int, ...]  # an index into each axis of a grid


def from_rllib(config: Any, algorithm: str | None = None, *, stop: Mapping[str, Any] | None = None) -> Conversion:
    """Converts an RLlib config: a dict, an `AlgorithmConfig`, or an experiment with `run` and `config`.

    `algorithm` is RLlib's name, such as "PPO". `print` the result for what became of each key, and pass its `config`
    to `Trainer`.
    """
    data = config.to_dict() if hasattr(config, "to_dict") else config
    if hasattr(config, "to_dict"):
        algorithm = algorithm or type(config).__name__.removesuffix("Config")
    if isinstance(data, Mapping) and dataclasses.is_dataclass(model := data.get("_model_config")):
        # The new stack's DefaultModelConfig. Its one default that is not the algorithm's own is to share layers.
        own = (it.name for it in dataclasses.fields(model) if getattr(model, it.name) not in (it.default, [], {}))
        data = {**data, "_model_config": {name: getattr(model, name) for name in (*own, "vf_share_layers")}}
    (name, experiment), *others = experiments_in(Document.of(data), algorithm).items()
    conversions = convert(name, experiment.overridden({"stop": stop} if stop else {}, "stop"))
    if others or len(conversions) > 1:
        raise InputError(
            "This makes several configs: it has several experiments, or a grid over a key that decides more than one "
            "setting, such as num_workers. Convert them one by one."
        )
    return conversions[0]


def is_rllib(data: Mapping[str, Any]) -> bool:
    """Whether these are RLlib's experiments, and no config of ours."""
    return _is_experiment(data) or (bool(data) and all(map(_is_experiment, data.values())))


def experiments_in(document: Document, algorithm: str | None = None) -> dict[str, Document]:
    """By name. A config on its own, such as Tune's params.json, is one experiment."""
    data, origins, name = document.data, document.origins, Path(document.origins[""]).stem
    if _is_experiment(data):
        found = {name: document}
    elif any(map(_is_experiment, data.values())):
        found = {}
        for key, own in data.items():
            place = document.where(str(key))
            if not _is_experiment(own):
                raise InputError(f"{place}: {key} is no experiment: it has no `run`. Is it indented too little?")
            inner = {path.removeprefix(f"{key}."): it for path, it in origins.items() if path.startswith(f"{key}.")}
            found[str(key)] = Document(own, document.folder, inner | {"": place})
    elif not data:
        raise InputError(f"{origins['']} is empty. Give an experiment with `run`, `env` and `config`.")
    else:
        run = next((it for it, keys in _TELLING_KEYS.items() if data.keys() >= set(keys.split())), None)
        inner = {f"config.{path}": it for path, it in origins.items() if path}
        found = {name: Document({"run": run, "config": data}, document.folder, inner | {"": origins[""]})}
    return {name: it.overridden({"run": algorithm} if algorithm else {}, "the algorithm") for name, it in found.items()}


def convert(name: str, experiment: Document) -> list[Conversion]:
    """A grid over a key that decides one of our settings stays a grid. Any other makes a config for each value."""
    with located(experiment):
        axes = dict(_grids(experiment.data, ()))
        if (size := math.prod(map(len, axes.values()))) > _MOST_POINTS:
            problem = f"has a grid of {size:,} points, over {_MOST_POINTS:,}."
            raise SettingError("config", f"{problem} Convert one point, then add the grid.")
        seen: dict[str, EnvInfo] = {}
        mappers = {
            point: _translate(_at(experiment.data, axes, point), experiment.folder, seen)
            for point in itertools.product(*(range(len(values)) for values in axes.values()))
        }
        decided = [_decided_by(axis, mappers) for axis in range(len(axes))]
        split = [axis for axis, keys in enumerate(decided) if not _stays_a_grid(keys, decided, mappers)]
        parts: dict[Point, dict[Point, Mapper]] = {}
        for point, mapper in mappers.items():
            parts.setdefault(tuple(point[axis] for axis in split), {})[point] = mapper
        if len(parts) > _MOST_CONFIGS:
            raise SettingError("config", f"has a grid that makes {len(parts)} configs. Shrink it to {_MOST_CONFIGS}.")
    places, conversions = list(axes), []
    for chosen, own in parts.items():
        labels = (f"{places[axis][-1]}={brief(axes[places[axis]][index])}" for axis, index in zip(split, chosen))
        kept = {axis: keys for axis, keys in enumerate(decided) if axis not in split}
        conversions.append(_joined("-".join([name, *labels]), experiment, own, kept))
    return conversions


def _is_experiment(value: Any) -> bool:
    return isinstance(value, dict) and ("run" in value or ("config" in value and "env" in value))


def _translate(experiment: dict[str, Any], folder: Path, seen: dict[str, EnvInfo]) -> Mapper:
    for section in ("config", "stop"):
        if not isinstance(experiment.get(section) or {}, dict):
            raise SettingError(section, "must hold keys, each indented on a line of its own.")
    mapper = Mapper(experiment, _algorithm(experiment.get("run")))
    mapper.put("algorithm.name", mapper.algorithm, Found(None, "run"))
    info = translate_env(mapper, folder, seen)
    mapper.carry("algorithm.gamma", Fraction, 0.99, "gamma")
    mapper.carry("algorithm.adam_epsilon", Positive, 1e-8, "adam_epsilon")
    translate_observations(mapper)
    iteration = _TRANSLATORS[mapper.algorithm](mapper, info)
    translate_run(mapper, info, iteration)
    record_unmapped(mapper)
    return mapper


def _algorithm(run: Any) -> str:
    if run is None:
        raise SettingError("run", f"is missing. Name the algorithm, one of {_CONVERTED}.")
    name = str(getattr(run, "__name__", run)).strip().upper().replace("APE-X", "APEX").replace("-", "_")
    if (name := name.removeprefix("CONTRIB/").removesuffix("TRAINER")) in _ALGORITHMS:
        return _ALGORITHMS[name]
    nearest = next((f" The nearest is {it}." for it, names in _NEAREST.items() if name in names.split()), "")
    remedy = nearest or suggestion(name, _ALGORITHMS) or f" It converts {_CONVERTED}."
    raise SettingError("run", f"is {brief(run)}, which steadyrl cannot convert.{remedy}")


def _grids(node: Any, place: Place) -> Iterator[tuple[Place, list[Any]]]:
    if type(node) is dict and "grid_search" in node:
        if len(node) > 1 or not isinstance(node["grid_search"], list | tuple) or not node["grid_search"]:
            raise SettingError(".".join(map(str, place)), "must be {grid_search: [...]} with some values, and no more.")
        yield place, list(node["grid_search"])
    elif type(node) in (dict, list):
        for key, child in node.items() if type(node) is dict else enumerate(node):
            yield from _grids(child, (*place, key))


def _at(data: dict[str, Any], axes: dict[Place, list[Any]], point: Point) -> dict[str, Any]:
    data = Document.of(data).data
    for ((*parents, last), values), index in zip(axes.items(), point):
        node = data
        for parent in parents:
            node = node[parent]
        node[last] = values[index]
    return data


def _decided_by(axis: int, mappers: dict[Point, Mapper]) -> set[str]:
    """Our keys that change along one axis."""
    keys = set()
    for point, mapper in mappers.items():
        here, first = mapper.config, mappers[(*point[:axis], 0, *point[axis + 1 :])].config
        keys |= {key for key in here | first if repr(here.get(key, _ABSENT)) != repr(first.get(key, _ABSENT))}
    return keys


def _stays_a_grid(keys: set[str], decided: list[set[str]], mappers: dict[Point, Mapper]) -> bool:
    is_alone = all(sum(key in others for others in decided) == 1 for key in keys)
    return len(keys) <= 1 and is_alone and all(keys <= mapper.config.keys() for mapper in mappers.values())


def _joined(name: str, experiment: Document, mappers: dict[Point, Mapper], grids: dict[int, set[str]]) -> Conversion:
    first = next(iter(mappers.values()))
    flat = dict(first.config)
    for axis, keys in grids.items():
        for key in keys:
            by_index = {point[axis]: mapper.config[key] for point, mapper in mappers.items()}
            flat[key] = {"grid_search": list(by_index.values())}
            flat["tune.metric"] = "return_mean"
    entries = {}
    for key in dict.fromkeys(key for mapper in mappers.values() for key in mapper.given):
        own = [mapper.entries[key] for mapper in mappers.values() if key in mapper.entries]
        values = list({repr(entry.value): entry.value for entry in own}.values())
        entry = max(own, key=lambda entry: (entry.fate == "unsupported", entry.fate == "changed"))
        entries[key] = entry if len(values) == 1 else entry._replace(value={"grid_search": values})
    first.config, first.entries = flat, entries
    return first.conversion(name, experiment)
