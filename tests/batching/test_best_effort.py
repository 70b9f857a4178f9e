"""Best-effort requests, and services that come and go, beside `guard`'s promises."""

from collections import defaultdict

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from halolib.batching import CostModel, Plan
from halolib.engine.core.loop import Loop
from halolib.engine.core.messages import Ending
from halolib.engine.core.virtual import VirtualExecutor
from halolib.slack import SLO, Pacing
from tests.engine.fakes import limits, request
from tests.engine.test_loop_policies import Scripted

COST = CostModel(floor_ms=5.0, fixed_ms=5.0, token_ms=1.0, context_ms=0.02, pair_ms=0.001)
STRICT, RELAXED = SLO(1000, 50), SLO(2000, 200)
BARE = Pacing(margin_ms=0, playout_ms=0, hold_ms=0, bank_ms=100)


class Server:
    def __init__(self, slos, policy="guard", *, overlaps=True, cost=COST, true_cost=COST, **sizes):
        sizes = {"rows": 64, "context": 256, "kv_pages": 2000, "step_rows": 64} | sizes
        self.device = VirtualExecutor(
            limits(**sizes), true_cost, overlaps=overlaps, noise=lambda ms: 1.09 * ms
        )
        self.slos, self.service_of, self.endings = list(slos), {}, {}
        self.release_ms = defaultdict(list)
        self.loop = Loop(
            slos=slos,
            policy=policy,
            pacing=BARE,
            executor=self.device,
            clock=self.device.clock,
            cost=cost,
            reserve=["full"] * len(slos),
            fingerprints=[b""] * len(slos),
        )

    def load(self, slo):
        self._become([*self.slos, slo])

    def unload(self, service):
        self._become([None if i == service else slo for i, slo in enumerate(self.slos)])

    def _become(self, slos):
        self.slos = slos
        self.loop.reconfigure(slos, ["full"] * len(slos), [b""] * len(slos))

    def submit(self, service, prompt_tokens, max_tokens, token=None):
        id = len(self.service_of)
        self.service_of[id], prompt = service, [id if token is None else token] * prompt_tokens
        fields = {"service": service, "arrival_ms": self.device.now_ms, "max_tokens": max_tokens}
        self.loop.submit(request(id, prompt, **fields))
        return id

    def run(self, turns=100_000):
        while self.loop.busy and (turns := turns - 1) >= 0:
            output = self.loop.step()
            for id, at_ms in zip(output.request_ids.tolist(), output.release_ms, strict=True):
                self.release_ms[id].append(at_ms)
            self.endings |= dict(output.endings)

    def late(self):
        promised = {id: slo for id, s in self.service_of.items() if (slo := self.slos[s])}
        gaps_ms = {id: np.diff(self.release_ms[id]).max(initial=0) for id in promised}
        return [id for id, slo in promised.items() if gaps_ms[id] > slo.tbt_ms + 1e-6]


arrivals = st.tuples(
    st.integers(0, 9), st.integers(1, 100), st.integers(1, 40), st.sampled_from([None, 999])
)
new_slos = st.sampled_from([None, SLO(1000, 20), SLO(1000, 35), STRICT])
script = st.lists(
    st.tuples(arrivals | arrivals | arrivals | new_slos, st.integers(0, 6)), min_size=8
)


@settings(max_examples=150)
@given(script, st.booleans(), st.sampled_from([36, 60, 2000]))
def test_no_promised_token_is_late_whatever_is_loaded_cached_or_best_effort(
    script, overlaps, pages
):
    server = Server([RELAXED, None, SLO(2000, 100)], overlaps=overlaps, kv_pages=pages)
    for event, turns in script:
        if isinstance(event, tuple):
            server.submit(event[0] % len(server.slos), *event[1:])
        else:
            server.load(event)
        server.run(turns)
    server.run()
    assert server.endings.keys() == server.service_of.keys()
    assert server.loop.free_pages == pages
    assert server.late() == []


def test_a_stricter_service_that_is_loaded_into_a_full_server_gets_its_promise():
    server = Server([RELAXED])
    for _ in range(60):
        server.submit(0, 4, 30)
    server.run(8)
    server.load(SLO(60_000, 15))
    newcomer = server.submit(1, 4, 30)
    server.run()
    assert len(server.release_ms[newcomer]) == 30
    assert server.late() == []


@pytest.mark.parametrize("turns", range(4, 10))
def test_unloading_the_strictest_service_does_not_stretch_a_step_past_a_deadline(turns):
    server = Server([RELAXED, STRICT], step_tokens=256)
    strict = server.submit(1, 4, 200)  # while it runs, steps are short and the others take turns
    for prompt_tokens in [4] * 8 + [230] * 12:
        server.submit(0, prompt_tokens, 20)
    server.run(turns)
    server.loop.cancel(strict)
    server.unload(1)
    server.run()
    assert server.late() == []


@pytest.mark.parametrize("policy", ["guard", "halo", "fcfs", "vtc", "vtc-r", "qoserve"])
def test_a_promised_request_takes_the_pages_and_the_time_of_best_effort_ones(policy):
    server = Server([STRICT, None], policy, kv_pages=64, step_tokens=32)
    batch = [server.submit(1, 40, 80) for _ in range(12)]
    server.run(30)
    assert server.loop.free_pages < 25
    asked_ms, urgent = server.device.now_ms, server.submit(0, 100, 20)
    server.run()
    assert server.release_ms[urgent][0] - asked_ms < 300
    assert server.late() == []
    assert all(len(server.release_ms[id]) == 80 for id in batch)


def test_best_effort_work_goes_on_beside_a_promised_stream():
    server = Server([STRICT, None])
    stream, batch = server.submit(0, 4, 200), server.submit(1, 100, 20)
    server.run(100)
    assert batch in server.endings
    assert stream not in server.endings


def test_an_idle_service_whose_tbt_cannot_be_kept_does_not_slow_best_effort_work():
    def ended_ms(slos):
        server = Server([None, *slos])
        server.submit(0, 200, 1)
        server.run()
        return server.device.now_ms

    assert ended_ms([RELAXED, SLO(1000, 2)]) == ended_ms([RELAXED])


def test_a_long_best_effort_prompt_is_read_in_whole_waves_when_a_wave_outlasts_the_period():
    cost = COST._replace(token_ms=0.01, pair_ms=0.01, tile_tokens=4, wave_tokens=64)
    server = Server([STRICT, None], cost=cost)
    batch = server.submit(1, 250, 1)
    server.run(20)
    assert server.endings == {batch: Ending.LENGTH}


def test_such_a_prompt_is_read_beside_a_stream_from_the_slack_that_it_saves():
    cost = COST._replace(token_ms=0.01, context_ms=0, pair_ms=0.003, wave_tokens=64)
    server = Server([STRICT, None], cost=cost, true_cost=cost)
    server.submit(0, 1, 200)
    batch = server.submit(1, 250, 1)
    server.run(40)
    assert server.endings == {batch: Ending.LENGTH}
    assert not server.late()


def test_best_effort_work_waits_while_a_promised_prompt_does():
    server = Server([STRICT, None], step_tokens=16)
    batch, prompt = server.submit(1, 1, 1), server.submit(0, 160, 1)
    server.run()
    assert list(server.endings) == [prompt, batch]


def test_best_effort_requests_leave_rows_for_the_promised():
    server = Server([STRICT, None], rows=8)
    ids = [server.submit(1, 4, 4) for _ in range(8)] + [server.submit(0, 4, 4)]
    server.run()
    served = [id for id in ids if server.endings[id] is Ending.LENGTH]
    assert served == [0, 1, 8]


@pytest.mark.parametrize(("policy", "cost"), [("guard", COST.scaled(500)), ("fcfs", None)])
def test_best_effort_requests_end_on_a_slow_device_or_with_no_cost_model(policy, cost):
    server = Server([None], policy, cost=cost)
    server.submit(0, 30, 3)
    server.run()
    assert server.endings == {0: Ending.LENGTH}


@pytest.mark.parametrize("ousting", ["evict", "refuse"])
def test_pages_that_pass_from_an_ousted_request_to_a_new_one_are_not_free(ousting):
    plans = [Plan([1], [8]), Plan([2], [5], **{ousting: [1]})]
    server = Server([STRICT, None], Scripted(plans), overlaps=False, kv_pages=5, context=16)
    server.submit(1, 7, 9)
    server.run(1)
    server.submit(0, 13, 1, token=9)
    heir = server.submit(0, 13, 1, token=9)
    server.run(2)
    assert server.endings[heir] is Ending.LENGTH
