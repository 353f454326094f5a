"""Envs of the old `gym` package, or written for its API."""

from typing import Any

import gymnasium
from gymnasium import spaces

from steadyrl.envs.foreign.serve import OldApi, describe, has_old_api
from steadyrl.envs.layers import close_env


def modernised(env: Any) -> Any:
    """A single-agent env with Gymnasium's API and spaces."""
    own_spaces = [getattr(env, name, None) for name in ("observation_space", "action_space")]
    if None in own_spaces or any(map(callable, own_spaces)) or not hasattr(env, "reset"):
        return env  # no such env at all: its adapter will say what it lacks
    if has_old_api(env):
        env = OldApi(env)
    if type(own_spaces[0]).__module__.startswith("gym."):
        env.observation_space, env.action_space = (space_from(describe(space)) for space in own_spaces)
    return env


class AsGymnasium(gymnasium.Env):
    """Gymnasium's wrappers take only its own class of env."""

    def __init__(self, env: Any) -> None:
        self.env, self.observation_space, self.action_space = env, env.observation_space, env.action_space

    @property
    def unwrapped(self) -> Any:
        return getattr(self.env, "unwrapped", self.env)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        return self.env.reset(seed=seed, **({"options": options} if options else {}))

    def step(self, action: Any) -> Any:
        return self.env.step(action)

    def render(self) -> Any:
        return getattr(self.unwrapped, "render", lambda: None)()

    def close(self) -> None:
        close_env(self.env)


def space_from(description: dict[str, Any]) -> spaces.Space:
    match description["type"]:
        case "dict":
            return spaces.Dict({key: space_from(inner) for key, inner in description["spaces"].items()})
        case "tuple":
            return spaces.Tuple([space_from(inner) for inner in description["spaces"]])
        case "box":
            return spaces.Box(description["low"], description["high"], dtype=description["low"].dtype.type)
        case "discrete":
            return spaces.Discrete(description["n"], start=description.get("start", 0))
        case "multi_discrete":
            return spaces.MultiDiscrete(description["n"], start=description.get("start"))
        case "multi_binary":
            return spaces.MultiBinary(description["shape"])
    raise ValueError(f"there is no type of space called {description['type']!r}")
