"""Converts RLlib's experiments and configs. Only the user's own RLlib classes need Ray. See docs/from-rllib.md.

`experiments` runs a conversion. It gives a `Mapper` (`keys`, `stacks`) to each `translate_*` function in turn.
Each reads its own keys, and `unmapped` accounts for the rest. `episodes`, `running_callbacks`, `stand_ins` and
`attributes` run during training, as does `nets/custom_rllib.py`.
"""

from steadyrl.config.conversion import Conversion
from steadyrl.rllib.experiments import convert, experiments_in, from_rllib, is_rllib
from steadyrl.rllib.results import own_metric, under_rllibs_names

__all__ = ["Conversion", "convert", "experiments_in", "from_rllib", "is_rllib", "own_metric", "under_rllibs_names"]
