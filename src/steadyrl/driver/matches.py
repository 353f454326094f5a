"""Sets up an evaluation against `evaluation.opponent`: a script, another policy, a checkpoint or another run."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from steadyrl.collect.actors import ActorSpec, NetworkActorSpec, PolicyAssignment
from steadyrl.config.policy_mapping import PolicyMapping
from steadyrl.core.envs import Agent
from steadyrl.core.errors import InputError, SettingError, suggestion
from steadyrl.core.tree import State
from steadyrl.core.urls import is_url
from steadyrl.driver.saved_policies import read_policies_state, read_policy, split_checkpoint
from steadyrl.hooks.evaluation import OPPONENT, Match, fits
from steadyrl.hooks.settings import EvaluationSettings
from steadyrl.nets.weights import Weights

_KEY = "evaluation.opponent"


@dataclass(frozen=True)
class Matchmaker:
    settings: EvaluationSettings
    policy_mapping: PolicyMapping
    policies: Collection[str]
    compiled: bool
    code: Mapping[str, Callable[..., Any]] = field(default_factory=dict)  # what a saved opponent cannot import
    trust_code: bool = False

    def match(self, actor_specs: Mapping[str, ActorSpec]) -> Match:
        """`actor_specs` are those of the run's own players."""
        opponent, policy = self.settings.opponent, self.settings.policy
        if opponent is None:
            if policy is not None:
                raise SettingError("evaluation.policy", f"would have no effect without {_KEY}. Set that too.")
            return Match(dict(actor_specs), self.policy_mapping.assignments)
        sides = self._sides()
        agents = list(self.policy_mapping.spaces)
        against = self._opponent(opponent, [it for it in agents if any(it not in side for side in sides)], actor_specs)
        assignments = [{agent: side.get(agent) or against.assignments[0][agent] for agent in agents} for side in sides]
        return Match({**actor_specs, **against.actor_specs}, assignments, against.weights, against.live, against.copies)

    def _sides(self) -> list[PolicyAssignment]:
        """Each team that is to be scored, with the players that it has in training."""
        wanted = [name for name in self.policies if name != self.settings.opponent] or list(self.policies)
        if (policy := self.settings.policy) is not None:
            if policy not in self.policies:
                raise SettingError("evaluation.policy", f"is {policy!r}. Name one of: {', '.join(self.policies)}.")
            wanted = [policy]
        if len(teams := self.policy_mapping.teams) < 2:
            raise SettingError(_KEY, "needs an env with two or more agents, or teams. Remove it.")
        sides = [{agent: home[agent] for agent in team} for home in self.policy_mapping.assignments for team in teams]
        distinct = {tuple(side.items()): side for side in sides}.values()
        return [side for side in distinct if any(name in wanted for name in side.values())]

    def _opponent(self, opponent: str, agents: list[Agent], actor_specs: Mapping[str, ActorSpec]) -> Match:
        assignment, scripts = dict.fromkeys(agents, OPPONENT), self.policy_mapping.players.scripts
        if opponent in scripts:
            return Match({OPPONENT: self.policy_mapping.script_actor_spec(scripts[opponent], agents)}, [assignment])
        if isinstance(own := actor_specs.get(opponent), NetworkActorSpec):
            return Match({OPPONENT: self._actor_spec(own, agents)}, [assignment], copies={OPPONENT: opponent})
        reproducible = all(it.reproducible for it in actor_specs.values() if isinstance(it, NetworkActorSpec))
        return self._saved_opponent(self._read(opponent), agents, reproducible)

    def _read(self, opponent: str) -> State:
        run, checkpoint = split_checkpoint(opponent)
        if not is_url(run) and not Path(run).is_dir():
            names = [*self.policy_mapping.players.scripts, *self.policies]
            hint = suggestion(Path(run).name, names) or f" Use {', '.join(names)}, or a run's folder."
            raise SettingError(_KEY, f"is {Path(run).name!r}, but there is no such player, and no folder {run}.{hint}")
        try:
            return read_policies_state(run, checkpoint, trust_code=self.trust_code)
        except InputError as error:
            raise SettingError(_KEY, f"cannot be loaded. {error}") from None

    def _saved_opponent(self, state: State, agents: list[Agent], reproducible: bool) -> Match:
        """Each agent goes to the policy that played it in that run, or else to its only one."""
        names = list(state["policies"])
        chosen = {agent: names[0] if len(names) == 1 else state["lineup"].get(agent) for agent in agents}
        match = Match({}, [{agent: f"{OPPONENT} {name}" for agent, name in chosen.items()}])
        for name in dict.fromkeys(chosen.values()):
            own = [agent for agent in agents if chosen[agent] == name]
            if name not in names:
                raise SettingError(_KEY, f"has no policy for {own[0]}. Choose a run that trained one.")
            saved, player = read_policy(state, name, self.code), f"{OPPONENT} {name}"
            spec = NetworkActorSpec(own, saved.policy_spec, list(saved.live), self.compiled, reproducible=reproducible)
            match.actor_specs[player] = self._actor_spec(spec, own)
            match.weights[player], match.live[player] = Weights(saved.actor().algorithm).snapshot(), saved.live
        return match

    def _actor_spec(self, actor_spec: NetworkActorSpec, agents: list[Agent]) -> NetworkActorSpec:
        for agent in agents:
            if not fits(self.policy_mapping.spaces[agent], actor_spec.policy_spec.spaces):
                raise SettingError(_KEY, f"cannot play {agent}: it was trained on other spaces. Choose another.")
        return replace(actor_spec, agents=agents, compiled=self.compiled, learns=False, greedy=not self.settings.sample)
