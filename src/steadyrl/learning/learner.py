"""One policy's learning: its networks, its feed and its update."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from steadyrl.core.errors import InputError, SettingError
from steadyrl.core.experience import Batch, LiveValues, Rollout
from steadyrl.core.generators import generators_seeded
from steadyrl.core.schedules import FROZEN
from steadyrl.core.streams import derive_seed, stream
from steadyrl.core.tree import State, Tree, nest, under
from steadyrl.envs.goals import GoalFunctions
from steadyrl.learning.curiosity import Curiosity
from steadyrl.learning.device_check import Incomparable, compare_statistics, compare_steps
from steadyrl.learning.incidents import Incidents
from steadyrl.learning.sharded_update import ShardedProgram, ShardedUpdate
from steadyrl.learning.shards import BatchSplitter, size_key
from steadyrl.learning.statistics import Statistics
from steadyrl.learning.transforms import NonFiniteGuard, RewardScale, RolloutTransform
from steadyrl.learning.update import GRADIENT_NORM, Stages, Update, warnings_about
from steadyrl.learning.users_code import (
    TrainingMode,
    arrays_for_acting,
    arrays_for_actors,
    state_of_feed,
    state_of_networks,
)
from steadyrl.nets.algorithm import FeedContext, preprocessor_of
from steadyrl.nets.columns import HOST, Storage, as_array_on_host, batch_at, copy_to_host, fetch, overwrite
from steadyrl.nets.guards import LearningGuard
from steadyrl.nets.numerics import Numerics
from steadyrl.nets.observations import Normalizer, Preprocessor
from steadyrl.nets.policy_spec import PolicySpec
from steadyrl.nets.program import Program, Tensors
from steadyrl.nets.python_state import Effects
from steadyrl.nets.torch_settings import torch_settings, torch_threads
from steadyrl.nets.weights import Weights, check_fit, network_tensors, stored_tensors, to_arrays

if TYPE_CHECKING:
    from steadyrl.buffers.stored import StoredBuffer

Function = Callable[[dict[str, Any]], Tensors]
_OUTCOME = "statistics", "finite", "halted"
_PYTHON = "python"  # in its state, if the user's code has changed anything there


class Learner:
    def __init__(
        self,
        name: str,
        policy_spec: PolicySpec,
        numerics: Numerics,
        storage: Storage,
        *,
        seed: int,
        slots: int,
        collect_steps: int,
        goal_functions: GoalFunctions | None = None,
        data: "StoredBuffer | None" = None,
    ) -> None:
        self.policy_spec, self._numerics, self._threads = policy_spec, numerics, int(numerics.threads)
        self.storage, self._seed = storage, derive_seed(seed, "policy", name)
        self.build_copy = partial(Learner, name, policy_spec, seed=seed, slots=slots, collect_steps=collect_steps)
        self._generator = stream(seed, "learning", name)
        self._live_names = [name for name, _ in policy_spec.settings.live_settings()]
        self._separate_rates = policy_spec.settings.separate_rates()
        self._values: LiveValues = {}
        self._programs: dict[Stages, Program | ShardedProgram] = {}  # one for each combination of due stages
        self._passes: list[Program] = []
        self._unchecked: str | None = None  # why the device could not be compared with the CPU
        with self._torch_settings():
            self.algorithm = policy_spec.build(self._seed).algorithm.to(numerics.device)
            self.weights, self._training = Weights(self.algorithm), TrainingMode(self.algorithm)
            self._has_modes = bool(self._training)
            self._tensors = {name: it.detach() for name, it in stored_tensors(self.algorithm).items()}
            self._python = python = state_of_networks(policy_spec, self.algorithm, numerics.device)
            self._guard = LearningGuard(python) if python else None
            live = torch.zeros(len(self._live_names), device=numerics.device)
            self._live = as_array_on_host(live)
            self._update = Update(
                self.algorithm, self.weights, dict(zip(self._live_names, live)), self._autocast, python
            )
            noise = under("noise", self.algorithm.learning_noise)
            context = FeedContext(
                self._generator, slots, collect_steps, self._make_pass, storage, noise, goal_functions, data
            )
            self._feed = self.algorithm.feed(context)
            self._feeds_python = state_of_feed(self._feed, self.algorithm, context)
        self._is_offline = data is not None and data.is_offline  # then the normalisers are fitted once, here
        for observations in data.training_observations() if data else ():
            self.observations.update(observations, np.ones(len(next(iter(observations.values()))), bool), 0)
        self.sharded: ShardedUpdate | None = None
        if numerics.shards > 1:
            splitter, read = (
                BatchSplitter(policy_spec, self.algorithm, numerics.shards),
                [live, *self._tensors.values()],
            )
            self.sharded = ShardedUpdate(
                name, self._update, splitter, numerics, read, python, self._training, self._make_program
            )
        if python:
            self.weights.python_arrays = partial(arrays_for_actors, python)
        self.statistics, self.incidents = Statistics(), Incidents()
        self.updates = self.skipped_updates = 0
        self._transforms: list[RolloutTransform] = [
            *([NonFiniteGuard(self.incidents)] if policy_spec.settings.guards else []),
            RewardScale(policy_spec.settings.reward_scale),
            Curiosity(self.algorithm, numerics, self._seed),
        ]

    def learn(self, rollout: Rollout | None, steps: range, live: LiveValues) -> None:
        """One iteration of learning, on what was collected during `steps`."""
        self.use(live)
        self.incidents.non_finite, statistics = [], dict[str, float]()
        if rollout is not None:
            for transform in self._transforms:
                rollout = transform(rollout, live)
                statistics |= transform.statistics()
        if live[FROZEN]:
            self._feed.skip()
            return
        if rollout is not None and not self._is_offline:
            self.observations.update(rollout.obs, rollout.acted, steps.start)
        if self._python:
            self._python.look()  # the script or a callback may have changed something
        with self._seeded(steps.start), torch_threads(self._threads), self._torch_settings():
            self._learn_from(self._feed.batches(rollout, steps, live), statistics)

    @contextmanager
    def updating(self) -> Iterator[None]:
        """The settings under which `learn` runs updates, for a further learner that computes gradients."""
        with self._seeded(0), torch_threads(self._threads), self._torch_settings(), self._training:
            yield

    def use(self, live: LiveValues) -> None:
        """Writes the changeable settings into the tensor that the update reads."""
        if live != self._values:
            self._values = live
            off = dict.fromkeys((*self.weights.groups, *self._separate_rates), live["lr"])
            numbers = [off.get(name, math.inf) if live[name] is None else live[name] for name in self._live_names]
            overwrite(self._live, np.array(numbers, np.float32))

    def report(self) -> dict[str, Any]:
        """Counts, and the settings as the update reads them."""
        used = {name: float(str(number)) for name, number in zip(self._live_names, copy_to_host(self._live))}
        settings = {name: number if math.isfinite(number) else None for name, number in used.items()}
        counts = {"updates": self.updates, "skipped_updates": self.skipped_updates}
        return {**counts, FROZEN: self._values[FROZEN], **settings}

    @property
    def why_eager(self) -> str | None:
        if self._numerics.compile and not self._update.compiles:
            return "a torch.optim optimiser cannot be compiled. The built-in adam and adamw can."
        parts: list[Any] = [*self._programs.values(), *self._passes, *self._transforms]
        return next((part.why_eager for part in parts if part.why_eager), None)

    @property
    def warnings(self) -> dict[str, str]:
        """What the user must know, by the kind of event."""
        unchecked = {"device_unchecked": self._unchecked} if self._unchecked else {}
        return unchecked | dict(warnings_about(self._update, self._python))

    def policy_arrays(self) -> Tree:
        """What inference needs: the networks, the normalisers, and the Python state of the user's code."""
        python = arrays_for_acting(self._python) if self._python else {}
        return to_arrays({name: it for name, it in self._tensors.items() if not name.startswith("targets.")}) | python

    @contextmanager
    def on_trial(self) -> Iterator[Effects]:
        """For calling the networks outside an update: whatever the user's code changes meanwhile is undone."""
        with self._torch_settings(), self._python.on_trial() if self._python else nullcontext(Effects()) as effects:
            yield effects

    def state_dict(self) -> dict[str, Tensor]:
        self._settle()
        return {name: tensor.cpu().contiguous().clone() for name, tensor in network_tensors(self.algorithm).items()}

    def load_state_dict(self, given: Mapping[str, Any], what: str) -> None:
        """Targets and averages take the new weights too. The optimiser keeps its state."""
        self._settle()
        tensors = network_tensors(self.algorithm)
        check_fit(given, tensors, what)
        values = {name: torch.as_tensor(value).detach() for name, value in given.items()}
        for name in (name for name, value in values.items() if not value.isfinite().all()):
            raise InputError(f"{what} has a NaN or an infinity in {name}. Give finite weights.")
        for name, tensor in tensors.items():
            tensor.copy_(values[name])
        for name, follower in (*self.algorithm.targets.items(), *self.algorithm.averages.items()):
            follower.load_state_dict(self.algorithm.get_submodule(name).state_dict())

    def load_networks(self, state: State, what: str, *, resuming: bool = False) -> list[str]:
        """Takes from a learner's state the networks, their targets and the normalisers, and nothing else.

        The script's globals are set only when `resuming`. Returns what could not be loaded.
        """
        check_fit(state["tensors"], self._tensors, what)
        self.algorithm.load_state_dict({name: torch.from_numpy(it) for name, it in state["tensors"].items()}, False)
        for name, normalizer in self._normalizers().items():
            normalizer.restore(state["normalizers"][name])
        return self._python.restore(state.get(_PYTHON, {}), shared=resuming) if self._python else []

    def networks_state(self) -> State:
        python = {_PYTHON: own} if self._python and (own := self._python.state()) else {}
        normalizers = {name: normalizer.state() for name, normalizer in self._normalizers().items()}
        return {"tensors": to_arrays(self._tensors), "normalizers": normalizers, **python}

    def state(self) -> State:
        return {
            **self.networks_state(),
            "optimizers": self._update.state(),
            "generator": self._generator.bit_generator.state,
            "feed": self._feed.state() | ({_PYTHON: self._feeds_python.state()} if self._feeds_python else {}),
            "statistics": self.statistics.state(),
            "updates": self.updates,
            "skipped_updates": self.skipped_updates,
            "incidents": self.incidents.state(),
            **{it.key: own for it in self._transforms if it.key and (own := it.state())},
        }

    def restore(self, state: State) -> list[str]:
        """Returns what was lost, in words."""
        with self._torch_settings():
            lost = self.load_networks(state, "The checkpoint", resuming=True)
            lost += self._update.restore(state["optimizers"])
            lost += self._feeds_python.restore(state["feed"].get(_PYTHON, {})) if self._feeds_python else []
        self._generator.bit_generator.state = state["generator"]
        self.statistics.restore(state["statistics"])
        self.incidents.restore(state["incidents"])
        for transform in self._transforms:
            if transform.key and transform.key in state:
                transform.restore(state[transform.key])
        self.updates, self.skipped_updates = state["updates"], state["skipped_updates"]
        lost = [f"{what}, which no checkpoint can hold, so it starts afresh." for what in lost]
        return lost + self._feed.restore(state["feed"])

    def forget_open_episodes(self) -> None:
        self._feed.skip()

    @cached_property
    def observations(self) -> Preprocessor:
        return preprocessor_of(self.algorithm)

    def _settle(self) -> None:
        if self._python:
            self._python.settle()

    def _seeded(self, step: int) -> AbstractContextManager[None]:
        """Seeds the global generators for the user's code. Ours takes all of its random numbers as noise."""
        if not self._python and self._update.compiles:
            return nullcontext()
        return generators_seeded(derive_seed(self._seed, step), self._numerics.device)

    def _torch_settings(self) -> AbstractContextManager[Any]:
        numerics = self._numerics
        return torch_settings(numerics.device, reproducible=numerics.reproducible, tf32=numerics.precision == "tf32")

    def _normalizers(self) -> dict[str, Normalizer]:
        return {name: module for name, module in self.algorithm.named_modules() if isinstance(module, Normalizer)}

    def _learn_from(self, stacks: Iterable[Batch], statistics: dict[str, float]) -> None:
        rows: dict[tuple[str, ...], list[list[float]]] = {}  # by the names of their statistics
        applied = halted = skipped = 0
        for batches in stacks:
            index, count, is_wanted = 0, len(batches["weight"]), True
            while is_wanted and index < count:
                stages, alike = self._update.due(self.updates + self.skipped_updates + applied + skipped, count - index)
                outputs = self._run_updates(stages, batches, range(index, index + alike))
                for row, is_finite, has_halted in zip(*[outputs[key].tolist() for key in _OUTCOME]):
                    if is_finite:
                        rows.setdefault(self._update.statistic_names[stages], []).append(row)
                        applied, halted = applied + (not has_halted), halted + has_halted
                    else:
                        skipped += 1
                    self.incidents.note_batch(batches, index, row[GRADIENT_NORM] if is_finite else math.inf)
                    index += 1
                is_wanted = self._feed.feedback(outputs)
        self.updates += applied
        self.skipped_updates += skipped
        self.incidents.note_iteration(applied, skipped, halted)
        self.statistics.add(rows, statistics | self._feed.statistics())

    def _run_updates(self, stages: Stages, batches: Batch, updates: range) -> Tree:
        """Runs them in one native call, up to the first that halts. If they need Python, only the first is run."""
        if (program := self._programs.get(stages)) is None:
            outputs = self._first_update(stages, batch_at(batches, updates.start))
            return {path: output[None] for path, output in outputs.items()}
        if not self._has_modes:
            return program.repeat(batches, updates if program.is_native else updates[:1], until="halted")
        with self._training:
            return program.repeat(batches, updates[:1], until="halted")

    def _first_update(self, stages: Stages, batch: Batch) -> Tree:
        """The first in this process with these stages. On a device, it is checked against the CPU's."""
        if self._numerics.device == HOST:
            return self._start_updating(stages, batch)
        before = self._parameter_arrays()
        try:
            expected = self._on_the_cpu(stages, batch)
        except Incomparable as reason:
            expected, self._unchecked = None, f"{self._numerics.device} was not compared with the CPU: {reason}"
        outputs = self._start_updating(stages, batch)
        if expected:
            compare_statistics(self._numerics, outputs, expected[0])
            compare_steps(self._numerics, before, self._parameter_arrays(), expected[1])
        return outputs

    def _on_the_cpu(self, stages: Stages, batch: Batch) -> tuple[Tree, Tree] | None:
        """The update's outputs and parameters. Dropout draws other numbers there, so it is compared here, without."""
        if self._python and self._python.reachable.hidden:
            raise Incomparable(self._python.why_eager)
        twin = self.build_copy(Numerics(compile=False, threads=self._threads, device=HOST), Storage())
        twin.load_networks(self.networks_state(), "The model")
        twin._update.restore(self._update.state())
        twin.use(self._values)
        twins = tuple(its for own, its in zip(self._update.stages, twin._update.stages) if own in stages)
        try:
            with twin.on_trial() as effects:
                expected = twin._start_updating(twins, fetch(batch)), twin._parameter_arrays()
        except RuntimeError as error:  # as when the user's code holds tensors of its own on the GPU
            raise Incomparable(f"the update fails there. {error}") from None
        if "torch" not in effects.draws:
            return expected
        compare_statistics(self._numerics, self._measure(stages, batch), twin._measure(twins, batch))
        return None

    def _measure(self, stages: Stages, batch: Batch) -> Tree:
        tensors = {path: torch.tensor(array, device=self._numerics.device) for path, array in fetch(batch).items()}
        with self.on_trial() as effects:
            outputs = to_arrays(self._update.measure(stages, nest(tensors)))
        if "torch" in effects.draws:
            raise Incomparable("the loss draws random numbers from torch, which differ between devices.")
        return outputs

    def _parameter_arrays(self) -> Tree:
        return to_arrays({name: it.detach() for name, it in self.algorithm.named_parameters() if it.requires_grad})

    def _start_updating(self, stages: Stages, batch: Batch) -> Tree:
        update, preview = partial(self._update, stages), partial(self._update.preview, stages)
        self._programs[stages] = program = (
            ShardedProgram(self.sharded, stages)
            if self.sharded
            else self._make_program(update, batch, preview, compiles=self._update.compiles)
        )
        try:
            with self._training:
                return program(batch)
        except ValueError as error:
            # Only batch norm can tell: over an image, one row is enough for it.
            if "more than 1 value per channel" not in str(error) or len(fetch(batch)["weight"]) > 1:
                raise
            key = size_key(self.policy_spec.settings)
            problem = "is 1, but the model has batch norm, which needs more than one row to learn from."
            raise SettingError(f"algorithm.{key}", f"{problem} Raise it, or use layer norm.") from None

    def _make_pass(self, function: Function, example: Tree) -> Program:
        def without_gradients(inputs: dict[str, Any]) -> Tensors:
            with torch.no_grad(), self._autocast():
                return function(inputs)

        self._passes.append(self._make_program(without_gradients, example, None, compiles=True))
        return self._passes[-1]

    def _make_program(self, function: Function, inputs: Batch, preview: Function | None, *, compiles: bool) -> Program:
        compiled, device = compiles and bool(self._numerics.compile), self._numerics.device
        return Program(
            function, inputs, preview, compiled=compiled, threads=self._threads, device=device, guard=self._guard
        )

    def _autocast(self) -> AbstractContextManager[Any]:
        """Without the cache: up to torch 2.10, a cast that was made under `no_grad` hid the weight from gradients."""
        if self._numerics.precision != "bf16":
            return nullcontext()
        return torch.autocast(torch.device(self._numerics.device).type, torch.bfloat16, cache_enabled=False)
