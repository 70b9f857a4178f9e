"""The cos/sin tables for rotary position embedding (RoPE)."""

import math

import numpy as np
import torch
from attrs import evolve
from torch import Tensor

from halolib.architectures.rope import LongRope, Rope, RopeScaling, Yarn
from halolib.ops.tensors import Rotary

FEWEST_POSITIONS = 128  # the tuner's trials use this many, however short the model's context


def make_rotary(rope: Rope, head_dim: int, context: int, like: Tensor) -> Rotary:
    scaling, query_scales, positions = rope.scaling, None, max(context, FEWEST_POSITIONS)
    if isinstance(scaling, Yarn) and scaling.query_beta:
        spans = torch.arange(positions) // scaling.original_context
        query_scales = (1 + scaling.query_beta * spans.float().log1p()).to(like.device)
    if isinstance(scaling, LongRope) and context > scaling.original_context:
        # The long factors' rows follow the short ones': see `Batch.rope_positions`.
        long = evolve(rope, scaling=evolve(scaling, short_factors=scaling.long_factors))
        short = rotary_table(rope, head_dim, scaling.original_context)
        return Rotary(torch.cat([short, rotary_table(long, head_dim, positions)]).to(like))
    return Rotary(rotary_table(rope, head_dim, positions).to(like), query_scales)


def rotary_table(rope: Rope, head_dim: int, context: int) -> Tensor:
    """Cosines, then sines: [context, rotated]. Float32, as in training, or far angles differ."""
    dims, scaling = rope.rotated_dims or head_dim, rope.scaling
    frequencies = 1 / rope.theta ** (torch.arange(0, dims, 2, dtype=torch.float32) / dims)
    if rope.turning_pairs is not None:
        frequencies[rope.turning_pairs :] = 0
    if isinstance(scaling, RopeScaling):
        frequencies = _scale_frequencies(frequencies, scaling)
    elif isinstance(scaling, Yarn):
        frequencies = _yarn_frequencies(frequencies, scaling, rope.theta)
    elif isinstance(scaling, LongRope):
        frequencies /= torch.tensor(scaling.short_factors)
    angles = torch.arange(context, dtype=torch.float32)[:, None] * frequencies
    # Not torch's: its first parallel call in a process is sometimes off by 1e-4, by a race in MKL.
    turned = [turn(angles.numpy(), dtype=np.float64) for turn in (np.cos, np.sin)]
    table = torch.from_numpy(np.concatenate(turned, 1, dtype=np.float32))
    return table * scaling.attention_factor if isinstance(scaling, Yarn | LongRope) else table


def _scale_frequencies(frequencies: Tensor, scaling: RopeScaling) -> Tensor:
    scaled = frequencies / scaling.factor
    if scaling.kind == "linear":
        return scaled
    # Llama 3.1 scales down the low frequencies, keeps the high ones, and interpolates between.
    turns = scaling.original_context * frequencies / (2 * math.pi)
    low, high = scaling.low_freq_factor, scaling.high_freq_factor
    kept = (turns - low) / (high - low) if high > low else (turns > low).float()
    return torch.lerp(scaled, frequencies, kept.clamp(0, 1))


def _yarn_frequencies(frequencies: Tensor, yarn: Yarn, theta: float) -> Tensor:
    pairs = len(frequencies)

    def pair_with(turns: float) -> float:
        """The index of the pair that makes this many turns within the original context."""
        return pairs * math.log(yarn.original_context / (2 * math.pi * turns), theta)

    first, last = pair_with(yarn.beta_fast), pair_with(yarn.beta_slow)
    if yarn.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    stretched = (torch.arange(pairs) - first) / (last - first or 0.001)
    return torch.lerp(frequencies, frequencies / yarn.factor, stretched.clamp(0, 1))
