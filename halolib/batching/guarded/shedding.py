"""Load shedding: which requests to refuse, and when their clients should try again.

A request is refused only to make room for others. With time to spare, a late one is served late.
"""

import numpy as np

from halolib.batching.guarded.forecast import Outlook
from halolib.batching.guarded.ledger import READ_TOKENS, REFUSED, STARTED, Ledger, recent_total
from halolib.batching.guarded.params import Params, total
from halolib.batching.guarded.prefills import NO_ROOM
from halolib.batching.guarded.queue import (
    AT_RISK,
    ON_TIME,
    OVERSIZE,
    RESUMING,
    TOO_LATE,
    PrefillQueue,
    prefill_ms,
)
from halolib.batching.guarded.shares import WITHIN_SHARE
from halolib.batching.guarded.size_bands import settle
from halolib.batching.jit import inner
from halolib.batching.table import Floats, Ints, Table

_MIN_EXTRA_WAIT_MS = 2000.0
_LATE_IN_OVERLOAD = 3  # fewer late requests than this are bad luck, and there is time to serve them
_REFUSED_IN_OVERLOAD = 0.08  # of recent requests; above it, a doubtful one is refused at once
_LASTING_MS = 1000.0  # unless there has been no refusal for this long
_WAIT_FOR_ROOM = 0.18  # of its TTFT, in a lasting overload
_HOPELESS_TTFTS = 4  # a request is refused at once if no room is expected in this many
_BATCH_MS = 50.0  # requests this close together are a batch, however short their TTFT
_MOST_BACKLOG_MS = 120_000.0  # of late prompts


@inner
def shed(
    table: Table,
    queue: PrefillQueue,
    verdicts: Ints,
    started: Ints,
    priority: Ints,
    ledger: Ledger,
    outlook: Outlook,
    params: Params,
    now_ms: float,
    overloaded_ms: float,
    step_ms: float,
    counts: Ints,
    refused: Ints,
    retry_ms: Floats,
) -> tuple[int, bool]:
    """Write the rows to refuse and their `retry_ms`. Return how many, and if it is an overload."""
    newest_ms, late, drain_ms = _survey(table, queue, params, counts)
    refusals = recent_total(ledger, REFUSED)
    heavy = refusals > _REFUSED_IN_OVERLOAD * (refusals + recent_total(ledger, STARTED)) + 2
    heavy &= now_ms < overloaded_ms + _LASTING_MS
    mean_tokens = recent_total(ledger, READ_TOKENS) / (recent_total(ledger, STARTED) + 1e-9)
    all_endings = total(outlook.endings)
    typical = _typical_running(started, queue, counts)
    count, overloaded, backlog_ms, backlog_rows, oldest_ms = 0, False, 0.0, 0, now_ms
    for i, row in enumerate(queue.rows):
        status, has_started = queue.status[i], table.kv_pages[row] > 0
        if status == RESUMING or (status == ON_TIME and verdicts[i] != NO_ROOM):
            continue
        arrival_ms, target_ms = table.arrival_ms[row], table.deadline_ms[row] + params.playout_ms
        ttft_ms, wait_ms, drop = target_ms - arrival_ms, drain_ms, False
        if status >= TOO_LATE:
            start = table.computed_tokens[row]
            backlog_ms += prefill_ms(params.bound, start, table.known_tokens[row] - start)
            backlog_rows, oldest_ms = backlog_rows + 1, min(oldest_ms, arrival_ms)
        if counts[row] or (has_started and (status != TOO_LATE or ledger.first_promised[row])):
            continue
        endings = outlook.endings[table.service[row]] or all_endings
        ending_ms = step_ms / endings if endings else 0.0  # until a reply is expected to end
        if verdicts[i] == NO_ROOM:
            wait_ms = max(wait_ms, ending_ms)
        over_share = priority[table.service[row]] > WITHIN_SHARE
        if status == TOO_LATE and newest_ms > arrival_ms + ttft_ms / 2:
            overdue = now_ms > target_ms + max(ttft_ms, _MIN_EXTRA_WAIT_MS)
            drop = heavy or overdue or late >= _LATE_IN_OVERLOAD
            # A prompt that was likely to be late when it started is finished.
            whole_ms = prefill_ms(params.bound, 0, table.prompt_tokens[row])
            drop &= not has_started or whole_ms < ttft_ms / 2
        elif heavy and over_share and not has_started and status != OVERSIZE:
            # Room goes furthest on short prompts, so only those wait for it.
            fresh = now_ms < arrival_ms + _WAIT_FOR_ROOM * ttft_ms
            waits = queue.protected[i] or (fresh and table.prompt_tokens[row] < mean_tokens)
            drop = status >= AT_RISK or not waits
        overloaded |= drop
        if not (drop or has_started):
            if verdicts[i] == NO_ROOM and status != OVERSIZE:
                hopeless = status == TOO_LATE or (
                    over_share and wait_ms > _HOPELESS_TTFTS * ttft_ms
                )
                drop = hopeless and not _same_batch(table, row, typical, ttft_ms)
            too_much = backlog_ms > _MOST_BACKLOG_MS or 4 * backlog_rows > len(counts)
            if (
                status >= TOO_LATE
                and too_much
                and arrival_ms > oldest_ms + max(ttft_ms / 2, _BATCH_MS)
            ):
                drop, wait_ms = True, max(wait_ms, backlog_ms)
        if drop:
            # Decodes take time from prompts too, so a reply's end is what makes room in any case.
            refused[count], retry_ms[count] = row, step_ms + max(wait_ms, ending_ms)
            count += 1
    for row in refused[:count]:
        ledger.recent[table.service[row], REFUSED] += 1
        settle(table, row, ledger, False)
    return count, overloaded


@inner
def _survey(
    table: Table, queue: PrefillQueue, params: Params, counts: Ints
) -> tuple[float, int, float]:
    """Return three facts about the prompts that this step leaves unfinished.

    They are the latest arrival that could be on time, the number that cannot, and how long those
    that will be on time take to read.
    """
    newest_ms, late, work_ms = -np.inf, 0, 0.0
    for i, row in enumerate(queue.rows):
        start = table.computed_tokens[row] + counts[row]
        left = table.known_tokens[row] - start
        if left > 0:
            late += queue.status[i] == TOO_LATE
            if RESUMING < queue.status[i] < TOO_LATE:
                newest_ms = max(newest_ms, table.arrival_ms[row])
            if queue.status[i] <= ON_TIME:
                work_ms += prefill_ms(params.bound, start, left)
    return newest_ms, late, work_ms / queue.time_share


@inner
def _typical_running(started: Ints, queue: PrefillQueue, counts: Ints) -> int:
    """The running request of median age, or -1 if there is none."""
    if len(started):
        return int(started[len(started) // 2])
    for row in queue.rows:
        if counts[row]:
            return int(row)
    return -1


@inner
def _same_batch(table: Table, row: int, running: int, ttft_ms: float) -> bool:
    """Whether a request came to the same service as a running one, and at about the same time."""
    if running < 0 or table.service[row] != table.service[running]:
        return False
    apart_ms = abs(table.arrival_ms[row] - table.arrival_ms[running])
    return bool(apart_ms <= max(ttft_ms / 2, _BATCH_MS))
