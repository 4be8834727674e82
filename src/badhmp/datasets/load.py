"""The public loader."""

from typing import Unpack

from badhmp.datasets.dataset import Dataset
from badhmp.datasets.options import LoadKeywords, LoadOptions
from badhmp.datasets.readers import open_data
from badhmp.files import StrPath
from badhmp.motion import Layout


def load_dataset(
    data: StrPath | Dataset = "builtin",
    *,
    validation: bool = False,
    like: Layout | None = None,
    progress: bool = False,
    **load_keywords: Unpack[LoadKeywords],
) -> Dataset:
    """Load `builtin`, `cmu` (downloaded once), or a file, directory or archive.

    With `validation`, the validation takes are held out of training and replace the test split. Recordings
    are resampled to 25 fps or, with `like`, to the frame rate and window length of that layout.
    """
    dataset = open_data(data, LoadOptions(**load_keywords), like, progress).load_dataset()
    return dataset.with_validation_split() if validation else dataset
