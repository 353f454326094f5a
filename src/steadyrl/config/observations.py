"""Resolves a policy's observation specs, and says what they came to."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from steadyrl.config.policies import PolicyConfig
from steadyrl.core.errors import SettingError
from steadyrl.core.spaces import Spaces
from steadyrl.core.tree import Tree
from steadyrl.nets.custom import rllib_base
from steadyrl.nets.custom_rllib import raw_specs
from steadyrl.nets.observation_specs import Evidence, Kind, ObservationSpec, completed, with_kind
from steadyrl.nets.observations import ObservationSettings, Preprocessor, select_keys
from steadyrl.nets.policy_spec import PolicySpec


@dataclass(frozen=True)
class Hints:
    """What is known besides the config and the spaces. A saved policy needs none, since its specs are complete."""

    first: Tree = field(default_factory=dict)  # the env's first observation
    inherited: Mapping[str, Any] = field(default_factory=dict)  # the specs of the run that gives the first weights
    initial: Mapping[str, Any] | None = None  # all its sections, when the run begins. A state_dict file has none
    unconverted: tuple[Kind, ...] = ()  # the kinds that the user's module cannot take as floats


class SpecResolver:
    """In two steps, since an algorithm's defaults follow the kinds, and the rest of a spec follows those defaults."""

    def __init__(self, spaces: Spaces, given: ObservationSettings, hints: Hints, *, own_model: bool) -> None:
        """`given` holds only what the user said."""
        space = spaces.observation
        self._asked = "normalize" in given.model_fields_set
        self._evidence = {
            key: Evidence(key, part, hints.first.get(key), own_model, bool(space.padding_of(key)), hints.unconverted)
            for key, part in space.parts.items()
        }
        said = _by_key(given.specs, {key: dict(hints.inherited.get(key, {})) for key in space.parts})
        treated = {key for it in given.treatments if it.key for key in _inside(it.key, space.parts)}
        self._specs = {key: with_kind(said[key], it, as_numbers=key in treated) for key, it in self._evidence.items()}
        wants_numbers = given.normalize or any(it.key is None for it in given.treatments)
        if wants_numbers and not any(spec.kind in ("vector", "image") for spec in self._specs.values()):
            self._specs = {key: with_kind(said[key], it, as_numbers=True) for key, it in self._evidence.items()}
        sides = {key: spec.image_sides(space.parts[key].shape) for key, spec in self._specs.items()}
        self.spaces = replace(spaces, images={key: it for key, it in sides.items() if it})

    def resolve(self, settings: ObservationSettings) -> ObservationSettings:
        """`settings` are the user's, over the defaults."""
        for key, spec in self._specs.items():
            if (spec.frame_stack or 1) > settings.frame_stack:
                problem = f"is {spec.frame_stack}, but only {settings.frame_stack} are kept."
                raise self._evidence[key].error("frame_stack", f"{problem} Raise observations.frame_stack.")
        specs = {
            key: completed(spec, self._evidence[key], normalize=settings.normalize, asked=self._asked)
            for key, spec in self._specs.items()
        }
        return settings.model_copy(update={"specs": specs})


def spec_resolver(policy: PolicyConfig, spaces: Spaces, hints: Hints) -> SpecResolver:
    given = policy.sections({})
    with policy.placing_errors():
        own_model = bool(given["model"].encoder or given["model"].custom)
        if given["model"].custom and rllib_base(custom := given["model"].custom.load()):
            hints = replace(hints, inherited={**raw_specs(custom, spaces), **hints.inherited})
        return SpecResolver(spaces, given["observations"], hints, own_model=own_model)


def resolve_policy(
    policy: PolicyConfig, spaces: Spaces, defaults: Mapping[str, Any], hints: Hints | None = None
) -> PolicySpec:
    resolver, sections = spec_resolver(policy, spaces, hints or Hints()), policy.sections(defaults)
    with policy.placing_errors():
        sections["observations"] = resolver.resolve(sections["observations"])
    return PolicySpec(resolver.spaces, policy.reference, *sections.values())


def describe_observations(policy_spec: PolicySpec, *, has_critic: bool) -> Iterator[str]:
    """A line for each key."""
    settings, observations = policy_spec.observations, Preprocessor(policy_spec.spaces, policy_spec.observations)
    actor = policy_spec.model.keys_of("actor", observations)
    critic = policy_spec.model.keys_of("critic", observations) if has_critic else actor
    for key, spec in settings.specs.items():
        part, frames = observations.parts[key], spec.frame_stack or settings.frame_stack
        readers = [role for role, keys in (("actor", actor), ("critic", critic)) if key in keys]
        steps = [
            spec.kind if spec.categories is None else f"{spec.categories} categories, one-hot",
            spec.channel_axis != "none" and len(part.shape) > 2 and f"channels {spec.channel_axis}",
            spec.offset and "less an offset",
            spec.scale not in (None, 1) and f"divided by {1 / (spec.scale or 1):.6g}",
            spec.is_normalized(settings.normalize) and "normalised",
            spec.dtype != "float32" and f"in {spec.dtype}",
            frames > 1 and f"{frames} frames",
            len(readers) < 2 and (f"read by the {readers[0]} only" if readers else "not read"),
        ]
        yield f"{key} {part.dtype}{list(part.shape)}: {', '.join(str(step) for step in steps if step)}"


def _by_key(given: Mapping[str, ObservationSpec], fields: dict[str, dict[str, Any]]) -> dict[str, ObservationSpec]:
    """Laid over `fields`. The spec of a nested dict holds for all that is in it, under the keys' own."""
    for name in sorted(given, key=len):
        try:
            chosen = select_keys(list(fields), [name], "observations.specs")
        except SettingError as error:
            raise SettingError(f"{error.key}.{name}", error.problem) from None
        for key in chosen:
            fields[key] |= {setting: value for setting, value in given[name] if value is not None}
    return {key: ObservationSpec(**own) for key, own in fields.items()}


def _inside(name: str, keys: Mapping[str, Any]) -> list[str]:
    return [key for key in keys if f"{key}/".startswith(f"{name}/")]
