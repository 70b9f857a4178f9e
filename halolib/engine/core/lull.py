"""Spare the host the planning of drafts while a few requests have nothing likely to offer.

On a small model the host limits the steps, so whatever it does in vain slows a reply.
"""

from math import ceil

_STEPS_PER_STRIDE = 3  # after each so many unlikely steps, the drafters are asked more rarely
_ASKING_EVERY_MS = 3.5  # to ask one takes about 1% of this


class Lull:
    """A run of steps in which no draft was worth checking."""

    def __init__(self, rows: int, least_tokens: float, step_ms: float) -> None:
        self.rows, self.least_tokens = rows, least_tokens
        self._longest_stride, self._steps, self._next = ceil(_ASKING_EVERY_MS / step_ms), 0, 0

    def asks_now(self) -> bool:
        """Count a step, and say whether the drafters should be asked in it."""
        self._steps += 1
        if self._steps < self._next:
            return False
        self._next = self._steps + min(1 + self._steps // _STEPS_PER_STRIDE, self._longest_stride)
        return True
