import json
import math

import pytest

from halolib.partition.tuning import tune
from halolib.partition.tuning_file import plan_from_json, plan_to_json
from halolib.partition.tuning_plan import Choice, TuningPlan
from halolib.system.store import read_cached, write_json

SIZES = [1, 2, 48, 64, 256]


class FakeBench:
    """The partition wins `up` at one token, and streams win `down`, but at 256 only alone."""

    own_product_tokens = 128

    def __init__(self, grain=(132, 2), adapted=True):
        self.groups = {"up": adapted, "down": True}
        self.grain, self.splits = grain, []

    def projections_us(self, group, tokens, choices):
        self.splits += [choice.split for choice in choices if choice.split]
        return [self.time(group, tokens, choice) for choice in choices]

    def time(self, group, tokens, choice):
        if choice.split is None:
            times = {"folded": 100, "serial": 120, "streams": 90 if group == "down" else 99.5}
            return times[choice.strategy] + choice.own_product
        if not choice.own_product:
            return math.inf
        base, lora = choice.split
        return (
            max(80 * max(1, 72 / base) if base else 0, 480 / lora if lora else 0) + 15 * tokens**0.5
        )

    def steps_ms(self, tokens, candidates):
        return [
            sum(self.time(group, tokens, choice) for group, choice in choices.items())
            + (50 if tokens == 256 and choices["down"].strategy == "streams" else 0)
            for choices in candidates
        ]


def make_plan(bench, thorough=True):
    return TuningPlan(dict(tune(bench, SIZES, thorough=thorough)), thorough)


def strategies(plan, tokens):
    return [choice.strategy for choice in plan.buckets[tokens].choices.values()]


@pytest.mark.parametrize("thorough", [False, True])
def test_each_projection_and_size_gets_its_own_winner_if_the_whole_step_agrees(thorough):
    bench = FakeBench()
    plan = make_plan(bench, thorough)
    assert strategies(plan, 1) == ["partition", "streams"]
    assert plan.routes()[1]["up"].split.base_sms == 72
    assert strategies(plan, 64) == ["folded", "streams"]  # half a percent is not worth a stream
    assert strategies(plan, 256) == ["folded", "folded"]
    assert (plan.buckets[64].step_ms, plan.buckets[64].folded_ms) == (190, 200)
    assert any(split.base_sms % 8 for split in bench.splits) == thorough


def test_a_forced_partition_is_used_at_every_size_and_only_in_a_way_that_ran():
    routes = make_plan(FakeBench()).partitioned_routes()
    assert list(routes) == SIZES
    choices = [choice for choices in routes.values() for choice in choices.values()]
    assert {(choice.strategy, choice.own_product) for choice in choices} == {("partition", True)}


@pytest.mark.parametrize("sms", [10, 14])
def test_a_card_too_small_for_wide_steps_gets_a_short_plan(sms):
    routes = make_plan(FakeBench(grain=(sms, 2)), thorough=False).partitioned_routes()
    assert 0 < sum(routes[1]["up"].split) <= sms


def test_without_green_contexts_the_other_strategies_serve():
    plan = make_plan(FakeBench(grain=None))
    assert strategies(plan, 1) == ["folded", "streams"]
    assert plan.partitioned_routes() == plan.routes()


def test_a_projection_without_a_lora_still_gets_the_faster_product():
    trials = make_plan(FakeBench(adapted=False)).buckets[1].trials_us
    assert list(trials["up"]) == [Choice(), Choice(own_product=True)]


def test_a_size_that_is_slower_than_a_larger_one_is_padded_past():
    bench = FakeBench(grain=None)
    time = bench.time
    bench.time = lambda group, tokens, choice: time(group, tokens, choice) + 30 * (tokens == 48)
    assert list(make_plan(bench).routes()) == [1, 2, 64, 256]


def test_a_size_whose_whole_step_is_the_faster_is_kept():
    plan = make_plan(FakeBench(grain=None))
    first = plan.buckets[1]
    slow = {group: dict.fromkeys(timed, 999.0) for group, timed in first.trials_us.items()}
    assert 1 in TuningPlan(plan.buckets | {1: first._replace(trials_us=slow)}).routes()


def test_a_plan_comes_back_whole_from_its_file(tmp_path):
    plan = make_plan(FakeBench())
    write_json(tmp_path / "plan.json", plan_to_json(plan))
    assert read_cached(tmp_path / "plan.json", plan_from_json) == plan


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"version": 1', '"version": 2'),
        ('"streams"', '"rivers"'),
        ('"split": null', '"split": [8, 8]'),
        ('"split": [72', '"split": [74'),
        ('"split": [72', '"split": [1, 72'),
        ('"tokens": 1,', '"tokens": null,'),
        ('"tokens": 1,', '"tokens": 1e999,'),
        ('"us": 100}', '"us": NaN}'),
        ('"step_ms": ', '"step_ms": -'),
        ('"trials"', '"trails"'),
    ],
)
def test_a_damaged_plan_is_not_used(tmp_path, old, new):
    text = json.dumps(plan_to_json(make_plan(FakeBench())))
    assert old in text
    (tmp_path / "plan.json").write_text(text.replace(old, new, 1))
    assert read_cached(tmp_path / "plan.json", plan_from_json) is None


@pytest.mark.parametrize(("head_start", "own"), [(0, False), (2, True)])
def test_our_own_product_is_chosen_when_it_gains_only_in_the_whole_step(head_start, own):
    bench = FakeBench(grain=None)
    steps_ms = bench.steps_ms
    bench.steps_ms = lambda tokens, candidates: [
        step_ms - head_start * choices["up"].own_product
        for step_ms, choices in zip(steps_ms(tokens, candidates), candidates, strict=True)
    ]
    assert make_plan(bench).routes()[64] == {
        "up": Choice(own_product=own),
        "down": Choice("streams"),
    }


def test_one_projection_keeps_our_own_product_where_another_loses_by_it():
    bench = FakeBench(grain=None)
    bench.time = lambda group, tokens, choice: (
        {"folded": 100, "serial": 120, "streams": 99.5}[choice.strategy] + 2 * choice.own_product
    )
    steps_ms = bench.steps_ms
    bench.steps_ms = lambda tokens, candidates: [
        step_ms - 8 * choices["up"].own_product
        for step_ms, choices in zip(steps_ms(tokens, candidates), candidates, strict=True)
    ]
    bucket = make_plan(bench).buckets[64]
    assert bucket.choices == {"up": Choice(own_product=True), "down": Choice("streams")}
    assert (bucket.step_ms, bucket.folded_ms) == (pytest.approx(193.5), 200)


def with_step_times(times_ms):
    """Three projections whose own product is 5% faster alone, and steps timed by who uses it."""
    bench = FakeBench(grain=None)
    bench.groups = dict.fromkeys("abc", False)
    bench.time = lambda group, tokens, choice: 100 - 5 * choice.own_product
    bench.steps_ms = lambda tokens, candidates: [
        times_ms["".join(group for group, choice in choices.items() if choice.own_product)]
        for choices in candidates
    ]
    bucket = make_plan(bench).buckets[64]
    own = "".join(group for group, choice in bucket.choices.items() if choice.own_product)
    return own, bucket.step_ms


def test_our_own_product_is_added_one_projection_at_a_time_if_all_together_lose():
    times_ms = {"": 100, "a": 98, "b": 97, "c": 99, "ab": 95, "ac": 98, "bc": 101, "abc": 110}
    assert with_step_times(times_ms) == ("ab", pytest.approx(95))


def test_of_two_swaps_that_lose_together_the_better_one_is_made():
    times_ms = {"": 100, "a": 100, "b": 100, "c": 100, "ab": 99, "ac": 92, "bc": 94, "abc": 98}
    assert with_step_times(times_ms) == ("ac", pytest.approx(92))


def test_a_swap_that_gains_within_the_noise_is_not_made():
    times_ms = dict.fromkeys(["a", "b", "c", "ab", "ac", "bc"], 99.8) | {"": 100, "abc": 101}
    assert with_step_times(times_ms) == ("", 100)
