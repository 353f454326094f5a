"""A data set as a policy sees it: in the env's spaces or in its own, and split into training and validation."""

import math
from dataclasses import dataclass, replace

import numpy as np

from steadyrl.core.errors import SettingError
from steadyrl.core.parts import Part, is_bounded
from steadyrl.core.spaces import MASK, Space, Spaces
from steadyrl.core.streams import stream
from steadyrl.core.tree import Tree, section
from steadyrl.data.columns import spans
from steadyrl.data.dataset import Dataset
from steadyrl.data.settings import DataSettings

_BOUNDS = "data.action_bounds"
_MOST_CHOICES = 64  # more whole numbers than this are taken for a quantity
_FLOAT32_LIMIT = 1e5  # beyond it, float32 would lose an observation's decimals
_SLACK = 0.01  # of the range of an action


@dataclass(frozen=True)
class Split:
    """The episodes for training, or those for validation. A transition goes by the row that it leads to."""

    first_rows: np.ndarray
    returns: np.ndarray
    counts: np.ndarray  # of the transitions before each episode, and last of all

    @classmethod
    def of(cls, dataset: Dataset, chosen: np.ndarray) -> "Split":
        counts = np.append(0, np.cumsum(dataset.transitions[chosen]))
        return cls(dataset.first_rows[chosen], dataset.returns[chosen], counts)

    def __len__(self) -> int:
        return len(self.first_rows)

    @property
    def transitions(self) -> int:
        return int(self.counts[-1])

    def places(self, numbers: np.ndarray) -> np.ndarray:
        """The rows of the transitions with these numbers, which count from 0 within the split."""
        episode = self.counts.searchsorted(numbers, "right") - 1
        return self.first_rows.take(episode) + 1 + numbers - self.counts.take(episode)


class StoredData:
    def __init__(self, dataset: Dataset, settings: DataSettings, spaces: Spaces | None = None) -> None:
        """`spaces` are the env's, with which the data must agree."""
        self.dataset, self.settings, self.notes = dataset, settings, list(dataset.remarks.notes)
        self._ranges, self._has_env = dataset.ranges, spaces is not None
        self.spaces = spaces or self._own_spaces()
        self.obs = self._agreeing("obs", self.spaces.observation)
        self._actions = self._agreeing("action", self.spaces.action)
        boxes = {key: part for key, part in self.spaces.action.parts.items() if part.kind == "box"}
        self._bounds = {key: it for key, part in boxes.items() if (it := self._stored_bounds(key, part))}
        if settings.action_bounds and not boxes:
            raise SettingError(_BOUNDS, "would have no effect, since the actions are not continuous. Leave it out.")
        if self.spaces.masked:
            self._read_masks()
        # The split follows no seed, so that runs which are compared hold out the same episodes.
        count = len(dataset.first_rows)
        held_out = stream(0, "validation").permutation(count) < min(
            round((settings.validation or 0) * count), count - 1
        )
        self.training, self.validation = Split.of(dataset, ~held_out), Split.of(dataset, held_out)

    def describe(self) -> str:
        held_out = f" ({len(self.validation):,} more are held out)" * bool(self.validation)
        return f"{self.training.transitions:,} transitions in {len(self.training):,} episodes{held_out}"

    def env_actions(self, places: np.ndarray) -> Tree:
        """The actions that led to these rows, [row, ...], in the units of the action space."""
        actions = {key: column.take(places, 0) for key, column in self._actions.items()}
        for key, (low, high) in self._bounds.items():
            part = self.spaces.action.parts[key]
            actions[key] = part.low + (actions[key] - low) * ((part.high - part.low) / (high - low))
        return actions

    def _own_spaces(self) -> Spaces:
        """Minari's spaces do not tell of a mask in the infos."""
        spaces = self.dataset.spaces or self._inferred_spaces()
        return replace(spaces, masked=f"obs/{MASK}" in self._ranges and bool(spaces.choices))

    def _inferred_spaces(self) -> Spaces:
        seen = {key: self._observed(key, it) for key, it in section("obs", self._ranges).items() if key != MASK}
        actions = {key: self._acted(key, it) for key, it in section("action", self._ranges).items()}
        return Spaces(Space(dict(sorted(seen.items()))), Space(actions))

    def _observed(self, key: str, seen: Tree) -> Part:
        path, shape = _path(key, "obs"), seen["low"].shape or (1,)
        if seen["low"].dtype == np.uint8:
            return Part("box", path, np.zeros(shape, np.uint8), np.full(shape, 255, np.uint8))
        is_large = max(-float(seen["low"].min()), float(seen["high"].max())) > _FLOAT32_LIMIT
        unbounded = np.full(shape, np.inf, seen["low"].dtype if is_large else np.float32)
        return Part("box", path, -unbounded, unbounded)

    def _acted(self, key: str, seen: Tree) -> Part:
        settings, path, low, high = self.settings, _path(key, "action"), seen["low"], seen["high"]
        bounds = settings.action_bounds
        if bounds == "env":
            raise SettingError(_BOUNDS, "is env, but there is none. Give [low, high].")
        is_small = seen["whole"].all() and (high.astype(float) - np.minimum(low, 0)).max() < _MOST_CHOICES
        if settings.action_kind == "discrete" or (settings.action_kind == "auto" and is_small and not bounds):
            low, high = np.minimum(low, 0).astype(np.int64), np.asarray(high).astype(np.int64)
            if low.size > 1:
                part = Part("multi_discrete", path, low, high)
            else:  # an action that was never taken may still have its place in the mask
                mask = self._ranges.get(f"obs/{MASK}") if len(section("action", self._ranges)) == 1 else None
                last = low + mask["low"].size - 1 if mask else high
                part = Part("discrete", path, np.array(low.item()), np.array(last.item()))
        else:
            shape = low.shape or (1,)
            low, high = self._given_bounds(shape) if bounds else (low - (low == high), high + (low == high))
            part = Part("box", path, *(np.asarray(it, np.float32).reshape(shape) for it in (low, high)))
        if not bounds and (part.kind == "box" or settings.action_kind == "auto"):
            others = f"set {_BOUNDS}" if part.kind == "box" else "set data.action_kind"
            self.notes.append(f"From its values, {key} is taken to be {part.to_gymnasium()}. If not, {others} or env.")
        return part

    def _agreeing(self, role: str, space: Space) -> Tree:
        """Views of the columns, with the shapes of the space."""
        stored = {key: it for key, it in section(role, self.dataset.columns).items() if key != MASK}
        keys = (
            dict(zip(space.parts, stored)) if len(stored) == len(space.parts) == 1 else {it: it for it in space.parts}
        )
        columns, setting = {}, f"data.columns.{role}"
        for key, part in space.parts.items():
            if (column := stored.get(keys[key])) is None:
                problem = f"has {', '.join(stored)}, but the env's space has the keys {', '.join(space.parts)}."
                raise SettingError(setting, f"{problem} Map each key to its columns, as in {{{key}: [a, b]}}.")
            shape, wanted = ([size for size in it if size != 1] for it in (column.shape[1:], part.shape))
            if shape != wanted and shape != [math.prod(wanted)]:
                problem = f"gives {key} the shape {list(column.shape[1:])}, but the env has {part.to_gymnasium()}."
                raise SettingError(setting, f"{problem} Name the right columns, or the env that the data is from.")
            seen = {name: it.reshape(part.shape) for name, it in self._ranges[f"{role}/{keys[key]}"].items()}
            self._ranges = self._ranges | {f"{role}/{key}": seen}
            is_outside = (seen["low"] < part.low).any() or (seen["high"] > part.high).any()
            if part.dtype.kind != "f" and (is_outside or not seen["whole"].all()):
                values = (
                    f"{'whole numbers' if seen['whole'].all() else 'fractions'} {_between(seen['low'], seen['high'])}"
                )
                problem = f"gives {key} {values}, which {part.to_gymnasium()} does not hold."
                raise SettingError(setting, f"{problem} Store them as the env has them.")
            slack = _SLACK * (part.high.astype(float) - part.low)
            if role == "obs" and (far := (seen["low"] < part.low - slack) | (seen["high"] > part.high + slack)).any():
                stored_at, allowed = (
                    _between(seen["low"][far], seen["high"][far]),
                    _between(part.low[far], part.high[far]),
                )
                self.notes.append(
                    f"Part of {key} lies {stored_at}, but its space is {allowed}. Check its units and order."
                )
            columns[key] = column.reshape(len(column), *part.shape)
        return columns

    def _given_bounds(self, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        given = [np.array(it, np.float64) for it in self.settings.action_bounds or ()]
        if any(it.size not in (1, math.prod(shape)) for it in given):
            raise SettingError(_BOUNDS, f"must give one number for each bound, or a list of {math.prod(shape)}.")
        low, high = (np.resize(it, shape) for it in given)
        if (low >= high).any():
            raise SettingError(_BOUNDS, "must be [low, high], with each low under its high.")
        return low, high

    def _stored_bounds(self, key: str, part: Part) -> tuple[np.ndarray, np.ndarray] | None:
        """The stored values that stand for the part's bounds, unless they are the same."""
        given, seen, is_finite = self.settings.action_bounds, self._ranges[f"action/{key}"], is_bounded(part).all()
        if given == "env" or not (given or is_finite):
            return None
        if not is_finite:
            raise SettingError(_BOUNDS, f"cannot be scaled to {part.to_gymnasium()}, which has none. Leave it out.")
        low, high = self._given_bounds(part.shape) if given else (part.low, part.high)
        slack, found = _SLACK * (high - low), f"the stored actions lie {_between(seen['low'], seen['high'])}"
        is_outside = (seen["low"] < low - slack).any() or (seen["high"] > high + slack).any()
        if given:
            self.notes += [f"Those beyond {_BOUNDS} are clipped, for {found}."] * int(is_outside)
            return low, high
        declared = self.dataset.spaces and self.dataset.spaces.action.parts.get(key)
        if declared:
            is_open = not (np.allclose(declared.low, low) and np.allclose(declared.high, high))
        else:
            is_open = _units_are_open(seen["low"], seen["high"], part)
        if is_open and self._has_env:
            raise SettingError(
                _BOUNDS,
                f"is needed, since {found}, and the env's {_between(low, high)}. Set it to the stored values at "
                "the env's bounds, such as [-1, 1], or to env if they are in its units and any beyond are clipped.",
            )
        return None

    def _read_masks(self) -> None:
        columns, choices = self.dataset.columns, self.spaces.choices
        if (masks := columns.get(f"obs/{MASK}")) is None:
            self.notes.append("The data has no action masks, so every action counts as legal in it.")
            return
        self.obs[MASK] = masks = masks.reshape(len(masks), -1)
        if masks.shape[1] != sum(choices):
            problem = f"has {masks.shape[1]} values in a row, but there are {sum(choices)} actions."
            raise SettingError(f"data.columns.{MASK}", f"{problem} Name the right columns, or set it to false.")
        parts = {key: part for key, part in self.spaces.action.parts.items() if part.choices}
        for span in spans(len(masks), 64 + masks[0].nbytes):
            places = span.start + np.flatnonzero(columns["before"][span])
            taken = [(self._actions[key][places] - it.low).reshape(-1, it.low.size) for key, it in parts.items()]
            legal = masks[places[:, None] - 1, np.hstack(taken).astype(np.int64) + np.cumsum([0, *choices[:-1]])].all(1)
            if not legal.all():
                row = places[legal.argmin()]
                where = f"step {columns['before'][row]} of episode {self.dataset.first_rows.searchsorted(row):,}"
                remedy = "Store the mask beside the action that it was for, or set this to false."
                raise SettingError(f"data.columns.{MASK}", f"forbids the action taken at {where}. {remedy}")


def widened(inferred: Spaces, env: Spaces) -> Spaces:
    """Spaces that followed from stored values, with the env's action space if those are clearly actions of it."""

    def is_within(own: Part, whole: Part) -> bool:
        if (own.kind, own.shape) != (whole.kind, whole.shape):
            return False
        if own.kind == "box":
            return not _units_are_open(own.low, own.high, whole)
        return not env.masked and bool((whole.low <= own.low).all() and (own.high <= whole.high).all())

    ours, theirs = inferred.action.parts, env.action.parts
    fits = list(ours) == list(theirs) and all(is_within(ours[key], theirs[key]) for key in ours)
    return replace(inferred, action=env.action) if fits else inferred


def _units_are_open(low: np.ndarray, high: np.ndarray, part: Part) -> bool:
    """Whether actions of this range lie beyond the bounds, or all within ±1 where those are wider."""
    slack = _SLACK * (part.high - part.low)
    is_outside = (low < part.low - slack).any() or (high > part.high + slack).any()
    is_narrow = is_bounded(part).all() and max(-low.min(), high.max()) <= 1 < max(-part.low.min(), part.high.max())
    return bool(is_outside or is_narrow)


def _path(key: str, plain: str) -> tuple[str, ...]:
    return () if key == plain else tuple(key.split("/"))


def _between(low: np.ndarray, high: np.ndarray) -> str:
    return f"from {low.min():.4g} to {high.max():.4g}"
