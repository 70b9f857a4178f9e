"""List, for `ops.shift`, what depends on the position of a row that has drafts in flight."""

from functools import partial
from itertools import cycle

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from halolib.architectures.shapes import ModelShape
from halolib.batching import Limits
from halolib.batching.jit import inner, unchecked
from halolib.executor.interface import Drafts, Step
from halolib.models.running.acceptance import accepted_tokens
from halolib.models.running.capture import GraphRecorder
from halolib.models.running.keys import sampling_key
from halolib.models.running.staging import Extent, Stage
from halolib.ops.attention_work import PIECE_FIELDS, Ints
from halolib.ops.backends import Ops
from halolib.ops.shift import HEADER, NO_DRAFT, REACH
from halolib.ops.tensors import MAX_DRAFTS, PAGE_TOKENS, SamplingMetadata

_AHEAD = np.arange(REACH, dtype=np.int32)
_ABSENT = -1  # in place of a column's cell
_CAPTURED_ROWS = 4  # with more, a step is long enough to hide the time of a launch


class Shifter:
    """Corrects the device's `stage` by what the last step sampled. On a GPU, it only enqueues."""

    def __init__(
        self, ops: Ops, shape: ModelShape, limits: Limits, stage: Stage, sampled: Tensor,
        *, graphs: bool,
    ) -> None:  # fmt: skip
        self._shift, self._buffer, self._sampled = ops.shift, stage.buffer, sampled
        (_, batch, meta), windows = stage, [kind.window or 0 for kind in shape.attention_kinds]
        self._short_rope_tokens = shape.short_rope_tokens or 0
        rope = _ABSENT if batch.rope_positions is None else _cell(batch.rope_positions)
        slots = batch.slots, *(() if batch.other_slots is None else batch.other_slots)
        pieces = [_cell(work.pieces) for work in batch.work]
        self._layout = (
            np.array([*map(_cell, (batch.token_ids, meta.keys, batch.positions)), rope]),
            np.array([_cell(column) for column in slots]),
            np.array(list(zip(pieces, windows, strict=True))),
        )
        # The drafts, two halves of the keys, positions, slots, and the ends of attention's ranges.
        lines = 4 + limits.groups + len(windows) + sum(map(bool, [*windows, rope != _ABSENT]))
        size = limits.step_rows, lines, HEADER + REACH
        self._on_device = sampled.new_zeros(size)
        # As with the stage, one may still be on its way to the device while the other is written.
        hosts = [torch.zeros(size, dtype=torch.int32, pin_memory=sampled.is_cuda) for _ in range(2)]
        self._hosts = cycle([(h, h.numpy(), self._capture(h) if graphs else []) for h in hosts])
        self._places = np.zeros(limits.rows, np.int32)
        self._expected = np.full((limits.rows, MAX_DRAFTS + 1), NO_DRAFT, np.int32)

    def remember(self, rows: Ints, places: NDArray[np.intp], expected: Ints) -> None:
        """Note the sampling rows of a step with drafts, once that step itself has been shifted."""
        self._places[rows], self._expected[rows] = places, expected

    def __call__(self, step: Step, drafts: Drafts, extent: Extent, staged: Stage) -> Ints | None:
        """Shift the rows with drafts in flight, and return their lines. `staged` is the host's."""
        if not np.count_nonzero(drafts.in_flight):
            return None
        (host, lines, graphs), batch = next(self._hosts), step.input_batch
        rows = *step[:4], drafts.counts, drafts.in_flight
        rope_offsets = batch.is_long(step.rows) * self._short_rope_tokens
        placed = extent.firsts, extent.places, rope_offsets
        moving = _list_shifts(
            rows, placed, (self._places, self._expected), batch.seed, batch.page_table,
            self._layout, staged.buffer.numpy(), lines,
        )  # fmt: skip
        if moving <= len(graphs):
            graphs[moving - 1].replay()
        else:
            self._launch(host, moving)
        return lines[:moving]

    def _launch(self, host: Tensor, rows: int) -> None:
        on_device = self._on_device[:rows].copy_(host[:rows], non_blocking=True)
        self._shift(on_device, self._sampled, self._buffer)

    def _capture(self, host: Tensor) -> list[torch.cuda.CUDAGraph]:
        """A graph for each small number of rows. This sets a token id, as every step does anew."""
        host[:, 0, HEADER:] = NO_DRAFT
        recorder, most = GraphRecorder(), min(_CAPTURED_ROWS, len(host))
        launches = [partial(self._launch, host, rows) for rows in range(1, most + 1)]
        return [recorder.capture(launch, warm_up=launch) for launch in launches]


@unchecked
def _list_shifts(
    step: tuple[Ints, Ints, Ints, NDArray[np.bool_], Ints, Ints],
    placed: tuple[Ints, NDArray[np.intp], NDArray[np.int64]],
    before: tuple[Ints, Ints], seeds: NDArray[np.uint64], page_table: Ints,
    layout: tuple[NDArray[np.int64], ...], staged: Ints, out: Ints,
) -> int:  # fmt: skip
    """Write the lines of each row that has drafts in flight. Return how many rows have."""
    (rows, starts, counts, samples, drafts, in_flight), (firsts, places, rope_offsets) = (
        step,
        placed,
    )
    (old_places, expected), (cells, slots, work) = before, layout
    token_ids, keys, positions, rope_positions = cells
    moving = sampling = 0
    for i in range(len(rows)):
        sampling += samples[i]
        if not in_flight[i]:
            continue
        if counts[i] != 1 or not samples[i]:
            raise ValueError("a row with drafts in flight must decode")
        row, start, first, count, lines = rows[i], starts[i], firsts[i], 1 + drafts[i], out[moving]
        lines[0, 0], lines[0, 1] = old_places[row], token_ids + first
        for nth in range(MAX_DRAFTS + 1):
            lines[0, HEADER + nth] = expected[row, nth]
        for half in range(2):  # second and third, for `shifted_meta`
            _begin(lines[1 + half], keys + 2 * places[sampling - 1] + half, 2, count)
        for n in range(REACH):
            lines[1, HEADER + n], lines[2, HEADER + n] = sampling_key(seeds[row], start + n + 1)
        _count_up(lines[3], positions + first, count, start)
        line = 4 + _list_slots(lines[4:], slots, first, count, start, page_table[row])
        if rope_positions != _ABSENT:
            _count_up(lines[line], rope_positions + first, count, start + rope_offsets[i])
            line += 1
        _list_key_ranges(lines[line:], work, first, count, start, staged)
        moving += 1
    return moving


@inner
def _list_slots(
    lines: Ints, cells: NDArray[np.int64], token: int, count: int, start: int, pages: Ints
) -> int:
    width = len(pages) // len(cells)
    for group in range(len(cells)):
        _begin(lines[group], cells[group] + token, 1, count)
        for n in range(REACH):
            span, offset = divmod(start + n, PAGE_TOKENS)
            page = pages[group * width + min(span, width - 1)]  # no shift reaches any further
            lines[group, HEADER + n] = page * PAGE_TOKENS + offset
    return len(cells)


@inner
def _list_key_ranges(
    lines: Ints, work: NDArray[np.int64], token: int, count: int, start: int, staged: Ints
) -> None:
    """For each kind of attention: where the last piece ends, and in a window the first begins."""
    line = 0
    for kind in range(len(work)):
        piece, window = work[kind, 0], work[kind, 1]
        while staged[piece] != token:
            piece += PIECE_FIELDS
        last = piece + (staged[piece + 5] - 1) * PIECE_FIELDS
        _count_up(lines[line], last + 3, 1, start + count)
        if window:
            _count_up(lines[line + 1], piece + 2, 1, start + 1 - window)
        line += 1 + (window > 0)


@inner
def _count_up(line: Ints, cell: int, count: int, start: int) -> None:
    _begin(line, cell, 1, count)
    for n in range(REACH):
        line[HEADER + n] = max(start + n, 0)


@inner
def _begin(line: Ints, cell: int, stride: int, count: int) -> None:
    line[0], line[1], line[2] = cell, stride, count


def shifted_meta(meta: SamplingMetadata, shifts: Ints, sampled: Ints) -> SamplingMetadata:
    """The host's `meta` with the device's keys, given the last step's samples."""
    first, keys = shifts[:, 0], meta.keys.numpy().copy()
    expected = first[:, HEADER : HEADER + MAX_DRAFTS + 1].copy()  # the layout that was compiled
    accepted = accepted_tokens(sampled, first[:, 0].astype(np.intp), expected).counts - 1
    places, counts = (shifts[:, 1, 0] - _cell(meta.keys)) // 2, shifts[:, 1, 2]
    row, nth = np.nonzero(counts[:, None] > _AHEAD)
    keys[places[row] + nth] = shifts[row, 1:3, HEADER + accepted[row] + nth]
    return meta._replace(keys=torch.from_numpy(keys))


def _cell(view: Tensor) -> int:
    """Where a view begins in the staging buffer."""
    return int(view.storage_offset())
