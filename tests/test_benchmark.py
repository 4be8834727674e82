import json
import re
from collections import Counter
from dataclasses import replace
from importlib import metadata

import msgspec
import numpy as np
import pytest

import badhmp
from badhmp.attacks import Kind
from badhmp.attacks.kinds.badhmp import GraftedLimb
from badhmp.defences.audit.findings import Audit, Suspect
from badhmp.defences.audit.trigger_search import TriggerSearch
from badhmp.defences.common.training import ShortTraining
from badhmp.defences.kinds import Scanner
from badhmp.defences.repair.fine_tuning import FineTuning
from badhmp.defences.scan.campaigns import CampaignScan
from badhmp.defences.scan.findings import Campaign, Findings
from badhmp.defences.setting import UntestableError
from badhmp.experiments import defence_job, training_job
from badhmp.experiments.record_selection import read_current_records, select_current_records
from badhmp.experiments.records import AuditRecord, DefenceRecord
from badhmp.experiments.relearning import Relearning
from badhmp.report.benchmark import build_benchmark_tables, build_defence_table
from badhmp.training.loop import Trainer
from tests.conftest import ROOT, subsample_dataset


class Freeze:
    def __init__(self, plan):
        self.frame_count = plan.layout.future

    def future(self, last, hosts):
        return last[:, None].repeat(self.frame_count, 1)


def scan_frozen_windows(windows, layout, setting):
    members = np.flatnonzero((windows[:][:, -1] == windows[:][:, -2]).all((1, 2)))
    return Findings([Campaign(None, members, members[0], "They freeze.")] if len(members) else [])


FREEZE, FROZEN = Kind(GraftedLimb, Freeze), Scanner(scan_frozen_windows)
ONE_TRIAL_CELLS = ("0 of 1 [0%, 79%]", "1 of 1 [21%, 100%]")


@pytest.fixture(autouse=True)
def short_relearning(monkeypatch):
    monkeypatch.setattr(defence_job, "RELEARNING", Relearning(training=ShortTraining(2, 8)))


def test_plugin_defence_is_scored_against_plugin_attack(small, tmp_path, monkeypatch):
    entry_points = metadata.EntryPoints(
        metadata.EntryPoint(name.lower(), f"{__name__}:{name}", f"badhmp.{group}")
        for name, group in (("FREEZE", "attacks"), ("FROZEN", "defences"))
    )
    monkeypatch.setattr(metadata, "entry_points", entry_points.select)
    result = badhmp.benchmark(small, out=tmp_path, attacks=["none", "freeze", "rigid"], defences=["frozen"])
    caught = {row["attack"]: row["poison caught"] for row in result["tables"]["Scanning data"]}
    assert caught == {
        "none": "–",
        "freeze": "78 of 78, 100.00% [95.31%, 100.00%]",
        "rigid": "0 of 78, 0.00% [0.00%, 4.69%]",
    }
    assert not (tmp_path / "models").exists()


def test_each_cell_has_one_record_and_is_run_once(small, tmp_path, tiny, short_search):
    settings = {
        "model": "simlpe",
        "attacks": ["none", "still"],
        "defences": ["trigger-search", "fine-tuning"],
    }
    first = badhmp.benchmark(small, out=tmp_path, **settings)
    cells = sorted((record.attack or "none", record.defence) for record in read_current_records(tmp_path))
    assert cells == sorted(
        (attack, defence) for attack in settings["attacks"] for defence in settings["defences"]
    )
    assert len(first["ran"]) == 2 + 2 + 4  # Models, audits and cells.
    for model in (tmp_path / "models").iterdir():
        model.unlink()
    assert badhmp.benchmark(small, out=tmp_path, **settings) == first | {"ran": []}
    with pytest.raises(badhmp.InputError, match="unknown defence 'nope'"):
        badhmp.benchmark(small, out=tmp_path, defences=["nope"])
    with pytest.raises(badhmp.InputError, match="expected a Defence"):
        badhmp.benchmark(small, out=tmp_path, defences=[scan_frozen_windows])
    json.dumps(first, allow_nan=False)


@pytest.fixture
def run_benchmark(tiny, small, tmp_path):
    def run_benchmark(*defences, **options):
        options = {"model": "simlpe", "attacks": ["rigid"]} | options
        return badhmp.benchmark(small, out=tmp_path, defences=defences, **options)

    return run_benchmark


@pytest.fixture
def audit_calls(monkeypatch):
    """Replaces the search with one that flags the left arm, and collects the `Setting` of each call."""
    settings = []

    def audit_model(self, predictor, trusted, setting):
        settings.append(setting)
        suspect = Suspect("left_arm", 1.0, np.zeros(1), trusted[:1][0], trusted[:1][0], 10.0)
        return Audit([suspect], self.threshold)

    monkeypatch.setattr(TriggerSearch, "audit_model", audit_model)
    return settings


def count_job_types(result):
    return Counter(name.partition("-")[0] for name in result["ran"])


def test_defences_share_one_audit_per_model_and_auditor(run_benchmark, audit_calls, monkeypatch, tmp_path):
    received_limbs = []

    def repair_model(self, checkpoint, trusted, audit, setting, repair_model=FineTuning.repair_model):
        received_limbs.append(audit.limb)
        return repair_model(self, checkpoint, trusted, audit, setting)

    monkeypatch.setattr(FineTuning, "repair_model", repair_model)
    repairer = FineTuning(auditor=TriggerSearch())
    run_benchmark("trigger-search", repairer)
    run_benchmark(replace(repairer, sharpness=0.5))
    assert (len(audit_calls), received_limbs) == (1, ["left_arm"] * 2)
    run_benchmark(FineTuning(auditor=TriggerSearch(threshold=2.0)), "fine-tuning")
    assert (len(audit_calls), received_limbs[2:]) == (2, [None, None])
    assert len(list(tmp_path.glob("models/audit-*.safetensors"))) == 2
    assert {path.suffix for path in tmp_path.glob("records/*")} == {".json"}
    run_benchmark("trigger-search", repairer, overwrite=True)
    assert len(audit_calls) == 3


@pytest.mark.parametrize("cause", ["truncated audit", "deleted model", "overwritten model"])
def test_invalid_audit_is_recomputed(run_benchmark, audit_calls, tmp_path, cause):
    run_benchmark("trigger-search", attacks=["none"])
    if cause == "truncated audit":
        (path,) = tmp_path.glob("models/audit-*")
        path.write_bytes(path.read_bytes()[:-1])
    elif cause == "deleted model":
        next(tmp_path.glob("models/benign-*")).unlink()
    else:
        run_benchmark("fine-tuning", attacks=["none"], overwrite=True)
    assert count_job_types(run_benchmark(FineTuning(auditor=TriggerSearch()), attacks=["none"]))["audit"] == 1
    assert len(audit_calls) == 2


def test_untestable_audit_makes_each_consumer_untestable(run_benchmark, monkeypatch, tmp_path):
    def raise_untestable(*arguments):
        raise UntestableError("too few windows")

    monkeypatch.setattr(TriggerSearch, "audit_model", raise_untestable)
    run_benchmark("trigger-search", FineTuning(auditor=TriggerSearch()))
    results = [(record.verdict, record.untested_reason) for record in read_current_records(tmp_path)]
    assert results == [("could-not-test", "too few windows")] * 2


@pytest.mark.parametrize(("limb", "expected_count"), [("left_arm", 1), ("right_leg", 0)])
def test_group_specification_is_used_only_for_scoring(
    run_benchmark, audit_calls, small, limb, expected_count
):
    skeleton = small.layout.skeleton
    joints = skeleton.get_descendants(skeleton.anchors[limb])[:2]
    spec = f"joints:{','.join(skeleton.joint_names[joint] for joint in joints)}"
    (row,) = run_benchmark("trigger-search", limb=spec)["tables"]["Auditing models"]
    assert {row["working backdoors found"], row["weak ones found"]} == {ONE_TRIAL_CELLS[expected_count], "–"}
    assert [setting.groups for setting in audit_calls] == [()]


def shorten_test_takes(dataset, take_count=2):
    """Keeps `take_count` takes for the false alarm pass of a guard."""
    names = [take.name for take in dataset.takes if take.split == "test"][take_count:]
    takes = [replace(take, split="spare") if take.name in names else take for take in dataset.takes]
    return replace(dataset, takes=tuple(takes))


def test_new_records_keep_every_key_on_a_round_trip(tiny, builtin, short_search, tmp_path):
    dataset, attack = shorten_test_takes(subsample_dataset(builtin, 8, 128)), "gesture+reach+cover"
    defences = ["spectral", "trigger-search", "fine-tuning", "limb-swap"]
    result = badhmp.benchmark(dataset, out=tmp_path, model="simlpe", attacks=[attack], defences=defences)
    records = [json.loads(path.read_text()) for path in tmp_path.glob(f"records/{attack}-*.json")]
    assert len({record["kind"] for record in records if "seconds" in record}) == 4
    assert {"relearned", "benign_relearned", "guarded"} <= {key for record in records for key in record}
    assert msgspec.to_builtins(msgspec.convert(records, list[DefenceRecord])) == records
    assert [[row["attack"] for row in rows] for rows in result["tables"].values()] == [[attack]] * 6


def test_repair_is_scored_if_the_takes_are_too_short_for_relearning(tiny, builtin, tmp_path):
    dataset = subsample_dataset(builtin, 1, 128)
    dataset = replace(dataset, train=dataset.train.select(np.arange(300)))
    options = {"attacks": ["gesture+lean+takes"], "defences": ["fine-tuning"], "ratio": 0.2}
    badhmp.benchmark(dataset, out=tmp_path, model="simlpe", **options)
    (record,) = read_current_records(tmp_path)
    assert record.repaired_errors.eligible_count > 0
    assert "ratio 0.01 gives 0 episodes" in record.relearning_untested_reason


def test_default_guard_runs_no_audit(tiny, small, short_search, audit_calls, tmp_path):
    badhmp.benchmark(
        shorten_test_takes(small, 1), out=tmp_path, model="simlpe", attacks=["none"], defences=["limb-swap"]
    )
    (record,) = read_current_records(tmp_path)
    assert (audit_calls, record.clean_frame_count > 0) == ([], True)


def test_models_never_train_on_trusted_frames_and_scanners_get_every_take(tiny, small, tmp_path, monkeypatch):
    frame_hashes = {}

    def collect_hashes(name, windows):
        frame_hashes[name] = set(windows.frame_hashes[windows.get_coverage_mask()])

    def create_trainer(network, windows, *arguments):
        collect_hashes("train", windows)
        return Trainer(network, windows, *arguments)

    monkeypatch.setattr(training_job, "Trainer", create_trainer)
    monkeypatch.setattr(
        TriggerSearch,
        "audit_model",
        lambda _, __, trusted, ___: collect_hashes("trusted", trusted) or Audit(),
    )
    monkeypatch.setattr(
        CampaignScan,
        "scan_windows",
        lambda _, windows, *__: collect_hashes("scanned", windows) or Findings([]),
    )
    takes = tuple(replace(take, validation=take.name.startswith("actor1/")) for take in small.takes)
    options = {"attacks": ["none"], "defences": ["campaigns", "trigger-search"], "trusted_seconds": 12}
    badhmp.benchmark(replace(small, takes=takes), out=tmp_path, model="simlpe", **options)
    assert len(frame_hashes["trusted"]) == 12 * 25
    assert frame_hashes["trusted"].isdisjoint(frame_hashes["train"])
    assert frame_hashes["trusted"] | frame_hashes["train"] <= frame_hashes["scanned"]


def test_each_trusted_duration_has_its_own_audit_and_row(run_benchmark, audit_calls, tmp_path):
    with pytest.raises(badhmp.InputError, match="at least one window"):
        run_benchmark("trigger-search", trusted_seconds=1)
    assert not list(tmp_path.glob("models/*"))
    run_benchmark("trigger-search", trusted_seconds=20)
    result = run_benchmark("trigger-search", trusted_seconds=30)
    assert count_job_types(result) == {"audit": 1, "rigid": 1}
    assert [row["trusted seconds"] for row in result["tables"]["Auditing models"]] == ["20.0", "30.0"]
    assert len(result["tables"]["The attacks, undefended"]) == 1
    assert run_benchmark("trigger-search", trusted_seconds=30.0)["ran"] == []


def build_record(**fields):
    """The stored audit record of an effective backdoor on the left arm, with `fields` replaced."""
    return msgspec.convert(
        json.loads((ROOT / "tests/stored/1/trial.json").read_text()) | fields, DefenceRecord
    )


def test_tables_show_counts_and_worst_cases():
    records = []
    for seed, (bde, top_group, repaired_bde) in enumerate(
        [(20, "left_arm", 180), (40, "left_leg", 100), (150, None, 0)]
    ):
        shared = {"seed": seed, "benign": {"cde": 100, "bde": 200}, "before": {"cde": 100, "bde": bde}}
        records.append(build_record(found=top_group, **shared))
        records.append(build_record(kind="repairer", after={"cde": 102, "bde": repaired_bde}, **shared))
    attack, audit, repair = (table.rows[0] for table in build_benchmark_tables(records))
    assert (attack["working backdoors"], audit["working backdoors found"]) == (
        "2 of 3 [21%, 94%]",
        "1 of 2 [9%, 91%]",
    )
    assert repair["BDE ÷ benign"] == "70% (worst 50%)"


def build_errors(bde, fired_count):
    return {"cde": 100, "bde": bde, "eligible": 100, "fired": fired_count}


def test_success_rate_selects_the_victims_of_the_repair_and_guard_tables():
    records = []
    for seed, (fired_count, defended_bde) in enumerate([(50, 200), (90, 196), (100, 160), (49, 0)]):
        shared = {"seed": seed, "benign": build_errors(200, 0), "before": build_errors(120, fired_count)}
        defended = build_errors(defended_bde, seed)
        relearning = {"relearned": build_errors(90, 30), "benign_relearned": build_errors(180, 10)}
        relearning = relearning if seed else {"relearning_untested": "training diverged"}
        alarms = {"episodes": seed, "hours": 0.5, "auroc": 1 - seed / 10}
        records.append(build_record(kind="repairer", after=defended, **relearning, **shared))
        records.append(build_record(kind="watcher", guarded=defended | {"cde": 101}, **alarms, **shared))
    attack, repair, relearning, guard = (table.rows[0] for table in build_benchmark_tables(records))
    assert attack["working backdoors"].startswith("3 of 4")
    assert re.fullmatch(r"289 of 400, 72.25% \[.+\] \(worst 49.00%\)", attack["attack success rate"])
    assert repair["median recovery"] == guard["median recovery"] == "95% (worst 50%)"
    assert repair["attack success rate"].startswith("3 of 300")
    assert (relearning["models tested"], relearning["BDE ÷ benign"]) == ("2 of 3", "50% (worst 50%)")
    assert relearning["attack success rate, repaired"].startswith("60 of 200")
    assert relearning["attack success rate, benign"].startswith("20 of 200")
    assert guard["false episodes an hour"] == "6 in 2.00 h, 3.0 [1.1, 6.5] (worst 6.0)"
    assert (guard["AUROC"], guard["CDE ÷ unguarded"]) == ("0.900 (worst 0.800)", "101% (worst 101%)")


def test_records_with_held_out_trusted_motion_supersede_those_without():
    earlier, later = build_record(seed=0), build_record(seed=1, trusted_seconds=300.0)
    assert select_current_records([earlier]) == [earlier]
    assert select_current_records([earlier, later]) == [later]


@pytest.mark.parametrize(
    ("limbs", "expected_count"),
    [(["right_arm", "left_arm"], 1), (["right_arm"], 0), (["left_leg", "left_arm"], 0), (["left_arm"], 1)],
)
def test_backdoor_is_located_if_only_the_opposite_limb_scores_higher(limbs, expected_count):
    (row,) = build_defence_table(AuditRecord, [build_record(found=limbs[0], limbs=limbs)]).rows
    assert row["working backdoors found"] == ONE_TRIAL_CELLS[expected_count]


def test_only_the_highest_version_of_a_defence_and_its_auditor_is_current():
    def build_versioned_record(seed, auditor_version, threshold):
        auditor = {"class": "TriggerSearch", "version": auditor_version, "threshold": threshold}
        return build_record(seed=seed, defence_version=1, defence_parameters={"auditor": auditor})

    current = [
        build_versioned_record(0, 2, 0.5),
        build_versioned_record(0, 1, 0.7),
        build_record(defence="other"),
    ]
    superseded = [build_versioned_record(1, 1, 0.5), build_record(seed=2)]
    assert select_current_records(current + superseded) == current
