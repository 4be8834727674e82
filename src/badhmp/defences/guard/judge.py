"""The result of a guard's detector."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from badhmp.motion import Positions


@dataclass(frozen=True, eq=False)
class Judgement:
    limbs: list[str | None]
    """For each history, the joint group that raised an alarm, or None."""
    scores: NDArray[np.float32]
    """Above 1 is an alarm."""
    forecasts: Positions
    """The forecasts to use in place of the model's."""
