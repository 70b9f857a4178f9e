"""Turn tokenizer files into a `TokenizerSpec`, as transformers would load them.

transformers is given clean copies of the files, with an adapter's laid over its model's. That also
keeps it from known mistakes, whatever its release: see `_trust_byte_level`, `_fix_tekken` and
`_restore_leading_space`.
"""

import json
import pickle
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from halolib.errors import HaloError
from halolib.sources.locate import TEKKEN_JSON, has_vocabulary
from halolib.system.processes import child_environment
from halolib.text import files, tekken

_LLAMA3_PATTERN_START = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_PREFIX, _UPPER, _LOWER = (
    r"[^\r\n\p{L}\p{N}]?",
    r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]",
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]",
)
_TEKKEN_PATTERN = (
    rf"{_PREFIX}{_UPPER}*{_LOWER}+|{_PREFIX}{_UPPER}+{_LOWER}*|\p{{N}}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_MISTRAL_TYPES = ("mistral", "mistral3", "ministral", "ministral3")
_TEKKEN_LEAST_TOKENS = 100_000  # Mistral's earlier vocabularies have about 32,000
_CHILD_TIMEOUT_S = 300


class TokenizerSpec(NamedTuple):
    """A tokenizer.json in parts, so that tokenizers with one vocabulary can share it."""

    model: str  # the JSON of the vocabulary and the merges
    pipeline: Mapping[str, Any]  # the normalizer, pre-tokenizer, post-processor and decoder
    added_tokens: list[dict[str, Any]]  # in the order of their ids
    named_tokens: Mapping[str, str]  # "eos_token" and the like, as chat templates read them
    size: int  # one more than the highest id

    def as_json(self) -> str:
        rest = json.dumps({**self.pipeline, "added_tokens": self.added_tokens})
        return f'{rest[:-1]}, "model": {self.model}}}'


def read_spec(model: Path, adapter: Path | None = None) -> TokenizerSpec:
    """The model's tokenizer, or the one that results from the adapter's files."""
    # Given only a config, transformers makes up an empty tokenizer without complaint.
    if not has_vocabulary(model) and not (model / TEKKEN_JSON).is_file():
        raise HaloError(
            f"{model} has no tokenizer.json or tekken.json; save the model's tokenizer there"
        )
    source = adapter if adapter and has_vocabulary(adapter) else model
    model_config = files.read_json(model / "config.json") if source == model else {}
    contents = _settings(model, adapter, source)
    contents |= _vocabulary(source) if has_vocabulary(source) else _tekken(source, contents)
    _trust_byte_level(contents, model_config)
    try:
        tokenizer = _load(contents, model_config)
    except Exception as error:  # the tokenizers library raises a bare Exception for a bad file
        raise HaloError(f"{adapter or model}: cannot load the tokenizer: {error}") from error
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise HaloError(f"{source}: the tokenizer has no fast form; add its tokenizer.json")
    whole = json.loads(tokenizer.backend_tokenizer.to_str())
    size = max(tokenizer.get_vocab().values()) + 1
    if model_config.get("model_type") in _MISTRAL_TYPES and size > _TEKKEN_LEAST_TOKENS:
        _fix_tekken(whole)
    if "tokenizer.model" in contents and whole["pre_tokenizer"] is None:
        _restore_leading_space(whole, contents["tokenizer.model"], contents[files.TOKENIZER_CONFIG])
    parts = ("normalizer", "pre_tokenizer", "post_processor", "decoder")
    return TokenizerSpec(
        json.dumps(whole["model"]),
        {part: whole[part] for part in parts},
        sorted(whole["added_tokens"], key=lambda token: token["id"]),
        dict(tokenizer.special_tokens_map),
        size,
    )


def import_transformers() -> None:
    """Import now what `read_spec` will use. transformers imports each part on its first use."""
    from transformers import AutoTokenizer, LlamaConfig  # noqa: F401

    LlamaConfig()


def read_spec_in_subprocess(model: Path, adapter: Path) -> TokenizerSpec:
    """`read_spec` for a running server, whose streams it would stall by holding the GIL."""
    program = f"import {__name__} as module; module._answer_parent()"
    try:
        child = subprocess.run(
            [sys.executable, "-P", "-c", program, model, adapter],
            capture_output=True,
            env=child_environment() | {"TOKENIZERS_PARALLELISM": "false"},
            timeout=_CHILD_TIMEOUT_S,
            check=True,
        )
    except (OSError, subprocess.SubprocessError) as error:
        cause = type(error).__name__
        raise HaloError(
            f"{adapter}: the process that reads its tokenizer failed: {cause}"
        ) from error
    answer: TokenizerSpec | HaloError = pickle.loads(child.stdout)
    if isinstance(answer, HaloError):
        raise answer
    return answer


def _answer_parent() -> None:
    parent, sys.stdout = sys.stdout.buffer, sys.stderr  # a library may print
    try:
        parent.write(pickle.dumps(read_spec(*map(Path, sys.argv[1:]))))
    except HaloError as error:
        parent.write(pickle.dumps(error))
    parent.flush()


def _vocabulary(folder: Path) -> dict[str, Any]:
    """The vocabulary files' contents by name: a dict for JSON, and bytes for the rest."""
    if (folder / files.TOKENIZER_JSON).exists():
        return {files.TOKENIZER_JSON: files.read_json(folder / files.TOKENIZER_JSON)}
    if (folder / "tokenizer.model").exists():
        return {"tokenizer.model": files.read_bytes(folder / "tokenizer.model")}
    return {
        "vocab.json": files.read_json(folder / "vocab.json"),
        "merges.txt": files.read_text(folder / "merges.txt").encode(),
    }


def _tekken(folder: Path, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The files that stand in for tekken.json. A config may name a class that cannot read them."""
    config = tekken.NAMED_TOKENS | settings[files.TOKENIZER_CONFIG]
    return {
        files.TOKENIZER_JSON: tekken.convert_tekken(folder / TEKKEN_JSON),
        files.TOKENIZER_CONFIG: config | {"tokenizer_class": "PreTrainedTokenizerFast"},
    }


def _settings(model: Path, adapter: Path | None, source: Path) -> dict[str, Any]:
    """The config and the added tokens. What an adapter's files leave out stays the model's."""
    config, added = _config(model), files.read_json(model / files.ADDED_TOKENS)
    if adapter is not None:
        own, own_added = _config(adapter), files.read_json(adapter / files.ADDED_TOKENS)
        if source == adapter:
            config.pop("added_tokens_decoder", None)
            added = {}
        # With this key, transformers reads no other file for added tokens.
        if "added_tokens_decoder" in config:
            listed = {str(i): {"content": text} for text, i in own_added.items()}
            listed |= config["added_tokens_decoder"] | own.get("added_tokens_decoder", {})
            own["added_tokens_decoder"] = listed
        config, added = config | own, added | own_added
    config.pop("chat_template", None)
    return {files.TOKENIZER_CONFIG: config, files.ADDED_TOKENS: added}


def _config(folder: Path) -> dict[str, Any]:
    """tokenizer_config.json, with the older special_tokens_map.json where transformers reads it."""
    config = files.read_json(path := folder / files.TOKENIZER_CONFIG)
    if not isinstance(config.get("added_tokens_decoder", {}), dict):
        raise HaloError(f"{path}: added_tokens_decoder must be a JSON object")

    def typed(token: Any) -> Any:
        if isinstance(token, list):
            return list(map(typed, token))
        is_token = isinstance(token, dict) and "content" in token
        return {"__type": "AddedToken", **token, "special": True} if is_token else token

    older = {k: typed(v) for k, v in files.read_json(folder / files.SPECIAL_TOKENS).items()}
    return older | config if "added_tokens_decoder" in config else config | older


def _trust_byte_level(contents: dict[str, Any], model_config: dict[str, Any]) -> None:
    """Use a byte-level file as it is, where the class that it names would replace its pipeline.

    Llama's puts SentencePiece's there. Qwen3.5 names Qwen2's, which splits marks from letters.
    """
    whole, config = contents.get(files.TOKENIZER_JSON, {}), contents[files.TOKENIZER_CONFIG]
    stated = str(config.get("tokenizer_class") or model_config.get("tokenizer_class") or "Llama")
    steps = json.dumps([whole.get("pre_tokenizer"), whole.get("decoder")])
    if '"ByteLevel"' in steps and ("Llama" in stated or ("Qwen2" in stated and "p{M}" in steps)):
        config["tokenizer_class"] = "PreTrainedTokenizerFast"


def _load(contents: Mapping[str, Any], model_config: Mapping[str, Any]) -> Any:
    import transformers  # seconds to import, and not every recipe needs it

    family = model_config.get("model_type")
    config = (
        transformers.AutoConfig.for_model(family) if family else transformers.PreTrainedConfig()
    )
    config.tokenizer_class = model_config.get("tokenizer_class")
    with TemporaryDirectory(prefix="halolib-tokenizer-") as folder:
        for name, content in contents.items():
            data = content if isinstance(content, bytes) else json.dumps(content).encode()
            Path(folder, name).write_bytes(data)
        return transformers.AutoTokenizer.from_pretrained(
            folder, config=config, trust_remote_code=False, local_files_only=True
        )


def _restore_leading_space(whole: dict[str, Any], model: bytes, config: Mapping[str, Any]) -> None:
    """Before 5.25, a Mistral tokenizer.model loses the space that SentencePiece puts first."""
    from sentencepiece import SentencePieceProcessor

    prefixed = SentencePieceProcessor(model_proto=model).encode("a", out_type=str)[0][0] == "▁"
    wanted = prefixed and config.get("add_prefix_space") is not False
    if not wanted or "Prepend" in json.dumps(whole["normalizer"]):
        return
    if config.get("legacy") is False:
        first = {"replacement": "▁", "prepend_scheme": "first", "split": False}
        whole["pre_tokenizer"] = {"type": "Metaspace", **first}
    else:
        steps = [{"type": "Prepend", "prepend": "▁"}, whole["normalizer"]]
        whole["normalizer"] = {"type": "Sequence", "normalizers": list(filter(None, steps))}
    strip = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
    whole["decoder"] = {"type": "Sequence", "decoders": [whole["decoder"], strip]}


def _fix_tekken(whole: dict[str, Any]) -> None:
    """Some of Mistral's tokenizers were published with Llama 3's pattern in place of their own.

    An adapter's own tokenizer.json is left alone, since the adapter was trained with it.
    """
    is_tekken = any(token["content"] == "<s>" for token in whole["added_tokens"])
    for step in (whole["pre_tokenizer"] or {}).get("pretokenizers", ()) if is_tekken else ():
        if step.get("pattern", {}).get("Regex", "").startswith(_LLAMA3_PATTERN_START):
            step["pattern"]["Regex"] = _TEKKEN_PATTERN
