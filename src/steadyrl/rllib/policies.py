"""Several policies: their names, who plays whom, who learns, and what each overrides."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from steadyrl.config.conversion import Found
from steadyrl.config.players import RANDOM
from steadyrl.config.schema import POLICY_SECTIONS
from steadyrl.core.generators import generators_kept, seed_generators
from steadyrl.core.references import parameters_of
from steadyrl.core.streams import derive_seed
from steadyrl.rllib.envs import EnvInfo
from steadyrl.rllib.keys import Mapper
from steadyrl.rllib.modules import as_script, is_random_module

_DEFAULT = "default_policy"
_TRIED_EPISODES = 64
_BY_HAND = "write policy_map: {AGENT: POLICY}, where AGENT may be red_*"

Learning = Callable[[Mapper, EnvInfo], Any]


class _Id(str):
    """Python's own hash of a text differs between processes."""

    def __hash__(self) -> int:
        return int(self, 16)


class _Episode:
    """All that a `policy_mapping_fn` can know of an episode before it starts."""

    def __init__(self, number: int) -> None:
        self._id, self.is_read = derive_seed(number, "episode id"), False

    def __getattr__(self, name: str) -> Any:
        if name not in ("id_", "episode_id"):
            raise AttributeError(f"the episode has only id_ and episode_id here, and no {name}")
        self.is_read = True
        return _Id(f"{self._id:032x}") if name == "id_" else self._id


@dataclass(frozen=True)
class PolicyMap:
    """A `policy_mapping_fn` as our `policy_map`. Its random draws depend only on the agent and the episode."""

    function: Callable[..., Any]
    keys: Mapping[str, Any]  # the env's own key of each agent, which need not be text
    renamed: Mapping[str, str]

    def __call__(self, agent: str, episode: int) -> str:
        return self.ask(agent, episode)[0]

    def ask(self, agent: str, number: int) -> tuple[str, bool]:
        """Also returns whether the answer rests on the episode or on chance."""
        episode, parameters = _Episode(number), parameters_of(self.function).values()
        places = sum(it.kind < it.VAR_POSITIONAL and it.default is it.empty for it in parameters)
        takes_episode = any(it.kind <= it.VAR_POSITIONAL for it in list(parameters)[1:])
        arguments = [self.keys[agent], episode, None][: max(places, 1 + takes_episode)]  # the last is the worker
        with generators_kept():
            seed_generators(derive_seed(number, "policy_mapping_fn", agent) % 2**32)
            with generators_kept() as drawn:
                name = str(self.function(*arguments))
                return self.renamed.get(name, name), episode.is_read or bool(drawn())


def translate_policies(mapper: Mapper, info: EnvInfo, learning: Learning) -> None:
    """`learning` converts the keys that a policy may override."""
    found = mapper.read(list[Any] | set[Any] | dict[Any, Any], [_DEFAULT], "policies")
    mapping = mapper.read(Any, None, "policy_mapping_fn", "policy_mapping_fn.type")
    names = [str(name) for name in (sorted(found.value, key=str) if isinstance(found.value, set) else found.value)]
    if names in ([], [_DEFAULT]) and not any(it.policy for it in mapper.names.values()):
        for key in (found.key, mapping.key):
            mapper.record(key, "not needed", "all agents share one policy unless there is a policy_map")
        if (trained := mapper.read(Any, None, "policies_to_train")).value in ([], (), set()):
            mapper.record(trained.key, "unsupported", "the one policy learns; to stop that, set algorithm.lr to 0")
        else:
            mapper.record(trained.key, "not needed", "there is one policy")
        return
    own = {name: mapper.for_policy(name) for name in names}
    renamed = {name: RANDOM for name in names if _is_random(mapper, own[name])}
    played = _policy_map(mapper, info, mapping, names, renamed)
    playing = [name for name in names if name not in renamed and (played is None or name in played)]
    trained, still = _untrained(mapper, playing)
    scripted = [name for name in still if played and as_script(mapper, own[name], name, info.agents[played[name]])]
    kept = [name for name in playing if name not in scripted]
    for name in kept:
        own[name].config |= {key: it for key, it in mapper.config.items() if key.startswith("observations.")}
        learning(own[name], info.agents[played[name]] if played else info)
    sections = _own_sections(mapper, {name: own[name] for name in kept})
    idle = [name for name in names if name not in (*playing, *renamed)]
    for key in mapper.unread():
        if (policy := mapper.names[key].policy) in (*idle, *renamed, *scripted):
            mapper.record(key, "not needed", f"{policy} has no network here")
    mapper.put("policies", sections, found, how=f"without {', '.join(idle)}, which no agent gets" * bool(idle))
    if mapper.is_offline and len(kept) > 1:
        mapper.record(found.key, "unsupported", "stored episodes train one policy; make the others random or scripted")
    _freeze(mapper, trained, {name: sections[name] for name in still if name in kept})


def _is_random(mapper: Mapper, own: Mapper) -> bool:
    found = own.read(Any, None, "rl_module_spec.module_class", "policy_class")
    if is_random := is_random_module(found.value):
        mapper.record(found.key, "carried over", f"the built-in player {RANDOM}")
    return is_random


def _policy_map(
    mapper: Mapper, info: EnvInfo, mapping: Found, names: list[str], renamed: dict[str, str]
) -> dict[str, Any] | None:
    """Returns an agent of each policy that plays, if that is known."""
    if len(names) == 1 and not renamed:
        mapper.record(mapping.key, "not needed", "there is one policy")
        return None
    if not callable(mapping.value) or not info.agents:
        why = "the env's agents are unknown" if callable(mapping.value) else "a file cannot hold its code"
        mapper.record(mapping.key, "unsupported", f"{why}; {_BY_HAND}")
        return None
    keys = {str(key): key for key in info.agents}
    function = PolicyMap(mapping.value, keys, renamed)
    try:
        answers = {agent: [function.ask(agent, episode) for episode in range(_TRIED_EPISODES)] for agent in keys}
        again = {agent: [function(agent, episode) for episode in range(_TRIED_EPISODES)[::-1]] for agent in keys}
    except Exception as error:
        mapper.record(mapping.key, "unsupported", f"it fails when it is called ({error}); {_BY_HAND}")
        return None
    played = {name: keys[agent] for agent, own in answers.items() for name, _ in own}
    if unknown := sorted(played.keys() - {*names, *renamed.values()}):
        mapper.record(mapping.key, "unsupported", f"it gives {unknown[0]}, which is not in policies")
    elif any([name for name, _ in answers[agent]] != again[agent][::-1] for agent in keys):
        mapper.record(
            mapping.key, "unsupported", f"it keeps state between calls, which workers cannot share; {_BY_HAND}"
        )
    elif any(varies for own in answers.values() for _, varies in own):
        mapper.put("policy_map", function, mapping, how="it is called for each episode, with seeded draws and ids")
        return played
    else:
        mapper.put("policy_map", {agent: own[0][0] for agent, own in answers.items()}, mapping)
        return played
    return None


def _own_sections(mapper: Mapper, own: dict[str, Mapper]) -> dict[str, dict[str, Any]]:
    """Leaves at the top level what all policies agree on, and returns the rest."""
    for name, each in own.items():
        for target, key in each.sources.items():
            if mapper.names[key].policy == name and not target.startswith(POLICY_SECTIONS):
                each.record(key, "unsupported", f"{target} is the same for all policies")
        mapper.entries |= {key: it for key, it in each.entries.items() if mapper.names[key].policy == name}
        for note in each.notes:
            mapper.note(note)
    sections: dict[str, dict[str, Any]] = {name: {} for name in own}
    for target in dict.fromkeys(key for it in (mapper, *own.values()) for key in it.config):
        values = {name: each.config[target] for name, each in own.items() if target in each.config}
        if not target.startswith(POLICY_SECTIONS) or not own:
            continue
        if len(values) == len(own) and len(set(map(repr, values.values()))) == 1:
            mapper.config[target] = next(iter(values.values()))
            continue
        mapper.config.pop(target, None)
        *parents, last = target.split(".")
        for name, value in values.items():
            section = sections[name]
            for parent in parents:
                section = section.setdefault(parent, {})
            section[last] = value
    return sections


def _untrained(mapper: Mapper, names: list[str]) -> tuple[Found, list[str]]:
    found = mapper.read(Any, names, "policies_to_train")
    learns = found.value if callable(found.value) else lambda name, _: name in found.value
    try:
        still = [name for name in names if not learns(name, None)]
    except Exception:  # a function that needs the batch
        mapper.record(found.key, "unsupported", "it depends on more than the policy; call trainer.freeze(NAME) instead")
        return found, []
    mapper.record(found.key, "not needed", "every policy with a network learns")
    return found, still


def _freeze(mapper: Mapper, origin: Found, sections: dict[str, dict[str, Any]]) -> None:
    shared = [key.removeprefix("algorithm.") for key in mapper.config if key.startswith("algorithm.")]
    for section in sections.values():
        own = section.setdefault("algorithm", {})
        own |= {key: 0 for key in (*shared, *own) if key == "lr" or key.endswith("_lr")}
    if sections:
        mapper.record(origin.key, "changed", f"{', '.join(sections)} has a learning rate of 0")
