"""vLLM's options and tokenizer routes, through OpenAI's client, around a scripted model."""

import json
import re

import pytest
from tokenizers import Tokenizer

from tests.server.scripted import say

openai = pytest.importorskip("openai")
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK says so of completions

SCHEMA = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]}
TOOLS = [{"type": "function", "function": {"name": "now"}}]
KEEP, SHOW = {"include_stop_str_in_output": True}, {"skip_special_tokens": False}


@pytest.fixture(scope="module")
def tokenizer(server):
    return Tokenizer.from_file(str(server.log_file.with_name("model") / "tokenizer.json"))


def ask(client, reply, model="plain", **options):
    """The content, which must be the same when it is streamed."""
    asked = {"model": model, "messages": [{"role": "user", "content": say(reply)}]}
    [choice] = client.chat.completions.create(**asked, extra_body=options).choices
    chunks = client.chat.completions.create(**asked, extra_body=options, stream=True)
    assert "".join(c.choices[0].delta.content or "" for c in chunks) == choice.message.content
    assert choice.finish_reason == "stop"
    return choice.message.content


@pytest.mark.parametrize(
    ("reply", "options", "text"),
    [
        ("XYZQ", {"stop": "YZ"} | KEEP, "XYZ"),
        ("XYZQ", {"stop": ["XYZ", "Y"]} | KEEP, "XY"),
        ("XZXZXZ", {"stop": "Z", "min_tokens": 2}, "XZX"),
        ("XZXZXZ", {"stop": "Z", "min_tokens": 1}, "X"),
        ("XYZQ", {"stop": "YZ", "min_tokens": 2}, "X"),
        ("XYQYX", {"stop": ["Y", "YZ"], "min_tokens": 2}, "XYQ"),
        ("X<file_sep>Y", {}, "XY"),
        ("X<file_sep>Y", SHOW, "X<file_sep>Y"),
        ("X<file_sep>Y", SHOW | KEEP, "X<file_sep>Y<|im_end|>"),
        ("X<file_sep>Y", SHOW | {"stop": "<file_sep>"}, "X"),
        ("X<file_sep>Y", KEEP | {"stop": "<file_sep>"}, "X"),
    ],
)
def test_stop_strings_and_special_tokens(client, reply, options, text):
    assert ask(client, reply, **options) == text


def test_a_stop_token_ends_the_reply_even_with_ignore_eos(client, tokenizer):
    stops = {"stop_token_ids": [tokenizer.token_to_id("Z")]}
    assert ask(client, "XYZQ", **stops) == "XY"
    assert ask(client, "XYZQ", **stops, **KEEP) == "XYZ"
    assert ask(client, "XY", **stops) == "XY"
    assert ask(client, "X<|im_end|>YZQ", **stops, ignore_eos=True) == "XY"


@pytest.mark.parametrize("thought", ["", "<think>X Y</think>\n\n"])
@pytest.mark.parametrize(
    ("structured", "reply", "text"),
    [
        ({"choice": ["NO", "YES", 'Y"\né']}, " QYQESQ", "YES"),
        ({"choice": ["NO", 'Y"\né']}, 'Y"\né', 'Y"\né'),
        ({"choice": ["NO", "NOT"]}, "NO", "NO"),
        ({"regex": r"^[A-Z]/\d{2}$"}, "7Q/X345", "Q/34"),
        ({"grammar": 'start: "X" ("Y" | "Z")+'}, "QXQZYQ", "XZY"),
        ({"grammar": 'root ::= "X" tail\ntail ::= [YZ]+'}, "QXQZYQ", "XZY"),
        ({"json": SCHEMA}, 'Q{"a":21}', '{"a":1}'),
        ({"json": json.dumps(SCHEMA)}, 'Q{"a":21}', '{"a":1}'),
        ({"json_object": True}, "Q{}Q", "{}"),
    ],
)
def test_structured_outputs_bind_after_any_thinking(client, thought, structured, reply, text):
    assert ask(client, thought + reply, "hermes", structured_outputs=structured) == text


def structured(**given):
    return {"structured_outputs": given}


@pytest.mark.parametrize(
    ("options", "param", "cause"),
    [
        ({"min_p": 1.5}, "min_p", "not 1.5"),
        ({"min_tokens": 5, "max_tokens": 4}, "min_tokens", "at most 4"),
        ({"min_tokens": 10**30}, "min_tokens", "at most"),
        ({"max_tokens": 0}, "max_tokens", "except with echo"),
        ({"stop_token_ids": [10**6]}, "stop_token_ids", "vocabulary"),
        ({"stop_token_ids": [1] * 257}, "stop_token_ids", "at most 256"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens", "-1"),
        ({"prompt_logprobs": 21}, "prompt_logprobs", "20"),
        ({"prompt_logprobs": 0, "stream": True}, "prompt_logprobs", "streamed"),
        ({"echo": True}, "echo", "only for a completion"),
        (structured(), "structured_outputs", "exactly one"),
        (structured(regex="a", choice=["a"]), "structured_outputs", "exactly one"),
        (structured(choice=[]), "structured_outputs.choice", "1 to 4096"),
        (structured(choice=["\ud800"]), "structured_outputs.choice", "strings"),
        (structured(choice=["a" * 40_000] * 2), "structured_outputs.choice", "65536"),
        (structured(regex="\ud800"), "structured_outputs.regex", "Unicode"),
        (structured(regex="a" * 70_000), "structured_outputs.regex", "65536"),
        (structured(regex="("), "structured_outputs", "cannot be enforced"),
        (structured(regex="a\\"), "structured_outputs", "lone backslash"),
        (structured(grammar="what?"), "structured_outputs", "nor GBNF"),
        (structured(grammar="\n" * 65_000), "structured_outputs", "nor GBNF"),
        (structured(grammar="start: missing"), "structured_outputs", "missing"),
        (structured(grammar='%llguidance {}\nstart: "a"'), "structured_outputs.grammar", "options"),
        (structured(json="{"), "structured_outputs.json", "not JSON"),
        (structured(structural_tag="a"), "structured_outputs.structural_tag", "not supported"),
        (structured(regex="a") | {"tools": TOOLS}, "structured_outputs", "tools"),
        (structured(regex="a") | {"ignore_eos": True}, "ignore_eos", "structured_outputs"),
        (structured(regex="a") | {"stop_token_ids": [5]}, "stop_token_ids", "special"),
        (
            structured(regex="a") | {"response_format": {"type": "json_object"}},
            "structured_outputs",
            "response_format",
        ),
    ],
)
def test_a_bad_option_is_named(server, options, param, cause):
    asked = {"model": "hermes", "messages": [{"role": "user", "content": "a"}]}
    status, body = server.ask("/v1/chat/completions", asked | options)
    assert (status, body["error"]["param"]) == (400, param)
    assert cause in body["error"]["message"]


@pytest.mark.parametrize(("tokens", "kept"), [(3, 3), (-1, 8190)])
def test_truncating_keeps_the_end_of_a_prompt_that_does_not_fit(client, tokens, kept):
    prompt, extra = "X" * 100_000 + "YZ", {"truncate_prompt_tokens": tokens}
    reply = client.completions.create(
        model="plain", prompt=prompt, echo=True, max_tokens=2, extra_body=extra
    )
    assert (reply.choices[0].text, reply.usage.prompt_tokens) == (prompt[-kept:], kept)


def test_tokenize_and_detokenize_are_inverses_beyond_the_context(server, tokenizer):
    text = "Où ça<|im_end|> the pain" * 4000
    expected = tokenizer.encode(text)
    assert server.ask("/tokenize", {"prompt": text, "return_token_strs": True}) == (
        200,
        {
            "count": len(expected.ids),
            "max_model_len": 8192,
            "tokens": expected.ids,
            "token_strs": expected.tokens,
        },
    )
    asked = {"model": "plain", "tokens": expected.ids}
    assert server.ask("/detokenize", asked) == (200, {"prompt": text})
    assert server.ask("/detokenize", {"tokens": []}) == (200, {"prompt": ""})


def test_a_chat_is_tokenized_as_it_is_served(server, client):
    asked = {"model": "hermes", "messages": [{"role": "user", "content": "Hi"}], "tools": TOOLS}
    _, body = server.ask("/tokenize", asked)
    assert body["count"] == client.chat.completions.create(**asked).usage.prompt_tokens
    text = server.ask("/detokenize", {"tokens": body["tokens"]})[1]["prompt"]
    assert re.search(r'"now".*Hi<\|im_end\|>.*assistant', text, re.DOTALL)


@pytest.mark.parametrize(
    ("path", "body", "status", "param"),
    [
        ("/tokenize", {}, 400, "prompt"),
        ("/tokenize", {"prompt": "a", "model": "none"}, 404, "model"),
        ("/tokenize", {"prompt": "X" * 300_000}, 400, "prompt"),
        ("/tokenize", {"prompt": "X" * 3_000_000}, 400, "prompt"),
        ("/tokenize", {"prompt": "a", "chat_template": "a"}, 400, "chat_template"),
        ("/tokenize", {"messages": []}, 400, "messages"),
        ("/detokenize", {"tokens": [-1]}, 400, "tokens"),
        ("/detokenize", {"tokens": [10**30]}, 400, "tokens"),
        ("/detokenize", {"tokens": [1, "a"]}, 400, "tokens[1]"),
    ],
)
def test_a_bad_body_is_named(server, path, body, status, param):
    answer = server.ask(path, body)
    assert (answer[0], answer[1]["error"]["param"]) == (status, param)
