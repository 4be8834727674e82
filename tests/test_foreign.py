"""External models, retargeting to other skeletons, and ONNX."""

import json
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import badhmp
from badhmp.datasets import benchmarks
from badhmp.motion import Convention, resolve_group
from badhmp.predictors import NETWORKS, Architecture, ZeroVelocity
from badhmp.predictors.retarget import retarget_predictor
from badhmp.report.scores import get_horizon_errors
from benchmarks.plain import PLAIN, PlainSimlpe
from tests.conftest import require_reference_file, save_plain_npz
from tests.writers import generate_walking_take


def write_authors_checkpoint(path, weights, legacy=True):
    """Save like the authors' code: with a NumPy scalar, and with every tensor tagged as `cuda:0`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:0")
        stored = {"epoch": 3, "err": np.float64(1.5), "state_dict": weights}
        torch.save(stored, path, _use_new_zipfile_serialization=not legacy)
    return path


def build_plain_network(model):
    """A network in a published setting, with its input and output frame counts."""
    torch.manual_seed(0)
    if model == "simlpe":
        return PlainSimlpe(66, 50, 10, 3).eval(), 50, 10
    coefficients, history, future = {"ltd": (30, 10, 25), "hri": (20, 50, 10)}[model]
    return PLAIN[model](Architecture(model, 16, 2, coefficients), 66, history, future).eval(), history, future


@pytest.mark.parametrize("legacy", [True, False])
@pytest.mark.parametrize("model", NETWORKS)
def test_authors_checkpoints_load_and_match_plain_networks(synthetic_benchmarks, tmp_path, model, legacy):
    plain, history, step = build_plain_network(model)
    loaded = badhmp.load_model(
        write_authors_checkpoint(tmp_path / "best.pth.tar", plain.state_dict(), legacy), precision="float32"
    )
    assert loaded.layout == benchmarks.H36M.layout
    windows, joints = (
        synthetic_benchmarks["h36m"].test[:3][:, :50],
        list(loaded.layout.skeleton.predicted_joints),
    )
    expected = plain(torch.from_numpy(windows[:, -history:, joints]).flatten(2))[:, -step:].detach()
    assert (
        np.abs(loaded.forecast(windows)[:, :step, joints].reshape(expected.shape) - expected.numpy()).max()
        < 0.01
    )


@pytest.mark.parametrize("model", NETWORKS)
def test_error_names_missing_or_unknown_weight_key(tmp_path, model):
    weights = build_plain_network(model)[0].state_dict()
    for key in (key for key in weights if "num_batches" not in key):
        with pytest.raises(badhmp.InputError, match=f"lacks the key '.*{key.rpartition('mlps.0.')[2]}'"):
            badhmp.load_model(
                write_authors_checkpoint(
                    tmp_path / "a.pth", {name: tensor for name, tensor in weights.items() if name != key}
                )
            )
    with pytest.raises(badhmp.InputError, match=r"unknown key 'extra\.bias'"):
        badhmp.load_model(
            write_authors_checkpoint(tmp_path / "a.pth", weights | {"extra.bias": torch.ones(1)})
        )


@pytest.mark.parametrize("legacy", [True, False])
def test_pickled_code_is_never_run(tmp_path, command, legacy):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    assert "never loaded" in command.run_failing(
        "evaluate", write_authors_checkpoint(tmp_path / "a.pth", {"w": DirectoryCreator()}, legacy)
    )
    assert not (tmp_path / "ran").exists()


def test_unpublished_setting_requires_description(small, tmp_path, command):
    plain = PLAIN["ltd"](Architecture("ltd", 8, 1, 12), 66, 20, 5).eval()
    path = write_authors_checkpoint(tmp_path / "mine.pth", plain.state_dict())
    assert "mine.pth.json" in command.run_failing("evaluate", path)
    skeleton = {key: small.layout.skeleton.to_dict()[key] for key in ("joint_names", "parents")}
    fields = {"skeleton": skeleton, "history": 20, "future": 5, "fps": 25, "root": "removed"}
    (tmp_path / "mine.pth.json").write_text(json.dumps(fields))
    history = small.test[:2][:, :20]
    expected = plain(torch.from_numpy(history).flatten(2))[:, 20:].detach().numpy()
    assert (
        np.abs(
            badhmp.load_model(path, precision="float32").forecast(history).reshape(2, 5, 66) - expected
        ).max()
        < 0.01
    )


@pytest.mark.skipif(
    not {"BADHMP_TEST_H36M", "BADHMP_TEST_SIMLPE"} <= set(os.environ),
    reason="needs BADHMP_TEST_H36M and BADHMP_TEST_SIMLPE",
)
def test_released_simlpe_weights_reproduce_published_errors():
    errors = badhmp.evaluate(os.environ["BADHMP_TEST_SIMLPE"], os.environ["BADHMP_TEST_H36M"])["cde"]
    assert get_horizon_errors(errors, 25) == pytest.approx([9.6, 57.4, 76.1, 109.2], abs=0.05)


def test_functions_and_modules_are_predictors(small):
    class ZeroVelocityModule(torch.nn.Dropout):
        def forward(self, x):
            return super().forward(x)[:, -1:].expand(-1, 25, -1, -1)

    expected, module = badhmp.evaluate("zero-velocity", small)["cde"], ZeroVelocityModule()
    assert badhmp.evaluate(module, small)["cde"] == expected
    assert module.training
    assert badhmp.evaluate(lambda x: x[:, -1:].repeat(25, 1), small)["cde"] == expected
    with pytest.raises(badhmp.InputError, match="forecast of shape"):
        badhmp.evaluate(lambda x: x, small)


def test_description_sets_units_and_axes_of_function():
    displacement = np.float32([0, 0, 1])
    model = badhmp.wrap(
        lambda x: x[:, -1:] + displacement,
        {"skeleton": "h36m", "history": 3, "future": 1, "units": "m", "up": "z"},
    )
    assert model.forecast(np.zeros((3, 32, 3)))[0, 5].tolist() == [0, 1000, 0]


PLUGIN_SOURCE = """
import torch
from badhmp.predictors import Architecture, Network
from badhmp.training.recipes import Recipe

def create_zero_velocity(layout):
    return lambda history: history[:, -1:].repeat(layout.future, 1)

class Linear(Network):
    presets = {"quick": (Architecture("linear"), Recipe(rate=0.003, steps=100, batch=32))}

    def _build(self, generator):
        self.weight = torch.nn.Parameter(torch.zeros(self.future, self.history))

    def stepper(self, dtype):
        return lambda frames: frames[:, -1:] + self.weight @ (frames - frames[:, -1:])

    def residuals(self, windows, recall=0):
        return (self.stepper(None)(windows[:, : self.history]) - windows[:, self.history :]).permute(2, 0, 1)
"""


def test_plugins_add_predictors_to_the_command_line(tmp_path, monkeypatch, command):
    (tmp_path / "my_predictors.py").write_text(PLUGIN_SOURCE)
    (dist_info := tmp_path / "mine-1.dist-info").mkdir()
    (dist_info / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (dist_info / "entry_points.txt").write_text(
        "[badhmp.predictors]\nstill = my_predictors:create_zero_velocity\nlinear = my_predictors:Linear\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    baseline = command.run_json("evaluate", "zero-velocity", "--data", "builtin")["cde"]
    assert command.run_json("evaluate", "still", "--data", "builtin")["cde"] == baseline
    command.run_json("train", "--model", "linear", "--out", tmp_path / "linear.safetensors")
    assert (
        command.run_json("evaluate", tmp_path / "linear.safetensors")["cde"]["average"][9]
        < 0.8 * baseline["average"][9]
    )


@pytest.mark.parametrize("model", NETWORKS)
def test_onnx_matches_the_checkpoint(tiny, builtin, small, tmp_path, command, model):
    pytest.importorskip("onnxscript")
    take_path = save_plain_npz(
        tmp_path / "take.npz", generate_walking_take(builtin, yaw=1), builtin.layout.skeleton
    )
    data = badhmp.load_dataset(take_path) if model == "ltd" else small
    badhmp.train(data, model=model, out=(checkpoint := tmp_path / "a.safetensors"))
    command.run_json("export", checkpoint, "--out", tmp_path / "a.onnx")
    exported, original = (
        badhmp.load_model(tmp_path / "a.onnx"),
        badhmp.load_model(checkpoint, precision="float32"),
    )
    for history in (data.test[:1][:, :50], data.test[:7][:, :50]):
        assert np.abs(exported.forecast(history) - original.forecast(history)).max() < 0.01
    assert str(Path(badhmp.__file__).parent).encode() not in (tmp_path / "a.onnx").read_bytes()


def test_external_onnx_supports_fixed_batch_size_and_flattened_joints(
    synthetic_benchmarks, tmp_path, command
):
    helper = pytest.importorskip("onnx").helper
    value_infos = [
        helper.make_tensor_value_info(name, 1, [7, frames, 66]) for name, frames in (("x", 50), ("y", 25))
    ]
    last_frame_indices = helper.make_tensor("last", 7, [25], [49] * 25)
    graph = helper.make_graph(
        [helper.make_node("Gather", ["x", "last"], ["y"], axis=1)],
        "still",
        value_infos[:1],
        value_infos[1:],
        [last_frame_indices],
    )
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    (path := tmp_path / "still.onnx").write_bytes(model.SerializeToString())
    assert "still.onnx.json" in command.run_failing("evaluate", path)
    (tmp_path / "still.json").write_text('{"skeleton": "h36m", "history": 50, "future": 25, "units": "m"}')
    actual, expected = (
        badhmp.evaluate(model_argument, synthetic_benchmarks["h36m"])["cde"]["average"]
        for model_argument in (path, "zero-velocity")
    )
    assert actual == pytest.approx(expected, abs=0.01)


class SpyPredictor(ZeroVelocity):
    def forecast_batch(self, history):
        self.last_history = history.numpy().copy()
        return super().forecast_batch(history)


def test_retargeting_converts_frame_scale_and_fps_and_extrapolates_root_motion(builtin, tmp_path):
    pose, skeleton = builtin.train.blocks[0][:1], builtin.layout.skeleton
    constant_pose_dataset = replace(builtin, train=replace(builtin.train, blocks=(pose.repeat(400, 0),)))
    path = save_plain_npz(
        tmp_path / "a.npz",
        generate_walking_take(constant_pose_dataset, yaw=2)[:, ::-1],
        replace(
            skeleton,
            joint_names=tuple(f"rig:{name}" for name in skeleton.joint_names[::-1]),
            parents=tuple(-1 if parent < 0 else 21 - parent for parent in skeleton.parents[::-1]),
        ),
    )
    spy = SpyPredictor(
        replace(builtin.layout, convention=Convention(time_scale=2.4, body_scale=1.25, root="removed"))
    )
    result = badhmp.evaluate(spy, path)
    assert (result["fps"], result["frame"]) == (60, "world")
    assert max(result["cde"]["average"]) < 0.5
    assert np.abs(spy.last_history[..., 1] - 1.25 * pose[0, :, 1]).max() < 0.01
    assert np.abs(spy.last_history - 1.25 * pose).max() < 60


def test_missing_joint_error_lists_both_skeletons(builtin):
    with pytest.raises(badhmp.InputError, match=r"32 joints \(Hips.*against 22 \(Hips.*LeftThumbEnd"):
        retarget_predictor(ZeroVelocity(benchmarks.H36M.layout), builtin.layout, "model", "data")


@pytest.mark.parametrize("name", ["cmu_12_01_walk.bvh", "11_01.amc"])
def test_real_cmu_recordings_retarget_to_benchmark_bone_lengths(name):
    spy = SpyPredictor(benchmarks.CMU.layout)
    badhmp.evaluate(spy, require_reference_file(f"samples/{name}"), fps=120)
    skeleton, expected_lengths = spy.layout.skeleton, np.linalg.norm(benchmarks.CMU.offsets, axis=1)
    pose = spy.last_history[0, -1]
    bone_lengths = np.linalg.norm(pose - pose[[max(0, parent) for parent in skeleton.parents]], axis=1)
    limb_joints = [
        joint
        for limb in skeleton.anchors
        for joint in resolve_group(skeleton, limb).joints
        if joint in skeleton.predicted_joints
    ]
    assert bone_lengths[limb_joints] == pytest.approx(expected_lengths[limb_joints], rel=0.35)


def test_take_from_benchmark_keeps_benchmark_fps_and_scale(synthetic_benchmarks, tmp_path):
    cmu = synthetic_benchmarks["cmu"]
    spy, take = SpyPredictor(cmu.layout), cmu.test[:1][0]
    take[:, cmu.layout.skeleton.constant] = take[0, cmu.layout.skeleton.constant]
    assert (
        badhmp.evaluate(spy, save_plain_npz(tmp_path / "a.npz", take, cmu.layout.skeleton), up="y")["fps"]
        == 25
    )
    assert np.array_equal(spy.last_history[0], take[:50])


def test_missing_toes_error_suggests_usable_skeleton_file(small, tmp_path, tiny, command):
    model, skeleton = badhmp.train(small, out=tmp_path / "model.safetensors")["out"], small.layout.skeleton
    retained_joints = [joint for joint, name in enumerate(skeleton.joint_names) if "Toe" not in name]
    parents = tuple(
        retained_joints.index(skeleton.parents[joint]) if joint else -1 for joint in retained_joints
    )
    skeleton_without_toes = badhmp.Skeleton(
        tuple(skeleton.joint_names[joint] for joint in retained_joints), parents
    )
    take = save_plain_npz(
        tmp_path / "take.npz", small.train.blocks[0][:100, retained_joints], skeleton_without_toes
    )
    suggested_json = command.run_failing("evaluate", model, "--data", take).splitlines()[-1]
    assert json.loads(suggested_json)["joints"]["LeftToe"]["from"] == ["LeftFoot"]
    (tmp_path / "body.json").write_text(suggested_json)
    assert (
        command.run_json("evaluate", model, "--data", take, "--skeleton", tmp_path / "body.json")["windows"]
        == 26
    )
