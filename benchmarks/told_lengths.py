"""How much a load generator flatters `guard` by sending each reply's true length as `max_tokens`.

    python -m benchmarks.told_lengths recipes/hospital.py --rate 27 --rate 55

Simulates the same requests twice: with no `max_tokens`, as most clients send them, and with it.
"""

from statistics import mean

import click
from attrs import evolve, frozen

from benchmarks.command import run_command
from halolib import load_recipe
from halolib.evaluation.server import SimulatedServer
from halolib.evaluation.simulation import simulate
from halolib.evaluation.workload import Load, Workload


@frozen(kw_only=True, eq=False)
class Told(Workload):
    def at(self, rate: float) -> Load:
        load = super().at(rate)
        return load._replace(traffic=load.traffic._replace(max_tokens=load.traffic.output_tokens))


@click.command()
@click.argument("recipe_file")
@click.option("--rate", "rates", type=float, multiple=True, required=True)
@click.option("--hardware", default="h100", show_default=True)
@click.option("--kv-tokens", type=int, help="In place of the profile's pool.")
@click.option("--seeds", default=2, show_default=True)
def main(
    recipe_file: str, rates: list[float], hardware: str, kv_tokens: int | None, seeds: int
) -> None:
    recipe = evolve(load_recipe(recipe_file), kv_tokens=kv_tokens)
    server = SimulatedServer.of(recipe, hardware)
    for rate in rates:
        for kind, name in ((Workload, "not told"), (Told, "told")):
            loads = (kind.of(recipe, server.limits.context, "poisson", s, 60) for s in range(seeds))
            clean = mean(simulate(server, load, rate).score.clean or 0 for load in loads)
            print(f"{rate:g} req/s, {name}: {clean:.1%} clean (simulated)")


if __name__ == "__main__":
    run_command(main)
