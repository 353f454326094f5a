"""One policy's learning: its networks, its feed and its update."""

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from steadyrl.core.errors import InputError, SettingError
from steadyrl.core.experience import Batch, LiveValues, Rollout
from steadyrl.core.streams import derive_seed, draw_noise, stream
from steadyrl.core.timeline import FROZEN
from steadyrl.core.tree import State, Tree, nest, under
from steadyrl.learning.guards import Incidents, screened
from steadyrl.learning.statistics import Statistics
from steadyrl.learning.update import GRADIENT_NORM, Update
from steadyrl.nets.actor import Blueprint
from steadyrl.nets.algorithm import FeedContext
from steadyrl.nets.columns import Storage, as_array_on_host, copy_to_host, fetch, overwrite
from steadyrl.nets.custom import is_users
from steadyrl.nets.normalizer import Normalizer
from steadyrl.nets.observations import Preprocessor
from steadyrl.nets.program import Numerics, Program, Tensors, torch_seed, torch_threads
from steadyrl.nets.weights import NOT_NETWORKS, Weights, acting_tensors, network_tensors, to_arrays


class Learner:
    def __init__(
        self,
        name: str,
        blueprint: Blueprint,
        numerics: Numerics,
        storage: Storage,
        *,
        seed: int,
        slots: int,
        collect_steps: int,
    ) -> None:
        self.blueprint, self._numerics, self._threads = blueprint, numerics, int(numerics.threads)
        self.storage, self._seed = storage, derive_seed(seed, "policy", name)
        self.algorithm = blueprint.build(self._seed).algorithm.to(numerics.device)
        self.weights = Weights(self.algorithm)
        self._generator = stream(seed, "learning", name)
        self._live_names = [name for name, _ in blueprint.settings.live_settings()]
        live = torch.zeros(len(self._live_names), device=numerics.device)
        self._live = as_array_on_host(live)
        self._values: LiveValues = {}
        self._update = Update(self.algorithm, self.weights, dict(zip(self._live_names, live)), self._autocast)
        self._program: Program | None = None
        self._passes: list[Program] = []
        # Only layers such as dropout care for the mode, and setting it on all would cost more than a small update.
        self._modal = [m for n, m in self.algorithm.named_modules() if not n.startswith(NOT_NETWORKS) and _is_modal(m)]
        self._feed = self.algorithm.feed(FeedContext(self._generator, slots, collect_steps, self._make_pass, storage))
        self.statistics, self.incidents = Statistics(), Incidents()
        self.updates = self.skipped_updates = 0

    def learn(self, rollout: Rollout | None, steps: range, live: LiveValues) -> None:
        """One learning phase, on what was collected during `steps`."""
        self.use(live)
        rollout = self._admit(rollout)
        if live[FROZEN]:
            self._feed.skip()
            return
        if rollout is not None:
            self.observations.update(rollout.obs, rollout.acted, steps.start)
        seeded = torch_seed(derive_seed(self._seed, steps.start), self._numerics.device) if self._modal else None
        with torch_threads(self._threads), seeded or nullcontext():
            self._learn_from(self._feed.batches(rollout, steps, live))

    def use(self, live: LiveValues) -> None:
        """Writes the changeable settings into the tensor that the update reads."""
        if live != self._values:
            self._values = live
            off = dict.fromkeys(self.weights.groups, live["lr"])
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
        return next((p.why_eager for p in (self._program, *self._passes) if p and p.why_eager), None)

    def policy_arrays(self) -> Tree:
        """What inference needs: the networks and the normalisers."""
        return to_arrays(acting_tensors(self.algorithm))

    def state_dict(self) -> dict[str, Tensor]:
        return {name: tensor.cpu().contiguous().clone() for name, tensor in network_tensors(self.algorithm).items()}

    def load_state_dict(self, given: Mapping[str, Any], what: str) -> None:
        """Targets and averages take the new weights too. The optimiser keeps its state."""
        tensors = network_tensors(self.algorithm)
        check_fit(given, tensors, what)
        values = {name: torch.as_tensor(value).detach() for name, value in given.items()}
        for name in (name for name, value in values.items() if not value.isfinite().all()):
            raise InputError(f"{what} has a NaN or an infinity in {name}. Give finite weights.")
        for name, tensor in tensors.items():
            tensor.copy_(values[name])
        for name, follower in (*self.algorithm.targets.items(), *self.algorithm.averages.items()):
            follower.load_state_dict(self.algorithm.get_submodule(name).state_dict())

    def load_networks(self, state: State, what: str) -> None:
        """Takes from a learner's state the networks, their targets and the normalisers, and nothing else."""
        check_fit(state["tensors"], self.algorithm.state_dict(), what)
        self.algorithm.load_state_dict({name: torch.from_numpy(array) for name, array in state["tensors"].items()})
        for name, normalizer in self._normalizers().items():
            normalizer.restore(state["normalizers"][name])

    def networks_state(self) -> State:
        normalizers = {name: normalizer.state() for name, normalizer in self._normalizers().items()}
        return {"tensors": to_arrays(self.algorithm.state_dict()), "normalizers": normalizers}

    def state(self) -> State:
        return {
            **self.networks_state(),
            "optimizers": self._update.state(),
            "generator": self._generator.bit_generator.state,
            "feed": self._feed.state(),
            "statistics": self.statistics.state(),
            "updates": self.updates,
            "skipped_updates": self.skipped_updates,
            "incidents": self.incidents.state(),
        }

    def restore(self, state: State) -> list[str]:
        """Returns what was lost, in words."""
        self.load_networks(state, "The checkpoint")
        self._update.restore(state["optimizers"])
        self._generator.bit_generator.state = state["generator"]
        self.statistics.restore(state["statistics"])
        self.incidents.restore(state["incidents"])
        self.updates, self.skipped_updates = state["updates"], state["skipped_updates"]
        return self._feed.restore(state["feed"])

    def forget_open_episodes(self) -> None:
        self._feed.skip()

    @property
    def observations(self) -> Preprocessor:
        return self.algorithm.normalizers["observations"]  # type: ignore[return-value]

    def _admit(self, rollout: Rollout | None) -> Rollout | None:
        settings, self.incidents.spoilt = self.blueprint.settings, []
        if rollout is not None and settings.guards:
            rollout, self.incidents.spoilt = screened(rollout)
        if rollout is not None and settings.reward_scale != 1:
            rollout = replace(rollout, reward=rollout.reward * settings.reward_scale)
        return rollout

    def _normalizers(self) -> dict[str, Normalizer]:
        return {name: module for name, module in self.algorithm.named_modules() if isinstance(module, Normalizer)}

    def _learn_from(self, batches: Iterable[Batch]) -> None:
        rows, applied, skipped = [], 0, 0
        for batch in batches:
            outputs = self._run_update(batch)
            if outputs["finite"]:
                rows.append(outputs["statistics"].tolist())
                applied += not outputs["halted"]
                self.incidents.note_batch(batch, rows[-1][GRADIENT_NORM])
            else:
                skipped += 1
                self.incidents.note_batch(batch, math.inf)
            self._feed.feedback(outputs)
        self.updates += applied
        self.skipped_updates += skipped
        self.incidents.note_phase(applied, skipped, halted=len(rows) - applied)
        self.statistics.add(self._update.statistic_names, rows, self._feed.statistics())

    def _run_update(self, batch: Batch) -> Tree:
        if self.algorithm.learning_noise:
            batch |= under("noise", draw_noise(self.algorithm.learning_noise, self._generator))
        for module in self._modal:
            module.training = True
        if self._program is None:
            outputs = self._example_outputs(batch)
            self._program = self._make_program(self._update, batch, outputs, compiles=self._update.compiles)
        results = self._program(batch)
        for module in self._modal:
            module.training = False
        return results

    def _example_outputs(self, batch: Batch) -> Tensors:
        tensors = {path: torch.tensor(array, device=self._numerics.device) for path, array in fetch(batch).items()}
        try:
            return self._update.example_outputs(nest(tensors))
        except ValueError as error:
            # Only batch norm can tell: over an image, one row is enough for it.
            if "more than 1 value per channel" not in str(error) or len(tensors["weight"]) > 1:
                raise
            key = "minibatch_size" if hasattr(self.blueprint.settings, "minibatch_size") else "batch_size"
            problem = "is 1, but the model has batch norm, which needs more than one row to learn from."
            raise SettingError(f"algorithm.{key}", f"{problem} Raise it, or use layer norm.") from None

    def _make_pass(self, function: Callable[[dict[str, Any]], Tensors], example: Tree) -> Program:
        def without_gradients(inputs: dict[str, Any]) -> Tensors:
            with torch.no_grad(), self._autocast():
                return function(inputs)

        self._passes.append(self._make_program(without_gradients, example, None, compiles=True))
        return self._passes[-1]

    def _make_program(
        self, function: Callable[[dict[str, Any]], Tensors], inputs: Batch, outputs: Tensors | None, *, compiles: bool
    ) -> Program:
        compiled, device = compiles and bool(self._numerics.compile), self._numerics.device
        return Program(function, inputs, outputs, compiled=compiled, threads=self._threads, device=device)

    def _autocast(self) -> AbstractContextManager[Any]:
        if self._numerics.precision == "fp32":
            return nullcontext()
        return torch.autocast(torch.device(self._numerics.device).type, torch.bfloat16)


def check_fit(given: Mapping[str, Any], wanted: dict[str, Tensor], what: str) -> None:
    for name in sorted(given.keys() | wanted.keys()):
        shapes = [list(np.shape(tensors[name])) if name in tensors else "absent" for tensors in (given, wanted)]
        if shapes[0] != shapes[1]:
            raise InputError(
                f"{what} does not fit the model: {name} is {shapes[0]} there and {shapes[1]} in the model. "
                "Use the model and observation settings that it was trained with, or start a new run."
            )


def _is_modal(module: torch.nn.Module) -> bool:
    """Whether a layer may act differently in training. Anything that the user wrote may."""
    home = type(module).__module__
    if home.startswith("torch.nn."):
        return home.endswith(("dropout", "batchnorm", "instancenorm")) or is_users(module)
    return not home.startswith("steadyrl.")
