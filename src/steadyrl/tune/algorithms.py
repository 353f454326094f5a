"""Tunes steadyrl's trainer by an algorithm's name, as in `Tuner("PPO")`, over a config of steadyrl's or of RLlib's.

An RLlib config is searched in its own keys, and each trial's is converted as the trial starts.
"""

import functools
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

from steadyrl.config.config import Config, document_of
from steadyrl.config.schema import RunSettings
from steadyrl.core.errors import InputError, SettingError
from steadyrl.rllib import from_rllib, own_metric, under_rllibs_names
from steadyrl.tune import native
from steadyrl.tune.analysis import ExperimentAnalysis
from steadyrl.tune.experiment import Experiment
from steadyrl.tune.registry import ENVS
from steadyrl.tune.values import MISSING, lookup

_SHARED_KEYS = {"env", "env_config", "seed", "model", "callbacks", "policies"}  # which both libraries have
_OWN_KEYS = {*RunSettings.model_fields, "algorithm", "tune"} - _SHARED_KEYS


def run(
    name: str,
    config: Any,
    settings: Mapping[str, Any],
    out: str | os.PathLike[str] | None,
    verbose: bool,
    experiment: Experiment,
) -> ExperimentAnalysis:
    if config is None:
        raise InputError(
            f"To tune {name} as an algorithm, give its config, with at least an env. If it is a file, there is none of "
            "that name; if it is your own trainable, call register_trainable first."
        )
    if isinstance(config, Config | str | os.PathLike) or _is_ours(config, name):
        document: Any = document_of(config)
        named = section if isinstance(section := document.data.get("algorithm"), str) else lookup(section, "name")
        if named is not MISSING and str(named).lower() != name.lower():
            raise SettingError("algorithm.name", f"is {named}, but the algorithm to tune is {name}. Remove it.")
        overrides: dict[str, Any] = {"algorithm.name": name.lower()} if named is MISSING else {}
        if isinstance(env := document.data.get("env"), str) and env in ENVS:
            overrides["env"] = functools.partial(_created, ENVS[env])
        dialect = native.Dialect(None, own_metric, under_rllibs_names)
    else:
        document, overrides = dict(config.to_dict() if hasattr(config, "to_dict") else config), {}
        dialect = native.Dialect(_Converter(name, settings.get("seed", 0)), own_metric, under_rllibs_names)
    return native.run(document, overrides, settings, out, verbose, experiment, dialect)


def _is_ours(config: Any, name: str) -> bool:
    """Where the keys do not tell, the name does: RLlib's is in capitals."""
    if hasattr(config, "to_dict"):
        return False
    if not isinstance(config, Mapping):
        raise InputError(f"To tune {name}, give a dict or RLlib's AlgorithmConfig, not {config!r}.")
    if config.keys() <= _SHARED_KEYS:
        model = config.get("model")
        return "hidden" in model if isinstance(model, Mapping) and model and name.isupper() else not name.isupper()
    return len(config.keys() & _OWN_KEYS) > len(config.keys() - _OWN_KEYS - _SHARED_KEYS) or "algorithm" in config


def _created(creator: Callable[..., Any], env_config: dict[str, Any]) -> Any:
    return creator(env_config)


class _Converter:
    def __init__(self, name: str, seed: int) -> None:
        self._name, self._seed, self._has_told = name, seed, False

    def __call__(self, config: dict[str, Any], point: int) -> dict[str, Any]:
        if config.get("seed") is None:  # RLlib would seed each trial at random
            config = config | {"seed": self._seed + point}
        conversion = from_rllib(config, self._name)
        if conversion.unsupported:
            keys = "".join(f"\n  {it.key.removeprefix('config.')}: {it.detail}" for it in conversion.unsupported)
            raise InputError(f"These keys of the RLlib config are not supported. Remove them to go on without.{keys}")
        if not self._has_told:
            self._has_told = True
            heading = "Each trial's config is converted from RLlib's, as this one is. The study's own `stop` ends it."
            print(f"{heading}\n{conversion}\n", file=sys.stderr)
        return conversion.config
