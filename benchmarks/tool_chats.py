"""Turn a load test's requests into chats, with a real tokenizer and replies that call tools."""

import json
from pathlib import Path
from typing import Any
from urllib.request import Request, urlopen

import aiohttp
from attrs import asdict, evolve, frozen
from tokenizers import Tokenizer

from halolib import HaloError, Recipe
from halolib.engine.ipc import now_ms
from halolib.evaluation.live.reading import BadStream, StreamParser
from halolib.evaluation.live.target import Rejected, Target

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # for its tokenizer; no weights are loaded
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": f"Look up a patient's {name} in the hospital's records.",
            "parameters": {
                "type": "object",
                "properties": {"patient": {"type": "string"}, "days": {"type": "integer"}},
                "required": ["patient"],
            },
        },
    }
    for name in ("results", "medicines", "visits", "allergies")
]
_TOOLS_AS_TEXT = {"role": "system", "content": "\n".join(map(json.dumps, TOOLS))}
_REPLY = (
    "Thanks for telling me. A pain like that can have several causes, and most of them are not "
    "serious. Before I say more, I will look at what the lab found last month.\n<tool_call>\n"
    '{"name": "results", "arguments": {"patient": "Ada Lovelace", "days": 30}}\n</tool_call>\n'
)
_WORDS = ("the", "patient", "has", "chest", "pain", "and", "takes", "two", "tablets", "a", "day")


def reply_tokens() -> list[int]:
    """Two sentences and a call."""
    return Tokenizer.from_pretrained(MODEL).encode(_REPLY).ids


def with_chat_model(recipe: Recipe) -> Recipe:
    """The recipe's services, on a tokenizer and a template that can serve tools."""
    template = Path(__file__).with_suffix(".jinja")
    services = [
        evolve(s, adapter=None, chat_template=template, tool_format="hermes")
        for s in recipe.services
    ]
    return evolve(recipe, model=MODEL, services=services)


@frozen(kw_only=True)
class ChatTarget(Target):
    """Sends each prompt as a user's message, with a word of one token for each of its tokens.

    If it offers no tools, it sends their definitions as a system prompt, which has the same tokens.
    """

    offers_tools: bool

    @classmethod
    def of(cls, target: Target, *, offers_tools: bool) -> "ChatTarget":
        return cls(**asdict(target, recurse=False), offers_tools=offers_tools)

    def chat(self, service: int, prompt: list[int]) -> dict[str, Any]:
        user = {"role": "user", "content": " ".join([_WORDS[t % len(_WORDS)] for t in prompt])}
        if self.offers_tools:
            return {"model": self.models[service], "messages": [user], "tools": TOOLS}
        return {"model": self.models[service], "messages": [_TOOLS_AS_TEXT, user]}

    def body(self, service: int, prompt: list[int], output_tokens: int) -> bytes:
        asked = {"max_tokens": output_tokens, "temperature": 0, "stream": True, **self.options}
        return json.dumps(self.chat(service, prompt) | asked).encode()

    async def complete(
        self, session: aiohttp.ClientSession, body: bytes, into: StreamParser
    ) -> None:
        async with session.post(f"{self.url}/chat/completions", data=body) as response:
            if response.status != 200:
                raise Rejected(response.status, await response.text())
            await response.content.readuntil(b"\n\n")  # the role's chunk is not a token
            while data := await response.content.readany():
                into.feed(data, now_ms())
        if not into.finished:
            raise BadStream("the stream ended with no finish_reason")

    def post(self, path: str, body: bytes) -> bytes:
        url, headers = (
            self.url.removesuffix("/v1") + path,
            {"Authorization": f"Bearer {self.api_key}"},
        )
        with urlopen(Request(url, body, headers)) as response:
            return response.read()


def require_fair(without: ChatTarget, offering: ChatTarget) -> None:
    """Check that the two have the same prompts, and that the server finds calls only for one."""
    targets = without, offering
    if len({t.post("/tokenize", json.dumps(t.chat(0, [0])).encode()) for t in targets}) > 1:
        raise HaloError("a chat with tools has other tokens than one with their text")
    for target in targets:
        reply = target.post("/v1/chat/completions", target.body(0, [0], 200))
        if (b'"tool_calls":[' in reply) != target.offers_tools:
            raise HaloError("the server must find a scripted call if and only if tools are offered")
