"""Find the SLOs that `guard` cannot promise even to a single request on an idle server."""

from bisect import bisect_right
from collections.abc import Iterator

import numpy as np

from halolib.batching.cost import packed_bound, predict_ms
from halolib.batching.guarded.params import (
    LONGEST_STEP_MS,
    ROUNDING_MS,
    SAFETY,
    Params,
    decode_ms,
    make_params,
    shortest_step_ms,
)
from halolib.batching.table import Setup
from halolib.slack import SLO

_SHORT_PROMPT_TOKENS = 32  # a chat template and a sentence


def impossible_slos(setup: Setup, safety: float = SAFETY) -> dict[int, str]:
    """Why an SLO cannot be promised however low the load, for each such service by its index.

    The TTFT is judged on a short prompt, and the TBT on every context that the limits allow.

    >>> from halolib.batching import CostModel, Limits
    >>> from halolib.slack import Pacing
    >>> limits = Limits(rows=3, context=64, kv_pages=4, page_tokens=16, step_tokens=64, step_rows=3)
    >>> slos, cost = [SLO(1000, 200), SLO(1000, 50)], CostModel(60.0, 0.0, 0.1, 0.0, 0.0)
    >>> impossible_slos(Setup(slos=slos, pacing=Pacing(), limits=limits, cost=cost))
    {1: 'its TBT of 50 ms cannot be kept: the shortest step may take 65.5 ms, ...'}
    """
    bound = packed_bound(setup.require_cost("guard")).scaled(safety)
    params = make_params(setup, bound, horizon_tokens=1, longest_ms=LONGEST_STEP_MS, parts=1)
    reasons = ["; ".join(_reasons(setup, params, slo)) for slo in setup.slos]
    return {service: reason for service, reason in enumerate(reasons) if reason}


def _reasons(setup: Setup, params: Params, slo: SLO) -> Iterator[str]:
    context = min(setup.limits.context, params.pool_tokens)
    prompt_tokens = min(_SHORT_PROMPT_TOKENS, context - 1)
    prompt_ms = _lone_prompt_ms(params, prompt_tokens)
    if prompt_ms > setup.pacing.first_token_ms(slo, prompt_tokens) + ROUNDING_MS:
        yield (
            f"its TTFT of {slo.ttft_for(prompt_tokens):g} ms cannot be kept: a prompt of "
            f"{prompt_tokens} tokens may take {prompt_ms:,.1f} ms, and the pacer needs a margin"
        )
    period_ms, step_ms = setup.pacing.period_ms(slo) + ROUNDING_MS, shortest_step_ms(params.bound)
    if step_ms > period_ms:
        yield (
            f"its TBT of {slo.tbt_ms:g} ms cannot be kept: the shortest step may take "
            f"{step_ms:,.1f} ms, and the pacer needs a margin"
        )
    elif (kept := _longest_context(params, context - 1)) < context - 1:
        stricter = params.period_ms < period_ms - 2 * ROUNDING_MS
        cause = " (one decode would outlast the strictest service's TBT)" if stricter else ""
        yield (
            f"its TBT of {slo.tbt_ms:g} ms cannot be kept beyond a context of {kept:,} tokens"
            f"{cause}, and max_context allows {context:,}"
        )


def _longest_context(params: Params, max_tokens: int) -> int:
    """The longest context at which a step of one decode fits the strictest period."""
    contexts, spare_ms = (
        range(1, max_tokens + 1),
        params.period_ms + ROUNDING_MS - params.overhead_ms,
    )
    return bisect_right(contexts, spare_ms, key=lambda tokens: decode_ms(params.bound, tokens))


def _lone_prompt_ms(params: Params, tokens: int) -> float:
    """A prompt's prefill time on an idle server, where each chunk pays a step's overhead."""
    bound, done, total_ms = params.bound, 0, 0.0
    limit_ms = max(params.longest_ms, 2 * shortest_step_ms(bound))

    def chunk_ms(start: int, count: int) -> float:
        return predict_ms(bound, np.array([start]), np.array([count]))

    while done < tokens:
        counts = range(1, min(tokens - done, params.step_tokens) + 1)
        fitting = (n for n in counts if chunk_ms(done, n) <= limit_ms)
        count = max(fitting, default=1)
        done, total_ms = done + count, total_ms + chunk_ms(done, count)
    return total_ms
