"""`halo plan`: find the goodput of a recipe on some hardware, and the bottleneck that limits it."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
from attrs import evolve, frozen

from halolib.errors import HaloError
from halolib.evaluation.planner.cautions import (
    sample_cautions,
    starvation_cautions,
    window_cautions,
)
from halolib.evaluation.planner.goodput import Goodput, GoodputSearch, Prober, Progress, find_limit
from halolib.evaluation.planner.headroom import HeadroomSearch
from halolib.evaluation.planner.replay_verdict import Stretch
from halolib.evaluation.simulator.server import SimulatedServer
from halolib.evaluation.simulator.simulation import Probe, Run
from halolib.evaluation.workloads.peaks import WINDOW_S, Window, work_ms
from halolib.evaluation.workloads.replay import Replay
from halolib.evaluation.workloads.synthetic import MIN_MISSES, Synthetic
from halolib.evaluation.workloads.workload import Workload

Binds = Literal["compute", "kv", "ttft", "tbt", "search"]
_NEAR_LIMIT = 0.9
_NOISE_MARGIN = 1.03


class FirstMiss(NamedTuple):
    """The SLO that was missed at the lowest rate that failed."""

    service: str
    target: Literal["ttft", "tbt"]  # a refusal is a missed TTFT
    rate: float


class LogFit(NamedTuple):
    """Whether the server can handle a log's traffic."""

    headroom: float  # the largest multiple of the traffic at which every SLO is met
    verdict: str
    windows: list[Window]  # those that were replayed; the goodput is a rate in the first


@frozen(kw_only=True)
class Capacity:
    goodput: float
    limit: float
    binds: Binds
    explanation: str
    first_miss: FirstMiss | None
    server: SimulatedServer  # with its tuned budget
    run: Run  # at the goodput or, if that is 0, at the lowest rate tried
    clean: float  # the share that each service had to reach
    cautions: tuple[str, ...]
    fp8_flags: str | None  # with which FP8 keeps a higher rate; not tried for a log that fits
    fit: LogFit | None = None  # only for a log

    def as_json(self) -> dict[str, Any]:
        fit = self.fit
        return {
            "headroom": fit and fit.headroom,
            "fits": fit and fit.headroom >= 1,
            "verdict": fit and fit.verdict,
            "clean_share": self.clean,
            "goodput": self.goodput,
            "limit": self.limit,
            "binds": self.binds,
            "explanation": self.explanation,
            "fp8_flags": self.fp8_flags,
            "first_miss": self.first_miss and self.first_miss._asdict(),
            "usage": self.run.usage._asdict(),
            "score": self.run.score.as_json(),
        }


def plan_capacity(
    server: SimulatedServer, workload: Workload, *, tune: bool, progress: Progress
) -> Capacity:
    """Find the limit, the goodput and the bottleneck. `tune` also searches the token budget."""
    limit = find_limit(server, workload, progress)
    if isinstance(workload, Replay):
        return _plan_for_log(server, workload, limit, tune, progress)
    search = GoodputSearch.of(workload, limit, progress)
    found = search.tuned(server, limit) if tune else search.goodput(server, limit)
    progress("finding what binds")
    miss = _first_miss(found.server, found.failed, _worst_service(found.failed, workload))
    binding = _what_binds(found, miss, search.probe, found.rate >= _NEAR_LIMIT * limit)
    fp8_flags = _fp8_remedy(found.server, partial(_keeps_a_higher_rate, found, search.probe))
    capacity = _capacity(found, miss, binding, fp8_flags, limit, workload.clean)
    cautions = window_cautions(capacity.run, workload)
    if found.rate > _NOISE_MARGIN * limit:
        cautions.append(
            "the goodput is above the limit, so its run may be too short to show that the queue "
            "grows; plan by the limit, or raise the duration"
        )
    return evolve(capacity, cautions=(*capacity.cautions, *cautions))


def _plan_for_log(
    server: SimulatedServer, replay: Replay, limit: float, tune: bool, progress: Progress
) -> Capacity:
    search = HeadroomSearch(replay, limit, progress)
    found = search.find(server, tune=tune)
    progress("finding what binds")
    last, budget = found.failed or found.held, found.server.step_tokens
    assert last is not None
    weakest, requests = search.details[budget, last.rate]
    miss = _first_miss(found.server, found.failed, weakest.service)
    headroom = _rounded_down(search.multiple(found.rate))
    logged = np.isin(np.arange(len(requests)), replay.log.service)
    held = search.details[budget, found.rate].requests if found.held else 0 * requests
    by_luck = headroom < 1 and held[logged].min() < replay.requests_for(MIN_MISSES)
    if by_luck and found.failed and (idle := search.missed_when_idle(found.server)):
        # A lower multiple passed only by happening to drop the requests that always miss.
        found, headroom = found._replace(rate=0.0, held=None), 0.0
        miss = FirstMiss(list(server.slos)[idle.service], "ttft", last.rate)
        binding = _binds_when_idle(miss.service, server, idle)
        fp8_flags = _fp8_remedy(found.server, lambda fp8: not search.missed_when_idle(fp8))
    else:
        near_limit = headroom * _share_of_limit(replay, limit) >= _NEAR_LIMIT
        binding = _what_binds(found, miss, search.probe, near_limit)
        helps = partial(_keeps_a_higher_rate, found, search.probe)
        fp8_flags = _fp8_remedy(found.server, helps) if headroom < 1 else None
    capacity = _capacity(found, miss, binding, fp8_flags, limit, replay.clean)
    advice = "give a longer log"
    if search.windows[0].length_s < (span_s := replay.log.span_s):
        advice = f"a duration of {math.ceil(span_s)} s replays every row"
    cautions = sample_cautions(np.where(logged, requests, -1), replay, advice)
    if span_s < WINDOW_S:
        cautions.append(
            f"the log spans only {span_s:.3g} s, so the headroom holds for only so long"
        )
    when = replay.log.between(weakest.start_s, weakest.end_s)
    fit = LogFit(headroom, _verdict(headroom, capacity, when), search.windows)
    return evolve(capacity, fit=fit, cautions=(*capacity.cautions, *cautions))


def _share_of_limit(replay: Replay, limit: float) -> float:
    """The SLO work in the log's busiest minute, as a share of the work done at the limit."""
    log = replay.log
    first, last = log.times_s.searchsorted(replay.hardest).tolist()
    rows = slice(min(first, max(last - 1, 0)), max(last, 1))
    typical_ms = float(work_ms(log.prompt[rows], log.output[rows]).mean())
    return replay.demand.busiest_minute() / (limit * typical_ms)


def _binds_when_idle(name: str, server: SimulatedServer, idle: Stretch) -> tuple[Binds, str]:
    extra_ms = server.slos[name].ttft_ms_per_1k_tokens
    more = f", and {extra_ms:g} for each 1,000 prompt tokens" if extra_ms else ""
    return "ttft", (
        f'The TTFT of "{name}" ({server.slos[name].ttft_ms:g} ms{more}) is missed even on an idle '
        f"server, by {round((1 - idle.clean) * idle.requests):,} of {idle.requests:,} requests, so "
        "more servers would not help. Relax it, or shorten the longest prompts."
    )


def _capacity(
    found: Goodput,
    miss: FirstMiss | None,
    binding: tuple[Binds, str],
    fp8_flags: str | None,
    limit: float,
    clean: float,
) -> Capacity:
    binds, explanation = binding
    shown = found.held or found.failed
    assert shown is not None
    run = shown.finish()
    return Capacity(
        goodput=found.rate,
        limit=limit,
        binds=binds,
        explanation=explanation,
        first_miss=miss,
        server=found.server,
        run=run,
        clean=clean,
        cautions=tuple(starvation_cautions(run, "goodput")),
        fp8_flags=fp8_flags,
    )


def _verdict(headroom: float, capacity: Capacity, when: str) -> str:
    """One sentence: whether the log fits, and what to change if it does not."""
    if headroom >= 1:
        reach = "at least" if capacity.binds == "search" else "up to"
        return (
            f"It fits: every service keeps its promise at {reach} {headroom:g} times this traffic."
        )
    remedies = []
    if (miss := capacity.first_miss) and capacity.binds == miss.target:
        remedies.append(f'relax the {miss.target.upper()} of "{miss.service}"')
    if capacity.fp8_flags:
        remedies.append("serve in FP8")
    remedies.append(
        "use a card with more memory" if capacity.binds == "kv" else "use a faster card"
    )
    if headroom and (replicas := capacity.server.cluster.replicas) > 1:
        remedies.append(f"run {math.ceil(replicas / headroom)} replicas")
    elif headroom:
        remedies.append(f"share the traffic among {math.ceil(1 / headroom)} servers")
    advice = ", or ".join(remedies)
    if not headroom:
        return f"It does not fit: promises are broken even with far less traffic; {advice}."
    return (
        f"It does not fit: promises hold only at {headroom:g} times this traffic, and above that "
        f"are broken from {when}; {advice}."
    )


def _rounded_down(multiple: float) -> float:
    scale = 10.0 ** (2 - math.floor(math.log10(multiple or 1)))
    return math.floor(multiple * scale + 1e-6) / scale


def _worst_service(failed: Probe | None, workload: Synthetic) -> int:
    """Find the group with the highest miss rate, and return its service with the most misses."""
    if failed is None:
        return 0
    service, missed = failed.service, failed.misses.any
    group = workload.groups[service]
    worst = (np.bincount(group, missed) / np.maximum(np.bincount(group), 1)).argmax()
    return int(np.bincount(service, missed & (group == worst)).argmax())


def _first_miss(server: SimulatedServer, failed: Probe | None, service: int) -> FirstMiss | None:
    if failed is None or failed.queue_grew or not failed.misses.any.any():
        return None
    refused, ttft, tbt = (each[failed.service == service].sum() for each in failed.misses)
    target: Literal["ttft", "tbt"] = "tbt" if tbt > refused + ttft else "ttft"
    return FirstMiss(list(server.slos)[service], target, failed.rate)


def _what_binds(
    found: Goodput, miss: FirstMiss | None, probe: Prober, near_limit: bool
) -> tuple[Binds, str]:
    if found.failed is None:
        return "search", (
            f"No rate failed, up to the {found.rate:g} req/s that one run can hold: the goodput "
            "is at least that."
        )
    if _more_kv_helps(found.server, found.failed, probe):
        return "kv", (
            "KV memory binds: the same device with twice the pool keeps a higher rate. More "
            "memory, or shorter contexts, would raise the goodput."
        )
    if miss is None or near_limit:
        return "compute", (
            "Compute binds: the device cannot do much more work, whatever the SLOs. A faster "
            "device, or fewer tokens a request, would raise the goodput."
        )
    target_ms = getattr(found.server.slos[miss.service], f"{miss.target}_ms")
    slo_name = f'The {miss.target.upper()} of "{miss.service}" ({target_ms:g} ms)'
    if not found.rate:
        return miss.target, f"{slo_name} is missed even at {miss.rate:g} req/s. Relax it."
    return miss.target, (
        f"{slo_name} binds: it gives way at {miss.rate:g} req/s, well under the limit. A looser "
        "promise, or another policy, may raise the goodput."
    )


def _more_kv_helps(server: SimulatedServer, failed: Probe, probe: Prober) -> bool:
    """Test by doubling the KV pool. Peak use cannot tell: a policy may reserve and never fill."""
    limits, slots = server.limits, server.limits.state_slots
    if failed.usage.peak_kv < 0.5 and "full" not in server.reserve and slots is None:
        return False
    doubled = evolve(limits, kv_pages=2 * limits.kv_pages, state_slots=slots and 2 * slots)
    return probe(evolve(server, limits=doubled), failed.rate * _NOISE_MARGIN).holds


def _fp8_remedy(server: SimulatedServer, helps: Callable[[SimulatedServer], bool]) -> str | None:
    """Try FP8 for whatever a GPU server has not quantized. Return its flags if that `helps`."""
    profile = server.profile
    fields = {name: "fp8" for name in ("quantization", "kv_dtype") if not getattr(profile, name)}
    if not (fields and profile.gpus):
        return None
    try:
        in_fp8 = server.with_formats(**fields)
    except HaloError:  # This recipe cannot be served so.
        return None
    flags = " ".join(f"--{name.replace('_', '-')} fp8" for name in fields)
    return flags if helps(in_fp8) else None


def _keeps_a_higher_rate(found: Goodput, probe: Prober, other: SimulatedServer) -> bool:
    return found.failed is not None and probe(other, found.failed.rate * _NOISE_MARGIN).holds
