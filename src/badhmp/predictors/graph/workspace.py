"""The buffers of one training pass of the hidden layers."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

NORM_EPSILON = 1e-5
MASK_ALIGNMENT = 8
MASK_OFFSET_COUNT = 1 << 19


@dataclass(frozen=True)
class LayerBuffers:
    """One layer's slice of a workspace and of the parameters. Per-feature tensors are `(nodes, 1, width)`."""

    pre_activation: Tensor
    """The graph convolution's output. The backward pass overwrites it with its gradient."""
    gain: Tensor
    shift: Tensor
    mean: Tensor
    variance: Tensor
    mask_offset: Tensor
    """Offset of this layer's dropout mask in `Workspace.mask_buffer`, in multiples of `MASK_ALIGNMENT`."""


def _allocate_buffer(prototype: Tensor, *shape: int) -> Tensor:
    if prototype.device.type != "cpu":
        return prototype.new_empty(shape)
    # NumPy requests huge pages, which PyTorch does not. The extra bytes allow 64-byte alignment.
    byte_count = math.prod(shape) * prototype.element_size()
    memory = torch.from_numpy(np.empty(byte_count + 64, np.uint8))
    return memory[-memory.data_ptr() % 64 :][:byte_count].view(prototype.dtype).view(shape)


class Workspace:
    """Buffers that are reused across steps: reallocating them would cost half as much as the arithmetic.

    Each dropout mask is a slice of the pre-generated `mask_buffer`, at a new random offset for each layer and
    step, so a step generates and stores no mask.
    """

    def __init__(
        self,
        layer_count: int,
        shape: tuple[int, int, int],
        prototype: Tensor,
        dropout_probability: float,
        mask_dtype: torch.dtype,
    ) -> None:
        self.shape = shape
        node_count, _, width = shape
        self.pre_activations = _allocate_buffer(prototype, layer_count, *shape)
        self.inputs, self.aggregated = (
            _allocate_buffer(prototype, layer_count - 1, *shape) for _ in range(2)
        )
        (self.scratch, self.tile_scratch), self.gradients = (
            _allocate_buffer(prototype, 2, *shape) for _ in range(2)
        )
        self.mean, self.variance = prototype.new_empty(
            (2, layer_count, node_count, 1, width), dtype=torch.float32
        )

        threshold = round(dropout_probability * 256)
        self.keep_scale = 256 / (256 - threshold)
        self.mask_buffer: Tensor | None = None
        if threshold:
            element_count = self.scratch.numel() + MASK_OFFSET_COUNT * MASK_ALIGNMENT
            random_bytes = np.random.default_rng(0).integers(0, 256, element_count, np.uint8)
            self.mask_buffer = torch.from_numpy(random_bytes >= threshold).to(prototype.device, mask_dtype)

    def get_mask(self, layer: LayerBuffers) -> Tensor | None:
        """The layer's dropout mask: 1 keeps a value, and 0 drops it. None without dropout."""
        if self.mask_buffer is None:
            return None
        start = int(layer.mask_offset) * MASK_ALIGNMENT
        return self.mask_buffer[start : start + self.scratch.numel()].view(self.shape)
