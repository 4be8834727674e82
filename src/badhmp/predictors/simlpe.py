"""siMLPe (Guo et al., 2023): a stack of linear layers over time, each with a layer norm over features."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from badhmp.predictors.architecture import Architecture
from badhmp.predictors.graph.network import aggregate_nodes, create_uniform_parameter
from badhmp.predictors.hardware import Hardware, is_triton_enabled
from badhmp.predictors.network import (
    Backend,
    Forecaster,
    Network,
    build_dct_matrix,
    build_pose_velocity_basis,
)

_POSITION_SCALE_MM, _VELOCITY_SCALE_MM = 1000, 20

BlockFunction = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


def mix_over_time(x: Tensor, weight: Tensor, gain: Tensor, shift: Tensor) -> Tensor:
    """Apply every block to `(coefficients, batch, width)`. There is no bias: layer norm would remove it."""
    for matrix, block_gain, block_shift in zip(weight, gain, shift, strict=True):
        x = functional.layer_norm(aggregate_nodes(matrix, x), x.shape[-1:], block_gain, block_shift).add_(x)
    return x


class Simlpe(Network):
    """The width is at least the node count. It always runs in float32, since its matrices are small."""

    encode: Tensor
    decode: Tensor

    @classmethod
    def estimate_weight_count(cls, architecture: Architecture, node_count: int, frame_count: int) -> int:
        width = max(architecture.width, node_count)
        coefficient_count = min(architecture.coefficients, architecture.context, frame_count)
        return architecture.blocks * (coefficient_count**2 + 2 * width) + 2 * node_count * width

    def _build(self, generator: torch.Generator) -> None:
        architecture, width = self.architecture, max(self.architecture.width, self.nodes)
        self.step = min(self.step, self.context)
        dct = build_dct_matrix(self.context)[:, : architecture.coefficients]
        encode, decode = dct.T / _POSITION_SCALE_MM, dct[: self.step]
        if architecture.velocities:
            encode = (
                build_pose_velocity_basis(self.context, len(encode), self.context - 1).T / _VELOCITY_SCALE_MM
            )
            decode = decode.cumsum(0)
        encode[0] *= architecture.pose_scale
        self.register_buffer("encode", encode.float().contiguous(), persistent=False)
        self.register_buffer("decode", (decode * architecture.output_scale).float(), persistent=False)

        self.entry_weight = create_uniform_parameter(self.nodes**-0.5, generator, self.nodes, width)
        self.entry_bias = create_uniform_parameter(self.nodes**-0.5, generator, width)
        self.weight = nn.Parameter(torch.zeros(architecture.blocks, len(encode), len(encode)))
        self.gain = nn.Parameter(torch.ones(architecture.blocks, width))
        self.shift = nn.Parameter(torch.zeros(architecture.blocks, width))
        if architecture.velocities:
            # Small but nonzero, since layer norm of a zero input is ill-conditioned.
            self.weight.data.normal_(0, 0.1, generator=generator)
            self.gain.data.fill_(0.2)
        self.exit_weight = nn.Parameter(torch.zeros(width, self.nodes))
        self.exit_bias = nn.Parameter(torch.zeros(self.nodes))
        self._run_blocks: BlockFunction = mix_over_time

    @property
    def activations(self) -> int:
        return len(self.encode) * len(self.entry_bias)

    def prepare(self, hardware: Hardware, batch_size: int, step_count: int) -> None:
        if is_triton_enabled(hardware.device):
            from badhmp.predictors import simlpe_triton

            if simlpe_triton.is_supported(hardware, len(self.encode), len(self.entry_bias)):
                self._run_blocks = simlpe_triton.mix_over_time

    @property
    def backend(self) -> Backend:
        return Backend() if self._run_blocks is mix_over_time else Backend("triton", capturable=True)

    def _compute_hidden(self, history: Tensor, run_blocks: BlockFunction) -> Tensor:
        coefficients = torch.tensordot(self.encode, history[:, -self.context :], ([1], [1]))
        return run_blocks(
            coefficients @ self.entry_weight + self.entry_bias, self.weight, self.gain, self.shift
        )

    def features(self, history: Tensor) -> Tensor:
        return self._compute_hidden(history, mix_over_time).transpose(0, 1)

    @property
    def readout(self) -> Tensor:
        return self.exit_weight

    def _predict_step(self, history: Tensor, run_blocks: BlockFunction) -> Tensor:
        deltas: Tensor = (
            torch.tensordot(self.decode, self._compute_hidden(history, run_blocks), 1) @ self.exit_weight
        )
        return (deltas + self.decode.sum(1)[:, None, None] * self.exit_bias).transpose(0, 1) + history[:, -1:]

    def residuals(self, windows: Tensor, recall: int = 0) -> Tensor:
        target = windows[:, self.history : self.history + self.step]
        return (self._predict_step(windows[:, : self.history], self._run_blocks) - target).permute(2, 0, 1)

    def stepper(self, dtype: torch.dtype) -> Forecaster:
        return lambda history: self._predict_step(history, mix_over_time)
