"""The starvation check: a policy must not pass the other checks by serving too little."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from halolib.batching.cost import packed_bound
from halolib.testing.case import Arrival, Case
from halolib.testing.checks import ROUNDING_MS
from halolib.testing.runs import CheckFailed, Run
from halolib.testing.twins import check_twins

_OVERTAKINGS = 6
_SMALL_CHUNK = 64


def no_starvation(run: Run) -> None:
    """Check that a policy sheds load only when it must, and not always from the same service.

    - Every request is eventually answered or refused.
    - A request meets its TTFT if the server has ample capacity for it and all concurrent ones.
    - Once a service has been in no step for a TTFT, it gets one before six of its requests are
      overtaken by later, no smaller requests of other services.
    - Of two services with the same SLO and like requests, neither gets far more than the other.
    """
    for i, reply in enumerate(run.replies):
        _check_answered(run, i)
        if reply.ending == "open" and reply.started_ms == math.inf:
            raise CheckFailed(f"request {i} was neither started nor refused", reply.ended_ms)
    for service in range(len(run.case.slos)):
        for interval in _unserved_intervals(run, service):
            _check_interval(run, service, *interval)
    check_twins(run)


def _check_answered(run: Run, i: int) -> None:
    case, request, reply = run.case, run.case.requests[i], run.replies[i]
    slo, due_ms = case.slos[request.service], case.due_ms(request)
    if len(reply.token_ms) and reply.token_ms[0] <= due_ms + ROUNDING_MS:
        return
    if reply.ending == "cancelled" and reply.ended_ms <= due_ms:
        return
    concurrent = [
        other
        for other, its in zip(case.requests, run.replies, strict=True)
        if other.at_ms <= due_ms and its.ended_ms >= request.at_ms
    ]
    if 2 * _answered_within_ms(case, concurrent) <= (
        case.pacing.first_token_ms(slo, request.prompt_tokens) - case.pacing.playout_ms
    ):
        outcome = "was refused" if reply.ending == "refused" else "missed its TTFT"
        raise CheckFailed(
            f"request {i} {outcome}, though the server had ample room for it and the "
            f"{len(concurrent) - 1} others of its time",
            min(due_ms, reply.ended_ms),
        )


def _answered_within_ms(case: Case, requests: Sequence[Arrival]) -> float:
    """A bound on the time to prefill these in small chunks; infinity unless capacity is ample."""
    cost, limits, count = packed_bound(case.cost), case.limits, len(requests)
    lengths = [case.limit_tokens(request) for request in requests]
    share = 1.0 if count == 1 else 0.5
    if count > share * min(limits.rows, limits.step_rows, limits.step_tokens):
        return math.inf
    if sum(map(case.pages, lengths)) > share * limits.kv_pages:
        return math.inf
    rounding = cost.wave_tokens + (cost.tile_tokens - 1) * count
    fixed_ms = cost.overhead_ms + cost.pair_ms * rounding * max(lengths)
    spare_ms = 0.8 * case.frame_ms / max(1.0, *case.noise) - fixed_ms
    decodes_ms = (cost.slope_ms + cost.sample_ms) * count + cost.context_ms * sum(lengths)
    if decodes_ms >= share * spare_ms:
        return math.inf
    prompts = [request.prompt_tokens for request in requests]
    token_ms = max(cost.slope_ms + cost.pair_ms * max(prompts), ROUNDING_MS)
    chunk = min((spare_ms - decodes_ms) // token_ms, limits.step_tokens - count, _SMALL_CHUNK)
    return (sum(prompts) / max(chunk, 1) + count + 2) * case.frame_ms


def _unserved_intervals(run: Run, service: int) -> Iterator[tuple[float, float]]:
    """The intervals, of a TTFT or more, in which a service has no request in any step."""
    own = np.array([request.service == service for request in run.case.requests])
    if np.count_nonzero(own) < _OVERTAKINGS:
        return
    since_ms, members = 0.0, set(np.flatnonzero(own).tolist())
    for step in run.steps:
        if not members.isdisjoint(step.request_ids.tolist()):
            if step.started_ms - since_ms > run.case.slos[service].ttft_ms:
                yield since_ms, step.started_ms
            since_ms = step.ended_ms
    yield since_ms, math.inf


def _check_interval(run: Run, service: int, since_ms: float, until_ms: float) -> None:
    case, slo = run.case, run.case.slos[service]
    pairs = list(zip(case.requests, run.replies, strict=True))
    waiting = [  # each with the time until which it counts as waiting
        (request, max(reply.ended_ms, case.due_ms(request)))
        for request, reply in pairs
        if request.service == service and reply.ending != "cancelled"
        if reply.started_ms >= until_ms and reply.ended_ms >= since_ms
    ]
    if len(waiting) < _OVERTAKINGS:
        return
    ttft_ms = slo.ttft_for(waiting[0][0].prompt_tokens)
    from_ms, overtaken = max(since_ms, waiting[0][0].at_ms) + ttft_ms, 0
    for other, reply in pairs:
        if other.service == service or other.at_ms < from_ms or reply.started_ms >= until_ms:
            continue
        for request, waits_until_ms in waiting:
            came_first = request.at_ms <= other.at_ms
            if came_first and reply.started_ms <= waits_until_ms and case.no_larger(request, other):
                waiting.remove((request, waits_until_ms))
                overtaken += 1
                break
        if overtaken == _OVERTAKINGS:
            raise CheckFailed(
                f"service {service} had no step after {since_ms:.6g} ms, while {overtaken} of its "
                "requests were overtaken by later ones of other services that were no smaller",
                reply.started_ms,
            )
