"""Searches under the names of `ray.tune.search`. Optuna's is in `steadyrl.tune.search.optuna`."""

from steadyrl.tune.search.basic_variant import BasicVariantGenerator, ConcurrencyLimiter

__all__ = ["BasicVariantGenerator", "ConcurrencyLimiter"]
