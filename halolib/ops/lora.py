"""Reference multi-LoRA operations: the base matmul, shrink (x @ A.T) and expand (@ B.T)."""

import sys
from pathlib import Path

import torch
from torch import Tensor

from halolib.ops.tensors import Linear, Projected, Shrunk

# MKL takes up to twice as long for a few tokens as for one, which is dear for checking drafts. With
# the weight as the left operand it is quick for the fewest, and oneDNN is for the rest.
_HAS_BOTH = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
# On AMD's processors, MKL takes over twice as long for one token as for two.
_IS_AMD = sys.platform == "linux" and "AuthenticAMD" in Path("/proc/cpuinfo").read_text("utf-8")
_FEW_TOKENS = range(1 if _IS_AMD else 2, 65) if _HAS_BOTH else ()
_FEWEST_TOKENS = 4
_LARGE_WEIGHT = 1 << 18  # a smaller one does not repay the copy


def matmul(x: Tensor, weight: Tensor, out: Tensor) -> None:
    few = x.is_cpu and len(x) in _FEW_TOKENS and weight.numel() >= _LARGE_WEIGHT
    if not few or x.dtype != torch.float32:
        torch.mm(x, weight.T, out=out)
    elif len(x) <= _FEWEST_TOKENS:
        columns = x.expand(max(len(x), 2), -1).contiguous().T
        out.copy_(torch.mm(weight, columns).T[: len(x)])
    else:  # Inductor's call. The public one would first copy the weight to oneDNN's layout.
        linear = torch.ops.mkldnn._linear_pointwise
        out.copy_(linear(weight, x.contiguous(), None, "none", [], "").T)


def shrink(x: Tensor, linear: Linear, spans: Tensor, out: Tensor, sms: int | None) -> None:
    """Write x @ A.T to `out`. Only each token's own span of ranks has to be valid."""
    matmul(x, linear.lora_a, out)


def finish(projected: Projected) -> Tensor:
    """Apply the deferred LoRA expand, norm division and bias: float32 [tokens, sum(parts)]."""
    result = scaled_base(projected).float()
    if projected.lora is not None:
        result = result + _expand(projected.lora, projected.parts)
    if projected.squares is not None:
        result = result * projected.squares.sum(1, keepdim=True).rsqrt()
    return result if projected.bias is None else result + projected.bias


def scaled_base(projected: Projected) -> Tensor:
    if projected.scales is None:
        return projected.base
    tokens, outputs, common = projected.scales
    return projected.base * (tokens[:, None] * common) * outputs


def own_ranks(shrunk: Tensor, spans: Tensor) -> Tensor:
    """Zero `shrunk` [tokens, ranks] outside the span of each token's own adapter."""
    rank = torch.arange(shrunk.shape[1], dtype=spans.dtype, device=spans.device)
    # Select, never multiply: another adapter's overflow times zero would be NaN.
    return shrunk.masked_fill((rank < spans[:, :1]) | (rank >= spans[:, 1:]), 0)


def _expand(lora: Shrunk, parts: tuple[int, ...]) -> Tensor:
    pairs = zip(lora.values.chunk(len(parts), 1), lora.b.split(list(parts), 1), strict=True)
    return torch.cat([own_ranks(shrunk, lora.ranks).float() @ b.float() for shrunk, b in pairs], 1)
