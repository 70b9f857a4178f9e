import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from halolib.batching import CostModel
from halolib.batching.cost import cost_fault
from halolib.profiles.fit import Timing, fit_cost, fit_trend

COST = CostModel(6.5, 1.5, 0.023, 4.68e-5, 1e-6)
STEPS = [
    *((np.full(n, start), np.ones(n, int)) for n in (1, 32, 300, 500) for start in (9, 400, 900)),
    *((np.array([start]), np.array([n])) for n in (100, 700, 3000) for start in (0, 2000, 5000)),
]


def timings(factors):
    return [Timing(*s, COST.step_ms(*s) * by) for s, by in zip(STEPS, factors, strict=True)]


@pytest.mark.parametrize("wild", range(len(STEPS)))
def test_the_terms_are_found_despite_one_wild_time(wild):
    factors = np.where(np.arange(len(STEPS)) == wild, 10, 1)
    assert fit_cost(timings(factors))[:5] == pytest.approx(COST[:5], rel=0.05)


def test_where_times_disagree_the_fit_leans_to_the_slower():
    fitted = fit_cost(timings([1.0] * len(STEPS)) + timings([1.2] * len(STEPS)))
    assert [fitted.step_ms(*s) / COST.step_ms(*s) for s in STEPS] == pytest.approx(
        [1.2] * len(STEPS), rel=0.01
    )


def test_the_trend_goes_through_the_middle_of_the_stairs():
    stairs = [(top, max(6.5, 1.5 + 0.023 * (top - 63.5))) for top in range(128, 2049, 128)]
    assert fit_trend(stairs)[:5] == pytest.approx((6.5, 1.5, 0.023, 0, 0))


@given(st.lists(st.floats(0.01, 100), min_size=len(STEPS), max_size=len(STEPS)))
def test_no_times_give_a_negative_term(factors):
    fitted = fit_cost(timings(factors))
    assert cost_fault(fitted) is None
    assert fitted.step_ms([0], [1]) > 0
