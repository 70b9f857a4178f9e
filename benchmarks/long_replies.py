"""The hospital with half of its requests asking for long replies, in a quarter of the KV pool.

The small pool fills within a minute, so a short load test reaches the point where `guard` must
refuse long replies in order to finish those that it has admitted.
"""

from pathlib import Path

from attrs import evolve

from halolib import SLO, load_recipe

HERE = Path(__file__).parent
hospital = load_recipe(HERE.parent / "recipes" / "hospital.py")
first, *others = hospital.services
long = evolve(
    first,
    name="long",
    slo=SLO(ttft_ms=2000, tbt_ms=100),
    lengths=HERE / "long_replies.csv",
    length_caps=None,
    traffic=3,
)
recipe = evolve(hospital, services=[long, *others], kv_tokens=120_000)
