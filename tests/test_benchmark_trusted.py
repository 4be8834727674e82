"""Trusted motion is held out of training, and shares no frame with either split."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from badhmp import InputError
from badhmp.datasets import Dataset, Take, benchmarks
from badhmp.datasets.builtin import LAYOUT
from badhmp.datasets.trusted import hold_out_trusted, select_trusted_windows


def build_dataset(takes, layout=LAYOUT):
    """Every coordinate of a frame is the index of that frame."""
    indices = np.arange(sum(take.frames for take in takes), dtype=np.float32)
    frames = np.broadcast_to(indices[:, None, None], (len(indices), len(layout.skeleton), 3))
    return Dataset.from_takes("indexed", layout, takes, frames)


def build_benchmark(benchmark, frame_count):
    takes = [replace(take, frames=frame_count) for take in benchmark.takes.values()]
    return build_dataset(takes, benchmark.layout)


def get_frame_indices(windows):
    return windows.blocks[0][windows.get_coverage_mask(), 0, 0].astype(int)


def get_segments(dataset, trusted):
    """The first frame in its take, and the frame count, of the segment of each take in `trusted`."""
    indices = get_frame_indices(trusted)
    groups = np.split(indices, np.searchsorted(indices, dataset.take_starts[1:-1]))
    return {
        take.name: (group[0] - start, len(group))
        for take, start, group in zip(dataset.takes, dataset.take_starts, groups, strict=False)
        if len(group)
    }


def test_h36m_is_unchanged_and_gives_the_middle_ten_seconds_of_each_take_of_s11():
    dataset = build_benchmark(benchmarks.H36M, 450)
    assert hold_out_trusted(dataset) is dataset
    trusted = select_trusted_windows(dataset)
    expected = {take.name: (100, 250) for take in dataset.takes if take.name.startswith("S11/")}
    assert (get_segments(dataset, trusted), len(expected)) == (expected, 30)
    assert len(trusted) == 30 * (250 - 75 + 1)
    short = select_trusted_windows(dataset, 60)
    assert [count for _, count in get_segments(dataset, short).values()] == [150] * 10
    assert len(set(short.actions)) == 10


@pytest.mark.parametrize(("validation", "number"), [(False, 5), (True, 4)])
def test_cmu_holds_out_the_last_training_take_of_each_action(validation, number):
    original = build_benchmark(benchmarks.CMU, 400)
    original = original.with_validation_split() if validation else original
    dataset = hold_out_trusted(original)
    assert len(dataset.train) == 8 * (number - 1) * (400 - 75 + 1)
    assert dataset.test is original.test
    # CMU has 60 frames in a real second.
    expected = {f"train/{action}/{action}_{number}": (50, 300) for action in benchmarks.CMU_ACTIONS}
    assert get_segments(dataset, select_trusted_windows(dataset, 40)) == expected


TAKE_FIELDS = st.tuples(
    st.sampled_from("abc"), st.sampled_from(["train", "spare", "test"]), st.integers(76, 400), st.booleans()
)


@given(st.lists(TAKE_FIELDS, max_size=8), st.floats(3, 100))
def test_trusted_windows_are_contiguous_and_share_no_frame_with_a_split(fields, seconds):
    fields = [("a", "train", 90, False), ("b", "train", 200, False), ("a", "test", 90, False), *fields]
    dataset = hold_out_trusted(build_dataset([Take(str(i), *take) for i, take in enumerate(fields)]))
    assert hold_out_trusted(dataset) is dataset
    trusted = select_trusted_windows(dataset, seconds)
    indices = trusted.blocks[0][:, 0, 0]
    assert not set(indices) & {*get_frame_indices(dataset.train), *get_frame_indices(dataset.test)}
    windows = trusted[:][:, :, 0, 0]
    assert (np.diff(windows) == 1).all()
    first_takes, last_takes = np.searchsorted(dataset.take_starts, windows[:, [0, -1]].T, "right")
    assert (first_takes == last_takes).all()
    available = sum(take.frames for take in dataset.takes if take.validation and take.split == "spare")
    expected_count = min(available, round(25 * seconds))
    assert expected_count - 75 < len(indices) <= expected_count
    assert trusted.get_coverage_mask().all()


def test_short_take_is_used_whole_and_the_others_supply_the_rest():
    takes = [Take(name, "a", "spare", count, True) for name, count in (("short", 100), ("long", 1000))]
    dataset = build_dataset([Take("train", "a", "train", 80), Take("test", "a", "test", 80), *takes])
    segments = get_segments(dataset, select_trusted_windows(dataset, 20))
    assert segments == {"short": (0, 100), "long": (300, 400)}


def test_data_that_cannot_be_held_out_is_rejected(builtin):
    with pytest.raises(InputError, match="no test split"):
        hold_out_trusted(Dataset.from_windows("windows", LAYOUT, builtin.train[:4]))
    with pytest.raises(InputError, match="no training take left"):
        hold_out_trusted(build_dataset([Take("0", "a", "train", 500), Take("1", "a", "test", 80)]))
    cmu = build_benchmark(benchmarks.CMU, 80)
    with pytest.raises(InputError, match="not cut from its takes"):
        hold_out_trusted(replace(cmu, train=cmu.train.replace_windows(np.arange(1), cmu.train[-1:])))
    with pytest.raises(InputError, match="result of hold_out_trusted"):
        select_trusted_windows(cmu)
    for seconds in (2.9, -1, float("nan"), float("inf")):
        with pytest.raises(InputError, match="at least one window, 3 s"):
            select_trusted_windows(builtin, seconds)
