"""A factory of modules on a real Ray cluster on the loopback interface."""

import sys
import threading
from functools import partial

import pytest

import badhmp
from badhmp.experiments import cluster
from badhmp.predictors.external.factory import import_factory
from tests.conftest import subsample_dataset
from tests.factories import Extrapolator
from tests.test_cluster import NODE_OPTIONS, empty_cluster  # noqa: F401

pytestmark = pytest.mark.xdist_group("ray")

FACTORY_SOURCE = """
from torch import nn
from local_layers import Head

def build():
    return nn.Sequential(nn.Dropout(0.1), Head(3, 3))
"""
LAYER_SOURCE = """
from torch import nn

class Head(nn.Linear):
    def forward(self, history):
        return super().forward(history[:, -25:])
"""
OPTIONS = {"attacks": ["none"], "defences": ["fine-tuning"], "steps": 3, "device": "cpu"}


def test_workers_run_the_code_that_the_driver_loaded(builtin, empty_cluster, tmp_path, monkeypatch):  # noqa: F811
    empty_cluster.add_node(**NODE_OPTIONS)
    paths = {tmp_path / "local_factory.py": FACTORY_SOURCE, tmp_path / "local_layers.py": LAYER_SOURCE}
    for path, source in paths.items():
        path.write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(cluster, "SLICE_SECONDS", 0)
    factory = import_factory("local_factory:build")
    for path in paths:
        path.write_text("raise ImportError('a worker read this file')")
    run_benchmark = partial(badhmp.benchmark, subsample_dataset(builtin, 100, 128), model=factory, **OPTIONS)
    try:
        remote = run_benchmark(out=tmp_path / "ray", ray=empty_cluster.address)
        local = run_benchmark(out=tmp_path / "local")
    finally:
        del sys.modules["local_factory"], sys.modules["local_layers"]
    assert (remote["ran"], remote["tables"]) == (local["ran"], local["tables"])


def test_factory_that_cannot_be_pickled_is_rejected_before_connecting(small, tmp_path, monkeypatch):
    def build_locked(layout, lock):
        return Extrapolator(layout)

    monkeypatch.setattr(cluster, "connect_cluster", lambda *_: pytest.fail("connected to a cluster"))
    factory = partial(build_locked, lock=threading.Lock())
    with pytest.raises(badhmp.InputError, match=r"cannot be sent to Ray workers .*_thread\.lock"):
        badhmp.benchmark(small, out=tmp_path, model=factory, ray="127.0.0.1:1", **OPTIONS)
