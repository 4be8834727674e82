"""Any `torch.nn.Module` as a trainable `Network`."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from badhmp.errors import InputError
from badhmp.motion import Skeleton
from badhmp.predictors.architecture import Architecture
from badhmp.predictors.external.base import ExternalPredictor
from badhmp.predictors.external.model_spec import ModelSpec
from badhmp.predictors.external.module import ModulePredictor
from badhmp.predictors.external.readout import find_readout_layer, get_channel_axes, record_layer_inputs
from badhmp.predictors.external.sampling import average_samples, seed_global_generators
from badhmp.predictors.network import Forecaster, Network
from badhmp.seeds import Purpose, create_rng


def copy_module[Module: nn.Module](module: Module) -> Module:
    """A deep copy. A cached tensor with a graph, as `weight_norm` keeps, is copied without the graph."""
    memo: dict[int, Any] = {}
    _memoize_cached_tensors(module, memo)
    try:
        return copy.deepcopy(module, memo)
    except (TypeError, RuntimeError, copy.Error) as error:
        raise InputError(f"copy.deepcopy fails on {type(module).__name__}: {error}") from None


def _memoize_cached_tensors(module: nn.Module, memo: dict[int, Any]) -> None:
    for submodule in module.modules():
        for value in (*vars(submodule).values(), *submodule.buffers(recurse=False)):
            for item in value if isinstance(value, tuple | list) else (value,):
                if torch.is_tensor(item) and not item.is_leaf:
                    memo[id(item)] = item.detach().clone()


def get_dtype(module: nn.Module) -> torch.dtype:
    return next((value.dtype for value in module.parameters() if value.is_floating_point()), torch.float32)


class _TrainingRollout(ExternalPredictor):
    """Runs `module` in its current mode, with gradients of its parameters."""

    differentiable = True

    def __init__(self, module: nn.Module, spec: ModelSpec) -> None:
        super().__init__(spec)
        self._module = module

    def _run_model(self, model_input: Tensor) -> object:
        return self._module(model_input.to(get_dtype(self._module)))


class ModuleNetwork(Network):
    """Trains `module` in place. Its nodes are all joints, where they were recorded.

    A parameter that does not require a gradient on construction is never trained.
    """

    is_equivariant = False

    def __init__(self, module: nn.Module, spec: ModelSpec, name: str) -> None:
        layout = spec.layout
        architecture = Architecture(name, context=layout.history)
        super().__init__(architecture, 3 * len(layout.skeleton), layout.history, layout.future)
        self.module, self.spec, self._rollout = module, spec, _TrainingRollout(module, spec)
        self._modelled_indices = [layout.skeleton.joint_names.index(joint) for joint in spec.joint_names]
        self._trainable_names = {key for key, value in module.named_parameters() if value.requires_grad}
        if not self._trainable_names:
            raise InputError(f"{name}: cannot be trained, since it has no parameter with requires_grad=True.")

    def _build(self, generator: torch.Generator) -> None:
        """The module already has its parameters."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        _memoize_cached_tensors(self.module, memo)
        duplicate = memo[id(self)] = object.__new__(type(self))
        vars(duplicate).update(copy.deepcopy(vars(self), memo))
        return duplicate

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        for name, parameter in self.module.named_parameters():
            parameter.requires_grad_(requires_grad and name in self._trainable_names)
        return self

    def create_predictor(self) -> ModulePredictor:
        return ModulePredictor(self.module, self.spec)

    def get_joint_indices(self, skeleton: Skeleton) -> Sequence[int]:
        return range(len(skeleton))

    @contextlib.contextmanager
    def enter_training_step(self, seed: int, step: int) -> Iterator[None]:
        """Training mode, with random numbers that depend only on `seed` and `step`."""
        self.module.train()
        for submodule in self.module.modules():
            parameters = list(submodule.parameters(recurse=False))
            is_frozen = parameters and not any(parameter.requires_grad for parameter in parameters)
            if is_frozen and getattr(submodule, "track_running_stats", False):
                submodule.eval()  # A frozen norm keeps its running statistics.
        step_seed = int(create_rng(seed, Purpose.NOISE, step).randint(2**31))
        with (
            seed_global_generators(step_seed, next(self.parameters()).device),
            torch.backends.cudnn.flags(enabled=torch.backends.cudnn.enabled, deterministic=True),
            torch.enable_grad(),
        ):
            yield

    def residuals(self, windows: Tensor, recall: int = 0) -> Tensor:
        history, future = windows.unflatten(2, (-1, 3)).tensor_split([self.history], 1)
        # The loss is that of the mean, which is what is scored. One for each sample would make them equal.
        forecast = average_samples(self._rollout.sample_forecasts(history))
        if not forecast.requires_grad:
            raise InputError(
                f"{self.architecture.model}: cannot be trained, since its output has no gradient with "
                "respect to a trainable parameter. Remove detach or no_grad from its forward method."
            )
        residuals: Tensor = (forecast - future)[:, :, self._modelled_indices].flatten(2).permute(2, 0, 1)
        return residuals

    def stepper(self, dtype: torch.dtype) -> Forecaster:
        predictor = self.create_predictor()
        return lambda frames: predictor(frames[:, -self.history :].unflatten(2, (-1, 3))).flatten(2)

    def _find_readout_layer(self) -> nn.Module:
        history = torch.zeros(2, self.history, self.nodes, device=next(self.parameters()).device)
        name, layer = find_readout_layer(self.module, self._bind_forecast(history), self.architecture.model)
        if not any(self.module.get_parameter(key) is layer.weight for key in self._trainable_names):
            raise InputError(
                f"{self.architecture.model}: cannot be pruned, since the weight of its last layer {name!r} "
                "is frozen, or is computed from other parameters."
            )
        return layer

    def _bind_forecast(self, history: Tensor) -> Callable[[], Tensor]:
        return lambda: self.stepper(torch.float32)(history)

    def features(self, history: Tensor) -> Tensor:
        """The last layer's input as `(rows, 1, channels)`, since its batch axis is unknown."""
        layer = self._find_readout_layer()
        inputs, axis = record_layer_inputs(layer, self._bind_forecast(history)), get_channel_axes(layer)[0]
        return torch.cat([each.movedim(axis, -1).reshape(-1, 1, each.shape[axis]) for each in inputs]).float()

    @property
    def readout(self) -> Tensor:
        """The weight of the last `nn.Linear` or convolution that a forecast executes."""
        return self._find_readout_layer().get_parameter("weight")

    @property
    def readout_channel_axis(self) -> int:
        return get_channel_axes(self._find_readout_layer())[1]
