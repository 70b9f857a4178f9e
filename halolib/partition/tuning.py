"""Choose each projection's LoRA strategy by timing them all. Pure: a `Timer` does the measuring."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol

from halolib.partition.search import Split, search_split
from halolib.partition.tuning_plan import Bucket, Choice, Choices, fastest

_FOLDED, _OWN = Choice(), Choice(own_product=True)
_MIN_GAIN_RATIO = 0.99  # a gain under 1% is noise, and folded needs the fewest launches
# A kernel can start early only behind our own product. That may gain this much in a whole step,
# and shows in no trial of one projection.
_HEAD_START_US = 3.0
_NEAR_RATIO, _NEAR_US = 1.1, 1.0  # a choice that loses by less alone may still win in a step
_SWAP_GAIN_RATIO = 0.995  # of a whole step, of which one projection is a small part
_SHORT_SEARCHES = (1, 64, 256)
_SHORT_STEP = 8
_CUBLAS_SPARE_SMS = 4  # SMs left for LoRA: cuBLAS tiles for the whole GPU, so it can spare few


class Timer(Protocol):
    @property
    def groups(self) -> Mapping[str, bool]:
        """Each projection group, and whether it has a LoRA."""

    @property
    def grain(self) -> tuple[int, int] | None:
        """The GPU's SM count and the granularity of a split; None if SMs cannot be partitioned."""

    @property
    def own_product_tokens(self) -> int:
        """The largest step in which our own matmul may beat cuBLAS."""

    def projections_us(self, group: str, tokens: int, choices: Sequence[Choice]) -> list[float]:
        """Time one projection with each choice; infinity for a choice that cannot run."""

    def steps_ms(self, tokens: int, candidates: Sequence[Choices]) -> list[float]:
        """Time a whole step with each candidate."""


def tune(timer: Timer, sizes: Sequence[int], *, thorough: bool) -> Iterator[tuple[int, Bucket]]:
    """Time every strategy at every size, in rising order, and confirm the winners on a whole step.

    The partition's split is searched for at powers of two, or in the short form at three sizes
    and in wider steps; the sizes between reuse the last split found.
    """
    splits: dict[str, list[Choice]] = {}
    for tokens in sizes:
        if not splits or (tokens.bit_count() == 1 if thorough else tokens in _SHORT_SEARCHES):
            splits = {g: _partitions(timer, g, tokens, thorough) for g in timer.groups}
        trials = {
            g: _time(timer, g, tokens, _unsplit(timer, g, tokens) + splits[g]) for g in timer.groups
        }
        winners = {group: _winner(timed) for group, timed in trials.items()}
        folded = dict.fromkeys(winners, _FOLDED)
        nearly = {g: _own_if_near(trials[g], winner) for g, winner in winners.items()}
        ranked = folded, winners, nearly
        candidates = [choices for n, choices in enumerate(ranked) if choices not in ranked[:n]]
        steps_ms = timer.steps_ms(tokens, candidates)
        kept = candidates[steps_ms.index(min(steps_ms))]
        best, ratio = _with_swaps(timer, tokens, kept, trials)
        yield tokens, Bucket(best, trials, ratio * min(steps_ms), steps_ms[0])


def _with_swaps(
    timer: Timer, tokens: int, choices: Choices, trials: Mapping[str, Mapping[Choice, float]]
) -> tuple[Choices, float]:
    """Make the swap that gains most in a whole step, until none gains. Each projection swaps once.

    Return the choices, and their relative time. One projection's product changes how fast the
    others run, so swaps that gain one by one may lose together.
    """
    ratio, swaps = 1.0, [(g, rival) for g in choices for rival in _rivals(trials[g], choices[g])]
    while swaps and tokens <= timer.own_product_tokens:
        swapped = [{**choices, group: rival} for group, rival in swaps]
        before_ms, *after_ms = timer.steps_ms(tokens, [choices, *swapped])
        best = after_ms.index(min(after_ms))
        if after_ms[best] >= _SWAP_GAIN_RATIO * before_ms:
            break
        choices, ratio = swapped[best], ratio * after_ms[best] / before_ms
        swaps = [(group, rival) for group, rival in swaps if group != swaps[best][0]]
    return choices, ratio


def _rivals(timed: Mapping[Choice, float], chosen: Choice) -> list[Choice]:
    """The fastest other choice with cuBLAS, and our own product, if they are near."""
    limit_us = _NEAR_RATIO * timed[chosen] + _NEAR_US
    near = {choice: us for choice, us in timed.items() if choice != chosen and us < limit_us}
    with_cublas = {choice: us for choice, us in near.items() if not choice.own_product}
    return ([fastest(with_cublas)] if with_cublas else []) + ([_OWN] if _OWN in near else [])


def _unsplit(timer: Timer, group: str, tokens: int) -> list[Choice]:
    strategies = ("folded", "streams", "serial") if timer.groups[group] else ("folded",)
    products = (False, True) if tokens <= timer.own_product_tokens else (False,)
    return [Choice(strategy, own_product=own) for strategy in strategies for own in products]


def _partitions(timer: Timer, group: str, tokens: int, thorough: bool) -> list[Choice]:
    if timer.grain is None or not timer.groups[group]:
        return []
    sms, step = timer.grain

    def measure(split: Split) -> float:
        return timer.projections_us(group, tokens, [Choice("partition", split, True)])[0]

    wide = math.lcm(step, _SHORT_STEP)
    found = search_split(measure, sms, step if thorough or sms < 2 * wide else wide)
    spare = math.lcm(step, _CUBLAS_SPARE_SMS)
    return [Choice("partition", found, True), Choice("partition", Split(sms - spare, spare))]


def _time(timer: Timer, group: str, tokens: int, choices: list[Choice]) -> dict[Choice, float]:
    timed = zip(choices, timer.projections_us(group, tokens, choices), strict=True)
    return {choice: us for choice, us in timed if us < math.inf}


def _winner(timed: dict[Choice, float]) -> Choice:
    best = fastest(timed)
    return best if timed[best] < _MIN_GAIN_RATIO * timed[_FOLDED] else _FOLDED


def _own_if_near(timed: dict[Choice, float], winner: Choice) -> Choice:
    return _OWN if timed.get(_OWN, math.inf) < timed[winner] + _HEAD_START_US else winner
