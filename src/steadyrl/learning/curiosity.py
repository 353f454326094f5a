"""Curiosity by random network distillation (Burda et al., 2018): a bonus for observations that are still unfamiliar.

The paper gives the bonus a critic of its own, which ignores the ends of episodes. Here it joins the reward, so that it
serves any algorithm, and its recent mean is subtracted: an end is then worth as much as going on at the mean bonus.
Otherwise the agent would be paid to put off the end, even if that is the goal.

Only an episode's first visit to an observation is novel (Zhang et al., 2021). Otherwise the agent in a grid learns to
stand still before whatever the predictor finds hardest.
"""

import math
import zlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from steadyrl.core.envs import ONGOING
from steadyrl.core.experience import LiveValues, Rollout
from steadyrl.core.generators import generators_for_building
from steadyrl.core.schedules import FROZEN
from steadyrl.core.streams import derive_seed, stream
from steadyrl.core.tree import State, Tree, take, under
from steadyrl.learning.optimizers import Adam
from steadyrl.learning.transforms import RolloutTransform
from steadyrl.nets.algorithm import Algorithm, AlgorithmSettings, preprocessor_of
from steadyrl.nets.columns import HOST, Rows
from steadyrl.nets.distillation import Distillation
from steadyrl.nets.numerics import Numerics
from steadyrl.nets.observations import Normalizer
from steadyrl.nets.program import Program, Tensors, in_chunks
from steadyrl.nets.torch_settings import torch_settings, torch_threads
from steadyrl.nets.weights import ParameterGroup, to_arrays

_BATCH_SIZE = 64
_RECENT_ROWS = 2000
_LEAST_REWARD_SIZE = 0.01
_MOST_VISITS = 1 << 18  # of all slots together, since an episode may never end


class Curiosity(RolloutTransform):
    """The networks are made when the weight is first above 0, so that a run can turn it on as it goes."""

    key = "curiosity"

    def __init__(self, algorithm: Algorithm, numerics: Numerics, seed: int) -> None:
        self._make_novelty = partial(Novelty, algorithm, numerics, derive_seed(seed, "curiosity"))
        self._numerics, self._visits = numerics, Visits(algorithm.acting_keys)
        self._novelty: Novelty | None = None
        self._means = {"rows": 0, "novelty": 0.0, "recent_novelty": 0.0, "reward_size": 0.0}
        self._statistics: dict[str, float] = {}

    def __call__(self, rollout: Rollout, live: LiveValues) -> Rollout:
        self._statistics = {}
        if not live["curiosity"] or live[FROZEN] or not len(rows := rollout.acted.nonzero()[0]):
            self._visits.forget()
            return rollout
        numerics = self._numerics
        with torch_threads(int(numerics.threads)), torch_settings(numerics.device, reproducible=numerics.reproducible):
            self._novelty = self._novelty or self._make_novelty()
            lr = live["lr"] if live["curiosity_lr"] is None else live["curiosity_lr"]
            errors = self._novelty.learn(take(rollout.obs, rows + 1), lr, int(self._means["rows"]))
        novelty, reward = np.sqrt(errors) * self._visits.are_first(rollout)[rows + 1], rollout.reward.copy()
        bonus = live["curiosity"] * self._bonus(novelty, reward[rows])
        reward[rows] += bonus
        self._statistics = {"curiosity_loss": float(errors.mean()), "curiosity_bonus": float(abs(bonus).mean())}
        self._statistics["curiosity_bonus_max"] = float(bonus.max())
        return replace(rollout, reward=reward)

    @property
    def why_eager(self) -> str | None:
        return self._novelty.why_eager if self._novelty else None

    def statistics(self) -> dict[str, float]:
        return self._statistics

    def state(self) -> State:
        if self._novelty is None:
            return {}
        return {"means": dict(self._means), "visits": self._visits.state(), **self._novelty.state()}

    def restore(self, state: State) -> None:
        self._means, self._novelty = dict(state["means"]), self._make_novelty()
        self._novelty.restore(state)
        self._visits.restore(state["visits"])

    def _bonus(self, novelty: np.ndarray, reward: np.ndarray) -> np.ndarray:
        """(novelty - its recent mean) / its mean over the run × the mean size of the env's rewards."""
        means, count = self._means, len(novelty)
        means["rows"] += count
        share = count / means["rows"]
        means["novelty"] += share * (float(novelty.mean()) - means["novelty"])
        means["recent_novelty"] += min(1, max(share, count / _RECENT_ROWS)) * (
            float(novelty.mean()) - means["recent_novelty"]
        )
        means["reward_size"] += share * (float(abs(reward).mean()) - means["reward_size"])
        unit = max(means["reward_size"], _LEAST_REWARD_SIZE) / (means["novelty"] or math.inf)
        return unit * (novelty - means["recent_novelty"])


class Visits:
    """The checksums of the observations in each slot's current episode."""

    def __init__(self, keys: Sequence[str]) -> None:
        self._keys, self._seen = keys, defaultdict[int, set[int]](set)

    def are_first(self, rollout: Rollout) -> np.ndarray:
        checksums = [0] * len(rollout.slot)
        for key in self._keys:
            rows = np.ascontiguousarray(rollout.obs[key]).reshape(len(checksums), -1)
            checksums = [zlib.crc32(row.data, checksum) for row, checksum in zip(rows, checksums)]
        are_first = []
        for slot, checksum, end in zip(rollout.slot.tolist(), checksums, rollout.end.tolist()):
            are_first.append(checksum not in self._seen[slot])
            self._seen[slot].add(checksum)
            if end != ONGOING:
                del self._seen[slot]
        if sum(map(len, self._seen.values())) > _MOST_VISITS:
            self.forget()
        return np.array(are_first)

    def forget(self) -> None:
        self._seen.clear()

    def state(self) -> np.ndarray:
        return np.array([(slot, it) for slot in sorted(self._seen) for it in sorted(self._seen[slot])], np.int64)

    def restore(self, state: np.ndarray) -> None:
        self.forget()
        for slot, checksum in state.tolist():
            self._seen[slot].add(checksum)


class Novelty:
    """The networks with their optimiser. They are no part of the algorithm, so no actor or saved policy has them."""

    def __init__(self, algorithm: Algorithm, numerics: Numerics, seed: int) -> None:
        self._seed, self._device = seed, numerics.device
        with generators_for_building(seed), torch_threads(1), torch_settings(HOST):
            networks = Distillation(preprocessor_of(algorithm), algorithm.acting_keys)
        self.networks = networks.to(numerics.device)
        self._group = ParameterGroup(list(networks.predictor.parameters()))
        self._adam = Adam(self._group, AlgorithmSettings.model_construct(name=None))
        blank = algorithm.spaces.blank_observations(_BATCH_SIZE)
        obs = under("obs", {key: blank[key] for key in networks.keys})
        batch = obs | {"weight": np.zeros(_BATCH_SIZE, np.float32), "lr": np.zeros((), np.float32)}
        make = partial(Program, compiled=bool(numerics.compile), threads=int(numerics.threads), device=numerics.device)
        self._errors, self._updates = make(self._error, obs), make(self._update, batch, self._error)

    @property
    def why_eager(self) -> str | None:
        return self._errors.why_eager or self._updates.why_eager

    def learn(self, obs: Tree, lr: float, seen: int) -> np.ndarray:
        """One shuffled pass over `obs`, after `seen` earlier rows. Returns each row's error from before the pass."""
        self.networks.update_normalizers(obs, self._device)
        obs = under("obs", {key: obs[key] for key in self.networks.keys})
        errors = in_chunks(self._errors, obs)["error"]
        count, updates = len(errors), -(-len(errors) // _BATCH_SIZE)
        places = np.arange(updates * _BATCH_SIZE).reshape(_BATCH_SIZE, updates).T  # so all share the padding
        shuffled, is_real = stream(self._seed, seen).permutation(count)[places % count], places < count
        batches = {path: Rows(column, shuffled) for path, column in obs.items()}
        others = {"weight": is_real / is_real.sum(1, keepdims=True), "lr": np.full(updates, lr)}
        self._updates.repeat(batches | others, range(updates))
        return np.nan_to_num(errors, posinf=0).astype(np.float64)

    def state(self) -> State:
        normalizers = {key: it.state() for key, it in self._normalizers().items()}
        tensors = to_arrays(self.networks.state_dict())
        return {"tensors": tensors, "normalizers": normalizers, "optimizer": self._adam.state()}

    def restore(self, state: State) -> None:
        self.networks.load_state_dict({name: torch.from_numpy(it) for name, it in state["tensors"].items()})
        for key, normalizer in self._normalizers().items():
            normalizer.restore(state["normalizers"][key])
        self._adam.restore(state["optimizer"])

    def _normalizers(self) -> dict[str, Normalizer]:
        return {name: it for name, it in self.networks.named_modules() if isinstance(it, Normalizer)}

    def _error(self, batch: dict[str, Any]) -> Tensors:
        with torch.no_grad():
            return {"error": self.networks.forward(batch["obs"])}

    def _update(self, batch: dict[str, Any]) -> Tensors:
        with torch.enable_grad():
            errors = self.networks.forward(batch["obs"])
            gradients = torch.autograd.grad(errors.dot(batch["weight"]), self._group.parameters)
        with torch.no_grad():
            gradient = self._group.flatten(gradients)
            is_finite = torch.linalg.vector_norm(gradient) < torch.inf
            self._adam.step(gradient.nan_to_num(0, 0, 0), batch["lr"], torch.zeros_like(batch["lr"]), is_finite)
        return {"error": errors.detach()}
