"""The settings that the off-policy feeds read."""

from typing import Annotated, Literal

from pydantic import Field

from steadyrl.buffers.hindsight import Strategy
from steadyrl.core.settings import Live, NonNegative, Scheduled, Settings, Share
from steadyrl.nets.algorithm import AlgorithmSettings

HINDSIGHT_KEYS = "hindsight_share", "hindsight_strategy", "hindsight_extra_reward"


class ReplaySettings(Settings):
    """The replay buffer and its sampling."""

    capacity: int = Field(
        1_000_000, ge=2, description="Buffer size in transitions. Each episode's first observation also takes a slot."
    )
    prioritized: bool = Field(False, description="Use prioritized experience replay.")
    priority_exponent: float = Field(
        0.6, ge=0, le=2, description="PER's alpha: 0 is uniform, 1 is proportional to the TD error."
    )
    priority_floor: float = Field(
        1e-6, ge=1e-12, description="Added to each priority, so that every transition can be sampled."
    )
    importance_exponent: Share = Field(
        ((0, 0.4), (1_000_000, 1.0)), description="PER's beta, the importance-sampling correction; 1 corrects fully."
    )
    hindsight: bool | Literal["auto"] = Field(
        "auto", description="Hindsight experience replay. auto: on if the env has goal keys and compute_reward."
    )
    hindsight_share: float = Field(0.8, gt=0, le=1, description="Fraction of sampled transitions that are relabelled.")
    hindsight_strategy: Strategy = Field(
        "future", description="HER's goal selection: a later step, the final step, or any step of the episode."
    )
    hindsight_extra_reward: bool = Field(
        False, description="The env's reward is compute_reward plus a term that does not depend on the goal."
    )
    save: bool = Field(True, description="Keep the replay buffer in checkpoints. Without it, a resume is not exact.")


class FeedSettings(AlgorithmSettings):
    batch_size: int = Field(256, ge=1, le=1 << 20, description="Transitions in each update.")
    updates_per_step: NonNegative = Field(
        1.0, description="Updates for each env step, whatever the number of envs and workers. It may be a fraction."
    )
    learning_starts: int = Field(1000, ge=0, description="Steps before the first update.")
    random_start: bool = Field(
        True, description="Act randomly until learning_starts. Default with initial_weights: false."
    )
    n_step: int = Field(1, ge=1, le=1000, description="The n of n-step returns.")
    tau: Share = Field(0.005, description="Polyak coefficient of target network updates; 1 is a hard update.")
    target_sync_every: Annotated[Scheduled, Live(least=0, whole=True)] = Field(
        0, description="Env steps between target network updates; 0 is after every gradient step."
    )
    reward_clip: float | None = Field(None, gt=0, description="Clip rewards to ± this for training; null is off.")
    random_shift: int | None = Field(
        None, ge=0, le=256, description="Data augmentation: shift each image by up to this many pixels; null is off."
    )
    bootstrap_terminations: bool = Field(False, description="Bootstrap at terminations as well as at truncations.")
    replay: ReplaySettings = ReplaySettings()
