"""Which built-in profile a card's name stands for, by the model's layers."""

import pytest
from attrs import evolve

from halolib import HaloError, RandomModel, load_recipe
from halolib.architectures.shapes import NAMED_SHAPES
from halolib.evaluation.simulator.server import SimulatedServer
from halolib.profiles import load_profile, scale_profile
from tests.manual import ROOT

HOSPITAL = load_recipe(ROOT / "recipes" / "hospital.py")
MEASURED = {
    "gpt-oss-20b": "h100-gpt-oss",
    "qwen3-30b-a3b": "h100-qwen3-moe",
    "qwen3.5-9b": "h100-qwen3.5",
}


def served(shape, hardware, **fields):
    return SimulatedServer.of(evolve(HOSPITAL, model=RandomModel(shape), **fields), hardware)


def first_layers(name, layers):
    shape = NAMED_SHAPES[name]
    return evolve(shape, layers=layers, specs=shape.specs[:layers])


@pytest.mark.parametrize(("shape", "name"), MEASURED.items())
def test_a_measured_shape_is_planned_on_its_own_profile(shape, name):
    server = served(shape, "h100")
    assert server.profile == load_profile(name)
    assert not server.cautions


@pytest.mark.parametrize(
    ("shape", "fields", "name"),
    [
        (first_layers("gpt-oss-20b", 12), {}, "h100-gpt-oss"),
        (first_layers("qwen3-30b-a3b", 12), {"kv_dtype": "fp8"}, "h100-qwen3-moe"),
        (first_layers("qwen3.5-9b", 12), {}, "h100-qwen3.5"),
        ("gpt-oss-20b", {"quantization": "fp8", "kv_dtype": "fp8"}, "h100-gpt-oss"),
        ("qwen3-30b-a3b", {"quantization": "fp8"}, "h100-qwen3-moe"),
        ("qwen3.5-9b", {"quantization": "fp8", "kv_dtype": "fp8"}, "h100-qwen3.5"),
        ("qwen3-30b-a3b", {"quantization": "int4"}, "h100-int4"),
        ("qwen2.5-7b", {"quantization": "fp8"}, "h100-fp8"),
        ("qwen2.5-7b", {}, "h100"),
        ("qwen2.5-7b", {"kv_dtype": "fp8"}, "h100"),
    ],
)
def test_another_model_is_scaled_from_the_profile_with_its_kernels(shape, fields, name):
    profile = served(shape, "h100", **fields).profile
    assert profile.estimated and profile.source.endswith(load_profile(name).source)


@pytest.mark.parametrize("card", ["h200", "rtx-pro-6000"])
def test_mxfp4_experts_cost_their_widening_on_other_cards_too(card):
    prefill = [0] * 2, [512] * 2
    by_bytes = scale_profile(load_profile(card), NAMED_SHAPES["gpt-oss-20b"]).cost
    cost = served("gpt-oss-20b", card).profile.cost
    assert cost.step_ms(*prefill) > 1.4 * by_bytes.step_ms(*prefill)


def test_a_quantized_mixture_fits_a_card_that_its_16_bit_self_does_not():
    assert served("qwen3-30b-a3b", "l40s", quantization="fp8").profile.kv_tokens > 50_000


def test_a_card_too_small_for_the_measured_model_keeps_its_own_memory():
    with pytest.raises(HaloError, match="the model does not fit NVIDIA L40S"):
        served("qwen3-30b-a3b", "l40s")
    half = first_layers("qwen3-30b-a3b", 24)
    pools = [served(half, card).profile.kv_tokens for card in ("l40s", load_profile("l40s"))]
    assert pools[0] == pytest.approx(pools[1], rel=0.02)
