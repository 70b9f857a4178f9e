"""A counting sort and a heap. Numba's own sorts and `heapq` take seconds to compile."""

import numpy as np

from halolib.batching.jit import inner
from halolib.batching.table import Floats, Ints


@inner
def counting_argsort(keys: Ints, greatest: int) -> Ints:
    """The indices that sort `keys`, which lie from 0 to `greatest`. Ties keep their order."""
    places, order = np.zeros(greatest + 2, np.int64), np.empty(len(keys), np.int64)
    for key in keys:
        places[key + 1] += 1
    for key in range(greatest):
        places[key + 1] += places[key]
    for i, key in enumerate(keys):
        order[places[key]] = i
        places[key] += 1
    return order


@inner
def heap_push(heap: Ints, size: int, ranks: Floats, index: int) -> None:
    """Add to `heap[:size]`, a heap of indices with the least rank, then index, at its top."""
    while size and _before(ranks, index, heap[(size - 1) // 2]):
        heap[size], size = heap[(size - 1) // 2], (size - 1) // 2
    heap[size] = index


@inner
def heap_pop(heap: Ints, size: int, ranks: Floats) -> int:
    """Remove the top of `heap[:size]`, and return it."""
    top, last, place, child = heap[0], heap[size - 1], 0, 1
    while child < size - 1:
        child += _before(ranks, heap[child + 1], heap[child])
        if not _before(ranks, heap[child], last):
            break
        heap[place], place, child = heap[child], child, 2 * child + 1
    heap[place] = last
    return top


@inner
def _before(ranks: Floats, first: int, second: int) -> bool:
    return ranks[first] < ranks[second] or (ranks[first] == ranks[second] and first < second)
