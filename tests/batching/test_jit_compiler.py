"""The shortcuts in compiling must not free an array early, leak one, or misread an index."""

import gc
import os
import subprocess
import sys
import tracemalloc

import numpy as np

from halolib.batching.jit_compiler import entry_njit
from halolib.slack import SLO
from tests.batching.guarded.served import H100, Served, stream

PROGRAM = """
from typing import NamedTuple
import numpy as np
from numba.core.runtime import rtsys
from halolib.batching.jit import inner
from halolib.batching.jit_compiler import entry_njit

class Pair(NamedTuple):
    left: np.ndarray
    right: np.ndarray

@inner
def made(size):
    return Pair(np.full(size, 1.0), np.full(size, 2.0))

@inner
def same(pair):
    return pair

@inner
def tail(pair):
    return pair.right[1:]

@inner
def remade(pair):
    pair = made(len(pair.left))
    return pair.left[0]

@inner
def first(pair, index):
    return pair.left[index:][0]

@inner
def picked(pair, indices):
    return pair.right[indices][0]

@entry_njit
def run(size, indices):
    kept, view = same(made(size)), tail(made(size))
    for _ in range(8):
        np.full(size, 9.0)  # This would reuse memory that was freed early.
    values = first(kept, 0) + first(kept, 1) + first(kept, size - 1)
    return values, view.sum(), remade(kept), picked(kept, indices)

print(*run(4, np.arange(2)))
stats = rtsys.get_allocation_stats()
print(stats.alloc - stats.free, len(first._inner_dispatcher.overloads))
"""


def test_arrays_live_as_long_as_they_are_used_and_a_literal_compiles_nothing_more():
    env = os.environ | {"NUMBA_NRT_STATS": "1", "NUMBA_DISABLE_JIT": "0"}
    output = subprocess.check_output([sys.executable, "-c", PROGRAM], env=env, text=True)
    assert output.split() == ["3.0", "6.0", "1.0", "2.0", "0", "1"]


def test_a_running_server_leaks_no_array():
    def traced_bytes(seconds):
        requests = stream(0, 100, 1000 * seconds, prompt=300, output=40)
        Served([SLO(1000, 50)], H100, requests)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    traced_bytes(1)
    tracemalloc.start()
    try:
        before, after = traced_bytes(1), traced_bytes(10)
    finally:
        tracemalloc.stop()
    assert after - before < 100_000  # One leaked ledger for each step would be many megabytes.


def test_a_negative_constant_index_still_counts_from_the_end():
    def last_values(grid, row):
        end = -1
        grid[row, -1] += 100
        return grid[row, -1], grid[-1, row], grid[row][-1], grid[row][end], grid[row, -row:][0]

    expected = last_values(np.arange(12).reshape(3, 4), 1)
    assert entry_njit(last_values)(np.arange(12).reshape(3, 4), 1) == expected


def test_a_checked_function_takes_any_negative_index():
    assert entry_njit(lambda values, i: values[i], boundscheck=True)(np.arange(4), -1) == 3
