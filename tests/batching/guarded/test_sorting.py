import heapq

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from halolib.batching.guarded.sorting import counting_argsort, heap_pop, heap_push


@given(st.lists(st.integers(0, 5)))
def test_the_counting_sort_is_stable(values):
    keys = np.array(values, np.int64)
    assert counting_argsort(keys, 5).tolist() == keys.argsort(kind="stable").tolist()


@given(st.lists(st.tuples(st.integers(0, 5), st.booleans())))
def test_the_heap_pops_as_heapq_does(operations):
    ranks = np.array([rank for rank, _ in operations], np.float64)
    heap, expected = np.empty(len(ranks), np.int64), []
    for index, (rank, pops) in enumerate(operations):
        heap_push(heap, len(expected), ranks, index)
        heapq.heappush(expected, (rank, index))
        if pops:
            assert heap_pop(heap, len(expected), ranks) == heapq.heappop(expected)[1]
    while expected:
        assert heap_pop(heap, len(expected), ranks) == heapq.heappop(expected)[1]
