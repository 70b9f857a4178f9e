"""A decoder's architecture as plain numbers, and named presets."""

import math
from functools import cached_property
from typing import Any

import attrs
from attrs import frozen

from halolib.architectures.layers import (
    EXPERT_PROJECTIONS,
    RECURRENT_PROJECTIONS,
    ROUTERS,
    UNQUANTIZED_GROUPS,
    Attention,
    AttentionKind,
    ClampedGate,
    DenseMLP,
    GatedDelta,
    Groups,
    LayerInputs,
    LayerSpec,
    Mixture,
    Multipliers,
    Norms,
)
from halolib.architectures.naming import Naming
from halolib.architectures.rope import LongRope, Rope, Yarn
from halolib.architectures.rope import RopeScaling as RopeScaling
from halolib.errors import HaloError

MAX_LAYERS = 1024  # each is described by itself, so a wrong count must not get that far
PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
_BLOCKS = dict.fromkeys(PROJECTIONS[:4], "self_attn.") | dict.fromkeys(PROJECTIONS[4:], "mlp.")
_BLOCKS |= dict.fromkeys((*ROUTERS, *EXPERT_PROJECTIONS), "mlp.")
_BLOCKS |= dict.fromkeys(RECURRENT_PROJECTIONS, "linear_attn.")

Place = tuple[int | None, str]  # a module that a LoRA can target: (layer or None, name)
EMBEDDING: Place = (None, "embed_tokens")
HEAD: Place = (None, "lm_head")
INPUTS_PROJECTION: Place = (None, "per_layer_model_projection")  # with `LayerInputs`


@frozen(kw_only=True)
class ModelShape:
    """The hyperparameters of a supported decoder.

    Without `specs`, every layer is Llama's, with the heads, the MLP and the RoPE given here.
    """

    hidden: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    ffn: int
    vocab: int
    max_context: int
    norm_eps: float = 1e-5
    rope_theta: float = 10_000.0
    rope_scaling: RopeScaling | None = None
    biased: frozenset[str] = frozenset()  # the projections that have a bias
    qk_norm: bool = False
    tied_head: bool = False
    specs: tuple[LayerSpec, ...] = ()  # one for each layer
    norms: Norms = attrs.Factory(Norms)
    multipliers: Multipliers = attrs.Factory(Multipliers)
    layer_inputs: LayerInputs | None = None
    naming: Naming = attrs.field(factory=Naming, eq=False)  # it matters only for loading

    def __attrs_post_init__(self) -> None:
        if self.layers > MAX_LAYERS:
            raise HaloError(f"the model has {self.layers:,} layers, and the most is {MAX_LAYERS:,}")
        if self.specs and not any(isinstance(spec.mixer, Attention) for spec in self.specs):
            raise HaloError("every layer of the model is recurrent; at least one must be attention")

    @cached_property
    def layer_specs(self) -> tuple[LayerSpec, ...]:
        attention = Attention(
            heads=self.heads,
            kv_heads=self.kv_heads,
            head_dim=self.head_dim,
            rope=Rope(theta=self.rope_theta, scaling=self.rope_scaling),
            qk_norm="head" if self.qk_norm else None,
        )
        return self.specs or (LayerSpec(attention, DenseMLP(width=self.ffn)),) * self.layers

    @cached_property
    def attentions(self) -> dict[int, Attention]:
        """The mixers that have a KV cache, by layer."""
        mixers = enumerate(spec.mixer for spec in self.layer_specs)
        return {layer: mixer for layer, mixer in mixers if isinstance(mixer, Attention)}

    @cached_property
    def recurrences(self) -> dict[int, GatedDelta]:
        """The mixers that have a recurrent state, by layer."""
        mixers = enumerate(spec.mixer for spec in self.layer_specs)
        return {layer: mixer for layer, mixer in mixers if isinstance(mixer, GatedDelta)}

    @property
    def state_bytes(self) -> int:
        """The bytes of one request's recurrent state. A step reads and writes them all."""
        return sum(mixer.state_bytes for mixer in self.recurrences.values())

    @cached_property
    def short_rope_tokens(self) -> int | None:
        """With LongRoPE, the longest sequence that uses the short factors."""
        scalings = (mixer.rope and mixer.rope.scaling for mixer in self.attentions.values())
        return next((s.original_context for s in scalings if isinstance(s, LongRope)), None)

    @cached_property
    def attention_kinds(self) -> tuple[AttentionKind, ...]:
        return tuple(dict.fromkeys(mixer.kind for mixer in self.attentions.values()))

    @cached_property
    def mixtures(self) -> dict[int, Mixture]:
        """The mixtures of experts, by layer."""
        mlps = enumerate(spec.mlp for spec in self.layer_specs)
        return {layer: mlp for layer, mlp in mlps if isinstance(mlp, Mixture)}

    def groups(self, layer: int) -> Groups:
        spec = self.layer_specs[layer]
        parts = spec.mixer, spec.mlp, self.layer_inputs
        return {k: v for part in parts if part for k, v in part.groups(self.hidden).items()}

    @cached_property
    def sizes(self) -> dict[Place, tuple[int, int]]:
        """The (out, in) size of every module that a LoRA can target, in forward order.

        A projection of all a layer's experts is one module: a block diagonal of their matrices.
        """
        sizes = {EMBEDDING: (self.hidden, self.vocab)}
        if self.layer_inputs:
            sizes[INPUTS_PROJECTION] = self.layers * self.layer_inputs.width, self.hidden
        for layer in range(self.layers):
            for group in self.groups(layer).values():
                sizes |= {(layer, name): size for name, size in group.items()}
            if mixture := self.mixtures.get(layer):
                for name, (out, inputs) in mixture.matrices(self.hidden).items():
                    sizes[layer, name] = mixture.experts * out, mixture.experts * inputs
        return sizes | {HEAD: (self.vocab, self.hidden)}

    @property
    def places(self) -> list[Place]:
        return list(self.sizes)

    @cached_property
    def projections(self) -> dict[Place, tuple[int, int]]:
        """The sizes of the layers' own projections that may be quantized. Experts are left out."""
        return {
            (layer, name): size
            for layer in range(self.layers)
            for group, sizes in self.groups(layer).items()
            if group not in UNQUANTIZED_GROUPS
            for name, size in sizes.items()
        }

    @cached_property
    def small_projections(self) -> dict[Place, tuple[int, int]]:
        """The sizes of routers, gates and per-layer inputs' matrices, which run in 16 bits."""
        others = {*self.projections, EMBEDDING, HEAD}
        return {
            place: size
            for place, size in self.sizes.items()
            if place not in others and place[1] not in EXPERT_PROJECTIONS
        }

    def features(self, projection: str, layer: int | None = 0) -> tuple[int, int]:
        """The (out, in) size of a layer's projection, of the embedding or of the head."""
        return self.sizes.get((None, projection)) or self.sizes[layer, projection]

    @property
    def parameters(self) -> int:
        """The parameter count, without norms and biases."""
        whole = (size for (_, name), size in self.sizes.items() if name not in EXPERT_PROJECTIONS)
        count = sum(out * inputs for out, inputs in whole)
        count += sum(m.experts * m.expert_parameters(self.hidden) for m in self.mixtures.values())
        if self.layer_inputs:
            count += self.layer_inputs.vocab * self.layers * self.layer_inputs.width
        return count - self.tied_head * self.vocab * self.hidden

    def as_json(self) -> dict[str, Any]:
        """Its fields, but for those of other families than Llama's that have their defaults."""
        fields = attrs.asdict(self) | {"biased": sorted(self.biased)}
        del fields["naming"]
        defaults = {
            "specs": (),
            "norms": Norms(),
            "multipliers": Multipliers(),
            "layer_inputs": None,
        }
        for name, default in defaults.items():
            if getattr(self, name) == default:
                del fields[name]
        return fields


def module_path(layer: int | None, projection: str) -> str:
    """A module's name in transformers, and so in PEFT."""
    if layer is None:
        return projection if (layer, projection) == HEAD else f"model.{projection}"
    return f"model.layers.{layer}.{_BLOCKS.get(projection, '')}{projection}"


_QKV = frozenset(PROJECTIONS[:3])

# fmt: off
_QWEN3_MOE = LayerSpec(
    Attention(heads=32, kv_heads=4, head_dim=128, rope=Rope(theta=1e6), qk_norm="head"),
    Mixture(experts=128, active=8, width=768),
)
_GPT_OSS_ROPE = Rope(theta=150_000.0, scaling=Yarn(
    factor=32.0, original_context=4096, attention_factor=0.1 * math.log(32) + 1, truncate=False
))
_GPT_OSS = tuple(
    LayerSpec(
        Attention(heads=64, kv_heads=8, head_dim=64, rope=_GPT_OSS_ROPE, window=window, sinks=True),
        Mixture(
            experts=32, active=4, width=2880, router="router", clamp=ClampedGate(), biased=True,
            interleaved=True, mxfp4=True,
        ),
    )
    for window in (128, None)
)
_QWEN3_5_RECURRENT = LayerSpec(
    GatedDelta(key_heads=16, value_heads=32, key_dim=128, value_dim=128), DenseMLP(width=12288)
)
_QWEN3_5_FULL = attrs.evolve(_QWEN3_5_RECURRENT, mixer=Attention(
    heads=16, kv_heads=4, head_dim=256, rope=Rope(theta=1e7, rotated_dims=64), qk_norm="head",
    gated=True,
))
_GEMMA3 = tuple(
    LayerSpec(
        Attention(
            heads=32, kv_heads=16, head_dim=128, rope=rope, window=window, scale=168**-0.5,
            qk_norm="head",
        ),
        DenseMLP(width=21504, activation="gelu_tanh"),
    )
    for rope, window in (
        *[(Rope(theta=1e4), 1024)] * 5,
        (Rope(theta=1e6, scaling=RopeScaling(kind="linear", factor=8.0)), None),
    )
)
GEMMA3_NORMS = Norms(
    after_mixer="post_attention_layernorm", before_mlp="pre_feedforward_layernorm",
    after_mlp="post_feedforward_layernorm", gain_offset=1.0,
)
NAMED_SHAPES = {
    "llama3-8b": ModelShape(
        hidden=4096, layers=32, heads=32, kv_heads=8, head_dim=128, ffn=14336, vocab=128256,
        max_context=8192, rope_theta=5e5,
    ),
    "llama3.1-8b": ModelShape(
        hidden=4096, layers=32, heads=32, kv_heads=8, head_dim=128, ffn=14336, vocab=128256,
        max_context=131072, rope_theta=5e5,
        rope_scaling=RopeScaling(
            kind="llama3", factor=8.0, high_freq_factor=4.0, original_context=8192
        ),
    ),
    "llama3-70b": ModelShape(
        hidden=8192, layers=80, heads=64, kv_heads=8, head_dim=128, ffn=28672, vocab=128256,
        max_context=8192, rope_theta=5e5,
    ),
    "qwen2.5-7b": ModelShape(
        hidden=3584, layers=28, heads=28, kv_heads=4, head_dim=128, ffn=18944, vocab=152064,
        max_context=32768, rope_theta=1e6, norm_eps=1e-6, biased=_QKV,
    ),
    "qwen2.5-32b": ModelShape(
        hidden=5120, layers=64, heads=40, kv_heads=8, head_dim=128, ffn=27648, vocab=152064,
        max_context=32768, rope_theta=1e6, norm_eps=1e-6, biased=_QKV,
    ),
    "yi1.5-34b": ModelShape(
        hidden=7168, layers=60, heads=56, kv_heads=8, head_dim=128, ffn=20480, vocab=64000,
        max_context=16384, rope_theta=5e6, norm_eps=1e-6,
    ),
    "gemma3-27b": ModelShape(
        hidden=5376, layers=62, heads=32, kv_heads=16, head_dim=128, ffn=21504, vocab=262208,
        max_context=131072, norm_eps=1e-6, tied_head=True, specs=(_GEMMA3 * 11)[:62],
        norms=GEMMA3_NORMS, multipliers=Multipliers(embedding=5376**0.5),
    ),
    "qwen3-30b-a3b": ModelShape(
        hidden=2048, layers=48, heads=32, kv_heads=4, head_dim=128, ffn=768, vocab=151936,
        max_context=40960, norm_eps=1e-6, specs=(_QWEN3_MOE,) * 48,
    ),
    "gpt-oss-20b": ModelShape(
        hidden=2880, layers=24, heads=64, kv_heads=8, head_dim=64, ffn=2880, vocab=201088,
        max_context=131072, specs=_GPT_OSS * 12,
        biased=frozenset({*PROJECTIONS[:4], "router"}),
    ),
    "qwen3.5-9b": ModelShape(
        hidden=4096, layers=32, heads=16, kv_heads=4, head_dim=256, ffn=12288, vocab=248320,
        max_context=262144, rope_theta=1e7, norm_eps=1e-6, qk_norm=True,
        norms=Norms(gain_offset=1.0), specs=(*[_QWEN3_5_RECURRENT] * 3, _QWEN3_5_FULL) * 8,
    ),
}
# fmt: on
