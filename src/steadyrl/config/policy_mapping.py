"""Who may play which agent: `policy_map`, `scripted` and `teams`, once the env has shown its agents."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase

from steadyrl.collect.actors import ActorSpec, PolicyAssignment, ask_policy_map
from steadyrl.collect.scripts import ScriptActorSpec
from steadyrl.config.players import Players
from steadyrl.config.schema import RunSettings
from steadyrl.core.envs import Agent
from steadyrl.core.errors import SettingError, suggestion
from steadyrl.core.references import Reference
from steadyrl.core.spaces import Spaces

_SAMPLED_EPISODES = (*range(256), *(10**power + extra for power in range(3, 10) for extra in range(8)))


@dataclass(frozen=True)
class PolicyMapping:
    players: Players
    spaces: Mapping[Agent, Spaces]
    assignments: list[PolicyAssignment]  # a mapping's one, or those that a function gave for a sample of episodes
    teams: list[list[Agent]]

    @classmethod
    def of(
        cls, settings: RunSettings, players: Players, policies: Collection[str], spaces: Mapping[Agent, Spaces]
    ) -> "PolicyMapping":
        agents = list(spaces)
        if players.function:
            assignments = _sampled_assignments(players.function, agents, [*policies, *players.scripts])
        else:
            assignments = [_mapped_assignment(settings.policy_map, list(policies), agents)]  # type: ignore[arg-type]
        teams = _named_teams(settings.teams, agents) if settings.teams else _default_teams(assignments[0])
        policy_mapping = cls(players, spaces, assignments, teams)
        for name in policies:
            policy_mapping.spaces_of(name)
        return policy_mapping

    def spaces_of(self, policy: str) -> Spaces:
        agents = self._seen_agents(policy)
        if not agents:
            raise SettingError(f"policies.{policy}", "plays no agent. Give it one in policy_map, or remove it.")
        for other in agents:
            if self.spaces[other] != self.spaces[agents[0]]:
                problem = f"has {agents[0]} and {other} share the policy {policy}, but their spaces differ."
                remedy = f"Give each a policy: policy_map: {{{agents[0]}: a, {other}: b}}."
                raise SettingError("policy_map", f"{problem} {remedy}")
        return self.spaces[agents[0]]

    def agents_of(self, player: str) -> list[Agent]:
        """A function may, in some later episode, give a player any agent that it is able to play."""
        if not self.players.function:
            return self._seen_agents(player)
        fitting = None if player in self.players.scripts else self.spaces_of(player)
        return [agent for agent, spaces in self.spaces.items() if fitting in (None, spaces)]

    def most_agents(self, policy: str) -> int:
        return max(list(assignment.values()).count(policy) for assignment in self.assignments)

    def playing_scripts(self) -> list[str]:
        return [name for name in self.players.scripts if self._seen_agents(name)]

    def script_actor_specs(self) -> dict[str, ActorSpec]:
        agents = {name: self.agents_of(name) for name in self.players.scripts}
        return {name: self.script_actor_spec(self.players.scripts[name], own) for name, own in agents.items() if own}

    def script_actor_spec(self, script: Reference | None, agents: Iterable[Agent]) -> ActorSpec:
        return ScriptActorSpec({agent: self.spaces[agent] for agent in agents}, script)

    def _seen_agents(self, player: str) -> list[Agent]:
        return [agent for agent in self.spaces if any(assignment[agent] == player for assignment in self.assignments)]


def _mapped_assignment(policy_map: Mapping[str, str], policies: list[str], agents: list[Agent]) -> PolicyAssignment:
    """Without a map, one policy plays everyone, or each plays the agent whose name it has."""
    patterns = policy_map or ({"*": policies[0]} if len(policies) == 1 else {name: name for name in policies})
    for pattern in policy_map:
        _matching(f"policy_map.{pattern}", pattern, agents)
    assignment = {}
    for agent in agents:
        matches = [agent] if agent in patterns else [it for it in patterns if fnmatchcase(agent, it)]
        if not matches:
            raise SettingError("policy_map", f"gives {agent} no policy. Map each agent: {', '.join(agents)}.")
        assignment[agent] = patterns[matches[0]]
    return assignment


def _sampled_assignments(function: Reference, agents: list[Agent], names: list[str]) -> list[PolicyAssignment]:
    assignments = [ask_policy_map(function, agents, episode) for episode in _SAMPLED_EPISODES]
    for episode, assignment in reversed(list(zip(_SAMPLED_EPISODES, assignments))):
        if ask_policy_map(function, agents, episode) != assignment:
            problem = f"gave two answers for episode {episode}, so the run would not be reproducible."
            raise SettingError("policy_map", f"{problem} Draw from random.Random(episode), and keep no state.")
        for agent, name in assignment.items():
            if name not in names:
                hint = suggestion(name, names) or " Add it to one of them."
                raise SettingError("policy_map", f"gives {agent} {name!r}, which is not in policies or scripted.{hint}")
    return list({tuple(assignment.values()): assignment for assignment in assignments}.values())


def _named_teams(patterns: Iterable[str | Iterable[str]], agents: list[Agent]) -> list[list[Agent]]:
    teams = []
    for own in patterns:
        matched = {
            it for pattern in ([own] if isinstance(own, str) else own) for it in _matching("teams", pattern, agents)
        }
        teams.append([agent for agent in agents if agent in matched])
    for agent in agents:
        if (count := sum(agent in team for team in teams)) != 1:
            raise SettingError("teams", f"puts {agent} in {count} teams. Put each agent in one: {', '.join(agents)}.")
    return teams


def _default_teams(assignment: PolicyAssignment) -> list[list[Agent]]:
    """The agents of each player; or, if one plays them all, each agent on its own."""
    players = dict.fromkeys(assignment.values())
    if len(players) == 1:
        return [[agent] for agent in assignment]
    return [[agent for agent in assignment if assignment[agent] == player] for player in players]


def _matching(key: str, pattern: str, agents: list[Agent]) -> list[Agent]:
    if found := [agent for agent in agents if agent == pattern or fnmatchcase(agent, pattern)]:
        return found
    raise SettingError(key, f"has {pattern}, which matches no agent. The agents are: {', '.join(agents)}.")
