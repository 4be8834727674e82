"""LTD (Mao et al., 2019): a graph network that corrects the DCT of the padded history."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from badhmp.predictors.architecture import Architecture
from badhmp.predictors.graph.inference import FusedInferenceGraph
from badhmp.predictors.graph.network import GraphNetwork
from badhmp.predictors.graph.selection import choose_kernels
from badhmp.predictors.hardware import Hardware
from badhmp.predictors.network import (
    Backend,
    Forecaster,
    Network,
    build_dct_matrix,
    build_pose_velocity_basis,
)

_OLDEST_VELOCITY_WEIGHT = 0.05
"""With `velocities`, the weight of the history's first velocity relative to its last."""


class Ltd(Network):
    """Padding, the DCT and its inverse are all linear, so three matrices implement them.

    `encode` maps the input frames to the graph network's input, `decode` maps its output to frames, and
    `skip` is the outer residual connection.
    """

    encode: Tensor
    decode: Tensor
    skip: Tensor

    @classmethod
    def estimate_weight_count(cls, architecture: Architecture, node_count: int, frame_count: int) -> int:
        width, layer_count = architecture.width, 1 + 2 * architecture.blocks
        hidden_count = layer_count * (node_count**2 + 4 * node_count * width) + (layer_count - 1) * width**2
        return hidden_count + node_count**2 + 2 * width * min(architecture.coefficients, frame_count)

    def _build(self, generator: torch.Generator) -> None:
        architecture = self.architecture
        self.sequence_length = self.context + self.step

        segment_transforms, decode, skip = (
            self._build_velocity_transforms()
            if architecture.velocities
            else self._build_position_transforms()
        )
        for transform in segment_transforms:
            transform[:, 0] *= architecture.pose_scale
        encode = torch.block_diag(*segment_transforms)
        skip = functional.pad(skip, (0, 0, 0, len(encode) - self.context))
        for name, matrix in {
            "encode": encode,
            "decode": decode * architecture.output_scale,
            "skip": skip,
        }.items():
            self.register_buffer(name, matrix.float().contiguous(), persistent=False)

        self.graph = GraphNetwork(
            self.nodes,
            encode.shape[1],
            len(decode),
            architecture.width,
            architecture.blocks,
            architecture.dropout,
            generator,
        )
        if architecture.velocities:
            self.graph.initialize_near_identity()

    @property
    def _segment_lengths(self) -> tuple[int, ...]:
        """Frame count of each segment that `_build_reader` concatenates. Each starts with the context."""
        return (self.context,)

    def _build_position_transforms(self) -> tuple[list[Tensor], Tensor, Tensor]:
        """The published transforms: one encoding per segment, the decoding and the outer residual."""
        dct = build_dct_matrix(self.sequence_length)[:, : self.architecture.coefficients]
        padded = [
            torch.cat([dct[: segment_length - 1], dct[segment_length - 1 :].sum(0, keepdim=True)])
            for segment_length in self._segment_lengths
        ]
        return padded, dct.T, padded[0] @ dct.T

    def _build_velocity_transforms(self) -> tuple[list[Tensor], Tensor, Tensor]:
        """The transforms in a velocity basis, which trains faster. Outputs accumulate from the last pose."""
        coefficient_count, last_observed_index = self.architecture.coefficients, self.context - 1
        segment_transforms = [
            build_pose_velocity_basis(
                segment_length,
                coefficient_count,
                last_observed_index,
                _OLDEST_VELOCITY_WEIGHT ** (1 / self.history),
            )
            for segment_length in self._segment_lengths
        ]
        decode = functional.pad(
            build_dct_matrix(self.step).T[:coefficient_count].cumsum(1), (self.context, 0)
        )
        return (
            segment_transforms,
            decode,
            torch.eye(self.context)[:, torch.arange(self.sequence_length).clamp_max(last_observed_index)],
        )

    def _build_reader(self, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
        """A function from histories to the graph network's input frames, `(nodes, batch, frames)`."""
        return lambda history: history[:, -self.context :].permute(2, 0, 1).contiguous()

    def residuals(self, windows: Tensor, recall: int = 0) -> Tensor:
        frames = self._build_reader(self.graph.hidden_dtype)(windows[:, : self.history])
        target = windows[:, self.history - recall : self.history + self.step].permute(2, 0, 1)
        decode, skip = (matrix[:, self.context - recall :] for matrix in (self.decode, self.skip))
        output: Tensor = self.graph(frames @ self.encode) @ decode + frames @ skip
        return output - target

    def stepper(self, dtype: torch.dtype) -> Forecaster:
        graph = FusedInferenceGraph(self.graph, self.encode, self.decode[:, self.context :], dtype)
        read_frames, skip = self._build_reader(dtype), self.skip[:, self.context :].contiguous()

        def predict_step(history: Tensor) -> Tensor:
            frames = read_frames(history)
            return (graph(frames) + frames @ skip).permute(1, 2, 0)

        return predict_step

    def features(self, history: Tensor) -> Tensor:
        graph = FusedInferenceGraph(self.graph, self.encode, self.decode, torch.float32)
        return graph.compute_hidden(self._build_reader(torch.float32)(history)).transpose(0, 1)

    @property
    def readout(self) -> Tensor:
        return self.graph.exit_weight

    @property
    def recalled(self) -> int:
        return 0 if self.architecture.velocities else self.context

    @property
    def matrices(self) -> tuple[Tensor, ...]:
        return self.graph.weight, self.graph.adjacency

    def prepare(self, hardware: Hardware, batch_size: int, step_count: int) -> None:
        self.graph.hidden_dtype = hardware.dtype
        self.graph.kernels = choose_kernels(
            hardware.device, batch_size, step_count * batch_size * self.graph.gain.numel()
        )

    @property
    def backend(self) -> Backend:
        return Backend(self.graph.kernels.name, self.graph.kernels.capturable)
