"""Scale a profile to another model, dtype, number of GPUs or set of adapters, on the same card."""

from typing import NamedTuple

import numpy as np
from attrs import evolve

from halolib.architectures.shapes import PROJECTIONS, ModelShape
from halolib.architectures.shards import Shard
from halolib.batching import CostModel
from halolib.batching.table import Floats
from halolib.errors import HaloError
from halolib.profiles.adapters import Adapters
from halolib.profiles.interconnect import all_reduce_cost, link_of
from halolib.profiles.profile import DTYPE_BYTES, Profile

# Float32 products use no tensor cores. NVIDIA's data sheets give 312 TFLOPS against 19.5 for
# the A100, and 989 against 67 for the H100.
_FLOAT32_SLOWDOWN_ON_GPU = 15
_MIN_COMPUTE = 0.25  # the least share of a term that is compute, if the link beats the one assumed


class _Demands(NamedTuple):
    """A model's memory and compute per device. Work is in multiply-adds, weighted by dtype."""

    weights_bytes: int
    adapters_bytes: int
    read_bytes: int  # by every step: the layers, the head and the adapters, but not the embeddings
    kv_bytes: int  # of one token
    token_work: float
    pair_work: int
    head_work: int  # of one row's logits
    heads: int
    kv_heads: int
    all_reduces: CostModel

    @property
    def by_term(self) -> np.ndarray:
        """The quantity to which each term is proportional, of a `CostModel`'s first six."""
        read_bytes, works = self.read_bytes, (self.pair_work, self.head_work)
        return np.array([read_bytes, read_bytes, self.token_work, self.kv_bytes, *works])


def _demands(profile: Profile) -> _Demands:
    width, ranks = DTYPE_BYTES[profile.dtype], max(profile.gpus, 1)
    slowdown = _FLOAT32_SLOWDOWN_ON_GPU if profile.gpus and profile.dtype == "float32" else 1
    shard = Shard(profile.shape, 0, ranks)
    shape = evolve(shard.shape, vocab=shard.vocab_rows)
    layers = shape.layers * sum(out * inputs for out, inputs in map(shape.features, PROJECTIONS))
    adapters = profile.adapters or Adapters()
    lora_work = adapters.token_work(shard.shape, profile.strategy, on_gpu=profile.gpus > 0)
    return _Demands(
        weights_bytes=shape.parameters * width,
        adapters_bytes=adapters.held_values(shard.shape) * width,
        read_bytes=(layers + shape.vocab * shape.hidden + adapters.read_values(shard.shape))
        * width,
        kv_bytes=shape.kv_values_per_token * width,
        token_work=(layers + lora_work) * slowdown,
        pair_work=2 * shape.layers * shape.heads * shape.head_dim * slowdown,
        head_work=shape.vocab * shape.hidden * slowdown,
        heads=shape.heads,
        kv_heads=shape.kv_heads,
        all_reduces=all_reduce_cost(link_of(profile.card), shape, width, ranks),
    )


def same_work(one: Profile, other: Profile) -> bool:
    """Whether two profiles need the same memory and compute, in the same dtype and GPU count."""
    return (_demands(one), one.dtype, one.gpus) == (_demands(other), other.dtype, other.gpus)


def scale_profile(
    profile: Profile,
    shape: ModelShape,
    dtype: str | None = None,
    gpus: int | None = None,
    adapters: Adapters | None = None,
) -> Profile:
    """Scale a profile to another shape, dtype, GPU count or adapters. A change marks it estimated.

    The KV pool is what the new weights and adapters leave of the memory that the old ones and their
    pool took on each GPU. A profile that does not record its adapters is taken to have had none.
    A CPU's profile ignores `gpus`, since ranks there share the same cores and memory.
    """
    dtype = dtype or profile.dtype
    if dtype not in DTYPE_BYTES:
        raise HaloError(f"dtype must be one of {tuple(DTYPE_BYTES)}, not {dtype!r}")
    if gpus is not None and not (type(gpus) is int and gpus >= 1):
        raise HaloError(f"gpus must be a whole number of at least 1, not {gpus!r}")
    scaled = evolve(
        profile,
        shape=shape,
        dtype=dtype,
        gpus=profile.gpus and (gpus or profile.gpus),
        adapters=adapters or profile.adapters,
    )
    if same_work(profile, scaled):
        return scaled
    old, new = _demands(profile), _demands(scaled)
    total_bytes = old.weights_bytes + old.adapters_bytes + profile.kv_tokens * old.kv_bytes
    _check_fits(scaled, new, total_bytes)
    link = f", with all-reduces over {link_of(profile.card).name}" if scaled.gpus > 1 else ""
    having = f" with {profile.adapters}" if profile.adapters else ""
    return evolve(
        scaled,
        cost=_scale_cost(profile.cost, old, new),
        kv_tokens=(total_bytes - new.weights_bytes - new.adapters_bytes) // new.kv_bytes,
        estimated=True,
        source=f"Scaled from a model of {profile.shape.parameters / 1e9:.3g}B parameters in "
        f"{profile.dtype}{having} on {profile.hardware}{link}. Its source is: {profile.source}",
    )


def _check_fits(profile: Profile, needs: _Demands, total_bytes: int) -> None:
    """Raise unless the weights and the adapters leave a page of KV cache."""
    each = " on each" if profile.gpus > 1 else ""
    left_bytes = total_bytes - needs.weights_bytes - profile.page_tokens * needs.kv_bytes
    if left_bytes < 0:
        raise HaloError(
            f"the model does not fit {profile.hardware}: its weights take "
            f"{_size(needs.weights_bytes)} in {profile.dtype}{each}, and the profile has "
            f"{_size(total_bytes)} for weights and KV cache, which is {_size(-left_bytes)} too "
            "little; choose a smaller model or dtype, a larger device, or a higher tensor_parallel"
        )
    if (adapters := profile.adapters) and needs.adapters_bytes > left_bytes:
        fitting = adapters.width * left_bytes // needs.adapters_bytes
        spare = "lower spare_ranks, " if adapters.spare_ranks else ""
        raise HaloError(
            f"the recipe does not fit {profile.hardware}: with {adapters}, it needs "
            f"{_size(needs.adapters_bytes)}{each} beside the model, which is "
            f"{_size(needs.adapters_bytes - left_bytes)} too much before any KV cache. Its ranks "
            f"add up to {adapters.width:,}, and {fitting:,} would fill the device; {spare}serve "
            "fewer or smaller adapters, or choose a larger device or a higher tensor_parallel"
        )


def _size(size_bytes: int) -> str:
    unit, name = (2**30, "GiB") if size_bytes >= 2**30 else (2**20, "MiB")
    return f"{size_bytes / unit:,.1f} {name}"


def _scale_cost(cost: CostModel, old: _Demands, new: _Demands) -> CostModel:
    terms, before, after = np.array([cost[:6], old.all_reduces[:6], new.all_reduces[:6]])
    compute = np.maximum(terms - before, _MIN_COMPUTE * terms)
    scaled = with_terms(cost, *(compute * new.by_term / old.by_term + after).tolist())
    if not cost.wave_tokens:
        return scaled
    # A tile holds a fixed number of queries of one KV head, and a wave a fixed number of tiles.
    tile = max(cost.tile_tokens * old.heads * new.kv_heads // (old.kv_heads * new.heads), 1)
    tiles = max(cost.wave_tokens // cost.tile_tokens * old.kv_heads // new.kv_heads, 1)
    return scaled._replace(tile_tokens=tile, wave_tokens=tile * tiles)


def with_terms(cost: CostModel, *terms: float) -> CostModel:
    """Replace a model's first six terms. Its stairs rise or fall as their trend does."""
    new = CostModel._make((*terms, *cost[6:]))
    sizes, times_ms = np.array(cost.stairs).reshape(-1, 2).T

    def trend_ms(model: CostModel) -> Floats:
        """With a round knee: near it, a step is slowed both by memory and by arithmetic."""
        return np.hypot(model.floor_ms, model.fixed_ms + model.token_ms * sizes)

    times_ms = np.maximum.accumulate(times_ms * trend_ms(new) / trend_ms(cost))
    return new._replace(stairs=tuple(zip(map(int, sizes), times_ms.tolist(), strict=True)))
