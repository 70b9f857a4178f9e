"""Random inputs for comparing a kernel with its reference: on the GPU, or in the interpreter."""

import numpy as np
import pytest
import torch

from halolib.architectures.layers import Attention, DenseMLP, LayerSpec
from halolib.architectures.rope import Rope
from halolib.architectures.shapes import ModelShape
from halolib.batching import Limits
from halolib.executor.interface import Drafts, InputBatch, Step
from halolib.models.running.staging import StageWriter, allocate_stage, first_samples, first_tokens
from halolib.ops.backends import reference_ops
from halolib.ops.strategies import project
from halolib.ops.tensors import PAGE_TOKENS, LayerCache, Linear, Normed, Scales
from halolib.partition.tuning_plan import Choice

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# The interpreter has no arithmetic for bfloat16.
each_dtype = pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)], ids=str
)
FEW_RANKS = [(0, 0), (0, 2), (2, 16), (16, 32)]  # one block of ranks holds them all
MANY_RANKS = [(0, 0), (0, 8), (8, 22), (22, 150), (150, 160)]


def randn(*size, dtype=torch.float32, std=1.0):
    return (torch.randn(size) * std).to(DEVICE, dtype)


def assert_close(ours, reference):
    tolerance = 1e-4 if reference.dtype == torch.float32 else 3e-2
    torch.testing.assert_close(ours, reference, rtol=tolerance, atol=tolerance)


def heads_shape(heads=4, kv_heads=2, head_dim=16, window=None):
    sizes = {"heads": heads, "kv_heads": kv_heads, "head_dim": head_dim}
    spec = LayerSpec(Attention(**sizes, rope=Rope(), window=window), DenseMLP(width=64))
    return ModelShape(
        hidden=64, layers=1, ffn=64, vocab=64, max_context=4096, specs=(spec,), **sizes
    )


class Staged:
    """A step of (start, count) requests on shuffled pages, written as the runner writes it."""

    def __init__(
        self, requests, shape=None, spans=FEW_RANKS, padding=3, drafts=None, itemsize=2, **sampling
    ):
        """Of each request's tokens, the last `drafts[i]` are drafts."""
        self.shape = shape or heads_shape()
        starts, counts = np.array(requests, np.int32).T.copy()
        rows, width = len(requests), -(-(starts + counts).max() // PAGE_TOKENS)
        self.tokens, self.pages = int(counts.sum()), rows * width
        rng = np.random.default_rng(0)
        options = {"temperature": 0.0, "top_k": 0, "top_p": 1.0, "seed": np.arange(rows)} | sampling
        kinds = {
            "temperature": np.float32,
            "top_k": np.int32,
            "top_p": np.float32,
            "seed": np.uint64,
        }
        self.input_batch = InputBatch(
            token_ids=rng.integers(
                self.shape.vocab, size=(rows, width * PAGE_TOKENS), dtype=np.int32
            ),
            page_table=rng.permutation(self.pages).astype(np.int32).reshape(rows, width),
            service=np.arange(rows, dtype=np.int32) % len(spans),
            **{name: np.full(rows, value, kinds[name]) for name, value in options.items()},
        )
        limits = Limits(
            rows=rows, context=width * PAGE_TOKENS, kv_pages=self.pages, page_tokens=PAGE_TOKENS,
            step_tokens=self.tokens + padding, step_rows=rows + sum(drafts or ()) + padding,
        )  # fmt: skip
        host, stage = (allocate_stage(self.shape, limits, device=d) for d in ("cpu", DEVICE))
        step = Step(
            np.arange(rows, dtype=np.int32), starts, counts, np.ones(rows, bool), self.input_batch
        )
        if drafts is not None:
            own = np.array(drafts, np.int32)
            drafted = Drafts(own, np.zeros(own.sum(), np.int32), np.zeros_like(own))
            step = step._replace(counts=counts - own, drafts=drafted)
        extent = StageWriter(host, self.shape, np.array(spans, np.int32), itemsize).write(step)
        stage.buffer.copy_(host.buffer)
        self.ranks = spans[-1][1]
        contents = extent.has_tiles, extent.has_drafts
        self.batch = first_tokens(stage.batch, self.tokens, *contents)
        self.padded = first_tokens(stage.batch, self.tokens + padding, *contents)
        self.meta, self.padded_draws = first_samples(stage.meta, rows), stage.meta
        self.page_table = torch.from_numpy(self.input_batch.page_table).to(DEVICE)

    def cache(self, dtype):
        size = self.pages, self.shape.kv_heads, PAGE_TOKENS, self.shape.head_dim
        return LayerCache(randn(*size, dtype=dtype), randn(*size, dtype=dtype))

    def projected(self, parts, dtype, *, extras=True):
        """A projection of the padded batch, and the same without its padding."""
        tokens, out, ranks = len(self.padded.slots), sum(parts), self.ranks
        linear = Linear(
            weight=randn(out + len(parts) * ranks, 32, dtype=dtype, std=32**-0.5),
            parts=parts,
            bias=randn(out, dtype=dtype) if extras else None,
            lora_b=randn(ranks, out, dtype=dtype, std=0.1) if ranks else None,
        )
        squares = randn(tokens, 3).abs() + 0.1 if extras else None
        padded = project(
            reference_ops(),
            Choice(),
            Normed(randn(tokens, 32, dtype=dtype), squares),
            linear,
            self.padded.ranks,
        )
        n, lora = self.tokens, padded.lora
        scales = Scales(1.2 ** randn(tokens) / 4, 1.2 ** randn(out), 4.0) if extras else None
        return padded._replace(scales=scales), padded._replace(
            scales=scales and scales._replace(tokens=scales.tokens[:n]),
            base=padded.base[:n],
            squares=squares[:n] if extras else None,
            lora=lora and lora._replace(values=lora.values[:n], ranks=lora.ranks[:n]),
        )
