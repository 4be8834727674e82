"""Dictionaries and NumPy scalars as parameters of a defence."""

from dataclasses import dataclass

import numpy as np

from badhmp.defences.audit.trigger_search import TriggerSearch
from badhmp.defences.base import ScanMethod
from badhmp.experiments.defence_spec import _is_builtin, resolve_defence_specs
from badhmp.experiments.record_selection import split_identity


@dataclass(frozen=True, kw_only=True)
class ConfiguredScan(ScanMethod):
    options: dict

    def scan_windows(self, windows, layout, setting):
        raise NotImplementedError


def test_numpy_scalar_has_the_identity_of_its_python_value():
    (actual,), (expected,) = (
        resolve_defence_specs([TriggerSearch(threshold=value)]) for value in (np.float32(0.5), 0.5)
    )
    assert (actual.name, actual.identity) == (expected.name, expected.identity)


def test_dictionary_is_stored_recursively():
    defence = ConfiguredScan(options={"arm": {np.int64(3): (np.float32(0.25), np.True_)}})
    assert defence.get_parameters() == {"options": {"arm": {"3": [0.25, True]}}}
    assert len(resolve_defence_specs([defence, ConfiguredScan(options={"arm": 1})])) == 2


def test_dictionary_is_builtin_only_if_its_items_are_stored():
    assert _is_builtin({"arm": [np.int64(1)]})
    assert not _is_builtin({"arm": len})


def test_dictionary_key_named_class_is_not_a_nested_defence():
    parameters = ConfiguredScan(options={"class": "walking"}).get_parameters()
    assert split_identity("scan", 2, parameters) == (("scan", {("options.class", '"walking"')}), (2,))
