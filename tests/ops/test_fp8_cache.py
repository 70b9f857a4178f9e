"""The FP8 KV cache: what its rounding costs, and the kernels that write and read it."""

import pytest
import torch

from halolib.architectures.formats import KVSpec
from halolib.architectures.rope import Rope
from halolib.models.rotary import rotary_table
from halolib.ops import kv_cache, rope_triton
from halolib.ops.backends import reference_ops, triton_ops
from halolib.ops.devices import has_fp8
from halolib.ops.tensors import PAGE_TOKENS, Attending, KeyBias, Projected, Rotary
from tests.ops.cases import DEVICE, Staged, assert_close, each_dtype, heads_shape, randn
from tests.ops.test_quantized import every_dtype, relative_error

REFERENCE, KERNELS = reference_ops(), triton_ops()
MIXED = [(0, 40), (300, 1), (97, 21), (5, 1)]


def empty_cache(staged, like, kv_dtype="fp8", key_bias=None):
    """A cache whose unwritten scales are NaN, as new memory may be."""
    kv = KVSpec.of(staged.shape, kv_dtype)
    (cache,) = kv_cache.allocate_caches(kv, staged.pages, like)
    if kv.scaled:
        cache.scales.fill_(torch.nan)
        assert sum(part.nbytes for part in cache[:3]) == kv.token_bytes * staged.pages * PAGE_TOKENS
    return cache._replace(key_bias=key_bias)


def rotary_of(staged, dtype):
    return rotary_table(Rope(), staged.shape.head_dim, 4096).to(DEVICE, dtype)


def attend(ops, queries, batch, cache, page_table):
    out = torch.empty_like(queries).flatten(1)
    ops.attend(queries, batch, cache, page_table, out, Attending())
    return out


def check_attention(requests, heads, dtype, biased, drafts=None):
    staged = Staged(requests, heads_shape(*heads), drafts=drafts, itemsize=dtype.itemsize)
    bias = KeyBias(randn(heads[1] * heads[2], dtype=dtype, std=0.3), rotary_of(staged, dtype))
    cache = empty_cache(staged, bias.bias, key_bias=bias if biased else None)
    for row, (start, count) in enumerate(requests):
        at = torch.arange(start + count, device=DEVICE)
        slots = staged.page_table[row, at // PAGE_TOKENS] * PAGE_TOKENS + at % PAGE_TOKENS
        sizes = 1.3 ** randn(2, len(at), heads[1], 1)
        kv_cache.write(cache, slots, *(randn(2, len(at), *heads[1:], std=0.6) * sizes))
    queries = randn(len(staged.padded.slots), heads[0], heads[2], dtype=dtype, std=2)
    ours = attend(KERNELS, queries, staged.padded, cache, staged.page_table)
    exact = queries[: staged.tokens].float()
    expected = attend(REFERENCE, exact, staged.batch, cache, staged.page_table)
    assert_close(ours[: staged.tokens], expected.to(dtype))


@every_dtype
@pytest.mark.parametrize(("heads", "biased"), [((2, 2, 8), False), ((6, 2, 48), True)], ids=str)
def test_attention_equals_the_reference(heads, biased, dtype):
    check_attention(MIXED, heads, dtype, biased)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("heads", "biased"), [((32, 8, 128), False), ((28, 4, 128), True)], ids=str
)
def test_attention_equals_the_reference_at_full_size(heads, biased):
    requests = [(31 * n, 1) for n in range(100)] + [(0, 700), (3000, 300)]
    check_attention(requests, heads, torch.bfloat16, biased)


def read_back(cache, batch):
    return torch.stack(kv_cache.read(cache, batch.slots // PAGE_TOKENS, batch.positions))


@each_dtype
@pytest.mark.parametrize("native", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("biased", [False, True])
def test_the_kernel_writes_what_the_reference_does(dtype, native, biased, monkeypatch):
    monkeypatch.setattr(rope_triton, "has_fp8", lambda device: native and has_fp8(device))
    staged = Staged(MIXED, heads_shape(4, 2, 24))
    padded, exact = staged.projected((96, 48, 48), dtype)
    rotary = rotary_of(staged, dtype)
    bias = KeyBias(exact.bias[96:144], rotary) if biased else None
    ours, expected = (empty_cache(staged, rotary, key_bias=bias) for _ in range(2))
    queries = KERNELS.rope_and_cache(padded, None, Rotary(rotary), staged.padded, ours)
    assert_close(
        queries[: staged.tokens],
        REFERENCE.rope_and_cache(exact, None, Rotary(rotary), staged.batch, expected),
    )
    # A last bit's difference may round a few numbers the other way. Truncating would give 0.05.
    assert relative_error(*(read_back(cache, staged.batch) for cache in (ours, expected))) < 0.004
    assert torch.equal(ours.scales.isnan(), expected.scales.isnan())


@pytest.mark.parametrize("ops", [REFERENCE, KERNELS], ids=lambda ops: ops.name)
@pytest.mark.parametrize("column", [70, 100], ids=["key", "value"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_nan_in_the_cache_reaches_its_own_request_alone(ops, column):
    staged = Staged([(0, 1), (0, 1)], padding=0)
    qkv, rotary = Projected(randn(2, 128), (64, 32, 32), None, None, None), rotary_of(staged, None)
    qkv.base[0, column] = torch.nan
    cache = empty_cache(staged, rotary)
    queries = ops.rope_and_cache(qkv, None, Rotary(rotary), staged.batch, cache)
    out = attend(ops, queries, staged.batch, cache, staged.page_table)
    assert out.isnan().any(1).tolist() == [True, False]


@pytest.mark.parametrize("outlier", ["bias", "channel"])
def test_outliers_in_keys_cost_no_more_than_plain_keys(outlier):
    staged = Staged([(0, 200)], heads_shape(2, 1, 32), padding=0)
    base, bias, rotary = randn(200, 128), torch.zeros(128, device=DEVICE), rotary_of(staged, None)

    def error(key_bias):
        outs = []
        for cache in (
            empty_cache(staged, base, "fp8", key_bias),
            empty_cache(staged, base, "float32"),
        ):
            qkv = Projected(base, (64, 32, 32), None, None, bias)
            queries = REFERENCE.rope_and_cache(qkv, None, Rotary(rotary), staged.batch, cache)
            outs.append(attend(REFERENCE, queries, staged.batch, cache, staged.page_table))
        return relative_error(*outs)

    plain = error(None)
    assert plain < 0.05
    if outlier == "bias":  # in a slow pair and in one that turns five times over this context
        bias[[64 + 15, 64 + 3]] = torch.tensor([400.0, 30.0], device=DEVICE)
        assert error(None) > 5 * plain
    else:
        base[:, [64 + 5, 64 + 21]] *= 1000
        base[:, [5, 21, 32 + 5, 32 + 21]] /= 1000
    assert error(KeyBias(bias[64:96], rotary)) < 1.5 * plain
