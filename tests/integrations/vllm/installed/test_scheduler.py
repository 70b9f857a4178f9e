"""The plug-in in vLLM's own engine core, on a virtual clock."""

import logging
from importlib import metadata

import numpy as np
import pytest
from packaging.requirements import Requirement
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.request import RequestStatus
from vllm.v1.structured_output.request import StructuredOutputRequest

from benchmarks.vllm_bursts import HOSPITAL, line, runner, tuned
from benchmarks.vllm_stand_in import FIRST_TOKEN, STOP_TOKEN
from benchmarks.vllm_virtual import PLUG_IN, VirtualVllm
from halolib import HaloError, load_recipe
from halolib.evaluation.score import judge
from halolib.evaluation.workloads.service_order import slos_of
from halolib.integrations.vllm import Scheduler
from halolib.integrations.vllm.support import METHODS
from halolib.profiles import load_profile

H100 = load_profile("h100")


@pytest.fixture
def start(model, recipe_file, monkeypatch):
    """At the end of each test, nothing may be left in any engine that it started."""
    engines = []

    def start(recipe=recipe_file, **settings):
        monkeypatch.setenv("HALO_RECIPE", str(recipe))
        given = model, load_recipe(recipe), H100
        engines.append(VirtualVllm(*given, scheduler_cls=PLUG_IN, **settings))
        return engines[-1]

    yield start
    for engine in engines:
        assert not engine.scheduler.requests and not engine.scheduler.halo.row_of
        assert engine.scheduler.get_kv_cache_usage() == 0


@pytest.fixture
def warnings(monkeypatch):
    """Taken by a filter, since a process's first engine resets the handlers of vLLM's loggers."""
    records = []
    monkeypatch.setattr(logging.getLogger("vllm.halolib"), "filters", [records.append])
    return lambda: [record.getMessage() for record in records]


def whole(reply, tokens):
    return reply.token_ids == [*range(FIRST_TOKEN, FIRST_TOKEN + tokens - 1), STOP_TOKEN]


def verdicts(engine, replies):
    return judge(engine.timings(replies), slos_of(engine.recipe))


def watch(engine):
    """Every step from now on: the tokens that were planned, and those that vLLM granted."""
    steps, schedule = [], engine.scheduler.schedule

    def watched(*args):
        output = schedule(*args)
        steps.append((engine.scheduler._planned, output.num_scheduled_tokens))
        return output

    engine.scheduler.schedule = watched
    return steps


@pytest.mark.timeout(900)
def test_the_plug_in_leaves_more_clean_than_vllms_tuned_scheduler(model, monkeypatch, capsys):
    monkeypatch.setenv("HALO_RECIPE", str(HOSPITAL))
    run = runner(model, "a100", rate=6.0, duration_s=60.0)
    ours, theirs = run(scheduler_cls=PLUG_IN), tuned(run)
    budget = max(theirs, key=lambda budget: theirs[budget].clean)
    with capsys.disabled():
        print(
            "", line("the plug-in", ours), line(f"vLLM, budget {budget}", theirs[budget]), sep="\n"
        )
    assert min(theirs) < budget < max(theirs)
    assert ours.clean > theirs[budget].clean
    assert ours.late == 0 and ours.unfinished == 0


@pytest.mark.parametrize("overlapped", [True, False])
def test_vllm_runs_each_step_as_planned_and_the_cost_is_learnt(start, overlapped):
    engine, random = start(async_scheduling=overlapped), np.random.default_rng(0)
    steps = watch(engine)
    for number in range(80):
        engine.run(number * 40)
        engine.send(["strict", "relaxed", "general"][number % 3], int(random.integers(9, 3000)), 40)
    engine.run()
    assert all(planned == granted for planned, granted in steps)
    assert all(whole(reply, 40) for reply in engine.replies)
    assert verdicts(engine, engine.replies).clean.all()
    for step in (([1500] * 20, [1] * 20), ([0], [2000])):
        learnt_ms = engine.scheduler.halo.setup.cost.step_ms(*step)
        assert learnt_ms == pytest.approx(H100.cost.step_ms(*step), rel=0.1)


def test_a_reply_ends_at_max_tokens_or_at_the_context(start):
    engine = start(max_model_len=64)
    one, some = (engine.send("strict", 10, 999, max_tokens=tokens) for tokens in (1, 7))
    long = engine.send("strict", 60, 999, max_tokens=50)
    engine.run()
    assert [len(reply.token_ids) for reply in (one, some, long)] == [1, 7, 4]


def test_in_overload_it_refuses_with_a_retryable_error_and_keeps_every_tbt(start):
    engine = start()
    for number in range(200):
        engine.run(number * 15)
        engine.send("strict", 3000, 30)
    engine.run()
    refused = [reply for reply in engine.replies if reply.refused]
    assert refused and all(reply.last.error.retryable and not reply.token_ids for reply in refused)
    assert all(reply.refused or whole(reply, 30) for reply in engine.replies)
    judged = verdicts(engine, engine.replies)
    assert judged.clean.sum() > 25 and not judged.late_gaps.any()


def test_with_no_pacer_no_slack_is_counted_on(start, warnings):
    engine = start()
    streams = [engine.send("strict", 20, 300, paced=False) for _ in range(4)]
    engine.run(1000)
    for _ in range(6):
        engine.send("relaxed", 6000, 2)
    engine.run()
    assert verdicts(engine, streams).clean.all()
    assert any("--middleware" in message for message in warnings())


@pytest.mark.parametrize("policy", ["guard", "halo", "fcfs"])
def test_eviction_loses_and_repeats_no_token(start, recipe_file, tmp_path, policy):
    recipe = tmp_path / "recipe.py"
    recipe.write_text(recipe_file.read_text().replace("\n])", f"\n], policy={policy!r})"))
    engine = start(recipe, num_gpu_blocks_override=41, max_model_len=512)
    replies = [engine.send("general", 40, 200) for _ in range(6)]
    requests = list(engine.scheduler.requests.values())
    engine.run()
    assert any(request.num_preemptions for request in requests)
    assert all(whole(reply, 200) for reply in replies)


def test_a_preemption_of_vllms_own_is_taken_as_it_comes(start):
    engine = start()
    replies = [engine.send("relaxed", 500, 60) for _ in range(5)]
    engine.run(300)
    assert engine.scheduler.reset_prefix_cache(reset_running_requests=True)
    engine.run()
    assert all(whole(reply, 60) for reply in replies)


@pytest.mark.parametrize("dropped", [True, False])
@pytest.mark.parametrize("max_tokens", [1, 2, 3])
def test_a_preemption_with_a_token_in_flight_loses_none(start, max_tokens, dropped):
    engine = start()
    for steps in range(1, max_tokens + 1):
        reply = engine.send("strict", 100, 999, max_tokens=max_tokens)
        for _ in range(steps):
            engine.step()
        (request,) = engine.scheduler.running
        assert request.num_output_placeholders
        if dropped:
            assert engine.scheduler.reset_prefix_cache(reset_running_requests=True)
        else:
            engine.scheduler._preempt(request)
        engine.run(engine.device.now_ms + 1000)
        assert reply.token_ids == [*range(FIRST_TOKEN, FIRST_TOKEN + max_tokens)]


@pytest.mark.parametrize("policy", ["guard", "halo"])
def test_aborts_and_cache_resets_in_a_crowded_engine_harm_no_other_reply(
    start, recipe_file, tmp_path, policy
):
    recipe = tmp_path / "recipe.py"
    recipe.write_text(recipe_file.read_text().replace("\n])", f"\n], policy={policy!r})"))
    scarce = {"num_gpu_blocks_override": 25, "max_num_seqs": 6, "max_loras": 2}
    engine, random = start(recipe, max_model_len=128, **scarce), np.random.default_rng(0)
    lengths = {}
    for _ in range(3000):
        if random.random() < 0.15:
            name = ["strict", "relaxed", "general", "batch"][random.integers(4)]
            prompt, stop, most = random.integers(1, [128, 60, 60]).tolist()
            reply = engine.send(name, [1] * (prompt - 1), stop, max_tokens=most)
            lengths[reply] = min(stop, most, 128 - prompt)
        if random.random() < 0.01:
            engine.scheduler.reset_prefix_cache(reset_running_requests=True)
        if random.random() < 0.02 and engine.scheduler.requests:
            aborted = str(random.choice(list(engine.scheduler.requests)))
            engine.core.abort_requests([aborted])
            del lengths[engine.replies[int(aborted)]]
        if engine.busy:
            engine.step()
    engine.run(engine.device.now_ms + 60_000)
    served = {reply: length for reply, length in lengths.items() if not reply.refused}
    assert len(served) > 200
    for reply, length in served.items():
        assert len(reply.token_ids) == length
        assert reply.token_ids[:-1] == [*range(FIRST_TOKEN, FIRST_TOKEN + length - 1)]


def test_a_prompt_that_fills_the_context_is_refused_and_the_engine_lives(start):
    engine = start(max_model_len=64)
    full, other = engine.send("strict", 64, 5, max_tokens=5), engine.send("strict", 10, 5)
    engine.run()
    assert full.refused and "64 tokens, not 1 to 63" in full.last.error.message
    assert not full.last.error.retryable and whole(other, 5)


def test_a_cached_prefix_is_neither_planned_nor_paid_for_twice(start):
    engine = start(num_gpu_blocks_override=161, max_model_len=2560)
    prefix = list(range(1, 2001))  # 125 pages, so the pool holds it once
    # With no max_tokens, a new server would keep the rest of the pool for the first reply.
    engine.send("strict", prefix, 100, max_tokens=128)
    engine.run(400)
    steps = watch(engine)
    replies = [engine.send("strict", [*prefix, 5000 + n], 20, max_tokens=32) for n in range(4)]
    engine.run(450)
    halo = engine.scheduler.halo
    assert halo.table.shared_pages[halo.rows].tolist() == [125] * 5
    engine.run()
    assert all(planned == granted and sum(planned.values()) < 10 for planned, granted in steps)
    assert all(whole(reply, 20) for reply in replies)


def test_an_abort_frees_a_request_that_waits_prefills_or_decodes(start):
    engine = start(max_num_seqs=3)
    _, stays = engine.send("strict", 10, 500), engine.send("strict", 10, 50)
    engine.run(50)
    engine.send("relaxed", 8000, 5), engine.send("relaxed", 8000, 5)
    engine.step()
    requests = engine.scheduler.requests
    assert requests["2"].is_prefill_chunk and requests["3"].status == RequestStatus.WAITING
    engine.core.abort_requests(["0", "2", "3"])
    late = engine.send("strict", 10, 5)
    engine.run()
    assert whole(stays, 50) and whole(late, 5)


def test_a_full_batch_runs_at_full_speed_while_others_wait_for_a_slot(start):
    engine = start(max_num_seqs=2)
    replies = [engine.send("general", 10, 100) for _ in range(2)]
    engine.run(50)
    steps = watch(engine)
    replies += [engine.send("general", 6000, 2) for _ in range(2)]
    engine.run()
    assert all(planned == granted for planned, granted in steps)
    assert replies[0].generated_ms[-1] < 900 and verdicts(engine, replies).clean.all()


def test_an_adapter_with_no_slot_gets_one_though_another_is_always_busy(start, warnings):
    engine = start(max_loras=1)
    steps = watch(engine)
    for number in range(40):
        engine.run(number * 100)
        engine.send("strict", 20, 40)
        if number == 3:
            other = engine.send("relaxed", 20, 10)
    engine.run()
    assert whole(other, 10) and verdicts(engine, engine.replies).clean.all()
    assert all(planned == granted for planned, granted in steps)
    assert any("--max-loras 2" in message for message in warnings())


@pytest.mark.parametrize("name", ["batch", "stranger"])
@pytest.mark.parametrize(
    "scarce",
    [{"max_num_seqs": 4}, {"max_loras": 1}, {"num_gpu_blocks_override": 101}],
    ids=lambda scarce: next(iter(scarce)),
)
def test_best_effort_and_unknown_adapters_give_way(start, warnings, name, scarce):
    engine = start(max_model_len=1024, **scarce)
    background = [engine.send(name, 300, 400) for _ in range(4)]
    engine.run(200)
    assert all(reply.token_ids for reply in background)
    promised = [engine.send("strict", 500, 30) for _ in range(2)]
    engine.run()
    assert verdicts(engine, promised).clean.all() and all(whole(reply, 400) for reply in background)
    assert any('"stranger" is not in' in message for message in warnings()) == (name == "stranger")


def test_a_request_waits_for_its_grammar_and_holds_nobody_up(start):
    engine = start()
    held = engine.send("strict", 4000, 3)
    request = engine.scheduler.requests["0"]
    request.structured_output_request = StructuredOutputRequest(StructuredOutputsParams(regex="a"))
    request.status = RequestStatus.WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR
    other = engine.send("relaxed", 100, 5)
    engine.run(200)
    assert whole(other, 5) and not held.token_ids
    request.structured_output_request, request.status = None, RequestStatus.WAITING
    engine.run()
    assert whole(held, 3)


def test_an_slo_that_the_device_cannot_keep_is_named_and_still_served(start, warnings):
    engine = start()
    engine.device.cost = H100.cost.scaled(10)
    reply = engine.send("strict", 10, 40)
    engine.run()
    assert whole(reply, 40) and any('"strict"' in m and "TBT of 50" in m for m in warnings())


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"scheduling_policy": "priority"}, "priorities"),
        ({"async_scheduling_depth": 3}, "two steps in flight"),
        ({"enable_chunked_prefill": False, "max_model_len": 2048}, "--enable-chunked-prefill"),
    ],
)
def test_a_setting_that_would_void_the_plan_is_refused(start, settings, cause):
    with pytest.raises(HaloError, match=cause):
        start(**settings)


def test_one_environment_suits_both_but_for_the_torch_of_vllms_kernels():
    """With that torch in place of the one here, halolib's bounds and vLLM's all hold."""
    versions = {d.name.lower().replace("_", "-"): d.version for d in metadata.distributions()}
    wanted = [Requirement(r) for name in ("vllm", "halolib") for r in metadata.requires(name)]
    versions["torch"] = next(iter(next(r for r in wanted if r.name == "torch").specifier)).version
    for requirement in wanted:
        version = versions.get(requirement.name.lower().replace("_", "-"))
        if version and (not requirement.marker or requirement.marker.evaluate({"extra": ""})):
            assert requirement.specifier.contains(version, prereleases=True), requirement


def test_every_override_is_checked_at_start_up():
    own = {name for name, value in vars(Scheduler).items() if callable(value)} - {"__init__"}
    overrides = {name for name in own if hasattr(AsyncScheduler, name)}
    assert "schedule" in overrides and overrides <= {name for names in METHODS for name in names}


def test_a_vllm_that_has_renamed_an_overridden_method_does_not_start(start, monkeypatch):
    for base in AsyncScheduler.__mro__:
        for name in {"_clip_prefill_chunk_end", "_reserve_prefill_lookahead"} & vars(base).keys():
            monkeypatch.delattr(base, name)
    with pytest.raises(HaloError, match=r"has no Scheduler\._clip_prefill_chunk_end"):
        start()
