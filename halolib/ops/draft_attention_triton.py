"""Split-KV attention for decodes with drafts, in place of the kernel for plain decodes.

A request's token and drafts, times the query heads of a KV head, are one tile. So the drafts share
the decode's one pass over the cache, which is what takes the time.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from halolib.ops.attention_work import PIECE_FIELDS, draft_tile_queries, extra_pieces
from halolib.ops.launch_triton import arrivals, await_inputs, early_launch, is_last_arrival
from halolib.ops.softmax_triton import (
    Paged,
    attend_keys,
    load_query,
    merge_partial,
    new_softmax,
    store_result,
)
from halolib.ops.tensors import Batch, WorkLists

# By the bytes of a head; the last are for any smaller. They keep as many bytes of the cache in
# flight as a plain decode does, and fit an A100's shared memory.
_BLOCKS = {
    2048: {"BLOCK_N": 16, "num_stages": 1, "maxnreg": 255},  # or ptxas spills nearly everything
    1024: {"BLOCK_N": 16, "num_stages": 2},
    512: {"BLOCK_N": 32, "num_stages": 2},
    256: {"BLOCK_N": 32, "num_stages": 3},
    128: {"BLOCK_N": 64, "num_stages": 3},
}
_FLOAT32_LINES = 16  # arithmetic limits a float32 tile, so a program takes only this part of it
_WARP_SUMS = 16 * 128  # the most float32 sums that a warp keeps in its registers
# With these, four programs fit an SM, as those of plain decodes do. With three, a step's 512
# programs would take a second wave, in which most of the GPU idles.
_USUAL_HEADS = {"BLOCK_N": 32, "num_warps": 2, "num_stages": 3, "maxnreg": 255}


def attend_with_drafts(paged: Paged, batch: Batch, work: WorkLists, out: Tensor) -> None:
    """Attend the tokens of the work list's pieces, and the drafts that follow them in the batch."""
    queries, kv_heads = paged.queries, paged.kv_heads.value
    (tokens, heads, dim), device = queries.shape, queries.device
    block_m = draft_tile_queries(dim, heads // kv_heads, queries.itemsize)
    block_dim = triton.next_power_of_2(dim)
    # Only a request that is split has partials. Those come first, with under two pieces per extra.
    lines = 2 * extra_pieces(kv_heads) * kv_heads * block_m
    partials = queries.new_empty(lines, dim, dtype=torch.float32)
    log_sums = queries.new_empty(lines, dtype=torch.float32)
    # A program with no piece still waits for a place on an SM, so there are fewer than for decodes.
    programs = min(max(extra_pieces(kv_heads) // 2, tokens // 2), 256)
    parts = block_m // _FLOAT32_LINES if queries.itemsize == 4 and block_m > _FLOAT32_LINES else 1
    warps = max(4, block_m // parts * block_dim // _WARP_SUMS)
    sizes = _BLOCKS[max(block_dim * queries.itemsize, 128)] | {"num_warps": warps}
    if block_m <= 32 and block_dim == 128 and queries.itemsize == 2 and paged.key_bias is None:
        sizes = _USUAL_HEADS
    _decode_drafts[kv_heads, programs, parts](
        paged, work.pieces, work.counts, batch.rows, batch.slots, batch.positions, tokens, out,
        partials, log_sums, arrivals(device), PIECE_FIELDS, block_m // parts, parts, **sizes,
        **early_launch(device),
    )  # fmt: skip


@triton.jit(do_not_specialize=["tokens"])
def _decode_drafts(
    paged: Paged, pieces: tl.tensor, work: tl.tensor, rows: tl.tensor, slots: tl.tensor,
    positions: tl.tensor, tokens: tl.tensor, out: tl.tensor, partials: tl.tensor,
    log_sums: tl.tensor, arrivals: tl.tensor, FIELDS: tl.constexpr, BLOCK_M: tl.constexpr,
    PARTS: tl.constexpr, BLOCK_N: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    kv_head, part = tl.program_id(0), tl.program_id(2) if PARTS > 1 else 0
    own = part * BLOCK_M + tl.arange(0, BLOCK_M)
    nth, head = own // paged.group, kv_head * paged.group + own % paged.group
    listed = tl.load(work)
    await_inputs(EARLY)
    for index in range(tl.program_id(1), listed, tl.num_programs(1)):
        piece = pieces + index * FIELDS
        first_token, row = tl.load(piece), tl.load(piece + 1)
        begin, end = tl.load(piece + 2), tl.load(piece + 3)
        first_piece, splits = tl.load(piece + 4), tl.load(piece + 5)
        token = first_token + nth
        # Padding may still name the row of an earlier step.
        live = tl.load(slots + token, token < tokens, -1) >= 0
        live &= tl.load(rows + token, token < tokens, -1) == row
        if PARTS == 1 or tl.max(live.to(tl.int32)) > 0:
            last = tl.load(positions + first_token) + tl.where(live, nth, 0)
            line = token * (paged.kv_heads * paged.group) + head
            query = load_query(paged, line, live, kv_head)
            state = new_softmax(paged, query, head, tl.where(index == first_piece, live, False))
            state = attend_keys(paged, query, state, row, kv_head, begin, end, last, BLOCK_N, True)
            top, total, _ = state
            if splits == 1:
                store_result(paged, out, line, live, state)
            else:
                partial = (index * paged.kv_heads + kv_head) * (PARTS * BLOCK_M) + own
                store_result(paged, partials, partial, live, state)
                tl.store(log_sums + partial, top + tl.log2(total), live)
                tile = first_piece * paged.kv_heads + kv_head
                if is_last_arrival(arrivals + tile * PARTS + part, splits):
                    first = tile * (PARTS * BLOCK_M) + own
                    _merge_tile(paged, partials, log_sums, first, splits, out, line, live, PARTS)


@triton.jit
def _merge_tile(
    paged: Paged, partials: tl.tensor, log_sums: tl.tensor, first: tl.tensor, splits: tl.tensor,
    out: tl.tensor, line: tl.tensor, live: tl.tensor, PARTS: tl.constexpr,
) -> None:  # fmt: skip
    """Merge a request's partial tiles, in a fixed order so that the result is deterministic."""
    lane = tl.arange(0, triton.next_power_of_2(paged.dim))[None, :]
    live = live[:, None]
    inside = live & (lane < paged.dim)
    zeros = tl.zeros(live.shape, tl.float32)
    state = zeros - float("inf"), zeros, tl.zeros(inside.shape, tl.float32)
    for split in tl.range(0, splits, num_stages=1):
        at = first[:, None] + split * (paged.kv_heads * PARTS * first.shape[0])
        log_sum = tl.load(log_sums + at, live, 0.0, cache_modifier=".cg")
        partial = tl.load(partials + at * paged.dim + lane, inside, 0.0, cache_modifier=".cg")
        state = merge_partial(state, log_sum, partial)
    _, total, weighted = state
    tl.store(out + line[:, None] * paged.dim + lane, weighted / total, inside)
