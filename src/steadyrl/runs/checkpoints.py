"""A run's checkpoints: a saved state for each step, and the segments that they share."""

import re
import shutil
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from steadyrl.core.errors import Damaged, InputError
from steadyrl.core.tree import Segment
from steadyrl.runs.codec import decode, stored_segments
from steadyrl.runs.files import explaining_disk_errors
from steadyrl.runs.migrations import upgraded_checkpoint, upgraded_fetch
from steadyrl.runs.state import load_state, read_tree, save_state

_TIMED = "timed"


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = Path(folder)
        self._segments = self.folder / "segments"
        # Where each segment of this history is stored. A name may recur with other content after a resume from
        # an older checkpoint, so places are unique, and only those that this object saved or loaded are trusted.
        self._places: dict[str, str] = {}

    def steps(self) -> list[int]:
        """Oldest first."""
        matches = (re.fullmatch(r"step-(\d{12,})", path.name) for path in self.folder.glob("step-*"))
        return sorted(int(match[1]) for match in matches if match)

    def save(self, steps: int, state: Any, keep: int, *, timed: bool = False) -> None:
        """Saves, and then deletes all but the newest `keep`, but never the one just saved.

        A `timed` one does not count, so that the clock decides nothing about the others. It stays while it is one of
        the newest two.
        """
        with explaining_disk_errors(self._path(steps)):
            try:
                mark = self._path(steps) / _TIMED
                timed &= mark.exists() or not self._path(steps).exists()
                save_state(self._path(steps), state, self._store)
                mark.touch() if timed else mark.unlink(missing_ok=True)
                every = self.steps()
                counted = [it for it in every if not (self._path(it) / _TIMED).exists()]
                for old in set(every) - {steps, *counted[-keep:], *every[-min(keep, 2) :]}:
                    self._delete(self._path(old))
            finally:
                self._sweep()

    def load(self, steps: int) -> Any:
        if steps not in self.steps():
            kept = ", ".join(map(str, self.steps())) or "none"
            raise InputError(f"{self.folder} has no checkpoint at step {steps}. It has: {kept}.")
        places: dict[str, str] = {}

        def fetch(name: str, place: str) -> Segment:
            places[name] = place
            return Segment(name, lambda: self._read_segment(name, place))

        state = load_state(self._path(steps), upgraded_fetch(fetch))
        self._places = places
        return upgraded_checkpoint(state) if isinstance(state, dict) else state

    def peek(self, *path: str) -> Any:
        """A part of the newest state that holds no arrays, or None."""
        with suppress(Damaged, LookupError):
            tree = read_tree(self._path(self.steps()[-1]))
            for key in path:
                tree = tree["dict"][key]
            return decode(tree, {}, None)
        return None

    def latest(self) -> tuple[int, Any, list[str]]:
        """The newest whole checkpoint's step and state, and what is wrong with each newer one."""
        problems: list[str] = []
        for steps in reversed(self.steps()):
            try:
                return steps, self.load(steps), problems
            except Damaged as error:
                problems.append(str(error))
        cause = f"no usable checkpoint. {' '.join(problems)}" if problems else "no checkpoint yet."
        raise InputError(f"{self.folder} has {cause} Train again from the run's config.yaml, with another --out.")

    def discard_after(self, steps: int) -> None:
        """Renames later checkpoints to `discarded-...`, so that they neither shadow nor outlive new saves."""
        with explaining_disk_errors(self.folder):
            for later in self.steps():
                if later > steps:
                    path = self._path(later)
                    aside = path.with_name(f"discarded-{path.name}")
                    shutil.rmtree(aside, ignore_errors=True)
                    path.rename(aside)

    def _path(self, steps: int) -> Path:
        return self.folder / f"step-{steps:012d}"

    def _store(self, segment: Segment) -> str:
        place = self._places.get(segment.name)
        if place is None or not (self._segments / place).is_dir():
            place = uuid.uuid4().hex
            save_state(self._segments / place, segment.read())
            self._places[segment.name] = place
        return place

    def _read_segment(self, name: str, place: str) -> dict[str, np.ndarray]:
        try:
            return load_state(self._segments / place)
        except Damaged:
            if self._places.get(name) == place:
                del self._places[name]
            raise

    def _delete(self, path: Path) -> None:
        """Out of sight first, so that a kill leaves no half of a checkpoint."""
        shutil.rmtree(path.rename(path.with_name(f".{uuid.uuid4().hex}.partial")), ignore_errors=True)

    def _sweep(self) -> None:
        """Removes what a failed or killed save left, and the segments that no checkpoint holds."""
        used: set[str] = set()
        for steps in self.steps():
            with suppress(Damaged):
                used |= stored_segments(read_tree(self._path(steps)))
        unused = [path for path in self._segments.glob("*") if path.name not in used]
        for path in [*unused, *self.folder.glob(".*.partial")]:
            shutil.rmtree(path, ignore_errors=True)
        self._places = {name: place for name, place in self._places.items() if place in used}
