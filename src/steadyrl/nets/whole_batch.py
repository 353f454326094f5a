"""Lets a loss use a statistic of the whole batch, even where it sees only one shard of it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from torch import Tensor

_widen: ContextVar[Callable[[Tensor], Tensor]] = ContextVar("widen", default=Tensor.detach)


def whole_batch(mean: Tensor) -> Tensor:
    """A mean over the loss's rows becomes that over all shards, without a gradient. With shards, it costs a pass."""
    return _widen.get()(mean)


@contextmanager
def giving_means(of_the_batch: list[Tensor]) -> Iterator[list[Tensor]]:
    """Calls of `whole_batch` return these in turn, and add any that is missing. It yields what they were given."""
    own: list[Tensor] = []

    def widen(mean: Tensor) -> Tensor:
        own.append(mean.detach().float())
        if len(own) > len(of_the_batch):
            of_the_batch.append(own[-1].clone())
        return of_the_batch[len(own) - 1]

    token = _widen.set(widen)
    try:
        yield own
    finally:
        _widen.reset(token)
