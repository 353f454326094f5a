"""What the off-policy algorithms share: replay, the ratio of learning to data, target syncs and a random start.

`loss` gets a batch of `batch_size` rows, and for prioritized replay returns each row's error as `Loss.priority`:

    obs, next_obs   raw, by key, with frames stacked and the mask if there is one. `next_obs` is m ≤ n_step turns later
    action          `discrete` [row, component] or `continuous` [row, component], as `act` gave it
    reward          Σ γ^k r_k over those m turns, each reward clipped first if `reward_clip` is set
    discount        γ^m, or 0 after a termination. The target is reward + discount × value(next_obs)
    weight          1 / batch_size, times the importance weight. A loss is `errors.dot(weight)`
    target_mix      read by the update, which moves every network made by `add_target`

A `next_obs` that ends an episode may have a mask with no legal action. With `random_shift`, `obs` and `next_obs` also
hold their shifts, which `observe` applies.

With `model.memory`, the rows come in sequences, and `obs` and `next_obs` also hold the `history_encoder`'s outputs,
which every `Encoder` reads in the observation's place. So no loss has to know of memory.
"""

from typing import Any, ClassVar

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from steadyrl.buffers.replay_feed import ReplayFeed
from steadyrl.buffers.replay_size import memory_columns, replay_bytes
from steadyrl.buffers.sequences import SEQUENCE_AXES, Sequences
from steadyrl.buffers.settings import HINDSIGHT_KEYS, FeedSettings
from steadyrl.buffers.stored_feeds import DataFeed, MixedFeed, StoredBatches, stored_rows
from steadyrl.core.errors import SettingError
from steadyrl.core.experience import Feed, LiveValues
from steadyrl.core.settings import Fixed, LearningRate, NonNegativeOrOff, Share, value_at
from steadyrl.core.spaces import Spaces
from steadyrl.core.tree import Tree
from steadyrl.envs.goals import ACHIEVED, DESIRED
from steadyrl.nets.algorithm import Algorithm, FeedContext, preprocessor_of, trainable
from steadyrl.nets.encoders import HistoryInput
from steadyrl.nets.history import HistoryEncoder, HistorySettings
from steadyrl.nets.memory import STATE
from steadyrl.nets.observations import HISTORY, TARGET_HISTORY, Preprocessor
from steadyrl.nets.program import Tensors
from steadyrl.nets.whole_batch import whole_batch

_ENCODER = "history_encoder"
_VALIDATED = "_loss", "_error", "accuracy"  # statistics that end so are also measured on held-out data


class OffPolicySettings(FeedSettings):
    """The base of an `OffPolicy` algorithm's `Settings`: its replay buffer, batches and target networks."""

    epsilon: Share = Field(0.0, description="Probability of a random action (epsilon-greedy).")

    def unused(self, spaces: Spaces) -> dict[str, str]:
        keys = () if self.replay.prioritized else ("priority_exponent", "priority_floor", "importance_exponent")
        unused = {f"replay.{key}": "algorithm.replay.prioritized is false" for key in keys}
        if not spaces.has_images:
            unused["random_shift"] = "the observations hold no image"
        if not self.replay.hindsight:
            unused |= {f"replay.{key}": "algorithm.replay.hindsight is false" for key in HINDSIGHT_KEYS}
        return super().unused(spaces) | unused


class ActorAndCriticSettings(OffPolicySettings):
    actor_lr: LearningRate = Field(None, description="The actor's learning rate; null uses lr.")
    critic_lr: LearningRate = Field(None, description="The critics' learning rate; null uses lr.")


class TwinCriticSettings(ActorAndCriticSettings):
    twin_critics: Fixed[bool] = Field(True, description="Use the minimum of two critics, to reduce overestimation.")


class CloningSettings(OffPolicySettings):
    cloning_coef: NonNegativeOrOff = Field(
        None, description="Weight of the actor's behaviour-cloning loss, relative to mean |Q|."
    )

    def unused(self, spaces: Spaces) -> dict[str, str]:
        unused = super().unused(spaces)
        if not spaces.continuous:
            return unused | {"cloning_coef": "the actions are not continuous"}
        return unused if self.cloning_coef is not None else unused | {"cloning_coef": "the run began without it"}


def cloning_loss(action: Tensor, replayed: Tensor, q: Tensor, coef: Tensor) -> Tensor:
    """TD3+BC's term, online. It keeps the actor where its critic has seen data."""
    return torch.where(coef < torch.inf, coef, 0.0) * whole_batch(q.abs().mean()) * (action - replayed).square().mean()


class OffPolicy(Algorithm):
    """`act` gets `live["epsilon"]` [row], the chance of a random action, which is 1 until learning starts."""

    settings: OffPolicySettings
    actor_priorities: ClassVar[bool] = False  # whether `act` notes the values that give first priorities

    def __init__(self, spaces: Spaces, observations: Preprocessor, model: Any, settings: OffPolicySettings) -> None:
        super().__init__(spaces, observations, model, settings)
        if settings.replay.hindsight is True:  # by the real goals' statistics alone, new ones could all be clipped
            observations.relabelled_from[DESIRED] = ACHIEVED
        self.history_encoder: HistoryEncoder | None = None
        self._burn_in: int | None = None
        if isinstance(model, HistorySettings) and model.memory:
            self.history_encoder = encoder = HistoryEncoder(observations, model)
            observations.history_size, self.memory_sizes = encoder.size, encoder.memory_sizes
            self.learn_from_sequences(encoder.length, encoder.burn_in)
            self.add_target(_ENCODER)

    def learn_from_sequences(self, length: int, burn_in: int) -> None:
        self.sequence_length, self.sequence_axes, self._burn_in = length, SEQUENCE_AXES, burn_in

    @property
    def sequences(self) -> Sequences | None:
        """It is not kept: beside a user's module, an attribute that is no plain data would prevent compiling."""
        return None if self._burn_in is None else Sequences(self.sequence_length, self._burn_in, self.settings.n_step)

    @property
    def history_group(self) -> dict[str, list[nn.Parameter]]:
        """The memory's parameters, if there are any, for `parameter_groups`. The critics' stage must step them."""
        return {"lr": trainable(self.history_encoder)} if self.history_encoder else {}

    def add_target(self, name: str) -> None:
        super().add_target(name)
        for module in self.targets[name].modules():
            if isinstance(module, HistoryInput):
                module.key = TARGET_HISTORY

    def add_average(self, name: str, updates: int) -> None:
        for each in (name, _ENCODER) if self.history_encoder else (name,):
            super().add_average(each, updates)

    def remember(self, features: Tensors, memory: Tensors, *, acting: bool = True) -> tuple[Tensors, Tensors]:
        if not self.history_encoder:
            return features, {}
        encoder = self.averages[_ENCODER] if acting and self.averages else self.history_encoder
        output, state = encoder.forward(features, memory)
        return features | {HISTORY: output}, {STATE: state}

    def unroll(self, batch: dict[str, Any]) -> dict[str, Any]:
        if not self.history_encoder:
            return batch
        target: Any = self.targets[_ENCODER]
        online, slow = self.history_encoder.unroll(batch, self.observe), target.unroll(batch, self.observe)
        return batch | {key: batch[key] | {HISTORY: online[key], TARGET_HISTORY: slow[key]} for key in online}

    def check(self, most_transitions: int) -> None:
        capacity, least = self.settings.replay.capacity, max(self.settings.batch_size, most_transitions)
        if capacity < least:
            raise SettingError(
                "algorithm.replay.capacity",
                f"is {capacity:,}, less than one batch or one collection. Raise it to {least:,} or more.",
            )
        if self.settings.batch_size % (length := self.sequence_length):
            problem = f"is {self.settings.batch_size}, which holds no whole number of sequences."
            remedy = f"Make it a multiple of model.sequence_length, {length}."
            raise SettingError("algorithm.batch_size", f"{problem} {remedy}")
        trained = {it for group in self.parameter_groups().values() for it in group}
        if not trained.issuperset(self.history_group.get("lr", ())):
            problem = "would never be trained, since the algorithm's parameter_groups() leave it out."
            raise SettingError("model.memory", f"{problem} Put self.history_group in them, for the critics' stage.")

    def forecast(self, iterations: int, steps: int, transitions: int) -> tuple[str, dict[str, int]]:
        settings, stride = self.settings, steps * -(-iterations // 100_000)
        ends = [*range(stride, iterations * steps, stride), iterations * steps]
        owed = sum(
            value_at(settings.updates_per_step, end) * max(0, end - max(start, settings.learning_starts))
            for start, end in zip([0, *ends], ends)
        )
        replay = {"the replay buffer when full": replay_bytes(self)}
        return f"{int(owed + 1e-6):,} updates in batches of {settings.batch_size:,}", replay

    def feed(self, context: FeedContext) -> Feed:
        sequences, settings, data = self.sequences, self.settings, context.data
        if data is None:
            return self._replay_feed(context, settings.batch_size, sequences)
        data.add_memory(self.memory_sizes)
        rows = stored_rows(settings.batch_size, data.share, self.sequence_length)
        stored = StoredBatches(data, settings, rows, sequences, self.needs_returns)
        if data.is_offline:
            return DataFeed(stored, settings, context, self._validation_statistics)
        return MixedFeed(self._replay_feed(context, settings.batch_size - rows, sequences), stored, settings, context)

    @property
    def needs_rewards(self) -> bool:
        """If not, `data` may have none, and need not say how its episodes ended."""
        return True

    @property
    def needs_returns(self) -> bool:
        """Whether batches of `data` are to have `return_to_go`, `final_discount` and `final_obs`."""
        return False

    def _validation_statistics(self, batch: dict[str, Any]) -> Tensors:
        """The losses on a batch that is held out. It has the `live` settings in it."""
        batch = self.unroll(batch)
        losses = [stage.loss(batch, batch.get("noise", {}), batch["live"]) for stage in self.stages()]
        named = {name: it for loss in losses for name, it in loss.statistics.items() if name.endswith(_VALIDATED)}
        named["loss"] = torch.stack([loss.total for loss in losses]).sum()
        return {f"validation_{name}": it.float() for name, it in named.items()}

    def _replay_feed(self, context: FeedContext, batch_size: int, sequences: Sequences | None) -> Feed:
        return ReplayFeed(
            self.spaces,
            self.frame_stack,
            self.settings.model_copy(update={"batch_size": batch_size}),
            context,
            columns=memory_columns(self),
            actor_priorities=self.actor_priorities and self.settings.replay.prioritized,
            sequences=sequences,
        )

    def acting_settings(self, live: LiveValues, step: int, num_envs: int) -> Tree:
        epsilon = 1.0 if self.settings.random_start and step < self.settings.learning_starts else live["epsilon"]
        return {"epsilon": np.full(num_envs, epsilon, np.float32)}

    def summary(self) -> str:
        settings = self.settings
        ratio, tau, every = (
            value_at(setting, settings.learning_starts)
            for setting in (settings.updates_per_step, settings.tau, settings.target_sync_every)
        )
        clipping = f", on rewards clipped to ±{settings.reward_clip:g}" if settings.reward_clip else ""
        # Seldom and by a little is most often one of the two keys set without the other.
        targets = f"; targets move by only {tau:g} every {every:,.0f} steps" if every and tau < 1 else ""
        return (
            f"{ratio:g} updates per step × batch {settings.batch_size} = {ratio * settings.batch_size:g} samples "
            f"trained per step, from step {settings.learning_starts:,}{clipping}{targets}"
        )

    @property
    def frame_stack(self) -> int:
        return preprocessor_of(self).settings.frame_stack
