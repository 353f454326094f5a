"""The players that a config names besides its policies: scripts, and the function that assigns agents."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from steadyrl.config.schema import RunSettings
from steadyrl.core.errors import SettingError
from steadyrl.core.references import Reference
from steadyrl.hooks.limits import Limit

if TYPE_CHECKING:  # a bad config is refused before torch is imported
    pass

RANDOM = "random"


@dataclass(frozen=True)
class Players:
    """What a config says of its players before there is an env."""

    scripts: dict[str, Reference | None]  # None acts at random
    function: Reference | None  # `policy_map`, if it is one

    @classmethod
    def read(cls, settings: RunSettings, folder: Path) -> Players:
        scripts: dict[str, Reference | None] = {} if RANDOM in settings.policies else {RANDOM: None}
        for name, target in settings.scripted.items():
            if name in settings.policies:
                raise SettingError(f"scripted.{name}", "has the name of a policy. Rename one of them.")
            scripts[name] = _function(f"scripted.{name}", target, folder)
        mapped = isinstance(settings.policy_map, dict)
        if settings.self_play and not mapped:
            raise SettingError("self_play", "assigns the players, so policy_map cannot be a function. Remove one.")
        return cls(scripts, None if mapped else _function("policy_map", settings.policy_map, folder))

    def check_limits(self, settings: RunSettings, limits: Iterable[Limit]) -> None:
        for limit in limits:
            if limit.metric.startswith("self_play.") and not settings.self_play:
                raise SettingError(limit.key, "can never be reached, since self_play is off. Set self_play: true.")

    def resolved(self) -> dict[str, object]:
        """For the run's config."""
        scripted = {name: script for name, script in self.scripts.items() if script}
        return {"scripted": scripted} | ({"policy_map": self.function} if self.function else {})


def _function(key: str, target: object, folder: Path) -> Reference:
    reference = Reference.find(key, target, folder)  # type: ignore[arg-type]
    if not callable(reference.load()):
        raise SettingError(key, f"is {target}, which is no function. Name one, as file.py:function.")
    return reference
