"""The settings of how a policy's actions reach the env."""

from typing import Literal

from pydantic import Field

from steadyrl.core.settings import Settings
from steadyrl.core.spaces import Spaces


class ActionSettings(Settings):
    """How a policy's continuous outputs are scaled to the env's bounds."""

    scale: Literal["linear", "log", "none"] = Field(
        "linear", description="log spaces actions logarithmically. none only clips the outputs."
    )
    smallest: float = Field(1e-6, gt=0, lt=1, description="Fraction of the bound below which the log scale is linear.")

    def unused(self, spaces: Spaces) -> dict[str, str]:
        if not spaces.continuous:
            return dict.fromkeys(("scale", "smallest"), "the actions are not continuous")
        return {} if self.scale == "log" else {"smallest": f"actions.scale is {self.scale}"}
