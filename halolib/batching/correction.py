"""A running estimate of the ratio of measured step time to predicted step time."""

from typing import NamedTuple

from halolib.batching.cost import CostModel
from halolib.batching.policy import Observation

_MEMORY = 0.97  # what a step's weight is multiplied by at each later step
_MOST_GAIN = 0.1
_MOST_SURPRISE = 2.0  # a stall counts as a step of this many times the expected length


class Correction(NamedTuple):
    """A running mean of `observed / predicted`, in which a step weighs as much as it is long.

    The corrected model is `cost.scaled(correction.scale)`. One step moves it by 10% at most.
    """

    scale: float = 1.0
    weight_ms: float = 0.0

    def after(self, cost: CostModel, step: Observation) -> "Correction":
        """The correction once this step has been seen. `cost` is the model as it was fitted."""
        predicted_ms = cost.step_ms(step.starts, step.counts)
        return self.learn(predicted_ms, step.ended_ms - step.started_ms)

    def learn(self, predicted_ms: float, observed_ms: float) -> "Correction":
        """`after`, for a caller that has the two times.

        >>> round(Correction().learn(predicted_ms=10.0, observed_ms=5000.0).scale, 3)
        1.1
        """
        if predicted_ms <= 0 or observed_ms <= 0:
            return self
        surprise = min(observed_ms / (predicted_ms * self.scale), _MOST_SURPRISE)
        weight_ms = self.weight_ms * _MEMORY + predicted_ms
        gain = min(predicted_ms / weight_ms, _MOST_GAIN)
        return Correction(self.scale * (1 + gain * (surprise - 1)), weight_ms)
