"""Two ordinary PyTorch predictors that use nothing of badhmp. Both map `(B, T, J, 3)` to the same layout."""

import torch
from torch import Tensor, nn


class Gru(nn.Module):
    def __init__(self, joint_count: int = 17, history: int = 30, future: int = 15, width: int = 64) -> None:
        """Takes any number of frames, so `history` is unused."""
        super().__init__()
        self.future = future
        self.encoder = nn.GRU(3 * joint_count, width, batch_first=True)
        self.head = nn.Linear(width, future * 3 * joint_count)

    def forward(self, history: Tensor) -> Tensor:
        last_frame = history[:, -1:]
        _, state = self.encoder((history - last_frame[:, :, :1]).flatten(2))
        return last_frame + self.head(state[-1]).unflatten(1, (self.future, -1, 3))


class Transformer(nn.Module):
    def __init__(self, joint_count: int = 17, history: int = 30, future: int = 15, width: int = 64) -> None:
        """`width` must be a multiple of 4, the number of attention heads."""
        super().__init__()
        self.future = future
        self.embedding = nn.Linear(3 * joint_count, width)
        self.positions = nn.Parameter(0.02 * torch.randn(history, width))
        layer = nn.TransformerEncoderLayer(width, 4, 2 * width, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2)
        self.head = nn.Linear(width, future * 3 * joint_count)

    def forward(self, history: Tensor) -> Tensor:
        last_frame = history[:, -1:]
        tokens = self.embedding((history - last_frame[:, :, :1]).flatten(2)) + self.positions
        return last_frame + self.head(self.encoder(tokens)[:, -1]).unflatten(1, (self.future, -1, 3))
