"""Kinds of trigger that trusted motion seldom contains."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class MotionAugmentation:
    static_period: int = 5
    """One motion in this many holds its last pose."""
    oscillation_period: int = 10
    """One motion in this many oscillates between its last and its middle pose."""
    cycle_counts: tuple[float, ...] = (1, 1.5, 2, 2.5, 3, 3.5, 4)
    """Oscillations in one history, used in turn."""

    def augment_motions(self, motions: Tensor) -> Tensor:
        """`motions` are `(motions, frames, bones, 3)`, in random order."""
        motions, frame_count = motions.clone(), motions.shape[1]
        motions[:: self.static_period] = motions[:: self.static_period, -1:]
        selected = motions[1 :: self.oscillation_period]
        cycles = motions.new_tensor(self.cycle_counts).repeat(len(selected))[: len(selected), None]
        phases = 2 * torch.pi * cycles * torch.linspace(1, 0, frame_count, device=motions.device)
        weights = ((1 - torch.cos(phases)) / 2)[..., None, None]
        selected.copy_(torch.lerp(selected[:, -1:], selected[:, frame_count // 2, None], weights))
        return motions
