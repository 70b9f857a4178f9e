import json
from pathlib import Path

import pytest
from attrs import evolve

from halolib import SLO, HaloError, RandomAdapter, RandomModel, Recipe, Service, load_recipe
from halolib.architectures.shapes import NAMED_SHAPES
from halolib.architectures.shards import Shard
from halolib.check.examine import examine
from halolib.check.footprint import footprint, outline
from halolib.engine.profiling.calibrate import profile_of
from halolib.evaluation.simulator.server import SimulatedServer
from halolib.models import build_executor
from halolib.models.loaders.adapters import Base
from halolib.profiles import load_profile
from halolib.profiles.sizing import size_adapters
from halolib.sources import hub as hub_client
from halolib.sources.model_config import read_shape
from tests import tiny
from tests.sources.test_hub import hub  # noqa: F401 (a fixture)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ROOT = Path(__file__).parents[2]
H100, LLAMA, PROMISE = load_profile("h100"), NAMED_SHAPES["llama3-8b"], SLO(3000, 100)
RANK_TOKENS = 40  # a rank on all of Llama's projections is 5 MiB, and a token's KV 128 KiB
ATTENTION_ALONE = {"peft_type": "LORA", "r": 128, "lora_alpha": 8, "target_modules": ["q_proj"]}


def recipe_of(adapters, model=None, **fields):
    services = [Service(f"s{i}", adapter, slo=PROMISE) for i, adapter in enumerate(adapters)]
    return Recipe(model or RandomModel("llama3-8b"), services, **fields)


def ranked(ranks, **fields):
    return recipe_of([RandomAdapter(rank, i) for i, rank in enumerate(ranks)] or [None], **fields)


def written(folder, count):
    (folder / "recipe.py").write_text(
        "from halolib import *\n"
        f"slo = {PROMISE}\n"
        f"services = [Service(str(i), RandomAdapter(16, i), slo=slo) for i in range({count})]\n"
        "recipe = Recipe(RandomModel('llama3-8b'), services)\n"
    )
    return folder / "recipe.py"


def pool(server):
    return server.limits.kv_pages * server.limits.page_tokens


def step_ms(recipe, starts, counts, profile=H100):
    return SimulatedServer.of(recipe, profile).profile.cost.step_ms(starts, counts)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("serving")
    model = tiny.save_model(folder / "model", "llama3")
    tiny.save_adapter(folder / "plain", model)
    tiny.save_adapter(
        folder / "ends", model, target_modules=r".*(1.self_attn.q_proj|lm_head)",
        rank_pattern={"lm_head": 20},
    )  # fmt: skip
    return folder


@pytest.mark.parametrize("name", ["a100", "h100", "h100-serial"])
def test_the_hospital_gets_the_profile_as_it_was_measured(name):
    server = SimulatedServer.of(load_recipe(ROOT / "recipes" / "hospital.py"), name)
    profile = load_profile(name)
    assert (server.profile, server.limits, server.cautions) == (profile, profile.limits(), ())


def test_a_thousand_adapters_do_not_fit_and_the_error_says_by_how_much(tmp_path):
    path = written(tmp_path, 1000)
    with pytest.raises(HaloError, match=r"does not fit .* 78\.1 GiB .* 19\.0 GiB too much") as info:
        SimulatedServer.of(load_recipe(path), "h100")
    assert "serve fewer or smaller adapters" in str(info.value)
    assert examine(path, "h100").faults == [str(info.value)]


def test_four_hundred_adapters_leave_the_pool_that_check_gives_and_slow_every_step(tmp_path):
    path = written(tmp_path, 400)
    server, facts = SimulatedServer.of(load_recipe(path), "h100"), examine(path, "h100").hardware
    assert pool(server) == facts.kv_tokens == H100.kv_tokens - 396 * 16 * RANK_TOKENS
    assert server.profile.estimated
    assert server.profile.cost.fixed_ms > 3 * H100.cost.fixed_ms  # 33.6 GB beside 15
    (caution,) = server.cautions
    assert "for 4 adapters of rank 16, and the recipe has 400 adapters of rank 16" in caution
    assert facts.cautions == [caution]


@pytest.mark.parametrize(
    ("recipe", "ranks"),
    [
        (ranked([]), 0),
        (ranked([64]), 64),
        (ranked([4, 13]), 32),  # padded
        (recipe_of([RandomAdapter(32)] * 9), 32),  # shared
    ],
)
def test_the_pool_follows_the_sum_of_the_ranks(recipe, ranks):
    server = SimulatedServer.of(recipe, H100)
    assert pool(server) == H100.kv_tokens + (64 - ranks) * RANK_TOKENS
    assert server.profile.estimated and server.cautions


def test_spare_ranks_count_only_if_adapters_can_be_loaded(tmp_path):
    assert SimulatedServer.of(ranked([16] * 4, spare_ranks=512), H100).profile == H100
    server = SimulatedServer.of(ranked([16] * 4, spare_ranks=512, adapter_folders=[tmp_path]), H100)
    assert pool(server) < H100.kv_tokens - 512 * RANK_TOKENS  # the embedding and the head too
    assert server.profile.cost.floor_ms > H100.cost.floor_ms


def test_a_pool_that_the_adapters_leave_no_room_for_is_refused():
    with pytest.raises(HaloError, match=r"with 400 adapters of rank 16 .* room for 228,736"):
        SimulatedServer.of(ranked([16] * 400, kv_tokens=300_000), H100)


@pytest.mark.parametrize(
    ("ranks", "starts", "counts", "measured"),
    [
        ([16] * 4, [127], [1], 5.66 / 5.47),
        ([16] * 4, [127] * 256, [1] * 256, 10.41 / 9.97),
        ([16] * 4, [0] * 8, [512] * 8, 98.9 / 94.4),
        ([8, 16, 32, 64] * 8, [127] * 256, [1] * 256, 12.17 / 10.09),
    ],
)
def test_adapters_slow_a_step_as_the_benchmarks_measured(ranks, starts, counts, measured):
    slowdown = step_ms(ranked(ranks), starts, counts) / step_ms(ranked([]), starts, counts)
    assert slowdown == pytest.approx(measured, abs=0.02)


def test_a_token_pays_for_its_own_rank_unless_the_shrink_is_folded():
    def token_ms(ranks, profile=H100):
        return SimulatedServer.of(ranked(ranks), profile).profile.cost.token_ms

    assert token_ms([16] * 4) < token_ms([16] * 64) == token_ms([16] * 400) < token_ms([256] * 4)
    bare = evolve(SimulatedServer.of(ranked([]), H100).profile, strategy="no")  # will be tuned
    assert token_ms([16] * 4, bare) == pytest.approx(H100.cost.token_ms)
    assert token_ms([16] * 400, evolve(H100, strategy="folded")) > 2 * token_ms([16] * 4)


def test_another_model_strategy_or_card_is_named_in_a_caution():
    def caution(profile=H100, **fields):
        server = SimulatedServer.of(ranked([16] * 4, **fields), profile)
        assert server.profile.estimated
        (only,) = server.cautions
        return only

    assert "the recipe has 32.8B parameters" in caution(model=RandomModel("qwen2.5-32b"))
    assert "on 2 x NVIDIA H100" in caution(tensor_parallel=2)
    assert 'lora_strategy="partition"' in caution(lora_strategy="partition")
    assert "A guess." in caution(evolve(H100, estimated=True, source="A guess."))


def test_a_profile_that_records_no_adapters_is_charged_for_all_of_them():
    old = load_profile(ROOT / "tests" / "stored" / "v0_1_0" / "profile-h100.json")
    server = SimulatedServer.of(ranked([16] * 4), old)
    assert pool(server) == old.kv_tokens - 64 * RANK_TOKENS
    assert "does not record its adapters" in server.cautions[0]
    assert SimulatedServer.of(ranked([]), old).cautions == ()
    with pytest.raises(HaloError, match="does not fit"):
        SimulatedServer.of(ranked([16] * 1000), old)


def test_such_a_profile_still_serves_the_recipe_that_set_its_pool():
    old = evolve(H100, adapters=None, kv_tokens=4096)
    server = SimulatedServer.of(ranked([64] * 4, kv_tokens=4090), old)
    assert (pool(server), server.profile.cost) == (4096, old.cost)


@pytest.mark.parametrize("spare_ranks", [0, 5])
@pytest.mark.parametrize("names", [["ends"], ["plain", None, "ends", "plain"]])
def test_a_servers_own_profile_is_not_adjusted_again(saved, names, spare_ranks):
    recipe = recipe_of(
        [name and saved / name for name in names], saved / "model", device="cpu", kv_tokens=48,
        adapter_folders=[saved], spare_ranks=spare_ranks,
    )  # fmt: skip
    runner = build_executor(recipe)
    profile, path = profile_of(runner)
    server = SimulatedServer.of(recipe, path)
    assert (server.profile, server.limits, server.cautions) == (profile, runner.limits, ())


@pytest.mark.parametrize("gpus", [1, 2])
@pytest.mark.parametrize("spare_ranks", [0, 40])
@pytest.mark.parametrize("names", [["ends"], ["plain", "ends"]])
def test_configs_give_the_bytes_that_the_engine_allocates(saved, names, spare_ranks, gpus):
    shape = read_shape(saved / "model")
    fields = {"adapter_folders": [saved], "spare_ranks": spare_ranks, "tensor_parallel": gpus}
    recipe = recipe_of([saved / name for name in names], saved / "model", **fields)
    base = Base(shape, saved / "model", lambda _: None)
    loaded = [outline(name, saved / name, base, "float32") for name in names]
    allocated = footprint(recipe, shape, loaded, "float32")
    adapters, caution = size_adapters(recipe, shape)
    held_bytes = 4 * adapters.held_values(Shard(shape, 0, gpus).shape)
    assert (held_bytes, caution) == (allocated.adapters_bytes + allocated.spare_bytes, None)


def test_an_adapter_needs_no_weights_and_one_with_no_config_is_assumed(tmp_path):
    for name in ("sized", "empty", "broken"):
        (tmp_path / name).mkdir()
    (tmp_path / "sized" / "adapter_config.json").write_text(json.dumps(ATTENTION_ALONE))
    (tmp_path / "broken" / "adapter_config.json").write_text("{")
    adapters, caution = size_adapters(recipe_of([tmp_path / "sized"]), LLAMA)
    assert (str(adapters), caution) == ("1 adapter of rank 128 on some projections", None)

    unread = [tmp_path / "empty", tmp_path / "broken", RandomAdapter(16, 0), RandomAdapter(16, 1)]
    server = SimulatedServer.of(recipe_of(unread), H100)
    assert server.profile == evolve(H100, estimated=True)
    (caution,) = server.cautions
    assert "rank 16 on all projections is assumed for 2 adapters" in caution
    assert 'adapter "s0"' in caution


def test_of_a_hub_adapter_only_the_config_is_fetched_and_only_once(hub):  # noqa: F811
    files = {"adapter_config.json": json.dumps(ATTENTION_ALONE), "adapter_model.safetensors": "0"}
    hub.push("owner/adapter", files)
    assert size_adapters(recipe_of(["owner/adapter"]), LLAMA)[0].ranks == (128,)
    assert not any("safetensors" in path for path in hub.asked)
    hub.asked.clear()
    assert size_adapters(recipe_of(["owner/adapter"]), LLAMA)[0].ranks == (128,)
    assert hub.asked == []
    adapters, caution = size_adapters(recipe_of(["owner/absent", "owner/adapter"]), LLAMA)
    assert adapters.ranks == (16, 128)
    assert "owner/absent" in caution


def test_a_silent_hub_is_waited_for_once(hub, monkeypatch):  # noqa: F811
    monkeypatch.setattr(hub_client, "_WAIT_S", 0.5)
    hub.silent = True
    _, caution = size_adapters(recipe_of([f"owner/adapter-{i}" for i in range(5)]), LLAMA)
    assert "5 adapters" in caution
    assert not any(f"adapter-{i}" in path for path in hub.asked for i in range(1, 5))
