"""What a learner gives the user's code: its training mode, its extra loss, and the state that it keeps in Python."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from torch.jit import ScriptModule

from steadyrl.core.errors import RunError, SettingError
from steadyrl.core.experience import Feed
from steadyrl.core.references import Reference, call_with, parameters_of, user_traceback
from steadyrl.core.tree import Tree
from steadyrl.nets.algorithm import Algorithm, FeedContext, Loss
from steadyrl.nets.custom import STAYS_IN_EVAL, is_users
from steadyrl.nets.policy_spec import PolicySpec
from steadyrl.nets.python_state import PythonState, packed
from steadyrl.nets.reachable import package_of
from steadyrl.nets.weights import NOT_NETWORKS

_KEY, _OFFERED = "algorithm.extra_loss", ("model", "obs", "batch")


class TrainingMode:
    """Like `train()` and `eval()`, but what was built in evaluation mode stays so, as do targets and averages.

    Calling those on the whole model would cost more than a small update, so only an override of `train` is called.
    """

    def __init__(self, algorithm: nn.Module) -> None:
        all_are_users = not _is_ours(algorithm)
        modules = dict(algorithm.named_modules())
        left = [it for path, it in modules.items() if path.startswith(NOT_NETWORKS) or hasattr(it, STAYS_IN_EVAL)]
        switched = [it for it in modules.values() if not any(it is other for other in left)]
        self._flagged = [it for it in switched if not _is_ours(it) and (all_are_users or _may_care(it))]
        self._scripted = [it for it in self._flagged if isinstance(it, ScriptModule)]
        self._flagged = [it for it in self._flagged if not isinstance(it, ScriptModule)]
        overriding = [it for it in switched if type(it).train is not nn.Module.train]
        within = {id(inner) for it in overriding for child in it.children() for inner in child.modules()}
        self._overriding = [it for it in overriding if id(it) not in within]
        self._left = left if overriding else []

    def __bool__(self) -> bool:
        return bool(self._flagged or self._scripted)

    def __enter__(self) -> None:
        self._set(True)

    def __exit__(self, *details: object) -> None:
        self._set(False)

    @contextmanager
    def paused(self, is_paused: bool) -> Iterator[None]:
        self._set(not is_paused)
        try:
            yield
        finally:
            self._set(True)

    def _set(self, training: bool) -> None:
        for module in self._flagged:
            object.__setattr__(module, "training", training)  # a tenth of the cost of the module's own
        for module in self._scripted:
            module.training = training
        for module in self._overriding:
            module.train(training)
        for module in self._left:
            module.training = False


def _is_ours(module: nn.Module) -> bool:
    return type(module).__module__.startswith("steadyrl.")


def _may_care(module: nn.Module) -> bool:
    home = type(module).__module__
    return not home.startswith("torch.nn.") or home.endswith(("dropout", "batchnorm")) or is_users(module)


class ExtraLoss:
    """The function asks by name for `model`, `obs` and `batch`, and returns a scalar or a dict of them."""

    def __init__(self, reference: Reference, algorithm: Algorithm) -> None:
        self._function, self._algorithm = reference.load(), algorithm
        for name, parameter in parameters_of(self._function).items():
            if name not in _OFFERED and parameter.default is parameter.empty:
                raise SettingError(_KEY, f"asks for `{name}`, but it can only be given {', '.join(_OFFERED)}.")
        networks = (module for name, module in algorithm.named_modules() if not name.startswith(NOT_NETWORKS))
        self._model = next(filter(is_users, networks), algorithm)

    def added_to(self, loss: Loss, batch: dict[str, Any], weight: Tensor) -> Loss:
        keys = self._algorithm.spaces.observation.parts
        features = {key: it for key, it in self._algorithm.observe(batch["obs"]).items() if key in keys}
        obs = next(iter(features.values())) if len(features) == 1 else features
        try:
            result = call_with(self._function, dict(zip(_OFFERED, (self._model, obs, batch))))
        except RuntimeError as error:
            raise RunError(f"{_KEY} failed:\n{user_traceback(error)}") from None
        terms = dict(result) if isinstance(result, Mapping) else {"extra_loss": result}
        for name, term in terms.items():
            if isinstance(term, int | float) and term == 0:  # as before a warm-up has ended
                terms[name] = term = loss.total.new_zeros(())
            if not isinstance(term, Tensor) or term.dim():
                got = list(term.shape) if isinstance(term, Tensor) else type(term).__name__
                raise SettingError(_KEY, f"gives {name} as {got}, but it must be a scalar tensor. Take its mean.")
        return replace(loss, total=loss.total + weight * sum(terms.values()), statistics=loss.statistics | terms)


def state_of_networks(policy_spec: PolicySpec, algorithm: Algorithm, device: str) -> PythonState | None:
    """Watches the Python state of the networks and of the losses. None if all of that is our own code."""
    named = {key: it for key, it in policy_spec.settings if isinstance(it, Reference)}
    losses = {key: reference.load() for key, reference in named.items() if key not in ("name", "optimizer")}
    packages = policy_spec.packages | set(map(package_of, losses.values()))
    sees_all = losses or package_of(type(algorithm)) != "steadyrl"
    untouched = [] if sees_all else [module for module in algorithm.modules() if not is_users(module)]
    return PythonState(algorithm, packages, losses, untouched=untouched, device=device) if packages else None


def state_of_feed(feed: Feed, algorithm: Algorithm, context: FeedContext) -> PythonState | None:
    """Watches the Python state of a user's feed. None if the feed is one of ours, or saves itself."""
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
