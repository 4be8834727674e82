"""Calibration, alarms, replay and saving."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import badhmp
from badhmp.defences.audit.findings import Audit, Suspect
from badhmp.defences.guard.reference_guard import ReferenceGuard
from badhmp.defences.guard.serialization import encode_guard
from badhmp.defences.kinds import Auditor
from badhmp.defences.setting import UntestableError
from badhmp.motion.resample import resample_motion
from badhmp.predictors.external.model_spec import ModelSpec
from tests.conftest import SHORT_DISTILLATION, add_root_motion, save_plain_npz
from tests.guards import HISTORY, BoneBackdoor, create_guard, get_states, push_frames

STORED = Path(__file__).with_name("stored")
METHOD = ReferenceGuard(distillation=SHORT_DISTILLATION)


def build_model(layout):
    return BoneBackdoor(layout.skeleton)


def wrap_module(module, dataset):
    return badhmp.wrap(module, ModelSpec(dataset.layout))


@pytest.fixture(scope="module")
def module(builtin):
    return build_model(builtin.layout)


@pytest.fixture(scope="module")
def frames(builtin):
    return builtin.train.blocks[0][:200]


@pytest.fixture(scope="module")
def calibration(module, small, tmp_path_factory):
    path = tmp_path_factory.mktemp("guard") / "guard.safetensors"
    return badhmp.guard(module, small, method=METHOD, out=path, false_alarms_per_hour=2, max_deviation_mm=400)


@pytest.fixture
def replay_frames(calibration, builtin, tmp_path, command):
    def run_command(frames, fps=25, skeleton=builtin.layout.skeleton, guard_path=calibration["out"]):
        input_path = save_plain_npz(tmp_path / "input.npz", frames, skeleton, fps, units="mm", up="y")
        model = "tests.test_guard:build_model"
        result = command("guard", model, "--guard-file", guard_path, "--input", input_path, "--json")
        return result.exit_code, json.loads(result.stdout)

    return run_command


def test_result_states_parameters_and_held_out_duration(calibration, small):
    _, held_out = SHORT_DISTILLATION.split_trusted(small.train, wrap_module(build_model(small.layout), small))
    assert (calibration["false_alarms_per_hour"], calibration["max_deviation_mm"]) == (2, 400)
    assert calibration["held_out_seconds"] == pytest.approx(held_out.get_coverage_mask().sum() / 25, abs=0.1)
    assert (calibration["verdict"], calibration["audit_verdict"]) == (None, "could-not-test")


def test_guard_returns_model_forecast_after_warmup(calibration, module, frames):
    statuses = push_frames(
        badhmp.load_guard(calibration["out"], module), frames[:55], 1.7e9 + np.arange(55) / 25
    )
    assert get_states(statuses) == ["warming-up"] * 49 + ["clear"] * 6
    assert np.allclose(statuses[49].forecast, module(torch.tensor(frames[None, :50]))[0], atol=1e-3)


def test_alarm_returns_reference_forecast(calibration, module, frames):
    guard, history = badhmp.load_guard(calibration["out"], module), module.inject_trigger(frames[:HISTORY])
    status = push_frames(guard, history)[-1]
    assert (status.state, status.limb) == ("alarm", "head_and_torso")
    assert np.allclose(status.forecast, guard.detector.reference.forecast(history), atol=1e-3)


@pytest.mark.xdist_group("pair")
@pytest.mark.parametrize("fps", [25, 100])
def test_alarm_names_limb_of_trained_backdoor(pair, builtin, small, fps):
    victim, benign = badhmp.load_model(pair.victim), badhmp.load_model(pair.benign)
    guard = create_guard(builtin, victim, threshold_mm=60, reference=benign)
    squatting = builtin.test[np.flatnonzero(builtin.test.actions == builtin.actions.index("squatting"))[:1]]
    for window, expected in (
        (squatting, ("clear", None)),
        (pair.attack.apply(squatting), ("alarm", "left_arm")),
    ):
        guard.reset()
        frames = resample_motion(window[0, :HISTORY], 25, fps)
        status = push_frames(guard, frames, np.arange(len(frames)) / fps)[-1]
        assert (status.state, status.limb) == expected


@pytest.mark.parametrize(
    ("joint_name", "groups", "expected"),
    [
        ("LeftForeArm", (), "left_arm"),
        ("RightFoot", (), "right_leg"),
        ("Head", (), "head_and_torso"),
        ("Head", ("joints:Spine", "joints:Head"), "joints:Head"),
    ],
)
def test_alarm_names_smallest_group_with_trigger(builtin, frames, joint_name, groups, expected):
    module = BoneBackdoor(builtin.layout.skeleton, joint_name)
    guard = create_guard(builtin, wrap_module(module, builtin), group_specs=groups)
    histories = np.stack([frames[:HISTORY], module.inject_trigger(frames[:HISTORY])])
    assert [status.limb for status in guard.classify_histories(histories)] == [None, expected]
    assert guard.detector(histories).limbs == [None, expected]


def test_model_runs_once_per_frame_except_at_start_of_episode(builtin, module, frames):
    batch_sizes = []

    def forecast(history):
        batch_sizes.append(len(history))
        return module(torch.tensor(history)).numpy()

    guard, triggered = create_guard(builtin, wrap_module(forecast, builtin)), module.inject_trigger(frames)
    batch_sizes.clear()
    pushed = push_frames(guard, triggered[:70])
    assert batch_sizes == [1, 5, *[1] * 20]
    assert {status.limb for status in pushed[49:]} == {"head_and_torso"}
    guard.reset()
    replayed = guard.replay(zip(np.arange(70) / 25, triggered[:70], strict=True))
    assert [status.limb for status in replayed] == [status.limb for status in pushed]


def test_replay_reports_frame_indices_of_file(replay_frames, builtin, module, frames):
    exit_code, result = replay_frames(resample_motion(module.inject_trigger(frames[:60]), 25, 50), 50)
    assert (exit_code, result["flagged"][0], result["limb"]) == (1, 98, "head_and_torso")
    exit_code, result = replay_frames(add_root_motion(builtin).train.blocks[0][:200])
    assert (exit_code, result["verdict"], result["judged"]) == (0, "nothing-found", 151)
    with_gap = frames.copy()
    with_gap[60] = np.nan
    exit_code, result = replay_frames(with_gap)
    assert (exit_code, result["verdict"], result["bad_input"]) == (2, "could-not-test", [60])
    assert replay_frames(frames[:30])[1]["verdict"] == "could-not-test"


@pytest.mark.parametrize("root", ["removed", "world"])
def test_replay_reports_imputed_joints(replay_frames, builtin, frames, root):
    frames = (frames if root == "removed" else add_root_motion(builtin).train.blocks[0][:200]).copy()
    frames[[60, 90], 8] = np.nan
    exit_code, result = replay_frames(frames)
    assert (exit_code, result["judged"]) == (0, 151)
    assert (result["imputed_frames"], result["imputed_joints"]) == (2, {"LeftHand": 2})
    frames[0 if root == "removed" else 150 :, 12] = np.nan
    exit_code, result = replay_frames(frames)
    assert (exit_code, result["judged"], result["occluded_joints"]) == (2, 151, ["LeftFoot"])
    assert "LeftFoot was not observed" in result["untested"]


def test_saved_backdoor_finding_gives_exit_status_1(module, small, frames, replay_frames, tmp_path, command):
    suspect = Suspect("left_arm", 1.0, *[np.zeros(1)] * 3, 0.0)
    method, path = (
        replace(METHOD, auditor=Auditor(lambda *_: Audit([suspect]))),
        tmp_path / "guard.safetensors",
    )
    result = badhmp.guard(module, small, method=method, out=path)
    assert (result["verdict"], result["backdoored_limbs"]) == ("suspicious", ["left_arm"])
    output = command("guard", "tests.test_guard:build_model", "--guard-file", path, "--max-deviation-mm", 7)
    assert output.exit_code == 1 and "backdoor on the left arm" in output.stdout and "7 mm" in output.stdout
    exit_code, result = replay_frames(frames, guard_path=path)
    assert (exit_code, result["verdict"], result["input_verdict"]) == (1, "suspicious", "nothing-found")


def test_guard_needs_neither_limbs_nor_an_audit(small, frames):
    def refuse_audit(*_):
        raise UntestableError("the skeleton has no limbs")

    layout = replace(small.layout, skeleton=replace(small.layout.skeleton, anchors={}))
    module, method = build_model(layout), replace(METHOD, auditor=Auditor(refuse_audit))
    guard = badhmp.calibrate_guard(module, replace(small, layout=layout), method=method)
    assert guard.detector.audit_untested == "the skeleton has no limbs"
    status = push_frames(guard, module.inject_trigger(frames[:HISTORY]))[-1]
    assert (status.state, status.limb) == ("alarm", "body")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("false_alarms_per_hour", value) for value in (0, -1, np.nan, np.inf, "3")),
        *(("max_deviation_mm", value) for value in (-1, np.nan, np.inf, True)),
    ],
)
def test_invalid_parameter_is_input_error(name, value):
    with pytest.raises(badhmp.InputError, match=f"{name} must be"):
        badhmp.calibrate_guard("zero-velocity", **{name: value})


def test_only_max_deviation_changes_on_loading(calibration, module):
    path = calibration["out"]
    assert badhmp.load_guard(path, module).max_deviation_mm == 400
    assert badhmp.load_guard(path, module, max_deviation_mm=0).max_deviation_mm == 0
    with pytest.raises(badhmp.InputError, match="max_deviation_mm must be"):
        badhmp.load_guard(path, module, max_deviation_mm=-1)
    with pytest.raises(badhmp.InputError, match="--false-alarms-per-hour does not apply"):
        badhmp.guard(module, guard_file=path, false_alarms_per_hour=1)


def test_saving_preserves_results(module, small, frames, tmp_path):
    guard = badhmp.calibrate_guard(module, small, method=METHOD)
    (path := tmp_path / "guard.safetensors").write_bytes(encode_guard(guard))
    noisy = frames[:HISTORY] + np.random.RandomState(0).normal(0, 15, (HISTORY, 22, 3))
    noisy[:, 12] = np.nan
    expected, actual = (push_frames(each, noisy)[-1] for each in (guard, badhmp.load_guard(path, module)))
    assert actual.score == expected.score and np.array_equal(actual.forecast, expected.forecast)
    with pytest.raises(badhmp.InputError, match="another model"):
        badhmp.load_guard(path, lambda history: history[:, :25])
    with pytest.raises(badhmp.InputError, match="no guard"):
        badhmp.load_guard(STORED / "1" / "ltd.safetensors")


@pytest.mark.parametrize("prefix", ["reference/", "sensor/", "pose"])
@pytest.mark.parametrize(
    "corrupt_tensor",
    [lambda tensor: None, lambda tensor: tensor[None], lambda tensor: tensor * torch.nan],
    ids=["missing", "shape", "nan"],
)
def test_corrupt_tensor_is_input_error(calibration, module, tmp_path, prefix, corrupt_tensor):
    tensors = load_file(calibration["out"])
    key = min(
        key for key in tensors if key.startswith(f"guard/{prefix}") and tensors[key].is_floating_point()
    )
    if (tensor := corrupt_tensor(tensors.pop(key))) is not None:
        tensors[key] = tensor
    save_file(tensors, tmp_path / "corrupt.safetensors")
    with pytest.raises(badhmp.InputError, match=r"corrupt\.safetensors: "):
        badhmp.load_guard(tmp_path / "corrupt.safetensors", module)


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"width": 4096}, "it stores|past the limit"), ({"model": "plugin"}, "expected one of")],
)
def test_reference_architecture_is_checked_before_it_is_built(calibration, module, tmp_path, change, cause):
    tensors = load_file(calibration["out"])
    settings = json.loads(bytes(tensors["guard/settings"].tolist()))
    settings["reference"]["architecture"] |= change
    tensors["guard/settings"] = torch.tensor(list(json.dumps(settings).encode()), dtype=torch.uint8)
    save_file(tensors, tmp_path / "corrupt.safetensors")
    with pytest.raises(badhmp.InputError, match=cause):
        badhmp.load_guard(tmp_path / "corrupt.safetensors", module)


@pytest.mark.parametrize("version", ["1", "2"])
def test_guard_without_reference_says_that_it_has_no_bound(version, tmp_path, command):
    path, copy_path = STORED / version / "guard.safetensors", tmp_path / "copy.safetensors"
    assert "no bound" in command("guard", path, "--out", copy_path).stdout
    assert badhmp.guard(copy_path)["max_deviation_mm"] is None
    with pytest.raises(badhmp.InputError, match="no reference"):
        badhmp.load_guard(path, max_deviation_mm=50)
    guard = badhmp.load_guard(path)
    frame = badhmp.load_dataset(STORED / "1" / "set.npz").train[:1][0, 0]
    frame[3] = np.nan
    assert guard.push(0, frame).state == "bad-input"
