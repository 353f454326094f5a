"""What envs that take a whole batch in one call have in common. They have one agent, and fail as one."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from steadyrl.core.envs import TERMINATED, TRUNCATED, Envs, TimeStep
from steadyrl.core.errors import SettingError
from steadyrl.core.parts import ValueChanged
from steadyrl.core.spaces import MASK, ONE_HOT_KINDS, Spaces, SpaceSettings
from steadyrl.envs.env_list import AGENT
from steadyrl.envs.layers import missing_mask, unexpected_mask


class BatchEnvs(Envs):
    """`rows` are the envs that a batch is of. A batch that does not fit raises ValueError."""

    def __init__(self, count: int, spaces: SpaceSettings) -> None:
        self.count, self._space_settings = count, spaces
        self.time_steps, self.state = {}, {}

    def _add_agent(self, observation: Any, action: Any, *, has_masks: bool) -> None:
        spaces = Spaces.of(observation, action, self._space_settings, mask_in_info=has_masks)
        if spaces.observation.paddings:
            problem = "is a vector whose observations hold a Sequence, Graph or Text, which have no batch."
            raise SettingError("env", f"{problem} Return a single env, and set num_envs.")
        self.time_steps = {AGENT: TimeStep.blank(spaces, self.count)}

    def _begin(self, rows: np.ndarray) -> None:
        time_step = self.time_steps[AGENT]
        time_step.due[rows], time_step.reward[rows], time_step.end[rows] = True, 0, 0
        for row in rows.tolist():
            time_step.info[row] = {}

    def _score(self, rows: np.ndarray, rewards: Any, terminated: Any, truncated: Any) -> np.ndarray:
        """Returns the places in the batch of the envs that have ended."""
        time_step, shape = self.time_steps[AGENT], (len(rows),)
        late = _fitted("truncated", truncated, shape) != 0
        end = np.where(_fitted("terminated", terminated, shape), TERMINATED, late * TRUNCATED)
        time_step.reward[rows] = _fitted("rewards", rewards, shape)
        time_step.end[rows], time_step.due[rows] = end, end == 0
        return end.nonzero()[0]

    def _show(self, rows: np.ndarray, observations: Any, masks: Any) -> None:
        """Set `due` first."""
        time_step = self.time_steps[AGENT]
        for key, part in time_step.spaces.observation.parts.items():
            try:
                values = part.cast(_fitted(f"observations ({key})", part.pick(observations), (len(rows), *part.shape)))
                if part.kind in ONE_HOT_KINDS:
                    part.check_choice(values[time_step.due[rows]])
            except ValueChanged as error:
                raise time_step.spaces.observation.misfit(key, error) from None
            time_step.obs[key][rows] = values
        masks = observations.get(MASK, masks) if isinstance(observations, Mapping) else masks
        is_checked = time_step.spaces.choices and self._space_settings.action_mask == "auto"
        if is_checked and time_step.spaces.masked == (masks is None) and time_step.due[rows].any():
            raise missing_mask() if masks is None else unexpected_mask()
        if time_step.spaces.masked:
            shape = (len(rows), sum(time_step.spaces.choices))
            masks = np.ones(shape, bool) if masks is None else time_step.spaces.flat_mask(masks, len(rows))
            masks = _fitted("action masks", masks, shape)
            for own in np.split(masks, np.cumsum(time_step.spaces.choices)[:-1], 1):
                if (time_step.due[rows] & (empty := ~own.any(1))).any():
                    raise ValueError("an action mask allows no action. Allow at least one, or end the episode")
                own[empty] = True  # an ended episode's last observation is still valued
            time_step.obs[MASK][rows] = masks


def _fitted(name: str, values: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Axes of length 1 may be missing or spare. Assigning would broadcast anything else in silence."""
    array = np.asarray(values)
    if array.shape != shape and [side for side in array.shape if side != 1] != [side for side in shape if side != 1]:
        raise ValueError(f"the shape of its {name} is {array.shape}, not {shape}")
    if array.dtype.kind not in "biuf":
        raise ValueError(f"its {name} are not numbers")
    return array.reshape(shape)
