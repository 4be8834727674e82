"""The position and facing direction of a body. All functions accept NumPy arrays and PyTorch tensors."""

from dataclasses import dataclass
from typing import Any, Self

from badhmp.motion.motion import Layout
from badhmp.motion.skeleton import Skeleton


def _rotate_about_y[Array: Any](vectors: Array, cosine: Array, sine: Array) -> Array:
    rotated: Array = vectors * 1
    rotated[..., 0] = cosine * vectors[..., 0] + sine * vectors[..., 2]
    rotated[..., 2] = cosine * vectors[..., 2] - sine * vectors[..., 0]
    return rotated


@dataclass(frozen=True)
class Heading[Array: Any]:
    """The local frame of each pose: its origin between the hips, Y up, and X to the body's left.

    It depends on no joint below a shoulder or hip, so moving a limb does not move it. Without known hips the
    origin is the root, and without any pair of limbs the axes are the world's.
    """

    origin: Array
    cosine: Array
    sine: Array

    @classmethod
    def from_poses(cls, poses: Array, skeleton: Skeleton) -> Self:
        """`poses` is `(..., frames, joints, 3)`. A heading of one frame broadcasts over any frame count."""

        def get_joint(index: int) -> Any:
            return poses[..., index : index + 1, :]

        pairs = {
            kind: (get_joint(skeleton.anchors[f"left_{kind}"]), get_joint(skeleton.anchors[f"right_{kind}"]))
            for kind in ("leg", "arm")
            if {f"left_{kind}", f"right_{kind}"} <= set(skeleton.anchors)
        }
        origin: Any = sum(pairs["leg"]) / 2 if "leg" in pairs else get_joint(skeleton.topological_order[0])
        lateral_axis: Any = sum((left - right for left, right in pairs.values()), origin * 0)
        # The epsilon selects the world axes if the left and right joints coincide.
        x, z = lateral_axis[..., 0] + 1e-3, lateral_axis[..., 2]
        length = (x * x + z * z + 1e-16) ** 0.5
        return cls(origin, x / length, z / length)

    def to_local(self, positions: Array) -> Array:
        return self.rotate_to_local(positions - self.origin)

    def rotate_to_local(self, vectors: Array) -> Array:
        """From world axes to local axes."""
        rotated: Array = _rotate_about_y(vectors, self.cosine, self.sine)
        return rotated

    def rotate_to_world(self, vectors: Array) -> Array:
        """From local axes to world axes."""
        rotated: Array = _rotate_about_y(vectors, self.cosine, -self.sine)
        return rotated

    def to_world(self, positions: Array) -> Array:
        world_positions: Array = self.rotate_to_world(positions) + self.origin
        return world_positions


def compute_heading[Array: Any](windows: Array, layout: Layout) -> Heading[Array] | None:
    """The heading at the last observed frame of windows or histories. None without root motion."""
    history_length = layout.history
    return (
        Heading.from_poses(windows[..., history_length - 1 : history_length, :, :], layout.skeleton)
        if layout.has_root_motion
        else None
    )


def to_local_frame[Array: Any](windows: Array, layout: Layout) -> Array:
    """Makes `windows` relative to the last observed position and heading, as model inputs are."""
    heading = compute_heading(windows, layout)
    return heading.to_local(windows) if heading else windows
