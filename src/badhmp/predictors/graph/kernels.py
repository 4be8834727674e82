"""The operations of the hidden layers in PyTorch. `triton_kernels` overrides them on a GPU."""

import functools
import math
import os
import warnings
from collections.abc import Callable
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from badhmp.predictors.graph import passes
from badhmp.predictors.graph.workspace import LayerBuffers, Workspace

_FUSED_MULTIPLY_ADD: dict[str, Any] = {"cpp.enable_floating_point_contract_flag": "fast"}


def _should_use_numpy(x: Tensor) -> bool:
    """On one AMD core, NumPy's BLAS makes a step 10% faster. On more, its threads contend with PyTorch's."""
    return x.is_cpu and x.dtype == torch.float32 and os.environ.get("OMP_NUM_THREADS") == "1"


def multiply_matrices(a: Tensor, b: Tensor, out: Tensor) -> None:
    if _should_use_numpy(a):
        with np.errstate(all="ignore"):  # The training loop reports divergence.
            np.matmul(a.numpy(force=True), b.numpy(force=True), out=out.numpy())
    elif a.dtype == out.dtype:
        torch.mm(a, b, out=out)
    else:
        out.copy_(a @ b)


def _should_tile(x: Tensor) -> bool:
    """In float32 on a CPU, one wide matrix product takes 1.5 times as long as a batch of narrower ones."""
    return x.is_cpu and x.dtype == torch.float32 and not _should_use_numpy(x)


def _view_as_tiles(x: Tensor) -> Tensor:
    """View `(nodes, batch, width)` as `(tiles, nodes, columns)`."""
    return x.view(len(x), math.gcd(x[0].numel(), 32), -1).transpose(0, 1)


class Kernels:
    """Eager PyTorch, for any device."""

    name = "eager"
    capturable = False
    """Whether a step can be captured as a CUDA graph."""
    mask_dtype = torch.uint8

    def _wrap_pass[F: Callable[..., Any]](self, function: F) -> F:
        return function

    def aggregate_nodes(
        self, workspace: Workspace, adjacency: Tensor, x: Tensor, out: Tensor, addend: Tensor | None = None
    ) -> None:
        """`adjacency @ x + addend` over the nodes."""
        if _should_tile(x):
            tiles, target = _view_as_tiles(x), _view_as_tiles(out)
            product = torch.bmm(
                adjacency.expand(len(tiles), -1, -1), tiles, out=workspace.tile_scratch.view(tiles.shape)
            )
            target.copy_(product) if addend is None else torch.add(
                product, _view_as_tiles(addend), out=target
            )
            return
        multiply_matrices(adjacency, x.flatten(1), out.flatten(1))
        if addend is not None:
            out += addend

    def forward_layer(
        self,
        workspace: Workspace,
        layer: LayerBuffers,
        aggregated: Tensor,
        weight: Tensor,
        residual: Tensor | None,
        out: Tensor,
    ) -> None:
        """`aggregated @ weight`, then batch norm, tanh, dropout and the residual."""
        multiply_matrices(aggregated.flatten(0, 1), weight, layer.pre_activation.flatten(0, 1))
        self._wrap_pass(passes.compute_batch_statistics)(layer.pre_activation, layer.mean, layer.variance)
        scale, offset = passes.fold_batch_norm(layer.gain, layer.shift, layer.mean, layer.variance)
        keep_scale = scale.new_full((), workspace.keep_scale)
        self._wrap_pass(passes.apply_activation)(
            layer.pre_activation, scale, offset, workspace.get_mask(layer), keep_scale, residual, out
        )

    def backward_layer(
        self, workspace: Workspace, layer: LayerBuffers, gradient: Tensor, d_gain: Tensor, d_shift: Tensor
    ) -> None:
        """Backward pass of dropout, tanh and batch norm. The gradient overwrites `layer.pre_activation`."""
        scale, offset = passes.fold_batch_norm(layer.gain, layer.shift, layer.mean, layer.variance)
        keep_scale, norm_output_gradient = scale.new_full((), workspace.keep_scale), workspace.scratch
        self._wrap_pass(passes.tanh_backward)(
            layer.pre_activation,
            scale,
            offset,
            workspace.get_mask(layer),
            keep_scale,
            gradient,
            norm_output_gradient,
        )
        variance_gradient = self._wrap_pass(passes.compute_norm_gradients)(
            layer.pre_activation, norm_output_gradient, layer.mean, layer.variance, d_gain, d_shift
        )
        self._wrap_pass(passes.batch_norm_backward)(
            layer.pre_activation, norm_output_gradient, scale, layer.mean, variance_gradient, d_shift
        )

    def count_partial_sums(self, workspace: Workspace) -> int:
        """Number of partial sums of the adjacency gradient that `aggregate_nodes_backward` writes."""
        return 1

    def aggregate_nodes_backward(
        self,
        workspace: Workspace,
        adjacency: Tensor,
        x: Tensor,
        addend: Tensor | None,
        out: Tensor,
        partial_sums: Tensor,
    ) -> None:
        """Backward pass of `aggregate_nodes`, whose output gradient is in `workspace.scratch`.

        Writes the input gradient plus `addend` to `out`, and the adjacency gradient to `partial_sums`.
        """
        if _should_tile(x):
            partial_sums.copy_(torch.bmm(_view_as_tiles(workspace.scratch), _view_as_tiles(x).mT).sum(0))
        else:
            multiply_matrices(workspace.scratch.flatten(1), x.flatten(1).T, partial_sums[0])
        self.aggregate_nodes(workspace, adjacency.T, workspace.scratch, out, addend)

    def compute_weight_gradient(self, workspace: Workspace, index: int, out: Tensor) -> None:
        """Called for each hidden weight in descending `index`. After index 0, `out` must be complete."""
        x, gradient = workspace.aggregated[index], workspace.pre_activations[index + 1]
        # Split the reduction across threads, since a single product would partition only its small output.
        split_count = math.gcd(x[..., 0].numel(), torch.get_num_threads()) if _should_tile(x) else 1
        x, gradient = (tensor.view(split_count, -1, x.shape[-1]) for tensor in (x, gradient))
        out[index] = (x.mT @ gradient).sum(0) if split_count > 1 else x[0].T @ gradient[0]


class CompiledKernels(Kernels):
    """Compiles the passes. If that fails, as without a C++ compiler, they run eagerly."""

    name = "compiled"
    mask_dtype = torch.bfloat16
    """With AVX2, converting uint8 to float takes as long as the rest of a compiled loop."""

    def __init__(self) -> None:
        self._compiled_passes: dict[Callable[..., Any], Callable[..., Any]] = {}

    def _wrap_pass[F: Callable[..., Any]](self, function: F) -> F:
        if self.name != "compiled":
            return function
        if function not in self._compiled_passes:
            self._compiled_passes[function] = torch.compile(
                function, dynamic=True, options=_FUSED_MULTIPLY_ADD
            )
        return cast(F, functools.partial(self._call_compiled, function))

    def _call_compiled(self, function: Callable[..., Any], *tensors: Tensor | None) -> Any:
        from torch._dynamo.exc import TorchDynamoException

        try:
            # A detached slice is not a view to the compiler, so one compiled graph serves every layer.
            return self._compiled_passes[function](
                *(None if tensor is None else tensor.detach() for tensor in tensors)
            )
        except TorchDynamoException as error:
            reason = str(error).strip().splitlines()[0]
            warnings.warn(f"Training is slower because compiling failed: {reason}", stacklevel=1)
            self.name = Kernels.name
            return function(*tensors)
