"""Self-play: the policies meet their latest selves and a pool of their past ones, in every seat.

The pool lives here. However large it is, the workers hold only two past opponents, as a double buffer. New episodes
meet one; the other gets a new snapshot once its last episode has ended, and then they change places. So an opponent
never changes in mid-game, and acting and compiling cost what two opponents cost.
"""

from collections.abc import Collection as Names
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction

from steadyrl.collect.actors import ActorSpec, NetworkActorSpec, PolicyAssignment
from steadyrl.collect.episode_stats import OUTCOMES, EpisodeStats, outcomes
from steadyrl.core.envs import Agent
from steadyrl.core.errors import SettingError
from steadyrl.core.experience import CollectRequest, CollectResult, Episode
from steadyrl.core.streams import derive_seed
from steadyrl.core.tree import State, Tree
from steadyrl.hooks.settings import SelfPlaySettings
from steadyrl.loop import Hook, Row, Run

_OPPONENTS = 0, 1
_ELO_STEP, _ELO_SCALE = 8.0, 400.0
_SCORES = dict(zip(OUTCOMES, (1.0, 0.5, 0.0)))
_PRESENT, _PAST = "present", "past"


@dataclass
class _Snapshot:
    steps: int
    rating: float  # of the present policies when it was taken
    weights: dict[str, Tree] = field(repr=False)


def past_actor_specs(
    actor_specs: Mapping[str, ActorSpec], usual: PolicyAssignment, teams: list[list[Agent]]
) -> dict[str, ActorSpec]:
    """The past players. Refuses an assignment in which policies have nobody to meet."""
    policies = {name: spec for name, spec in actor_specs.items() if isinstance(spec, NetworkActorSpec)}
    _learning_teams(usual, teams, policies)
    return {past: replace(spec, learns=False) for name, spec in policies.items() for past in _past_players(name)}


class SelfPlay(Hook):
    key = "SelfPlay"

    def __init__(self, settings: SelfPlaySettings, run: Run, teams: list[list[Agent]], seed: int) -> None:
        self._settings, self._seed = settings, seed
        self._teams = {"+".join(team): team for team in teams}
        self._assignments = [
            _assignments(run.assignment, teams, run.learners, settings.latest, opponent) for opponent in _OPPONENTS
        ]
        self._opponent_of = {
            past: opponent for name in run.learners for opponent, past in enumerate(_past_players(name))
        }
        self._pool: list[_Snapshot] = []
        self._opponents: list[_Snapshot] = []
        self._current = 0  # the opponent that new episodes meet
        self._closed_at = 0  # the step from which the other has had no new episode
        self._moved_on: set[int] = set()  # the envs that have ended an episode since
        self._rating = 0.0
        window = run.loop_settings.episode_window
        self._against_past, self._by_team = EpisodeStats(window), EpisodeStats(window)

    def on_request(self, run: Run, request: CollectRequest) -> None:
        if not self._pool:
            self._take_snapshot(run)
            self._opponents = self._pool * len(_OPPONENTS)
        if self._moved_on.issuperset(range(run.loop_settings.num_envs)):
            self._current, self._closed_at, self._moved_on = 1 - self._current, request.steps.start, set()
            draw = derive_seed(self._seed, "opponent", request.steps.start)
            self._opponents[self._current] = self._pool[draw % len(self._pool)]
        request.assignments = self._assignments[self._current]
        for name in run.learners:
            for past, snapshot in zip(_past_players(name), self._opponents):
                request.weights[past], request.live[past] = snapshot.weights[name], request.live[name]

    def on_result(self, run: Run, result: CollectResult) -> None:
        self._moved_on |= {episode.env for episode in result.episodes if episode.step >= self._closed_at}
        for episode in result.episodes:
            self._score(episode)
        team_of = {agent: name for name, team in self._teams.items() for agent in team}
        self._by_team.add(episode._replace(players=team_of) for episode in result.episodes)
        if run.reached(self._settings.every):
            self._take_snapshot(run)

    def on_measure(self, run: Run, row: Row) -> None:
        """Limits read these too, so rates wait for a full window."""
        against_past = self._against_past.measure(_PRESENT, full_only=True)
        row["self_play"] = {
            "rating": self._rating if self._settings.latest < 1 else None,
            **{f"{outcome}_rate": against_past.get(f"{outcome}_rate") for outcome in OUTCOMES},
            "seat_win_rates": {it: self._by_team.measure(it, full_only=True).get("win_rate") for it in self._teams},
            "snapshots": len(self._pool),
        }

    def state(self) -> State:
        return {
            "pool": [vars(snapshot) for snapshot in self._pool],
            "benches": [vars(snapshot) for snapshot in self._opponents],
            "open": self._current,
            "closed_at": self._closed_at,
            "moved_on": sorted(self._moved_on),
            "rating": self._rating,
            "tallies": [self._against_past.state(), self._by_team.state()],
        }

    def restore(self, state: State) -> None:
        self._pool = [_Snapshot(**it) for it in state["pool"][-self._settings.pool :]]
        self._opponents = [_Snapshot(**it) for it in state["benches"]]
        self._current, self._closed_at, self._moved_on = state["open"], state["closed_at"], set(state["moved_on"])
        self._rating = state["rating"]
        for episode_stats, own in zip((self._against_past, self._by_team), state["tallies"]):
            episode_stats.restore(own)

    def _take_snapshot(self, run: Run) -> None:
        weights = {name: learner.weights.snapshot() for name, learner in run.learners.items()}
        self._pool = [*self._pool, _Snapshot(run.steps, self._rating, weights)][-self._settings.pool :]

    def _score(self, episode: Episode) -> None:
        """Elo's update, against a snapshot whose own rating stays fixed."""
        sides = {agent: _PAST if name in self._opponent_of else _PRESENT for agent, name in episode.players.items()}
        match = episode._replace(players=sides)
        if outcome := outcomes(match).get(_PRESENT):
            opponent = next(self._opponent_of[name] for name in episode.players.values() if name in self._opponent_of)
            expected = 1 / (1 + 10 ** ((self._opponents[opponent].rating - self._rating) / _ELO_SCALE))
            self._rating += _ELO_STEP * (_SCORES[outcome] - expected)
            self._against_past.add([match])


def _learning_teams(usual: PolicyAssignment, teams: Iterable[list[Agent]], policies: Names[str]) -> list[list[Agent]]:
    found = [team for team in teams if any(usual[agent] in policies for agent in team)]
    if len(found) < 2:
        raise SettingError("self_play", "needs two or more agents, or teams, that are played by policies. Remove it.")
    return found


def _assignments(
    usual: PolicyAssignment, teams: list[list[Agent]], policies: Names[str], latest: float, opponent: int
) -> list[PolicyAssignment]:
    """Each episode draws one, so each is listed as often as its share asks."""
    past = {agent: _past_players(name)[opponent] if name in policies else name for agent, name in usual.items()}
    against_past = [past | {agent: usual[agent] for agent in team} for team in _learning_teams(usual, teams, policies)]
    share = Fraction(latest).limit_denominator(100)
    return [usual] * (share.numerator * len(against_past)) + against_past * (share.denominator - share.numerator)


def _past_players(policy: str) -> list[str]:
    """One for each opponent."""
    return [f"{policy} (past {opponent})" for opponent in _OPPONENTS]
