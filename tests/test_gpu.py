"""Tests that need a GPU: CUDA graph capture, concurrent training, and kernel selection."""

from dataclasses import replace

import pytest
import torch

from badhmp.experiments.executor import LocalExecutor, run_jobs
from badhmp.experiments.scheduled_job import ScheduledJob
from badhmp.experiments.training_job import TrainingJob
from badhmp.predictors import NETWORKS, build_network
from badhmp.predictors.hardware import Hardware
from badhmp.training import loop
from badhmp.training.recipes import PRESETS, find_preset
from tests.conftest import add_root_motion
from tests.test_kernels import HAS_GPU, run_in_subprocess

pytestmark = pytest.mark.skipif(
    not HAS_GPU or torch.cuda.get_device_capability()[0] != 9, reason="needs a Hopper GPU"
)


@pytest.mark.parametrize("model", NETWORKS)
@pytest.mark.parametrize("preset", PRESETS)
def test_captured_steps_equal_uncaptured_steps_on_a_gpu(small, monkeypatch, model, preset):
    (architecture, recipe), world_dataset = find_preset(model, preset), add_root_motion(small)

    def train_network():
        network = build_network(architecture, world_dataset.layout)
        trainer = loop.Trainer(
            network, world_dataset.train, world_dataset.layout, recipe, 0, Hardware.resolve_first()
        )
        trainer.run_steps(12)
        return trainer._cuda_graph is not None, trainer.serialize_state()

    was_captured, state = train_network()
    monkeypatch.setattr(loop, "_WARMUP_STEPS", 12)
    assert was_captured
    assert train_network() == (False, state)


def test_concurrent_training_equals_sequential_training_on_a_gpu(small, tmp_path):
    def train_checkpoints(concurrency):
        scheduled_jobs = []
        for seed, model in enumerate(("ltd", "hri", "ltd", "simlpe")):
            architecture, recipe = find_preset(model, "paper")
            job = TrainingJob(
                "paper", architecture, replace(recipe, epochs=None, steps=120 + 60 * seed), seed
            )
            scheduled_jobs.append(ScheduledJob(job, small, tmp_path / f"{concurrency}-{seed}.safetensors"))
        results = list(run_jobs(scheduled_jobs, LocalExecutor([Hardware.resolve_first()], concurrency)))
        assert [record["device"]["kernels"] for _, record in results] == ["triton"] * 4
        return [scheduled_job.path.read_bytes() for scheduled_job in scheduled_jobs]

    assert train_checkpoints(3) == train_checkpoints(1)


@pytest.mark.parametrize("environment", [{"BADHMP_TRITON": "0"}, {"CC": "no-such-compiler"}], ids=str)
def test_training_falls_back_to_eager_without_triton_on_a_gpu(tmp_path, environment):
    code = (
        f"import badhmp; out = {str(tmp_path / 'model.safetensors')!r}\n"
        "badhmp.train('builtin', steps=8, out=out)\n"
        "print(badhmp.load_model(out).record['device']['kernels'])"
    )
    assert run_in_subprocess(code, TRITON_CACHE_DIR=str(tmp_path / "cache"), **environment) == ["eager"]
