"""Each command passes its options to the public function of the same name."""

import inspect

import pytest
from typer.main import get_command

import badhmp
from badhmp.cli import app

_COMMANDS = dict(get_command(app).commands)
_COMMANDS |= {f"data {name}": command for name, command in _COMMANDS.pop("data").commands.items()}
_LIST_OPTIONS = {"attacks", "defences", "tables", "groups"}


def capture_keywords(monkeypatch, command, name, arguments):
    """The keywords with which the command `name` calls its function."""
    function_name, calls = name.replace(" ", "_"), []
    signature = inspect.signature(getattr(badhmp, function_name))

    def record_call(**keywords):
        signature.bind(**keywords)
        calls.append(keywords)
        return {}

    # setattr would leave the lazily imported function in the module afterwards.
    monkeypatch.setitem(vars(badhmp), function_name, record_call)
    command.run_json(*name.split(), *arguments)
    (keywords,) = calls
    return keywords


@pytest.mark.parametrize("name", _COMMANDS)
def test_every_option_reaches_its_keyword(name, monkeypatch, command):
    arguments, expected = [], {"progress": True}
    for value, parameter in enumerate(_COMMANDS[name].params, 100):
        if parameter.name == "json":
            continue
        is_flag = getattr(parameter, "is_flag", False)
        arguments += [option for option in parameter.opts if option.startswith("--")]
        arguments += [] if is_flag else [value]
        expected[parameter.name] = is_flag or value
    keywords = capture_keywords(monkeypatch, command, name, arguments)
    for key in _LIST_OPTIONS & keywords.keys():
        (keywords[key],) = keywords[key]
    assert {key: value is True or float(str(value)) for key, value in keywords.items()} == expected


@pytest.mark.parametrize("name", ["scan", "audit", "repair", "guard"])
def test_groups_option_is_repeatable_and_keeps_commas(name, monkeypatch, command):
    arguments = ["input", "--out", "output", "--groups", "joints:A,B", "--groups", "subtree:C"]
    assert capture_keywords(monkeypatch, command, name, arguments)["groups"] == ["joints:A,B", "subtree:C"]
