"""Measure a GPU's cost model: each term from two steps that differ only in it, then the stairs.

One fit of all terms would bend them to follow the stairs, as large steps have more of everything.
"""

from collections.abc import Callable, Sequence
from itertools import cycle
from typing import NamedTuple

import numpy as np

from halolib.batching import CostModel
from halolib.batching.table import Floats
from halolib.engine.profiling.probes import Probe, Prober, chunk
from halolib.executor.interface import Executor
from halolib.profiles.fit import fit_trend
from halolib.profiles.windows import NO_WINDOWS, Windows

_HALF_LONG_ROWS = 7  # A few long contexts among short ones, as in real traffic, are slow to read.
# A decode reads keys in blocks of 64, so contexts that differ by a block or two hide their cost.
# Where the pool leaves each row too few tokens, it is divided again among fewer and longer rows.
_SHORT_ROW_TOKENS, _LONGER_ROW_TOKENS = 256, 1024
_WARM_MS, _WARM_STEPS = 800.0, 16  # whichever is less
_ROUNDS, _ROUNDS_IF_SLOW, _SLOW_ROUND_MS = 4, 3, 3000.0
_REPEATS = 4  # in each round, of the steps whose differences are taken
_ALL_DECODES, _DECODES_BESIDE_PROMPT = 256, 128  # in a typical step, by its size
# Served steps change size abruptly, which moves the clock more than these orderly ones show. On an
# H100, the least jitter is what covered the slowest of 11,000 served steps.
_JITTER_QUANTILE, _LEAST_JITTER, _MOST_JITTER = 0.98, 0.065, 0.1


class Rounding(NamedTuple):
    """How the executor rounds up its work."""

    sizes: Sequence[int]  # a step is padded to the next of these
    tile_tokens: int
    wave_tokens: int


def measure_gpu(
    executor: Executor,
    clock: Callable[[], float],
    rounding: Rounding,
    *,
    vocab: int = 1,
    services: int = 1,
    windows: Windows = NO_WINDOWS,
    recurrent: bool = False,
) -> CostModel:
    """Time real steps. It overwrites the KV pool, so no request may be running."""
    prober = Prober(executor, clock, vocab, services, _HALF_LONG_ROWS)
    prober.map_pages()
    largest = min(executor.limits.step_tokens, int(prober.length.sum()))
    sizes = sorted({min(size, largest) for size in rounding.sizes})
    steps = [_typical_step(prober, size) for size in sizes]
    decoding, prefilling = _contrasts(prober, min(largest, 2 * rounding.wave_tokens), windows)
    # A GPU lowers its clock under sustained load.
    prober.time([steps[-1]] * _WARM_STEPS, _WARM_MS)
    # In order of size, since a small step is slower just after a large one, and seldom comes there.
    times_ms = _time_rounds(prober, [*decoding * _REPEATS, *steps, *prefilling * _REPEATS])
    decoding_ms, steps_ms, prefilling_ms = np.split(
        times_ms, np.cumsum([_REPEATS * len(decoding), len(steps)]), axis=1
    )
    plain = CostModel(0, 0, 0, 0, 0, tile_tokens=rounding.tile_tokens)
    plain = windows.apply(plain._replace(wave_tokens=rounding.wave_tokens))
    cost = _terms(plain, decoding, decoding_ms, prefilling, prefilling_ms)
    if recurrent:
        cost = cost._replace(sample_ms=cost.sample_ms + _state_ms(prober, cost, decoding[0]))
    row_tokens = np.median(prober.length)
    if row_tokens <= _SHORT_ROW_TOKENS and row_tokens < executor.limits.context:
        rows = max(executor.limits.kv_tokens // _LONGER_ROW_TOKENS, 1)
        longer = Prober(executor, clock, vocab, services, most_rows=rows)
        cost = cost._replace(context_ms=_measure_context(longer, plain, windows))
    usual_ms = np.median(steps_ms, axis=0)
    dense_ms = usual_ms - [cost.step_ms(step.starts, step.counts) for step in steps]
    dense_ms = np.maximum.accumulate(np.maximum(dense_ms, usual_ms.min() / 2))
    stairs = tuple(zip(sizes, dense_ms.tolist(), strict=True))
    spread = np.quantile(steps_ms / usual_ms, _JITTER_QUANTILE) - 1
    jitter = float(np.clip(spread, _LEAST_JITTER, _MOST_JITTER))
    trend = fit_trend(stairs)
    cost = cost._replace(floor_ms=trend.floor_ms, fixed_ms=trend.fixed_ms, token_ms=trend.token_ms)
    return cost._replace(stairs=stairs, jitter=jitter)


def _typical_step(prober: Prober, tokens: int) -> Probe:
    """Decodes at varied contexts. In a large step, a new prompt has the rest of the tokens."""
    rows = tokens if tokens <= _ALL_DECODES else _DECODES_BESIDE_PROMPT
    rows = max(rows, int(prober.length.cumsum().searchsorted(tokens)) + 1)
    length = prober.length[:rows]
    room = length - 1
    counts = 1 + np.clip(tokens - len(length) - (room.cumsum() - room), 0, room)
    shares = np.resize([0.5, 0.9, 0.3, 0.7, 0.15], len(length))
    starts = np.where(counts > 1, 0, shares * room)
    return Probe(starts.astype(np.int32), counts.astype(np.int32))


def _contrasts(prober: Prober, tokens: int, windows: Windows) -> tuple[list[Probe], list[Probe]]:
    """The steps that `_terms` compares: those of decodes, and those of one chunk."""
    length = prober.length.astype(np.int32)
    near, far = _near_and_far(prober, windows)
    decoding = [near._replace(samples=False), near, near._replace(filters=True), far]
    tokens = max(min(tokens, length[0] // 4), 1)
    return decoding, [chunk(tokens, 0), chunk(tokens, length[0] - tokens)]


def _near_and_far(prober: Prober, windows: Windows) -> tuple[Probe, Probe]:
    """A decode in every row, at a short context and at a long one."""
    context = np.minimum(prober.length, np.median(prober.length)).astype(np.int32)
    within = np.minimum(context, windows.window_tokens or context)  # or both may read as much
    return Probe(within // 8, np.ones_like(context)), Probe(context - 1, np.ones_like(context))


def _terms(
    plain: CostModel,
    decoding: list[Probe],
    decoding_ms: Floats,
    prefilling: list[Probe],
    prefilling_ms: Floats,
) -> CostModel:
    """Add to `plain` the terms for attention and sampling."""
    unsampled_ms, near_ms, filtered_ms, far_ms = np.median(decoding_ms.reshape(-1, 4), axis=0)
    shallow_ms, deep_ms = np.median(prefilling_ms.reshape(-1, 2), axis=0)
    near, far, rows = decoding[1], decoding[3], len(decoding[0].counts)
    shallow, deep = (plain._replace(pair_ms=1).step_ms(p.starts, p.counts) for p in prefilling)
    return plain._replace(
        context_ms=_context_ms(plain, near, far, far_ms - near_ms),
        pair_ms=_slope(deep_ms - shallow_ms, deep - shallow),
        sample_ms=_slope(near_ms - unsampled_ms, rows - 1),
        filter_ms=_slope(filtered_ms - near_ms, rows),
    )


def _measure_context(prober: Prober, plain: CostModel, windows: Windows) -> float:
    """Find `context_ms` alone. The prober's pages replace those of any earlier one."""
    prober.map_pages()
    near, far = _near_and_far(prober, windows)
    times_ms = _time_rounds(prober, [near, far] * _REPEATS)
    near_ms, far_ms = np.median(times_ms.reshape(-1, 2), axis=0)
    return _context_ms(plain, near, far, far_ms - near_ms)


def _context_ms(plain: CostModel, near: Probe, far: Probe, more_ms: float) -> float:
    few, many = (plain._replace(context_ms=1).step_ms(p.starts, p.counts) for p in (near, far))
    return _slope(more_ms, many - few)


def _slope(more_ms: float, more_work: float) -> float:
    return max(float(more_ms / more_work), 0.0) if more_work else 0.0


def _state_ms(prober: Prober, cost: CostModel, decoding: Probe) -> float:
    """What a row's recurrent state adds: many decodes, against one chunk of as many tokens."""
    rows = min(len(decoding.counts), int(prober.length[0]))
    probes = [Probe(decoding.starts[:rows], decoding.counts[:rows], samples=False), chunk(rows, 0)]
    times_ms = np.median(_time_rounds(prober, probes * _REPEATS).reshape(-1, 2), axis=0)
    attention_ms = [cost._replace(sample_ms=0).step_ms(p.starts, p.counts) for p in probes]
    many_ms, one_ms = times_ms - attention_ms
    return max(float(many_ms - one_ms), 0.0) / max(rows - 1, 1)


def _time_rounds(prober: Prober, probes: list[Probe]) -> Floats:
    """Time the probes backwards and forwards in turn. Return [rounds, probes] milliseconds."""
    rounds: list[list[float]] = []
    for direction in cycle((-1, 1)):
        # The first step of a run also waits for its own launch, so its time is dropped.
        ordered = probes[::direction]
        rounds.append([t.step_ms for t in prober.time([ordered[0], *ordered])[1:]][::direction])
        if len(rounds) == (_ROUNDS if sum(rounds[0]) < _SLOW_ROUND_MS else _ROUNDS_IF_SLOW):
            break
    return np.array(rounds)
