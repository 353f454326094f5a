"""Reads RLlib's experiments and configs, without Ray. See docs/from-rllib.md."""

from steadyrl.config.conversion import Conversion
from steadyrl.rllib.experiments import convert, experiments_in, from_rllib, is_rllib

__all__ = ["Conversion", "convert", "experiments_in", "from_rllib", "is_rllib"]
