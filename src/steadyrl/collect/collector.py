"""What a worker holds. A collection is a function of an order and the bookmarks; the collector is only a cache."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from steadyrl.collect.bookmarks import Bookmarks, Progress
from steadyrl.collect.episode_callbacks import EpisodeCallbacks
from steadyrl.collect.lineups import choose_lineup
from steadyrl.collect.noise import ActionNoise
from steadyrl.collect.players import Player, Role
from steadyrl.collect.seat import AgentView, Seat
from steadyrl.collect.stage import Stage, StageSpec
from steadyrl.core.envs import TERMINATED, TRUNCATED, Agent, numbers_in
from steadyrl.core.experience import Episode, Order
from steadyrl.core.spaces import Spaces
from steadyrl.core.tree import Tree, concatenate, under
from steadyrl.envs.habits import Habits
from steadyrl.nets.program import torch_threads


@dataclass(frozen=True)
class EnvFacts:
    agents: dict[Agent, Spaces]
    configurable: bool
    vector_size: int | None  # of an env that is a vector
    resets_singly: bool
    settable: list[str] | None
    wrappers: tuple[str, ...]


@dataclass
class Share:
    """One worker's part of a collection."""

    rows: dict[str, Tree]  # by player
    episodes: list[Episode]
    progress: Progress
    seconds: dict[str, float]
    why_eager: str | None
    events: list[dict[str, Any]]
    habits: dict[str, str]


class Collector:
    def __init__(self, spec: StageSpec, envs: range) -> None:
        with torch_threads(1):
            self._stage = Stage(spec, envs)
        self._spec, self._envs = spec, envs = self._stage.spec, self._stage.numbers
        turns, count = self._stage.turns, len(envs)
        self._agents = {
            agent: AgentView(turn, np.array(envs) * len(turns) + index, self._stage.actions[agent], np.zeros(count))
            for index, (agent, turn) in enumerate(turns.items())
        }
        self._returns = np.zeros((count, len(turns)))
        self._took_part = np.zeros((count, len(turns)), bool)
        self._seated = np.zeros(count, bool)
        self._busy = np.array(envs) < (spec.episodes or spec.num_envs)  # false once an env has played its last episode
        self._lost = np.zeros(count, np.int8)  # episodes to pass over, from this one, when the next collection begins
        self._players: dict[str, Player] = {}
        self._seats: dict[tuple[Agent, str], Seat] = {}
        self._episodes: list[Episode] = []
        self._callbacks = EpisodeCallbacks(spec.callbacks)
        self._habits = Habits(self._stage.envs)

    def facts(self) -> EnvFacts:
        spaces = {agent: turn.spaces for agent, turn in self._stage.turns.items()}
        envs = self._stage.envs
        vector_size = envs.count if envs.lockstep else None
        return EnvFacts(spaces, envs.configurable, vector_size, envs.resets_singly, envs.settable, envs.wrappers)

    def cast(self, roles: Mapping[str, Role]) -> None:
        for name, role in roles.items():
            for agent, player in role.players(self._spec.num_envs, self._stage.envs.device).items():
                self._players[name] = player  # one with weights is the same for all its agents
                noise = ActionNoise(player.noise, self._spec.seed, agent, self._envs, self._spec.num_envs)
                self._seats[agent, name] = Seat(player, self._agents[agent], self._envs, noise, keeps_rows=role.learns)
        self._arrays = self._stage.arrays() | {"returns": self._returns, "took_part": self._took_part}
        self._arrays |= {"seated": self._seated, "busy": self._busy, "lost": self._lost}
        for index, view in enumerate(self._agents.values()):
            self._arrays[f"earned/{index}"] = view.earned
        for (agent, name), seat in self._seats.items():
            self._arrays |= under(f"seat/{agent}/{name}", seat.arrays())

    def restart(self, episode: int, env_settings: dict[str, Any]) -> Progress:
        """Starts this episode in every env."""
        everything = np.arange(len(self._envs))
        self._stage.episode[:], self._seated[:], self._lost[:] = episode, False, False
        self._busy[:] = np.array(self._envs) < (self._spec.episodes or self._spec.num_envs)
        self._stage.mender.log.forget_streaks()
        with torch_threads(1), self._stage.envs.in_use():
            self._stage.reset(everything, env_settings)
        return self._progress()

    def restore(self, bookmarks: Bookmarks, replay: bool = True) -> dict[int, str]:
        """Returns the numbers of the envs that could not be brought back, with the reason."""
        with torch_threads(1), self._stage.envs.in_use():
            lost = self._stage.mender.restore(bookmarks, replay=replay)
        for path, array in self._arrays.items():
            array[...] = bookmarks.arrays[path]
        self._lost[list(lost)] = np.maximum(self._lost[list(lost)], 1)
        return {self._envs[env]: reason for env, reason in lost.items()}

    def collect(self, order: Order) -> Share:
        started = time.perf_counter()
        with torch_threads(1), self._stage.envs.in_use():
            self._begin(order)
            acting = self._play(order)
            self._stage.save_env_states()
            habits = self._habits.look()
        rows: dict[str, list[Tree]] = {}
        for (_, name), seat in self._seats.items():
            rows.setdefault(name, []).extend(seat.end_collection())
        return Share(
            {name: concatenate(own) for name, own in rows.items() if own},
            self._episodes,
            self._progress(),
            {"envs": time.perf_counter() - started - acting, "acting": acting},
            next((player.why_eager for player in self._players.values() if player.why_eager), None),
            self._stage.mender.log.take(),
            habits,
        )

    def close(self) -> None:
        self._stage.envs.close()

    def _progress(self) -> Progress:
        notes = {env: self._stage.notes[env] for env in self._stage.changed_notes}
        self._stage.changed_notes.clear()
        arrays = {path: array.copy() for path, array in self._arrays.items()}
        return Progress(arrays, notes, self._stage.mender.take_tape())

    def _begin(self, order: Order) -> None:
        self._episodes = []
        for name, weights in order.weights.items():
            self._players[name].load(weights)
        for (_, name), seat in self._seats.items():
            for key, values in seat.live.items():
                values[:] = order.live[name][key][self._envs.start : self._envs.stop]
            seat.begin_collection()
        if not self._seated.all():
            self._seat_players((~self._seated).nonzero()[0], order)
        if self._lost.any():
            lost = self._lost.nonzero()[0]
            self._truncate(lost)
            self._end_turns()
            self._stage.episode[lost] += self._lost[lost] - 1
            self._start_episodes(lost, order)
            self._lost[:] = False

    def _play(self, order: Order) -> float:
        """Takes the order's steps, a tick being one step of every env. Returns the seconds spent acting."""
        stage, seats, width = self._stage, list(self._seats.values()), self._spec.num_envs
        numbers, steps, acting = np.array(self._envs), order.steps, 0.0
        whole_ticks = range(-(-steps.start // width), steps.stop // width) if self._spec.episodes is None else ()
        everything, every_env = np.ones(len(numbers), bool), list(range(len(numbers)))
        rewards = [(view.turn.reward, view.earned, self._returns[:, i]) for i, view in enumerate(self._agents.values())]
        for tick in range(steps.start // width, -(-steps.stop // width)):
            stepping, which = everything, every_env
            if tick not in whole_ticks:
                step = tick * width + numbers
                stepping = self._busy & (step >= steps.start) & (step < steps.stop)
                which = stepping.nonzero()[0].tolist()
                if not which:
                    continue
            before = time.perf_counter()
            for seat in seats:
                seat.act(tick, stepping)
            acting += time.perf_counter() - before
            stage.step(which, stepping)
            if stage.mender.cut:
                self._cut(order)
            for reward, earned, total in rewards:
                reward = reward if stepping is everything else np.where(stepping, reward, 0)
                earned += reward
                total += reward
            self._settle(tick, order)
        return acting

    def _cut(self, order: Order) -> None:
        """Ends, as truncations, the episodes whose latest step was never taken."""
        envs, self._stage.mender.cut = np.array(self._stage.mender.cut), []
        for turn in self._stage.turns.values():
            turn.end[envs] = TRUNCATED
        for seat in self._seats.values():
            seat.take_back(envs)
            seat.end(envs)
        for turn in self._stage.turns.values():
            turn.end[envs], turn.reward[envs], turn.due[envs] = 0, 0, False
        self._start_episodes(envs, order)

    def _settle(self, tick: int, order: Order) -> None:
        """Deals with whatever the latest step has ended."""
        turns, limit = self._stage.turns.values(), self._spec.max_episode_steps
        late = self._stage.length >= limit if limit else None
        if late is not None and np.count_nonzero(late):
            late = (late & self._busy & np.any([turn.due for turn in turns], 0)).nonzero()[0]
            self._stage.envs.observe(late.tolist())
            self._truncate(late)
        if len(turns) > 1:
            self._took_part |= np.array([turn.due for turn in turns]).T
        elif not np.count_nonzero(next(iter(turns)).end):
            return
        over = (self._busy & ~np.any([turn.due for turn in turns], 0)).nonzero()[0]
        for turn in turns if len(turns) > 1 else ():  # an env may drop an agent without a word
            turn.end[over] = np.maximum(turn.end[over], TERMINATED)
        self._end_turns()
        if len(over):
            self._episodes += [self._episode(env, tick) for env in over.tolist()]
            self._start_episodes(over, order)

    def _truncate(self, envs: np.ndarray) -> None:
        for turn in self._stage.turns.values():
            turn.end[envs] = np.where(turn.end[envs], turn.end[envs], TRUNCATED)
            turn.due[envs] = False

    def _end_turns(self) -> None:
        for (agent, _), seat in self._seats.items():
            seat.end(self._agents[agent].turn.end.nonzero()[0])
        for turn in self._stage.turns.values():
            turn.end[:] = 0

    def _episode(self, env: int, tick: int) -> Episode:
        stage, number = self._stage, self._envs[env]
        agents = [
            (i, agent) for i, agent in enumerate(self._agents) if self._took_part[env, i] or self._returns[env, i]
        ]
        returns = {agent: self._returns.item(env, i) for i, agent in agents}
        players = {agent: name for (agent, name), seat in self._seats.items() if seat.playing[env]}
        metrics = {
            agent: numbers_in(found) for agent in returns if (found := stage.turns[agent].info[env].get("metrics"))
        }
        step = tick * self._spec.num_envs + number
        episode = Episode(step, number, stage.episode.item(env), stage.length.item(env), returns, players, metrics, [])
        if self._callbacks and returns:
            added = numbers_in(self._callbacks(stage.envs.unwrap(env), episode, stage.turns[agents[0][1]].info[env]))
            metrics |= {agent: metrics.get(agent, {}) | added for agent in returns}
        return episode

    def _start_episodes(self, envs: np.ndarray, order: Order) -> None:
        self._stage.episode[envs] += 1
        if self._spec.episodes is not None:
            self._busy[envs] = self._stage.serial_numbers(envs) < self._spec.episodes
            envs = envs[self._busy[envs]]
        self._stage.reset(envs, order.env_settings)
        self._seat_players(envs, order)

    def _seat_players(self, envs: np.ndarray, order: Order) -> None:
        lineups = order.lineups * len(envs)
        if len(order.lineups) > 1 or self._spec.policy_map:
            episodes = self._stage.serial_numbers(envs).tolist()
            lineups = [choose_lineup(self._spec, order.lineups, episode, self._seats) for episode in episodes]
        for (agent, name), seat in self._seats.items():
            seat.sit_down(envs, np.array([lineup[agent] == name for lineup in lineups], bool))
        self._returns[envs], self._seated[envs] = 0, True
        for index, turn in enumerate(self._stage.turns.values()):
            self._took_part[envs, index] = turn.due[envs] if len(self._agents) > 1 else True
