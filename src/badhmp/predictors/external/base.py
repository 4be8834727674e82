"""An external model as a `Predictor`: conversion of its tensors, rollout, and the mean over samples."""

import copy
from abc import abstractmethod
from typing import Any, Self

import torch
from torch import Tensor

from badhmp.predictors.external.conversion import TensorConverter
from badhmp.predictors.external.model_spec import ModelSpec
from badhmp.predictors.external.sampling import ForecastSampler
from badhmp.predictors.predictor import Predictor


class ExternalPredictor(Predictor):
    def __init__(self, spec: ModelSpec) -> None:
        self.spec, self.layout = spec, spec.layout
        self.converter, self.sampler = TensorConverter(spec), ForecastSampler(spec.samples)
        self._seed = 0

    @abstractmethod
    def _run_model(self, model_input: Tensor) -> object:
        """One call. The float32 input and the output have the form that `spec` describes."""

    def describe_input(self) -> dict[str, Any]:
        """`joint_names` has only the joints that the model takes."""
        fields = {key: value for key, value in self.spec.to_dict().items() if key != "skeleton"}
        return super().describe_input() | fields | {"joint_names": list(self.spec.joint_names)}

    def with_seed(self, seed: int) -> Self:
        predictor = copy.copy(self)
        predictor._seed = seed
        return predictor

    def _sample_step(self, history: Tensor) -> Tensor:
        model_input = self.converter.encode_history(history)
        with self.converter.explain_model_errors(model_input):
            output = self._run_model(model_input)
        return self.converter.decode_output(history, output)

    def sample_forecasts(self, history: Tensor) -> Tensor:
        """One unseeded rollout, `(samples, batch, future, joints, 3)`. Each sample continues from itself."""
        future = self._sample_step(history)
        sample_count = future.shape[0]
        while future.shape[2] < self.layout.future:
            frames = torch.cat([history.expand(sample_count, -1, -1, -1, -1), future], 2)
            steps = [
                self._sample_step(frames[index, :, -self.layout.history :])[index]
                for index in range(sample_count)
            ]
            future = torch.cat([future, torch.stack(steps)], 2)
        return future[:, :, : self.layout.future]

    def forecast_batch(self, history: Tensor) -> Tensor:
        return self.sampler.compute_mean(self.sample_forecasts, history, self._seed)
