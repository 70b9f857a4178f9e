"""A matmul for base weights that are not quantized."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from halolib.ops.launch_triton import await_inputs, early_launch, fitting_stages
from halolib.ops.tiling import plain_tiling

_DOT_EACH_RESULTS, _DOT_FEW_RESULTS, _LONGEST_ROW = 512, 2048, 4096
_REGISTER_BYTES = 26 << 20  # of weights, that the registers of all the SMs can hold
_FEW_TOKENS, _SMALL_BYTES = 16, 8 << 20
_WARP_INPUTS = 768  # of each of four rows, that fit a warp's registers beside its sums
_LINE_BITS, _LINES_AHEAD = tl.constexpr(8 * 128), tl.constexpr(8)  # of the L2 cache


def matmul(x: Tensor, weight: Tensor, out: Tensor) -> None:
    """A matmul that beats cuBLAS in small steps, and runs on any subset of SMs.

    cuBLAS tiles for the whole GPU, and its clusters may not launch on SMs split by twos.
    """
    tokens, (outputs, inputs) = len(x), weight.shape
    few = tokens * outputs <= _DOT_EACH_RESULTS
    if inputs <= _LONGEST_ROW and (few or (tokens == 1 and weight.nbytes <= _REGISTER_BYTES)):
        rows, warps = (1, 2) if few else (2, 4)
        _dot_each[triton.cdiv(outputs, rows), tokens](
            x, weight, out, outputs, inputs, rows, triton.next_power_of_2(inputs),
            num_warps=warps, **early_launch(x.device),
        )  # fmt: skip
        return
    small = inputs <= _LONGEST_ROW and weight.nbytes <= _SMALL_BYTES
    float32 = x.dtype == torch.float32
    if small and (tokens <= _FEW_TOKENS if float32 else tokens * outputs <= _DOT_FEW_RESULTS):
        block_t = min(triton.next_power_of_2(tokens), 8 if float32 else 2)
        warps = triton.next_power_of_2(triton.cdiv(inputs, _WARP_INPUTS))
        _dot_few[triton.cdiv(outputs, 4), triton.cdiv(tokens, block_t)](
            x, weight, out, tokens, outputs, inputs, block_t, 4, 64 * warps,
            num_warps=warps, **early_launch(x.device),
        )  # fmt: skip
        return
    block_t, block_n, block_k, warps, stages = plain_tiling(tokens, outputs)
    stages = fitting_stages(x.device, stages, 2 * block_k * (block_n + block_t))
    _matmul[triton.cdiv(tokens, block_t), triton.cdiv(outputs, block_n)](
        x, weight, out, tokens, outputs, inputs, block_t, block_n, block_k * 2 // x.itemsize,
        num_warps=warps, num_stages=stages, **early_launch(x.device),
    )  # fmt: skip


@triton.jit(do_not_specialize=["tokens"])
def _matmul(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor, tokens: tl.tensor, outputs: tl.tensor,
    inputs: tl.tensor, BLOCK_T: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0) * BLOCK_T + tl.arange(0, BLOCK_T)
    column = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    live, wanted = token < tokens, column < outputs
    if EARLY and tl.program_id(0) == 0:
        _prefetch_rows(weight, tl.minimum(column, outputs - 1), inputs)
    await_inputs(EARLY)
    # The weight is the left operand, which tensor cores need 64 rows tall; tokens may be few.
    total = dot_rows(weight, column, wanted, x, token, live, inputs, 0, inputs, BLOCK_K)
    tl.store(
        out + token[None, :] * outputs + column[:, None], total, wanted[:, None] & live[None, :]
    )


@triton.jit
def _prefetch_rows(weight: tl.tensor, row: tl.tensor, inputs: tl.tensor) -> None:
    """Fetch the start of these rows into the L2 cache, while the kernel before still runs."""
    LINE: tl.constexpr = _LINE_BITS // weight.dtype.element_ty.primitive_bitwidth
    k = tl.minimum(tl.arange(0, _LINES_AHEAD) * LINE, inputs - 1)
    lines = (weight + row[:, None] * inputs + k[None, :]).to(tl.int64)
    CODE: tl.constexpr = "prefetch.global.L2 [$1]; mov.b32 $0, 0;"
    tl.inline_asm_elementwise(CODE, "=r,l", [lines], tl.int32, False, 1)


@triton.jit
def _dot_each(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor, outputs: tl.tensor, INPUTS: tl.constexpr,
    ROWS: tl.constexpr, BLOCK_K: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """A program for a few results, which reads their weights while the kernel before still runs.

    A small matrix has too few tiles for all the SMs, and each tile would be read in sequence.
    """
    row, token = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1)
    k, wanted = tl.arange(0, BLOCK_K)[None, :], row < outputs
    own = tl.load(weight + row[:, None] * INPUTS + k, wanted[:, None] & (k < INPUTS), 0.0)
    await_inputs(EARLY)
    values = tl.load(x + token * INPUTS + k, k < INPUTS, 0.0)
    total = tl.sum(own.to(tl.float32) * values.to(tl.float32), 1)
    tl.store(out + token * outputs + row, total, wanted)


@triton.jit(do_not_specialize=["tokens"])
def _dot_few(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor, tokens: tl.tensor, outputs: tl.tensor,
    INPUTS: tl.constexpr, BLOCK_T: tl.constexpr, ROWS: tl.constexpr, BLOCK_K: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """Like `_dot_each`, for somewhat more results in 16 bits, or for a few tokens in float32.

    Tensor cores would take three passes at float32.
    """
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[None, :, None]
    token = (tl.program_id(1) * BLOCK_T + tl.arange(0, BLOCK_T))[:, None, None]
    # Two inputs for each thread: with four, its sums would fill its registers.
    k = tl.max_contiguous(tl.arange(0, BLOCK_K), 2)[None, None, :]
    weight += tl.minimum(row, outputs - 1) * INPUTS + k
    x += tl.minimum(token, tokens - 1) * INPUTS + k
    own: tl.tuple = ()
    for first in tl.static_range(0, INPUTS, BLOCK_K):
        own += (tl.load(weight + first, first + k < INPUTS, 0.0).to(tl.float32),)
    await_inputs(EARLY)
    total = tl.zeros([BLOCK_T, ROWS, BLOCK_K], tl.float32)
    for n in tl.static_range(len(own)):
        total += own[n] * tl.load(x + n * BLOCK_K, n * BLOCK_K + k < INPUTS, 0.0)
    total = tl.sum(total, 2, keep_dims=True)
    tl.store(out + token * outputs + row, total, (token < tokens) & (row < outputs))


@triton.jit
def dot_rows(
    left: tl.tensor, left_row: tl.tensor, left_live: tl.tensor,
    right: tl.tensor, right_row: tl.tensor, right_live: tl.tensor,
    inputs: tl.tensor, begin: tl.tensor, end: tl.tensor, BLOCK_K: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """left[left_row] @ right[right_row].T, over columns [begin, end) of `inputs`."""
    total = tl.zeros([left_row.shape[0], right_row.shape[0]], tl.float32)
    for first in range(begin, end, BLOCK_K):
        k = (tl.multiple_of(first, BLOCK_K) + tl.arange(0, BLOCK_K))[None, :]
        a = tl.load(left + left_row[:, None] * inputs + k, left_live[:, None] & (k < inputs), 0.0)
        b = tl.load(
            right + right_row[:, None] * inputs + k, right_live[:, None] & (k < inputs), 0.0
        )
        total = tl.dot(a, tl.trans(b), total, input_precision="tf32x3")
    return total


@triton.jit
def lay_out(
    row: tl.tensor, wanted: tl.tensor, token: tl.tensor, live: tl.tensor, STRANDS: tl.constexpr
) -> tl.tuple:
    """Columns of these indices and masks, each strand's first block, and a zero product.

    A *strand* is every `STRANDS`th block of the inputs. Several make a batched matmul, in which
    each has its own warps: split-K, without the trip through memory that another program needs.
    """
    strand, total = 0, tl.zeros([row.shape[0], token.shape[0]], tl.float32)
    row, wanted, token, live = row[:, None], wanted[:, None], token[:, None], live[:, None]
    if STRANDS > 1:
        strand = tl.arange(0, STRANDS)[:, None, None]
        total = tl.zeros([STRANDS, row.shape[0], token.shape[0]], tl.float32)
    return row, wanted, token, live, strand, total
