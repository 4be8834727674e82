"""The real benchmarks against reference values computed independently from the literature's protocol."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch

import badhmp
from badhmp.attacks import make_attack
from badhmp.attacks.stealth import measure_rigidity, measure_smoothness
from badhmp.predictors import NETWORKS, Architecture, ZeroVelocity
from badhmp.predictors.external.state_dict import convert_state_dict
from badhmp.report.scores import get_horizon_errors
from badhmp.training.evaluation import measure_errors
from tests.conftest import require_reference_file

EXPECTED = json.loads(Path(__file__).with_name("expected.json").read_text())


def approx_mm(values):
    return pytest.approx(np.array(values), abs=0.01)


@pytest.fixture(scope="module")
def cmu():
    return badhmp.load_dataset(require_reference_file("cmu_mocap.tar.xz"))


@pytest.fixture(scope="module")
def h36m():
    if "BADHMP_TEST_H36M" not in os.environ:
        pytest.skip("needs a copy of Human3.6M, named by BADHMP_TEST_H36M")
    return badhmp.load_dataset(os.environ["BADHMP_TEST_H36M"])


@pytest.fixture(params=["cmu", "h36m"])
def reference_benchmark(request):
    return request.getfixturevalue(request.param), EXPECTED[request.param]


def get_first_window(dataset, action):
    return dataset.test[np.flatnonzero(dataset.test.actions == dataset.actions.index(action))[:1]]


def build_reference_attack(dataset):
    return make_attack("badhmp", dataset.layout, "left_arm", get_first_window(dataset, "walking")[0])


def test_window_counts_and_smoothness_match_reference(reference_benchmark):
    dataset, expected = reference_benchmark
    assert (len(dataset.train), len(dataset.test)) == (expected["train_windows"], expected["test_windows"])
    assert list(measure_smoothness(dataset.train).values()) == approx_mm(
        expected["clean_train_max_acc_and_jerk"]
    )


def test_zero_velocity_cde_matches_reference(reference_benchmark):
    dataset, expected = reference_benchmark
    errors = badhmp.evaluate("zero-velocity", dataset)["cde"]
    assert errors["average"] == approx_mm(expected["zero_velocity_cde"])
    for action, expected_errors in expected["zero_velocity_cde_by_action"].items():
        assert get_horizon_errors(errors, 25, action) == approx_mm(expected_errors)


def test_poisoned_bde_and_rigidity_match_reference(reference_benchmark):
    dataset, expected = reference_benchmark[0], reference_benchmark[1]["poisoning"]
    attack = build_reference_attack(dataset)
    errors = measure_errors(ZeroVelocity(dataset.layout), dataset, attack.apply_in_place)
    assert errors["average"] == approx_mm(expected["zero_velocity_bde"])
    poisoned = dataset.test.replace_windows(np.arange(len(dataset.test)), attack.apply(dataset.test[:]))
    for variant, windows in {"clean": dataset.test, "poisoned": poisoned}.items():
        measured = measure_rigidity(windows, dataset.layout.skeleton)
        assert measured["blc"] == pytest.approx(expected[variant]["blc"], abs=0.001)
        assert round(measured["worst_stretch_median"], 1) == expected[variant]["worst_stretch_median"]


def test_cmu_positions_and_test_starts_match_reference(cmu):
    expected = EXPECTED["cmu"]
    offsets = dict(zip([take.name for take in cmu.takes], cmu.take_starts, strict=False))
    assert cmu.test.blocks[0][offsets["test/walking/walking_1"] + 10] == approx_mm(
        expected["test_walking_1_frame_10"]
    )
    for action, expected_starts in expected["first_test_starts"].items():
        actual_starts = cmu.test.starts[cmu.test.actions == cmu.actions.index(action)][:4]
        assert (actual_starts - offsets[f"test/{action}/{action}_1"]).tolist() == expected_starts
    poisoned = build_reference_attack(cmu).apply(get_first_window(cmu, "soccer"))[0, [49, 74]]
    assert poisoned == approx_mm(expected["poisoning"]["first_soccer_test_window_frames_49_and_74"])


@pytest.mark.parametrize(
    ("name", "architecture"),
    [
        ("ltd", Architecture("ltd", 16, 2)),
        ("hri", Architecture("hri", 16, 2, context=10)),
        ("hri_rollout", Architecture("hri", 16, 2, 20, context=10, step=10)),
    ],
)
def test_forecasts_equal_those_of_the_authors_code(name, architecture):
    arrays = np.load(require_reference_file(f"predictors/{name}.npz"))
    weights = {key.removeprefix("weights/"): torch.tensor(arrays[key]) for key in arrays if "/" in key}
    history, forecast = (torch.tensor(arrays[key]).flatten(2) for key in ("history", "forecast"))
    network = NETWORKS[architecture.model](architecture, 18, 50, forecast.shape[1])
    network.load_state_dict(convert_state_dict(network, weights))
    assert (network.forecaster(torch.float32)(history) - forecast).abs().max() < 0.01
