"""The tuner's synthetic step is as much work as a real one."""

import pytest
import torch

from halolib.models.decoder import run_layers
from halolib.models.loaders.loading import load_model
from halolib.models.running.staging import StageWriter, allocate_stage, first_tokens
from halolib.models.tuning.trial_step import trial_limits, trial_memory, trial_step
from tests import tiny
from tests.models.drive import recipe_of
from tests.models.test_recurrent import TEXT as QWEN3_5

LIMITS = trial_limits(tokens=256, rows=8)


@pytest.mark.parametrize(("tokens", "requests"), [(1, 1), (8, 8), (16, 1), (129, 2), (256, 2)])
def test_every_request_ends_where_the_context_does(tokens, requests):
    step = trial_step(tokens, LIMITS, vocab=50, services=3)
    assert step.counts.sum() == tokens
    assert (step.starts + step.counts).tolist() == [128] * requests


@pytest.fixture
def nans_in_new_memory():
    torch.use_deterministic_algorithms(True, warn_only=True)  # which fills `empty` with NaN
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.save_config(tmp_path_factory.mktemp("trial") / "model", QWEN3_5)  # pages and states


def run_trial(folder, tokens, **recipe):
    model = load_model(recipe_of(folder, [None], device="cpu", **recipe))
    shape, like = model.weights.shape, model.weights.embedding
    memory, stage = trial_memory(shape, model.kv_spec, LIMITS, like), allocate_stage(shape, LIMITS)
    writer = StageWriter(stage, shape, model.spans, like.itemsize)
    extent = writer.write(trial_step(tokens, LIMITS, shape.vocab, services=1))
    batch = first_tokens(stage.batch, tokens, extent.has_tiles)
    run_layers(model.ops, {}, model.weights, memory, batch)
    return memory


def test_no_two_requests_read_the_same_page(folder):
    assert len(run_trial(folder, 4).page_table[:4].unique()) == 4 * 128 // LIMITS.page_tokens


@pytest.mark.parametrize("kv_dtype", [None, "fp8"])
def test_the_context_that_no_step_wrote_holds_no_nan(folder, nans_in_new_memory, kv_dtype):
    memory = run_trial(folder, 4, kv_dtype=kv_dtype)
    assert memory.residual.isfinite().all()
    assert memory.attended.isfinite().all()


@pytest.mark.parametrize("tokens", [4, 129])
def test_a_model_with_a_shorter_context_runs_the_same_trial(folder, tokens):
    short = run_trial(folder, tokens, max_context=64)
    torch.testing.assert_close(short.residual, run_trial(folder, tokens).residual)
