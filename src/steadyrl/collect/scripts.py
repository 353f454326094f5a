"""Players without a network: the user's functions, and one that acts at random."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from steadyrl.collect.actors import BatchActor
from steadyrl.core.envs import Agent
from steadyrl.core.errors import RunError, SettingError
from steadyrl.core.parts import is_bounded
from steadyrl.core.references import Reference, parameters_of, user_traceback
from steadyrl.core.spaces import MASK, Part, Spaces
from steadyrl.core.streams import NoiseSpec
from steadyrl.core.tree import Tree, section, under
from steadyrl.core.values import from_stored, has_mark, to_stored

_MEMORY_BYTES = 4096


@dataclass(frozen=True)
class ScriptActorSpec:
    spaces: Mapping[Agent, Spaces]
    script: Reference | None  # None acts at random
    learns: bool = False

    def actors(self, num_envs: int, device: str) -> dict[Agent, BatchActor]:
        return {
            agent: ScriptedActor(spaces, self.script, agent) if self.script else RandomActor(spaces, num_envs)
            for agent, spaces in self.spaces.items()
        }


class _ActorWithoutWeights:
    why_eager: str | None = None

    def __init__(self, spaces: Spaces, tile: int, noise: NoiseSpec) -> None:
        self._spaces, self.tile, self.noise = spaces, tile, noise
        self._obs, self._action = spaces.blank_observations(tile), spaces.action.zeros(tile)
        self._noise = {name: np.zeros((tile, *shape), np.float32) for name, (_, shape) in noise.items()}
        self.inputs = under("obs", self._obs) | under("noise", self._noise)
        self.outputs = under("env_action", self._action)

    def load(self, weights: Tree) -> None:
        pass


class RandomActor(_ActorWithoutWeights):
    """Uniform over the legal actions, or within the bounds. A component without bounds is standard normal."""

    def __init__(self, spaces: Spaces, num_envs: int) -> None:
        noise: NoiseSpec = {"lots": ("uniform", (sum(spaces.choices),))}
        for key, part in spaces.action.parts.items():
            if part.kind == "box":
                noise |= {f"uniform/{key}": ("uniform", part.shape), f"normal/{key}": ("normal", part.shape)}
        super().__init__(spaces, num_envs, noise)

    def run(self) -> None:
        lots, start = np.where(self._obs.get(MASK, True), self._noise["lots"], -1), 0
        for key, part in self._spaces.action.parts.items():
            if part.kind == "box":
                self._action[key][...] = _within(part, *(section(it, self._noise)[key] for it in ("uniform", "normal")))
                continue
            drawn = []
            for count in part.choices:
                drawn.append(lots[:, start : (start := start + count)].argmax(1))
            self._action[key][...] = np.stack(drawn, 1).reshape(self._action[key].shape) + part.low


class ScriptedActor(_ActorWithoutWeights):
    """Its tile is one row, so that the script is called only for an agent that is due.

    A script's `memory` is kept as JSON in the actor's, so it is cleared, saved and restored as a recurrent state is.
    """

    def __init__(self, spaces: Spaces, script: Reference, agent: Agent) -> None:
        super().__init__(spaces, 1, {"seed": ("uniform", (2,))})
        self._key, self._script, self._agent = script.key, script.load(), agent
        self._asked = parameters_of(self._script).keys() & {"agent", "mask", "rng", "memory"}
        if "memory" in self._asked:
            self._memory = np.zeros((1, _MEMORY_BYTES), np.uint8)
            self.inputs["memory/script"] = self.outputs["next_memory/script"] = self._memory

    def run(self) -> None:
        obs = self._spaces.own_observation.unflatten(self._obs, 0)
        mask = self._obs[MASK][0].astype(np.int8) if self._spaces.masked else None
        offered: dict[str, Any] = {"agent": self._agent, "mask": mask}
        if self._spaces.masked and isinstance(obs, dict):
            obs[MASK] = mask
        if "rng" in self._asked:
            offered["rng"] = np.random.default_rng(self._noise["seed"][0].view(np.uint32))
        if "memory" in self._asked:
            offered["memory"] = from_stored(json.loads(self._memory.tobytes().rstrip(b"\0") or "{}"))
        try:
            action = self._script(obs, **{name: it for name, it in offered.items() if name in self._asked})
        except Exception as error:
            raise RunError(f"{self._key} failed as {self._agent}:\n{user_traceback(error)}") from None
        self._write(action)
        if "memory" in self._asked:
            self._keep(offered["memory"])

    def _keep(self, memory: dict[Any, Any]) -> None:
        stored = to_stored(memory, mid_run=True)
        if has_mark(stored) or len(text := json.dumps(stored).encode()) > _MEMORY_BYTES:
            remedy = (
                f"Keep only numbers, text, arrays, lists and dicts there, of up to {_MEMORY_BYTES:,} bytes as JSON."
            )
            raise SettingError(self._key, f"left something in its memory that cannot be kept. {remedy}")
        self._memory[0] = np.frombuffer(text.ljust(_MEMORY_BYTES, b"\0"), np.uint8)

    def _write(self, action: object) -> None:
        chosen: list[int] = []
        for key, part in self._spaces.action.parts.items():
            try:
                value = self._action[key][0] = part.read(part.pick(action))
                fits = bool(((part.low <= value) & (value <= part.high)).all())
            except (LookupError, TypeError, ValueError):
                fits = False
            if not fits:
                raise SettingError(self._key, f"gave {self._agent} {action!r}. Return one of {self._spaces.action}.")
            chosen += (value - part.low).ravel().tolist() if part.choices else []
        starts = np.cumsum([0, *self._spaces.choices[:-1]])
        if self._spaces.masked and not self._obs[MASK][0].take(starts + chosen).all():
            raise SettingError(self._key, f"gave {self._agent} {action!r}, which is masked. Choose by its `mask`.")


def _within(part: Part, uniform: np.ndarray, normal: np.ndarray) -> np.ndarray:
    bounded, whole = is_bounded(part), part.dtype.kind != "f"
    low, high = (np.where(bounded, bound, 0).astype(np.float64) for bound in (part.low, part.high))
    value = np.where(bounded, low + uniform * (high - low + whole), normal)
    return np.clip(np.floor(value) if whole else value, part.low, part.high)
