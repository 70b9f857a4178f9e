"""Where the paper's guarantee fails. `halo` misses in each case, and `guard` does not."""

import numpy as np
import pytest
from attrs import evolve

from halolib.batching import CostModel, Limits, fcfs, guard, halo
from halolib.profiles import load_profile
from halolib.slack import SLO, Pacing
from halolib.testing import Arrival, Case, check_case, no_late_token, no_token_lost, run_case

NO_DELAYS = Pacing(margin_ms=0, playout_ms=0, hold_ms=0, bank_ms=float("inf"))


def slots(count, tbts_ms, requests, pool=512, ttft_ms=200):
    """A device whose every step takes 50 ms, and holds `count` tokens."""
    sizes = {"context": min(pool, 64), "kv_pages": pool, "step_tokens": count, "step_rows": count}
    return Case(
        slos=[SLO(ttft_ms, tbt_ms) for tbt_ms in tbts_ms],
        cost=CostModel(50.0, 0.0, 0.0, 0.0, 0.0),
        limits=Limits(rows=8, page_tokens=1, **sizes),
        requests=requests,
        pacing=NO_DELAYS,
    )


def long_contexts():
    a100 = load_profile("a100")
    return Case(
        slos=[SLO(600_000, 50)],
        cost=a100.cost,
        limits=a100.limits(8192),
        requests=[Arrival(0.0, 0, 4096, 700, 700)] * 86,
        pacing=NO_DELAYS,
    )


CASES = {
    "requests yield together, then fall due together": slots(
        1,
        [200, 100, 50],
        [Arrival(0, 0, 4, 9, 9), Arrival(100, 1, 2, 9, 9), Arrival(150, 0, 1, 9, 9)],
        ttft_ms=1000,  # long enough for each to wait for room, where it would otherwise be refused
    ),
    "a TBT is no multiple of the step": evolve(
        slots(2, [75, 50], [Arrival(0, 0, 1, 12, 12)] * 3), pacing=Pacing.unpaced()
    ),
    "a slot is not a time": long_contexts(),
    "skipped requests still hold KV": slots(1, [100, 50], [Arrival(0, 0, 2, 6, 6)] * 2, pool=8),
}


@pytest.mark.parametrize("name", CASES)
def test_halo_shows_a_late_token(name):
    with pytest.raises(AssertionError, match="fails no_late_token"):
        check_case(
            halo(step_tokens=384), evolve(CASES[name], overlaps=True), checks=[no_late_token]
        )


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_guard_answers_every_request_with_no_late_token(name, overlaps):
    case = evolve(CASES[name], overlaps=overlaps)
    exact = guard(safety=1.0)  # These devices have no noise, and a step may fill a TBT.
    check_case(exact, case, checks=[no_late_token, no_token_lost])
    assert all(reply.ending in ("stop", "length") for reply in run_case(exact, case).replies)


def clean_share(policy, case):
    slo = case.slos[0]
    return np.mean(
        [
            len(reply.token_ms) > 0
            and reply.token_ms[0] - request.at_ms <= slo.ttft_ms
            and np.diff(reply.token_ms).max() <= slo.tbt_ms
            for request, reply in zip(case.requests, run_case(policy, case).replies, strict=True)
            if request.at_ms > 5000
        ]
    )


def test_at_twice_capacity_only_shedding_leaves_requests_clean():
    h100 = load_profile("h100")
    case = Case(
        slos=[SLO(1000, 50)],
        cost=h100.cost,
        limits=h100.limits(8192),
        requests=[Arrival(n * 13.0, 0, 1000, 30) for n in range(1200)],
        reserve="rolling",
    )
    assert clean_share(fcfs(), case) == clean_share(halo(), case) == 0
    assert clean_share(guard(), case) > 0.4
