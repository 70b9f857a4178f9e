"""Choose which of a card's built-in profiles to scale to a model."""

from pathlib import Path
from typing import NamedTuple

from halolib.architectures.shapes import NAMED_SHAPES, ModelShape
from halolib.profiles.cards import ESTIMATED_CARDS, H100, H200, scale_to_card
from halolib.profiles.files import built_in_names, load_profile
from halolib.profiles.number_formats import NumberFormats
from halolib.profiles.profile import Profile

_SMALL_SHAPE = NAMED_SHAPES["llama3-8b"]


class _Kernels(NamedTuple):
    """What chooses a model's kernels, with the greatest effect on their speed first."""

    mxfp4_experts: bool
    int4: bool
    experts: bool
    recurrent: bool
    fp8: bool

    @classmethod
    def of(cls, shape: ModelShape, formats: NumberFormats) -> "_Kernels":
        mxfp4 = any(mixture.mxfp4 for mixture in shape.mixtures.values())
        experts, recurrent = bool(shape.mixtures), bool(shape.recurrences)
        return cls(mxfp4, formats.kind == "int4", experts, recurrent, formats.kind == "fp8")


def nearest_profile(hardware: str | Path, shape: ModelShape, formats: NumberFormats) -> Profile:
    """Like `load_profile`, but a built-in name stands for its profile that is nearest the model.

    The other profiles of "h100" are the files "h100-*.json" with the same LoRA strategy.
    """
    name = hardware.lower() if isinstance(hardware, str) else ""
    if card := ESTIMATED_CARDS.get(name):
        scaled = scale_to_card(nearest_profile("h100", shape, formats), H100, card)
        if scaled.kv_tokens:
            return scaled
        # A profile whose own model overfills the card no longer tells how much memory that has.
        return scale_to_card(nearest_profile("h100", _SMALL_SHAPE, formats), H100, card)
    named = load_profile(hardware)
    if name not in built_in_names():
        return named
    wanted = _Kernels.of(shape, formats)

    def other_kernels(profile: Profile) -> list[bool]:
        kernels = _Kernels.of(profile.shape, profile.formats)
        return [has != wants for has, wants in zip(kernels, wanted, strict=True)]

    def distance(profile: Profile) -> list[bool]:
        other_scales = profile.quantization != formats.quantization
        return [*other_kernels(profile), other_scales, profile.kv_dtype != formats.kv_dtype]

    others = (load_profile(other) for other in built_in_names() if other.startswith(f"{name}-"))
    usable = (
        other
        for other in others
        if other.strategy == named.strategy and other.formats.kind in (None, formats.kind)
    )
    nearest = min([named, *usable], key=distance)
    if name == "h200":  # It has the H100's die, and counting bytes would miss what kernels cost.
        on_h100 = nearest_profile("h100", shape, formats)
        if other_kernels(on_h100) < other_kernels(nearest):
            return scale_to_card(on_h100, H100, H200)
    return nearest
