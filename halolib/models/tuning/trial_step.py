"""The synthetic step that the tuner times, and the memory that it runs in."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from halolib.architectures.formats import KVSpec
from halolib.architectures.shapes import ModelShape
from halolib.batching import Limits
from halolib.executor.interface import InputBatch, Step
from halolib.models.decoder import Memory
from halolib.models.rotary import FEWEST_POSITIONS
from halolib.models.running.memory import allocate_memory
from halolib.ops.tensors import PAGE_TOKENS

# Attention needs real work to do. Without any, some choices time as much as 15% too fast: not in
# attention itself, but in the products that launch early in a chain behind it.
_CONTEXT = FEWEST_POSITIONS


def trial_limits(tokens: int, rows: int) -> Limits:
    return Limits(
        rows=rows, context=_CONTEXT, kv_pages=rows * _CONTEXT // PAGE_TOKENS,
        page_tokens=PAGE_TOKENS, step_tokens=tokens, step_rows=rows,
    )  # fmt: skip


def trial_memory(shape: ModelShape, kv: KVSpec, limits: Limits, like: Tensor) -> Memory:
    """Its caches are zeroed. No step wrote the context, and a NaN there would upset a router."""
    memory = allocate_memory(shape, kv, limits, like, one_of_a_kind=True)
    memory.page_table.copy_(torch.from_numpy(_page_table(limits)))  # a step sends only new pages
    for cache in memory.caches:
        for part in cache:
            if isinstance(part, Tensor):
                part.zero_()
    return memory


def trial_step(tokens: int, limits: Limits, vocab: int, services: int) -> Step:
    """Decodes if there are enough rows, else short prompts. Each ends where the context does."""
    requests = tokens if tokens <= limits.rows else -(-tokens // limits.context)
    rows = np.arange(requests, dtype=np.int32)
    counts = np.bincount(np.arange(tokens) % requests).astype(np.int32)
    ids = np.random.default_rng(0).integers(vocab, size=(requests, limits.context), dtype=np.int32)
    zero = np.zeros_like(rows)
    input_batch = InputBatch(
        token_ids=ids, page_table=_page_table(limits), service=rows % services,
        temperature=zero.astype(np.float32), top_k=zero, top_p=zero.astype(np.float32),
        seed=zero.astype(np.uint64),
    )  # fmt: skip
    return Step(rows, limits.context - counts, counts, zero.astype(np.bool_), input_batch)


def _page_table(limits: Limits) -> NDArray[np.int32]:
    return np.arange(limits.kv_pages, dtype=np.int32).reshape(limits.rows, -1)
