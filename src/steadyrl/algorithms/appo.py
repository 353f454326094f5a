"""APPO, or IMPACT (Luo et al., 2020): IMPALA with PPO's clipped objective, so that a rollout can be used several times.

Three policies take part: μ acted, `policy_lag` iterations ago; the target π⁻ is the learner's at the start of the
iteration; and π is being learned. V-trace evaluates π⁻, and the clip keeps π near it.
"""

import math
from typing import Any

import torch
from torch.nn.functional import mse_loss

from steadyrl.algorithms.impala import VTraceSettings, VTraceTargets, image_model
from steadyrl.algorithms.on_policy import KL_STOP_MARGIN, ClippedSettings, PolicyGradient, fitted
from steadyrl.core.spaces import Spaces
from steadyrl.nets.algorithm import FeedContext, Loss
from steadyrl.nets.distributions import log_std_statistics
from steadyrl.nets.program import Tensors

_BEHAVIOUR_LIMIT = 2.0  # of μ / π⁻


class APPOSettings(VTraceSettings, ClippedSettings):
    pass


class APPO(PolicyGradient):
    Settings = APPOSettings

    @classmethod
    def defaults(cls, spaces: Spaces, collect_steps: int | None) -> dict[str, Any]:
        config: dict[str, Any] = {"collect_steps": 1024, "policy_lag": 1}
        if spaces.has_images:
            config["algorithm"] = {"lr": 2.5e-4, "epochs": 2, "minibatch_size": 256, "entropy_coef": 0.01}
            config["model"] = image_model(spaces)
        elif spaces.continuous:
            config["algorithm"] = {"lr": 1e-3, "minibatch_size": 128, "gamma": 0.98, "trace_lambda": 0.9}
            config |= {"model": {"initial_log_std": -0.5}, "observations": {"normalize": True}}
        else:
            config["algorithm"] = {"lr": 1e-3, "epochs": 8, "minibatch_size": 128, "gamma": 0.995, "trace_lambda": 0.98}
            config["observations"] = {"normalize": True}
        return fitted(config, collect_steps)

    def feed(self, context: FeedContext) -> VTraceTargets:
        return VTraceTargets(self, context)

    def loss(self, batch: dict[str, Any], noise: Tensors, live: Tensors) -> Loss:
        policy, outputs = self._evaluate(batch)
        weight, advantage = batch["weight"], batch["rho"] * batch["advantage"]

        # min(μ / π⁻, 2) π / μ is π / max(π⁻, μ / 2).
        anchor = torch.maximum(batch["log_prob"], batch["behaviour_log_prob"] - math.log(_BEHAVIOUR_LIMIT))
        log_prob = policy.log_prob(batch["action"])
        ratio = self._bounded(log_prob - anchor).exp()
        clipped = ratio.detach().clamp(1 - live["clip"], 1 + live["clip"])
        free, bound = ratio * advantage, clipped * advantage
        policy_loss = -torch.where(free <= bound, free, bound).dot(weight)
        value_loss = mse_loss(outputs["value"], batch["value_target"], reduction="none").dot(weight)
        entropy = policy.entropy().dot(weight)

        total = policy_loss + live["value_coef"] * value_loss - live["entropy_coef"] * entropy
        moved = self._bounded(log_prob.detach() - batch["log_prob"])
        kl = (moved.exp() - 1 - moved).dot(weight)  # an estimate of KL(π⁻ ‖ π)
        statistics = {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy, "kl": kl, "kl_max": kl}
        statistics["clip_fraction"] = (ratio != clipped).float().dot(weight)
        return Loss(total, statistics | log_std_statistics(outputs), halt=kl - KL_STOP_MARGIN * live["target_kl"])
