"""The result of an audit."""

from dataclasses import dataclass, field
from typing import Any

from badhmp.defences.setting import get_verdict
from badhmp.motion import Positions


@dataclass(frozen=True, eq=False)
class Suspect:
    """The candidate trigger with the highest score for one joint group."""

    limb: str
    """The group's specification."""
    score: float
    triggers: Positions
    """Directions of the group's bones, `(triggers, history, bones, 3)`, with the best first."""
    window: Positions
    """A trusted history with the best trigger, followed by the model's forecast."""
    untriggered: Positions
    """The same history and its forecast without the trigger."""
    influence_mm: float
    """Mean displacement that the trigger causes in the other joints' last forecast frame."""


@dataclass(frozen=True)
class Audit:
    suspects: list[Suspect] = field(default_factory=list)
    """In descending order of score."""
    threshold: float = 0.0
    search: str | None = None
    untested: str | None = None
    """Reason that the audit is inconclusive, or None if all checks ran."""

    @property
    def backdoors(self) -> list[Suspect]:
        return [suspect for suspect in self.suspects if suspect.score > self.threshold]

    @property
    def limb(self) -> str | None:
        return next((suspect.limb for suspect in self.backdoors), None)

    @property
    def verdict(self) -> str:
        return get_verdict(self.limb, self.untested)

    def summarize(self) -> dict[str, Any]:
        return {
            "verdict": self.verdict,
            "limb": self.limb,
            "limbs": [suspect.limb for suspect in self.backdoors],
            "untested": self.untested,
            "search": self.search,
            "threshold": self.threshold,
            "scores": {suspect.limb: round(suspect.score, 3) for suspect in self.suspects},
            "influence_mm": {suspect.limb: round(suspect.influence_mm, 1) for suspect in self.suspects},
        }
