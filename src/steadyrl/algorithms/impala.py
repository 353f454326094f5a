"""IMPALA (Espeholt et al., 2018): an actor-critic that corrects, by V-trace, for acting with older weights.

The policy μ that acted is `policy_lag` iterations behind the learner's π, however fast the workers are. So unlike the
paper's queue, a run is reproducible. V-trace is computed with the weights at the start of the iteration, which are
those of the update if the iteration has one minibatch.
"""

from typing import Any

import numpy as np
import torch
from pydantic import Field
from torch.nn.functional import mse_loss

from steadyrl.algorithms.on_policy import (
    LOG_RATIO_LIMIT,
    AssessedEpochs,
    PolicyGradient,
    PolicyGradientSettings,
    fitted,
    standardized,
    value_statistics,
)
from steadyrl.core.experience import LiveValues, Rollout
from steadyrl.core.settings import NonNegative, Share
from steadyrl.core.spaces import Spaces
from steadyrl.core.tree import Tree
from steadyrl.learning.returns import v_trace
from steadyrl.nets.algorithm import FeedContext, Loss
from steadyrl.nets.distributions import log_std_statistics
from steadyrl.nets.encoders import default_convolutions
from steadyrl.nets.program import Tensors


class VTraceSettings(PolicyGradientSettings):
    rho_clip: NonNegative = Field(1.0, description="V-trace's importance weight clip ρ̄.")
    c_clip: NonNegative = Field(1.0, description="V-trace's trace coefficient clip c̄.")
    trace_lambda: Share = Field(0.95, description="The trace's λ: 0 is one-step, 1 uses the whole rollout.")


class IMPALA(PolicyGradient):
    Settings = VTraceSettings

    @classmethod
    def defaults(cls, spaces: Spaces, collect_steps: int | None) -> dict[str, Any]:
        # Nothing clips the objective, so advantages must be free to shrink once there is little left to learn.
        algorithm: dict[str, Any] = {"epochs": 1, "minibatch_size": 128, "lr": 2e-3, "normalize_advantages": False}
        config: dict[str, Any] = {"collect_steps": 128, "policy_lag": 1, "algorithm": algorithm}
        if spaces.has_images:
            algorithm |= {"lr": 5e-4, "entropy_coef": 0.01}
            config["model"] = image_model(spaces)
        elif spaces.continuous:
            algorithm["gamma"] = 0.98
            config |= {"model": {"initial_log_std": -0.5}, "observations": {"normalize": True}}
        else:
            algorithm |= {"minibatch_size": 256, "entropy_coef": 0.01, "trace_lambda": 1.0}
            config |= {"collect_steps": 256, "observations": {"normalize": True}}
        return fitted(config, collect_steps)

    def feed(self, context: FeedContext) -> "VTraceTargets":
        return VTraceTargets(self, context)

    def loss(self, batch: dict[str, Any], noise: Tensors, live: Tensors) -> Loss:
        policy, outputs = self._evaluate(batch)
        weight, log_prob = batch["weight"], policy.log_prob(batch["action"])

        # ρ is taken anew, since earlier minibatches of the iteration may have moved π.
        log_ratio = self._bounded(log_prob.detach() - batch["behaviour_log_prob"])
        ratio = log_ratio.exp()
        rho = torch.minimum(ratio, live["rho_clip"])
        policy_loss = -(rho * batch["advantage"] * log_prob).dot(weight)
        value_loss = mse_loss(outputs["value"], batch["value_target"], reduction="none").dot(weight)
        entropy = policy.entropy().dot(weight)

        total = policy_loss + live["value_coef"] * value_loss - live["entropy_coef"] * entropy
        kl = (ratio - 1 - log_ratio).dot(weight)  # an estimate of KL(μ ‖ π)
        statistics = {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy, "kl": kl, "kl_max": kl}
        return Loss(total, statistics | log_std_statistics(outputs))


def image_model(spaces: Spaces) -> dict[str, Any]:
    return {"conv": default_convolutions(spaces), "hidden": [512], "activation": "relu", "shared": True}


class VTraceTargets(AssessedEpochs):
    """Epochs over a rollout with V-trace's value targets, its ρ, and its advantages, which ρ has yet to weight."""

    def __init__(self, algorithm: PolicyGradient, context: FeedContext) -> None:
        super().__init__(algorithm, context)
        self._normalizes = algorithm.settings.normalize_advantages

    def columns(self, rollout: Rollout, now: Tree, live: LiveValues, scale: float) -> Tree:
        values, behaviour, acted = now["value"], rollout.extras["log_prob"], rollout.acted
        ratios = np.exp(np.minimum(now["log_prob"] - behaviour, LOG_RATIO_LIMIT))
        targets, advantages, rhos = v_trace(
            rollout, values, ratios, live["gamma"], live["trace_lambda"], live["rho_clip"], live["c_clip"]
        )
        self._statistics = value_statistics(values[acted], (targets - values)[acted])
        self._statistics["rho_mean"] = float(rhos[acted].mean())
        return {
            "advantage": standardized(advantages, acted) if self._normalizes else advantages / scale,
            "value_target": targets / scale,
            "rho": rhos,
            "log_prob": now["log_prob"],
            "behaviour_log_prob": behaviour,
        }
