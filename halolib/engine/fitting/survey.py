"""Which steps to time, so that a few seconds tell the cost model of any device."""

from collections.abc import Callable
from itertools import cycle
from statistics import median_low

from halolib.batching import CostModel
from halolib.engine.fitting.probes import Probe, Prober, chunk, decodes
from halolib.profiles.fit import Timing, context_slope, fit_cost
from halolib.step import Executor

_BUDGET_MS = 4000.0
_BUDGET_STEPS = {True: 560, False: 150}  # in one-token steps, by whether the executor overlaps
_WARM_SHARE, _PAGES_SHARE, _PASS_SHARE = 0.2, 0.25, 0.14  # of the budget
_DEEP = 512  # a decode's context, where there is no time to give it pages
_FAR = 4096  # where a deep chunk starts
_NEAR_DECODES, _FAR_DECODES, _DEEP_CHUNK = 3, 4, 5  # their places among the needed probes
_MOST_ROUNDS = 8


def measure_cost(
    executor: Executor, clock: Callable[[], float], *, vocab: int = 1, services: int = 1
) -> CostModel:
    """Time real steps and fit them. It overwrites the KV pool, so no request may be running."""
    prober, began_ms = Prober(executor, clock, vocab, services), clock()
    least_ms = min(timing.step_ms for timing in prober.time([decodes(1, 1)] * 3))
    budget_ms = min(_BUDGET_MS, _BUDGET_STEPS[executor.overlaps] * least_ms)
    most = min(executor.limits.step_tokens, int(prober.room.sum()))
    tokens, step_ms = _largest_step(prober, most, enough_ms=max(budget_ms / 50, 3 * least_ms))
    if executor.overlaps:
        _warm(prober, tokens, _WARM_SHARE * budget_ms)
    rows = min(len(prober.room), max(1, tokens // 4))
    context, page_tokens = min(_DEEP, int(prober.room[:rows].min())), executor.limits.page_tokens
    paging_ms = context / page_tokens * (least_ms + (step_ms - least_ms) * rows / tokens)
    # A CPU too slow for this is bound by arithmetic, so that it matters little which page it reads.
    if executor.overlaps or paging_ms <= _PAGES_SHARE * budget_ms:
        context = _give_pages(prober, rows, page_tokens, _PAGES_SHARE * budget_ms)
    needed, further = _probes(prober, tokens, rows, context)
    first = prober.time(needed)
    if (left_ms := _PASS_SHARE * budget_ms - _total_ms(first)) > 0:
        first += prober.time(further, left_ms)
    repeats = 2 if clock() - began_ms + 2 * _total_ms(first) <= budget_ms else 1
    again = prober.time([*needed, *further][: len(first)] * repeats)
    times = [[one, *again[i :: len(first)]] for i, one in enumerate(first)]
    if executor.overlaps:  # Attention's terms are gaps between times, and noisier than they are.
        left_ms = _BUDGET_MS - (clock() - began_ms)
        _time_again(prober, times[_NEAR_DECODES : _DEEP_CHUNK + 1], left_ms)
    timings = [_typical(repeats) for repeats in times]
    return fit_cost(timings, context_slope(timings[_NEAR_DECODES], timings[_FAR_DECODES]))


def _time_again(prober: Prober, times: list[list[Timing]], within_ms: float) -> None:
    """Lengthen each probe's list of times, by as many whole rounds as there is time for."""
    last = [repeats[-1] for repeats in times]
    rounds = min(int(within_ms / _total_ms(last)), _MOST_ROUNDS)
    again = prober.time([Probe(timing.starts, timing.counts) for timing in last] * rounds)
    for i, repeats in enumerate(times):
        repeats += again[i :: len(times)]


def _total_ms(timings: list[Timing]) -> float:
    return sum(timing.step_ms for timing in timings)


def _typical(repeats: list[Timing]) -> Timing:
    """A disturbance only ever slows a step, so of two times the shorter is the true one."""
    return repeats[0]._replace(step_ms=median_low(timing.step_ms for timing in repeats))


def _largest_step(prober: Prober, most: int, enough_ms: float) -> tuple[int, float]:
    """Double a prefill until it takes `enough_ms` twice running; return its tokens and time."""
    tokens = min(16, most)
    while True:
        step_ms = prober.time([prober.prefill(tokens)])[0].step_ms
        if step_ms >= enough_ms:
            step_ms = min(step_ms, prober.time([prober.prefill(tokens)])[0].step_ms)
        if step_ms >= enough_ms or tokens == most:
            return tokens, step_ms
        tokens = min(2 * tokens, most)


def _warm(prober: Prober, tokens: int, within_ms: float) -> None:
    """Prefill the long row over and over: a GPU lowers its clock under sustained load."""
    room = int(prober.room[0])
    chunks = [chunk(min(tokens, room - start), start) for start in range(0, room, tokens)]
    prober.time(cycle(chunks), within_ms)


def _give_pages(prober: Prober, rows: int, page_tokens: int, within_ms: float) -> int:
    """Lengthen the first `rows` rows by a page a step, and return the context that they reach.

    A device learns a row's pages from the tokens that pass through it, and reads page 0 otherwise.
    """
    room = int(prober.room[:rows].min())
    touches = (decodes(rows, start + 1) for start in range(0, room, page_tokens))
    return min(room, len(prober.time(touches, within_ms)) * page_tokens)


def _probes(
    prober: Prober, tokens: int, rows: int, context: int
) -> tuple[list[Probe], list[Probe]]:
    """The probes that tell the terms apart, and those that refine them, most useful first.

    The latter's sizes are not round, since a round size is the cheapest of its stair.
    """

    def part(whole: int, share: float) -> int:
        return max(1, int(whole * share))

    def mixed(token_share: float, row_share: float, start: int = 0) -> Probe:
        count = min(part(tokens, token_share), room)
        return chunk(count, min(start, room - count), decodes(part(rows, row_share), context))

    room = int(prober.room[0])
    needed = [
        decodes(1, part(context, 1 / 8)),
        prober.prefill(tokens),
        prober.prefill(part(tokens, 1 / 4)),
        decodes(rows, part(context, 1 / 8)),
        decodes(rows, context),
        mixed(1 / 2, 0, start=_FAR),
    ]
    further = [
        *(mixed(*shares) for shares in [(0.3, 0.45), (0.14, 0.3), (0.06, 0.2)]),
        *(decodes(part(rows, share), context) for share in (0.55, 0.4, 0.28, 0.11, 0.03)),
        *(prober.prefill(part(tokens, share)) for share in (0.41, 0.17, 0.08)),
        mixed(0.2, 0, start=2 * _FAR),
    ]
    return needed, further
