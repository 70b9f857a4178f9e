"""Load a model's codec, and those of its adapters, which share what they have in common."""

from pathlib import Path
from weakref import WeakValueDictionary

from halolib.errors import HaloError
from halolib.sources.adapter_config import MERGE_INSTEAD
from halolib.text import files
from halolib.text.codec import TextCodec
from halolib.text.files import ChatTemplates
from halolib.text.template import syntax_error
from halolib.text.tokenizer import Tokenizer
from halolib.text.tokenizer_spec import TokenizerSpec, read_spec, read_spec_in_subprocess
from halolib.text.tools.formats import TOOL_FORMATS


class CodecLoader:
    """Loads codecs for the model in `folder`, whose matrices have `vocab` rows."""

    def __init__(self, folder: Path, vocab: int) -> None:
        self._folder, self._vocab = folder, vocab
        self._templates = templates = files.read_chat_templates(folder)[0] or ChatTemplates()
        spec = read_spec(folder)
        self._base_added = {token["content"] for token in spec.added_tokens}
        self.base = TextCodec(Tokenizer(self._within_vocab(spec, templates)), templates)
        self._tokenizers = WeakValueDictionary(
            {files.tokenizer_digest(folder): self.base.tokenizer}
        )
        self._tokenizers[None] = self.base.tokenizer

    def for_adapter(self, folder: Path, *, serving: bool) -> TextCodec:
        """The codec of an adapter's own files, if any. `serving` reads them in a subprocess."""
        own, paths = files.read_chat_templates(folder)
        templates = own or self._templates
        digest = files.tokenizer_digest(folder)
        if (tokenizer := self._tokenizers.get(digest)) is None:
            spec = (read_spec_in_subprocess if serving else read_spec)(self._folder, folder)
            self._require_usable(spec, templates, folder)
            tokenizer = self._build(self._within_vocab(spec, templates), folder)
            self._tokenizers[digest] = tokenizer
        if tokenizer is self.base.tokenizer and templates == self._templates:
            return self.base
        for name, path in paths.items():
            if (source := getattr(templates, name)) not in self._templates:
                _require_valid(source, path)
        return TextCodec(tokenizer, templates)

    def _build(self, spec: TokenizerSpec, folder: Path) -> Tokenizer:
        base = self.base.tokenizer
        for known in list(self._tokenizers.values()):
            if known.spec == spec:  # files differ with the release that saved them
                return known
        tokenizer = Tokenizer(spec, base)
        added = {token["id"] for token in base.spec.added_tokens}  # trainers rename reserved ones
        for token_id in range(min(base.spec.size, self._vocab)):
            ours, theirs = (t.backend.id_to_token(token_id) for t in (base, tokenizer))
            if ours not in (theirs, None) and token_id not in added:
                raise HaloError(
                    f"{folder}: its tokenizer has {theirs!r} for id {token_id}, but the model's "
                    f"has {ours!r}; check that the adapter was trained for this model"
                )
        return tokenizer

    def _require_usable(self, spec: TokenizerSpec, templates: ChatTemplates, folder: Path) -> None:
        """Refuse added tokens beyond the model's vocabulary, except unused ones like padding."""
        named = spec.named_tokens
        fillers = {named.get(f"{kind}_token") for kind in ("pad", "unk", "mask", "sep", "cls")}
        for token in spec.added_tokens:
            text = token["content"]
            used = text in (named.get("bos_token"), named.get("eos_token")) or templates.mention(
                text
            )
            unused = text in fillers or "pad" in text.lower() or text in self._base_added
            if token["id"] >= self._vocab and (used or not unused):
                raise HaloError(
                    f"{folder}: its tokenizer's {text} has id {token['id']}, beyond the model's "
                    f"vocabulary of {self._vocab}; {MERGE_INSTEAD}"
                )

    def _within_vocab(self, spec: TokenizerSpec, templates: ChatTemplates) -> TokenizerSpec:
        """Drop the added tokens that the model has no row for, so that their spelling is text."""
        needed = [t["id"] for t in spec.added_tokens if templates.mention(t["content"])]
        size = max([self._vocab, *(token_id + 1 for token_id in needed)])
        return spec._replace(added_tokens=[t for t in spec.added_tokens if t["id"] < size])


def with_overrides(
    codec: TextCodec, template_file: Path | None, tool_format: str | None
) -> TextCodec:
    """The codec with a service's own chat template or tool format, if it names either."""
    if template_file is None and tool_format is None:
        return codec
    if tool_format is not None and tool_format not in TOOL_FORMATS:
        raise HaloError(f"no tool_format is named {tool_format!r}; use {', '.join(TOOL_FORMATS)}")
    templates = codec.templates
    if template_file:
        templates = ChatTemplates(source := files.read_text(template_file))
        _require_valid(source, template_file)
    return TextCodec(codec.tokenizer, templates, TOOL_FORMATS.get(tool_format or ""))


def _require_valid(source: str, path: Path) -> None:
    if cause := syntax_error(source):
        raise HaloError(f"{path}: the chat template {cause}")
