"""TD7 (Fujimoto et al., 2023): TD3 with learned embeddings, clipped values, loss-adjusted priorities (LAP) and
policy checkpoints.

The encoder has three generations, so that no network's inputs move between syncs. `encoder` learns. `fixed_encoder`,
its copy at the last sync, feeds the actor and the critics. The target of that, one sync older, feeds their targets.
"""

from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor, nn

from steadyrl.algorithms.action_checks import check_continuous
from steadyrl.algorithms.deterministic import Deterministic, DeterministicSettings, explored, smoothed
from steadyrl.buffers.policy_checkpoints import CANDIDATE, PolicyCheckpoints
from steadyrl.core.errors import SettingError
from steadyrl.core.experience import Feed
from steadyrl.core.settings import Fixed, LearningRate, Live, NonNegative, Scheduled
from steadyrl.core.spaces import Spaces
from steadyrl.nets.algorithm import Decision, FeedContext, Loss, UpdateStage, trainable
from steadyrl.nets.distributions import CONTINUOUS
from steadyrl.nets.encoders import default_convolutions
from steadyrl.nets.observations import Preprocessor
from steadyrl.nets.program import Tensors
from steadyrl.nets.sale import (
    EmbeddingCritics,
    EmbeddingPolicy,
    Embeddings,
    EmbeddingSettings,
    WholePolicy,
    copy_into,
    fixed_copy,
)


class TD7Settings(DeterministicSettings):
    encoder_lr: LearningRate = Field(None, description="The encoder's learning rate; null uses lr.")
    policy_delay: int = Field(2, ge=1, description="Critic updates per actor update.")
    target_delay: int = Field(250, ge=1, description="Updates between refreshes of the targets and the fixed encoder.")
    logit_penalty: NonNegative = Field(
        1e-3, description="The weight of the mean square of the actions before the tanh. The paper has 0."
    )
    policy_checkpoints: Fixed[bool] = Field(
        False, description="Evaluate and save the policy with the best training returns, instead of the latest."
    )
    assessment_episodes: Annotated[Scheduled, Live(least=1, whole=True)] = Field(
        ((750_000, 1), (750_001, 20)),
        description="Episodes in which a policy must match the best return to become the policy checkpoint.",
    )
    assessment_steps: Annotated[Scheduled, Live(least=1, whole=True)] = Field(
        25_000, description="Maximum env steps per assessment, after which only finished episodes count."
    )

    def unused(self, spaces: Spaces) -> dict[str, str]:
        keys = () if self.policy_checkpoints else ("assessment_episodes", "assessment_steps")
        unused = super().unused(spaces) | {"target_sync_every": "td7 counts its syncs in updates: see target_delay"}
        return unused | dict.fromkeys(keys, "algorithm.policy_checkpoints is false")


class TD7(Deterministic):
    Settings, Model = TD7Settings, EmbeddingSettings
    only_learning = ("critic_lr", "encoder_lr")
    settings: TD7Settings
    target_range: Tensor  # the least and the greatest y so far
    value_bounds: Tensor  # what that was at the last sync
    assessed: Tensor  # how many candidates there have been before this one

    def __init__(self, spaces: Spaces, observations: Preprocessor, model: Any, settings: TD7Settings) -> None:
        super().__init__(spaces, observations, model, settings)
        check_continuous("td7", spaces)
        if model.custom:
            problem = "cannot be used with td7, whose actor and critics read its own embeddings."
            raise SettingError("model.custom", f"{problem} Give your module as model.encoder, or use td3.")
        if model.memory and settings.policy_checkpoints:
            problem = "cannot be used with model.memory, which would go on changing under the policy that was kept."
            raise SettingError("algorithm.policy_checkpoints", f"{problem} Set it to false.")
        self.actor = EmbeddingPolicy(spaces, observations, model)
        self.critics = EmbeddingCritics(spaces, observations, model)
        self.encoder = Embeddings(spaces, observations, model)
        self.fixed_encoder = fixed_copy(self.encoder)
        for name in ("actor", "critics", "fixed_encoder"):
            self.add_target(name)
        self.register_buffer("target_range", torch.zeros(2))
        self.register_buffer("value_bounds", torch.zeros(2))
        if settings.policy_checkpoints:
            self.candidate, self.checkpoint = fixed_copy(self._latest()), fixed_copy(self._latest())
            self.register_buffer("assessed", torch.zeros(1))

    @classmethod
    def defaults(cls, spaces: Spaces, collect_steps: int | None) -> dict[str, Any]:
        replay = {"prioritized": True, "priority_exponent": 0.4, "importance_exponent": 0.0}
        algorithm: dict[str, Any] = {"grad_clip": None, "adam_epsilon": 1e-8, "tau": 1.0}
        model: dict[str, Any] = {"hidden": [256, 256], "activation": "relu", "critic_activation": "elu"}
        if spaces.has_images:
            algorithm |= {"batch_size": 64, "updates_per_step": 0.25}
            replay |= {"capacity": 200_000}
            model |= {"conv": default_convolutions(spaces)}
        return {"collect_steps": 64, "algorithm": algorithm | {"replay": replay}, "model": model}

    def parameter_groups(self) -> dict[str, list[nn.Parameter]]:
        networks = {"actor_lr": self.actor, "critic_lr": self.critics, "encoder_lr": self.encoder}
        return {rate: trainable(network) for rate, network in networks.items()} | self.history_group

    def feed(self, context: FeedContext) -> Feed:
        if self.settings.policy_checkpoints:
            return PolicyCheckpoints(super().feed(context), self, context.slots, self.settings.reward_scale)
        return super().feed(context)

    def act(self, features: Tensors, memory: Tensors, noise: Tensors | None, live: Tensors) -> Decision:
        has_checkpoints = self.settings.policy_checkpoints
        policy = (self.candidate if noise else self.checkpoint) if has_checkpoints else self._latest()
        action, extras = policy.forward(features), {}
        if noise:
            action = explored(action, noise, live)
        if noise and has_checkpoints:  # the random start says nothing about a candidate
            extras[CANDIDATE] = torch.where(live["epsilon"] < 1, self.assessed, -1.0)
        return Decision({CONTINUOUS: action}, extras, {})

    def value(self, features: Tensors, memory: Tensors) -> Tensor:
        action = self.act(features, memory, None, {}).action[CONTINUOUS]
        return self._q(features, self.fixed_encoder.of_state(features), action).amin(-1)

    def outputs(self, features: Tensors, memory: Tensors) -> Tensors:
        z_s = self.fixed_encoder.of_state(features)
        action = self.actor.forward(features, z_s)
        z_sa = self.encoder.of_action(self.encoder.of_state(features), action.detach())
        return {"action": action, "q": self._q(features, z_s, action.detach()), "embedding": z_sa}

    def stages(self) -> list[UpdateStage]:
        return [
            UpdateStage(self.encoder_loss, ("encoder_lr",)),
            UpdateStage(self.critic_loss, ("critic_lr", *self.history_group), after_step=self.widen_target_range),
            UpdateStage(self.actor_loss, ("actor_lr",), every=self.settings.policy_delay),
            UpdateStage(_no_loss, (), self.settings.target_delay, tuple(self.targets), self.finish_sync),
        ]

    def critic_loss(self, batch: dict[str, Any], noise: Tensors, live: Tensors) -> Loss:
        """Σ_i Huber(Q_i(s, a) - y), with y = r + γ clip(min_i Q⁻_i(s', π⁻(s') + ε)).

        LAP draws a transition by its error where that is above 1, and there Huber's gradient no longer grows with it.
        """
        with torch.no_grad():
            encoder: Any = self.targets["fixed_encoder"]
            after = self.observe(batch["next_obs"])
            z_s = encoder.of_state(after)
            action = smoothed(self.targets["actor"].forward(after, z_s), noise, live)
            next_q = self.targets["critics"].forward(after, action, encoder.of_action(z_s, action), z_s).amin(-1)
            target = batch["reward"] + batch["discount"] * next_q.clamp(*self.value_bounds)
        features = self.observe(batch["obs"])
        q = self._q(features, self.fixed_encoder.of_state(features), batch["action"][CONTINUOUS])
        loss = nn.functional.huber_loss(q, target[:, None].expand_as(q), reduction="none").sum(-1).dot(batch["weight"])
        errors = (q.detach() - target[:, None]).abs()
        statistics = {"critic_loss": loss, "td_error": errors.mean(), "q_mean": q.mean(), "q_max": q.amax()}
        statistics |= {"target_min": target.amin(), "target_max": target.amax()}
        return Loss(loss, statistics, priority=errors.amax(-1).clamp(min=1))

    def actor_loss(self, batch: dict[str, Any], noise: Tensors, live: Tensors) -> Loss:
        """-mean_i Q_i(s, π(s)). The gradient reaches the action through z_sa too."""
        features = self.observe(batch["obs"])
        z_s = self.fixed_encoder.of_state(features)
        unsquashed = self.actor.unsquashed(features, z_s)
        loss = live["logit_penalty"] * unsquashed.square().mean() - self._q(features, z_s, unsquashed.tanh()).mean()
        return Loss(loss, {"actor_loss": loss, "logit_size": unsquashed.abs().mean()})

    def encoder_loss(self, batch: dict[str, Any], noise: Tensors, live: Tensors) -> Loss:
        """(z_sa - z_s')²: the embedding of a state and an action predicts that of the next state."""
        with torch.no_grad():
            next_z_s = self.encoder.of_state(self.observe(batch["next_obs"]))
        z_sa = self.encoder.of_action(self.encoder.of_state(self.observe(batch["obs"])), batch["action"][CONTINUOUS])
        loss = nn.functional.mse_loss(z_sa.float(), next_z_s)
        return Loss(loss, {"encoder_loss": loss})

    def widen_target_range(self, loss: Loss, applied: Tensor) -> None:
        (least, greatest), statistics = self.target_range, loss.statistics
        widened = torch.stack([least.minimum(statistics["target_min"]), greatest.maximum(statistics["target_max"])])
        self.target_range.copy_(torch.where(applied, widened, self.target_range))

    def finish_sync(self, loss: Loss, applied: Tensor) -> None:
        """It runs after the targets have moved, so the fixed encoder's target keeps the older generation."""
        self.value_bounds.copy_(self.target_range)
        copy_into(self.fixed_encoder, self.encoder)

    def candidate_number(self) -> int:
        return int(self.assessed)

    def next_candidate(self, *, passed: bool) -> None:
        if passed:
            copy_into(self.checkpoint, self.candidate)
        copy_into(self.candidate, self._latest())
        self.assessed += 1

    def _latest(self) -> WholePolicy:
        return WholePolicy(self.actor, self.fixed_encoder.state)

    def _q(self, features: Tensors, z_s: Tensor, action: Tensor) -> Tensor:
        return self.critics.forward(features, action, self.fixed_encoder.of_action(z_s, action), z_s)


def _no_loss(batch: dict[str, Any], noise: Tensors, live: Tensors) -> Loss:
    return Loss(torch.zeros_like(live["lr"]))
