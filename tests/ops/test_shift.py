"""A step that is staged early and then shifted, against one staged at its rows' true positions."""

import numpy as np
import pytest
import torch
from attrs import evolve

from halolib.batching import Limits
from halolib.executor.interface import Drafts, InputBatch, Step
from halolib.models.running.acceptance import accepted_tokens, expected_samples
from halolib.models.running.shifts import Shifter, shifted_meta
from halolib.models.running.staging import StageWriter, allocate_stage
from halolib.ops.backends import reference_ops, triton_ops
from tests.ops.cases import DEVICE, heads_shape

FULL, WINDOWED = heads_shape(), heads_shape(window=300)
SHAPE = evolve(FULL, layers=2, specs=FULL.specs + WINDOWED.specs)
LIMITS = Limits(
    rows=8, context=1024, kv_pages=1024, page_tokens=16, step_tokens=96, step_rows=64,
    full_groups=1, window_groups=1, window_tokens=300,
)  # fmt: skip
SPANS = np.array([(0, 4), (0, 0)], np.int32)
# Each row's start, count, drafts in flight, how many of those are right, and new drafts.
ROWS = [(15, 1, 3, 3, 2), (294, 1, 15, 15, 15), (40, 9, 0, 0, 0), (900, 1, 6, 2, 0)]
ROWS += [(7, 1, 0, 0, 4), (1019, 1, 2, 0, 2)]


def ranges_of(work, token):
    """The first and the end of the keys that a decode's pieces cover."""
    pieces = work.pieces[: work.counts[0]].cpu()
    begins, ends = pieces[pieces[:, 0] == token, 2:4].T.tolist()
    assert begins[1:] == ends[:-1]
    return begins[:1], ends[-1:]


@pytest.mark.parametrize("ops", [reference_ops(), triton_ops()], ids=["reference", "kernel"])
@pytest.mark.parametrize("forced", [False, True])
def test_a_shifted_step_equals_one_staged_where_its_rows_are(ops, forced):
    rng, batch = np.random.default_rng(0), InputBatch.empty(LIMITS)
    batch.page_table.flat = rng.permutation(1024)
    batch.token_ids[:], batch.seed[:], batch.service[::2] = rng.integers(64, size=1024), range(8), 1
    starts, counts, in_flight, right, new = np.array(ROWS, np.int32).T.copy()
    rows, samples, ids = (
        np.arange(len(ROWS), dtype=np.int32)[::-1].copy(),
        counts == 1,
        np.arange(64),
    )
    drafts = Drafts(new, ids[: new.sum()].astype(np.int32), in_flight)
    step = Step(rows, starts, counts, samples, batch, drafts=drafts)

    earlier = Drafts(in_flight, ids[: in_flight.sum()] + 100, 0 * new, right if forced else None)
    expected, sizes = expected_samples(step, earlier), 1 + in_flight[samples]
    places, sampled = sizes.cumsum() - sizes, np.full(64, 77, np.int32)
    for place, own, count in zip(places, expected, in_flight[samples] * (not forced), strict=True):
        sampled[place : place + count] = own[:count]
    sampled[places + right[samples]] = 50 + rows[samples]  # Drafts after it match, to no avail.
    assert (accepted_tokens(sampled, places, expected).counts == 1 + right[samples]).all()

    host, truth = allocate_stage(SHAPE, LIMITS), allocate_stage(SHAPE, LIMITS)
    stage = allocate_stage(SHAPE, LIMITS, device=DEVICE)
    extent = StageWriter(host, SHAPE, SPANS, 4).write(step)
    on_device = torch.from_numpy(sampled).to(DEVICE)
    graphs = on_device.is_cuda and forced and ops.shift is not reference_ops().shift
    shifter = Shifter(ops, SHAPE, LIMITS, stage, on_device, graphs=graphs)
    stage.buffer.copy_(host.buffer)
    shifter.remember(rows[samples], places, expected)
    shifts = shifter(step, drafts, extent, host)

    moved = in_flight > 0
    batch.token_ids[rows[moved], (starts + right)[moved]] = 50 + rows[moved]
    StageWriter(truth, SHAPE, SPANS, 4).write(step._replace(starts=starts + right))
    for name in ("token_ids", "positions", "rows", "slots", "ranks", "other_slots"):
        assert getattr(stage.batch, name).tolist() == getattr(truth.batch, name).tolist()
    assert [part.tolist() for part in stage.meta] == [part.tolist() for part in truth.meta]
    assert shifted_meta(host.meta, shifts, sampled).keys.tolist() == truth.meta.keys.tolist()
    for ours, theirs in zip(stage.batch.work, truth.batch.work, strict=True):
        for token in extent.firsts[samples].tolist():
            assert ranges_of(ours, token) == ranges_of(theirs, token)
