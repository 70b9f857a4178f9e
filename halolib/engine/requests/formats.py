"""The forms that a reply can be held to: OpenAI's `response_format`, and vLLM's options."""

import json
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PlainValidator, model_validator

from halolib.engine.requests.checks import UNSUPPORTED, RequestModel, must_be
from halolib.engine.requests.errors import BadRequest
from halolib.recipe.template_kwargs import json_object_error
from halolib.text.lark import choice_grammar, regex_grammar

MAX_SCHEMA_BYTES = 64 * 1024
MAX_GRAMMAR_CHARS, MAX_CHOICE_STRINGS = 64 * 1024, 4096
_compact_json = json.JSONEncoder(separators=(",", ":")).encode


def _check_schema(schema: Any) -> dict[str, Any]:
    if cause := json_object_error(schema, MAX_SCHEMA_BYTES):  # first, so a huge one is not encoded
        raise BadRequest(cause)
    try:
        text = _compact_json(schema)
    except ValueError as error:  # an integer with too many digits
        raise BadRequest(f"is not JSON: {error}") from None
    if len(text) > MAX_SCHEMA_BYTES:
        raise BadRequest(f"is over {MAX_SCHEMA_BYTES} bytes; simplify it")
    return json.loads(text)  # a copy, which the caller cannot change


Schema = Annotated[dict[str, Any], PlainValidator(_check_schema)]


class JsonSchema(RequestModel):
    value: Schema = Field({"type": "object"}, alias="schema")
    name: Any = None
    description: Any = None
    strict: Any = None


class ResponseFormat(RequestModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _check_type(self) -> Self:
        if self.type == "json_schema" and self.json_schema is None:
            raise BadRequest("is required", "json_schema")
        if self.type != "json_schema" and self.json_schema is not None:
            raise BadRequest(f"is not supported with type {self.type}", "json_schema", UNSUPPORTED)
        return self

    @property
    def answer_schema(self) -> dict[str, Any] | None:
        """None if the reply may be any text."""
        if self.type == "text":
            return None
        return self.json_schema.value if self.json_schema else {"type": "object"}


def _from_text(schema: Any) -> Any:
    if not isinstance(schema, str):
        return schema
    if len(schema) > MAX_SCHEMA_BYTES:
        raise BadRequest(f"is over {MAX_SCHEMA_BYTES} bytes; simplify it")
    try:
        return json.loads(schema)
    except (ValueError, RecursionError) as error:
        raise BadRequest(f"is not JSON: {error}") from None


_Text = Annotated[str, Field(min_length=1, max_length=MAX_GRAMMAR_CHARS)]
_Choices = Annotated[
    list[_Text],
    must_be(f"1 to {MAX_CHOICE_STRINGS} strings, none empty", range(1, MAX_CHOICE_STRINGS + 1)),
]


class StructuredOutputs(RequestModel):
    value: Annotated[Schema, BeforeValidator(_from_text)] | None = Field(None, alias="json")
    json_object: bool = False
    choice: _Choices | None = None
    regex: _Text | None = None
    grammar: _Text | None = None
    disable_any_whitespace: Literal[False] = False
    disable_additional_properties: Literal[False] = False

    @model_validator(mode="after")
    def _check_kind(self) -> Self:
        kinds = self.value is not None, self.json_object, self.choice, self.regex, self.grammar
        if sum(map(bool, kinds)) != 1:
            raise BadRequest(
                "must have exactly one of choice, regex, json, json_object and grammar"
            )
        if sum(map(len, self.choice or ())) > MAX_GRAMMAR_CHARS:
            raise BadRequest(f"holds over {MAX_GRAMMAR_CHARS} characters", "choice")
        if "%llguidance" in (self.grammar or ""):  # it could undo the server's own options
            raise BadRequest("may not set %llguidance options", "grammar")
        return self

    @property
    def answer_schema(self) -> dict[str, Any] | None:
        """None if it does not ask for JSON."""
        return {"type": "object"} if self.json_object else self.value

    @cached_property
    def answer_grammar(self) -> str:
        """Lark or GBNF, if it does not ask for JSON."""
        if self.choice:
            return choice_grammar(self.choice)
        return self.grammar or regex_grammar(self.regex or "")
