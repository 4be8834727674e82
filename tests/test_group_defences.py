"""Audit, repair and guard on a joint group that is not a limb."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import badhmp
from badhmp.defences.common.group_kinematics import GroupKinematics
from badhmp.defences.guard.reference_guard import ReferenceGuard
from badhmp.defences.kinds import DEFENCES, get_defence_identity
from badhmp.motion import resolve_group
from badhmp.motion.bones import attach_bones
from tests.conftest import SHORT_DISTILLATION, build_short_search
from tests.guards import BoneBackdoor

STORED = Path(__file__).with_name("stored")
HEAD = "joints:Head"


@given(joints=st.sets(st.integers(1, 21), min_size=1, max_size=4))
def test_tensor_and_array_kinematics_agree(builtin, joints):
    skeleton, expected = builtin.layout.skeleton, builtin.train[:2]
    group = resolve_group(
        skeleton, "joints:" + ",".join(skeleton.joint_names[joint] for joint in joints | {4})
    )
    bones = np.random.RandomState(0).normal(0, 100, (75, len(group.joints), 3)).astype(np.float32)
    actual = GroupKinematics(group, torch.device("cpu")).set_bone_vectors(
        *map(torch.tensor, (expected, bones))
    )
    attach_bones(expected, bones, group)
    assert np.allclose(actual, expected, atol=0.01)


def test_head_backdoor_is_found_and_named_only_with_its_group(small, tmp_path):
    module, auditor = BoneBackdoor(small.layout.skeleton), build_short_search(4, 4, 15, start_count=32)
    assert badhmp.audit(module, small, method=auditor)["limbs"] == []
    method = ReferenceGuard(auditor=auditor, distillation=SHORT_DISTILLATION)
    path = tmp_path / "guard.safetensors"
    assert badhmp.guard(module, small, method=method, groups=[HEAD], out=path)["backdoored_limbs"] == [HEAD]
    guard, history = badhmp.load_guard(path, module), small.test[:1][:, :50]
    assert guard.classify_histories(history)[0].state == "clear"
    (status,) = guard.classify_histories(module.inject_trigger(history))
    assert (status.state, status.limb) == ("alarm", HEAD)
    assert np.abs(status.forecast[-1, -1] - history[0, -1, -1]).max() < 250


@pytest.mark.parametrize("function", [badhmp.audit, badhmp.calibrate_guard])
def test_unknown_group_is_input_error(small, function):
    with pytest.raises(badhmp.InputError, match="no joint 'Tail'"):
        function("zero-velocity", small, groups="subtree:Tail")


def test_stored_guard_of_version_2_keeps_its_groups_and_parameters():
    guard, expected = (
        badhmp.load_guard(STORED / "2" / "guard.safetensors", device="cpu", precision="float32"),
        json.loads((STORED / "2" / "guard-expected.json").read_text()),
    )
    assert (list(guard.detector.group_specs), guard.detector.parameters.coefficient_count) == (
        expected["groups"],
        4,
    )
    histories = badhmp.load_dataset(STORED / "1" / "set.npz").train[:4][:, : guard.layout.history]
    assert guard.detector(histories).scores == pytest.approx(expected["scores"], rel=1e-3)


def test_identity_includes_parameters_of_auditor():
    parameters = get_defence_identity("unlearning")["defence_parameters"]
    assert json.loads(json.dumps(parameters)) == parameters
    assert parameters["distillation"]["step_count"] == DEFENCES["unlearning"].distillation.step_count
    method = replace(DEFENCES["unlearning"], auditor=DEFENCES["trigger-search"])
    parameters = method.get_parameters()
    assert (parameters["auditor"]["threshold"], parameters["auditor"]["version"]) == (0.65, 1)
    assert replace(method, auditor=replace(method.auditor, threshold=0.7)).get_parameters() != parameters
