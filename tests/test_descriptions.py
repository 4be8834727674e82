"""A description gives a model's tensor layout, joints, output and rollout, for every kind of model."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import badhmp
from badhmp.datasets.benchmarks import H36M
from badhmp.motion.inference import AXES, build_conversion_matrix
from badhmp.predictors import Architecture
from badhmp.predictors.external.conversion import TensorConverter
from badhmp.predictors.external.model_spec import ModelSpec
from benchmarks.plain import PLAIN, PlainSimlpe

DESCRIPTION = {
    "skeleton": "h36m17",
    "history": 6,
    "future": 5,
    "fps": 30,
    "units": "m",
    "up": "z",
    "root": "world",
}
JOINT_NAMES = ModelSpec.load(DESCRIPTION).joint_names


class FunctionModule(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, history):
        return self.function(history)


def generate_positions(*shape):
    return 300 * torch.randn(*shape, 3, generator=torch.Generator().manual_seed(0))


LAYOUTS = (st.permutations(["B", "T", "J", "3"]) | st.permutations(["B", "T", "3J"])).map(",".join)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    LAYOUTS,
    LAYOUTS,
    st.sampled_from(["positions", "displacements", "velocities"]),
    st.sampled_from(list(AXES)),
)
def test_decoding_inverts_encoding(input_layout, output_layout, output, up):
    keys = {"input_layout": input_layout, "output_layout": output_layout, "output": output, "up": up}
    spec = ModelSpec.load(DESCRIPTION | keys)
    converter, (history, future) = TensorConverter(spec), generate_positions(2, 11, 17).split(6, 1)
    decoded = converter.decode_output(history, converter.encode_target(history, future))
    assert np.allclose(decoded, future[None], atol=1e-3)
    assert np.allclose(converter.decode_history(converter.encode_history(history)), history, atol=1e-3)
    assert ModelSpec.load(json.loads(json.dumps(spec.to_dict()))) == spec


@pytest.mark.parametrize("up", [*AXES, "z:left-handed"])
def test_model_input_is_in_its_units_axes_and_joint_order(up):
    keys = {"up": up, "input_layout": "B,3,T,J", "joints": ["head", "pelvis"]}
    history = generate_positions(2, 6, 17)
    model_input = TensorConverter(ModelSpec.load(DESCRIPTION | keys)).encode_history(history)
    positions = model_input.numpy().transpose(0, 2, 3, 1) @ build_conversion_matrix(1000, up)
    assert model_input.is_contiguous() and np.allclose(positions, history[:, :, [10, 0]], atol=1e-3)


def build_onnx_predictor(directory, description, batch_dimension):
    """The model returns the difference of its last two frames, in the layout `T,B,3J`."""
    onnx = pytest.importorskip("onnx")
    model = onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["": 18]>
        velocity (float[6, {batch_dimension}, 51] x) => (float[1, {batch_dimension}, 51] y)
        <int64[1] last = {{5}}, int64[1] previous = {{4}}> {{
            a = Gather(x, last)
            b = Gather(x, previous)
            y = Sub(a, b)
        }}""")
    onnx.save(model, directory / "model.onnx")
    (directory / "model.json").write_text(json.dumps(description))
    return badhmp.load_model(directory / "model.onnx")


@pytest.mark.parametrize("kind", ["module", "function", "onnx", "onnx with fixed batch"])
def test_rollout_of_one_frame_velocities_extrapolates_linearly(tmp_path, kind):
    def get_velocity(history):
        return history[-1:] - history[-2:-1]

    description = DESCRIPTION | {"input_layout": "T,B,3J", "output": "velocities", "step": 1}
    if "onnx" in kind:
        predictor = build_onnx_predictor(tmp_path, description, "n" if kind == "onnx" else 2)
    else:
        predictor = badhmp.wrap(
            FunctionModule(get_velocity) if kind == "module" else get_velocity, description
        )
    history = generate_positions(3, 6, 17).numpy()
    expected = history[:, -1:] + np.arange(1, 6)[:, None, None] * (history[:, -1:] - history[:, -2:-1])
    assert np.allclose(predictor.forecast(history), expected, atol=0.01)


def test_each_sample_is_rolled_out_from_itself():
    def scale_last_frame(history):
        return np.stack([history[:, -1:], 2 * history[:, -1:]], 1)

    predictor = badhmp.wrap(scale_last_frame, DESCRIPTION | {"output_layout": "B,S,T,J,3", "step": 1})
    forecast = predictor.forecast(np.ones((6, 17, 3)))
    assert forecast[:, 0, 0] == pytest.approx([1.5, 2.5, 4.5, 8.5, 16.5])


def test_unmodelled_joint_moves_with_nearest_modelled_ancestor():
    displacements = np.float32([[0, 0, 1], [0, 0, 3]])
    predictor = badhmp.wrap(
        lambda history: np.broadcast_to(displacements, (len(history), 5, 2, 3)),
        DESCRIPTION | {"joints": ["left_elbow", "thorax"], "output": "displacements"},
    )
    history = generate_positions(6, 17).numpy()
    rises = dict(zip(JOINT_NAMES, (predictor.forecast(history) - history[-1])[0, :, 1], strict=True))
    expected = {"left_wrist": 1000, "left_shoulder": 3000, "head": 3000, "pelvis": 2000, "left_knee": 2000}
    assert {name: rises[name] for name in expected} == pytest.approx(expected, abs=0.01)
    assert predictor.describe_input()["joint_names"] == ["left_elbow", "thorax"]


def test_unmodelled_benchmark_joint_stays_constant_or_copied():
    skeleton = H36M.layout.skeleton
    joints = [skeleton.joint_names[joint] for joint in (0, *skeleton.predicted_joints)]
    description = {"skeleton": "h36m", "history": 3, "future": 3, "units": "mm", "joints": joints}
    history = generate_positions(3, 32).numpy()
    forecast = badhmp.wrap(lambda history: history + 7, description).forecast(history)
    assert np.array_equal(forecast[:, 0], history[:, 0] + 7)
    assert np.array_equal(forecast[:, [1, 6, 11]], history[[-1, -1, -1]][:, [1, 6, 11]])
    assert np.array_equal(forecast[:, list(skeleton.copied)], forecast[:, list(skeleton.copied.values())])


def test_output_may_flatten_joints_without_output_layout():
    history = generate_positions(2, 6, 17).numpy()
    predictor = badhmp.wrap(FunctionModule(lambda history: history[:, 1:].flatten(2)), DESCRIPTION)
    assert np.allclose(predictor.forecast(history), history[:, 1:], atol=1e-3)


@pytest.mark.parametrize(
    "create_model", [FunctionModule, lambda function: function], ids=["module", "function"]
)
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x[:, :1], r"shape \(2, 1, 17, 3\); expected \(2, 5, 17, 3\).*'step'"),
        (lambda x: x[:, 1:, 1:], r"shape \(2, 5, 16, 3\); expected \(2, 5, 17, 3\).*'joints'"),
        (lambda x: x[:, 1:].swapaxes(1, 2), r"shape \(2, 17, 5, 3\).*'output_layout'"),
        (lambda x: x[None, :, 1:], r"shape \(1, 2, 5, 17, 3\).*'output_layout'"),
        (lambda x: x.reshape(2, 6, 48), r"raised \w+ on an input of shape \(2, 6, 17, 3\).*'input_layout'"),
        (lambda x: (x[:, 1:], x[:, 1:]), "returned a tuple"),
        (lambda x: {"forecast": x[:, 1:]}, "returned a dict"),
    ],
)
def test_error_gives_shapes_and_key(create_model, function, message):
    with pytest.raises(badhmp.InputError, match=message):
        badhmp.wrap(create_model(function), DESCRIPTION).forecast(np.zeros((2, 6, 17, 3)))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *[("input_layout", text) for text in ("B,T,J", "S,B,T,3J", "B,T,J,3J", "B,T,T,J,3")],
        *[("joints", names) for names in ([], ["tail"], ["head", "head"])],
        *[("samples", count) for count in (0, 1.5, 10**6)],
        ("output_layout", "BTJ3"),
        ("output", "angles"),
        ("step", 0),
    ],
)
def test_invalid_value_names_its_key_and_file(tmp_path, key, value):
    (path := tmp_path / "net.json").write_text(json.dumps(DESCRIPTION | {key: value}))
    with pytest.raises(badhmp.InputError, match=rf"net\.json: {key} "):
        ModelSpec.load(path)


@pytest.mark.parametrize(("model", "coefficients"), [("ltd", 35), ("hri", 30), ("hri", 35), ("simlpe", 50)])
def test_published_amass_setting_opens(tmp_path, model, coefficients):
    torch.manual_seed(0)
    context = 10 if model == "ltd" else 50
    plain = (
        PlainSimlpe(54, 50, 25, 2)
        if model == "simlpe"
        else PLAIN[model](Architecture(model, 8, 1, coefficients), 54, context, 25)
    ).eval()
    torch.save(plain.state_dict(), path := tmp_path / "best.pth")
    predictor, history = badhmp.load_model(path, precision="float32"), generate_positions(2, 50, 22)
    expected = plain(history[:, -context:, 4:].flatten(2))[:, -25:].detach().unflatten(2, (18, 3))
    forecast = predictor.forecast(history)
    assert np.allclose(forecast[:, :, 4:], expected, atol=0.05)
    assert np.array_equal(forecast[:, -1, :4], history[:, -1, :4])
    assert predictor.layout.skeleton.joint_names[4] == "left_knee" and not predictor.layout.has_root_motion

    description = {"skeleton": "amass", "history": 50, "future": 25, "fps": 30}
    description |= {"context": context} if model == "ltd" else {}
    (tmp_path / "best.json").write_text(json.dumps(description))
    described = badhmp.load_model(path, precision="float32")
    assert described.layout.fps == 30 and np.array_equal(described.forecast(history), forecast)
    (tmp_path / "best.json").write_text(json.dumps(description | {"output": "velocities"}))
    with pytest.raises(badhmp.InputError, match="do not apply to the authors'"):
        badhmp.load_model(path)
