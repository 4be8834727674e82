"""The guard rejects input that it cannot classify, names the cause, and recovers."""

from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import badhmp
from badhmp.predictors import ZeroVelocity
from tests.conftest import add_root_motion
from tests.guards import FPS, HISTORY, create_guard, get_states, push_frames

STORED = Path(__file__).with_name("stored") / "1"
TRANSFORMS = {
    "z-up": (lambda frames, _: frames[..., [0, 2, 1]] * [1, -1, 1], "+Z"),
    "x-up": (lambda frames, _: frames[..., [1, 0, 2]] * [1, -1, 1], "+X"),
    "upside-down": (lambda frames, _: frames * [1, -1, -1], "upside down"),
    "swapped": (lambda frames, skeleton: frames[:, list(skeleton.mirror_indices)], "left and right"),
    "mirrored": (lambda frames, _: frames * [1, 1, -1], "mirrored"),
    "frozen": (lambda frames, _: frames[:1].repeat(len(frames), 0), "frozen"),
}


@pytest.fixture(scope="module")
def world(builtin):
    return add_root_motion(builtin)


@pytest.fixture(scope="module")
def frames(world):
    return world.train.blocks[0][:400]


@pytest.fixture(scope="module")
def shared_guard(world):
    return create_guard(world)


@pytest.fixture
def guard(shared_guard):
    shared_guard.reset()
    return shared_guard


@pytest.fixture(scope="module", params=["world", "removed", "retargeted"])
def stream(request, builtin, world):
    """A guard and valid frames, for each combination of the data's and the model's root convention."""
    dataset = builtin if request.param == "removed" else world
    predictor = ZeroVelocity(builtin.layout) if request.param == "retargeted" else None
    return create_guard(dataset, predictor), dataset.train.blocks[0][:130]


@pytest.mark.parametrize("fault", TRANSFORMS)
def test_faulty_stream_is_bad_input_with_cause_and_recovers(stream, fault):
    (guard, frames), (transform, cause) = stream, TRANSFORMS[fault]
    guard.reset()
    statuses = push_frames(guard, [*transform(frames[:70], guard.layout.skeleton), *frames[70:]])
    assert get_states(statuses[HISTORY - 1 : 70]) == ["bad-input"] * 21
    if (fault, guard.layout.has_root_motion, guard.detector.predictor.layout.has_root_motion) != (
        "x-up",
        True,
        False,
    ):
        assert cause in statuses[69].why
    assert get_states(statuses[70 + HISTORY :]) == ["clear"] * 10


@pytest.mark.parametrize("fault", TRANSFORMS)
def test_fault_in_mid_stream_is_rejected_at_once(guard, frames, fault):
    faulty_frames = TRANSFORMS[fault][0](frames[60:130], guard.layout.skeleton)
    states = get_states(push_frames(guard, [*frames[:60], *faulty_frames]))
    first_index = 66 if fault == "frozen" else 60
    assert states[first_index - 1] == "clear"
    assert set(states[first_index:]) == {"bad-input"}


def test_root_jump_is_bad_input_until_it_leaves_history(guard, frames):
    statuses = push_frames(guard, [*frames[:60], *(frames[60:111] + np.float32([2000, 0, 0]))])
    assert get_states(statuses[59:]) == ["clear", *["bad-input"] * 49, "clear", "clear"]
    assert "root jumps" in statuses[60].why


def test_mirror_image_stays_bad_input_while_limbs_are_nearly_straight(guard, builtin):
    flattened = builtin.train.blocks[0][:170].copy()
    flattened[..., 2] *= -np.interp(np.arange(170), [50, 100], [1, 0.02])[:, None]
    assert set(get_states(push_frames(guard, flattened)[HISTORY - 1 :])) == {"bad-input"}


def test_swapped_arms_are_bad_input(guard, frames):
    skeleton = guard.layout.skeleton
    order = [
        other if "Arm" in name or "Hand" in name else index
        for index, (name, other) in enumerate(zip(skeleton.joint_names, skeleton.mirror_indices, strict=True))
    ]
    assert "arms or the legs" in push_frames(guard, frames[:HISTORY, order])[-1].why


def test_moving_root_is_bad_input_for_guard_without_root(builtin, frames):
    assert "root" in push_frames(create_guard(builtin), frames[:HISTORY])[-1].why


@pytest.mark.parametrize("degrees", [90, -90, 180])
def test_body_may_lie_down_or_invert_after_standing(guard, builtin, degrees):
    frames = builtin.train.blocks[0][:200]
    angles = np.radians(np.interp(np.arange(200), [60, 100], [0, degrees]))[:, None]
    x, y, z = np.moveaxis(frames, -1, 0)
    rotated = np.stack(
        [x, y * np.cos(angles) - z * np.sin(angles), y * np.sin(angles) + z * np.cos(angles)], -1
    )
    assert set(get_states(push_frames(guard, rotated)[HISTORY - 1 :])) == {"clear"}


def test_valid_windows_pass_and_faulty_windows_do_not(stream, builtin, world):
    guard = stream[0]
    histories = (world if guard.layout.has_root_motion else builtin).test[::16][:, :HISTORY]
    for batch, expected in (
        (histories, "clear"),
        (histories * [1, -1, -1], "bad-input"),
        (histories / 1000, "bad-input"),
    ):
        guard.reset()
        assert set(get_states(guard.classify_histories(batch.astype(np.float32)))) == {expected}


@pytest.mark.parametrize("fault", ["z-up", "upside-down", "frozen"])
def test_stored_guard_gets_same_checks(fault):
    """Its skeleton has no ankles or wrists, so no joint shows which side is left."""
    guard, (transform, cause) = badhmp.load_guard(STORED / "guard.safetensors"), TRANSFORMS[fault]
    frames = badhmp.load_dataset(STORED / "set.npz").train[:1][0]
    assert push_frames(guard, frames)[-1].state == "clear"
    guard.reset()
    assert cause in push_frames(guard, transform(frames, guard.layout.skeleton))[-1].why


@pytest.mark.parametrize("offset", [3600, -3600, 0.5, -0.5, 0.15])
@pytest.mark.parametrize("index", [0, 60])
def test_guard_recovers_from_one_wrong_time_stamp(guard, frames, offset, index):
    times = np.arange(70) / FPS
    times[index] += offset
    assert get_states(push_frames(guard, frames[:70], times)[64:]) == ["clear"] * 6


def test_guard_recovers_from_clock_restart(guard, frames):
    states = get_states(push_frames(guard, frames[:120], np.arange(120) % 60 / FPS))
    assert states[59:] == ["clear", "bad-input", *["warming-up"] * 48, *["clear"] * 11]


@settings(max_examples=15)
@given(st.lists(st.floats(), max_size=8))
def test_guard_recovers_from_any_time_stamps(shared_guard, frames, wrong_times):
    shared_guard.reset()
    times = [*wrong_times, *(10 + np.arange(60) / FPS)]
    assert push_frames(shared_guard, frames[: len(times)], times)[-1].state == "clear"


@pytest.mark.parametrize(("step", "first_index"), [(40, 3), (1, 3), (4e-5, 255)])
def test_time_in_wrong_unit_is_bad_input_with_cause(guard, frames, step, first_index):
    statuses = push_frames(guard, frames[:300], np.arange(300) * step)
    assert get_states(statuses) == ["warming-up"] * first_index + ["bad-input"] * (300 - first_index)
    assert "expected seconds" in statuses[-1].why
    assert push_frames(guard, frames[:HISTORY])[-1].state == "clear"


def test_push_accepts_tensors_that_require_grad(guard, frames):
    expected = push_frames(guard, frames[:HISTORY])[-1]
    guard.reset()
    times = (torch.arange(HISTORY, dtype=torch.float64) / FPS).requires_grad_()
    status = push_frames(guard, torch.tensor(frames[:HISTORY], requires_grad=True), times)[-1]
    assert np.array_equal(status.forecast, expected.forecast)


def test_invalid_frame_is_bad_input_and_is_skipped(guard, frames):
    push_frames(guard, frames[:HISTORY])
    frame, collapsed = frames[HISTORY], frames[HISTORY].copy()
    collapsed[4] = 0
    invalid_frames = [frame * np.nan, collapsed, frame[:-1], frame / 1000, None, "text"]
    for time, value in [
        *((2, value) for value in invalid_frames),
        (1, frame),
        (np.nan, frame),
        (None, frame),
    ]:
        status = guard.push(time, value)
        assert (status.state, status.forecast) == ("bad-input", None)
    assert guard.push(2.04, frames[51]).state == "clear"
    assert guard.push(3, frames[52]).state == "warming-up"


@pytest.mark.parametrize(("factor", "state"), [(None, "bad-input"), (np.nan, "alarm"), (1e22, "alarm")])
def test_model_failure_affects_only_its_own_frame(builtin, factor, state):
    frames = builtin.train.blocks[0][:53]

    class FailingPredictor(ZeroVelocity):
        def forecast_batch(self, history):
            forecast = super().forecast_batch(history)
            is_failing = np.isclose(history[:, -1], frames[51], atol=0.01).all((1, 2))
            if is_failing.any() and factor is None:
                raise RuntimeError("out of memory")
            forecast[is_failing] *= factor or 1
            return forecast

    guard = create_guard(builtin, FailingPredictor(builtin.layout))
    pushed = push_frames(guard, frames)
    assert get_states(pushed[49:]) == ["clear", "clear", state, "clear"]
    assert np.allclose(pushed[51].forecast, frames[51]) if factor else "out of memory" in pushed[51].why
    guard.reset()
    assert get_states(guard.replay(zip(np.arange(53) / FPS, frames, strict=True))) == get_states(pushed)
