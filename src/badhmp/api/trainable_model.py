"""The arguments `model`, `description` and `preset` of `train`, `run` and `benchmark`."""

from torch import nn

from badhmp.api.module_loader import Description
from badhmp.api.window_crop import crop_windows
from badhmp.datasets import Dataset, LoadKeywords, load_dataset
from badhmp.errors import InputError
from badhmp.experiments.factory_model import FactoryModel
from badhmp.experiments.training_job import TrainingJob
from badhmp.files import StrPath
from badhmp.motion import Layout
from badhmp.predictors import Architecture, Predictor
from badhmp.predictors.external.factory import ModuleFactory, import_factory, is_factory_name
from badhmp.predictors.external.model_spec import ModelSpec
from badhmp.training.recipes import Recipe, find_module_recipe, find_preset


class TrainableModel:
    """Checks the arguments before any data is loaded. `recipe` is the preset's."""

    def __init__(self, model: str | ModuleFactory, description: Description | None, preset: str) -> None:
        self._preset, self._name = preset, model if isinstance(model, str) else None
        self._source: Architecture | ModuleFactory
        if isinstance(model, str) and not is_factory_name(model):
            self._source, self.recipe = find_preset(model, preset)
            if description is not None:
                raise InputError(
                    f"{model}: --description does not apply, since only a factory (package.module:factory) "
                    "takes one. Use --history and --future for the window."
                )
        elif isinstance(model, nn.Module | Predictor) or not (isinstance(model, str) or callable(model)):
            raise InputError(
                f"model is a {type(model).__name__} instance; expected a model's name or a factory, since "
                "each seed trains a new module. Pass the module's class, a function that returns a new "
                "torch.nn.Module, or 'package.module:factory'."
            )
        else:
            self.recipe = find_module_recipe(preset)
            self._source = import_factory(model) if isinstance(model, str) else model
        self._spec = None if description is None else ModelSpec.load(description)

    @property
    def layout(self) -> Layout | None:
        """The described layout, at whose frame rate and window length recordings are loaded."""
        return self._spec.layout if self._spec else None

    def load_dataset(
        self, data: StrPath | Dataset, validation: bool, progress: bool, load_keywords: LoadKeywords
    ) -> Dataset:
        """With the frame rate and window of the description. Longer fixed windows are cropped."""
        dataset = load_dataset(
            data, validation=validation, like=self.layout, progress=progress, **load_keywords
        )
        return crop_windows(dataset, self.layout)

    def create_job(self, dataset: Dataset, recipe: Recipe, seed: int, precision: str) -> TrainingJob:
        """A job without an attack."""
        if isinstance(self._source, Architecture):
            return TrainingJob(self._preset, self._source, recipe, seed)
        model = FactoryModel.from_factory(self._source, self._spec, dataset, self._name)
        if precision not in ("auto", dtype_name := str(model.dtype).removeprefix("torch.")):
            raise InputError(
                f"{model.name}: --precision {precision} does not apply, since a module runs in its own "
                f"data type, {dtype_name}. Convert it in the factory."
            )
        return TrainingJob(self._preset, Architecture(model.name), recipe, seed, factory_model=model)
