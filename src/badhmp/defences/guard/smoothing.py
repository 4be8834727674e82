"""Removes sensor noise from a history with a Wiener filter, which leaves a clean history unchanged.

The filter is diagonal in a basis of the trusted motion: principal components over time, and over the joint
coordinates in the local frame. The noise is measured by third differences along the components in which the
trusted motion moves least.
"""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from badhmp.motion import Layout, Positions
from badhmp.motion.heading import compute_heading, to_local_frame

_DIFFERENCE_ORDER = 3
_MEDIAN_SQUARED_DIFFERENCE = 20 * 0.455
"""Of unit white noise: the third difference's variance, times the median of a squared standard normal."""
_MIN_VARIANCE = 1e-4
"""In mm². A component with less is constant."""
_NOISE_FLOOR_QUANTILE, _NOISE_FLOOR_FACTOR, _MIN_NOISE_FLOOR = 0.99, 1.5, 0.25
_SIGNAL_SCALES = (4.0 ** np.arange(-3, 3)).astype(np.float32)[:, None, None]
"""Candidates for a component's variance in one history, relative to the trusted motion's."""
_MAX_CORRECTION = 3.0
"""Of a coefficient, in standard deviations of the noise. It keeps motion that the trusted data lacks."""


def _center_histories(local_histories: Positions) -> Positions:
    coordinates = local_histories.reshape(*local_histories.shape[:-2], -1)
    centered: Positions = coordinates - coordinates.mean(-2, keepdims=True)
    return centered


def _compute_principal_axes(samples: Positions) -> Positions:
    """Orthonormal columns, in ascending order of the second moment along the last axis of `samples`."""
    rows = samples.reshape(-1, samples.shape[-1]).astype(np.float64)
    return np.linalg.eigh(rows.T @ rows)[1].astype(np.float32)


def _select_quiet_components(variances: Positions) -> NDArray[np.intp]:
    """The half of the joint components that vary least, without the constant ones."""
    varying = np.flatnonzero(variances.mean(0) > _MIN_VARIANCE)
    return varying[: (len(varying) + 1) // 2]


def _estimate_noise_variance(components: Positions) -> float:
    """`components` is `(frames, components)`. The median ignores a discontinuity."""
    squares = np.square(np.diff(components, _DIFFERENCE_ORDER, axis=0)).ravel()
    middle = len(squares) // 2
    return float(np.partition(squares, middle)[middle]) / _MEDIAN_SQUARED_DIFFERENCE if len(squares) else 0.0


def fit_smoothing(windows: Positions, layout: Layout) -> dict[str, Positions]:
    """The statistics of `NoiseSmoother`, from trusted `windows`."""
    histories = _center_histories(to_local_frame(windows[:, : layout.history], layout))
    joint_basis = _compute_principal_axes(np.diff(histories, axis=1))
    components = histories @ joint_basis
    deviations = np.sqrt(np.square(components).mean((0, 1)) + _MIN_VARIANCE)
    time_basis = _compute_principal_axes((components / deviations).swapaxes(1, 2))
    variances = np.square(time_basis.T @ components).mean(0)
    estimates = list(map(_estimate_noise_variance, components[..., _select_quiet_components(variances)]))
    noise_floor = max(_MIN_NOISE_FLOOR, _NOISE_FLOOR_FACTOR * np.quantile(estimates, _NOISE_FLOOR_QUANTILE))
    return {
        "joint_basis": joint_basis,
        "time_basis": time_basis,
        "variances": variances,
        "noise_floor": np.array([noise_floor], np.float32),
    }


def get_smoothing_shapes(layout: Layout) -> dict[str, tuple[int, ...]]:
    coordinate_count = 3 * len(layout.skeleton)
    return {
        "joint_basis": (coordinate_count, coordinate_count),
        "time_basis": (layout.history, layout.history),
        "variances": (layout.history, coordinate_count),
        "noise_floor": (1,),
    }


class NoiseSmoother:
    def __init__(self, layout: Layout, statistics: Mapping[str, Positions]) -> None:
        self._layout, self._noise_floor = layout, float(statistics["noise_floor"][0])
        self._joint_basis, self._time_basis = statistics["joint_basis"], statistics["time_basis"]
        self._quiet_components = _select_quiet_components(statistics["variances"])
        self._signal_variances = _SIGNAL_SCALES * (np.abs(statistics["variances"]) + _MIN_VARIANCE)

    def smooth_history(self, history: Positions) -> Positions:
        """Returns `history` itself if it has no more noise than the trusted motion."""
        heading = compute_heading(history, self._layout)
        local_history = heading.to_local(history) if heading else history
        components = _center_histories(local_history) @ self._joint_basis
        noise_variance = _estimate_noise_variance(components[:, self._quiet_components]) - self._noise_floor
        if not noise_variance > 0:
            return history
        coefficients = self._time_basis.T @ components
        # Each joint component averages the filters of all signal scales, weighted by their likelihoods.
        total_variances = self._signal_variances + noise_variance
        costs = (np.square(coefficients) / total_variances + np.log(total_variances)).sum(1, keepdims=True)
        likelihoods = np.exp((costs.min(0) - costs) / 2)
        noise_fractions = noise_variance * (likelihoods / total_variances).sum(0) / likelihoods.sum(0)
        max_correction = _MAX_CORRECTION * noise_variance**0.5
        corrections = (coefficients * noise_fractions).clip(-max_correction, max_correction)
        noise = (self._time_basis @ corrections @ self._joint_basis.T).reshape(history.shape)
        smoothed: Positions = history - (heading.rotate_to_world(noise) if heading else noise)
        return smoothed
