"""Decides on which alarm frames of a stream to search for the joint group, which costs several passes."""

import math

_MAX_GAP_SECONDS = 1.0
"""An alarm that follows the last one within this time continues its episode."""
_MAX_AGE_SECONDS = 5.0
_MAX_SCORE_RATIO = 2.0
"""A search is repeated after that time, or when the score has grown by this factor."""


class AlarmEpisode:
    def __init__(self) -> None:
        self.limb: str | None = None
        """The result of the last search."""
        self._alarm_time = self._search_time = -math.inf
        self._search_score = 0.0

    def record_alarm(self, time: float | None, score: float) -> bool:
        """Returns whether this alarm needs a search. `time` is None in a window set, where each does."""
        if time is None:
            self._alarm_time = -math.inf
            return True
        needs_search = not (
            0 <= time - self._alarm_time <= _MAX_GAP_SECONDS
            and time - self._search_time <= _MAX_AGE_SECONDS
            and score <= _MAX_SCORE_RATIO * self._search_score
        )
        self._alarm_time = time
        if needs_search:
            self._search_time, self._search_score = time, score
        return needs_search
