"""Deep Q-learning (Mnih et al., 2015), with each later improvement as a switch.

Rainbow (Hessel et al., 2018) is all of them at once. Ape-X (Horgan et al., 2018) is DQN with an epsilon for each env,
first priorities from the values acted on, and collection that overlaps learning.
"""

import math
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import Field, model_validator
from torch import Tensor, nn

from steadyrl.algorithms.off_policy import OffPolicy, OffPolicySettings, epsilon_greedy, exploration_noise
from steadyrl.buffers.replay import ACTED_Q
from steadyrl.buffers.replay_feed import BEST_Q, ReplayFeed
from steadyrl.core.errors import InputError, SettingError
from steadyrl.core.experience import LiveValues
from steadyrl.core.settings import Fixed, Live, Scheduled
from steadyrl.core.spaces import MASK, Spaces
from steadyrl.core.tree import Tree
from steadyrl.nets.algorithm import Decision, FeedContext, Loss
from steadyrl.nets.distributions import DISCRETE, masked
from steadyrl.nets.encoders import default_convolutions
from steadyrl.nets.observations import Preprocessor
from steadyrl.nets.program import Tensors
from steadyrl.nets.q_network import QModelSettings, QNetwork, UserQNetwork


class DQNSettings(OffPolicySettings):
    double: bool = Field(True, description="The learner picks the next action, and the target network values it.")
    dueling: Fixed[bool] = Field(True, description="Learn a state's value and each action's advantage apart.")
    loss: Literal["huber", "squared"] = Field("huber", description="huber is linear in errors beyond 1.")
    distributional: Fixed[bool] = Field(False, description="Learn the distribution of the return, not only its mean.")
    atoms: Fixed[int] = Field(51, ge=2, le=1024, description="The number of returns that the distribution is over.")
    support: tuple[float, float] = Field((-10.0, 10.0), description="The least and greatest discounted return.")
    noisy: Fixed[bool] = Field(False, description="Explore through learned noise in the heads' weights.")
    noise_scale: Fixed[float] = Field(0.5, gt=0, description="That noise's first size, before dividing by √inputs.")
    average_over: int | None = Field(
        None, ge=1, description="Act with a running average of the weights over about so many updates; null is off."
    )

    def unused(self, spaces: Spaces) -> dict[str, str]:
        unused = super().unused(spaces)
        if self.distributional:
            unused["loss"] = "algorithm.distributional is true"
        else:
            unused |= dict.fromkeys(("atoms", "support"), "algorithm.distributional is false")
        return unused if self.noisy else unused | {"noise_scale": "algorithm.noisy is false"}

    @model_validator(mode="after")
    def _support_rises(self) -> "DQNSettings":
        if self.support[0] >= self.support[1]:
            raise SettingError("support", "must be the least return and then a greater one, such as [-10, 10].")
        return self


class DQN(OffPolicy):
    Settings, Model = DQNSettings, QModelSettings
    num_envs = 4
    settings: DQNSettings
    support: Tensor

    def __init__(self, spaces: Spaces, observations: Preprocessor, model: Any, settings: DQNSettings) -> None:
        super().__init__(spaces, observations, model, settings)
        if spaces.continuous or len(spaces.choices) != 1:
            raise InputError(
                f"{settings.name} needs one Discrete action, and the env's actions are {spaces.action}. "
                f"Set algorithm.name to ppo{'' if spaces.choices else ' or sac'}."
            )
        actions, atoms = spaces.choices[0], settings.atoms if settings.distributional else 1
        self.model: QNetwork | UserQNetwork
        if not model.custom:
            noise = settings.noise_scale if settings.noisy else None
            self.model = QNetwork(
                observations, model, actions, atoms=atoms, dueling=settings.dueling, noise_scale=noise
            )
        elif settings.dueling or settings.noisy:
            problem = "gives the Q-values itself, so it cannot have dueling or noisy heads."
            remedy = "Set algorithm.dueling and algorithm.noisy to false, or give your module as model.encoder."
            raise SettingError("model.custom", f"{problem} {remedy}")
        else:
            self.model = UserQNetwork(observations, model, actions, atoms=atoms)
        self.add_target("model")
        if settings.average_over:
            self.add_average("model", settings.average_over)
        self.register_buffer("support", torch.linspace(*settings.support, settings.atoms), persistent=False)
        self.acting_noise = exploration_noise(spaces.choices[0]) | self.model.noise("weights")
        self.learning_noise = self.model.noise("weights", "choice", "target")

    @classmethod
    def defaults(cls, spaces: Spaces, collect_steps: int | None) -> dict[str, Any]:
        algorithm: dict[str, Any] = {"batch_size": 64, "n_step": 5, "tau": 1.0, "grad_clip": 10.0}
        model: dict[str, Any] = {"hidden": [64, 64], "activation": "relu", "layer_norm": True}
        observations: dict[str, Any] = {"normalize": True}
        if spaces.has_images:
            algorithm |= {"updates_per_step": 1 / 16, "learning_starts": 10_000, "target_sync_every": 4000}
            algorithm |= {"epsilon": [[10_000, 1.0], [100_000, 0.01]], "reward_clip": 1.0}
            algorithm |= {"replay": {"capacity": 200_000}}
            model |= {"conv": default_convolutions(spaces), "hidden": [256]}
            observations |= {"normalize_until": 10_000}
        else:
            # Huber's loss makes light of the few failures in the replay buffer, and a good policy forgets them.
            algorithm |= {"updates_per_step": 0.25, "target_sync_every": 250, "loss": "squared"}
            algorithm |= {"epsilon": [[0, 1.0], [20_000, 0.05]], "lr": [[0, 1e-3], [100_000, 1e-4]]}
        return {"collect_steps": 64, "algorithm": algorithm, "model": model, "observations": observations}

    def act(self, features: Tensors, memory: Tensors, noise: Tensors | None, live: Tensors) -> Decision:
        values, mask = self._values(self._acting.forward(features, (noise or {}).get("weights"))), features.get(MASK)
        best = masked(values, mask).argmax(-1, keepdim=True)
        action = epsilon_greedy(best, mask, noise, live["epsilon"]) if noise else best
        return Decision({DISCRETE: action}, self._notes(values, action, best), {})

    def value(self, features: Tensors, memory: Tensors) -> Tensor:
        return masked(self._values(self._acting(features)), features.get(MASK)).amax(-1)

    def outputs(self, features: Tensors, memory: Tensors) -> Tensors:
        return {"q": self.model.forward(features)}

    def loss(self, batch: dict[str, Any], noise: Tensors, live: Tensors) -> Loss:
        with torch.no_grad():
            after = self.observe(batch["next_obs"])
            future = self.targets["model"].forward(after, noise.get("target"))
            chooser = self.model.forward(after, noise.get("choice")) if self.settings.double else future
            best = masked(self._values(chooser), after.get(MASK)).argmax(-1, keepdim=True)
            future = _pick(future, best)
            target = batch["reward"] + batch["discount"] * self._values(future)

        taken = _pick(self.model.forward(self.observe(batch["obs"]), noise.get("weights")), batch["action"][DISCRETE])
        q = self._values(taken)
        error = (q - target).detach().abs()
        if self.settings.distributional:
            wanted = self._project(future.softmax(-1), batch["reward"], batch["discount"])
            losses = -(wanted * taken.log_softmax(-1)).sum(-1)
        elif self.settings.loss == "huber":
            losses = torch.nn.functional.huber_loss(q, target, reduction="none")
        else:
            losses = (q - target).square()
        statistics = {"q_mean": q.detach().mean(), "q_max": q.detach().amax(), "td_error": error.mean()}
        return Loss(losses.dot(batch["weight"]), statistics, priority=losses if self.settings.distributional else error)

    @property
    def _acting(self) -> nn.Module:
        return self.averages["model"] if self.averages else self.model

    def _values(self, outputs: Tensor) -> Tensor:
        return (outputs.softmax(-1) * self.support).sum(-1) if self.settings.distributional else outputs.squeeze(-1)

    def _project(self, probabilities: Tensor, reward: Tensor, discount: Tensor) -> Tensor:
        """The distribution of reward + discount × return, on the atoms (Bellemare et al., 2017)."""
        (least, greatest), last = self.settings.support, self.settings.atoms - 1
        returns = reward[:, None] + discount[:, None] * self.support
        position = ((returns - least) * (last / (greatest - least))).clamp(0, last)
        # The upper share is the remainder, so mass that lands exactly on an atom is kept.
        below = position.long().clamp(0, last - 1)
        upper = probabilities * (position - below)
        return torch.zeros_like(upper).scatter_add(1, below, probabilities - upper).scatter_add(1, below + 1, upper)

    def _notes(self, values: Tensor, action: Tensor, best: Tensor) -> Tensors:
        return {}


def _pick(outputs: Tensor, action: Tensor) -> Tensor:
    """[row, atom] of [row, action, atom]."""
    return outputs.gather(1, action[:, :, None].expand(-1, 1, outputs.shape[2])).squeeze(1)


class Rainbow(DQN):
    @classmethod
    def defaults(cls, spaces: Spaces, collect_steps: int | None) -> dict[str, Any]:
        config = super().defaults(spaces, collect_steps)
        replay = config["algorithm"].get("replay", {}) | {"prioritized": True, "priority_exponent": 0.5}
        config["algorithm"] |= {"distributional": True, "noisy": True, "epsilon": 0.0, "replay": replay}
        if not spaces.has_images:
            config["algorithm"]["support"] = [-100.0, 100.0]  # rewards within ±1, at the default discount
        return config


class ApeXSettings(DQNSettings):
    epsilon: Annotated[Scheduled, Live(least=0, most=1)] = Field(
        0.4, description="The first env's chance of a random action."
    )
    epsilon_spread: Annotated[Scheduled, Live(least=0)] = Field(
        7.0, description="Env i of N explores with epsilon ^ (1 + this × i / (N - 1))."
    )


class ApeX(DQN):
    Settings = ApeXSettings
    num_envs = 16

    @classmethod
    def defaults(cls, spaces: Spaces, collect_steps: int | None) -> dict[str, Any]:
        config = super().defaults(spaces, collect_steps)
        replay = config["algorithm"].get("replay", {}) | {"prioritized": True}
        config["algorithm"] |= {"epsilon": 0.4, "replay": replay}
        return config | {"policy_lag": 1}

    def feed(self, context: FeedContext) -> ReplayFeed:
        ranked = self.settings.replay.prioritized
        return ReplayFeed(self.spaces, self.frame_stack, self.settings, context, actor_priorities=ranked)

    def acting_settings(self, live: LiveValues, step: int, num_envs: int) -> Tree:
        rungs = np.arange(num_envs) / (num_envs - 1) if num_envs > 1 else np.array([0.5])
        epsilon = super().acting_settings(live, step, num_envs)["epsilon"]
        return {"epsilon": (epsilon ** (1 + live["epsilon_spread"] * rungs)).astype(np.float32)}

    def scored_envs(self, num_envs: int) -> range:
        """The third that explores least."""
        return range(num_envs - math.ceil(num_envs / 3), num_envs)

    def _notes(self, values: Tensor, action: Tensor, best: Tensor) -> Tensors:
        return {ACTED_Q: values.gather(1, action).squeeze(1), BEST_Q: values.gather(1, best).squeeze(1)}
