"""The `description` argument of functions that take data for a model, but no model."""

from typing import TYPE_CHECKING

from badhmp.motion import Layout

if TYPE_CHECKING:
    from badhmp.api.module_loader import Description


def load_model_layout(description: "Description | None") -> Layout | None:
    """The layout whose frame rate and window length recordings are given, or None for the default."""
    if description is None:
        return None
    from badhmp.predictors.external.model_spec import ModelSpec  # Imports PyTorch, which takes seconds.

    return ModelSpec.load(description).layout
