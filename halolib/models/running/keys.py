"""The random bits from which a token is drawn: a function of the seed and the position."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from halolib.batching.jit import inner
from halolib.ops.attention_work import Ints


def sampling_keys(seeds: NDArray[np.uint64], positions: NDArray[Any]) -> Ints:
    """[*positions.shape, 2]."""
    keys: Ints = _mix(_mix(seeds) + positions.astype(np.uint64)).view(np.int32)
    return keys.reshape(*positions.shape, 2)


@inner
def sampling_key(seed: np.uint64, position: int) -> tuple[np.int32, np.int32]:
    """One of `sampling_keys`, for compiled code."""
    bits = _mix(_mix(seed) + np.uint64(position))
    return np.int32(bits), np.int32(bits >> 32)


@inner
def _mix(bits: Any) -> Any:
    """SplitMix64's output function, on uint64."""
    bits = bits + np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> 31)
