"""Reduce OpenAI-style chat messages to the roles and plain text that a chat template reads."""

from collections.abc import Mapping
from typing import Any

from halolib.engine.requests.checks import require
from halolib.engine.requests.faults import BadRequest

MAX_PARTS = 4096
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
_KEYS = ("role", "content", "name", "parsed")  # OpenAI's client adds the last, a copy of content


def plain_messages(messages: Any) -> list[dict[str, str]]:
    require(isinstance(messages, list | tuple), "messages", "a list", messages)
    if not messages:
        raise BadRequest("messages is empty; send at least one", "messages")
    if len(messages) > MAX_PARTS or sum(map(_parts, messages)) > MAX_PARTS:
        raise BadRequest(f"messages holds over {MAX_PARTS} messages or parts", "messages")
    return [_plain(message, f"messages[{index}]") for index, message in enumerate(messages)]


def _parts(message: Any) -> int:
    content = message.get("content") if isinstance(message, Mapping) else None
    return len(content) if isinstance(content, list) else 1


def _plain(message: Any, param: str) -> dict[str, str]:
    require(isinstance(message, Mapping), param, "an object with a role and content", message)
    role = message.get("role")
    require(isinstance(role, str) and role in _ROLES, f"{param}.role", " or ".join(_ROLES), role)
    for key, value in message.items():
        if value and key not in _KEYS:
            where = f"{param}.{key}"[:100]
            raise BadRequest(f"{where} is not supported", where, "unsupported_parameter")
    plain = {"role": _ROLES[role], "content": _text(message.get("content"), f"{param}.content")}
    if (name := message.get("name")) is not None:
        require(isinstance(name, str), f"{param}.name", "a string", name)
        plain["name"] = name
    return plain


def _text(content: Any, param: str) -> str:
    if isinstance(content, str):
        return content
    require(isinstance(content, list), param, "a string or a list of text parts", content)
    for index, part in enumerate(content):
        where = f"{param}[{index}]"
        require(isinstance(part, Mapping), where, "an object", part)
        require(part.get("type") == "text", f"{where}.type", '"text"', part.get("type"))
        require(isinstance(part.get("text"), str), f"{where}.text", "a string", part.get("text"))
    return "\n".join(part["text"] for part in content)
