"""A simulation's conditions and results, in words and tables for a terminal."""

from collections.abc import Iterator, Mapping
from typing import Any

from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

from halolib.batching import Setup, impossible_slos
from halolib.evaluation.planning import Capacity
from halolib.evaluation.score import Score
from halolib.evaluation.server import SimulatedServer
from halolib.evaluation.simulation import CLEAN_SHARE, Run
from halolib.evaluation.workload import DEFAULT_LENGTHS, Workload
from halolib.profiles.interconnect import link_of
from halolib.slack import SLO, Pacing

_BAR_CELLS = 32
_SAMPLE_REQUESTS = 10_000


def conditions(server: SimulatedServer, workload: Workload, rate: float) -> dict[str, Any]:
    """What a figure depends on, for JSON."""
    return {
        "simulated": True,
        "estimated": server.profile.estimated,
        "hardware": server.profile.hardware,
        "gpus": server.profile.gpus,
        "policy": server.policy.name,
        "step_tokens": server.step_tokens,
        "paced": server.pacing != Pacing.unpaced(),
        "arrivals": workload.arrivals.name,
        "duration_s": workload.window_s(rate),
        "warmup_s": workload.warmup_s,
        "seed": workload.seed,
    }


def cautions(server: SimulatedServer, workload: Workload) -> Iterator[str]:
    """What was assumed or changed for want of something in the recipe."""
    yield from workload.cautions
    slos, cost = tuple(server.slos.values()), server.profile.cost
    setup = Setup(slos=slos, pacing=server.pacing, limits=server.limits, cost=cost)
    for index, reason in impossible_slos(setup).items():
        yield f'service "{workload.services[index].name}": {reason}'
    for service, lengths in zip(workload.services, workload.lengths, strict=True):
        if service.lengths is None:
            used = "the trace's own" if lengths is None else f'the table "{DEFAULT_LENGTHS}"'
            yield f'service "{service.name}" sets no lengths: using {used}'
    if shortened := workload.shortened_share(_SAMPLE_REQUESTS):
        yield f"{shortened:.2%} of requests are cut to fit a context of {workload.context:,}"


def of_run(server: SimulatedServer, workload: Workload, run: Run) -> Group:
    score = run.score
    headline = f"{percent(score.clean)} of requests are clean at {score.rate:g} req/s"
    return Group(
        _heading(server, workload, score.rate),
        Text(f"\n{headline}", f"bold {colour(score)}"),
        score_table(score, server.slos),
        _footing(run),
    )


def of_capacity(workload: Workload, capacity: Capacity) -> Group:
    server, score = capacity.server, capacity.run.score
    bars = Table.grid(padding=(0, 2))
    longest = max(capacity.goodput, capacity.limit)
    for name, rate, style, meaning in (
        ("Goodput", capacity.goodput, "bold green", f"{CLEAN_SHARE:.0%} of requests clean"),
        ("Limit", capacity.limit, "dim", "no latency targets"),
    ):
        bar = "#" * round(_BAR_CELLS * rate / longest)
        bars.add_row(
            name,
            f"{rate:.3g} req/s" if rate < 999 else f"{rate:.0f} req/s",
            bar,
            meaning,
            style=style,
        )
    return Group(
        _heading(server, workload, score.rate),
        "",
        bars,
        Text(f"\n{what_binds(capacity)}\n"),
        Text(f"At {score.rate:g} req/s, or {score.rate * 3600:,.0f} requests an hour:", "bold"),
        score_table(score, server.slos),
        _footing(capacity.run),
    )


def what_binds(capacity: Capacity) -> str:
    explanation = capacity.explanation
    if (miss := capacity.first_miss) and capacity.binds in ("compute", "kv"):
        explanation += f' The first to give way is the {miss.target.upper()} of "{miss.service}".'
    return explanation


def machine(server: SimulatedServer) -> str:
    profile = server.profile
    on = f"{profile.shape.parameters / 1e9:.2g}B parameters on {profile.hardware}"
    if not profile.estimated:
        return on
    link = f", with all-reduces over {link_of(profile.card).name}" if profile.gpus > 1 else ""
    return f"{on}, estimated from another profile{link}"


def scheduling(server: SimulatedServer) -> str:
    budget = f" at {server.step_tokens} tokens a step" if server.step_tokens else ""
    paced = "unpaced" if server.pacing == Pacing.unpaced() else "paced"
    return f"{server.policy.name}{budget}, {paced}"


def _heading(server: SimulatedServer, workload: Workload, rate: float) -> Text:
    return Text.assemble(
        ("Simulated", "bold"),
        f": {machine(server)}\n{scheduling(server)}; ",
        f"{workload.arrivals.name} arrivals for {workload.window_s(rate):g} s, ",
        f"seed {workload.seed}",
    )


def score_table(score: Score, slos: Mapping[str, SLO]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    table.add_column("service", overflow="fold")
    for heading in (
        *("requests", "refused", "clean", "TTFTs\nmet", "gaps\nmet"),
        *("p99 TTFT\n/ SLO, ms", "p99 TBT\n/ SLO, ms"),
    ):
        table.add_column(heading, justify="right", no_wrap=True)
    for name, own in score.services.items():
        ttft, tbt = whole_ms(own.p99_ttft_ms), whole_ms(own.p99_tbt_ms)
        tails = f"{ttft}/{slos[name].ttft_ms:g}", f"{tbt}/{slos[name].tbt_ms:g}"
        table.add_row(Text(name), *_counts_and_shares(own), *tails)
    tails = whole_ms(score.p99_ttft_ms), whole_ms(score.p99_tbt_ms)
    table.add_row("all", *_counts_and_shares(score), *tails, style="bold")
    return table


def _counts_and_shares(score: Score) -> tuple[str | Text, ...]:
    clean = Text(percent(score.clean), colour(score))
    shares = percent(score.ttft_attainment), percent(score.tbt_attainment)
    return f"{score.requests:,}", f"{score.refused:,}", clean, *shares


def _footing(run: Run) -> Text:
    busy, step_ms, peak_kv, evictions = run.usage
    return Text(
        f"{percent(run.score.late)} of requests saw a late gap. Steps took {step_ms:.3g} ms on "
        f"average and filled {busy:.0%} of the time; KV use peaked at {peak_kv:.0%}, with "
        f"{evictions:,} evictions.",
        "dim",
    )


def colour(score: Score) -> str:
    return "green" if score.clean is None or score.clean >= CLEAN_SHARE else "red"


def percent(share: float | None) -> str:
    """Never rounded to 0% or 100%, or up to the 99% that counts as a pass."""
    if share is None:
        return "-"
    if 0 < share < 0.001:
        return "<0.1%"
    return f"{share:.0%}" if share in (0, 1) else f"{int(share * 1000 + 1e-9) / 10}%"


def whole_ms(time_ms: float | None) -> str:
    return "-" if time_ms is None else f"{time_ms:.0f}"
