"""What an algorithm provides. It knows nothing of workers, files or compiling."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, NamedTuple, cast

import numpy as np
from pydantic import Field, field_validator
from torch import Tensor, nn

from steadyrl.core.experience import Feed, LiveValues
from steadyrl.core.references import Code
from steadyrl.core.settings import Fixed, LearningRate, Live, NonNegative, NonNegativeOrOff, Scheduled, Settings, Share
from steadyrl.core.spaces import Spaces
from steadyrl.core.streams import NoiseSpec
from steadyrl.core.tree import Tree
from steadyrl.envs.goals import GoalFunctions
from steadyrl.nets.columns import Storage
from steadyrl.nets.encoders import ModelSettings
from steadyrl.nets.observations import Preprocessor
from steadyrl.nets.program import Program, Tensors

if TYPE_CHECKING:
    from steadyrl.buffers.stored import StoredBuffer

Fraction = Annotated[float, Field(ge=0, lt=1)]


class AlgorithmSettings(Settings):
    """The base of an algorithm's `Settings`: the hyperparameters that every algorithm has."""

    name: Fixed[Annotated[Any, Code()]] = Field(description="A built-in algorithm, or file.py:Class.")
    lr: NonNegative = Field(3e-4, description="The learning rate.")
    gamma: Share = Field(0.99, description="The discount factor, applied per step of the agent.")
    grad_clip: NonNegativeOrOff = Field(0.5, description="Maximum gradient norm; null disables clipping.")
    guards: bool = Field(
        True, description="false disables the safeguards against NaN and infinite values, for ablations."
    )
    reward_scale: Fixed[float] = Field(
        1.0, gt=0, description="Multiplies rewards for training. Reported returns are unscaled."
    )
    noise_exponent: Annotated[Scheduled, Live(least=0, most=4)] = Field(
        0.0, description="Exponent β of coloured (1/f^β) noise on continuous actions: 0 is white, 1 is pink."
    )
    curiosity: NonNegative = Field(
        0.0, description="Weight of the intrinsic novelty reward, relative to the mean reward magnitude; 0 is off."
    )
    curiosity_lr: LearningRate = Field(None, description="Learning rate of the curiosity predictor; null uses lr.")
    optimizer: Fixed[Annotated[Any, Code()]] = Field(
        "adam", description="adam, adamw, or a class such as torch.optim:RMSprop."
    )
    optimizer_config: dict[str, Any] = Field({}, description="Keyword arguments for the optimizer class.")
    weight_decay: NonNegative = Field(0.0, description="Weight decay. With adam, it is an L2 penalty.")
    adam_betas: tuple[Fraction, Fraction] = Field((0.9, 0.999), description="Adam's beta coefficients.")
    adam_epsilon: float = Field(1e-5, gt=0, description="Added to Adam's denominator.")
    extra_loss: Annotated[Any, Code()] = Field(None, description="A function whose result is added to the loss.")
    extra_loss_coef: Annotated[Scheduled, Live()] = Field(1.0, description="The weight of extra_loss.")

    @field_validator("optimizer")
    @classmethod
    def _known_or_named(cls, value: Any) -> Any:
        if isinstance(value, str) and ":" not in value and (value := value.lower()) not in ("adam", "adamw"):
            raise ValueError("must be adam, adamw, or a class such as torch.optim:RMSprop")
        return value or "adam"

    def unused(self, spaces: Spaces) -> dict[str, str]:
        """Keys that would have no effect, with the reason. Setting one is an error."""
        unused = {} if self.extra_loss else {"extra_loss_coef": "there is no algorithm.extra_loss"}
        if not spaces.continuous:
            unused["noise_exponent"] = "the actions are not continuous"
        if not self.curiosity:
            unused["curiosity_lr"] = "algorithm.curiosity is 0"
        if not self.guards:
            unused |= dict.fromkeys(("grad_clip", "target_kl"), "algorithm.guards is false")
        if isinstance(self.optimizer, str):
            return unused | {"optimizer_config": "the optimiser is built in"}
        return unused | dict.fromkeys(("adam_betas", "adam_epsilon"), "your optimiser takes algorithm.optimizer_config")


class Decision(NamedTuple):
    """What `Algorithm.act` returns.

    Attributes:
        action: `discrete`, `continuous` or both, each `[row, component]`.
        extras: Anything else that the loss will need, `[row, ...]`. It is kept in the rollout.
        memory: The state that the next call gets.
    """

    action: Tensors
    extras: Tensors
    memory: Tensors


@dataclass
class Loss:
    """What `Algorithm.loss` returns.

    Attributes:
        total: The scalar to minimise.
        statistics: Scalars to report. A report gives their mean, or the extreme of those named `*_min` and `*_max`.
        priority: Each transition's error, `[row]`, for prioritized replay.
        halt: If it is true or above 0, this update is not applied, and the iteration's epochs end.
    """

    total: Tensor
    statistics: Tensors = field(default_factory=dict)
    priority: Tensor | None = None
    halt: Tensor | None = None


@dataclass(frozen=True, eq=False)
class UpdateStage:
    """One loss and one step of the optimiser. The stages that are due run in order, on the same batch.

    Attributes:
        loss: A function of the batch, the noise and the live settings.
        groups: The parameter groups that it steps. None is all of them.
        every: It is due in the last of so many updates.
        targets: The target networks that move after it.
        after_step: Then called with the `Loss`, and with whether its step was applied.
    """

    loss: Callable[[dict[str, Any], Tensors, Tensors], Loss]
    groups: tuple[str, ...] | None = None
    every: int = 1
    targets: tuple[str, ...] = ()
    after_step: Callable[[Loss, Tensor], None] | None = None


@dataclass(frozen=True)
class FeedContext:
    generator: np.random.Generator  # saved and restored by the learner
    slots: int
    collect_steps: int
    program: Callable[[Callable[[dict[str, Any]], Tensors], Tree], Program]  # a pass without gradients, from an example
    storage: Storage = field(default_factory=Storage)
    noise: NoiseSpec = field(default_factory=dict)  # what each update needs, by its path in a batch
    goal_functions: GoalFunctions | None = None  # the env's, if hindsight replay is on
    data: "StoredBuffer | None" = None  # the config's. A learner that only computes gradients has none


class Algorithm(nn.Module):
    """One policy's networks, with how they act and what they minimise.

    A subclass supplies `Settings`, `act`, `value` and `loss`, and may name its networks' settings in `Model` and its
    default count of envs in `num_envs`. The three methods are compiled if they are pure functions of tensors.
    Randomness comes in `noise`, and changeable settings in `live`, where one that is null reads as infinity.

    Attributes:
        spaces: Has `continuous`, the number of continuous action components; `choices`, the size of each discrete
            one; and `has_images`.
        settings: The checked `Settings`.
        observe: Turns a batch's raw observations into features.
        targets: The target networks that `add_target` made.
        acting_noise: Set it to the random numbers that `act` needs for each row, as `{name: (kind, shape)}`.
        learning_noise: The same for `loss`, for each update.
    """

    Settings: ClassVar[type[AlgorithmSettings]] = AlgorithmSettings
    Model: ClassVar[type[ModelSettings]] = ModelSettings
    num_envs: ClassVar[int] = 8  # the default, needed before there is an env to show its spaces
    offline: ClassVar[bool] = False  # whether it needs `data`, and by default learns from nothing else
    undecayed: ClassVar[tuple[str, ...]] = ()  # the parameter groups that `weight_decay` leaves alone
    only_learning: ClassVar[
        tuple[str, ...]
    ] = ()  # the groups that `act` never reads, so that workers are not sent them

    def __init__(self, spaces: Spaces, observations: Preprocessor, model: Any, settings: Any) -> None:
        super().__init__()
        self.spaces, self.settings = spaces, settings
        self.normalizers = nn.ModuleDict({"observations": observations})
        self.targets, self.averages = nn.ModuleDict(), nn.ModuleDict()
        self.average_mix = 0.0  # how far each update moves the averages
        self.value_reads_mask = True  # whether `value` needs the action mask
        self.acting_keys = model.keys_of("actor", observations)
        self.observe: Callable[[Tensors], Tensors] = observations.forward
        self.memory_sizes: dict[str, int] = {}  # float vectors carried from turn to turn; zeros at an episode's start
        self.acting_noise: NoiseSpec = {}  # for each row
        self.learning_noise: NoiseSpec = {}  # for each update
        self.sequence_length = 1  # of the sequences that a batch's rows come in
        self.sequence_axes: dict[str, int] = {}  # if those lie [time × sequence]: the batch's other such parts, by axis
        self._python_arrays: Tree = {}  # the Python state of the saved policy that it was loaded from

    @classmethod
    def defaults(cls, spaces: Spaces, collect_steps: int | None) -> dict[str, Any]:
        """The part of a config that suits this kind of task. `collect_steps` is the user's own, if they gave one."""
        return {}

    def check(self, most_transitions: int) -> None:
        """Raises `SettingError` if the settings cannot work with iterations of this size."""

    def remember(self, features: Tensors, memory: Tensors, *, acting: bool = True) -> tuple[Tensors, Tensors]:
        """One turn of a memory that all networks share: the features with its output, and its next state."""
        return features, {}

    def unroll(self, batch: dict[str, Any]) -> dict[str, Any]:
        """The batch as a loss gets it: with that memory's outputs among its observations."""
        return batch

    def act(self, features: Tensors, memory: Tensors, noise: Tensors | None, live: Tensors) -> Decision:
        """No noise means the best action. `live` is what `acting_settings` gave, [row]."""
        raise NotImplementedError

    def value(self, features: Tensors, memory: Tensors) -> Tensor:
        """The expected discounted return [row], in the reward's units."""
        raise NotImplementedError

    def outputs(self, features: Tensors, memory: Tensors) -> Tensors:
        """What the networks give, by name, so that the doctor can see whether gradients pass. It may be nothing."""
        return {}

    def feed(self, context: FeedContext) -> Feed:
        """Makes what turns rollouts into batches, such as an `Epochs`. `OffPolicy` gives a replay buffer."""
        raise NotImplementedError

    def loss(self, batch: dict[str, Any], noise: Tensors, live: Tensors) -> Loss:
        """`batch` is the feed's, as tensors nested one level. Its observations are raw: pass them to `self.observe`."""
        raise NotImplementedError

    def stages(self) -> Sequence[UpdateStage]:
        """The losses of one update, in order. The default is one stage, of `loss`."""
        return [UpdateStage(self.loss, targets=tuple(self.targets))]

    def acting_settings(self, live: LiveValues, step: int, num_envs: int) -> Tree:
        """What exploration needs to know, as float32 [env]."""
        return {}

    def noise_exponent(self, live: LiveValues) -> float:
        """The colour of `acting_noise` in training. A policy with discrete actions may share its config with others."""
        return live["noise_exponent"] if self.spaces.continuous else 0.0

    def scored_envs(self, num_envs: int) -> range:
        """The envs whose episodes count towards `return_mean`."""
        return range(num_envs)

    def parameter_groups(self) -> dict[str, list[nn.Parameter]]:
        """Parameters by the setting that holds their learning rate: `lr`, or a `LearningRate`."""
        return {"lr": trainable(self)}

    def forecast(self, iterations: int, steps: int, transitions: int) -> tuple[str | None, dict[str, int]]:
        """For a dry run of iterations of this size: their updates in words, and the bytes of each large buffer."""
        return None, {}

    def summary(self) -> str | None:
        """A line for the start of the run."""
        return None

    def add_target(self, name: str) -> None:
        """Makes `self.targets[name]`, a copy of the network `self.<name>` that follows it as the feed asks."""
        self.targets[name] = copy.deepcopy(self.get_submodule(name)).requires_grad_(False)

    def add_average(self, name: str, updates: int) -> None:
        """Makes `self.averages[name]`, a running average of `self.<name>` over about so many updates, to act with."""
        self.averages[name] = copy.deepcopy(self.get_submodule(name)).requires_grad_(False)
        self.average_mix = 1 / updates


def trainable(network: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in network.parameters() if parameter.requires_grad]


def preprocessor_of(algorithm: Algorithm) -> Preprocessor:
    return cast(Preprocessor, algorithm.normalizers["observations"])
