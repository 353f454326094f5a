"""The base class of an env that is written as pure PyTorch functions over a batch."""

from typing import TYPE_CHECKING, Any

from gymnasium import spaces

if TYPE_CHECKING:
    from steadyrl.nets.noise import Noise


class TensorEnv:
    """The base class of an env written in PyTorch, which is compiled together with the policy.

    Set `observation_space` and `action_space`, and define `reset` and `step`. A state is a tensor `[row, ...]`, or a
    dict of such, and each row is an env of its own. The methods change no attribute, and draw only from their `noise`.
    The trainer resets the rows that have ended.
    """

    observation_space: spaces.Space
    action_space: spaces.Space
    max_episode_steps: int | None = None  # unless the config has its own
    device: str = "cpu"  # of its tensors, and so of the policy that acts

    def reset(self, noise: "Noise") -> Any:
        """The first states of `noise.rows` episodes."""
        raise NotImplementedError

    def step(self, state: Any, action: Any, noise: "Noise") -> tuple[Any, ...]:
        """The next state, the reward and whether the episode has terminated, which an `info` may follow."""
        raise NotImplementedError

    def observe(self, state: Any) -> Any:
        """What the policy sees of each row's state. By default that is all of it."""
        return state

    def render(self, state: Any) -> Any:
        """One row's state as [height, width, 3] bytes, for videos. It is never compiled."""
        raise NotImplementedError
