"""Ask the requests' drafters what they offer for a step.

Where steps overlap, a drafter has not seen the tokens in flight. It guesses those too, and its
drafts are what follows them, at the chance that all of it comes true.
"""

from collections.abc import Callable, Mapping
from itertools import accumulate
from operator import mul
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from halolib.batching import Plan, Scheduler
from halolib.batching.table import Floats
from halolib.engine.core.pausing import Pauses
from halolib.engine.core.request_pool import RequestPool
from halolib.engine.core.synthetic_drafter import SyntheticDrafter
from halolib.executor.interface import UNREAD, Executor

FEWEST_ASKED, _MOST_ASKED = 4, 64  # drafters in one step
_WORTH_ASKING = 0.3  # the last chance of a drafter beyond the fewest
_ASKING_SHARE = 0.04  # of a step's time, while the device waits
_OVERLAPPED_ASKING_SHARE = 0.2
_AGEING = 0.01  # added to a drafter's last chance at each step, so that each has its turn


class Guess(NamedTuple):
    place: int  # in the step's rows
    token_ids: list[int]
    predicted: bool
    accepts: int  # as in `Drafts.accepts`

    def cut(self, count: int) -> "Guess":
        return Guess(self.place, self.token_ids[:count], self.predicted, min(self.accepts, count))


class Offers(NamedTuple):
    guesses: dict[int, Guess]  # by row
    chances: Floats  # as `DraftPlanner.choose` takes them


class Asker:
    """`pauses`, if the loop may take any, is told of every offer."""

    def __init__(
        self,
        scheduler: Scheduler,
        requests: RequestPool,
        executor: Executor,
        clock: Callable[[], float],
        pauses: Pauses | None,
    ) -> None:
        self._scheduler, self._requests, self._clock = scheduler, requests, clock
        self._max_drafts, self._overlaps = executor.max_drafts, executor.overlaps
        self._short_tokens: int = getattr(executor, "short_rope_tokens", None) or 0
        limits, self._pauses = executor.limits, pauses
        # A windowed layer's share of the pool has room for one page of tokens that are not sure.
        self._most_unsure = limits.page_tokens if limits.window_groups else 2 * self._max_drafts
        self._last_chance = np.zeros(limits.rows)

    def add(self, row: int) -> None:
        self._last_chance[row] = 1.0

    def ask(self, plan: Plan, most: int, step_ms: float, in_flight: Mapping[int, Guess]) -> Offers:
        """Up to `most` tokens from each of the likeliest drafters, for as long as there is time."""
        rows, last_chance, drafters = plan.rows, self._last_chance, self._requests.drafters
        offers, order = Offers({}, np.zeros((len(rows), self._max_drafts))), [0]
        if not most:
            return offers
        if len(rows) > 1:
            last_chance[rows] += _AGEING
            order = np.argsort(-last_chance[rows], kind="stable").tolist()
        share = _OVERLAPPED_ASKING_SHARE if self._overlaps else _ASKING_SHARE
        asked, until_ms = 0, self._clock() + share * step_ms
        for place in order:
            if (row := rows.item(place)) not in drafters:
                continue
            if asked >= FEWEST_ASKED and last_chance[row] < _WORTH_ASKING:
                break
            last_chance[row] = 0.0
            if (room := min(self._room(row, plan), most)) > 0 and (
                guess := self._offer(place, row, room, in_flight.get(row), offers.chances)
            ):
                offers.guesses[row], last_chance[row] = guess, offers.chances[place, 0]
            if (asked := asked + 1) == _MOST_ASKED or self._clock() > until_ms:
                break
        return offers

    def _room(self, row: int, plan: Plan) -> int:
        """The most drafts that a row may have, were all of those in flight to be accepted."""
        scheduler = self._scheduler
        known = scheduler.table.known_tokens.item(row)
        # Only a step with no drafts, in it or in flight, may reach a row's limit: that one frees
        # its pages as it is launched.
        most_known = scheduler.table.limit_tokens.item(row) - 1 - self._overlaps
        if known <= self._short_tokens:
            most_known = min(most_known, self._short_tokens)
        if plan.reserved_tokens is not None and not scheduler.best_effort[row]:
            most_known = min(most_known, plan.reserved_tokens.item(row))
        unsure = scheduler.unchecked_drafts.item(row)
        return min(most_known - known - 1, self._max_drafts, self._most_unsure - unsure)

    def _offer(
        self, place: int, row: int, room: int, earlier: Guess | None, chances: Floats
    ) -> Guess | None:
        scheduler, drafter = self._scheduler, self._requests.drafters[row]
        unsure = scheduler.unchecked_drafts.item(row)
        known = scheduler.table.known_tokens.item(row) - unsure
        text: NDArray[np.int32] = self._requests.input_batch.token_ids[row, :known]
        unread = int(text.item(-1) == UNREAD)
        draft = drafter.propose(text[: known - unread], unsure + unread + room)
        skipped, forced = unread, 0
        # By this guess, the drafts in flight are accepted as far as they agree with it.
        if draft and earlier and unsure:
            skipped += _common_length(earlier.token_ids, draft.token_ids)
            forced = earlier.accepts
        if self._pauses:
            self._pauses.offered(row, draft.chances if draft else (), skipped)
        if not (draft and (token_ids := draft.token_ids[skipped : skipped + room])):
            return None
        running = list(accumulate(draft.chances[: skipped + len(token_ids)], mul))
        chances[place, : len(token_ids)] = running[skipped:]
        accepts = -1
        if isinstance(drafter, SyntheticDrafter):
            accepts = _common_length(token_ids, drafter.text(known + forced, len(token_ids)))
        return Guess(place, token_ids, draft.predicted, accepts)


def _common_length(first: list[int], second: list[int]) -> int:
    for length, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return length
    return min(len(first), len(second))
