"""Model files and descriptions are validated, and the sizes that they declare are bounded."""

import json
import subprocess
import sys
import zipfile
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import badhmp
from badhmp.predictors import Architecture, build_network
from badhmp.predictors.external.legacy import read_legacy_weights
from badhmp.training.checkpoint import Checkpoint, decode_checkpoint, encode_checkpoint
from badhmp.training.recipes import PRESETS, Recipe
from benchmarks.plain import PLAIN, PlainSimlpe
from tests.conftest import subsample_dataset
from tests.test_foreign import build_plain_network, write_authors_checkpoint

STORED_DIRECTORY = Path(__file__).with_name("stored") / "1"
H36M_DESCRIPTION = {"skeleton": "h36m", "history": 50, "future": 25}


@pytest.mark.parametrize("name", ["repair", "audit", "guard", "evaluate"])
def test_data_is_required_unless_model_was_trained_on_builtin(
    tiny, short_search, small, tmp_path, command, name
):
    """The user's dataset has the name and the skeleton of the synthetic one."""
    model = badhmp.train(replace(small, synthetic=False), out=tmp_path / "model.safetensors")["out"]
    options = [] if name == "evaluate" else ["--out", tmp_path / "output"]
    for argument in (model, "zero-velocity"):
        assert "--data is required" in command.run_failing(name, argument, *options)
    assert not (tmp_path / "output").exists()
    with pytest.raises(badhmp.InputError, match="--data is required"):
        badhmp.calibrate_guard(model)


def test_repaired_and_guarded_models_keep_their_training_data(
    tiny, short_search, small, tmp_path, monkeypatch
):
    data = subsample_dataset(small, 8, 64)
    user_data = replace(data, synthetic=False)

    def train_and_repair(name, training_data, trusted_data):
        model = badhmp.train(training_data, model="simlpe", out=tmp_path / f"{name}.safetensors")["out"]
        return badhmp.repair(model, trusted_data, method="fine-tuning", out=tmp_path / name)["out"]

    badhmp.guard(train_and_repair("builtin", data, data), data, out=tmp_path / "guard.safetensors")
    assert badhmp.evaluate(tmp_path / "guard.safetensors")["dataset"] == "builtin"
    for model in (train_and_repair("trained", user_data, data), train_and_repair("tuned", data, user_data)):
        with pytest.raises(badhmp.InputError, match="--data is required"):
            badhmp.evaluate(model)


def test_export_reports_omitted_guard(tmp_path, command):
    pytest.importorskip("onnxscript")
    guard_path, onnx_path = STORED_DIRECTORY / "guard.safetensors", tmp_path / "model.onnx"
    assert "load_guard" in command("export", guard_path, "--out", onnx_path).stdout
    assert badhmp.load_guard(guard_path, onnx_path).layout.history == 16


def test_legacy_reader_matches_saved_tensors_and_refuses_truncation(tmp_path):
    matrix = torch.arange(12.0).view(3, 4)
    weights = {"view": matrix.T[1:], "parameter": torch.nn.Parameter(matrix), "empty": torch.ones(0)}
    weights |= {str(dtype): matrix.to(dtype) for dtype in (torch.float64, torch.float16, torch.int64)}
    content = write_authors_checkpoint(tmp_path / "model.pth", weights).read_bytes()
    torch.testing.assert_close(read_legacy_weights(content), weights, rtol=0, atol=0)
    for length in range(0, len(content), 13):
        (tmp_path / "model.pth").write_bytes(content[:length])
        with pytest.raises(badhmp.InputError, match="truncated"):
            badhmp.load_model(tmp_path / "model.pth")


def load_with_description(path, description):
    path.with_suffix(".json").write_text(json.dumps(description))
    return badhmp.load_model(path, precision="float32")


@pytest.mark.parametrize(("model", "overrides"), [("simlpe", {}), ("hri", {}), ("ltd", {"context": 10})])
def test_description_does_not_change_published_model(tmp_path, model, overrides):
    path = write_authors_checkpoint(tmp_path / "model.pth", build_plain_network(model)[0].state_dict())
    history = np.random.default_rng(0).normal(0, 30, (50, 32, 3)).cumsum(0)
    expected = badhmp.load_model(path, precision="float32").forecast(history)
    assert np.array_equal(
        load_with_description(path, H36M_DESCRIPTION | overrides).forecast(history), expected
    )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({}, "lacks the key 'context'.*published model has 10"),
        ({"history": 10, "future": 20}, "lacks the key 'step'.*published model has 25"),
        ({"history": 10, "future": 20, "step": 25}, "future must be at least step"),
        ({"history": 5, "context": 10}, "history must be at least context"),
        ({"history": 10, "step": 0}, "step must be an integer"),
        ({"history": 10.5}, "history must be an integer"),
    ],
)
def test_description_that_would_change_ltd_is_refused(tmp_path, overrides, message):
    path = write_authors_checkpoint(tmp_path / "model.pth", build_plain_network("ltd")[0].state_dict())
    with pytest.raises(badhmp.InputError, match=message):
        load_with_description(path, H36M_DESCRIPTION | overrides)


def test_unpublished_rollout_requires_step(tmp_path):
    path = write_authors_checkpoint(tmp_path / "model.pth", PlainSimlpe(66, 40, 5, 1).state_dict())
    with pytest.raises(badhmp.InputError, match="lacks the key 'step'"):
        load_with_description(path, H36M_DESCRIPTION)
    assert load_with_description(path, H36M_DESCRIPTION | {"step": 5}).network.step == 5


def test_window_in_file_name_is_not_truncated(tmp_path):
    plain = PLAIN["ltd"](Architecture("ltd", 8, 1, 30), 66, 10, 40).eval()
    model = badhmp.load_model(write_authors_checkpoint(tmp_path / "in10_out40.pth", plain.state_dict()))
    assert (model.network.context, model.network.step, model.layout.future) == (10, 40, 40)


@pytest.mark.parametrize(("fps", "true_fps"), [(25, 60), (60, 60), (120, 120)])
def test_fps_of_cmu_description_is_not_scaled_twice(fps, true_fps):
    description = {"skeleton": "cmu", "history": 50, "future": 25, "units": "mm", "fps": fps}
    assert badhmp.wrap(np.copy, description).layout.true_fps == true_fps


def test_description_requires_up_axis_and_known_skeleton_keys():
    description = {"skeleton": "smpl", "history": 50, "future": 25, "units": "m", "fps": 30, "root": "world"}
    with pytest.raises(badhmp.InputError, match="lacks the key 'up'"):
        badhmp.wrap(np.copy, description)
    skeleton = {"joint_names": ["a", "b"], "parents": [-1, 0], "constnat": [0]}
    with pytest.raises(badhmp.InputError, match=r"unknown field `constnat` - at `\$\.skeleton`"):
        badhmp.wrap(np.copy, description | {"up": "y", "skeleton": skeleton})


def test_description_accepts_numpy_values_and_integral_floats():
    skeleton = {"joint_names": np.array(["a", "b", "c"]), "parents": np.arange(3) - 1, "copied": {2: 1}}
    description = {"skeleton": skeleton, "history": np.int64(5), "future": 2.0, "fps": np.float32(30)}
    layout = badhmp.wrap(np.copy, description | {"units": 10, "up": "y", "root": "removed"}).layout
    assert (layout.history, layout.future, layout.fps, layout.skeleton.predicted_joints) == (5, 2, 30, (0, 1))


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"fps": [25]}, "$.fps"),
        ({"up": 1}, "$.up"),
        ({"futur": 25}, "`futur`"),
        ({"skeleton": {"joint_names": ["a", "b"], "parents": [-1, "a"]}}, "$.skeleton.parents[1]"),
        (
            {"skeleton": {"joint_names": ["a", "b"], "parents": [-1, 0], "copied": {"b": 0}}},
            "skeleton.copied",
        ),
        ({"units": "m"}, "requires units 'mm'"),
        ({"version": 2}, "Upgrade"),
    ],
)
def test_description_error_names_path_and_key(tmp_path, overrides, cause):
    path = write_authors_checkpoint(tmp_path / "model.pth", build_plain_network("hri")[0].state_dict())
    with pytest.raises(badhmp.InputError) as error:
        load_with_description(path, H36M_DESCRIPTION | overrides)
    assert str(tmp_path / "model.json") in str(error.value) and cause in str(error.value)


INVALID_VALUES = {
    **{"model": "", "width": 0, "blocks": 1.5, "coefficients": True, "dropout": 1, "context": -1, "step": 0},
    **{"output_scale": 0, "pose_scale": np.nan, "velocities": "false", "rate": np.inf, "epochs": 0},
    **{"steps": 2.5, "batch": 1, "schedule": "cosin", "clip": 0, "weight_decay": -1, "decoupled": "no"},
    **{"recall": None, "nearness": np.nan, "velocity_weight": -1, "balance": 2, "mirror": 50, "reverse": -1},
    **{"sharpness": -1, "muon": "1"},
}


@pytest.mark.parametrize(
    "instance", [Architecture("ltd"), Recipe(0.01, steps=1)], ids=["architecture", "recipe"]
)
def test_every_field_is_validated(instance):
    for field in fields(instance):
        value = INVALID_VALUES[field.name]
        with pytest.raises(badhmp.InputError) as error:
            replace(instance, **{field.name: value})
        assert str(error.value).startswith(f"{type(instance).__name__}.{field.name} must be ")
        assert str(error.value).endswith(f"got {value!r}.")


@pytest.mark.parametrize("preset", PRESETS)
def test_weight_count_estimate_matches_network(builtin, preset):
    for architecture, _ in PRESETS[preset].values():
        network = build_network(architecture, builtin.layout)
        estimate = network.estimate_weight_count(architecture, network.nodes, network.context + network.step)
        assert estimate == pytest.approx(sum(map(torch.numel, network.state_dict().values())), rel=0.1)


def write_checkpoint(path, architecture=(), layout=(), tensors=()):
    """The stored guard, which is also a checkpoint, with some of its contents replaced."""
    with safe_open(STORED_DIRECTORY / "guard.safetensors", "pt") as file:
        header = json.loads(file.metadata()["badhmp"])
    header["architecture"].update(architecture)
    header["layout"].update(layout)
    save_file(
        load_file(STORED_DIRECTORY / "guard.safetensors") | dict(tensors),
        path,
        {"badhmp": json.dumps(header)},
    )


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"architecture": {"depth": 3}}, "'depth'"),
        ({"architecture": {"width": "8"}}, "Architecture.width"),
        ({"layout": {"history": "16"}}, "$.layout.history"),
        ({"layout": {"skeleton": {"parents": [-1, 0]}}}, "`joint_names`"),
        ({"layout": {"convention": {"scale": 2}}}, "`scale`"),
    ],
)
def test_checkpoint_header_error_names_path_and_key(tmp_path, overrides, cause):
    write_checkpoint(path := tmp_path / "model.safetensors", **overrides)
    with pytest.raises(badhmp.InputError) as error:
        badhmp.load_model(path)
    assert str(path) in str(error.value) and cause in str(error.value)


def test_safetensors_file_without_header_is_rejected(tmp_path):
    save_file({"weight": torch.ones(1)}, tmp_path / "model.safetensors")
    with pytest.raises(badhmp.InputError, match=r"model\.safetensors.*lacks the key 'badhmp'"):
        badhmp.load_model(tmp_path / "model.safetensors")


def test_checkpoint_round_trip_preserves_bytes(builtin):
    layout = replace(
        builtin.layout,
        skeleton=replace(builtin.layout.skeleton, groups={"pair": (1, 2)}),
        convention=replace(builtin.layout.convention, time_scale=2),
    )
    network = build_network(Architecture("ltd", 8, 1, dropout=0), layout)
    content = encode_checkpoint(Checkpoint(network, layout, {"seed": 1, "loss": [0.5, None]}))
    assert encode_checkpoint(decode_checkpoint(content, "model")) == content


@pytest.mark.parametrize(
    ("metadata", "cause"),
    [
        ("{", "not valid JSON"),
        ('{"version": 2}', "Upgrade"),
        ('{"version": 1}', "`layout`"),
        ('{"version": 1, "layout": {"fps": "25"}}', "$.layout.fps"),
    ],
)
def test_onnx_metadata_error_names_path_and_key(tmp_path, metadata, cause):
    helper = pytest.importorskip("onnx").helper
    inputs, outputs = ([helper.make_tensor_value_info(name, 1, [1, 4, 6])] for name in "xy")
    graph = helper.make_graph([helper.make_node("Identity", ["x"], ["y"])], "identity", inputs, outputs)
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    model.metadata_props.add(key="badhmp", value=metadata)
    (path := tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(badhmp.InputError) as error:
        badhmp.load_model(path)
    assert str(error.value).startswith(f"{path}: 'badhmp' metadata: ") and cause in str(error.value)


MEASURE_LOADING_SCRIPT = """
import json, resource, sys, time
import badhmp

load_model, load_guard = badhmp.load_model, badhmp.load_guard
load_guard(sys.argv[1])
baseline_kb, results = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, {}
for path in sys.argv[2:]:
    start_time, message = time.process_time(), None
    try:
        (load_guard if path.endswith(".guard") else load_model)(path)
    except badhmp.InputError as error:
        message = str(error)
    extra_kb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - baseline_kb
    results[path] = (message, time.process_time() - start_time, extra_kb)
print(json.dumps(results))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="ru_maxrss is in kB only on Linux")
def test_oversized_model_files_are_refused_within_time_and_memory_limits(tmp_path):
    long_window = {"history": 4000, "future": 96}
    write_checkpoint(tmp_path / "deep", {"model": "ltd", "width": 1, "blocks": 60_000, "coefficients": 1})
    write_checkpoint(tmp_path / "wide", {"model": "ltd", "width": 8000})
    write_checkpoint(tmp_path / "encoder", {"model": "hri", "width": 3000, "context": 10})
    write_checkpoint(tmp_path / "long", {"context": 4000, "coefficients": 1, "velocities": True}, long_window)
    write_checkpoint(tmp_path / "fast", layout={"fps": 1e9})
    write_checkpoint(
        tmp_path / "target.guard", tensors={"guard/left_arm.target": torch.ones(9, 1, 1, 1, 1, 1)}
    )
    settings = json.loads(bytes(load_file(STORED_DIRECTORY / "guard.safetensors")["guard/settings"].tolist()))
    settings["layout"]["history"] = 10**8
    encoded_settings = torch.tensor(list(json.dumps(settings).encode()), dtype=torch.uint8)
    write_checkpoint(tmp_path / "long.guard", tensors={"guard/settings": encoded_settings})

    weights = build_plain_network("ltd")[0].state_dict()
    torch.save(weights | {"gc1.weight": torch.ones(1, 5000)}, tmp_path / "wide_in1_out9.pth")
    torch.save(weights | {"gc1.weight": torch.ones(1, 1).expand(30, 5000)}, tmp_path / "wide.pth")
    torch.save(weights | {"gcbs.0.gc1.weight": torch.ones(1, 1).expand(9000, 9000)}, tmp_path / "view.pth")
    with zipfile.ZipFile(tmp_path / "deflated.pth", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("archive/data/0", bytes(8 << 20))
    torch.save(weights, tmp_path / "described.pth")
    (tmp_path / "described.json").write_text(
        json.dumps(H36M_DESCRIPTION | long_window | {"context": 4000, "step": 96})
    )

    causes = {
        **{"deep": "Architecture.blocks", "wide": "but it stores", "encoder": "but it stores"},
        **{"long": "context + step", "fast": "fps is 1e+09", "target.guard": "'left_arm.target' has shape"},
        **{
            "long.guard": "history + future",
            "wide_in1_out9.pth": "but it stores",
            "wide.pth": "but it stores",
        },
        **{"view.pth": "weights in", "deflated.pth": "uncompressed bytes", "described.pth": "context + step"},
    }
    paths = [str(tmp_path / name) for name in causes]
    arguments = [sys.executable, "-c", MEASURE_LOADING_SCRIPT, STORED_DIRECTORY / "guard.safetensors", *paths]
    results = json.loads(subprocess.run(arguments, stdout=subprocess.PIPE, check=True).stdout)
    for path, cause in zip(paths, causes.values(), strict=True):
        message, cpu_seconds, extra_kb = results[path]
        assert cause in message and path in message
        assert cpu_seconds < 2 and extra_kb < 200_000, path
