"""The constants of the guarantee."""

from functools import lru_cache
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from halolib.batching.cost import CostModel
from halolib.batching.jit import inner
from halolib.batching.table import Ints, Setup

Bools: TypeAlias = NDArray[np.bool_]
SAFETY = 1.09
LONGEST_STEP_MS = 200.0
MOST_FRAMES = 8
ROUNDING_MS = 1e-7  # a step that fills its frame exactly must be seen to fit
_LEAST_MS = 1e-10  # a decode that costs nothing still takes a row, so it must be counted


class Terms(NamedTuple):
    """What holds from step to step, for as long as the bound on a step's time does."""

    bound: CostModel  # no step takes longer than this predicts
    period_ms: float  # the shortest that can be kept
    frame_ms: float  # T: that period, or half of it
    overhead_ms: float  # h: a step with no token in it
    frames: Ints  # k, by service: whole frames in its period; 0 if that cannot be kept
    horizon_tokens: Ints  # by service: how far ahead a reply is reserved
    longest_ms: float
    playout_ms: float
    step_tokens: int
    step_rows: int
    pool_pages: int
    page_tokens: int
    sharers: int  # the services that have a promise
    admits: bool  # not while the frame is too long for a new service


def make_terms(
    setup: Setup,
    bound: CostModel,
    horizon_tokens: int,
    longest_ms: float,
    parts: int,
    held_ms: float | None = None,
) -> Terms:
    """`held_ms` is a period to go on with, in place of the services' shortest."""
    limits, shortest_ms = setup.limits, strictest_period_ms(setup, bound)
    period_ms = shortest_ms if held_ms is None else max(held_ms, shortest_step_ms(bound))
    frame_ms = period_ms / parts
    reserve = setup.reserve or ("rolling",) * len(setup.slos)
    horizons = [limits.context if kind == "full" else horizon_tokens for kind in reserve]
    return Terms(
        bound=bound,
        period_ms=period_ms,
        frame_ms=frame_ms,
        overhead_ms=max(bound.floor_ms, bound.fixed_ms),
        frames=np.array([whole_frames(ms, frame_ms) for ms in setup.period_ms], np.int64)
        * _possible(setup, bound),
        horizon_tokens=np.array(horizons, np.int64),
        longest_ms=float(max(longest_ms, period_ms)),
        playout_ms=float(setup.pacing.playout_ms),
        step_tokens=int(limits.step_tokens),
        step_rows=int(min(limits.step_rows, limits.step_tokens)),
        pool_pages=int(limits.kv_pages),
        page_tokens=int(limits.page_tokens),
        sharers=max(int(_promising(setup).sum()), 1),
        admits=bool(period_ms <= shortest_ms),
    )


def strictest_period_ms(setup: Setup, bound: CostModel) -> float:
    """Among the promises that can be kept; if none can, the shortest step."""
    return float(min(setup.period_ms[_possible(setup, bound)], default=shortest_step_ms(bound)))


def period_to_protect_ms(setup: Setup, bound: CostModel | None) -> float:
    """What unpromised work must leave room for. A TBT that no step can keep does not count."""
    if bound is None or not _promising(setup).any():
        return float(setup.period_ms.min())
    return strictest_period_ms(setup, bound)


def _possible(setup: Setup, bound: CostModel) -> Bools:
    return _promising(setup) & (setup.period_ms + ROUNDING_MS >= shortest_step_ms(bound))


@lru_cache(maxsize=1)  # A setup lasts for many steps, and is hashed by identity.
def _promising(setup: Setup) -> Bools:
    mask = np.array([not setup.is_best_effort(i) for i in range(len(setup.slos))])
    mask.flags.writeable = False
    return mask


def whole_frames(period_ms: float, frame_ms: float) -> int:
    return min(int((period_ms + ROUNDING_MS / 2) / frame_ms), MOST_FRAMES)


@inner
def decode_ms(bound: CostModel, context_tokens: int) -> float:
    """e: the most that one decode adds to a step."""
    return max(bound.token_ms + bound.context_ms * context_tokens, _LEAST_MS)


def shortest_step_ms(bound: CostModel) -> float:
    return max(bound.floor_ms, bound.fixed_ms) + max(bound.token_ms + bound.context_ms, _LEAST_MS)
