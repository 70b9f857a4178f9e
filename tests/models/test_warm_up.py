"""A call with new argument types would stall every stream for seconds, while numba compiles."""

import numba
import pytest

from halolib.batching import jit
from halolib.evaluation.live.lockstep import Lockstep
from halolib.models import build_executor
from halolib.models.parallel.messages import InputBatchReplica, decode, encode_step
from tests.models.drive import random_jobs, recipe_of
from tests.models.parity import save_case
from tests.models.test_draft_steps import assert_lossless, run
from tests.models.test_families import GEMMA4_SMALL, PHI_LONG

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def signatures(monkeypatch):
    """Of the runner's compiled calls. Unlike numba's own list, it has none of an earlier test."""
    seen, call = set(), jit._Compiled.__call__

    def noted(function, *arguments):
        if function.__module__.startswith(("halolib.models.", "halolib.ops.")):
            seen.add((function.__name__, *map(numba.typeof, arguments)))
        return call(function, *arguments)

    monkeypatch.setattr(jit._Compiled, "__call__", noted)
    return seen


@pytest.mark.parametrize("settings", [GEMMA4_SMALL, PHI_LONG], ids=["groups", "longrope"])
def test_the_warm_up_compiles_all_that_steps_with_drafts_call(
    tmp_path, monkeypatch, signatures, settings
):
    recipe = recipe_of(save_case(tmp_path, settings), [None], kv_tokens=256)
    runner, jobs = build_executor(recipe), random_jobs(1, [33, 7, 3])
    warm = set(signatures)
    signatures.clear()

    assert_lossless(runner, jobs, 12, sampled=True, penalty=1.5)
    benchmark = Lockstep(recipe, runner, batch=2, drafts=4)
    benchmark.submit(2, tokens=5, max_tokens=5)
    while benchmark.loop.busy:
        benchmark.step()
    replica, launch = InputBatchReplica(runner.limits), runner.launch

    def as_a_follower(step):
        launch(replica.step(decode(encode_step(step, runner.limits))["values"]))

    monkeypatch.setattr(runner, "launch", as_a_follower)
    run(runner, jobs, 12, [[0] * 12] * len(jobs), forced=True)
    assert signatures == warm
