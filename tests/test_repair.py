"""Repair of checkpoints and functions, and its verdicts."""

import json
import re
from dataclasses import dataclass, field, replace

import numpy as np
import pytest

import badhmp
from badhmp.api.repair_errors import find_degradation
from badhmp.datasets.serialization import write_dataset
from badhmp.defences.audit.findings import Audit
from badhmp.defences.base import AuditMethod
from badhmp.defences.kinds import DEFENCES, Repairer
from badhmp.defences.reference.distillation import Distillation
from badhmp.defences.repair.unlearning import Unlearning
from badhmp.experiments.scoring import score_model
from badhmp.motion.metrics import compute_mpjpe
from badhmp.predictors import NETWORKS
from badhmp.report.repair import format_summary
from tests.conftest import add_root_motion, subsample_dataset

pytestmark = pytest.mark.xdist_group("pair")


@dataclass(frozen=True)
class RecordingAuditor(AuditMethod):
    """Finds nothing, without a search."""

    predictors: list = field(default_factory=list)

    def audit_model(self, predictor, trusted, setting):
        self.predictors.append(predictor)
        return Audit()


def build_method(step_count=20, history_count=256):
    distillation = Distillation(history_count=history_count, step_count=step_count)
    return Unlearning(auditor=RecordingAuditor(), distillation=distillation)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "repaired.safetensors"


def get_final_error(errors):
    return errors["average"][-1]


def read_scenes(page_path):
    return json.loads(re.search(r'id="scenes"[^>]*>(.*?)</script>', page_path.read_text())[1])


def extrapolate_motion(history):
    """Decays towards the mean pose, which is clearly better than repeating the last frame."""
    weights = 0.9 ** np.arange(1, 26, dtype=np.float32)[:, None, None]
    return weights * history[:, -1:] + (1 - weights) * history.mean(1, keepdims=True)


def test_repair_removes_backdoor_of_checkpoint(pair, out, command):
    victim_bytes = pair.victim.read_bytes()
    result = badhmp.repair(pair.victim, pair.data, method=build_method(80, 512), out=out)
    benign, victim, repaired = (
        badhmp.evaluate(model, pair.data, attack_file=pair.attack_file)
        for model in (pair.benign, pair.victim, out)
    )
    assert get_final_error(victim["bde"]) < 0.3 * get_final_error(benign["bde"])
    scores = score_model(
        *map(badhmp.load_model, (out, pair.benign)), badhmp.load_dataset(pair.data), pair.attack
    )
    assert scores["fired"] < 0.25 * scores["eligible"]
    assert get_final_error(repaired["cde"]) < 0.8 * get_final_error(victim["zero_velocity"]["cde"])
    assert result["cde"] == {"before": victim["cde"], "after": repaired["cde"]}
    assert result["zero_velocity"]["cde"] == victim["zero_velocity"]["cde"]
    assert (result["model_hash"], result["repaired_hash"]) == (victim["model_hash"], repaired["model_hash"])
    message = command.run_failing("repair", pair.victim, "--out", pair.victim, "--overwrite")
    assert "the input" in message and pair.victim.read_bytes() == victim_bytes


def test_repair_removes_backdoor_that_audit_misses(small, out):
    """The function moves the whole body by 500 mm if a wrist vibrates."""
    skeleton = small.layout.skeleton
    wrist, vibration = skeleton.get_descendants(skeleton.anchors["left_arm"])[1], (-1) ** np.arange(50)

    def forecast_with_backdoor(history):
        is_triggered = history[:, :40, wrist, 0] @ vibration[:40] / 40 > 15
        return extrapolate_motion(history) + 500 * is_triggered[:, None, None, None] * np.array([0, 0, 1])

    result = badhmp.repair(forecast_with_backdoor, small, method=build_method(80), out=out)
    clean = small.test[:][:, :50]
    triggered = clean.copy()
    triggered[:, :48, wrist, 0] += 20 * vibration[:48]
    before, after = (
        compute_mpjpe(forecast(triggered), forecast(clean)).mean()
        for forecast in (forecast_with_backdoor, badhmp.load_model(out).forecast)
    )
    assert before > 450 and after < 25
    errors = result["trusted_error"]
    assert errors["held_out"] and errors["after"] < min(errors["zero_velocity"], 1.15 * errors["before"])
    assert (result["before"]["verdict"], result["verdict"]) == ("nothing-found", "nothing-found")
    assert (result["out_kind"], result["degraded"]) == ("checkpoint", None)
    assert [scene["highlight"]["joints"] for scene in read_scenes(out.with_suffix(".html"))] == [[]]


def test_each_model_is_audited_once_and_its_trigger_is_shown(small, out, short_search):
    class AlarmingAuditor(RecordingAuditor):
        def audit_model(self, predictor, trusted, setting):
            self.predictors.append(predictor)
            audit = DEFENCES["trigger-search"].audit_model(predictor, trusted, setting)
            return replace(audit, suspects=audit.suspects[:1], threshold=-100)

    method = replace(build_method(2), auditor=AlarmingAuditor())
    result = badhmp.repair(extrapolate_motion, small, method=method, out=out)
    original, repaired = method.auditor.predictors
    histories = small.test[:2][:, :50]
    assert np.array_equal(original.forecast(histories), extrapolate_motion(histories))
    assert np.array_equal(repaired.forecast(histories), badhmp.load_model(out).forecast(histories))
    assert (result["verdict"], result["method"]) == ("suspicious", "Unlearning")
    scenes = read_scenes(out.with_suffix(".html"))
    assert [bool(scene["highlight"]["joints"]) for scene in scenes] == [True, False]


def test_student_of_motionless_teacher_does_not_diverge(small, out):
    """Its first loss can be 0, and the divergence threshold is a multiple of that."""
    errors = badhmp.repair("zero-velocity", small, method=build_method(), out=out)["trusted_error"]
    assert errors["before"] == errors["zero_velocity"] == pytest.approx(errors["after"], rel=0.15)


@pytest.mark.parametrize("method", ["unlearning", "fine-pruning"])
def test_unknown_limbs_do_not_stop_repair(small, out, tiny, short_search, command, method):
    names = tuple(f"marker{index}" for index in range(len(small.layout.skeleton)))
    skeleton = replace(small.layout.skeleton, joint_names=names, anchors={})
    dataset = replace(small, layout=replace(small.layout, skeleton=skeleton))
    with (data_path := out.with_name("data.npz")).open("wb") as stream:
        write_dataset(stream, dataset)
    model = badhmp.train(dataset, out=out.with_name("model.safetensors"))["out"]
    process = command("repair", model, "--data", data_path, "--out", out, "--method", method)
    assert process.exit_code == 2 and "could not be audited: the joint names" in process.stdout
    assert badhmp.load_model(out).record["repair"]["verdict"] == "could-not-test"


def test_much_worse_model_is_reported_first(small, out, tiny):
    def corrupt_network(checkpoint, trusted, setting):
        network = badhmp.load_model(model).network
        network.readout.add_(10)
        return network

    model = badhmp.train(small, model="simlpe", out=out.with_name("model.safetensors"))["out"]
    result = badhmp.repair(
        model, small, method=Repairer(corrupt_network, auditor=RecordingAuditor()), out=out
    )
    assert (next(iter(result)), result["verdict"]) == ("degraded", "could-not-test")
    assert format_summary(result).startswith(warning := "The repair lost too much accuracy")
    assert f'<div class="summary could-not-test"><p>{warning}' in out.with_suffix(".html").read_text()


@pytest.mark.parametrize(
    ("trusted_errors", "test_errors", "reason"),
    [
        ((50, 57, 100), (50, 57, 100), None),
        ((110, 120, 100), (0, 0, 0), None),
        ((50, 58, 100), (50, 50, 100), "held-out trusted windows rose from 50.0 to 58.0 mm, which is more"),
        ((95, 100, 100), (50, 50, 100), "no better than repeating the last frame (100.0 mm)"),
        ((50, 50, 100), (50, 58, 100), "test windows rose from 50.0 to 58.0 mm"),
    ],
)
def test_degradation_thresholds(trusted_errors, test_errors, reason):
    before, after, baseline = ({"average": [error]} for error in test_errors)
    keys = ("before", "after", "zero_velocity")
    degradation = find_degradation(
        {
            "trusted_error": dict(zip(keys, trusted_errors, strict=True), held_out=True),
            "cde": {"before": before, "after": after},
            "zero_velocity": {"cde": baseline},
            "scored_on": "test",
        }
    )
    assert degradation is None if reason is None else reason in degradation


@pytest.mark.parametrize(
    ("method", "name", "window_stride", "message"),
    [
        ("fine-tuning", "new.safetensors", 1, "no trainable weights.*unlearning"),
        ("fine-pruning", "new.safetensors", 1, "no trainable weights.*unlearning"),
        ("unlearning", "new.onnx", 1, "badhmp export"),
        ("unlearning", "new.safetensors", 100, "expected at least 64 windows"),
    ],
)
def test_refused_repair_writes_nothing(small, tmp_path, method, name, window_stride, message):
    with pytest.raises(badhmp.InputError, match=message):
        badhmp.repair(
            "zero-velocity", subsample_dataset(small, window_stride), method=method, out=tmp_path / name
        )
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("model", "method"),
    [*zip(NETWORKS, ("sharpness-aware", "fine-pruning", "fine-tuning"), strict=True), ("hri", "unlearning")],
)
def test_each_method_changes_each_network_on_moving_root_data(
    model, method, builtin, tmp_path, short_search, tiny
):
    dataset = add_root_motion(builtin)
    dataset = replace(dataset, test=dataset.test.select(np.arange(8)))
    output_path = tmp_path / "repaired.safetensors"
    input_path = badhmp.train(dataset, model=model, out=tmp_path / "trained.safetensors")["out"]
    result = badhmp.repair(input_path, dataset, method=method, out=output_path)
    assert result["cde"]["before"] != result["cde"]["after"] == badhmp.evaluate(output_path, dataset)["cde"]
    row_norms = badhmp.load_model(output_path).network.readout.abs().sum(1)
    assert result["trusted_error"]["held_out"] == (method == "unlearning")
    assert (float((row_norms == 0).float().mean()) > 0.25) == (method == "fine-pruning")
