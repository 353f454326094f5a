"""What one policy's rollouts show, summarised for a row's `health`."""

import math
from typing import Any

import numpy as np

from steadyrl.core.envs import TERMINATED
from steadyrl.core.experience import Rollout
from steadyrl.core.parts import is_bounded
from steadyrl.core.spaces import Part
from steadyrl.core.tree import State, Tree
from steadyrl.doctor import history
from steadyrl.nets.actions import ActionSettings
from steadyrl.nets.distributions import CONTINUOUS, DISCRETE
from steadyrl.nets.observations import Preprocessor

_ROWS_AT_ONCE, _LEAST_ROWS = 2048, 512
_SAMPLE_ROWS, _USUAL_SHARE = 128, 0.8
_OUTLIER_RATIO, _LEAST_OUTLIER = 30, 10
# In the policy's units, about nine tenths of the env's bound. Without a scale, they say nothing of the bounds.
_NEAR_BOUND = {"linear": 0.9, "log": 0.99, "none": np.inf}
_NOTABLE_SHARE = 0.1
_ROUNDING = 1e-6
_FIRST_COMPARISON = 8192  # rows


class RolloutStats:
    """Rollouts are put aside as they come and aggregated many at once, since an iteration may be only a few steps."""

    def __init__(self, observations: Preprocessor, actions: ActionSettings) -> None:
        self._near_bound = _NEAR_BOUND[actions.scale]
        self._observations, spaces = observations, observations.spaces
        images = observations.image_keys
        self._parts = {key: part for key, part in observations.parts.items() if key not in images and part.low.size}
        self._limits = {key: _limits(part) for key, part in self._parts.items()}
        self._actions = [
            (f"{key}[{index}]", bool(bounded), float(low), float(high))
            for key, part in spaces.action.parts.items()
            if part.kind == "box"
            for index, (bounded, low, high) in enumerate(zip(np.ravel(is_bounded(part)), part.low.flat, part.high.flat))
        ]
        self._spaces = spaces
        self._can_compare = history.is_small(spaces) and list(self._parts) == list(spaces.observation.parts)
        self._pending: list[Tree] = []
        self._pending_rows = 0
        # Over the whole run:
        self._usual = {key: np.zeros(it.low.size) for key, it in self._parts.items() if it.kind == "box"}
        # The sizes of codes and flags mean nothing, and those of a key that normalises itself do no harm.
        self._sized = {key for key in self._usual if observations.specs[key].kind == "vector"}
        self._unscaled = {key for key in self._sized if not observations.specs[key].normalize}
        self._rewards: dict[str, Any] = {"reward_min": None, "reward_max": None, "terminations": 0, "gains": 0}
        self._rows, self._next_comparison = 0, _FIRST_COMPARISON
        self._window = self._blank_window()

    def add(self, rollout: Rollout) -> None:
        piece = {"/acted": rollout.acted, "/end": rollout.end, "/reward": rollout.reward}
        for key in self._parts:
            piece[key] = rollout.obs[key]
        if self._actions:
            piece["/action"] = rollout.action[CONTINUOUS]
        if self._can_compare and self._spaces.choices:
            piece["/choice"] = rollout.action[DISCRETE]
        self._pending.append(piece)
        self._pending_rows += len(rollout.acted)
        if self._pending_rows >= _ROWS_AT_ONCE:
            self._aggregate()

    def report(self, least_rows: int = _LEAST_ROWS) -> dict[str, Any] | None:
        """Nothing until there are enough rows to judge by."""
        if self._window["rows"] + self._pending_rows < least_rows:
            return None
        self._aggregate()
        window, self._window = self._window, self._blank_window()
        health: dict[str, Any] = self._rewards | {"observation_size": window["largest"], "scale": self._scale()}
        health["reward_size"] = window["paid"] / window["payments"] if window["payments"] else None
        health |= {name: window[name] for name in ("reward_median", "action_cost", "history")}
        health["reward_at_median"] = window["at_median"] / window["turns"] if window["turns"] else None
        for kind in ("outside", "outliers"):
            health[kind] = {key: seen | {"rows": window["rows"]} for key, seen in window[kind].items()} or None
        if self._actions:
            shares = (window["at_bound"] / max(window["turns"], 1)).tolist()
            health["continuous"] = len(self._actions)
            health["at_bound"] = {
                name: {"share": share, "low": low, "high": high}
                for (name, bounded, low, high), share in zip(self._actions, shares)
                if bounded and share >= _NOTABLE_SHARE
            }
        return {name: value for name, value in health.items() if value is not None}

    def state(self) -> State:
        pending = self._pending and [self._joined()]
        state = {"pending": pending, "usual": self._usual, "rewards": self._rewards, "window": self._window}
        return state | {"comparisons": [self._rows, self._next_comparison]}

    def restore(self, state: State) -> None:
        self._pending, self._usual = state["pending"], state["usual"]
        # A run of an earlier release has less evidence.
        self._rewards, self._window = self._rewards | state["rewards"], self._window | state["window"]
        self._rows, self._next_comparison = state.get("comparisons", (0, _FIRST_COMPARISON))
        self._pending_rows = sum(len(piece["/acted"]) for piece in self._pending)

    def _blank_window(self) -> dict[str, Any]:
        counts = {"rows": 0, "turns": 0, "paid": 0.0, "payments": 0, "largest": 0.0, "at_median": 0}
        latest = dict.fromkeys(("reward_median", "action_cost", "history"))
        return counts | latest | {"at_bound": np.zeros(len(self._actions)), "outside": {}, "outliers": {}}

    def _joined(self) -> Tree:
        if len(self._pending) == 1:
            return self._pending[0]
        return {path: np.concatenate([piece[path] for piece in self._pending]) for path in self._pending[0]}

    def _aggregate(self) -> None:
        if not self._pending_rows:
            return
        rows, window = self._joined(), self._window
        window["rows"] += self._pending_rows
        self._rows += self._pending_rows
        if self._can_compare and self._rows >= self._next_comparison and self._pending_rows >= history.LEAST_ROWS:
            self._next_comparison = 2 * self._rows
            window["history"] = self._compare(rows)
        self._pending, self._pending_rows = [], 0
        self._rewards["terminations"] += int(np.count_nonzero(rows["/end"] == TERMINATED))
        if len(rewards := _finite(rows["/reward"][rows["/acted"]])):
            window["turns"] += len(rewards)
            window["paid"] += float(np.abs(rewards).sum())
            window["payments"] += int(np.count_nonzero(rewards))
            for name, now, extreme in (("reward_min", rewards.min(), min), ("reward_max", rewards.max(), max)):
                before = self._rewards[name]
                self._rewards[name] = float(now if before is None else extreme(before, now))
            self._note_rewards(rewards, rows)
        if self._actions:  # rows that are no transition hold zeros
            window["at_bound"] = window["at_bound"] + (np.abs(rows["/action"].T, order="C") >= self._near_bound).sum(1)
        for key in self._parts:
            raw = _finite(rows[key])
            columns = _columns(raw)
            self._note_outside(key, columns, rows[key] is raw or _columns(np.isfinite(rows[key])))
            if key in self._sized:
                treated = self._observations.treated(key, raw)
                self._note_sizes(key, np.abs(columns if treated is raw else _columns(treated), dtype=np.float64))

    def _note_rewards(self, rewards: np.ndarray, rows: Tree) -> None:
        """A gain is a reward above the median or, where every step costs, a termination."""
        window, acted = self._window, rows["/acted"]
        window["reward_median"] = median = float(np.partition(rewards, middle := len(rewards) // 2)[middle])
        window["at_median"] += int(np.count_nonzero(rewards == median))
        ends = rows["/end"][1:][acted[:-1]] == TERMINATED
        self._rewards["gains"] += int(np.count_nonzero((rewards > median) | (ends & (median < 0))))
        if self._actions and len(rewards) >= _SAMPLE_ROWS:
            effort = np.square(_finite(rows["/action"][acted]).clip(-1, 1), dtype=np.float64).sum(1)
            cost = -float(np.corrcoef(effort, rewards)[0, 1]) if np.ptp(effort) and np.ptp(rewards) else 0.0
            window["action_cost"] = round(min(cost, 1 if window["action_cost"] is None else window["action_cost"]), 3)

    def _compare(self, rows: Tree) -> dict[str, Any] | None:
        if self._spaces.choices and "/choice" not in rows:
            return None
        observations = {key: _finite(rows[key]) for key in self._parts}
        actions = rows.get("/choice"), _finite(rows["/action"]) if self._actions else None
        return history.compare(self._spaces, observations, *actions, _finite(rows["/reward"]), rows["/acted"])

    def _note_outside(self, key: str, columns: np.ndarray, given: Any) -> None:
        """`given` is false where a 0 stands in for a value that was not finite."""
        low, high = self._limits[key]
        if not np.count_nonzero((columns.min(1) < low) | (columns.max(1) > high)):
            return
        excess = np.maximum(low[:, None] - columns, columns - high[:, None]) * given
        if (excess > 0).any():
            worst, row = map(int, np.unravel_index(np.nanargmax(excess), excess.shape))
            part = self._parts[key]
            seen: dict[str, Any] = {"worst": worst, "value": float(columns[worst, row])}
            seen |= {"low": f"{part.low.flat[worst]:g}", "high": f"{part.high.flat[worst]:g}"}
            _merge(self._window["outside"], key, excess > 0, seen)

    def _note_sizes(self, key: str, sizes: np.ndarray) -> None:
        count, largest = sizes.shape[1], sizes.max(1)
        if count >= _SAMPLE_ROWS:
            # An odd stride, since rows often repeat with an even period.
            sample = np.sort(sizes[:, :: count // _SAMPLE_ROWS | 1])
            self._usual[key] = np.maximum(self._usual[key], sample[:, int(_USUAL_SHARE * sample.shape[1])])
        usual = self._usual[key]
        self._window["largest"] = max(self._window["largest"], float(largest.max()))
        limit = np.maximum(_OUTLIER_RATIO * usual, _LEAST_OUTLIER)
        # A component that is mostly 0 has no usual size to judge by.
        if np.count_nonzero(wild := (largest > limit) & (usual > 0)):
            # Nor has one that rests and moves by turns, like a pushed block. It takes the sizes in between, too.
            wild &= (sizes > _OUTLIER_RATIO * usual[:, None]).sum(1) <= 2 * (sizes > limit[:, None]).sum(1)
        if np.count_nonzero(wild):
            seen = {"largest": float(largest[wild].max()), "usual": float(usual[wild].max())}
            _merge(self._window["outliers"], key, (sizes > limit[:, None]) & wild[:, None], seen)

    def _scale(self) -> dict[str, Any] | None:
        extremes = [
            (float(usual[index]), f"{key}[{index}]")
            for key, usual in self._usual.items()
            if key in self._unscaled and usual[greatest := usual.argmax()] > 0
            for index in (greatest, np.where(usual > 0, usual, np.inf).argmin())
        ]
        names = ("least", "least_at", "greatest", "greatest_at")
        return dict(zip(names, (*min(extremes), *max(extremes)))) if extremes else None


def _limits(part: Part) -> tuple[np.ndarray, np.ndarray]:
    low, high = part.low.astype(np.float64).ravel(), part.high.astype(np.float64).ravel()
    with np.errstate(over="ignore", invalid="ignore"):
        return low - _ROUNDING * np.abs(low), high + _ROUNDING * np.abs(high)


def _columns(rows: np.ndarray) -> np.ndarray:
    """[component, row], since NumPy reduces along the last axis many times faster."""
    return np.ascontiguousarray(rows.reshape(len(rows), math.prod(rows.shape[1:])).T)


def _finite(array: np.ndarray) -> np.ndarray:
    finite = np.isfinite(array)
    return array if np.count_nonzero(finite) == array.size else np.where(finite, array, 0)


def _merge(by_key: dict[str, Any], key: str, where: np.ndarray, seen: dict[str, Any]) -> None:
    """`where` is [component, row]. The first example is kept."""
    before = by_key.get(key, seen | {"components": [], "count": 0})
    components = sorted({*before["components"], *np.flatnonzero(where.any(1)).tolist()})
    by_key[key] = before | {"components": components, "count": before["count"] + int(where.any(0).sum())}
