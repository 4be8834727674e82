"""Backdoor attacks, for testing defences. An attack is a trigger and a target."""

from badhmp.attacks.attack import ATTACKS, Attack, Hosts, Kind, Plan, Target, Trigger
from badhmp.attacks.poisoning import (
    PoisoningResult,
    add_optimized_source,
    check_ratio,
    choose_windows,
    make_attack,
    poison_dataset,
    poison_windows,
    sample_source,
    sample_sources,
)

__all__ = [
    "ATTACKS",
    "Attack",
    "Hosts",
    "Kind",
    "Plan",
    "PoisoningResult",
    "Target",
    "Trigger",
    "add_optimized_source",
    "check_ratio",
    "choose_windows",
    "make_attack",
    "poison_dataset",
    "poison_windows",
    "sample_source",
    "sample_sources",
]
