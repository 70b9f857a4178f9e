"""Time projections and whole steps on a GPU, for `halolib.partition.tuning`."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray

from halolib.architectures.tensors import FINAL_NORM
from halolib.models.model import Model
from halolib.models.running.capture import GraphRecorder
from halolib.models.running.memory import step_sizes
from halolib.models.running.passes import capture_layers
from halolib.models.running.staging import StageWriter, allocate_stage, first_tokens
from halolib.models.tuning.trial_step import trial_limits, trial_memory, trial_step
from halolib.models.weights import Weights
from halolib.ops.quantized_product import rounds
from halolib.ops.strategies import project
from halolib.ops.tensors import Batch, Linear, Normed
from halolib.partition.green import green_streams
from halolib.partition.tuning_plan import Choice, Choices

_LATER_RANK = 16  # the assumed rank of adapters that will be loaded at run time
_BUDGET_MS = 3.0  # for one candidate's replays, within these counts:
_MIN_REPLAYS, _MAX_REPLAYS = 2, 9


class Trials:
    """A `Timer` on the model's own weights, with requests spread evenly over the services."""

    def __init__(self, model: Model) -> None:
        ops, weights, spans = model.ops, model.weights, expected_spans(model)
        like, shape = weights.embedding, weights.shape
        tokens, rows = step_sizes(like.device)
        green = green_streams(like.device.index)
        self.grain = (green.sms, green.step) if green else None
        # Above these sizes a matmul is compute-bound; cuBLAS is far faster, unless it must widen.
        format = weights.format
        self.own_product_tokens = 128 if format is None else 256 if rounds(format, like) else 768
        self.groups = {group: bool(_adapted(weights, group)) for group in weights.groups}
        self._ops, self._weights, self._services = ops, weights, len(spans)
        self._limits = limits = trial_limits(tokens, rows)
        self._memory = trial_memory(shape, model.kv_spec, limits, like)
        self._stage = allocate_stage(shape, limits, device=like.device)
        self._writer = StageWriter(allocate_stage(shape, limits), shape, spans, like.itemsize)
        self._inputs = like.new_empty(
            tokens * max(inputs for _, inputs in shape.projections.values())
        ).normal_()
        self._recorder = GraphRecorder()
        self._staged: Batch | None = None

    def projections_us(self, group: str, tokens: int, choices: Sequence[Choice]) -> list[float]:
        linears = _adapted(self._weights, group) or self._weights.groups[group]
        linears = [one for one in linears if one.weight.shape == linears[0].weight.shape]
        # Use enough layers that each weight has left the L2 cache before it is read again.
        cache_bytes = torch.cuda.get_device_properties(self._inputs.device).L2_cache_size
        linears = linears[: max(4, math.ceil(2 * cache_bytes / linears[0].nbytes))]
        x = Normed(self._inputs[: tokens * linears[0].weight.shape[1]].view(tokens, -1))
        spans = self._batch(tokens).ranks

        def run(choice: Choice, linears: Sequence[Linear]) -> None:
            for linear in linears:
                project(self._ops, choice, x, linear, spans)
                # Stands in for the consumer kernel, which must wait for both streams.
                self._ops.rms_norm(
                    self._memory.residual[:1], self._weights.tensors[FINAL_NORM], 1.0
                )

        def capture(choice: Choice) -> torch.cuda.CUDAGraph | None:
            try:
                return self._recorder.capture(
                    partial(run, choice, linears), partial(run, choice, linears[:1])
                )
            except RuntimeError as error:
                if choice.split and "CUBLAS" in str(error):  # its clusters do not fit this split
                    return None
                raise

        graphs = list(map(capture, choices))
        times_ms = iter(_time([graph for graph in graphs if graph]))
        return [next(times_ms) * 1000 / len(linears) if graph else math.inf for graph in graphs]

    def steps_ms(self, tokens: int, candidates: Sequence[Choices]) -> list[float]:
        rest = self._weights, self._memory, self._batch(tokens)
        return _time([capture_layers(self._recorder, self._ops, c, *rest) for c in candidates])

    def _batch(self, tokens: int) -> Batch:
        if self._staged is None or len(self._staged.slots) != tokens:
            step = trial_step(tokens, self._limits, self._weights.shape.vocab, self._services)
            extent = self._writer.write(step)
            self._stage.buffer.copy_(self._writer.buffer)
            self._staged = first_tokens(self._stage.batch, tokens, extent.has_tiles)
        return self._staged


def expected_spans(model: Model) -> NDArray[np.int32]:
    """The recipe's adapters plus full spare ranks, so that a plan holds after more are loaded."""
    later = pairwise([*model.spare[::_LATER_RANK], model.spare.stop])
    return np.array([*model.spans[: len(model.fingerprints)].tolist(), *later], np.int32)


def _adapted(weights: Weights, group: str) -> list[Linear]:
    return [linear for linear in weights.groups[group] if linear.lora_b is not None]


def _time(graphs: Sequence[torch.cuda.CUDAGraph]) -> list[float]:
    """Each graph's median time in ms. Replays are interleaved, so clock drift favours none."""
    rounds = _rounds(graphs, _MIN_REPLAYS)
    if graphs and (more := min(_MAX_REPLAYS, int(_BUDGET_MS / rounds.min())) - _MIN_REPLAYS) > 0:
        rounds = np.concatenate([rounds, _rounds(graphs, more)])
    return np.median(rounds, 0).tolist()


def _rounds(graphs: Sequence[torch.cuda.CUDAGraph], count: int) -> NDArray[np.float64]:
    events = [torch.cuda.Event(enable_timing=True) for _ in range(count * len(graphs) + 1)]
    torch.cuda._sleep(400_000)  # cycles; lets the CPU run ahead, so launches are not timed
    events[0].record()
    for graph, event in zip(list(graphs) * count, events[1:], strict=True):
        graph.replay()
        event.record()
    events[-1].synchronize()
    return np.reshape([a.elapsed_time(b) for a, b in pairwise(events)], (count, len(graphs)))
