"""From a file or a dict to conversions: its experiments, their algorithms and their grids."""

import itertools
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from steadyrl.config.conversion import Conversion, Found, Fraction, Positive, brief
from steadyrl.core.documents import Document
from steadyrl.core.errors import InputError, SettingError, suggestion
from steadyrl.core.validation import located
from steadyrl.rllib.callbacks import translate_callbacks
from steadyrl.rllib.connectors import translate_connectors, translate_observations, translate_scales
from steadyrl.rllib.envs import EnvInfo, Probe, is_atari, translate_env, translate_episodes
from steadyrl.rllib.keys import Mapper
from steadyrl.rllib.off_policy import translate_off_policy
from steadyrl.rllib.offline import translate_offline
from steadyrl.rllib.on_policy import translate_ppo, translate_v_trace
from steadyrl.rllib.plain import plain
from steadyrl.rllib.policies import translate_policies
from steadyrl.rllib.ranges import Search
from steadyrl.rllib.resources import translate_learners
from steadyrl.rllib.run import translate_run
from steadyrl.rllib.schedulers import translate_schedulers
from steadyrl.rllib.unmapped import record_unmapped

_TRANSLATORS = {
    "ppo": translate_ppo,
    **dict.fromkeys(("appo", "impala"), translate_v_trace),
    **dict.fromkeys(("dqn", "apex", "sac", "td3", "ddpg"), translate_off_policy),
    **dict.fromkeys(("bc", "marwil", "iql", "cql"), translate_offline),
}
_ALGORITHMS = {name.upper(): name for name in _TRANSLATORS} | {"APEX_DQN": "apex", "APEXDQN": "apex"}
_CONVERTED = ", ".join(map(str.upper, _TRANSLATORS))
_NEAREST = {
    "PPO, with policy_lag: 1 so that collecting overlaps learning": "DDPPO",
    "IMPALA": "A3C",
    "PPO": "A2C PG ES ARS MAML MBMPO MADDPG QMIX ALPHAZERO ALPHASTAR",
    "TD3": "APEX_DDPG",
    "SAC": "RNNSAC TQC DREAMER DREAMERV3",
    "DQN": "SIMPLEQ R2D2 SLATEQ RAINBOW",
    "IQL": "CRR DT",
}
_TELLING_KEYS = {
    "CQL": "min_q_weight",
    "IQL": "expectile",
    "MARWIL": "vf_coeff beta",
    "APPO": "vtrace clip_param",
    "IMPALA": "vtrace",
    "PPO": "clip_param",
    "TD3": "smooth_target_policy",
    "SAC": "twin_q",
    "DQN": "double_q",
}
_MOST_CONFIGS = 100


def from_rllib(config: Any, algorithm: Any = None, *, stop: Mapping[str, Any] | None = None) -> Conversion:
    """Converts an RLlib config: a dict, an `AlgorithmConfig`, or an experiment with `run` and `config`.

    `algorithm` is RLlib's name, such as "PPO", or its class. `print` the result for what became of each key, and pass
    its `config` to `Trainer`, or to `tune.run` if it has ranges.
    """
    data = config.to_dict() if hasattr(config, "to_dict") else config
    if hasattr(config, "to_dict"):
        algorithm = algorithm or getattr(config, "algo_class", None) or type(config).__name__.removesuffix("Config")
    document = Document.of(plain(dict(data)) if isinstance(data, Mapping) else data)
    (name, experiment), *others = experiments_in(document, algorithm).items()
    conversions = convert(name, experiment.overridden({"stop": stop} if stop else {}, "stop"), computes=True)
    if others or len(conversions) > 1:
        raise InputError(
            "This makes several configs: it has several experiments, or a grid that no one setting of ours can hold. "
            "Convert them one by one, or give the config to Tuner."
        )
    return conversions[0]


def is_rllib(data: Mapping[str, Any]) -> bool:
    """Whether these are RLlib's experiments, and no config of ours."""
    return _is_experiment(data) or (bool(data) and all(map(_is_experiment, data.values())))


def experiments_in(document: Document, algorithm: Any = None) -> dict[str, Document]:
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


def convert(name: str, experiment: Document, *, computes: bool = False) -> list[Conversion]:
    """A grid stays one where it can, and otherwise makes a config for each value. See `Search` for `computes`."""
    with located(experiment):
        found = _conversions(name, plain(experiment.data), experiment, Probe(experiment.folder), computes)
        return list(found)


def _conversions(
    name: str, data: dict[str, Any], source: Document, probe: Probe, computes: bool
) -> Iterator[Conversion]:
    search = Search(data, lambda point: _translate(point, probe).conversion(name, source), computes=computes)
    grids = [axis for axis in search.misfits if axis.is_grid]
    if (count := math.prod(len(axis.tried) for axis in grids)) > _MOST_CONFIGS:
        raise SettingError("config", f"has a grid that makes {count:,} configs. Shrink it to {_MOST_CONFIGS}.")
    if grids:
        for values in itertools.product(*(axis.tried for axis in grids)):
            own = "-".join([name, *(f"{axis.place[-1]}={brief(value)}" for axis, value in zip(grids, values))])
            yield from _conversions(own, search.fixed(dict(zip(grids, values))), source, probe, computes)
    elif search.misfits:
        axis = search.misfits[0]
        remedy = (
            f"no one setting of ours can hold this range, so it is {brief(axis.tried[0])}; give the config to Tuner"
        )
        path = ".".join(map(str, axis.place))
        for conversion in _conversions(name, search.fixed({axis: axis.tried[0]}), source, probe, computes):
            for place, entry in enumerate(conversion.entries):
                if f"{path}.".startswith(f"{entry.key}.") or entry.key.startswith(f"{path}."):
                    conversion.entries[place] = entry._replace(value=axis.domain, fate="unsupported", detail=remedy)
            yield conversion
    else:
        yield search.conversion()


def _is_experiment(value: Any) -> bool:
    return isinstance(value, dict) and ("run" in value or ("config" in value and "env" in value))


def _translate(experiment: dict[str, Any], probe: Probe) -> Mapper:
    for section in ("config", "stop"):
        if not isinstance(experiment.get(section) or {}, dict):
            raise SettingError(section, "must hold keys, each indented on a line of its own.")
    env = experiment.get("env") or (experiment.get("config") or {}).get("env")
    mapper = Mapper(experiment, _algorithm(experiment.get("run")), is_atari=is_atari(env))
    info = translate_connectors(mapper, translate_env(mapper, probe), probe)
    iteration = _learning(mapper, info)
    translate_learners(mapper)
    translate_policies(mapper, info, _learning)
    translate_episodes(mapper, info)
    translate_run(mapper, info, iteration)
    translate_schedulers(mapper)
    translate_callbacks(mapper, info)
    record_unmapped(mapper)
    if "model.custom" not in mapper.config:
        mapper.note("The networks start from other random weights than RLlib's, of a somewhat different size.")
    mapper.note(f"The config was read by the {mapper.stack} API stack's rules, since {mapper.why_stack}.")
    return mapper


def _learning(mapper: Mapper, info: EnvInfo) -> int:
    """All that a policy may override. Returns the steps of one of RLlib's iterations."""
    mapper.put("algorithm.name", mapper.algorithm, Found(None, "run"))
    mapper.carry("algorithm.gamma", Fraction, 0.99, "gamma")
    mapper.carry("algorithm.adam_epsilon", Positive, 1e-8, "adam_epsilon")
    translate_observations(mapper)
    translate_scales(mapper, info)
    return _TRANSLATORS[mapper.algorithm](mapper, info)


def _algorithm(run: Any) -> str:
    if run is None:
        raise SettingError("run", f"is missing. Name the algorithm, one of {_CONVERTED}.")
    name = str(getattr(run, "__name__", run)).strip().upper().replace("APE-X", "APEX").replace("-", "_")
    if (name := name.removeprefix("CONTRIB/").removesuffix("TRAINER")) in _ALGORITHMS:
        return _ALGORITHMS[name]
    nearest = next((f" The nearest is {it}." for it, names in _NEAREST.items() if name in names.split()), "")
    remedy = nearest or suggestion(name, _ALGORITHMS) or f" It converts {_CONVERTED}."
    raise SettingError("run", f"is {brief(run)}, which steadyrl cannot convert.{remedy}")
