import json
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import badhmp
from badhmp import attacks
from badhmp.datasets import Dataset, Windows
from badhmp.datasets.windows import mask_to_spans, spans_to_mask
from badhmp.defences.scan.baselines import ActivationClustering, SpectralSignatures
from badhmp.defences.scan.campaigns import CampaignScan
from badhmp.defences.scan.neighbors import find_nearest_neighbors
from badhmp.defences.scan.stitch import stitch_windows, unstitch_spans
from badhmp.defences.setting import Setting
from badhmp.experiments.defence_job import add_noise
from badhmp.motion.resample import resample_motion
from badhmp.predictors import NetworkPredictor
from badhmp.training.recipes import find_preset
from tests.conftest import add_root_motion, save_plain_npz, subsample_dataset, write_benchmark

HEAD = "subtree:Neck"


run_scan = partial(badhmp.scan, method=CampaignScan(query_count=400))


def build_poisoned_dataset(dataset, name, ratio, limb="left_arm", seed=5):
    sources = attacks.sample_sources(dataset, name, seed, "boxing")
    return attacks.poison_dataset(
        dataset, attacks.make_attack(name, dataset.layout, limb, sources), ratio, seed
    )


def replace_skeleton(dataset, **changes):
    skeleton = replace(dataset.layout.skeleton, **changes)
    return replace(dataset, layout=replace(dataset.layout, skeleton=skeleton))


def build_small_baseline(method, **parameters):
    architecture, recipe = find_preset("ltd", "quick")
    return method(
        architecture=replace(architecture, width=16, blocks=1),
        recipe=replace(recipe, steps=6, batch=8),
        **parameters,
    )


@pytest.mark.parametrize(
    ("name", "limb", "noise", "has_root_motion"),
    [
        ("badhmp", "left_leg", 0, False),
        ("rigid", "right_arm", 15, False),
        ("varied", "left_arm", 0, True),
        ("still", "right_leg", 0, False),
    ],
)
def test_poisoned_windows_are_flagged_and_attributed_to_their_limb(
    builtin, name, limb, noise, has_root_motion
):
    poisoning = build_poisoned_dataset(
        subsample_dataset(add_root_motion(builtin) if has_root_motion else builtin, 4), name, 0.05, limb
    )
    result = run_scan(add_noise(poisoning.dataset, noise, 0))
    assert {campaign["limb"] for campaign in result["campaigns"]} == {limb}
    assert np.isin(poisoning.window_indices, result["flagged"]).mean() >= 0.95
    assert len(np.setdiff1d(result["flagged"], poisoning.window_indices)) <= 3


@pytest.mark.parametrize("noise", [0, 15])
def test_clean_data_has_no_campaign_or_fault(builtin, noise):
    result = run_scan(add_noise(builtin, noise, 0))
    assert (result["verdict"], result["flagged"], result["faults"]) == ("nothing-found", [], [])


def test_small_stretch_campaign_and_two_concurrent_campaigns_are_flagged(builtin):
    sparse = build_poisoned_dataset(subsample_dataset(builtin, 8), "badhmp", 0.002)
    assert run_scan(sparse.dataset)["flagged"] == sparse.window_indices.tolist()
    first = build_poisoned_dataset(subsample_dataset(builtin, 8), "rigid", 0.04, "left_leg")
    second = build_poisoned_dataset(first.dataset, "badhmp", 0.04, "right_arm", seed=6)
    flagged_by_limb = {
        campaign["limb"]: campaign["flagged"] for campaign in run_scan(second.dataset)["campaigns"]
    }
    assert flagged_by_limb["right_arm"] == second.window_indices.tolist()
    assert flagged_by_limb["left_leg"] == np.setdiff1d(first.window_indices, second.window_indices).tolist()


def test_cleaning_removes_only_the_replaced_windows_and_their_source(tmp_path, builtin):
    data = subsample_dataset(builtin, 16)
    poisoning, (source,) = (
        build_poisoned_dataset(data, "rigid", 0.05),
        attacks.sample_sources(data, "rigid", 5, "boxing"),
    )
    result = run_scan(poisoning.dataset, out=tmp_path)
    (source_start,) = data.test.starts[(data.test[:] == source).all(axis=(1, 2, 3))]
    assert result["spans"] == data.locate_spans(np.array([[source_start, source_start + 74]]))
    cleaned = badhmp.load_dataset(result["cleaned"])
    assert np.array_equal(
        cleaned.train[:], np.delete(poisoning.dataset.train[:], poisoning.window_indices, 0)
    )
    assert np.array_equal(cleaned.test[:], data.test[:][np.abs(data.test.starts - source_start) >= 75])


def test_command_cleans_window_set_without_modifying_input(tmp_path, command, builtin):
    poisoning = build_poisoned_dataset(subsample_dataset(builtin, 16), "rigid", 0.05)
    windows = poisoning.dataset.train[:]
    path = save_plain_npz(tmp_path / "set.npz", windows, builtin.layout.skeleton, history=50)
    content, result = path.read_bytes(), command("scan", path, "--out", tmp_path / "out", "--json")
    assert (result.exit_code, json.loads(result.stdout)["flagged"]) == (1, poisoning.window_indices.tolist())
    assert path.read_bytes() == content
    cleaned = tmp_path / "out" / "cleaned.npz"
    assert np.array_equal(
        badhmp.load_dataset(cleaned).train[:], np.delete(windows, poisoning.window_indices, 0)
    )
    assert len(badhmp.load_dataset(tmp_path / "out" / "campaigns.npz").train) == 1
    assert "--overwrite" in command.run_failing("scan", path, "--out", tmp_path / "out")
    assert "would change the input" in command.run_failing(
        "scan", cleaned, "--out", tmp_path / "out", "--overwrite"
    )
    assert command.run_json("scan", cleaned)["verdict"] == "nothing-found"


def test_spans_use_source_file_frame_indices(tmp_path, builtin):
    world = add_root_motion(builtin)
    poisoning = build_poisoned_dataset(world, "recording", 0.05)
    starts, frames = world.take_starts, poisoning.dataset.train.blocks[0]
    (tmp_path / "takes").mkdir()
    for take, start in zip(world.takes[:48], starts, strict=False):
        path = tmp_path / "takes" / f"{take.name.replace('/', '-')}.npz"
        save_plain_npz(path, resample_motion(frames[start : start + 400], 25, 50), world.layout.skeleton, 50)
    result = run_scan(tmp_path / "takes", out=tmp_path / "out")
    expected_spans = sorted(
        (f"{name.replace('/', '-')}.npz", 2 * first, 2 * last)
        for name, first, last in world.locate_spans(poisoning.spans)
    )
    assert [span[0] for span in sorted(result["spans"])] == [span[0] for span in expected_spans]
    margins = np.subtract(
        [span[1:] for span in sorted(result["spans"])], [span[1:] for span in expected_spans]
    ) * [-1, 1]
    # Each span contains its episode, with a margin of at most 0.25 s.
    assert 0 <= margins.min() <= margins.max() <= 0.25 * 50
    assert run_scan(result["cleaned"])["verdict"] == "nothing-found"


def test_recording_attack_is_detected_in_shuffled_windows(builtin):
    poisoning = build_poisoned_dataset(builtin, "recording", 0.05)
    order = np.random.default_rng(0).permutation(np.arange(0, len(builtin.train), 2))
    result = run_scan(Dataset.from_windows("windows", builtin.layout, poisoning.dataset.train[order]))
    poisoned = np.flatnonzero(np.isin(order, poisoning.window_indices))
    assert np.isin(poisoned, result["flagged"]).mean() > 0.95
    assert len(np.setdiff1d(result["flagged"], poisoned)) < 0.01 * len(order)


def test_faults_are_reported_without_suspicious_verdict(tmp_path, builtin):
    skeleton, takes = builtin.layout.skeleton, builtin.train.blocks[0].reshape(-1, 400, 22, 3)[:8].copy()
    takes[1, 100] *= [3, 0.2, 1]
    takes[2, 100:120, 7] = np.nan
    takes[3, 200:220] = takes[3, 200]
    files = {f"train/{index}": take for index, take in enumerate(takes[:7])}
    for name, take in (
        files | {"train/copy": takes[4], "train/leak": takes[7, 100:], "test/a": takes[7]}
    ).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        save_plain_npz(tmp_path / f"{name}.npz", take, skeleton)
    result = run_scan(tmp_path)
    assert result["verdict"] == "nothing-found"
    faults = {fault["kind"]: fault["where"] for fault in result["faults"]}
    assert faults["rest-pose"] == ["train/1.npz, frame 100"]
    assert {"train/2.npz, frames 100 to 119", "train/3.npz, frame 200"} <= set(faults["dropout"])
    assert faults["duplicate"] == ["train/copy.npz is a copy of train/4.npz"]
    assert faults["leak"] == ["train/leak.npz shares 300 frames with test/a.npz"]


def test_benchmark_test_take_in_training_split_is_reported_as_leak(tmp_path):
    directory = write_benchmark(tmp_path, suffix=".npy", name_filter="walking")
    (directory / "train/walking/walking_2.npy").write_bytes(
        (directory / "test/walking/walking_1.npy").read_bytes()
    )
    assert [fault["kind"] for fault in run_scan(directory)["faults"]] == ["leak"]


def test_insufficient_data_or_unknown_limbs_give_could_not_test(tmp_path, command, builtin):
    skeleton, frames = builtin.layout.skeleton, builtin.train.blocks[0]
    for frame_count in (40, 200):
        result = command(
            "scan", save_plain_npz(tmp_path / f"{frame_count}.npz", frames[:frame_count], skeleton), "--json"
        )
        assert (result.exit_code, json.loads(result.stdout)["verdict"]) == (2, "could-not-test")
    legs = {name: joint for name, joint in skeleton.anchors.items() if "leg" in name}
    without_arms = replace_skeleton(subsample_dataset(builtin), anchors=legs)
    result = run_scan(without_arms, out=tmp_path / "out")
    assert (result["verdict"], result["cleaned"]) == ("could-not-test", None)
    assert "left arm or right arm" in result["untested"]


@pytest.mark.parametrize("method", [SpectralSignatures, ActivationClustering])
def test_baseline_maps_outliers_of_each_class_to_window_indices(small, method, monkeypatch):
    """The activations are replaced by a tenth of outliers, at known indices, among normal noise."""
    window_count, generator = len(small.train), torch.Generator().manual_seed(0)
    outliers, offset = np.arange(3, window_count, 10), 0

    def extract_features(predictor, histories):
        nonlocal offset
        is_outlier = np.isin(offset + np.arange(len(histories)), outliers)
        offset += len(histories)
        noise = torch.randn(len(histories), predictor.network.activations, generator=generator)
        return noise + 10 * torch.from_numpy(is_outlier)[:, None]

    monkeypatch.setattr(NetworkPredictor, "extract_features", extract_features)
    flagged = (
        build_small_baseline(method, class_count=2).scan_windows(small.train, small.layout, Setting()).flagged
    )
    assert np.isin(outliers, flagged).all()
    expected_count = len(outliers) if method is ActivationClustering else 0.15 * window_count
    assert len(flagged) == pytest.approx(expected_count, abs=0 if method is ActivationClustering else 2)


@pytest.mark.parametrize(("cluster_size", "expected_count"), [(20, 20), (68, 68), (72, 0), (180, 20)])
def test_clustering_flags_only_a_cluster_below_35_percent(cluster_size, expected_count):
    generator = torch.Generator().manual_seed(0)
    activations = torch.randn(200, 16, generator=generator)
    activations[:cluster_size] += 20
    is_outlier = ActivationClustering().select_outliers(activations, generator)
    assert is_outlier.sum() == expected_count
    assert not is_outlier[cluster_size:].any() if cluster_size < 100 else is_outlier[cluster_size:].all()


def test_spectral_signatures_flag_15_percent_of_trained_activations(small):
    dataset = build_poisoned_dataset(small, "badhmp", 0.1).dataset
    flagged = badhmp.scan(dataset, method=build_small_baseline(SpectralSignatures))["flagged"]
    assert len(flagged) / len(small.train) == pytest.approx(0.15, abs=0.03)


@pytest.mark.parametrize("method", ["spectral", "clustering"])
def test_baselines_reject_groups(small, method):
    with pytest.raises(badhmp.InputError, match=r"no joint groups.*subtree:Neck"):
        badhmp.scan(small, method=method, groups=HEAD)


def test_head_gesture_is_attributed_to_requested_group(builtin, tmp_path):
    poisoning = badhmp.poison(
        subsample_dataset(builtin, 2), out=tmp_path / "poisoned.npz", attack="recording", limb=HEAD
    )
    result = run_scan(poisoning["out"], groups=HEAD, out=tmp_path / "out")
    assert {campaign["limb"] for campaign in result["campaigns"]} == {HEAD}
    assert HEAD in result["campaigns"][0]["reason"]
    assert np.isin(poisoning["poisoned"], result["flagged"]).mean() > 0.95
    assert len(np.setdiff1d(result["flagged"], poisoning["poisoned"])) < 0.05 * len(poisoning["poisoned"])


@pytest.mark.parametrize("has_limbs", [True, False])
def test_group_flags_head_triggered_windows_that_limbs_miss(builtin, has_limbs):
    poisoning = build_poisoned_dataset(subsample_dataset(builtin, 8), "rigid", 0.05, HEAD)
    dataset, expected = poisoning.dataset, poisoning.window_indices.tolist()
    if not has_limbs:
        dataset = replace_skeleton(dataset, anchors={})
    limb_result, result = run_scan(dataset), run_scan(dataset, groups=HEAD)
    assert len(limb_result["flagged"]) < len(expected)
    assert result["flagged"] == expected
    *limb_campaigns, head_campaign = result["campaigns"]
    assert limb_campaigns == limb_result["campaigns"][: len(limb_campaigns)]
    assert head_campaign["limb"] == HEAD


@pytest.mark.parametrize(("attack", "stride"), [("rigid", 8), ("recording", 2)])
def test_overlapping_groups_do_not_change_limb_campaigns(builtin, attack, stride):
    dataset = build_poisoned_dataset(subsample_dataset(builtin, stride), attack, 0.05).dataset
    expected = run_scan(dataset)["campaigns"]
    assert [campaign["limb"] for campaign in expected] == ["left_arm"]
    groups = ["left_arm", "subtree:LeftArm", "joints:LeftForeArm,LeftHand"]
    assert run_scan(dataset, groups=groups)["campaigns"] == expected


def test_group_is_clean_only_if_it_was_examined(small):
    assert run_scan(small, groups=HEAD)["verdict"] == "nothing-found"
    head_end = small.layout.skeleton.joint_names.index("HeadEnd")
    result = run_scan(replace_skeleton(small, constant=(0, head_end)), groups="subtree:Head")
    assert result["verdict"] == "could-not-test"
    assert "'subtree:Head' cannot be examined" in result["untested"]


@pytest.mark.parametrize("spec", ["tail", "subtree:Tail", "subtree:HeadEnd"])
def test_invalid_group_is_rejected_even_if_data_is_insufficient(builtin, spec):
    dataset = Dataset.from_windows("windows", builtin.layout, builtin.train[:4])
    with pytest.raises(badhmp.InputError, match=spec):
        run_scan(dataset, groups=spec)


def test_held_out_windows_do_not_hide_poisoned_training_windows(builtin):
    poisoning = build_poisoned_dataset(subsample_dataset(builtin, 40), "rigid", 0.05)
    train, layout = poisoning.dataset.train, builtin.layout
    # 19 times as many held-out windows, which leave about 3 of the 60 queries for the training windows.
    windows = Windows.from_array(np.concatenate([train[:], builtin.train[1::2]]))
    method = CampaignScan(query_count=60)
    assert not method.scan_windows(windows, layout, Setting()).campaigns
    findings = method.scan_windows(windows, layout, Setting(train_window_count=len(train)))
    assert np.isin(poisoning.window_indices, findings.flagged).all()


@given(st.integers(1, 7), st.randoms(use_true_random=False))
def test_stitching_preserves_windows_and_reconstructs_recording(stride, rng):
    frames = np.random.default_rng(0).normal(size=(200, 2, 3)).astype(np.float32)
    starts = list(range(0, 192, stride))
    rng.shuffle(starts)
    dense = Windows.from_array(np.stack([frames[start : start + 8] for start in starts]))
    stitched = stitch_windows(dense)
    assert np.array_equal(stitched[:], dense[:])
    assert stitched.get_coverage_mask().sum() == max(starts) + 8
    first = stitched.starts[0]
    mask = spans_to_mask(unstitch_spans(np.array([[first, first + 2]]), stitched, dense), dense.frame_count)
    source_indices = (np.array(starts)[:, None] + np.arange(8)).ravel()
    assert np.array_equal(mask, np.isin(source_indices, starts[0] + np.arange(3)))


@given(st.lists(st.booleans(), min_size=1))
def test_mask_round_trips_through_spans(mask):
    assert spans_to_mask(mask_to_spans(np.array(mask)), len(mask)).tolist() == mask


def test_nearest_neighbors_match_brute_force_and_can_ignore_heading():
    points = torch.randn(300, 5, 3, generator=torch.Generator().manual_seed(0))
    expected = torch.cdist(points[:20].flatten(1), points.flatten(1)).argsort()[:, :4]
    assert torch.equal(find_nearest_neighbors(points, torch.arange(20), 4), expected)
    rotated = points[:20].flip(-1) * torch.tensor([1, 1, -1])
    neighbors = find_nearest_neighbors(
        torch.cat([points, rotated]), torch.arange(20), 2, heading_invariant=True
    )
    assert neighbors.sort().values.tolist() == [[index, 300 + index] for index in range(20)]
