"""Any deterministic module exports to ONNX in mm with Y up, with a dynamic batch."""

import hashlib

import numpy as np
import pytest
import torch
from torch import nn

import badhmp
from badhmp.predictors.external.weights import encode_weights, hash_weights
from benchmarks.modules import Gru, Transformer
from tests.test_descriptions import DESCRIPTION, FunctionModule, generate_positions

pytest.importorskip("onnxscript")


def create_transformer():
    return Transformer(17, 6, 5, 8)


def assert_same_forecasts(path, predictor):
    history = generate_positions(7, 6, 17)
    assert np.allclose(badhmp.load_model(path).forecast(history), predictor.forecast(history), atol=0.01)


def test_wrapped_gru_exports_and_is_unchanged(tmp_path):
    module, path = Gru(17, 6, 5, 8).double(), tmp_path / "gru.onnx"
    expected_hash, predictor = hash_weights(module), badhmp.wrap(module, DESCRIPTION)
    result = badhmp.export(predictor, out=path)
    assert (result["model"], result["model_hash"]) == ("Gru", expected_hash)
    assert result["out_hash"] == hashlib.sha256(path.read_bytes()).hexdigest()
    assert module.training and module.head.weight.requires_grad and hash_weights(module) == expected_hash
    assert_same_forecasts(path, predictor)


def test_transformer_factory_exports_with_weights(tmp_path):
    module, weights_path, path = create_transformer(), tmp_path / "net.safetensors", tmp_path / "net.onnx"
    weights_path.write_bytes(encode_weights(module))
    result = badhmp.export(
        f"{__name__}:create_transformer", weights=weights_path, description=DESCRIPTION, out=path
    )
    assert result["model_hash"] == hash_weights(module)
    assert_same_forecasts(path, badhmp.wrap(module, DESCRIPTION))


def test_export_includes_layout_joints_rollout_and_sample_mean(tmp_path):
    module = nn.Sequential(nn.Linear(6, 6), nn.Unflatten(2, (2, 3)))
    description = DESCRIPTION | {
        "input_layout": "B,3J,T",
        "output_layout": "B,3J,S,T",
        "joints": ["head", "pelvis"],
        "output": "velocities",
        "step": 3,
    }
    badhmp.export(module, description=description, out=tmp_path / "net.onnx")
    assert_same_forecasts(tmp_path / "net.onnx", badhmp.wrap(module, description))


@pytest.mark.parametrize(
    ("model", "description", "message"),
    [
        (nn.Identity(), None, r"Identity: has no description.*wrap"),
        (lambda x: x[:, 1:], DESCRIPTION, "is a function"),
        (FunctionModule(lambda x: x[:, 1:] + torch.randn(3)), DESCRIPTION, "is stochastic"),
        (FunctionModule(lambda x: x[:, 1:] if x.sum() > 0 else -x[:, 1:]), DESCRIPTION, "data-dependent"),
        (FunctionModule(lambda x: torch.stack([row[1:] for row in x])), DESCRIPTION, "dynamic batch size"),
    ],
)
def test_refusal_gives_reason_and_writes_nothing(tmp_path, model, description, message):
    with pytest.raises(badhmp.InputError, match=message):
        badhmp.export(model, description=description, out=tmp_path / "net.onnx")
    assert not list(tmp_path.iterdir())
