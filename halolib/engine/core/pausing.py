"""Decide whether to read a running step's tokens before planning the next, and not overlap them.

A drafter that has not seen the tokens in flight must guess them too, so each miss wastes the next
step's drafts as well. A *pause* avoids that, but the device idles while the host plans.
"""

from collections.abc import Sequence
from itertools import accumulate
from math import prod
from operator import mul

from halolib.batching.drafts import LEAST_CHANCE, DraftPlan, Spare
from halolib.batching.table import Ints

_MOST_ROWS = 16  # with more, drafts are no longer nearly free, so fewer are checked than offered
_LEAST_GAIN = 0.05  # in tokens per millisecond, since the chances are only estimates
_AFTER_A_MISS = 0.6  # a draft is then shorter than the drafter's mean
_LEARNING = 0.3  # the weight of the newest in each moving average
_LEAST_IDLE_MS = 0.15  # a simulation's host takes no time


class Pauses:
    """Call `offered` for each drafter that a step asks, and then `pays` once."""

    def __init__(self, rows: int, max_drafts: int) -> None:
        self._max_drafts = max_drafts
        self.idle_ms = _LEAST_IDLE_MS  # the host's time from a step's end to the next's start
        self._masking_ms: float | None = None  # its time for logits processors, after that
        self._surplus = [0.0] * rows  # the accepted drafts to expect of a drafter that has seen all
        # By row: the chances from this step's token on.
        self._ahead: dict[int, Sequence[float]] = {}

    def add(self, row: int) -> None:
        self._surplus[row] = 0.0

    def launched(self, took_ms: float, *, masked: bool) -> None:
        """Learn the host's time from a step's end until it has launched the next, and `masked`."""
        if masked:
            masking_ms = max(took_ms - self.idle_ms, 0.0)
            before_ms = masking_ms if self._masking_ms is None else self._masking_ms
            self._masking_ms = before_ms + _LEARNING * (masking_ms - before_ms)
        else:
            took_ms = min(max(took_ms, _LEAST_IDLE_MS), 3 * self.idle_ms)  # it may be a stall
            self.idle_ms += _LEARNING * (took_ms - self.idle_ms)

    def offered(self, row: int, chances: Sequence[float], in_flight: int) -> None:
        """Note a draft's chances. The first `in_flight` are for a running step's tokens."""
        running = accumulate(chances[: self._max_drafts], mul)
        expected = sum(chance for chance in running if chance >= LEAST_CHANCE)
        self._surplus[row] += _LEARNING * (expected - self._surplus[row])
        self._ahead[row] = chances[in_flight:]

    def pays(self, rows: Ints, drafts: DraftPlan | None, spare: Spare, device_ms: float) -> bool:
        """Whether to pause after a step of these rows."""
        ahead, self._ahead = self._ahead, {}
        if len(rows) > _MOST_ROWS:
            return False
        overlapped = paused = float(len(rows))  # the next step's expected tokens
        for place, row in enumerate(rows.tolist()):
            if row not in ahead:
                continue
            surplus = max(self._surplus[row] - spare.least_tokens, 0.0)
            foreseen = self._foreseen(ahead[row], drafts.counts.item(place) if drafts else 0)
            overlapped += surplus * foreseen
            paused += surplus * (foreseen + _AFTER_A_MISS * (1 - foreseen))
        masking_ms = 0.0
        if spare.masks_ms:  # Until a pause has timed it, assume that it hides the device's time.
            masking_ms = device_ms if self._masking_ms is None else self._masking_ms
        overlapped_ms = max(self.idle_ms + masking_ms, device_ms)
        paused_ms = self.idle_ms + max(masking_ms, device_ms)
        return paused * overlapped_ms > (1 + _LEAST_GAIN) * overlapped * paused_ms

    def _foreseen(self, chances: Sequence[float], drafts: int) -> float:
        """The chance that the drafter guesses a step's drafts, and the token that follows them."""
        if len(chances) > drafts:
            return prod(chances[: drafts + 1])
        return prod(chances) * chances[-1] if drafts == self._max_drafts else 0.0
