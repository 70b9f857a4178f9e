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
def test_every_request_attends_to_a_whole_context(tokens, requests):
    step = trial_step(tokens, LIMITS, vocab=50, services=3)
    assert step.counts.sum() == tokens
    assert (step.starts + step.counts).tolist() == [128] * requests


@pytest.fixture
def nans_in_new_memory():
    torch.use_deterministic_algorithms(True, warn_only=True)  # which fills `empty` with NaN
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("kv_dtype", [None, "fp8"])
def test_the_context_that_no_step_wrote_holds_no_nan(tmp_path, nans_in_new_memory, kv_dtype):
    folder = tiny.save_config(tmp_path / "model", QWEN3_5)  # it has states as well as pages
    model = load_model(recipe_of(folder, [None], device="cpu", kv_dtype=kv_dtype))
    shape, like = model.weights.shape, model.weights.embedding
    memory, stage = trial_memory(shape, model.kv_spec, LIMITS, like), allocate_stage(shape, LIMITS)
    writer = StageWriter(stage, shape, model.spans, like.itemsize)
    extent = writer.write(trial_step(4, LIMITS, shape.vocab, services=1))
    run_layers(model.ops, {}, model.weights, memory, first_tokens(stage.batch, 4, extent.has_tiles))
    assert memory.residual[:4].isfinite().all()
    assert memory.attended.isfinite().all()
