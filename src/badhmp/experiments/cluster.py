"""The executor for a Ray cluster, which needs no shared disk.

A remote function trains one time slice of a job: it takes a snapshot and returns the next one, or the output.
It has no side effects, so Ray can retry it when a worker dies, at the cost of one slice.
"""

import pickle
import socket
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from badhmp.code_hash import find_local_modules
from badhmp.datasets import Dataset
from badhmp.errors import BadHMPError, InputError
from badhmp.experiments.executor import Executor, LocalExecutor
from badhmp.experiments.factory_model import FactoryModel
from badhmp.experiments.job_spec import JobOutput, JobSpec
from badhmp.experiments.scheduled_job import ScheduledJob
from badhmp.predictors.hardware import Hardware

SLICE_SECONDS = 120.0
_MAX_RETRIES = 5
_MAX_CONNECT_ATTEMPTS = 3
_CONNECT_TIMEOUT_SECONDS = 10
_CPUS_PER_JOB = 4


def _run_slice(
    job: JobSpec,
    dataset: Dataset,
    inputs: list[bytes],
    snapshot: bytes | None,
    device: str,
    precision: str,
    slice_seconds: float,
) -> tuple[int, bytes] | JobOutput:
    generator = job.run_job(dataset, Hardware.resolve_first(device, precision), inputs, snapshot)
    try:
        trainer = next(generator)
        deadline = time.monotonic() + slice_seconds
        while time.monotonic() < deadline:
            next(generator)
    except StopIteration as stop:
        output: JobOutput = stop.value
        return output
    return trainer.step, trainer.serialize_state()


class RayExecutor:
    """A job reserves one GPU if the cluster has any, or else up to `_CPUS_PER_JOB` cores of one node."""

    def __init__(self, ray: Any, device: str, precision: str) -> None:
        self._ray = ray
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        uses_gpus = device != "cpu" and (device != "auto" or any(node.get("GPU") for node in nodes))
        resource = "GPU" if uses_gpus else "CPU"
        node_capacities = [int(node[resource]) for node in nodes if node.get(resource, 0) >= 1]
        if not node_capacities:
            raise BadHMPError(f"the Ray cluster has no {resource}.")
        units_per_job = 1 if uses_gpus else min(_CPUS_PER_JOB, *node_capacities)
        self.slot_count = sum(capacity // units_per_job for capacity in node_capacities)
        self._slice_arguments = ("cuda" if uses_gpus else "cpu", precision, SLICE_SECONDS)
        self._remote_function = ray.remote(
            **{f"num_{resource.lower()}s": units_per_job}, max_retries=_MAX_RETRIES
        )(_run_slice)
        self._dataset_references: dict[str, Any] = {}
        self._running: dict[Any, ScheduledJob] = {}

    def try_submit(self, scheduled: ScheduledJob) -> bool:
        if len(self._running) >= self.slot_count:
            return False
        digest = scheduled.dataset.digest
        if digest not in self._dataset_references:
            self._dataset_references[digest] = self._ray.put(scheduled.dataset)
        arguments = (
            scheduled.job,
            self._dataset_references[digest],
            *scheduled.read_inputs(),
            *self._slice_arguments,
        )
        self._running[self._remote_function.remote(*arguments)] = scheduled
        return True

    def poll(self) -> Iterator[tuple[ScheduledJob, int | JobOutput]]:
        (reference,), _ = self._ray.wait(list(self._running))
        scheduled = self._running.pop(reference)
        try:
            result = self._ray.get(reference)
        except self._ray.exceptions.RayError as error:
            raise BadHMPError(
                f"{scheduled.name} failed on the cluster: {getattr(error, 'cause', error)}"
            ) from error
        if isinstance(result, JobOutput):
            yield scheduled, result
        else:
            scheduled.save_snapshot(result[1])
            self.try_submit(scheduled)
            yield scheduled, result[0]


def _import_ray() -> Any:
    try:
        import ray
    except ImportError:
        raise BadHMPError("--ray needs Ray. Install badhmp with the extra: pip install '.[ray]'.") from None
    return ray


def serialize_factory(model: FactoryModel) -> FactoryModel:
    """Code outside site-packages is pickled by value, so workers run the code that was hashed."""
    cloudpickle = _import_ray().cloudpickle
    with ExitStack() as stack:
        for module in find_local_modules(model.factory):
            if module.__name__ not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            return replace(model, factory=cloudpickle.dumps(model.factory))
        except (TypeError, ValueError, RuntimeError, pickle.PicklingError) as error:
            raise InputError(
                f"{model.name}: cannot be sent to Ray workers ({error}). Create that object inside the "
                "factory, install the factory's package on every node, or omit --ray."
            ) from None


def _check_port_open(address: str) -> None:
    """Ray would retry an unreachable `address` for many minutes."""
    try:
        if (head_address := urlsplit(address if "//" in address else f"//{address}")).port:
            socket.create_connection(
                (head_address.hostname, head_address.port), _CONNECT_TIMEOUT_SECONDS
            ).close()
    except (OSError, ValueError) as error:
        raise BadHMPError(f"no Ray cluster answers at {address}: {error}") from None


def _initialize_ray(ray: Any, address: str) -> None:
    """Retries `ConnectionAbortedError`, which means that the head node could not start this client's server.

    The head node forks that server from a process with gRPC threads, and the child intermittently aborts.
    """
    for attempt_number in range(1, _MAX_CONNECT_ATTEMPTS + 1):
        # A path, because Ray Client deep-copies `runtime_env`, and a module cannot be copied.
        runtime_env = {"py_modules": [str(Path(__file__).parents[1])]}
        try:
            ray.init(address, runtime_env=runtime_env, log_to_driver=False, logging_level="ERROR")
            return
        except (OSError, ValueError, RuntimeError) as error:
            if attempt_number == _MAX_CONNECT_ATTEMPTS or not isinstance(error, ConnectionAbortedError):
                raise BadHMPError(f"could not connect to the Ray cluster at {address}: {error}") from None


@contextmanager
def connect_cluster(address: str, device: str = "auto", precision: str = "auto") -> Iterator[RayExecutor]:
    """Workers need the package's dependencies installed. The package itself is sent to them."""
    ray = _import_ray()
    if address.startswith("ray://") and not find_spec("grpc"):
        raise BadHMPError(f"--ray {address} needs ray[client]. Install the extra: pip install '.[ray]'.")
    if ray.is_initialized():
        raise BadHMPError(f"cannot connect to {address} while Ray is initialized. Call ray.shutdown() first.")
    _check_port_open(address)
    try:
        _initialize_ray(ray, address)
        yield RayExecutor(ray, device, precision)
    finally:
        # Also after a failed `ray.init`, which leaves client mode enabled for the whole process.
        ray.shutdown()


def create_executor(address: str | None, device: str, precision: str) -> AbstractContextManager[Executor]:
    """The executor for the cluster at `address`, or for the local machine if that is None."""
    return (
        connect_cluster(address, device, precision)
        if address
        else nullcontext(LocalExecutor(Hardware.resolve_all(device, precision)))
    )
