"""PEFT LoRA adapters. What loads is applied exactly as PEFT applies it; the rest is refused."""

import logging
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import torch

from halolib.architectures.modules import saved_modules
from halolib.architectures.shapes import EMBEDDING, HEAD, ModelShape, Place, module_path
from halolib.errors import HaloError
from halolib.models.loaders.adapter_tensors import (
    PREFIX,
    TEXT_MODULES,
    SavedTensors,
    read_adapter_tensors,
    unchanged,
)
from halolib.models.loaders.expert_adapters import gather_experts, saved_sizes
from halolib.models.loaders.weights_file import ZERO_3, first_of
from halolib.sources.adapter_config import MERGE_INSTEAD, adapter_targets
from halolib.sources.expert_targets import Target
from halolib.sources.locate import adapter_files, hash_adapter, locate_adapter
from halolib.sources.model_names import may_be_same_model
from halolib.sources.settings import Settings, read_settings

_log = logging.getLogger(__name__)
# PEFT saves the embedding and the head whole, beside a LoRA on either or when it is asked to.
_FROZEN = {
    f"{PREFIX}{module_path(*place)}.{ending}": place
    for place in (EMBEDDING, HEAD)
    for ending in ("base_layer.weight", "weight")
}
_COMPARED_ROWS = 1024


class LoraPair(NamedTuple):
    """Adds `scale * x @ a.T @ b.T` to a module's output. An embedding's `x` is one-hot."""

    a: torch.Tensor  # [rank, in]
    b: torch.Tensor  # [out, rank]
    scale: float


Adapter = Mapping[Place, LoraPair]


class Base(NamedTuple):
    """The base model that adapters are validated against. A random one has only a shape."""

    shape: ModelShape
    source: Path | str | None = None
    # Reads the embedding or the LM head from the checkpoint; returns None if unavailable.
    matrix: Callable[[Place], torch.Tensor | None] | None = None
    awq: bool = False


def read_adapter(source: Path | str, base: Base, name: str) -> Adapter:
    """Read and validate an adapter (a folder, its weights file or a hub id), in float32."""
    return read_with_hash(source, base, name)[0]


def read_with_hash(source: Path | str, base: Base, name: str) -> tuple[Adapter, str]:
    """`read_adapter`, and the content hash of the very files that it read."""
    try:
        config_path, weights_path = adapter_files(locate_adapter(source))
        with unchanged([config_path, weights_path]):
            config = read_settings(config_path)
            saved = read_adapter_tensors(weights_path, base.shape.naming)
            targets = adapter_targets(
                config, base.shape, saved.prefix, saved.modules, saved.skipped
            )
            content_hash = hash_adapter(config_path, weights_path)
        adapter = _pair_up(weights_path, saved, targets, base)
    except HaloError as error:
        raise HaloError(f'adapter "{name}": {error}') from error
    if saved.skipped:
        _log.warning(
            'adapter "%s": skipped %s: the vision or audio tower, and modules that the text model '
            "lacks, cannot change an answer to text",
            name,
            first_of(saved.skipped),
        )
    for warning in _warnings(adapter, config, base):
        _log.warning('adapter "%s" %s', name, warning)
    return adapter, content_hash


def _warnings(adapter: Adapter, config: Settings, base: Base) -> Iterator[str]:
    """Yield warnings about things that PEFT would accept, but that are probably mistakes."""
    stated = str(config.get("base_model_name_or_path", ""))
    if base.source is not None and not may_be_same_model(stated, base.source):
        yield f'was trained for "{stated}", but the model is "{base.source}"'
    if base.awq and stated and "awq" not in stated.lower() and stated != str(base.source):
        yield (
            f'was trained for "{stated}", and AWQ has rescaled the inputs of this model\'s '
            "projections, so it may answer differently; check its answers, or use a GPTQ or FP8 "
            "release"
        )
    causes = {
        "lora_alpha or alpha_pattern gives a scale of 0": [
            place for place, pair in adapter.items() if not pair.scale
        ],
        "lora_A or lora_B is all zeros, as before training": [
            place for place, (a, b, _) in adapter.items() if not (a.any() and b.any())
        ],
    }
    for cause, places in causes.items():
        if len(places) == len(adapter):
            yield f"changes nothing, and answers as the base model does: {cause}"
        elif places:
            yield f"does not change {first_of([module_path(*p) for p in places])}: {cause}"


def _pair_up(
    path: Path, saved: SavedTensors, targets: Mapping[Place, Target], base: Base
) -> Adapter:
    """The projections of a fused module each get its A, and their own rows of its B."""
    tensors, modules = dict(saved.tensors), saved_modules(base.shape)
    frozen = {key: tensors.pop(key) for key in _FROZEN if key in tensors}
    sizes, mixtures, hidden = {}, base.shape.mixtures, base.shape.hidden
    for (layer, name), target in targets.items():
        module, (outputs, inputs), _ = modules[layer, name]
        both = {module: ((target.rank, inputs), (outputs, target.rank))}
        if target.experts and layer is not None:
            both = {x.module: saved_sizes(x, name, mixtures[layer], hidden) for x in target.experts}
        for module, (a, b) in both.items():
            sizes[_key(module, "A")], sizes[_key(module, "B")] = a, b
    tied = HEAD in targets and targets[HEAD].tied
    problem = (
        _find_bad_tensor(tensors, sizes, saved.keys)
        or (tied and _find_untied(tensors))
        or _find_changed_copy(frozen, base)
    )
    if problem:
        raise HaloError(f"{path}: {problem}")

    def read(module: str, half: str) -> torch.Tensor:
        return tensors[_key(module, half)].detach()

    def pair(layer: int | None, name: str, target: Target) -> LoraPair:
        module, _, rows = modules[layer, name]
        if target.experts and layer is not None:
            a, b = gather_experts(target, name, mixtures[layer], hidden, read)
        else:
            a, b = read(module, "A"), read(module, "B")[rows]
        return LoraPair(a.float().contiguous(), b.float().contiguous(), target.scale)

    return {place: pair(*place, target) for place, target in targets.items()}


def _key(module: str, half: str) -> str:
    embeds = module == module_path(*EMBEDDING)
    return f"{PREFIX}{module}." + (f"lora_embedding_{half}" if embeds else f"lora_{half}.weight")


def _find_bad_tensor(
    tensors: Mapping[str, torch.Tensor],
    sizes: Mapping[str, tuple[int, int]],
    keys: Mapping[str, str],
) -> str | None:
    if not tensors:
        return f"holds no LoRA tensor; {ZERO_3}"
    if empty := [key for key, tensor in tensors.items() if not tensor.numel()]:
        return f"{first_of(empty)} has shape {list(tensors[min(empty)].shape)}; {ZERO_3}"
    for key in sorted(tensors.keys() & sizes.keys()):
        tensor = tensors[key]
        if tensor.shape != sizes[key]:
            return (
                f"{key} has shape {list(tensor.shape)}, but this model and the configured rank "
                f"call for {list(sizes[key])}; check that the adapter was trained for this model"
            )
        if not tensor.is_floating_point() or tensor.element_size() < 2:
            return f"{key} is {tensor.dtype}; save the adapter in bfloat16, float16 or float32"
        if not tensor.float().isfinite().all():
            return f"{key} holds NaN or infinite values; use a checkpoint from before it diverged"
    if unused := tensors.keys() - sizes.keys():
        named = first_of([keys[key] for key in unused])
        return f"{named} would not be applied: {_why_unused(min(unused, key=keys.__getitem__))}"
    if missing := sizes.keys() - tensors.keys():
        return (
            f"{first_of(missing)} is missing, though target_modules selects it; "
            "check that the adapter was trained for this model and saved whole"
        )
    return None


def _find_untied(tensors: Mapping[str, torch.Tensor]) -> str | None:
    for half, other in ("AB", "BA"):
        head, embedding = _key(module_path(*HEAD), half), _key(module_path(*EMBEDDING), other)
        if not torch.equal(tensors[head], tensors[embedding].T):
            return (
                f"ensure_weight_tying is set, but {head} is not the transpose of {embedding}; "
                "set it as it was in training"
            )
    return None


def _find_changed_copy(frozen: Mapping[str, torch.Tensor], base: Base) -> str | None:
    size = base.shape.vocab, base.shape.hidden
    for key, copy in frozen.items():
        if copy.shape != size:
            return (
                f"{key} has shape {list(copy.shape)}, but the model's is {list(size)}; if the "
                f"vocabulary was resized, {MERGE_INSTEAD}"
            )
        if base.matrix is None:
            return f"{key} is a trained model's matrix, but this model's weights are random"
        original = base.matrix(_FROZEN[key])
        if original is not None and not _is_copy(copy, original):
            return (
                f"{key} differs from the base model's, which all services share; check that the "
                f"adapter was trained for this model, or {MERGE_INSTEAD}"
            )
    return None


def _is_copy(copy: torch.Tensor, original: torch.Tensor) -> bool:
    """Whether the two are equal, up to rounding to the dtype that was used in training."""
    pieces = list(zip(copy.split(_COMPARED_ROWS), original.split(_COMPARED_ROWS), strict=True))
    # AWQ and GPTQ save a bfloat16 model in float16, which rounds its smallest values.
    if original.dtype == torch.float16 and all(saved.half().equal(rows) for saved, rows in pieces):
        return True
    return any(
        all(torch.equal(saved.float(), rows.to(dtype).float()) for saved, rows in pieces)
        for dtype in (torch.float32, torch.bfloat16, torch.float16)
    )


def _why_unused(key: str) -> str:
    if key.endswith(".bias"):
        return f"trained biases are not supported; {MERGE_INSTEAD}"
    if key.startswith(tuple(PREFIX + path for path in TEXT_MODULES)):
        if key.removesuffix(".weight").endswith(("_A", "_B")):
            return "halolib adapts no such module, or target_modules does not select it"
        if ".lora_" not in key:
            return f"only LoRA is applied, and no module that was trained whole; {MERGE_INSTEAD}"
    example = _key(module_path(0, "q_proj"), "A")
    return f"keys must look like {example}, as PEFT's save_pretrained writes them"
