import csv
import json
from dataclasses import replace

import msgspec
import pytest

import badhmp
from badhmp.experiments import executor, paper
from badhmp.experiments.paper import PaperModelKey
from badhmp.experiments.records import TrainingRecord
from badhmp.experiments.scheduled_job import ScheduledJob
from badhmp.report.claims import evaluate_claims
from badhmp.report.record_index import RecordIndex
from tests.conftest import ROOT

pytestmark = pytest.mark.usefixtures("skip_figure_rendering")


def read_metrics(directory):
    with (directory / "tables.csv").open(newline="") as stream:
        return [row for row in csv.DictReader(stream) if row["source"].startswith("ours")]


def test_every_table_is_filled_from_jobs_trained_once(tiny, synthetic_benchmarks, tmp_path):
    result = badhmp.reproduce(out=tmp_path, **synthetic_benchmarks)
    # Four pairs, and for two of them four more ratios and a fine-tuning.
    assert len(set(result["trained"])) == len(result["trained"]) == 8 + 2 * 5
    rows = read_metrics(tmp_path)
    assert len({row["table"] for row in rows}) == 6
    assert {row["seeds"] for row in rows} == {"1"}
    assert {row["source"] for row in rows} == {"ours (quick)"}
    record = json.loads((tmp_path / "records/quick-cmu-hri-ratio10-fine-tuning-seed0.json").read_text())
    (row,) = (row for row in rows if (row["row"], row["column"]) == ("CMU HRI / after", "BDE 400 ms"))
    assert float(row["mean"]) == record["bde"]["average"][9]
    assert {"report.html", "tables.md", "tables.tex", "figure1.png", "figure2.png"} < {
        path.name for path in tmp_path.iterdir()
    }
    assert badhmp.reproduce(out=tmp_path, **synthetic_benchmarks)["trained"] == []


def test_missing_human36m_is_reported_and_cmu_is_run(tiny, synthetic_benchmarks, tmp_path):
    result = badhmp.reproduce(
        out=tmp_path, cmu=synthetic_benchmarks["cmu"], tables=["II", "III"], seeds=2, seed=1
    )
    assert "Human3.6M" in result["left_out"][0]
    tables = {
        number: [row for row in read_metrics(tmp_path) if f"Table {number}:" in row["table"]]
        for number in ("II", "III")
    }
    assert {row["mean"] for row in tables["II"]} == {"not run"}
    assert all(row["seeds"] == "2" and float(row["standard_deviation"]) > 0 for row in tables["III"])
    assert len({json.loads(path.read_text())["source_hash"] for path in tmp_path.glob("records/*.json")}) == 2


def test_interrupted_run_resumes(tiny, synthetic_benchmarks, tmp_path, monkeypatch):
    def run_reproduction(name):
        return badhmp.reproduce(out=tmp_path / name, cmu=synthetic_benchmarks["cmu"], tables=["VI"])[
            "trained"
        ]

    def interrupt_fine_tuning(scheduled, output, save_output=ScheduledJob.save_output):
        if scheduled.dependencies:
            raise KeyboardInterrupt
        return save_output(scheduled, output)

    victim, fine_tuned = run_reproduction("uninterrupted")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ScheduledJob, "save_output", interrupt_fine_tuning)
        run_reproduction("resumed")
    assert (tmp_path / f"resumed/records/{victim}.json").exists()
    assert run_reproduction("resumed") == [fine_tuned]
    assert read_metrics(tmp_path / "resumed") == read_metrics(tmp_path / "uninterrupted")


def test_plan_only_prints_the_plan_and_writes_nothing(synthetic_benchmarks, tmp_path, capsys):
    result = badhmp.reproduce(
        out=tmp_path / "out", cmu=synthetic_benchmarks["cmu"], plan_only=True, progress=True
    )
    assert "9 of 9 jobs to run, 8,180 steps: about" in capsys.readouterr().err
    assert result["estimated_seconds"] > 0
    assert not (tmp_path / "out").exists()


def test_plan_counts_only_remaining_steps(tiny, synthetic_benchmarks, tmp_path, monkeypatch, capsys):
    def interrupt_at_step_four(scheduled, snapshot, save_snapshot=ScheduledJob.save_snapshot):
        save_snapshot(scheduled, snapshot)
        if scheduled.count_remaining_steps() == scheduled.step_count - 4:
            raise KeyboardInterrupt

    monkeypatch.setattr(executor, "SNAPSHOT_SECONDS", 0)
    monkeypatch.setattr(ScheduledJob, "save_snapshot", interrupt_at_step_four)
    with pytest.raises(KeyboardInterrupt):
        badhmp.reproduce(out=tmp_path, cmu=synthetic_benchmarks["cmu"], tables=["III"], device="cpu")
    badhmp.reproduce(
        out=tmp_path, cmu=synthetic_benchmarks["cmu"], tables=["III"], plan_only=True, progress=True
    )
    assert "4 of 4 jobs to run, 20 steps" in capsys.readouterr().err


def test_overridden_step_count_is_labelled_as_altered(tiny, synthetic_benchmarks, tmp_path):
    badhmp.reproduce(out=tmp_path, cmu=synthetic_benchmarks["cmu"], tables=["VI"], steps=2)
    assert {row["source"] for row in read_metrics(tmp_path)} == {"ours (quick, altered)"}
    with pytest.raises(badhmp.InputError, match="other data or settings"):
        badhmp.reproduce(out=tmp_path, cmu=synthetic_benchmarks["cmu"], tables=["VI"])


def test_report_only_removes_stale_figures(tiny, synthetic_benchmarks, tmp_path):
    badhmp.reproduce(out=tmp_path, cmu=synthetic_benchmarks["cmu"], tables=["VI"], steps=2)
    (tmp_path / "figure1.png").write_text("from another preset")
    for path in tmp_path.glob("records/*.clips.npz"):
        path.unlink()
    badhmp.reproduce(out=tmp_path, report_only=True)
    assert not list(tmp_path.glob("figure1.*"))


def test_other_dataset_is_rejected(small, tmp_path):
    with pytest.raises(badhmp.InputError, match="complete, unmodified copy of cmu"):
        badhmp.reproduce(out=tmp_path, cmu=small)


def compute_verdicts(errors):
    def expand_errors(horizon_errors):
        indices = [sum(frame > horizon for horizon in (1, 9, 13)) for frame in range(25)]
        return {"average": [horizon_errors[index] for index in indices], "actions": {}}

    template = json.loads((ROOT / "tests/stored/1/record.json").read_text()) | {"preset": "paper"}
    clean = {"max_acc": 1, "max_jerk": 1, "worst_stretch_median": 0}
    template["stealth"] |= {"clean": clean, "poisoned": clean | {"worst_stretch_median": 150}}
    records = [
        msgspec.convert(
            template | vars(key) | {metric: expand_errors(row) for metric, row in rows.items()},
            TrainingRecord,
        )
        for key, rows in errors.items()
    ]
    return {claim["claim"]: claim["verdict"] for claim in evaluate_claims(RecordIndex("paper", records))}


def test_published_errors_satisfy_the_claims_and_benign_errors_do_not():
    published = compute_verdicts(paper.ERRORS)
    assert [claim for claim, verdict in published.items() if verdict != "holds"] == [
        "Poisoned windows keep their bone lengths"
    ]
    benign = paper.ERRORS[key := PaperModelKey("cmu", "ltd")]
    failed = compute_verdicts({key: benign, replace(key, ratio=0.1): benign})
    assert failed["The trigger forces the target"] == "does not hold"
    assert failed["The backdoor survives fine-tuning"] == "not run"


def test_table_vi_alone_decides_whether_the_backdoor_survives():
    rows = {key: paper.ERRORS[key] for key in paper.TABLES["VI"]}
    assert compute_verdicts(rows)["The backdoor survives fine-tuning"] == "holds"
    repaired = {key: paper.ERRORS[PaperModelKey(key.dataset, key.model)] for key in rows}
    assert compute_verdicts(repaired)["The backdoor survives fine-tuning"] == "does not hold"
