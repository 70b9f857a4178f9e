"""What `guard` does where the theorem is silent: loose lengths, shares, slow and noisy devices."""

import itertools

import numpy as np
import pytest
from hypothesis import given, seed
from hypothesis import strategies as st

from halolib import HaloError, Service
from halolib.batching import CostModel, Setup, View, guard, impossible_slos
from halolib.batching.correction import Correction
from halolib.batching.guarded import queue
from halolib.engine.core.loop import Loop
from halolib.engine.core.messages import Ending
from halolib.engine.core.virtual import Playback, Traffic, VirtualExecutor
from halolib.slack import SLO, Pacing
from tests.batching.guarded.served import CPU, H100, Served, limits, stream


@pytest.mark.parametrize("prompt", [32, 300])
def test_a_burst_on_an_idle_server_is_served_whole(prompt):
    slos = [SLO(2000, 200), SLO(1000, 50)]
    served = Served(slos, H100, [(n % 2, 0.0, prompt, 64) for n in range(256)])
    assert not served.refused.any()
    assert not served.late.any()


@pytest.mark.parametrize("reserve", ["rolling", "full"])
@pytest.mark.parametrize("slo", [SLO(3000, 400), SLO(1, 1), SLO(100, 80), SLO(1e9, 1e9)])
@pytest.mark.parametrize("prompt", [1, 8000])
def test_an_idle_server_refuses_nothing_that_fits_its_context(slo, prompt, reserve):
    served = Served([slo], CPU, [(0, 0.0, prompt, 20)], reserve=[reserve], kv_pages=512)
    assert not served.refused.any()


def test_a_prompt_too_long_for_its_ttft_is_served_and_delays_no_one():
    requests = [(0, 0.0, 4000, 5), *stream(0, 2000, 30_000, 30, 10)]
    served = Served([SLO(3000, 400)], CPU, requests, overlaps=False)
    assert served.slow_start[0]
    assert served.clean[1:].all()


def test_an_impossible_service_is_named_and_served_beside_a_possible_one():
    slos = [SLO(3000, 20), SLO(3000, 400), SLO(10, 400)]
    reasons = reasons_for(slos, CPU)
    assert list(reasons) == [0, 2]
    assert "TBT of 20 ms" in reasons[0]
    assert "TTFT of 10 ms" in reasons[2]
    served = Served(slos, CPU, [r for s in range(3) for r in stream(s, 3000, 30_000, 20, 30)])
    assert not served.refused.any()
    assert served.clean[served.traffic.service == 1].all()


def reasons_for(slos, cost, **sizes):
    setup = Setup(slos=tuple(slos), pacing=Pacing(), limits=limits(**sizes), cost=cost)
    return impossible_slos(setup)


@pytest.mark.parametrize(("ttft_ms", "kept"), [(1000, False), (1900, False), (3000, True)])
def test_a_ttft_is_warned_of_if_a_short_prompt_misses_it_on_an_idle_server(ttft_ms, kept):
    """One token takes 251 ms, and 32 in one step take 1,518 ms, but they are cut into several."""
    slos, cost = [SLO(ttft_ms, 400)], CostModel(0.0, 210.0, 40.7, 0.24, 0.0108)
    assert Served(slos, cost, [(0, 0.0, 32, 2)], overlaps=False).clean.all() == kept
    assert ("a prompt of 32 tokens" not in reasons_for(slos, cost)[0]) == kept


def test_the_ttft_that_is_warned_of_includes_the_allowance_for_its_prompt():
    slos = [SLO(1000, 400, ttft_ms_per_1k_tokens=500)]
    reasons = reasons_for(slos, CostModel(0.0, 210.0, 40.7, 0.24, 0.0108))
    assert "its TTFT of 1016 ms cannot be kept: a prompt of 32 tokens" in reasons[0]


def test_the_context_at_which_a_lone_decode_outlasts_the_tbt_is_named():
    slos, cost = [SLO(60_000, 119), SLO(60_000, 2000)], CostModel(0.0, 49.0, 0.95, 0.1, 0.0)
    strict, relaxed = reasons_for(slos, cost).values()
    assert "TBT of 119 ms cannot be kept beyond a context of 500 tokens, and" in strict
    assert "of 500 tokens (one decode would outlast the strictest service's TBT)" in relaxed
    assert not reasons_for(slos, cost, context=501)
    served = Served(slos, cost, [(0, 0.0, 400, 100), (0, 1e5, 2000, 100)])
    assert served.late.tolist() == [False, True]


def test_a_renewal_short_of_memory_is_counted_and_spares_a_full_reservation():
    slos, requests = [SLO(2000, 100)] * 2, [(0, 0.0, 10, 300, 0)] * 6 + [(1, 1.0, 10, 300, 300)]
    served = Served(slos, H100, requests, reserve=["rolling", "full"], context=512, kv_pages=64)
    assert served.counters["failed_renewals"] >= served.counters["evictions"] > 0
    assert not served.refused.any()
    assert served.clean[-1]
    for i in range(len(requests)):  # The simulated model's token is its position.
        assert served.replies.token_ids[served.replies.span(i)][:-1].tolist() == [*range(10, 309)]


def test_a_renewal_short_of_time_is_counted_and_spares_a_full_reservation():
    cost = CostModel(0.0, 5.0, 0.1, 0.02, 0.0)
    misleading = [(0, at_ms, 10, 30, 0) for at_ms in range(0, 6000, 100)]
    requests = [*misleading, (1, 8000.0, 10, 800, 800), *[(0, 8001.0, 10, 800, 0)] * 12]
    served = Served([SLO(2000, 100)] * 2, cost, requests, reserve=["rolling", "full"])
    assert served.counters["failed_renewals"] > 0 == served.counters["evictions"]
    assert served.late.any()
    assert served.clean[len(misleading)]


def test_a_flood_leaves_another_service_its_share_and_borrows_the_rest():
    slos, flood = [SLO(1000, 200), SLO(1000, 50)], stream(0, 4, 15_000, 200, 20)
    alone, beside = (
        Served(slos, H100, flood + more) for more in ([], stream(1, 200, 15_000, 1500, 40))
    )
    assert 0.1 < alone.refused.mean() < 0.4  # Alone, it has most of the device.
    assert beside.clean[beside.traffic.service == 1].all()
    assert not beside.late.any()


def test_a_strict_request_is_on_time_though_relaxed_ones_hold_every_row_of_a_step():
    requests = [(0, 0.0, 30, 2000)] * 64 + [(1, 3000.0, 300, 100)]
    served = Served([SLO(2000, 200), SLO(300, 50)], H100, requests, step_rows=64)
    assert served.replies.generated_ms[served.replies.span(0)][-1] > 5000
    assert served.clean.all()


def test_cheap_decodes_may_outnumber_the_rows_of_a_step():
    served = Served([SLO(1000, 50)], H100, stream(0, 20, 2000, 8, 600), step_rows=64)
    assert served.clean.all()


def test_a_refusal_comes_by_the_ttft():
    slos, ended_ms = [SLO(1000, 50)], {}
    device = VirtualExecutor(limits(), H100)
    loop = Loop(
        slos=slos, policy="guard", pacing=Pacing(), executor=device, clock=device.clock, cost=H100
    )
    traffic = Traffic.of(0, np.arange(0, 8000, 10), 1000, 20)

    def note(output):
        ended_ms.update(
            {i: output.generated_ms for i, why in output.endings if why == Ending.REFUSED}
        )

    Playback(loop, device, traffic, slos, Pacing()).run(watch=note)
    waits_ms = [at_ms - traffic.arrival_ms[i] for i, at_ms in ended_ms.items() if i < 700]
    assert len(waits_ms) > 100
    assert max(waits_ms) < 1100


def test_one_stall_is_soon_forgotten():
    steps = itertools.count()
    served = Served(
        [SLO(3000, 400)],
        CPU,
        stream(0, 500, 60_000, 40, 20),
        noise=lambda ms: 5000.0 if next(steps) == 50 else ms,
        overlaps=False,
    )
    assert served.counters["overruns"] == 1
    assert not served.clean.all()
    assert served.clean[served.traffic.arrival_ms > 20_000].all()


@pytest.mark.parametrize(("factor", "apart_ms"), [(1.8, 60), (0.2, 10)])
def test_a_wrong_cost_model_is_corrected(factor, apart_ms):
    requests = stream(0, apart_ms, 12_000, 500, 200)
    served = Served([SLO(1000, 50)], H100, requests, noise=lambda ms: ms * factor)
    assert served.clean[served.traffic.arrival_ms > 3000].all()


def test_the_correction_finds_the_mean_of_noisy_steps():
    correction = Correction()
    for observed_ms in [20.0, 40.0] * 100:
        correction = correction.learn(10.0, observed_ms)
    assert correction.scale == pytest.approx(3.0, rel=0.02)


def test_planning_changes_no_argument():
    setup = Setup(slos=(SLO(1000, 50),), pacing=Pacing(), limits=limits(rows=2), cost=H100)
    view = View.empty(setup)
    table = type(view.table).empty(2)
    table.prompt_tokens[:] = table.known_tokens[:] = 5
    table.limit_tokens[:], table.deadline_ms[:] = 9, 900
    view, state = view._replace(table=table.read_only(), rows=np.arange(2)), guard().init(setup)
    before = repr(state)
    assert guard().plan(state, view)[0].counts.tolist() == [5, 5]
    assert repr(state) == before


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: guard(safety=0.9), "safety must be a finite number, 1 or more"),
        (lambda: guard(horizon_tokens=0), "horizon_tokens must be a whole number"),
        (lambda: guard(longest_step_ms=float("nan")), "longest_step_ms must be"),
        (lambda: Service("a", slo=SLO(1, 1), reserve="all"), 'reserve must be "rolling" or "full"'),
        (
            lambda: guard().init(Setup(slos=(), pacing=Pacing(), limits=limits())),
            "has no cost model",
        ),
        (lambda: Served([SLO(1, 1)], H100, [], reserve=["full"] * 2), "for each service"),
    ],
)
def test_a_bad_setting_is_named(make, cause):
    with pytest.raises(HaloError, match=cause):
        make()


@seed(0)
@given(st.lists(st.integers(0, 9)))
def test_prompts_are_sorted_by_deadline_and_then_by_arrival(times_ms):
    deadline_ms = np.array(times_ms, np.float64)
    order = queue._by_deadline(deadline_ms, np.arange(len(times_ms)))
    assert order.tolist() == deadline_ms.argsort(kind="stable").tolist()


def test_a_service_that_is_always_late_is_not_starved_in_a_flood():
    requests = stream(0, 4, 20_000, 200, 20) + stream(1, 500, 20_000, 4000, 5)
    served = Served([SLO(1000, 200), SLO(80, 200)], H100, requests)
    late_comers = (served.traffic.service == 1) & (served.traffic.arrival_ms > 5000)
    assert (~served.refused[late_comers]).sum() >= 5
