"""Short chat templates that write tool calls as each model family's does, and a tokenizer."""

import json
from functools import partial

from tokenizers import Tokenizer

from tests.text.tokenizers_on_disk import CHATML, edit, save_byte_level

VOCAB = 320
_dumps = partial(json.dumps, ensure_ascii=False)  # as templates write JSON, and so models
_TURNS = (
    "{% if tools %}<|im_start|>system\n{% for t in tools %}TOOL\n{% endfor %}<|im_end|>\n"
    "{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{% if m.role == 'tool' %}<tool_response>{{ m.content }}</tool_response>"
    "{% else %}{{ m.content }}{% endif %}"
    "{% for call in m.tool_calls %}{% set f = call.function %}CALL{% endfor %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if reasoning_effort == 'high' %}Think hard.{% endif %}{{ note }}"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
)
_NINE = "{% if call.id | length != 9 %}{{ raise_exception('an id has 9 characters') }}{% endif %}"
_CALLS = {
    "hermes": '<tool_call>\n{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}\n'
    "</tool_call>",
    "qwen3_coder": "<tool_call>\n<function={{ f.name }}>\n{% for k, v in f.arguments | items %}"
    "<parameter={{ k }}>\n{{ v | string }}\n</parameter>\n{% endfor %}</function>\n</tool_call>",
    "mistral": _NINE + "{{ '[TOOL_CALLS][' if loop.first else ', ' }}{{ f | tojson }}"
    "{{ ']' if loop.last }}",
    "mistral_args": _NINE + "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}",
    "llama3_json": '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}',
}
_KEYS_AS_TAGS = (
    "{% for k, v in t.function.parameters | items %}<{{ k }}>{{ v }}</{{ k }}>{% endfor %}"
)
TEMPLATES = {
    name: _TURNS.replace(
        "TOOL", "{{ t | tojson }}" + _KEYS_AS_TAGS * (name == "qwen3_coder")
    ).replace("CALL", call)
    for name, call in _CALLS.items()
}
ALWAYS_THINKS = CHATML + "<think>\n"


def save_tool_model(folder):
    """A model's folder without weights. It has NAME.jinja for each format; its own has no tools."""
    plain = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
    save_byte_level(folder, added=[*plain, "<tool_response>", "</tool_response>"])
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(["[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "<|python_tag|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    sizes |= {"num_hidden_layers": 1, "vocab_size": VOCAB, "max_position_embeddings": 8192}
    edit(folder / "config.json", architectures=["LlamaForCausalLM"], **sizes)
    for name, source in (TEMPLATES | {"always_thinks": ALWAYS_THINKS}).items():
        (folder / f"{name}.jinja").write_text(source)
    return folder


def written(format, *calls):
    """The text with which a model of this format makes these (name, arguments) calls."""
    objects = [_dumps({"name": name, "arguments": given}) for name, given in calls]
    match format:
        case "hermes":
            return "\n".join(f"<tool_call>\n{one}\n</tool_call>" for one in objects)
        case "mistral":
            return f"[TOOL_CALLS][{', '.join(objects)}]"
        case "mistral_args":
            return "".join(f"[TOOL_CALLS]{name}[ARGS]{_dumps(given)}" for name, given in calls)
        case "llama3_json":
            return _dumps({"name": calls[0][0], "parameters": calls[0][1]})
    return "\n".join(
        f"<tool_call>\n<function={name}>\n"
        + "".join(
            f"<parameter={key}>\n{v if isinstance(v, str) else _dumps(v)}\n</parameter>\n"
            for key, v in given.items()
        )
        + "</function>\n</tool_call>"
        for name, given in calls
    )
