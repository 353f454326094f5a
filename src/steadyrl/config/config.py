"""`Config`: what the user asked for, checked as far as it can be before an env exists."""

import itertools
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from steadyrl.algorithms import BUILT_IN
from steadyrl.config.data import check_offline_metric, with_data_defaults
from steadyrl.config.players import Players
from steadyrl.config.policies import read_policies
from steadyrl.config.schema import POLICY_SECTIONS, RunSettings
from steadyrl.config.stand_ins import stand_in
from steadyrl.config.stored_code import opened
from steadyrl.config.storing import check_nothing_is_missing
from steadyrl.core.documents import Document
from steadyrl.core.errors import InputError, SettingError
from steadyrl.core.references import Reference
from steadyrl.core.schedules import env_value, is_env_schedule
from steadyrl.core.settings import Live, Settings
from steadyrl.core.tree import dotted
from steadyrl.core.validation import located, validate
from steadyrl.data.settings import is_offline
from steadyrl.envs.source import EnvSource
from steadyrl.envs.wrappers import read_wrappers
from steadyrl.hooks.callbacks import check_callback
from steadyrl.hooks.limits import read_limits
from steadyrl.hooks.settings import EvaluationSettings
from steadyrl.runs.folder import RunFolder
from steadyrl.runs.storage import read_source

_DOMAINS = ("steadyrl.tune.domains", "ray.tune.search.sample")
_RANGES = {f"{step}{scale}{kind}" for step in ("", "q") for scale in ("", "log") for kind in ("uniform", "randint")}
_SEARCH_FORMS = {"grid_search", "choice", *_RANGES}


class Config:
    """A checked config. Settings read as attributes.

    ```python
    rl.Config("lander.yaml", {"algorithm.lr": 1e-4})
    rl.Config("CartPole-v1", seed=1).seed
    rl.Config(env=MyEnv, num_envs=4)
    ```

    In a policy's sections, a setting that was left out is None, since its default follows the env. A trainer's
    `config` has its value.

    Args:
        source: A YAML or JSON file, a recipe's name, an env's id, a dict or another `Config`.
        overrides: Settings by dotted path, which are laid over the source.
        **settings: Top-level settings, which are laid over it too.

    Raises:
        InputError: A key is unknown or a value is wrong. The message names the file and the line.
    """

    def __init__(
        self, source: "ConfigSource" = None, overrides: Mapping[str, Any] | None = None, **settings: Any
    ) -> None:
        given = {**_key_by_key(settings), **(overrides or {})}
        self._document = opened(document_of(source).overridden(given, "config"))
        with located(self._document):
            _refuse_misplaced_keys(self._document.data)
            for key, value in self._document.data.items():
                _refuse_search_spaces(key, value, self._document)
            top = validate(RunSettings, self._document.data)
            check_nothing_is_missing(self._document.data)
            _check_env_is_given(top)
            self._players = Players.read(top, self._document.folder)
            self._policies = read_policies(top, self._players.scripts, self._document.folder)
            if top.data:  # this imports torch
                top = with_data_defaults(top, self._policies, self._document)
            self._limits = read_limits(top.stop, self._policies, evaluates=top.evaluation.every is not None)
            if is_offline(top.data):
                for limit in self._limits:
                    check_offline_metric(limit.key, limit.metric)
            self._players.check_limits(top, self._limits)
            self._callbacks = tuple(Reference.find("callbacks", it, self._document.folder) for it in top.callbacks)
            for callback in self._callbacks:
                check_callback(callback)
            self._env_schedules = _env_schedules(top.env_config)
            first_values = {key: env_value(value, 0) for key, value in top.env_config.items()}
            wrappers = read_wrappers(top.wrappers, self._document.folder)
            for wrapper in wrappers:
                for value in dotted(wrapper.arguments).values():
                    check_nothing_is_missing({"wrappers": value})
            self._settings = top.model_copy(update={"wrappers": tuple(it.written() for it in wrappers)})
            self._env: EnvSource | None = None
            if top.env is not None:
                found = EnvSource.find(top.env, first_values, self._document.folder, wrappers, top.max_episode_steps)
                self._env = replace(found, spaces=top.spaces)
            for policy in self._policies.values():  # last, since this imports torch
                policy.sections({})
                if policy.algorithm.offline and not top.data:
                    raise SettingError("data", "is missing, and the algorithm learns from stored episodes. Name them.")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in RunSettings.model_fields:
            raise AttributeError(f"A config has no setting {name!r}.")
        if name in POLICY_SECTIONS:
            return _as_far_as_known(next(iter(self._policies.values())).sections({})[name])
        return getattr(self._settings, name)

    def __repr__(self) -> str:
        return f"Config({self.to_dict()!r})"

    def _evaluation_from(self, folder: Path) -> EvaluationSettings:
        """With the path of an opponent, if it is a run, starting from `folder`."""
        return self._settings.evaluation.located([*self._players.scripts, *self._policies], folder)

    def to_dict(self) -> dict[str, Any]:
        """A copy of the settings that were given. A trainer's config has all of them."""
        return Document.of(self._document.data).data


ConfigSource = Config | Document | Mapping[str, Any] | str | os.PathLike[str] | None


def document_of(source: ConfigSource) -> Document:
    if isinstance(source, Config):
        return source._document
    if isinstance(source, Document):
        return source
    if source is None or isinstance(source, Mapping):
        return Document.of(source or {})
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            f"A config is a path, an env's name or a dict, not a {type(source).__name__}. Try Config(env=...)."
        )
    return read_source(source)


def resource_overrides(workers: int | None, backend: str | None) -> dict[str, Any]:
    """`--workers` and `--backend` are short for these."""
    given = {"resources.workers": workers, "resources.backend": backend}
    return {key: value for key, value in given.items() if value is not None}


def _as_far_as_known(section: Settings) -> Settings:
    known = {name: value for name, value in section if name in section.model_fields_set or isinstance(value, Settings)}
    inner = {name: _as_far_as_known(value) for name, value in known.items() if isinstance(value, Settings)}
    return section.model_copy(update=dict.fromkeys(type(section).model_fields) | known | inner)


def _key_by_key(settings: Mapping[str, Any]) -> dict[str, Any]:
    """`algorithm={"lr": 0}` must not turn a file's SAC into the default PPO. One that has a name stands alone."""
    laid: dict[str, Any] = {}
    for key, value in settings.items():
        is_partial = key in POLICY_SECTIONS and isinstance(value, Mapping) and "name" not in value
        laid |= {f"{key}.{name}": inner for name, inner in value.items()} if is_partial else {key: value}
    return laid


def _refuse_misplaced_keys(data: Mapping[str, Any]) -> None:
    for key in data.keys() - RunSettings.model_fields.keys():
        for algorithm, section in itertools.product(BUILT_IN, ("algorithm", "model")):
            if key in stand_in(f"{algorithm}.{section}").model_fields:
                raise SettingError(key, f"is not a setting at the top level. Did you mean {section}.{key}?")


def _check_env_is_given(top: RunSettings) -> None:
    if top.env is not None:
        return
    if top.needs_env:
        raise SettingError("env", "is missing. Name one, such as CartPole-v1, or stored episodes under data.")
    for_envs = {"env_config": top.env_config, "wrappers": top.wrappers, "evaluation.every": top.evaluation.every}
    for key, value in for_envs.items():
        if value:
            raise SettingError(key, "needs an env, and there is none. Name one under env, or leave this out.")


def _refuse_search_spaces(key: str, value: Any, document: Document) -> None:
    """A section that is the user's own would hand one to the env or the model as if it were a value."""
    problem = "is a search space. Give it one value, or search with `steadyrl tune`."
    if any(base.__module__ in _DOMAINS for base in type(value).__mro__):
        raise SettingError(key, problem)
    if isinstance(value, dict) and len(value) == 1 and value.keys() <= _SEARCH_FORMS:
        is_stored = RunFolder.holds_run(document.folder) and document.where(key).startswith(f"{document.origins['']}:")
        if isinstance(next(iter(value.values())), list | tuple | range) and not is_stored:
            raise SettingError(key, f"{problem} A mapping that is meant as it stands needs another or a second key.")
    if isinstance(value, dict | list | tuple):
        for name, inner in value.items() if isinstance(value, dict) else enumerate(value):
            _refuse_search_spaces(f"{key}.{name}", inner, document)


def _env_schedules(env_config: Mapping[str, Any]) -> dict[str, Any]:
    schedules = {key: value for key, value in env_config.items() if is_env_schedule(value)}
    for key, value in schedules.items():
        check_env_schedule(f"env_config.{key}", value)
    return schedules


def check_env_schedule(key: str, value: Mapping[str, Any]) -> None:
    try:
        points = [(step, 0) for step, _ in value["schedule"]]
        Live().read(points)
    except (TypeError, ValueError):
        raise SettingError(key, "must be like {schedule: [[0, 1], [50_000, 2]]}, with steps that rise.") from None
    held = [it for _, it in value["schedule"]]
    if any(isinstance(it, float) for it in held) and not all(isinstance(it, int | float) for it in held):
        raise SettingError(key, "has a fraction, so it is linear between its points. Give it only numbers.")
