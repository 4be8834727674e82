"""The JSON schemas of a skeleton and a layout in model files."""

from typing import Annotated

import msgspec

from badhmp.motion import Convention, Layout, Skeleton
from badhmp.predictors.limits import check_layout

_JointIndexKey = Annotated[str, msgspec.Meta(pattern="^[0-9]{1,9}$")]


class SkeletonSchema(msgspec.Struct, forbid_unknown_fields=True):
    joint_names: list[str]
    parents: list[int]
    anchors: dict[str, int] = msgspec.field(default_factory=dict)
    constant: tuple[int, ...] = ()
    copied: dict[_JointIndexKey, int] = msgspec.field(default_factory=dict)

    def to_skeleton(self) -> Skeleton:
        return Skeleton.from_dict(msgspec.structs.asdict(self))


class _StoredSkeletonSchema(SkeletonSchema):
    groups: dict[str, list[int]] = msgspec.field(default_factory=dict)


class _ConventionSchema(msgspec.Struct, forbid_unknown_fields=True):
    """An integer is not converted to a float, so that the layout encodes to the same bytes again."""

    time_scale: int | float = Convention.time_scale
    body_scale: int | float = Convention.body_scale
    root: str = Convention.root


class LayoutSchema(msgspec.Struct):
    """The result of `Layout.to_dict`."""

    skeleton: _StoredSkeletonSchema
    fps: float
    history: int
    future: int
    convention: _ConventionSchema = msgspec.field(default_factory=_ConventionSchema)

    def to_layout(self) -> Layout:
        """Raises `InputError` if the layout is invalid or exceeds a size limit."""
        convention = Convention(**msgspec.structs.asdict(self.convention))
        layout = Layout(self.skeleton.to_skeleton(), self.fps, self.history, self.future, convention)
        check_layout(layout)
        return layout
