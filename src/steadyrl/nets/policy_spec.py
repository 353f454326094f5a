"""All that it takes to build a policy's networks, in any process."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from steadyrl.core.generators import generators_for_building
from steadyrl.core.references import Reference
from steadyrl.core.spaces import Spaces
from steadyrl.nets.actions import ActionSettings
from steadyrl.nets.actor import Actor
from steadyrl.nets.algorithm import AlgorithmSettings
from steadyrl.nets.columns import HOST
from steadyrl.nets.custom import fill_parameters, note_modes
from steadyrl.nets.encoders import ModelSettings
from steadyrl.nets.observations import ObservationSettings, Preprocessor
from steadyrl.nets.reachable import package_of, read_constants, write_constants
from steadyrl.nets.torch_settings import torch_settings, torch_threads


@dataclass(frozen=True)
class PolicySpec:
    spaces: Spaces
    algorithm: Reference
    settings: AlgorithmSettings
    model: ModelSettings
    observations: ObservationSettings
    actions: ActionSettings

    @cached_property
    def code(self) -> list[Reference]:
        """The user's code that acting runs."""
        named = [self.algorithm, *(value for _, value in self.model if isinstance(value, Reference))]
        return [reference for reference in named if package_of(reference.load()) != "steadyrl"]

    @property
    def packages(self) -> set[str]:
        return {package_of(reference.load()) for reference in self.code}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"constants": read_constants(self.code)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        constants = state.pop("constants")
        vars(self).update(state)
        write_constants(self.code, constants)

    def build(self, seed: int = 0) -> Actor:
        with generators_for_building(seed), torch_threads(1), torch_settings(HOST):
            observations = Preprocessor(self.spaces, self.observations)
            model = self.model
            if not self.settings.guards and hasattr(model, "log_std_bounds"):
                model = model.model_copy(update={"log_std_bounds": (-np.inf, np.inf)})
            algorithm = self.algorithm.load()(self.spaces, observations, model, self.settings)
            fill_parameters(algorithm, model.initial_values)
            note_modes(algorithm)
            actor = Actor(algorithm, self.observations, self.actions).eval()
        actor.packages = self.packages
        return actor
