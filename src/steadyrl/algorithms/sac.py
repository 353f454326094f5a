"""Soft actor-critic (Haarnoja et al., 2018), and its form for discrete actions (Christodoulou, 2019).

The critics, the policy and the temperature learn from one loss, whose three terms each reach only their own weights.
"""

import functools
import math
from typing import Annotated, Any, NamedTuple

import torch
from pydantic import Field
from torch import Tensor, nn

from steadyrl.algorithms.action_checks import check_continuous_or_one_discrete
from steadyrl.algorithms.exploration import epsilon_greedy, epsilon_noise, epsilon_uniform
from steadyrl.algorithms.off_policy import (
    CloningSettings,
    OffPolicy,
    TwinCriticSettings,
    cloning_loss,
)
from steadyrl.core.settings import Fixed, LearningRate, Live, NonNegative, NonNegativeOrOff, Scheduled, Share
from steadyrl.core.spaces import MASK, Spaces
from steadyrl.envs.goals import has_goals
from steadyrl.nets.algorithm import Decision, Loss, trainable
from steadyrl.nets.distributions import CONTINUOUS, DISCRETE, Categorical, bounded, log_std_statistics, masked
from steadyrl.nets.encoders import default_convolutions
from steadyrl.nets.observations import Preprocessor
from steadyrl.nets.off_policy import (
    Critics,
    SoftActorCriticSettings,
    SoftPolicy,
    SquashedGaussian,
    UserSoftPolicy,
    detached,
    held,
    least,
)
from steadyrl.nets.program import Tensors

_ALPHA_LIMITS = 1e-12, 1e6  # a temperature that chases a target out of reach would overflow


class SACSettings(CloningSettings, TwinCriticSettings):
    alpha_lr: LearningRate = Field(None, description="The temperature's learning rate; null uses lr.")
    alpha: NonNegativeOrOff = Field(None, description="A fixed entropy temperature; null tunes it automatically.")
    initial_alpha: Fixed[float] = Field(
        1.0, ge=_ALPHA_LIMITS[0], le=_ALPHA_LIMITS[1], description="Initial value of a learned temperature."
    )
    target_entropy: Annotated[Scheduled | None, Live(optional=True)] = Field(
        None,
        description="Target entropy in nats, for actions scaled to ±1. null is -dim(action), or target_entropy_share.",
    )
    target_entropy_share: Share = Field(
        0.3, description="Target entropy for discrete actions, as a fraction of that of uniform legal actions."
    )
    logit_penalty: NonNegative = Field(
        0.0, description="The weight of the mean square of the policy's logits, or of its means before the squash."
    )
    clip_best_action: Fixed[bool | None] = Field(
        None, description="The deterministic action is the clipped mean, as in RLlib, instead of its tanh."
    )

    def unused(self, spaces: Spaces) -> dict[str, str]:
        unused = super().unused(spaces)
        if not spaces.continuous:
            unused["clip_best_action"] = "the actions are not continuous"
        if spaces.continuous:
            unused["target_entropy_share"] = "the actions are continuous"
        elif self.target_entropy is not None:
            unused["target_entropy_share"] = "algorithm.target_entropy is set"
        if self.alpha is not None:
            keys = ("alpha_lr", "initial_alpha", "target_entropy", "target_entropy_share")
            unused |= dict.fromkeys(keys, "algorithm.alpha fixes the temperature")
        return unused


class Estimates(NamedTuple):
    """What the loss needs of a batch, each [row]. All that differs between the two kinds of action is in here."""

    taken: list[Tensor]  # each critic's Q(s, a), which trains it
    q: Tensor  # E_π[min Q(s, ·)], which trains only the policy
    entropy: Tensor
    entropy_target: Tensor
    next_q: Tensor  # by the target critics
    next_entropy: Tensor


class SAC(OffPolicy):
    Settings, Model = SACSettings, SoftActorCriticSettings
    num_envs = 1
    undecayed = ("alpha_lr",)
    only_learning = ("critic_lr", "alpha_lr")
    settings: SACSettings

    def __init__(self, spaces: Spaces, observations: Preprocessor, model: Any, settings: SACSettings) -> None:
        super().__init__(spaces, observations, model, settings)
        check_continuous_or_one_discrete("sac", spaces)
        self.actor = (UserSoftPolicy if model.custom else SoftPolicy)(spaces, observations, model)
        self.critics = Critics(spaces, observations, model, 1 + settings.twin_critics)
        self.log_alpha = nn.Parameter(torch.tensor([math.log(settings.initial_alpha)]))
        self.add_target("critics")
        size = spaces.continuous or spaces.choices[0]
        self.acting_noise = epsilon_noise(size) | {"policy": ("normal" if spaces.continuous else "gumbel", (size,))}
        if spaces.continuous:
            self.learning_noise = {"policy": ("normal", (2, settings.batch_size, size))}

    @classmethod
    def defaults(cls, spaces: Spaces, collect_steps: int | None) -> dict[str, Any]:
        algorithm: dict[str, Any] = {"lr": 1e-3, "grad_clip": None, "adam_epsilon": 1e-8}
        model: dict[str, Any] = {"activation": "relu"}
        observations: dict[str, Any] = {}
        if spaces.continuous:
            algorithm |= {"noise_exponent": 1.0}
            model |= {"hidden": [256, 256], "std": "state"}
        else:
            algorithm |= {"batch_size": 128, "updates_per_step": 0.25, "n_step": 3, "tau": 0.02, "initial_alpha": 0.1}
            model |= {"hidden": [64, 64], "layer_norm": True}
        if spaces.has_images:
            algorithm |= {"lr": 3e-4, "batch_size": 64, "updates_per_step": 0.25, "learning_starts": 10_000}
            algorithm |= {"replay": {"capacity": 200_000}}
            model |= {"conv": default_convolutions(spaces), "hidden": [256], "layer_norm": True}
        elif has_goals(spaces) and spaces.continuous:  # a goal is tens of steps away, and is missed by centimetres
            algorithm |= {"gamma": 0.95, "initial_alpha": 0.1, "tau": 0.02}
            observations |= {"normalize": True}
        return {"collect_steps": 64, "algorithm": algorithm, "model": model, "observations": observations}

    def parameter_groups(self) -> dict[str, list[nn.Parameter]]:
        groups = {"actor_lr": trainable(self.actor), "critic_lr": trainable(self.critics)}
        return groups | self.history_group | {"alpha_lr": [self.log_alpha]}

    def act(self, features: Tensors, memory: Tensors, noise: Tensors | None, live: Tensors) -> Decision:
        outputs, mask, draw = self.actor.forward(features), features.get(MASK), noise["policy"] if noise else None
        if self.spaces.continuous:
            action = SquashedGaussian(**outputs).sample(draw)
            if noise:
                action = epsilon_uniform(action, noise, live["epsilon"])
            elif self.settings.clip_best_action:
                action = outputs["mean"].clamp(-1, 1)
            return Decision({CONTINUOUS: action}, {}, {})
        action = Categorical(masked(outputs["logits"], mask)).sample(draw)
        return Decision({DISCRETE: epsilon_greedy(action, mask, noise, live["epsilon"]) if noise else action}, {}, {})

    def value(self, features: Tensors, memory: Tensors) -> Tensor:
        """The Q of the best action. It counts the entropy bonus of the later steps."""
        action = self.act(features, memory, None, {}).action
        if self.spaces.continuous:
            return least(self.critics(features, action[CONTINUOUS])).squeeze(-1)
        return least(self.critics(features)).gather(-1, action[DISCRETE]).squeeze(-1)

    def outputs(self, features: Tensors, memory: Tensors) -> Tensors:
        outputs = self.actor.forward(features)
        action = [outputs["mean"].detach().tanh()] if self.spaces.continuous else []
        return outputs | {"q": torch.cat(self.critics(features, *action), -1)}

    def loss(self, batch: dict[str, Any], noise: Tensors, live: Tensors) -> Loss:
        features, after = self.observe(batch["obs"]), self.observe(batch["next_obs"])
        outputs = self.actor.forward(detached(features))
        if self.spaces.continuous:
            now = self._sampled(outputs, features, batch["action"][CONTINUOUS], after, noise["policy"], live)
        else:
            now = self._summed(outputs, features, batch["action"][DISCRETE], after, live)
        log_alpha = bounded(self.log_alpha[0], *map(math.log, _ALPHA_LIMITS))
        is_learned = live["alpha"] == math.inf
        alpha = torch.where(is_learned, log_alpha.detach().exp(), live["alpha"])

        target = batch["reward"] + batch["discount"] * (now.next_q + alpha * now.next_entropy)
        errors = [q - target for q in now.taken]
        critic_loss = 0.5 * functools.reduce(torch.add, [error.square() for error in errors]).dot(batch["weight"])

        unsquashed = outputs["mean" if self.spaces.continuous else "logits"]
        actor_loss = live["logit_penalty"] * unsquashed.square().mean() - (now.q + alpha * now.entropy).mean()
        if self.spaces.continuous and self.settings.cloning_coef is not None:
            replayed = batch["action"][CONTINUOUS]
            actor_loss = actor_loss + cloning_loss(unsquashed.tanh(), replayed, now.q, live["cloning_coef"])

        entropy, entropy_target = now.entropy.detach().mean(), now.entropy_target.mean()
        alpha_loss = log_alpha * torch.where(is_learned, entropy - entropy_target, 0.0)

        with torch.no_grad():
            error, q = functools.reduce(torch.add, map(torch.abs, errors)) / len(errors), least(now.taken)
            statistics = {"critic_loss": critic_loss, "actor_loss": actor_loss, "td_error": error.mean()}
            statistics |= {"q_mean": q.mean(), "q_max": q.amax(), "temperature": alpha}
            statistics |= {"entropy": entropy, "entropy_target": entropy_target}
            statistics |= {"logit_size": unsquashed.abs().mean(), "logit_size_max": unsquashed.abs().amax()}
            statistics |= log_std_statistics(outputs)
        return Loss(critic_loss + actor_loss + alpha_loss, statistics, priority=error)

    def _sampled(
        self, outputs: Tensors, features: Tensors, taken: Tensor, after: Tensors, normal: Tensor, live: Tensors
    ) -> Estimates:
        """Continuous actions: each expectation is one draw, through which the gradient passes."""
        action, log_prob = SquashedGaussian(**outputs).sample_with_log_prob(normal[0])
        with held(self.critics):
            q = least(self.critics.forward(detached(features), action)).squeeze(-1)
        with torch.no_grad():
            next_action, next_log_prob = SquashedGaussian(**self.actor.forward(after)).sample_with_log_prob(normal[1])
            next_q = least(self.targets["critics"].forward(after, next_action)).squeeze(-1)
        values = [value.squeeze(-1) for value in self.critics.forward(features, taken)]
        entropy_target = torch.where(live["target_entropy"] == math.inf, -taken.shape[1], live["target_entropy"])
        return Estimates(values, q, -log_prob, entropy_target, next_q, -next_log_prob)

    def _summed(self, outputs: Tensors, features: Tensors, taken: Tensor, after: Tensors, live: Tensors) -> Estimates:
        """Discrete actions: each expectation is an exact sum over the legal ones."""
        values, mask = self.critics.forward(features), features.get(MASK)
        q, entropy = _expected(outputs["logits"], mask, least([value.detach() for value in values]))
        with torch.no_grad():
            future = least(self.targets["critics"].forward(after))
            next_q, next_entropy = _expected(self.actor.forward(after)["logits"], after.get(MASK), future)
        # A target in nats is for a state where every action is legal, and shrinks with the choice.
        most = math.log(max(self.spaces.choices[0], 2))
        share = torch.where(
            live["target_entropy"] == math.inf, live["target_entropy_share"], live["target_entropy"] / most
        )
        entropy_target = share * (math.log(self.spaces.choices[0]) if mask is None else mask.float().sum(-1).log())
        taken_values = [value.gather(-1, taken).squeeze(-1) for value in values]
        return Estimates(taken_values, q, entropy, entropy_target, next_q, next_entropy)


def _expected(logits: Tensor, mask: Tensor | None, values: Tensor) -> tuple[Tensor, Tensor]:
    """The policy's mean of `values` [row, choice], and its entropy."""
    policy = Categorical(masked(logits, mask))
    return (policy.log_probabilities.exp() * values).sum(-1), policy.entropy()
