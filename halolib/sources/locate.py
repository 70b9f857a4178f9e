"""Resolve a folder or a hub id to local files, downloading only those that are needed."""

import glob
import hashlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from halolib.errors import HaloError
from halolib.recipe.paths import HubId
from halolib.sources.hub import Snapshot, cached_file
from halolib.sources.quantization_config import QUANTIZER_FILES, read_scheme
from halolib.sources.settings import read_settings

ADAPTER_CONFIG = "adapter_config.json"
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")  # in PEFT's order of choice
_WHOLE_CHECKPOINT = "model.safetensors"
_SHARD_INDEX = "model.safetensors.index.json"
VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
# Read only for a model with no other vocabulary. An adapter's is a copy: training cannot change it.
TEKKEN_JSON = "tekken.json"
_TEXT_FILES = (
    *VOCABULARIES,
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
    "processor_config.json",
    "additional_chat_templates/*.jinja",
)
_MODEL_CONFIGS = ("config.json", *QUANTIZER_FILES)
_MODEL_METADATA = (*_MODEL_CONFIGS, ADAPTER_CONFIG, *_TEXT_FILES)
_ADAPTER_METADATA = (ADAPTER_CONFIG, *_TEXT_FILES)


def locate_model(source: Path | str, *, weights: bool) -> Path:
    """The folder with a model's config and tokenizer and, if `weights`, its checkpoint."""
    if isinstance(source, Path):
        _require_config(source, source)
        folder = source
    else:
        folder = _download_model(source, weights=weights)
    for path in checkpoint_files(folder) if weights else ():
        if not path.is_file():
            raise HaloError(f'model "{source}" lacks {path.name}; copy or download it again')
    return folder


def locate_config(source: Path | str) -> Path:
    """The folder with a model's config.json. The hub is asked only if its cache has none."""
    if isinstance(source, Path):
        return locate_model(source, weights=False)
    if cached := cached_file(source, "config.json"):
        return cached.parent
    snapshot = _model_snapshot(source)
    snapshot.download(_MODEL_CONFIGS)
    _require_config(source, snapshot.folder)
    snapshot.update_refs()
    return snapshot.folder


def locate_adapter(source: Path | str) -> Path:
    """An adapter's folder; or its weights file, where `source` names that file."""
    if isinstance(source, str):
        source = _download_adapter(source)
    config, _ = adapter_files(source)
    return config.parent if source == config else source


def locate_adapter_config(source: Path | str, *, ask_hub: bool = True) -> Path:
    """An adapter's adapter_config.json alone. The hub is asked only if its cache has none."""
    if isinstance(source, Path):
        return (source.parent if source.is_file() else source) / ADAPTER_CONFIG
    if cached := cached_file(source, ADAPTER_CONFIG):
        return cached
    if not ask_hub:
        raise HaloError(f'"{source}" is not in the cache')
    snapshot = _adapter_snapshot(source)
    snapshot.download([ADAPTER_CONFIG])
    snapshot.update_refs()
    return snapshot.folder / ADAPTER_CONFIG


def pin_commits(model: object, adapters: Iterable[object]) -> None:
    """Resolve a recipe's hub ids to commits, with no download, so that all its processes agree."""
    if isinstance(model, HubId):
        _model_snapshot(model)
    first: dict[str, HubId] = {}
    for adapter in adapters:
        if isinstance(adapter, HubId):
            _adapter_snapshot(first.setdefault(adapter, adapter))
            adapter.commit = first[adapter].commit


def refuse_embedded_adapter(source: Path | str, folder: Path, adapters: Iterable[object]) -> None:
    """Refuse a model whose folder holds an adapter, which transformers would apply to it.

    A local one is served if that adapter is every service's. For a hub id, transformers would
    not even use the repository's own weights.
    """
    config = folder / ADAPTER_CONFIG
    own = (folder, config, *(folder / name for name in _ADAPTER_WEIGHTS))
    if not config.is_file() or (source == folder and all(a in own for a in adapters)):
        return
    way_out = (
        "give that folder to every service as its adapter, or move the adapter's files out"
        if source == folder
        else "name its base as the model and this as a service's adapter"
    )
    raise HaloError(
        f'model "{source}" holds an adapter, which transformers would apply ({config}); {way_out}. '
        f"If the weights have it merged in already, serve a copy without {ADAPTER_CONFIG}"
    )


def adapter_files(path: Path) -> tuple[Path, Path]:
    """The config and the weights of the adapter at `path`: its folder, or either of the two."""
    if not path.exists():
        raise HaloError(f"{path} does not exist")
    folder = path if path.is_dir() else path.parent
    config = folder / ADAPTER_CONFIG
    if not config.is_file():
        raise HaloError(
            f"{folder} has no {ADAPTER_CONFIG}; name a folder that PEFT's save_pretrained wrote"
        )
    candidates = (
        [folder / name for name in _ADAPTER_WEIGHTS] if path in (folder, config) else [path]
    )
    for weights in candidates:
        if weights.is_file():
            return config, weights
    if (folder / "adapters.safetensors").is_file() or (folder / "adapters.npz").is_file():
        raise HaloError(f"{folder} holds an MLX adapter; convert it to PEFT's format")
    raise HaloError(f"{folder} has neither {' nor '.join(_ADAPTER_WEIGHTS)}")


def hash_adapter(config: Path, weights: Path) -> str:
    """An adapter's content hash: what `cat CONFIG WEIGHTS | sha256sum` prints."""
    digest = hashlib.sha256()
    for path in (config, weights):
        try:
            with path.open("rb") as file:
                hashlib.file_digest(file, lambda: digest)
        except OSError as error:
            raise HaloError(f"{path}: cannot be read: {error.strerror}") from error
    return digest.hexdigest()


def checkpoint_files(folder: Path) -> list[Path]:
    """The safetensors files of a checkpoint. As in transformers, a single file beats an index."""
    if (folder / _WHOLE_CHECKPOINT).is_file():
        return [folder / _WHOLE_CHECKPOINT]
    if not (folder / _SHARD_INDEX).is_file():
        raise HaloError(
            f"{folder} has neither {_WHOLE_CHECKPOINT} nor {_SHARD_INDEX}; only safetensors "
            "checkpoints load, and transformers' save_pretrained converts the others"
        )
    index = read_settings(folder / _SHARD_INDEX)
    names = list(index.section("weight_map").values.values())
    if not names or any(not isinstance(name, str) or Path(name).name != name for name in names):
        raise index.error("weight_map must map each tensor to a file in the same folder")
    return [folder / name for name in sorted(set(names))]


def holds_checkpoint(folder: Path) -> bool:
    """Whether all the files of a checkpoint are in `folder`."""
    with suppress(HaloError):
        return all(path.is_file() for path in checkpoint_files(folder))
    return False


def has_vocabulary(folder: Path) -> bool:
    return _holds_any(folder, VOCABULARIES)


def _holds_any(folder: Path, names: Sequence[str]) -> bool:
    return any((folder / name).is_file() for name in names)


def _require_config(source: Path | str, folder: Path) -> None:
    if source == folder and not folder.is_dir():
        cause = "is a file; name the folder that holds it" if folder.exists() else "does not exist"
        raise HaloError(f'model "{source}" {cause}')
    if not (folder / "config.json").is_file():
        is_adapter = (folder / ADAPTER_CONFIG).is_file()
        hint = "it is an adapter, so give it to a service" if is_adapter else "it is not a model"
        raise HaloError(f'model "{source}" has no config.json: {hint}')


def _model_snapshot(hub_id: str) -> Snapshot:
    return Snapshot(hub_id, _MODEL_METADATA, holds_checkpoint)


def _adapter_snapshot(hub_id: str) -> Snapshot:
    return Snapshot(hub_id, _ADAPTER_METADATA, lambda at: _holds_any(at, _ADAPTER_WEIGHTS))


def _download_model(hub_id: str, *, weights: bool) -> Path:
    snapshot = _model_snapshot(hub_id)
    snapshot.download(_MODEL_METADATA)
    _require_config(hub_id, folder := snapshot.folder)
    if not has_vocabulary(folder):
        snapshot.download([TEKKEN_JSON])
    if weights:
        read_scheme(folder)  # a model that we refuse is not worth gigabytes of download
        # Named files, not *.safetensors: some repositories hold the weights twice, in two layouts.
        if not holds_checkpoint(folder):
            snapshot.download_weights((_WHOLE_CHECKPOINT, _SHARD_INDEX))
        if missing := [path.name for path in checkpoint_files(folder) if not path.is_file()]:
            snapshot.download_weights(list(map(glob.escape, missing)))
    snapshot.update_refs()
    return folder


def _download_adapter(hub_id: str) -> Path:
    snapshot = _adapter_snapshot(hub_id)
    snapshot.download(_ADAPTER_METADATA)
    if not (snapshot.folder / ADAPTER_CONFIG).is_file():
        raise HaloError(
            f'"{hub_id}" has no {ADAPTER_CONFIG}; name a repository that PEFT wrote, or the '
            "folder in it that has the adapter, as owner/name/subfolder"
        )
    for name in _ADAPTER_WEIGHTS:
        if not _holds_any(snapshot.folder, _ADAPTER_WEIGHTS):
            snapshot.download_weights([name])
    snapshot.update_refs()
    return snapshot.folder
