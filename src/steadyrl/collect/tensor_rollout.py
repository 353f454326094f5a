"""The policy, a tensor env's step and its reset as one program, which runs for all of a rollout's ticks in one call."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from steadyrl.collect.actors import NetworkActor
from steadyrl.collect.env_group import EnvGroup
from steadyrl.collect.episodes import EpisodeTracker
from steadyrl.collect.rollout_buffer import RolloutBuffer
from steadyrl.collect.tensor_envs import info_of, tiles
from steadyrl.collect.tensor_functions import TensorFunctions, chosen
from steadyrl.core.errors import RunError
from steadyrl.core.experience import CollectRequest, Episode
from steadyrl.core.tree import Tree, section, take, under, unnest
from steadyrl.envs.env_list import AGENT
from steadyrl.nets.program import Tensors
from steadyrl.workers import watchdog

_NEXT_SEED = 2**31  # an env's first seed is below this, so no later one is another env's
_SEE_WHERE = "Set numerics.compile to false to see where."


class FusedRollout:
    """Does what the worker's tick loop does, to the same arrays. So snapshots and rollouts are those of any env."""

    @classmethod
    def of(cls, group: EnvGroup, buffers: Sequence[RolloutBuffer], tracker: EpisodeTracker) -> "FusedRollout | None":
        """None unless one network plays every episode of a tensor env, without end."""
        if group.envs.functions is None or group.spec.episodes is not None or len(buffers) > 1:
            return None
        actor = buffers[0].actor
        return cls(group, buffers[0], actor, tracker) if isinstance(actor, NetworkActor) else None

    def __init__(self, group: EnvGroup, buffer: RolloutBuffer, actor: NetworkActor, tracker: EpisodeTracker) -> None:
        self._group, self._buffer, self._actor, self._tracker = group, buffer, actor, tracker
        self._functions: TensorFunctions = group.envs.functions
        self._numbers, agent, own = np.array(group.numbers), buffer.agent, buffer.arrays()
        # A power of two divides the usual numbers of envs, and so leaves no padding.
        self._tile = actor.tile if actor.tile == group.spec.num_envs else 2 ** (actor.tile.bit_length() - 1)
        self._carried = group.envs.state | unnest(obs=agent.time_step.obs, memory=section("memory", own))
        self._carried |= {"earned": agent.earned, "open": own["open"]}
        self._carried |= {"episode": group.episode, "return": tracker.returns[:, 0]}
        self._next = {f"now/{path}": f"next/{path}" for path in self._carried}
        inputs = unnest(now=self._carried, live=buffer.live, noise=buffer.noise.now)
        example = take(inputs, np.zeros(self._tile, np.int64))
        self._program = actor.fuse(self._tick, example)

    def __call__(self, request: CollectRequest) -> float:
        """Returns the seconds spent acting, which cannot be told from the env's, and so count as those."""
        watchdog.rest()  # its timeout is for one step, and a rollout cannot report between them
        for ticks, stepping in self._spans(request.steps):
            noise = under("noise", self._buffer.noise.during(ticks))
            for envs, places, padded in tiles(self._numbers, stepping, self._tile):
                results = self._run(len(ticks), noise, padded)
                for path, array in self._carried.items():
                    array[envs] = self._program.outputs[f"next/{path}"][places]
                self._keep(results, ticks, envs, places, request.assignments[0])
        self._group.length[:] = self._carried["length"]
        return 0.0

    def _spans(self, steps: range) -> Iterator[tuple[range, np.ndarray]]:
        """Ticks in which the same envs step. A request may begin and end within a tick."""
        width = self._group.spec.num_envs
        borders = {border for step in (steps.start, steps.stop) for border in (step // width, -(-step // width))}
        for first, stop in pairwise(sorted(borders)):
            step = first * width + self._numbers
            yield range(first, stop), ((steps.start <= step) & (step < steps.stop)).nonzero()[0]

    def _run(self, ticks: int, noise: Tree, envs: np.ndarray) -> Tree:
        """For one tile. `envs` has the env of each row."""
        for path, array in unnest(now=self._carried, live=self._buffer.live).items():
            self._program.inputs[path][...] = array[envs]
        noise = {path: array.take(envs, 1) for path, array in noise.items()}
        try:
            with self._actor.in_use():
                return self._program.repeat(noise, range(ticks), self._next)
        except IndexError:
            raise RunError(f"An index is out of range in the compiled env or policy. {_SEE_WHERE}") from None
        except RunError:
            raise
        except RuntimeError as error:  # from an operator that is left to PyTorch, such as a division of integers
            raise RunError(f"The compiled env or policy failed: {error}. {_SEE_WHERE}") from error

    def _tick(self, inputs: dict[str, Any]) -> Tensors:
        """Gives the `turn`'s row, where each env stands `after` it, and what the `next` tick begins with."""
        now = inputs["now"]
        decided = self._actor.decide(inputs | {"obs": section("obs", now), "memory": section("memory", now)})
        point, outcome = self._functions.step(now, section("env_action", decided))
        after = now | point | under("memory", section("next_memory", decided))
        after |= {"earned": outcome["reward"], "return": now["return"] + outcome["reward"]}
        after["open"] = torch.ones_like(now["open"])
        fresh = {path: torch.zeros_like(it) for path, it in now.items()} | {"episode": now["episode"] + 1}
        fresh |= self._functions.reset(now["seed"] + _NEXT_SEED)

        shown = [path for path in now if path.startswith(("obs/", "memory/", "earned"))]
        turn = {path: now[path] for path in shown}
        turn |= {path: it for path, it in decided.items() if path.startswith(("action/", "extras/"))}
        closing = {path: after[path] for path in shown} | {"end": outcome["end"]}
        ending = {path: after[path] for path in ("episode", "length", "return")}
        following = {path: it.to(now[path].dtype) for path, it in chosen(outcome["end"] != 0, fresh, after).items()}
        return unnest(turn=turn, closing=closing, ending=ending, info=section("info", outcome), next=following)

    def _keep(self, results: Tree, ticks: range, envs: np.ndarray, places: np.ndarray, players: dict[str, str]) -> None:
        """Turns one tile's results, [tick, row, ...], into rows and episodes. A cell is one tick of one row."""
        results = {path: array.reshape(-1, *array.shape[2:]) for path, array in results.items()}
        cells = (places[:, None] + np.arange(len(ticks)) * self._tile).ravel()  # env by env, as rollouts are
        has_ended = results["closing/end"].take(cells) != 0
        ends = has_ended.nonzero()[0]
        last_cells, numbers = cells[ends], self._numbers[envs][ends // len(ticks)]

        rows = take(section("turn", results), cells.repeat(has_ended + 1))
        rows["slot"] = self._buffer.agent.slot[envs].repeat(len(ticks) + has_ended.reshape(len(envs), -1).sum(1))
        rows["end"], closing_rows = np.zeros(len(rows["slot"]), np.int8), ends + np.arange(len(ends)) + 1
        for path, array in take(section("closing", results), last_cells).items():
            rows[path][closing_rows] = array
        self._functions.check_values(section("obs", rows))
        self._buffer.extend(rows)

        ending, info = (take(section(it, results), last_cells) for it in ("ending", "info"))
        steps = (ticks.start + last_cells // self._tile) * self._group.spec.num_envs + numbers
        columns = (it.tolist() for it in (steps, numbers, ending["episode"], ending["length"], ending["return"]))
        for row, (step, env, episode, length, total) in enumerate(zip(*columns)):
            record = Episode(step, env, episode, length, {AGENT: total}, players, {}, [], {})
            self._tracker.add(record, {AGENT: info_of(info, row)})
