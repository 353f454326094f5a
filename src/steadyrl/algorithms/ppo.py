"""Proximal policy optimisation (Schulman et al., 2017).

The policy that the update stays near is the learner's own at the start of the iteration. The one that acted may be
older (`policy_lag`), or have had other normalisers, so its samples are reweighted (Hilton et al., 2022).
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import mse_loss

from steadyrl.buffers.epochs import Epochs, generalized_advantages
from steadyrl.core.errors import SettingError
from steadyrl.core.experience import Batch, LiveValues, Rollout
from steadyrl.core.settings import Live, Scheduled, value_at
from steadyrl.core.spaces import MASK, Spaces
from steadyrl.core.tree import State, Tree, under
from steadyrl.nets.actor import stack_frames
from steadyrl.nets.actor_critic import ActorCritic, ActorCriticSettings, UserActorCritic
from steadyrl.nets.algorithm import Algorithm, AlgorithmSettings, Decision, FeedContext, Loss
from steadyrl.nets.custom import UserDistributions
from steadyrl.nets.distributions import ActionDistributions
from steadyrl.nets.encoders import default_convolutions
from steadyrl.nets.memory import STATE
from steadyrl.nets.observations import Normalizer, Preprocessor
from steadyrl.nets.program import Program, Tensors, in_chunks

Positive = Annotated[Scheduled, Live(least=0)]
PositiveOrOff = Annotated[Scheduled | None, Live(least=0, optional=True)]

_LOG_RATIO_LIMIT = 20.0  # with a negative advantage, the loss has no bound as the ratio grows
_LAG_WEIGHT_LIMIT = 2.0
_KL_STOP_MARGIN = 1.5
_CLOSING_SHARE = 1 / 16  # room in each assessing pass for the rows that are no transition, so that they add no pass


class PPOSettings(AlgorithmSettings):
    epochs: Annotated[Scheduled, Live(least=1, whole=True)] = Field(10, description="Passes over each collection.")
    minibatch_size: int = Field(256, ge=1, description="Transitions in each update.")
    clip: Positive = Field(0.2, description="How far the probability ratio may move from 1 and still be rewarded.")
    gae_lambda: Annotated[Scheduled, Live(least=0, most=1)] = Field(0.95, description="0: one step. 1: Monte Carlo.")
    entropy_coef: Annotated[Scheduled, Live()] = Field(0.0, description="The weight of the entropy bonus.")
    value_coef: Positive = Field(0.5, description="The weight of the value's squared error.")
    target_kl: PositiveOrOff = Field(
        0.1, description="An iteration ends once the KL passes 1.5 times this; null is off."
    )
    value_clip: PositiveOrOff = Field(
        None, description="How far the critic's output may move in an iteration and gain."
    )
    kl_penalty: float = Field(0.0, ge=0, description="The first weight of an adaptive KL penalty; 0 is none.")
    kl_penalty_target: Positive = Field(0.01, description="The KL that the penalty's weight is steered towards.")
    normalize_advantages: bool = Field(True, description="To mean 0 and standard deviation 1 over each collection.")
    normalize_returns: bool = Field(True, description="The critic learns returns divided by their running size.")
    reward_clip: float | None = Field(None, gt=0, description="Learn from rewards clipped to ± this; null is off.")
    bootstrap_terminations: bool = Field(False, description="Treat true ends like time limits, and bootstrap there.")

    def unused(self, spaces: Spaces) -> dict[str, str]:
        unused = super().unused(spaces)
        if self.value_clip is None:
            unused["value_clip"] = "the run began without value clipping"
        return unused if self.kl_penalty else unused | {"kl_penalty_target": "algorithm.kl_penalty is 0"}


class PPO(Algorithm):
    Settings, Model = PPOSettings, ActorCriticSettings
    settings: PPOSettings

    def __init__(self, spaces: Spaces, observations: Preprocessor, model: Any, settings: PPOSettings) -> None:
        super().__init__(spaces, observations, model, settings)
        self._policies = (
            UserDistributions(model.distribution, spaces) if model.distribution else ActionDistributions(spaces)
        )
        self.model = (UserActorCritic if model.custom else ActorCritic)(observations, model, self._policies.sizes)
        self.normalizers["returns"] = Normalizer(())
        self.acting_noise = self._policies.noise
        self.value_reads_mask = bool(model.encoder or model.custom)
        self.sequence_length = model.sequence_length if model.memory else 1
        if recurrent := getattr(self.model, "recurrent", None):
            self.memory_sizes = {STATE: recurrent.state_size}

    @classmethod
    def defaults(cls, spaces: Spaces, collect_steps: int | None) -> dict[str, Any]:
        config: dict[str, Any]
        if spaces.has_images:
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
        config["algorithm"]["minibatch_size"] = min(config["algorithm"]["minibatch_size"], collect_steps or math.inf)
        return config

    def forecast(self, iterations: int, steps: int, transitions: int) -> tuple[str, dict[str, int]]:
        settings, size = self.settings, self.settings.minibatch_size
        epochs = sum(round(value_at(settings.epochs, steps * iteration)) for iteration in range(1, iterations + 1))
        bound = "" if settings.target_kl is None else "At most "
        return f"{bound}{epochs * -(-transitions // size):,} updates in minibatches of {size:,}", {}

    def check(self, most_transitions: int) -> None:
        if self.settings.minibatch_size > most_transitions:
            raise SettingError(
                "algorithm.minibatch_size",
                f"is {self.settings.minibatch_size}, but an iteration collects only {most_transitions} transitions. "
                f"Lower it to {most_transitions} or less, or raise collect_steps.",
            )
        if self.settings.minibatch_size % self.sequence_length:
            problem = f"is {self.settings.minibatch_size}, which holds no whole number of sequences."
            remedy = f"Make it a multiple of model.sequence_length, {self.sequence_length}."
            raise SettingError("algorithm.minibatch_size", f"{problem} {remedy}")

    @property
    def returns(self) -> Normalizer:
        return self.normalizers["returns"]  # type: ignore[return-value]

    def act(self, features: Tensors, memory: Tensors, noise: Tensors | None, live: Tensors) -> Decision:
        outputs = self.model.forward(features, memory, with_value=False)
        policy = self._policies(outputs, features.get(MASK))
        action = policy.sample(noise)
        memory = {STATE: outputs[STATE]} if self.memory_sizes else {}
        return Decision(action, {"log_prob": policy.log_prob(action)}, memory)

    def value(self, features: Tensors, memory: Tensors) -> Tensor:
        return self.model(features, memory, with_value=True)["value"] * self.returns.deviation

    def outputs(self, features: Tensors, memory: Tensors) -> Tensors:
        return self.model.forward(features, memory, with_value=True)

    def assess(self, rows: dict[str, Any]) -> Tensors:
        """What the networks make of collected rows before they learn from them."""
        policy, outputs = self._evaluate(rows)
        return {"log_prob": policy.log_prob(rows["action"]), "value": outputs["value"] * self.returns.deviation}

    def feed(self, context: FeedContext) -> "Advantages":
        return Advantages(self, context)

    def loss(self, batch: dict[str, Any], noise: Tensors, live: Tensors) -> Loss:
        policy, outputs = self._evaluate(batch)
        weight, advantage = batch["weight"], batch["advantage"]

        limit = _LOG_RATIO_LIMIT if self.settings.guards else math.inf
        log_ratio = (policy.log_prob(batch["action"]) - batch["log_prob"]).clamp(-limit, limit)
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
        value_loss = errors.dot(weight)

        total = policy_loss + live["value_coef"] * value_loss - live["entropy_coef"] * entropy
        if self.settings.kl_penalty:
            total = total + batch["kl_weight"] * kl
        statistics = {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy, "kl": kl}
        statistics |= {"kl_max": kl, "clip_fraction": (ratio != clipped).float().dot(weight)}
        if "log_std" in outputs:
            log_std = outputs["log_std"].detach()
            statistics |= {"log_std_min": log_std.amin(), "log_std_mean": log_std.mean(), "log_std_max": log_std.amax()}
        return Loss(total, statistics, halt=kl > _KL_STOP_MARGIN * live["target_kl"])

    def _evaluate(self, rows: dict[str, Any]) -> tuple[Any, Tensors]:
        features = self.observe(rows["obs"])
        outputs = self.model.forward(features, rows.get("memory", {}), with_value=True)
        return self._policies(outputs, features.get(MASK)), outputs


class Advantages(Epochs):
    """Epochs over a rollout with its advantages and value targets, and the weight of the KL penalty."""

    def __init__(self, ppo: PPO, context: FeedContext) -> None:
        super().__init__(context, ppo.settings.minibatch_size, ppo.sequence_length)
        self._ppo, self._context = ppo, context
        self._assess: Program | None = None
        self._kl_weight = ppo.settings.kl_penalty

    def prepare(self, rollout: Rollout, live: LiveValues) -> Tree:
        settings, returns, acted = self._ppo.settings, self._ppo.returns, rollout.acted
        rows = under("obs", stack_frames(rollout.obs, rollout.memory)) | under("action", rollout.action)
        if STATE in rollout.memory:
            rows |= under("memory", {STATE: rollout.memory[STATE], "continues": np.append(False, acted[:-1])})
        if settings.reward_clip:
            rollout = replace(rollout, reward=rollout.reward.clip(-settings.reward_clip, settings.reward_clip))
        now = self._assessment(rows)
        advantages = generalized_advantages(
            rollout,
            now["value"],
            live["gamma"],
            live["gae_lambda"],
            through_terminations=settings.bootstrap_terminations,
        )
        targets = advantages + now["value"]
        spread = advantages[acted].std()
        self._statistics = {"value_mean": float(now["value"][acted].mean())}
        if targets[acted].std() > 0:
            self._statistics["explained_variance"] = float(1 - (spread / targets[acted].std()) ** 2)

        if settings.normalize_advantages and acted.sum() > 1:
            advantages = (advantages - advantages[acted].mean()) / (spread + 1e-8)
        advantages *= np.exp(np.minimum(now["log_prob"] - rollout.extras["log_prob"], math.log(_LAG_WEIGHT_LIMIT)))
        if settings.normalize_returns:
            # Their root mean square, from rewards alone: a scale that followed the critic would drag it along.
            earned = generalized_advantages(rollout, np.zeros(len(acted)), live["gamma"], 1)[acted]
            returns.update(np.concatenate([earned, -earned]))
        scale = float(returns.deviation)
        columns = {"advantage": advantages, "log_prob": now["log_prob"], "value_target": targets / scale}
        if settings.value_clip is not None:
            columns["value"] = now["value"] / scale
        self._rows = rows | {name: column.astype(np.float32) for name, column in columns.items()}
        return self._rows

    def batches(self, rollout: Rollout | None, steps: range, live: LiveValues) -> Iterator[Batch]:
        for epoch in super().batches(rollout, steps, live):
            if self._kl_weight:
                epoch["kl_weight"] = np.full(len(epoch["weight"]), self._kl_weight, np.float32)
            yield epoch
        if self._statistics:
            self._statistics["kl_stops"] = float(self._halted)
            if self._kl_weight and rollout is not None:
                self._statistics["kl_weight"] = self._kl_weight
                self._adapt_penalty(rollout.acted, live["kl_penalty_target"])

    def state(self) -> State:
        return {"kl_weight": self._kl_weight, "first_kl_weight": self._ppo.settings.kl_penalty}

    def restore(self, state: State) -> list[str]:
        if state["first_kl_weight"] == self._ppo.settings.kl_penalty:
            self._kl_weight = state["kl_weight"]
        return []

    def _adapt_penalty(self, acted: np.ndarray, target: float) -> None:
        log_ratio = (self._assessment(self._rows)["log_prob"] - self._rows["log_prob"])[acted]
        kl = np.mean(np.expm1(log_ratio.clip(max=_LOG_RATIO_LIMIT)) - log_ratio)
        factor = 1.5 if kl > 2 * target else 0.5 if kl < target / 2 else 1.0
        self._kl_weight = min(max(self._kl_weight * factor, 1e-6), 1e6)

    def _assessment(self, rows: Tree) -> Tree:
        inputs = {path: array for path, array in rows.items() if "/" in path}
        if self._assess is None:
            size = self._size + int(self._size * _CLOSING_SHARE) // self._length * self._length
            example = {path: array[:1].repeat(size, 0) for path, array in inputs.items()}
            self._assess = self._context.program(self._ppo.assess, example)
        return in_chunks(self._assess, inputs)
