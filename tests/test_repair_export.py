"""A function or an ONNX file, repaired and exported, is a drop-in replacement."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

import badhmp
from badhmp.predictors.external.model_spec import ModelSpec
from badhmp.predictors.retarget import retarget_predictor
from badhmp.training.checkpoint import encode_checkpoint, read_checkpoint
from tests.conftest import add_root_motion, subsample_dataset
from tests.test_repair import build_method

pytest.importorskip("onnxscript")
onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")


@pytest.fixture(scope="module")
def dataset(builtin):
    return subsample_dataset(add_root_motion(builtin), 100, 200)


@pytest.fixture(autouse=True)
def skip_report(monkeypatch):
    monkeypatch.setattr("badhmp.api.repair.render_repair_page", lambda *_: "")


def write_onnx_model(path):
    """From float64 `poses`, `(batch, 50, 66)`, to `prediction`, which repeats the last 25 frames."""
    helper, double = onnx.helper, onnx.TensorProto.DOUBLE
    graph = helper.make_graph(
        [helper.make_node("Gather", ["poses", "indices"], ["prediction"], axis=1)],
        "model",
        [helper.make_tensor_value_info("poses", double, ["batch", 50, 66])],
        [helper.make_tensor_value_info("prediction", double, ["batch", 25, 66])],
        [onnx.numpy_helper.from_array(np.arange(25, 50), "indices")],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9), path)


def to_metres_z_up(positions):
    x, y, z = np.moveaxis(positions.astype(np.float64) / 1000, -1, 0)
    return np.stack([x, -z, y], -1).reshape(*positions.shape[:2], -1)


def test_onnx_file_round_trip(dataset, tmp_path):
    original_path, checkpoint_path, new_path = (
        tmp_path / name for name in ("a.onnx", "b.safetensors", "c.onnx")
    )
    write_onnx_model(original_path)
    (tmp_path / "a.json").write_text(json.dumps(ModelSpec(dataset.layout, 1000.0, "z").to_dict()))
    result = badhmp.repair(original_path, dataset, method=build_method(3), out=checkpoint_path)

    (sidecar_path := tmp_path / "c.onnx.json").write_text("{}")
    with pytest.raises(badhmp.InputError, match=r"c\.onnx\.json: already exists"):
        badhmp.export(checkpoint_path, out=new_path)
    assert badhmp.export(checkpoint_path, out=new_path, overwrite=True)["description"] == str(sidecar_path)

    original, new = (onnxruntime.InferenceSession(str(path)) for path in (original_path, new_path))
    original_tensors, new_tensors = (
        [
            (tensor.name, tensor.type, tensor.shape)
            for tensor in (*session.get_inputs(), *session.get_outputs())
        ]
        for session in (original, new)
    )
    assert new_tensors == original_tensors
    histories = dataset.test[:7][:, :50]
    (actual,) = new.run(["prediction"], {"poses": to_metres_z_up(histories)})
    assert np.allclose(
        actual, to_metres_z_up(badhmp.load_model(checkpoint_path).forecast(histories)), 0, 1e-5
    )
    errors = badhmp.evaluate(new_path, dataset)["cde"]["average"]
    assert errors == pytest.approx(result["cde"]["after"]["average"], abs=0.01)

    checkpoint = read_checkpoint(checkpoint_path)
    checkpoint_path.write_bytes(
        encode_checkpoint(replace(checkpoint, record={"interface": {"description": 1}}))
    )
    with pytest.raises(badhmp.InputError, match="the key 'interface' of its record"):
        badhmp.export(checkpoint_path, out=tmp_path / "d.onnx")


@pytest.mark.parametrize(
    ("has_root_motion", "fields", "output_shape"),
    [
        (
            True,
            {"output": "velocities", "step": 5, "input_layout": "T,B,3J", "output_layout": "B,S,3,J,T"},
            (-1, 2, 3, 17, 5),
        ),
        (False, {"output": "displacements", "units": 10.0, "up": "-x"}, (-1, 25, 51)),
    ],
)
def test_function_of_some_joints_round_trip(dataset, small, tmp_path, has_root_motion, fields, output_shape):
    """The function takes neither the root nor one leg."""
    dataset = dataset if has_root_motion else subsample_dataset(small, 5, 8)
    skeleton = dataset.layout.skeleton
    hip = skeleton.anchors["left_leg"]
    omitted = {skeleton.topological_order[0], hip, *skeleton.get_descendants(hip)}
    joints = [joint for joint in reversed(range(len(skeleton))) if joint not in omitted]
    spec = ModelSpec(dataset.layout, joints=tuple(skeleton.joint_names[joint] for joint in joints), **fields)

    def forecast(history):
        return np.ones((history.shape[spec.input_layout.split(",").index("B")], *output_shape[1:]))

    model, checkpoint_path = badhmp.wrap(forecast, spec), tmp_path / "repaired.safetensors"
    badhmp.repair(model, dataset, method=build_method(3), out=checkpoint_path)
    onnx_path = badhmp.export(checkpoint_path, out=tmp_path / "repaired.onnx")["out"]

    histories = torch.from_numpy(dataset.test[:3][:, :50])
    feed = {"history": model.converter.encode_history(histories).numpy()}
    (output,) = onnxruntime.InferenceSession(onnx_path).run(None, feed)
    assert output.shape == forecast(feed["history"]).shape
    actual = model.converter.decode_output(histories, torch.from_numpy(output))
    repaired = retarget_predictor(badhmp.load_model(checkpoint_path), dataset.layout, "model", "data")
    expected = repaired(histories)[:, : spec.step]
    assert torch.allclose(actual[..., joints, :], expected[..., joints, :], 0, 0.05)
