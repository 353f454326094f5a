"""What is wrong with an env whose action masks come and go."""

from steadyrl.core.errors import SettingError

_KEY = "spaces.action_mask"


def missing_mask() -> SettingError:
    problem = "is auto, and the env gave an action mask before, but gives none now."
    return SettingError(_KEY, f"{problem} Give one at every step, or set it to optional: then every action is legal.")


def unexpected_mask() -> SettingError:
    problem = "is auto, and the env gives an action mask, but gave none at its reset."
    return SettingError(_KEY, f"{problem} Give one there too, or set it to optional, or to ignored.")
