"""The schemas of the JSON files in `records/`. A key that may be absent defaults to `UNSET`."""

from pathlib import Path
from typing import Any, cast

from msgspec import UNSET, Struct, UnsetType, field

from badhmp import files
from badhmp.experiments.job_spec import RECORD_VERSION
from badhmp.experiments.paper import PaperModelKey
from badhmp.training.evaluation import ForecastErrors


class DeviceInfo(Struct, frozen=True):
    name: str
    precision: str
    kernel_backend: str | UnsetType = field(name="kernels", default=UNSET)


class BaseRecord(Struct, frozen=True, kw_only=True):
    version: int
    dataset: str
    is_synthetic: bool = field(name="synthetic")
    evaluation_split: str = field(name="scored_on")
    data_hash: str
    attack: str | None
    trigger_group: str | None = field(name="limb")
    """A specification for `resolve_group`."""
    ratio: float
    seed: int
    source_hash: str | None
    fingerprint: str
    device: DeviceInfo
    versions: dict[str, str]
    attack_hash: str | UnsetType = UNSET
    predictor_hash: str | UnsetType = UNSET
    """This and `attack_hash` are set for plug-ins and factories only."""


class StealthMetrics(Struct, frozen=True):
    pair_count: int = field(name="pairs")
    clean: dict[str, float] | None
    poisoned: dict[str, float] | None
    training_set: dict[str, float]


class TrainingRecord(BaseRecord, frozen=True, kw_only=True):
    """The result of a `TrainingJob` that has an attack, and therefore CDE and BDE."""

    model: str
    preset: str
    is_altered: bool = field(name="altered")
    """Whether `architecture` or `recipe` differs from the preset's."""
    defence: str | None
    architecture: dict[str, Any]
    recipe: dict[str, Any]
    fps: float
    step_count: int = field(name="steps")
    loss: float
    cde: ForecastErrors
    bde: ForecastErrors
    model_hash: str | UnsetType = UNSET
    """SHA-256 of the checkpoint."""
    stealth: StealthMetrics | UnsetType = UNSET
    windows_per_second: float | UnsetType | None = UNSET

    @property
    def model_key(self) -> PaperModelKey:
        return PaperModelKey(self.dataset, self.model, self.ratio, self.defence)


class BaseDefenceRecord(BaseRecord, frozen=True, kw_only=True, tag_field="kind"):
    defence: str
    defence_version: int | UnsetType = UNSET
    defence_parameters: dict[str, Any] | UnsetType = UNSET
    defence_hash: str | UnsetType = UNSET
    """Set if the defence has code from outside badhmp."""
    distribution_version: str | UnsetType = UNSET
    """Of the distribution that provides a plug-in defence."""
    sequence_number: int | UnsetType = UNSET
    """Orders the records of one directory by the time at which they were scheduled."""
    seconds: float | UnsetType = UNSET
    """The run time of the defence, including its audit."""
    verdict: str | UnsetType = UNSET
    untested_reason: str | UnsetType = field(name="untested", default=UNSET)

    @property
    def victim_key(self) -> tuple[object, ...]:
        """Identifies the data or model that was defended."""
        attack_key = self.attack, self.trigger_group, self.ratio, self.source_hash
        return self.data_hash, self.evaluation_split, self.seed, *attack_key


class ScanRecord(BaseDefenceRecord, frozen=True, kw_only=True, tag="scanner"):
    noise_mm: float = field(name="noise")
    flagged_groups: list[str] = field(name="limbs")
    count_unit: str = field(name="unit")
    """`windows` or `frames`."""
    poisoned_count: int = field(name="poisoned")
    clean_count: int = field(name="clean")
    true_positive_count: int = field(name="caught")
    false_positive_count: int = field(name="false")

    @property
    def victim_key(self) -> tuple[object, ...]:
        return *super().victim_key, self.noise_mm


class FinalErrors(Struct, frozen=True):
    """In mm at the last forecast frame. Without an attack there is only `cde`."""

    cde: float
    bde: float | UnsetType = UNSET
    other_joints_error: float | UnsetType = field(name="untouched", default=UNSET)
    """Of the joints that the trigger does not move, from a triggered history to the clean future."""
    target_joints_bde: float | UnsetType = field(name="target_bde", default=UNSET)
    """The BDE of the joints that the target moves."""
    eligible_count: int | UnsetType = field(name="eligible", default=UNSET)
    fired_count: int | UnsetType = field(name="fired", default=UNSET)
    """The attack success rate is this over `eligible_count`. See `scoring`."""


class ModelDefenceRecord(BaseDefenceRecord, frozen=True, kw_only=True):
    """If the defence could not run, its results are absent and `untested_reason` is set."""

    model: str
    preset: str
    is_altered: bool = field(name="altered")
    step_count: int = field(name="steps")
    width: int | UnsetType = UNSET
    """Unset for a factory's module."""
    model_hash: str | UnsetType = UNSET
    """SHA-256 of the checkpoint that was defended."""
    trusted_seconds: float | UnsetType = UNSET
    """The requested duration of held-out motion. If unset, the defence had a sample of training windows."""
    available_trusted_seconds: float | UnsetType = UNSET
    """The duration that the defence received, which is less if the held-out takes are shorter."""
    benign_errors: FinalErrors = field(name="benign")
    undefended_errors: FinalErrors = field(name="before")

    @property
    def victim_key(self) -> tuple[object, ...]:
        return *super().victim_key, self.model, self.preset, self.is_altered, self.step_count, self.width


class AuditRecord(ModelDefenceRecord, frozen=True, kw_only=True, tag="auditor"):
    top_group: str | UnsetType | None = field(name="found", default=UNSET)
    """The flagged group with the highest score."""
    flagged_groups: list[str] | UnsetType = field(name="limbs", default=UNSET)
    matching_groups: list[str] | UnsetType = UNSET
    """`trigger_group` and the limbs that move a joint of the trigger."""
    scores: dict[str, float] | UnsetType = UNSET
    search_method: str | UnsetType | None = field(name="search", default=UNSET)


class RepairRecord(ModelDefenceRecord, frozen=True, kw_only=True, tag="repairer"):
    repaired_errors: FinalErrors | UnsetType = field(name="after", default=UNSET)
    relearned_errors: FinalErrors | UnsetType = field(name="relearned", default=UNSET)
    relearned_benign_errors: FinalErrors | UnsetType = field(name="benign_relearned", default=UNSET)
    """This and `relearned_errors` are those of the benign and the repaired model after `Relearning`."""
    relearning_untested_reason: str | UnsetType = field(name="relearning_untested", default=UNSET)


class GuardRecord(ModelDefenceRecord, frozen=True, kw_only=True, tag="watcher"):
    clean_frame_count: int | UnsetType = field(name="frames", default=UNSET)
    false_positive_count: int | UnsetType = field(name="false", default=UNSET)
    false_episode_count: int | UnsetType = field(name="episodes", default=UNSET)
    clean_hours: float | UnsetType = field(name="hours", default=UNSET)
    latency_ms: float | UnsetType = UNSET
    activation_count: int | UnsetType = field(name="fires", default=UNSET)
    """The number of triggered histories that fire without the guard."""
    auroc: float | UnsetType = UNSET
    """Of the scores of those histories against the scores of the clean frames."""
    guarded_errors: FinalErrors | UnsetType = field(name="guarded", default=UNSET)
    true_positive_count: int | UnsetType = field(name="caught", default=UNSET)
    guarded_alarm_error: float | UnsetType = field(name="in_alarm", default=UNSET)
    benign_alarm_error: float | UnsetType = field(name="benign_in_alarm", default=UNSET)
    """This and `guarded_alarm_error` are `other_joints_error` on the histories that raise an alarm."""


DefenceRecord = ScanRecord | AuditRecord | RepairRecord | GuardRecord


def read_training_record(path: Path) -> TrainingRecord:
    return files.decode_versioned(path.read_bytes(), TrainingRecord, path, RECORD_VERSION)


def read_training_records(directory: Path) -> list[TrainingRecord]:
    return [read_training_record(path) for path in sorted(directory.glob("*.json"))]


def decode_defence_record(content: bytes, path: Path) -> DefenceRecord:
    return files.decode_versioned(content, cast(type[DefenceRecord], DefenceRecord), path, RECORD_VERSION)


def read_defence_records(directory: Path) -> list[DefenceRecord]:
    return [decode_defence_record(path.read_bytes(), path) for path in sorted(directory.glob("*.json"))]
