"""`steadyrl check-gpu`: short runs on a device, compared with the CPU's and with each other, and timed."""

import pkgutil
import platform
import tempfile
import time
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch

import steadyrl
from steadyrl.algorithms import BUILT_IN
from steadyrl.algorithms.off_policy import OffPolicy
from steadyrl.config.numerics import machine, resolve_device
from steadyrl.core.errors import InputError, RunError, SteadyError, suggestion
from steadyrl.core.tree import Tree, merged
from steadyrl.learning.device_check import compare_statistics, compare_steps
from steadyrl.nets.numerics import Numerics
from steadyrl.nets.weights import sha256, to_arrays
from steadyrl.trainer import Trainer

COLUMNS = "case", "loss", "gradient", "step", "two runs", "resume", "eager", "compiled", "speed-up", "result"
_CONTINUOUS = "sac", "td3", "td7", "iql", "td3_bc"
_LAST_START = 8 * 60  # seconds, so that the whole ends within ten minutes
_TIMED_SECONDS, _ITERATIONS, _STORED_STEPS = 1.0, 4, 512


class Pixels(gym.Env):
    """Atari's shapes, for cuDNN's convolutions."""

    def __init__(self, side: int) -> None:
        self.observation_space = gym.spaces.Box(0, 255, (4, side, side), np.uint8)
        self.action_space = gym.spaces.Discrete(4)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        frames = self.np_random.integers(0, 256, self.observation_space.shape, np.uint8)
        return frames, float(action == frames.flat[0] % 4), bool(self.np_random.random() < 0.02), False, {}


@dataclass(frozen=True)
class Case:
    algorithm: str
    settings: dict[str, Any] = field(default_factory=dict)
    second_run: dict[str, Any] = field(default_factory=dict)  # what must change nothing
    is_tensor_env: bool = False  # it lies on the device too, and is timed by its steps


@dataclass
class Result:
    cells: dict[str, str]  # by column
    problem: str | None = None


def cases(device: str, small: bool) -> dict[str, Case]:
    pixels = {"env": Pixels, "env_config": {"side": 36 if small else 84}}
    found = {name: Case(name) for name in BUILT_IN} | {
        "ppo-continuous": Case("ppo", {"env": "Pendulum-v1"}),
        "ppo-pixels": Case("ppo", pixels),
        "dqn-pixels": Case("dqn", pixels),
        "ppo-lstm": Case("ppo", {"model": {"memory": "lstm", "sequence_length": 4}}),
        "dqn-gru": Case("dqn", {"model": {"memory": "gru", "sequence_length": 4, "burn_in": 2}}),
        "ppo-curiosity": Case("ppo", {"algorithm": {"curiosity": 1}}),
        "sac-bf16": Case("sac", {"numerics": {"precision": "bf16"}}),
        "sac-shards": Case("sac", {"numerics": {"shards": 2}}),
        "tensor-env": Case("ppo", {"env": "steadyrl.tasks:TensorCartPole"}, is_tensor_env=True),
    }
    if device == "cpu" or torch.cuda.device_count() > (torch.device(device).index or 0) + 1:
        found["sac-learners"] = Case("sac", {"numerics": {"shards": 2}}, {"resources": {"learners": 2}})
    return found


class GpuCheck:
    """`small` shrinks the networks and the timing, so that the speeds mean little."""

    def __init__(self, device: str, names: Sequence[str] = (), *, small: bool = False) -> None:
        self.device, self._small = resolve_device(device, "--device"), small
        known = cases(self.device, small)
        for name in names:
            if name not in known:
                raise InputError(f"There is no case {name!r}.{suggestion(name, known)} There are: {', '.join(known)}.")
        self.cases = {name: known[name] for name in names or known}

    def facts(self) -> dict[str, str | None]:
        own = {"steadyrl": steadyrl.__version__, "Python": platform.python_version(), "device": self.device}
        return own | machine(Numerics(device=self.device, compile=True))

    def __iter__(self) -> Iterator[Result]:
        started = time.monotonic()
        for name, case in self.cases.items():
            result = Result({"case": name})
            try:
                if time.monotonic() - started > _LAST_START:
                    raise RunError(f"There was no time left for it. Run it alone: steadyrl check-gpu {name}")
                with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
                    _Runs(case, self.device, self._small, Path(folder)).check(result.cells)
            except Exception as error:  # the next case may still tell something
                result.problem = str(error) if isinstance(error, SteadyError) else traceback.format_exc(-6)
            result.cells["result"] = "FAILED" if result.problem else "ok"
            yield result


class _Runs:
    """Trains one case, on the CPU and on the device."""

    def __init__(self, case: Case, device: str, small: bool, folder: Path) -> None:
        self._case, self._device, self._small, self._folder = case, device, small, folder
        self._algorithm = pkgutil.resolve_name(BUILT_IN[case.algorithm])
        self._env = "Pendulum-v1" if case.algorithm in _CONTINUOUS else "CartPole-v1"
        if self._is_offline:
            _store_episodes(self._env, folder / "episodes.npz")

    def check(self, cells: dict[str, str]) -> None:
        """Fills in the row as it goes, and raises at a failure."""
        with ExitStack() as stack:
            reference = stack.enter_context(self._trainer("cpu", compiled=False))
            first = stack.enter_context(self._trainer(self._device))
            self._compare_with_cpu(first, reference, cells)
            second = stack.enter_context(self._trainer(self._device, self._case.second_run))
            _iterate(first, _ITERATIONS - 1)
            _iterate(second, _ITERATIONS)
            cells["two runs"] = "same" if _digest(first) == _digest(second) else "DIFFER"
            second.close()
            resumed = stack.enter_context(Trainer.resume(second.out))
            for trainer in (first, resumed):
                _iterate(trainer, _ITERATIONS)
            cells["resume"] = "same" if _digest(first) == _digest(resumed) else "DIFFER"
        cells["eager"] = f"{(eager := self._speed(compiled=False)):,.0f}"
        if first._session.resolved.settings.numerics.compile:  # the CPU needs a C compiler for that
            compiled = self._speed(compiled=True)
            cells |= {"compiled": f"{compiled:,.0f}", "speed-up": f"{compiled / eager:.1f}×"}
        if "DIFFER" in cells.values():
            raise RunError("Runs of one config are not bit-identical.")

    @property
    def _is_offline(self) -> bool:
        return getattr(self._algorithm, "offline", False)

    def _compare_with_cpu(self, own: Trainer, reference: Trainer, cells: dict[str, str]) -> None:
        before = _weights(own)
        rows = [_iterate(trainer, 1) for trainer in (own, reference)]
        got, wanted = (np.array([row["loss"], row["grad_norm"]]) for row in rows)
        after, expected = _weights(own), _weights(reference)
        shares = [*abs(got - wanted) / abs(wanted), _distance(after, expected) / _distance(expected, before)]
        cells |= {column: f"{share:.0e}" for column, share in zip(("loss", "gradient", "step"), shares)}
        numerics = own._session.resolved.settings.numerics
        compare_statistics(numerics, {"statistics": got}, {"statistics": wanted})
        compare_steps(numerics, before, after, expected)

    def _speed(self, *, compiled: bool) -> float:
        """Updates in a second of learning, or a tensor env's steps in a second of collecting."""
        case, done, seconds = self._case, 0, 0.0
        with self._trainer(self._device, compiled=compiled, is_timed=not self._small) as trainer:

            def count() -> int:
                return trainer.steps if case.is_tensor_env else trainer._learner(None).updates

            _iterate(trainer, 2)
            first, end = count(), time.monotonic() + _TIMED_SECONDS * (not self._small)
            while not done or time.monotonic() < end:
                seconds += trainer.train()["time"]["collecting_seconds" if case.is_tensor_env else "learning_seconds"]
                done = count() - first
            source = trainer._session.run.source
            if compiled and (why := trainer._learner(None).why_eager or (case.is_tensor_env and source.why_eager)):
                raise RunError(f"It could not be compiled: {why}")
        return done / seconds

    def _trainer(
        self, device: str, settings: dict[str, Any] | None = None, *, compiled: bool = True, is_timed: bool = False
    ) -> Trainer:
        """Unless it is timed, an iteration has two updates, so that a delayed actor learns and errors cannot grow."""
        case, rows = self._case, 16 if self._small else 256
        config: dict[str, Any]
        algorithm: dict[str, Any]
        if self._is_offline:
            config = {"data": str(self._folder / "episodes.npz"), "collect_steps": 64 if is_timed else 2}
            algorithm = {"batch_size": rows}
        elif issubclass(self._algorithm, OffPolicy):
            config, replay = {"collect_steps": 64}, {"capacity": 2000}
            algorithm = {"batch_size": rows, "learning_starts": 0, "replay": replay}
            algorithm["updates_per_step"] = 0.5 if is_timed else 2 / 64
        else:
            config = {"collect_steps": rows * (4 if is_timed else 2)}
            algorithm = {"minibatch_size": rows, "epochs": 4 if is_timed else 1}
        if case.is_tensor_env:
            config |= {"env_config": {"device": device}}
            if is_timed:
                config |= {"num_envs": 4096, "collect_steps": 4096 * 32}
                algorithm |= {"minibatch_size": 4096 * 8, "epochs": 1}
        config |= {"env": self._env, "report_every": 1, "stop": {"steps": 10**12}, "doctor": {"enabled": False}}
        config |= {"algorithm": algorithm | {"name": case.algorithm}, "model": {"hidden": [16]} if self._small else {}}
        config["numerics"] = {"device": device, "compile": compiled, "threads": 1}
        return Trainer(merged(merged(config, case.settings), settings or {}), out=tempfile.mkdtemp(dir=self._folder))


def _iterate(trainer: Trainer, iterations: int) -> dict[str, Any]:
    """Returns the last one's statistics."""
    return [trainer.train() for _ in range(iterations)][-1]["policies"]["default"]


def _weights(trainer: Trainer) -> Tree:
    return to_arrays(trainer.weights())


def _digest(trainer: Trainer) -> str:
    return sha256(trainer._learner(None).policy_arrays())


def _distance(one: Tree, other: Tree) -> float:
    return sum(np.square(one[name] - other[name].astype(np.float64)).sum() for name in one) ** 0.5


def _store_episodes(name: str, path: Path) -> None:
    """Of random actions, for the algorithms that learn from data."""
    env, steps = gym.make(name), []
    obs, _ = env.reset(seed=0)
    env.action_space.seed(0)
    for _ in range(_STORED_STEPS):
        after, reward, terminated, truncated, _ = env.step(action := env.action_space.sample())
        steps.append((obs, action, reward, after, terminated, truncated))
        obs = env.reset()[0] if terminated or truncated else after
    columns: dict[str, Any] = dict(zip(("obs", "action", "reward", "next_obs", "terminated", "truncated"), zip(*steps)))
    np.savez(path, **columns)
