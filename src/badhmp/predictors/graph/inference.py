"""The graph network for inference, with batch norm and the linear transforms folded into the weights."""

import torch
from torch import Tensor

from badhmp.predictors.graph.network import GraphNetwork, aggregate_nodes
from badhmp.predictors.graph.passes import fold_batch_norm


class FusedInferenceGraph:
    """`network(x @ encode) @ decode` in evaluation mode. Differentiable in `x`.

    tanh(x) is 2 * sigmoid(2x) - 1, which PyTorch computes three times as fast on some CPUs. A layer therefore
    returns half of its output, and the next weights are doubled. In float32 the constant -0.5 is also folded
    into the next offset. In bfloat16 that would lose precision.
    """

    @torch.no_grad()
    def __init__(self, network: GraphNetwork, encode: Tensor, decode: Tensor, dtype: torch.dtype) -> None:
        scale, offset = fold_batch_norm(2 * network.gain, 2 * network.shift, network.mean, network.variance)
        self._is_centered = dtype != torch.float32
        weight, exit_weight = 2 * network.weight, 2 * network.exit_weight @ decode
        self.exit_bias = network.exit_bias @ decode
        if not self._is_centered:
            # A block's first layer reads the sum of all earlier blocks; its second reads one layer.
            for index in range(1, network.layer_count):
                bias_correction = _apply_to_ones(network.adjacency[index - 1], weight[index - 1]) * (
                    (index + 1) // 2 if index % 2 else 1
                )
                offset[index] -= scale[index] * bias_correction / 2
            self.exit_bias = (
                self.exit_bias
                - _apply_to_ones(network.exit_adjacency, exit_weight) * (network.layer_count + 1) / 4
            )
        self.entry = (network.entry_adjacency.clone(), encode @ network.entry_weight, scale[0], offset[0])
        hidden_parameters = (network.adjacency, weight, scale[1:], offset[1:])
        self.layers = list(zip(*(tensor.to(dtype, copy=True) for tensor in hidden_parameters), strict=True))
        self.exit_adjacency, self.exit_weight = network.exit_adjacency.clone(), exit_weight.to(dtype)

    def _forward_layer(
        self, x: Tensor, adjacency: Tensor, weight: Tensor, scale: Tensor, offset: Tensor
    ) -> Tensor:
        node_count, width = len(adjacency), len(weight)
        product = torch.mm(torch.mm(adjacency, x.view(node_count, -1)).view(-1, width), weight)
        half_output = torch.addcmul(offset, product.view(node_count, -1, weight.shape[1]), scale).sigmoid_()
        return half_output - 0.5 if self._is_centered else half_output

    def compute_hidden(self, x: Tensor) -> Tensor:
        hidden = self._forward_layer(x, *self.entry).to(self.exit_weight.dtype)
        for first_layer, second_layer in zip(self.layers[::2], self.layers[1::2], strict=True):
            hidden = hidden + self._forward_layer(self._forward_layer(hidden, *first_layer), *second_layer)
        return hidden

    def __call__(self, x: Tensor) -> Tensor:
        return (
            aggregate_nodes(self.exit_adjacency, (self.compute_hidden(x) @ self.exit_weight).float())
            + self.exit_bias
        )


def _apply_to_ones(adjacency: Tensor, weight: Tensor) -> Tensor:
    """A graph layer's output, `(nodes, 1, width)`, for an input of ones."""
    return adjacency.sum(1)[:, None, None] * weight.sum(0)
