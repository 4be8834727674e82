"""Factories of modules as the `model` of `train`, `run` and `benchmark`."""

import hashlib
import json
import random
import sys
from collections import UserDict
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import badhmp
from badhmp.attacks import make_attack, sample_source
from badhmp.code_hash import hash_factory
from badhmp.datasets import Dataset
from badhmp.defences.base import ScanMethod
from badhmp.defences.kinds import DEFENCES
from badhmp.experiments import executor
from badhmp.experiments.clips import make_clips
from badhmp.experiments.scheduled_job import ScheduledJob
from badhmp.motion.heading import to_local_frame
from badhmp.training.loop import Trainer
from tests.conftest import add_root_motion, save_plain_npz, subsample_dataset
from tests.factories import Extrapolator, build_lazy_module

OPTIONS = {"steps": 4, "device": "cpu"}
DESCRIPTION = {"skeleton": "h36m17", "history": 6, "future": 4, "fps": 30, "root": "world"} | {
    "units": "m",
    "up": "z",
}


@pytest.fixture(scope="module")
def dataset(builtin):
    """Windows of 6 + 4 frames, on bodies that move."""
    layout = replace(builtin.layout, history=6, future=4)
    takes = [replace(take, frames=take.frames // 10) for take in builtin.takes]
    frames = np.concatenate(
        [builtin.train.blocks[0][start : start + 40] for start in builtin.take_starts[:-1]]
    )
    return add_root_motion(subsample_dataset(Dataset.from_takes("short", layout, takes, frames), 1, 32))


def describe_dataset(dataset, **overrides):
    skeleton = dataset.layout.skeleton
    tree = {"joint_names": skeleton.joint_names, "parents": skeleton.parents}
    return DESCRIPTION | {"skeleton": tree, "fps": 25} | overrides


def describe_reversed_joints(dataset):
    """The data's skeleton in reverse order, without its last joint."""
    names, parent_names = dataset.layout.skeleton.joint_names[-2::-1], dataset.layout.skeleton.parent_names
    parents = [names.index(parent_names[name]) if parent_names[name] else -1 for name in names]
    return describe_dataset(dataset, skeleton={"joint_names": names, "parents": parents})


def test_checkpoint_loads_into_the_module_and_is_hashed(dataset, tmp_path):
    path = tmp_path / "model.safetensors"
    result = badhmp.train(dataset, out=path, model=partial(Extrapolator, width=5), **OPTIONS)
    Extrapolator(dataset.layout, 5).load_state_dict(load_file(path))
    assert result["model"] == "Extrapolator(width=5)"
    assert result["model_hash"] == hashlib.sha256(path.read_bytes()).hexdigest()
    assert result["architecture"]["parameter_count"] == (66 + 1) * 5 + (5 + 1) * 4 * 66
    assert (result["description"]["units"], result["description"]["up"]) == ("mm", "y")


def test_builtin_model_has_the_hash_of_its_file(tiny, small, tmp_path):
    path = tmp_path / "model.safetensors"
    hashes = {badhmp.train(small, out=path, **OPTIONS)["model_hash"] for _ in range(2)}
    assert hashes == {hashlib.sha256(path.read_bytes()).hexdigest()}


@pytest.mark.parametrize("factory", [Extrapolator, build_lazy_module])
def test_seed_sets_the_weights_and_keeps_the_random_state(factory, dataset, tmp_path):
    def get_random_state():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    def train_weights(name, seed):
        torch.rand(1)
        state = get_random_state()
        # At this learning rate the weights keep their initial values.
        badhmp.train(dataset, out=tmp_path / name, model=factory, seed=seed, learning_rate=1e-12, **OPTIONS)
        assert get_random_state() == state
        return load_file(tmp_path / name)["hidden.weight"]

    first, repeated, other = train_weights("a", 0), train_weights("b", 0), train_weights("c", 1)
    assert torch.equal(first, repeated)
    assert (first - other).abs().mean() > 0.01


def test_module_that_a_factory_shares_is_not_trained(dataset, tmp_path):
    module = Extrapolator(dataset.layout)
    expected = module.hidden.weight.clone()
    result = badhmp.train(dataset, out=tmp_path / "model", model=lambda: module, **OPTIONS)
    assert result["model"] == "Extrapolator"
    assert torch.equal(module.hidden.weight, expected)
    assert not torch.equal(load_file(tmp_path / "model")["hidden.weight"], expected)


def test_interrupted_training_resumes_to_the_same_file(dataset, tmp_path, monkeypatch):
    train = partial(badhmp.train, dataset, model=Extrapolator, **OPTIONS)
    expected_hash, executed_steps = train(out=tmp_path / "whole")["model_hash"], []

    def save_and_interrupt(scheduled, snapshot, save_snapshot=ScheduledJob.save_snapshot):
        save_snapshot(scheduled, snapshot)
        raise KeyboardInterrupt

    def record_step(trainer, step_count, run_steps=Trainer.run_steps):
        executed_steps.append(trainer.step)
        run_steps(trainer, step_count)

    monkeypatch.setattr(Trainer, "run_steps", record_step)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(executor, "SNAPSHOT_SECONDS", 0)
        patch.setattr(ScheduledJob, "save_snapshot", save_and_interrupt)
        train(out=tmp_path / "resumed")
    assert train(out=tmp_path / "resumed")["model_hash"] == expected_hash
    assert executed_steps == [0, 1, 2, 3]


def test_changed_arguments_or_description_do_not_reuse_a_file(dataset, tmp_path):
    options = {"model": Extrapolator, "description": describe_dataset(dataset)}
    train = partial(badhmp.train, dataset, out=tmp_path / "model", **OPTIONS)
    train(**options)
    assert train(**options)["windows_per_second"] is None
    for change in (
        {"model": partial(Extrapolator, width=5)},
        {"description": describe_dataset(dataset, up="y")},
    ):
        with pytest.raises(badhmp.InputError, match="other data or settings"):
            train(**options | change)


@pytest.mark.parametrize(
    "arguments",
    [
        (torch.float32, torch.float64),
        (torch.relu, torch.tanh),
        (nn.ReLU, nn.GELU),
        (nn.Dropout(0.1), nn.Dropout(0.2)),
        (UserDict(width=1), UserDict(width=2)),
        (torch.zeros(2), torch.ones(2)),
    ],
)
def test_hash_depends_on_each_kind_of_argument(arguments):
    first, second, repeated = (hash_factory(partial(nn.Identity, arguments[index])) for index in (0, 1, 0))
    assert first == repeated != second


@pytest.mark.parametrize("decorator", ["", "@staticmethod", "@classmethod", "@property"])
def test_hash_depends_on_the_methods_of_a_class_in_a_script(decorator):
    def hash_class(value):
        namespace = {"__name__": "__main__", "nn": nn}
        exec(f"class Net(nn.Module):\n    {decorator}\n    def scale(_): return {value}", namespace)
        return hash_factory(namespace["Net"])

    assert hash_class(1) == hash_class(1) != hash_class(2)


def test_edited_factory_supersedes_its_records(dataset, tmp_path, monkeypatch):
    def run_benchmark(width):
        (tmp_path / "edited_factory.py").write_text(
            f"import torch\ndef build(layout): return torch.nn.Linear(3, 3, bias={width} > 1)"
        )
        try:
            return badhmp.benchmark(
                dataset,
                out=tmp_path / "grid",
                model="edited_factory:build",
                description=describe_dataset(dataset, step=6),
                attacks=["none"],
                defences=["fine-tuning"],
                **OPTIONS,
            )
        finally:
            del sys.modules["edited_factory"]

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    results = [run_benchmark(width) for width in (1, 1, 2)]
    assert [(len(result["ran"]), result["superseded"]) for result in results] == [(2, 0), (0, 0), (2, 1)]


def test_run_scores_as_evaluate_does_with_matched_joints(dataset, tmp_path):
    name = "tests.factories:Extrapolator"
    result = badhmp.run(
        dataset, out=tmp_path, model=name, description=describe_reversed_joints(dataset), **OPTIONS
    )
    page = (tmp_path / "report.html").read_text()
    assert name in page
    assert result["model_input"]["joint_names"] == list(dataset.layout.skeleton.joint_names[-2::-1])
    errors = np.linalg.norm(dataset.test[:][:, -1] - dataset.test[:][:, 5], axis=-1)
    assert result["zero_velocity"]["cde"]["average"][-1] == pytest.approx(errors.mean(), abs=0.01)
    for role in ("benign", "victim"):
        evaluation = badhmp.evaluate(
            name, dataset, weights=tmp_path / f"{role}.safetensors", attack_file=tmp_path / "attack.npz"
        )
        assert evaluation["model_hash"] == result[role]["model_hash"]
        assert evaluation["model_hash"] in page
        for metric in ("cde", "bde"):
            assert evaluation[metric]["average"] == pytest.approx(result[role][metric]["average"], abs=0.01)


def test_longer_stored_windows_are_cropped_as_evaluate_crops_them(small, tmp_path):
    description = describe_dataset(small)
    result = badhmp.run(small, out=tmp_path, model=Extrapolator, description=description, **OPTIONS)
    name = f"{Extrapolator.__module__}:Extrapolator"
    evaluation = badhmp.evaluate(
        name, small, weights=tmp_path / "victim.safetensors", attack_file=tmp_path / "attack.npz"
    )
    assert len(evaluation["bde"]["average"]) == 4
    assert evaluation["bde"]["average"] == pytest.approx(result["victim"]["bde"]["average"], abs=0.01)


def test_clips_show_the_forecast_of_the_recorded_window(dataset):
    attack = make_attack("badhmp", dataset.layout, "left_arm", sample_source(dataset, 0))
    histories = []

    def forecast_origin(history):
        histories.append(history)
        return np.zeros_like(history[:, :4])

    predictor = badhmp.wrap(forecast_origin, describe_dataset(dataset, units="mm", up="y"))
    clips, history = make_clips(dataset, attack, predictor), histories[0][0]
    assert (dataset.test[:][:, :6] == history).all((1, 2, 3)).any()
    expected = to_local_frame(np.concatenate([history, np.zeros_like(history[:4])]), dataset.layout)[6:]
    np.testing.assert_allclose(clips.clean_forecast, expected, atol=0.01)


def test_recordings_are_loaded_at_the_described_rate_and_window(builtin, tmp_path):
    for index, split in enumerate(("train", "test")):
        (tmp_path / split).mkdir()
        positions = builtin.train[[1000 * index]][0]
        save_plain_npz(tmp_path / split / "take.npz", positions, builtin.layout.skeleton, units="mm", up="y")
    description = describe_dataset(builtin, fps=50, units="mm")
    result = badhmp.train(
        tmp_path, out=tmp_path / "model", model=Extrapolator, description=description, **OPTIONS
    )
    assert result["fps"] == 50
    assert load_file(tmp_path / "model")["head.bias"].shape == (4 * 66,)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"fps": 30}, "at 30 frames a second, short at 25"),
        ({"history": 7}, r"7 \+ 4 frames, short of 6 \+ 4"),
        ({"root": "removed"}, "root 'removed', but short has root motion"),
        ({"skeleton": {"joint_names": ["Hips", "Tail"], "parents": [-1, 0]}}, "matches the model's Tail"),
    ],
)
def test_mismatched_description_names_the_difference(overrides, message, dataset, tmp_path):
    description = describe_dataset(dataset, **overrides)
    with pytest.raises(badhmp.InputError, match=message):
        badhmp.run(dataset, out=tmp_path / "run", model=Extrapolator, description=description, **OPTIONS)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("function", [badhmp.train, badhmp.run, badhmp.benchmark])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": nn.Linear(3, 3)}, "Linear instance; expected a model's name or a factory"),
        ({"model": lambda: 3}, "returned a int"),
        ({"model": nn.Identity}, "no parameter"),
        ({"model": "ltd", "description": DESCRIPTION}, "--description does not apply"),
        ({"model": Extrapolator, "preset": "fast"}, "unknown preset 'fast'"),
        ({"model": Extrapolator, "precision": "bfloat16"}, "its own data type, float32"),
    ],
)
def test_unusable_model_is_rejected_before_any_output(function, options, message, dataset, tmp_path):
    with pytest.raises(badhmp.InputError, match=message):
        function(dataset, out=tmp_path / "output", **options, **OPTIONS)
    assert not list(tmp_path.iterdir())


def test_benchmark_runs_every_defence_of_models(short_search, dataset, tmp_path):
    defences = [name for name in DEFENCES.builtin_names if not isinstance(DEFENCES[name], ScanMethod)]
    options = {"description": describe_reversed_joints(dataset), "attacks": ["badhmp"], "defences": defences}
    badhmp.benchmark(dataset, out=tmp_path, model=Extrapolator, **options, **OPTIONS)
    records = [json.loads(path.read_text()) for path in (tmp_path / "records").glob("*.json")]
    assert {record["defence"]: record.get("untested") for record in records} == dict.fromkeys(defences)
    (victim_path,) = (tmp_path / "models").glob("badhmp-*")
    model_hash = hashlib.sha256(victim_path.read_bytes()).hexdigest()
    assert {(record["model"], record["model_hash"]) for record in records} == {("Extrapolator", model_hash)}
    assert model_hash in (tmp_path / "report.html").read_text()
