"""Principal component analysis."""

import torch
from torch import Tensor


def compute_pca(centered: Tensor, component_count: int) -> tuple[Tensor, Tensor]:
    """The largest variances of `(points, dimensions)` in ascending order, and their axes as columns."""
    # In float32 the solver can return NaN if a dimension is constant, as for a bone of zero length.
    # It runs on the CPU, so that the signs of the axes are the same for every device.
    variances, axes = torch.linalg.eigh((centered.T @ centered).cpu().double() / len(centered))
    variances, axes = variances[-component_count:].clamp(min=0), axes[:, -component_count:]
    return variances.to(centered.device, torch.float32), axes.to(centered.device, torch.float32)
