"""A function on NumPy arrays as a `Predictor`."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from badhmp.motion import Positions
from badhmp.predictors.external.base import ExternalPredictor
from badhmp.predictors.external.conversion import build_output_type_error
from badhmp.predictors.external.model_spec import ModelSpec
from badhmp.predictors.predictor import check_forecast_finite


class ArrayPredictor(ExternalPredictor):
    """`function` takes a float32 array in the form that `spec` describes."""

    differentiable = False

    def __init__(self, function: Callable[[Positions], Any], spec: ModelSpec) -> None:
        super().__init__(spec)
        self.function = function

    def _run_model(self, model_input: Tensor) -> Tensor:
        output = self.function(model_input.detach().numpy())
        if output is None or isinstance(output, tuple | Mapping):
            raise build_output_type_error(output)
        if torch.is_tensor(output):
            output = output.detach().float().cpu().numpy()
        # Checked on every pass, so that a search never hands NaN back to `function`.
        return check_forecast_finite(torch.from_numpy(np.array(output, np.float32, order="C")))
