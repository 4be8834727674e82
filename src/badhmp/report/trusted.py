"""The sentences about the trusted motion that a defence of a model used."""

from collections.abc import Mapping
from typing import Any


def format_trusted_lines(result: Mapping[str, Any]) -> list[str]:
    source = "validation takes" if result["trusted_split"] == "validation" else "training split"
    lines = [f"Trusted motion: {result['trusted_seconds']:,.0f} s, from the data's {source}."]
    if result["trusted_in_training"]:
        lines.append(
            "That is the model's own training data, so it may contain the poison, and the errors on it are "
            "optimistic. Pass --data with motion that was not in the training set."
        )
    return lines
