"""Read the tokenizer files and the chat template in a model's or an adapter's folder."""

import hashlib
from pathlib import Path
from typing import Any, NamedTuple

from halolib.errors import HaloError
from halolib.sources.locate import VOCABULARIES
from halolib.sources.settings import read_settings, refuse_lfs_pointer

TOKENIZER_JSON, TOKENIZER_CONFIG = "tokenizer.json", "tokenizer_config.json"
SPECIAL_TOKENS, ADDED_TOKENS = "special_tokens_map.json", "added_tokens.json"
_TOKENIZER_FILES = (*VOCABULARIES, "merges.txt", TOKENIZER_CONFIG, SPECIAL_TOKENS, ADDED_TOKENS)
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
_FILES_WITH_TEMPLATES = (TOKENIZER_CONFIG, "chat_template.json", "processor_config.json")
_TEMPLATE_FILES = {"default": "chat_template.jinja", "tool_use": TOOL_TEMPLATE}


class ChatTemplates(NamedTuple):
    """The sources of a tokenizer's chat templates, under transformers' names for them."""

    default: str | None = None
    tool_use: str | None = None  # replaces the default when tools are offered

    def mention(self, text: str) -> bool:
        return any(text in source for source in self if source)


def tokenizer_digest(folder: Path) -> bytes | None:
    """A hash of the folder's tokenizer files, or None if it has none."""
    paths = [folder / name for name in _TOKENIZER_FILES if (folder / name).exists()]
    hashes = (path.name.encode() + hashlib.sha256(read_bytes(path)).digest() for path in paths)
    return b"".join(hashes) or None


def read_chat_templates(folder: Path) -> tuple[ChatTemplates | None, dict[str, Path]]:
    """The folder's templates, in transformers' order of choice, and the file of each by name."""
    paths = {
        name: path for name, file in _TEMPLATE_FILES.items() if (path := folder / file).exists()
    }
    if paths:
        return ChatTemplates(**{name: read_text(path) for name, path in paths.items()}), paths
    for path in (folder / name for name in _FILES_WITH_TEMPLATES):
        given = read_json(path).get("chat_template")
        if isinstance(given, list):
            given = {t.get("name"): t.get("template") for t in given if isinstance(t, dict)}
        named: dict[Any, Any] = given if isinstance(given, dict) else {"default": given}
        found = {name: named[name] for name in _TEMPLATE_FILES if named.get(name) is not None}
        if not all(isinstance(source, str) for source in found.values()):
            raise HaloError(f"{path}: chat_template must be text")
        if found:
            sources = {name: source.removeprefix("\ufeff") for name, source in found.items()}
            return ChatTemplates(**sources), dict.fromkeys(sources, path)
    return None, {}


def read_json(path: Path) -> dict[str, Any]:
    """Read a JSON object. A file that is absent counts as empty."""
    return dict(read_settings(path).values) if path.exists() else {}


def read_text(path: Path) -> str:
    try:
        return read_bytes(path).decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise HaloError(f"{path}: {error}; save it as UTF-8") from error


def read_bytes(path: Path) -> bytes:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise HaloError(f"{path}: cannot be read: {error.strerror}") from error
    refuse_lfs_pointer(path, data)
    return data
