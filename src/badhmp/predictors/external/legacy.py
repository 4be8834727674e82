"""Reads the format of `torch.save` before PyTorch 1.6, in which the authors released their weights.

Current PyTorch reads it only with `weights_only=False`, which runs the file's code. Here no global of the
pickle is imported: the few that a state dictionary needs map to functions that only record their arguments.

The file is five pickles (a magic number, a version, system information, the object, and the storage keys),
followed for each key by a 64-bit element count and the elements.
"""

import io
import pickle
import pickletools
import re
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from badhmp.errors import InputError

_STATE_DICT_KEYS = ("state_dict", "model_state_dict")
_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_DTYPES = {
    "torch.DoubleStorage": torch.float64,
    "torch.FloatStorage": torch.float32,
    "torch.HalfStorage": torch.float16,
    "torch.BFloat16Storage": torch.bfloat16,
    "torch.LongStorage": torch.int64,
    "torch.IntStorage": torch.int32,
    "torch.ShortStorage": torch.int16,
    "torch.CharStorage": torch.int8,
    "torch.ByteStorage": torch.uint8,
    "torch.BoolStorage": torch.bool,
}
_IGNORED_GLOBAL = re.compile(r"numpy\.dtype|numpy\._?core\.multiarray\.scalar|_codecs\.encode")
"""The globals of a NumPy scalar, which the authors use to store their latest error."""


def build_object_error(global_name: str) -> InputError:
    return InputError(
        f"contains the Python object {global_name}, which is never loaded. Save its state_dict."
    )


class _TensorView(NamedTuple):
    storage_key: str
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]


class _IgnoredValue:
    def __setstate__(self, state: object) -> None:
        """A NumPy dtype has a state."""


class _RestrictedUnpickler(pickle.Unpickler):
    def __init__(self, stream: io.BytesIO, dtypes: dict[str, torch.dtype]) -> None:
        """Adds the dtype of each storage to `dtypes`."""
        super().__init__(stream, encoding="latin1")
        self._dtypes = dtypes

    def find_class(self, module: str, name: str) -> Any:
        """Returns new function objects, since a pickle can set attributes on what it gets."""
        global_name = f"{module}.{name}"
        if global_name in _DTYPES:
            return global_name
        if global_name == "collections.OrderedDict":
            return lambda items=(): OrderedDict(items)
        if global_name in ("torch._utils._rebuild_tensor", "torch._utils._rebuild_tensor_v2"):
            return lambda *arguments: _TensorView(*arguments[:4])
        if global_name == "torch._utils._rebuild_parameter":
            return lambda view, *_: view
        if _IGNORED_GLOBAL.fullmatch(global_name):
            return lambda *_: _IgnoredValue()
        raise build_object_error(global_name)

    def persistent_load(self, identifier: Any) -> str:
        kind, storage_type, key, _device, _element_count, storage_view = identifier
        if kind != "storage" or storage_view is not None:
            raise pickle.UnpicklingError("only whole storages are supported")
        self._dtypes[key] = _DTYPES[storage_type]
        return str(key)


def _load_pickle(stream: io.BytesIO, dtypes: dict[str, torch.dtype]) -> Any:
    start = stream.tell()
    # The unpickler allocates by declared lengths and memo indices. This pass checks both against the file.
    for opcode, argument, _ in pickletools.genops(stream):
        if opcode.name.endswith("PUT") and isinstance(argument, int) and argument > stream.tell():
            raise pickle.UnpicklingError(f"memo index {argument} is out of range")
    length = stream.tell() - stream.seek(start)
    return _RestrictedUnpickler(io.BytesIO(stream.read(length)), dtypes).load()


def _read_storage(stream: io.BytesIO, dtype: torch.dtype) -> Tensor:
    byte_count = int.from_bytes(stream.read(8), "little") * dtype.itemsize
    if len(content := bytearray(stream.read(byte_count))) != byte_count:
        raise EOFError
    return torch.frombuffer(content, dtype=dtype) if content else torch.empty(0, dtype=dtype)


def select_state_dict(saved_object: Any) -> Any:
    if not isinstance(saved_object, Mapping):
        return None
    return next((saved_object[key] for key in _STATE_DICT_KEYS if key in saved_object), saved_object)


def read_legacy_weights(content: bytes) -> dict[Any, Any] | None:
    """The file's state dictionary, or None if it has none. A corrupt file can raise any exception."""
    stream, dtypes = io.BytesIO(content), dict[str, torch.dtype]()
    if _load_pickle(stream, dtypes) != _MAGIC_NUMBER:
        raise pickle.UnpicklingError("wrong magic number")
    _version, _system_info, saved_object, storage_keys = (_load_pickle(stream, dtypes) for _ in range(4))
    storages = {key: _read_storage(stream, dtypes[key]) for key in storage_keys}
    if not isinstance(state_dict := select_state_dict(saved_object), Mapping):
        return None
    return {
        name: storages[view.storage_key].as_strided(view.shape, view.stride, view.offset)
        if isinstance(view, _TensorView)
        else view
        for name, view in state_dict.items()
    }
