"""The interface of a trainable predictor, for the training loop and `NetworkPredictor`."""

import contextlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from badhmp.errors import InputError
from badhmp.motion import Skeleton
from badhmp.predictors.architecture import Architecture
from badhmp.predictors.hardware import Hardware

Forecaster = Callable[[Tensor], Tensor]


def build_dct_matrix(frame_count: int, max_coefficients: int | None = None) -> Tensor:
    """The orthonormal DCT-II in float64, `(frames, coefficients)`."""
    indices = torch.arange(frame_count, dtype=torch.float64)
    phases = torch.outer(indices + 0.5, indices[:max_coefficients])
    matrix = torch.cos(math.pi / frame_count * phases) * math.sqrt(2 / frame_count)
    matrix[:, 0] /= math.sqrt(2)
    return matrix


def build_pose_velocity_basis(
    frame_count: int, max_coefficients: int, last_observed_index: int, decay: float = 1.0
) -> Tensor:
    """The `(frames, coefficients)` map to the pose at `last_observed_index` and the DCT of the velocities.

    A velocity is scaled by `decay` for each frame of distance from `last_observed_index`.
    """
    identity = torch.eye(frame_count, dtype=torch.float64)
    velocities = (
        identity.diff()
        * decay ** (torch.arange(1, frame_count, dtype=torch.float64) - last_observed_index).abs()
    )
    dct = build_dct_matrix(max(1, frame_count - 1))[
        : frame_count - 1, : min(frame_count, max_coefficients) - 1
    ]
    return torch.cat([identity[:, last_observed_index, None], velocities @ dct], 1)


@dataclass(frozen=True)
class Backend:
    """How a network runs its training step."""

    name: str = "eager"
    capturable: bool = False
    """Whether the step can be captured as a CUDA graph."""


class Network(nn.Module, ABC):
    """Works on `(batch, frames, nodes)` in mm, with one node for each coordinate."""

    is_equivariant = True
    """Whether it takes each window in its local frame. Otherwise it takes it where it was recorded."""

    def __init__(
        self, architecture: Architecture, nodes: int, history: int, future: int, seed: int = 0
    ) -> None:
        super().__init__()
        self.architecture, self.nodes, self.history, self.future = architecture, nodes, history, future
        self.context = min(architecture.context, history)
        self.step = min(architecture.step or future, future)
        self._build(torch.Generator().manual_seed(seed))

    @classmethod
    def estimate_weight_count(cls, architecture: Architecture, node_count: int, frame_count: int) -> int:
        """Approximate element count of the state dictionary, or 0 if unknown. Allocates nothing.

        `frame_count` is the number of frames that one step reads and forecasts.
        """
        return 0

    @abstractmethod
    def _build(self, generator: torch.Generator) -> None:
        """Create the parameters, with `generator` as the only source of randomness."""

    @abstractmethod
    def residuals(self, windows: Tensor, recall: int = 0) -> Tensor:
        """Training output minus target, `(nodes, batch, frames)`: `recall` observed frames, then a step."""

    @abstractmethod
    def stepper(self, dtype: torch.dtype) -> Forecaster:
        """A function from all preceding frames to the next `step`. Hidden layers may run in `dtype`."""

    def get_joint_indices(self, skeleton: Skeleton) -> Sequence[int]:
        """The joints whose coordinates are the nodes."""
        return skeleton.predicted_joints

    def enter_training_step(self, seed: int, step: int) -> contextlib.AbstractContextManager[object]:
        """The context of one training step, for a network that uses global random generators."""
        return contextlib.nullcontext()

    @property
    def recalled(self) -> int:
        """Number of observed frames that the network can reconstruct in training."""
        return 0

    @property
    def activations(self) -> int:
        """Element count of one hidden layer's output for one window."""
        return self.nodes * self.architecture.width

    def features(self, history: Tensor) -> Tensor:
        """The last hidden layer's output, `(batch, positions, channels)`. Optional."""
        raise InputError(f"{self.architecture.model} does not implement `features`, which this method needs.")

    @property
    def readout(self) -> Tensor:
        """The weight matrix that is applied to `features`. Optional."""
        raise InputError(f"{self.architecture.model} does not implement `readout`, which this method needs.")

    @property
    def readout_channel_axis(self) -> int:
        """The axis of `readout` that indexes the channels."""
        return 0

    @property
    def matrices(self) -> tuple[Tensor, ...]:
        """The parameters that are stacks of hidden matrices, which a recipe may optimize with Muon."""
        return ()

    def prepare(self, hardware: Hardware, batch_size: int, step_count: int) -> None:
        """Select the fastest kernels for `step_count` training steps."""

    @property
    def backend(self) -> Backend:
        return Backend()

    def forecaster(self, dtype: torch.dtype) -> Forecaster:
        """A function from histories to whole futures, differentiable in the history."""
        predict_step = self.stepper(dtype)

        def forecast(history: Tensor) -> Tensor:
            frames = history
            while frames.shape[1] < self.history + self.future:
                frames = torch.cat([frames, predict_step(frames)], dim=1)
            return frames[:, self.history : self.history + self.future]

        return forecast

    def forward(self, history: Tensor) -> Tensor:
        """The float32 rollout of `stepper`, `(batch, future, nodes)`.

        LTD and HRI fold their weights on every call, so it is differentiable in `history` only. Train with
        `residuals`, and use `forecaster` to fold once for many calls.
        """
        return self.forecaster(torch.float32)(history)
