"""Datasets and triggers in the tensor format of a user's model, for the user's own training loop."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from badhmp.api.module_loader import Description
from badhmp.api.window_crop import crop_windows
from badhmp.attacks import Attack
from badhmp.attacks.serialization import read_attack
from badhmp.datasets import Dataset, LoadKeywords, Windows, load_dataset
from badhmp.errors import InputError
from badhmp.files import StrPath
from badhmp.motion import Layout
from badhmp.predictors import ZeroVelocity
from badhmp.predictors.external.conversion import TensorConverter
from badhmp.predictors.external.model_spec import ModelSpec
from badhmp.predictors.external.tensor_layout import TensorLayout
from badhmp.predictors.retarget import RetargetedPredictor, retarget_predictor

_TIMING_ADVICE = "Pass the same description to poison or scan, which then use the model's rate and window."


def _build_retargeting(target: Layout, source: Layout, *names: object) -> RetargetedPredictor | None:
    """Its `to_model_space` converts windows of `source` to `target`. None if they need no conversion."""
    try:
        predictor = retarget_predictor(ZeroVelocity(target), source, *names)
    except InputError as error:
        has_same_timing = (target.true_fps, target.history, target.future) == (
            source.true_fps,
            source.history,
            source.future,
        )
        raise error if has_same_timing else InputError(f"{error} {_TIMING_ADVICE}") from None
    return predictor if isinstance(predictor, RetargetedPredictor) else None


def _find_batch_axis(tensor_layout: str) -> int:
    return [axis for axis in TensorLayout.parse(tensor_layout).axes if axis != "S"].index("B")


class WindowDataset(torch.utils.data.Dataset[tuple[Tensor, Tensor]]):
    """Pairs of a model's input and its expected output, without their batch axis."""

    def __init__(self, dataset: Dataset, windows: Windows, spec: ModelSpec, attack: Attack | None) -> None:
        self._windows, self._spec, self._attack = windows, spec, attack
        cropped_layout = crop_windows(dataset, spec.layout).layout
        self._retargeting = _build_retargeting(spec.layout, cropped_layout, "the model", dataset.name)
        first_frame = dataset.layout.history - cropped_layout.history
        self._frames = slice(first_frame, first_frame + cropped_layout.length)
        self._converter = TensorConverter(spec)
        self._input_batch_axis = _find_batch_axis(spec.input_layout)
        self._target_batch_axis = _find_batch_axis(spec.output_layout or spec.input_layout)

    def __len__(self) -> int:
        return len(self._windows)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[tuple[Tensor, Tensor]]:
        """`DataLoader` calls this once for each batch."""
        windows = self._windows[np.asarray(indices, np.int64)]
        if self._attack:
            windows = self._attack.apply(windows)
        windows = windows[:, self._frames]
        if self._retargeting:
            windows = self._retargeting.to_model_space(windows)
        history, future = torch.from_numpy(windows).tensor_split([self._spec.layout.history], 1)
        inputs = self._converter.encode_history(history).unbind(self._input_batch_axis)
        targets = self._converter.encode_target(history, future).unbind(self._target_batch_axis)
        return list(zip(inputs, targets, strict=True))


def load_torch_dataset(
    data: StrPath | Dataset,
    description: Description,
    *,
    split: str = "train",
    attack_file: StrPath | None = None,
    **load_keywords: Unpack[LoadKeywords],
) -> WindowDataset:
    """The windows of `split`, in the units, axes, frame rate, joints and tensor layout of `description`.

    With `attack_file`, every input has the trigger and every expected output is the attacker's target.
    """
    if split not in ("train", "test"):
        raise InputError(f"split must be 'train' or 'test', got {split!r}.")
    spec = ModelSpec.load(description)
    dataset = load_dataset(data, like=spec.layout, **load_keywords)
    if split == "test" and not dataset.has_split:
        raise InputError(f"{dataset.name}: has no test split. Pass split='train' for all of its windows.")
    attack = None if attack_file is None else read_attack(Path(attack_file))
    if attack:
        attack.layout.require_compatible(dataset.layout, attack_file, dataset.name)
    return WindowDataset(dataset, dataset.train if split == "train" else dataset.test, spec, attack)


def apply_trigger[Array: (Tensor, NDArray[Any])](
    attack_file: StrPath, history: Array, description: Description | None = None
) -> Array:
    """A copy of the batch `history` with the attack's trigger. Joints outside the trigger keep their values.

    `history` is the input of the model that `description` describes. Without one, it is
    `(batch, history, joints, 3)` in mm with Y up, on the attack's skeleton.
    """
    attack = read_attack(Path(attack_file))
    spec = ModelSpec(attack.layout) if description is None else ModelSpec.load(description)
    if spec.layout.has_root_motion != attack.layout.has_root_motion:
        roots = attack.layout.convention.root, spec.layout.convention.root
        raise InputError(f"{attack_file}: is for root {roots[0]!r}, but the description has {roots[1]!r}.")
    retargeting = _build_retargeting(attack.layout, spec.layout, attack_file, "the model")
    converter, inputs = TensorConverter(spec), torch.as_tensor(history)
    if not inputs.is_floating_point() or not inputs.isfinite().all():
        raise InputError(f"history must contain finite floating-point values; its dtype is {inputs.dtype}.")
    positions = converter.decode_history(inputs.detach().to("cpu", torch.float32))
    if positions.shape[1] != attack.layout.history:
        raise InputError(f"history has {positions.shape[1]} frames; expected {attack.layout.history}.")
    clean = retargeting.to_model_space(positions) if retargeting else positions
    windows = torch.cat([clean, ZeroVelocity(attack.layout)(clean)], 1).numpy()
    offsets = torch.from_numpy(attack.apply(windows)[:, : attack.layout.history]) - clean
    if retargeting:  # Converted as a forecast of a body at the origin.
        offsets = retargeting.to_data_space(torch.zeros_like(positions), torch.zeros_like(clean), offsets)
    triggered = inputs + converter.encode_history(offsets).to(inputs)
    return triggered if isinstance(history, Tensor) else triggered.numpy()
