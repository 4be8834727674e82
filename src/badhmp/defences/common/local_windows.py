"""Defences compute in each window's local frame, but a model must see the window where it was recorded."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from badhmp.motion import Positions
from badhmp.motion.heading import Heading, compute_heading, to_local_frame
from badhmp.predictors import Predictor


@dataclass(frozen=True)
class LocalWindows:
    predictor: Predictor
    positions: Tensor
    """Windows or histories in their local frames."""
    heading: Heading[Tensor] | None
    """Their frames in the world. None without root motion."""

    @classmethod
    def from_array(cls, predictor: Predictor, windows: Positions) -> Self:
        """On the predictor's device."""
        layout, device = predictor.layout, predictor.device
        last_frames = torch.tensor(windows[:, layout.history - 1, None], device=device)
        heading = Heading.from_poses(last_frames, layout.skeleton) if layout.has_root_motion else None
        return cls(predictor, torch.tensor(to_local_frame(windows, layout), device=device), heading)

    @classmethod
    def from_tensor(cls, predictor: Predictor, windows: Tensor) -> Self:
        heading = compute_heading(windows, predictor.layout)
        return cls(predictor, heading.to_local(windows) if heading else windows, heading)

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, indices: slice | Tensor) -> Self:
        heading = self.heading and Heading(*(values[indices] for values in vars(self.heading).values()))
        return type(self)(self.predictor, self.positions[indices], heading)

    @property
    def histories(self) -> Tensor:
        return self.positions[:, : self.predictor.layout.history]

    def to_model_frame(self, local: Tensor) -> Tensor:
        """`local`, `(..., len(self), frames, joints, 3)`, in the world unless the model is equivariant."""
        return self.heading.to_world(local) if self.heading and not self.predictor.is_equivariant else local

    def forecast_local(self, histories: Tensor) -> Tensor:
        """The forecast for variants of `self.histories`. Input and result are in the local frames."""
        future = self.predictor(self.to_model_frame(histories)).to(histories.device)
        return self.heading.to_local(future) if self.heading and not self.predictor.is_equivariant else future
