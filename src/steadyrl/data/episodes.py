"""Finds the episodes in rows of steps, and how each one ended. What is held in memory grows only with their number."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from steadyrl.core.errors import SettingError
from steadyrl.core.spaces import MASK
from steadyrl.core.tree import Tree, section
from steadyrl.data.columns import EPISODE, STEP, Steps
from steadyrl.data.formats import CLOSING
from steadyrl.data.settings import DataSettings

_NEARBY = 3  # lengths just under the greatest, which show how often episodes have one by chance
_SAMPLED_STEPS = 100_000  # which show how far the step usually goes on
_JITTER, _GAP = 0.1, 1.5  # in units of that
_LARGEST = float(np.finfo(np.float32).max)
_NONE = np.zeros(0, np.int64)


@dataclass
class Remarks:
    notes: list[str] = field(default_factory=list)  # what was inferred or left out
    # By setting: what only an algorithm that learns from rewards must have settled.
    unsettled: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Episodes:
    """Each field is [episode]."""

    first: np.ndarray  # its first row
    length: np.ndarray  # the steps that were recorded
    transitions: np.ndarray  # one fewer if it was truncated, and nothing shows where its last step led
    terminated: np.ndarray
    final: np.ndarray  # the row that has the observation after its last transition,
    final_is_next: np.ndarray  # as `next_obs` rather than `obs`


class EpisodeFinder:
    """Sets of rows are sorted arrays of their numbers. An episode goes by its last row."""

    def __init__(self, steps: Steps, settings: DataSettings, remarks: Remarks) -> None:
        self._steps, self._arrays, self._settings, self._remarks = steps, steps.arrays, settings, remarks
        self._seen = [key for key in section("obs", steps.arrays) if key != MASK]
        self._has_next = self._check_next_observations()
        self._has_borders = not self._arrays.keys().isdisjoint((EPISODE, STEP, "episode_start"))
        self._interval: float | None = None
        self._sort()
        self._flags = {name: self._rows_of(name) for name in ("terminated", "truncated", "done")}
        self._unobserved = self._where(lambda now: _lacks(now, "obs/"))
        self._closing = np.setdiff1d(self._where(_is_closing), self._unobserved)

    def find(self) -> Episodes:
        last, broken = self._last_rows()
        first = _firsts(last)
        closing = last[np.isin(last, self._closing) & (last > first)]
        terminated = self._terminated(first, last, closing, np.isin(last, broken))

        missing = np.setdiff1d(self._where(lambda now: _lacks(now, ("obs/", "action/", "reward"))), closing)
        self._check_missing(missing)
        self._check_rewards(np.setdiff1d(last, broken), closing)
        terminal = np.setdiff1d(last[terminated], missing)
        first = _firsts(last := np.union1d(last, missing))
        unplayed = np.isin(last, closing) | np.isin(last, missing) | self._arrays[CLOSING][last]
        length, terminated = last + 1 - first - unplayed, np.isin(last, terminal)

        acted, is_closed = first + length - 1, unplayed & ~np.isin(last, self._unobserved)
        is_next = ~is_closed & ~np.isin(acted, self._without_next_observation(last[~unplayed]))
        transitions = length - ~(is_closed | is_next | terminated)
        if lost := np.count_nonzero((transitions < length) & (length > 0)):
            self._note(f"With no final observation, the last step is left out of {lost:,} of the truncated episodes.")
        fields = first, length, transitions, terminated, np.where(is_closed, last, acted), is_next
        if not (kept := transitions > 0).any():
            problem = "holds no whole transition: no step has an action, and an observation before and after it."
            raise SettingError("data.path", f"{problem} Check data.columns.")
        return Episodes(*(it[kept] for it in fields))

    def _where(self, test: Callable[..., np.ndarray], *, pairs: bool = False) -> np.ndarray:
        """The rows for which the test holds. With `pairs`, it also gets the rows that follow them."""
        found, stop = [_NONE], self._steps.count - pairs
        for span in self._steps.spans():
            shifted = (slice(span.start + shift, min(span.stop, stop) + shift) for shift in range(1 + pairs))
            chunks = [{role: it[rows] for role, it in self._arrays.items()} for rows in shifted]
            found.append(span.start + np.flatnonzero(test(*chunks)))
        return np.concatenate(found)

    def _rows_of(self, flag: str) -> np.ndarray:
        return self._where(lambda now: now[flag]) if flag in self._arrays else _NONE

    def _where_next(self, role: str, test: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """The rows from which this column goes on by an amount that passes the test."""
        if role not in self._arrays:
            return _NONE
        return self._where(lambda now, after: test(after[role] - now[role]), pairs=True)

    def _note(self, note: str) -> None:
        self._remarks.notes.append(note)

    def _check_next_observations(self) -> bool:
        following = section("next_obs", self._arrays)
        for key in self._seen if following else ():
            if key not in following or following[key].shape != self._arrays[f"obs/{key}"].shape:
                problem = f"must have the keys and shapes of the observation, but differs in {key}."
                raise SettingError("data.columns.next_obs", f"{problem} Name its columns, or set it to false.")
        return bool(following)

    def _sort(self) -> None:
        """Brings each episode's rows together and in order. Only this takes memory for every row."""
        if EPISODE not in self._arrays:
            self._check_order()
            return
        steps, episode, step = self._steps, self._arrays[EPISODE], self._arrays.get(STEP)
        if len(self._where_next(EPISODE, lambda by: by < 0)):
            steps.sort(np.argsort(episode, kind="stable"))
        same = np.setdiff1d(self._where_next(STEP, lambda by: ~(by > 0)), self._where_next(EPISODE, lambda by: by != 0))
        if step is not None and len(same):
            episode, step = self._arrays[EPISODE], self._arrays[STEP]
            order = np.lexsort((step, episode))
            if (np.diff(episode[order]).astype(bool) | (np.diff(step[order]) > 0)).all():
                steps.sort(order)
            elif len(twice := same[~(step[same + 1] < step[same])]):  # else an id was used again, from step 0
                problem = f"does not tell the rows apart: the step of {steps.place(twice[0] + 1)} is empty or repeated."
                raise SettingError("data.columns.episode", f"{problem} Remove duplicates, or add a column to the id.")
        if steps.order is not None and step is None and not self._has_next and self._settings.episode_ids == "auto":
            rows = np.flatnonzero((np.diff(steps.order) != 1) & (np.diff(self._arrays[EPISODE]) == 0))
            if len(rows := rows[steps.file_of(rows) != steps.file_of(rows + 1)]):
                problem = f"is needed, since the id in {steps.place(rows[0] + 1)} is also in an earlier file."
                remedy = "Set it to global if that is one episode, or to per_file if each file counts its own."
                raise SettingError("data.episode_ids", f"{problem} {remedy}")
            self._note("Rows that lie apart but share an id are one episode. If ids recur, set data.columns.step.")

    def _check_order(self) -> None:
        """With no ids and no next observations, each row must be followed by its own episode's next."""
        if STEP not in self._arrays or self._has_next:
            return
        step = self._arrays[STEP]
        twice = self._where_next(STEP, lambda by: by == 0)
        if len(twice := twice[step[twice] > step.min()]):
            problem = f"{self._steps.place(twice[0] + 1)} repeats the step before it"
        elif len(self._where_next(STEP, lambda by: by < 0)) > 2 * len(step) / 3:
            problem = "the steps run backwards"
        else:
            return
        remedy = "Name a column of ids, or store each episode's rows together, once and in order."
        raise SettingError("data.columns.episode", f"is needed, since {problem}. {remedy}")

    def _usual_interval(self, last: np.ndarray) -> float | None:
        """How far the step column usually goes on. Irregular times have none, and show no lost row."""
        by = np.diff(self._arrays[STEP][:_SAMPLED_STEPS]) if STEP in self._arrays else _NONE
        by = np.delete(by, last[last < len(by)])
        if not len(by := by[by > 0]):
            return None
        usual = float(np.quantile(by, 0.5, method="lower"))
        return usual if np.isclose(by, usual, _JITTER, 0).mean() >= 0.5 else None

    def _last_rows(self) -> tuple[np.ndarray, np.ndarray]:
        """Each episode's last row, and those among them at which it only broke off, because rows are lacking."""
        count, flagged = self._steps.count, np.concatenate(list(self._flags.values()))
        starts = self._rows_of("episode_start")
        marks = (self._where_next(EPISODE, lambda by: by != 0), self._where_next(STEP, lambda by: by <= 0))
        borders = np.concatenate([*marks, starts[starts > 0] - 1, self._rows_of(CLOSING), [count - 1]])
        is_marked = self._has_borders or self._has_next or len(flagged) or self._arrays[CLOSING][-1]
        if not is_marked or self._settings.episode_ids == "per_file":
            borders = np.append(borders, [start - 1 for start in self._steps.starts if start]).astype(np.int64)
        # A flag may stand before the row that has only the final observation.
        last = np.union1d(borders, flagged + (np.isin(flagged + 1, self._closing) & ~np.isin(flagged, borders)))

        self._interval = interval = self._usual_interval(last)
        gaps = self._where_next(STEP, lambda by: by > _GAP * interval) if interval else _NONE
        if self._has_next:
            gaps = np.union1d(gaps, self._where(self._differ, pairs=True))
        if len(gaps := np.setdiff1d(gaps, last)):
            where = f"in {len(gaps):,} of the steps, first after {self._steps.place(gaps[0])}"
            self._note(f"The next row does not go on from the last {where}. An episode is truncated at each.")
        last = np.union1d(last, gaps)

        limit, first = self._settings.time_limit, _firsts(last)
        if isinstance(limit, int):
            length = last + 1 - first - np.isin(last, self._closing)
            if length.max() > limit and self._has_borders:
                raise SettingError("data.time_limit", f"is {limit:,}, but an episode has {length.max():,} steps.")
            long = zip(first[length > limit], length[length > limit])
            last = np.union1d(last, np.concatenate([_NONE, *(at + np.arange(limit, n, limit) - 1 for at, n in long)]))
        elif not is_marked and self._settings.ends == "auto":
            self._remarks.unsettled["data.columns.episode"] = (
                "is needed, since nothing in the data shows where an episode ends. Name a column of ids or of flags, "
                "or set data.time_limit to the length of all episodes, or data.ends if each file is one episode."
            )
        elif not (self._has_borders or self._has_next or "truncated" in self._arrays or "done" in self._arrays):
            self._note("Only terminations part the episodes. If they also have a time limit, set data.time_limit.")
        return last, gaps

    def _differ(self, now: Tree, after: Tree) -> np.ndarray:
        """Whether `next_obs` is not the next row's `obs`, beyond the rounding of a text file."""
        pairs = ((now[f"next_obs/{key}"], after[f"obs/{key}"]) for key in self._seen)
        return np.any([_any(~np.isclose(a, b, 1e-4, 1e-5) & np.isfinite(a) & np.isfinite(b)) for a, b in pairs], 0)

    def _terminated(self, first: np.ndarray, last: np.ndarray, closing: np.ndarray, broken: np.ndarray) -> np.ndarray:
        settings, acted = self._settings, last - np.isin(last, closing)
        terminated, truncated, done = (np.isin(last, it) | np.isin(acted, it) for it in self._flags.values())
        if truncated.sum() > 1 and terminated[truncated].all():  # the one flag was set at every end
            terminated &= ~truncated
        if "terminated" not in self._arrays:
            terminated = done & ~truncated & (settings.ends != "truncated")
        has_flags = "terminated" in self._arrays or "done" in self._arrays or self._steps.spaces is not None
        tells_limits = truncated.any() or (done & ~terminated).any() or self._steps.spaces is not None  # as Minari does

        elapsed = acted + 1 - first
        if STEP in self._arrays:  # it also counts the steps before a gap
            began, ended = self._arrays[STEP][first], self._arrays[STEP][acted]
            if np.array_equal(ended - began, acted - first) and np.median(began) == began.min() <= 1:
                elapsed = (ended + 1 - began.min()).astype(np.int64)
        limit = settings.time_limit
        if limit == "auto":
            limit = None if tells_limits else _common_limit(elapsed)
        at_limit = elapsed == limit
        if limit and self._interval:  # what follows a gap may have reached the limit too
            step, places = self._arrays[STEP], np.arange(len(first))
            start = first[np.maximum.accumulate(np.where(np.append(False, broken[:-1]), 0, places))]
            at_limit |= (start < first) & (np.rint((step[acted] - step[start]) / self._interval) + 1 >= limit)
        if has_flags:
            if settings.time_limit == "auto" and (count := np.count_nonzero(terminated & at_limit)):
                self._note(
                    f"{count:,} episodes are flagged as ended at step {limit:,}, and none is longer, so that is read "
                    "as a time limit. If they did terminate, set data.time_limit: null."
                )
            unflagged = ~(terminated | truncated | done | broken)
            return (terminated | (unflagged & (settings.ends == "terminated"))) & ~at_limit

        unexplained = ~(at_limit | truncated | broken)
        if settings.ends == "truncated":
            return np.zeros_like(unexplained)
        if settings.ends == "auto" and (limit or tells_limits):
            unexplained &= ~self._at_the_end(last)
            others = f" Shorter ones ({unexplained.sum():,}) terminate; if not, set data.ends: truncated."
            told = (
                f"There are no end flags. {at_limit.sum():,} episodes stop at step {limit}, which is read as a limit."
            )
            self._note(told * bool(limit) + others * bool(unexplained.any()) or "No episode terminates.")
        elif settings.ends == "auto":
            self._remarks.unsettled["data.ends"] = (
                "is needed, since no flag says how episodes ended, and no time limit shows in their lengths. "
                "Set it to terminated if nothing more could be earned, or to truncated if they were cut short."
            )
        return unexplained

    def _at_the_end(self, last: np.ndarray) -> np.ndarray:
        """The episodes that the files end with, one for each env. The recording may have stopped there."""
        rows = last if self._steps.order is None else self._steps.order[last]
        return rows == self._steps.count - len(rows) + rows.argsort().argsort()

    def _check_missing(self, rows: np.ndarray) -> None:
        if not len(rows):
            return
        row = {role: array[rows[:1]] for role, array in self._arrays.items()}
        role = next(role for role in row if role.startswith(("obs/", "action/", "reward")) and _lacks(row, role)[0])
        names, component = self._steps.names[role], int(np.isfinite(row[role]).argmin())
        name = names[component] if len(names) == row[role].size else names[0]
        what = f"values are missing in {len(rows):,} of the steps, first {name} in {self._steps.place(rows[0])}"
        if self._settings.missing == "refuse":
            raise SettingError("data.missing", f"is refuse, and {what}. Fill them in, or set it to drop.")
        self._note(f"Some {what}. Those are left out, and their episodes are truncated there.")

    def _check_rewards(self, last: np.ndarray, closing: np.ndarray) -> None:
        """A reward beside an observation that was never acted on belongs to the row before, as in dm_env."""
        if len(last) < 2 or "reward" not in self._arrays or not len(others := np.setdiff1d(last, closing)):
            return
        is_paid = np.nan_to_num(self._arrays["reward"][others]) != 0
        if is_paid.any() and np.isin(last, self._where(lambda now: _lacks(now, "action/"))).all():
            self._remarks.unsettled["data.columns.reward"] = (
                "seems to be what the row before earned, since episodes end with a reward in a row without an action. "
                "Move each reward up a row, beside the action that earned it."
            )

    def _without_next_observation(self, last: np.ndarray) -> np.ndarray:
        """Those of the episodes' last steps whose `next_obs` is lacking, or was taken after the reset."""
        if not self._has_next:
            return np.union1d(last, self._unobserved - 1)
        lacking = self._where(lambda now: _lacks(now, "next_obs/"))
        ended = np.intersect1d(last[last < self._steps.count - 1], np.concatenate(list(self._flags.values())))
        if (
            len(ended) > 1
            and np.isin(ended, self._where(lambda *it: ~self._differ(*it) & _is_flagged(it[0]), pairs=True)).all()
        ):
            self._note("At the end of an episode, next_obs is the first observation of the next one, and is not used.")
            return np.union1d(lacking, np.concatenate(list(self._flags.values())))
        return lacking


def _is_flagged(now: Tree) -> np.ndarray:
    """Whether a flag ends the episode."""
    return _any(np.column_stack([now[name] for name in ("terminated", "truncated", "done") if name in now]))


def _any(values: np.ndarray) -> np.ndarray:
    return np.asarray(values.any(tuple(range(1, values.ndim))))


def _lacks(chunk: Tree, roles: str | tuple[str, ...]) -> np.ndarray:
    """By row, whether one of the arrays whose names start so has no value that is finite as a float32."""
    floats = (it for role, it in chunk.items() if role.startswith(roles) and it.dtype.kind == "f")
    own = [_any(~(np.abs(it) <= _LARGEST)) for it in floats]
    return np.any([np.zeros(len(chunk[CLOSING]), bool), *own], 0)


def _is_closing(now: Tree) -> np.ndarray:
    """Whether a row has only an observation. It closes an episode if it is the last."""
    has_action = np.any([_any(np.isfinite(it)) for it in section("action", now).values()], 0)
    return now[CLOSING] | ~(has_action | (np.nan_to_num(now.get("reward", 0)) != 0))


def _firsts(last: np.ndarray) -> np.ndarray:
    return np.append(0, last[:-1] + 1)


def _common_limit(lengths: np.ndarray) -> int | None:
    """The greatest length, if far more episodes have it than have those just under it."""
    longest = int(lengths.max())
    count = int((lengths == longest).sum())
    nearby = int((lengths >= longest - _NEARBY).sum()) - count
    return longest if longest > 1 and count >= max(2, nearby + 1) else None
