"""Which records `benchmark` reuses, recomputes and omits after code or parameters change."""

import importlib
import os
import subprocess
import sys
from dataclasses import replace
from functools import partial

import pytest

import badhmp
from badhmp.defences.kinds import Scanner, get_defence_identity
from badhmp.defences.methods import campaigns
from badhmp.defences.scan.campaigns import CampaignScan
from badhmp.experiments.record_selection import read_current_records

SCANNER_SOURCE = """
import functools, os, pathlib
import numpy as np
from badhmp.defences.kinds import Scanner
from badhmp.defences.scan.findings import Campaign, Findings
import study_constants

NAMES = {"a", "b", "c", "d"}
FILE_COUNT = int(pathlib.Path(__file__).with_name("count.txt").read_text())
_cache = {}

def scan(windows, layout, setting, parameter_count):
    from study import lazy
    import study_lazy

    _cache[len(_cache)] = setting.seed
    count = 0 + parameter_count + FILE_COUNT + lazy.COUNT + study_lazy.COUNT + study_constants.COUNT
    members = np.arange(count + int(os.environ.get("STUDY_COUNT", 0)))
    return Findings([Campaign(None, members, 0, "They come first.")])

FIRST = Scanner(functools.partial(scan, parameter_count=1))
"""
ATTACK_SOURCE = """
from badhmp.attacks import Kind
from badhmp.attacks.kinds.badhmp import GraftedLimb

class Shift:
    def __init__(self, plan):
        self.frame_count = plan.layout.future

    def future(self, last, hosts):
        return last[:, None].repeat(self.frame_count, 1) + 100

SHIFT = Kind(GraftedLimb, Shift)
"""
PREDICTOR_SOURCE = """
import torch
from badhmp.predictors import Architecture, Network
from badhmp.training.recipes import Recipe

class Offset(Network):
    presets = {"quick": (Architecture("offset"), Recipe(rate=0.001, steps=2, batch=4))}

    def _build(self, generator):
        self.offset = torch.nn.Parameter(torch.full((self.future, 1), 100.0))

    def stepper(self, dtype):
        return lambda known: known[:, -1:] + self.offset

    def residuals(self, windows, recall=0):
        return (self.stepper(None)(windows[:, : self.history]) - windows[:, self.history :]).permute(2, 0, 1)
"""
REPAIRER_SOURCE = """
from badhmp.defences.kinds import Repairer

KEEP = Repairer(lambda checkpoint, trusted, setting: checkpoint.network)
"""
ENTRY_POINTS = """
[badhmp.defences]
first = study:FIRST
keep = study_repairer:KEEP
[badhmp.attacks]
shift = study_attack:SHIFT
[badhmp.predictors]
offset = study_predictor:Offset
"""
PLUGIN_FILES = {
    "study/__init__.py": SCANNER_SOURCE,
    "study/lazy.py": "COUNT = 0",
    "study/count.txt": "0",
    "study_constants.py": "COUNT = 0",
    "study_lazy.py": "COUNT = 0",
    "study_attack.py": ATTACK_SOURCE,
    "study_predictor.py": PREDICTOR_SOURCE,
    "study_repairer.py": REPAIRER_SOURCE,
    "study-1.dist-info/METADATA": "Name: study\nVersion: 1\n",
    "study-1.dist-info/entry_points.txt": ENTRY_POINTS,
}


def unload_plugins():
    for name in [name for name in sys.modules if name.startswith("study")]:
        del sys.modules[name]
    importlib.invalidate_caches()


@pytest.fixture
def edit_plugin(tmp_path, monkeypatch):
    """Installs the plug-ins, and returns a function that replaces text in one of their files."""
    directory = tmp_path / "plugins"
    for name, text in PLUGIN_FILES.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)
    monkeypatch.syspath_prepend(directory)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def edit_plugin(name, old, new, reload=True):
        (directory / name).write_text((directory / name).read_text().replace(old, new))
        if reload:
            unload_plugins()

    yield edit_plugin
    unload_plugins()


@pytest.fixture
def run_benchmark(small, tmp_path, edit_plugin):
    return partial(badhmp.benchmark, small, out=tmp_path / "out", attacks=["none"], defences=["first"])


def get_flagged_count(result):
    (row,) = result["tables"]["Scanning data"]
    return int(row["clean data flagged"].split()[0])


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("study/__init__.py", "count = 0 +", "count = 4 +"),
        ("study/__init__.py", "parameter_count=1", "parameter_count=5"),
        ("study/lazy.py", "0", "4"),
        ("study/count.txt", "0", "4"),
        ("study_constants.py", "0", "4"),
        ("study_lazy.py", "0", "4"),
    ],
)
def test_edited_defence_is_run_again(run_benchmark, edit_plugin, name, old, new):
    assert get_flagged_count(run_benchmark()) == 1
    assert run_benchmark()["ran"] == []
    edit_plugin(name, old, new)
    result = run_benchmark()
    assert (get_flagged_count(result), result["records"], result["superseded"]) == (5, 1, 1)


def test_result_from_before_a_reload_is_not_reused_after_it(run_benchmark, edit_plugin):
    importlib.import_module("study")
    edit_plugin("study/__init__.py", "count = 0 +", "count = 4 +", reload=False)
    assert get_flagged_count(run_benchmark()) == 1
    unload_plugins()
    assert get_flagged_count(run_benchmark()) == 5


def test_tables_never_mix_two_versions_of_a_defence(run_benchmark, edit_plugin, tmp_path):
    assert get_flagged_count(run_benchmark(seeds=3)) == 3
    edit_plugin("study_constants.py", "0", "9")
    assert get_flagged_count(run_benchmark(seeds=1)) == 10
    edit_plugin("study_constants.py", "9", "0")
    assert get_flagged_count(run_benchmark(seeds=1)) == 3
    assert [record.false_positive_count for record in read_current_records(tmp_path / "out")] == [1, 1, 1]


def test_new_distribution_version_is_run_again(run_benchmark, edit_plugin, tmp_path):
    run_benchmark()
    edit_plugin("study-1.dist-info/METADATA", "Version: 1", "Version: 2")
    result = run_benchmark()
    assert (len(result["ran"]), result["superseded"]) == (1, 1)
    assert [record.distribution_version for record in read_current_records(tmp_path / "out")] == ["2"]


def test_different_parameters_get_separate_labelled_rows(run_benchmark, tmp_path):
    run_benchmark(attacks=["rigid"], defences=["campaigns"])
    result = run_benchmark(attacks=["rigid"], defences=[CampaignScan(), CampaignScan(min_window_count=10**6)])
    assert (len(result["ran"]), result["superseded"]) == (1, 0)
    rows = result["tables"]["Scanning data"]
    assert [(row["defence"], row["parameters"], row["sets called suspicious"]) for row in rows] == [
        ("campaigns", "min_window_count=1000000", "0 of 1 [0%, 79%]"),
        ("campaigns", f"min_window_count={CampaignScan().min_window_count}", "1 of 1 [21%, 100%]"),
    ]
    assert [record.verdict for record in read_current_records(tmp_path / "out")] == [
        "suspicious",
        "could-not-test",
    ]


def test_higher_version_of_a_builtin_defence_supersedes_every_seed(run_benchmark, monkeypatch):
    original = CampaignScan(min_window_count=10**6)
    monkeypatch.setattr(campaigns, "DEFENCE", original)
    run_benchmark(defences=["campaigns"], seeds=2)
    monkeypatch.setattr(campaigns, "DEFENCE", replace(original, version=original.version + 1))
    result = run_benchmark(defences=["campaigns"])
    assert (len(result["ran"]), result["records"], result["superseded"]) == (1, 1, 2)
    with pytest.raises(badhmp.InputError, match=f"campaigns version {original.version + 1}, which supersede"):
        run_benchmark(defences=[original])


NOTEBOOK_SOURCE = """
import numpy as np
from badhmp.defences.scan.findings import Campaign, Findings

def scan(windows, layout, setting):
    return Findings([Campaign(None, np.arange(COUNT), 0, "They come first.")])
"""


def test_function_of_a_notebook_is_run_again_after_a_global_that_it_reads_changes(run_benchmark):
    namespace = {"__name__": "__main__", "COUNT": 1}
    exec(NOTEBOOK_SOURCE, namespace)
    defences = [Scanner(namespace["scan"])]
    namespace["result"] = run_benchmark(defences=defences)
    assert run_benchmark(defences=defences)["ran"] == []
    namespace["COUNT"] = 4
    assert get_flagged_count(run_benchmark(defences=defences)) == 4


def test_instances_that_records_cannot_distinguish_are_rejected(run_benchmark):
    scan = importlib.import_module("study").scan
    with pytest.raises(badhmp.InputError, match="same recorded parameters"):
        run_benchmark(defences=[Scanner(partial(scan, parameter_count=count)) for count in (1, 2)])


def test_overwrite_recomputes_cells_and_models(run_benchmark, monkeypatch, tmp_path):
    options = {"model": "offset", "defences": ["first", "keep"]}
    first = run_benchmark(**options)
    monkeypatch.setenv("STUDY_COUNT", "4")
    second = run_benchmark(**options, overwrite=True)
    assert (len(second["ran"]), second["ran"]) == (3, first["ran"])
    assert (get_flagged_count(second), second["records"]) == (5, 2)
    assert not list(tmp_path.rglob("*.stale"))


def test_failing_edit_leaves_no_current_tables(run_benchmark, edit_plugin, tmp_path):
    run_benchmark()
    edit_plugin("study/lazy.py", "0", "1 / 0")
    with pytest.raises(ZeroDivisionError):
        run_benchmark()
    assert {path.name for path in tmp_path.glob("out/tables.*")} == {"tables.md.stale", "tables.csv.stale"}


@pytest.mark.parametrize(
    ("name", "metric", "job_count"), [("study_attack.py", "bde", 2), ("study_predictor.py", "cde", 3)]
)
def test_edited_attack_or_predictor_is_trained_again(
    run_benchmark, edit_plugin, tmp_path, name, metric, job_count
):
    options = {"model": "offset", "attacks": ["shift"], "defences": ["keep"]}
    run_benchmark(**options)
    (before,) = read_current_records(tmp_path / "out")
    edit_plugin(name, "100", "900")
    assert len(run_benchmark(**options)["ran"]) == job_count
    (after,) = read_current_records(tmp_path / "out")
    assert getattr(after.undefended_errors, metric) > getattr(before.undefended_errors, metric) + 500


def test_no_row_pools_different_settings(run_benchmark):
    run_benchmark(attacks=["shift"], ratio=0.1)
    rows = run_benchmark(attacks=["shift"], ratio=0.2)["tables"]["Scanning data"]
    assert [(row["ratio"], row["sets called suspicious"]) for row in rows] == [
        ("0.1", "1 of 1 [21%, 100%]"),
        ("0.2", "1 of 1 [21%, 100%]"),
    ]


def test_identities_are_equal_in_another_process(run_benchmark, tmp_path):
    run_benchmark()
    names = ["first", "unlearning"]
    code = f"import badhmp.defences.kinds as kinds; print(*map(kinds.get_defence_identity, {names}))"
    search_path = os.pathsep.join(sys.path)
    output = subprocess.check_output(
        [sys.executable, "-B", "-c", code], env=os.environ | {"PYTHONPATH": search_path}, text=True
    )
    assert output.strip() == " ".join(str(get_defence_identity(name)) for name in names)
