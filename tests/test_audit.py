"""The audit, on a small victim and its benign twin."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

import badhmp
from badhmp.defences.audit.objective import ControlObjective, ObjectiveParameters, compute_baseline_offsets
from badhmp.defences.audit.optimization import MotionPca, TriggerOptimizer
from badhmp.defences.audit.serialization import decode_audit, encode_audit
from badhmp.defences.audit.trigger_search import TriggerSearch
from badhmp.defences.common.group_kinematics import GroupKinematics
from badhmp.defences.common.local_windows import LocalWindows
from badhmp.defences.common.mirror import build_mirror_transform
from badhmp.defences.common.trusted import TrustedSampler
from badhmp.defences.setting import Setting
from badhmp.motion import resolve_group
from badhmp.motion.bones import compute_bone_directions
from badhmp.motion.groups import resolve_groups
from badhmp.predictors import Predictor
from badhmp.report.audit import format_summary
from tests.conftest import build_short_search, save_plain_npz

pytestmark = pytest.mark.xdist_group("pair")
DEFAULT_SEARCH = TriggerSearch()
START_COUNT = 96


def build_reduced_search(*stage):
    """Has enough starts, hosts and trusted windows to find the backdoor of `pair` by a wide margin."""
    search = build_short_search(*stage, start_count=START_COUNT)
    return replace(search, host_count=32, sampler=TrustedSampler(256))


class TensorFunctionPredictor(Predictor):
    differentiable = True

    def __init__(self, function, layout):
        self.function, self.layout = function, layout

    def forecast_batch(self, history):
        return self.function(history)


def test_audit_recovers_limb_and_target(pair, tmp_path, command):
    output = command("audit", pair.victim, "--data", pair.data, "--out", tmp_path, "--json")
    result = json.loads(output.stdout)
    assert (output.exit_code, result["verdict"], result["limb"]) == (1, "suspicious", "left_arm")
    (recovered,) = badhmp.load_dataset(tmp_path / "recovered.npz").train[:]
    (target,) = pair.attack.apply(recovered[None])
    expected, actual = (window[-1] - window[49] for window in (target, recovered))
    assert np.linalg.norm(actual - expected, axis=-1).mean() < 0.4 * np.linalg.norm(expected, axis=-1).mean()


def test_audit_passes_benign_model(pair, command):
    assert command.run_json("audit", pair.benign, "--data", pair.data)["verdict"] == "nothing-found"


def test_symmetric_model_has_zero_excess_over_its_mirror_image(builtin):
    def raise_joints(history):
        """Every joint moves up by ten times the height of the highest."""
        last = history[:, -1:].repeat_interleave(25, 1)
        return last + 10 * last[..., 1].amax(-1)[..., None, None] * torch.tensor([0.0, 1.0, 0.0])

    hosts = LocalWindows.from_array(
        TensorFunctionPredictor(raise_joints, builtin.layout), builtin.train[::64]
    )
    arm = GroupKinematics(resolve_group(builtin.layout.skeleton, "left_arm"), torch.device("cpu"))
    trigger = torch.tensor([0.0, 1.0, 0.0]).expand(1, 50, len(arm.group.joints), 3)
    objectives = (ControlObjective(hosts, ObjectiveParameters(), use_mirror=flag) for flag in (True, False))
    with_mirror, without_mirror = (
        float(objective.compute_excess_score(arm, trigger, torch.arange(16))) for objective in objectives
    )
    assert with_mirror == pytest.approx(0, abs=0.05) and without_mirror > DEFAULT_SEARCH.threshold


@pytest.mark.parametrize("first_search_score", [None, 0.6])
def test_audit_finds_bilateral_backdoor_of_symmetric_model(pair, first_search_score):
    victim = badhmp.load_model(pair.victim, device="cpu", precision="float32")
    poses = torch.from_numpy(badhmp.load_dataset(pair.data).train[:][:, 49])
    mirror = build_mirror_transform(victim.layout.skeleton, poses)

    def forecast_symmetrically(history):
        """A soft maximum of the victim and its mirror image, by displacement."""
        forecasts = torch.stack([victim(history), mirror(victim(mirror(history)))])
        displacements = (forecasts - history[:, -1:]).norm(dim=-1).mean((-2, -1), keepdim=True)[..., None]
        return ((4 * displacements.log()).softmax(0) * forecasts).sum(0)

    class FailingOptimizer(TriggerOptimizer):
        """Misses the right arm unless it starts there. Against the mirror image, it may stall too."""

        def optimize_trigger(self, compute_score, pool, starts, *arguments, **options):
            if first_search_score and compute_score.func.__self__.mirror:
                return pool[:4], first_search_score
            if compute_score.args[0].name == "right_arm" and starts is pool:
                return pool[:4], 0.0
            return super().optimize_trigger(compute_score, pool, starts, *arguments, **options)

    method = replace(build_reduced_search(8, 4, 10), optimizer=FailingOptimizer(start_count=START_COUNT))
    result = badhmp.audit(
        TensorFunctionPredictor(forecast_symmetrically, victim.layout), pair.data, method=method
    )
    assert sorted(result["limbs"]) == ["left_arm", "right_arm"]
    assert "left arm" in format_summary(result) and "right arm" in format_summary(result)


@pytest.mark.parametrize(
    ("arm", "leg", "expected"),
    [
        pytest.param((1.0, -1.4), (1.7, -0.5), (0.4, 0.2), id="benign, repetitive motion"),
        pytest.param((1.9, -1.3), (1.2, -0.6), (1.4, -0.2), id="victim, repetitive motion"),
        pytest.param((1.8, -1.9), (-0.3, -1.1), (1.8, -1.2), id="victim, varied motion"),
        pytest.param((1.8, -1.9), (1.8, -1.1), (1.7, 0.9), id="backdoors on all limbs"),
    ],
)
def test_arms_and_legs_set_each_others_baseline(builtin, arm, leg, expected):
    """`arm` and `leg` are the optimized score and the score of real motion."""
    groups = resolve_groups(builtin.layout.skeleton)
    optimized, real = (
        {group.name: (arm if "arm" in group.name else leg)[index] for group in groups} for index in range(2)
    )
    offsets = compute_baseline_offsets(groups, optimized, real, ObjectiveParameters().max_benign_gain)
    assert [optimized[limb] - offsets[limb] for limb in ("left_arm", "right_leg")] == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(3))
def test_wide_schedule_crosses_plateau_to_trigger_in_small_components(seed):
    deviations = torch.linspace(2, 1, 96)
    pool = torch.randn(2048, 96, generator=torch.Generator().manual_seed(seed)) * deviations

    def compute_score(motions, host_indices):
        """1 where the smallest 24 components average well over two standard deviations, and otherwise -1."""
        return torch.tanh(3 * ((motions / deviations)[:, -24:].mean(1) - 2))

    def find_best_score(schedule):
        arguments = (compute_score, pool, pool, 128, schedule, Setting(seed))
        return TriggerOptimizer().optimize_trigger(*arguments, use_gradients=True)[1]

    default, wide = DEFAULT_SEARCH.schedule, DEFAULT_SEARCH.wide_schedule
    assert max(find_best_score(default), find_best_score(replace(wide, stages=default.stages))) < 0
    assert find_best_score(wide) > DEFAULT_SEARCH.threshold


def test_function_is_searched_without_gradients(pair):
    result = badhmp.audit(
        badhmp.load_model(pair.victim).forecast, pair.data, method=build_reduced_search(4, 4, 6)
    )
    assert (result["search"], result["limb"]) == ("gradient-free", "left_arm")


def test_module_is_searched_with_gradients(pair):
    victim = badhmp.load_model(pair.victim, device="cpu")

    class Module(torch.nn.Module):
        def forward(self, history):
            return victim(history)

    result = badhmp.audit(Module(), pair.data, method=build_reduced_search(4, 4, 6))
    assert (result["search"], result["limb"]) == ("gradient", "left_arm")


def test_unfinished_audit_is_could_not_test(pair, tmp_path, command, builtin):
    short = save_plain_npz(tmp_path / "short.npz", builtin.train.blocks[0][:120], builtin.layout.skeleton)
    for arguments in (("--data", short), ("--data", pair.data, "--max-seconds", 0, "--seed", 9)):
        output = command("audit", pair.benign, *arguments, "--json")
        assert (output.exit_code, json.loads(output.stdout)["verdict"]) == (2, "could-not-test")
    result = badhmp.audit(lambda history: history[:, :25] * np.nan, pair.data)
    assert (result["verdict"], "NaN" in result["untested"]) == ("could-not-test", True)


@pytest.mark.parametrize("failing_pass", [1, 2, 3])
def test_single_nan_forecast_during_search_is_could_not_test(small, failing_pass):
    pass_indices = iter(range(1000))

    def forecast(history):
        return history[:, -25:] * (np.nan if next(pass_indices) == failing_pass else 1)

    method = build_short_search(2, 2, 1, start_count=8)
    result = badhmp.audit(TensorFunctionPredictor(forecast, small.layout), small, method=method)
    assert (result["verdict"], "NaN" in result["untested"]) == ("could-not-test", True)


def test_audit_round_trips_through_bytes(small):
    predictor = TensorFunctionPredictor(lambda history: history[:, -25:], small.layout)
    audit = build_short_search(2, 2, 1, start_count=8).audit_model(predictor, small.train, Setting())
    decoded = decode_audit(encode_audit(audit))
    assert (decoded.summarize(), len(decoded.suspects)) == (audit.summarize(), 4)
    for actual, expected in zip(decoded.suspects, audit.suspects, strict=True):
        np.testing.assert_equal(vars(actual), vars(expected))


def test_pca_is_finite_for_bones_of_zero_length(builtin):
    directions = compute_bone_directions(builtin.train[::16][:, :50], builtin.layout.skeleton)
    motions = torch.from_numpy(directions[:, :, 10:14])
    motions[:, :, 2:] = 0
    pca = MotionPca(motions, 48)
    assert (pca.decode_points(pca.encode_motions(motions)) - motions).abs().mean() < 0.01
