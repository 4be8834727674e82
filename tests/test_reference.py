"""The reference model: synthesized motion, the split of trusted motion, and the alarm threshold."""

import math
from statistics import NormalDist

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from badhmp import InputError
from badhmp.datasets import Windows
from badhmp.defences.reference import alarm
from badhmp.defences.reference.alarm import AlarmThreshold, extrapolate_thresholds
from badhmp.defences.reference.disagreement import DisagreementFeatures, compute_statistics, fit_metric
from badhmp.defences.reference.distillation import Distillation
from badhmp.defences.reference.split import split_trusted
from badhmp.defences.reference.synthesis import MotionSynthesis
from badhmp.defences.setting import Setting, UntestableError
from badhmp.motion.bones import compute_bone_lengths
from badhmp.motion.heading import Heading
from badhmp.predictors import ZeroVelocity
from tests.conftest import add_root_motion
from tests.guards import LinearExtrapolation

UNCHANGED = {"speed_range": (1, 1), "amplitude_range": (1, 1)} | dict.fromkeys(
    ("reversed_fraction", "mirrored_fraction", "blended_fraction", "swapped_fraction"), 0
)


def build_segments(frames, segment_lengths, window_length):
    ends = np.cumsum(segment_lengths)
    starts = np.concatenate(
        [
            np.arange(end - length, end - window_length + 1)
            for end, length in zip(ends, segment_lengths, strict=True)
        ]
    )
    return Windows((frames,), starts, 0 * starts, window_length)


def synthesize(trusted, layout, count=64, **parameters):
    chunks = MotionSynthesis(**parameters).generate_windows(trusted, layout, count, np.random.RandomState(0))
    return torch.cat(list(chunks)).numpy()


@given(st.lists(st.integers(10, 120), min_size=2, max_size=30))
def test_split_shares_no_frame(segment_lengths):
    trusted = build_segments(np.zeros((sum(segment_lengths), 1, 3), np.float32), segment_lengths, 10)
    learned, held_out = split_trusted(trusted, 4)
    assert len(learned)
    assert len(held_out)
    assert not (learned.get_coverage_mask() & held_out.get_coverage_mask()).any()


def test_split_keeps_short_segments_if_there_are_few():
    trusted = build_segments(np.zeros((139, 1, 3), np.float32), [15, 109, 15], 10)
    assert split_trusted(trusted, 4)[1].starts.tolist() == list(range(95, 115))
    with pytest.raises(UntestableError, match="too short"):
        split_trusted(trusted.select(np.arange(6)), 4)


@pytest.mark.parametrize("has_root_motion", [False, True])
def test_synthesis_keeps_bone_lengths(small, has_root_motion):
    dataset = add_root_motion(small) if has_root_motion else small
    layout, trusted = dataset.layout, Windows.from_array(dataset.train[:1])
    lengths = compute_bone_lengths(synthesize(trusted, layout, mirrored_fraction=0), layout.skeleton)
    expected = compute_bone_lengths(trusted[:][0, 0], layout.skeleton)
    assert np.abs(lengths - expected).max() < 0.02 * expected.max()


def test_synthesis_without_variation_returns_trusted_windows(small):
    dataset = add_root_motion(small)
    sources = dataset.train[[0, -1]]
    windows = synthesize(Windows.from_array(sources), dataset.layout, **UNCHANGED)
    errors = np.abs(windows[:, None] - sources).max((2, 3, 4))
    assert errors.min(1).max() < 0.05
    assert set(errors.argmin(1)) == {0, 1}


def test_synthesis_reverses_and_never_leaves_a_segment(small):
    layout, pose = small.layout, small.train[:1][0, 0]
    heights = np.r_[np.arange(100), 10_000 + np.arange(100)].astype(np.float32)
    trusted = build_segments(pose + heights[:, None, None] * np.float32([0, 1, 0]), [100, 100], layout.length)
    windows = synthesize(trusted, layout, **UNCHANGED | {"speed_range": (0.5, 4), "reversed_fraction": 1})
    steps = np.diff(windows[:, :, 0, 1], axis=1)
    assert steps.max() <= -0.49
    assert steps.min() == pytest.approx(-99 / (layout.length - 1), abs=0.01)


def test_labels_mix_the_forecast_with_the_true_future(small):
    teacher, history = ZeroVelocity(small.layout), small.layout.history
    true_windows, mixed = (
        Distillation(history_count=16, true_future_weight=weight).build_training_set(
            teacher, small.train, Setting()
        )[:]
        for weight in (1.0, 0.25)
    )
    expected = 0.25 * true_windows[:, history:] + 0.75 * true_windows[:, history - 1, None]
    assert mixed[:, history:] == pytest.approx(expected, abs=0.01)
    with pytest.raises(InputError, match=r"Distillation\.true_future_weight"):
        Distillation(true_future_weight=2)


def test_metric_weighs_a_rare_direction_more():
    def build_features(differences):
        return DisagreementFeatures(
            differences, torch.ones(len(differences), 1), torch.ones(len(differences))
        )

    scales = torch.tensor([100.0] * 4 + [1.0] * 196)
    metric = fit_metric(
        build_features(torch.randn(2000, 200, generator=torch.Generator().manual_seed(0)) * scales)
    )
    typical, rare = compute_statistics(build_features(50 * torch.eye(200)[[0, -1]]), metric)
    assert rare[0] > 10 * typical[0]
    assert rare[1] == typical[1] == pytest.approx(50, abs=0.01)


@pytest.mark.parametrize("rate", [0.3, 3, 300])
def test_threshold_gives_the_rate_on_log_normal_scores_despite_outliers(rate):
    quantiles = torch.tensor(
        [NormalDist(2, 0.2).inv_cdf((index + 0.5) / 1000) for index in range(1000)]
    ).exp()
    quantiles[-50:] = 1e6
    thresholds = extrapolate_thresholds(quantiles[:, None].repeat(1, 3), rate)
    probability = sum(1 - NormalDist(2, 0.2).cdf(math.log(threshold)) for threshold in thresholds)
    assert probability * alarm._INDEPENDENT_SCORES_PER_HOUR == pytest.approx(rate, rel=0.1)


def test_score_is_independent_of_heading_and_flags_an_offset(small):
    dataset = add_root_motion(small)
    layout, (learned, held_out) = dataset.layout, split_trusted(dataset.train, 4)
    model, reference = LinearExtrapolation(layout), ZeroVelocity(layout)
    synthesized = MotionSynthesis().generate_windows(learned, layout, 512, np.random.RandomState(0))
    threshold = AlarmThreshold.calibrate(model, reference, synthesized, held_out, 3)
    histories = torch.from_numpy(held_out[:: 1 + len(held_out) // 32][:, : layout.history])
    scores = threshold.compute_scores(histories, model(histories), reference(histories))
    moved = Heading(torch.tensor([900.0, 0, 50]), torch.tensor(0.6), torch.tensor(0.8)).to_world(histories)
    assert threshold.compute_scores(moved, model(moved), reference(moved)) == pytest.approx(scores, abs=0.01)
    assert scores.median() < 1
    offset_forecasts = model(histories) + torch.tensor([0, 2000.0, 0])
    assert (threshold.compute_scores(histories, offset_forecasts, reference(histories)) > 1).all()
