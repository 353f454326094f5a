"""Starts one algorithm from another's saved policy. They share the actor's layers, under different names."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from steadyrl.config.fine_tuning import is_same_algorithm, squashes
from steadyrl.core.errors import InputError, SettingError
from steadyrl.core.parts import is_bounded
from steadyrl.core.spaces import Space, Spaces
from steadyrl.core.tree import State, Tree
from steadyrl.driver.initial_weights import load_initial_weights, load_weights, source_policies
from steadyrl.learning.learner import Learner
from steadyrl.nets.python_state import without_python_state
from steadyrl.nets.weights import acting_tensors, check_fit, to_arrays

# The start of a tensor's name, and what SAC calls that part. The first that fits counts.
_AS_IN_SAC = {
    "model.policy_body.": "actor.body.",
    "model.policy_layers.": "actor.layers.",
    "model.heads.": "actor.heads.",
    "model.log_std": "actor.log_std",
    "model.recurrent.": "actor.recurrent.",
    "model.network.actor.": "actor.network.",
    "model.network.critic.": "critic.",
    "model.network.": "actor.whole.",
    "actor.head.": "actor.heads.mean.",
    "actor.own.network.": "actor.network.",
}
_OF_THE_ACTOR = "actor.", "history_encoder.", "normalizers.observations."
_SLACK = 0.01  # of the range of an action
_OF_THE_NOISE = "actor.log_std", "actor.heads.log_std."


def start_from(path: Path, learners: Mapping[str, Learner]) -> None:
    """Gives each learner what `initial_weights` has for it."""
    source, alike = source_policies(path), dict(learners)
    saved = source["policies"] if source else {}
    for name, learner in learners.items():
        policy = next(iter(saved.values())) if len(saved) == 1 else saved.get(name)
        if policy and not is_same_algorithm(policy["config"], learner.policy_spec.settings.name):
            try:
                load_weights(alike.pop(name), _transferred(policy, learner, str(path)), str(path))
            except InputError as error:
                raise SettingError("initial_weights", f"cannot be used. {error}") from None
    load_initial_weights(path, alike)


def _transferred(saved: State, learner: Learner, what: str) -> Tree:
    """The learner's tensors, with the saved actor and observation normaliser. If all else fits too, with all of it."""
    tensors = acting_tensors(learner.algorithm)
    own, given = to_arrays(tensors), without_python_state(saved["tensors"])
    spec = learner.policy_spec
    config: Any = {"algorithm": {"name": spec.settings.name}, "model": dict(spec.model)}
    if spec.spaces.continuous and squashes(config) != squashes(saved["config"]):
        verb = "is" if squashes(saved["config"]) else "is not"
        raise InputError(
            f"The best action of {what} {verb} the tanh of its network's output, unlike this run's. Give both the "
            "same model.tanh_mean, which is always true for sac and td3."
        )
    _check_bounds(Spaces.from_state(saved["spaces"]).action, spec.spaces.action, what)
    if given.keys() == own.keys():
        return given
    theirs, ours = _actor_names(given), _actor_names(own)
    if not any(name.startswith("actor.") for name in theirs) or not any(name.startswith("actor.") for name in ours):
        names = saved["config"]["algorithm"]["name"], spec.settings.name
        raise InputError(f"{what} was trained by {names[0]}, whose networks {names[1]} cannot use. Keep its algorithm.")
    if not all(any(name.startswith(_OF_THE_NOISE) for name in names) for names in (theirs, ours)):  # one is TD3's
        theirs, ours = (
            {key: it for key, it in names.items() if not key.startswith(_OF_THE_NOISE)} for names in (theirs, ours)
        )
    check_fit({key: given[it] for key, it in theirs.items()}, {key: tensors[it] for key, it in ours.items()}, what)
    # A user's module may list a layer of its actor under its critic too.
    alike = {name: given[name] for name in own if name.startswith("model.network.") and name in given}
    return own | alike | {ours[key]: given[name] for key, name in theirs.items()}


def _check_bounds(theirs: Space, ours: Space, what: str) -> None:
    """An actor gives ±1 at the bounds, so other bounds would stretch its actions. Those in ±1 are meant to be."""
    for old, new in zip(theirs.parts.values(), ours.parts.values()):
        if old.kind == new.kind == "box" and old.shape == new.shape and is_bounded(new).all():
            bounds, slack = np.array([old.low, old.high]), _SLACK * (new.high - new.low)
            is_same = (abs(bounds - np.array([new.low, new.high])) <= slack).all()
            if not is_same and max(abs(old.low + 1).max(), abs(old.high - 1).max()) > 2 * _SLACK:
                raise InputError(
                    f"{what} acts in {theirs}, so its actions would be stretched to this run's {ours}. Train it with "
                    "this env named, so that it has the same bounds."
                )


def _actor_names(tensors: Tree) -> dict[str, str]:
    """By SAC's name for each."""
    names = {}
    for name in tensors:
        start = next((start for start in _AS_IN_SAC if name.startswith(start)), "")
        names[_AS_IN_SAC.get(start, "") + name.removeprefix(start)] = name
    return {common: name for common, name in names.items() if common.startswith(_OF_THE_ACTOR)}
