"""Choose the frame (the time within which Safe plans one step): the shortest period, or half of it.

A step holds a limited number of rows, so when decodes are many and cheap, a half frame admits more.
Safe for either frame keeps every promise, so `guard` may switch whenever Safe holds for the new
one.
"""

import numpy as np

from halolib.batching.guarded.first_tokens import promised_prompts, set_prefill_quota
from halolib.batching.guarded.inputs import checked_rows, split_checked_rows
from halolib.batching.guarded.ledger import Ledger
from halolib.batching.guarded.params import ROUNDING_MS, Params
from halolib.batching.guarded.safety import demand_at, fallback, is_safe
from halolib.batching.jit import inner, pinned
from halolib.batching.selection import joined
from halolib.batching.table import Ints, Table


@pinned
def should_switch_frame(
    table: Table, rows: Ints, ledger: Ledger, current: Params, other: Params, now_ms: float
) -> bool:
    """Whether Safe holds for the other frame, at a utilization no higher than the current one's."""
    rows = checked_rows(table, rows, current, now_ms)
    decoding, prefilling, _ = split_checked_rows(table, rows)
    for row in decoding:
        if ledger.promised[row] and table.deadline_ms[row] + ROUNDING_MS < now_ms + other.frame_ms:
            return False
    started = joined(decoding, prefilling)
    demand = demand_at(table, started, ledger, other, now_ms)
    prompts, promised = promised_prompts(table, prefilling, ledger, 0)
    nothing_read = np.zeros(len(table.service), np.int64)
    set_prefill_quota(table, prompts[:promised], nothing_read, other, now_ms, demand)
    if not is_safe(demand, other):
        return False
    utilization = _utilization(
        fallback(demand_at(table, started, ledger, current, now_ms), current), current
    )
    return _utilization(fallback(demand, other), other) <= utilization


@inner
def _utilization(step: tuple[float, int], params: Params) -> float:
    step_ms, rows = step
    return max(step_ms / params.frame_ms, rows / params.step_rows)
