"""The gated delta rule: the reference against its definition, and the kernels against that."""

import numpy as np
import pytest
import torch
from torch.nn.functional import conv1d, pad, silu, softplus

from halolib.architectures.layers import DenseMLP, GatedDelta, LayerSpec
from halolib.architectures.shapes import ModelShape
from halolib.batching import Limits
from halolib.executor.interface import InputBatch, Step
from halolib.executor.states import StepStates
from halolib.models.running.staging import StageWriter, allocate_stage, first_tokens
from halolib.models.running.states import allocate_states
from halolib.ops import activation, activation_triton, delta, delta_triton, rope, rope_triton
from halolib.ops.tensors import DeltaWeights, HeadNorm, LayerCache, Rotary
from tests.ops.cases import DEVICE, Staged, assert_close, each_dtype, heads_shape, randn

SMALL = GatedDelta(key_heads=1, value_heads=2, key_dim=12, value_dim=20)
QWEN_9B = GatedDelta(key_heads=16, value_heads=32, key_dim=128, value_dim=128)
QWEN_27B = GatedDelta(key_heads=16, value_heads=48, key_dim=128, value_dim=128)
PADDING = 3
each_backend = pytest.mark.parametrize(
    "recur", [delta.recur, delta_triton.recur], ids=["torch", "triton"]
)


def by_definition(x, spec, weights):
    """One request's outputs, a token at a time, in float64."""
    conv, log_rate, rate_bias, gain = (tensor.double() for tensor in weights[:4])
    heads, keys = spec.value_heads, spec.key_heads * spec.key_dim
    mixed, z, b, a = x.double().split([spec.channels, heads * spec.value_dim, heads, heads], 1)
    mixed = silu(conv1d(pad(mixed.T, (spec.taps - 1, 0)), conv, groups=spec.channels)).T
    state, outputs = mixed.new_zeros(heads, spec.key_dim, spec.value_dim), []
    for token, beta, rate in zip(mixed, b.sigmoid(), softplus(a + rate_bias), strict=True):
        both = token[: 2 * keys].view(2, spec.key_heads, 1, -1)
        both = both / (both.square().sum(-1, keepdim=True) + 1e-6).sqrt()
        q, k = both.repeat_interleave(heads // spec.key_heads, 1)
        state = state * (-log_rate.exp() * rate).exp()[:, None, None]
        error = token[2 * keys :].view(heads, 1, -1) - k @ state
        state = state + k.mT @ (beta[:, None, None] * error)
        outputs.append((q @ state)[:, 0] / spec.key_dim**0.5)
    out = torch.stack(outputs)
    out = out * (out.square().mean(-1, keepdim=True) + weights.eps).rsqrt() * gain
    return (out.flatten(1) * silu(z)).to(x.dtype)


class Layer:
    """One recurrent layer, whose slots start as NaN, and the inputs of some requests."""

    def __init__(self, recur, spec, dtype, lengths):
        self.recur, self.spec, heads = recur, spec, spec.value_heads
        mixer = LayerSpec(spec, DenseMLP(width=16))
        sizes = {"hidden": 16, "heads": 4, "kv_heads": 2, "head_dim": 16, "ffn": 16, "vocab": 16}
        specs = mixer, mixer, *heads_shape().specs
        self.shape = ModelShape(**sizes, layers=3, max_context=8192, specs=specs)
        self.states = allocate_states(self.shape, len(lengths) + 2, torch.device(DEVICE))
        self.states.slots.fill_(torch.nan)
        self.weights = DeltaWeights(
            conv=randn(spec.channels, 1, spec.taps, dtype=dtype, std=0.5),
            log_rate=torch.linspace(-6, 1, heads).to(DEVICE, dtype),
            rate_bias=randn(heads, dtype=dtype),
            gain=1 + randn(spec.value_dim, dtype=dtype, std=0.1),
            eps=1e-6,
        )
        width = spec.channels + heads * (spec.value_dim + 2)
        self.inputs = [randn(length, width, dtype=dtype) for length in lengths]

    def step(self, *chunks, saves=()):
        """Run (request, slot, start, count) chunks, and return each one's outputs."""
        rows, slots, starts, counts = np.array(chunks, np.int32).T.copy()
        tokens = int(counts.sum()) + PADDING
        limits = Limits(
            rows=len(self.inputs), context=8192, kv_pages=1, page_tokens=16, step_tokens=tokens,
            step_rows=len(rows),
        )  # fmt: skip
        host, stage = (allocate_stage(self.shape, limits, device=d) for d in ("cpu", DEVICE))
        states = StepStates.by_row(slots)._replace(saves=np.array(saves, np.int32).reshape(-1, 3))
        step = Step(rows, starts, counts, rows < 0, InputBatch.empty(limits), states=states)
        extent = StageWriter(host, self.shape, np.zeros((1, 2), np.int32), 4).write(step)
        stage.buffer.copy_(host.buffer)
        parts = [self.inputs[row][start : start + count] for row, _, start, count in chunks]
        x = pad(torch.cat(parts), (0, 0, 0, PADDING), value=torch.nan)
        out = x.new_zeros(tokens, self.spec.value_heads * self.spec.value_dim)
        work = first_tokens(stage.batch, tokens, extent.has_tiles).delta
        self.recur(x, self.weights, work, self.states.layers[1], out)
        assert not out[-PADDING:].any()
        return out[:-PADDING].split(counts.tolist())

    def check(self, *steps):
        """Run steps of (chunks, saves), and compare every output with the definition."""
        expected = [by_definition(x, self.spec, self.weights) for x in self.inputs]
        for chunks, saves in steps:
            for (row, _, start, count), out in zip(
                chunks, self.step(*chunks, saves=saves), strict=True
            ):
                assert_near(out, expected[row][start : start + count])
        assert all(part.isnan().all() for part in self.states.layers[0])  # the other layer's


def assert_near(ours, expected):
    if ours.dtype == torch.float32:
        torch.testing.assert_close(ours, expected, rtol=1e-3, atol=1e-3)
    else:  # A head that nearly cancels is scaled up by its norm, so compare whole tokens.
        errors = (ours - expected).float().norm(dim=1) / expected.float().norm(dim=1)
        assert errors.max() < 0.06 and errors.mean() < 0.02


@each_backend
@each_dtype
def test_any_split_into_chunks_and_decodes_gives_the_same_outputs(recur, dtype):
    Layer(recur, SMALL, dtype, [76, 7, 5]).check(
        ([(0, 2, 0, 70), (1, 0, 0, 1), (2, 1, 0, 2)], []),
        ([(1, 0, 1, 1), (0, 2, 70, 1), (2, 1, 2, 1)], []),
        ([(2, 1, 3, 2), (0, 2, 71, 2), (1, 0, 2, 4)], []),
        ([(0, 2, 73, 3), (1, 0, 6, 1)], []),
    )


@each_backend
@each_dtype
def test_a_request_goes_on_from_a_state_saved_inside_a_chunk(recur, dtype):
    """The first save is one token into its step, so it needs the inputs of the step before."""
    layer = Layer(recur, SMALL, dtype, [36, 0])
    layer.inputs[1] = layer.inputs[0]
    layer.check(
        ([(0, 0, 0, 15)], []),
        ([(0, 0, 15, 20)], [(0, 16, 1), (0, 32, 2)]),
        ([(0, 1, 16, 5), (1, 2, 32, 1)], []),
        ([(0, 0, 35, 1)], []),
    )


@each_backend
@each_dtype
def test_one_token_repeated_with_no_decay_stays_accurate(recur, dtype):
    layer = Layer(recur, SMALL, dtype, [64])
    layer.inputs[0][:] = layer.inputs[0][0].clone()
    layer.inputs[0][:, -4:] = torch.tensor([9.0, 9.0, -30.0, -30.0])  # beta is 1, and so is decay
    layer.check(([(0, 0, 0, 64)], []))


@each_backend
def test_a_nan_stays_in_its_own_request(recur):
    layer = Layer(recur, SMALL, torch.float32, [3, 3, 3])
    layer.inputs[0][:] = layer.inputs[2][:] = torch.nan
    outputs = layer.step(*[(row, row, 0, 3) for row in range(3)])
    assert_near(outputs[1], by_definition(layer.inputs[1], SMALL, layer.weights))
    assert outputs[0].isnan().all()


@pytest.mark.gpu
@pytest.mark.parametrize("spec", [QWEN_9B, QWEN_27B], ids=["9b", "27b"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_at_full_size_with_more_requests_than_programs(spec, dtype):
    others = range(1, 100)
    Layer(delta_triton.recur, spec, dtype, [2050, *[6] * len(others)]).check(
        ([(0, 0, 0, 1500), *[(n, n, 0, 4) for n in others]], [(0, 1008, 100)]),
        ([(0, 0, 1500, 549), *[(n, n, 4, 1) for n in others]], []),
        ([(0, 0, 2049, 1), *[(n, n, 5, 1) for n in others]], []),
        ([(0, 100, 1008, 100)], []),
    )


@each_dtype
@pytest.mark.parametrize("head_dim", [16, pytest.param(256, marks=pytest.mark.gpu)])
def test_attention_skips_each_querys_gate_and_applies_it_afterwards(dtype, head_dim):
    step = Staged([(0, 5), (20, 1), (3, 2)], heads_shape(head_dim=head_dim))
    padded, exact = step.projected((8 * head_dim, 2 * head_dim, 2 * head_dim), dtype)
    norm = HeadNorm(randn(head_dim), randn(head_dim), 1e-6)
    rotary, cache = Rotary(randn(32, head_dim // 4, dtype=dtype)), step.cache(dtype)
    own = LayerCache(cache.keys.clone(), cache.values.clone())
    queries = rope_triton.rope_and_cache(padded, norm, rotary, step.padded, own, True)
    expected = rope.rope_and_cache(exact, norm, rotary, step.batch, cache, True)
    assert_close(queries[: step.tokens], expected)
    assert_close(own.keys, cache.keys)
    assert_close(own.values, cache.values)
    out = randn(len(padded.base), 4 * head_dim, dtype=dtype)
    expected = out[: step.tokens].clone()
    activation_triton.gate_heads(padded, head_dim, out)
    activation.gate_heads(exact, head_dim, expected)
    assert_close(out[: step.tokens], expected)
