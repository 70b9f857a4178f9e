"""Keep a path that came over HTTP within the recipe's `adapter_folders`."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from halolib.engine.requests.errors import BadRequest
from halolib.text.files import TOOL_TEMPLATE


def confined(asked: str, folders: Sequence[Path]) -> Path:
    """Resolve an adapter's path. A relative one is tried in `folders`, then the working folder.

    A path that leads outside gets the same error whether or not anything is there.
    """
    roots = [_real(folder) for folder in folders]
    for start in (*roots, Path()):
        try:
            path = Path(os.path.abspath(start / asked))  # noqa: PTH100  (`..` must not touch the disk)
            # A weights file may be a link, whose target has no config beside it.
            folder = _real(path.parent if path.is_file() else path)
            if not (_within(path, roots) and _within(folder, roots)):
                continue
            names = [*(entry.name for entry in folder.iterdir()), TOOL_TEMPLATE]
            escaping = [name for name in names if not _within(folder / name, roots)]
        except (OSError, ValueError):  # missing, unreadable, too long, a NUL
            continue
        if escaping:
            message = (
                f"lora_path holds a link, {min(escaping)!r}, that leads out of adapter_folders"
            )
            raise BadRequest(f"{message}; put a copy in its place", "lora_path")
        return folder / path.name if path.is_file() else folder
    places = ", ".join(map(str, roots))
    raise BadRequest(f"lora_path names no adapter within adapter_folders: {places}", "lora_path")


def confined_template(asked: str, folders: Sequence[Path]) -> Path:
    """Resolve a chat template's path as an adapter's. Clients can read it, through /tokenize."""
    roots = [_real(folder) for folder in folders]
    for start in (*roots, Path()):
        with suppress(OSError, ValueError):
            path = _real(start / asked)
            if _within(path, roots) and path.suffix == ".jinja" and path.is_file():
                return path
    places = ", ".join(map(str, roots))
    message = f"chat_template names no .jinja file within adapter_folders: {places}"
    raise BadRequest(message, "chat_template")


def _within(path: Path, roots: Sequence[Path]) -> bool:
    return any(map(_real(path).is_relative_to, roots))


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # `Path.resolve` raises on a loop of links
