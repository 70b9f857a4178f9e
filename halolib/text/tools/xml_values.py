"""Arguments in the XML format, where a string has no quotes and any other value is JSON."""

import json
from collections.abc import Mapping
from typing import Any

from halolib.text.schemas import ANNOTATIONS

_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as the template writes them
_JSON_TYPES = {
    str: {"string"},
    bool: {"boolean"},
    float: {"integer", "number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}


def is_free_text(schema: Any) -> bool:
    """Whether the schema allows every string, and nothing else but perhaps null."""
    branches = _branches(schema)
    plain = all(branch.keys() <= {"type", "anyOf", *ANNOTATIONS} for branch in branches)
    return plain and _types(schema) - {"null"} == {"string"}


def bare_words(schema: Any) -> list[str]:
    """The strings of a plain enum, if each of them reads back as itself without quotes."""
    if not isinstance(schema, Mapping) or schema.keys() - {"type", "enum", *ANNOTATIONS}:
        return []
    words = schema.get("enum")
    if not isinstance(words, list) or schema.get("type", "string") != "string":
        return []
    safe = (
        isinstance(w, str) and "<" not in w and value_json(w, schema) == _quoted(w) for w in words
    )
    return words if all(safe) else []


def is_written_as_json(schema: Any) -> bool:
    """Whether the grammar writes a value of this schema as JSON, even if it is a string."""
    return not (is_free_text(schema) or bare_words(schema))


def value_json(text: str, schema: Any) -> str:
    """The JSON of the value that `text` stands for in a parameter with this schema."""
    types, word = _types(schema), text.strip()
    word = _PYTHON_WORDS.get(word, word)
    try:  # only the type is needed; `int` as `parse_constant` refuses NaN and Infinity
        kind = type(json.loads(word, parse_int=float, parse_constant=int))
    except (ValueError, RecursionError):
        return _quoted(text)
    if kind is str and is_free_text(schema):
        return _quoted(text)  # its quotes are part of it
    return _quoted(text) if "string" in types and not types & _JSON_TYPES[kind] else word


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _branches(schema: Any) -> list[Mapping[str, Any]]:
    if not isinstance(schema, Mapping):
        return []
    inner = schema.get("anyOf")
    return [schema, *(b for s in (inner if isinstance(inner, list) else ()) for b in _branches(s))]


def _types(schema: Any) -> set[str]:
    declared = (branch.get("type") for branch in _branches(schema))
    listed = (kinds if isinstance(kinds, list) else [kinds] for kinds in declared)
    return {kind for kinds in listed for kind in kinds if isinstance(kind, str)}
