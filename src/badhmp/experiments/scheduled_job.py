"""A job with its dataset and its files. Only the driver process accesses those files."""

import warnings
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from badhmp import files
from badhmp.datasets import Dataset
from badhmp.errors import InputError
from badhmp.experiments.job_spec import JobOutput, JobSpec, RecordFields
from badhmp.training import checkpoint
from badhmp.training.snapshot import STEP_KEY, SnapshotError, decode_snapshot


@dataclass(frozen=True, eq=False)
class ScheduledJob:
    job: JobSpec
    dataset: Dataset
    path: Path
    """The output file."""
    dependencies: tuple["ScheduledJob", ...] = ()
    """The jobs whose outputs are this job's inputs."""

    @property
    def name(self) -> str:
        return self.path.stem

    @cached_property
    def fingerprint(self) -> str:
        return self.job.compute_fingerprint(self.dataset)

    @cached_property
    def step_count(self) -> int:
        return self.job.count_steps(self.dataset)

    @property
    def _snapshot_path(self) -> Path:
        return self.path.with_name(f".{self.name}.{self.fingerprint}.resume.safetensors")

    def _read_snapshot(self) -> tuple[bytes | None, int]:
        """The snapshot and its step, or None and 0 if there is no valid one."""
        if self._snapshot_path.exists():
            content = self._snapshot_path.read_bytes()
            try:
                return content, int(decode_snapshot(content, self.fingerprint)[STEP_KEY])
            except SnapshotError as error:
                warnings.warn(f"{self._snapshot_path}: {error}. Training restarts at step 0.", stacklevel=1)
        return None, 0

    def count_remaining_steps(self) -> int:
        return self.step_count - self._read_snapshot()[1]

    def read_record(self) -> RecordFields | None:
        """The record in the output file, or None if that is missing, invalid or has another fingerprint."""
        try:
            checkpoint.check_file(self.path)
            record = self.job.decode_record(self.path.read_bytes(), self.path)
        except InputError:
            return None
        return record if record.get("fingerprint") == self.fingerprint else None

    def check_output_available(self, *sidecar_paths: Path, overwrite: bool) -> None:
        """Raise `InputError` if the output file or `sidecar_paths` belong to another job."""
        if not self.read_record():
            reason = "already exists, from other data or settings"
            files.check_output_available(self.path, *sidecar_paths, overwrite=overwrite, reason=reason)

    def read_inputs(self) -> tuple[list[bytes], bytes | None]:
        """The `inputs` and `snapshot` arguments of `run_job`."""
        return [dependency.path.read_bytes() for dependency in self.dependencies], self._read_snapshot()[0]

    def save_snapshot(self, snapshot: bytes) -> None:
        files.write_file(self._snapshot_path, snapshot)

    def discard_snapshot(self) -> None:
        self._snapshot_path.unlink(missing_ok=True)

    def invalidate(self) -> None:
        """Force recomputation. The existing output is kept, marked stale, until `save_output` replaces it."""
        files.mark_stale(self.path)
        self.discard_snapshot()

    def save_output(self, output: JobOutput) -> RecordFields:
        record = self.job.decode_record(output.content, self.path)
        files.write_file(self.path, output.content)
        files.get_stale_path(self.path).unlink(missing_ok=True)
        self.discard_snapshot()
        throughput = output.windows_per_second
        return record | {"windows_per_second": throughput and round(throughput, 1)}
