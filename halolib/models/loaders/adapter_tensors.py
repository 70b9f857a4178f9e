"""Read a consistent snapshot of an adapter's files, and normalize tensor names to PEFT's."""

import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import torch

from halolib.architectures.naming import Naming
from halolib.errors import HaloError
from halolib.models.loaders.weights_file import (
    changed,
    first_of,
    list_tensors,
    read_pickle,
    read_tensor,
)
from halolib.sources.tensor_names import TEXT_PREFIXES, is_unused, text_name, unwrapped

PREFIX = "base_model.model."
# transformers saves no prefix, and a model that PEFT wrapped twice has two.
_ANY_PREFIX = re.compile(r"^(base_model\.model\.)*")
TEXT_MODULES = ("model.layers.", "model.embed_tokens", "model.per_layer_", "lm_head.")
# A plain state dict keeps the adapter's name, which is "default" unless its trainer chose one.
_ADAPTER_NAME = re.compile(r"(\.lora_(?:embedding_)?[AB])\.(?!weight$|bias$)([^.]+)")
_TRAINING_STATE = re.compile(r"\.(lora_velora_embed|lora_monteclora_sampler)\b")
_TICK_S = 0.02  # writes this close together may leave a file the same timestamps


class SavedTensors(NamedTuple):
    """An adapter's tensors that matter at inference, by PEFT's names for a text-only model."""

    tensors: dict[str, torch.Tensor]
    keys: dict[str, str]  # what each is called in the file
    prefix: str  # the one of `TEXT_PREFIXES` that it was trained under
    skipped: list[str]  # the file's keys that cannot change an answer to text

    @property
    def modules(self) -> set[str]:
        """The paths of the modules that have a LoRA."""
        paired = (key.removeprefix(PREFIX).partition(".lora_") for key in self.tensors)
        return {path for path, found, _ in paired if found}


def read_adapter_tensors(path: Path, naming: Naming) -> SavedTensors:
    if path.suffix == ".safetensors":
        tensors = {stored.key: read_tensor(stored) for stored in list_tensors(path)}
    else:
        tensors = read_pickle(path)
    names = {found[2] for key in tensors if (found := _ADAPTER_NAME.search(unwrapped(key)))}
    if len(names) > 1:
        raise HaloError(
            f"{path}: holds several adapters ({', '.join(sorted(names))}); save one with PEFT's "
            "save_pretrained"
        )
    keys: dict[str, str] = {}
    prefix, skipped = TEXT_PREFIXES[0], []
    for key in (key for key in tensors if not _TRAINING_STATE.search(key)):
        bare = _ANY_PREFIX.sub("", unwrapped(key))
        if is_unused(name := text_name(bare), naming):
            skipped.append(key)
            continue
        prefix = next((p for p in TEXT_PREFIXES[1:] if bare.startswith(p)), prefix)
        saved = _ADAPTER_NAME.sub(r"\1", PREFIX + name if name.startswith(TEXT_MODULES) else key)
        if keys.setdefault(saved, key) != key:
            raise HaloError(f"{path}: {key} and {keys[saved]} name the same tensor; remove one")
    if skipped and not keys:
        raise HaloError(
            f"{path}: adapts only {first_of(skipped)}, which cannot change an answer to text; "
            "serve the base model instead"
        )
    return SavedTensors({saved: tensors[key] for saved, key in keys.items()}, keys, prefix, skipped)


@contextmanager
def unchanged(paths: Sequence[Path]) -> Iterator[None]:
    """Raise if any of these files is written or replaced during the block."""
    before = [_stamp(path) for path in paths]
    if any(stamp and abs(time.time() - stamp[0] / 1e9) < _TICK_S for stamp in before):
        time.sleep(_TICK_S)
    try:
        yield
    finally:  # also after an error, which the change then explains
        for path, stamp in zip(paths, before, strict=True):
            if _stamp(path) != stamp:
                raise changed(path)


def _stamp(path: Path) -> tuple[int, int, int] | None:
    """A file's version. It uses ctime, since `cp -p` sets the modification time back."""
    with suppress(OSError):
        status = path.stat()
        return status.st_ctime_ns, status.st_ino, status.st_size
    return None
