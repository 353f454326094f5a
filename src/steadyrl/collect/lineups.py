"""Who plays each agent in one episode."""

from collections.abc import Container, Iterable, Sequence

from steadyrl.collect.env_group import EnvGroupSpec
from steadyrl.core.envs import Agent
from steadyrl.core.errors import SettingError
from steadyrl.core.references import Reference, user_traceback
from steadyrl.core.streams import derive_seed

Lineup = dict[Agent, str]


def choose_lineup(
    spec: EnvGroupSpec, lineups: Sequence[Lineup], episode: int, seats: Container[tuple[Agent, str]]
) -> Lineup:
    """Training draws one. A set number of episodes takes them in turn, so that each has an equal share."""
    if spec.policy_map is None:
        draw = derive_seed(spec.seed, "lineup", episode) if spec.episodes is None else episode
        return lineups[draw % len(lineups)]
    lineup = ask_policy_map(spec.policy_map, lineups[0], episode)
    for agent, name in lineup.items():
        if (agent, name) not in seats:
            problem = f"gives {agent} {name!r} in episode {episode}, which is no player with that agent's spaces."
            raise SettingError("policy_map", f"{problem} Return one that is.")
    return lineup


def ask_policy_map(function: Reference, agents: Iterable[Agent], episode: int) -> Lineup:
    choose = function.load()
    try:
        return {agent: str(choose(agent, episode)) for agent in agents}
    except Exception as error:
        problem = f"is called with (agent, episode number), and failed in episode {episode}:\n{user_traceback(error)}"
        raise SettingError("policy_map", problem) from None
