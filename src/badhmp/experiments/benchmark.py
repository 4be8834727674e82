"""The jobs of a benchmark of attacks against defences, in one output directory.

`records/` has the results. `models/` has the checkpoints and audits, which serve only to resume.
"""

import glob
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from badhmp.attacks import make_attack, sample_sources
from badhmp.datasets import Dataset
from badhmp.datasets.trusted import DEFAULT_TRUSTED_SECONDS, hold_out_trusted, select_trusted_windows
from badhmp.errors import InputError
from badhmp.experiments.audit_job import AuditJob
from badhmp.experiments.defence_job import DefenceJob
from badhmp.experiments.defence_spec import DefenceSpec
from badhmp.experiments.job_spec import JobSpec
from badhmp.experiments.record_selection import find_highest_versions, select_current_records, split_identity
from badhmp.experiments.records import read_defence_records
from badhmp.experiments.scheduled_job import ScheduledJob
from badhmp.experiments.training_job import TrainingJob

NO_ATTACK = "none"


def add_attack(
    benign_job: TrainingJob, dataset: Dataset, attack_name: str, trigger_group: str, ratio: float
) -> TrainingJob:
    """The victim's job, or `benign_job` for `NO_ATTACK`. The seed selects sources among the test windows."""
    if attack_name == NO_ATTACK:
        return benign_job
    sources = sample_sources(dataset, attack_name, benign_job.seed, None, limb=trigger_group)
    return replace(
        benign_job, attack=make_attack(attack_name, dataset.layout, trigger_group, sources), ratio=ratio
    )


class BenchmarkPlanner:
    """Schedules jobs against the records that `directory` has on construction.

    A scanner gets the whole training split. Models train on what `hold_out_trusted` leaves of it.
    """

    def __init__(
        self, directory: Path, dataset: Dataset, trusted_seconds: float = DEFAULT_TRUSTED_SECONDS
    ) -> None:
        self._directory, self._dataset, self._trusted_seconds = directory, dataset, float(trusted_seconds)
        self.records = read_defence_records(directory / "records")
        self._sequence_number = 1 + max((record.sequence_number or 0 for record in self.records), default=0)
        self._highest_versions = find_highest_versions(self.records)
        self._current_fingerprints = {record.fingerprint for record in select_current_records(self.records)}
        self._jobs_by_path: dict[Path, ScheduledJob] = {}

    @cached_property
    def _model_dataset(self) -> Dataset:
        dataset = hold_out_trusted(self._dataset)
        select_trusted_windows(dataset, self._trusted_seconds)  # Rejects the duration before any training.
        return dataset

    def _schedule_job(self, job: JobSpec, name: str, *dependencies: ScheduledJob) -> ScheduledJob:
        """Equal jobs get the same `ScheduledJob`, so each runs once."""
        subdirectory, suffix = (
            ("records", "json") if isinstance(job, DefenceJob) else ("models", "safetensors")
        )
        is_scan = isinstance(job, DefenceJob) and not job.needs_models
        dataset = self._dataset if is_scan else self._model_dataset
        path = self._directory / subdirectory / f"{name}-{job.compute_fingerprint(dataset)}.{suffix}"
        return self._jobs_by_path.setdefault(path, ScheduledJob(job, dataset, path, dependencies))

    def _check_version(self, spec: DefenceSpec) -> None:
        variant, version = split_identity(
            spec.name, spec.identity["defence_version"], spec.identity["defence_parameters"]
        )
        if (highest_version := self._highest_versions.get(variant, version)) > version:
            recorded, requested = (".".join(map(str, parts)) for parts in (highest_version, version))
            raise InputError(
                f"{self._directory}: has records of {spec.name} version {recorded}, which supersede those "
                f"of the requested version {requested}. Choose another --out."
            )

    def schedule_models(self, benign_job: TrainingJob, training_job: TrainingJob) -> list[ScheduledJob]:
        """The benign model, followed by the victim if `training_job` has an attack."""
        benign = self._schedule_job(benign_job, "benign")
        attack = training_job.attack
        return [benign, self._schedule_job(training_job, attack.name)] if attack else [benign]

    def schedule_defence(
        self,
        spec: DefenceSpec,
        training_job: TrainingJob,
        models: Sequence[ScheduledJob],
        noise_mm: float = 0,
    ) -> ScheduledJob:
        """`models` are those that `schedule_models` returns for `training_job`."""
        self._check_version(spec)
        job = DefenceJob(spec, training_job, noise_mm, self._trusted_seconds, self._sequence_number)
        dependencies = list(models) if job.needs_models else []
        if auditor := spec.audit_source:
            audit_job = AuditJob(
                auditor,
                models[-1].fingerprint,
                training_job.seed,
                self._trusted_seconds,
                training_job.factory_model,
            )
            dependencies.append(self._schedule_job(audit_job, _get_audit_prefix(models[-1]), models[-1]))
        attack_name = training_job.attack.name if training_job.attack else NO_ATTACK
        return self._schedule_job(job, f"{attack_name}-{spec.name}", *dependencies)

    def plan_jobs(
        self,
        benign_job: TrainingJob,
        attacks: Iterable[str],
        defences: Sequence[DefenceSpec],
        trigger_group: str,
        ratio: float,
        noise_mm: float = 0.0,
        *,
        overwrite: bool = False,
    ) -> list[ScheduledJob]:
        """The defence jobs that have no current record, or all with `overwrite`, and their dependencies."""
        defence_jobs, needs_models = [], any(spec.needs_models for spec in defences)
        for attack_name in attacks:
            training_job = add_attack(benign_job, self._dataset, attack_name, trigger_group, ratio)
            models = self.schedule_models(benign_job, training_job) if needs_models else []
            defence_jobs += [self.schedule_defence(spec, training_job, models, noise_mm) for spec in defences]
        return include_dependencies(
            job for job in defence_jobs if overwrite or job.fingerprint not in self._current_fingerprints
        )


def _get_audit_prefix(model: ScheduledJob) -> str:
    return f"audit-{model.name}"


def include_dependencies(defence_jobs: Iterable[ScheduledJob]) -> list[ScheduledJob]:
    """Each job once, after its dependencies."""
    return list(dict.fromkeys(job for last in defence_jobs for job in (*last.dependencies, last)))


def invalidate_outputs(planned_jobs: Iterable[ScheduledJob], *, overwrite: bool) -> list[ScheduledJob]:
    """Invalidate the outputs that `planned_jobs` must not reuse, and return the jobs that remain to run."""
    pending_jobs = []
    for scheduled in planned_jobs:
        # A planned defence job can have a superseded record, if an edit was reverted.
        if overwrite or isinstance(scheduled.job, DefenceJob):
            scheduled.invalidate()
        if scheduled.read_record():
            continue
        pending_jobs.append(scheduled)
        if isinstance(scheduled.job, TrainingJob):
            # Retraining can give other weights, to which the earlier audits do not apply.
            for path in scheduled.path.parent.glob(f"{glob.escape(_get_audit_prefix(scheduled))}-*"):
                path.unlink()
    return pending_jobs
