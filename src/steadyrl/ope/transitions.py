"""Stored transitions, with what the policy would have done at each of their observations."""

import numpy as np
import torch

from steadyrl.buffers.stored import StoredBuffer
from steadyrl.core.spaces import MASK
from steadyrl.core.streams import draw_noise
from steadyrl.core.tree import Tree, nest, section, unnest
from steadyrl.data.columns import spans
from steadyrl.data.stored import Split, StoredData
from steadyrl.driver.saved_policies import SavedPolicy
from steadyrl.nets.actor import FRAMES
from steadyrl.nets.distributions import CONTINUOUS, DISCRETE
from steadyrl.nets.memory import ACTION
from steadyrl.nets.observations import Preprocessor
from steadyrl.nets.program import Tensors

_MOST_TRANSITIONS = 1 << 20  # of a larger set, random episodes are taken


class Transitions:
    """An observation goes by its number among those of `episodes`. That of a transition is the one that it starts at.

    A policy's recurrent state counts as part of the observation, since what it does next depends on it.
    """

    def __init__(self, data: StoredData, saved: SavedPolicy, sample: bool, generator: np.random.Generator) -> None:
        order = generator.permutation(len(data.dataset.first_rows))
        before = np.cumsum(data.dataset.transitions[order]) - data.dataset.transitions[order]
        chosen = np.sort(order[(before < _MOST_TRANSITIONS) & (data.dataset.transitions[order] > 0)])
        self.episodes, self.buffer = Split.of(data.dataset, chosen), StoredBuffer(data, saved.policy_spec)
        self.lengths = np.diff(self.episodes.counts)
        self.starts = self.episodes.counts[:-1] + np.arange(len(chosen))
        self.rows = np.repeat(self.episodes.first_rows - self.starts, self.lengths + 1)  # in the data set
        self.rows += np.arange(len(self.rows))
        self.acted = np.flatnonzero(self.buffer.steps_left(self.rows))
        after = np.minimum(self.rows + 1, self.rows[-1])
        self.reward, self.goes_on = self.buffer.unscaled_reward.take(after), self.buffer.goes_on.take(after)
        self.action = self._as_vector({kind: it.take(after) for kind, it in self.buffer.actions.items()})
        self.policy_action, self.memory = self._follow(saved, sample, generator)

        settings = saved.policy_spec.observations
        plain = {"normalize": True, "read_by": None}, {"normalize": None, "read_by": None, "dtype": "float32"}
        specs = {key: it.model_copy(update=plain[it.kind != "vector"]) for key, it in settings.specs.items()}
        self.observe = Preprocessor(data.spaces, settings.model_copy(update={"specs": specs, "normalize_until": None}))
        for observations in self.buffer.training_observations():
            self.observe.update(observations, np.arange(len(next(iter(observations.values())))), 0)
        self.row_bytes = self.buffer.row_bytes * settings.frame_stack

    def features(self, numbers: np.ndarray) -> Tensors:
        frames = self.buffer.frames(self.rows.take(numbers))
        return self.observe(
            {key: torch.from_numpy(it.take(frames, 0)) for key, it in self.buffer.obs.items() if key != MASK}
        )

    def discounted_return(self, gamma: float, horizon: int) -> float:
        """The mean of the stored episodes' own."""
        step = self.acted - np.repeat(self.starts, self.lengths)
        return float((self.reward[self.acted] * gamma**step)[step < horizon].sum() / len(self.starts))

    def _follow(
        self, saved: SavedPolicy, sample: bool, generator: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """The policy's action and its recurrent state at every observation, along the stored episodes."""
        actor, actions = saved.actor(), np.zeros_like(self.action)
        states = [key for key in actor.blank_memory(1) if not key.startswith(FRAMES)]
        seen = np.zeros((len(self.rows), sum(actor.algorithm.memory_sizes[key] for key in states)), np.float32)

        def act(numbers: np.ndarray, memory: Tree) -> Tree:
            obs = {key: it.take(self.rows[numbers], 0) for key, it in self.buffer.obs.items()}
            live = {key: np.full(len(numbers), it, np.float32) for key, it in saved.live.items()}
            noise = draw_noise(actor.algorithm.acting_noise, generator, (len(numbers),)) if sample else {}
            inputs = unnest(obs=obs, memory=memory, live=live, noise=noise)
            with torch.no_grad(), actor.in_use():
                outputs = actor(nest({path: torch.from_numpy(it) for path, it in inputs.items()}))
            arrays = {path: it.numpy() for path, it in outputs.items()}
            taken = section("env_action", arrays)  # clipped and rounded, as the stored ones are
            actions[numbers] = self._as_vector({kind: actor.codec.inverse(taken, kind) for kind in self.buffer.actions})
            if states:
                seen[numbers] = np.hstack([memory[key] for key in states])
            return (
                memory | section("next_memory", arrays) | ({ACTION: self.action[numbers]} if ACTION in memory else {})
            )

        work = 64 * self.buffer.row_bytes * saved.policy_spec.observations.frame_stack + 4096
        if not actor.blank_memory(1):
            for span in spans(len(self.rows), work):
                act(np.arange(span.start, span.stop), {})
            return actions, seen
        longest_first = np.argsort(-self.lengths, kind="stable")
        for span in spans(len(longest_first), work):
            starts, lengths = self.starts[longest_first[span]], self.lengths[longest_first[span]]
            memory = actor.blank_memory(len(starts))
            for step in range(lengths[0] + 1):
                count = np.count_nonzero(lengths >= step)
                memory = act(starts[:count] + step, {key: it[:count] for key, it in memory.items()})
        return actions, seen

    def _as_vector(self, action: Tree) -> np.ndarray:
        """Each discrete component one-hot, and then the continuous ones."""
        parts = [action[DISCRETE][:, [at]] == np.arange(count) for at, count in enumerate(self.buffer.spaces.choices)]
        return np.hstack([*parts, *([action[CONTINUOUS]] if CONTINUOUS in action else [])]).astype(np.float32)
