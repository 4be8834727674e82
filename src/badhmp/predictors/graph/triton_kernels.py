"""The hidden layers on a GPU: per layer, two launches forward and three backward.

A program of `_forward_layer` or `_backward_layer` holds the whole batch for a block of one node's features,
so the batch statistics stay in registers. No kernel uses atomics, and the tiling depends only on shapes, so
results are bitwise reproducible.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from badhmp.predictors.graph.kernels import Kernels
from badhmp.predictors.graph.workspace import MASK_ALIGNMENT, NORM_EPSILON, LayerBuffers, Workspace

_EPSILON = tl.constexpr(NORM_EPSILON)
_MASK_ALIGNMENT = tl.constexpr(MASK_ALIGNMENT)
MAX_BATCH_SIZE = 1024
_MAX_NODE_COUNT = 128


class _LaunchConfig(NamedTuple):
    block_columns: int
    warp_count: int
    stage_count: int


# The fastest of a sweep on Hopper. A batch size above 256 reduces `block_columns` of the first two.
_FORWARD_CONFIG, _BACKWARD_CONFIG = _LaunchConfig(64, 4, 4), _LaunchConfig(32, 8, 1)
_AGGREGATE_CONFIG, _AGGREGATE_BACKWARD_CONFIG = _LaunchConfig(128, 8, 4), _LaunchConfig(64, 8, 4)
_BLOCK_DEPTH = 32


@triton.jit
def _apply_tanh(x: tl.tensor, USE_NATIVE_TANH: tl.constexpr) -> tl.tensor:
    if USE_NATIVE_TANH:
        return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    else:
        return 2 * tl.sigmoid(2 * x) - 1


@triton.jit
def _get_tile(
    BATCH_SIZE: tl.constexpr, WIDTH: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr
) -> tl.tensor:
    """This program's row and column indices, its offsets into an activation, and their bounds mask."""
    rows = tl.arange(0, BLOCK_ROWS)[:, None]
    columns = tl.program_id(0) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)[None, :]
    return (
        rows,
        columns,
        (tl.program_id(1) * BATCH_SIZE + rows) * WIDTH + columns,
        (rows < BATCH_SIZE) & (columns < WIDTH),
    )


@triton.jit
def _load_keep_mask(
    mask_buffer: tl.tensor, mask_offset: tl.tensor, offsets: tl.tensor, in_bounds: tl.tensor
) -> tl.tensor:
    if mask_buffer is None:
        return in_bounds
    else:
        return tl.load(mask_buffer + tl.load(mask_offset) * _MASK_ALIGNMENT + offsets, in_bounds, 0) != 0


@triton.jit
def _forward_layer(
    aggregated: tl.tensor,
    weight: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    pre_activation: tl.tensor,
    gain: tl.tensor,
    shift: tl.tensor,
    means: tl.tensor,
    variances: tl.tensor,
    mask_offset: tl.tensor,
    mask_buffer: tl.tensor,
    KEEP_SCALE: tl.constexpr,
    BATCH_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    USE_NATIVE_TANH: tl.constexpr,
    DEPTH: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
) -> None:
    rows, columns, offsets, in_bounds = _get_tile(BATCH_SIZE, WIDTH, BLOCK_ROWS, BLOCK_COLUMNS)
    feature_offsets, column_mask = tl.program_id(1) * WIDTH + columns, columns < WIDTH
    gain_values, shift_values = (
        tl.load(gain + feature_offsets, column_mask, 0.0),
        tl.load(shift + feature_offsets, column_mask, 0.0),
    )
    z = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
    for start in range(0, DEPTH, BLOCK_DEPTH):
        k = start + tl.arange(0, BLOCK_DEPTH)
        input_pointers = aggregated + (tl.program_id(1) * BATCH_SIZE + rows) * DEPTH + k[None, :]
        x = tl.load(input_pointers, (rows < BATCH_SIZE) & (k[None, :] < DEPTH), 0.0)
        w = tl.load(weight + k[:, None] * WIDTH + columns, (k[:, None] < DEPTH) & (columns < WIDTH), 0.0)
        z = tl.dot(x, w, z, input_precision="ieee")
    tl.store(pre_activation + offsets, z, in_bounds)

    mean = tl.sum(z, 0, keep_dims=True) / BATCH_SIZE
    z = tl.where(in_bounds, z - mean, 0.0)
    variance = tl.sum(z * z, 0, keep_dims=True) / BATCH_SIZE
    tl.store(means + feature_offsets, mean, column_mask)
    tl.store(variances + feature_offsets, variance, column_mask)
    value = (
        _apply_tanh(z * (gain_values * tl.rsqrt(variance + _EPSILON)) + shift_values, USE_NATIVE_TANH)
        * KEEP_SCALE
    )
    value = tl.where(
        _load_keep_mask(mask_buffer, mask_offset, offsets, in_bounds), value.to(out.dtype.element_ty), 0.0
    )
    if residual is not None:
        value += tl.load(residual + offsets, in_bounds, 0.0)
    tl.store(out + offsets, value, in_bounds)


@triton.jit
def _backward_layer(
    gradient: tl.tensor,
    d_gain: tl.tensor,
    d_shift: tl.tensor,
    pre_activation: tl.tensor,
    gain: tl.tensor,
    shift: tl.tensor,
    means: tl.tensor,
    variances: tl.tensor,
    mask_offset: tl.tensor,
    mask_buffer: tl.tensor,
    KEEP_SCALE: tl.constexpr,
    BATCH_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    USE_NATIVE_TANH: tl.constexpr,
) -> None:
    _, columns, offsets, in_bounds = _get_tile(BATCH_SIZE, WIDTH, BLOCK_ROWS, BLOCK_COLUMNS)
    feature_offsets, column_mask = tl.program_id(1) * WIDTH + columns, columns < WIDTH
    # All loads come first, so that they are in flight together.
    z, g = tl.load(pre_activation + offsets, in_bounds, 0.0), tl.load(gradient + offsets, in_bounds, 0.0)
    keep_mask = _load_keep_mask(mask_buffer, mask_offset, offsets, in_bounds)
    mean, variance = (
        tl.load(means + feature_offsets, column_mask, 0.0),
        tl.load(variances + feature_offsets, column_mask, 1.0),
    )
    gain_values, shift_values = (
        tl.load(gain + feature_offsets, column_mask, 0.0),
        tl.load(shift + feature_offsets, column_mask, 0.0),
    )
    inverse_std = tl.rsqrt(variance + _EPSILON)
    normalized = z.to(tl.float32) * inverse_std - mean * inverse_std
    value = _apply_tanh(normalized * gain_values + shift_values, USE_NATIVE_TANH)
    g = tl.where(keep_mask, g, 0.0).to(tl.float32) * (1 - value * value)
    gradient_sum, gain_gradient = tl.sum(g, 0, keep_dims=True), tl.sum(g * normalized, 0, keep_dims=True)
    scale = gain_values * inverse_std * KEEP_SCALE
    tl.store(
        pre_activation + offsets,
        g * scale - scale * gradient_sum / BATCH_SIZE - normalized * (scale * gain_gradient / BATCH_SIZE),
        in_bounds,
    )
    tl.store(d_shift + feature_offsets, gradient_sum * KEEP_SCALE, column_mask)
    tl.store(d_gain + feature_offsets, gain_gradient * KEEP_SCALE, column_mask)


@triton.jit
def _aggregate_nodes(
    adjacency: tl.tensor,
    source: tl.tensor,
    out: tl.tensor,
    addend: tl.tensor,
    layer_input: tl.tensor,
    partial_sums: tl.tensor,
    ROW_STRIDE: tl.constexpr,
    COLUMN_STRIDE: tl.constexpr,
    NODE_COUNT: tl.constexpr,
    PADDED_NODE_COUNT: tl.constexpr,
    COLUMN_COUNT: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    TILE_COUNT: tl.constexpr,
    STAGE_COUNT: tl.constexpr,
) -> None:
    """`out = adjacency @ source + addend`, and this program's partial sum of `source @ layer_input.T`."""
    rows, matrix_columns = tl.arange(0, PADDED_NODE_COUNT)[:, None], tl.arange(0, PADDED_NODE_COUNT)[None, :]
    matrix_mask = (rows < NODE_COUNT) & (matrix_columns < NODE_COUNT)
    matrix = tl.load(adjacency + rows * ROW_STRIDE + matrix_columns * COLUMN_STRIDE, matrix_mask, 0.0)
    partial_sum = tl.zeros((PADDED_NODE_COUNT, PADDED_NODE_COUNT), tl.float32)
    for i in tl.range(TILE_COUNT, num_stages=STAGE_COUNT):
        columns = (tl.program_id(0) * TILE_COUNT + i) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)[None, :]
        offsets, in_bounds = rows * COLUMN_COUNT + columns, (rows < NODE_COUNT) & (columns < COLUMN_COUNT)
        x = tl.load(source + offsets, in_bounds, 0.0)
        value = tl.dot(matrix, x, input_precision="ieee").to(out.dtype.element_ty)
        if layer_input is not None:
            partial_sum = tl.dot(
                x,
                tl.trans(tl.load(layer_input + offsets, in_bounds, 0.0)),
                partial_sum,
                input_precision="ieee",
            )
        if addend is not None:
            value += tl.load(addend + offsets, in_bounds, 0.0)
        tl.store(out + offsets, value, in_bounds)
    if layer_input is not None:
        tl.store(
            partial_sums + (tl.program_id(0) * NODE_COUNT + rows) * NODE_COUNT + matrix_columns,
            partial_sum,
            matrix_mask,
        )


def pad_to_power_of_two(size: int) -> int:
    return max(16, int(triton.next_power_of_2(size)))


def _partition_tiles(x: Tensor, config: _LaunchConfig) -> tuple[int, int]:
    """The program count and the tiles per program that cover the columns of `x` in one wave."""
    multiprocessor_count = (
        torch.cuda.get_device_properties(x.device).multi_processor_count if x.is_cuda else 2
    )
    tile_count = math.ceil(x[0].numel() / config.block_columns)
    tiles_per_program = math.ceil(tile_count / multiprocessor_count)
    return math.ceil(tile_count / tiles_per_program), tiles_per_program


class TritonKernels(Kernels):
    name = "triton"
    capturable = True

    def _launch_per_node(
        self,
        kernel: triton.JITFunction,
        config: _LaunchConfig,
        workspace: Workspace,
        layer: LayerBuffers,
        *tensors: Tensor | None,
        **constexprs: int,
    ) -> None:
        node_count, batch_size, width = workspace.shape
        block_rows = pad_to_power_of_two(batch_size)
        block_columns = min(
            pad_to_power_of_two(width), max(16, config.block_columns * 256 // max(block_rows, 256))
        )
        kernel[math.ceil(width / block_columns), node_count](
            *tensors,
            *(
                layer.pre_activation,
                layer.gain,
                layer.shift,
                layer.mean,
                layer.variance,
                layer.mask_offset,
                workspace.mask_buffer,
            ),
            *(workspace.keep_scale, batch_size, width, block_rows, block_columns),
            USE_NATIVE_TANH=layer.pre_activation.dtype == torch.bfloat16,
            num_warps=config.warp_count,
            num_stages=config.stage_count
            if layer.pre_activation.element_size() == 2 and block_rows <= 512
            else 1,
            **constexprs,
        )

    def _launch_across_nodes(
        self, config: _LaunchConfig, adjacency: Tensor, source: Tensor, *tensors: Tensor | None
    ) -> None:
        program_count, tile_count = _partition_tiles(source, config)
        node_count = len(adjacency)
        _aggregate_nodes[(program_count,)](
            *(adjacency, source, *tensors, *adjacency.stride()),
            *(
                node_count,
                pad_to_power_of_two(node_count),
                source[0].numel(),
                config.block_columns,
                tile_count,
                config.stage_count,
            ),
            num_warps=config.warp_count,
            num_stages=config.stage_count,
        )

    @staticmethod
    def _can_fit_adjacency(x: Tensor) -> bool:
        """Whether a whole adjacency fits in one program. Otherwise PyTorch's matrix products are used."""
        return len(x) * x.element_size() <= _MAX_NODE_COUNT * 2

    def aggregate_nodes(
        self, workspace: Workspace, adjacency: Tensor, x: Tensor, out: Tensor, addend: Tensor | None = None
    ) -> None:
        if self._can_fit_adjacency(x):
            self._launch_across_nodes(_AGGREGATE_CONFIG, adjacency, x, out, addend, None, None)
        else:
            super().aggregate_nodes(workspace, adjacency, x, out, addend)

    def forward_layer(
        self,
        workspace: Workspace,
        layer: LayerBuffers,
        aggregated: Tensor,
        weight: Tensor,
        residual: Tensor | None,
        out: Tensor,
    ) -> None:
        self._launch_per_node(
            _forward_layer,
            _FORWARD_CONFIG,
            workspace,
            layer,
            aggregated,
            weight,
            residual,
            out,
            DEPTH=len(weight),
            BLOCK_DEPTH=_BLOCK_DEPTH,
        )

    def backward_layer(
        self, workspace: Workspace, layer: LayerBuffers, gradient: Tensor, d_gain: Tensor, d_shift: Tensor
    ) -> None:
        self._launch_per_node(_backward_layer, _BACKWARD_CONFIG, workspace, layer, gradient, d_gain, d_shift)

    def count_partial_sums(self, workspace: Workspace) -> int:
        return (
            _partition_tiles(workspace.scratch, _AGGREGATE_BACKWARD_CONFIG)[0]
            if self._can_fit_adjacency(workspace.scratch)
            else 1
        )

    def aggregate_nodes_backward(
        self,
        workspace: Workspace,
        adjacency: Tensor,
        x: Tensor,
        addend: Tensor | None,
        out: Tensor,
        partial_sums: Tensor,
    ) -> None:
        if self._can_fit_adjacency(x):
            self._launch_across_nodes(
                _AGGREGATE_BACKWARD_CONFIG, adjacency.T, workspace.scratch, out, addend, x, partial_sums
            )
        else:
            super().aggregate_nodes_backward(workspace, adjacency, x, addend, out, partial_sums)

    def compute_weight_gradient(self, workspace: Workspace, index: int, out: Tensor) -> None:
        # One product has too few output tiles to occupy the GPU, so all run as one split-K batch.
        if index == 0:
            node_count, batch_size, width = workspace.shape
            split_count = math.gcd(node_count * batch_size, 8)
            x, gradient = (
                tensor.view(len(out) * split_count, -1, width)
                for tensor in (workspace.aggregated, workspace.pre_activations[1:])
            )
            torch.sum(torch.bmm(x.mT, gradient).unflatten(0, (-1, split_count)), 1, dtype=out.dtype, out=out)
