"""Each policy's sections: the algorithm's defaults, under the config's top level, under the policy's own."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from steadyrl.algorithms import BUILT_IN
from steadyrl.config.schema import POLICY_SECTIONS, RunSettings
from steadyrl.config.stand_ins import section_classes, stand_in
from steadyrl.config.storing import plain
from steadyrl.core.errors import SettingError, suggestion
from steadyrl.core.references import Code, Reference
from steadyrl.core.settings import Settings
from steadyrl.core.tree import dotted, merged
from steadyrl.core.validation import validate

if TYPE_CHECKING:  # a bad config is refused before torch is imported
    from steadyrl.nets.algorithm import Algorithm
    from steadyrl.nets.policy_spec import PolicySpec


DEFAULT_POLICY, DEFAULT_ALGORITHM, DEFAULT_WITH_DATA = "default", "ppo", "bc"


@dataclass(frozen=True)
class PolicyConfig:
    """What the user said of one policy."""

    name: str
    reference: Reference
    given: dict[str, Any]  # by section
    own_keys: frozenset[str]  # those given under `policies.NAME`
    folder: Path

    @classmethod
    def read(cls, name: str, top: Mapping[str, Any], own: Mapping[str, Any], folder: Path) -> PolicyConfig:
        top_name, own_name = (_algorithm_name(it.get("algorithm", {})) for it in (top, own))
        if own_name not in (None, top_name or DEFAULT_ALGORITHM):  # another algorithm's keys would not fit it
            top = {section: top.get(section, {}) for section in ("observations", "actions")}
        given = merged({section: top.get(section, {}) for section in POLICY_SECTIONS}, own)
        algorithm = own_name or top_name or DEFAULT_ALGORITHM
        key = f"policies.{name}.algorithm.name" if own_name else "algorithm.name"
        reference = _find_algorithm(key, algorithm, folder)
        is_built_in = algorithm in list(BUILT_IN)
        given["algorithm"] = {**given["algorithm"], "name": algorithm if is_built_in else reference}
        policy = cls(name, reference, given, frozenset(dotted(own)), folder)
        if is_built_in:
            with policy.placing_errors():
                for section in POLICY_SECTIONS:
                    validate(stand_in(f"{algorithm}.{section}"), given[section], section)
        return policy

    @property
    def algorithm(self) -> type[Algorithm]:
        return self.reference.load()

    @property
    def classes(self) -> dict[str, type[Settings]]:
        return section_classes(self.algorithm)

    def sections(self, defaults: Mapping[str, Any]) -> dict[str, Any]:
        with self.placing_errors():
            return {
                section: validate(cls, self._with_code(cls, section, defaults.get(section, {})), section)
                for section, cls in self.classes.items()
            }

    @contextmanager
    def placing_errors(self) -> Iterator[None]:
        """A mistake in a key that the policy sets itself is reported there."""
        try:
            yield
        except SettingError as error:
            if any(f"{key}.".startswith(f"{error.key}.") or error.key.startswith(f"{key}.") for key in self.own_keys):
                raise SettingError(f"policies.{self.name}.{error.key}", error.problem) from None
            raise

    def _with_code(self, cls: type[Settings], section: str, defaults: Mapping[str, Any]) -> dict[str, Any]:
        data = merged(defaults, self.given[section])
        for key, field in cls.model_fields.items():
            is_code = any(isinstance(mark, Code) for mark in field.metadata)
            if is_code and (callable(value := data.get(key)) or (isinstance(value, str) and ":" in value)):
                data[key] = Reference.find(f"{section}.{key}", value, self.folder)
        return data


def read_policies(settings: RunSettings, scripted: Collection[str], folder: Path) -> dict[str, PolicyConfig]:
    mapping = settings.policy_map if isinstance(settings.policy_map, dict) else {}
    mapped = {agent: name for agent, name in mapping.items() if name not in scripted}
    if mapping and not mapped:
        raise SettingError("policy_map", "names only scripted players, so nothing would learn. Give an agent a policy.")
    names = list(dict.fromkeys([*settings.policies, *mapped.values()])) or [DEFAULT_POLICY]
    if settings.policies:
        for agent, name in mapped.items():
            if name not in settings.policies:
                hint = suggestion(name, [*settings.policies, *scripted]) or " Add it there."
                raise SettingError(f"policy_map.{agent}", f"is {name!r}, which is not under policies.{hint}")
    top = {section: getattr(settings, section) for section in POLICY_SECTIONS}
    own = {name: sections.model_dump(exclude_unset=True) for name, sections in settings.policies.items()}
    named = any(_algorithm_name(it.get("algorithm", {})) for it in (top, *own.values()))
    if settings.data and not named:
        top["algorithm"] = {**top["algorithm"], "name": DEFAULT_WITH_DATA}
    top_name = _algorithm_name(top["algorithm"]) or DEFAULT_ALGORITHM
    if all(_algorithm_name(own.get(name, {}).get("algorithm", {})) not in (None, top_name) for name in names):
        for key in dotted({section: top[section] for section in ("algorithm", "model")}):
            problem = f"would have no effect, since it is for {top_name} and every policy names another algorithm."
            raise SettingError(key, f"{problem} Move it under each policy, or set algorithm.name to theirs.")
    return {name: PolicyConfig.read(name, top, own.get(name, {}), folder) for name in names}


def unused_keys(policy_spec: PolicySpec) -> dict[str, str]:
    sections = sections_of(policy_spec).items()
    unused = {f"{name}.{key}": why for name, own in sections for key, why in own.unused(policy_spec.spaces).items()}
    return unused if policy_spec.settings.guards else unused | {"model.log_std_bounds": "algorithm.guards is false"}


def has_own_critic(policy_spec: PolicySpec) -> bool:
    """One that can read other keys than the actor."""
    return hasattr(policy_spec.model, "critic_keys") and "model.critic_keys" not in unused_keys(policy_spec)


def sections_of(policy_spec: PolicySpec) -> dict[str, Any]:
    sections = policy_spec.settings, policy_spec.model, policy_spec.observations, policy_spec.actions
    return dict(zip(POLICY_SECTIONS, sections))


def policy_sections(policy_spec: PolicySpec, reference: Callable[[Reference], Any]) -> dict[str, Any]:
    """Every key that has an effect."""
    sections = plain(sections_of(policy_spec), reference)
    specs = sections["observations"]["specs"]
    specs |= {key: {name: it for name, it in spec.items() if it is not None} for key, spec in specs.items()}
    for path in unused_keys(policy_spec):
        *parents, key = path.split(".")
        section = sections
        for parent in parents:
            section = section.get(parent) or {}
        section.pop(key, None)
    return {name: section for name, section in sections.items() if section}


def _algorithm_name(section: Mapping[str, Any]) -> Any:
    name = section.get("name")
    return name.lower().replace("-", "") if isinstance(name, str) and ":" not in name else name


def _find_algorithm(key: str, name: Any, folder: Path) -> Reference:
    if name in list(BUILT_IN):
        return Reference(key, BUILT_IN[name])
    if not (callable(name) or isinstance(name, Reference) or (isinstance(name, str) and ":" in name)):
        hint = suggestion(str(name), BUILT_IN) or f" Use {', '.join(BUILT_IN)}, or file.py:Class for your own."
        raise SettingError(key, f"is {name!r}, which is not an algorithm.{hint}")
    from steadyrl.nets.algorithm import Algorithm

    reference = name if isinstance(name, Reference) else Reference.find(key, name, folder)
    if not (isinstance(found := reference.load(), type) and issubclass(found, Algorithm)):
        raise SettingError(key, "must name a subclass of steadyrl.extend.Algorithm.")
    return reference
