"""Takes, splits and windows."""

from badhmp.datasets.dataset import Dataset, Take
from badhmp.datasets.load import load_dataset
from badhmp.datasets.options import LoadKeywords, LoadOptions
from badhmp.datasets.windows import Windows

__all__ = ["Dataset", "LoadKeywords", "LoadOptions", "Take", "Windows", "load_dataset"]
