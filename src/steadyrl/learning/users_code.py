"""All of the user's code that one learner runs, and the state that it keeps in Python."""

from torch import nn

from steadyrl.core.errors import RunError
from steadyrl.core.experience import Feed
from steadyrl.core.references import Reference
from steadyrl.core.tree import Tree
from steadyrl.nets.algorithm import Algorithm, FeedContext
from steadyrl.nets.custom import is_users
from steadyrl.nets.policy_spec import PolicySpec
from steadyrl.nets.python_state import PythonState, packed
from steadyrl.nets.reachable import package_of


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


def arrays_for_acting(python: PythonState) -> Tree:
    return packed(state) if (state := python.state(acting=True)) else {}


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
