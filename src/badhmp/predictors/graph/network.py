"""The trainable graph network. Its hidden layers are one autograd node with a manual backward pass."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from badhmp.predictors.graph.kernels import Kernels, multiply_matrices
from badhmp.predictors.graph.workspace import MASK_OFFSET_COUNT, LayerBuffers, Workspace

_MOMENTUM = 0.1
_LEHMER_MULTIPLIER, _LEHMER_MODULUS = 48271, 2**31 - 1


def create_uniform_parameter(max_magnitude: float, generator: torch.Generator, *shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape).uniform_(-max_magnitude, max_magnitude, generator=generator))


def aggregate_nodes(adjacency: Tensor, x: Tensor) -> Tensor:
    """`adjacency @ x` over the nodes, as one matrix product."""
    return (adjacency @ x.flatten(1)).view(x.shape)


def _pad_columns(x: Tensor) -> Tensor:
    """Zero-pad to a multiple of 16 columns, which tensor cores need for full throughput."""
    return functional.pad(x, (0, -x.shape[-1] % 16))


class GraphNetwork(nn.Module):
    """An entry layer, residual blocks of two layers, and an exit graph convolution. For training only.

    A layer is a graph convolution, batch norm, tanh and dropout. It has no bias, since batch norm would
    subtract it. The layers' parameters are stacked, so the optimizer updates only nine tensors.
    """

    mean: Tensor
    variance: Tensor
    dropout_state: Tensor

    def __init__(
        self,
        node_count: int,
        input_size: int,
        output_size: int,
        width: int,
        block_count: int,
        dropout_probability: float,
        generator: torch.Generator,
    ) -> None:
        super().__init__()
        self.layer_count = 1 + 2 * block_count
        self.dropout_probability = dropout_probability
        self.kernels = Kernels()
        self.hidden_dtype = torch.float32
        self._workspaces: list[Workspace] = []

        # The authors' last layer has `input_size` outputs, which determines its initialization range.
        hidden_range, exit_range = width**-0.5, input_size**-0.5
        self.entry_adjacency = create_uniform_parameter(hidden_range, generator, node_count, node_count)
        self.entry_weight = create_uniform_parameter(hidden_range, generator, input_size, width)
        self.adjacency = create_uniform_parameter(
            hidden_range, generator, self.layer_count - 1, node_count, node_count
        )
        self.weight = create_uniform_parameter(hidden_range, generator, self.layer_count - 1, width, width)
        self.gain = nn.Parameter(torch.ones(self.layer_count, node_count, 1, width))
        self.shift = nn.Parameter(torch.zeros(self.layer_count, node_count, 1, width))
        self.exit_adjacency = create_uniform_parameter(exit_range, generator, node_count, node_count)
        self.exit_weight = create_uniform_parameter(exit_range, generator, width, output_size)
        self.exit_bias = create_uniform_parameter(exit_range, generator, output_size)
        self.register_buffer("mean", torch.zeros_like(self.gain))
        self.register_buffer("variance", torch.ones_like(self.gain))
        self.register_buffer(
            "dropout_state", torch.randint(1, _LEHMER_MODULUS, (self.layer_count,), generator=generator)
        )

    @torch.no_grad()
    def initialize_near_identity(self) -> None:
        """Initialize each adjacency near the identity, and the output to zero."""
        for adjacency in (self.entry_adjacency, self.adjacency, self.exit_adjacency):
            adjacency.mul_(0.3).diagonal(0, -2, -1).add_(1)
        self.exit_weight.zero_()
        self.exit_bias.zero_()

    def forward(self, x: Tensor) -> Tensor:
        """`(nodes, batch, inputs)` to `(nodes, batch, outputs)`, both float32, without the outer residual."""
        aggregated = aggregate_nodes(self.entry_adjacency, x)
        # Batch norm removes the batch mean anyway. Subtracting it first preserves bfloat16 precision.
        batch_mean = aggregated.detach().mean(1, keepdim=True)
        workspace = self._acquire_workspace(x)
        self.dropout_state.mul_(_LEHMER_MULTIPLIER).remainder_(_LEHMER_MODULUS)
        hidden = _HiddenLayers.apply(
            _pad_columns((aggregated - batch_mean).to(self.hidden_dtype)),
            _pad_columns(self.entry_weight.T).T,
            *(self.adjacency, self.weight, self.gain, self.shift, self, workspace),
        )
        with torch.no_grad():
            batch_size = x.shape[1]
            self.mean.lerp_(workspace.mean, _MOMENTUM)
            self.mean[0].add_(batch_mean @ self.entry_weight, alpha=_MOMENTUM)
            self.variance.mul_(1 - _MOMENTUM).add_(
                workspace.variance, alpha=_MOMENTUM * batch_size / (batch_size - 1)
            )
        out = hidden @ _pad_columns(self.exit_weight.to(self.hidden_dtype))
        return aggregate_nodes(self.exit_adjacency, out[..., : len(self.exit_bias)].float()) + self.exit_bias

    def _acquire_workspace(self, x: Tensor) -> Workspace:
        """A workspace that no pending backward pass uses. `_HiddenLayers.backward` releases it."""
        shape = (x.shape[0], x.shape[1], self.weight.shape[-1])
        while self._workspaces:
            workspace = self._workspaces.pop()
            if (workspace.shape, workspace.pre_activations.dtype, workspace.pre_activations.device) == (
                shape,
                self.hidden_dtype,
                x.device,
            ):
                return workspace
        prototype = x.new_empty(0, dtype=self.hidden_dtype)
        return Workspace(
            self.layer_count, shape, prototype, self.dropout_probability, self.kernels.mask_dtype
        )


class _HiddenLayers(torch.autograd.Function):
    """Layer 0 is the entry layer. Each later even layer ends a block and adds that block's input."""

    @staticmethod
    def forward(
        ctx: Any,
        entry_input: Tensor,
        entry_weight: Tensor,
        adjacency: Tensor,
        weight: Tensor,
        gain: Tensor,
        shift: Tensor,
        network: GraphNetwork,
        workspace: Workspace,
    ) -> Tensor:
        kernels = network.kernels
        entry_weight, adjacency, weight = (
            tensor.to(entry_input.dtype).contiguous() for tensor in (entry_weight, adjacency, weight)
        )
        mask_offsets = (network.dropout_state % MASK_OFFSET_COUNT).to(
            entry_input.device if kernels.capturable else "cpu"
        )
        layers = [
            LayerBuffers(*row)
            for row in zip(
                workspace.pre_activations,
                gain,
                shift,
                workspace.mean,
                workspace.variance,
                mask_offsets,
                strict=True,
            )
        ]
        layer_outputs = [*workspace.inputs, torch.empty_like(workspace.scratch)]
        kernels.forward_layer(workspace, layers[0], entry_input, entry_weight, None, layer_outputs[0])
        for i in range(1, len(layers)):
            kernels.aggregate_nodes(
                workspace, adjacency[i - 1], layer_outputs[i - 1], workspace.aggregated[i - 1]
            )
            residual = None if i % 2 else layer_outputs[i - 2]
            kernels.forward_layer(
                workspace, layers[i], workspace.aggregated[i - 1], weight[i - 1], residual, layer_outputs[i]
            )
        ctx.save_for_backward(entry_input, entry_weight, adjacency, weight)
        ctx.pending = (network, workspace, layers)
        return layer_outputs[-1]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.pending is None:
            raise RuntimeError(
                "GraphNetwork's backward pass overwrites its workspace, so it can run only once."
            )
        (network, workspace, layers), ctx.pending = ctx.pending, None
        entry_input, entry_weight, adjacency, weight = ctx.saved_tensors
        kernels = network.kernels
        d_gain, d_shift = torch.empty_like(workspace.mean), torch.empty_like(workspace.mean)
        d_weight = d_gain.new_empty(weight.shape)
        partial_sums = d_gain.new_empty(
            (len(adjacency), kernels.count_partial_sums(workspace), *adjacency.shape[1:])
        )
        residual_gradient = gradient = gradient.contiguous()
        for i in range(len(layers) - 1, 0, -1):
            kernels.backward_layer(workspace, layers[i], gradient, d_gain[i], d_shift[i])
            multiply_matrices(
                workspace.pre_activations[i].flatten(0, 1), weight[i - 1].T, workspace.scratch.flatten(0, 1)
            )
            kernels.compute_weight_gradient(workspace, i - 1, d_weight)
            # The gradient inside a block is no longer needed, so the block's input gradient reuses it.
            addend, gradient = residual_gradient if i % 2 else None, workspace.gradients[(i - 1) // 2 % 2]
            kernels.aggregate_nodes_backward(
                workspace, adjacency[i - 1], workspace.inputs[i - 1], addend, gradient, partial_sums[i - 1]
            )
            if i % 2:
                residual_gradient = gradient
        kernels.backward_layer(workspace, layers[0], gradient, d_gain[0], d_shift[0])
        d_entry_input = workspace.pre_activations[0] @ entry_weight.T
        d_entry_weight = (entry_input.flatten(0, 1).T @ workspace.pre_activations[0].flatten(0, 1)).float()
        network._workspaces.append(workspace)
        return d_entry_input, d_entry_weight, partial_sums.sum(1), d_weight, d_gain, d_shift, None, None
