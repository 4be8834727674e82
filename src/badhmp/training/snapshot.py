"""The resume snapshot: a trainer's tensors as safetensors, with a checksum in the metadata."""

import hashlib
from collections.abc import Mapping

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from badhmp.errors import BadHMPError
from badhmp.training.metadata import read_metadata

STEP_KEY = "loop/step"


class SnapshotError(BadHMPError):
    """A snapshot is corrupt, or belongs to another job."""


def _compute_checksum(tensors: Mapping[str, Tensor], fingerprint: str) -> str:
    digest = hashlib.sha256(fingerprint.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def encode_snapshot(tensors: Mapping[str, Tensor], fingerprint: str) -> bytes:
    """The checksum covers `fingerprint`, so no other job accepts the snapshot."""
    # safetensors rejects tensors that are strided or that share memory, as tied weights do.
    cpu_tensors = {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    return save(cpu_tensors, {"checksum": _compute_checksum(cpu_tensors, fingerprint)})


def decode_snapshot(content: bytes, fingerprint: str) -> dict[str, Tensor]:
    try:
        tensors = load(content)
    except SafetensorError as error:
        raise SnapshotError(f"it is truncated or is not a safetensors file ({error})") from None
    checksum = read_metadata(content).get("checksum")  # Version 0.4.1 wrote none.
    if checksum not in (None, _compute_checksum(tensors, fingerprint)):
        raise SnapshotError("its checksum does not match: it is corrupt, or belongs to another job")
    if STEP_KEY not in tensors or tensors[STEP_KEY].shape or tensors[STEP_KEY].dtype != torch.int64:
        raise SnapshotError(f"it has no integer {STEP_KEY}")
    return tensors
