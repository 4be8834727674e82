"""Loads a benchmark directory or archive through the cache of parsed datasets."""

import contextlib
import hashlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from badhmp import files
from badhmp.datasets import benchmarks, serialization
from badhmp.datasets.dataset import Dataset, UntrainableError
from badhmp.datasets.inventory import FileInventory
from badhmp.datasets.load_report import LoadReport
from badhmp.errors import InputError
from badhmp.formats.file_collection import FileCollection

_PARSER_VERSION = 2
"""Part of each cache entry's name. Increment it when the same files would give a different dataset."""


def load_benchmark(path: Path) -> Dataset | None:
    """None if `path` is not a benchmark. A cache that cannot be read or written is bypassed."""
    if not any(FileCollection(path, benchmarks.find_benchmark_take)):
        return None
    inventory = FileInventory(path, benchmarks.find_benchmark_take)
    collection = FileCollection(path, inventory.select_file)
    # The digest of a directory omits the files that are classified by name alone.
    key = hashlib.sha256(
        ascii((collection.compute_digest(), inventory.list_skipped_files())).encode()
    ).hexdigest()
    entry_name = f"{key}-{_PARSER_VERSION}.npz"
    with contextlib.suppress(InputError, OSError):
        return serialization.read_dataset(files.get_cache_directory("parsed") / entry_name)
    if dataset := _parse_benchmark(path, collection, inventory):
        with (
            contextlib.suppress(OSError),
            files.open_atomic(files.get_cache_directory("parsed") / entry_name) as stream,
        ):
            serialization.write_dataset(stream, dataset)
    return dataset


def _parse_benchmark(path: Path, collection: FileCollection, inventory: FileInventory) -> Dataset | None:
    def iterate_takes() -> Iterator[tuple[str, bytes]]:
        for name, content in collection:
            if benchmarks.is_benchmark_take(name, content):
                yield name, content
            else:
                inventory.skip_file(name, content, "is not a take of the benchmark")

    def attach_report(dataset: Dataset) -> Dataset:
        """Only the files that a cache entry records, so that a cache hit gives the same report."""
        unread_files = LoadReport(skipped_files=inventory.list_skipped_files()).unread_files
        return replace(dataset, load_report=LoadReport(skipped_files=unread_files))

    try:
        dataset = benchmarks.read_benchmark(path, iterate_takes())
    except UntrainableError as error:
        error.dataset = attach_report(error.dataset)
        raise
    return attach_report(dataset) if dataset else None
