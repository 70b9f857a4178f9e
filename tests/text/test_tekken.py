import base64
import codecs
import json
import shutil

import pytest
from transformers.utils import is_mistral_common_available

from halolib import HaloError
from halolib.text import CodecLoader
from halolib.text.grammar import Grammar, GrammarCompiler
from halolib.text.lark import ANY_OBJECT
from halolib.text.loading import with_overrides
from tests.text.tokenizers_on_disk import WORDS, edit, save_byte_level

SPECIAL = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "<pad>"]
BOS, EOS, INST, END_INST = 1, 2, 3, 4
RESERVED, VOCAB, ROOM = 10, 270, 10_000
# The vocabulary ends before the last one, as a published file lists more tokens than it uses.
PIECES = [bytes([byte]) for byte in range(256)] + [b"he", b"th", b" t", b"12", b"zz"]
TEMPLATE = "{{ bos_token }}[INST]{{ messages[0].content }}[/INST]{{ eos_token }}"


def special_tokens(texts):
    return [{"rank": i, "token_str": text, "is_control": True} for i, text in enumerate(texts)]


def ids_of(*pieces):
    return [RESERVED + PIECES.index(piece) for piece in pieces]


def spelt(text):
    return [RESERVED + byte for byte in text.encode()]


@pytest.fixture
def model(tmp_path):
    (folder := tmp_path / "model").mkdir()
    config = {
        "pattern": r" ?\p{L}+|\p{N}|[^\p{L}\p{N}]",
        "default_vocab_size": VOCAB,
        "default_num_special_tokens": RESERVED,
    }
    vocab = [{"rank": i, "token_bytes": base64.b64encode(p).decode()} for i, p in enumerate(PIECES)]
    edit(folder / "tekken.json", config=config, vocab=vocab, special_tokens=special_tokens(SPECIAL))
    edit(folder / "config.json", model_type="mistral")
    return folder


@pytest.mark.parametrize("stated", [None, "LlamaTokenizer", "MistralCommonBackend"])
@pytest.mark.parametrize("family", ["mistral", "mistral3", "ministral3"])
def test_tekken_json_alone_gives_its_ids_after_bos(model, family, stated):
    edit(model / "config.json", model_type=family)
    if stated:
        edit(model / "tokenizer_config.json", tokenizer_class=stated)
    codec = CodecLoader(model, VOCAB).base
    ids = [*ids_of(b"t", b"he", b" t", b"o"), *spelt("12zzé")]
    assert codec.encode("the to12zzé", ROOM) == [BOS, *ids]
    assert codec.tokenizer.decode(ids) == "the to12zzé"
    assert codec.end_token_ids == {EOS}


def test_a_tokenizer_config_may_name_another_eos(model):
    edit(model / "tokenizer_config.json", eos_token="[INST]")
    assert CodecLoader(model, VOCAB).base.end_token_ids == {INST}


def test_a_byte_order_mark_changes_nothing(model):
    (path := model / "tekken.json").write_bytes(codecs.BOM_UTF8 + path.read_bytes())
    assert CodecLoader(model, VOCAB).base.encode("he", ROOM) == [BOS, *ids_of(b"he")]


def test_a_chat_needs_a_template_and_then_has_one_bos(model, tmp_path):
    codec, chat = CodecLoader(model, VOCAB).base, [{"role": "user", "content": "[INST]"}]
    with pytest.raises(HaloError, match=r"no chat template.*the service's chat_template"):
        codec.chat.encode(chat, ROOM)
    (path := tmp_path / "chat.jinja").write_text(TEMPLATE)
    ids = with_overrides(codec, path, None).chat.encode(chat, ROOM)
    assert ids == [BOS, INST, *spelt("[INST]"), END_INST, EOS]


def test_a_grammar_follows_its_ids(model):
    grammar = Grammar(GrammarCompiler(model, VOCAB).compile(ANY_OBJECT), frozenset({EOS}))
    for token_id in spelt("{}"):
        grammar.accept(token_id)
    assert grammar.mask()[0] == 1 << EOS


@pytest.mark.parametrize("serving", [False, True])
def test_an_adapters_settings_apply_to_it(model, tmp_path, serving):
    (adapter := tmp_path / "adapter").mkdir()
    edit(adapter / "tokenizer_config.json", eos_token="[/INST]")
    codec = CodecLoader(model, VOCAB).for_adapter(adapter, serving=serving)
    assert (codec.encode("he", ROOM), codec.end_token_ids) == ([BOS, *ids_of(b"he")], {END_INST})


def test_it_is_not_read_beside_a_tokenizer_json_or_in_an_adapter(model, tmp_path):
    both = save_byte_level(tmp_path / "both")
    ids = CodecLoader(both, 303).base.encode(WORDS, ROOM)
    shutil.copy(model / "tekken.json", both)
    loader = CodecLoader(both, 303)
    assert loader.base.encode(WORDS, ROOM) == ids
    assert loader.for_adapter(model, serving=False) is loader.base


@pytest.mark.skipif(is_mistral_common_available(), reason="mistral-common would convert it")
def test_a_file_without_special_tokens_asks_for_mistral_common(model):
    values = json.loads((path := model / "tekken.json").read_text())
    del values["special_tokens"]
    path.write_text(json.dumps(values))
    with pytest.raises(HaloError, match=r"tekken\.json: lists no special_tokens.*pip install"):
        CodecLoader(model, VOCAB)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"config": {}}, "cannot be converted.*pattern"),
        ({"special_tokens": special_tokens(["<unk>"])}, "special_tokens lacks <s>"),
    ],
)
def test_a_broken_file_is_named(model, change, cause):
    edit(model / "tekken.json", **change)
    with pytest.raises(HaloError, match=rf"tekken\.json: {cause}"):
        CodecLoader(model, VOCAB)
