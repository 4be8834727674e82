"""LTD, HRI and siMLPe in plain PyTorch: batch first, standard layers, autograd.

These are the benchmarks' baseline and the tests' reference. Parameters have the authors' names, so
`convert_state_dict` loads them into the optimized networks.
"""

import scipy.fft
import torch
from torch import Tensor, nn

from badhmp.predictors import Architecture


class GraphLayer(nn.Module):
    def __init__(self, node_count: int, input_width: int, output_width: int) -> None:
        super().__init__()
        self.att, self.weight, self.bias = (
            nn.Parameter((2 * torch.rand(shape) - 1) / output_width**0.5)
            for shape in ((node_count, node_count), (input_width, output_width), (output_width,))
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.att @ (x @ self.weight) + self.bias


def _forward_layer(layer: nn.Module, norm: nn.Module, dropout: nn.Module, x: Tensor) -> Tensor:
    y = layer(x)
    return dropout(norm(y.flatten(1)).view_as(y).tanh())


class Block(nn.Module):
    def __init__(self, node_count: int, width: int, dropout: nn.Module) -> None:
        super().__init__()
        self.gc1, self.gc2 = (GraphLayer(node_count, width, width) for _ in range(2))
        self.bn1, self.bn2 = (nn.BatchNorm1d(node_count * width) for _ in range(2))
        self.dropout = dropout

    def forward(self, x: Tensor) -> Tensor:
        return x + _forward_layer(
            self.gc2, self.bn2, self.dropout, _forward_layer(self.gc1, self.bn1, self.dropout, x)
        )


class Graph(nn.Module):
    def __init__(self, architecture: Architecture, node_count: int, feature_count: int) -> None:
        super().__init__()
        self.dropout = nn.Dropout(architecture.dropout)
        self.gc1 = GraphLayer(node_count, feature_count, architecture.width)
        self.bn1 = nn.BatchNorm1d(node_count * architecture.width)
        self.gcbs = nn.Sequential(
            *(Block(node_count, architecture.width, self.dropout) for _ in range(architecture.blocks))
        )
        self.gc7 = GraphLayer(node_count, architecture.width, feature_count)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.gc7(self.gcbs(_forward_layer(self.gc1, self.bn1, self.dropout, x)))


def _build_dct_matrix(frame_count: int, coefficient_count: int) -> Tensor:
    return torch.tensor(scipy.fft.dct(torch.eye(frame_count).numpy(), norm="ortho")[:, :coefficient_count])


def _pad_history(history: Tensor, future: int) -> Tensor:
    return torch.cat([history, history[:, -1:].expand(-1, future, -1)], dim=1)


class PlainLtd(Graph):
    """`(batch, history, nodes)` to `(batch, history + future, nodes)`."""

    def __init__(self, architecture: Architecture, node_count: int, history: int, future: int) -> None:
        super().__init__(architecture, node_count, architecture.coefficients)
        self.future = future
        self.register_buffer(
            "dct", _build_dct_matrix(history + future, architecture.coefficients), persistent=False
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.dct @ super().forward(_pad_history(x, self.future).mT @ self.dct).mT


class PlainHri(nn.Module):
    """`(batch, history, nodes)` to `(batch, 10 + future, nodes)`."""

    def __init__(self, architecture: Architecture, node_count: int, history: int, future: int) -> None:
        super().__init__()
        self.future = future
        self.register_buffer(
            "dct", _build_dct_matrix(10 + future, architecture.coefficients), persistent=False
        )
        self.gcn = Graph(architecture, node_count, 2 * architecture.coefficients)
        self.convQ, self.convK = (
            nn.Sequential(
                *(nn.Conv1d(node_count, architecture.width, 6, bias=False), nn.ReLU()),
                *(nn.Conv1d(architecture.width, architecture.width, 5, bias=False), nn.ReLU()),
            )
            for _ in range(2)
        )

    def forward(self, x: Tensor) -> Tensor:
        history_meters = x.mT / 1000
        scores = (
            self.convQ(history_meters[..., -10:]).mT @ self.convK(history_meters[..., : -self.future]) + 1e-15
        )
        values = x.unfold(1, len(self.dct), 1) @ self.dct
        attended = ((scores / scores.sum(-1, keepdim=True)) @ values.flatten(2)).view_as(values[:, 0])
        recent = _pad_history(x[:, -10:], self.future).mT @ self.dct
        return self.dct @ self.gcn(torch.cat([recent, attended], dim=-1))[..., : self.dct.shape[1]].mT


class _FeatureNorm(nn.Module):
    def __init__(self, node_count: int) -> None:
        super().__init__()
        self.alpha, self.beta = (nn.Parameter(0.1 * torch.randn(1, node_count, 1)) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.layer_norm(x.mT, x.shape[1:2], self.alpha.flatten(), self.beta.flatten()).mT


class PlainSimlpe(nn.Module):
    """`(batch, history, nodes)` to `(batch, step, nodes)`."""

    def __init__(self, node_count: int, history: int, step: int, block_count: int) -> None:
        super().__init__()
        self.step = step
        self.register_buffer("dct", _build_dct_matrix(history, history), persistent=False)
        self.motion_fc_in, self.motion_fc_out = (
            nn.Linear(node_count, node_count),
            nn.Linear(node_count, node_count),
        )
        layers = (
            nn.ModuleDict(
                {"fc0": nn.ModuleDict({"fc": nn.Linear(history, history)}), "norm0": _FeatureNorm(node_count)}
            )
            for _ in range(block_count)
        )
        self.motion_mlp = nn.ModuleDict({"mlps": nn.ModuleList(layers)})

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.motion_fc_in(self.dct.T @ x / 1000).mT
        for block in self.motion_mlp.mlps:
            hidden = hidden + block.norm0(block.fc0.fc(hidden))
        return 1000 * self.dct[: self.step] @ self.motion_fc_out(hidden.mT) + x[:, -1:]


PLAIN = {"ltd": PlainLtd, "hri": PlainHri}


def compute_mean_distance(output: Tensor, windows: Tensor) -> Tensor:
    """The training loss, over the frames that the network returns."""
    return (output - windows[:, -output.shape[1] :]).unflatten(2, (-1, 3)).norm(dim=-1).mean()
