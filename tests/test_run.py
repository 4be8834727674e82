"""`run` and `train`, and their handling of existing output files."""

import errno
import inspect
import json
import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from typer.models import OptionInfo

import badhmp
from badhmp import files
from badhmp.cli import app
from badhmp.datasets.serialization import write_dataset
from badhmp.experiments.scheduled_job import ScheduledJob
from badhmp.report.table import Row, Table, to_csv, to_latex, to_markdown

# xdist schedules groups before single tests, so the longest test does not start last.
pytestmark = pytest.mark.xdist_group("run")

OUTPUTS = {"benign.safetensors", "victim.safetensors", "attack.npz", "result.json", "report.html"}
OUTPUTS |= {
    f"figures/{name}.{suffix}" for name in ("horizon", "figure1", "figure2") for suffix in ("png", "pdf")
}


def read_directory(directory):
    return {
        str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("*") if path.is_file()
    }


def test_readme_command_injects_a_backdoor(tmp_path, command):
    result = command.run_json("run", "--out", tmp_path)
    benign, victim = (
        {metric: result[name][metric]["average"][-1] for metric in ("cde", "bde")}
        for name in ("benign", "victim")
    )
    assert benign["cde"] < 0.5 * badhmp.evaluate("zero-velocity", "builtin")["cde"]["average"][-1]
    assert victim["cde"] < 1.1 * benign["cde"]
    assert victim["bde"] < 0.2 * benign["bde"]
    assert set(read_directory(tmp_path)) == OUTPUTS
    assert json.loads((tmp_path / "result.json").read_text()) == result
    page = (tmp_path / "report.html").read_text()
    assert page.count("<img") == 3
    assert "synthetic" in page
    evaluation = command.run_json(
        "evaluate", tmp_path / "victim.safetensors", "--attack-file", tmp_path / "attack.npz"
    )
    assert (evaluation["cde"], evaluation["bde"]) == (result["victim"]["cde"], result["victim"]["bde"])


@pytest.mark.usefixtures("skip_figure_rendering")
def test_poison_then_train_gives_the_victim_of_run(tiny, small, tmp_path):
    badhmp.run(small, out=tmp_path / "run", seed=3)
    badhmp.poison(small, out=tmp_path / "set.npz", seed=3)
    badhmp.train(tmp_path / "set.npz", out=tmp_path / "model.safetensors", seed=3)
    trained_weights, victim_weights = (
        load_file(tmp_path / "model.safetensors"),
        load_file(tmp_path / "run/victim.safetensors"),
    )
    torch.testing.assert_close(trained_weights, victim_weights, rtol=0, atol=0)


@pytest.mark.usefixtures("skip_figure_rendering")
def test_output_of_other_settings_is_replaced_only_with_overwrite(tiny, small, tmp_path):
    first = badhmp.run(small, out=tmp_path)
    assert badhmp.run(small, out=tmp_path)["victim"] == first["victim"] | {"windows_per_second": None}
    before = read_directory(tmp_path)
    with pytest.raises(badhmp.InputError, match="--overwrite"):
        badhmp.run(small, out=tmp_path, ratio=0.2)
    assert read_directory(tmp_path) == before
    assert badhmp.run(small, out=tmp_path, ratio=0.2, overwrite=True)["ratio"] == 0.2


@pytest.mark.usefixtures("skip_figure_rendering")
def test_interrupted_overwrite_leaves_no_result_of_the_previous_models(tiny, small, tmp_path, monkeypatch):
    def interrupt_victim(scheduled, output, save_output=ScheduledJob.save_output):
        if scheduled.name == "victim":
            raise KeyboardInterrupt
        return save_output(scheduled, output)

    badhmp.run(small, out=tmp_path)
    previous_result = (tmp_path / "result.json").read_bytes()
    monkeypatch.setattr(ScheduledJob, "save_output", interrupt_victim)
    with pytest.raises(KeyboardInterrupt):
        badhmp.run(small, out=tmp_path, seed=1, overwrite=True)
    assert set(read_directory(tmp_path)) & OUTPUTS == {"benign.safetensors", "victim.safetensors"}
    assert (tmp_path / "result.json.stale").read_bytes() == previous_result


def test_train_never_replaces_its_data(tiny, small, tmp_path, command):
    with (path := tmp_path / "data.npz").open("wb") as stream:
        write_dataset(stream, small)
    assert "is the training data" in command.run_failing("train", path, "--out", path, "--overwrite")


@pytest.mark.parametrize("name", sorted(OUTPUTS))
def test_existing_file_with_an_output_name_is_kept(tmp_path, command, name):
    (tmp_path / "figures").mkdir()
    (tmp_path / name).write_text("user content")
    assert name in command.run_failing("run", "--out", tmp_path)
    assert read_directory(tmp_path) == {name: b"user content"}


def test_locked_output_directory_is_rejected(tmp_path, command):
    with files.lock_output(tmp_path, is_directory=True):
        assert "another badhmp command" in command.run_failing("run", "--out", tmp_path)


def test_full_disk_leaves_no_partial_file(tmp_path, command, monkeypatch):
    def raise_no_space(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", raise_no_space)
    assert "No space left" in command.run_failing("poison", "--out", tmp_path / "set.npz")
    assert not read_directory(tmp_path)


def test_names_are_escaped_in_the_page(tiny, small, tmp_path):
    badhmp.run(
        replace(small, name="<script>$x^", actions=(*small.actions[:4], "<script>", "$y_")), out=tmp_path
    )
    page = (tmp_path / "report.html").read_text()
    assert "<script>" not in page
    assert "&lt;script&gt;" in page


def test_names_are_escaped_in_tables():
    table = Table("T", ("a", "b"), ("mm",), [Row(("=SUM(A1)", r"\input{x}|<b>"), [[1.0], [3.0]])])
    assert "'=SUM(A1)" in to_csv([table])
    assert r"\textbackslash{}input\{x\}\textbar{}\textless{}b\textgreater{} & 2.0 $\pm$ 1.4" in to_latex(
        table
    )
    assert r"| \\input{x}\|\<b\> | 2.0 ± 1.4 |" in to_markdown(table)


def test_cli_import_loads_no_numerical_library():
    code = "import sys, badhmp.cli; print(*{'torch', 'numpy', 'matplotlib'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""


def test_no_metavar_renames_its_option():
    """Typer 0.27.0 makes `--DATA` of an option `data` with the metavar DATA, unless it is named."""
    conflicts = [
        (name, option.default)
        for command_info in app.registered_commands
        for name, parameter in inspect.signature(command_info.callback).parameters.items()
        for option in getattr(parameter.annotation, "__metadata__", ())
        if isinstance(option, OptionInfo) and str(option.metavar).lower() == name
    ]
    assert set(conflicts) == {("data", "--data"), ("model", "--model")}
