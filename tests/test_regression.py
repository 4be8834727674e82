"""Seeded float32 CPU results, compared with the values in `regression.json`.

A hash or a fingerprint identifies stored results, so it must match exactly. Floats are compared with a
tolerance for another CPU's rounding. After an intended change, `BADHMP_TEST_UPDATE=1 pytest
tests/test_regression.py` rewrites the expected values. It rewrites the result of a defence only if the
defence has a higher `version`, since `benchmark` reuses the records of an equal one.
"""

import hashlib
import json
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import badhmp
from badhmp.attacks import make_attack, sample_source
from badhmp.defences.kinds import DEFENCES
from badhmp.defences.methods import fine_tuning, limb_swap, unlearning
from badhmp.defences.reference.distillation import Distillation
from badhmp.experiments import defence_job
from badhmp.experiments.record_selection import split_identity
from badhmp.experiments.training_job import TrainingJob
from badhmp.training.recipes import PRESETS
from tests.conftest import SHORT_RELEARNING

EXPECTED_PATH = Path(__file__).with_name("regression.json")
STORED_DATASET = Path(__file__).with_name("stored") / "1" / "set.npz"
CPU_OPTIONS = {"device": "cpu", "precision": "float32"}
HISTORY, FUTURE = 12, 6
DISTILLATION = Distillation(history_count=1024, step_count=40)
"""Few steps, since a longer training amplifies rounding."""
PARENT_NAMES = {"Hips": None} | {
    side + joint: parent if parent == "Hips" else side + parent
    for side in ("Left", "Right")
    for joint, parent in (("Arm", "Hips"), ("ForeArm", "Arm"), ("UpLeg", "Hips"), ("Leg", "UpLeg"))
}


def read_entries():
    return json.loads(EXPECTED_PATH.read_text())


def write_entry(key, value):
    rounded = json.loads(json.dumps(value), parse_float=lambda text: float(f"{float(text):.7g}"))
    entries = sorted((read_entries() | {key: rounded}).items())
    lines = (f" {json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries)
    EXPECTED_PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def apply_tolerance(expected, tolerance):
    return pytest.approx(expected, **tolerance) if tolerance else expected


def assert_pinned(key, actual, **tolerance):
    """Compare with the entry `key`: exactly, or with the `rel` and `abs` of `pytest.approx`."""
    if os.environ.get("BADHMP_TEST_UPDATE"):
        write_entry(key, actual)
    assert actual == apply_tolerance(read_entries()[key], tolerance), key


def assert_defence_pinned(key, actual, **tolerance):
    """As `assert_pinned`, for a `key` of `DEFENCE/RESULT`. The version includes that of the auditor."""
    name = key.partition("/")[0]
    version = list(split_identity(name, DEFENCES[name].version, DEFENCES[name].get_parameters())[1])
    if os.environ.get("BADHMP_TEST_UPDATE") and version > read_entries().get(key, {"version": []})["version"]:
        write_entry(key, {"version": version, "result": actual})
    entry = read_entries()[key]
    assert version == entry["version"], f"{key}: the version changed. Rerun with BADHMP_TEST_UPDATE=1."
    assert actual == apply_tolerance(entry["result"], tolerance), f"{key}: increment the version of {name}."


def project_array(values):
    """Four fixed random projections, scaled so that each changes by about the RMS change of `values`."""
    flattened = np.asarray(values, np.float64).ravel()
    return (np.random.RandomState(0).randn(4, flattened.size) @ flattened / np.sqrt(flattened.size)).tolist()


def run_benchmark(dataset, directory, defence):
    """Return the record of `defence` against `badhmp`, with one-block networks in the preset `quick`."""
    with pytest.MonkeyPatch.context() as patch:
        for model, steps in (("simlpe", 400), ("ltd", 20)):
            architecture, recipe = PRESETS["quick"][model]
            preset = replace(architecture, width=16, blocks=1), replace(recipe, steps=steps, batch=32)
            patch.setitem(PRESETS["quick"], model, preset)
        patch.setattr(defence_job, "RELEARNING", SHORT_RELEARNING)
        patch.setattr(unlearning, "DEFENCE", replace(unlearning.DEFENCE, distillation=DISTILLATION))
        options = {"model": "simlpe", "attacks": ["badhmp"], "ratio": 0.3} | CPU_OPTIONS
        badhmp.benchmark(dataset, out=directory, defences=[defence], **options)
    records = (json.loads(path.read_text()) for path in (directory / "records").glob("*.json"))
    return next(record for record in records if record["defence"] == defence)


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return write_and_load_takes(tmp_path_factory.mktemp("takes"), 0)


@pytest.fixture(scope="module")
def benchmark_dataset(tmp_path_factory):
    """`dataset` with validation takes, which `benchmark` uses as trusted motion."""
    return write_and_load_takes(tmp_path_factory.mktemp("takes"), 12)


def write_and_load_takes(directory, validation_count):
    """Nine joints of `builtin`: 24 training takes, 6 test takes and the validation takes, of 75 frames."""
    source = badhmp.load_dataset("builtin")
    names = list(PARENT_NAMES)
    joints = [source.layout.skeleton.joint_names.index(name) for name in names]
    parents = [names.index(parent) if parent else -1 for parent in PARENT_NAMES.values()]
    last_index = len(source.train) - 1
    windows = source.train[
        np.r_[np.linspace(0, last_index, 30), np.linspace(200, last_index - 200, validation_count)].astype(
            int
        )
    ]
    splits = ["train", "train", "train", "train", "test"] * 6 + ["val"] * validation_count
    for index, (window, split) in enumerate(zip(windows, splits, strict=True)):
        path = directory / split / f"take{index:02}.npz"
        path.parent.mkdir(exist_ok=True)
        np.savez(
            path, positions=window[:, joints], joint_names=names, parents=parents, fps=25, units="mm", up="y"
        )
    return badhmp.load_dataset(directory, history=HISTORY, future=FUTURE)


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    """Shared by the benchmark runs, so that the victim is trained once."""
    return tmp_path_factory.mktemp("benchmark")


@pytest.fixture(scope="module")
def victim_path(benchmark_dataset, output_directory):
    """A siMLPe with a backdoor on the left arm."""
    run_benchmark(benchmark_dataset, output_directory, "fine-tuning")
    return next((output_directory / "models").glob("badhmp-*.safetensors"))


def test_every_builtin_defence_has_a_pinned_result():
    assert set(DEFENCES.builtin_names) <= {key.partition("/")[0] for key in read_entries()}


def test_changed_result_is_pinned_only_with_a_higher_version(tmp_path, monkeypatch):
    monkeypatch.setitem(globals(), "EXPECTED_PATH", tmp_path / "regression.json")
    EXPECTED_PATH.write_text("{}")
    monkeypatch.setenv("BADHMP_TEST_UPDATE", "1")
    assert_defence_pinned("fine-tuning/example", 1)
    with pytest.raises(AssertionError, match="increment the version of fine-tuning"):
        assert_defence_pinned("fine-tuning/example", 2)
    version = fine_tuning.DEFENCE.version + 1
    monkeypatch.setattr(fine_tuning, "DEFENCE", replace(fine_tuning.DEFENCE, version=version))
    assert_defence_pinned("fine-tuning/example", 2)
    assert read_entries() == {"fine-tuning/example": {"version": [version], "result": 2}}


def test_data_hash_of_stored_dataset_is_unchanged():
    assert_pinned("data_hash/stored", badhmp.data_info(STORED_DATASET)["data_hash"])


def test_data_hash_of_builtin_is_unchanged():
    builtin = badhmp.load_dataset("builtin")
    frames = np.stack([builtin.train[::25], builtin.train[::-25]])
    assert_pinned("builtin/positions", project_array(frames), abs=0.01)
    try:
        assert_pinned("builtin/positions_sha256", hashlib.sha256(frames.tobytes()).hexdigest())
    except AssertionError:
        pytest.skip("this CPU rounds the generated positions differently, so data_hash differs too")
    assert_pinned("data_hash/builtin", badhmp.data_info(builtin)["data_hash"])


@pytest.mark.parametrize("model", ["ltd", "hri", "simlpe"])
@pytest.mark.parametrize("preset", ["quick", "paper", "best"])
def test_training_fingerprints_are_unchanged(preset, model):
    stored = badhmp.load_dataset(STORED_DATASET)
    attack = make_attack("badhmp", stored.layout, "left_arm", sample_source(stored, 0))
    unattacked_job = TrainingJob(preset, *PRESETS[preset][model], 0)
    victim = replace(unattacked_job, attack=attack, ratio=0.1)
    jobs = {
        "plain": unattacked_job,
        "benign": replace(unattacked_job, attack=attack),
        "victim": victim,
        "fine-tuned": replace(victim, recipe=victim.recipe.to_fine_tuning(), victim=victim),
    }
    assert_pinned(
        f"fingerprint/{preset}/{model}", {name: job.compute_fingerprint(stored) for name, job in jobs.items()}
    )


@pytest.mark.parametrize("attack", ["badhmp", "rigid", "varied", "recording", "still"])
def test_poisoned_data_is_unchanged(attack, tmp_path):
    # `varied` seeds each window from its float32 positions, so the input must be a stored file.
    source = STORED_DATASET
    if attack == "recording":  # It needs takes, and the stored dataset has replaced windows.
        source = "builtin"
    result = badhmp.poison(source, out=tmp_path / "poisoned.npz", attack=attack, ratio=0.2, seed=1)
    indices = result["poisoned"]
    assert_pinned(f"poison/{attack}/indices", [len(indices), sum(indices)])
    windows = badhmp.load_dataset(tmp_path / "poisoned.npz").train[indices[:256]]
    assert_pinned(f"poison/{attack}/positions", project_array(windows), abs=0.01)


@pytest.mark.parametrize("attack", ["badhmp", "recording"])
def test_campaigns_result_is_unchanged(attack, dataset, tmp_path):
    badhmp.poison(dataset, out=tmp_path / "poisoned.npz", attack=attack)
    result = badhmp.scan(tmp_path / "poisoned.npz", method="campaigns", device="cpu")
    limbs, indices = [campaign["limb"] for campaign in result["campaigns"]], result["flagged"]
    assert_defence_pinned(f"campaigns/{attack}", [result["verdict"], limbs, len(indices), sum(indices)])


@pytest.mark.parametrize("method", ["spectral", "clustering"])
def test_baseline_scan_result_is_unchanged(method, dataset, output_directory):
    record = run_benchmark(dataset, output_directory, method)
    assert_defence_pinned(f"{method}/counts", {key: record[key] for key in ("caught", "false")}, abs=2)


@pytest.mark.parametrize("method", ["trigger-search", "gradient-free"])
def test_audit_result_is_unchanged(method, victim_path, dataset):
    result = badhmp.audit(victim_path, dataset, method=method, **CPU_OPTIONS)
    assert_defence_pinned(
        f"{method}/verdict", {key: result[key] for key in ("verdict", "limbs", "threshold")}
    )
    # Finite differences amplify rounding: another thread count moves a score by 0.016.
    assert_defence_pinned(
        f"{method}/scores", result["scores"], abs=0.04 if method == "gradient-free" else 0.01
    )
    assert_defence_pinned(f"{method}/influence_mm", result["influence_mm"]["left_arm"], rel=0.05)


@pytest.mark.parametrize("method", ["unlearning", "fine-tuning", "fine-pruning", "sharpness-aware"])
def test_repair_result_is_unchanged(method, benchmark_dataset, output_directory):
    record = run_benchmark(benchmark_dataset, output_directory, method)
    errors = {key: record["after"][key] for key in ("cde", "bde", "untouched")}
    # The ascent step of `sharpness-aware` amplifies rounding: other CPU kernels move its BDE by 0.8 mm.
    assert_defence_pinned(f"{method}/errors_mm", errors, abs=2.0 if method == "sharpness-aware" else 0.2)


def test_limb_swap_result_is_unchanged(victim_path, dataset, tmp_path):
    method = replace(limb_swap.DEFENCE, distillation=DISTILLATION, auditor=None)
    guard = badhmp.calibrate_guard(victim_path, dataset, method=method, **CPU_OPTIONS)
    badhmp.poison(dataset, out=tmp_path / "poisoned.npz", ratio=0.5)
    statuses = []
    for window in badhmp.load_dataset(tmp_path / "poisoned.npz").train[::60]:
        guard.reset()
        statuses.append([guard.push(index / 25, frame) for index, frame in enumerate(window[:HISTORY])][-1])
    assert_defence_pinned("limb-swap/scores", [status.score for status in statuses], abs=0.03)
    assert_defence_pinned(
        "limb-swap/reference_forecasts",
        project_array([status.reference_forecast for status in statuses]),
        abs=0.3,
    )
