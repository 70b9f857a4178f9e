"""Incremental detokenization, whose pieces join to the text of decoding all tokens at once.

The exception is invalid UTF-8 in a run of byte-fallback tokens. Decoded at once, one bad byte turns
the whole run into U+FFFD. Here the run's valid characters are kept, since they may have been sent.
"""

import re
from typing import Any

from tokenizers.decoders import ByteLevel

_REPLACEMENT = "\ufffd"
_LONGEST_CHARACTER_BYTES = 4
# A byte-level vocabulary spells a printable byte as itself, and the rest as letters from 256 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + i): byte for i, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class IdDecoder:
    """For a model with no tokenizer: a token's text is its id and a space."""

    def push(self, token_id: int) -> str:
        return f"{token_id} "

    def flush(self) -> str:
        return ""


class Vocabulary:
    """Lookup tables for one `tokenizers.Tokenizer`, shared by all of its detokenizers."""

    def __init__(self, backend: Any, size: int) -> None:
        # Not `get_vocab`, which would hold the GIL, and so stall streams while an adapter loads.
        ids = {token: i for i in range(size) if (token := backend.id_to_token(i)) is not None}
        added = backend.get_added_tokens_decoder()
        self.decode = backend.decode
        self.longest_token = max(map(len, ids))
        # A model's vocabulary is often padded beyond its tokenizer's; those ids have no text.
        self.special = {i: token.content for i, token in added.items() if token.special}
        self.visible = frozenset(ids.values()).difference(self.special)
        self.fallback_bytes = frozenset(
            i for token, i in ids.items() if re.fullmatch("<0x[0-9A-F]{2}>", token)
        )
        self.plain = min(
            (i for token, i in ids.items() if token[-1:].isascii() and token.isalpha()),
            key=lambda i: (i not in self.visible, i),
        )
        self._lengths: dict[int, int] = {}
        # Under a byte-level decoder, a token of whole characters has the same text anywhere.
        self.fixed_texts: dict[int, str] = {}  # filled as tokens are met
        self._has_fixed_texts = isinstance(backend.decoder, ByteLevel)
        self._spelling = backend.id_to_token
        self._added = {i: token.content for i, token in added.items()}
        self._byte_level = backend.decoder is not None and backend.decoder.decode(["Ã©"]) == "é"

    def token_bytes(self, token_id: int) -> bytes:
        if token_id in self._added:
            return self._added[token_id].encode()
        spelling: str = self._spelling(token_id) or ""
        if token_id in self.fallback_bytes:
            return bytes.fromhex(spelling[3:5])
        if self._byte_level and set(spelling) <= _BYTES.keys():
            return bytes(map(_BYTES.__getitem__, spelling))
        return self.decode([self.plain, token_id])[self.length_alone(self.plain) :].encode()

    def length_alone(self, token_id: int) -> int:
        if token_id not in self._lengths:
            self._lengths[token_id] = len(text := self.decode([token_id]))
            if self._has_fixed_texts and _REPLACEMENT not in text:
                self.fixed_texts[token_id] = text
        return self._lengths[token_id]


class WindowDecoder:
    """Decodes each token together with the previous one, and returns only the new text.

    The previous token keeps SentencePiece from stripping a leading space. A reply that
    `continues` a prompt starts after a plain token for the same reason.
    """

    def __init__(self, vocabulary: Vocabulary, *, continues: bool) -> None:
        self._vocabulary = vocabulary
        self._window: list[int] = []
        self._shown = 0  # characters of the window's text
        self._missing_bytes = 0  # of the character that byte-fallback tokens have begun
        self._between_characters = True
        if continues:
            self._restart_window(vocabulary.plain)

    def push(self, token_id: int) -> str:
        """Add a token, and return the text that no later token can change."""
        vocabulary = self._vocabulary
        if self._between_characters and (text := vocabulary.fixed_texts.get(token_id)):
            return text
        if token_id not in vocabulary.visible:
            return ""
        self._between_characters = False
        if token_id in vocabulary.fallback_bytes:
            return self._push_byte(token_id)
        self._window.append(token_id)
        self._missing_bytes = 0
        text = vocabulary.decode(self._window)
        if text.endswith(_REPLACEMENT):
            return self._hold_last_character(text)
        new = text[self._shown :]
        self._restart_window(token_id)
        return new

    def flush(self) -> str:
        """Return the text that is still held back, at the end of a reply."""
        held = self._vocabulary.decode(self._window)[self._shown :]
        self._missing_bytes = 0
        if held:
            self._restart_window(self._vocabulary.plain)
        return held

    def _push_byte(self, token_id: int) -> str:
        [byte], text = self._vocabulary.token_bytes(token_id), ""
        if self._missing_bytes and 0x80 <= byte < 0xC0:
            self._missing_bytes -= 1
        else:
            text = self.flush()  # a character that was cut short must not spoil this one
            self._missing_bytes = (byte >= 0xC0) + (byte >= 0xE0) + (byte >= 0xF0)
        self._window.append(token_id)
        if not self._missing_bytes:
            text += self._vocabulary.decode(self._window)[self._shown :]
            self._restart_window(self._vocabulary.plain)
        return text

    def _restart_window(self, token_id: int) -> None:
        self._window, self._between_characters = [token_id], True
        self._shown = self._vocabulary.length_alone(token_id)

    def _hold_last_character(self, text: str) -> str:
        new = text[self._shown : -1]
        # UTF-8 resynchronizes within one character, so the window can stay short.
        self._window = self._window[-_LONGEST_CHARACTER_BYTES:]
        self._shown = len(self._vocabulary.decode(self._window)) - 1
        return new


class SpecialTokenDecoder(WindowDecoder):
    """Also writes the names of special tokens."""

    def push(self, token_id: int) -> str:
        if (name := self._vocabulary.special.get(token_id)) is None:
            return super().push(token_id)
        text = self.flush() + name
        self._restart_window(self._vocabulary.plain)
        return text
