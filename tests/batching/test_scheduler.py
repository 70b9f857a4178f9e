"""The scheduler as another engine drives it. The engine's own use is tested in tests/engine."""

import math

import numpy as np
import pytest
from attrs import evolve
from hypothesis import given, settings
from hypothesis import strategies as st

from halolib import SLO, HaloError
from halolib.batching import CostModel, Delays, Limits, Plan, Scheduler, Setup
from halolib.slack import Pacing

PROMISED, BEST_EFFORT = 0, 1
LIMITS = Limits(rows=8, context=512, kv_pages=40, page_tokens=16, step_tokens=256, step_rows=4)
COST = CostModel(floor_ms=6.0, fixed_ms=3.0, token_ms=0.03, context_ms=1e-4, pair_ms=1e-6)
SETUP = Setup(slos=(SLO(1000, 50), None), pacing=Pacing(), limits=LIMITS, cost=COST)


def add(scheduler, service=PROMISED, prompt_tokens=16, **more):
    number = max(scheduler.row_of, default=-1) + 1
    return scheduler.add_request(number, service, 0.0, prompt_tokens, **more)


def run_step(scheduler, start_ms, end_ms, **output):
    scheduler.launch(scheduler.schedule(start_ms), start_ms)
    return scheduler.update_from_output(end_ms, **output)


@settings(deadline=None, max_examples=50)
@given(
    st.sampled_from(["guard", "halo", "fcfs"]),
    st.lists(st.tuples(st.integers(0, 1), st.integers(1, 300), st.integers(1, 200)), max_size=8),
)
def test_an_engine_with_no_pool_finishes_every_request_within_its_pages(policy, requests):
    scheduler, now_ms = Scheduler(SETUP, policy, best_effort_share=1.0), 0.0
    cached, generated, refused = [0] * len(requests), [0] * len(requests), set()
    for number, (service, prompt_tokens, max_tokens) in enumerate(requests):
        assert scheduler.add_request(number, service, 0.0, prompt_tokens, max_tokens) == number
    while scheduler.row_of:
        plan = scheduler.schedule(now_ms)
        refused.update(plan.refuse.tolist())
        for row in [*plan.evict, *plan.refuse]:
            cached[row] = 0
        step = scheduler.launch(plan, now_ms)
        for row, start, end, samples in zip(
            step.rows, step.starts, step.ends, step.samples, strict=True
        ):
            assert start == cached[row]
            cached[row], generated[row] = end, generated[row] + samples
        assert sum(-(-cached[row] // 16) for row in scheduler.row_of) <= LIMITS.kv_pages
        if len(step.rows):
            now_ms += COST.step_ms(step.starts, step.counts)
            assert (np.isnan(scheduler.update_from_output(now_ms)) == ~step.samples).all()
            scheduler.finish_requests(step.finishing)
    assert generated == [0 if i in refused else asked[2] for i, asked in enumerate(requests)]


def test_only_a_paced_request_banks_slack():
    scheduler = Scheduler(SETUP, "fcfs")
    rows = [add(scheduler), add(scheduler, delays=Delays.of(Pacing.unpaced(), 0))]
    releases_ms = [run_step(scheduler, at_ms - 10, at_ms).tolist() for at_ms in (10, 20, 30)]
    assert releases_ms == [[110, 10], [150, 20], [190, 30]]
    assert scheduler.table.deadline_ms[rows].tolist() == [10 + 3 * 40, 30 + 40]


def test_a_running_step_counts_as_done_and_its_projection_leaves_no_trace():
    scheduler = Scheduler(SETUP, "fcfs")
    row = add(scheduler)
    scheduler.launch(scheduler.schedule(0.0)._replace(expected_ms=500.0), 0.0)
    assert scheduler.schedule(1.0).counts.tolist() == [1]
    assert scheduler.table.deadline_ms[row] == 500 + 40
    assert scheduler.update_from_output(10.0).tolist() == [110]
    assert scheduler.table.deadline_ms[row] == 10 + 40


def test_a_token_is_not_given_to_the_next_request_in_its_row():
    scheduler = Scheduler(SETUP, "fcfs")
    row = add(scheduler)
    scheduler.launch(scheduler.schedule(0.0), 0.0)
    scheduler.finish_requests([row])
    assert scheduler.add_request(5, PROMISED, 0.0, 16) == row
    assert np.isnan(scheduler.update_from_output(10.0)).all()
    assert scheduler.table.deadline_ms[row] == 890


def test_an_engine_may_grant_less_than_the_plan():
    scheduler = Scheduler(SETUP, "fcfs")
    row = add(scheduler, prompt_tokens=100)
    assert scheduler.schedule(0.0).counts.tolist() == [100]
    assert scheduler.launch(Plan([row], [30]), 0.0).samples.tolist() == [False]
    assert scheduler.schedule(0.0).counts.tolist() == [70]


def test_a_discarded_last_token_is_sampled_again():
    scheduler = Scheduler(SETUP, "fcfs")
    row = add(scheduler, max_tokens=1)
    assert np.isnan(run_step(scheduler, 0.0, 10.0, discarded=[row])).all()
    step = scheduler.launch(scheduler.schedule(10.0), 10.0)
    assert (step.ends.tolist(), step.finishing.tolist()) == ([16], [row])


@pytest.mark.parametrize("tokens_before", [0, 2])
def test_a_discarded_token_leaves_the_deadline_where_it_was(tokens_before):
    scheduler = Scheduler(SETUP, "fcfs")
    row = add(scheduler)
    for step in range(tokens_before):
        run_step(scheduler, 10.0 * step, 10.0 * step + 10)
    before_ms = scheduler.table.deadline_ms[row]
    scheduler.launch(scheduler.schedule(20.0), 20.0)
    scheduler.schedule(21.0)
    assert scheduler.table.deadline_ms[row] != before_ms
    scheduler.update_from_output(30.0, discarded=[row])
    assert scheduler.table.deadline_ms[row] == before_ms


def test_a_blocked_row_is_left_out():
    scheduler = Scheduler(SETUP)
    first, second = add(scheduler), add(scheduler)
    assert scheduler.schedule(0.0, blocked=[first]).rows.tolist() == [second]
    assert scheduler.schedule(0.0, blocked=[first, second]).rows.tolist() == []


def test_best_effort_requests_leave_rows_for_the_others():
    scheduler = Scheduler(SETUP, best_effort_share=0.5)
    assert [add(scheduler, BEST_EFFORT) for _ in range(5)] == [0, 1, 2, 3, None]
    assert [add(scheduler) for _ in range(5)] == [4, 5, 6, 7, None]


@pytest.mark.parametrize("last", [PROMISED, BEST_EFFORT])
@pytest.mark.parametrize("slots", range(4))
def test_no_more_start_than_there_are_free_slots(slots, last):
    scheduler = Scheduler(SETUP)
    rows = [add(scheduler, service) for service in (PROMISED, PROMISED, last)]
    assert scheduler.schedule(5.0, free_slots=slots).rows.tolist() == rows[:slots]


def test_a_request_that_finds_no_slot_in_time_is_refused():
    scheduler = Scheduler(SETUP)
    row = add(scheduler)
    assert scheduler.schedule(500.0, free_slots=0).refuse.tolist() == []
    plan = scheduler.schedule(1500.0, free_slots=0)
    assert plan.refuse.tolist() == [row]
    scheduler.launch(plan, 1500.0)
    assert scheduler.row_of == {}


def test_the_policy_plans_by_a_new_cost_model():
    scheduler = Scheduler(SETUP)
    add(scheduler)
    before_ms = scheduler.schedule(0.0).expected_ms
    scheduler.reconfigure(evolve(SETUP, cost=COST.scaled(2)))
    assert scheduler.schedule(0.0).expected_ms == pytest.approx(2 * before_ms)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda s: s.add_request(0, 0, 0.0, 16), "id is negative or in use"),
        (lambda s: s.add_request("a", 0, 0.0, 16), "no integer"),
        (lambda s: s.add_request(1, 2, 0.0, 16), "no service 2"),
        (lambda s: s.add_request(1, 0, math.nan, 16), "arrival_ms is nan"),
        (lambda s: s.add_request(1, 0, 0.0, 512), "not 1 to 511"),
        (lambda s: s.add_request(1, 0, 0.0, 16, 0), "max_tokens is 0"),
        (lambda s: s.launch(Plan([3], [1]), 0.0), "names row 3"),
        (lambda s: s.launch(Plan([0], [17]), 0.0), "outside 1 to 16"),
        (lambda s: s.update_from_output(0.0), "no step is running"),
        (lambda s: s.finish_requests([0, 1]), "row 1 holds no request"),
        (lambda s: s.finish_requests([-1]), "row -1 holds no request"),
        (lambda s: s.defer([99]), "row 99 holds no request"),
        (lambda s: s.schedule(math.nan), "now_ms must be a finite number"),
        (lambda s: s.reconfigure(evolve(SETUP, slos=[SLO(9, 9), None])), "service 0 has requests"),
        (lambda s: Scheduler(SETUP, best_effort_share=-1), "from 0 to 1"),
        (lambda s: s.reconfigure(evolve(SETUP, limits=evolve(LIMITS, rows=9))), "limits cannot"),
    ],
)
def test_a_wrong_call_is_named_and_changes_nothing(call, cause):
    scheduler = Scheduler(SETUP, "fcfs")
    add(scheduler)
    with pytest.raises(HaloError, match=cause):
        call(scheduler)
    assert run_step(scheduler, 0.0, 10.0).tolist() == [110]


def test_a_plan_is_checked_again_if_one_of_its_requests_has_finished():
    scheduler = Scheduler(SETUP, "fcfs")
    row = add(scheduler)
    plan = scheduler.schedule(0.0)
    scheduler.finish_requests([row])
    with pytest.raises(HaloError, match="names row 0"):
        scheduler.launch(plan, 0.0)


def test_a_plan_that_is_edited_in_place_is_refused():
    scheduler = Scheduler(SETUP, "fcfs")
    add(scheduler)
    plan = scheduler.schedule(0.0)
    plan.counts[0] = 400
    with pytest.raises(HaloError, match="overwritten"):
        scheduler.launch(plan, 0.0)


def test_a_prompt_larger_than_the_pool_is_refused():
    scheduler = Scheduler(evolve(SETUP, limits=evolve(LIMITS, kv_pages=2)), "fcfs")
    with pytest.raises(HaloError, match="larger than the whole KV pool"):
        add(scheduler, prompt_tokens=33)


def test_each_token_that_showed_no_text_banks_no_slack():
    scheduler = Scheduler(SETUP, "fcfs")
    add(scheduler)
    releases_ms = [run_step(scheduler, at_ms - 10, at_ms)[0] for at_ms in (10, 20, 30)]
    scheduler.prioritize(0, 2), scheduler.prioritize(0, 3), scheduler.prioritize(77, 1)
    releases_ms += [run_step(scheduler, at_ms - 10, at_ms)[0] for at_ms in (40, 50, 60)]
    assert releases_ms == [110, 150, 190, 190, 190, 230]


def test_a_request_whose_token_showed_no_text_comes_first_for_spare_time():
    setup = evolve(SETUP, slos=[SLO(1000, 400), None], limits=evolve(LIMITS, step_rows=2))
    scheduler = Scheduler(setup)
    rows = [add(scheduler) for _ in range(2)]
    for at_ms in range(10, 100, 10):
        run_step(scheduler, at_ms - 10, at_ms)
    for _ in range(2):
        add(scheduler, prompt_tokens=100)
    assert rows[1] not in scheduler.schedule(90.0).rows
    scheduler.prioritize(1, 9)
    assert rows[1] in scheduler.schedule(90.0).rows


def test_a_promised_first_token_that_comes_late_is_counted():
    scheduler = Scheduler(SETUP)
    for end_ms in (990.0, 2000.0):
        scheduler.add_request(int(end_ms), PROMISED, end_ms - 990 - (end_ms > 990), 16, 1)
        run_step(scheduler, end_ms - 990, end_ms)
        scheduler.finish_requests([0])
    assert (scheduler.counters["promised"], scheduler.counters["late_first_tokens"]) == (2, 1)
