"""Validate the values that `guard` uses as indices, since compiled code has no bounds checks."""

import inspect
import math

from halolib.batching.guarded.params import Params
from halolib.batching.jit import inner
from halolib.batching.table import Ints, Table, split_queues
from halolib.errors import HaloError

split_checked_rows = inner(inspect.unwrap(split_queues))  # for rows that have passed `check_rows`


@inner
def check_rows(table: Table, rows: Ints, params: Params, now_ms: float) -> None:
    service, deadline_ms = table.service, table.deadline_ms
    if not math.isfinite(now_ms):
        raise HaloError('policy "guard": View.now_ms must be a finite number')
    for row in rows:
        if not 0 <= row < len(service):
            raise HaloError('policy "guard": View.rows names a row that the table does not have')
        if not 0 <= service[row] < len(params.frames):
            raise HaloError('policy "guard": Table.service must be an index into Setup.slos')
        if math.isnan(deadline_ms[row]):
            raise HaloError('policy "guard": a deadline is NaN; use infinity for no deadline')
