"""On a device whose capacity can be worked out by hand: 1 ms a token, and 100 tokens a request."""

import pytest
from attrs import evolve

from halolib import SLO, RandomModel, Recipe, Service
from halolib.batching import CostModel
from halolib.evaluation.planner.capacity import plan_capacity
from halolib.evaluation.simulator.server import SimulatedServer
from halolib.evaluation.simulator.simulation import probe, simulate
from halolib.evaluation.workloads.workload import workload_of
from halolib.profiles import load_profile
from halolib.slack import Pacing

DEVICE = evolve(
    load_profile("h100"),
    cost=CostModel(20.0, 0.0, 1.0, 0.0, 0.0),
    step_tokens=256,
    step_rows=32,
    adapters=None,
)


@pytest.fixture
def scenario(tmp_path):
    (tmp_path / "lengths.csv").write_text("input_tokens,output_tokens\n91,10\n")

    def make(slo, **fields):
        service = Service("only", slo=slo, lengths=tmp_path / "lengths.csv")
        recipe = Recipe(RandomModel("llama3-8b"), [service], policy="fcfs", **fields)
        server = SimulatedServer.of(recipe, DEVICE)
        return server, workload_of(recipe, server.limits.context, duration_s=120.0)

    return make


def plan(scenario, tune=False):
    return plan_capacity(*scenario, tune=tune, progress=lambda _: None)


def test_a_growing_queue_fails_however_generous_the_ttft(scenario):
    server, workload = scenario(SLO(10**6, 10**4))
    assert simulate(server, workload, 12).score.clean == 1
    assert not probe(server, workload, 12).holds
    capacity = plan((server, workload))
    assert capacity.limit == pytest.approx(10, rel=0.02)
    assert capacity.goodput == pytest.approx(10, rel=0.08)
    assert capacity.binds == "compute"


@pytest.mark.parametrize(
    ("fields", "flags"),
    [
        ({}, "--quantization fp8 --kv-dtype fp8"),
        ({"kv_dtype": "fp8"}, "--quantization fp8"),
        ({"quantization": "fp8"}, None),  # this device spends no time on its KV cache
    ],
)
def test_fp8_is_advised_only_where_it_keeps_a_higher_rate(scenario, fields, flags):
    assert plan(scenario(SLO(3000, 1000), **fields)).fp8_flags == flags


@pytest.mark.parametrize(("rate", "holds"), [(2, True), (6, True), (9.5, False), (30, False)])
def test_a_probe_that_stops_early_agrees_with_the_whole_run(scenario, rate, holds):
    server, workload = scenario(SLO(1500, 400))
    tried, whole = probe(server, workload, rate), simulate(server, workload, rate).score
    assert tried.holds == (whole.clean >= 0.99) == holds
    assert tried.finish().score == whole
    assert whole.unfinished == 0


def test_a_queue_within_the_prompts_allowance_is_no_miss(scenario):
    plain = scenario(SLO(1, 1000))
    allowing = scenario(SLO(1, 1000, ttft_ms_per_1k_tokens=50_000))
    assert [simulate(*each, 5.0).score.clean for each in (plain, allowing)] == [0, 1]
    assert [probe(*each, 5.0).holds for each in (plain, allowing)] == [False, True]


def test_tuning_finds_a_budget_that_fits_the_tbt(scenario):
    unpaced = scenario(SLO(2000, 50), pacing=Pacing.unpaced())
    untuned, tuned = plan(unpaced), plan(unpaced, tune=True)
    assert (untuned.binds, untuned.first_miss.service) == ("tbt", "only")
    assert tuned.server.step_tokens <= 50
    assert tuned.goodput > max(6, 3 * untuned.goodput)


def test_no_service_bears_the_misses_of_all(tmp_path):
    (tmp_path / "lengths.csv").write_text("input_tokens,output_tokens\n91,10\n")
    services = [
        Service(name, slo=SLO(ttft_ms, 400), traffic=traffic, lengths=tmp_path / "lengths.csv")
        for name, ttft_ms, traffic in (("bulk", 10**4, 19), ("rare", 800, 1))
    ]
    recipe = Recipe(RandomModel("llama3-8b"), services, policy="fcfs")
    server = SimulatedServer.of(recipe, DEVICE)
    strict, loose = (
        plan((server, workload_of(recipe, 8192, duration_s=200.0, clean=clean)))
        for clean in (0.99, 0.8)
    )
    assert strict.run.score.services["rare"].clean >= 0.99
    assert (strict.first_miss.service, loose.goodput > 1.1 * strict.goodput) == ("rare", True)
    assert 0.8 <= loose.run.score.services["rare"].clean < 0.99
    assert 'were scored for "rare", too few' in strict.cautions[0]


@pytest.mark.parametrize("limit", [8.0, 12.0])
def test_a_goodput_above_the_limit_is_in_doubt(scenario, monkeypatch, limit):
    monkeypatch.setattr("halolib.evaluation.planner.capacity.find_limit", lambda *_: limit)
    cautions = plan(scenario(SLO(10**6, 10**4))).cautions
    assert any("above the limit" in caution for caution in cautions) == (limit < 10)


def test_a_goodput_that_starves_a_best_effort_service_says_so(tmp_path):
    (path := tmp_path / "lengths.csv").write_text("input_tokens,output_tokens\n91,10\n")
    services = [Service("a", slo=SLO(2000, 400), lengths=path), Service("spare", lengths=path)]
    recipe = Recipe(RandomModel("llama3-8b"), services, policy="fcfs")
    capacity = plan(
        (SimulatedServer.of(recipe, DEVICE), workload_of(recipe, 8192, duration_s=30.0))
    )
    assert capacity.goodput > capacity.limit
    assert 'sent to best-effort "spare", which completes only' in capacity.cautions[0]


def test_a_small_pool_is_named_as_what_binds(scenario):
    assert plan(scenario(SLO(2000, 400), kv_tokens=112)).binds == "kv"


def test_a_promise_that_nothing_can_keep_gives_no_goodput(scenario):
    capacity = plan(scenario(SLO(5, 400)))
    assert (capacity.goodput, capacity.binds) == (0, "ttft")
