"""What a decoder layer is made of: a mixer of tokens, an MLP, and the norms around them."""

from typing import Literal, NamedTuple

from attrs import frozen

from halolib.architectures.rope import Rope

# A layer's projections, each with its (out, in) size, in groups that share an input and are fused.
Groups = dict[str, dict[str, tuple[int, int]]]
Activation = Literal["silu", "gelu_tanh"]
EXPERT_PROJECTIONS = ("experts.gate_proj", "experts.up_proj", "experts.down_proj")
ROUTERS = ("gate", "router")
RECURRENT_PROJECTIONS = ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "out_proj")
# Small matrices, which stay in 16 bits whatever the other projections' format is.
UNQUANTIZED_GROUPS = ("router", "gates", "input_gate", "input_out")
RECURRENT_GAIN = "linear_attn.norm.weight"


class AttentionKind(NamedTuple):
    """What decides how attention's work is divided. Layers of one kind share their work lists."""

    heads: int
    kv_heads: int
    head_dim: int
    window: int | None


@frozen(kw_only=True)
class Attention:
    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope | None  # None gives the layer no positions
    window: int | None = None  # a token sees this many tokens, itself among them
    scale: float | None = None  # of the scores; None is 1 / sqrt(head_dim)
    qk_norm: Literal["head", "projection"] | None = None  # what an RMS norm of q and k spans
    value_norm: bool = False  # an RMS norm of each value head, with no gain
    values_from_keys: bool = False  # there is no v_proj: k_proj's output serves as both
    kv_from: int | None = None  # an earlier layer, whose cache this one reads in place of its own
    sinks: bool = False  # each head has a learned score that takes part in its softmax
    gated: bool = False  # in q_proj, each head is followed by a gate: a sigmoid, on its output

    @property
    def kind(self) -> AttentionKind:
        return AttentionKind(self.heads, self.kv_heads, self.head_dim, self.window)

    def groups(self, hidden: int) -> Groups:
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        qkv = {"q_proj": (queries * (1 + self.gated), hidden)}
        if self.kv_from is None:
            qkv["k_proj"] = keys, hidden
            if not self.values_from_keys:
                qkv["v_proj"] = keys, hidden
        return {"qkv": qkv, "out": {"o_proj": (hidden, queries)}}

    def tensors(self) -> dict[str, tuple[int, ...]]:
        """The size of each of its other tensors, by its name within the layer."""
        normed = {"q": self.heads} | ({"k": self.kv_heads} if self.kv_from is None else {})
        sizes: dict[str, tuple[int, ...]] = {
            f"self_attn.{name}_norm.weight": (
                self.head_dim * (1 if self.qk_norm == "head" else heads),
            )
            for name, heads in normed.items()
            if self.qk_norm
        }
        return sizes | ({"self_attn.sinks": (self.heads,)} if self.sinks else {})


@frozen(kw_only=True)
class GatedDelta:
    """Linear attention by the gated delta rule, after a short causal convolution.

    It has no KV cache. A request has one state of fixed size, which each step reads and rewrites.
    """

    key_heads: int
    value_heads: int  # a multiple of `key_heads`
    key_dim: int
    value_dim: int
    taps: int = 4  # of the convolution
    gates_apart: bool = False  # in_proj_b and in_proj_a are a group of their own, never quantized

    @property
    def channels(self) -> int:
        """The width of the convolution: queries, keys and values."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def state_bytes(self) -> int:
        """A request's state, in float32: a matrix for each head, and the convolution's inputs."""
        return 4 * (self.value_heads * self.key_dim * self.value_dim + self.taps * self.channels)

    def groups(self, hidden: int) -> Groups:
        qkv, z, b, a, output = RECURRENT_PROJECTIONS
        values = self.value_heads * self.value_dim
        wide = {qkv: (self.channels, hidden), z: (values, hidden)}
        gates = dict.fromkeys((b, a), (self.value_heads, hidden))
        inputs = (
            {"in_proj": wide, "gates": gates} if self.gates_apart else {"in_proj": wide | gates}
        )
        return inputs | {"out": {output: (hidden, values)}}

    def tensors(self) -> dict[str, tuple[int, ...]]:
        """The size of each of its other tensors, by its name within the layer."""
        return {
            "linear_attn.conv1d.weight": (self.channels, 1, self.taps),
            "linear_attn.A_log": (self.value_heads,),
            "linear_attn.dt_bias": (self.value_heads,),
            RECURRENT_GAIN: (self.value_dim,),
        }


@frozen(kw_only=True)
class DenseMLP:
    width: int
    activation: Activation = "silu"

    def groups(self, hidden: int) -> Groups:
        both = dict.fromkeys(("gate_proj", "up_proj"), (self.width, hidden))
        return {"gate_up": both, "down": {"down_proj": (hidden, self.width)}}


@frozen(kw_only=True)
class ClampedGate:
    """gpt-oss's activation: (up + 1) * gate * sigmoid(alpha * gate), with both within `limit`."""

    alpha: float = 1.702
    limit: float = 7.0


@frozen(kw_only=True)
class Mixture:
    """A mixture of experts. A router picks some of its gated MLPs for each token, and sums them."""

    experts: int
    active: int  # the experts that one token uses
    width: int  # of one expert
    router: Literal["gate", "router"] = "gate"  # its module's name
    normalized: bool = True  # whether a token's weights are scaled to sum to 1
    clamp: ClampedGate | None = None  # None is SiLU
    biased: bool = False  # whether the experts have biases
    # gpt-oss's fused tensors are [experts, in, out], and their gate and up columns alternate.
    interleaved: bool = False
    mxfp4: bool = False  # the experts are held in MXFP4, whatever the other weights' format is

    def groups(self, hidden: int) -> Groups:
        return {"router": {self.router: (self.experts, hidden)}}

    def matrices(self, hidden: int) -> dict[str, tuple[int, int]]:
        """The (out, in) size of each of one expert's projections."""
        sizes = (self.width, hidden), (self.width, hidden), (hidden, self.width)
        return dict(zip(EXPERT_PROJECTIONS, sizes, strict=True))

    def expert_parameters(self, hidden: int) -> int:
        return 3 * self.width * hidden

    def most_used(self, tokens: int) -> int:
        """The experts whose weights a step of this many tokens reads, at the worst routing."""
        return min(self.experts, tokens * self.active)


@frozen
class LayerSpec:
    mixer: Attention | GatedDelta
    mlp: DenseMLP | Mixture


@frozen(kw_only=True)
class Norms:
    """The RMS norms of every layer, by their names in a checkpoint. None is no norm."""

    before_mixer: str | None = "input_layernorm"
    after_mixer: str | None = None  # of its output, before that joins the residual stream
    before_mlp: str | None = "post_attention_layernorm"
    after_mlp: str | None = None
    gain_offset: float = 0.0  # added to the saved gains of every norm in the model


@frozen(kw_only=True)
class Multipliers:
    embedding: float = 1.0
    residual: float = 1.0  # of what a mixer or an MLP adds to the residual stream
    logits: float = 1.0
    logit_cap: float | None = None  # a soft cap: cap * tanh(logits / cap)
    by_layer: bool = False  # each layer ends by multiplying the stream by its `layer_scalar`


@frozen(kw_only=True)
class LayerInputs:
    """Gemma 4's per-layer inputs: a second embedding, of which each layer gates in its own part."""

    width: int
    vocab: int

    def groups(self, hidden: int) -> Groups:
        return {
            "input_gate": {"per_layer_input_gate": (self.width, hidden)},
            "input_out": {"per_layer_projection": (hidden, self.width)},
        }
