"""Simulators that call in. They get actions while a request is open, and wait while there is none.

So `policy_lag` means what it does for envs: at 0 clients wait for the learner, and at 1 they act while it learns.
Steps are counted as their outcomes arrive, in an order that no seed decides.
"""

import time
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from steadyrl.collect.actors import ActorSpec
from steadyrl.collect.env_group import EnvInfo
from steadyrl.collect.episode_callbacks import EpisodeCallbacks
from steadyrl.collect.rollout_buffer import as_rollouts
from steadyrl.collect.source import Source
from steadyrl.core import experience
from steadyrl.core.envs import METRICS, ONGOING, SUCCESS, TERMINATED, TRUNCATED, Agent, numbers_in
from steadyrl.core.errors import RunError
from steadyrl.core.experience import CollectRequest, CollectResult
from steadyrl.core.references import Reference, user_traceback
from steadyrl.core.spaces import SpaceSettings
from steadyrl.core.tree import State, Tree, concatenate
from steadyrl.nets.columns import HOST
from steadyrl.serving.messages import Act, End, Message, Observed, Whose, bad_request
from steadyrl.serving.server import Server
from steadyrl.serving.service import Episode, NotYet, ServedPolicy, Service
from steadyrl.serving.settings import ListenSettings

_SECONDS_BETWEEN_LOOKS = 0.05
_MOST_METRICS = 100
_LARGEST_OBSERVATION = 1e18  # its square is still a float32. Engines send the largest float for "no reading"


class Arrival(NamedTuple):
    """What one request, or one dropped episode, adds to the rollouts."""

    policy: str
    slot: int
    row: Tree | None  # as a `RolloutBuffer` writes it. None cuts the episode short at the slot's latest row
    is_step: bool = False  # it completes a transition
    ending: State | None = None  # the record of an episode that it ends


class ExternalSource(Source):
    title = "Simulators"

    def __init__(
        self, settings: ListenSettings, spaces: SpaceSettings, seed: int, num_envs: int, callbacks: Sequence[Reference]
    ) -> None:
        super().__init__()
        settings.token()
        self._settings, self._seed, self._num_envs = settings, seed, num_envs
        self._agents, self._needs_masks = settings.agent_spaces(spaces), spaces.action_mask != "optional"
        self.slots = settings.max_episodes * len(self._agents)
        self._callbacks = EpisodeCallbacks(callbacks, on_worker=False)
        self._requests: deque[CollectRequest] = deque()
        self._tails: dict[int, Tree] = {}  # by slot: an open episode's last row in the rollouts so far
        self._events: list[dict[str, Any]] = []
        self._told_of = 0  # dropped episodes
        self._server: Server | None = None

    def env_info(self) -> EnvInfo:
        return EnvInfo(self._agents)

    def describe(self) -> str:
        return f"up to {self._settings.max_episodes:,} open episodes"

    def set_actors(self, actor_specs: Mapping[str, ActorSpec]) -> None:
        policies, agents = {}, dict[Agent, str]()
        for name, actor_spec in actor_specs.items():
            agent, actor = next(iter((actors := actor_spec.actors(1, HOST)).items()))
            spaces = self._agents[agent]
            policies[name] = ServedPolicy(actor, spaces, spaces.observation.parts, self._needs_masks)
            agents |= dict.fromkeys(actors, name)
            self.why_eager = self.why_eager or actor.why_eager
        self._service = _Training(policies, {it: agents[it] for it in self._agents}, self._settings, self._seed)
        self._server = Server(self._service, self._settings)
        message = (
            f"Listening on {self._server.url}. Steps count in the order of their arrival, so the run is not exact."
        )
        self._events.append({"kind": "listening", "message": message, "url": self._server.url, "exact": False})

    @property
    def pending(self) -> int:
        return len(self._requests)

    def submit(self, request: CollectRequest) -> None:
        with self._service.lock:
            self._requests.append(request)
            self._service.wanted += len(request.steps)
            for name, policy in self._service.policies.items():
                policy.actor.load(request.weights[name])
                policy.live, policy.noise_exponent = request.live[name], request.noise_exponents.get(name, 0.0)

    def take(self) -> CollectResult:
        service, steps, started = self._service, self._requests[0].steps, time.perf_counter()
        with service.lock:
            service.awaited = len(steps)
            if service.go_on() and self._server:
                self._server._wake()
        while not self._wait():
            self.on_waiting()
        with service.lock:
            arrivals = service.first(len(steps))
        rows, tails = self._rows(arrivals)
        counted = zip(steps, (it for it in arrivals if it.is_step))
        episodes = [self._episode(step, it.policy, it.ending) for step, it in counted if it.ending]
        with service.lock:  # only now, since a callback may have raised
            service.remove(len(arrivals), len(steps))
            self._requests.popleft()
            self._tails = tails
        seconds = {"envs": time.perf_counter() - started, "acting": 0.0}
        return CollectResult(steps, as_rollouts(rows), episodes, seconds, self.take_events())

    def take_events(self) -> list[dict[str, Any]]:
        if (dropped := self._service.counts["dropped_episodes"]) > 10 * self._told_of:
            problem = f"Episodes dropped so far, after {self._settings.episode_timeout:g} silent seconds: {dropped:,}."
            message = f"{problem} Their steps are learned from. If clients are that slow, raise listen.episode_timeout."
            self._events.append({"kind": "episodes_dropped", "message": message, "count": dropped, "warning": True})
            self._told_of = dropped
        events, self._events = self._events, []
        return events

    def pause(self) -> None:
        with self._service.lock:
            self._service.is_paused = True

    def close(self) -> None:
        if self._server:
            self._server.close()

    def state(self) -> State:
        with self._service.lock:
            tails = [[slot, row] for slot, row in self._tails.items()]
            return {"requests": [it.state() for it in self._requests], "tails": tails} | self._service.state()

    def restore(self, state: State) -> None:
        self._tails = dict(state["tails"])
        with self._service.lock:
            self._service.restore(state)
        self._told_of = self._service.counts["dropped_episodes"]
        for request in state["requests"]:
            self.submit(CollectRequest.from_state(request))

    def restart(self, episode: int, env_settings: dict[str, Any] | None = None) -> None:
        self._service.counts["started_episodes"] = episode * self._num_envs

    def _wait(self) -> bool:
        service = self._service
        with service.lock:
            is_enough = service.lock.wait_for(service.is_ready, _SECONDS_BETWEEN_LOOKS)
        if service.failure:
            raise RunError(f"The policy failed while acting:\n{user_traceback(service.failure)}")
        return is_enough

    def _rows(self, arrivals: Sequence[Arrival]) -> tuple[dict[str, Tree], dict[int, Tree]]:
        """By policy, and the new tails. A slot goes on from its last row, which was only a closing one before."""
        by_slot: dict[tuple[str, int], list[Tree]] = {}
        for policy, slot, row, *_ in arrivals:
            rows = by_slot.setdefault((policy, slot), [self._tails[slot]] if slot in self._tails else [])
            rows.append(row or rows.pop() | {"end": np.full(1, TRUNCATED, np.int8)})
        tails = self._tails | {slot: rows[-1] for (_, slot), rows in by_slot.items()}
        by_policy: dict[str, list[Tree]] = {}
        for (policy, _), rows in by_slot.items():
            by_policy.setdefault(policy, []).extend(rows)
        joined = {policy: concatenate(rows) for policy, rows in by_policy.items()}
        return joined, {slot: row for slot, row in tails.items() if row["end"][0] == ONGOING}

    def _episode(self, step: int, policy: str, ending: State) -> experience.Episode:
        agent, info, (number, env) = ending["agent"], ending["info"], divmod(ending["number"], self._num_envs)
        successes = {agent: float(info[SUCCESS])} if SUCCESS in info else {}
        returns, metrics = {agent: ending["return"]}, {agent: dict(info[METRICS])}
        episode = experience.Episode(
            step, env, number, ending["length"], returns, {agent: policy}, metrics, [], successes
        )
        if self._callbacks:
            metrics[agent] |= numbers_in(self._callbacks(None, episode, info))
        return episode


class _Training(Service):
    """Keeps the rows, and holds clients back while the learner has asked for no more."""

    mode, checks_floats = "train", True  # one wild observation would spoil a normaliser for good

    def __init__(
        self, policies: Mapping[str, ServedPolicy], agents: Mapping[Agent, str], settings: ListenSettings, seed: int
    ) -> None:
        super().__init__(policies, agents, settings, seed)
        self._max_reward = settings.max_reward
        self._arrivals: deque[Arrival] = deque()
        self._steps = 0  # among them
        self.wanted = self.awaited = 0  # steps: of all open requests, and of the oldest
        self.is_paused = True  # until any episodes have been restored
        self.failure: Exception | None = None
        self._held_since: float | None = None
        self._held_seconds = 0.0
        self._metrics: set[str] = set()

    def now(self) -> float:
        """It stands still while clients are held back, since that silence is not theirs."""
        return (self._held_since or time.monotonic()) - self._held_seconds

    def admit(self, message: Message) -> None:
        if isinstance(message, Act) and message.episode is None:
            raise bad_request("episode is missing. In training, every action belongs to one: get it from /start.")
        if self.is_paused or (isinstance(message, Act) and self._steps >= self.wanted):
            self._held_since = self._held_since or time.monotonic()
            raise NotYet

    def go_on(self) -> bool:
        """Returns whether any client waits."""
        held_since, self._held_since, self.is_paused = self._held_since, None, False
        self._held_seconds += time.monotonic() - held_since if held_since else 0
        return held_since is not None

    def is_ready(self) -> bool:
        return self._steps >= self.awaited or self.failure is not None

    def first(self, steps: int) -> list[Arrival]:
        """The oldest arrivals, up to that which completes so many steps."""
        found = []
        for arrival in self._arrivals:
            found.append(arrival)
            if not (steps := steps - arrival.is_step):
                break
        return found

    def remove(self, count: int, steps: int) -> None:
        for _ in range(count):
            self._arrivals.popleft()
        self._steps, self.wanted = self._steps - steps, self.wanted - steps

    def choose(self, message: Whose) -> tuple[str, Agent | None]:
        if message.policy is not None or (message.agent is None and len(self.agents) > 1):
            raise bad_request(f"In training, policy_map decides the policy. Send agent: {' or '.join(self.agents)}.")
        return super().choose(message)[0], message.agent or next(iter(self.agents))

    def read(self, policy: str, message: Observed) -> Tree:
        row = super().read(policy, message)
        for key, array in row.items():
            if array.dtype.kind == "f" and (largest := float(abs(array).max())) > _LARGEST_OBSERVATION:
                problem = f"The observation holds {largest:g} at {key!r}, which is too large to learn from."
                raise bad_request(f"{problem} Clip it to the range of real readings.")
        return row

    def check_step(self, episode: Episode, message: Observed) -> None:
        super().check_step(episode, message)
        if abs(message.reward or 0) > self._max_reward:
            raise bad_request(f"The reward {message.reward:g} is beyond listen.max_reward, {self._max_reward:g}.")
        if episode.step and message.reward is None:
            raise bad_request("reward is missing. Send all that was earned since the latest action, even if it is 0.")
        if not episode.step and message.reward:
            raise bad_request("Step 0 has a reward, but no action has earned it yet. Send none, or 0.")

    def on_action(self, episode: Episode, obs: Tree, message: Act) -> None:
        self._arrive(episode, self._row(episode, obs, message, ONGOING), message)

    def on_end(self, episode: Episode, message: End) -> None:
        self.check_step(episode, message)
        if not episode.step:
            return
        if not (message.terminated or message.truncated):
            raise bad_request("Send terminated: true for a true end, or truncated: true for a time limit.")
        row = self._row(
            episode, self.read(episode.policy, message), message, TERMINATED if message.terminated else TRUNCATED
        )
        if len(names := self._metrics | message.metrics.keys()) > _MOST_METRICS:
            raise bad_request(f"A run takes at most {_MOST_METRICS} names of metrics.")
        self._metrics = names
        info = {METRICS: message.metrics} | ({} if message.success is None else {SUCCESS: message.success})
        ending = {"agent": episode.agent, "number": episode.number, "length": episode.step, "info": info}
        self._arrive(episode, row, message, ending | {"return": episode.total_reward + (message.reward or 0.0)})

    def on_cut(self, episode: Episode) -> None:
        if episode.step:
            self._arrivals.append(Arrival(episode.policy, self._slot(episode), None))

    def on_failure(self, error: Exception) -> None:
        with self.lock:
            self.failure = error

    def state(self) -> State:
        rows = {name: [it.row for it in self._arrivals if it.row and it.policy == name] for name in self.policies}
        return {
            "arrivals": [list(it._replace(row=it.row and {})) for it in self._arrivals],
            "rows": {name: concatenate(own) for name, own in rows.items() if own},
            "episodes": [it.state() for it in self.episodes.values()],
            "ended": dict(self.ended),
            "counts": dict(self.counts),
        }

    def restore(self, state: State) -> None:
        taken = dict.fromkeys(self.policies, 0)
        for arrival in (Arrival(*it) for it in state["arrivals"]):
            if arrival.row is not None:
                at, taken[arrival.policy] = taken[arrival.policy], taken[arrival.policy] + 1
                arrival.row.update({path: it[at : at + 1] for path, it in state["rows"][arrival.policy].items()})
            self._arrivals.append(arrival)
            self._steps += arrival.is_step
        for episode in state["episodes"]:
            self.reopen(episode)
        self.ended.update(state["ended"])
        self.counts.update(state["counts"])

    def _slot(self, episode: Episode) -> int:
        return episode.place * len(self.agents) + list(self.agents).index(episode.agent or "")

    def _row(self, episode: Episode, obs: Tree, message: Observed, end: int) -> Tree:
        """A row that ends an episode has no action, so any will do."""
        outputs = self.policies[episode.policy].actor.outputs
        row = {"slot": np.array([self._slot(episode)]), "end": np.full(1, end, np.int8)}
        row |= {"earned": np.array([message.reward or 0.0]), **{f"obs/{key}": it[None] for key, it in obs.items()}}
        row |= {f"memory/{key}": it for key, it in episode.memory.items()}
        return row | {path: it.copy() for path, it in outputs.items() if path.startswith(("action/", "extras/"))}

    def _arrive(self, episode: Episode, row: Tree, message: Observed, ending: State | None = None) -> None:
        self._arrivals.append(Arrival(episode.policy, row["slot"].item(), row, episode.step > 0, ending))
        episode.total_reward += message.reward or 0.0
        self._steps += episode.step > 0
        if self._steps >= self.awaited:
            self.lock.notify()
