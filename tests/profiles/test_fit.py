import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from halolib.batching import CostModel
from halolib.profiles.fit import Timing, context_slope, fit_cost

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
    assert fit_cost(timings(factors)) == pytest.approx(COST, rel=0.05)


def test_where_times_disagree_the_fit_leans_to_the_slower():
    fitted = fit_cost(timings([1.0] * len(STEPS)) + timings([1.2] * len(STEPS)))
    assert [fitted.step_ms(*s) / COST.step_ms(*s) for s in STEPS] == pytest.approx(
        [1.2] * len(STEPS), rel=0.01
    )


@pytest.mark.parametrize(("lean", "factor"), [(2, 1.0), (12, 1.2)])
def test_the_lean_decides_whether_one_slow_time_in_five_is_followed(lean, factor):
    mostly_fast = timings([1.0] * len(STEPS)) * 4 + timings([1.2] * len(STEPS))
    fitted = fit_cost(mostly_fast, lean=lean)
    assert [fitted.step_ms(*s) / COST.step_ms(*s) for s in STEPS] == pytest.approx(
        [factor] * len(STEPS), abs=0.02
    )


def test_the_other_terms_are_fitted_around_a_given_cost_of_context():
    exact = timings([1] * len(STEPS))
    assert fit_cost(exact, COST.context_ms) == pytest.approx(COST)
    assert fit_cost(exact, 2 * COST.context_ms).context_ms == 2 * COST.context_ms


@pytest.mark.parametrize(
    ("context", "step_ms", "slope"), [(600, 20, 1e-3), (600, 10.3, None), (100, 20, None)]
)
def test_only_a_clear_gap_between_two_contexts_gives_a_slope(context, step_ms, slope):
    near = Timing(np.full(20, 100), np.ones(20), 10.0)
    assert context_slope(near, Timing(np.full(20, context), np.ones(20), step_ms)) == slope


@given(
    st.lists(st.floats(0.01, 100), min_size=len(STEPS), max_size=len(STEPS)),
    st.none() | st.floats(1e-6, 1e-4),
)
def test_no_times_give_a_negative_term(factors, context_ms):
    fitted = fit_cost(timings(factors), context_ms)
    assert min(fitted) >= 0 and np.isfinite(fitted).all()
    assert fitted.step_ms([0], [1]) > 0
