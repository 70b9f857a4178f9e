"""Pack a `Step`'s inputs into one flat int32 buffer, so that one copy takes it to the device."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from halolib.architectures.shapes import ModelShape
from halolib.batching import Limits
from halolib.batching.jit import unchecked
from halolib.executor.interface import Drafts, Step
from halolib.models.running.keys import sampling_key, sampling_keys
from halolib.models.running.states import delta_sizes, write_delta_work
from halolib.ops import attention_work
from halolib.ops.attention_work import Ints
from halolib.ops.tensors import PADDING, PAGE_TOKENS, Batch, DeltaWork, SamplingMetadata, WorkLists

_NO_WINDOW = 1 << 30
_GREEDY_BELOW = 1e-3  # below this temperature, sampling would only break ties at random


class Stage(NamedTuple):
    """A staging buffer, and views of it at their maximum sizes."""

    buffer: Tensor
    batch: Batch
    meta: SamplingMetadata


class Extent(NamedTuple):
    """The size of the step that was written to a staging buffer."""

    tokens: int
    has_tiles: bool
    samples: int  # each draft adds one, right after its row's
    places: NDArray[np.intp]  # the index in `SamplingMetadata` of each of `rows[samples]`
    firsts: Ints  # the batch index of each row's first token
    has_drafts: bool = False


def allocate_stage(shape: ModelShape, limits: Limits, **placement: Any) -> Stage:
    """Allocate a staging buffer filled with padding. `placement` goes to `torch.zeros`."""
    tokens, rows = limits.step_tokens, limits.step_rows
    batch_sizes: list[tuple[int, ...]] = [*[(tokens,)] * 4, (tokens, 2)]
    for kind in shape.attention_kinds:
        pieces = rows + attention_work.extra_pieces(kind.kv_heads), attention_work.PIECE_FIELDS
        tiles = rows + tokens // attention_work.tile_tokens(kind), attention_work.TILE_FIELDS
        batch_sizes += pieces, tiles, (2,)
    batch_sizes += delta_sizes(limits) if shape.recurrences else ()
    sizes = [*batch_sizes, *[(rows,)] * 5, (rows, 2), (rows, 2), (limits.groups - 1, tokens)]
    sizes.append((tokens if shape.short_rope_tokens else 0,))
    lengths = [-(-math.prod(size) // 4) * 4 for size in sizes]  # kernels want 16-byte alignment
    buffer = torch.zeros(sum(lengths), dtype=torch.int32, **placement)
    *views, others, rope_positions = [
        section[: math.prod(size)].view(size)
        for section, size in zip(buffer.split(lengths), sizes, strict=True)
    ]
    ids, positions, token_rows, slots, ranks, *lists = views[: len(batch_sizes)]
    count = 3 * len(shape.attention_kinds)
    work = tuple(map(WorkLists, lists[:count:3], lists[1::3], lists[2::3]))
    delta = DeltaWork(*lists[count:]) if shape.recurrences else None
    batch = Batch(ids, positions, token_rows, slots, ranks, work, delta)
    if len(others):
        batch = batch._replace(other_slots=others.fill_(PADDING))
    if len(rope_positions):
        batch = batch._replace(rope_positions=rope_positions)
    if delta:
        delta.kv_slots.fill_(PADDING)
    meta = SamplingMetadata(*views[len(batch_sizes) :])
    batch.slots.fill_(PADDING)
    meta.rows.fill_(PADDING)
    floats = {name: getattr(meta, name).view(torch.float32) for name in ("temperature", "top_p")}
    return Stage(buffer, batch, meta._replace(**floats))


def first_tokens(batch: Batch, tokens: int, has_tiles: bool, has_drafts: bool = False) -> Batch:
    per_token = ("token_ids", "positions", "rows", "slots", "ranks")
    cut = {name: getattr(batch, name)[:tokens] for name in per_token}
    if batch.rope_positions is not None:
        cut["rope_positions"] = batch.rope_positions[:tokens]
    work = tuple(lists if has_tiles else lists._replace(tiles=None) for lists in batch.work)
    if delta := batch.delta:
        chunks = delta.chunks if has_tiles else None
        delta = delta._replace(chunks=chunks, kv_slots=delta.kv_slots[:tokens])
    return batch._replace(**cut, work=work, delta=delta, has_drafts=has_drafts)


def first_samples(meta: SamplingMetadata, count: int) -> SamplingMetadata:
    return SamplingMetadata(*(column[:count] for column in meta))


class StageWriter:
    """Write steps to a host staging buffer, for a model whose dtype has `itemsize` bytes.

    `spans` is [services, 2]: each one's LoRA ranks.
    """

    def __init__(self, stage: Stage, shape: ModelShape, spans: Ints, itemsize: int) -> None:
        self.stage, self.buffer, self.meta = stage, stage.buffer, stage.meta
        self._batch = [view.numpy() for view in stage.batch[:5]]
        others = stage.batch.other_slots
        self._other_slots = None if others is None else others.numpy()
        self._rope_positions = stage.batch.rope_positions
        self._short_rope_tokens = shape.short_rope_tokens or 0
        self._meta = [view.numpy() for view in stage.meta]
        self._spans = spans
        self._kinds = [
            (
                attention_work.extra_pieces(kind.kv_heads),
                attention_work.splits_finely(kind, itemsize),
                attention_work.tile_tokens(kind),
                kind.window or _NO_WINDOW,
            )
            for kind in shape.attention_kinds
        ]
        self._work = [[v.numpy() for v in lists if v is not None] for lists in stage.batch.work]
        self._delta = [view.numpy() for view in stage.batch.delta or () if view is not None]

    def write(self, step: Step) -> Extent:
        """Write a step as if none of the drafts in flight were accepted."""
        rows, starts, counts, samples, input_batch = step[:5]
        spans, drafts = self._spans[input_batch.service[rows]], step.drafts
        totals = counts if drafts is None else counts + drafts.counts
        firsts = _write_tokens(
            rows, starts, totals, spans, input_batch.token_ids, input_batch.page_table, *self._batch
        )
        if self._other_slots is not None:
            _, positions, owners, slots, _ = self._batch
            _write_other_slots(positions, owners, slots, input_batch.page_table, self._other_slots)
        if self._rope_positions is not None:
            positions, owners = (column[: totals.sum()] for column in self._batch[1:3])
            offsets = input_batch.is_long(owners) * self._short_rope_tokens
            self._rope_positions.numpy()[: len(owners)] = positions + offsets
        for (extra, fine, tile, window), (pieces, tiles, work) in zip(
            self._kinds, self._work, strict=True
        ):
            work[0] = attention_work.list_pieces(
                firsts, rows, starts, counts, extra, fine, window, pieces
            )
            work[1] = attention_work.list_tiles(firsts, rows, starts, counts, tile, tiles)
        if self._delta:
            write_delta_work(step, firsts, self._batch[3], self._delta)
        lasts = firsts + counts - 1
        chosen = np.flatnonzero(samples)
        order = lasts[chosen].argsort()  # by adapter, like the tokens
        extent = Extent(int(totals.sum()), bool(work[1]), len(chosen), order.argsort(), firsts)
        self._write_meta(step, chosen[order], lasts, spans)
        if drafts is None or not len(drafts.token_ids):
            return extent
        return self._write_drafts(drafts, input_batch.seed, extent)

    def _write_meta(self, step: Step, chosen: NDArray[np.intp], lasts: Ints, spans: Ints) -> None:
        tokens, rows, temperature, top_k, top_p, ranks, keys = self._meta
        input_batch, sampled, count = step.input_batch, step.rows[chosen], len(chosen)
        tokens[:count], rows[:count], ranks[:count] = lasts[chosen], sampled, spans[chosen]
        top_k[:count], top_p[:count] = input_batch.top_k[sampled], input_batch.top_p[sampled]
        asked = input_batch.temperature[sampled]
        temperature[:count] = np.where((asked < _GREEDY_BELOW) | (top_k[:count] == 1), 0, asked)
        keys[:count] = sampling_keys(input_batch.seed[sampled], (step.starts + step.counts)[chosen])
        rows[count:], temperature[count:], ranks[count:] = PADDING, 0, 0

    def _write_drafts(self, drafts: Drafts, seeds: NDArray[np.uint64], extent: Extent) -> Extent:
        token_ids, positions = self._batch[:2]
        drafts_after = _write_draft_ids(extent.firsts, drafts.counts, drafts.token_ids, token_ids)
        for pieces, _, work in self._work:
            attention_work.extend_pieces(pieces[: work[0]], drafts_after)
        places = _sample_drafts(extent.places, drafts_after, positions, seeds, *self._meta)
        samples = extent.samples + len(drafts.token_ids)
        return Extent(extent.tokens, extent.has_tiles, samples, places, extent.firsts, True)


@unchecked
def _write_tokens(
    rows: Ints, starts: Ints, counts: Ints, spans: Ints, known_ids: Ints, page_table: Ints,
    token_ids: Ints, positions: Ints, token_rows: Ints, slots: Ints, ranks: Ints,
) -> Ints:  # fmt: skip
    """Write the tokens sorted by adapter, then padding. Return each row's first token index."""
    firsts = np.empty_like(rows)
    token = 0
    for i in np.argsort(spans[:, 1], kind="mergesort"):
        row, firsts[i] = rows[i], token
        for position in range(starts[i], starts[i] + counts[i]):
            page, offset = divmod(position, PAGE_TOKENS)
            token_ids[token] = known_ids[row, position]
            positions[token], token_rows[token] = position, row
            slots[token] = page_table[row, page] * PAGE_TOKENS + offset
            ranks[token, 0], ranks[token, 1] = spans[i, 0], spans[i, 1]
            token += 1
    slots[token:] = PADDING
    ranks[token:] = 0
    return firsts


@unchecked
def _write_draft_ids(firsts: Ints, counts: Ints, draft_ids: Ints, token_ids: Ints) -> Ints:
    """Return the number of drafts that follow each token."""
    drafts_after, taken = np.zeros_like(token_ids), 0
    for i in range(len(firsts)):
        drafts_after[firsts[i]] = counts[i]
        for nth in range(counts[i]):
            token_ids[firsts[i] + 1 + nth] = draft_ids[taken + nth]
        taken += counts[i]
    return drafts_after


@unchecked
def _sample_drafts(
    places: NDArray[np.intp], drafts_after: Ints, positions: Ints, seeds: NDArray[np.uint64],
    tokens: Ints, rows: Ints, temperature: NDArray[np.float32], top_k: Ints,
    top_p: NDArray[np.float32], ranks: Ints, keys: Ints,
) -> NDArray[np.intp]:  # fmt: skip
    """Insert each draft's sample after its row's own. Return where those at `places` now are."""
    moved, end = np.empty_like(places), 0
    for old in range(len(places)):
        moved[old], end = end, end + 1 + drafts_after[tokens[old]]
    for old in range(len(places) - 1, -1, -1):  # from the last, so that none is overwritten unread
        token, row = tokens[old], rows[old]
        for nth in range(1 + drafts_after[token]):
            new = moved[old] + nth
            tokens[new], rows[new], temperature[new] = token + nth, row, temperature[old]
            top_k[new], top_p[new] = top_k[old], top_p[old]
            ranks[new, 0], ranks[new, 1] = ranks[old, 0], ranks[old, 1]
            keys[new, 0], keys[new, 1] = sampling_key(seeds[row], positions[token] + nth + 1)
    return moved[places]


@unchecked
def _write_other_slots(
    positions: Ints, rows: Ints, slots: Ints, page_table: Ints, out: Ints
) -> None:
    """Write each token's slot in the groups after the first, whose are `slots`."""
    spans = page_table.shape[1] // (1 + len(out))
    for token in range(len(slots)):
        if slots[token] == PADDING:
            out[:, token:] = PADDING
            break
        span, offset = divmod(positions[token], PAGE_TOKENS)
        for n in range(len(out)):
            out[n, token] = page_table[rows[token], (n + 1) * spans + span] * PAGE_TOKENS + offset
