"""Reads RL Zoo's hyperparameter files, without Stable-Baselines3. See docs/from-sb3.md."""

from steadyrl.zoo.entries import convert, entries_in, from_zoo, is_zoo

__all__ = ["convert", "entries_in", "from_zoo", "is_zoo"]
