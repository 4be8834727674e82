"""HRI (Mao et al., 2020): LTD with attention over subsequences of the history."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from badhmp.errors import InputError
from badhmp.predictors.architecture import Architecture
from badhmp.predictors.graph.network import create_uniform_parameter
from badhmp.predictors.ltd import Ltd

_KERNEL_SIZES = (6, 5)
_QUERY_FRAME_COUNT = sum(_KERNEL_SIZES) - 1


class _Encoder(nn.Module):
    """Two temporal convolutions with ReLU, as matrix products. Weights are `(kernel_size × in, out)`."""

    def __init__(self, node_count: int, width: int, generator: torch.Generator) -> None:
        super().__init__()
        input_sizes = (node_count * _KERNEL_SIZES[0], width * _KERNEL_SIZES[1])
        self.first, self.second = (
            create_uniform_parameter(input_size**-0.5, generator, input_size, width)
            for input_size in input_sizes
        )

    def build_encoder(self, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
        """The weights are converted once, since that takes longer than encoding one history."""
        weights = self.first.to(dtype), self.second.to(dtype)

        def encode(x: Tensor) -> Tensor:
            for kernel_size, weight in zip(_KERNEL_SIZES, weights, strict=True):
                x = (x.unfold(1, kernel_size, 1).mT.flatten(2).contiguous() @ weight).relu()
            return x.float()

        return encode


class Hri(Ltd):
    @property
    def _segment_lengths(self) -> tuple[int, ...]:
        return self.context, self.sequence_length

    @classmethod
    def estimate_weight_count(cls, architecture: Architecture, node_count: int, frame_count: int) -> int:
        encoder_count = architecture.width * (
            node_count * _KERNEL_SIZES[0] + architecture.width * _KERNEL_SIZES[1]
        )
        return super().estimate_weight_count(architecture, node_count, frame_count) + 2 * encoder_count

    def _build(self, generator: torch.Generator) -> None:
        super()._build(generator)
        if self.context != _QUERY_FRAME_COUNT or self.history < self.sequence_length:
            raise InputError(
                f"HRI needs context = {_QUERY_FRAME_COUNT} and history >= context + step, got "
                f"context {self.context}, history {self.history} and step {self.step}."
            )
        self.query, self.key = (_Encoder(self.nodes, self.architecture.width, generator) for _ in range(2))

    def _build_reader(self, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
        query, key = self.query.build_encoder(dtype), self.key.build_encoder(dtype)

        def read_frames(history: Tensor) -> Tensor:
            history_meters = (history / 1000).to(dtype)
            scores = (query(history_meters[:, -self.context :]) * key(history_meters[:, : -self.step])).sum(
                -1
            ) + 1e-15
            weights = scores / scores.sum(1, keepdim=True)
            # The DCT is linear, so the values are averaged as frames: one banded matrix for each sample.
            band = (
                nn.functional.pad(weights, (self.sequence_length - 1,) * 2)
                .unfold(1, history.shape[1], 1)
                .flip(1)
            )
            frames = torch.cat([history[:, -self.context :], band @ history], dim=1)
            return frames.permute(2, 0, 1).contiguous()

        return read_frames
