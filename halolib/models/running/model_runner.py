"""The `Executor` that runs a real model. On a GPU, nothing in `launch` waits for the device.

A logits processor needs its row's previous token, which may still be in flight. So a step with
processors is sampled when the previous step is collected, while the device runs its layers. No
third step can intervene, since at most two are in flight.

Every draft has a sample of its own. The host compares the two as it collects a step, and the device
as it starts the next one, whose rows it then shifts to their true positions.
"""

from collections import deque
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import cycle
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from halolib.batching import Limits
from halolib.executor.interface import Drafts, Step, StepOutput
from halolib.executor.scoring import ScoredChunk
from halolib.models.model import Model
from halolib.models.running.acceptance import accepted_tokens, expected_samples
from halolib.models.running.capture import GPU_LOCK
from halolib.models.running.logits_processing import (
    LogitsPass,
    LogprobBuffers,
    ProcessedRows,
    accept_tokens,
    allocate_logprob_buffers,
)
from halolib.models.running.memory import allocate_memory
from halolib.models.running.passes import eager_pass, graph_pass
from halolib.models.running.scoring import PromptScorer, ScoreBuffers, read_scores
from halolib.models.running.shifts import Shifter, shifted_meta
from halolib.models.running.slots import AdapterSlots
from halolib.models.running.staging import Extent, StageWriter, allocate_stage
from halolib.ops.attention_work import Ints, tile_and_wave
from halolib.ops.tensors import SamplingMetadata
from halolib.partition.tuning_plan import Routes


class _HostBuffers(NamedTuple):
    """The pinned host buffers of one step in flight. Two sets alternate."""

    writer: StageWriter
    sampled: torch.Tensor
    logprobs: LogprobBuffers
    scores: ScoreBuffers
    done: torch.cuda.Event | None


class _PendingStep(NamedTuple):
    host: _HostBuffers
    places: NDArray[np.intp]
    processed: ProcessedRows | None
    scored: Sequence[ScoredChunk]
    expected: Ints | None = None  # if it has drafts: see `expected_samples`
    shifts: Ints | None = None  # if its rows had any in flight


class ModelRunner:
    """Run steps on a model. On a GPU, each is padded to one of the graph sizes in `routes`."""

    def __init__(
        self, model: Model, limits: Limits, routes: Routes, strategy: str, *, speculation: bool
    ) -> None:
        ops, weights, spans = model.ops, model.weights, model.spans
        shape, like = weights.shape, weights.embedding
        self.limits, self.overlaps, self.shape = limits, like.is_cuda, weights.shard.whole
        self.max_drafts = 0
        if speculation and limits.context > 1 and not shape.recurrences:  # A state cannot go back.
            kinds = shape.attention_kinds
            self.max_drafts = min(ops.max_drafts(kind, like.itemsize) for kind in kinds)
        self.short_rope_tokens = shape.short_rope_tokens
        graphs = like.is_cuda and (ops.peers is None or ops.peers.capturable)
        self.memory = allocate_memory(shape, model.kv_spec, limits, like)
        chosen = [[size, *map(str, choices.values())] for size, choices in routes.items()]
        self.identity = model.identity | {"strategy": strategy, "plan": chosen}
        if like.is_cuda:
            self.identity["attention"] = tile_and_wave(shape, model.identity["sms"])
        formats = model.dtype + (f" with {weights.format.kind} weights" if weights.format else "")
        formats += ", MXFP4 experts" * any(mixture.mxfp4 for mixture in shape.mixtures.values())
        states = f"{limits.state_slots:,} recurrent states, " if limits.state_slots else ""
        self.summary = (
            f"{self.identity['card']}, {formats}, "
            f"{ops.name}{' in CUDA graphs' if graphs else ''}, {strategy} LoRA, "
            f"{model.kv_dtype + ' ' if model.kv_dtype else ''}"
            f"KV cache of {limits.kv_tokens:,} tokens"
            f"{' (more, past its windows)' if limits.window_groups else ''}, "
            f"{states}context of {limits.context:,}"
        )
        self._device = like.device
        self._lock: AbstractContextManager[object] = GPU_LOCK if like.is_cuda else nullcontext()
        self._stage = allocate_stage(shape, limits, device=like.device)
        # A graph holds addresses, not tensors, so the weights must be kept alive here.
        self.weights = weights
        self.adapters = AdapterSlots(model)
        with self.on_device():
            parts = ops, routes, weights, self.memory, self._stage
            drafts = self.max_drafts > 0
            self._run = graph_pass(*parts, drafts=drafts) if graphs else eager_pass(*parts)
            self._shifter = Shifter(
                ops, shape, limits, self._stage, self.memory.sampled, graphs=graphs and drafts
            )
        self._scorer = PromptScorer(weights, self.memory, self._stage.batch.ranks, ops)
        stages = [allocate_stage(shape, limits, pin_memory=like.is_cuda) for _ in range(2)]
        hosts = [
            _HostBuffers(
                StageWriter(stage, shape, spans, like.itemsize),
                torch.empty(limits.step_rows, dtype=torch.int32, pin_memory=like.is_cuda),
                allocate_logprob_buffers(self.memory.logits),
                self._scorer.allocate_buffers(),
                torch.cuda.Event() if like.is_cuda else None,
            )
            for stage in stages
        ]
        self._hosts = cycle(hosts)
        self._in_flight: deque[_PendingStep] = deque()
        self._logits_pass = LogitsPass(ops, self.memory)
        with self.on_device():
            self._logits_pass.warm_up(hosts[0].writer.meta, hosts[0].logprobs)
            self.scoring_cost = self._scorer.warm_up(hosts[0].scores)

    def launch(self, step: Step) -> None:
        if step.drafts is not None:
            self._check_drafts(step, step.drafts)
        host = next(self._hosts)
        extent = host.writer.write(step)
        pending = _PendingStep(
            host, extent.places, _processed_rows(step, extent.places), step.scored
        )
        with self._lock, self.on_device():
            if len(step.adopted):
                self._upload_pages(step)
            if step.states is not None and (states := self.memory.states) is not None:
                for source, target in step.states.copies.tolist():
                    states[target].copy_(states[source])
            self._stage.buffer.copy_(host.writer.buffer, non_blocking=True)
            if step.drafts is not None:
                pending = self._shift(step, step.drafts, extent, pending)
            self._run(extent)
            if step.scored:
                self._scorer(step, extent.firsts, host.scores)
            if pending.processed is None or not self._in_flight:
                self._finish(pending, host.writer.meta)
        self._in_flight.append(pending)

    def collect(self) -> StepOutput:
        host, places, processed, scored, expected, _ = self._in_flight.popleft()
        if host.done is not None:
            host.done.synchronize()
        if scored:
            read_scores(scored, host.scores)
        sampled = host.sampled.numpy()
        if processed is not None:
            accept_tokens(processed, sampled, host.logprobs)
        if self._in_flight and self._in_flight[0].processed is not None:
            following = self._in_flight[0]
            meta = following.host.writer.meta
            if following.shifts is not None:
                meta = shifted_meta(meta, following.shifts, sampled)
            with self._lock, self.on_device():
                self._finish(following, meta)
        if expected is None:
            return StepOutput.one_each(sampled[places])
        return accepted_tokens(sampled, places, expected)

    def close(self) -> None:
        """Do nothing: a single device has no worker processes to stop."""

    def on_device(self) -> AbstractContextManager[object]:
        """Select this runner's GPU. The current device is per thread, and any thread may call."""
        return torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext()

    def _check_drafts(self, step: Step, drafts: Drafts) -> None:
        """No kernel checks these limits, and beyond them it would give wrong tokens."""
        most, tokens = drafts.counts.max(), step.counts.sum() + len(drafts.token_ids)
        if most > self.max_drafts or (most and tokens > self.limits.step_rows):
            raise ValueError(
                f"a step of {tokens} tokens has {most} drafts in a row; the limits are "
                f"{self.limits.step_rows} and {self.max_drafts}"
            )

    def _shift(
        self, step: Step, drafts: Drafts, extent: Extent, pending: _PendingStep
    ) -> _PendingStep:
        shifts, expected = self._shifter(step, drafts, extent, pending.host.writer.stage), None
        if extent.has_drafts:
            expected = expected_samples(step, drafts)
            self._shifter.remember(step.rows[step.samples], extent.places, expected)
        return pending._replace(expected=expected, shifts=shifts)

    def _finish(self, pending: _PendingStep, meta: SamplingMetadata) -> None:
        host = pending.host
        if pending.processed is not None:
            self._logits_pass(pending.processed, meta, host.logprobs)
        host.sampled.copy_(self.memory.sampled, non_blocking=True)
        if host.done is not None:
            host.done.record()

    def _upload_pages(self, step: Step) -> None:
        """Upload the page tables of prefix-cache hits: a step carries only the pages it writes."""
        pages = torch.from_numpy(step.input_batch.page_table[step.adopted])
        if self._device.type == "cuda":
            pages = pages.pin_memory()  # or the copy would wait for the GPU
        for row, own in zip(step.adopted.tolist(), pages, strict=True):
            self.memory.page_table[row].copy_(own, non_blocking=True)


def _processed_rows(step: Step, places: NDArray[np.intp]) -> ProcessedRows | None:
    if not (processors := step.input_batch.logits_processors):
        return None
    rows = step.rows[step.samples].tolist()
    chosen = [i for i, row in enumerate(rows) if row in processors]
    if not chosen:
        return None
    own_drafts = []
    if (drafts := step.drafts) is not None and len(drafts.token_ids):
        token_ids, bounds = drafts.token_ids.tolist(), [0, *drafts.counts[step.samples].cumsum()]
        own_drafts = [token_ids[bounds[i] : bounds[i + 1]] for i in chosen]
    return ProcessedRows([processors[rows[i]] for i in chosen], places[chosen], own_drafts)
