"""Find and validate the tensors that store each projection of a quantized checkpoint."""

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from halolib.architectures.expert_tensors import expert_tensors
from halolib.architectures.layers import UNQUANTIZED_GROUPS
from halolib.architectures.modules import saved_modules
from halolib.architectures.shapes import ModelShape, module_path
from halolib.errors import HaloError
from halolib.models.loaders.weights_file import FLOATS, StoredTensor, read_tensor
from halolib.sources.quantization_config import Scheme

NIBBLES = 8  # in each int32 of a 4-bit checkpoint
_SCALE_DTYPES = (*FLOATS, "F8_E8M0")
# Activations are scaled for each token as they are computed, so calibrated scales are not needed.
_UNUSED = ("input_scale", "input_zero_point", "activation_scale", "weight_shape")


class StoredMatrix(NamedTuple):
    """Where a quantized projection is in a checkpoint."""

    scheme: Scheme
    size: tuple[int, int]  # outputs, inputs
    values: StoredTensor
    scales: StoredTensor
    zeros: StoredTensor | None
    order: Tensor | None  # [in] the inputs sorted by group, unless they already are
    rows: slice = slice(None)  # the projection's own, where it is stored fused with others

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self if isinstance(part, StoredTensor))


class _Projection(NamedTuple):
    """Takes one projection's tensors out of a checkpoint's."""

    stored: dict[str, StoredTensor]
    scheme: Scheme
    path: str

    def get(self, name: str) -> StoredTensor | None:
        return self.stored.get(f"{self.path}.{name}")

    def is_plain(self) -> bool:
        weight = self.get("weight")
        return weight is not None and weight.dtype in FLOATS

    def take(self, name: str, dtypes: Collection[str], *sizes: tuple[int, ...]) -> StoredTensor:
        tensor, config = self.stored.pop(f"{self.path}.{name}", None), self.scheme.path
        if tensor is None:
            raise HaloError(
                f"{config.parent}: {config.name} calls for {self.path}.{name}, which is missing"
            )
        if tensor.dtype not in dtypes:
            raise HaloError(
                f"{tensor.path}: {tensor.key} is {tensor.dtype}, but {config.name} calls for "
                f"{' or '.join(dtypes)}"
            )
        if tensor.size not in sizes:
            raise HaloError(
                f"{tensor.path}: {tensor.key} has shape {list(tensor.size)}, but {config.name} "
                f"calls for {list(sizes[0])}"
            )
        return tensor

    def drop_zeros(self, name: str) -> None:
        """Drop a tensor that older quantizers save although the model has none."""
        tensor = self.stored.pop(f"{self.path}.{name}", None)
        if tensor and read_tensor(tensor, any_dtype=True).float().any():
            raise HaloError(
                f"{tensor.path}: {tensor.key} is not all zeros, but the model's config has no "
                "place for it"
            )


def take_matrices(
    stored: dict[str, StoredTensor], scheme: Scheme, shape: ModelShape
) -> dict[str, StoredMatrix]:
    """Remove the projections' tensors from `stored`, and return them by their 16-bit names."""
    matrices: dict[str, StoredMatrix] = {}
    modules, taken = saved_modules(shape), {}
    for layer in range(shape.layers):
        if layer in shape.mixtures:
            matrices |= _take_experts(stored, scheme, shape, layer)
        for group, sizes in shape.groups(layer).items():
            if group in UNQUANTIZED_GROUPS:
                continue
            fused = {}
            for name in sizes:
                path, size, rows = modules[layer, name]
                projection = _Projection(stored, scheme, path)
                if path not in taken:
                    taken[path] = _take_matrix(projection, *size)
                fused[f"{module_path(layer, name)}.weight"] = taken[path]._replace(rows=rows)
                if name not in shape.biased:
                    projection.drop_zeros("bias")
            _check_same_order(fused)
            matrices |= fused
    return matrices


def take_small_matrices(
    stored: dict[str, StoredTensor], scheme: Scheme, shape: ModelShape
) -> dict[str, StoredMatrix]:
    """Like `take_matrices`, for those of the small projections that are quantized too."""
    matrices: dict[str, StoredMatrix] = {}
    for place, size in shape.small_projections.items():
        projection = _Projection(stored, scheme, module_path(*place))
        if not projection.is_plain():
            matrices[f"{projection.path}.weight"] = _take_matrix(projection, *size)
            if place[1] not in shape.biased:
                projection.drop_zeros("bias")
    return matrices


def _take_experts(
    stored: dict[str, StoredTensor], scheme: Scheme, shape: ModelShape, layer: int
) -> Iterator[tuple[str, StoredMatrix]]:
    for name, size in expert_tensors(shape.mixtures[layer], shape.hidden, layer).items():
        projection = _Projection(stored, scheme, name.removesuffix(".weight"))
        matrix = _take_matrix(projection, *size)
        if matrix.order is not None:
            raise HaloError(
                f"{matrix.values.path}: {matrix.values.key} is in activation order (desc_act or "
                "actorder), which is not supported for experts; use a release without it"
            )
        projection.drop_zeros("bias")
        yield name, matrix


def _take_matrix(projection: _Projection, outputs: int, inputs: int) -> StoredMatrix:
    scheme, take, plain = projection.scheme, projection.take, projection.get("weight")
    if plain and projection.is_plain():
        raise HaloError(
            f"{plain.path}: {plain.key} is {plain.dtype}, but {scheme.path.name} says that the "
            "model is quantized; a mix of formats is not supported. If no tensor is quantized, "
            "remove that setting"
        )
    for name in _UNUSED:
        projection.stored.pop(f"{projection.path}.{name}", None)
    groups, zeros, order = scheme.format.groups(inputs), None, None
    if scheme.layout == "fp8":
        values = take("weight", ["F8_E4M3"], (outputs, inputs))
        # Despite its name, weight_scale_inv multiplies the values too.
        name = "weight_scale_inv" if projection.get("weight_scale_inv") else "weight_scale"
        rows = -(-outputs // (scheme.block_rows or outputs))
        flat = [] if groups > 1 else [(rows,)] if rows > 1 else [(1,), ()]
        scales = take(name, _SCALE_DTYPES, (rows, groups), *flat)
    elif scheme.layout == "pack-quantized":
        values = take("weight_packed", ["I32"], (outputs, _words(inputs)))
        scales = take("weight_scale", FLOATS, (outputs, groups))
        if scheme.zero_points:
            # Early releases of compressed-tensors did not pack them.
            unpacked = (saved := projection.get("weight_zero_point")) and saved.dtype == "I8"
            size = (outputs if unpacked else _words(outputs), groups)
            zeros = take("weight_zero_point", ["I32", "I8"], size)
        if projection.get("weight_g_idx"):
            order = _read_order(projection, "weight_g_idx", inputs)
    else:
        size = (inputs, _words(outputs)) if scheme.layout == "awq" else (_words(inputs), outputs)
        values = take("qweight", ["I32"], size)
        scales = take("scales", FLOATS, (groups, outputs))
        zeros = take("qzeros", ["I32"], (groups, _words(outputs)))
        if scheme.format.reordered or projection.get("g_idx"):
            order = _read_order(projection, "g_idx", inputs)
    projection.drop_zeros("weight_zero_point")
    return StoredMatrix(scheme, (outputs, inputs), values, scales, zeros, order)


def _words(nibbles: int) -> int:
    return -(-nibbles // NIBBLES)


def _read_order(projection: _Projection, name: str, inputs: int) -> Tensor | None:
    """The order that sorts the inputs by group, given each input's group. None if they are."""
    stored = projection.take(name, ["I32", "I64"], (inputs,))
    size = projection.scheme.format.group or inputs
    groups, order = read_tensor(stored, any_dtype=True).long().sort(stable=True)
    if not torch.equal(groups, torch.arange(inputs) // size):
        raise HaloError(
            f"{stored.path}: {stored.key} does not put the {inputs} inputs in groups of {size}, as "
            f"{projection.scheme.path.name} calls for; copy or download the model again"
        )
    return None if torch.equal(order, torch.arange(inputs)) else order


def _check_same_order(fused: Mapping[str, StoredMatrix]) -> None:
    first, *others = fused.values()
    for other in others:
        ours, theirs = first.order, other.order
        if ours is not theirs and (ours is None or theirs is None or not ours.equal(theirs)):
            raise HaloError(
                f"{other.values.path}: {other.values.key} and {first.values.key} have different "
                "g_idx, but run as one matrix; use a release of the model without activation "
                "order (desc_act or actorder)"
            )
