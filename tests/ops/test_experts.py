import re

import numpy as np
import pytest
import torch
from attrs import evolve

from halolib.architectures.expert_tensors import expert_tensors, is_mxfp4
from halolib.architectures.formats import NAMED_FORMATS, WeightFormat
from halolib.architectures.layers import EXPERT_PROJECTIONS, ClampedGate, LayerSpec, Mixture
from halolib.architectures.shapes import NAMED_SHAPES
from halolib.architectures.shards import Shard
from halolib.models.expert_weights import allocate_experts, store_experts
from halolib.ops import experts_triton, mxfp4, mxfp4_triton, routing_triton
from halolib.ops.backends import reference_ops
from halolib.ops.experts import mix_experts, route
from halolib.ops.lora import finish
from halolib.ops.strategies import project
from halolib.ops.tensors import Linear, Normed, Projected
from halolib.partition.tuning_plan import Choice
from tests.ops.cases import DEVICE, assert_close, each_dtype, heads_shape, randn

QWEN = Mixture(experts=5, active=2, width=24)
GPT_OSS = Mixture(
    experts=3, active=2, width=32, router="router", clamp=ClampedGate(limit=1.0), biased=True,
    interleaved=True, mxfp4=True,
)  # fmt: skip
SPANS = [(0, 0), (0, 2), (2, 20), (20, 40), (40, 48)]  # the fourth adapter leaves the experts alone
RANKS = 48


def random_experts(mixture, hidden, dtype, format=None, *, lora=True):
    base = heads_shape()
    shape = evolve(base, hidden=hidden, specs=(LayerSpec(base.specs[0].mixer, mixture),))
    adapted = [(0, name) for name in EXPERT_PROJECTIONS if lora]
    experts = allocate_experts(Shard(shape), 0, RANKS, adapted, randn(0, dtype=dtype), format)
    for name, size in expert_tensors(mixture, hidden, 0).items():
        if is_mxfp4(name):
            least = 124 - hidden.bit_length() // 2
            bounds = (0, 256) if name.endswith("blocks") else (least, least + 3)
            tensor = torch.randint(*bounds, size, dtype=torch.uint8, device=DEVICE)
        else:
            tensor = randn(*size, dtype=dtype, std=size[-1] ** -0.5)
        store_experts(experts, 0, name, tensor)
    if lora:
        for stacked in (experts.gate_up, experts.down):
            stacked.lora_a.normal_(0, stacked.inputs**-0.5)
            stacked.lora_b.normal_(0, 0.1)
        experts.adapted[:20], experts.adapted[40:] = 1, 1
    return experts


def random_step(experts, tokens, dtype, padding=0):
    """The arguments of `mix_experts`, with the tokens in order of adapter."""
    count, hidden, lora = experts.mixture.experts, experts.down.width, experts.adapted is not None
    x = Normed(randn(tokens, hidden, dtype=dtype), randn(tokens, 3).square() / 3 + 0.5)
    which = np.sort(np.arange(2, 2 + tokens) % len(SPANS))
    spans = torch.tensor(SPANS, dtype=torch.int32, device=DEVICE)[which]
    weight = randn(count + RANKS * lora, hidden, dtype=dtype, std=hidden**-0.5)
    lora_b = randn(RANKS, count, dtype=dtype, std=0.2) if lora else None
    linear = Linear(weight, (count,), randn(count, dtype=dtype, std=0.1), lora_b)
    slots = torch.arange(tokens, dtype=torch.int32, device=DEVICE)
    slots[tokens - padding :] = -1
    return x, project(reference_ops(), Choice(), x, linear, spans), experts, spans, slots


@each_dtype
@pytest.mark.parametrize(
    ("mixture", "format", "tokens", "lora"),
    [
        (QWEN, None, 1, False),
        (evolve(QWEN, normalized=False), None, 21, True),
        (QWEN, NAMED_FORMATS["fp8"], 3, False),
        (QWEN, WeightFormat("int4", 32), 3, False),
        (GPT_OSS, None, 7, True),
        (GPT_OSS, None, 1, False),
    ],
)
def test_the_kernels_match_the_reference(mixture, format, tokens, lora, dtype):
    experts = random_experts(mixture, 160 if mixture.mxfp4 else 48, dtype, format, lora=lora)
    step = random_step(experts, tokens, dtype, padding=tokens // 3)
    assert_close(experts_triton.mix_experts(*step), mix_experts(*step))


@pytest.mark.parametrize("tokens", [16, 70])
def test_each_expert_lists_its_pairs_in_order_within_the_grid(tokens, monkeypatch):
    monkeypatch.setattr(routing_triton, "_SCAN_TOKENS", 32)
    experts = random_experts(QWEN, 16, torch.float32, lora=False)
    _, _, _, spans, slots = random_step(experts, tokens, torch.float32, padding=2)
    logits = randn(tokens, QWEN.experts).round()  # with many ties
    logits[:, 3] += 9  # and one expert that every token takes
    router = Projected(logits, (QWEN.experts,), None, None, None)
    routing = routing_triton.route(router, experts, spans, slots)
    chosen = route(finish(router), QWEN)[1][:-2].flatten()
    for expert, count in enumerate(routing.counts.tolist()):
        assert routing.pairs[expert, :count].tolist() == (chosen == expert).nonzero()[:, 0].tolist()
    assert (-(-routing.counts // 16)).sum() <= routing_triton.most_tiles(routing, 16)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_an_overflow_stays_in_its_own_token_and_adapter():
    experts = random_experts(evolve(QWEN, experts=2), 16, torch.float32)
    x, router, *rest = random_step(experts, 5, torch.float32)
    before = experts_triton.mix_experts(x, router, *rest)
    router.base[0, 1] = torch.nan
    experts.gate_up.lora_a[:, :2] = 3e38  # the second token's adapter
    experts.down.lora_a[:, 20:40] = 3e38  # what an earlier adapter left in the fourth's ranks
    after = experts_triton.mix_experts(x, router, *rest)
    assert not after[:2].isfinite().any()
    assert torch.equal(after[2:], before[2:])


def test_the_ptx_widens_every_word_as_the_reference_does():
    """The interpreter cannot run inline PTX, so run its integer instructions here."""
    words = torch.arange(1 << 16)
    weight = mxfp4.Mxfp4(128, words.short().view(1, -1, 32), torch.full((1, 2048, 4), 127))
    expected = mxfp4.widen_mxfp4(weight, slice(None)).view(-1, 4, 32).transpose(0, 1).flatten(1)
    instructions = {
        "shl": lambda a, n: a << n & 0xFFFFFFFF,
        "shr": lambda a, n: a >> n,
        "and": lambda a, b: a & b,
        "lop3": lambda a, b, c, table: {0xEA: a & b | c}[table],
        "mov": lambda a: a,
    }
    for number in range(4):
        registers = {"$1": words | words.flip(0) << 16}
        for name, target, sources in re.findall(
            r"(\w+)\.b32 (\w+), ([^;]+);", mxfp4_triton.bfloat16_code(number)
        ):
            values = (registers[s] if s in registers else int(s, 0) for s in sources.split(", "))
            registers[target] = instructions[name](*values)
        for half in (registers["bits"], registers["bits"].flip(0) >> 16):
            assert torch.equal(
                half.short().view(torch.bfloat16).double() * 2.0**126, expected[number].double()
            )


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "format", "lora"),
    [
        ("qwen3-30b-a3b", None, False),
        ("qwen3-30b-a3b", None, True),
        ("qwen3-30b-a3b", WeightFormat("fp8", 128), False),
        ("qwen3-30b-a3b", NAMED_FORMATS["int4"], True),
        ("gpt-oss-20b", None, False),
        ("gpt-oss-20b", None, True),
    ],
)
def test_a_full_layer_replays_in_a_graph_with_new_routing(name, format, lora):
    shape, dtype = NAMED_SHAPES[name], torch.bfloat16
    experts = random_experts(shape.mixtures[0], shape.hidden, dtype, format, lora=lora)
    for tokens in (1, 8, 64, 256, 512, 4096):
        step = random_step(experts, tokens, dtype, padding=tokens // 8)
        # Without its LoRA, both sides rank the very same logits, so near ties fall alike.
        step = step[0], step[1]._replace(lora=None, bias=None), *step[2:]
        experts_triton.mix_experts(*step)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = experts_triton.mix_experts(*step)
        step[1].base.normal_()
        graph.replay()
        first, expected = out.clone(), mix_experts(*step)
        assert (first - expected).float().norm() <= 0.01 * expected.float().norm()
        graph.replay()
        assert torch.equal(out, first)
