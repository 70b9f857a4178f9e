"""A service's tokenizer and chat template, safe to call from several threads.

`special_ids` maps the text of each token that detokenizing skips to its id. Given the `context`,
`encode` can refuse a prompt that is far too long without tokenizing all of it.
"""

from collections.abc import Mapping
from typing import Any

from halolib.errors import HaloError
from halolib.executor.logits import Channels, TaggedThinking
from halolib.text.chat import ChatEncoder
from halolib.text.decoding import IdDecoder, SpecialTokenDecoder, WindowDecoder
from halolib.text.files import ChatTemplates
from halolib.text.tokenizer import Tokenizer
from halolib.text.tools.formats import ToolFormat


class IdCodec:
    """For a model with random weights, which has no tokenizer."""

    special_ids: Mapping[str, int] = {}

    @property
    def chat(self) -> Any:
        return self.encode("", 0)

    tool_chat = chat

    def encode(self, text: str, context: int) -> list[int]:
        raise HaloError(
            "this model has random weights and no tokenizer; "
            "send a completion whose prompt is a list of token ids"
        )

    def decoder(self, *, continues: bool, skip_special: bool = True) -> IdDecoder:
        return IdDecoder()

    def token_bytes(self, token_id: int) -> bytes:
        return IdDecoder().push(token_id).encode()


class TextCodec:
    """A tokenizer, with its chat templates if it has any."""

    def __init__(
        self, tokenizer: Tokenizer, templates: ChatTemplates, tool_format: ToolFormat | None = None
    ) -> None:
        self.tokenizer, self.special_ids = tokenizer, tokenizer.special_ids
        self.templates = templates
        self._chat, self._tool_chat = (
            ChatEncoder(tokenizer, source, tool_format) if source else None for source in templates
        )

    @property
    def can_think(self) -> bool:
        """Whether it has thinking that the engine can follow, and so cap."""
        chats = filter(None, (self._chat, self._tool_chat))
        return any(isinstance(chat.thinking, TaggedThinking | Channels) for chat in chats)

    @property
    def end_token_ids(self) -> frozenset[int]:
        """The tokenizer's own, and those of the templates' formats."""
        chats = filter(None, (self._chat, self._tool_chat))
        return self.tokenizer.end_token_ids.union(*(chat.end_token_ids for chat in chats))

    @property
    def tool_chat(self) -> ChatEncoder:
        """The encoder of a chat that offers tools."""
        return self._tool_chat or self.chat

    @property
    def chat(self) -> ChatEncoder:
        if self._chat is None:
            raise HaloError(
                "this model has no chat template; send a plain completion, or name a Jinja file "
                "as the service's chat_template"
            )
        return self._chat

    def encode(self, text: str, context: int) -> list[int]:
        return self.tokenizer.encode(text, context, add_special_tokens=True)

    def decoder(self, *, continues: bool, skip_special: bool = True) -> WindowDecoder:
        kind = WindowDecoder if skip_special else SpecialTokenDecoder
        return kind(self.tokenizer.vocabulary, continues=continues)

    def token_bytes(self, token_id: int) -> bytes:
        """A token's UTF-8, which may be part of a character. A special token gives its name."""
        return self.tokenizer.vocabulary.token_bytes(token_id)


Codec = IdCodec | TextCodec
