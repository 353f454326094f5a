"""What envs that take a whole batch in one call have in common. They have one agent, and fail as one."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from steadyrl.core.envs import TERMINATED, TRUNCATED, Agent, Turn
from steadyrl.core.spaces import MASK, Spaces
from steadyrl.envs.single import AGENT


class BatchEnvs:
    """`rows` are the envs that a batch is of. A batch that does not fit raises ValueError."""

    configurable = rebuildable = lockstep = False
    settable: list[str] | None = None
    wrappers: tuple[str, ...] = ()
    resets_singly, device = True, "cpu"

    def __init__(self, count: int) -> None:
        self.count = count
        self.turns: dict[Agent, Turn] = {}

    def observe(self, which: Sequence[int]) -> None: ...

    def configure(self, env: int, settings: Mapping[str, Any]) -> None: ...

    def get_state(self, env: int) -> Any: ...

    def set_state(self, env: int, state: Any) -> None: ...

    def rebuild(self, env: int) -> None: ...

    def unwrap(self, env: int) -> Any: ...

    def in_use(self) -> AbstractContextManager[None]:
        return nullcontext()

    def _add_agent(self, spaces: Spaces) -> None:
        self.turns = {AGENT: Turn.blank(spaces, self.count)}

    def _begin(self, rows: np.ndarray) -> None:
        turn = self.turns[AGENT]
        turn.due[rows], turn.reward[rows], turn.end[rows] = True, 0, 0
        for row in rows.tolist():
            turn.info[row] = {}

    def _score(self, rows: np.ndarray, rewards: Any, terminated: Any, truncated: Any) -> np.ndarray:
        """Returns the places in the batch of the envs that have ended."""
        turn, shape = self.turns[AGENT], (len(rows),)
        late = _fitted("truncated", truncated, shape) != 0
        end = np.where(_fitted("terminated", terminated, shape), TERMINATED, late * TRUNCATED)
        turn.reward[rows], turn.end[rows], turn.due[rows] = _fitted("rewards", rewards, shape), end, end == 0
        return end.nonzero()[0]

    def _show(self, rows: np.ndarray, observations: Any, masks: Any) -> None:
        """Set `due` first."""
        turn = self.turns[AGENT]
        for key, part in turn.spaces.observation.parts.items():
            turn.obs[key][rows] = _fitted(f"observations ({key})", part.pick(observations), (len(rows), *part.shape))
        if turn.spaces.masked:
            masks = observations.get(MASK, masks) if isinstance(observations, Mapping) else masks
            shape = (len(rows), sum(turn.spaces.choices))
            masks = np.ones(shape, bool) if masks is None else _fitted("action masks", masks, shape) != 0
            for own in np.split(masks, np.cumsum(turn.spaces.choices)[:-1], 1):
                if (turn.due[rows] & (empty := ~own.any(1))).any():
                    raise ValueError("an action mask allows no action. Allow at least one, or end the episode")
                own[empty] = True  # an ended episode's last observation is still valued
            turn.obs[MASK][rows] = masks


def _fitted(name: str, values: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Axes of length 1 may be missing or spare. Assigning would broadcast anything else in silence."""
    array = np.asarray(values)
    if array.shape != shape and [side for side in array.shape if side != 1] != [side for side in shape if side != 1]:
        raise ValueError(f"the shape of its {name} is {array.shape}, not {shape}")
    if array.dtype.kind not in "biuf":
        raise ValueError(f"its {name} are not numbers")
    return array.reshape(shape)
