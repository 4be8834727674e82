"""The mean forecast of a model that may draw from PyTorch's, NumPy's or Python's global generator."""

import contextlib
import pickle
import random
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

DEFAULT_SAMPLE_COUNT = 16


def _get_torch_generators(device: torch.device) -> list[torch.Generator]:
    if device.type == "cuda":
        return [torch.default_generator, torch.cuda.default_generators[device.index or 0]]
    if device.type == "mps":
        return [torch.default_generator, torch.mps._get_default_mps_generator()]
    return [torch.default_generator]


def _serialize_random_state(device: torch.device) -> bytes:
    torch_states = [generator.get_state().numpy() for generator in _get_torch_generators(device)]
    return pickle.dumps((torch_states, np.random.get_state(legacy=False), random.getstate()))


@contextlib.contextmanager
def seed_global_generators(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the global generators that a model on `device` can use, and restore their states on exit."""
    with contextlib.ExitStack() as stack:
        for generator in _get_torch_generators(device):
            stack.callback(generator.set_state, generator.get_state())
            generator.manual_seed(seed)
        stack.callback(np.random.set_state, np.random.get_state(legacy=False))
        np.random.seed(seed)
        stack.callback(random.setstate, random.getstate())
        random.seed(seed)
        yield


class ForecastSampler:
    """Averages seeded samples. The first forecast shows whether later ones need a seed and several calls."""

    def __init__(self, sample_count: int | None) -> None:
        """A given `sample_count` applies even to a model that draws from a generator of its own."""
        self._sample_count = sample_count or DEFAULT_SAMPLE_COUNT
        self._is_declared = sample_count is not None
        self._uses_global_generator: bool | None = None
        self.is_stochastic: bool | None = None
        """Whether repeated calls give different outputs, or None if no forecast has shown it yet."""

    def compute_mean(
        self, sample_forecasts: Callable[[Tensor], Tensor], history: Tensor, seed: int
    ) -> Tensor:
        """`sample_forecasts` maps `history` to `(samples, batch, future, joints, 3)`."""
        if self._uses_global_generator is False and self.is_stochastic is False:
            return average_samples(sample_forecasts(history))
        with seed_global_generators(seed, history.device):
            initial_state = _serialize_random_state(history.device)
            batches = [sample_forecasts(history)]
            if _serialize_random_state(history.device) != initial_state:
                self._uses_global_generator = True
            elif not self._uses_global_generator:
                self._uses_global_generator = False
                if not self._is_declared:
                    self.is_stochastic = False
            if self.is_stochastic is not False:
                call_count = -(-self._sample_count // len(batches[0]))
                # Two calls are the fewest that can show whether the output varies.
                trial_count = max(call_count, 2 if self.is_stochastic is None else 1)
                batches += [sample_forecasts(history) for _ in range(trial_count - 1)]
                self._detect_variation(batches, history)
                del batches[call_count:]
        return average_samples(torch.cat(batches) if self.is_stochastic else batches[0])

    def _detect_variation(self, batches: list[Tensor], history: Tensor) -> None:
        """A model can draw numbers that do not affect its output, as for a teacher forcing ratio of 0."""
        if self.is_stochastic is not None:
            return
        if any(bool((batch != batches[0]).any()) for batch in batches[1:]):
            self.is_stochastic = True
        elif bool((history[:, -1:] != history[:, -2:]).any()):  # Noise may scale with the velocity.
            self.is_stochastic = False


def average_samples(samples: Tensor) -> Tensor:
    return samples[0] if samples.shape[0] == 1 else samples.mean(0)
