"""What a comparison found, as plain data, and the file that keeps one on each line."""

import json
import statistics
from dataclasses import asdict, dataclass
from pathlib import Path


@dataclass(frozen=True)
class Timed:
    """A side at its best thread and worker count. None is a count that the library hides."""

    rates: list[float]
    """Env steps a second, by round."""
    threads: int
    workers: int
    parameters: int | None
    updates_a_step: float | None

    @property
    def rate(self) -> float:
        return statistics.median(self.rates)


@dataclass(frozen=True)
class Comparison:
    """The sides that took turns at one work. One that failed is None."""

    work: str
    machine: str
    cores: int
    limit: dict
    """For one step on one core. limits.py says how it is measured."""
    ours: dict[str, Timed | None]
    """By variant."""
    peers: dict[str, Timed | None]

    @property
    def is_complete(self) -> bool:
        return all([*self.ours.values(), *self.peers.values()])

    @property
    def pairs(self) -> set[tuple[str, str | None]]:
        """Each variant that ran with each peer that did, and with None."""
        peers = [None, *(name for name, it in self.peers.items() if it)]
        return {(variant, peer) for variant, it in self.ours.items() if it for peer in peers}


def append(path: Path, comparison: Comparison) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        print(json.dumps(asdict(comparison)), file=file)


def read(path: Path) -> list[Comparison]:
    def timed(sides: dict) -> dict[str, Timed | None]:
        return {name: it and Timed(**it) for name, it in sides.items()}

    lines = map(json.loads, path.read_text().splitlines() if path.exists() else [])
    return [Comparison(**it | {"ours": timed(it["ours"]), "peers": timed(it["peers"])}) for it in lines]
