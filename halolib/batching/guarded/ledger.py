"""The state that `guard` keeps between steps: reservations, promises and recent usage."""

from typing import NamedTuple

import numpy as np

from halolib.batching.guarded.params import Bools
from halolib.batching.jit import inner
from halolib.batching.table import Floats, Ints

DECAY_MS = 5000.0
# The columns of `Ledger.recent`. The tokens are those of prompts that were read or refused.
PREFILL_MS, STARTED, REFUSED, READ_TOKENS, REFUSED_TOKENS, OVERSIZE_MS = range(6)
SIZE_BANDS = 24  # of prompts: one for each doubling
HORIZONS = 52


class Ledger(NamedTuple):
    """A row's entries are written when its request starts, and are stale until then."""

    reserved_tokens: Ints  # by row: the context length that time and KV are reserved for
    promised: Bools  # by row: whether its TBT is guaranteed; if not, it runs in spare time
    first_promised: Bools  # by row: whether its TTFT is guaranteed too
    recent: Floats  # [services, 6] totals that decay exponentially
    credit: Floats  # [services, SIZE_BANDS] how many requests of that size are owed a turn
    forecast: Floats  # [2, 2, HORIZONS + 1], laid out by forecast.py
    own_forecast: Floats  # [services, HORIZONS] the share of KV or time that each will use

    @classmethod
    def empty(cls, rows: int, services: int) -> "Ledger":
        by_row = np.zeros(rows, np.int64), np.zeros(rows, np.bool_), np.zeros(rows, np.bool_)
        by_service = np.zeros((services, 6)), np.zeros((services, SIZE_BANDS))
        return cls(
            *by_row, *by_service, np.zeros((2, 2, HORIZONS + 1)), np.zeros((services, HORIZONS))
        )

    def with_services(self, services: int) -> "Ledger":
        padding = (0, services - len(self.recent)), (0, 0)
        names = "recent", "credit", "own_forecast"
        return self._replace(**{name: np.pad(getattr(self, name), padding) for name in names})

    def copy(self) -> "Ledger":
        return Ledger._make(map(np.ndarray.copy, self))

    def without_forecast(self) -> "Ledger":
        """The same arrays, except for new forecasts of zero."""
        *kept, forecast, own = self
        return Ledger._make((*kept, np.zeros(forecast.shape), np.zeros(own.shape)))


@inner
def decay_recent(ledger: Ledger, elapsed_ms: float) -> None:
    kept = np.exp(-max(elapsed_ms, 0.0) / DECAY_MS)
    for service in range(len(ledger.recent)):
        for column in range(ledger.recent.shape[1]):
            ledger.recent[service, column] *= kept


@inner
def recent_total(ledger: Ledger, column: int) -> float:
    total = 0.0
    for service in range(len(ledger.recent)):
        total += ledger.recent[service, column]
    return total
