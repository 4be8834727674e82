"""Resuming from a snapshot that is corrupt, mismatched or of version 0.4.1."""

import pytest
import torch
from safetensors.torch import load, save

import badhmp
from badhmp.experiments import executor
from badhmp.experiments.scheduled_job import ScheduledJob


@pytest.fixture
def train_checkpoint(tiny, small, tmp_path):
    def train_checkpoint(name, seed=0):
        path = tmp_path / f"{name}.safetensors"
        badhmp.train(small, out=path, model="simlpe", seed=seed, device="cpu")
        return path.read_bytes()

    return train_checkpoint


@pytest.fixture
def interrupt_training(train_checkpoint, tmp_path):
    def save_and_interrupt(scheduled_job, snapshot, save_snapshot=ScheduledJob.save_snapshot):
        save_snapshot(scheduled_job, snapshot)
        raise KeyboardInterrupt

    def interrupt_training(name, seed=0):
        """Return the path of the snapshot after one step."""
        with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(executor, "SNAPSHOT_SECONDS", 0)
            patch.setattr(ScheduledJob, "save_snapshot", save_and_interrupt)
            train_checkpoint(name, seed)
        (path,) = tmp_path.glob(f".{name}.*.resume.safetensors")
        return path

    return interrupt_training


def replace_tensor(content, key, tensor):
    """Also drops the checksum, like a snapshot of version 0.4.1."""
    return save({name: value for name, value in (load(content) | {key: tensor}).items() if value is not None})


CORRUPTIONS = {
    "empty": lambda content: b"",
    "truncated": lambda content: content[: len(content) // 2],
    "flipped bit": lambda content: content[:-2] + bytes([content[-2] ^ 1]) + content[-1:],
    "unrelated tensors": lambda content: save({"weight": torch.zeros(1)}),
    "missing weights": lambda content: replace_tensor(content, "network/exit_bias", None),
    "weight shape": lambda content: replace_tensor(content, "network/exit_bias", torch.zeros(1)),
    "moment shape": lambda content: replace_tensor(content, "0/exp_avg", torch.zeros(1)),
    "step past the end": lambda content: replace_tensor(content, "loop/step", torch.tensor(99)),
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupt_snapshot_is_discarded(train_checkpoint, interrupt_training, corruption):
    path = interrupt_training("resumed")
    path.write_bytes(CORRUPTIONS[corruption](path.read_bytes()))
    with pytest.warns(UserWarning, match="Training restarts at step 0"):
        assert train_checkpoint("resumed") == train_checkpoint("uninterrupted")
    assert not path.exists()


def test_snapshot_of_another_job_is_discarded(train_checkpoint, interrupt_training):
    interrupt_training("other", seed=1).replace(interrupt_training("resumed"))
    with pytest.warns(UserWarning, match="belongs to another job"):
        assert train_checkpoint("resumed") == train_checkpoint("uninterrupted")


@pytest.mark.filterwarnings("error:.*Training restarts")
@pytest.mark.parametrize("has_checksum", [True, False])
def test_intact_snapshot_is_restored(train_checkpoint, interrupt_training, has_checksum):
    path = interrupt_training("resumed")
    if not has_checksum:
        path.write_bytes(save(load(path.read_bytes())))
    assert train_checkpoint("resumed") == train_checkpoint("uninterrupted")
