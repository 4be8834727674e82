"""Shortens the windows of a dataset for a model that reads or forecasts fewer frames."""

from collections.abc import Callable
from dataclasses import replace

from badhmp.datasets import Dataset, Windows
from badhmp.motion import Layout, Positions


def crop_windows(dataset: Dataset, model_layout: Layout | None) -> Dataset:
    """Each window keeps its last observed frame, so errors are comparable with those of a longer model.

    Returns `dataset` itself unless its windows contain the model's and are longer.
    """
    if model_layout is None:
        return dataset
    layout = replace(dataset.layout, history=model_layout.history, future=model_layout.future)
    offset = dataset.layout.history - layout.history
    if layout == dataset.layout or offset < 0 or layout.future > dataset.layout.future:
        return dataset

    def crop_split(windows: Windows) -> Windows:
        return replace(windows, starts=windows.starts + offset, length=layout.length)

    train = crop_split(dataset.train)
    return replace(
        dataset, layout=layout, train=train, test=crop_split(dataset.test) if dataset.has_split else train
    )


def build_cropping_transform(
    transform: Callable[[Positions], None], dataset: Dataset, cropped_layout: Layout
) -> Callable[[Positions], None]:
    """For one pass, in order, over the cropped test windows: applies `transform` before the cropping."""
    if dataset.layout == cropped_layout:
        return transform
    frame_offset, start_index = dataset.layout.history - cropped_layout.history, 0

    def transform_chunk(cropped_windows: Positions) -> None:
        nonlocal start_index
        windows = dataset.test[start_index : start_index + len(cropped_windows)]
        transform(windows)
        cropped_windows[:] = windows[:, frame_offset : frame_offset + cropped_layout.length]
        start_index += len(windows)

    return transform_chunk
