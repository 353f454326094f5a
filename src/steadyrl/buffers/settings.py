"""The settings that the off-policy feeds read."""

from typing import Annotated, Literal

from pydantic import Field

from steadyrl.buffers.hindsight import Strategy
from steadyrl.core.settings import Live, NonNegative, Scheduled, Settings, Share
from steadyrl.nets.algorithm import AlgorithmSettings

HINDSIGHT_KEYS = "hindsight_share", "hindsight_strategy", "hindsight_extra_reward"


class ReplaySettings(Settings):
    """What is kept to learn from, and how it is drawn."""

    capacity: int = Field(1_000_000, ge=2, description="Transitions kept. Each episode's start takes a place too.")
    prioritized: bool = Field(False, description="Draw transitions with large errors more often.")
    priority_exponent: float = Field(0.6, ge=0, le=2, description="0 draws evenly, 1 in proportion to the error.")
    priority_floor: float = Field(1e-6, ge=1e-12, description="Added to each error, so that all can be drawn.")
    importance_exponent: Share = Field(
        ((0, 0.4), (1_000_000, 1.0)), description="How much of the bias of priorities is weighted away; 1 is all."
    )
    hindsight: bool | Literal["auto"] = Field(
        "auto", description="Relabel goals with those reached. auto: if the env has goal keys and compute_reward."
    )
    hindsight_share: float = Field(0.8, gt=0, le=1, description="The share of drawn transitions that is relabelled.")
    hindsight_strategy: Strategy = Field(
        "future", description="The new goal is what the episode achieved later, at its end, or at any step."
    )
    hindsight_extra_reward: bool = Field(
        False, description="The env pays more or less than compute_reward gives, by amounts that no goal changes."
    )
    save: bool = Field(True, description="Keep the replay buffer in checkpoints. Without it, a resume is not exact.")


class FeedSettings(AlgorithmSettings):
    batch_size: int = Field(256, ge=1, le=1 << 20, description="Transitions in each update.")
    updates_per_step: NonNegative = Field(
        1.0, description="Updates for each env step, whatever the number of envs and workers. It may be a fraction."
    )
    learning_starts: int = Field(1000, ge=0, description="Steps before the first update.")
    random_start: bool = Field(True, description="Actions are random in those steps. With initial_weights: false.")
    n_step: int = Field(1, ge=1, le=1000, description="Rewards summed before a target bootstraps.")
    tau: Share = Field(0.005, description="How far a sync moves the target networks; 1 copies.")
    target_sync_every: Annotated[Scheduled, Live(least=0, whole=True)] = Field(
        0, description="Env steps between syncs of the target networks; 0 is after every update."
    )
    reward_clip: float | None = Field(None, gt=0, description="Learn from rewards clipped to ± this; null is off.")
    bootstrap_terminations: bool = Field(False, description="Treat true ends like time limits, and bootstrap there.")
    replay: ReplaySettings = ReplaySettings()
