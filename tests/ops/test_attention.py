import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from halolib.ops import attention, attention_triton, attention_work
from halolib.ops.tensors import PAGE_TOKENS, Attending
from tests.ops.cases import Staged, assert_close, each_dtype, heads_shape, randn

BATCHES = {
    "decodes": [(0, 1), (15, 1), (16, 1), (63, 1), (130, 1)],
    "split-decodes": [(1300, 1), (3, 1), (256, 1)],
    "mixed": [(0, 70), (300, 1), (97, 45), (5, 1), (63, 2)],
    "more-tiles-than-programs": [(i, 2) for i in range(12)],
}


PLAIN = Attending()


def poisoned_cache(staged, requests, dtype, window=None):
    """Random where a request has written and can still see, and NaN everywhere else."""
    cache = staged.cache(dtype)
    for row, (start, count) in enumerate(requests):
        every = torch.arange(staged.page_table.shape[1] * PAGE_TOKENS)
        unseen = every[(every >= start + count) | (every <= start - (window or 1 << 30))]
        for half in (cache.keys, cache.values):
            half[staged.page_table[row, unseen // PAGE_TOKENS], :, unseen % PAGE_TOKENS] = torch.nan
    return cache


def attend(module, queries, *arguments, how=PLAIN):
    out = torch.empty_like(queries).flatten(1)
    module.attend(queries, *arguments, out, how)
    return out


def check_kernel(requests, heads, dtype, how=PLAIN):
    staged = Staged(requests, heads_shape(*heads, how.window), itemsize=dtype.itemsize)
    cache = poisoned_cache(staged, requests, dtype, how.window)
    for _ in range(2):  # the second launch finds the counters as the first left them
        queries = randn(len(staged.padded.slots), heads[0], heads[2], dtype=dtype, std=2)
        ours = attend(attention_triton, queries, staged.padded, cache, staged.page_table, how=how)
        exact = queries[: staged.tokens]
        expected = attend(attention, exact, staged.batch, cache, staged.page_table, how=how)
        assert_close(ours[: staged.tokens], expected)


@each_dtype
@pytest.mark.parametrize("window", [None, 20, 290])
def test_windows_sinks_and_another_scale(window, dtype):
    how = Attending(scale=0.2, window=window, sinks=randn(4, dtype=dtype, std=3))
    check_kernel([(0, 70), (400, 1), (297, 45), (5, 1)], (4, 2, 16), dtype, how)
    check_kernel([(100, 40)], (4, 2, 16), dtype, how._replace(sinks=None))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("heads", [(16, 2, 64), (4, 2, 256), (8, 1, 512)], ids=str)
def test_other_head_sizes(heads, dtype):
    for window in (None, 128):
        check_kernel(
            [(0, 300), (1400, 1), (297, 45), (5, 1)], heads, dtype, Attending(window=window)
        )


@each_dtype
@pytest.mark.parametrize("heads", [(2, 2, 8), (7, 1, 48)], ids=str)
@pytest.mark.parametrize("name", BATCHES)
def test_kernel_equals_reference(name, heads, dtype):
    check_kernel(BATCHES[name], heads, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [(32, 8, 128), (28, 4, 128)], ids=str)
def test_kernel_equals_reference_at_full_size(heads):
    contexts = np.random.default_rng(0).lognormal(5, 1.5, 400).clip(0, 4000).astype(int)
    requests = [(context, 1) for context in contexts] + [(0, 700), (3000, 300)]
    check_kernel(requests, heads, torch.bfloat16)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.half], ids=str)
@pytest.mark.parametrize("heads", [(8, 1, 128), (10, 2, 128), (2, 2, 128)], ids=str)
def test_long_contexts_and_many_tiles_for_each_program(heads, dtype):
    chunks = [(127 * n, 2 + n) for n in range(30)] + [(128, 128), (9000, 150)]
    check_kernel([(32_000, 1), *chunks], heads, dtype)


def test_reference_equals_the_definition():
    requests = BATCHES["mixed"]
    staged = Staged(requests)
    cache = poisoned_cache(staged, requests, torch.float32)
    queries = randn(staged.tokens, 4, 16)
    ours = attend(attention, queries, staged.batch, cache, staged.page_table)
    for token, (row, position) in enumerate(
        zip(staged.batch.rows, staged.batch.positions, strict=True)
    ):
        keys, values = (
            half[staged.page_table[row]].transpose(0, 1).flatten(1, 2)[[0, 0, 1, 1], : position + 1]
            for half in (cache.keys, cache.values)
        )
        weights = (torch.einsum("hd,hpd->hp", queries[token], keys) / 4).softmax(1)
        assert_close(ours[token], torch.einsum("hp,hpd->hd", weights, values).flatten())


@given(
    st.lists(st.integers(1, 200_000), min_size=1, max_size=40), st.integers(1, 256), st.booleans()
)
def test_pieces_cover_each_context_once_and_fit_their_list(contexts, extra, fine):
    index = np.arange(len(contexts), dtype=np.int32)
    starts = np.array(contexts, np.int32) - 1
    pieces = np.zeros((2 * (len(contexts) + extra), attention_work.PIECE_FIELDS), np.int32)
    listed = attention_work.list_pieces(
        index, index, starts, np.ones_like(index), extra, fine, 1 << 30, pieces
    )
    assert listed <= len(contexts) + extra
    for row, context in enumerate(contexts):
        own = np.flatnonzero(pieces[:listed, 1] == row)
        _, _, begins, ends, eldest, siblings = pieces[own].T
        assert [*begins, context] == [0, *ends]
        assert (begins < ends).all()
        assert list(own) == list(range(eldest[-1], eldest[-1] + siblings[-1]))
