"""Whom `guard` refuses, and when."""

from functools import cache

import numpy as np

from halolib.batching import CostModel
from halolib.slack import SLO
from tests.batching.guarded.served import CPU, H100, Served, stream

SIZES = (100, 500, 1500, 4000)


@cache
def overloaded():
    random = np.random.default_rng(0)
    times_ms, sizes = random.uniform(0, 40_000, 2400), random.choice(SIZES, 2400)
    served = Served(
        [SLO(2000, 100)], H100, [(0, *row, 50) for row in zip(times_ms, sizes, strict=True)]
    )
    return served, (served.traffic.arrival_ms > 8000) & (served.traffic.arrival_ms < 38_000)


def test_every_size_of_prompt_is_served_in_overload():
    served, steady = overloaded()
    clean = [served.clean[steady & (served.traffic.prompt_tokens == n)].mean() for n in SIZES]
    assert 0.15 < clean[-1] < 0.5 < clean[0]
    assert min(clean) > 0.15
    assert not served.late.any()


def test_a_refusal_in_overload_is_quick_and_says_when_to_retry():
    served, steady = overloaded()
    refused = steady & served.refused
    assert np.median(served.refused_after_ms[refused]) < 2000 / 4
    assert 200 < np.median(served.retry_ms[refused]) < 3000


def test_a_client_is_told_to_wait_longer_if_long_replies_fill_the_pool():
    requests = stream(0, 2000, 100_000, 100, 400)
    served = Served([SLO(1000, 400)], CPU, requests, context=512, kv_pages=100)
    assert np.median(served.retry_ms[served.refused]) > 2000


def test_a_slow_device_with_no_prompt_on_time_still_tells_a_client_to_wait():
    served = Served([SLO(3000, 400)], CPU, stream(0, 200, 60_000, prompt=300, output=40))
    assert served.refused.mean() > 0.5
    assert served.retry_ms[served.refused].min() > CPU.floor_ms
    assert np.median(served.retry_ms[served.refused]) > 1000


def test_a_batch_on_an_idle_server_is_served_however_long_it_takes():
    for kv_pages in (30_000, 128):
        served = Served(
            [SLO(3000, 400)], CPU, [(0, 0.0, 300, 20)] * 24, context=2048, kv_pages=kv_pages
        )
        assert served.slow_start.sum() > 12
        assert not served.refused.any()


def test_another_service_s_request_does_not_wait_as_part_of_a_batch():
    batch = [(0, 0.0, 100, 6000, 6000)] * 2
    slos, sizes = [SLO(5000, 400), SLO(1000, 50)], {"kv_pages": 770, "reserve": ["full"] * 2}
    served = Served(slos, H100, [*batch, (1, 100.0, 500, 10, 10)], **sizes)
    assert served.refused.tolist() == [False, False, True]
    assert served.refused_after_ms[2] < 1100


def test_a_prompt_that_no_retry_can_help_is_served_from_spare_time():
    requests = stream(0, 15_000, 60_000, 60_000, 10) + stream(0, 300, 60_000, 3000, 10)
    served = Served([SLO(2000, 50)], H100, requests, context=131_072)
    assert not served.refused.any()
    assert (served.slow_start == (served.traffic.prompt_tokens == 60_000)).all()


def test_such_a_prompt_is_served_in_a_flood_too():
    requests = [*stream(0, 4, 30_000, 200, 20), (0, 5000.0, 30_000, 5)]
    served = Served([SLO(500, 100)], H100, requests, context=32_768)
    (huge,) = np.flatnonzero(served.traffic.prompt_tokens == 30_000)
    assert served.replies.token_ms[served.replies.span(huge)][0] < 25_000


def test_an_slo_can_allow_for_a_long_prompt():
    slo = SLO(2000, 50, ttft_ms_per_1k_tokens=100)
    served = Served([slo], H100, [(0, 0.0, 60_000, 10)], context=131_072)
    assert served.clean.all()
    assert (served.counters["promised"], served.counters["late_first_tokens"]) == (1, 0)


def test_fast_steps_do_not_lower_the_bound():
    steps = iter([0.4] * 200)
    requests = [(0, 0.0, 1, 200, 200)] + [(0, 5000.0, 1, 100, 100)] * 68
    cost, noise = CostModel(0.0, 10.0, 1.0, 0.0, 0.0), lambda ms: ms * next(steps, 1.0)
    served = Served([SLO(1000, 50)], cost, requests, noise=noise, reserve=["full"])
    assert not served.late.any()
    assert served.counters["overruns"] == 0
