"""`reproduce` and `benchmark` on a real Ray cluster on the loopback interface."""

import contextlib
import json
import os
import signal
import socket
import time
import tomllib
from collections import Counter

import pytest

import badhmp
from badhmp.defences.repair.fine_tuning import FineTuning
from badhmp.experiments import cluster
from badhmp.experiments.scheduled_job import ScheduledJob
from tests.conftest import ROOT, build_short_search

# Ray reads this on import. It keeps every connection on the loopback interface.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
cluster_utils = pytest.importorskip("ray.cluster_utils")

# One cluster at a time, because they share fixed ports and files in Ray's temporary directory.
pytestmark = pytest.mark.xdist_group("ray")

NODE_OPTIONS = {
    "num_cpus": 1,
    "node_ip_address": "127.0.0.1",
    "include_dashboard": False,
    "include_log_monitor": False,
    "no_monitor": True,
}
_CLUSTER_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    # gRPC's fork handlers start threads in the child, which abort it if they run between fork and exec.
    "GRPC_ENABLE_FORK_SUPPORT": "0",
    "RAY_CLIENT_SERVER_CHECK_CHANNEL_TIMEOUT_S": "120",
    # Otherwise Ray kills workers when other processes use most of the memory.
    "RAY_memory_monitor_refresh_ms": "0",
}


@pytest.fixture
def empty_cluster(monkeypatch):
    for name, value in _CLUSTER_ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    # That process queries cloud metadata addresses, even without the dashboard and usage statistics.
    monkeypatch.setattr("ray._private.node.Node.start_api_server", lambda *_, **__: None)
    nodes = cluster_utils.Cluster()
    yield nodes
    nodes.shutdown()


@pytest.fixture
def two_nodes(empty_cluster):
    for _ in range(2):
        empty_cluster.add_node(**NODE_OPTIONS)
    return empty_cluster


def wait_for_listener(port):
    for _ in range(1200):
        with socket.socket() as connection:
            if connection.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.1)
    pytest.fail(f"nothing listens on port {port}")


def inject_client_errors(monkeypatch, errors):
    """Each connection of Ray Client removes the first of `errors` and raises it, until none is left."""
    from ray.util.client import worker

    def create_worker(*arguments, worker_class=worker.Worker, **options):
        if errors:
            raise errors.pop(0)
        return worker_class(*arguments, **options)

    monkeypatch.setattr(worker, "Worker", create_worker)


def test_each_job_completes_once_after_a_worker_is_killed(
    tiny, synthetic_benchmarks, two_nodes, skip_figure_rendering, tmp_path, monkeypatch
):
    options = {"cmu": synthetic_benchmarks["cmu"], "tables": ["III", "VI"], "steps": 3, "device": "cpu"}
    completion_counts, kill_marker = Counter(), tmp_path / "killed"

    def run_slice_and_kill_once(job, dataset, inputs, snapshot, *arguments, run_slice=cluster._run_slice):
        """The first worker that resumes from a snapshot is killed before it returns its result."""
        result = run_slice(job, dataset, inputs, snapshot, *arguments)
        if snapshot is not None:
            with contextlib.suppress(FileExistsError):
                kill_marker.touch(exist_ok=False)
                os.kill(os.getpid(), signal.SIGKILL)
        return result

    def count_completion(scheduled, output, save_output=ScheduledJob.save_output):
        completion_counts[scheduled.name] += 1
        return save_output(scheduled, output)

    with monkeypatch.context() as patch:
        patch.setattr(cluster, "SLICE_SECONDS", 0)  # One step in each slice.
        patch.setattr(cluster, "_run_slice", run_slice_and_kill_once)
        patch.setattr(ScheduledJob, "save_output", count_completion)
        result = badhmp.reproduce(out=tmp_path / "ray", ray=two_nodes.address, **options)
    assert kill_marker.exists()
    assert completion_counts == dict.fromkeys(result["jobs"], 1)

    badhmp.reproduce(out=tmp_path / "local", **options)
    for name in result["jobs"]:
        remote, local = (
            json.loads((tmp_path / f"{executor_name}/records/{name}.json").read_text())
            for executor_name in ("ray", "local")
        )
        assert remote["bde"]["average"] == pytest.approx(local["bde"]["average"], rel=1e-4)
        assert (remote["fingerprint"], remote["steps"]) == (local["fingerprint"], local["steps"])


def test_benchmark_runs_through_a_client_address(tiny, small, empty_cluster, tmp_path, monkeypatch):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert extras["ray"][0].startswith("ray[client]")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    empty_cluster.add_node(**NODE_OPTIONS, ray_client_server_port=port)
    wait_for_listener(port)
    inject_client_errors(monkeypatch, errors := [ConnectionAbortedError("the server did not start")])
    auditor = build_short_search(2, 2, 1, start_count=8)
    defences = ["campaigns", auditor, FineTuning(auditor=auditor)]
    options = {"model": "simlpe", "attacks": ["rigid"], "defences": defences, "device": "cpu"}
    remote = badhmp.benchmark(small, out=tmp_path / "ray", ray=f"ray://127.0.0.1:{port}", **options)
    local = badhmp.benchmark(small, out=tmp_path / "local", **options)
    assert errors == []
    assert sorted(remote["ran"]) == sorted(local["ran"])
    assert sum(name.startswith("audit-") for name in remote["ran"]) == 1
    assert remote["tables"] == local["tables"]


@pytest.mark.parametrize(
    ("error_type", "expected_attempt_count"),
    [(ConnectionAbortedError, 3), (ConnectionError, 1), (RuntimeError, 1)],
)
def test_failed_connection_has_bounded_retries_and_disables_client_mode(
    error_type, expected_attempt_count, monkeypatch
):
    from ray._private.client_mode_hook import client_mode_should_convert

    inject_client_errors(monkeypatch, errors := [error_type("the cause")] * 10)
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        pytest.raises(badhmp.BadHMPError, match=r"could not connect to .*127\.0\.0\.1.*: the cause"),
        cluster.connect_cluster(f"ray://127.0.0.1:{listener.getsockname()[1]}"),
    ):
        pytest.fail("the connection succeeded")
    assert 10 - len(errors) == expected_attempt_count
    assert not client_mode_should_convert()


def test_existing_ray_session_is_rejected_and_not_shut_down(monkeypatch):
    monkeypatch.setattr("ray.is_initialized", lambda: True)
    monkeypatch.setattr("ray.shutdown", lambda: pytest.fail("the caller's session was shut down"))
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        pytest.raises(badhmp.BadHMPError, match=r"Call ray\.shutdown\(\) first"),
        cluster.connect_cluster(f"127.0.0.1:{listener.getsockname()[1]}"),
    ):
        pytest.fail("the connection succeeded")


def test_address_without_listener_fails_immediately(synthetic_benchmarks, tmp_path):
    with socket.socket() as closed, pytest.raises(badhmp.BadHMPError, match="no Ray cluster answers"):
        closed.bind(("127.0.0.1", 0))
        badhmp.reproduce(
            out=tmp_path, cmu=synthetic_benchmarks["cmu"], ray=f"127.0.0.1:{closed.getsockname()[1]}"
        )
