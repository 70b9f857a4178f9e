"""Measure a runner's cost profile at start-up, or load it from the cache."""

import logging
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from attrs import evolve

from halolib import __version__
from halolib.architectures.shapes import ModelShape
from halolib.batching import CostModel
from halolib.batching.cost import TIME_TERMS
from halolib.engine.ipc import now_ms
from halolib.engine.profiling.cpu_survey import measure_cpu
from halolib.engine.profiling.gpu_survey import Rounding, measure_gpu
from halolib.errors import HaloError
from halolib.executor.interface import Executor
from halolib.profiles import Profile, load_profile
from halolib.profiles.adapters import Adapters
from halolib.profiles.files import profile_document
from halolib.profiles.number_formats import NumberFormats
from halolib.profiles.routing import at_worst_routing
from halolib.profiles.windows import Windows
from halolib.system.store import cache_path, write_cached

_log = logging.getLogger(__name__)
_METHOD = 4  # the fitting method's version: increment it to invalidate cached profiles
# Tokens for each expert, in a step that is taken to read them all. Routers have favourites, so a
# GPU's are many. On a CPU each token takes so long that a few cover the experts which they miss.
_GPU_VISITS, _CPU_VISITS = 16, 2


class Measurable(Executor, Protocol):
    """An executor that describes its model and device, so that it can be profiled."""

    @property
    def identity(self) -> Mapping[str, Any]:
        """Everything that affects its speed. "ranks" has an entry for each service."""

    @property
    def shape(self) -> ModelShape:
        """The shape of the whole model, not of one shard."""


def profile_of(runner: Measurable, *, measure_again: bool = False) -> tuple[Profile, Path]:
    """Return an idle runner's profile and the path of its cache file.

    A GPU's is measured once. A CPU's speed depends on what else it runs, so it is always measured.
    """
    limits = runner.limits
    # The pool's size varies with free memory, so the key holds only its order of magnitude.
    sizes = [limits.step_tokens, limits.step_rows, limits.kv_pages.bit_length(), limits.context]
    path = cache_path("profile", {**runner.identity, "sizes": sizes, "method": _METHOD})
    cached = _load_cached(path) if runner.identity["gpus"] and not measure_again else None
    kv_tokens = limits.kv_tokens
    profile = evolve(cached, kv_tokens=kv_tokens) if cached else _measure(runner, kv_tokens)
    profile = evolve(profile, adapters=Adapters.of_runner(runner.identity, runner.shape))
    if profile != cached:
        write_cached(path, profile_document(profile))
    terms = ", ".join(f"{name} {getattr(profile.cost, name):.3g}" for name in TIME_TERMS)
    _log.info("step times %s: %s", "as measured before" if cached else "measured", terms)
    if os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises in a folder that is closed to us)
        _log.info("to plan for this device, use --hardware %s", path)
    return profile, path


def _load_cached(path: Path) -> Profile | None:
    try:
        return load_profile(path) if path.is_file() else None
    except (HaloError, OSError) as error:
        _log.warning("%s; measuring again", error)
        return None


def _measure(runner: Measurable, kv_tokens: int) -> Profile:
    identity, limits, shape = runner.identity, runner.limits, runner.shape
    return Profile(
        card=identity["card"],
        shape=shape,
        cost=_measure_cost(runner),
        kv_tokens=kv_tokens,
        source=f"Measured by halolib {__version__} on {time.strftime('%F')}.",
        **NumberFormats.of_runner(identity)._asdict(),
        gpus=identity["gpus"],
        strategy=identity["strategy"],
        rows=limits.rows,
        page_tokens=limits.page_tokens,
        step_tokens=limits.step_tokens,
        step_rows=limits.step_rows,
    )


def _measure_cost(runner: Measurable) -> CostModel:
    identity, shape, step_tokens = runner.identity, runner.shape, runner.limits.step_tokens
    inputs: dict[str, Any] = {
        "vocab": shape.vocab,
        "services": len(identity["ranks"]),
        "windows": Windows.of(shape),
        "recurrent": bool(shape.recurrences),
    }
    if not identity["gpus"]:
        cost = measure_cpu(runner, now_ms, **inputs)
        return at_worst_routing(cost, shape, step_tokens, _CPU_VISITS)
    rounding = Rounding([size for size, *_ in identity["plan"]], *identity["attention"])
    cost = measure_gpu(runner, now_ms, rounding, **inputs)
    return at_worst_routing(cost, shape, step_tokens, _GPU_VISITS)
