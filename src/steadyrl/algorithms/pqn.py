"""PQN (Gallici et al., 2025): Q-learning from fresh rollouts of many envs, with no replay buffer and no target network.

Layer norm keeps it stable, and λ-returns carry rewards back. An exploratory action does not cut the trace.
"""

from typing import Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from steadyrl.algorithms.action_checks import check_one_discrete
from steadyrl.algorithms.exploration import epsilon_greedy, epsilon_noise
from steadyrl.algorithms.on_policy import AssessedEpochs, OnPolicy, OnPolicySettings, fitted
from steadyrl.core.experience import LiveValues, Rollout
from steadyrl.core.settings import Share
from steadyrl.core.spaces import MASK, Spaces
from steadyrl.core.tree import Tree
from steadyrl.learning.returns import lambda_returns
from steadyrl.nets.algorithm import Decision, FeedContext, Loss
from steadyrl.nets.custom import UserNetwork, build_module
from steadyrl.nets.distributions import DISCRETE, masked
from steadyrl.nets.encoders import Encoder, Head, default_convolutions, initialize_orthogonally
from steadyrl.nets.memory import STATE, MemorySettings
from steadyrl.nets.observations import Preprocessor
from steadyrl.nets.program import Tensors

_OUTPUT_GAIN = 0.1  # so that the first values say little, and rewards soon outweigh them


class PQNSettings(OnPolicySettings):
    trace_lambda: Share = Field(0.95, description="The trace's λ: 0 is one-step, 1 uses the whole rollout.")
    epsilon: Share = Field(0.0, description="Probability of a random action (epsilon-greedy).")


class ActionValues(nn.Module):
    """Gives `q` [row, action], and the next recurrent state when acting with one."""

    def __init__(self, observations: Preprocessor, settings: MemorySettings, actions: int) -> None:
        super().__init__()
        self._length = settings.sequence_length
        self.body = Encoder(observations, settings, settings.hidden)
        self.recurrent = settings.memory and settings.build_memory(self.body.size)
        if self.recurrent:
            initialize_orthogonally(self.recurrent, 1.0)
        self.head = Head(self.body.size + (self.recurrent.size if self.recurrent else 0), actions)
        initialize_orthogonally(self.head, _OUTPUT_GAIN)

    def forward(self, features: Tensors, memory: Tensors) -> Tensors:
        body, outputs = self.body.forward(features), {}
        if self.recurrent:
            if "continues" in memory:
                recalled = self.recurrent.unroll(body, memory[STATE], memory["continues"], self._length)
            else:
                recalled, outputs[STATE] = self.recurrent.forward(body, memory[STATE])
            body = torch.cat([body.float(), recalled], -1)
        return outputs | {"q": self.head.forward(body)}


class UserActionValues(nn.Module):
    def __init__(self, observations: Preprocessor, settings: MemorySettings, actions: int) -> None:
        super().__init__()
        keys = settings.keys_of("actor", observations)
        network = build_module(settings.custom, settings.config, observations, keys)
        self.own = UserNetwork(network, {"q": actions}, observations, keys)

    def forward(self, features: Tensors, memory: Tensors) -> Tensors:
        return self.own.forward(features)


class PQN(OnPolicy):
    Settings, Model = PQNSettings, MemorySettings
    num_envs = 32

    def __init__(self, spaces: Spaces, observations: Preprocessor, model: Any, settings: PQNSettings) -> None:
        super().__init__(spaces, observations, model, settings)
        check_one_discrete("pqn", spaces)
        self.model = (UserActionValues if model.custom else ActionValues)(observations, model, spaces.choices[0])
        self.acting_noise = epsilon_noise(spaces.choices[0])
        if recurrent := getattr(self.model, "recurrent", None):
            self.memory_sizes, self.sequence_length = {STATE: recurrent.state_size}, model.sequence_length

    @classmethod
    def defaults(cls, spaces: Spaces, collect_steps: int | None) -> dict[str, Any]:
        algorithm: dict[str, Any] = {"minibatch_size": 128, "grad_clip": 10.0}
        config: dict[str, Any] = {"collect_steps": 1024, "algorithm": algorithm}
        config["model"] = {"hidden": [64, 64], "activation": "relu", "layer_norm": True}
        if spaces.has_images:
            algorithm |= {"epochs": 2, "lr": 5e-4, "trace_lambda": 0.65, "epsilon": [[0, 1.0], [200_000, 0.01]]}
            config["model"] |= {"conv": default_convolutions(spaces), "hidden": [256]}
        else:
            algorithm |= {"epochs": 4, "lr": 1e-3, "epsilon": [[0, 1.0], [50_000, 0.05]]}
            config["observations"] = {"normalize": True}
        return fitted(config, collect_steps)

    def acting_settings(self, live: LiveValues, step: int, num_envs: int) -> Tree:
        return {"epsilon": np.full(num_envs, live["epsilon"], np.float32)}

    def act(self, features: Tensors, memory: Tensors, noise: Tensors | None, live: Tensors) -> Decision:
        outputs, mask = self.outputs(features, memory), features.get(MASK)
        best = masked(outputs["q"], mask).argmax(-1, keepdim=True)
        action = epsilon_greedy(best, mask, noise, live["epsilon"]) if noise else best
        return Decision({DISCRETE: action}, {}, {name: outputs[name] for name in self.memory_sizes})

    def value(self, features: Tensors, memory: Tensors) -> Tensor:
        q = self.outputs(features, memory)["q"]
        # Not the masked maximum: an episode's last observation may have no legal action.
        best = masked(q, features.get(MASK)).argmax(-1, keepdim=True)
        return q.gather(1, best).squeeze(1) * self.returns.deviation

    def outputs(self, features: Tensors, memory: Tensors) -> Tensors:
        return self.model.forward(features, memory)

    def assess(self, rows: dict[str, Any]) -> Tensors:
        return {"value": self.value(self.observe(rows["obs"]), rows.get("memory", {}))}

    def feed(self, context: FeedContext) -> "LambdaReturns":
        return LambdaReturns(self, context)

    def loss(self, batch: dict[str, Any], noise: Tensors, live: Tensors) -> Loss:
        q = self.outputs(self.observe(batch["obs"]), batch.get("memory", {}))["q"]
        error, weight = q.gather(1, batch["action"][DISCRETE]).squeeze(1) - batch["target"], batch["weight"]
        td_error = error.detach().abs().dot(weight) * self.returns.deviation
        return Loss(0.5 * error.square().dot(weight), {"td_error": td_error})


class LambdaReturns(AssessedEpochs):
    def columns(self, rollout: Rollout, now: Tree, live: LiveValues, scale: float) -> Tree:
        best = now["value"][rollout.acted]
        self._statistics = {"q_mean": float(best.mean()), "q_max": float(best.max())}
        return {"target": lambda_returns(rollout, now["value"], live["gamma"], live["trace_lambda"]) / scale}
