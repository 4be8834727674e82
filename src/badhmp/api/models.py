"""Loads or adapts any kind of model, and retargets it to a dataset's layout."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import torch

from badhmp.api import model_provenance
from badhmp.api.module_loader import Description, ModuleLoader
from badhmp.api.window_crop import crop_windows
from badhmp.datasets import Dataset, LoadOptions, builtin
from badhmp.datasets.readers import open_data
from badhmp.errors import InputError
from badhmp.files import StrPath
from badhmp.motion import Layout, Positions
from badhmp.plugins import list_plugins, load_plugin
from badhmp.predictors import NetworkPredictor, Predictor, ZeroVelocity
from badhmp.predictors.external.array import ArrayPredictor
from badhmp.predictors.external.factory import is_factory_name
from badhmp.predictors.external.model_spec import EXAMPLE_SPEC, ModelSpec
from badhmp.predictors.external.module import ModulePredictor
from badhmp.predictors.external.onnx import read_onnx
from badhmp.predictors.external.pickled import read_pickled_checkpoint
from badhmp.predictors.external.weights import is_safetensors_file
from badhmp.predictors.hardware import Hardware
from badhmp.predictors.registry import PLUGIN_KIND, is_network
from badhmp.predictors.retarget import retarget_predictor
from badhmp.training.checkpoint import check_file, read_checkpoint


@runtime_checkable
class ArrayModel(Protocol):
    """Any object with a layout and a NumPy forecast. Every `Predictor` is one."""

    layout: Layout

    def forecast(self, history: Positions) -> Positions: ...


AnyModel = StrPath | ArrayModel | Callable[..., Any]


def _adapt_callable(function: Callable[[Any], Any], spec: ModelSpec) -> Predictor:
    if isinstance(function, torch.nn.Module):
        return ModulePredictor(function, spec)
    return ArrayPredictor(function.forecast if isinstance(function, Predictor) else function, spec)


def _adapt_model(model: ArrayModel | Callable[[Any], Any], data_layout: Layout) -> Predictor:
    """A bare function or module takes `data_layout`."""
    if isinstance(model, Predictor):
        return model
    if isinstance(model, ArrayModel):
        return ArrayPredictor(model.forecast, ModelSpec(model.layout))
    return _adapt_callable(model, ModelSpec(data_layout))


def _is_factory(model: object, weights: StrPath | None) -> bool:
    """A function is a factory only with `weights`. Without them it is a forecast function."""
    if isinstance(model, type):
        return issubclass(model, torch.nn.Module)
    is_function = callable(model) and not isinstance(model, torch.nn.Module | ArrayModel)
    return is_factory_name(model) or (is_function and weights is not None)


def _reject_options(name: object, weights: StrPath | None, description: Description | None) -> None:
    if weights is not None:
        raise InputError(
            f"{name}: --weights does not apply, since only a factory (package.module:factory) takes weights."
        )
    if description is not None:
        raise InputError(
            f"{name}: --description does not apply, since only a factory, a module or a function takes one. "
            "A model file is described by its metadata, or by the sidecar file FILE.json."
        )


def _read_model_file(path: Path, hardware: Hardware) -> NetworkPredictor | ArrayPredictor:
    check_file(path)
    if path.suffix.lower() == ".onnx":
        return read_onnx(path)
    if is_safetensors_file(path):
        return read_checkpoint(path).model(hardware)
    return NetworkPredictor(*read_pickled_checkpoint(path), hardware)


def load_model(
    path: StrPath,
    *,
    weights: StrPath | None = None,
    description: Description | None = None,
    device: str = "auto",
    precision: str = "auto",
) -> NetworkPredictor | ArrayPredictor | ModulePredictor:
    """Load a badhmp checkpoint, an original LTD, HRI or siMLPe checkpoint, or an ONNX file.

    `path` can also be `package.module:factory`, with `weights` and a description.
    """
    if _is_factory(path, weights):
        loader = ModuleLoader(path, weights, description, device, precision)
        if loader.spec is None:
            raise InputError(
                f"{loader.name}: has no description. Pass --description, like this: {EXAMPLE_SPEC}"
            )
        return loader.create_predictor(loader.spec.layout)
    _reject_options(path, weights, description)
    predictor = _read_model_file(Path(path), Hardware.resolve_first(device, precision))
    model_provenance.register_model_file(predictor, Path(path))
    return predictor


def wrap(function: Callable[[Any], Any], description: Description) -> Predictor:
    """Adapt a function or `torch.nn.Module`. `description` is a description file, or has its keys."""
    return _adapt_callable(function, ModelSpec.load(description))


def _is_trained_on_builtin(training_record: Mapping[str, Any]) -> bool:
    """Whether `builtin` is the model's training data and, if it was repaired, its trusted data too."""
    records = (training_record, training_record.get("repair"))
    datasets = [
        (record["dataset"], record.get("synthetic"))
        for record in records
        if isinstance(record, Mapping) and "dataset" in record
    ]
    return bool(datasets) and all(dataset == ("builtin", True) for dataset in datasets)


def get_data_name(data: StrPath | Dataset | None, dataset: Dataset) -> StrPath:
    """The name for error messages: the path that the user gave, if there is one."""
    return dataset.name if data is None or isinstance(data, Dataset) else data


class PredictorFactory:
    """Creates a model's predictor for a data layout. `layout` is None if the model adopts the data's."""

    def __init__(
        self,
        model: AnyModel,
        device: str,
        precision: str,
        *,
        weights: StrPath | None = None,
        description: Description | None = None,
    ) -> None:
        self.name = str(model) if isinstance(model, str | Path) else model_provenance.get_model_name(model)
        self.layout: Layout | None = None
        self._create_model: Callable[[Layout], Any] = lambda _: model
        self._loader: ModuleLoader | None = None
        self._defaults_to_builtin = False
        if _is_factory(model, weights):
            self._loader = loader = ModuleLoader(model, weights, description, device, precision)
            self._create_model = loader.create_predictor
            self.layout = loader.spec.layout if loader.spec else None
            self._defaults_to_builtin = _is_trained_on_builtin(loader.record)
            return
        if description is not None and callable(model) and not isinstance(model, ArrayModel):
            model, description = wrap(model, description), None
        _reject_options(self.name, weights, description)
        if model == "zero-velocity":
            self._create_model = ZeroVelocity
        elif isinstance(model, str) and model in list_plugins(PLUGIN_KIND):
            self._create_model = load_plugin(PLUGIN_KIND, model)
            if is_network(self._create_model):
                raise InputError(f"{model} must be trained first: badhmp train --model {model}.")
        elif isinstance(model, ArrayModel) or not callable(model):
            model = (
                model
                if isinstance(model, ArrayModel)
                else load_model(model, device=device, precision=precision)
            )
            self.layout = model.layout
        if isinstance(model, NetworkPredictor) and model.layout == builtin.LAYOUT:
            self._defaults_to_builtin = _is_trained_on_builtin(model.record)

    def get_provenance(self, predictor: Predictor) -> dict[str, Any]:
        """The keys `model`, `model_hash`, `weights_source`, `model_input` and `device` of a result."""
        if self._loader and self._loader.weights_hash:
            weights: dict[str, Any] = {"model_hash": self._loader.weights_hash, "weights_source": "file"}
        else:
            weights = model_provenance.identify_weights(predictor)
            if self._loader:
                weights["weights_source"] = "factory"
        return {"model": self.name} | weights | model_provenance.describe_model(predictor)

    def create_predictor(self, layout: Layout, data_name: object) -> Predictor:
        predictor = _adapt_model(self._create_model(layout), layout)
        return retarget_predictor(predictor, layout, self.name, data_name)

    def load_dataset(
        self,
        data: StrPath | Dataset | None,
        options: LoadOptions,
        validation: bool = False,
        progress: bool = False,
    ) -> Dataset:
        """`data` may be None only for a model that was trained on `builtin`."""
        if data is None:
            if not self._defaults_to_builtin:
                raise InputError(
                    f"{self.name}: --data is required, since the model does not record builtin as its "
                    "training data. Pass your own motion, or --data builtin for synthetic motion."
                )
            data = "builtin"
        dataset = open_data(data, options, self.layout, progress).load_dataset()
        return dataset.with_validation_split() if validation else dataset

    def load_with_dataset(
        self, data: StrPath | Dataset | None, options: LoadOptions, progress: bool = False
    ) -> tuple[Predictor, Dataset]:
        """The dataset's windows are cropped to the model's."""
        dataset = crop_windows(self.load_dataset(data, options, progress=progress), self.layout)
        return self.create_predictor(dataset.layout, get_data_name(data, dataset)), dataset
