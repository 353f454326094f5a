"""What follows from an env that is a vector, stepped as one unit."""

from typing import Any

from steadyrl.collect.env_group import EnvInfo
from steadyrl.config.schema import RunSettings
from steadyrl.core.errors import SettingError

_DEFAULT_TICKS = 16


def check_vector(settings: RunSettings, env_info: EnvInfo) -> list[dict[str, Any]]:
    """Returns the event that says which promises still hold."""
    if not (size := env_info.vector_size):
        return []
    if settings.num_envs not in (None, size):
        raise SettingError("num_envs", f"is {settings.num_envs}, but the env is a vector of {size}. Leave it out.")
    if (settings.collect_steps or 0) % size:
        problem = f"is {settings.collect_steps}, but the vector's {size} envs step together."
        raise SettingError("collect_steps", f"{problem} Use a multiple of {size}.")
    if settings.max_episode_steps and not env_info.resets_singly:
        problem = "cannot be kept, since this vector env cannot reset one env alone."
        raise SettingError("max_episode_steps", f"{problem} Set the limit in the env itself.")
    message = (
        f"The env is a vector of {size:,}, stepped as one unit, so at most one worker is used. An unbroken run repeats "
        "from its seed if the env does, on any backend. It cannot be replayed: a resume or a fault cuts every episode "
        "short, and the run is then not exact."
    )
    if not env_info.resets_singly:
        message += " If it resets in the step after an ending, that step is counted, but is no transition."
    return [{"kind": "vector_env", "message": message}]


def whole_ticks(steps: int, usual_envs: int, size: int) -> int:
    """The default `collect_steps` for a vector, from the algorithm's own for its usual number of envs."""
    return size * max(-(-steps // size), min(_DEFAULT_TICKS, steps // usual_envs))
