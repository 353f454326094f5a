"""Refuses an action space that an algorithm cannot learn, and names an algorithm that can."""

from steadyrl.core.errors import InputError, SettingError
from steadyrl.core.spaces import Spaces


def check_one_discrete(algorithm: str, spaces: Spaces) -> None:
    if spaces.continuous or len(spaces.choices) != 1:
        raise InputError(
            f"{algorithm} needs one Discrete action, and the env's actions are {spaces.action}. "
            f"Set algorithm.name to ppo{'' if spaces.choices else ' or sac'}."
        )


def check_continuous(algorithm: str, spaces: Spaces) -> None:
    if spaces.choices:
        raise InputError(
            f"{algorithm} needs continuous actions, and the env's are {spaces.action}. Use dqn, sac or ppo."
        )
    _check_bounded(algorithm, spaces)


def _check_bounded(algorithm: str, spaces: Spaces) -> None:
    if not spaces.has_action_bounds:
        raise InputError(
            f"{algorithm} needs bounds on every action, and the env's actions are {spaces.action}. Give the env's "
            "action_space a finite low and high that are wider than the best actions, or set algorithm.name to ppo."
        )


def check_continuous_or_one_discrete(algorithm: str, spaces: Spaces) -> None:
    if len(spaces.choices) + bool(spaces.continuous) != 1:
        raise InputError(
            f"{algorithm} needs continuous actions or one Discrete action, and the env's actions are {spaces.action}. "
            "Set algorithm.name to ppo."
        )
    _check_bounded(algorithm, spaces)


def check_offline_actions(spaces: Spaces, algorithm: str, needs: str, *, fits: bool) -> None:
    if not fits:
        others = "cql or iql" if spaces.choices else "iql or td3_bc"
        is_plain = len(spaces.choices) + bool(spaces.continuous) == 1 and spaces.has_action_bounds
        remedy = f"Set algorithm.name to {others if is_plain else 'bc'}."
        raise SettingError("algorithm.name", f"is {algorithm}, which needs {needs}, not {spaces.action}. {remedy}")
