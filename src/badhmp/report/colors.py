"""From Okabe and Ito's palette, which color-blind readers can distinguish."""

GRAY, BLUE, VERMILION, GREEN, ORANGE, PURPLE = (
    "#8a8a8a",
    "#0072b2",
    "#d55e00",
    "#009e73",
    "#e69f00",
    "#cc79a7",
)
SERIES_COLORS = (BLUE, VERMILION, GREEN, PURPLE)
