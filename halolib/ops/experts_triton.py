"""A mixture of experts as grouped matmuls, on grids that are sized for the worst routing.

Each program looks up a tile of one expert's pairs, and ends at once if no tile is left. Every sum
has a fixed order, so a token's result does not depend on which tokens share its experts.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from halolib.architectures.formats import BLOCK_INPUTS
from halolib.architectures.layers import ClampedGate
from halolib.ops.expert_lora_triton import Expand, expand, shrink
from halolib.ops.experts import Experts, Stacked
from halolib.ops.launch_triton import await_inputs, early_launch, fitting_stages
from halolib.ops.mxfp4 import Mxfp4
from halolib.ops.mxfp4_triton import PackedMxfp4, as_packed_mxfp4, dot_mxfp4
from halolib.ops.product_triton import dot_rows
from halolib.ops.quantized_triton import Packed, as_packed, dot_widened
from halolib.ops.routing_triton import Routing, find_tile, most_tiles, route
from halolib.ops.tensors import Normed, Projected, Quantized

_SUM_COLUMNS = 512
_FEW_ROWS = 32_768


class _Tiling(NamedTuple):
    pairs: int
    rows: int
    inputs: int
    warps: int
    stages: int
    strands: int


def mix_experts(
    x: Normed, router: Projected, experts: Experts, spans: Tensor, slots: Tensor
) -> Tensor:
    routing = route(router, experts, spans, slots)
    gated = _multiply(x.values, experts.gate_up, routing, experts.mixture.clamp)
    results, out = _multiply(gated, experts.down, routing), x.values.new_empty(x.values.shape)
    _sum_pairs[len(out), triton.cdiv(out.shape[1], _SUM_COLUMNS)](
        results, routing, out, out.shape[1], _SUM_COLUMNS, num_warps=2, **early_launch(out.device)
    )
    return out


def _tiling(routing: Routing, stacked: Stacked, like: Tensor) -> _Tiling:
    """Small tiles were tuned on experts, and large ones on dense matrices with as many tokens."""
    pairs, experts = routing.weights.numel(), len(routing.counts)
    # Room for twice the mean, since an expert with two tiles is widened and multiplied twice.
    wanted = triton.next_power_of_2(triton.cdiv(2 * pairs, experts))
    block_t = min(max(wanted, 16), 256 // like.itemsize)
    weight, few_pairs, strands = stacked.weight, block_t <= 32, 1
    if isinstance(weight, Tensor):
        rows, row_bytes, warps, stages = (64, 256, 4, 5) if few_pairs else (128, 128, 8, 3)
        inputs = row_bytes // like.itemsize
        stages -= block_t == 32  # so that an SM still holds two programs
    else:
        inputs, row_bytes = BLOCK_INPUTS, weight.words[0, 0].nbytes
        rows, warps, stages = (64, 4, 4) if few_pairs else (128, 8, 3)
        if block_t == 16:
            block_t, rows, warps, stages, strands = _smallest_packed_tiles(routing, stacked)
    stage_bytes = strands * (rows * row_bytes + block_t * inputs * like.itemsize)
    stages = fitting_stages(like.device, stages, stage_bytes)
    return _Tiling(block_t, rows, inputs, warps, stages, strands)


def _smallest_packed_tiles(routing: Routing, stacked: Stacked) -> tuple[int, int, int, int, int]:
    """Pairs, rows, warps, stages and strands. Two warps wait less between tiny tiles than four."""
    experts = min(routing.weights.numel(), len(routing.counts))
    fills_the_gpu = experts * stacked.parts * stacked.width > _FEW_ROWS
    if not isinstance(stacked.weight, Mxfp4):
        return 16, 64 if fills_the_gpu else 32, 2, 5, 1
    pairs = 8 if len(routing.weights) <= 8 else 16
    if fills_the_gpu and pairs == 8:
        return 8, 64, 2, 4, 1
    if fills_the_gpu:
        return (16, 128, 4, 4, 1) if stacked.parts == 2 else (16, 128, 2, 3, 1)
    strands = 2 if stacked.parts == 2 else 4
    return pairs, 32, strands, 4, strands


def _multiply(
    x: Tensor, stacked: Stacked, routing: Routing, clamp: ClampedGate | None = None
) -> Tensor:
    """Each pair's activation, from its token's row of `x`; or its down projection, from its own."""
    tile, weight = _tiling(routing, stacked, x), stacked.weight
    lora = shrink(x, stacked, routing, tile.pairs)
    out = x.new_empty(routing.weights.numel(), stacked.width)
    # An expert's tiles are launched together, so all but one find its weights in the L2 cache.
    grid = triton.cdiv(stacked.parts * stacked.width, tile.rows), most_tiles(routing, tile.pairs)
    _grouped_matmul[grid](
        x, weight if isinstance(weight, Tensor) else None,
        as_packed(weight) if isinstance(weight, Quantized) else None,
        as_packed_mxfp4(weight) if isinstance(weight, Mxfp4) else None,
        stacked.bias, lora, routing, out, len(routing.weights), stacked.parts, stacked.width,
        stacked.inputs, clamp and clamp.alpha, clamp and clamp.limit, tile.pairs, tile.rows,
        tile.inputs, tile.strands, num_warps=tile.warps, num_stages=tile.stages,
        **early_launch(x.device),
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["tokens"])
def _grouped_matmul(
    x: tl.tensor, plain: tl.tensor, quantized: Packed, mxfp4: PackedMxfp4, bias: tl.tensor,
    lora: Expand, routing: Routing, out: tl.tensor, tokens: tl.tensor, PARTS: tl.constexpr,
    WIDTH: tl.constexpr, INPUTS: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr,
    BLOCK_T: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, STRANDS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """Fuses the gather, the LoRA expand, the bias and, with two parts, the norm and activation."""
    # The routing is complete before the down projection starts, since gate and up waited for it.
    if PARTS == 2:
        await_inputs(EARLY)
    expert, pair, live = find_tile(routing, tl.program_id(1), tokens, BLOCK_T)
    if PARTS == 1:
        await_inputs(EARLY)
    if expert < 0:
        return
    COLUMNS: tl.constexpr = BLOCK_N // PARTS
    # Gate and up alternate every 8 rows, which gives both of a column to one thread.
    line, start = tl.arange(0, BLOCK_N), tl.program_id(0) * COLUMNS
    own = start + line // (8 * PARTS) * 8 + line % 8
    row, wanted = (expert * PARTS + line // 8 % PARTS) * WIDTH + own, own < WIDTH
    source = pair // routing.active if PARTS == 2 else pair
    if plain is not None:
        wide_row = row.to(tl.int64)  # a layer's experts may have over 2^31 weights
        total = dot_rows(plain, wide_row, wanted, x, source, live, INPUTS, 0, INPUTS, BLOCK_K)
    elif mxfp4 is not None:
        total = dot_mxfp4(mxfp4, row, wanted, x, source, live, STRANDS)
    else:
        BLOCKS: tl.constexpr = (INPUTS + BLOCK_K - 1) // BLOCK_K
        total = dot_widened(quantized, row, wanted, x, source, live, 0, BLOCKS, STRANDS)
        if quantized.scaled_last:
            total *= tl.load(quantized.scales + row, wanted, 0.0)[:, None]

    column, totals = start + tl.arange(0, COLUMNS), _split(total, PARTS)
    if lora is not None:
        totals = expand(lora, routing, totals, expert, column, pair, live, WIDTH)
    if PARTS == 2 and routing.scales is not None:
        scale = tl.load(routing.scales + source, live, 0.0)[None, :]
        totals = [part * scale for part in totals]
    if bias is not None:
        totals = _add_bias(totals, bias + expert * PARTS * WIDTH + column, column < WIDTH, WIDTH)
    result = _activate(totals[0], totals[1], ALPHA, LIMIT) if PARTS == 2 else totals[0]
    inside = (column < WIDTH)[:, None] & live[None, :]
    tl.store(out + pair[None, :] * WIDTH + column[:, None], result, inside)


@triton.jit
def _split(total: tl.tensor, PARTS: tl.constexpr) -> tl.tuple:
    ROWS: tl.constexpr = total.shape[0]
    TOKENS: tl.constexpr = total.shape[1]
    if PARTS == 1:
        totals: tl.tuple = (total,)
    else:
        both = tl.permute(tl.reshape(total, [ROWS // 16, 2, 8, TOKENS]), (0, 2, 3, 1))
        gate, up = tl.split(tl.reshape(both, [ROWS // 2, TOKENS, 2]))
        totals = gate, up
    return totals


@triton.jit
def _add_bias(
    totals: tl.tuple, first: tl.tensor, wanted: tl.tensor, WIDTH: tl.constexpr
) -> tl.tuple:
    sums: tl.tuple = ()
    for part in tl.static_range(len(totals)):
        sums += (totals[part] + tl.load(first + part * WIDTH, wanted, 0.0)[:, None],)
    return sums


@triton.jit
def _activate(
    gate: tl.tensor, up: tl.tensor, ALPHA: tl.constexpr, LIMIT: tl.constexpr
) -> tl.tensor:
    if LIMIT is None:
        gated = gate * tl.sigmoid(gate) * up
    else:
        gate = tl.minimum(gate, LIMIT, tl.PropagateNan.ALL)
        up = tl.clamp(up, -LIMIT, LIMIT, tl.PropagateNan.ALL)
        gated = (up + 1) * gate * tl.sigmoid(gate * ALPHA)
    return gated


@triton.jit
def _sum_pairs(
    results: tl.tensor, routing: Routing, out: tl.tensor, HIDDEN: tl.constexpr,
    BLOCK_C: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    token, column = tl.program_id(0), tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)
    total = tl.zeros([BLOCK_C], tl.float32)
    await_inputs(EARLY)
    for nth in tl.static_range(routing.active):
        pair = token * routing.active + nth
        weight = tl.load(routing.weights + pair)
        result = tl.load(results + pair * HIDDEN + column, column < HIDDEN, 0.0).to(tl.float32)
        total += tl.where(weight == 0, 0.0, result * weight)  # padding's results are garbage
    tl.store(out + token * HIDDEN + column, total, column < HIDDEN)
