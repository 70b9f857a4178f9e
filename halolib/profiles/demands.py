"""Count the memory and the arithmetic that a profile's model needs on each device."""

import re
from typing import NamedTuple

import numpy as np
from attrs import evolve
from numpy.typing import ArrayLike

from halolib.architectures.formats import DTYPE_BYTES, KVSpec, expert_bytes, weight_bytes
from halolib.architectures.layers import Mixture
from halolib.architectures.paging import page_layout, pool_token_bytes
from halolib.architectures.shards import Shard
from halolib.batching import CostModel
from halolib.batching.table import Floats
from halolib.profiles.adapters import Adapters
from halolib.profiles.interconnect import all_reduce_cost, link_of
from halolib.profiles.profile import Profile
from halolib.profiles.windows import Windows

# Float32 products use no tensor cores. NVIDIA's data sheets give 312 TFLOPS against 19.5 for
# the A100, and 989 against 67 for the H100.
_FLOAT32_SLOWDOWN_ON_GPU = 15
# NVIDIA's cards since Ada and Hopper multiply in FP8, at twice their rate in bfloat16.
_FP8_CARDS = re.compile(r"\b(G?[HB][1-8]00|H20|L40?S?|L20|Ada|Blackwell|RTX [45]0[5-9]0)\b", re.I)
_FP8_SPEEDUP = 2
# The share of `token_ms` in the profile h100 that its products would take at the card's peak rate.
# FP8 is taken to shorten only that: norms, activations and idle tiles take as long as before.
_PRODUCTS_SHARE = 0.63
# The gated delta rule decays, queries, updates and queries again each number of its state.
_STATE_WORK = 4


class Demands(NamedTuple):
    """A model's memory and compute per device. Work is in multiply-adds, weighted by dtype."""

    weights_bytes: int
    adapters_bytes: int
    scratch_bytes: int  # of the KV pool, beyond its `kv_tokens`
    read_bytes: (
        int  # by a large step: the layers, the head and the adapters, but not the embeddings
    )
    widening_bytes: int  # read and written by a large step, to widen quantized weights
    mixtures: tuple[tuple[Mixture, int], ...]  # each, with the `read_bytes` of one of its experts
    kv_bytes: int  # of one token, in the pool
    context_bytes: int  # that a decode reads for one token, within the window
    state_bytes: int  # of one request, which each of its steps reads and writes
    windows: Windows
    token_work: float
    pair_work: int
    head_work: int  # of one row's logits
    vocab: int
    heads: int  # of the layers that see furthest back
    kv_heads: int
    all_reduces: CostModel

    @property
    def by_term(self) -> dict[str, float]:
        """The quantity to which each of a `CostModel`'s times is proportional."""
        return {
            "floor_ms": self.read_bytes,
            "fixed_ms": self.read_bytes,
            "token_ms": self.token_work,
            "context_ms": self.context_bytes,
            "pair_ms": self.pair_work,
            "sample_ms": self.head_work,
            "filter_ms": self.vocab,
        }

    def read_share(self, tokens: ArrayLike) -> Floats:
        """The share of `read_bytes` that steps of these sizes read, at the worst routing."""
        sizes = np.asarray(tokens, np.float64)
        unread = np.zeros_like(sizes)
        for mixture, one_bytes in self.mixtures:
            unread += one_bytes * np.maximum(mixture.experts - mixture.active * sizes, 0)
        return 1 - unread / self.read_bytes

    def state_ms(self, context_ms: float) -> float:
        """The part of `sample_ms` that moves a row's state, as fast as decodes read KV cache."""
        return 2 * self.state_bytes * context_ms / self.context_bytes


def demands_of(profile: Profile) -> Demands:
    dtype, quantization, on_gpu = profile.dtype, profile.quantization, profile.gpus > 0
    width, ranks = DTYPE_BYTES[dtype], max(profile.gpus, 1)
    slowdown = _FLOAT32_SLOWDOWN_ON_GPU if on_gpu and dtype == "float32" else 1
    shard = Shard(profile.shape, 0, ranks)
    shape = evolve(shard.shape, vocab=shard.vocab_rows)
    kv_dtype, mixers = profile.kv_dtype or dtype, shape.attentions.values()
    layers = sum(out * inputs for out, inputs in shape.projections.values())
    mixtures = [
        (m, expert_bytes(m, shape.hidden, dtype, quantization)) for m in shape.mixtures.values()
    ]
    experts = sum(m.experts * m.expert_parameters(shape.hidden) for m, _ in mixtures)
    experts_bytes = sum(m.experts * one_bytes for m, one_bytes in mixtures)
    weights_bytes = weight_bytes(shape, dtype, quantization)
    layers_bytes = weights_bytes - experts_bytes - (shape.parameters - layers - experts) * width
    others = sum(out * inputs for out, inputs in shape.small_projections.values())
    adapters = profile.adapters or Adapters()
    lora_work = adapters.token_work(shard.shape, profile.strategy, on_gpu=on_gpu)
    unquantized_values = others + shape.vocab * shape.hidden + adapters.read_values(shard.shape)
    read_bytes = layers_bytes + experts_bytes + unquantized_values * width
    base_work: float = layers
    widening_bytes = 0
    if _multiplies_in_fp8(profile):
        base_work *= 1 - _PRODUCTS_SHARE * (1 - 1 / _FP8_SPEEDUP)
    elif quantization and on_gpu:
        widening_bytes = layers_bytes + layers * width
    elif quantization:  # A CPU writes the widened weights, and reads them back, in every step.
        read_bytes += 2 * layers * width
    base_work += others + sum(m.active * m.expert_parameters(shape.hidden) for m, _ in mixtures)
    for delta in shape.recurrences.values():
        base_work += _STATE_WORK * delta.value_heads * delta.key_dim * delta.value_dim
    layout, kv_bytes = page_layout(shape), pool_token_bytes(shape, kv_dtype)
    furthest = max(mixers, key=lambda mixer: mixer.window or shape.max_context)
    return Demands(
        weights_bytes=weights_bytes,
        adapters_bytes=adapters.held_values(shard.shape) * width,
        scratch_bytes=profile.step_tokens * kv_bytes // layout.groups * layout.window_groups,
        read_bytes=read_bytes,
        widening_bytes=widening_bytes,
        mixtures=tuple(mixtures),
        kv_bytes=kv_bytes,
        context_bytes=KVSpec(kv_dtype, tuple((m.kv_heads, m.head_dim) for m in mixers)).token_bytes,
        state_bytes=shape.state_bytes,
        windows=Windows.of(shape),
        token_work=(base_work + lora_work) * slowdown,
        pair_work=2 * sum(mixer.heads * mixer.head_dim for mixer in mixers) * slowdown,
        head_work=shape.vocab * shape.hidden * slowdown,
        vocab=profile.shape.vocab,
        heads=furthest.heads,
        kv_heads=furthest.kv_heads,
        all_reduces=all_reduce_cost(link_of(profile.card), shape, width, ranks),
    )


def _multiplies_in_fp8(profile: Profile) -> bool:
    allowed = profile.quantization and profile.quantization.fp8_activations
    return bool(allowed and profile.gpus and _FP8_CARDS.search(profile.card))
