"""What PPO, IMPALA, APPO and PQN share: each iteration's rollout is assessed once, learned from, and dropped.

`assess` says what the networks make of every row before they learn. The feed's `columns` turns that into targets.
`loss` gets minibatches of those columns, with:

    obs             raw, by key, with frames stacked and the mask if there is one
    action          `discrete` [row, component], `continuous` [row, component] or both, as `act` gave it
    memory          with `model.memory`: the state before each row, and whether it `continues` from the row before
    weight          1 / transitions, or 0 on padding. A loss is `errors.dot(weight)`
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any

import numpy as np
from pydantic import Field
from torch import Tensor, nn

from steadyrl.buffers.epochs import Epochs
from steadyrl.core.envs import TERMINATED, TRUNCATED
from steadyrl.core.errors import SettingError
from steadyrl.core.experience import Batch, LiveValues, Rollout
from steadyrl.core.settings import LearningRate, Live, NonNegative, NonNegativeOrOff, Scheduled, value_at
from steadyrl.core.spaces import MASK, Spaces
from steadyrl.core.tree import Tree, under
from steadyrl.learning.returns import generalized_advantages
from steadyrl.nets.actor import stack_frames
from steadyrl.nets.actor_critic import ActorCriticSettings
from steadyrl.nets.algorithm import Algorithm, AlgorithmSettings, Decision, FeedContext
from steadyrl.nets.memory import STATE
from steadyrl.nets.observations import Normalizer, Preprocessor
from steadyrl.nets.program import Program, Tensors, in_chunks

LOG_RATIO_LIMIT = 20.0  # with a negative advantage, a loss has no bound as the probability ratio grows
KL_STOP_MARGIN = 1.5  # times `target_kl`
_CLOSING_SHARE = 1 / 16  # room in each assessing pass for the rows that are no transition, so that they add no pass


class OnPolicySettings(AlgorithmSettings):
    epochs: Annotated[Scheduled, Live(least=1, whole=True)] = Field(10, description="Epochs over each rollout batch.")
    minibatch_size: int = Field(256, ge=1, description="Transitions in each update.")
    normalize_returns: bool = Field(True, description="Divide value targets by their running scale.")
    reward_clip: float | None = Field(None, gt=0, description="Clip rewards to ± this for training; null is off.")
    bootstrap_terminations: bool = Field(False, description="Bootstrap at terminations as well as at truncations.")


class OnPolicy(Algorithm):
    """Its networks give values in units of `returns.deviation`."""

    settings: OnPolicySettings

    def __init__(self, spaces: Spaces, observations: Preprocessor, model: Any, settings: OnPolicySettings) -> None:
        super().__init__(spaces, observations, model, settings)
        self.normalizers["returns"] = Normalizer(())

    @property
    def returns(self) -> Normalizer:
        return self.normalizers["returns"]  # type: ignore[return-value]

    def assess(self, rows: dict[str, Any]) -> Tensors:
        """What the networks make of collected rows before they learn from them. Values are in the reward's units."""
        raise NotImplementedError

    def forecast(self, iterations: int, steps: int, transitions: int) -> tuple[str, dict[str, int]]:
        settings, size = self.settings, self.settings.minibatch_size
        epochs = sum(round(value_at(settings.epochs, steps * iteration)) for iteration in range(1, iterations + 1))
        bound = "" if getattr(settings, "target_kl", None) is None else "At most "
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


def fitted(defaults: dict[str, Any], collect_steps: int | None) -> dict[str, Any]:
    """The defaults, with minibatches no larger than the user's own `collect_steps`."""
    size = min(defaults["algorithm"]["minibatch_size"], collect_steps or math.inf)
    return defaults | {"algorithm": defaults["algorithm"] | {"minibatch_size": size}}


class AssessedEpochs(Epochs):
    """Epochs over a rollout, with the `columns` that an algorithm computes from its assessment."""

    def __init__(self, algorithm: OnPolicy, context: FeedContext) -> None:
        super().__init__(context, algorithm.settings.minibatch_size, algorithm.sequence_length)
        self._algorithm, self._context = algorithm, context
        self._assess: Program | None = None

    def columns(self, rollout: Rollout, now: Tree, live: LiveValues, scale: float) -> Tree:
        """What the loss needs, [row]. `now` is what `assess` gave, and `scale` the unit of the networks' values."""
        raise NotImplementedError

    def prepare(self, rollout: Rollout, live: LiveValues) -> Tree:
        settings, returns, acted = self._algorithm.settings, self._algorithm.returns, rollout.acted
        rows = under("obs", stack_frames(rollout.obs, rollout.memory)) | under("action", rollout.action)
        if STATE in rollout.memory:
            rows |= under("memory", {STATE: rollout.memory[STATE], "continues": np.append(False, acted[:-1])})
        if settings.reward_clip:
            rollout = replace(rollout, reward=rollout.reward.clip(-settings.reward_clip, settings.reward_clip))
        if settings.bootstrap_terminations:
            rollout = replace(rollout, end=np.where(rollout.end == TERMINATED, TRUNCATED, rollout.end))
        now = self._assessment(rows)
        if settings.normalize_returns:
            # Their root mean square, from rewards alone: a scale that followed the critic would drag it along.
            earned = generalized_advantages(rollout, np.zeros(len(acted)), live["gamma"], 1)[acted]
            returns.update(np.concatenate([earned, -earned]))
        columns = self.columns(rollout, now, live, float(returns.deviation))
        self._rows = rows | {name: column.astype(np.float32) for name, column in columns.items()}
        return self._rows

    def batches(self, rollout: Rollout | None, steps: range, live: LiveValues) -> Iterator[Batch]:
        yield from super().batches(rollout, steps, live)
        if self._statistics and "target_kl" in live:
            self._statistics["kl_stops"] = float(self._halted)

    def _assessment(self, rows: Tree) -> Tree:
        inputs = {path: array for path, array in rows.items() if "/" in path}
        if self._assess is None:
            size = self._size + int(self._size * _CLOSING_SHARE) // self._length * self._length
            example = {path: array[:1].repeat(size, 0) for path, array in inputs.items()}
            self._assess = self._context.program(self._algorithm.assess, example)
        return in_chunks(self._assess, inputs)


class PolicyGradientSettings(OnPolicySettings):
    actor_lr: LearningRate = Field(None, description="Learning rate of the policy and any shared layers; null uses lr.")
    entropy_coef: Annotated[Scheduled, Live()] = Field(0.0, description="The weight of the entropy bonus.")
    value_coef: NonNegative = Field(0.5, description="The weight of the value loss.")
    normalize_advantages: bool = Field(True, description="Standardise advantages over each rollout batch.")

    def unused(self, spaces: Spaces) -> dict[str, str]:
        unused = super().unused(spaces)
        return unused if self.actor_lr is not None else unused | {"actor_lr": "the run began with one learning rate"}


class ClippedSettings(PolicyGradientSettings):
    clip: NonNegative = Field(0.2, description="The clip range of the probability ratio.")
    target_kl: NonNegativeOrOff = Field(
        0.1, description="Stop an iteration's updates early when the KL exceeds 1.5 times this; null is off."
    )


class PolicyGradient(OnPolicy):
    """An actor-critic for any action space. It notes each action's `log_prob` in the rollout's extras."""

    Model = ActorCriticSettings
    settings: PolicyGradientSettings

    def __init__(self, spaces: Spaces, observations: Preprocessor, model: Any, settings: Any) -> None:
        super().__init__(spaces, observations, model, settings)
        self._policies = model.distributions(spaces)
        self.model = model.build(observations, self._policies.sizes)
        self.acting_noise = self._policies.noise
        self.value_reads_mask = bool(model.encoder or model.custom)
        if self.model.state_size:
            self.sequence_length, self.memory_sizes = model.sequence_length, {STATE: self.model.state_size}

    def parameter_groups(self) -> dict[str, list[nn.Parameter]]:
        groups = super().parameter_groups()
        if self.settings.actor_lr is None:
            return groups
        acting = set(self.model.parameters()) - set(self.model.critic_parameters())
        return {
            "actor_lr": [it for it in groups["lr"] if it in acting],
            "lr": [it for it in groups["lr"] if it not in acting],
        }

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
        policy, outputs = self._evaluate(rows)
        return {"log_prob": policy.log_prob(rows["action"]), "value": outputs["value"] * self.returns.deviation}

    def _evaluate(self, rows: dict[str, Any]) -> tuple[Any, Tensors]:
        features = self.observe(rows["obs"])
        outputs = self.model.forward(features, rows.get("memory", {}), with_value=True)
        return self._policies(outputs, features.get(MASK)), outputs

    def _bounded(self, log_ratio: Tensor) -> Tensor:
        limit = LOG_RATIO_LIMIT if self.settings.guards else math.inf
        return log_ratio.clamp(-limit, limit)


def standardized(advantages: np.ndarray, acted: np.ndarray, least_std: float = 0.0) -> np.ndarray:
    if acted.sum() <= 1:
        return advantages
    return (advantages - advantages[acted].mean()) / (np.maximum(advantages[acted].std(), least_std) + 1e-8)


def value_statistics(values: np.ndarray, errors: np.ndarray) -> dict[str, float]:
    """How well the critic fits transitions whose targets are `values + errors`."""
    statistics = {"value_mean": float(values.mean())}
    if (spread := (errors + values).std()) > 0:
        statistics["explained_variance"] = float(1 - (errors.std() / spread) ** 2)
    return statistics
