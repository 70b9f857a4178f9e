"""Quantized weights: the references against the formats, and the kernels against those."""

import pytest
import torch

from halolib.architectures.formats import NAMED_FORMATS, WeightFormat
from halolib.ops import fp8_triton, tiling
from halolib.ops.backends import reference_ops, triton_ops
from halolib.ops.devices import has_fp8, is_hopper
from halolib.ops.lora import finish
from halolib.ops.quantized import Rounded, allocate_quantized, pack, quantize, widen
from halolib.ops.strategies import project
from halolib.ops.tensors import FP8, Linear, Normed
from halolib.partition import Split
from halolib.partition.tuning_plan import Choice
from tests.ops.cases import DEVICE, FEW_RANKS, MANY_RANKS, Staged, assert_close, each_dtype, randn

FORMATS = {
    "fp8": WeightFormat("fp8"),
    "fp8-blocks": WeightFormat("fp8", 128),
    "fp8-32": WeightFormat("fp8", 32),
    "fp8-64": WeightFormat("fp8", 64),
    "int4": NAMED_FORMATS["int4"],
    "int4-32": WeightFormat("int4", 32, reordered=True),
    "int4-64": WeightFormat("int4", 64),
    "int4-256": WeightFormat("int4", 256),
    "int4-rows": WeightFormat("int4"),
}
each_format = pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
every_dtype = pytest.mark.parametrize(
    "dtype",
    [
        torch.float32,
        *(pytest.param(d, marks=pytest.mark.gpu) for d in (torch.bfloat16, torch.half)),
    ],
    ids=str,
)
INPUTS = 352  # the last block is not full


def uneven_matrix(outputs, inputs=INPUTS):
    """Rows and groups differ in size, so that a scale from the wrong place shows."""
    sizes = 2 ** randn(outputs, inputs // 32, std=0.7).repeat_interleave(32, 1)
    return randn(outputs, inputs, std=0.5 * inputs**-0.5) * sizes


def packed(rounded, format, dtype):
    weight = allocate_quantized(format, *rounded.values.shape, randn(0, dtype=dtype))
    pack(rounded, weight, slice(None))
    if format.reordered:
        weight.order.copy_(torch.randperm(weight.inputs))
    return weight


def random_linear(format, parts, ranks, dtype, inputs=INPUTS):
    weight = packed(quantize(uneven_matrix(sum(parts), inputs), format), format, dtype)
    a = randn(len(parts) * ranks, inputs, dtype=dtype, std=inputs**-0.5)
    b = randn(ranks, sum(parts), dtype=dtype, std=0.1) if ranks else None
    return Linear(a, parts, None, b, weight)


def relative_error(ours, exact):
    return float((ours.float() - exact.float()).norm() / exact.float().norm())


@each_format
def test_rounding_loses_only_what_the_format_must(format):
    matrix = uneven_matrix(48)
    matrix[0] = 0
    weight, wide = packed(quantize(matrix, format), format, torch.float32), torch.empty_like(matrix)
    widen(weight, wide)
    assert relative_error(wide, matrix) < (0.03 if format.kind == "fp8" else 0.19)
    assert not wide[0].any()
    ordered = 0 if weight.order is None else weight.order.nbytes
    assert weight.nbytes == format.matrix_bytes(48, INPUTS, "float32") + ordered


@every_dtype
@each_format
@pytest.mark.parametrize("ops", [reference_ops(), triton_ops()], ids=lambda ops: ops.name)
def test_every_code_widens_to_its_value(ops, format, dtype):
    groups = format.groups(INPUTS)
    codes = torch.randperm(40 * INPUTS).view(40, INPUTS).to(DEVICE, torch.uint8)
    scales = 2.0 ** torch.randint(-4, 3, (40, groups), device=DEVICE)
    if format.kind == "fp8":
        values, zeros = codes.masked_fill(codes & 127 == 127, 0).view(FP8), None  # those are NaN
    else:
        values, zeros = codes & 15, torch.randint(17, (40, groups), device=DEVICE).float()
    wide = randn(40, INPUTS, dtype=dtype)
    ops.widen(packed(Rounded(values, scales, zeros), format, dtype), wide)
    group = torch.arange(INPUTS) // (format.group or INPUTS)
    offset = 0 if zeros is None else zeros[:, group]
    assert torch.equal(wide.float(), (values.float() - offset) * scales[:, group])


def check_projection(format, choice, requests, spans, dtype, parts=(80, 32), inputs=INPUTS):
    staged = Staged(requests, spans=spans)
    linear, ranks = random_linear(format, parts, staged.ranks, dtype, inputs), staged.padded.ranks
    for _ in range(2):  # the second launch finds the counters as the first left them
        x = Normed(randn(len(ranks), inputs, dtype=dtype))
        expected = finish(project(reference_ops(), Choice(), x, linear, ranks))
        ours = finish(project(triton_ops(), choice, x, linear, ranks))
        assert_close(ours.to(dtype), expected.to(dtype))


@every_dtype
@each_format
@pytest.mark.parametrize("own", [True, False], ids=["own", "library"])
def test_kernels_equal_the_reference(format, own, dtype):
    check_projection(format, Choice(own_product=own), [(0, 4)] * 5, FEW_RANKS, dtype)


@every_dtype
@pytest.mark.parametrize(
    ("format", "tokens", "narrow"),
    [("fp8", 1, True), ("fp8-32", 1, False), ("fp8", 3, False), ("int4", 3, False)],
)
def test_a_few_tokens_share_their_inputs_among_warps(format, tokens, narrow, dtype, monkeypatch):
    if not narrow:
        monkeypatch.setattr(tiling, "_NARROW", 0)
    linear = random_linear(FORMATS[format], (80, 32), 32, dtype)
    assert tiling.product_tiling(tokens, linear.quantized, rounded=False).strands > 1
    spans = torch.tensor([[16, 32], [0, 16], [0, 0]][:tokens], dtype=torch.int32, device=DEVICE)
    x = Normed(randn(tokens, INPUTS, dtype=dtype))
    expected = finish(project(reference_ops(), Choice(), x, linear, spans))
    ours = finish(project(triton_ops(), Choice(own_product=True), x, linear, spans))
    assert_close(ours.to(dtype), expected.to(dtype))


@each_dtype
@pytest.mark.parametrize(
    ("choice", "requests", "spans"),
    [
        (Choice(own_product=True), [(0, 2)], [(0, 0)]),
        (Choice(own_product=True), [(0, 9)] * 5, MANY_RANKS),
        (Choice(own_product=True), [(0, 150), (0, 140)], FEW_RANKS),
        (Choice("streams", own_product=True), [(0, 2)] * 5, FEW_RANKS),
        (Choice("partition", Split(62, 2), own_product=True), [(0, 2)] * 5, FEW_RANKS),
        (Choice("serial"), [(0, 2)] * 5, FEW_RANKS),
    ],
    ids=["no-lora", "many-ranks", "large", "streams", "partition", "serial"],
)
def test_every_strategy_gives_the_same_projection(choice, requests, spans, dtype):
    check_projection(FORMATS["int4"], choice, requests, spans, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["fp8", "int4"])
@pytest.mark.parametrize("tokens", [1, 15, 60])
def test_kernels_equal_the_reference_at_full_size(name, tokens):
    choice, parts = Choice(own_product=True), (4096, 1024, 1024)
    check_projection(
        FORMATS[name], choice, [(0, tokens)] * 4, FEW_RANKS, torch.bfloat16, parts, 4096
    )


@each_dtype
@pytest.mark.parametrize("native", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_tokens_are_rounded_to_nearest_beside_an_unrounded_shrink(dtype, native, monkeypatch):
    monkeypatch.setattr(fp8_triton, "has_fp8", lambda device: native and has_fp8(device))
    staged = Staged([(0, 4)] * 5)
    linear, ranks = random_linear(FORMATS["fp8"], (32,), staged.ranks, dtype), staged.padded.ranks
    x = (randn(len(ranks), INPUTS) * 8 ** randn(len(ranks), INPUTS)).clamp(-400, 400).to(dtype)
    x[:, 7] = 448  # so that each scale is a power of two
    x *= 2.0 ** torch.arange(-9, len(x) - 9, device=DEVICE, dtype=dtype)[:, None]
    x[1] = 0
    shrunk, alone = (randn(len(x), staged.ranks, dtype=dtype) for _ in range(2))
    rounded, scales = fp8_triton.round_tokens(x, linear, ranks, shrunk)
    expected = packed(quantize(x, FORMATS["fp8"]), FORMATS["fp8"], dtype)
    assert torch.equal(rounded.view(torch.int16), expected.fp8_rows.view(torch.int16))
    assert torch.allclose(scales[0, 2:], expected.scales[0, 2:])
    triton_ops().shrink(x, linear, ranks, alone, None)
    assert relative_error(shrunk[:16], alone[:16]) < 0.01


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.half], ids=str)
@pytest.mark.parametrize("group", [None, 128])
@pytest.mark.parametrize("tokens", [1, 15, 47])
@pytest.mark.parametrize("own", [True, False], ids=["own", "library"])
def test_fp8_arithmetic_adds_only_the_rounding_of_the_input(own, tokens, group, dtype):
    staged = Staged([(0, tokens)] * 4, padding=4)
    format = WeightFormat("fp8", group, fp8_activations=True)
    linear, ranks = random_linear(format, (256, 128), staged.ranks, dtype, 512), staged.padded.ranks
    if group:
        linear.quantized.scales.copy_(linear.quantized.scales[:, ::128].repeat_interleave(128, 1))
    x = Normed((randn(len(ranks), 512) * 4 ** randn(len(ranks), 1)).to(dtype))
    expected = finish(project(reference_ops(), Choice(), x, linear, ranks))
    ours = finish(project(triton_ops(), Choice(own_product=own), x, linear, ranks))
    errors = list(map(relative_error, ours, expected))
    assert max(errors) < 0.04
    if is_hopper(x.values.device):
        assert (min(errors) > 0.01) == (not own or (tokens > 1 and not group))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [15, 30, 47])
@pytest.mark.parametrize(
    ("parts", "inputs"), [((14336, 14336), 4096), ((4096,), 14336), ((2048,), 8192)]
)
def test_fp8_arithmetic_at_full_size(parts, inputs, tokens):
    staged, dtype = Staged([(0, tokens)] * 4), torch.bfloat16
    linear = random_linear(NAMED_FORMATS["fp8"], parts, staged.ranks, dtype, inputs)
    ranks = staged.padded.ranks
    x = Normed(randn(len(ranks), inputs, dtype=dtype))
    expected = finish(project(reference_ops(), Choice(), x, linear, ranks))
    ours = finish(project(triton_ops(), Choice(own_product=True), x, linear, ranks))
    assert max(map(relative_error, ours, expected)) < 0.04
