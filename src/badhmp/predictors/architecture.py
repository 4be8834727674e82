"""A network's hyperparameters, as a checkpoint stores them."""

from dataclasses import dataclass

from badhmp.predictors.validation import (
    BOOLEAN,
    NON_NEGATIVE,
    POSITIVE,
    Constraint,
    allow_none,
    check_fields,
    require_integer,
    require_range,
)

_CONSTRAINTS = {
    "model": Constraint("a non-empty string", lambda value: isinstance(value, str) and bool(value)),
    "width": require_integer(1),
    "blocks": require_integer(1, 1024),
    "coefficients": require_integer(1),
    "dropout": require_range(0, 0.99),
    "context": require_integer(1),
    "step": allow_none(require_integer(1)),
    "output_scale": POSITIVE,
    "pose_scale": NON_NEGATIVE,
    "velocities": BOOLEAN,
}


@dataclass(frozen=True)
class Architecture:
    model: str
    width: int = 256
    blocks: int = 12
    coefficients: int = 35
    """Maximum number of DCT coefficients."""
    dropout: float = 0.5
    context: int = 50
    """Maximum number of observed frames that the network reads, counted back from the last."""
    step: int | None = None
    """Frames forecast per step. If it is less than the future, the forecast is autoregressive."""
    output_scale: float = 1.0
    """mm per unit of the network's output."""
    pose_scale: float = 1.0
    """Scale of the first input coefficient, so that the pose does not dominate the motion."""
    velocities: bool = False
    """Whether the input is the last pose and the DCT of velocities, and the output is velocities."""

    def __post_init__(self) -> None:
        check_fields(self, _CONSTRAINTS)
