import json
import os
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import settings
from typer.testing import CliRunner

import badhmp
from badhmp.attacks.serialization import read_attack
from badhmp.cli import app
from badhmp.datasets import Dataset, benchmarks
from badhmp.datasets.serialization import write_dataset
from badhmp.defences.audit.optimization import SearchStage, TriggerOptimizer
from badhmp.defences.audit.trigger_search import TriggerSearch
from badhmp.defences.common.training import ShortTraining
from badhmp.defences.common.trusted import TrustedSampler
from badhmp.defences.kinds import DEFENCES
from badhmp.defences.methods import gradient_free, trigger_search
from badhmp.defences.reference.distillation import Distillation
from badhmp.experiments import defence_job
from badhmp.experiments.relearning import Relearning
from badhmp.motion import Convention
from badhmp.motion.heading import Heading
from badhmp.training.recipes import PRESETS

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

ROOT = Path(__file__).parent.parent
REFERENCE = Path(os.environ.get("BADHMP_TEST_DATA", ROOT.parent / "shared" / "data"))
SHORT_RELEARNING = Relearning(training=ShortTraining(step_count=2, batch_size=8))
SHORT_DISTILLATION = Distillation(history_count=256, step_count=20)


def require_reference_file(name):
    """A file that cannot be redistributed with the project. Without it, the test is skipped."""
    if not (REFERENCE / name).exists():
        pytest.skip(f"needs {name} in the directory that BADHMP_TEST_DATA names")
    return REFERENCE / name


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BADHMP_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def builtin():
    return badhmp.load_dataset("builtin")


def subsample_dataset(dataset, train_stride=20, test_stride=32):
    return replace(
        dataset,
        train=dataset.train.select(np.arange(0, len(dataset.train), train_stride)),
        test=dataset.test.select(np.arange(0, len(dataset.test), test_stride)),
    )


@pytest.fixture(scope="session")
def small(builtin):
    """Several body sizes, and few windows."""
    return subsample_dataset(builtin)


def add_root_motion(dataset):
    """The same motion on bodies that translate and slowly rotate."""
    (frames,) = dataset.train.blocks
    time = np.arange(len(frames), dtype=np.float32)[:, None]
    path = np.stack([3000 * np.sin(time / 170), 900 + 0 * time, 3000 * np.cos(time / 230)], -1)
    blocks = (Heading(path, np.cos(time / 150), np.sin(time / 150)).to_world(frames),)
    skeleton = replace(dataset.layout.skeleton, constant=())
    layout = replace(dataset.layout, skeleton=skeleton, convention=Convention())
    train, test = (replace(split, blocks=blocks) for split in (dataset.train, dataset.test))
    return replace(dataset, layout=layout, train=train, test=test)


@pytest.fixture(scope="session")
def pair(builtin, tmp_path_factory):
    """A run with a working backdoor, and trusted data to defend it with."""
    directory = tmp_path_factory.mktemp("pair")
    badhmp.run(subsample_dataset(builtin, 1, 8), out=directory, model="simlpe", steps=1000, ratio=0.15)
    with (directory / "trusted.npz").open("wb") as stream:
        write_dataset(stream, subsample_dataset(builtin, 20, 8))
    models = {name: directory / f"{name}.safetensors" for name in ("benign", "victim")}
    attack = {"attack_file": directory / "attack.npz", "attack": read_attack(directory / "attack.npz")}
    return SimpleNamespace(directory=directory, data=directory / "trusted.npz", **models, **attack)


def build_short_search(*stage, start_count=512):
    """The default audit, with every schedule cut to the one `SearchStage(*stage)`."""
    default, names = TriggerSearch(), ("schedule", "wide_schedule", "refinement_schedule")
    schedules = {name: replace(getattr(default, name), stages=(SearchStage(*stage),)) for name in names}
    return replace(default, optimizer=TriggerOptimizer(start_count=start_count), **schedules)


@pytest.fixture
def short_search(monkeypatch):
    """Small parameters for the built-in defences of models, for tests that can only name them."""
    sampler = TrustedSampler(128)
    auditor = replace(build_short_search(2, 2, 1, start_count=8), host_count=16, sampler=sampler)
    monkeypatch.setattr(trigger_search, "DEFENCE", auditor)
    monkeypatch.setattr(gradient_free, "DEFENCE", replace(auditor, use_gradients=False))
    monkeypatch.setattr(defence_job, "RELEARNING", SHORT_RELEARNING)
    for name in DEFENCES.builtin_names:
        defence = DEFENCES[name]
        overrides = {"auditor": auditor, "distillation": SHORT_DISTILLATION}
        applicable = {key: value for key, value in overrides.items() if getattr(defence, key, None)}
        monkeypatch.setattr(f"{DEFENCES.get_module_name(name)}.DEFENCE", replace(defence, **applicable))


def write_benchmark(directory, benchmark=benchmarks.CMU, row_count=170, suffix=".txt", name_filter=""):
    """A synthetic copy of a benchmark: smooth rng angles in the real layout."""
    rng = np.random.default_rng(0)
    for take in benchmark.takes.values():
        table = rng.normal(0, 0.01, (row_count, 3 + 3 * len(benchmark.layout.skeleton))).cumsum(0).round(4)
        if name_filter in take.name:
            path = directory / f"{take.name}{suffix}"
            path.parent.mkdir(parents=True, exist_ok=True)
            np.save(path, table) if suffix == ".npy" else np.savetxt(path, table, "%.4f", ",")
    return directory


@pytest.fixture(scope="session")
def synthetic_benchmarks(tmp_path_factory):
    """Complete copies of both benchmarks, with few test windows."""

    def load_copy(benchmark, row_count):
        directory = write_benchmark(tmp_path_factory.mktemp(benchmark.name), benchmark, row_count, ".npy")
        return subsample_dataset(badhmp.load_dataset(directory), 4, 32)

    return {"cmu": load_copy(benchmarks.CMU, 170), "h36m": load_copy(benchmarks.H36M, 340)}


@pytest.fixture
def tiny(monkeypatch):
    """Shrinks the preset `quick` to a few milliseconds of training."""
    monkeypatch.setattr(defence_job, "RELEARNING", SHORT_RELEARNING)
    for model, (architecture, recipe) in PRESETS["quick"].items():
        preset = replace(architecture, width=16, blocks=1, dropout=0.2), replace(recipe, steps=6, batch=8)
        monkeypatch.setitem(PRESETS["quick"], model, preset)


@pytest.fixture
def skip_figure_rendering(monkeypatch):
    """Saves each figure as the name of its format, for tests that read no image. Rendering is slow."""
    monkeypatch.setattr(
        "matplotlib.figure.Figure.savefig", lambda _, stream, *, format, **__: stream.write(format.encode())
    )


def save_plain_npz(path, positions, skeleton, fps=25.0, **arrays):
    """An `.npz` as a user writes it."""
    np.savez(
        path,
        positions=positions,
        joint_names=skeleton.joint_names,
        parents=skeleton.parents,
        fps=fps,
        **arrays,
    )
    return path


def has_same_windows(a: Dataset, b: Dataset):
    return all(np.array_equal(x[:], y[:]) for x, y in ((a.train, b.train), (a.test, b.test)))


class Command:
    """The command line, in this process."""

    def __call__(self, *arguments):
        return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)

    def run_json(self, *arguments):
        result = self(*arguments, "--json")
        assert result.exit_code == 0, result.stderr
        return json.loads(result.stdout)

    def run_failing(self, *arguments):
        """The one message of a command that must exit with status 2."""
        result = self(*arguments)
        assert (result.exit_code, result.stdout) == (2, ""), result.output
        assert result.stderr.count("error: ") == 1
        return result.stderr


@pytest.fixture
def command():
    return Command()
