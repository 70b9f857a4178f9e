"""Probes: synthetic steps of chosen sizes, timed on an idle executor.

Row 0 is the long row, for chunks deep in a prompt. A few more may be half as long, and the others
share the rest of the KV pool. Each row has its own pages, so that decodes read from memory and not
from the L2 cache.
"""

from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from halolib.batching import Limits
from halolib.executor.interface import Executor, InputBatch, Step
from halolib.executor.paging import in_every_group
from halolib.profiles.fit import Timing

_LONGEST = 8192  # tokens in the long row


class Probe(NamedTuple):
    """A step of the first `len(counts)` rows."""

    starts: NDArray[np.int32]
    counts: NDArray[np.int32]
    samples: bool = True  # whether every row samples a token, or only the first
    filters: bool = False  # whether they do so with top-k and top-p


def decodes(rows: int, context: int) -> Probe:
    return Probe(np.full(rows, context - 1, np.int32), np.ones(rows, np.int32))


def chunk(tokens: int, start: int, beside: Probe | None = None) -> Probe:
    """A prefill chunk in the long row, with the other rows as in `beside`."""
    others = beside or decodes(1, 1)
    starts, counts = others.starts.copy(), others.counts.copy()
    starts[0], counts[0] = start, tokens
    return Probe(starts, counts)


class Prober:
    """Time probes on an executor with no requests. `length` is each row's capacity in tokens."""

    def __init__(
        self,
        executor: Executor,
        clock: Callable[[], float],
        vocab: int,
        services: int,
        half_long_rows: int = 0,
        most_rows: int | None = None,
    ) -> None:
        self._executor, self.clock = executor, clock
        limits = executor.limits
        pages = _share_pages(limits, half_long_rows, most_rows or limits.rows)
        self.length = np.minimum(pages * limits.page_tokens, limits.context)
        self._input_batch = _input_batch(pages, limits, vocab, services)
        self._filtering = self._input_batch._replace(
            top_k=np.full(len(pages), 50, np.int32), top_p=np.full(len(pages), 0.9, np.float32)
        )

    def map_pages(self) -> None:
        """Tell the executor every row's pages, as for a hit in the prefix cache."""
        step = self._step(decodes(len(self.length), 1))
        self._executor.launch(step._replace(adopted=step.rows))
        self._executor.collect()

    def prefill(self, tokens: int) -> Probe:
        """New prompts, in as few rows as hold them."""
        counts = np.minimum(self.length, tokens - (self.length.cumsum() - self.length))
        counts = counts[counts > 0].astype(np.int32)
        return Probe(np.zeros_like(counts), counts)

    def time(self, probes: Iterable[Probe], within_ms: float = np.inf) -> list[Timing]:
        """Run probes back to back, as a busy server does. Launch no more after `within_ms`."""
        in_flight: deque[Probe] = deque()
        timings: list[Timing] = []
        began_ms = ended_ms = self.clock()

        def collect_down_to(count: int) -> None:
            nonlocal ended_ms
            while len(in_flight) > count:
                self._executor.collect()
                started_ms, ended_ms = ended_ms, self.clock()
                probe = in_flight.popleft()
                timings.append(Timing(probe.starts, probe.counts, ended_ms - started_ms))

        for probe in probes:
            self._executor.launch(self._step(probe))
            in_flight.append(probe)
            collect_down_to(1 if self._executor.overlaps else 0)
            if ended_ms - began_ms >= within_ms:
                break
        collect_down_to(0)
        return timings

    def _step(self, probe: Probe) -> Step:
        rows = np.arange(len(probe.counts), dtype=np.int32)
        input_batch = self._filtering if probe.filters else self._input_batch
        return Step(rows, probe.starts, probe.counts, (rows == 0) | probe.samples, input_batch)


def _share_pages(limits: Limits, half_long_rows: int, most_rows: int) -> NDArray[np.int64]:
    """Divide the KV pool's pages among the rows: those of one group, since no probe frees any."""
    pool = limits.kv_pages // limits.groups
    wanted = -(-min(limits.context, _LONGEST) // limits.page_tokens)
    long = min(wanted, -(-pool // 2))
    spare = pool - long
    rows = min(limits.state_slots or limits.rows, limits.rows, limits.step_rows, limits.step_tokens)
    others = min(rows - 1, most_rows - 1, -(-spare // 2))
    few = min(half_long_rows, others)
    extra = min(long // 2, spare // (4 * max(few, 1)))
    pages = np.full(1 + others, min(long, (spare - few * extra) // max(others, 1)))
    pages[0], pages[1 : 1 + few] = long, np.maximum(pages[1 : 1 + few], extra)
    return pages


def _input_batch(pages: NDArray[np.int64], limits: Limits, vocab: int, services: int) -> InputBatch:
    rows, widest = len(pages), -(-limits.context // limits.page_tokens)
    firsts = pages.cumsum() - pages
    page_table = firsts[:, None] + np.minimum(np.arange(widest), pages[:, None] - 1)
    # Random tokens: a GPU uses less power on repeated ones, and would run unrealistically fast.
    size = rows, pages[0] * limits.page_tokens
    return InputBatch(
        token_ids=np.random.default_rng(0).integers(vocab, size=size, dtype=np.int32),
        page_table=in_every_group(page_table, limits),
        service=np.arange(rows, dtype=np.int32) % services,
        temperature=np.ones(rows, np.float32),
        top_k=np.zeros(rows, np.int32),
        top_p=np.ones(rows, np.float32),
        seed=np.arange(rows, dtype=np.uint64),
    )
