"""Behaviour cloning (Pomerleau, 1988), and with `beta` above 0, MARWIL (Wang et al., 2018).

The networks are PPO's. So they take any action space, and PPO can go on from them, memory included.
"""

from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor

from steadyrl.algorithms.offline import Offline, OfflineSettings, advantage_weights, imitation_statistics
from steadyrl.core.errors import InputError
from steadyrl.core.settings import Fixed, Live, NonNegative, NonNegativeOrOff, Scheduled
from steadyrl.core.spaces import MASK, Spaces
from steadyrl.core.tree import merged
from steadyrl.nets.actor_critic import ActorCriticSettings
from steadyrl.nets.algorithm import Decision, Loss
from steadyrl.nets.distributions import log_std_statistics
from steadyrl.nets.memory import STATE
from steadyrl.nets.observations import Preprocessor
from steadyrl.nets.program import Tensors
from steadyrl.nets.whole_batch import whole_batch

_OF_MARWIL = "advantage_scale", "max_weight", "value_coef", "gamma", "reward_scale", "bootstrap_terminations"
_OF_Q_LEARNING = "n_step", "tau", "target_sync_every", "reward_clip"


class BCSettings(OfflineSettings):
    beta: Fixed[float] = Field(
        0.0, ge=0, description="MARWIL's advantage-weighting coefficient; 0 is plain behaviour cloning."
    )
    advantage_scale: NonNegativeOrOff = Field(
        None, description="Divides the advantages; null is each batch's root mean square."
    )
    max_weight: NonNegativeOrOff = Field(20.0, description="Maximum advantage weight; null is no limit.")
    value_coef: NonNegative = Field(
        1.0, description="The weight of the value loss, which is half the squared advantage."
    )
    entropy_coef: Annotated[Scheduled, Live()] = Field(0.0, description="The weight of the entropy bonus.")

    def unused(self, spaces: Spaces) -> dict[str, str]:
        unused = super().unused(spaces) | dict.fromkeys(_OF_Q_LEARNING, "bc learns no Q function")
        return unused if self.beta else unused | dict.fromkeys(_OF_MARWIL, "algorithm.beta is 0")


class BCModelSettings(ActorCriticSettings):
    burn_in: int = Field(
        16, ge=0, le=1024, description="Burn-in steps before each sequence, which only update the recurrent state."
    )

    def unused(self, spaces: Spaces) -> dict[str, str]:
        return ({} if self.memory else {"burn_in": "model.memory is null"}) | super().unused(spaces)


class BC(Offline):
    Settings, Model = BCSettings, BCModelSettings
    settings: BCSettings

    def __init__(self, spaces: Spaces, observations: Preprocessor, model: Any, settings: BCSettings) -> None:
        super().__init__(spaces, observations, model, settings)
        if model.memory:
            self.learn_from_sequences(model.sequence_length, model.burn_in)
            model = model.model_copy(update={"sequence_length": model.burn_in + model.sequence_length + 1})
        self._policies = model.distributions(spaces)
        self.model = model.build(observations, self._policies.sizes, has_critic=self.needs_returns)
        self.acting_noise = self._policies.noise
        if self.model.state_size:
            self.memory_sizes = {STATE: self.model.state_size}

    @classmethod
    def defaults(cls, spaces: Spaces, collect_steps: int | None) -> dict[str, Any]:
        model = {"tanh_mean": spaces.has_action_bounds, "log_std_bounds": [-5, 2], "initial_log_std": -0.5}
        own = {"stop": {"steps": 10_000}, "model": {"layer_norm": False} | (model if spaces.continuous else {})}
        return merged(super().defaults(spaces, collect_steps), own)

    @property
    def needs_returns(self) -> bool:
        return self.settings.beta > 0

    needs_rewards = needs_returns

    def act(self, features: Tensors, memory: Tensors, noise: Tensors | None, live: Tensors) -> Decision:
        outputs = self.model.forward(features, memory, with_value=False)
        action = self._policies(outputs, features.get(MASK)).sample(noise)
        return Decision(action, {}, {STATE: outputs[STATE]} if self.memory_sizes else {})

    def value(self, features: Tensors, memory: Tensors) -> Tensor:
        if not self.needs_returns:
            raise InputError("Plain cloning learns no value. Train with algorithm.beta above 0, or with iql.")
        return self.model(features, memory, with_value=True)["value"]

    def outputs(self, features: Tensors, memory: Tensors) -> Tensors:
        return self.model.forward(features, memory, with_value=self.needs_returns)

    def loss(self, batch: dict[str, Any], noise: Tensors, live: Tensors) -> Loss:
        """-w log π(a|s). MARWIL has w = exp(β A / c), with A = G - V(s) and G the discounted return to go."""
        outputs, final_value = self._unrolled(batch) if self.sequences else self._evaluated(batch)
        policy, weight = self._policies(outputs, batch["obs"].get(MASK)), batch["weight"]
        log_prob, entropy = policy.log_prob(batch["action"]), policy.entropy().dot(weight)
        total, statistics = -live["entropy_coef"] * entropy, {"entropy": entropy}
        if final_value is not None:
            advantage = batch["return_to_go"] + batch["final_discount"] * final_value.detach() - outputs["value"]
            square = advantage.square().dot(weight)
            given = live["advantage_scale"]
            scale = torch.where(given == torch.inf, whole_batch(square).sqrt(), given)
            log_prob = log_prob * advantage_weights(self.settings.beta * advantage / (scale + 1e-8), live["max_weight"])
            total = total + live["value_coef"] * square / 2
            statistics |= {"value_loss": square / 2, "value_mean": outputs["value"].mean()}
        statistics |= {"policy_loss": (policy_loss := -log_prob.dot(weight)), **log_std_statistics(outputs)}
        return Loss(total + policy_loss, statistics | imitation_statistics(policy.sample(None), batch["action"]))

    def _evaluated(self, batch: dict[str, Any]) -> tuple[Tensors, Tensor | None]:
        """The outputs at `obs`, and for MARWIL the value that stands for the rest of an episode that was cut short."""
        outputs = self.outputs(self.observe(batch["obs"]), {})
        return outputs, self.value(self.observe(batch["final_obs"]), {}) if self.needs_returns else None

    def _unrolled(self, batch: dict[str, Any]) -> tuple[Tensors, Tensor | None]:
        """`_evaluated` with a memory (buffers/sequences.py). No window reaches the final state, so V(s') stands in."""
        assert self.sequences
        times, start = batch["times"], self.sequences.burn_in
        count, turns = times["obs"].shape[1], start + self.sequences.length + 1
        window = {
            key: it.unflatten(0, (turns, count)).transpose(0, 1).flatten(0, 1) for key, it in batch["window"].items()
        }
        goes_on = torch.ones_like(times["obs"], dtype=torch.bool)
        continues = torch.cat([goes_on[:1], *([times["is_held"]] if start else []), goes_on]).T.flatten()
        blank = batch["weight"].new_zeros(count * turns, self.memory_sizes[STATE])
        outputs = self.outputs(self.observe(window), {STATE: blank, "continues": continues})

        def at(name: str, key: str) -> Tensor:
            if name == "log_std" and outputs[name].dim() == 1:
                return outputs[name]
            first_rows = start + turns * torch.arange(count, device=blank.device)
            return outputs[name].index_select(0, (first_rows + times[key]).flatten())

        return {name: at(name, "obs") for name in outputs}, at("value", "next_obs") if self.needs_returns else None
