"""The update of a batch that is cut into shards. Any learner may compute a shard's gradient; the first applies all.

Each shard's loss is a mean over its own rows, so the whole batch's loss, gradient and statistics are the shards' means.
"""

import hashlib
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from steadyrl.core.experience import Batch
from steadyrl.core.generators import seed_generators
from steadyrl.core.references import user_traceback
from steadyrl.core.streams import derive_seed
from steadyrl.core.tree import State, Tree, comparable, nest, section, under
from steadyrl.learning.collectives import Broadcast, Collectives, OrderedSum
from steadyrl.learning.shards import BatchSplitter, refusal
from steadyrl.learning.update import Gradients, StageResult, Stages, Update
from steadyrl.learning.users_code import TrainingMode
from steadyrl.nets.algorithm import Loss, UpdateStage
from steadyrl.nets.columns import batch_at, fetch
from steadyrl.nets.numerics import Numerics
from steadyrl.nets.program import Program, Tensors
from steadyrl.nets.python_state import PythonState
from steadyrl.nets.whole_batch import giving_means

if TYPE_CHECKING:
    from steadyrl.learning.learner_group import LearnerGroup

_ROUNDING = {"fp32": 0.003, "tf32": 0.05, "bf16": 0.1}  # as a share of the gradient's norm


@dataclass(frozen=True)
class Task:
    """With the weights and a shard, all that the shard's gradient depends on."""

    policy: str
    stage: int
    groups: tuple[str, ...]  # of parameters, which grow in number as some are unfrozen
    seed: int  # of what the user's code draws, such as dropout's masks
    python: State  # what has changed of the state that it keeps in Python
    means: Sequence[np.ndarray] = ()  # what the loss's calls of `whole_batch` return, as far as that is known


class _ShardedStage:
    """One stage, compiled in two parts. Gradients stay on the device. `scalars` are loss, halt and statistics."""

    def __init__(self, owner: "ShardedUpdate", stage: UpdateStage, example: Batch) -> None:
        self._owner, self._update, self._stage = owner, owner.update, stage
        self._sizes = {key: group.vector.numel() for key, group in self._update.groups_of(stage).items()}
        self.sum = OrderedSum(sum(self._sizes.values()), owner.splitter.shards, owner.numerics.device)
        self._terms, self._totals = self._split(self.sum.term), self._split(self.sum.total)
        self.means: list[Tensor] = []
        self.gradients = owner.make_program(self._gradients, example, None, compiles=True)
        self.steps: dict[bytes, Program] = {}  # by the parameters that the loss reached

    def compute(self, shard: Batch) -> Tree:
        outputs = {path: output.copy() for path, output in self.gradients(shard).items()}
        return outputs | {"reached": np.array([it for key in sorted(self._sizes) for it in self._reached[key]], bool)}

    def apply(self, by_shard: Sequence[Tree], others: Tree) -> Tree:
        """Takes the step, once the gradients are summed. The result is for the next stage and for `result_of`."""
        stacked = {path: np.stack([own[path] for own in by_shard]) for path in by_shard[0]}
        each, reached = stacked["scalars"], stacked["reached"].any(0)
        with np.errstate(invalid="ignore", over="ignore"):
            loss = {"scalars": np.choose(self._reductions, [each.mean(0), each.min(0), each.max(0)])}
        if "priority" in stacked:
            loss["priority"] = self._owner.splitter.joined(stacked["priority"])
        if (program := self.steps.get(reached.tobytes())) is None:
            flags = map(bool, np.ravel(reached))
            by_key = {key: [next(flags) for _ in self._reached[key]] for key in sorted(self._sizes)}
            step, compiles = partial(self._step, by_key), self._update.compiles
            program = self._owner.make_program(step, loss | others, self._preview, compiles=compiles)
            self.steps[reached.tobytes()] = program
        return loss | program(loss | others)

    def result_of(self, applied: Tensors) -> StageResult:
        finite, halted = applied["finite"], applied["halted"]
        return StageResult(self._loss_of(applied), applied["norm"], finite, halted, finite & ~halted)

    def _split(self, vector: Tensor) -> Tensors:
        keys = sorted(self._sizes)  # since learners may have unfrozen parameters in different orders
        pieces = dict(zip(keys, vector[: sum(self._sizes.values())].split([self._sizes[key] for key in keys or ()])))
        return {key: pieces[key] for key in self._sizes}

    def _gradients(self, shard: dict[str, Any]) -> Tensors:
        with giving_means(self.means) as own_means:
            loss, vectors, self._reached, _ = self._update.gradients(self._stage, shard)
        if loss.halt is not None and not loss.halt.is_floating_point():
            problem = "the loss's halt is true or false, which no shard can tell of the whole batch"
            raise refusal(self._owner.splitter.shards, problem, "Give a mean less its limit, which halts if above 0")
        self._names, self._reductions = list(loss.statistics), [0, 0, *_reductions(loss.statistics)]
        with torch.no_grad():
            for key, vector in vectors.items():
                self._terms[key].copy_(vector)
            halt = torch.zeros_like(loss.total) if loss.halt is None else loss.halt
            outputs = {"scalars": torch.stack([loss.total, halt, *loss.statistics.values()]).detach().float()}
            outputs |= {f"means/{index}": mean for index, mean in enumerate(own_means)}
            return outputs if loss.priority is None else outputs | {"priority": loss.priority.detach().float()}

    def _loss_of(self, inputs: Tensors) -> Loss:
        total, halt, *statistics = inputs["scalars"].unbind()
        return Loss(total, dict(zip(self._names, statistics)), inputs.get("priority"), halt)

    def _step(self, reached: dict[str, list[bool]], inputs: dict[str, Any]) -> Tensors:
        loss, earlier = self._loss_of(inputs), None
        if flags := inputs.get("earlier"):
            earlier = StageResult(loss, flags["norm"], flags["finite"], flags["halted"], flags["finite"])
        means = {key: total / self._owner.splitter.shards for key, total in self._totals.items()}
        result = self._update.apply(self._stage, Gradients(loss, means, reached), inputs, earlier)
        return {"norm": result.norm, "finite": result.finite, "halted": result.halted}

    def _preview(self, inputs: dict[str, Any]) -> Tensors:
        total = inputs["scalars"][0]
        return {"norm": total, "finite": total > 0, "halted": total > 0}


class ShardedUpdate:
    """One policy's sharded update, in one learner. `tensors` are all that its losses read."""

    def __init__(
        self,
        policy: str,
        update: Update,
        splitter: BatchSplitter,
        numerics: Numerics,
        tensors: Sequence[Tensor],
        python: PythonState | None,
        training: TrainingMode,
        make_program: Callable[..., Program],
    ) -> None:
        self.update, self.splitter, self.numerics, self.make_program = update, splitter, numerics, make_program
        self._policy, self._tensors, self._python, self._training = policy, tensors, python, training
        self.group: LearnerGroup | None = None  # of the further learners, in the first
        self._stages: dict[UpdateStage, _ShardedStage] = {}
        self._finishes: dict[Stages, Program] = {}
        self._checked: set[UpdateStage] = set()
        self._built_for = comparable({})  # the Python state

    @property
    def why_eager(self) -> str | None:
        programs = [it for stage in self._stages.values() for it in (stage.gradients, *stage.steps.values())]
        return next((it.why_eager for it in programs if it.why_eager), None)

    def __call__(self, stages: Stages, batch: Batch) -> Tree:
        """One update, with the outputs of `Update`."""
        shards, mix = self.splitter(batch), {path: batch[path] for path in batch.keys() & {"target_mix"}}
        parts, inputs, earlier = [], Tree(), Tree()
        for position, stage in enumerate(stages):
            seed = random.getrandbits(31) if self._python else 0
            groups = tuple(self.update.groups_of(stage))
            task = Task(self._policy, self.update.stages.index(stage), groups, seed, self._python_state())
            if self._python and stage not in self._checked:
                self._check(self._python, stage, batch, shards)
            parts.append(self._stage_of(task, shards[0]))
            by_shard = self._all_gradients(task, shards)
            for _ in parts[-1].means:  # each may depend on those before it
                means = [list(section("means", own).values()) for own in by_shard]
                by_shard = self._all_gradients(replace(task, means=[np.mean(it, 0) for it in zip(*means)]), shards)
            self._seed(task, "apply")  # or what is drawn next would depend on this learner's share of the shards
            applied = parts[-1].apply(by_shard, mix | earlier)
            earlier = under("earlier", {path: applied[path] for path in ("norm", "finite", "halted")})
            inputs |= under(str(position), applied)
        if stages not in self._finishes:
            finish, preview = (
                partial(_of_results, it, stages, parts) for it in (self.update.finish, self.update.outputs)
            )
            self._finishes[stages] = self.make_program(finish, inputs, preview, compiles=True)
        return self._finishes[stages](inputs)

    def gradients(self, task: Task, shards: Mapping[int, Batch], peers: Collectives | None = None) -> dict[int, Tree]:
        """Computes this learner's shards. All learners call it together, and the first is left with the sum."""
        peers, outputs = peers or Collectives(), {}
        stage = self._ready(task, next(iter(shards.values())), peers)
        before = comparable(self._python_state())

        def compute(shard: int) -> None:
            self._seed(task, shard)
            outputs[shard] = stage.compute(shards[shard])

        stage.sum(compute, peers)
        if self._python and comparable(self._python_state()) != before:
            raise self._stateful(str([*self._python.changed][-1]))
        return outputs

    def digest(self, task: Task, shard: Batch, peers: Collectives) -> bytes:
        """A hash of one shard's gradient, which every learner must find the same."""
        stage = self._ready(task, shard, peers)
        self._seed(task, 0)
        scalars = stage.compute(shard)["scalars"]
        return hashlib.sha256(scalars.tobytes() + stage.sum.term.cpu().numpy().tobytes()).digest()

    @cached_property
    def _broadcast(self) -> Broadcast:
        return Broadcast(self._tensors)

    def _all_gradients(self, task: Task, shards: list[Batch]) -> list[Tree]:
        by_shard = self.group.gradients(task, shards) if self.group else self.gradients(task, dict(enumerate(shards)))
        return [by_shard[shard] for shard in range(len(shards))]

    def _ready(self, task: Task, example: Batch, peers: Collectives) -> _ShardedStage:
        if peers.rank and self._python and comparable(task.python) != self._built_for:
            self._python.restore(task.python)
        self.update.add_groups(task.groups)
        if peers.size > 1:
            self._broadcast(peers)
        stage = self._stage_of(task, example)
        for index, mean in enumerate(stage.means):
            mean.copy_(torch.as_tensor(task.means[index] if task.means else 1.0))
        return stage

    def _stage_of(self, task: Task, example: Batch) -> _ShardedStage:
        if (python := comparable(task.python)) != self._built_for:  # it may have other parameters and statistics now
            self._stages, self._finishes, self._built_for = {}, {}, python
        if (stage := self.update.stages[task.stage]) not in self._stages:
            self._stages[stage] = _ShardedStage(self, stage, example)
        return self._stages[stage]

    def _seed(self, task: Task, purpose: int | str) -> None:
        if self._python:
            seed_generators(derive_seed(task.seed, purpose), self.numerics.device)

    def _python_state(self) -> State:
        """The state that the user's code keeps in Python, less the scratch values that each call overwrites."""
        if not self._python:
            return {}
        self._python.look()
        state = self._python.state() if self._python.changed else {"values": []}
        for what in state.get("lost", ()):
            raise refusal(
                self.splitter.shards, f"{what}, which cannot be sent to other learners", "Make it in the constructor"
            )
        values = sorted((it for it in state["values"] if it[:2] not in state["scratch"]), key=lambda it: str(it[:2]))
        return {"values": values} if values else {}

    def _check(self, python: PythonState, stage: UpdateStage, batch: Batch, shards: list[Batch]) -> None:
        """A user's loss must change nothing, and be a mean over rows."""
        count = len(shards)
        for path in (path for path, it in python.reachable.hidden.items() if isinstance(it, Iterator)):
            raise refusal(count, f"the code uses the iterator {path}, whose state cannot be sent to other learners")
        with python.on_trial() as effects:
            self._eager_gradient(stage, batch, [])
        for what in (*effects.tensors, *effects.places):
            raise self._stateful(str(what))
        self._checked.add(stage)
        if effects.draws and self.update.has_rnn:
            return
        with python.on_trial() as without_dropout, self._training.paused(bool(effects.draws)):
            whole = self._eager_gradient(stage, batch, means := list[Tensor]())
            try:
                mean = sum(self._eager_gradient(stage, shard, means) for shard in shards) / count
            except (RuntimeError, IndexError) as error:
                problem = f"the loss fails on {len(shards[0]['weight'])} rows:\n{user_traceback(error)}\n"
                raise refusal(count, f"{problem}It must take a batch of any size") from None
        share = float((mean - whole).norm() / whole.norm().clamp(min=1e-6))
        if share > _ROUNDING[self.numerics.precision] and not without_dropout.draws:
            problem = f"the shards' mean gradient differs from the whole batch's by {share:.1%}, so the loss mixes rows"
            raise refusal(count, problem, "Make it a mean over rows, with each batch statistic from whole_batch")

    def _eager_gradient(self, stage: UpdateStage, batch: Batch, means: list[Tensor]) -> Tensor:
        tensors = {path: torch.tensor(array, device=self.numerics.device) for path, array in fetch(batch).items()}
        with giving_means(means):
            gradients = self.update.gradients(stage, nest(tensors))
        return torch.cat([gradients.loss.total.new_zeros(1), *gradients.vectors.values()])

    def _stateful(self, what: str) -> Exception:
        problem = f"computing the loss changes {what}, as each shard would do for itself"
        return refusal(self.splitter.shards, problem, "Change it in a callback or in a stage's after_step")


@dataclass(frozen=True)
class ShardedProgram:
    """Stands in for the `Program` of an update."""

    sharded: ShardedUpdate
    stages: Stages
    is_native = False

    @property
    def why_eager(self) -> str | None:
        return self.sharded.why_eager

    def __call__(self, batch: Batch) -> Tree:
        return self.sharded(self.stages, batch)

    def repeat(self, batches: Batch, runs: range, until: str) -> Tree:
        (run,) = runs
        return {path: output[None] for path, output in self(batch_at(batches, run)).items()}


def _of_results(
    function: Callable[..., Tensors], stages: Stages, parts: list[_ShardedStage], inputs: dict[str, Any]
) -> Tensors:
    return function(stages, [part.result_of(inputs[str(position)]) for position, part in enumerate(parts)])


def _reductions(statistics: Tensors) -> list[int]:
    """Over shards: 0 is the mean, 1 the least, 2 the greatest. A mean's greatest over updates, as `kl_max`, is 0."""
    kinds = {name: {"_min": 1, "_max": 2}.get(name[-4:], 0) for name in statistics}
    means = {id(statistics[name]) for name, kind in kinds.items() if not kind}
    return [0 if id(statistics[name]) in means else kind for name, kind in kinds.items()]
