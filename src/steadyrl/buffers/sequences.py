"""Recurrent replay (Kapturowski et al., 2019): sequences of transitions, each with a stored state and a burn-in.

A batch still has a row for each transition. Beside them, laid out [time × sequence], is what a memory is unrolled over:

    window/KEY              raw observations: `burn_in` before the sequence, `length` of its own, and `n_step` after it
    memory/previous_action  the action before each of them
    memory/recurrent        [sequence, ...]: the state that the actor had at the first of them
    times/is_held           [burn_in, sequence]: false before the start of the episode, or of what is held of it
    times/obs               [length, sequence]: where each transition's `obs` lies, counted from the end of the burn-in
    times/next_obs          the same of its `next_obs`
"""

from dataclasses import dataclass

import numpy as np

from steadyrl.buffers.replay import ReplayBuffer
from steadyrl.buffers.transforms import PLACES, WINDOW, SampleTransform, observations_at
from steadyrl.core.experience import Batch, LiveValues
from steadyrl.nets.columns import Rows
from steadyrl.nets.memory import ACTION, STATE

SEQUENCE_AXES = {"window": 0, "memory": 0, "times": 1}
_SHARE_OF_MAX = 0.9  # in a sequence's priority; the rest is the mean error


@dataclass(frozen=True)
class Sequences(SampleTransform):
    """Widens each drawn transition, [update, sequence], to `length` consecutive ones, with a random place for it.

    The episode's start or end may cut a sequence short. Its rows begin with the drawn transition and go round those
    that there are, so no row is padding, and with uniform draws every row is as likely to be any one transition.
    """

    length: int
    burn_in: int
    n_step: int

    def __call__(self, batch: Batch, buffer: ReplayBuffer, generator: np.random.Generator, live: LiveValues) -> Batch:
        earlier = buffer.preceding(batch[PLACES], self.burn_in + self.length + 1)
        reach, offset = _moves(earlier), generator.integers(self.length, size=earlier.shape[1:])
        drawn = np.minimum(offset, reach - 1)  # its time in the sequence
        back = drawn + 1 + _times(self.burn_in + 1)[::-1]
        leading = np.take_along_axis(earlier, back, 0)  # the burn-in, and then the sequence's first observation
        later = buffer.following(leading[-1], self.length + self.n_step)
        last = _moves(later)
        times = (drawn + _times(self.length)) % np.minimum(last, drawn + self.length - offset)

        batch[PLACES] = _flat(np.take_along_axis(later, times + 1, 0))
        batch["weight"] = np.tile(batch["weight"] / self.length, self.length)
        batch[WINDOW] = np.concatenate([leading[:-1], later])
        window = _flat(batch[WINDOW])
        batch |= observations_at("window", buffer, window)
        for key, places in ((ACTION, window), (STATE, leading[0])):
            if (path := f"memory/{key}") in buffer.columns:
                batch[path] = Rows(buffer.columns[path], np.ascontiguousarray(places))
        timed = {"obs": times, "next_obs": np.minimum(times + self.n_step, last)}
        timed |= {"is_held": back[:-1] <= reach} if self.burn_in else {}
        return batch | {f"times/{key}": np.ascontiguousarray(it.swapaxes(0, 1)) for key, it in timed.items()}

    def priorities(self, errors: np.ndarray) -> np.ndarray:
        """Every transition takes that of its sequence."""
        errors = np.abs(errors).reshape(self.length, -1)
        return np.tile(_SHARE_OF_MAX * errors.max(0) + (1 - _SHARE_OF_MAX) * errors.mean(0), self.length)


def _times(count: int) -> np.ndarray:
    return np.arange(count)[:, None, None]


def _moves(places: np.ndarray) -> np.ndarray:
    """The steps along [time, ...] before the last place starts to repeat."""
    return (places[1:] != places[:-1]).sum(0)


def _flat(places: np.ndarray) -> np.ndarray:
    """[update, time × sequence] of [time, update, sequence]."""
    return places.swapaxes(0, 1).reshape(places.shape[1], -1)
