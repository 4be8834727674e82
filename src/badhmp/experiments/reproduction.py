"""The jobs that reproduce the paper, in one output directory. Tables with the same model share its job."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path

from badhmp import files
from badhmp.attacks import make_attack, sample_source
from badhmp.datasets import Dataset
from badhmp.errors import InputError
from badhmp.experiments import paper
from badhmp.experiments.clips import Clips, make_clips, read_clips, write_clips
from badhmp.experiments.executor import Executor, run_jobs
from badhmp.experiments.paper import PaperModelKey
from badhmp.experiments.records import TrainingRecord, read_training_record, read_training_records
from badhmp.experiments.scheduled_job import ScheduledJob
from badhmp.experiments.training_job import TrainingJob
from badhmp.predictors.hardware import Hardware
from badhmp.training.checkpoint import read_checkpoint
from badhmp.training.recipes import find_preset


def get_model_keys(tables: Iterable[str]) -> list[PaperModelKey]:
    requested = {table.strip().upper() for table in tables}
    if not requested or not requested <= set(paper.TABLES):
        raise InputError(
            f"unknown tables {sorted(requested)}. Choose from {', '.join(sorted(paper.TABLES))}."
        )
    return list(
        dict.fromkeys(key for name, keys in paper.TABLES.items() if name in requested for key in keys)
    )


class Reproduction:
    """`records/` has the results. `models/` is needed only to resume, and to fine-tune a victim."""

    def __init__(self, directory: Path, preset: str) -> None:
        find_preset("ltd", preset)
        self.directory, self.preset = directory, preset
        self._records_directory = directory / "records"

    def _format_job_name(self, key: PaperModelKey, seed: int) -> str:
        parts = self.preset, key.dataset, key.model, f"ratio{key.ratio * 100:02.0f}", key.defence
        return "-".join([*filter(None, parts), f"seed{seed}"])

    def _get_record_path(self, scheduled: ScheduledJob) -> Path:
        return self._records_directory / f"{scheduled.name}.json"

    def plan_jobs(
        self,
        datasets: Mapping[str, Dataset],
        model_keys: Sequence[PaperModelKey],
        seeds: Iterable[int],
        step_count: int | None = None,
    ) -> list[ScheduledJob]:
        """A seed also selects the attack's source. In `model_keys`, a victim precedes its fine-tuning."""
        jobs: dict[tuple[PaperModelKey, int], ScheduledJob] = {}
        for seed, key in product(seeds, [key for key in model_keys if key.dataset in datasets]):
            dataset = datasets[key.dataset]
            architecture, recipe = find_preset(key.model, self.preset)
            attack = make_attack("badhmp", dataset.layout, paper.LIMB, sample_source(dataset, seed))
            job = TrainingJob(
                self.preset, architecture, recipe.with_overrides(steps=step_count), seed, attack, key.ratio
            )
            dependencies = (jobs[replace(key, defence=None), seed],) if key.defence else ()
            if dependencies:
                job = replace(job, recipe=job.recipe.to_fine_tuning(), victim=job)
            path = self.directory / "models" / f"{self._format_job_name(key, seed)}.safetensors"
            jobs[key, seed] = ScheduledJob(job, dataset, path, dependencies)
        return list(jobs.values())

    def find_pending_jobs(
        self, jobs: Sequence[ScheduledJob], *, overwrite: bool = False
    ) -> list[ScheduledJob]:
        """The jobs without a record, and their dependencies without a checkpoint."""
        unrecorded = [job for job in jobs if not self._is_recorded(job, overwrite)]
        dependencies = {dependency for job in unrecorded for dependency in job.dependencies}
        return [job for job in jobs if job in unrecorded or (job in dependencies and not job.read_record())]

    def _is_recorded(self, scheduled: ScheduledJob, overwrite: bool) -> bool:
        path = self._get_record_path(scheduled)
        if path.exists() and read_training_record(path).fingerprint == scheduled.fingerprint:
            return True
        scheduled.check_output_available(path, overwrite=overwrite)
        return False

    def train_models(
        self, jobs: Sequence[ScheduledJob], executor: Executor, *, show_progress: bool = False
    ) -> None:
        for scheduled, record in run_jobs(jobs, executor, show_progress=show_progress):
            job, record_path = scheduled.job, self._get_record_path(scheduled)
            assert isinstance(job, TrainingJob) and job.attack
            if scheduled.name == self._format_job_name(paper.FIGURE_MODEL, job.seed):
                victim = read_checkpoint(scheduled.path).model(Hardware.resolve_first("cpu"))
                clips = make_clips(scheduled.dataset, job.attack, victim)
                write_clips(record_path.with_suffix(".clips.npz"), clips)
            files.write_json(record_path, record)

    def load_records(self) -> list[TrainingRecord]:
        """The records of this preset and of the paper's predictors."""
        records = read_training_records(self._records_directory)
        return [record for record in records if record.preset == self.preset and record.model in paper.MODELS]

    def load_clips(self) -> Clips | None:
        paths = sorted(self._records_directory.glob(f"{self.preset}-*.clips.npz"))
        return read_clips(paths[0]) if paths else None
