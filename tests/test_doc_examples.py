"""Every fenced code block in the docs is run, or else loaded or parsed by the code that it is written for."""

import argparse
import importlib
import json
import os
import re
import shlex
import textwrap
import tomllib
from pathlib import Path

import numpy as np
import pytest

import badhmp
from badhmp.attacks.attack import ATTACKS
from badhmp.datasets import benchmarks
from badhmp.defences.kinds import DEFENCES
from badhmp.motion.joint_orders import JOINT_ORDERS
from badhmp.plugins import list_plugins
from badhmp.predictors.external.model_spec import ModelSpec
from badhmp.predictors.registry import PLUGIN_KIND
from tests.conftest import ROOT, Command, add_root_motion, save_plain_npz, write_benchmark
from tests.writers import write_walk

_CODE_BLOCK = re.compile(r"^[ \t]*(`{3,}|~{3,})(.*)\n((?:.*\n)*?)[ \t]*\1[ \t]*$", re.MULTILINE)
_MODEL_FILE = "model.safetensors"
_H36M17_JOINTS = [0, 18, 19, 20, 10, 11, 12, 1, 2, 3, 4, 6, 7, 8, 14, 15, 16]
"""The indices, in the skeleton of builtin, of the joints of the order h36m17."""
_H36M17_METADATA = {"joint_names": JOINT_ORDERS["h36m17"], "fps": 30, "units": "mm", "up": "y"}


def parse_code_blocks(markdown):
    """The language and the text of each fenced block."""
    return [(language.strip(), textwrap.dedent(text)) for _, language, text in _CODE_BLOCK.findall(markdown)]


def collect_pages(root):
    """One pytest parameter for each page that has code blocks, which run in order in one directory."""
    pages = [*sorted(root.glob("docs/*.md")), root / "README.md"]
    return [
        pytest.param(blocks, id=page.name)
        for page in pages
        if (blocks := parse_code_blocks(page.read_text()))
    ]


class ArgumentsParsedError(Exception):
    """Stops a benchmark before its first measurement."""


class ExampleChecker:
    """Works in the current directory, where it first writes the input files that the docs name."""

    def __init__(self, builtin, monkeypatch):
        self.builtin, self.monkeypatch = builtin, monkeypatch
        skeleton, takes = builtin.layout.skeleton, add_root_motion(builtin).train.blocks[0]
        Path("my-takes").mkdir()
        for index, take in enumerate(takes.reshape(-1, 400, len(skeleton), 3)[:7]):
            save_plain_npz(f"my-takes/{index}.npz", take, skeleton)
        Path("h36m17-takes").mkdir()
        for index, take in enumerate(takes.reshape(-1, 200, len(skeleton), 3)[:6:2]):
            np.savez(f"h36m17-takes/{index}.npz", positions=take[:, _H36M17_JOINTS], **_H36M17_METADATA)
        write_walk("walk.bvh", skeleton, builtin.train.blocks[0][0])

    def check_block(self, language, text):
        match language:
            case "python":
                exec(text, {})
            case "sh":
                for line in text.replace("\\\n", "").splitlines():
                    if words := shlex.split(line, comments=True):
                        self.check_shell_command(words)
            case "json" if "joints" in json.loads(text):
                self.load_skeleton_file(text)
            case "json":
                ModelSpec.from_dict(json.loads(text))
            case "toml":
                self.check_entry_points(text)
            case _:
                pytest.fail(f"no check exists for a code block of language {language!r}")

    def check_shell_command(self, words):
        match words:
            case ["badhmp" | "scripts/badhmp", *arguments]:
                self.run_badhmp(arguments)
            case ["python", "-m", module_name, *arguments] if module_name.split(".")[0] == "benchmarks":
                self.parse_benchmark_arguments(module_name, arguments)
            case ["scripts/test"]:  # It would run this test again.
                assert os.access(ROOT / words[0], os.X_OK)
            case _:
                pytest.fail(f"no check exists for the command {shlex.join(words)!r}")

    def run_badhmp(self, arguments):
        command_name = arguments[0]
        if _MODEL_FILE in arguments and command_name != "train" and not Path(_MODEL_FILE).exists():
            badhmp.train("my-takes", out=_MODEL_FILE)
        if command_name == "reproduce":  # Its 54 models are only planned.
            if not Path("cmu-copy").exists():
                write_benchmark(Path("path/to/h3.6m"), benchmarks.H36M, 340, ".npy")
                write_benchmark(Path("cmu-copy"), suffix=".npy")
            arguments = [*arguments, "--plan-only", "--cmu", "cmu-copy"]
        result = Command()(*arguments)
        # The guard may raise an alarm on walk.bvh, which is unlike its trusted data.
        assert result.exit_code in ((0, 1) if command_name == "guard" else (0,)), result.output

    def parse_benchmark_arguments(self, module_name, arguments):
        """The measurements take hours, so `main` stops when its parser has accepted `arguments`."""
        module = importlib.import_module(
            "benchmarks.__main__" if module_name == "benchmarks" else module_name
        )
        parse_args = argparse.ArgumentParser.parse_args

        def parse_and_stop(parser):
            parse_args(parser, arguments)
            raise ArgumentsParsedError

        with self.monkeypatch.context() as patch, pytest.raises(ArgumentsParsedError):
            patch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
            module.main()

    def load_skeleton_file(self, text):
        """Loads a recording that has the points that the file names."""
        joints = json.loads(text)["joints"]
        point_names = sorted({point for name, joint in joints.items() for point in joint.get("from", [name])})
        positions = self.builtin.train.blocks[0][:400, : len(point_names)]
        np.savez("points.npz", positions=positions, joint_names=point_names)
        Path("skeleton.json").write_text(text)
        dataset = badhmp.load_dataset("points.npz", skeleton="skeleton.json", units="mm", up="y", fps=25)
        assert dataset.layout.skeleton.joint_names == tuple(joints)

    def check_entry_points(self, text):
        """Installs the metadata of a package, whose entry points the product must then list."""
        groups = tomllib.loads(text)["project"]["entry-points"]
        metadata_directory = Path("site-packages/my_package-1.dist-info").absolute()
        metadata_directory.mkdir(parents=True, exist_ok=True)
        lines = [f"[{group}]\n{name} = {groups[group][name]}\n" for group in groups for name in groups[group]]
        (metadata_directory / "entry_points.txt").write_text("".join(lines))
        with self.monkeypatch.context() as patch:
            patch.syspath_prepend(metadata_directory.parent)
            plugin_names = {*ATTACKS.names, *DEFENCES.names, *list_plugins(PLUGIN_KIND)}
        assert {name for entry_points in groups.values() for name in entry_points} <= plugin_names


@pytest.fixture
def checker(tmp_path, monkeypatch, builtin, tiny, short_search, skip_figure_rendering):
    monkeypatch.chdir(tmp_path)
    return ExampleChecker(builtin, monkeypatch)


@pytest.mark.parametrize("blocks", collect_pages(ROOT))
def test_page_examples_are_valid(blocks, checker):
    for language, text in blocks:
        checker.check_block(language, text)


@pytest.mark.parametrize(
    ("markdown", "error_type"),
    [
        ("```\nbadhmp scan\n```", pytest.fail.Exception),
        ("- Item\n\n  ~~~yaml\n  key: value\n  ~~~\n", pytest.fail.Exception),
        ("```sh\nmake install\n```", pytest.fail.Exception),
        ("```sh\nbadhmp scan --unknown\n```", AssertionError),
        ("```sh\npython -m benchmarks unknown\n```", SystemExit),
        ("```python\nimport badhmp.unknown\n```", ImportError),
        ('```json\n{"unknown": 1}\n```', badhmp.InputError),
        ('```json\n{"joints": {"hip": {"parent": "unknown"}}}\n```', badhmp.InputError),
        ('```toml\n[project.entry-points."badhmp.attack"]\nname = "module:NAME"\n```', AssertionError),
    ],
)
def test_invalid_or_unchecked_example_fails(markdown, error_type, checker):
    (block,) = parse_code_blocks(markdown)
    with pytest.raises(error_type):
        checker.check_block(*block)
