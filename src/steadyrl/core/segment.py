"""Large data that never changes, such as a chunk of the replay buffer, as a leaf of a checkpoint's state."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Segment:
    """Written once, and shared by every checkpoint that holds it.

    The owner promises that, since the run started or last resumed, one name has meant one content.
    In a state that was loaded, `read` returns the arrays or raises `Damaged`.
    """

    name: str
    read: Callable[[], dict[str, np.ndarray]]
