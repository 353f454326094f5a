"""Answers the protocol's messages: keeps each open episode's memory, and answers a repeated request as before."""

import hashlib
import threading
import time
import traceback
import uuid
from collections import OrderedDict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from steadyrl.collect.actors import ActionNoise, BatchActor
from steadyrl.core.envs import Agent
from steadyrl.core.spaces import Spaces
from steadyrl.core.tree import State, Tree, section
from steadyrl.nets.torch_settings import torch_threads
from steadyrl.serving.messages import (
    Act,
    Cancel,
    End,
    Message,
    Observed,
    Refusal,
    Start,
    Whose,
    bad_request,
    check_bounds,
    read_observation,
)
from steadyrl.serving.settings import ServerSettings, describe_space

_REMEMBERED_ENDS = 4096  # the latest so many ended episodes are kept at least, to answer a repeated /end


class NotYet(Exception):
    """The request has changed nothing, and is to be tried again once the server is woken."""


@dataclass
class Episode:
    name: str
    policy: str
    agent: Agent | None
    number: int  # of all that were started
    place: int  # no two open episodes have the same
    memory: Tree
    step: int = 0  # the next one, and so the number of actions given
    total_reward: float = 0.0
    digest: str = ""  # of the latest request
    action: Any = None  # its answer
    heard_at: float = 0.0
    noise: ActionNoise | None = None

    def state(self) -> State:
        return {key: value for key, value in vars(self).items() if key not in ("heard_at", "noise")}


@dataclass
class ServedPolicy:
    """Decides for one row at a time."""

    actor: BatchActor
    spaces: Spaces
    keys: Collection[str]  # of the observation, that clients must send
    needs_mask: bool
    live: Tree = field(default_factory=dict)  # its acting settings, [env]. Episodes take the envs' values in turn
    noise_exponent: float = 0.0

    def __post_init__(self) -> None:
        with torch_threads(1):
            self.actor.run()  # it is compiled now, so that no client waits for that
        self._memory = section("memory", self.actor.inputs)
        self._next_memory = section("next_memory", self.actor.outputs)
        self._action = section("env_action", self.actor.outputs)

    def blank_memory(self) -> Tree:
        return {key: np.zeros_like(array) for key, array in self._memory.items()}

    def act(self, episode: Episode, obs: Tree, seed: int) -> tuple[Any, Tree]:
        """The action as JSON, and the episode's next memory."""
        inputs = self.actor.inputs
        for key, array in obs.items():
            inputs[f"obs/{key}"][0] = array
        for key, array in episode.memory.items():
            self._memory[key][:] = array
        for key, by_env in self.live.items():
            inputs[f"live/{key}"][0] = by_env[episode.number % len(by_env)]
        if self.actor.noise:
            episode.noise = episode.noise or ActionNoise(self.actor.noise, seed, str(episode.number), range(1), 1)
            episode.noise.use_exponent(self.noise_exponent)
            episode.noise.move_to(episode.step)
            for key, array in episode.noise.now.items():
                inputs[f"noise/{key}"][:] = array
        with torch_threads(1):
            self.actor.run()
        action = self.spaces.action.nest({key: array[0].tolist() for key, array in self._action.items()})
        return action, episode.memory | {key: array.copy() for key, array in self._next_memory.items()}


class Service:
    """On its own it serves saved policies. Training overrides the methods at the end, to keep what happens."""

    mode, checks_floats = "serve", False

    def __init__(
        self, policies: Mapping[str, ServedPolicy], agents: Mapping[Agent, str], settings: ServerSettings, seed: int
    ) -> None:
        self.policies, self.agents, self._settings, self._seed = policies, agents, settings, seed
        self.lock = threading.Condition()  # the server has a thread of its own
        self.episodes: OrderedDict[str, Episode] = OrderedDict()  # the longest silent first
        self.ended: OrderedDict[str, str] = OrderedDict()  # by name: the digest of the request that ended it
        self.counts = {"started_episodes": 0, "dropped_episodes": 0, "actions": 0}
        self._free_places = list(reversed(range(settings.max_episodes)))

    def answer(self, message: Message) -> dict[str, Any]:
        with self.lock:
            self.admit(message)
            self._drop_silent()
            handlers: dict[type, Any] = {Start: self._start, Act: self._act, End: self._end, Cancel: self._cancel}
            return handlers[type(message)](message)

    def health(self) -> dict[str, Any]:
        with self.lock:
            self._drop_silent()
            return {"mode": self.mode, "open_episodes": len(self.episodes), **self.counts}

    def describe(self) -> dict[str, Any]:
        policies = {
            name: {
                "observation_space": describe_space(own.spaces.own_observation.to_gymnasium()),
                "action_space": describe_space(own.spaces.action.to_gymnasium()),
                "masked": own.spaces.masked,
                "has_memory": bool(own.blank_memory()),
            }
            for name, own in self.policies.items()
        }
        limits = {key: getattr(self._settings, key) for key in ("max_body_bytes", "max_episodes", "episode_timeout")}
        return {"policies": policies, "agents": dict(self.agents), "limits": limits}

    def reopen(self, state: State) -> None:
        self._free_places.remove(state["place"])
        self.episodes[state["name"]] = Episode(**state, heard_at=self.now())

    def _start(self, message: Start) -> dict[str, Any]:
        policy, agent = self.choose(message)
        name = message.episode or uuid.uuid4().hex
        earlier = self.episodes.get(name)
        if name in self.ended or (earlier and (earlier.step or (earlier.policy, earlier.agent) != (policy, agent))):
            raise Refusal(409, "episode_exists", f"The episode {name!r} has begun already. Give each a new name.")
        if not earlier:
            if not self._free_places:
                problem = f"{len(self.episodes)} episodes are open, which is max_episodes."
                raise Refusal(429, "too_many_episodes", f"{problem} End or cancel some, or try again later.")
            number, memory = self.counts["started_episodes"], self.policies[policy].blank_memory()
            self.counts["started_episodes"] += 1
            self.episodes[name] = Episode(name, policy, agent, number, self._free_places.pop(), memory)
        return {"episode": self._find(name).name}

    def _act(self, message: Act) -> dict[str, Any]:
        if message.episode is None:
            return self._act_once(message)
        if message.agent or message.policy:
            raise bad_request("An episode keeps its agent and policy. Send them only to /start.")
        episode = self._find(message.episode)
        obs = self.read(episode.policy, message)
        digest = _digest(message.step, message.reward or 0.0, *(array.tobytes() for array in obs.values()))
        if digest != episode.digest:
            self.check_step(episode, message)
            action, memory = self.policies[episode.policy].act(episode, obs, self._seed)
            self.on_action(episode, obs, message)
            episode.step, episode.digest, episode.action, episode.memory = episode.step + 1, digest, action, memory
            self.counts["actions"] += 1
        return {"action": episode.action}

    def _act_once(self, message: Act) -> dict[str, Any]:
        name, agent = self.choose(message)
        if self.policies[name].blank_memory():
            raise bad_request("episode is missing, and the policy has memory. Get one from /start.")
        episode = Episode("", name, agent, -1 - self.counts["actions"], 0, {})
        action, _ = self.policies[name].act(episode, self.read(name, message), self._seed)
        self.counts["actions"] += 1
        return {"action": action}

    def _end(self, message: End) -> dict[str, Any]:
        digest = _digest(message.step, message.reward, message.terminated, message.truncated)
        if self.ended.get(message.episode) != digest:
            self.on_end(episode := self._find(message.episode), message)
            self._close(episode, digest)
        return {}

    def _cancel(self, message: Cancel) -> dict[str, Any]:
        if episode := self.episodes.get(message.episode):
            self.on_cut(episode)
            self._close(episode, "")
        return {}

    def _find(self, name: str) -> Episode:
        if name not in self.episodes:
            why = f"It has ended, was never started, or was silent for {self._settings.episode_timeout:g} seconds."
            raise Refusal(404, "unknown_episode", f"The episode {name!r} is not open. {why} Start a new one.")
        self.episodes.move_to_end(name)
        self.episodes[name].heard_at = self.now()
        return self.episodes[name]

    def _close(self, episode: Episode, digest: str) -> None:
        self._free_places.append(self.episodes.pop(episode.name).place)
        self.ended[episode.name] = digest
        if len(self.ended) > max(_REMEMBERED_ENDS, self._settings.max_episodes):
            self.ended.popitem(last=False)

    def _drop_silent(self) -> None:
        earliest = self.now() - self._settings.episode_timeout
        while self.episodes and (episode := next(iter(self.episodes.values()))).heard_at < earliest:
            self.counts["dropped_episodes"] += 1
            self.on_cut(episode)
            self._close(episode, "")

    def read(self, policy: str, message: Observed) -> Tree:
        own = self.policies[policy]
        row = read_observation(own.spaces, own.keys, message, needs_mask=own.needs_mask)
        check_bounds(own.spaces, row, of_floats=self.checks_floats)
        return row

    def choose(self, message: Whose) -> tuple[str, Agent | None]:
        """The policy and the agent that are meant."""
        if message.agent is not None and message.agent not in self.agents:
            raise bad_request(f"There is no agent {message.agent!r}. There are: {', '.join(self.agents)}.")
        if message.policy is not None and message.policy not in self.policies:
            raise bad_request(f"There is no policy {message.policy!r}. There are: {', '.join(self.policies)}.")
        if not (message.agent or message.policy) and len(self.policies) > 1:
            raise bad_request(f"There are several policies. Send agent, one of: {', '.join(self.agents)}.")
        return message.policy or self.agents.get(message.agent or "") or next(iter(self.policies)), message.agent

    def check_step(self, episode: Episode, message: Observed) -> None:
        if message.step is None:
            raise bad_request(f"step is missing. It counts the actions so far, which are {episode.step}.")
        if message.step != episode.step:
            problem = "was sent before with other contents" if message.step == episode.step - 1 else "is out of turn"
            raise Refusal(409, "wrong_step", f"Step {message.step} {problem}. The next is step {episode.step}.")

    def now(self) -> float:
        return time.monotonic()

    def admit(self, message: Message) -> None:
        """May raise `NotYet`."""

    def on_action(self, episode: Episode, obs: Tree, message: Act) -> None:
        """The actor holds its inputs and outputs, and the episode is still as it was before."""

    def on_end(self, episode: Episode, message: End) -> None:
        """May still refuse."""

    def on_cut(self, episode: Episode) -> None:
        """What its latest action led to will never be known."""

    def on_failure(self, error: Exception) -> None:
        """A fault that is not the client's."""
        traceback.print_exception(error)


def _digest(*parts: Any) -> str:
    digest = hashlib.blake2b(digest_size=16)
    for part in parts:
        digest.update(part if isinstance(part, bytes) else f"{part};".encode())
    return digest.hexdigest()
