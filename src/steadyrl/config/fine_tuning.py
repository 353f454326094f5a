"""The defaults of a run with `initial_weights`: that policy's own model, and a start that does not undo it."""

from collections.abc import Mapping
from typing import Any

from steadyrl.algorithms import BUILT_IN
from steadyrl.config.policies import PolicyConfig
from steadyrl.core.references import Code
from steadyrl.core.settings import Mutability, Schedule, Scheduled, value_at

_SQUASHING = ("sac", "td3", "td7", "td3_bc", "iql")  # their best action is always the tanh of the network's output
_NOT_INHERITED = ("name", "specs", "config", "memory_config", "initial_values")
_OF_THE_BODY = "hidden", "activation", "layer_norm", "layer_norm_epsilon", "actor_keys", "memory", "memory_size"
_OF_IMAGES = "conv", "conv_activation", "image_features"
_OF_THE_HEAD = "head_hidden", "head_activation", "head_layer_norm", "std", "log_std_bounds", "mean_limit"
_OF_THE_POLICY = *_OF_THE_BODY, *_OF_IMAGES, *_OF_THE_HEAD
_OF_THE_CRITICS = "twin_critics", "dueling", "distributional", "atoms"
_HELD_ITERATIONS, _HELD_UPDATES = 5, 5000


def squashes(config: Mapping[str, Any]) -> bool:
    """Whether a saved policy with these sections puts its best action through a tanh."""
    return config["algorithm"]["name"] in _SQUASHING or bool(config["model"].get("tanh_mean"))


def is_same_algorithm(config: Mapping[str, Any], name: Any) -> bool:
    """A user's own is taken to be whatever was saved, since its networks must fit as they are."""
    theirs = config["algorithm"]["name"]
    return theirs == name or not all(it in list(BUILT_IN) for it in (theirs, name))


def inherited_defaults(policy: PolicyConfig, source: Mapping[str, Any]) -> dict[str, Any]:
    """What the saved policy's sections say of its networks. Never its code, which a run does not trust."""
    if not source:
        return {}
    said = {section: dict(source.get(section, {})) for section in policy.classes}
    if is_same_algorithm(source, policy.given["algorithm"]["name"]):
        shaping = (key for key in said["algorithm"] if policy.algorithm.Settings.mutability(key) is Mutability.FIXED)
        said["algorithm"] = {key: said["algorithm"][key] for key in shaping}
        said["observations"].pop("normalize_until", None)
    else:
        said["algorithm"] = {key: it for key, it in said["algorithm"].items() if key in _OF_THE_CRITICS}
        said["model"] = {key: it for key, it in said["model"].items() if key in _OF_THE_POLICY}
        said["model"] |= {"tanh_mean": squashes(source), "shared": False}
        if "log_std_bounds" not in said["model"]:  # a deterministic policy, whose noise was about this large
            said["model"]["initial_log_std"] = -2.0
        said["observations"]["normalize_until"] = 0  # the actor is held still, and could not follow a drift
    return {
        section: {key: it for key, it in said[section].items() if _is_plain(key, it, cls.model_fields)}
        for section, cls in policy.classes.items()
    }


def _is_plain(key: str, value: Any, fields: Mapping[str, Any]) -> bool:
    if key not in fields or key in _NOT_INHERITED:
        return False
    return value in ("lstm", "gru") or not any(isinstance(mark, Code) for mark in fields[key].metadata)


def gentle_start(settings: Any, collect_steps: int) -> dict[str, Any]:
    """The policy acts from the first step, and is held still until its critic has learned what it is worth.

    `settings` are the algorithm's, as they would be without this.
    """
    if hasattr(settings, "learning_starts"):
        rate = value_at(settings.updates_per_step, settings.learning_starts)
        held = settings.learning_starts + round(_HELD_UPDATES / (rate or 1))
    else:
        held = _HELD_ITERATIONS * collect_steps
    rising = _rising(settings.lr, held, 3 * held)
    wanted = {"actor_lr": rising, "alpha_lr": rising, "initial_alpha": 0.01, "random_start": False}
    # The critic has seen only this policy's actions, and is wrong about the others until the actor has tried them.
    wanted["cloning_coef"] = (held, 30.0), (2 * held, 3.0), (3 * held, 1.0), (5 * held, 0.0)
    if "epsilon" in type(settings).model_fields and "epsilon" in settings.model_fields_set:
        wanted["epsilon"] = value_at(settings.epsilon, 2**62)
    return {"algorithm": {key: it for key, it in wanted.items() if key in type(settings).model_fields}}


def _rising(rate: Scheduled, start: int, end: int) -> Schedule:
    """0 until `start`, and `rate` from `end`."""
    later = [point for point in rate if point[0] > end] if isinstance(rate, tuple) else []
    return (start, 0.0), (end, value_at(rate, end)), *later
