"""The returned forecast stays near the reference's, in the caller's units and axes."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import badhmp
from badhmp.defences.guard.bound import bound_forecasts
from badhmp.formats.recording import UNITS
from badhmp.motion import Convention
from badhmp.predictors import ZeroVelocity
from badhmp.predictors.external.model_spec import ModelSpec
from tests.conftest import add_root_motion
from tests.guards import HISTORY, LinearExtrapolation, create_guard, get_states, push_frames

ANY_FLOATS = st.floats(width=32) | st.floats(-500, 500, width=32)
DEVIATIONS = st.floats(0, 1000)


class OffsetPredictor(ZeroVelocity):
    offsets = torch.zeros(1)

    def forecast_batch(self, history):
        return super().forecast_batch(history) + self.offsets


class NoAlarm:
    def compute_scores(self, histories, forecasts, reference_forecasts):
        return torch.zeros(len(histories))


def compute_distances(forecast, reference):
    return np.linalg.norm(forecast.astype(np.float64) - reference, axis=-1)


def to_metres_z_up(positions):
    return positions[..., [0, 2, 1]] * [1, -1, 1] / 1000


def test_joint_is_clamped_along_its_own_direction():
    reference = np.full((2, 1, 3, 3), 10, np.float32)
    forecasts = reference + np.float32([[3, 4, 0], [30, 40, 0], [np.nan, 0, 0]])
    bounded = bound_forecasts(forecasts, reference, np.array([False, True]), 10)
    assert np.allclose(bounded[0, 0] - 10, [[3, 4, 0], [6, 8, 0], [0, 0, 0]], atol=1e-4)
    assert np.array_equal(bounded[1], reference[1])


@given(
    arrays(np.float32, (2, 2, 3, 3), elements=ANY_FLOATS),
    arrays(np.float32, (2, 2, 3, 3), elements=st.floats(-(2**40), 2**40, width=32)),
    DEVIATIONS,
)
def test_bound_holds_after_rounding(offsets, reference, max_deviation):
    with np.errstate(over="ignore", invalid="ignore"):
        forecasts = reference + offsets
    bounded = bound_forecasts(forecasts, reference, np.zeros(2, bool), max_deviation)
    assert (compute_distances(bounded, reference) <= max_deviation).all()
    is_inside = compute_distances(forecasts, reference) < max_deviation
    assert np.array_equal(bounded[is_inside], forecasts[is_inside])


@pytest.fixture(scope="module", params=["removed", "world", "retargeted"])
def stream(request, builtin):
    """A guard that raises no alarm for a finite forecast, and a history. One model has half the body size."""
    dataset = builtin if request.param == "removed" else add_root_motion(builtin)
    scaled_layout = replace(builtin.layout, convention=Convention(body_scale=0.5, root="removed"))
    predictor = OffsetPredictor(scaled_layout if request.param == "retargeted" else dataset.layout)
    return create_guard(dataset, predictor, threshold=NoAlarm()), dataset.train.blocks[0][:HISTORY]


@given(
    offsets=arrays(np.float32, (25, 22, 3), elements=ANY_FLOATS),
    max_deviation_mm=DEVIATIONS,
    units=st.sampled_from(list(UNITS)),
)
def test_bound_holds_for_any_model_output(stream, offsets, max_deviation_mm, units):
    guard, history = stream[0].with_coordinates(units=units), stream[1][None] / UNITS[units]
    guard.detector.predictor.offsets = torch.zeros(1)
    (expected,) = guard.classify_histories(history)  # The model now equals the reference.
    guard.detector = replace(guard.detector, max_deviation_mm=max_deviation_mm)
    guard.detector.predictor.offsets = torch.from_numpy(offsets)
    (status,) = guard.classify_histories(history)
    assert np.array_equal(status.reference_forecast, expected.forecast)
    assert compute_distances(status.forecast, expected.forecast).max() <= max_deviation_mm / UNITS[units]
    assert np.isfinite(offsets).all() or status.state == "alarm"


@pytest.fixture(scope="module")
def world(builtin):
    return add_root_motion(builtin)


@pytest.fixture(scope="module")
def guard(world):
    return create_guard(world, LinearExtrapolation(world.layout), threshold_mm=1e4, max_deviation_mm=50)


def test_detector_bounds_forecasts_without_a_guard(guard, world):
    scores, forecasts, references = guard.detector.compare_forecasts(world.test[:8][:, :HISTORY])
    assert scores.max() < 1 and 49.9 < compute_distances(forecasts, references).max() <= 50


def test_frames_and_forecasts_are_in_requested_coordinates(guard, world):
    frames = world.train.blocks[0][:HISTORY]
    expected = push_frames(guard.with_coordinates(), frames)[-1]
    actual = push_frames(guard.with_coordinates(units="m", up="z"), to_metres_z_up(frames))[-1]
    assert actual.score == pytest.approx(expected.score, rel=1e-2)
    assert np.allclose(actual.forecast, to_metres_z_up(expected.forecast), atol=1e-4)
    mirrored = push_frames(guard.with_coordinates(up="y:left-handed"), frames * [-1, 1, 1])[-1]
    assert np.array_equal(mirrored.forecast * [-1, 1, 1], expected.forecast)
    assert "expected +Z" in push_frames(guard.with_coordinates(up="z"), frames)[-1].why


def test_model_coordinates_come_from_its_description(world):
    model = badhmp.wrap(lambda history: history[:, -1:].repeat(25, 1), ModelSpec(world.layout, 1000, "z"))
    guard = create_guard(world, model).with_coordinates(units="model", up="model")
    frames = to_metres_z_up(world.train.blocks[0][:HISTORY])
    assert (guard.units, guard.up) == ("m", "z")
    assert np.allclose(push_frames(guard, frames)[-1].forecast, frames[-1], atol=1e-5)


@pytest.mark.parametrize("declared", UNITS)
@pytest.mark.parametrize("body_size", [0.85, 1.15])
def test_wrong_units_are_never_clear(guard, world, declared, body_size):
    for actual, mm_per_unit in UNITS.items():
        frames = world.train.blocks[0][:HISTORY] * body_size / mm_per_unit
        converted = guard.with_coordinates(units=declared)
        statuses = [push_frames(converted, frames)[-1], *converted.classify_histories(frames[None])]
        assert get_states(statuses) == ["clear" if actual == declared else "bad-input"] * 2
        assert actual == declared or f"expected positions in {declared}" in statuses[0].why


@pytest.mark.parametrize("keywords", [{"units": "furlong"}, {"units": 0}, {"up": "w"}, {"up": 2}])
def test_unknown_coordinates_are_input_error(guard, keywords):
    with pytest.raises(badhmp.InputError, match="unknown"):
        guard.with_coordinates(**keywords)
