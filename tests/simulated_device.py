"""A device other than the CPU, for machines without a GPU.

Its tensors report the device `meta` and compute on the CPU. As with CUDA, an operation fails if it mixes them
with CPU tensors other than scalars and indices, and so does a conversion to NumPy.
"""

import contextlib

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

DEVICE = torch.device("meta")
_ATEN = torch.ops.aten
_TRANSFERS = (_ATEN.copy_.default, _ATEN._to_copy.default)
_INDEXING = (_ATEN.index.Tensor, _ATEN.index_put_.default, _ATEN.index_put.default)


class DeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, values.shape, values.stride(), values.storage_offset(), dtype=values.dtype, device=DEVICE
        )
        tensor.cpu_values = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return _run_operator(operator, args, kwargs or {})

    def tolist(self):
        return self.cpu_values.tolist()


def _run_operator(operator, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    is_on_device = any(isinstance(tensor, DeviceTensor) for tensor in tensors)
    if is_on_device and operator not in _TRANSFERS:
        operands = [args[0], *args[2:3]] if operator in _INDEXING else tensors
        if any(type(tensor) is not DeviceTensor and tensor.dim() for tensor in operands):
            raise RuntimeError(f"{operator}: expected all tensors to be on the same device")
    if kwargs.get("device") is not None:
        is_on_device = kwargs["device"] == DEVICE
    cpu_args, cpu_kwargs = tree_map_only(DeviceTensor, lambda tensor: tensor.cpu_values, (args, kwargs))
    result = operator(*cpu_args, **(cpu_kwargs | ({"device": "cpu"} if "device" in kwargs else {})))
    if operator._schema.is_mutable and torch.Tag.inplace_view not in operator.tags:
        return args[0]
    if not is_on_device:
        return result
    return return_and_correct_aliasing(
        operator, args, kwargs, tree_map_only(torch.Tensor, DeviceTensor, result)
    )


class _DispatchMode(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return _run_operator(operator, args, kwargs or {})


class _ConstructorMode(TorchFunctionMode):
    """Constructors that take Python values bypass the dispatcher, and on `meta` they discard the values."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is torch.tensor and kwargs.get("device") == DEVICE:
            return function(*args, **kwargs | {"device": "cpu"}).to(DEVICE)
        if function is torch.Tensor.new_tensor and isinstance(args[0], DeviceTensor):
            return torch.tensor(args[1], dtype=args[0].dtype).to(DEVICE)
        if function is torch.Tensor.__getitem__ and isinstance(args[1], tuple | list):
            items = args[1] if isinstance(args[1], tuple) else (args[1],)
            return args[0][tuple(torch.tensor(item) if isinstance(item, list) else item for item in items)]
        return function(*args, **kwargs)


@contextlib.contextmanager
def simulate_device():
    with _ConstructorMode(), _DispatchMode():
        yield DEVICE
