"""Limits the distance between a model's forecast and the reference's."""

import numpy as np
from numpy.typing import NDArray

from badhmp.motion import Positions

_FLOAT32_EPSILON = float(np.finfo(np.float32).eps)


@np.errstate(invalid="ignore", divide="ignore", over="ignore")
def bound_forecasts(
    forecasts: Positions, reference_forecasts: Positions, alarms: NDArray[np.bool_], max_deviation: float
) -> Positions:
    """Clamps each joint of `forecasts`, `(histories, future, joints, 3)`, to a ball around the reference's.

    A joint that is inside the ball is returned unchanged. A joint that is not finite, and every joint of a
    history in `alarms`, is the reference's. `max_deviation` is in the units of the forecasts.
    """
    reference = reference_forecasts.astype(np.float64)
    deviations = forecasts - reference
    distances = np.sqrt(np.einsum("...c,...c->...", deviations, deviations))[..., None]
    is_inside = (distances <= max_deviation) & ~alarms[:, None, None, None]
    if is_inside.all():
        return forecasts
    # The radius leaves a margin for rounding the result to float32.
    rounding_error = _FLOAT32_EPSILON * (np.abs(reference).max(-1, keepdims=True) + max_deviation)
    radii = np.maximum(0, max_deviation - rounding_error) * ~alarms[:, None, None, None]
    clamped = reference + np.nan_to_num(deviations * (radii / distances), nan=0, posinf=0, neginf=0)
    return np.where(is_inside, forecasts, clamped.astype(np.float32))
