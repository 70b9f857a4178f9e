"""The cost model, which predicts how long a step takes."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from halolib.batching.jit import compiled, inner
from halolib.errors import HaloError

TIME_TERMS = ("floor_ms", "fixed_ms", "token_ms", "context_ms", "pair_ms", "sample_ms", "filter_ms")
_VERIFYING_SHARE = 0.02  # of the smallest step: a step with drafts launches a few more kernels
_STRICT_STEP_MS = 36.7  # what the pacer's margin and guard's safety leave of a TBT of 50 ms
_STRICT_STEPS = 3  # on a slow device, it is this many of the smallest step


class CostModel(NamedTuple):
    """A step's milliseconds, as a function of what it holds.

        step = max(floor, fixed + token * tokens) + context * sum(decode contexts)
                                                  + pair * sum(chunk * (done + chunk / 2))
                                                  + sample * rows

    A row with one token in the step is a decode, and its context includes that token. Each
    draft token after it adds a token, a sample and its query-key pairs, but reads no more context.

    A GPU's time rises in stairs. If `stairs` are given, they take the place of the first term,
    which is then only their trend. And the query-key pairs are rounded up twice: each chunk to
    whole tiles, and their sum to whole waves of the chunk that is deepest in its prompt.

    A layer with a sliding window reads no more than `window_tokens`. So each token of a context
    beyond that many counts for less, by the share of the time that such layers take.
    """

    floor_ms: float  # reading the weights once
    fixed_ms: float
    token_ms: float
    context_ms: float  # reading one cached token, for a decode
    pair_ms: float  # one query against one key, in a prefill chunk
    sample_ms: float = 0.0  # one row's logits, and sampling from them
    filter_ms: float = 0.0  # what top-k and top-p add to that; only `bound` counts it
    tile_tokens: int = 1  # the tokens of a chunk that one attention program takes
    wave_tokens: int = 0  # the tokens of all the tiles that run at once; 0 for no rounding
    stairs: tuple[tuple[int, float], ...] = ()  # (up to this many tokens, milliseconds), rising
    jitter: float = 0.0  # the share by which a step may be slower as the device's clock varies
    window_tokens: int = 0
    window_context_share: float = 0.0  # of `context_ms`, in the layers that have that window
    window_pair_share: float = 0.0  # of `pair_ms`

    def step_ms(self, starts: ArrayLike, counts: ArrayLike) -> float:
        """The time of a step whose row `i` computes `counts[i]` tokens from position `starts[i]`.

        >>> CostModel(6.0, 2.0, 0.5, 0.25, 0.0).step_ms(starts=[99, 0], counts=[1, 19])
        37.0
        >>> CostModel(6.0, 2.0, 0.5, 0.25, 0.0, stairs=((16, 9.0), (32, 16.0))).step_ms([0], [17])
        16.0
        >>> windowed = CostModel(0, 0, 0, 1.0, 0, window_tokens=10, window_context_share=0.75)
        >>> windowed.step_ms(starts=[49], counts=[1])
        20.0
        """
        positions, tokens = np.array(starts, np.int64), np.array(counts, np.int64)
        if positions.ndim != 1 or positions.shape != tokens.shape:
            raise HaloError("step_ms: give one start and one count for each row")
        return predict_ms(packed(self), positions, tokens)

    def scaled(self, factor: float) -> "CostModel":
        """The model of a device that takes `factor` times as long."""
        by = float(factor)
        terms = {name: getattr(self, name) * by for name in TIME_TERMS}
        return self._replace(**terms, stairs=tuple((size, ms * by) for size, ms in self.stairs))

    def bound(self) -> "CostModel":
        """The model of the slowest steps: on a slow clock, with top-k and top-p in every row."""
        slowest = self._replace(sample_ms=self.sample_ms + self.filter_ms, filter_ms=0, jitter=0)
        return slowest.scaled(1 + self.jitter)


def cost_fault(cost: CostModel) -> str | None:
    """Why this cost model cannot be used, if so."""
    if not all(isinstance(each, tuple) for each in (cost.stairs, *cost.stairs)):
        return "a cost model's stairs must be a tuple of (tokens, milliseconds) tuples"
    sizes, times_ms = zip((0, 0.0), *cost.stairs, strict=True)
    terms = *(getattr(cost, name) for name in TIME_TERMS), cost.jitter, cost.wave_tokens, *times_ms
    if not all(0 <= term < math.inf for term in terms):
        return "every term of a cost model must be finite, 0 or more"
    if not (0 <= cost.window_context_share <= 1 and 0 <= cost.window_pair_share <= 1):
        return "a cost model's window shares must be from 0 to 1"
    if (cost.window_context_share or cost.window_pair_share) and not cost.window_tokens >= 1:
        return "a cost model with window shares needs a window_tokens of 1 or more"
    if cost.tile_tokens < 1:
        return "a cost model's tile_tokens must be 1 or more"
    if (np.diff(sizes) <= 0).any() or (np.diff(times_ms) < 0).any():
        return "each of a cost model's stairs must have more tokens than the last, and no less time"
    return None


class PackedCost(NamedTuple):
    """A `CostModel` in the form that compiled code takes."""

    floor_ms: float
    fixed_ms: float
    token_ms: float
    context_ms: float
    pair_ms: float
    sample_ms: float
    # A straight line that is nowhere below `dense_ms`, for sums that must hold for any step.
    overhead_ms: float
    slope_ms: float
    tile_tokens: int
    wave_tokens: int
    window_tokens: int
    window_context_share: float
    window_pair_share: float
    stairs_ms: NDArray[np.float64]  # by a step's tokens; empty if there are no stairs

    def scaled(self, factor: float) -> "PackedCost":
        by = float(factor)
        return PackedCost(
            self.floor_ms * by,
            self.fixed_ms * by,
            self.token_ms * by,
            self.context_ms * by,
            self.pair_ms * by,
            self.sample_ms * by,
            self.overhead_ms * by,
            self.slope_ms * by,
            self.tile_tokens,
            self.wave_tokens,
            self.window_tokens,
            self.window_context_share,
            self.window_pair_share,
            self.stairs_ms * by,
        )


@lru_cache(maxsize=16)
def packed(cost: CostModel) -> PackedCost:
    line_ms, stairs_ms = (max(cost.floor_ms, cost.fixed_ms), cost.token_ms), np.empty(0)
    if cost.stairs:
        sizes, times_ms = map(np.array, zip(*cost.stairs, strict=True))
        stairs_ms = np.repeat(times_ms.astype(np.float64), np.diff(sizes, prepend=-1))
        line_ms = _line_above(stairs_ms)
    return PackedCost(
        **{name: float(getattr(cost, name)) for name in TIME_TERMS if name in PackedCost._fields},
        overhead_ms=float(line_ms[0]),
        slope_ms=float(line_ms[1]),
        tile_tokens=int(cost.tile_tokens),
        wave_tokens=int(cost.wave_tokens),
        window_tokens=int(cost.window_tokens),
        window_context_share=float(cost.window_context_share),
        window_pair_share=float(cost.window_pair_share),
        stairs_ms=stairs_ms,
    )


@lru_cache(maxsize=16)
def packed_bound(cost: CostModel) -> PackedCost:
    return packed(cost.bound())


def scaled_bound(cost: CostModel | None, factor: float) -> PackedCost | None:
    """The slowest steps' model times a safety `factor`, if there is a cost model."""
    return packed_bound(cost).scaled(factor) if cost else None


def _line_above(stairs_ms: NDArray[np.float64]) -> tuple[float, float]:
    """Of the lines above all stairs, the lowest at a usual step.

    That is a quarter of the largest step, or less if it would break a strict TBT. Where weights
    are widened, the stairs jump, and a line that suits large steps starts far above the small ones.
    """
    tokens, overheads_ms = np.arange(1, len(stairs_ms)), np.unique(stairs_ms)
    slopes_ms = np.array([((stairs_ms[1:] - ms) / tokens).max() for ms in overheads_ms])
    large = len(tokens) / 4
    brief = (stairs_ms[1:] <= max(_STRICT_STEP_MS, _STRICT_STEPS * stairs_ms[0])).sum()
    # A mixture's first stairs are so steep that a line along them would suit no other step.
    gentle = slopes_ms <= 2 * slopes_ms[np.argmin(overheads_ms + slopes_ms * large)]
    best = np.argmin(np.where(gentle, overheads_ms + slopes_ms * min(large, brief), np.inf))
    return float(overheads_ms[best]), float(slopes_ms[best])


class Work(NamedTuple):
    """What a step holds so far."""

    tokens: int
    rows_ms: float
    pairs: float  # of its prefill chunks
    deepest: float  # the largest `chunk_depth`
    last_wave_ms: float


@compiled
def predict_ms(cost: PackedCost, starts: NDArray[np.int64], counts: NDArray[np.int64]) -> float:
    """`CostModel.step_ms`, for compiled code."""
    work = Work(0, 0.0, 0.0, 0.0, 0.0)
    for i in range(len(counts)):
        work = add_row(cost, work, starts[i], counts[i], 1)
    return work_ms(cost, work)


@compiled
def drafts_ms(
    cost: PackedCost,
    starts: NDArray[np.int64],
    counts: NDArray[np.int64],
    drafts: NDArray[np.int64],
) -> float:
    """What `drafts[i]` draft tokens in each row `i` add to `predict_ms`."""
    tokens, total, added_ms = 0, 0, verifying_ms(cost)
    for i in range(len(counts)):
        tokens, total = tokens + counts[i], total + drafts[i]
        for j in range(drafts[i]):
            added_ms += draft_ms(cost, starts[i] + counts[i] + j)
    return added_ms + dense_ms(cost, tokens + total) - dense_ms(cost, tokens) if total else 0.0


@inner
def draft_ms(cost: PackedCost, position: int) -> float:
    """The part of a step that one draft token spends on attention and sampling."""
    return cost.pair_ms * keys_met(cost, position + 1) + cost.sample_ms


@inner
def verifying_ms(cost: PackedCost) -> float:
    return _VERIFYING_SHARE * dense_ms(cost, 1)


@inner
def add_row(cost: PackedCost, work: Work, start: int, count: int, sign: int) -> Work:
    """Add a row's tokens to a step. A `sign` of -1 takes them out, but `deepest` never falls."""
    tokens, rows_ms, pairs, deepest, idle_ms = work
    rows_ms += sign * row_ms(cost, start, count)
    if count > 1:
        pairs += sign * chunk_pairs(cost, start, count)
        deepest = max(deepest, chunk_depth(cost, start, count))
        idle_ms = last_wave_ms(cost, pairs, deepest)
    return Work(tokens + sign * count, rows_ms, pairs, deepest, idle_ms)


@inner
def work_ms(cost: PackedCost, work: Work) -> float:
    return dense_ms(cost, work.tokens) + work.rows_ms + work.last_wave_ms


@compiled
def dense_ms(cost: PackedCost, tokens: int) -> float:
    """The part of a step that depends only on how many tokens it holds."""
    last = len(cost.stairs_ms) - 1
    if last < 0:
        return max(cost.floor_ms, cost.fixed_ms + cost.token_ms * tokens)
    return float(cost.stairs_ms[min(max(tokens, 0), last)]) + cost.slope_ms * max(tokens - last, 0)


@compiled
def row_ms(cost: PackedCost, start: int, count: int) -> float:
    """The part of a step that one row spends on its own context, and on sampling."""
    if count == 1:
        return cost.context_ms * tokens_read(cost, start + 1) + cost.sample_ms
    return cost.pair_ms * chunk_pairs(cost, start, count) + cost.sample_ms


@compiled
def chunk_pairs(cost: PackedCost, start: int, count: int) -> float:
    """A chunk's query-key pairs, with its last tile filled up."""
    return (count + -count % cost.tile_tokens) * chunk_depth(cost, start, count)


@inner
def tokens_read(cost: PackedCost, context_tokens: int) -> float:
    """The tokens that a decode reads, on average over the layers."""
    if not cost.window_tokens:
        return float(context_tokens)
    return context_tokens - cost.window_context_share * max(context_tokens - cost.window_tokens, 0)


@inner
def chunk_depth(cost: PackedCost, start: int, count: int) -> float:
    """The keys that a query of a chunk meets, on average over its tokens and over the layers."""
    depth, last = start + count / 2, float(start + count - cost.window_tokens)
    if not cost.window_tokens or last <= 0:
        return depth
    first = max(last - count, 0.0)  # Like `last`, it is how far a query is beyond the window.
    return depth - cost.window_pair_share * (first + last) / 2 * (last - first) / max(count, 1)


@inner
def keys_met(cost: PackedCost, tokens: int) -> float:
    """The most that `chunk_depth` can be within a prompt of this many tokens."""
    return tokens - cost.window_pair_share * max(tokens - cost.window_tokens, 0)


@compiled
def last_wave_ms(cost: PackedCost, pairs: float, deepest: float) -> float:
    """The time for which part of the device idles in the last wave of prefill attention."""
    wave = cost.wave_tokens * deepest
    return cost.pair_ms * (math.ceil(pairs / wave) * wave - pairs) if wave else 0.0
