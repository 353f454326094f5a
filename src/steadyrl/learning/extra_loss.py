"""The user's own term, added to any algorithm's loss."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from steadyrl.core.errors import RunError, SettingError
from steadyrl.core.references import Reference, call_with, parameters_of, user_traceback
from steadyrl.core.spaces import MASK
from steadyrl.nets.algorithm import Algorithm, Loss
from steadyrl.nets.custom import is_users
from steadyrl.nets.weights import NOT_NETWORKS

_KEY, _OFFERED = "algorithm.extra_loss", ("model", "obs", "batch")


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
        features = {key: it for key, it in self._algorithm.observe(batch["obs"]).items() if key != MASK}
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
