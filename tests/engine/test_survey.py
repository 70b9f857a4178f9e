from collections import deque
from functools import partial

import numpy as np
import pytest
from attrs import evolve
from hypothesis import given, settings
from hypothesis import strategies as st

from halolib.batching import CostModel, Limits
from halolib.batching.cost import cost_fault
from halolib.engine.profiling import cpu_survey
from halolib.engine.profiling.cpu_survey import measure_cpu
from halolib.engine.profiling.gpu_survey import Rounding, measure_gpu
from halolib.profiles.windows import NO_WINDOWS, Windows

SIZES = (1, 4, 16, 64, 128, 256, 384, 512, 640, 768, 1024, 1280, 1536, 2048, 3072, 4096)
DENSE_MS = (5.9, 6.0, 6.2, 6.8, 7.4, 8.7, 10.6, 12.4, 15.8, 18.6, 23.2, 29.5, 36, 44.5, 66, 88)
STAIRS = tuple(zip(SIZES, DENSE_MS, strict=True))
FAST = CostModel(0, 0, 0, 4.1e-5, 1.8e-6, 0.0016, 0.0027, 32, 512, STAIRS)
SLOW = FAST.scaled(3)
CPU = CostModel(0.0, 90.0, 3.5, 0.025, 0.002, sample_ms=2.5)
ON_GPU = Limits(
    rows=2048, context=8192, kv_pages=28125, page_tokens=16, step_tokens=4096, step_rows=512
)
ON_CPU = evolve(ON_GPU, kv_pages=8000, step_tokens=256, step_rows=64)


def step(decodes, context, chunk=0, start=0):
    return [context] * decodes + [start] * bool(chunk), [1] * decodes + [chunk] * bool(chunk)


GPU_WORK = [
    step(200, 700),
    step(400, 900),
    step(150, 800, 1100),
    step(250, 600, 700, 1500),
    step(60, 2000, 500),
    step(0, 0, 1800, 5000),
    step(10, 500, 20, 7000),
]
CPU_WORK = [step(8, 100), step(16, 300), step(8, 100, 40), step(4, 900, 50, 1500)]


class Device:
    """Takes `time_of(device, starts, counts)` for a step, and checks the executor's contract."""

    def __init__(self, time_of, limits, overlaps):
        self.time_of, self.limits, self.overlaps = time_of, limits, overlaps
        self.now_ms, self.busy_ms, self.steps, self.ends = 0.0, 0.0, 0, deque()
        self.most_in_flight, self.unknown_pages, self.cost = 0, 0, FAST if overlaps else CPU
        self.pages = np.full((limits.rows, -(-limits.context // limits.page_tokens)), -1)

    def launch(self, step):
        limits, ends = self.limits, step.starts + step.counts
        assert len(set(step.rows)) == len(step.rows) <= limits.step_rows
        assert step.counts.min() > 0 and step.counts.sum() <= limits.step_tokens
        assert step.starts.min() >= 0 and ends.max() <= limits.context
        self.pages[step.adopted] = step.input_batch.page_table[step.adopted]
        read = []
        for row, start, end in zip(step.rows, step.starts, ends, strict=True):
            touched = slice(start // limits.page_tokens, -(-end // limits.page_tokens))
            self.pages[row, touched] = step.input_batch.page_table[row, touched]
            assert len(step.input_batch.token_ids[row]) >= end
            read.append(self.pages[row, : touched.stop])
        read = np.concatenate(read)
        known = read[read >= 0]
        assert len(np.unique(known)) == len(known) and known.max() < limits.kv_pages
        self.unknown_pages += len(read) - len(known)
        step_ms = self.time_of(self, step.starts, step.counts)
        filtered = (step.input_batch.top_p[step.rows[step.samples]] < 1).sum()
        step_ms += self.cost.filter_ms * filtered - self.cost.sample_ms * (~step.samples).sum()
        self.ends.append(max([self.now_ms, *self.ends]) + step_ms)
        self.steps, self.busy_ms = self.steps + 1, self.busy_ms + step_ms
        self.most_in_flight = max(self.most_in_flight, len(self.ends))
        self.now_ms += 0.2 * self.overlaps  # the host's part

    def collect(self):
        self.now_ms = max(self.now_ms, self.ends.popleft())

    def measure(self, **model):
        if self.overlaps:
            cost = measure_gpu(self, lambda: self.now_ms, Rounding(SIZES, 32, 512), **model)
        else:
            cost = measure_cpu(self, lambda: self.now_ms, **model)
        assert not self.ends
        assert cost_fault(cost) is None
        return cost


def exact(cost, limits, overlaps):
    device = Device(lambda _, *step: cost.step_ms(*step), limits, overlaps)
    device.cost = cost
    return device


def ratios(fitted, true_ms, work):
    return np.array([fitted.step_ms(*step) / true_ms(*step) for step in work])


@pytest.mark.parametrize("cost", [FAST, SLOW])
def test_every_term_of_a_gpu_is_found_in_seconds_on_pages_of_its_own(cost):
    device = exact(cost, ON_GPU, overlaps=True)
    fitted = device.measure()
    assert fitted[3:9] == pytest.approx(cost[3:9])
    assert np.array(fitted.stairs) == pytest.approx(np.array(cost.stairs))
    assert fitted.jitter == 0.065
    assert device.now_ms < 1000 * cost.step_ms([0], [1])
    assert (device.most_in_flight, device.unknown_pages) == (2, 0)


@pytest.mark.parametrize("windows", [Windows(128, 0.5, 0.5), Windows(64, 1.0, 1.0)])
def test_the_terms_of_a_model_with_windows_are_found(windows):
    on_gpu, on_cpu = windows.apply(FAST), windows.apply(CPU)
    fitted = exact(on_gpu, ON_GPU, overlaps=True).measure(windows=windows)
    assert ratios(fitted, on_gpu.step_ms, GPU_WORK) == pytest.approx(1, abs=0.01)
    fitted = exact(on_cpu, ON_CPU, overlaps=False).measure(windows=windows)
    assert ratios(fitted, on_cpu.step_ms, CPU_WORK) == pytest.approx(1, abs=0.02)


def test_a_rows_recurrent_state_is_found_though_it_costs_as_much_with_no_sampling():
    def true_ms(starts, counts):
        return FAST.step_ms(starts, counts) + 0.03 * len(counts)

    fitted = Device(lambda _, *step: true_ms(*step), ON_GPU, overlaps=True).measure(recurrent=True)
    assert ratios(fitted, true_ms, GPU_WORK) == pytest.approx(1, abs=0.01)


def test_the_trend_of_a_gpu_is_near_its_stairs():
    fitted = exact(FAST, ON_GPU, overlaps=True).measure()
    trend = fitted._replace(stairs=())
    assert ratios(trend, FAST.step_ms, GPU_WORK) == pytest.approx(1, abs=0.15)


def test_a_slow_cpu_is_fitted_in_a_few_seconds():
    device = Device(lambda _, *step: CPU.step_ms(*step), ON_CPU, overlaps=False)
    assert ratios(device.measure(), CPU.step_ms, CPU_WORK) == pytest.approx(1, abs=0.01)
    assert device.now_ms < 5500
    assert device.most_in_flight == 1


def test_a_tiny_model_is_fitted_in_a_blink():
    cost = CPU.scaled(0.02)
    device = exact(cost, ON_CPU, overlaps=False)
    assert ratios(device.measure(), cost.step_ms, CPU_WORK) == pytest.approx(1, abs=0.01)
    assert device.now_ms < 400


@pytest.mark.parametrize("seed", range(5))
def test_noise_moves_the_fit_little(seed):
    noise = np.random.default_rng(seed)
    device = Device(lambda _, *s: FAST.step_ms(*s) * noise.uniform(0.95, 1.05), ON_GPU, True)
    fitted = device.measure()
    assert ratios(fitted, FAST.step_ms, GPU_WORK) == pytest.approx(1.0, abs=0.05)


def test_a_card_whose_times_vary_more_gets_more_jitter():
    noise = np.random.default_rng(0)
    device = Device(lambda _, *s: FAST.step_ms(*s) * noise.uniform(0.9, 1.1), ON_GPU, True)
    assert 0.08 < device.measure().jitter <= 0.1


@pytest.mark.parametrize(
    ("cost", "limits", "work", "stalls"),
    [(FAST, ON_GPU, GPU_WORK, range(0, 140, 13)), (CPU, ON_CPU, CPU_WORK, range(20))],
)
def test_one_stalled_step_changes_nothing(cost, limits, work, stalls):
    for stalled in stalls:

        def time_of(device, *step, stalled=stalled):
            return cost.step_ms(*step) + 500 * (device.steps == stalled)

        fitted = Device(time_of, limits, overlaps=limits is ON_GPU).measure()
        assert ratios(fitted, cost.step_ms, work) == pytest.approx(1, abs=0.02), stalled


def test_a_card_that_slows_as_it_warms_is_measured_warm():
    def time_of(device, *step):
        return FAST.step_ms(*step) / (1.1 if device.busy_ms < 800 else 1)

    fitted = Device(time_of, ON_GPU, overlaps=True).measure()
    assert ratios(fitted, FAST.step_ms, GPU_WORK) == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("context_ms", "kv_pages"), [(4e-5, 28125), (4e-5, 10000), (2e-5, 28125)])
def test_the_cost_of_context_is_not_bent_to_follow_the_stairs(seed, context_ms, kv_pages):
    cost, noise = FAST._replace(context_ms=context_ms), np.random.default_rng(seed)

    def time_of(_, *step):
        return cost.step_ms(*step) * noise.uniform(0.98, 1.02)

    fitted = Device(time_of, evolve(ON_GPU, kv_pages=kv_pages), overlaps=True).measure()
    assert fitted.context_ms == pytest.approx(context_ms, rel=0.05)


@pytest.mark.parametrize("windows", [NO_WINDOWS, Windows(1024, 0.84, 0.84)])
@pytest.mark.parametrize("kv_pages", [1000, 2400, 4000, 5000, 6500, 8500, 10500])
def test_the_cost_of_context_is_found_where_the_weights_leave_a_small_pool(kv_pages, windows):
    cost = windows.apply(SLOW._replace(context_ms=1.7e-4))

    def time_of(_, starts, counts):
        """A decode reads whole blocks of 64 keys."""
        starts, counts = np.asarray(starts), np.asarray(counts)
        return cost.step_ms(np.where(counts == 1, starts | 63, starts), counts)

    device = Device(time_of, evolve(ON_GPU, kv_pages=kv_pages), overlaps=True)
    device.cost = cost
    fitted = device.measure(windows=windows)
    full_pool = [step(kv_pages * 16 // context, context) for context in (600, 4000)]
    assert ratios(fitted, partial(time_of, None), full_pool).min() > 1 / (1 + fitted.jitter)
    assert fitted.context_ms == pytest.approx(cost.context_ms, rel=0.15)
    assert device.unknown_pages == 0


@settings(max_examples=40)
@given(
    st.builds(
        Limits,
        rows=st.integers(1, 9),
        context=st.integers(2, 100),
        kv_pages=st.integers(1, 12),
        page_tokens=st.sampled_from([1, 4, 16]),
        step_tokens=st.integers(1, 70),
        step_rows=st.integers(1, 9),
    ),
    st.booleans(),
)
def test_any_limits_are_kept_and_give_a_usable_model(limits, overlaps):
    fitted = exact(CPU, limits, overlaps).measure()
    assert ratios(fitted, CPU.step_ms, [step(1, 0)]) == pytest.approx(1, abs=0.03)


def test_a_step_takes_some_time_even_if_attention_explains_all_of_it(monkeypatch):
    monkeypatch.setattr(cpu_survey, "fit_cost", lambda *_: CostModel(0, 0, 0, 0.01, 0.001))
    assert exact(FAST, ON_CPU, overlaps=False).measure().floor_ms > 0
