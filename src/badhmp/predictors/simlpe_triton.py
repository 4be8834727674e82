"""All of siMLPe's blocks in one launch forward and one backward. A program keeps one window in registers."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from badhmp.predictors.graph.triton_kernels import pad_to_power_of_two
from badhmp.predictors.hardware import Hardware

_MAX_ROWS, _MAX_COLUMNS = 64, 128


@triton.jit
def _run_blocks(
    source: tl.tensor,
    out: tl.tensor,
    inputs: tl.tensor,
    weight: tl.tensor,
    gain: tl.tensor,
    shift: tl.tensor,
    partial_sums: tl.tensor,
    BLOCK_COUNT: tl.constexpr,
    LENGTH: tl.constexpr,
    BATCH_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    """The forward pass if `partial_sums` is None, and otherwise the backward pass.

    There `source` is the output gradient, and `partial_sums` receives each window's parameter gradients.
    """
    window_index = tl.program_id(0).to(tl.int64)
    rows, matrix_columns = tl.arange(0, BLOCK_ROWS)[:, None], tl.arange(0, BLOCK_ROWS)[None, :]
    columns = tl.arange(0, BLOCK_COLUMNS)[None, :]
    column_mask, matrix_mask = columns < WIDTH, (rows < LENGTH) & (matrix_columns < LENGTH)
    offsets, in_bounds = (rows * BATCH_SIZE + window_index) * WIDTH + columns, (rows < LENGTH) & column_mask
    hidden = tl.load(source + offsets, in_bounds, 0.0)
    for iteration in range(BLOCK_COUNT):
        block_index = iteration if partial_sums is None else BLOCK_COUNT - 1 - iteration
        input_pointers = (
            inputs + (window_index * BLOCK_COUNT + block_index) * (LENGTH * WIDTH) + (rows * WIDTH + columns)
        )
        if partial_sums is None:
            x = hidden
            tl.store(input_pointers, x, in_bounds)
        else:
            x = tl.load(input_pointers, in_bounds, 0.0)
        matrix = tl.load(weight + (block_index * LENGTH + rows) * LENGTH + matrix_columns, matrix_mask, 0.0)
        gain_values = tl.load(gain + block_index * WIDTH + columns, column_mask, 0.0)
        product = tl.dot(matrix, x)
        centered = tl.where(column_mask, product - tl.sum(product, 1, keep_dims=True) / WIDTH, 0.0)
        inverse_std = tl.rsqrt(tl.sum(centered * centered, 1, keep_dims=True) / WIDTH + 1e-5)
        normalized = centered * inverse_std
        if partial_sums is None:
            hidden += normalized * gain_values + tl.load(
                shift + block_index * WIDTH + columns, column_mask, 0.0
            )
        else:
            partial_sum_pointer = partial_sums + (window_index * BLOCK_COUNT + block_index) * (
                LENGTH * LENGTH + 2 * WIDTH
            )
            tl.store(
                partial_sum_pointer + columns, tl.sum(hidden * normalized, 0, keep_dims=True), column_mask
            )
            tl.store(partial_sum_pointer + WIDTH + columns, tl.sum(hidden, 0, keep_dims=True), column_mask)
            norm_gradient = hidden * gain_values
            norm_gradient -= (
                tl.sum(norm_gradient, 1, keep_dims=True)
                + normalized * tl.sum(norm_gradient * normalized, 1, keep_dims=True)
            ) / WIDTH
            norm_gradient = tl.where(in_bounds, norm_gradient * inverse_std, 0.0)
            tl.store(
                partial_sum_pointer + 2 * WIDTH + rows * LENGTH + matrix_columns,
                tl.dot(norm_gradient, tl.trans(x)),
                matrix_mask,
            )
            hidden += tl.dot(tl.trans(matrix), norm_gradient)
    tl.store(out + offsets, hidden, in_bounds)


def _launch_blocks(source: Tensor, saved_tensors: tuple[Tensor, ...], partial_sums: Tensor | None) -> Tensor:
    length, batch_size, width = source.shape
    out = source.new_empty(source.shape)
    _run_blocks[(batch_size,)](
        *(source.contiguous(), out, *saved_tensors, partial_sums),
        *(
            len(saved_tensors[-1]),
            length,
            batch_size,
            width,
            pad_to_power_of_two(length),
            pad_to_power_of_two(width),
        ),
        num_warps=8,
        num_stages=1,
    )
    return out


class _BlocksFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, gain: Tensor, shift: Tensor) -> Tensor:
        length, batch_size, width = x.shape
        saved_tensors = (x.new_empty(batch_size, len(weight), length, width), weight, gain, shift)
        ctx.save_for_backward(*saved_tensors)
        return _launch_blocks(x, saved_tensors, None)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        batch_size, block_count, length, width = ctx.saved_tensors[0].shape
        partial_sums = gradient.new_empty(batch_size, block_count, 2 * width + length * length)
        d_x = _launch_blocks(gradient, ctx.saved_tensors, partial_sums)
        d_gain, d_shift, d_weight = partial_sums.sum(0).split([width, width, length * length], 1)
        return d_x, d_weight.unflatten(1, (length, length)), d_gain, d_shift


def is_supported(hardware: Hardware, length: int, width: int) -> bool:
    """The matrix products round their inputs to TensorFloat-32, so float32 precision excludes them."""
    fits_in_registers = length <= _MAX_ROWS and width <= _MAX_COLUMNS
    return fits_in_registers and hardware.dtype != torch.float32


def mix_over_time(x: Tensor, weight: Tensor, gain: Tensor, shift: Tensor) -> Tensor:
    out: Tensor = _BlocksFunction.apply(x, weight, gain, shift)
    return out
