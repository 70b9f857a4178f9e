"""Time the first token after a long system prompt, new and repeated.

python -m benchmarks.prefix recipes/quickstart.py
"""

import asyncio
import time

import click

import halolib
from benchmarks.command import run_command

SYSTEM = " ".join(f"Rule {i}: route ward {i * 7 % 31} to desk {i * 3 % 17}." for i in range(131))
QUESTIONS = ("I have chest pain.", "My knee hurts.", "I have a rash.")


async def first_token_s(engine: halolib.Engine, service: str, chat: list[dict[str, str]]) -> float:
    began_s = time.perf_counter()
    await anext(engine.stream(service, chat, max_tokens=1))
    return time.perf_counter() - began_s


@click.command(help=__doc__)
@click.argument("recipe_file")
def main(recipe_file: str) -> None:
    recipe = halolib.load_recipe(recipe_file)
    service = recipe.services[0].name
    with halolib.Engine(recipe) as engine:
        for question in QUESTIONS:
            chat = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": question}]
            ttft_s = asyncio.run(first_token_s(engine, service, chat))
            tokens = engine.generate(service, chat, max_tokens=1).prompt_tokens
            print(f"{tokens:,} tokens: TTFT {ttft_s * 1000:,.0f} ms")


if __name__ == "__main__":
    run_command(main)
