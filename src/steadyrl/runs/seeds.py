"""A folder of seeds: an ordinary run for each, as `seed-N`, and `seeds.json`, which has what the runs cannot say."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from steadyrl.core.errors import InputError
from steadyrl.runs.files import explaining_disk_errors, refuse_newer, write_atomically

FORMAT_VERSION = 1
MOST_SEEDS = 1000
_MARKER = "seeds.json"


@dataclass
class SeedsFolder:
    path: Path
    seeds: list[int] = field(default_factory=list)
    """Also those that have not begun."""
    pending: dict[int, dict[str, Any]] = field(default_factory=dict)
    """A resume's overrides, for each seed that has not yet had its turn to take them."""
    failures: dict[int, dict[str, Any]] = field(default_factory=dict)
    """The `reason` of each, since a seed that crashes or cannot start records none itself."""
    changes: list[Any] = field(default_factory=list)
    """The mid-run changes that all were given, which a seed that begins later makes at the same steps."""

    @staticmethod
    def holds_seeds(path: Path) -> bool:
        """Runs with such names are one too, whoever made them."""
        return (path / _MARKER).is_file() or bool(_seeds_in(path))

    @classmethod
    def read(cls, path: Path) -> Self:
        folder, marker = cls(path), path / _MARKER
        if folder.is_written:
            try:
                stored = json.loads(marker.read_bytes())
                version, folder.seeds = int(stored["format_version"]), [int(seed) for seed in stored["seeds"]]
                folder.changes = list(stored.get("changes", []))
                for name in ("pending", "failures"):
                    setattr(folder, name, {int(seed): dict(it) for seed, it in stored.get(name, {}).items()})
            except (ValueError, KeyError, TypeError, AttributeError):
                raise InputError(f"{marker} is damaged. Delete it: the seeds that have begun are kept.") from None
            refuse_newer(marker, version, FORMAT_VERSION)
        folder.seeds = sorted({*folder.seeds, *_seeds_in(path)})
        return folder

    @property
    def is_written(self) -> bool:
        return (self.path / _MARKER).is_file()

    def write(self) -> None:
        stored = {"seeds": self.seeds, "pending": self.pending, "failures": self.failures, "changes": self.changes}
        with explaining_disk_errors(self.path / _MARKER):
            write_atomically(self.path / _MARKER, json.dumps({"format_version": FORMAT_VERSION, **stored}) + "\n")

    def path_of(self, seed: int) -> Path:
        return self.path / f"seed-{seed}"

    def note_failure(self, seed: int, reason: str) -> None:
        self.failures[seed] = {"reason": reason, "summary": self._summary(seed)}

    def has_failed(self, seed: int) -> bool:
        """Unless it has since been resumed on its own."""
        return seed in self.failures and self.failures[seed].get("summary") == self._summary(seed)

    def _summary(self, seed: int) -> str | None:
        path = self.path_of(seed) / "summary.json"
        return path.read_text("utf-8", "replace") if path.is_file() else None


def read_seeds(text: str) -> list[int]:
    """A list as it is typed: 1,2,3 or 1-5."""
    seeds: list[int] = []
    for word in re.split(r"[,\s]+", text.strip(", ")):
        match = re.fullmatch(r"([0-9]{1,18})(?:-([0-9]{1,18}))?", word)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else ()
        if not 0 < len(span) <= MOST_SEEDS:
            raise InputError(f"--seeds has {word!r}. Give up to {MOST_SEEDS:,} whole numbers, as in 1,2,3 or 1-5.")
        seeds += span
    return list(dict.fromkeys(seeds))


def _seeds_in(path: Path) -> list[int]:
    names = (re.fullmatch(r"seed-(0|[1-9][0-9]*)", it.parent.name) for it in path.glob("seed-*/run.json"))
    return [int(name[1]) for name in names if name]
