import numpy as np
import pytest

from halolib.batching import CostModel
from halolib.integrations.online_fit import OnlineCostFit
from halolib.profiles import load_profile
from halolib.profiles.fit import Timing

PRIOR, DEVICE = load_profile("a100").cost, CostModel(7.355, 5.295, 0.01952, 4.291e-5, 2.123e-6)


def timed(starts, counts, factor=1.0):
    step_ms = DEVICE.step_ms(starts, counts) * factor
    return Timing(np.array(starts, np.int32), np.array(counts, np.int32), step_ms)


def test_it_learns_another_device_from_noisy_steps_and_stalls():
    fit, random = OnlineCostFit(PRIOR), np.random.default_rng(0)

    def step(factor):
        decodes, chunk = random.integers(1, 200), int(2 ** random.uniform(1, 12))
        starts = [*random.integers(50, 2000, decodes), random.integers(2000)]
        return timed(starts, [1] * decodes + [chunk], factor)

    for number in range(400):
        fit.observe(step(30 if number % 50 == 0 else random.uniform(0.97, 1.03)))
    for starts, counts, step_ms in (step(1.0) for _ in range(50)):
        assert fit.cost.step_ms(starts, counts) == pytest.approx(step_ms, rel=0.05)


def test_small_steps_alone_do_not_make_a_large_one_look_cheap():
    fit = OnlineCostFit(PRIOR)
    for number in range(60):
        fit.observe(timed([20 + number], [1]))
    assert fit.cost.step_ms([50], [1]) == pytest.approx(DEVICE.step_ms([50], [1]), rel=0.05)
    for step in (([0], [4096]), ([4000] * 100, [1] * 100), ([30_000], [1024])):
        assert 0.6 < fit.cost.step_ms(*step) / DEVICE.step_ms(*step) < 1.5


def test_a_slow_first_step_is_not_believed():
    fit = OnlineCostFit(DEVICE)
    for factor in [100] + [1] * 30:
        fit.observe(timed([0], [64], factor))
        assert fit.cost.step_ms([0], [64]) < 1.1 * DEVICE.step_ms([0], [64])
