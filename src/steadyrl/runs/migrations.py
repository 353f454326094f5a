"""Every change to a stored format. What an earlier release wrote is brought up to date here, as it is read.

Format 2 records how the env's spaces are read, and each observation key's spec. Format 1 had fixed rules for both.
It keeps the state of callbacks by name, and no longer by place. The replay buffer's column `q` is `extras/q`.
"""

import json
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from steadyrl.core.errors import Damaged
from steadyrl.core.tree import Segment, State, Tree, dotted, merged, numbered

FORMAT_VERSION = 2


def _has(section: str) -> Callable[[dict[str, Any]], bool]:
    return lambda policy: any(f"{key}.".startswith(f"{section}.") for key in policy)


def _explores(policy: dict[str, Any]) -> bool:
    """Runs with `data` are new enough to have these settings, unless they are offline and explore nothing."""
    return not policy["data"]


def _normalizes_like_ppo(policy: dict[str, Any]) -> bool:
    return "algorithm.kl_penalty" in policy and bool(policy.get("algorithm.normalize_advantages"))


# A policy's settings that a stored config may be too old to have. For each: the value with which the run continues as
# it was, and what must hold of the policy's other settings for it to have a use.
_LATER_SETTINGS: dict[str, tuple[Any, list[Callable[[dict[str, Any]], bool]]]] = {
    "algorithm.noise_exponent": (0.0, [_explores, _has("actions")]),
    "algorithm.curiosity": (0.0, [_explores]),
    "algorithm.replay.hindsight": (False, [_has("algorithm.replay")]),
    "algorithm.random_start": (True, [_has("algorithm.replay")]),
    "algorithm.munchausen": (0.0, [_has("algorithm.dueling")]),
    "algorithm.advantage_floor": (0.0, [_normalizes_like_ppo]),
    "model.orthogonal_init": (True, [_has("model.shared")]),
}


def upgraded_policies(state: State) -> State:
    """The content of `policy/`."""
    if state["format_version"] >= 2:
        return state
    policies = {}
    for name, policy in state["policies"].items():
        specs = _format_1_specs(policy["spaces"], policy["config"]["observations"])
        config = merged(policy["config"], {"observations": {"specs": specs}})
        policies[name] = policy | {"config": config, "spaces": _without_paddings(policy["spaces"])}
    return state | {"format_version": 2, "policies": policies}


def upgraded_checkpoint(state: State) -> State:
    """A checkpoint has the format of the policy in it."""
    if "policy" not in state:
        return state
    setup, config = state["setup"], json.loads(state["setup"]["config"])
    config = _overridden(config, later_settings(config))
    if state["policy"]["format_version"] >= 2:
        return state | {"setup": setup | {"config": json.dumps(config)}}
    policies = upgraded_policies(state["policy"])
    config = _overridden(config, config_overrides(config, policies))
    spaces = {agent: _without_paddings(own) for agent, own in setup["spaces"].items()}
    hooks = state["run"]["hooks"] | {"Callbacks": _by_name(state["run"]["hooks"]["Callbacks"], config)}
    setup = setup | {"config": json.dumps(config), "spaces": spaces}
    return state | {"policy": policies, "setup": setup, "run": state["run"] | {"hooks": hooks}}


def upgraded_fetch(fetch: Callable[[str, str], Segment]) -> Callable[[str, str], Segment]:
    """Of two policies' segments of one name, format 1 stored only the first, and gave its place for both."""
    places: set[str] = set()

    def never_stored() -> NoReturn:
        raise Damaged("release 0.1.0 saved another policy's rows in their place.")

    def fetch_once(name: str, place: str) -> Segment:
        if place in places:
            return Segment(name, never_stored)
        places.add(place)
        return fetch(name, place)

    return fetch_once


def upgraded_replay_rows(rows: Tree) -> Tree:
    """A segment is shared by later checkpoints, so it may be older than the checkpoint that names it."""
    return {"extras/q" if path == "q" else path: column for path, column in rows.items()}


def config_overrides(config: dict[str, Any], policies: State) -> dict[str, Any]:
    """What a format 1 `config.yaml` left unsaid, by dotted path. `policies` are the run's."""
    if "spaces" in config:  # rewritten already
        return {}
    saved = policies["policies"]
    masked = {policy["spaces"]["masked"] for policy in saved.values()}
    mask = "auto" if len(masked) > 1 else "optional" if True in masked else "ignored"
    reading = {"max_length": 64, "max_edges": 256, "action_mask": mask}
    return {"spaces": reading | {"action_order": "sorted"}, "numerics.reproducible": True} | {
        f"{f'policies.{name}.' * ('policies' in config)}observations.specs": policy["config"]["observations"]["specs"]
        for name, policy in saved.items()
    }


def later_settings(config: dict[str, Any]) -> dict[str, Any]:
    """Those that a stored config of any format lacks, by dotted path."""
    said = dotted(config)
    owners = [path.removesuffix("algorithm.name") for path in said if path.endswith("algorithm.name")]
    found = {"numerics.shards": 1} if "numerics" in config and "numerics.shards" not in said else {}
    for owner in (owner for owner in owners if not owner or owner.startswith("policies.")):
        own = {key.removeprefix(owner): it for key, it in said.items() if key.startswith(owner)}
        own["data"] = config.get("data")
        for path, (value, conditions) in _LATER_SETTINGS.items():
            if path not in own and all(holds(own) for holds in conditions):
                found[owner + path] = value
    return found


def _overridden(config: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    for path, value in overrides.items():
        for section in reversed(path.split(".")):
            value = {section: value}
        config = merged(config, value)
    return config


def _by_name(callbacks: list[Any], config: dict[str, Any]) -> State:
    """An object that was given in Python has no name in the config, and keeps its place as one."""
    names = numbered(name.rpartition(":")[2] for name in config.get("callbacks", ()))
    keys = (str(place) if name.startswith("<object>") else name for place, name in enumerate(names))
    return {key: own for key, own in zip(keys, callbacks) if own is not None}


def _without_paddings(spaces: State) -> State:
    return spaces | {side: spaces[side] | {"paddings": []} for side in ("observation", "action")}


def _format_1_specs(spaces: State, observations: dict[str, Any]) -> dict[str, Any]:
    """Any box of three dimensions, or of two that holds bytes, was an image if both sides were at least 8."""
    specs = {}
    for part in spaces["observation"]["parts"]:
        shape, is_bytes = part["high"].shape, part["high"].dtype == np.uint8
        channels_last = len(shape) == 3 and shape[0] >= shape[2]
        sides = shape[:2] if channels_last else shape[-2:]
        kind = {"box": "vector", "multi_binary": "binary"}.get(part["kind"], "one_hot")
        spec: dict[str, Any] = {"kind": kind, "channel_axis": "none", "dtype": "float32"}
        if kind == "vector" and (len(shape) == 3 or (len(shape) == 2 and is_bytes)) and min(sides) >= 8:
            scale = 1 / max(1, int(part["high"].max())) if is_bytes and not observations["normalize"] else 1.0
            spec |= {"kind": "image", "channel_axis": "last" if channels_last else "first", "scale": scale}
        specs[part["key"]] = spec
    return specs
