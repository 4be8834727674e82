"""Sampling the trusted motion that a defence of a model works with."""

from dataclasses import dataclass

import numpy as np

from badhmp.datasets import Windows
from badhmp.defences.setting import Setting, UntestableError
from badhmp.motion import Layout, Positions
from badhmp.motion.bones import compute_norms


@dataclass(frozen=True)
class TrustedSampler:
    max_window_count: int
    min_window_count: int = 64
    min_duration: int = 4
    """The number of distinct frames that is required, in window lengths."""
    min_displacement_mm: float = 1.0
    """Of the mean joint over a future."""

    def sample_windows(self, trusted: Windows, layout: Layout, setting: Setting) -> Positions:
        """`sample_motion` for a defence of joint groups. Raises `UntestableError` if there are none."""
        if not layout.skeleton.anchors and not setting.groups:
            raise UntestableError(layout.skeleton.unknown_limbs_reason)
        return self.sample_motion(trusted, layout, setting)

    def sample_motion(self, trusted: Windows, layout: Layout, setting: Setting) -> Positions:
        """Windows in random order. Raises `UntestableError` for too little data, or data without motion."""
        frame_count = np.count_nonzero(trusted.get_coverage_mask())
        min_frame_count = self.min_duration * layout.length
        if len(trusted) < self.min_window_count or frame_count < min_frame_count:
            raise UntestableError(
                f"trusted data has {len(trusted):,} windows and {frame_count:,} frames; "
                f"expected at least {self.min_window_count} windows and {min_frame_count:,} frames"
            )
        indices = setting.random().permutation(len(trusted))[: self.max_window_count]
        windows = trusted[indices]
        displacement = compute_norms(windows[:, -1] - windows[:, layout.history - 1]).mean()
        if displacement < self.min_displacement_mm:
            raise UntestableError(
                f"trusted data does not move: its mean displacement is {displacement:.2g} mm; "
                f"expected at least {self.min_displacement_mm:g} mm"
            )
        return windows
