"""All of the user's code that one learner runs, and the state that it keeps in Python."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from steadyrl.core.errors import RunError
from steadyrl.core.experience import Feed
from steadyrl.core.references import Reference
from steadyrl.core.tree import Tree
from steadyrl.learning.update import Update
from steadyrl.nets.actor import PolicySpec
from steadyrl.nets.algorithm import Algorithm, FeedContext
from steadyrl.nets.custom import is_users
from steadyrl.nets.python_state import PythonState, packed
from steadyrl.nets.reachable import package_of

_MOST_NAMED = 8


def state_of_networks(policy_spec: PolicySpec, algorithm: Algorithm, device: str) -> PythonState | None:
    """And of the losses. None if all of that is our own code."""
    named = {key: it for key, it in policy_spec.settings if isinstance(it, Reference)}
    losses = {key: reference.load() for key, reference in named.items() if key not in ("name", "optimizer")}
    packages = policy_spec.packages | set(map(package_of, losses.values()))
    sees_all = losses or package_of(type(algorithm)) != "steadyrl"
    untouched = [] if sees_all else [module for module in algorithm.modules() if not is_users(module)]
    return PythonState(algorithm, packages, losses, untouched=untouched, device=device) if packages else None


def state_of_feed(feed: Feed, algorithm: Algorithm, context: FeedContext) -> PythonState | None:
    """None if it is one of ours, or saves itself."""
    if package_of(type(feed)) == "steadyrl" or package_of(type(feed).state) != "steadyrl":
        return None
    saved_elsewhere = [*algorithm.modules(), *algorithm.parameters(), *algorithm.buffers(), context.generator]
    return PythonState(nn.Module(), [package_of(type(feed))], {"feed": feed}, skip=saved_elsewhere)


def arrays_for_acting(python: PythonState | None) -> Tree:
    return packed(state) if python and (state := python.state(acting=True)) else {}


def arrays_for_actors(python: PythonState) -> Tree:
    """Unlike a save, this may fail: an actor must not go on with another function than the learner's."""
    arrays = arrays_for_acting(python)
    for place, what in python.unsent.items():
        if callable(python[place]):
            raise RunError(
                f"{place} has become {what}, which cannot be sent to the actors. Make every alternative in the "
                "constructor, and switch between them with a flag."
            )
    return arrays


def warnings_about(update: Update, python: PythonState | None) -> Iterator[tuple[str, str]]:
    """Each with its kind of event."""
    if names := update.without_gradient:
        remedy = "If that is meant, use requires_grad_(False); if not, look for a detach, a no_grad or an unused layer."
        yield "no_gradient", f"No gradient has reached {_listed(names)} so far, so they do not learn. {remedy}"
    if python and update.strangers:
        paths: dict[int, Any] = {id(tensor): path for path, tensor in python.reachable.tensors.items()}
        names = sorted({paths.get(id(it), "parameters made during training") for it in update.strangers})
        problem = f"The loss depends on {_listed(names)}, which the model was not built with, so they do not learn."
        yield "not_optimized", f"{problem} Make them in its constructor, or use requires_grad_(False)."
    if python and python.unsent:
        problem = f"Actors and saved policies lack what {_listed(list(map(str, python.unsent)))} has come to hold."
        yield "state_not_sent", f"{problem} If acting reads that, make it in the model's constructor."


def _listed(names: list[str]) -> str:
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {more} more" if more > 0 else "")
