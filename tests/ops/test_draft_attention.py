"""The kernel for decodes with drafts. To the reference, each is just a short chunk."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from halolib.ops import attention, attention_triton, attention_work
from halolib.ops.tensors import Attending
from tests.ops.cases import Staged, assert_close, each_dtype, heads_shape, randn
from tests.ops.test_attention import PLAIN, attend, poisoned_cache
from tests.ops.test_fp8_cache import check_attention
from tests.ops.test_quantized import every_dtype


def check_kernel(decodes, heads, dtype, how=PLAIN, chunks=()):
    """`decodes` are (position, drafts); None is as many as the tile holds."""
    shape = heads_shape(*heads, how.window)
    most = attention_work.drafts_in_tile(shape.attention_kinds[0], dtype.itemsize)
    drafts = [most if count is None else min(count, most) for _, count in decodes]
    requests = [(start, 1 + count) for (start, _), count in zip(decodes, drafts, strict=True)]
    requests += chunks
    staged = Staged(requests, shape, drafts=drafts + [0] * len(chunks), itemsize=dtype.itemsize)
    assert staged.padded.has_drafts
    staged.padded.rows[staged.tokens :] = staged.batch.rows[-1]  # as an earlier step may leave it
    cache = poisoned_cache(staged, requests, dtype, how.window)
    for batch in (staged.padded, staged.batch):  # the second finds the counters as they were left
        queries = randn(len(batch.slots), heads[0], heads[2], dtype=dtype, std=2)
        ours = attend(attention_triton, queries, batch, cache, staged.page_table, how=how)
        exact = queries[: staged.tokens]
        expected = attend(attention, exact, staged.batch, cache, staged.page_table, how=how)
        assert_close(ours[: staged.tokens], expected)


@each_dtype
@pytest.mark.parametrize("heads", [(2, 2, 8), (7, 1, 48)], ids=str)
def test_kernel_equals_reference(heads, dtype):
    decodes = [(0, 3), (62, None), (20, 0), (255, 4), (600, None)]
    check_kernel(decodes, heads, dtype, chunks=[(97, 20)])


def test_a_lone_request_in_float32_is_spread_over_pieces_and_parts_of_its_tile():
    staged = Staged([(239, 16)], heads_shape(3, 1, 16), drafts=[15], itemsize=4)
    assert staged.batch.work[0].counts[0] == 4
    check_kernel([(239, None)], (3, 1, 16), torch.float32)


@each_dtype
@pytest.mark.parametrize("window", [3, 290])
def test_windows_and_sinks(window, dtype):
    how = Attending(scale=0.2, window=window, sinks=randn(2, dtype=dtype, std=3))
    check_kernel([(405, None), (1, 5), (285, 9)], (2, 1, 16), dtype, how)


@every_dtype
def test_an_fp8_cache_with_a_key_bias(dtype):
    check_attention([(300, 5), (5, 1), (14, 3)], (3, 1, 48), dtype, biased=True, drafts=[4, 0, 2])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "heads",
    [(32, 8, 128), (28, 4, 128), (8, 8, 128), (9, 3, 64), (64, 8, 64), (4, 2, 256), (8, 1, 512)],
    ids=str,
)
def test_full_sizes(heads, dtype):
    contexts = np.random.default_rng(0).lognormal(5, 1.5, 150).clip(0, 4000).astype(int)
    many = [(context, n % 5) for n, context in enumerate(contexts)]
    for window in (None, 1024):
        check_kernel(many, heads, dtype, Attending(window=window), chunks=[(700, 50)])
        check_kernel([(20_000, None)], heads, dtype, Attending(window=window))


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "biased"), [((32, 8, 128), False), ((28, 4, 128), True)])
def test_an_fp8_cache_at_full_size(heads, biased):
    requests = [(131 * n, 5) for n in range(30)]
    check_attention(requests, heads, torch.bfloat16, biased, drafts=[4] * 30)


@given(
    st.lists(st.integers(1, 200_000), min_size=1, max_size=40),
    st.integers(1, 256),
    st.sampled_from([300, 4096, None]),
    st.sampled_from([2, 4]),
)
def test_the_pieces_that_need_partials_fit_them_and_outlast_any_shift(
    contexts, extra, window, itemsize
):
    fine = attention_work.splits_finely(heads_shape(window=window).attention_kinds[0], itemsize)
    window = window or 1 << 30
    index = np.arange(len(contexts), dtype=np.int32)
    starts = np.array(contexts, np.int32) - 1
    pieces = np.zeros((len(contexts) + extra, attention_work.PIECE_FIELDS), np.int32)
    ones = np.ones_like(index)
    listed = attention_work.list_pieces(index, index, starts, ones, extra, fine, window, pieces)
    pieces = pieces[:listed]
    attention_work.extend_pieces(pieces, 3 * ones)
    assert (pieces[2 * extra :, 5] == 1).all()
    for row, context in enumerate(contexts):
        _, _, begins, ends, _, _ = pieces[pieces[:, 1] == row].T
        assert [*begins, context + 3] == [max(context - window, 0), *ends]
        assert len(begins) == 1 or ends[0] - begins[0] > 2 * attention_work.MAX_DRAFTS
        assert begins[-1] < context  # so that every query sees a key of the last piece
