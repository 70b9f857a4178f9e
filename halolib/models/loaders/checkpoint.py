"""Validate a safetensors checkpoint from its headers, then read it one tensor at a time."""

import hashlib
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from attrs import evolve
from rich.console import Console
from rich.progress import DownloadColumn, Progress

from halolib.architectures.expert_tensors import GATE_UP, is_mxfp4, stacked_path
from halolib.architectures.formats import WeightFormat
from halolib.architectures.modules import saved_modules
from halolib.architectures.naming import Naming
from halolib.architectures.shapes import ModelShape, Place, module_path
from halolib.architectures.tensors import tensor_sizes
from halolib.errors import HaloError
from halolib.models.loaders.quantized_tensors import (
    StoredMatrix,
    take_matrices,
    take_small_matrices,
)
from halolib.models.loaders.unpacking import read_dequantized, read_rounded
from halolib.models.loaders.weights_file import (
    FLOATS,
    ZERO_3,
    StoredTensor,
    first_of,
    list_tensors,
    read_tensor,
)
from halolib.ops.quantized import Rounded
from halolib.sources.locate import checkpoint_files
from halolib.sources.quantization_config import read_scheme
from halolib.sources.tensor_names import is_unused, text_name

_log = logging.getLogger(__name__)
_HOST = torch.device("cpu")
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_RECOMPUTED = ("rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached")
_KV_SCALES = (
    ".k_scale", ".v_scale", ".kv_scale", ".k_zero_point", ".v_zero_point",
    ".q_scale", ".q_zero_point", ".k_proj.output_scale", ".v_proj.output_scale",
)  # fmt: skip


class Checkpoint(NamedTuple):
    """Where a model's tensors are stored, by the names of `tensor_sizes`."""

    tensors: Mapping[str, StoredTensor]
    matrices: Mapping[str, StoredMatrix]  # the projections, if they are quantized
    small: Mapping[str, StoredMatrix]  # quantized too, but served in 16 bits

    @property
    def format(self) -> WeightFormat | None:
        """The format of `matrices`. Whatever the config says, g_idx decides if it is reordered."""
        if not self.matrices:
            return None
        reordered = any(matrix.order is not None for matrix in self.matrices.values())
        return evolve(next(iter(self.matrices.values())).scheme.format, reordered=reordered)


def check_checkpoint(folder: Path, shape: ModelShape) -> Checkpoint:
    """Check the files' headers against `shape`, and return where each tensor is stored."""
    stored, scheme = _without_kv_scales(_list_tensors(folder, shape.naming)), read_scheme(folder)
    matrices = take_matrices(stored, scheme, shape) if scheme else {}
    small = take_small_matrices(stored, scheme, shape) if scheme else {}
    _check_values(stored)
    stored = _unfused(folder, stored, shape) if shape.naming.fused and not scheme else stored
    if shape.tied_head:
        stored = _without_tied_head(folder, stored)
    stacked = any(stacked_path(layer, GATE_UP) in stored for layer in shape.mixtures)
    sizes = tensor_sizes(shape, stacked_experts=stacked)
    quantized = matrices | small
    sizes = {name: size for name, size in sizes.items() if name not in quantized}
    _check_against(sizes, stored, folder)
    return Checkpoint(stored, matrices, small)


def read_checkpoint(
    checkpoint: Checkpoint, device: torch.device = _HOST, *, progress: bool = True
) -> Iterator[tuple[str, torch.Tensor | Rounded]]:
    """Yield each tensor on the CPU in its saved dtype, and each quantized matrix on `device`."""
    columns, console = (*Progress.get_default_columns(), DownloadColumn()), Console(stderr=True)
    quantized = {**checkpoint.matrices, **checkpoint.small}
    whole: dict[str, StoredTensor | StoredMatrix] = {**checkpoint.tensors, **quantized}
    with Progress(*columns, console=console, redirect_stdout=False, disable=not progress) as bars:
        bar = bars.add_task("Loading weights", total=sum(t.nbytes for t in whole.values()))
        for name, stored in whole.items():
            if isinstance(stored, StoredMatrix):
                read = read_dequantized if name in checkpoint.small else read_rounded
                yield name, read(stored, device)
            else:
                yield name, read_tensor(stored, any_dtype=is_mxfp4(name))
            bars.advance(bar, stored.nbytes)


def read_matrix(checkpoint: Checkpoint, place: Place) -> torch.Tensor:
    """Read only the embedding or the LM head, to compare with an adapter's copy of it."""
    stored = checkpoint.tensors
    try:
        return read_tensor(stored.get(f"{module_path(*place)}.weight", stored[_EMBEDDING]))
    except HaloError as error:
        raise HaloError(
            f"its copy of {place[1]} cannot be compared with the model's, whose files are no "
            f"longer those that were loaded; restart the server ({error})"
        ) from error


def checksum(tensor: torch.Tensor | Rounded) -> bytes:
    """Hash the row sums of a tensor's bits, which is far cheaper than hashing every value."""
    if isinstance(tensor, Rounded):
        parts = (part for part in tensor if part is not None)
        return b"".join(checksum(p.clone(memory_format=torch.contiguous_format)) for p in parts)
    bits = tensor.view(torch.uint8 if tensor.itemsize == 1 else torch.int16)
    return hashlib.sha256(bits.sum(-1, dtype=torch.int16).cpu().numpy().tobytes()).digest()


def _list_tensors(folder: Path, naming: Naming) -> dict[str, StoredTensor]:
    """The text model's tensors, by their names in a text-only checkpoint."""
    stored: dict[str, StoredTensor] = {}
    for path in checkpoint_files(folder):
        for tensor in list_tensors(path):
            name = text_name(tensor.key)
            if name.endswith(_RECOMPUTED) or is_unused(name, naming):
                continue
            if name in stored:
                raise HaloError(f"{path}: {name} is in {stored[name].path.name} too")
            stored[name] = tensor
    return stored


def _unfused(
    folder: Path, stored: Mapping[str, StoredTensor], shape: ModelShape
) -> dict[str, StoredTensor]:
    """Replace each fused matrix by its projections, which are consecutive bytes of its file."""
    fused = {p: m for p, m in saved_modules(shape).items() if m.path != module_path(*p)}
    sizes = {f"{module.path}.weight": module.size for module in fused.values()}
    _check_against(sizes, {name: stored[name] for name in sizes.keys() & stored.keys()}, folder)
    rest = {name: tensor for name, tensor in stored.items() if name not in sizes}
    for place, (path, (outputs, inputs), rows) in fused.items():
        whole, name = stored[f"{path}.weight"], f"{module_path(*place)}.weight"
        if name in rest:
            raise HaloError(f"{folder}: config.json has no place for the tensor {name}")
        count, row_bytes = rows.stop - rows.start, whole.nbytes // outputs
        start = whole.start + rows.start * row_bytes
        rest[name] = whole._replace(size=(count, inputs), start=start, nbytes=count * row_bytes)
    return rest


def _without_kv_scales(stored: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    rest = {name: tensor for name, tensor in stored.items() if not name.endswith(_KV_SCALES)}
    if len(rest) < len(stored):
        _log.info(
            "the checkpoint's KV cache scales are not used: the cache is quantized only with "
            'kv_dtype="fp8", which computes its own'
        )
    return rest


def _check_values(stored: Mapping[str, StoredTensor]) -> None:
    for name, tensor in stored.items():
        if is_mxfp4(name) and tensor.dtype != "U8":
            raise HaloError(f"{tensor.path}: {tensor.key} is {tensor.dtype}, but MXFP4 is in U8")
        if tensor.dtype not in FLOATS and not is_mxfp4(name):
            raise HaloError(
                f"{tensor.path}: {tensor.key} is {tensor.dtype}, but only the layers' projections "
                "may be quantized, and only as config.json's quantization_config describes"
            )
        if not tensor.nbytes:
            raise HaloError(f"{tensor.path}: {tensor.key} has shape {list(tensor.size)}; {ZERO_3}")


def _without_tied_head(folder: Path, stored: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Drop a tied LM head. The shared matrix may be saved under either name, or both."""
    rest = {name: tensor for name, tensor in stored.items() if name != _HEAD}
    if _HEAD not in stored:
        return rest
    if _EMBEDDING not in stored:
        return {_EMBEDDING: stored[_HEAD], **rest}
    head, embedding = read_tensor(stored[_HEAD]), read_tensor(stored[_EMBEDDING])
    if not torch.equal(head, embedding.to(head.dtype)):
        raise HaloError(
            f"{folder}: tie_word_embeddings is true, but {_HEAD} differs from {_EMBEDDING}; "
            "set it to false in config.json to use that head, as transformers does"
        )
    return rest


def _check_against(
    sizes: Mapping[str, tuple[int, ...]], stored: Mapping[str, StoredTensor], folder: Path
) -> None:
    if missing := sizes.keys() - stored.keys():
        raise HaloError(f"{folder}: config.json calls for {first_of(missing)}, which is missing")
    if extra := stored.keys() - sizes.keys():
        raise HaloError(f"{folder}: config.json has no place for the tensor {first_of(extra)}")
    for name, tensor in stored.items():
        if tensor.size != sizes[name]:
            raise HaloError(
                f"{tensor.path}: {tensor.key} has shape {list(tensor.size)}, "
                f"but config.json calls for {list(sizes[name])}"
            )
