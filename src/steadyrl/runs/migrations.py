"""Every change to a stored format. What an earlier release wrote is brought up to date here, as it is read."""

from typing import Any

from steadyrl.core.tree import State

FORMAT_VERSION = 1


def upgraded_policies(state: State) -> State:
    """The content of `policy/`."""
    return state


def upgraded_checkpoint(state: State) -> State:
    return state


def config_overrides(config: dict[str, Any], policies: State) -> dict[str, Any]:
    """What a format 1 `config.yaml` left unsaid, by dotted path. `policies` are the run's."""
    return {}
