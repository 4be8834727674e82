"""The tensor interface of every predictor, and the last-frame baseline."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from badhmp.errors import DivergedError, InputError
from badhmp.motion import Layout, Positions


def validate_history(history: ArrayLike, layout: Layout) -> Positions:
    array = np.asarray(history, dtype=np.float32)
    expected = (layout.history, len(layout.skeleton), 3)
    if array.shape[-3:] != expected or not array.size:
        raise InputError(f"history has shape {array.shape}; expected it to end in {expected}.")
    if not np.isfinite(array).all():
        raise InputError("history contains NaN or infinity.")
    return array


def check_forecast_finite(values: Tensor) -> Tensor:
    """Return `values`, which derive from a forecast, or raise `DivergedError`. It synchronizes the device."""
    if not values.detach().sum().isfinite():
        raise DivergedError("the model forecasts NaN or infinity")
    return values


class Predictor(ABC):
    """Maps `(..., history, joints, 3)` to `(..., future, joints, 3)`: float32, in mm, with Y up."""

    layout: Layout
    max_batch_size: int = 256
    """Larger inputs are split."""
    is_equivariant: bool = False
    """Whether translating the history, or rotating it about Y, is known to do the same to the forecast."""

    @property
    def device(self) -> torch.device:
        """Where `__call__` computes and returns its result."""
        return torch.device("cpu")

    @property
    @abstractmethod
    def differentiable(self) -> bool:
        """Whether `__call__` has a gradient with respect to `history`."""

    @abstractmethod
    def forecast_batch(self, history: Tensor) -> Tensor:
        """One pass over `(batch, history, joints, 3)`, which is on `device` and must not be modified."""

    def __call__(self, history: Tensor) -> Tensor:
        batch = history.reshape(-1, *history.shape[-3:]).to(self.device)
        if len(batch) <= self.max_batch_size:
            future = self.forecast_batch(batch)
        else:
            future = torch.cat([self.forecast_batch(chunk) for chunk in batch.split(self.max_batch_size)])
        return future.reshape(*history.shape[:-3], *future.shape[1:])

    def describe_input(self) -> dict[str, Any]:
        """What the model is given, as JSON values. `fps` is the true frame rate."""
        layout = self.layout
        return {
            "units": "mm",
            "up": "y",
            "fps": layout.true_fps,
            "history": layout.history,
            "future": layout.future,
            "root": layout.convention.root,
            "joint_names": list(layout.skeleton.joint_names),
        }

    def with_seed(self, seed: int) -> Self:
        """The same model, whose forecast averages other samples if it is stochastic."""
        return self

    def disable_gradients(self) -> AbstractContextManager[object]:
        """The fastest context for forecasts without gradients that is safe for this predictor."""
        return torch.no_grad()

    def forecast(self, history: ArrayLike) -> Positions:
        """`__call__` for NumPy arrays, after validating `history`."""
        array = np.require(validate_history(history, self.layout), requirements=["C", "WRITEABLE"])
        with self.disable_gradients():
            return self(torch.from_numpy(array)).cpu().numpy()


class ZeroVelocity(Predictor):
    """Repeats the last observed frame."""

    differentiable = True
    is_equivariant = True

    def __init__(self, layout: Layout) -> None:
        self.layout = layout

    def forecast_batch(self, history: Tensor) -> Tensor:
        return history[:, -1:].repeat(1, self.layout.future, 1, 1)


class JointExpansion:
    """Completes a forecast of a skeleton's predicted joints with its constant and copied joints."""

    def __init__(self, layout: Layout, device: torch.device) -> None:
        skeleton = layout.skeleton
        # The full forecast is gathered from the predicted joints, followed by the constant ones.
        order = [*skeleton.predicted_joints, *skeleton.constant]
        gather = [order.index(skeleton.copied.get(joint, joint)) for joint in range(len(skeleton))]
        self._predicted, self._constant, self._gather = (
            torch.tensor(joints, dtype=torch.long, device=device)
            for joints in (skeleton.predicted_joints, skeleton.constant, gather)
        )

    def select_predicted(self, history: Tensor) -> Tensor:
        return history.index_select(2, self._predicted)

    def expand_forecast(self, history: Tensor, future: Tensor) -> Tensor:
        constant = history[:, -1:].index_select(2, self._constant).expand(-1, future.shape[1], -1, -1)
        return torch.cat([future, constant], dim=2).index_select(2, self._gather)
