"""A resolved config written out: the config.yaml from which the run repeats."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from steadyrl.config.policies import DEFAULT_POLICY, sections_of, unused_keys
from steadyrl.config.schema import POLICY_SECTIONS
from steadyrl.config.storing import plain, stored_name
from steadyrl.core.references import Reference
from steadyrl.nets.policy_spec import PolicySpec


class WrittenConfig(NamedTuple):
    data: dict[str, Any]
    references: list[Reference]  # the user's code that it names


def written_out(settings: Mapping[str, Any], policy_specs: Mapping[str, PolicySpec]) -> WrittenConfig:
    references: list[Reference] = []

    def name(reference: Reference) -> str:
        references.append(reference)
        return stored_name(reference)

    data = plain({key: it for key, it in settings.items() if key not in (*POLICY_SECTIONS, "policies")}, name)
    policies = {policy: policy_sections(policy_spec, name) for policy, policy_spec in policy_specs.items()}
    # With several policies each is written out whole, so that none can inherit what is another's.
    sections = policies[DEFAULT_POLICY] if list(policies) == [DEFAULT_POLICY] else {"policies": policies}
    last = {key: data.pop(key) for key in ("numerics", "resources", "changes")}
    return WrittenConfig({key: it for key, it in (data | sections | last).items() if it not in ({}, [])}, references)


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
