"""Add draft tokens to any policy's plan, in the time and the KV pages that it leaves unused.

Drafts join only a step in which every request decodes, best-effort ones too, and which still ends
before every deadline. Each request is then a whole period from its next deadline, as it would be
without them, so no promise depends on a draft being accepted.
"""

from typing import NamedTuple

import numpy as np

from halolib.batching.cost import (
    PackedCost,
    dense_ms,
    draft_ms,
    packed,
    packed_bound,
    predict_ms,
    verifying_ms,
)
from halolib.batching.draft_correction import DraftCorrection
from halolib.batching.guarded.params import (
    LONGEST_STEP_MS,
    SAFETY,
    Bools,
    period_to_protect_ms,
    shortest_step_ms,
)
from halolib.batching.jit import pinned
from halolib.batching.policy import Plan
from halolib.batching.table import Floats, Ints, Setup, StepBudget, Table, pages_for, pages_lacking

_OF_A_PERIOD = 0.75  # a step up to this long still gains slack for the strictest streams
_FREE_SHARE = 0.1  # of the KV pool: with less free, replies should not grow any faster
LEAST_CHANCE = 0.1  # however cheap the device finds a draft, the host has to handle it
_LEAST_GAIN = 1.03  # in tokens per millisecond; the cost model is no more exact than that
_LEAST_TOKENS = 0.1  # beyond that gain, since a drafter's unlikely guesses are its most overrated
_HOST_MS = 0.3  # what a step with drafts costs the host beyond its own time, in the step after it


class Spare(NamedTuple):
    """What a plan leaves over for drafts."""

    tokens: int
    pages: int
    limit_ms: float  # the longest that the step may take
    plain_ms: float  # how long it is expected to take with no drafts
    factor: float  # on the cost model's bound
    masks_ms: float
    bound_ms: float  # the step with no drafts, at its slowest
    least_tokens: float  # the accepted drafts that must be expected for any to be checked

    def has_room(self, drafts: "DraftPlan | None", idle_ms: float) -> bool:
        """Whether the device may idle after the step, as if the step were that much longer."""
        return (drafts or self).bound_ms + 2 * idle_ms <= self.limit_ms


class DraftPlan(NamedTuple):
    """The drafts of one step, for `Scheduler.launch`."""

    counts: Ints  # by the plan's rows
    bound_ms: float  # the whole step, at its slowest
    plain_ms: float  # the step without them, as expected


class DraftPlanner:
    """Finds a step's spare time, and spends it where the most tokens per millisecond are expected.

    It learns how long steps take with drafts and without, so an error in the cost model neither
    wastes time on drafts nor shows the policy a slow device.
    """

    def __init__(self, setup: Setup, table: Table, step_tokens: int | None) -> None:
        limits, self._table = setup.limits, table
        # An executor checks drafts only in small steps. Larger ones are bound by compute anyway.
        self._tokens = int(min(limits.step_tokens, limits.step_rows, step_tokens or np.inf))
        self._paging = StepBudget.of(limits, 0, 0, 0)
        self._kept_pages = int(_FREE_SHARE * limits.kv_pages)
        self._correction = DraftCorrection()
        self.use(setup)
        rows = np.empty(0, np.int64)  # Compile both now.
        nothing = Spare(0, 0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0)
        self.choose(Plan(rows, rows), nothing, np.empty((0, 1)), np.empty(0))
        _survey(table, rows, self._cost, self._bound, self._covered, self._paging)

    def use(self, setup: Setup) -> None:
        cost = setup.require_cost("speculation")
        self._cost, self._bound = packed(cost), packed_bound(cost)
        slowest = self._bound.scaled(SAFETY)
        self._period_ms = period_to_protect_ms(setup, slowest)
        # No step meets the other services' TBT.
        self._covered = setup.period_ms >= shortest_step_ms(self._bound)

    def spare(
        self, plan: Plan, requests: int, start_ms: float, free_pages: int, masks_ms: float = 0.0
    ) -> Spare | None:
        """What a checked plan leaves over, if it decodes all of the server's `requests`."""
        rows = plan.rows
        if not 0 < len(rows) == requests < self._tokens:
            return None
        decodes, deadline_ms, growth, mean_ms, bound_ms = _survey(
            self._table, rows, self._cost, self._bound, self._covered, self._paging
        )
        if not decodes or (pages := free_pages - growth - self._kept_pages) < 0:
            return None
        factor = SAFETY * self._correction.drafted_scale
        if plan.expected_ms and bound_ms:  # The policy may take the device to be slower.
            factor = max(factor, plan.expected_ms / bound_ms)
        own_ms, slack_ms = factor * (bound_ms + masks_ms), deadline_ms - start_ms
        # On a slow device one decode fills most of a period, so drafts may use slack beyond one.
        saved_ms = min(slack_ms - self._period_ms, 3 * own_ms, max(LONGEST_STEP_MS, 2 * own_ms))
        usual_ms = min(_OF_A_PERIOD * self._period_ms, LONGEST_STEP_MS, slack_ms)
        limit_ms, plain_ms = (
            max(usual_ms, saved_ms),
            self._correction.plain.scale * (mean_ms + masks_ms),
        )
        # A step with no time to spare is still timed, or nothing would show that a stall is over.
        tokens = self._tokens - requests if own_ms <= limit_ms else 0
        least_tokens = _LEAST_TOKENS + _HOST_MS / max(plain_ms, _HOST_MS)
        return Spare(tokens, pages, limit_ms, plain_ms, factor, masks_ms, own_ms, least_tokens)

    def choose(
        self, plan: Plan, spare: Spare, chances: Floats, mask_ms: Floats, idle_ms: float = 0.0
    ) -> tuple[DraftPlan | None, float]:
        """Choose the drafts, if any pay. Also return the step's uncorrected time, for `observe`.

        `chances[i, j]` is the chance that row `plan.rows[i]` has more than `j` drafts accepted.
        Each of its drafts takes `mask_ms[i]` beyond the cost model. `idle_ms` is a pause before
        the step, which passes with drafts or without.
        """
        counts, scale = np.zeros(len(plan.rows), np.int64), self._correction.drafted.scale
        drafts, mean_ms, bound_ms = _choose(
            self._table, plan.rows, self._cost, self._bound, self._paging,
            spare, scale, idle_ms, chances, mask_ms, counts,
        )  # fmt: skip
        if not drafts:
            return None, spare.plain_ms / self._correction.plain.scale
        return DraftPlan(counts, bound_ms, spare.plain_ms), mean_ms

    def observe(self, predicted_ms: float, observed_ms: float, *, drafted: bool) -> None:
        learn = self._correction.after_drafted if drafted else self._correction.after_plain
        self._correction = learn(predicted_ms, observed_ms)


@pinned
def _survey(
    table: Table,
    rows: Ints,
    cost: PackedCost,
    bound: PackedCost,
    covered: Bools,
    paging: StepBudget,
) -> tuple[bool, float, int, float, float]:
    """Whether all rows decode, and if so their first deadline, new pages, time and its bound."""
    starts, deadline_ms, growth = np.empty(len(rows), np.int64), np.inf, 0
    for i, row in enumerate(rows):
        known, held = table.known_tokens[row], table.kv_pages[row]
        starts[i] = table.computed_tokens[row]
        if not held or starts[i] < max(known - 1, table.prompt_tokens[row]):
            return False, 0.0, 0, 0.0, 0.0
        if covered[table.service[row]]:
            deadline_ms = min(deadline_ms, table.deadline_ms[row])
        growth += pages_lacking(known, held, 0, paging)
    ones = np.ones(len(rows), np.int64)
    return (
        True,
        deadline_ms,
        growth,
        predict_ms(cost, starts, ones),
        predict_ms(bound, starts, ones),
    )


@pinned
def _choose(
    table: Table,
    rows: Ints,
    cost: PackedCost,
    bound: PackedCost,
    paging: StepBudget,
    spare: Spare,
    scale: float,
    idle_ms: float,
    chances: Floats,
    mask_ms: Floats,
    counts: Ints,
) -> tuple[int, float, float]:
    """Take drafts in order of chance per millisecond, and keep as many as give the best rate.

    A step's time rises in stairs, so the rate can fall and then rise again. Fills `counts`, and
    returns their sum, and the step's time by the cost model and at its slowest.
    """
    size, starts, worth = len(rows), np.empty(len(rows), np.int64), np.zeros(len(rows))
    offering, offers, taken = np.empty(size, np.int64), 0, np.empty(spare.tokens, np.int64)
    for i, row in enumerate(rows):
        starts[i] = table.computed_tokens[row]
        if chances[i, 0] >= LEAST_CHANCE:
            worth[i] = 1 / (cost.slope_ms + draft_ms(cost, starts[i]) + mask_ms[i] + 1e-9)
            offering[offers], offers = i, offers + 1
    ones = np.ones(size, np.int64)
    mean_ms = predict_ms(cost, starts, ones) - dense_ms(cost, size) + verifying_ms(cost)
    bound_ms = predict_ms(bound, starts, ones) - dense_ms(bound, size) + verifying_ms(bound)
    mean_ms, bound_ms = mean_ms + spare.masks_ms, bound_ms + spare.masks_ms
    best_tokens = _LEAST_GAIN * size + (_LEAST_TOKENS if idle_ms else spare.least_tokens)
    best_ms, best = spare.plain_ms + idle_ms, (0, 0.0, 0.0)
    tokens, pages, drafts = float(size), spare.pages, 0
    while drafts < spare.tokens:
        i, most = -1, 0.0
        for other in offering[:offers]:
            chance = chances[other, counts[other]] if counts[other] < chances.shape[1] else 0.0
            if chance >= LEAST_CHANCE and chance * worth[other] > most:
                i, most = other, chance * worth[other]
        if i < 0:
            break
        position = starts[i] + counts[i] + 1
        growth = pages_for(position + 1, paging) - pages_for(position, paging)
        if growth > pages:
            worth[i] = 0.0
            continue
        tokens, pages = tokens + chances[i, counts[i]], pages - growth
        mean_ms += draft_ms(cost, position) + mask_ms[i]
        bound_ms += draft_ms(bound, position) + mask_ms[i]
        counts[i], taken[drafts], drafts = counts[i] + 1, i, drafts + 1
        slowest_ms = spare.factor * (bound_ms + dense_ms(bound, size + drafts))
        if slowest_ms > spare.limit_ms:
            break
        step_ms = mean_ms + dense_ms(cost, size + drafts)
        # Where the host slows plain steps, it hides some of the time that drafts take the device.
        expected_ms = max(scale * step_ms, spare.plain_ms) + idle_ms
        if tokens * best_ms > best_tokens * expected_ms:
            best_tokens, best_ms, best = tokens, expected_ms, (drafts, step_ms, slowest_ms)
    for i in taken[best[0] : drafts]:
        counts[i] -= 1
    return best
