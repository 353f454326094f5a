"""Proximal policy optimisation (Schulman et al., 2017).

The policy that the update stays near is the learner's own at the start of the iteration. The one that acted may be
older (`policy_lag`), or have had other normalisers, so its samples are reweighted (Hilton et al., 2022).
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from pydantic import Field
from torch.nn.functional import mse_loss

from steadyrl.algorithms.on_policy import (
    KL_STOP_MARGIN,
    LOG_RATIO_LIMIT,
    AssessedEpochs,
    ClippedSettings,
    PolicyGradient,
    fitted,
    standardized,
    value_statistics,
)
from steadyrl.core.experience import Batch, LiveValues, Rollout
from steadyrl.core.settings import NonNegative, NonNegativeOrOff, Share
from steadyrl.core.spaces import Spaces
from steadyrl.core.tree import State, Tree
from steadyrl.learning.returns import generalized_advantages
from steadyrl.nets.algorithm import FeedContext, Loss
from steadyrl.nets.distributions import log_std_statistics
from steadyrl.nets.encoders import default_convolutions
from steadyrl.nets.program import Tensors

_LAG_WEIGHT_LIMIT = 2.0
_LEAST_PICTURE_SIDE = 24


class PPOSettings(ClippedSettings):
    gae_lambda: Share = Field(0.95, description="GAE's λ: 0 is one-step, 1 is Monte Carlo.")
    advantage_floor: float = Field(
        0.0, ge=0, description="Normalised advantages are divided by at least this share of the returns' scale."
    )
    value_clip: NonNegativeOrOff = Field(None, description="The clip range of the value function; null is off.")
    value_loss_clip: float | None = Field(
        None, gt=0, description="Clips the squared value error, like RLlib's vf_clip_param; null is off."
    )
    kl_penalty: float = Field(0.0, ge=0, description="Initial coefficient of the adaptive KL penalty; 0 is off.")
    kl_penalty_target: NonNegative = Field(0.01, description="Target KL of the adaptive penalty.")

    def unused(self, spaces: Spaces) -> dict[str, str]:
        unused = super().unused(spaces)
        if not self.normalize_advantages:
            unused["advantage_floor"] = "algorithm.normalize_advantages is false"
        if self.value_clip is None:
            unused["value_clip"] = "the run began without value clipping"
        return unused if self.kl_penalty else unused | {"kl_penalty_target": "algorithm.kl_penalty is 0"}


class PPO(PolicyGradient):
    Settings = PPOSettings
    settings: PPOSettings

    @classmethod
    def defaults(cls, spaces: Spaces, collect_steps: int | None) -> dict[str, Any]:
        config: dict[str, Any]
        if spaces.has_images and max(map(max, spaces.images.values())) < _LEAST_PICTURE_SIDE:
            # Boards and grids. Each cell means something already, so a small network learns them in large steps.
            conv = default_convolutions(spaces)[:1]
            config = {
                "collect_steps": 1024,
                "algorithm": {"lr": 2e-3, "epochs": 4, "minibatch_size": 128, "gae_lambda": 0.8, "entropy_coef": 0.01},
                "model": {"conv": conv, "hidden": [128], "activation": "relu", "shared": True},
            }
        elif spaces.has_images:
            config = {
                "collect_steps": 1024,
                "algorithm": {"lr": 2.5e-4, "epochs": 4, "minibatch_size": 256, "clip": 0.1, "entropy_coef": 0.01},
                "model": {"conv": default_convolutions(spaces), "hidden": [512], "activation": "relu", "shared": True},
            }
        elif spaces.continuous:
            config = {
                "collect_steps": 2048,
                "algorithm": {"lr": 5e-4, "minibatch_size": 64, "gamma": 0.98},
                "model": {"initial_log_std": -0.5},
                "observations": {"normalize": True},
            }
        else:
            config = {
                "collect_steps": 1024,
                "algorithm": {"lr": 1e-3, "minibatch_size": 128},
                "observations": {"normalize": True},
            }
            if _has_grid_of_codes(spaces):
                # Until the goal is found, and again once it is always reached, advantages are only the critic's noise.
                # Ten epochs on that end the exploration, and scaled up to 1 it wrecks a solved policy.
                config["algorithm"] |= {"epochs": 4, "entropy_coef": 0.01, "advantage_floor": 0.3}
        return fitted(config, collect_steps)

    def feed(self, context: FeedContext) -> "Advantages":
        return Advantages(self, context)

    def loss(self, batch: dict[str, Any], noise: Tensors, live: Tensors) -> Loss:
        policy, outputs = self._evaluate(batch)
        weight, advantage = batch["weight"], batch["advantage"]

        log_ratio = self._bounded(policy.log_prob(batch["action"]) - batch["log_prob"])
        ratio = log_ratio.exp()
        clipped = ratio.detach().clamp(1 - live["clip"], 1 + live["clip"])
        # min(ρA, clip(ρ) A), written so that the backward pass has only one branch to follow.
        free, bound = ratio * advantage, clipped * advantage
        policy_loss = -torch.where(free <= bound, free, bound).dot(weight)
        kl = (ratio - 1 - log_ratio).dot(weight)  # Schulman's k3, an estimate of KL(old ‖ new)
        entropy = policy.entropy().dot(weight)

        value, target = outputs["value"], batch["value_target"]
        errors = mse_loss(value, target, reduction="none")
        if self.settings.value_clip is not None:
            near_old = value.clamp(batch["value"] - live["value_clip"], batch["value"] + live["value_clip"])
            errors = torch.maximum(errors, mse_loss(near_old, target, reduction="none"))
        if self.settings.value_loss_clip:
            errors = errors.clamp(max=self.settings.value_loss_clip)
        value_loss = errors.dot(weight)

        total = policy_loss + live["value_coef"] * value_loss - live["entropy_coef"] * entropy
        if self.settings.kl_penalty:
            total = total + batch["kl_weight"] * kl
        statistics = {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy, "kl": kl}
        statistics |= {"kl_max": kl, "clip_fraction": (ratio != clipped).float().dot(weight)}
        statistics |= log_std_statistics(outputs)
        return Loss(total, statistics, halt=kl - KL_STOP_MARGIN * live["target_kl"])


class Advantages(AssessedEpochs):
    """Epochs over a rollout with its advantages and value targets, and the weight of the KL penalty."""

    def __init__(self, ppo: PPO, context: FeedContext) -> None:
        super().__init__(ppo, context)
        self._settings = ppo.settings
        self._kl_weight = ppo.settings.kl_penalty

    def columns(self, rollout: Rollout, now: Tree, live: LiveValues, scale: float) -> Tree:
        values, acted = now["value"], rollout.acted
        advantages = generalized_advantages(rollout, values, live["gamma"], live["gae_lambda"])
        targets = advantages + values
        self._statistics = value_statistics(values[acted], advantages[acted])
        if self._settings.normalize_advantages:
            advantages = standardized(advantages, acted, self._settings.advantage_floor * scale)
        advantages *= np.exp(np.minimum(now["log_prob"] - rollout.extras["log_prob"], math.log(_LAG_WEIGHT_LIMIT)))
        columns = {"advantage": advantages, "log_prob": now["log_prob"], "value_target": targets / scale}
        return columns if self._settings.value_clip is None else columns | {"value": values / scale}

    def batches(self, rollout: Rollout | None, steps: range, live: LiveValues) -> Iterator[Batch]:
        for epoch in super().batches(rollout, steps, live):
            if self._kl_weight:
                epoch["kl_weight"] = np.full(len(epoch["weight"]), self._kl_weight, np.float32)
            yield epoch
        if self._statistics and self._kl_weight and rollout is not None:
            self._statistics["kl_weight"] = self._kl_weight
            self._adapt_penalty(rollout.acted, live["kl_penalty_target"])

    def state(self) -> State:
        return {"kl_weight": self._kl_weight, "first_kl_weight": self._settings.kl_penalty}

    def restore(self, state: State) -> list[str]:
        if state["first_kl_weight"] == self._settings.kl_penalty:
            self._kl_weight = state["kl_weight"]
        return []

    def _adapt_penalty(self, acted: np.ndarray, target: float) -> None:
        log_ratio = (self._assessment(self._rows)["log_prob"] - self._rows["log_prob"])[acted]
        kl = np.mean(np.expm1(log_ratio.clip(max=LOG_RATIO_LIMIT)) - log_ratio)
        factor = 1.5 if kl > 2 * target else 0.5 if kl < target / 2 else 1.0
        self._kl_weight = min(max(self._kl_weight * factor, 1e-6), 1e6)


def _has_grid_of_codes(spaces: Spaces) -> bool:
    grids = (part for part in spaces.observation.parts.values() if part.kind == "box" and len(part.shape) >= 2)
    return any(part.dtype.kind in "iu" and part.high.max(initial=0) > 1 for part in grids)
