"""Compare a step's drafts with its samples on the host, as `ops.shift` does on the device."""

import numpy as np
from numpy.typing import NDArray

from halolib.batching.jit import unchecked
from halolib.executor.interface import Drafts, Step, StepOutput
from halolib.ops.attention_work import Ints
from halolib.ops.shift import ANY_TOKEN, NO_DRAFT
from halolib.ops.tensors import MAX_DRAFTS

_NONE_FORCED = np.empty(0, np.int32)


def forced_accepts(step: Step, drafts: Drafts) -> Ints:
    """`Drafts.accepts`, but -1 for a row with a logits processor: that follows its real samples."""
    if drafts.accepts is None:
        return np.full_like(drafts.counts, -1)
    processed = np.isin(step.rows, list(step.input_batch.logits_processors))
    return np.where(processed, np.int32(-1), drafts.accepts)


def expected_samples(step: Step, drafts: Drafts) -> Ints:
    """What each sample of `rows[samples]` must be for the next to count: [rows, MAX_DRAFTS + 1]."""
    accepts = _NONE_FORCED if drafts.accepts is None else forced_accepts(step, drafts)
    return _expect(step.samples, drafts.counts, drafts.token_ids, accepts)


def accepted_tokens(sampled: Ints, places: NDArray[np.intp], expected: Ints) -> StepOutput:
    """Each row's samples, up to and with the first that was not the one expected."""
    return StepOutput(*_accept(sampled, places, expected))


@unchecked
def _expect(samples: NDArray[np.bool_], counts: Ints, token_ids: Ints, accepts: Ints) -> Ints:
    expected = np.full((len(samples), MAX_DRAFTS + 1), NO_DRAFT, np.int32)
    sampling = taken = 0
    for i in range(len(samples)):
        for nth in range(counts[i]):
            if not len(accepts) or accepts[i] < 0:
                expected[sampling, nth] = token_ids[taken + nth]
            elif nth < accepts[i]:
                expected[sampling, nth] = ANY_TOKEN
        sampling, taken = sampling + samples[i], taken + counts[i]
    return expected[:sampling]


@unchecked
def _accept(sampled: Ints, places: NDArray[np.intp], expected: Ints) -> tuple[Ints, Ints]:
    tokens, counts, taken = np.empty(expected.size, np.int32), np.empty(len(places), np.int32), 0
    for i in range(len(places)):
        for nth in range(MAX_DRAFTS + 1):
            sample, draft = sampled[places[i] + nth], expected[i, nth]
            tokens[taken], counts[i], taken = sample, nth + 1, taken + 1
            if not (sample == draft or draft == ANY_TOKEN):
                break
    return tokens[:taken], counts
