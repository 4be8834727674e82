"""The weights of any `torch.nn.Module`: reading, loading, encoding and hashing. No file's code is run."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor, nn

from badhmp.errors import InputError, prefix_errors
from badhmp.predictors.external.pickled import read_pickled_weights

_WRAPPER_PREFIXES = ("module.", "_orig_mod.")
"""The key prefixes that `DataParallel` and `torch.compile` add."""
_MAX_LISTED_KEY_COUNT = 10


def is_safetensors_file(path: Path) -> bool:
    with path.open("rb") as stream:
        # A safetensors file starts with an 8-byte length, followed by a JSON object.
        return stream.read(9)[8:] == b"{" or path.suffix.lower() == ".safetensors"


def read_weights(path: Path) -> dict[str, Tensor]:
    """The tensors of a safetensors file, or the state dictionary of a PyTorch file, on the CPU."""
    with prefix_errors(path):
        if not is_safetensors_file(path):
            return read_pickled_weights(path)
        try:
            return load(path.read_bytes())
        except SafetensorError as error:
            raise InputError(f"is truncated, or is not a safetensors file ({error}).") from None


def _remove_wrapper_prefixes(key: str) -> str:
    while key.startswith(_WRAPPER_PREFIXES):
        key = key.partition(".")[2]
    return key


def _format_keys(label: str, keys: Sequence[str]) -> str:
    omitted_count = len(keys) - _MAX_LISTED_KEY_COUNT
    listed = ", ".join(map(repr, sorted(keys)[:_MAX_LISTED_KEY_COUNT]))
    return f" {label} keys: {listed}{f' and {omitted_count:,} more' * (omitted_count > 0)}." if keys else ""


def load_weights(module: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """A strict `load_state_dict` that ignores wrapper prefixes, and needs one key of each tied tensor."""
    state = module.state_dict(keep_vars=True)
    module_keys = {_remove_wrapper_prefixes(key): key for key in state}
    renamed = {
        key if key in state else module_keys.get(_remove_wrapper_prefixes(key), key): tensor
        for key, tensor in weights.items()
    }
    if len(renamed) < len(weights):
        raise InputError(f"has keys that differ only by a prefix in {_WRAPPER_PREFIXES}.")
    try:
        missing_keys, unexpected_keys = module.load_state_dict(renamed, strict=False)
    except RuntimeError as error:
        raise InputError(" ".join(str(error).split())) from None
    loaded_ids = {id(state[key]) for key in renamed if key in state}
    missing_keys = [key for key in missing_keys if id(state.get(key)) not in loaded_ids]
    if missing_keys or unexpected_keys:
        raise InputError(
            f"does not match {type(module).__name__}."
            f"{_format_keys('Missing', missing_keys)}{_format_keys('Unexpected', unexpected_keys)}"
        )
    # A buffer can be infinite by design, as an attention mask is.
    for key, parameter in module.named_parameters():
        if not parameter.isfinite().all():
            raise InputError(f"its key {key!r} contains NaN or infinity.")


def copy_weights(module: nn.Module) -> dict[str, Tensor]:
    """The state dictionary as contiguous CPU tensors that share no memory, as safetensors requires."""
    state = module.state_dict()
    for key, value in state.items():
        if not torch.is_tensor(value) or value.is_quantized or value.layout != torch.strided:
            raise InputError(f"the key {key!r} of {type(module).__name__} is not a dense tensor.")
    return {
        key: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for key, tensor in state.items()
    }


def encode_weights(module: nn.Module) -> bytes:
    """A safetensors file that `module.load_state_dict` accepts strictly."""
    return save(copy_weights(module))


def hash_weights(module: nn.Module) -> str:
    """The SHA-256 of `encode_weights(module)`."""
    return hashlib.sha256(encode_weights(module)).hexdigest()
