"""Nearest-neighbour search and alignment of bone vectors, up to a rotation about the vertical axis."""

import torch
from torch import Tensor

_DISTANCES_PER_PASS = 1 << 22
_QUERY_CHUNK_COUNT = 16


def align_heading(bones: Tensor, reference: Tensor, region: tuple[slice, slice]) -> Tensor:
    """Rotate `(..., bones, bins, 3)` about the vertical axis, to best fit `reference` within `region`."""
    source, target = (
        torch.complex(vectors[..., *region, 0], vectors[..., *region, 2]) for vectors in (bones, reference)
    )
    rotation = torch.polar(torch.ones(()), (source.conj() * target).sum((-2, -1), keepdim=True).angle())
    horizontal = torch.complex(bones[..., 0], bones[..., 2]) * rotation
    return torch.stack([horizontal.real, bones[..., 1], horizontal.imag], -1)


def find_nearest_neighbors(
    points: Tensor, queries: Tensor, count: int, *, heading_invariant: bool = False
) -> Tensor:
    """For each index in `queries`, its `count` nearest of `(points, ..., 3)` by ascending distance."""
    points = points.reshape(len(points), -1, 3)
    if not heading_invariant:
        points = points - points.mean(0)  # Reduces float32 cancellation in the distances.
    flattened, half_squared_norms = points.flatten(1), points.square().sum((1, 2)) / 2
    query_points = points[queries]
    block_size = _QUERY_CHUNK_COUNT * max(count, _DISTANCES_PER_PASS // len(queries))
    # A rotation about the vertical axis mixes these two dot products, and preserves the vertical one.
    horizontal = (query_points * torch.tensor([1.0, 0, 1])).flatten(1)
    perpendicular = (query_points.flip(-1) * torch.tensor([1.0, 0, -1])).flatten(1)
    invariant = (query_points * torch.tensor([0.0, 1, 0]) if heading_invariant else query_points).flatten(1)
    scores, indices = torch.empty(len(queries), 0), torch.empty(len(queries), 0, dtype=torch.long)
    for start in range(0, len(points), block_size):
        block, offsets = (values[start : start + block_size] for values in (flattened, half_squared_norms))
        results = []
        for rows in torch.arange(len(queries)).tensor_split(min(_QUERY_CHUNK_COUNT, len(queries))):
            similarity = torch.addmm(offsets, invariant[rows], block.T, beta=-1)
            if heading_invariant:
                squared = (horizontal[rows] @ block.T).square_()
                similarity += squared.add_((perpendicular[rows] @ block.T).square_()).sqrt_()
            results.append(similarity.topk(min(count, len(block)), sorted=False))
        scores = torch.cat([scores, torch.cat([result.values for result in results])], 1)
        indices = torch.cat([indices, torch.cat([result.indices for result in results]) + start], 1)
        scores, columns = scores.topk(min(count, scores.shape[1]))
        indices = indices.gather(1, columns)
    return indices
