import triton
import triton.language as tl
from torch import Tensor

from halolib.ops.shift import ANY_TOKEN, HEADER, NO_DRAFT, REACH


def shift(shifts: Tensor, sampled: Tensor, buffer: Tensor) -> None:
    """One program per row.

    It rewrites the `Batch`, which other kernels read before they wait for their predecessor. So it
    must stay outside the layers' graphs, and neither launch early nor let the next kernel do so.
    """
    rows, lines, _ = shifts.shape
    _shift[(rows,)](shifts, sampled, buffer, lines, HEADER, REACH, NO_DRAFT, ANY_TOKEN, num_warps=1)


@triton.jit
def _shift(
    shifts: tl.tensor, sampled: tl.tensor, buffer: tl.tensor, LINES: tl.constexpr,
    HEADER: tl.constexpr, REACH: tl.constexpr, NO_DRAFT: tl.constexpr, ANY_TOKEN: tl.constexpr,
) -> None:  # fmt: skip
    first, nth = shifts + tl.program_id(0) * (LINES * (HEADER + REACH)), tl.arange(0, REACH // 2)
    samples, drafts = sampled + tl.load(first), tl.load(first + HEADER + nth)
    matches = (drafts == tl.load(samples + nth, drafts != NO_DRAFT, 0)) | (drafts == ANY_TOKEN)
    accepted = tl.min(tl.where(matches, REACH, nth))
    tl.store(buffer + tl.load(first + 1), tl.maximum(tl.load(samples + accepted), 0))
    index = tl.arange(0, triton.next_power_of_2(LINES))[:, None]
    line, listed = first + index * (HEADER + REACH), (index > 0) & (index < LINES)
    cell, stride = tl.load(line, listed, 0), tl.load(line + 1, listed, 0)
    wanted = nth[None, :] < tl.load(line + 2, listed, 0)
    values = tl.load(line + HEADER + accepted + nth[None, :], wanted)
    tl.store(buffer + cell + stride * nth[None, :], values, wanted)
