import signal
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

import badhmp
from badhmp.datasets.serialization import write_dataset
from badhmp.predictors import NETWORKS, build_network
from badhmp.predictors.hardware import Hardware
from badhmp.predictors.network import build_pose_velocity_basis
from badhmp.training.batches import BatchLoader
from badhmp.training.loop import Trainer
from badhmp.training.optimizer import MuonAdam
from badhmp.training.recipes import Recipe, find_preset

CPU = torch.device("cpu")


def test_paper_schedule_decays_every_second_epoch():
    recipe = find_preset("ltd", "paper")[1]
    assert recipe.count_steps(174_077) == 34_000
    learning_rates = [recipe.get_learning_rate(step, 2560) for step in (0, 19, 20, 499)]
    assert learning_rates == pytest.approx([0.01, 0.01, 0.0096, 0.01 * 0.96**24])


@pytest.mark.parametrize("model", NETWORKS)
@pytest.mark.parametrize("window_count", [32_612, 174_077])
def test_best_preset_takes_at_most_half_the_steps_of_paper_preset(model, window_count):
    best_step_count, paper_step_count = (
        find_preset(model, preset)[1].count_steps(window_count) for preset in ("best", "paper")
    )
    assert 2 * best_step_count <= paper_step_count


def test_muon_adam_matches_pytorch_muon_and_adamw(small):
    network = build_network(replace(find_preset("ltd", "best")[0], blocks=1), small.layout)
    graph, recipe = network.graph, Recipe(0.01, steps=1, weight_decay=2.0, muon=1.5)
    actual_parameters = [graph.weight[1], graph.adjacency[0], graph.entry_weight]
    initial_values = [parameter.detach().clone() for parameter in actual_parameters]
    reference_parameters = [torch.nn.Parameter(parameter.clone()) for parameter in initial_values]
    optimizers = [
        MuonAdam(network, torch.tensor(0.01), recipe),
        torch.optim.Muon(reference_parameters[:2], 0.015, 2.0, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(reference_parameters[2:], 0.01, weight_decay=2.0),
    ]
    torch.manual_seed(0)
    for _ in range(3):
        for parameter in network.parameters():
            parameter.grad = torch.randn_like(parameter)
        gradients = graph.weight.grad[1], graph.adjacency.grad[0], graph.entry_weight.grad
        for parameter, gradient in zip(reference_parameters, gradients, strict=True):
            parameter.grad = gradient.clone()
        for optimizer in optimizers:
            optimizer.step()
    for actual, expected, initial in zip(
        actual_parameters, reference_parameters, initial_values, strict=True
    ):
        assert (actual - expected).norm() < 0.03 * (
            expected - initial
        ).norm()  # torch.optim.Muon uses bfloat16.


def test_pose_velocity_basis_at_constant_velocity():
    positions = 7 + 2 * torch.arange(5, dtype=torch.float64)
    assert (positions @ build_pose_velocity_basis(5, 9, last_observed_index=4)).tolist() == pytest.approx(
        [15, 4, 0, 0, 0]
    )
    assert (
        positions @ build_pose_velocity_basis(5, 2, last_observed_index=2, decay=0.5)
    ).tolist() == pytest.approx([11, 2.25])


@pytest.mark.parametrize(
    ("model", "history", "future"),
    [("ltd", 50, 25), ("ltd", 1, 1), ("ltd", 2, 70), ("ltd", 120, 3), ("hri", 50, 25), ("hri", 11, 1)],
)
def test_best_preset_initializes_to_zero_velocity_and_inference_matches_training(model, history, future):
    architecture = replace(find_preset(model, "best")[0], width=16, blocks=1, dropout=0.0)
    network = NETWORKS[model](architecture, 12, history, future)
    torch.manual_seed(0)
    windows = 300 * torch.randn(12) + 20 * torch.randn(128, history + future, 12).cumsum(1)
    observed, target = windows[:, :history], windows[:, history:]
    assert torch.equal(network.forecaster(torch.float32)(observed), observed[:, -1:].expand_as(target))

    with torch.no_grad():
        network.graph.exit_weight.normal_()
        for _ in range(200):  # The running statistics converge to this batch's.
            training_output = network.residuals(windows, network.recalled).permute(1, 2, 0) + target
        difference = network.forecaster(torch.float32)(observed) - training_output
    assert difference.norm() < 0.02 * (training_output - observed[:, -1:]).norm()


@pytest.mark.parametrize("model", NETWORKS)
def test_forward_is_the_differentiable_rollout_of_stepper(model):
    architecture = replace(find_preset(model, "quick")[0], width=16, blocks=1, step=10)
    network = NETWORKS[model](architecture, 12, 50, 25)
    torch.manual_seed(0)
    torch.nn.init.normal_(network.readout, std=0.1)
    history = (20 * torch.randn(3, 50, 12).cumsum(1)).requires_grad_()
    frames, predict_step = history, network.stepper(torch.float32)
    for _ in range(3):
        frames = torch.cat([frames, predict_step(frames)], dim=1)
    actual, expected = network(history), frames[:, 50:75]
    assert torch.equal(actual, expected)
    (gradient,), (expected_gradient,) = (torch.autograd.grad(x.sum(), history) for x in (actual, expected))
    assert torch.equal(gradient, expected_gradient)
    assert gradient[:, -2].abs().min() > 0


def test_every_window_is_sampled_once_per_epoch(small):
    batches = BatchLoader(small.train, small.layout, Recipe(0.01, steps=99, batch=100), 0, CPU)
    starts = torch.cat([batches.plan_steps(0, 7), batches.plan_steps(7, 20)])[..., 0].flatten()
    first_epoch, second_epoch = starts.split(len(small.train))[:2]
    assert sorted(first_epoch.tolist()) == sorted(second_epoch.tolist()) == small.train.starts.tolist()
    assert first_epoch.tolist() != second_epoch.tolist()


def test_batch_loader_mirrors_and_reverses_windows(small):
    skeleton, single_window = small.layout.skeleton, small.train.select(np.array([5]))
    batches = BatchLoader(
        single_window, small.layout, Recipe(0.01, steps=1, batch=2, mirror=1, reverse=1), 0, CPU
    )
    expected = (single_window[:][0, ::-1][:, skeleton.mirror_indices] * [-1, 1, 1])[
        :, skeleton.predicted_joints
    ]
    assert np.array_equal(batches.gather_batch(batches.plan_steps(0, 1)[0])[0].view(75, -1, 3), expected)


@pytest.mark.parametrize("model", NETWORKS)
@pytest.mark.parametrize("preset", ["quick", "best"])
def test_resumed_training_equals_uninterrupted_training(tiny, small, model, preset):
    architecture, recipe = find_preset(model, preset)
    recipe = replace(recipe, batch=8)

    def create_trainer():
        return Trainer(
            build_network(architecture, small.layout),
            small.train,
            small.layout,
            recipe,
            0,
            Hardware.resolve_first(),
        )

    uninterrupted, stopped, resumed = create_trainer(), create_trainer(), create_trainer()
    uninterrupted.run_steps(6)
    stopped.run_steps(2)
    resumed.restore_state(stopped.serialize_state())
    resumed.run_steps(4)
    assert resumed.serialize_state() == uninterrupted.serialize_state() != stopped.serialize_state()


_SIGNAL_AFTER_SNAPSHOT_SCRIPT = """
import signal
import badhmp.cli
from badhmp.experiments import executor
from badhmp.experiments.scheduled_job import ScheduledJob

def save_and_signal(scheduled, snapshot, save_snapshot=ScheduledJob.save_snapshot):
    save_snapshot(scheduled, snapshot)
    if scheduled.count_remaining_steps() == 4:
        ScheduledJob.save_snapshot = save_snapshot
        signal.raise_signal({signal_number})

signal.signal(signal.SIGINT, signal.default_int_handler)
executor.SNAPSHOT_SECONDS, ScheduledJob.save_snapshot = 0, save_and_signal
badhmp.cli.main()
"""


@pytest.mark.parametrize(("signal_number", "exit_status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_interrupted_command_resumes_to_identical_checkpoint(small, tmp_path, signal_number, exit_status):
    with (tmp_path / "data.npz").open("wb") as stream:
        write_dataset(stream, small)
    arguments = ["train", tmp_path / "data.npz", "--steps", "6", "--out", tmp_path / "resumed.safetensors"]
    script = _SIGNAL_AFTER_SNAPSHOT_SCRIPT.format(signal_number=signal_number.value)
    process = subprocess.run([sys.executable, "-c", script, *arguments, "--device", "cpu"], check=False)
    assert process.returncode == exit_status
    assert not (tmp_path / "resumed.safetensors").exists()

    steps = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            Trainer,
            "_train_step",
            lambda self, train_step=Trainer._train_step: steps.append(train_step(self)),
        )
        badhmp.train(tmp_path / "data.npz", steps=6, device="cpu", out=tmp_path / "resumed.safetensors")
    badhmp.train(tmp_path / "data.npz", steps=6, device="cpu", out=tmp_path / "uninterrupted.safetensors")
    assert len(steps) == 4
    assert (tmp_path / "resumed.safetensors").read_bytes() == (
        tmp_path / "uninterrupted.safetensors"
    ).read_bytes()
    assert not list(tmp_path.glob(".*.resume.safetensors"))


def test_divergence_raises_and_writes_no_output(tiny, small, tmp_path):
    with pytest.raises(badhmp.DivergedError, match="Lower the learning rate"):
        badhmp.train(small, learning_rate=1e4, out=tmp_path / "model.safetensors")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("model", NETWORKS)
def test_forecast_is_independent_of_batch_shape(tiny, small, tmp_path, model):
    badhmp.train(small, model=model, out=tmp_path / "model.safetensors")
    loaded, histories = (
        badhmp.load_model(tmp_path / "model.safetensors", precision="float32"),
        small.test[:6][:, :50],
    )
    batched_forecast = loaded.forecast(histories.reshape(2, 3, *histories.shape[1:]))
    assert batched_forecast.shape == (2, 3, 25, 22, 3)
    assert np.abs(batched_forecast[1, 1] - loaded.forecast(histories[4])).max() < 0.01
    with pytest.raises(badhmp.InputError, match="NaN"):
        loaded.forecast(histories * np.nan)


def test_skeleton_mismatch_between_model_and_data_is_rejected(tiny, small, synthetic_benchmarks, tmp_path):
    badhmp.train(small, out=tmp_path / "model.safetensors")
    skeleton = replace(small.layout.skeleton, joint_names=tuple(f"j{index}" for index in range(22)))
    with pytest.raises(badhmp.InputError, match=r"model\.safetensors.*different skeletons"):
        badhmp.evaluate(
            tmp_path / "model.safetensors", replace(small, layout=replace(small.layout, skeleton=skeleton))
        )


@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (lambda content: content[:-9], "truncated"),
        (
            lambda content: content.replace(rb"{\"version\": 1, \"arch", rb"{\"version\": 9, \"arch"),
            "Upgrade",
        ),
        (lambda content: content.replace(b"graph.gain", b"graph.gaim"), "graph.gain"),
        (lambda content: content[:-4] + np.float32("nan").tobytes(), "NaN"),
    ],
)
def test_corrupt_checkpoint_error_names_path_and_cause(tiny, small, tmp_path, command, corrupt, cause):
    path = tmp_path / "model.safetensors"
    badhmp.train(small, out=path)
    path.write_bytes(corrupt(path.read_bytes()))
    message = command.run_failing("evaluate", path)
    assert str(path) in message
    assert cause in message


def test_bfloat16_errors_are_within_0_1_mm_of_float32(tiny, small, tmp_path):
    badhmp.train(small, steps=40, out=(path := tmp_path / "model.safetensors"))
    float32_errors, bfloat16_errors = (
        badhmp.evaluate(path, small, precision=precision)["cde"]["average"]
        for precision in ("float32", "bfloat16")
    )
    assert 0 < np.abs(np.subtract(float32_errors, bfloat16_errors)).max() < 0.1
