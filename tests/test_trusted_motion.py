"""The trusted windows that the public functions give to a defence."""

from dataclasses import replace

import numpy as np
import pytest

import badhmp
from badhmp.api.defence_inputs import DefenceInputs
from badhmp.datasets import LoadOptions
from badhmp.datasets.trusted import hold_out_trusted
from badhmp.defences.reference.split import find_segments, split_trusted
from badhmp.defences.setting import Setting
from badhmp.predictors import ZeroVelocity
from badhmp.predictors.retarget import RetargetedPredictor
from badhmp.report.trusted import format_trusted_lines
from tests.conftest import add_root_motion


def load_inputs(model, dataset, **options):
    return DefenceInputs.load(model, dataset, LoadOptions(), "cpu", "auto", show_progress=False, **options)


def get_frame_hashes(windows):
    return set(windows.frame_hashes[windows.get_coverage_mask()].tolist())


def test_retargeting_keeps_order_and_overlap(small):
    dataset = add_root_motion(small)
    inputs = load_inputs(ZeroVelocity(small.layout), dataset)
    assert isinstance(inputs.data_predictor, RetargetedPredictor)
    trusted = inputs.get_trusted_windows(Setting())
    assert np.array_equal(trusted[:], inputs.data_predictor.to_model_space(dataset.train[:]))
    assert trusted.frame_count == np.count_nonzero(dataset.train.get_coverage_mask())
    assert list(map(list, find_segments(trusted))) == list(map(list, find_segments(dataset.train)))
    learned, held_out = split_trusted(trusted, 4)
    assert not get_frame_hashes(learned) & get_frame_hashes(held_out)


@pytest.mark.parametrize("model", ["simlpe", "tests.test_module_repair:Convolution"])
def test_training_data_gives_its_validation_takes(small, tiny, tmp_path, model):
    path = badhmp.train(small, model=model, steps=1, out=tmp_path / "model.safetensors")["out"]
    inputs = load_inputs(path, small) if model == "simlpe" else load_inputs(model, small, weights=path)
    trusted, result = inputs.get_trusted_windows(Setting()), inputs.get_provenance(Setting())
    assert not get_frame_hashes(trusted) & (get_frame_hashes(small.train) | get_frame_hashes(small.test))
    frame_count = sum(take.frames for take in small.takes if take.split == "spare")
    assert result["trusted_seconds"] == pytest.approx(frame_count / small.layout.true_fps, abs=0.05)
    assert (result["trusted_split"], result["trusted_in_training"]) == ("validation", False)


@pytest.mark.parametrize(
    ("training_data", "expected"),
    [("same", ("train", True)), ("other", ("train", False)), ("held out", ("validation", False))],
)
def test_data_without_spare_takes(small, tiny, tmp_path, training_data, expected):
    dataset = replace(small, takes=tuple(replace(take, validation=False) for take in small.takes))
    training_dataset = {
        "same": dataset,
        "other": add_root_motion(dataset),
        "held out": hold_out_trusted(dataset),
    }[training_data]
    path = badhmp.train(training_dataset, model="simlpe", out=tmp_path / "model.safetensors")["out"]
    inputs = load_inputs(path, dataset)
    result, trusted = inputs.get_provenance(Setting()), inputs.trusted_motion.windows
    assert (result["trusted_split"], result["trusted_in_training"]) == expected
    assert bool(get_frame_hashes(trusted) & get_frame_hashes(training_dataset.train)) == expected[1]
    assert ("own training data" in " ".join(format_trusted_lines(result))) == expected[1]
