"""Read and write profiles as versioned JSON. The built-in ones are such files, in this folder."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from attrs import asdict
from pydantic import AfterValidator, Field, TypeAdapter, WrapValidator

from halolib.architectures.formats import WeightFormat
from halolib.architectures.shapes import NAMED_SHAPES, ModelShape
from halolib.batching import CostModel
from halolib.batching.cost import cost_fault
from halolib.errors import HaloError
from halolib.profiles.adapters import Adapters, Coverage
from halolib.profiles.cards import ESTIMATED_CARDS, H100, scale_to_card
from halolib.profiles.profile import Profile
from halolib.profiles.shape_schema import INT32_MAX, SHAPE, Count, Size
from halolib.recipe.config import DTYPES
from halolib.sources.settings import read_settings
from halolib.system.schema import json_object, validate
from halolib.system.store import write_json

_FORMAT, _VERSION = "halolib-profile", 4
_BUILT_IN = dict(sorted((path.stem, path) for path in Path(__file__).parent.glob("*.json")))
_ENGINE_SIZES = ("kv_tokens", "rows", "page_tokens", "step_tokens", "step_rows")
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")  # would corrupt a terminal's output
_MOST_STAIRS, _MOST_STAIR_TOKENS = 1024, 1 << 17


def load_profile(hardware: str | Path) -> Profile:
    """Load a profile from a file, or a built-in one such as "h100". Raises `HaloError`."""
    if isinstance(hardware, str) and (card := ESTIMATED_CARDS.get(hardware.lower())):
        return scale_to_card(load_profile("h100"), H100, card)
    path = _BUILT_IN.get(hardware.lower()) if isinstance(hardware, str) else None
    path = path or Path(hardware).expanduser()
    try:
        return _read_profile(path)
    except HaloError as error:
        if not isinstance(error.__cause__, FileNotFoundError):
            raise
        names = ", ".join([*_BUILT_IN, *ESTIMATED_CARDS])
        raise HaloError(
            f'hardware "{hardware}" is neither a file nor one of {names}; '
            "`halo serve` names its device's profile file in its log"
        ) from None


def built_in_names() -> list[str]:
    """The profiles that are shipped as files, which leaves out the estimated cards."""
    return list(_BUILT_IN)


def save_profile(profile: Profile, path: str | Path) -> None:
    """Atomically write a file that `load_profile` reads."""
    write_json(Path(path), profile_document(profile))


def profile_document(profile: Profile) -> dict[str, Any]:
    names = {shape: name for name, shape in NAMED_SHAPES.items()}
    sizes = profile.shape.as_json()
    cost = profile.cost._asdict() | {"stairs": [list(stair) for stair in profile.cost.stairs]}
    nested = {"shape": names.get(profile.shape, sizes), "cost": cost}
    if profile.quantization:
        nested["quantization"] = asdict(profile.quantization)
    if adapters := profile.adapters:
        ranks, coverage = list(adapters.ranks), adapters.coverage._asdict()
        nested["adapters"] = asdict(adapters) | {"ranks": ranks, "coverage": coverage}
    return {"format": _FORMAT, "version": _VERSION, **asdict(profile, recurse=False), **nested}


def _read_profile(path: Path) -> Profile:
    file = read_settings(path)
    if file.get("format") != _FORMAT:
        raise file.error(f'not a halolib profile: it lacks "format": "{_FORMAT}"')
    if (version := file.count("version")) > _VERSION:
        raise file.error(
            f"the profile has version {version}, and this halolib reads up to {_VERSION}; "
            "upgrade halolib, or measure the profile again"
        )
    profile = validate(_PROFILE, file.values, where=f"{path}: ")
    if not (profile.cost.floor_ms or profile.cost.fixed_ms or profile.cost.token_ms):
        raise file.error("floor_ms, fixed_ms and token_ms are all 0, but a step takes some time")
    if fault := cost_fault(profile.cost):
        raise file.error(fault)
    return profile


def _one_line(text: str) -> str:
    if not text.strip() or _CONTROL.search(text):
        raise ValueError("must be one line of text")
    return text


def _name_or_sizes(shape: Any, from_sizes: Callable[[Any], ModelShape]) -> ModelShape:
    if isinstance(shape, dict):
        return from_sizes(shape)
    if shape not in list(NAMED_SHAPES):
        raise ValueError(f"must be one of {', '.join(NAMED_SHAPES)}")
    return NAMED_SHAPES[shape]


def _weight_format(**fields: Any) -> WeightFormat:
    try:
        return WeightFormat(**fields)
    except HaloError as error:
        raise ValueError(str(error)) from None


_Milliseconds = Annotated[float, Field(ge=0, le=INT32_MAX)]
_Share = Annotated[float, Field(ge=0, le=1)]
_STAIR = Annotated[
    tuple[Annotated[Size, Field(le=_MOST_STAIR_TOKENS)], Annotated[_Milliseconds, Field(gt=0)]],
    Field(strict=False),
]
_COST = json_object(  # Version 1 has only the terms that have no default.
    CostModel,
    **dict.fromkeys(("floor_ms", "fixed_ms", "token_ms", "context_ms", "pair_ms"), _Milliseconds),
    **dict.fromkeys(("sample_ms", "filter_ms"), (_Milliseconds, 0.0)),
    tile_tokens=(Size, 1),
    wave_tokens=(Count, 0),
    stairs=(Annotated[list[_STAIR], Field(max_length=_MOST_STAIRS), AfterValidator(tuple)], ()),
    jitter=(_Share, 0.0),
    window_tokens=(Count, 0),  # Version 4 added these three, and a shape's specs.
    **dict.fromkeys(("window_context_share", "window_pair_share"), (_Share, 0.0)),
)
_COVERAGE = json_object(Coverage, **dict.fromkeys(Coverage._fields, _Share))
_ADAPTERS = json_object(Adapters, ranks=list[Size], spare_ranks=Count, coverage=_COVERAGE)
_QUANTIZATION = json_object(
    _weight_format,
    kind=Literal["fp8", "int4"],
    group=(Size | None, None),
    **dict.fromkeys(("fp8_activations", "reordered"), (bool, False)),
)
_PROFILE: TypeAdapter[Profile] = TypeAdapter(
    json_object(
        Profile,
        **dict.fromkeys(("card", "source", "strategy"), Annotated[str, AfterValidator(_one_line)]),
        shape=Annotated[SHAPE, WrapValidator(_name_or_sizes)],
        cost=_COST,
        dtype=Literal[DTYPES],
        quantization=(_QUANTIZATION | None, None),  # Version 3 added these two.
        kv_dtype=(Literal["fp8"] | None, None),
        gpus=Count,
        adapters=(_ADAPTERS | None, None),
        estimated=bool,
        **dict.fromkeys(_ENGINE_SIZES, Size),
    )
)
