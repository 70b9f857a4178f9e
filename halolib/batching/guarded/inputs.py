"""Validate the values that `guard` uses as indices, since compiled code has no bounds checks."""

import inspect
import math

import numpy as np

from halolib.batching.guarded.params import Params
from halolib.batching.jit import inner
from halolib.batching.table import Ints, Table, split_queues
from halolib.errors import HaloError

split_checked_rows = inner(inspect.unwrap(split_queues))  # for rows that have passed `checked_rows`


@inner
def checked_rows(table: Table, rows: Ints, params: Params, now_ms: float) -> Ints:
    """Return a writable copy: a function given read-only rows too would be compiled twice."""
    copy = np.empty(len(rows), np.int64)
    service, deadline_ms = table.service, table.deadline_ms
    if not math.isfinite(now_ms):
        raise HaloError('policy "guard": View.now_ms must be a finite number')
    for i, row in enumerate(rows):
        if not 0 <= row < len(service):
            raise HaloError('policy "guard": View.rows names a row that the table does not have')
        if not 0 <= service[row] < len(params.frames):
            raise HaloError('policy "guard": Table.service must be an index into Setup.slos')
        if math.isnan(deadline_ms[row]):
            raise HaloError('policy "guard": a deadline is NaN; use infinity for no deadline')
        copy[i] = row
    return copy
