"""Missing joints and noise."""

import numpy as np
import pytest

from badhmp.motion.bones import compute_bone_lengths
from badhmp.motion.resample import resample_motion
from benchmarks.sensor import add_noise, drop_joints, hide_ankle, measure_conditions
from tests.conftest import add_root_motion
from tests.guards import HISTORY, LinearExtrapolation, create_guard, get_states, push_frames

HAND, ANKLE = 8, 12


@pytest.fixture(scope="module")
def world(builtin):
    return add_root_motion(builtin)


@pytest.fixture(scope="module")
def shared_guard(world):
    """Its forecast is the last frame after imputation and smoothing."""
    return create_guard(world)


@pytest.fixture
def guard(shared_guard):
    shared_guard.reset()
    return shared_guard


@pytest.fixture(scope="module")
def frames(world):
    start = world.test.starts[0]
    return world.test.blocks[0][start : start + 75]


def get_last_frames(statuses):
    return np.array([status.forecast[0] for status in statuses[HISTORY - 1 :]])


def compute_error(actual, expected):
    return np.linalg.norm(actual - expected, axis=-1).mean()


def test_clean_histories_reach_model_unchanged(guard, world):
    histories = world.test[::32][:, :HISTORY]
    forecasts = [status.forecast[0] for status in guard.classify_histories(histories)]
    assert np.array_equal(forecasts, histories[:, -1])


def test_dropped_joints_are_named_and_estimated(guard, frames):
    dropped = drop_joints(frames, guard.layout.skeleton, np.random.RandomState(0))
    is_missing, statuses = np.isnan(dropped[..., 0]), push_frames(guard, dropped)
    names = np.array(guard.layout.skeleton.joint_names)
    assert [status.imputed for status in statuses] == [tuple(names[mask]) for mask in is_missing]
    assert not any(status.occluded for status in statuses)
    is_missing, expected = is_missing[HISTORY - 1 :], frames[HISTORY - 1 :]
    hold_error = compute_error(frames[HISTORY - 2 : -1][is_missing], expected[is_missing])
    assert compute_error(get_last_frames(statuses)[is_missing], expected[is_missing]) < 0.2 * hold_error


@pytest.mark.parametrize("fps", [30, 100])
def test_dropped_joints_at_another_frame_rate(guard, frames, fps):
    dropped = drop_joints(resample_motion(frames, 25, fps), guard.layout.skeleton, np.random.RandomState(0))
    assert set(get_states(push_frames(guard, dropped, np.arange(len(dropped)) / fps)[2 * fps :])) == {"clear"}


def test_masked_coordinate_makes_joint_missing(guard, frames):
    masked = np.ma.array(frames[:HISTORY])
    masked[-1, 4, 1] = np.ma.masked
    status = push_frames(guard, masked)[-1]
    assert (status.state, status.imputed) == ("clear", ("Head",))


def test_hidden_ankle_keeps_its_bone_lengths(guard, frames):
    hidden, skeleton = frames.copy(), guard.layout.skeleton
    hidden[:, ANKLE] = np.nan
    statuses = push_frames(guard, hidden)
    assert (statuses[3].occluded, statuses[6].occluded, statuses[-1].occluded) == ((), *[("LeftFoot",)] * 2)
    actual, expected = get_last_frames(statuses), frames[HISTORY - 1 :]
    assert np.allclose(
        compute_bone_lengths(actual, skeleton), compute_bone_lengths(expected, skeleton), atol=5
    )


def test_hidden_ankle_is_near_its_true_position(guard, world):
    histories = world.test[::64][:, :HISTORY]
    hidden = hide_ankle(histories, world.layout.skeleton, None)
    ankles = np.array([status.forecast[0, ANKLE] for status in guard.classify_histories(hidden)])
    assert compute_error(ankles, histories[:, -1, ANKLE]) < 30


def test_returning_joint_corrects_history(world, frames):
    """After the gap, the forecast depends on the joint's estimate in the previous frame."""
    guard = create_guard(world, LinearExtrapolation(world.layout), 1e4, max_deviation_mm=1e4)
    with_gap = frames[:60].copy()
    with_gap[45:59, [HAND, HAND + 1]] = np.nan
    *_, during, after = push_frames(guard, with_gap)
    first_estimate = 2 * during.forecast[0, HAND] - during.forecast[1, HAND]
    corrected_estimate = 2 * frames[59, HAND] - after.forecast[0, HAND]
    errors = [compute_error(estimate, frames[58, HAND]) for estimate in (first_estimate, corrected_estimate)]
    assert errors[1] < 0.5 * errors[0]


@pytest.mark.parametrize(
    ("joints", "value", "cause"),
    [
        (range(9), np.nan, "9 of 22 joints"),
        ([6, 10], np.nan, "cannot be oriented"),
        ([4], np.inf, "Head is inf"),
    ],
)
def test_unusable_frames_are_bad_input(guard, frames, joints, value, cause):
    corrupted = frames.copy()
    corrupted[55:65, list(joints)] = value
    statuses = push_frames(guard, corrupted)
    assert (statuses[64].state, statuses[64].forecast) == ("bad-input", None) and cause in statuses[64].why


def test_missing_joint_hides_neither_wrong_units_nor_frozen_sensor(guard, frames):
    hidden = frames[:HISTORY].copy()
    hidden[:, ANKLE] = np.nan
    assert "frozen" in push_frames(guard, hidden[:1].repeat(HISTORY, 0))[-1].why
    assert "expected positions in mm" in guard.push(2, hidden[0] / 10).why


def test_noise_is_reduced(guard, frames):
    noisy = add_noise(frames, guard.layout.skeleton, np.random.RandomState(0))
    expected = frames[HISTORY - 1 :]
    smoothed_error = compute_error(get_last_frames(push_frames(guard, noisy)), expected)
    assert smoothed_error < 0.6 * compute_error(noisy[HISTORY - 1 :], expected)


@pytest.mark.parametrize(("factors", "offset", "cause"), [([1, -1, -1], 0, "rotates"), (1, 2000, "jumps")])
def test_smoothing_does_not_hide_discontinuity(guard, frames, factors, offset, cause):
    noisy = add_noise(frames, guard.layout.skeleton, np.random.RandomState(0))
    statuses = push_frames(guard, [*noisy[:60], *(noisy[60:] * factors + offset)])
    assert get_states(statuses[59:]) == ["clear", *["bad-input"] * 15] and cause in statuses[60].why


def test_every_condition_gives_forecasts_without_false_alarms(world, frames):
    """The threshold is 1.3 times the largest clean score, which unfiltered noise exceeds."""
    predictor = LinearExtrapolation(world.layout)
    histories = np.stack([frames[start : start + HISTORY] for start in range(26)])
    max_score = create_guard(world, predictor, 1).detector.compare_forecasts(histories).scores.max()
    guard = create_guard(world, predictor, 1.3 * max_score)
    noisy = add_noise(histories, world.layout.skeleton, np.random.RandomState(0))
    assert guard.detector.compare_forecasts(noisy).scores.max() > 1
    accelerated = histories[:4] + np.arange(HISTORY, dtype=np.float32)[:, None, None] * np.float32(
        [0, 200, 0]
    )
    for name, metrics in measure_conditions(guard, [frames], accelerated).items():
        assert (metrics["forecast_fraction"], metrics["false_frames"], metrics["caught"]) == (1, 0, 4), name
