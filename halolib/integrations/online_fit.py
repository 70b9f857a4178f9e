"""Fit a cost model to an engine's ordinary steps, for an engine that cannot run profiling steps."""

from collections import deque
from collections.abc import Iterator

import numpy as np

from halolib.batching import CostModel
from halolib.profiles.fit import Timing, step_sizes, trial_fits

_STEPS_PER_BUCKET = 5  # Their median is fitted, so that a stall is ignored.
_REFIT_STEPS = 1000
_MIN_CHANGE = 0.02
_MIN_COVERAGE = 0.25  # A real step replaces a synthetic one from this share of its size.
# Starts and counts of a step that each term dominates: tokens, decode contexts, query-key pairs.
_SYNTHETIC_STEPS = (([0] * 8, [256] * 8), ([2048] * 64, [1] * 64), ([8192], [512]))


class OnlineCostFit:
    """Keep `cost` fitted to the observed steps. It starts as the prior.

    A term that no step has exercised yet is the prior's, scaled to the device. A fit is spread over
    many steps, one trial after each, so that it delays none.
    """

    def __init__(self, prior: CostModel) -> None:
        self.cost = self._prior = prior
        self._buckets: dict[tuple[int, ...], deque[Timing]] = {}
        self._steps_to_fit = _REFIT_STEPS
        self._fitting: Iterator[None] = iter(())
        self._synthetic()  # Compile now, so that no step waits for numba.

    def observe(self, step: Timing) -> None:
        tokens, contexts, pairs = map(int, step_sizes(step))
        bucket = tokens.bit_length(), (contexts >> 12).bit_length(), (pairs >> 19).bit_length()
        seen = self._buckets.setdefault(bucket, deque(maxlen=_STEPS_PER_BUCKET))
        seen.append(step)
        mispredicted = abs(_ratio(step, self.cost) - 1) > 0.25
        self._steps_to_fit -= _REFIT_STEPS if len(seen) == 2 else 50 if mispredicted else 1
        if next(self._fitting, True) and self._steps_to_fit <= 0:
            self._fitting, self._steps_to_fit = self._fit(), _REFIT_STEPS

    def _fit(self) -> Iterator[None]:
        real, trials = [], []
        for seen in list(self._buckets.values()):
            if len(seen) > 1:
                real.append(sorted(seen, key=lambda t: _ratio(t, self.cost))[(len(seen) - 1) // 2])
        if not real:
            return
        yield
        for trial in trial_fits(real + list(self._gap_fillers(real))):
            trials.append(trial)
            yield
        cost = min(trials)[1]
        before, after = (
            np.array([model.step_ms(step.starts, step.counts) for step in real + self._synthetic()])
            for model in (self.cost, cost)
        )
        if abs(after / before - 1).max() > _MIN_CHANGE:
            self.cost = cost

    def _gap_fillers(self, real: list[Timing]) -> Iterator[Timing]:
        largest = np.max([step_sizes(step) for step in real], axis=0)
        scale = _ratio(max(real, key=lambda step: step.step_ms), self._prior)
        for term, guess in enumerate(self._synthetic()):
            if largest[term] < _MIN_COVERAGE * step_sizes(guess)[term]:
                yield guess._replace(step_ms=scale * guess.step_ms)

    def _synthetic(self) -> list[Timing]:
        steps = [np.array(step, np.int32) for step in _SYNTHETIC_STEPS]
        return [Timing(starts, n, self._prior.step_ms(starts, n)) for starts, n in steps]


def _ratio(step: Timing, cost: CostModel) -> float:
    return step.step_ms / cost.step_ms(step.starts, step.counts)
