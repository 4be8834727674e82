"""The training loop. It runs a few steps per call, so callers can report, save or interleave."""

import math
import time

import torch
from torch import Tensor

from badhmp.datasets import Windows
from badhmp.errors import DivergedError
from badhmp.motion import Layout
from badhmp.predictors import Network
from badhmp.predictors.hardware import Hardware
from badhmp.training.batches import BatchLoader
from badhmp.training.optimizer import MuonAdam
from badhmp.training.recipes import Recipe
from badhmp.training.snapshot import STEP_KEY, SnapshotError, decode_snapshot, encode_snapshot

_WARMUP_STEPS = 3
"""Steps that compile and allocate. They are not timed, and precede CUDA graph capture."""
_DIVERGENCE_RATIO = 100
"""Training has diverged if the loss exceeds this multiple of the first step's."""


def _compute_frame_distances(residuals: Tensor) -> Tensor:
    """Each frame's mean distance over joints and samples, from `(nodes, batch, frames)`."""
    squared_distances: Tensor = residuals.unflatten(0, (-1, 3)).square().sum(1)
    return (squared_distances + 1e-8).sqrt().mean((0, 1))


class Trainer:
    """Trains a network in place. Resuming from `serialize_state` at any step gives identical weights."""

    def __init__(
        self,
        network: Network,
        windows: Windows,
        layout: Layout,
        recipe: Recipe,
        seed: int,
        hardware: Hardware,
        fingerprint: str = "",
    ) -> None:
        """`fingerprint` identifies the job in its snapshots."""
        self._fingerprint, self._seed = fingerprint, seed
        device = hardware.device
        self.network = network.to(device).requires_grad_(True)
        self.recipe, self._window_count = recipe, len(windows)
        self.step, self.total_steps = 0, recipe.count_steps(len(windows))
        network.prepare(hardware, recipe.batch, self.total_steps)

        self._batch_loader = BatchLoader(windows, layout, recipe, seed, device, network)
        future_weights = [frame**-recipe.nearness for frame in range(1, network.step + 1)]
        self._reconstructed_frame_count = network.recalled if recipe.recall else 0
        weights = torch.tensor([1.0] * self._reconstructed_frame_count + future_weights, device=device)
        self._frame_weights = weights / weights.sum()
        self._plan = torch.zeros(recipe.batch, 3, dtype=torch.long, device=device)
        self._learning_rate = torch.zeros((), device=device)
        self._losses = torch.zeros(2, device=device)  # Of the first and the latest step.
        self._optimizer = MuonAdam(network, self._learning_rate, recipe)
        self._cuda_graph: torch.cuda.CUDAGraph | None = None
        self._steps_since_start, self._warmup_end_time = 0, math.nan
        self.windows_per_second: float | None = None

    def _compute_gradients(self, windows: Tensor) -> Tensor:
        residuals = self.network.residuals(windows, self._reconstructed_frame_count)
        loss = _compute_frame_distances(residuals) @ self._frame_weights
        if self.recipe.velocity_weight:
            loss = loss + self.recipe.velocity_weight * (
                _compute_frame_distances(residuals.diff()) @ self._frame_weights[1:]
            )
        self._optimizer.zero_grad()
        loss.backward()
        return loss.detach()

    def _compute_sam_gradients(self, windows: Tensor) -> None:
        """Replace the gradients with those at the worst-case nearby weights (adaptive SAM).

        The weights and the batch norm statistics are restored afterwards.
        """
        state = {name: value.clone() for name, value in self.network.state_dict().items()}
        with torch.no_grad():
            scaled_gradients = [
                (parameter, parameter.abs() * parameter.grad)
                for parameter in self.network.parameters()
                if parameter.grad is not None
            ]
            gradient_norm = (
                torch.nn.utils.get_total_norm([gradient for _, gradient in scaled_gradients]) + 1e-12
            )
            for parameter, gradient in scaled_gradients:
                parameter.add_(parameter.abs() * gradient * (self.recipe.sharpness / gradient_norm))
        self._compute_gradients(windows)
        self.network.load_state_dict(state)

    def _train_step(self) -> None:
        windows = self._batch_loader.gather_batch(self._plan)
        self._losses[1] = self._compute_gradients(windows)
        if self.recipe.sharpness:
            self._compute_sam_gradients(windows)
        if self.recipe.clip:
            torch.nn.utils.clip_grad_norm_(self.network.parameters(), self.recipe.clip)
        self._optimizer.step()

    def _capture_graph(self) -> torch.cuda.CUDAGraph:
        """Capture the whole step, from gathering the batch to the optimizer update, as one launch."""
        cuda_graph = torch.cuda.CUDAGraph()
        self._optimizer.zero_grad()
        # cuBLAS keeps one workspace per stream, so concurrent graphs are captured on separate streams.
        stream = torch.cuda.current_stream()
        stream = torch.cuda.Stream() if stream == torch.cuda.default_stream() else stream
        with torch.cuda.graph(cuda_graph, stream=stream):
            self._train_step()
        return cuda_graph

    def run_steps(self, step_count: int) -> None:
        """Run up to `step_count` steps. On a GPU they are queued, and this returns before they finish."""
        self.check_divergence()
        stop_step = min(self.total_steps, self.step + step_count)
        # Triton and CUDA graphs use the current GPU, regardless of their tensors' device.
        with torch.cuda.device_of(self._plan):
            for plan in self._batch_loader.plan_steps(self.step, stop_step):
                self._run_step(plan)

    def _run_step(self, plan: Tensor) -> None:
        if self._steps_since_start == _WARMUP_STEPS:
            self._cuda_graph = self._capture_graph() if self.network.backend.capturable else None
            self._warmup_end_time = time.perf_counter()
        self._plan.copy_(plan)
        self._learning_rate.fill_(self.recipe.get_learning_rate(self.step, self._window_count))
        with self.network.enter_training_step(self._seed, self.step):
            self._train_step() if self._cuda_graph is None else self._cuda_graph.replay()
        if self.step == 0:
            self._losses[0] = self._losses[1]
        self.step += 1
        self._steps_since_start += 1

    def check_divergence(self) -> float:
        """Wait for the queued steps, and return the latest loss in mm."""
        first_loss, latest_loss = self._losses.tolist()
        if not latest_loss <= _DIVERGENCE_RATIO * max(first_loss, 1.0) or not math.isfinite(latest_loss):
            raise DivergedError(
                f"training diverged: by step {self.step} the loss went "
                f"from {first_loss:.4g} to {latest_loss:.4g} mm. "
                "Lower the learning rate, and check that the data is in mm."
            )
        if self._steps_since_start > _WARMUP_STEPS:
            timed_step_count = self._steps_since_start - _WARMUP_STEPS
            self.windows_per_second = (
                timed_step_count * self.recipe.batch / (time.perf_counter() - self._warmup_end_time)
            )
        return float(latest_loss)

    def _get_state(self) -> dict[str, Tensor]:
        """The snapshot's tensors, except the optimizer's moments, which the first step creates."""
        tensors = {f"network/{name}": value for name, value in self.network.state_dict().items()}
        return tensors | {STEP_KEY: torch.tensor(self.step), "loop/losses": self._losses}

    def serialize_state(self) -> bytes:
        self.check_divergence()
        tensors = self._get_state()
        for index, moments in self._optimizer.state_dict()["state"].items():
            tensors |= {f"{index}/{name}": value for name, value in moments.items()}
        return encode_snapshot(tensors, self._fingerprint)

    def _check_snapshot(self, tensors: dict[str, Tensor]) -> None:
        required_shapes = {key: value.shape for key, value in self._get_state().items()}
        moment_shapes = {
            f"{index}/{name}": torch.Size() if name == "step" else parameter.shape
            for index, parameter in enumerate(self.network.parameters())
            for name in ("step", "exp_avg", "exp_avg_sq", "momentum")
        }
        if missing_keys := required_shapes.keys() - tensors.keys():
            raise SnapshotError(f"it has no tensor {min(missing_keys)}")
        expected_shapes = required_shapes | moment_shapes
        for key, value in tensors.items():
            if value.shape != expected_shapes.get(key):
                raise SnapshotError(
                    f"its tensor {key} of shape {list(value.shape)} does not match the network"
                )
        if not 0 <= (step := int(tensors[STEP_KEY])) <= self.total_steps:
            raise SnapshotError(f"its step is {step}, expected 0 to {self.total_steps}")

    def restore_state(self, snapshot: bytes) -> None:
        """Restore the state, or raise `SnapshotError` and change nothing."""
        tensors = decode_snapshot(snapshot, self._fingerprint)
        self._check_snapshot(tensors)
        groups: dict[str, dict[str, Tensor]] = {}
        for key, value in tensors.items():
            group, name = key.split("/", 1)
            groups.setdefault(group, {})[name] = value.clone()
        self.network.load_state_dict(groups["network"])
        for index, parameter in enumerate(self.network.parameters()):
            moments = groups.get(str(index), {})
            self._optimizer.state[parameter] = {
                name: value.to(parameter.device) for name, value in moments.items()
            }
        self.step = int(groups["loop"]["step"])
        self._losses.copy_(groups["loop"]["losses"])
