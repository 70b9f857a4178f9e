"""Estimate a recipe's step times and KV pool on a device, for `halo check` and the simulator."""

from collections.abc import Iterator
from pathlib import Path

from attrs import evolve

from halolib.architectures.shapes import ModelShape
from halolib.batching import Limits
from halolib.profiles.adapters import Adapters
from halolib.profiles.nearest import nearest_profile
from halolib.profiles.number_formats import NumberFormats
from halolib.profiles.profile import Profile
from halolib.profiles.scaling import same_work, scale_profile
from halolib.profiles.sizing import size_adapters
from halolib.recipe import RandomModel, Recipe
from halolib.sources.locate import locate_config
from halolib.sources.quantization_config import weight_format


def serving_on(
    hardware: str | Path | Profile, recipe: Recipe, shape: ModelShape
) -> tuple[Profile, Limits, tuple[str, ...]]:
    """Return a profile scaled to a recipe, its limits, and any reasons that it is an estimate.

    Only differences from what was measured are scaled, so a server's own profile comes back
    unchanged. A recipe that does not fit is a `HaloError`.
    """
    folder = None if isinstance(recipe.model, RandomModel) else locate_config(recipe.model)
    formats = NumberFormats(
        recipe.dtype or "bfloat16", weight_format(recipe, folder), recipe.kv_dtype
    )
    profile = (
        hardware if isinstance(hardware, Profile) else nearest_profile(hardware, shape, formats)
    )
    adapters, assumed = size_adapters(recipe, shape)
    measured = profile
    if profile.adapters is None and _has_the_recipes_pool(profile, recipe, shape):
        measured = evolve(profile, adapters=adapters)
    dtype, gpus = dtype_on(profile, recipe), recipe.tensor_parallel
    scaled = scale_profile(measured, shape, dtype, gpus, adapters, formats=formats)
    cautions = (*_cautions(profile, scaled, recipe, adapters), *filter(None, [assumed]))
    scaled = evolve(scaled, estimated=bool(cautions))
    return scaled, _limits(scaled, recipe), cautions


def dtype_on(profile: Profile, recipe: Recipe) -> str:
    """The dtype that the engine would choose on the profile's device."""
    return recipe.dtype or ("bfloat16" if profile.gpus else "float32")


def _has_the_recipes_pool(profile: Profile, recipe: Recipe, shape: ModelShape) -> bool:
    """Whether the profile's KV pool was set by the recipe's `kv_tokens`, and not by memory."""
    rounding = profile.kv_tokens - (recipe.kv_tokens or 0)
    return profile.shape == shape and 0 <= rounding < profile.page_tokens


def _limits(profile: Profile, recipe: Recipe) -> Limits:
    """As in the engine, the default KV pool is at most what a full batch can fill."""
    fillable = profile.step_rows * (recipe.max_context or profile.shape.max_context)
    return profile.limits(recipe.max_context, recipe.kv_tokens or min(profile.kv_tokens, fillable))


def _cautions(given: Profile, scaled: Profile, recipe: Recipe, adapters: Adapters) -> Iterator[str]:
    if given.estimated:
        yield f"the profile of {given.hardware} is an estimate. {given.source}"
    if not same_work(given, evolve(scaled, adapters=given.adapters)):
        yield (
            f"step times and the KV pool are estimated: the profile is of {_model(given)}, and the "
            f"recipe has {_model(scaled)}"
        )
    if given.adapters is None and adapters.width:
        yield (
            "step times and the KV pool are estimated: the profile does not record its adapters, "
            f"so the recipe's {adapters} may be counted twice; `halo tune` writes one that does"
        )
    elif given.adapters not in (None, adapters):
        yield (
            f"step times and the KV pool are estimated: the profile is for {given.adapters}, and "
            f"the recipe has {adapters}; `halo tune` measures the recipe's own"
        )
    if adapters.width and recipe.lora_strategy not in (None, given.strategy):
        yield (
            f'the recipe sets lora_strategy="{recipe.lora_strategy}", but step times are those of '
            f"a profile with {given.strategy} LoRA"
        )


def _model(profile: Profile) -> str:
    billions = profile.shape.parameters / 1e9
    return f"{billions:.3g}B parameters in {profile.formats} on {profile.hardware}"
