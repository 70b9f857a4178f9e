"""Round a projection's input to FP8, in the launch that does its LoRA shrink."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from halolib.architectures.formats import BLOCK_INPUTS
from halolib.ops.bits_triton import to_fp8_words
from halolib.ops.devices import has_fp8
from halolib.ops.launch_triton import await_inputs, early_launch
from halolib.ops.shrink_triton import TILE_TOKENS, Shrink, ShrinkGrid, plan_shrink, shrink_tile
from halolib.ops.tensors import FP8, Linear
from halolib.ops.tiling import rounding_warps

_SHRINK_PROGRAMS = 400  # many short ones, since the product waits for them


def round_tokens(
    x: Tensor, linear: Linear, spans: Tensor, shrunk: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return `x` in FP8, ordered like `Quantized.fp8_rows`, and its scales [groups, tokens].

    A token has one scale or, beside weights with a scale for each block, one for each block.
    """
    assert linear.quantized is not None
    tokens, inputs = x.shape
    words = x.new_empty(tokens, linear.quantized.words[:, 0].numel(), dtype=torch.int16)
    scales = x.new_empty(len(linear.quantized.scales), tokens, dtype=torch.float32)
    work, grid = plan_shrink(x, linear, spans, shrunk, _SHRINK_PROGRAMS, block_bytes=256)
    _round[grid.programs + TILE_TOKENS, triton.cdiv(tokens, TILE_TOKENS)](
        x, words, scales, work, tokens, *grid, inputs, BLOCK_INPUTS, len(scales) > 1, TILE_TOKENS,
        has_fp8(x.device), num_warps=4 if work else rounding_warps(tokens, inputs), num_stages=4,
        **early_launch(x.device),
    )  # fmt: skip
    return words.view(FP8), scales


@triton.jit(do_not_specialize=["tokens", *ShrinkGrid._fields])
def _round(
    x: tl.tensor, words: tl.tensor, scales: tl.tensor, shrink: Shrink, tokens: tl.tensor,
    parts: tl.tensor, lanes: tl.tensor, slices: tl.tensor, INPUTS: tl.constexpr,
    BLOCK: tl.constexpr, BY_BLOCK: tl.constexpr, BLOCK_T: tl.constexpr, NATIVE: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """A tile's programs are adjacent, so that its tokens are read from memory only once."""
    program, tile, shrinking = tl.program_id(0), tl.program_id(1), parts * lanes * slices
    if shrink is not None:  # noqa: SIM102 (this is decided when compiling, the next is not)
        if program < shrinking:
            shrink_tile(shrink, tile, program, tokens, parts, lanes, slices, EARLY)
            return
    await_inputs(EARLY)
    token = tile * BLOCK_T + program - shrinking
    if token < tokens:
        BLOCKS: tl.constexpr = (INPUTS + BLOCK - 1) // BLOCK
        block = tl.arange(0, triton.next_power_of_2(BLOCKS))[:, None]
        word = tl.arange(0, BLOCK // 2)[None, :]
        k = block * BLOCK + word
        low = tl.load(x + token * INPUTS + k, k < INPUTS, 0.0)
        high = tl.load(x + token * INPUTS + k + BLOCK // 2, k + BLOCK // 2 < INPUTS, 0.0)
        sizes = tl.maximum(tl.abs(low), tl.abs(high))
        if BY_BLOCK:
            scale = tl.maximum(tl.max(sizes, 1)[:, None].to(tl.float32) / 448, 1e-30)
            tl.store(scales + block * tokens + token, scale, block < BLOCKS)
        else:
            scale = tl.maximum(tl.max(sizes).to(tl.float32) / 448, 1e-30)
            tl.store(scales + token, scale)
        inverse = 1 / scale
        packed = to_fp8_words(low * inverse, high * inverse, NATIVE)
        tl.store(words + (token * BLOCKS + block) * (BLOCK // 2) + word, packed, block < BLOCKS)
