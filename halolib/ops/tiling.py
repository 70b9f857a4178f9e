"""Tiles of the matmuls, and of the kernels that consume a projection, tuned on Hopper.

Judge a tile by the time of a whole step. A kernel that launches early shares the SMs with the one
before it, and may then take a third longer than it does alone.
"""

from typing import NamedTuple

from halolib.ops.tensors import Projected, Quantized


class Tiling(NamedTuple):
    tokens: int
    columns: int  # RoPE's tile is always one head wide
    ranks: int
    warps: int


_ANY = 1 << 30
_FEW_RANKS = 64
# For each kernel: (maximum tokens in the step, tiling). In a small step one tile holds every
# adapter, and takes all their ranks at once; in a large one it holds a single adapter.
_FEW_ADAPTERS = {
    "rope": [(32, Tiling(16, 0, 64, 8)), (256, Tiling(16, 0, 16, 4)), (_ANY, Tiling(16, 0, 16, 1))],
    "silu": [
        (16, Tiling(16, 64, 64, 4)),
        (128, Tiling(16, 128, 16, 4)),
        (_ANY, Tiling(32, 64, 16, 4)),
    ],
    "norm": [
        (64, Tiling(16, 64, 64, 4)),
        (128, Tiling(16, 128, 16, 4)),
        (_ANY, Tiling(16, 256, 16, 4)),
    ],
}
_MANY_ADAPTERS = {
    "rope": [(64, Tiling(16, 0, 64, 8)), (512, Tiling(16, 0, 32, 4)), (_ANY, Tiling(16, 0, 16, 1))],
    "silu": [
        (64, Tiling(16, 64, 64, 4)),
        (512, Tiling(16, 64, 32, 4)),
        (_ANY, Tiling(32, 64, 16, 4)),
    ],
    "norm": [(512, Tiling(16, 64, 64, 4)), (_ANY, Tiling(16, 256, 16, 4))],
}
_NO_ADAPTERS = {
    "rope": [(512, Tiling(16, 0, 0, 8)), (_ANY, Tiling(16, 0, 0, 4))],
    "silu": [(_ANY, Tiling(4, 256, 0, 4))],
    "norm": [(_ANY, Tiling(16, 128, 0, 8))],
}


def tiling(kernel: str, projected: Projected) -> Tiling:
    if projected.lora is None:
        table = _NO_ADAPTERS
    else:
        table = _FEW_ADAPTERS if len(projected.lora.b) <= _FEW_RANKS else _MANY_ADAPTERS
    return next(choice for limit, choice in table[kernel] if len(projected.base) <= limit)


class ProductTiling(NamedTuple):
    tokens: int
    outputs: int
    slices: int  # of the inputs, for split-K
    warps: int
    stages: int
    strands: int = 1  # split-K among a program's warps, which must be as many


_NARROW = 12_288  # up to this many outputs, a matrix needs small tiles or split-K to fill the GPU
_ONE_WAVE_OUTPUTS = 6144  # each tile of 64 outputs, and each program of the shrink, gets an SM


def product_tiling(tokens: int, weight: Quantized, *, rounded: bool) -> ProductTiling:
    """The tiles of a matmul with quantized weights. A `rounded` input is in FP8."""
    block_t = min(128, max(8, 1 << (tokens - 1).bit_length()))
    outputs, long = weight.words.shape[1], weight.inputs >= 8192
    narrow, int4 = outputs <= _NARROW, weight.format.kind == "int4"

    def split(block_n: int, programs: int, warps: int, stages: int) -> ProductTiling:
        tiles = -(-tokens // block_t) * -(-outputs // block_n)
        return ProductTiling(block_t, block_n, min(max(programs // tiles, 1), 8), warps, stages)

    if rounded and tokens <= 64:
        stages = 8 if outputs <= _ONE_WAVE_OUTPUTS else 6 if narrow else 3
        return split(64, 127 if long else 1, 4, stages)  # split-K only below 64 tiles
    if rounded and tokens <= 128:
        return split(64, 1, 4, 8 if long else 6) if narrow else split(128, 1, 8, 6)
    if rounded and outputs <= 4096:
        return split(128, 1, 8, 6)
    if rounded:
        return split(64, 1, 4, 4) if narrow else ProductTiling(256, 128, 1, 8, 4)
    if tokens == 1 and not int4 and (outputs <= 4096 or not narrow):
        strands = 4 if narrow else 2
        return ProductTiling(block_t, 16, 1, strands, 6, strands)
    # With two warps, Triton uses the older mma instructions, which wait less between tiny tiles.
    if tokens <= 16 and narrow:
        return split(32, 768 if int4 and long else 400, 2, 5)
    if tokens <= 8:
        return ProductTiling(block_t, 32, 1, 2, 5, strands=2)
    if tokens <= 16:
        return split(64, 1, 2, 5) if int4 else split(64, 1, 4, 7)
    if tokens <= 64:
        return (
            split(64, 330 if outputs > 8192 else 200, 4, 4)
            if narrow
            else split(128, 1, block_t // 8, 4)
        )
    return split(128, 132, 8, 4 if tokens <= 128 else 3)


def rounding_warps(tokens: int, inputs: int) -> int:
    """For a program that rounds one token to FP8. Longer rows gain nothing from more warps."""
    return 16 if tokens <= 256 and 2048 < inputs <= 4096 else 4


_ROUTER_OUTPUTS = 128
_HALF_WAVE_OUTPUTS = 66 * 64  # tiles of 64 outputs for half the SMs


class PlainTiling(NamedTuple):
    tokens: int
    outputs: int
    inputs: int
    warps: int
    stages: int


def plain_tiling(tokens: int, outputs: int) -> PlainTiling:
    """The tiles of a matmul with 16-bit weights."""
    block_t = min(128, max(16, 1 << (tokens - 1).bit_length()))
    if outputs <= _ROUTER_OUTPUTS:
        return PlainTiling(16, 16, 512, 2, 5)
    if outputs <= _HALF_WAVE_OUTPUTS and 32 < tokens <= 128:
        return PlainTiling(block_t // 2, 64, 128, 4, 6)
    # Few tiles leave SMs idle, so each must keep more bytes in flight.
    if tokens <= 16 or (tokens <= 256 and outputs <= 8192):
        return PlainTiling(block_t, 64, 128, 4, 6)
    if 32 < tokens <= 64:
        return PlainTiling(block_t, 64, 128, 4, 3)
    return PlainTiling(block_t, 128, 64, 8, 3)
