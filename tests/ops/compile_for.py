"""Compile the kernels that only a GPU runs, without one.

The arguments are a compute capability, a weight format and a KV dtype: `90 int4 bfloat16`.
It prints each kernel's matmul instructions and waits for them, as JSON.
"""

import json
import re
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from halolib.ops import devices, launch_triton

KERNELS = {}


class Driver:
    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", int(sys.argv[1]), 32)


def compile_only(self, *args, grid, warmup, run=JITFunction.run, **options):
    kernel = run(self, *args, grid=grid, warmup=True, **options)
    sass = kernel.asm["sass"]
    KERNELS[kernel.name] = {
        "matmuls": len(re.findall(r"[HQ]G?MMA\.", sass)),
        "waits": sass.count("WARPGROUP.DEPBAR"),
        "prefetches": kernel.asm["ptx"].count("prefetch.global"),
        "spills": sass.count("STL"),
        "shared_bytes": kernel.metadata.shared,
    }


def compile_for_card():
    triton.runtime.driver.set_active(Driver())
    JITFunction.run = compile_only
    hopper = sys.argv[1] == "90"
    devices.has_fp8 = devices.is_hopper = lambda _: hopper
    launch_triton.early_launch = lambda _: {"EARLY": hopper}


def main():
    compile_for_card()

    from halolib.architectures.formats import NAMED_FORMATS, KVSpec
    from halolib.ops import backends, kv_cache, quantized, strategies
    from halolib.ops.tensors import Attending, Batch, Linear, Normed, Rotary, WorkLists
    from halolib.partition.tuning_plan import Choice

    ops, like = backends.triton_ops(), torch.empty(0, dtype=torch.bfloat16)
    ints = torch.zeros(64, 16, dtype=torch.int32)
    weight = quantized.allocate_quantized(NAMED_FORMATS[sys.argv[2]], 768, 512, like)
    linear = Linear(like.new_empty(0, 512), (512, 128, 128), None, None, weight)
    x = Normed(like.new_empty(64, 512))
    qkv = strategies.project(ops, Choice(own_product=True), x, linear, ints)
    (cache,) = kv_cache.allocate_caches(KVSpec(sys.argv[3], ((1, 128),)), 16, like)
    batch = Batch(*[ints] * 5, (WorkLists(ints, ints, ints),))
    queries = ops.rope_and_cache(qkv, None, Rotary(like.new_empty(64, 128)), batch, cache)
    ops.attend(queries, batch, cache, ints, queries.flatten(1), Attending())
    quantized_matmul = KERNELS["_matmul"]  # the plain one has the same name
    ops.matmul(x.values, like.new_empty(768, 512), like.new_empty(64, 768))
    print(json.dumps(KERNELS | {"_matmul": quantized_matmul, "plain": KERNELS["_matmul"]}))


if __name__ == "__main__":
    main()
