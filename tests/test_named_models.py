"""A model named as `package.module:factory`, and what each result says about its model."""

import hashlib
import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load, save_file, save_model

import badhmp
from badhmp import InputError
from badhmp.datasets.serialization import write_dataset
from badhmp.predictors.external.factory import build_module, import_factory, is_factory_name
from badhmp.predictors.external.weights import encode_weights, hash_weights, load_weights, read_weights
from badhmp.predictors.hardware import Hardware
from tests.conftest import save_plain_npz, subsample_dataset
from tests.simulated_device import simulate_device

STORED_DIRECTORY = Path(__file__).parent / "stored" / "1"
FACTORY = "user_models:Drift"
SOURCE = '''
import torch

class Drift(torch.nn.Module):
    """Adds a linear function of the last velocity to the last frame."""

    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(3, 3)

    def forward(self, history):
        step = self.linear(history[:, -1:] - history[:, -2:-1])
        return history[:, -1:] + step.expand(-1, 25, -1, -1)

def load_trained():
    module = Drift()
    module.load_state_dict(torch.load("drift.pt"))
    return module

instance = Drift()
'''


@pytest.fixture
def dataset(builtin):
    return subsample_dataset(builtin, 50, 128)


@pytest.fixture
def description(dataset):
    skeleton = dataset.layout.skeleton
    return {
        "skeleton": {"joint_names": skeleton.joint_names, "parents": skeleton.parents},
        **{"history": 50, "future": 25, "fps": 25, "units": "m", "up": "z", "root": "removed"},
    }


@pytest.fixture
def module(tmp_path, monkeypatch, dataset, description):
    """A module that moves every joint 0.3 units along X. Its files are in the current directory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry not in ("", ".")])
    Path("user_models.py").write_text(SOURCE)
    Path("description.json").write_text(json.dumps(description))
    with Path("data.npz").open("wb") as stream:
        write_dataset(stream, dataset)
    module = import_factory(FACTORY)()
    module.load_state_dict({"linear.weight": torch.zeros(3, 3), "linear.bias": torch.tensor([0.3, 0, 0])})
    torch.save(module.state_dict(), "drift.pt")
    yield module
    del sys.modules["user_models"]


def hash_file(path):
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


def measure_shift(predictor, dataset):
    history = dataset.test[:1][:, :50]
    return np.linalg.norm(predictor.forecast(history) - history[:, -1:], axis=-1).mean()


@pytest.mark.parametrize(
    "name", [r"C:\models\gru", "C:gru", "gru", "a.b:", "runs/a:b", "ab:c:d", Path("ab:c")]
)
def test_path_is_not_a_factory_name(name):
    assert not is_factory_name(name)


def test_existing_file_is_not_a_factory_name(module):
    assert is_factory_name(FACTORY)
    Path(FACTORY).touch()
    assert not is_factory_name(FACTORY)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent_module:build", "No module named 'absent_module'"),
        ("user_models.py:Drift", "Omit the suffix .py"),
        ("user_models:absent", "no attribute 'absent'"),
        ("user_models:instance", "is a Drift instance"),
    ],
)
def test_invalid_factory_is_named(module, name, message):
    with pytest.raises(InputError, match=message):
        import_factory(name)


def test_factory_receives_the_layout_only_if_it_takes_it(dataset):
    layout = dataset.layout
    assert build_module(lambda shape: torch.nn.Linear(shape.history, 1), layout).in_features == 50
    assert build_module(lambda layout=None: torch.nn.Linear(layout.future, 1), layout).in_features == 25
    assert build_module(lambda width=4: torch.nn.Linear(width, 1), layout).in_features == 4
    with pytest.raises(InputError, match="requires the arguments in_features, out_features"):
        build_module(torch.nn.Linear, layout)
    with pytest.raises(InputError, match="returned a dict"):
        build_module(lambda: {}, layout)


@pytest.mark.parametrize("file_format", ["zip", "legacy", "safetensors"])
@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.module."])
def test_weights_load_from_each_format(module, dataset, file_format, prefix):
    state = {prefix + key: tensor for key, tensor in module.state_dict().items()}
    if file_format == "safetensors":
        save_file(state, "weights")
    else:
        torch.save(
            {"epoch": 3, "model_state_dict" if prefix else "state_dict": state},
            "weights",
            _use_new_zipfile_serialization=file_format == "zip",
        )
    predictor = badhmp.load_model(FACTORY, weights="weights", description="description.json", device="cpu")
    assert measure_shift(predictor, dataset) == pytest.approx(300, abs=0.01)


def test_submodule_named_module_keeps_its_prefix(tmp_path):
    source, destination = (torch.nn.ModuleList([torch.nn.Linear(2, 2)]) for _ in range(2))
    for container in (source, destination):
        container.module = torch.nn.Linear(2, 2)
    torch.save(source.state_dict(), tmp_path / "weights.pt")
    load_weights(destination, read_weights(tmp_path / "weights.pt"))
    assert hash_weights(destination) == hash_weights(source)


def test_tied_weights_are_encoded_and_loaded(tmp_path):
    def build_tied():
        tied = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
        tied[1].weight = tied[0].weight
        return tied

    source, strict_copy, deduplicated_copy = build_tied(), build_tied(), build_tied()
    assert hash_weights(source) != hash_weights(strict_copy)
    strict_copy.load_state_dict(load(encode_weights(source)))
    save_model(source, tmp_path / "weights.safetensors")
    load_weights(deduplicated_copy, read_weights(tmp_path / "weights.safetensors"))
    expected_hash = hashlib.sha256(encode_weights(source)).hexdigest()
    assert hash_weights(strict_copy) == hash_weights(deduplicated_copy) == expected_hash


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (
            {"linear.weight": torch.eye(3), "head": torch.ones(1)},
            "Missing keys: 'linear.bias'. Unexpected keys: 'head'.",
        ),
        ({"linear.weight": torch.eye(2), "linear.bias": torch.ones(3)}, "size mismatch for linear.weight"),
        ({"linear.weight": torch.eye(3) / 0, "linear.bias": torch.ones(3)}, "'linear.weight' contains NaN"),
        (torch.nn.Linear(3, 3), "Python object torch.nn.modules.linear.Linear, which is never loaded"),
    ],
)
def test_invalid_weights_are_named(module, command, state, message):
    torch.save(state, "invalid.pt")
    error = command.run_failing("evaluate", FACTORY, "--weights", "invalid.pt", "--data", "data.npz")
    assert "invalid.pt: " in error
    assert message in error


def test_factory_scores_as_its_wrapped_module(module, dataset, command):
    expected = badhmp.evaluate(badhmp.wrap(module, "description.json"), dataset)
    assert (expected["model"], expected["model_hash"]) == ("Drift", hash_weights(module))
    Path("description.json").rename("drift.json")
    result = command.run_json("evaluate", FACTORY, "--weights", "drift.pt", "--data", "data.npz")
    assert result["cde"]["average"] == pytest.approx(expected["cde"]["average"], abs=0.01)
    assert (result["model"], result["model_hash"]) == (FACTORY, hash_file("drift.pt"))
    assert (result["model_input"]["units"], result["model_input"]["up"]) == ("m", "z")
    assert result["zero_velocity"]["cde"] == badhmp.evaluate("zero-velocity", dataset)["cde"]
    assert result["joint_names"] == list(dataset.layout.skeleton.joint_names)


def test_text_points_to_wrap_only_if_worse_than_the_baseline(module, dataset, command):
    arguments = ("--weights", "drift.pt", "--description", "description.json", "--data", "data.npz")
    text = command("evaluate", FACTORY, *arguments).stdout
    for phrase in ("worse than", "badhmp.wrap", "in m, z up", f"{len(dataset.test)} windows, on 22 joints"):
        assert phrase in text
    assert "average zero-velocity" in " ".join(text.split())
    baseline_text = command("evaluate", "zero-velocity", "--data", "data.npz").stdout
    assert "worse than" not in baseline_text
    assert "no hash" in baseline_text


def test_bare_module_is_fed_mm_whatever_the_files_hold(module, dataset):
    skeleton, positions = dataset.layout.skeleton, dataset.test.blocks[0][:200]
    path = save_plain_npz(Path("take.npz"), positions / 1000, skeleton)
    result = badhmp.forecast(module.double(), path, units="m", up="y")
    assert (result["units"], result["model_input"]["units"]) == (1000, "mm")
    assert np.array(result["positions"])[0] - positions[-1] / 1000 == pytest.approx(
        np.tile([0.0003, 0, 0], (22, 1)), abs=1e-5
    )
    assert (result["model"], result["device"]["precision"]) == ("Drift", "float64")


def test_only_a_factorys_module_moves_to_the_device(module, dataset, monkeypatch):
    with simulate_device() as device:
        monkeypatch.setattr(Hardware, "resolve_first", lambda *_: Hardware(device, torch.float32))
        factory_result = badhmp.evaluate(FACTORY, dataset, weights="drift.pt")
        module_result = badhmp.evaluate(module, dataset)
    assert factory_result["device"]["name"] == str(device)
    assert module_result["device"] == Hardware(torch.device("cpu"), torch.float32).describe()
    assert factory_result["cde"] == module_result["cde"]


def test_factory_without_weights_must_load_its_own(module, command):
    assert "is untrained" in command.run_failing("evaluate", FACTORY, "--data", "data.npz")
    arguments = ("evaluate", "user_models:load_trained", "--data", "data.npz")
    result = command.run_json(*arguments)
    assert (result["weights_source"], result["model_hash"]) == ("factory", hash_weights(module))
    assert "No --weights was given" in command(*arguments).stdout


@pytest.mark.parametrize(
    ("model", "option", "value"),
    [
        ("zero-velocity", "--weights", "drift.pt"),
        (STORED_DIRECTORY / "ltd.safetensors", "--weights", "drift.pt"),
        (STORED_DIRECTORY / "ltd.safetensors", "--description", "description.json"),
        ("user_models:load_trained", "--precision", "bfloat16"),
    ],
)
def test_option_without_effect_is_rejected(module, command, model, option, value):
    error = command.run_failing("evaluate", model, option, value, "--data", "data.npz")
    assert option in error
    assert "does not apply" in error


def test_loaded_predictor_has_the_hash_of_its_file():
    path, data = STORED_DIRECTORY / "ltd.safetensors", STORED_DIRECTORY / "set.npz"
    result = badhmp.evaluate(badhmp.load_model(path), data)
    assert (result["model"], result["model_hash"]) == (path.name, hash_file(path))


def test_function_has_a_name_and_no_hash(dataset, description):
    def repeat_last_frame(history):
        return history[:, -1:].repeat(25, 1)

    result = badhmp.evaluate(badhmp.wrap(repeat_last_frame, description), dataset)
    assert (result["model"], result["model_hash"]) == ("repeat_last_frame", None)
    assert result["weights_source"] == "none"


def test_shorter_model_is_scored_from_the_same_last_frames(builtin, description, tmp_path):
    def repeat_last_frame(history):
        assert history.shape[1] == 10
        return history[:, -1:].repeat(5, 1)

    dataset = subsample_dataset(builtin, 200, 5)  # More than one chunk of test windows.
    badhmp.poison(dataset, out=tmp_path / "set.npz")
    keywords = {"data": dataset, "attack_file": tmp_path / "set.attack.npz"}
    result = badhmp.evaluate(
        repeat_last_frame, description=description | {"history": 10, "future": 5}, **keywords
    )
    expected = badhmp.evaluate("zero-velocity", **keywords)
    for metric in ("cde", "bde"):
        assert result[metric]["average"] == pytest.approx(expected[metric]["average"][:5], abs=0.002)
    with pytest.raises(InputError, match=r"has windows of 60 \+ 25 frames"):
        badhmp.evaluate(repeat_last_frame, dataset, description=description | {"history": 60})


def test_saved_guard_of_a_module_loads_on_the_command_line(module, command, short_search):
    model = (FACTORY, "--weights", "drift.pt", "--description", "description.json")
    command.run_json("guard", *model, "--data", "data.npz", "--groups", "subtree:Neck", "--out", "guard.st")
    assert "--guard-file guard.st" in command.run_failing("guard", "guard.st")
    result = command.run_json("guard", *model, "--guard-file", "guard.st")
    assert (result["groups"], result["model_hash"]) == (["subtree:Neck"], hash_file("drift.pt"))
    assert "joints below Neck" in command("guard", *model, "--guard-file", "guard.st").stdout
    assert "another model" in command.run_failing("guard", *model[:3], "--guard-file", "guard.st")
    assert "--data does not apply" in command.run_failing(
        "guard", *model, "--guard-file", "guard.st", "--data", "data.npz"
    )


def test_repair_shows_both_hashes_and_the_baseline(module, command, short_search):
    model = (FACTORY, "--weights", "drift.pt", "--description", "description.json")
    text = command("repair", *model, "--data", "data.npz", "--out", "repaired.safetensors").stdout
    for output in (text, Path("repaired.html").read_text()):
        for phrase in (
            FACTORY,
            hash_file("drift.pt"),
            hash_file("repaired.safetensors"),
            "the last frame gives",
        ):
            assert phrase in output
    arguments = ("evaluate", FACTORY, "--weights", "repaired.safetensors", "--data", "data.npz")
    result = command.run_json(*arguments)
    assert (result["model_input"]["units"], result["model_hash"]) == ("m", hash_file("repaired.safetensors"))


def test_trained_weights_carry_their_description(module, description, command):
    model = ("--model", FACTORY, "--description", "description.json")
    command.run_json("train", "data.npz", *model, "--steps", 2, "--out", "trained.safetensors")
    arguments = ("evaluate", FACTORY, "--weights", "trained.safetensors", "--data", "data.npz")
    result = command.run_json(*arguments)
    assert (result["model_input"]["units"], result["model_input"]["up"]) == ("m", "z")
    Path("trained.json").write_text(json.dumps(description))
    assert command.run_json(*arguments)["cde"] == result["cde"]
    Path("trained.json").write_text(json.dumps(description | {"units": "cm"}))
    assert "differs from the description in the metadata" in command.run_failing(*arguments)


def test_audit_page_names_the_class_and_its_hash(module, dataset, description, short_search):
    badhmp.audit(badhmp.wrap(module, description), dataset, out="audit")
    page = Path("audit/report.html").read_text()
    assert "<h1>Audit of Drift</h1>" in page
    assert hash_weights(module) in page
