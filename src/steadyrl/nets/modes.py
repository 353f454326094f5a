"""Training mode, for dropout, batch norm and whatever the user's own modules do with it."""

from torch import nn
from torch.jit import ScriptModule

from steadyrl.nets.custom import STAYS_IN_EVAL, is_users
from steadyrl.nets.weights import NOT_NETWORKS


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
