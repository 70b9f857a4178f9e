"""The admission test, Safe: one frame must fit all the decodes that can be required in it.

Invariant: Safe holds when each step starts. So whatever adds demand checks `is_safe` first, and
every step runs the decodes that `decodes.py` requires.
"""

import math
from typing import NamedTuple

import numpy as np

from halolib.batching.guarded.ledger import Ledger
from halolib.batching.guarded.params import MAX_FRAMES, ROUNDING_MS, Params, decode_ms
from halolib.batching.jit import inner
from halolib.batching.table import Floats, Ints, Table

NOT_DUE = MAX_FRAMES  # the frame of a request that is in prefill, or has just been served
RELATIVE_ROUNDING = 1e-9


class FrameDemand(NamedTuple):
    """The decode demand of the promised requests, by class k (the frames in a request's period)."""

    requests: Ints
    min_ms: Floats  # a lower bound on one decode's time
    max_ms: Floats  # an upper bound on one decode's time
    due_ms: Floats  # [k, m] the time of the decodes due m whole frames from now; a row sums to E
    prefill: Floats  # the time and the rows that the promised prompts need in each frame


@inner
def demand_at(
    table: Table, started: Ints, ledger: Ledger, params: Params, at_ms: float
) -> FrameDemand:
    """The demand at `at_ms`, if no request is served before then. It has no prefill quota."""
    size = MAX_FRAMES + 1
    requests, due_ms = np.zeros(size, np.int64), np.zeros((size, size))
    min_ms, max_ms = np.full(size, np.inf), np.zeros(size)
    for row in started:
        k = params.frames[table.service[row]]
        if k and ledger.promised[row]:
            cost_ms = decode_ms(params.bound, ledger.reserved_tokens[row])
            due = frames_until(table.deadline_ms[row] - at_ms, params.frame_ms, NOT_DUE)
            due = due if table.known_tokens[row] > table.prompt_tokens[row] else NOT_DUE
            requests[k] += 1
            due_ms[k, due] += cost_ms
            if not min_ms[k] <= cost_ms <= max_ms[k]:
                min_ms[k], max_ms[k] = min(min_ms[k], cost_ms), max(max_ms[k], cost_ms)
    return FrameDemand(requests, min_ms, max_ms, due_ms, np.zeros(2))


@inner
def frames_until(slack_ms: float, frame_ms: float, at_most: int) -> int:
    return int(min(max((slack_ms + ROUNDING_MS) * (1 / frame_ms), 0.0), float(at_most)))


@inner
def try_promise(demand: FrameDemand, params: Params, k: int, cost_ms: float, due: int) -> bool:
    """Add a request to `demand` if Safe still holds with it, and return whether it does."""
    min_ms, max_ms, due_ms = demand.min_ms[k], demand.max_ms[k], demand.due_ms[k, due]
    demand.requests[k] += 1
    demand.min_ms[k], demand.max_ms[k] = min(min_ms, cost_ms), max(max_ms, cost_ms)
    demand.due_ms[k, due] += cost_ms
    if is_safe(demand, params):
        return True
    demand.requests[k] -= 1
    demand.min_ms[k], demand.max_ms[k], demand.due_ms[k, due] = min_ms, max_ms, due_ms
    return False


@inner
def can_promise(params: Params, k: int, cost_ms: float) -> bool:
    """Whether Safe would hold with this request alone in the server."""
    return k > 0 and params.overhead_ms + cost_ms <= params.period_ms + ROUNDING_MS


@inner
def is_safe(demand: FrameDemand, params: Params) -> bool:
    step_ms, step_rows = fallback(demand, params)
    if demand.prefill[1] and demand.prefill[0] > _room_ms(step_ms, step_rows, params) + ROUNDING_MS:
        return False
    step_rows += int(demand.prefill[1])
    return step_ms <= params.frame_ms + ROUNDING_MS and step_rows <= params.step_rows


@inner
def prefill_room_ms(demand: FrameDemand, params: Params) -> float:
    """The prefill that fits in the fallback step, beside its decodes."""
    step_ms, step_rows = fallback(demand, params)
    return _room_ms(step_ms, step_rows, params)


@inner
def _room_ms(decodes_ms: float, decodes: int, params: Params) -> float:
    by_tokens = (params.step_tokens - decodes - 1) * params.bound.slope_ms
    return min(params.frame_ms - decodes_ms, by_tokens)


@inner
def fallback(demand: FrameDemand, params: Params) -> tuple[float, int]:
    """Upper bounds on the time, h + sum(C), and the rows of the fallback step's decodes."""
    step_ms, step_rows = params.overhead_ms, 0
    for k in range(1, MAX_FRAMES + 1):
        if demand.requests[k]:
            quota = quota_ms(demand.due_ms, k)
            rows = math.ceil(min(quota / demand.min_ms[k], demand.requests[k]) - RELATIVE_ROUNDING)
            step_ms += packed_ms(quota, rows, demand.max_ms[k]) if k > 1 else quota
            step_rows += rows
    return step_ms, step_rows


@inner
def packed_ms(quota: float, rows: int, max_ms: float) -> float:
    """C: the quota plus the most that whole decodes can overshoot it by."""
    return min(quota + max_ms, rows * max_ms)


@inner
def mean_ms(due_ms: Floats, k: int) -> float:
    """E / k: the mean decode time that class `k` needs per frame."""
    total_ms = 0.0
    for m in range(NOT_DUE + 1):
        total_ms += due_ms[k, m]
    return total_ms / k


@inner
def quota_ms(due_ms: Floats, k: int) -> float:
    """S: the decode time that class `k` needs per frame, allowing for bunched deadlines."""
    quota, demand_ms = mean_ms(due_ms, k), due_ms[k, 0]
    for m in range(1, k):
        demand_ms += due_ms[k, m]
        quota = max(quota, demand_ms / m)
    return quota
