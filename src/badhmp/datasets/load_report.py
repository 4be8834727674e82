"""How input files were read, and what was excluded from the dataset."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Self


class SplitMethod(StrEnum):
    """How takes were assigned to splits. The values are displayed by `data info`."""

    DIRECTORY = "by the directories train, val and test"
    SUBJECT = "by subject"
    TAKE = "by take"
    NONE = "none: one take"


class SkipReason(StrEnum):
    """Why a file contributes no window. The values are stored in dataset files."""

    NOT_MOTION = "not-motion"
    DUPLICATE = "duplicate"
    TOO_SHORT = "too-short"
    UNREADABLE = "unreadable"
    UNSUPPORTED_FORMAT = "unsupported-format"
    HIDDEN = "hidden"


_UNREAD_REASONS = (SkipReason.UNREADABLE, SkipReason.UNSUPPORTED_FORMAT, SkipReason.HIDDEN)


@dataclass(frozen=True)
class SkippedFile:
    name: str
    """Path relative to the input directory or archive."""
    reason: SkipReason
    message: str
    """For display after `name`."""
    duplicate_of: str | None = None


@dataclass(frozen=True, kw_only=True)
class LoadReport:
    skipped_files: Sequence[SkippedFile] = ()
    incomplete_seconds: Sequence[float] = ()
    """For each gap that was cut out, the duration of its frames that have some joints but not all."""
    resolved_metadata: Mapping[str, list[dict[str, Any]]] = field(default_factory=dict)
    """For `units`, `up` and `fps`: each value, its reason and its file count. Empty for a stored dataset."""
    skeleton_origin: str | None = None
    filled_gap_count: int = 0
    cut_gaps: Mapping[str, list[tuple[int, int]]] = field(default_factory=dict)
    """The first and last frame of each gap, by file."""
    discontinuities: Mapping[str, list[int]] = field(default_factory=dict)
    """The frames at which a clock jump or a change of person splits a take, by file."""
    rest_pose_count: int = 0
    split_method: SplitMethod | None = None

    @property
    def unread_files(self) -> list[SkippedFile]:
        """The skipped files that may contain motion which the dataset lacks."""
        return [file for file in self.skipped_files if file.reason in _UNREAD_REASONS]

    @property
    def dropped_seconds(self) -> float:
        return round(sum(self.incomplete_seconds), 3)

    def to_dict(self) -> dict[str, Any]:
        """The report's keys in the result of `data_info`."""
        result: dict[str, Any] = {}
        if self.resolved_metadata:
            result = {
                "taken": dict(self.resolved_metadata),
                "skeleton_from": self.skeleton_origin,
                "gaps_filled": self.filled_gap_count,
                "gaps_cut": dict(self.cut_gaps),
                "discontinuities": dict(self.discontinuities),
                "rest_poses_dropped": self.rest_pose_count,
            }
        if self.resolved_metadata or self.skipped_files or self.incomplete_seconds:
            result["dropped_seconds"] = self.dropped_seconds
            result["passed_over"] = {file.name: file.message for file in self.skipped_files}
        if self.split_method:
            result["split"] = self.split_method.value
        return result

    def to_header(self) -> dict[str, Any]:
        """The header entries with which a dataset file records the motion that it lacks."""
        entries: dict[str, Any] = {
            "unread_files": [
                {"name": file.name, "reason": file.reason.value, "message": file.message}
                for file in self.unread_files
            ],
            "incomplete_seconds": list(self.incomplete_seconds),
        }
        return {key: value for key, value in entries.items() if value}

    @classmethod
    def from_header(cls, header: Mapping[str, Any]) -> Self:
        durations = [float(seconds) for seconds in header.get("incomplete_seconds", ())]
        if invalid := [seconds for seconds in durations if not 0 <= seconds < 1e12]:
            raise ValueError(f"incomplete_seconds must be finite and non-negative, got {invalid[0]}.")
        return cls(
            skipped_files=[
                SkippedFile(str(file["name"]), SkipReason(file["reason"]), str(file["message"]))
                for file in header.get("unread_files", ())
            ],
            incomplete_seconds=durations,
        )
