"""A slow collection is made in pieces, between which the run can be saved. Where they end changes no result."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from steadyrl.collect.collector import Share
from steadyrl.collect.merge import join_rows, splice_rows
from steadyrl.core.experience import Episode
from steadyrl.core.tree import State, Tree
from steadyrl.core.values import from_stored, to_stored

PIECE_SECONDS = 60.0
_GROWTH = 16  # from one piece to the next, since a few steps may not show how slow the env is
_PIECES_HELD = 64
_EPISODE_KEYS = ("step", "env", "number", "length", "returns", "players", "metrics", "requests", "successes")


class PieceSizer:
    """Goes by how long the latest piece took."""

    def __init__(self) -> None:
        self._most_steps = 0

    def measure(self, steps: int, seconds: float) -> None:
        self._most_steps = max(
            1, int(min(_GROWTH * max(steps, self._most_steps), steps * PIECE_SECONDS / (seconds or 1e-9)))
        )

    def first_of(self, steps: range, num_envs: int, *, whole_ticks: bool) -> range:
        most = self._most_steps or num_envs
        if len(steps) <= most:
            return steps
        stop = steps.start + most
        if whole_ticks or most >= num_envs:
            stop = max(stop // num_envs, steps.start // num_envs + 1) * num_envs
        return range(steps.start, min(stop, steps.stop))


@dataclass
class Collected:
    """The finished pieces of the oldest order."""

    steps: int = 0
    rows: list[dict[str, Tree]] = field(default_factory=list)  # of each piece, by player
    episodes: list[Episode] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)
    habits: dict[str, str] = field(default_factory=dict)

    def add(self, steps: range, shares: Sequence[Share]) -> dict[str, float]:
        """Returns the seconds that the slowest worker spent on it."""
        if len(self.rows) >= _PIECES_HELD:
            self.rows = [self.all_rows()]
        self.steps += len(steps)
        self.rows.append(join_rows([share.rows for share in shares]))
        self.episodes += sorted((episode for share in shares for episode in share.episodes), key=lambda it: it.step)
        seconds = max((share.seconds for share in shares), key=lambda spent: sum(spent.values()))
        self.seconds = {key: spent + self.seconds.get(key, 0.0) for key, spent in seconds.items()}
        self.habits |= shares[0].habits
        return seconds

    def all_rows(self) -> dict[str, Tree]:
        return self.rows[0] if len(self.rows) == 1 else splice_rows(self.rows)

    def state(self) -> State:
        episodes = [dict(zip(_EPISODE_KEYS, it, strict=True)) for it in self.episodes]
        for episode in episodes:
            episode["requests"] = to_stored(episode["requests"], mid_run=True)
        done = {"steps": self.steps, "rows": [self.all_rows()], "episodes": episodes}
        return done | {"seconds": self.seconds, "habits": self.habits}

    @classmethod
    def from_state(cls, state: State) -> "Collected":
        episodes = [Episode(*(it[key] for key in _EPISODE_KEYS)) for it in state["episodes"]]
        episodes = [it._replace(requests=from_stored(it.requests)) for it in episodes]
        return cls(state["steps"], state["rows"], episodes, state["seconds"], state["habits"])
