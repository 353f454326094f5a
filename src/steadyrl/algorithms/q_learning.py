"""What DQN and IQN share: ε-greedy acting on Q-values, and learning from a target network's best next action."""

from typing import Any

import torch
from pydantic import Field
from torch import Tensor, nn

from steadyrl.algorithms.action_checks import check_one_discrete
from steadyrl.algorithms.exploration import epsilon_greedy, epsilon_noise
from steadyrl.algorithms.off_policy import OffPolicy, OffPolicySettings
from steadyrl.core.settings import Fixed
from steadyrl.core.spaces import MASK, Spaces
from steadyrl.envs.goals import has_goals
from steadyrl.nets.algorithm import Decision, Loss
from steadyrl.nets.distributions import DISCRETE, masked
from steadyrl.nets.encoders import default_convolutions
from steadyrl.nets.history import HistorySettings
from steadyrl.nets.observations import Preprocessor
from steadyrl.nets.program import Tensors
from steadyrl.nets.q_network import QModelSettings, QNetwork, UserQNetwork

_LEAST_LOG_POLICY = -1.0  # times the temperature; the log-probability of a poor action has no bound of its own


class QLearningSettings(OffPolicySettings):
    double: bool = Field(
        True, description="Double Q-learning: the online network selects the next action, and the target evaluates it."
    )
    dueling: Fixed[bool] = Field(True, description="Use a dueling head, with separate value and advantage streams.")
    average_over: int | None = Field(
        None, ge=1, description="Act with a moving average of the weights over about this many updates; null is off."
    )
    munchausen: float = Field(
        0.0, ge=0, lt=1, description="Munchausen RL's weight of the log-policy in the reward, often 0.9; 0 is off."
    )
    munchausen_temperature: float = Field(
        0.03, gt=0, description="Temperature of the Munchausen policy, softmax(Q / this)."
    )

    def unused(self, spaces: Spaces) -> dict[str, str]:
        unused = {} if self.munchausen else {"munchausen_temperature": "algorithm.munchausen is 0"}
        return super().unused(spaces) | unused


class QLearningModelSettings(HistorySettings, QModelSettings):
    pass


class QLearning(OffPolicy):
    """The network gives [row, action, atom], and a subclass says what an atom is."""

    Model = QLearningModelSettings
    num_envs = 4
    settings: QLearningSettings

    def __init__(self, spaces: Spaces, observations: Preprocessor, model: Any, settings: QLearningSettings) -> None:
        super().__init__(spaces, observations, model, settings)
        check_one_discrete(str(settings.name), spaces)
        self.model = self._network(observations, model, spaces.choices[0])
        self.add_target("model")
        if settings.average_over:
            self.add_average("model", settings.average_over)
        self.acting_noise = epsilon_noise(spaces.choices[0]) | self.model.noise("online")
        self.learning_noise = self.model.noise("online", "choice", "target")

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
            algorithm |= {"updates_per_step": 0.25, "target_sync_every": 250}
            algorithm |= {"epsilon": [[0, 1.0], [20_000, 0.05]], "lr": [[0, 1e-3], [100_000, 1e-4]]}
            if has_goals(spaces):  # the later steps of an n-step return were aimed at another goal than hindsight's
                algorithm |= {"n_step": 1}
                model |= {"hidden": [256, 256]}
        return {"collect_steps": 64, "algorithm": algorithm, "model": model, "observations": observations}

    def act(self, features: Tensors, memory: Tensors, noise: Tensors | None, live: Tensors) -> Decision:
        values, mask = self._values(self._acting.forward(features, (noise or {}).get("online"))), features.get(MASK)
        best = masked(values, mask).argmax(-1, keepdim=True)
        action = epsilon_greedy(best, mask, noise, live["epsilon"]) if noise else best
        return Decision({DISCRETE: action}, self._notes(values, action, best), {})

    def value(self, features: Tensors, memory: Tensors) -> Tensor:
        return masked(self._values(self._acting(features)), features.get(MASK)).amax(-1)

    def outputs(self, features: Tensors, memory: Tensors) -> Tensors:
        return {"q": self.model.forward(features)}

    def loss(self, batch: dict[str, Any], noise: Tensors, live: Tensors) -> Loss:
        return self._td_loss(batch, noise)[0]

    def _td_loss(self, batch: dict[str, Any], noise: Tensors) -> tuple[Loss, Tensor]:
        """Also returns the network's outputs at `obs`, which CQL's penalty needs."""
        with torch.no_grad():
            after = self.observe(batch["next_obs"])
            future = self.targets["model"].forward(after, noise.get("target"))
            chooser = self.model.forward(after, noise.get("choice")) if self.settings.double else future
            future = self._under_policy(future, masked(self._values(chooser), after.get(MASK)))

        features, action, reward = self.observe(batch["obs"]), batch["action"][DISCRETE], batch["reward"]
        outputs = self.model.forward(features, noise.get("online"))
        if self.settings.munchausen:
            reward = reward + self._bonus(masked(self._values(outputs.detach()), features.get(MASK)), action)
        taken, target = _pick(outputs, action), reward + batch["discount"] * self._values(future)
        losses = self._losses(taken, future, reward, batch["discount"], noise)
        q = self._values(taken.detach())
        error = (q - target).abs()
        statistics = {"q_mean": q.mean(), "q_max": q.amax(), "td_error": error.mean()}
        return Loss(losses.dot(batch["weight"]), statistics, priority=self._priority(losses, error)), outputs

    def _under_policy(self, future: Tensor, values: Tensor) -> Tensor:
        """[row, atom] of the best action, or with Munchausen Σ_a π(a) (Z(a) - τ log π(a)), where π = softmax(Q / τ)."""
        if not self.settings.munchausen:
            return _pick(future, values.argmax(-1, keepdim=True))
        log_policy = self._log_policy(values)[..., None]
        return (log_policy.exp() * (future - self.settings.munchausen_temperature * log_policy)).sum(1)

    def _bonus(self, values: Tensor, action: Tensor) -> Tensor:
        """α τ log π(a | s) (Vieillard et al., 2020), which widens the gap between the best action and the others."""
        scaled = self.settings.munchausen_temperature * self._log_policy(values).gather(1, action).squeeze(1)
        return self.settings.munchausen * scaled.clamp(min=_LEAST_LOG_POLICY)

    def _log_policy(self, values: Tensor) -> Tensor:
        return (values / self.settings.munchausen_temperature).log_softmax(-1)

    @property
    def _acting(self) -> nn.Module:
        return self.averages["model"] if self.averages else self.model

    def _network(self, observations: Preprocessor, model: QModelSettings, actions: int) -> QNetwork | UserQNetwork:
        raise NotImplementedError

    def _values(self, outputs: Tensor) -> Tensor:
        """The expected return [...] of [..., atom]."""
        raise NotImplementedError

    def _losses(self, taken: Tensor, future: Tensor, reward: Tensor, discount: Tensor, noise: Tensors) -> Tensor:
        """[row], from the [row, atom] of the action taken, and the target network's of the best next action."""
        raise NotImplementedError

    def _priority(self, losses: Tensor, error: Tensor) -> Tensor:
        return error

    def _notes(self, values: Tensor, action: Tensor, best: Tensor) -> Tensors:
        return {}


def _pick(outputs: Tensor, action: Tensor) -> Tensor:
    """[row, atom] of [row, action, atom]."""
    return outputs.gather(1, action[:, :, None].expand(-1, 1, outputs.shape[2])).squeeze(1)
