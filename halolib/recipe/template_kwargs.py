"""Check the data that a service or a request gives to a chat template."""

import math
from itertools import repeat
from typing import Any

MAX_DEPTH = 64
_SCALARS = (str, int, type(None))
# The server sets these itself. So it does the special tokens, such as `eos_token`.
_RESERVED = (
    "messages", "conversations", "tools", "chat_template", "add_generation_prompt",
    "continue_final_message", "return_assistant_tokens_mask",
)  # fmt: skip


def template_kwargs_error(kwargs: Any) -> str | None:
    """Why these cannot be a chat template's variables, or None if they can."""
    if cause := json_object_error(kwargs):
        return cause
    taken = (name for name in kwargs if name in _RESERVED or name.endswith("_token"))
    return next((f"cannot set {name[:64]!r}, which the server sets" for name in taken), None)


def json_object_error(value: Any, most_bytes: float = math.inf) -> str | None:
    """Why this is not a JSON object that is shallow enough to walk, or None if it is one.

    The walk stops early if there are more values than `most_bytes` could hold.
    """
    if not isinstance(value, dict):
        return "must be an object"
    level, values = [value], 0
    for _ in range(MAX_DEPTH + 1):
        below: list[Any] = []
        for item in level:
            if isinstance(item, _SCALARS):
                continue
            if isinstance(item, dict) and all(map(isinstance, item, repeat(str))):
                below += item.values()
            elif isinstance(item, list | tuple):
                below += item
            elif not (isinstance(item, float) and math.isfinite(item)):
                return "holds a value that is not JSON"
            if values + len(below) > most_bytes:
                return f"is over {most_bytes} bytes; simplify it"
        if not (level := below):
            return None
        values += len(level)
    return f"is nested more than {MAX_DEPTH} deep"
