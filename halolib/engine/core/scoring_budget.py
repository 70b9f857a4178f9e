"""Charge prompt logprobs to the step that computes them, since a policy does not know their cost.

Scoring may lengthen a step only into time that no request needs. Beyond that, prefill chunks are
shortened until the step, with its scoring, takes no longer than the policy planned.
"""

from bisect import bisect_left

import numpy as np

from halolib.batching import Plan, Scheduler
from halolib.batching.cost import PackedCost, packed, predict_ms
from halolib.batching.guarded.params import LONGEST_STEP_MS, period_to_protect_ms
from halolib.batching.table import Ints
from halolib.engine.core.scoring import ScoredPrompts
from halolib.executor.scoring import ScoringCost

_ROUNDING_MS = 1e-6


class ScoringBudget:
    """Fits scoring into plans that have an `expected_ms`. Other plans promise no step time."""

    def __init__(self, scheduler: Scheduler, prompts: ScoredPrompts, cost: ScoringCost) -> None:
        self._scheduler, self._prompts, self._cost = scheduler, prompts, cost

    def scoring_ms(self, plan: Plan) -> float:
        """The time that a plan, not yet launched, is expected to spend on scoring."""
        ends = self._scheduler.table.computed_tokens[plan.rows] + plan.counts
        return self._cost.ms(int(self._prompts.tokens_to_score(plan.rows, ends).sum()))

    def trim(self, plan: Plan) -> Plan:
        """Return the part of a plan that fits with its scoring, and that part's `expected_ms`."""
        scheduler, rows, cost = self._scheduler, plan.rows, self._scheduler.setup.cost
        starts = scheduler.table.computed_tokens[rows]
        scores = self._prompts.tokens_to_score(rows, starts + plan.counts) > 0
        if not (plan.expected_ms and cost and scores.any()):
            return plan
        model = packed(cost)
        # The policy's safety factor, and what it has learnt of the device, hold for scoring too.
        factor = plan.expected_ms / (predict_ms(model, starts, plan.counts) or plan.expected_ms)
        partial = starts + plan.counts < scheduler.table.known_tokens[rows]
        longest_ms = max(
            plan.expected_ms + factor * self._cost.block_ms, _period_ms(scheduler, model)
        )
        free_ms = min(longest_ms, self._free_ms(plan, rows[~partial & ~scores]))
        limit_ms = max(plan.expected_ms, free_ms)

        def measure(counts: Ints) -> tuple[int, float]:
            kept = counts > 0
            tokens = int(self._prompts.tokens_to_score(rows, starts + counts).sum())
            step_ms = predict_ms(model, starts[kept], counts[kept]) + self._cost.ms(tokens)
            return tokens, factor * step_ms

        def overflows(place: int, count: int) -> bool:
            counts[place] = count
            tokens, step_ms = measure(counts)
            return tokens > self._cost.step_tokens or step_ms > limit_ms

        # Refill the chunks that may be cut: best-effort ones last, and first those that finish.
        order = np.lexsort((scheduler.table.arrival_ms[rows], partial, scheduler.best_effort[rows]))
        order, counts = order[(partial | scores)[order]], np.where(partial | scores, 0, plan.counts)
        for place in order.tolist():
            if overflows(place, wanted := plan.counts.item(place)):
                sizes = range(1, wanted)
                counts[place] = bisect_left(sizes, True, key=lambda n: overflows(place, n))
        if not counts.any():  # However slow the device, a step with nothing else makes progress.
            counts[order[0]] = min(plan.counts[order[0]], self._cost.block_tokens)
        kept = counts > 0
        promise = np.setdiff1d(plan.promise, rows[scores | ~kept])  # made without knowing of this
        plan = plan._replace(rows=rows[kept], counts=counts[kept], promise=promise)
        return plan._replace(expected_ms=measure(counts)[1])

    def _free_ms(self, plan: Plan, served: Ints) -> float:
        """How long the step could take at no cost to the `served` rows or to the other streams.

        Those that it would serve in time must still be. The others must keep a whole period of
        slack, as if they had just been served.
        """
        scheduler, table = self._scheduler, self._scheduler.table
        rows = scheduler.rows[~scheduler.best_effort[scheduler.rows]]
        slack_ms, gains_token = table.deadline_ms[rows] - scheduler.start_ms, np.isin(rows, served)
        streaming = (table.known_tokens[rows] > table.prompt_tokens[rows]) & (
            table.kv_pages[rows] > 0
        )
        spare_ms = slack_ms - scheduler.setup.period_ms[table.service[rows]]
        in_time = gains_token & (slack_ms >= (plan.expected_ms or 0.0) - _ROUNDING_MS)
        limits_ms = np.concatenate((slack_ms[in_time], spare_ms[streaming & ~gains_token]))
        return float(limits_ms.min(initial=np.inf))


def _period_ms(scheduler: Scheduler, model: PackedCost) -> float:
    return min(period_to_protect_ms(scheduler.setup, model), LONGEST_STEP_MS)
