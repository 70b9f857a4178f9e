"""Draw the README's plot: clean requests against the rate, live, simulated and for vLLM.

halo bench serve recipes/hospital.py --rate 27 --json > 27.json
python -m benchmarks.headline 27.json [MORE.json ...] > docs/headline.svg
"""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TextIO

import click

from halolib import load_recipe
from halolib.evaluation import Experiment

Points = Sequence[tuple[float, float]]  # (req/s, clean share)

HOSPITAL = Path(__file__).parent.parent / "recipes" / "hospital.py"
VLLM = (16.3, 1.0), (19.8, 0.985), (21.6, 0.971), (27.0, 0.81), (31.9, 0.5)  # see docs/live.md
OURS, THEIRS, FAINT = "#0b62b8", "#c2410c", "#ddd"
MOST_RATE, LEAST_CLEAN = 60, 0.4
LEFT, RIGHT, TOP, BOTTOM = 60, 680, 50, 290


def place(rate: float, clean: float) -> tuple[int, int]:
    x = LEFT + (RIGHT - LEFT) * rate / MOST_RATE
    return round(x), round(TOP + (BOTTOM - TOP) * (1 - clean) / (1 - LEAST_CLEAN))


def text(x: int, y: int, words: str, anchor: str = "middle", colour: str = "#222") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{colour}">{words}</text>'


def line(points: Points, colour: str, dashes: str = "none") -> str:
    path = " ".join("{},{}".format(*place(*point)) for point in points)
    return f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-dasharray="{dashes}"/>'


def dots(points: Points, colour: str) -> Iterator[str]:
    for point in points:
        yield '<circle cx="{}" cy="{}" r="5" fill="{}"/>'.format(*place(*point), colour)


def axes() -> Iterator[str]:
    for percent in range(round(100 * LEAST_CLEAN), 101, 20):
        yield line([(0, percent / 100), (MOST_RATE, percent / 100)], FAINT)
        yield text(LEFT - 10, place(0, percent / 100)[1] + 4, f"{percent}%", "end")
    for rate in range(0, MOST_RATE + 1, 10):
        yield text(place(rate, 1)[0], BOTTOM + 20, str(rate))
    yield text((LEFT + RIGHT) // 2, BOTTOM + 42, "requests a second")


def plot(live: Points, simulated: Points) -> Iterator[str]:
    title = "Requests with every token on time: the hospital scenario on one H100"
    yield (
        '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 700 345" role="img" '
        f'font-family="sans-serif" font-size="14" stroke-width="1.5"><title>{title}</title>'
    )
    yield '<rect width="700" height="345" fill="#fff"/>'
    yield text((LEFT + RIGHT) // 2, 24, title)
    yield from axes()
    yield from (line(simulated, OURS, "5 4"), line(VLLM, THEIRS))
    yield from (*dots(live, OURS), *dots(VLLM, THEIRS))
    yield text(*place(59, 0.85), "halolib: dots live, dashes simulated", "end", OURS)
    yield text(*place(33, 0.49), "vLLM, tuned, behind an ideal pacer", "start", THEIRS)
    yield "</svg>"


def read_points(scores: TextIO) -> Points:
    try:
        found = json.load(scores)
        runs = found if isinstance(found, list) else [found]
        return [(float(run["rate"]), float(run["clean"])) for run in runs]
    except (ValueError, KeyError, TypeError):
        fault = f"{scores.name} holds no scores from `halo bench serve --json`"
        raise click.ClickException(fault) from None


@click.command(help=__doc__)
@click.argument("files", type=click.File(), nargs=-1, required=True)
def main(files: Sequence[TextIO]) -> None:
    live = sorted({point for scores in files for point in read_points(scores)})
    experiment = Experiment(load_recipe(HOSPITAL), "h100")
    rates = (1, 20, *range(27, MOST_RATE, 4))
    print(*plot(live, [(rate, experiment.simulate(rate).clean or 0) for rate in rates]), sep="\n")


if __name__ == "__main__":
    main()
