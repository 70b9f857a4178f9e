import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from halolib.batching import CostModel
from halolib.batching.cost import dense_ms, packed, scaled_bound
from halolib.batching.guarded.params import SAFETY, shortest_step_ms
from halolib.slack import SLO, Pacing

WAVES = CostModel(0, 0, 0, 0, 1.0, tile_tokens=32, wave_tokens=512)


def test_a_step_takes_as_long_as_the_top_of_its_stair():
    cost = CostModel(1, 1, 1, 0, 0, stairs=((1, 5.0), (128, 7.0), (256, 9.0)))
    assert [cost.step_ms([0], [n]) for n in (1, 2, 128, 129, 256)] == [5, 7, 7, 9, 9]
    assert cost.step_ms([0], [1000]) > 9
    assert cost.scaled(2).step_ms([0], [129]) == 18


@pytest.mark.parametrize(
    ("counts", "waves"),
    [([2], 1), ([512], 1), ([513], 2), ([256, 256], 1), ([2] * 16, 1), ([2] * 17, 2)],
)
def test_prefill_attention_takes_whole_waves_of_whole_tiles(counts, waves):
    starts = [10_000 - count // 2 for count in counts]
    assert WAVES.step_ms(starts, counts) == pytest.approx(waves * 512 * 10_000, rel=1e-3)


def test_shallow_chunks_run_in_the_idle_part_of_a_deep_one_s_wave():
    assert WAVES.step_ms([9999, 0], [2, 2000]) == WAVES.step_ms([9999], [2])


def test_only_the_bound_counts_filters_and_jitter():
    cost = CostModel(10, 0, 0, 0, 0, sample_ms=1, filter_ms=2, jitter=0.5)
    assert [model.step_ms([5] * 10, [1] * 10) for model in (cost, cost.bound())] == [20, 60]


@given(st.lists(st.tuples(st.integers(1, 50), st.floats(0, 9)), min_size=1, max_size=9))
def test_the_straight_line_is_above_every_stair_and_touches_one(rises):
    sizes, times_ms = np.cumsum(rises, axis=0).T
    stairs = tuple(zip(sizes.astype(int).tolist(), (times_ms + 1).tolist(), strict=True))
    cost = packed(CostModel(1, 1, 1, 0, 0, stairs=stairs))
    tokens = range(stairs[-1][0] + 50)
    above_ms = [cost.overhead_ms + cost.slope_ms * n - dense_ms(cost, n) for n in tokens]
    assert min(above_ms) == pytest.approx(0, abs=1e-9)


def test_the_line_of_a_slow_device_starts_at_its_small_steps_unless_they_rise_steeply():
    large = [(size, 60 + size / 4) for size in range(320, 4097, 32)]
    small = (64, 30.0), (128, 50.0), (256, 80.0)
    widening = packed(CostModel(1, 1, 1, 0, 0, stairs=(*small, *large)))
    assert widening.overhead_ms == 30
    mixture = packed(CostModel(1, 1, 1, 0, 0, stairs=((1, 7.0), (2, 14.0), (16, 90.0), *large)))
    assert mixture.slope_ms <= 0.5


def test_the_line_of_a_large_mixture_leaves_room_in_a_strict_tbt():
    every_expert = (1, 3.0), (16, 18.0), (128, 33.0), (256, 37.0), (512, 43.0), (768, 49.0)
    large = [(size, 33 + size / 50) for size in range(1024, 4097, 256)]
    cost = CostModel(1, 1, 1, 0, 0, stairs=(*every_expert, *large))
    assert shortest_step_ms(scaled_bound(cost, SAFETY)) < Pacing().period_ms(SLO(1000, 50))
