"""The kernels that read a projection, and the embedding, against their references."""

import pytest
import torch

from halolib.executor.interface import UNREAD
from halolib.ops.backends import reference_ops, triton_ops
from halolib.ops.tensors import HeadNorm, LayerCache, ResidualScale, Rotary
from tests.ops.cases import (
    DEVICE,
    FEW_RANKS,
    MANY_RANKS,
    Staged,
    assert_close,
    each_dtype,
    heads_shape,
    randn,
)

REFERENCE, KERNELS = reference_ops(), triton_ops()
SMALL = [(0, 19), (40, 1), (7, 3), (16, 1), (15, 2)]
LARGE = [*SMALL, (3, 270), (0, 30)]  # large steps get other tiles
each_batch = pytest.mark.parametrize(
    ("requests", "spans", "extras"),
    [
        (SMALL, [(0, 0)], False),
        (SMALL, FEW_RANKS, True),
        (SMALL, MANY_RANKS, False),
        ([*SMALL, (3, 50)], FEW_RANKS, True),
        (LARGE, MANY_RANKS, True),
    ],
    ids=["no-lora", "few-ranks", "many-ranks", "medium", "large"],
)


@each_dtype
@each_batch
@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
def test_activate(dtype, requests, spans, extras, activation):
    staged = Staged(requests, spans=spans)
    padded, exact = staged.projected((176, 176), dtype, extras=extras)
    ours = KERNELS.activate(padded, activation)[: staged.tokens]
    assert_close(ours, REFERENCE.activate(exact, activation))


@each_dtype
def test_finish_with_parts_of_any_width(dtype):
    staged = Staged(SMALL)
    padded, exact = staged.projected((80, 6, 130), dtype)
    assert_close(KERNELS.finish(padded)[: staged.tokens], REFERENCE.finish(exact))


@each_dtype
def test_an_update_with_its_own_norm_and_scales(dtype):
    staged = Staged(SMALL)
    gain, total = randn(304, std=0.3), ResidualScale(0.25, randn(1, dtype=dtype))
    residuals = randn(len(staged.padded.slots), 304, dtype=dtype).repeat(2, 1, 1)
    ours, expected = residuals[0], residuals[1, : staged.tokens]
    for ops, update, residual in zip(
        (KERNELS, REFERENCE), staged.projected((304,), dtype), (ours, expected), strict=True
    ):
        normed = ops.add_norm(residual, ops.norm_update(update, gain, 0.01), None, 0.01, total)
        assert normed.values is residual
    assert_close(ours[: staged.tokens], expected)


@each_dtype
@each_batch
def test_add_norm(dtype, requests, spans, extras):
    staged = Staged(requests, spans=spans)
    padded, exact = staged.projected((304,), dtype, extras=extras)
    n, gain = staged.tokens, randn(304, dtype=dtype, std=0.3)
    residual = randn(len(padded.base), 304, dtype=dtype)
    expected_residual = residual[:n].clone()
    ours = KERNELS.add_norm(residual, padded, gain, 0.01, ResidualScale())
    expected = REFERENCE.add_norm(expected_residual, exact, gain, 0.01, ResidualScale())
    assert_close(residual[:n], expected_residual)
    assert_close(ours.values[:n], expected.values)
    assert_close(ours.squares[:n].sum(1).to(dtype), expected.squares.sum(1).to(dtype))


@each_dtype
def test_rms_norm(dtype):
    x, gain = randn(5, 80, dtype=dtype, std=3)[:, 8:], randn(72, dtype=dtype)
    assert_close(KERNELS.rms_norm(x, gain, 0.1), REFERENCE.rms_norm(x, gain, 0.1))


@each_dtype
@each_batch
@pytest.mark.parametrize("head_dim", [24, 128])
def test_rope_and_cache_writes_only_the_batchs_slots(dtype, requests, spans, extras, head_dim):
    staged = Staged(requests, heads_shape(3, 1, head_dim), spans)
    padded, exact = staged.projected((3 * head_dim, head_dim, head_dim), dtype, extras=extras)
    gains = randn(2, head_dim, dtype=dtype, std=0.5)
    norm = HeadNorm(*gains, 0.01) if extras else None
    angles = randn(300, head_dim // 2, std=3)
    rotary = Rotary(torch.cat([angles.cos(), angles.sin()], 1).to(dtype))
    cache = staged.cache(dtype)
    expected_cache = LayerCache(*(half.clone() for half in cache[:2]))
    ours = KERNELS.rope_and_cache(padded, norm, rotary, staged.padded, cache)
    expected = REFERENCE.rope_and_cache(exact, norm, rotary, staged.batch, expected_cache)
    assert_close(ours[: staged.tokens], expected)
    assert_close(torch.stack(cache[:2]), torch.stack(expected_cache[:2]))


@each_dtype
@pytest.mark.parametrize(
    ("parts", "head_dim", "rotated"),
    [((4, 2, 2), 32, 24), ((4, 2), 32, 32), ((4,), 32, 8), ((4, 2, 2), 32, 0), ((2, 1), 512, 512)],
    ids=["partial", "values-from-keys", "shared-cache", "no-rope", "wide"],
)
def test_rope_and_cache_for_other_families(dtype, parts, head_dim, rotated):
    staged = Staged(SMALL, heads_shape(parts[0], parts[0] // 2, head_dim))
    padded, exact = staged.projected(tuple(heads * head_dim for heads in parts), dtype)
    norm, angles = (
        HeadNorm(*randn(2, head_dim, std=0.5), 0.01, of_values=True),
        randn(50, rotated // 2),
    )
    rotary = (
        Rotary(torch.cat([angles.cos(), angles.sin()], 1).to(dtype), randn(50, std=0.5))
        if rotated
        else None
    )
    cache = staged.cache(dtype)
    expected_cache = LayerCache(*(half.clone() for half in cache[:2]))
    ours = KERNELS.rope_and_cache(padded, norm, rotary, staged.padded, cache)
    expected = REFERENCE.rope_and_cache(exact, norm, rotary, staged.batch, expected_cache)
    assert_close(ours[: staged.tokens], expected)
    assert_close(torch.stack(cache[:2]), torch.stack(expected_cache[:2]))


@pytest.mark.parametrize("ops", [REFERENCE, KERNELS], ids=lambda ops: ops.name)
def test_embed_takes_unread_tokens_from_the_device_and_updates_the_page_table(ops):
    staged = Staged([(15, 2), (40, 1)], padding=3 if ops is KERNELS else 0)
    batch, table = staged.padded, randn(64, 24)
    batch.token_ids[2] = UNREAD
    last_tokens = torch.tensor([7, 9], dtype=torch.int32, device=DEVICE)
    pages, out = torch.full_like(staged.page_table, -1), randn(len(batch.slots), 24)
    ops.embed(table, batch, last_tokens, pages, out)
    assert torch.equal(out[:3], table[[*staged.input_batch.token_ids[0, 15:17].tolist(), 9]])
    written = torch.tensor([[True, True, False], [False, False, True]], device=DEVICE)
    assert torch.equal(pages, staged.page_table.where(written, -1))
