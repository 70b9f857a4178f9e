"""Create and warm up the model runner for a loaded model."""

import numpy as np

from halolib.batching import Limits
from halolib.executor.interface import Drafts, InputBatch, Step
from halolib.executor.paging import table_width
from halolib.models.model import Model
from halolib.models.running.memory import choose_limits
from halolib.models.running.model_runner import ModelRunner
from halolib.partition.tuning_plan import Routes
from halolib.recipe import RandomModel, Recipe


def limits_for(recipe: Recipe, model: Model, sharers: int = 1) -> Limits:
    """Choose the limits. Call after tuning, which needs memory that the KV pool then takes."""
    return choose_limits(model, model.weights.context, recipe.kv_tokens, sharers)


def start_runner(recipe: Recipe, model: Model, routes: Routes, limits: Limits) -> ModelRunner:
    strategy = _strategy_in_use(recipe.lora_strategy, model, routes)
    runner = ModelRunner(model, limits, routes, strategy, speculation=_may_draft(recipe))
    _warm_up(runner)
    return runner


def _may_draft(recipe: Recipe) -> bool:
    """Random weights repeat themselves, so they get drafts only to imitate an acceptance."""
    imitates = any(service.acceptance is not None for service in recipe.services)
    return recipe.speculation and (imitates or not isinstance(recipe.model, RandomModel))


def _strategy_in_use(forced: str | None, model: Model, routes: Routes) -> str:
    """The strategy that really runs, since not every device has streams or green contexts."""
    if not (model.spans.any() or model.spare):
        return "no"
    if not model.weights.embedding.is_cuda:
        return "folded" if forced in (None, "folded") else "serial"
    splits = any(choice.split for choices in routes.values() for choice in choices.values())
    return "tuned" if forced is None or (forced == "partition" and not splits) else forced


def _warm_up(runner: ModelRunner) -> None:
    """Run one step on a page that is still unused, to load the host code and the shift kernel."""
    zero, one = np.zeros(1, np.int32), np.ones(1, np.float32)
    pages = np.zeros((1, table_width(runner.limits)), np.int32)
    input_batch = InputBatch(
        token_ids=np.zeros((1, 2), np.int32), page_table=pages, service=zero,
        temperature=one, top_k=zero, top_p=one, seed=np.zeros(1, np.uint64),
    )  # fmt: skip
    step = Step(zero, zero, zero + 1, np.ones(1, np.bool_), input_batch, adopted=zero)
    if runner.max_drafts:  # No sample matches a draft in flight that was never launched.
        step = step._replace(drafts=Drafts(zero + 1, zero, in_flight=zero + 1))
    runner.launch(step)
    runner.collect()
