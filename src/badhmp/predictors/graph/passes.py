"""Forward and backward passes of batch norm, tanh and dropout, each of which compiles to a single loop.

Each function writes into its arguments, so the compiled form allocates nothing large. In eager mode, each
allocates one large tensor and then works in place.
"""

import torch
from torch import Tensor

from badhmp.predictors.graph.workspace import NORM_EPSILON


def _apply_tanh(pre_activation: Tensor, scale: Tensor, offset: Tensor) -> Tensor:
    if not torch.compiler.is_compiling():
        return torch.addcmul(2 * offset, pre_activation.float(), 2 * scale).sigmoid_().mul_(2).sub_(1)
    # Lambert's continued fraction, within 1e-4 of tanh. It vectorizes without a call to libm.
    x = (pre_activation.float() * scale + offset).clamp(-4.97, 4.97)
    x_squared = x * x
    return (
        x
        * (135135 + x_squared * (17325 + x_squared * (378 + x_squared)))
        / (135135 + x_squared * (62370 + x_squared * (3150 + 28 * x_squared)))
    )


def _apply_dropout(x: Tensor, mask: Tensor | None, keep_scale: Tensor) -> Tensor:
    return x if mask is None else x.mul_(mask.float().mul_(keep_scale))


def compute_batch_statistics(pre_activation: Tensor, mean: Tensor, variance: Tensor) -> None:
    """Batch statistics in one pass. Centering on the first sample avoids catastrophic cancellation."""
    first_sample = pre_activation[:, :1].float()
    centered = pre_activation.float() - first_sample
    centered_mean = centered.mean(1, keepdim=True)
    mean.copy_(first_sample + centered_mean)
    variance.copy_(
        (centered.mul_(centered).mean(1, keepdim=True) - centered_mean * centered_mean).clamp_min(0)
    )


def fold_batch_norm(gain: Tensor, shift: Tensor, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
    """Batch norm as `pre_activation * scale + offset`."""
    scale = gain * torch.rsqrt(variance + NORM_EPSILON)
    return scale, torch.addcmul(shift, mean, scale, value=-1)


def apply_activation(
    pre_activation: Tensor,
    scale: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    keep_scale: Tensor,
    residual: Tensor | None,
    out: Tensor,
) -> None:
    value = _apply_dropout(_apply_tanh(pre_activation, scale, offset), mask, keep_scale)
    out.copy_(value if residual is None else value.add_(residual.float()))


def tanh_backward(
    pre_activation: Tensor,
    scale: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    keep_scale: Tensor,
    gradient: Tensor,
    out: Tensor,
) -> None:
    """Write the gradient with respect to the batch norm's output to `out`."""
    value, upstream = _apply_tanh(pre_activation, scale, offset), gradient.float()
    result = torch.addcmul(upstream, upstream, value.mul_(value), value=-1, out=value)
    out.copy_(_apply_dropout(result, mask, keep_scale))


def compute_norm_gradients(
    pre_activation: Tensor, gradient: Tensor, mean: Tensor, variance: Tensor, d_gain: Tensor, d_shift: Tensor
) -> Tensor:
    """Write `d_gain` and `d_shift`, and return the `variance_gradient` of `batch_norm_backward`."""
    inverse_std = torch.rsqrt(variance + NORM_EPSILON)
    gain_gradient = (pre_activation.float() - mean).mul_(gradient.float()).sum(1, keepdim=True) * inverse_std
    d_shift.copy_(gradient.float().sum(1, keepdim=True))
    d_gain.copy_(gain_gradient)
    return gain_gradient * inverse_std


def batch_norm_backward(
    pre_activation: Tensor,
    gradient: Tensor,
    scale: Tensor,
    mean: Tensor,
    variance_gradient: Tensor,
    d_shift: Tensor,
) -> None:
    """Overwrite `pre_activation` with its gradient."""
    mean_factor = -1 / pre_activation.shape[1]
    correction = (
        (pre_activation.float() - mean).mul_(variance_gradient * mean_factor).add_(d_shift * mean_factor)
    )
    pre_activation.copy_(correction.add_(gradient.float()).mul_(scale))
