"""Turn the offers of drafters that pay into a step's drafts, and learn from how each step went."""

from collections import deque
from collections.abc import Callable
from math import inf
from typing import NamedTuple

import numpy as np

from halolib.batching import LaunchedStep, Plan, Scheduler
from halolib.batching.drafts import DraftPlan, DraftPlanner, Spare
from halolib.batching.table import Floats, Ints
from halolib.engine.core.drafting import Drafter
from halolib.engine.core.lull import Lull
from halolib.engine.core.messages import CheckedDraft, Request
from halolib.engine.core.offers import FEWEST_ASKED, Asker, Guess, Offers
from halolib.engine.core.pausing import Pauses
from halolib.engine.core.request_pool import RequestPool
from halolib.engine.core.synthetic_drafter import SyntheticDrafter
from halolib.executor.interface import Drafts, Executor


class _Launched(NamedTuple):
    predicted_ms: float  # by the cost model; 0 if the step had no spare time
    guesses: dict[int, Guess]  # by row
    pause_ms: float = 0.0  # how long the device is to idle after it


_PLAIN = _Launched(0.0, {})


class Speculator:
    """While it is `active`, the loop calls `plan`, `launch`, `started` and `collect` in turn."""

    def __init__(
        self,
        scheduler: Scheduler,
        requests: RequestPool,
        executor: Executor,
        clock: Callable[[], float],
    ) -> None:
        self._scheduler, self._requests, self._clock = scheduler, requests, clock
        limits, budget = executor.limits, getattr(scheduler.policy, "step_tokens", None)
        self.planner = DraftPlanner(scheduler.setup, scheduler.table, budget)
        self._max_drafts = executor.max_drafts
        self._pauses = Pauses(limits.rows, self._max_drafts) if executor.overlaps else None
        self._asker = Asker(scheduler, requests, executor, clock, self._pauses)
        self._planned = _PLAIN
        self._collected_ms: float | None = None
        self._lull: Lull | None = None
        self._launched: deque[tuple[LaunchedStep, _Launched]] = deque()

    @property
    def active(self) -> bool:
        return bool(self._requests.drafters or self._launched)

    def add(self, row: int, request: Request) -> None:
        drafter: Drafter | None = request.drafter
        if drafter is None and request.acceptance is not None:
            drafter = SyntheticDrafter(request.acceptance, request.id, len(request.prompt))
        if drafter is not None:
            self._requests.drafters[row] = drafter
            self._asker.add(row)
            if self._pauses:
                self._pauses.add(row)
        self._lull = None
        self._collected_ms = None  # or a wait for this request would count as the host's work

    def pause_ms(self, step: LaunchedStep) -> float:
        """How long the device would idle to read this running step's tokens; 0 to overlap it."""
        if not (self._launched and self._launched[-1][0] is step):
            return 0.0
        return (
            self._launched[-1][1].pause_ms if len(self._scheduler.rows) == len(step.rows) else 0.0
        )

    def plan(self, plan: Plan, idle_ms: float) -> DraftPlan | None:
        """The drafts to add to a plan that is about to be launched, after any pause."""
        scheduler, size, offers, self._planned = self._scheduler, len(plan.rows), None, _PLAIN
        if size < len(scheduler.rows):
            return None
        lull = self._lull if self._lull and self._lull.rows == size else None
        if lull and not (offers := self._likely_offers(plan, lull)):
            return None
        self._lull, free_pages = None, self._requests.pages.free_pages
        mask_ms, masks_ms = self._masks_ms(plan.rows)
        spare = self.planner.spare(plan, size, scheduler.start_ms, free_pages, masks_ms)
        if spare is None:
            return None
        offers = offers or self._asker.ask(plan, spare.tokens, spare.plain_ms, self._in_flight())
        drafts, predicted_ms = self.planner.choose(plan, spare, offers.chances, mask_ms, idle_ms)
        pause_ms = self._plan_pause(plan, spare, drafts, predicted_ms)
        self._planned = _Launched(predicted_ms, _chosen(offers, drafts), pause_ms)
        if not pause_ms:
            self._lull = self._lull_after(offers, spare)
        return drafts

    def launch(self, step: LaunchedStep) -> Drafts | None:
        """The drafts of a step that the scheduler has launched, as an executor takes them."""
        planned, self._planned = self._planned, _PLAIN
        earlier = self._in_flight()
        if planned is not _PLAIN:
            self._launched.append((step, planned))
        if not (planned.guesses or earlier):
            return None
        counts, in_flight, accepts = np.zeros((3, len(step.rows)), np.int32)
        in_flight[:], accepts[:] = self._scheduler.unchecked_drafts[step.rows], -1
        token_ids: list[int] = []
        for guess in sorted(planned.guesses.values()):
            counts[guess.place], accepts[guess.place] = len(guess.token_ids), guess.accepts
            token_ids += guess.token_ids
        in_flight -= counts
        if not (token_ids or in_flight.any()):
            return None
        forced = accepts if accepts.max() >= 0 else None
        return Drafts(counts, np.array(token_ids, np.int32), in_flight, forced)

    def started(self) -> None:
        """Call it once the executor has launched the step, to learn how long the host took."""
        last_ms, steps = self._scheduler.last_step.ended_ms, self._launched
        shifted = len(steps) > 1 and steps[0][1].guesses  # a step after a pause never is
        if self._pauses and self._collected_ms == last_ms and not shifted:
            masked = len(steps) == 1 and bool(self._requests.processors)
            self._pauses.launched(self._clock() - last_ms, masked=masked)

    def collect(self, step: LaunchedStep, kept: Ints | None) -> list[CheckedDraft]:
        """Learn from a finished step. `kept` counts each row's drafts that are in its reply."""
        if not (self._launched and self._launched[0][0] is step):
            return []
        (predicted_ms, guesses, _), ran = self._launched.popleft()[1], self._scheduler.last_step
        self._collected_ms = ran.ended_ms
        self.planner.observe(predicted_ms, ran.ended_ms - ran.started_ms, drafted=bool(guesses))
        if kept is None:
            return []
        ids, present = step.request_ids.item, self._scheduler.table.request_id.item
        return [
            CheckedDraft(ids(place), len(token_ids), kept.item(place), predicted)
            for row, (place, token_ids, predicted, _) in guesses.items()
            if present(row) == ids(place)
        ]

    def _in_flight(self) -> dict[int, Guess]:
        return (self._launched[0][1] if self._launched else _PLAIN).guesses

    def _masks_ms(self, rows: Ints) -> tuple[Floats, float]:
        """The time of each row's mask, and of all."""
        if not (processors := self._requests.processors):
            return np.zeros(len(rows)), 0.0
        each = [processors[row].mask_ms if row in processors else 0.0 for row in rows.tolist()]
        return np.array(each, np.float64), float(sum(each))

    def _plan_pause(
        self, plan: Plan, spare: Spare, drafts: DraftPlan | None, predicted_ms: float
    ) -> float:
        pauses = self._pauses
        if not (pauses and pauses.pays(plan.rows, drafts, spare, predicted_ms - spare.masks_ms)):
            return 0.0
        # Ending early leaves slack for the pause only as far as the pacer may hold a token back.
        banked = 2 * pauses.idle_ms <= self._scheduler.setup.pacing.bank_ms
        return pauses.idle_ms if banked and spare.has_room(drafts, pauses.idle_ms) else 0.0

    def _lull_after(self, offers: Offers, spare: Spare) -> Lull | None:
        rows = len(offers.chances)
        few = rows <= FEWEST_ASKED and spare.tokens and not self._requests.processors
        if few and offers.chances.sum() < spare.least_tokens and spare.plain_ms:
            return Lull(rows, spare.least_tokens, spare.plain_ms)
        return None

    def _likely_offers(self, plan: Plan, lull: Lull) -> Offers | None:
        """Those that end a lull, if any do."""
        if not lull.asks_now():
            return None
        offers = self._asker.ask(plan, self._max_drafts, inf, self._in_flight())
        return offers if offers.guesses and offers.chances.sum() >= lull.least_tokens else None


def _chosen(offers: Offers, drafts: DraftPlan | None) -> dict[int, Guess]:
    if drafts is None:
        return {}
    counts = drafts.counts.tolist()
    return {row: g.cut(counts[g.place]) for row, g in offers.guesses.items() if counts[g.place]}
