"""A Stepper's forward pass, backward pass and update, captured in a CUDA graph."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from stepwell.engines.base import Engine
from stepwell.engines.updates import parameters_of
from stepwell.errors import TrainingError
from stepwell.recipe.schema import Recipe
from stepwell.runtime.optimizer import Optimizer
from stepwell.runtime.result import Outcome
from stepwell.stepper.accumulation import Accumulation
from stepwell.stepper.update import Updater


@dataclass(frozen=True)
class CapturedStep:
    graph: torch.cuda.CUDAGraph
    outcome: Outcome
    """Each replay rewrites it."""
    tokens: int
    batches: int
    tensors: tuple[object, ...]
    """The optimizer's state and groups when it was captured. Loading a state replaces both."""

    def replay(self, engine: Engine, accumulation: Accumulation, updater: Updater) -> Outcome:
        now = engine.optimizer.state, engine.optimizer.param_groups
        if any(new is not old for new, old in zip(now, self.tensors, strict=True)):
            raise TrainingError("a state was loaded since this step was captured; capture it again")
        if not accumulation.is_empty:
            raise TrainingError(
                "the Stepper holds gradients that a replay would ignore; call step()"
            )
        updater.begin()
        self.graph.replay()
        accumulation.tokens_seen += self.tokens
        accumulation.batches += self.batches
        return self.outcome.snapshot()


def capture(
    work: Callable[[], object],
    engine: Engine,
    recipe: Recipe,
    accumulation: Accumulation,
    updater: Updater,
) -> CapturedStep:
    """Nothing runs while it is captured, so every count is put back as it was."""
    if problem := _why_not(engine, recipe, accumulation):
        raise TrainingError(f"this step cannot be captured: {problem}")
    graph, tokens, batches = torch.cuda.CUDAGraph(), accumulation.tokens_seen, accumulation.batches
    updater.check_whole("capture a step")
    try:
        with torch.cuda.graph(graph):
            work()
            accumulation.finish()
            outcome = updater.update(accumulation.loss)
        added = accumulation.tokens_seen - tokens, accumulation.batches - batches
    finally:
        updater.accept_interrupted_step()
        accumulation.drop()
        accumulation.tokens_seen, accumulation.batches = tokens, batches
    return CapturedStep(
        graph, outcome, *added, (engine.optimizer.state, engine.optimizer.param_groups)
    )


def _why_not(engine: Engine, recipe: Recipe, accumulation: Accumulation) -> str | None:
    optimizer = engine.optimizer
    if not isinstance(optimizer, Optimizer) or not optimizer.param_groups[0]["capturable"]:
        return "use one of stepwell's optimizers, with capturable: true"
    if not all(param.is_cuda for param in parameters_of(optimizer)):
        return "the parameters are not all on a CUDA device; move them, or call step()"
    if engine.ranks > 1:
        return "the ranks agree on each window on the host; call step()"
    if recipe.schedule.weight_decay_shape != "constant":
        return "a graph would keep one weight decay; make it constant, or call step()"
    if recipe.monitor.every == 1:
        return "a monitored step does not use the graph; raise monitor.every, or call step()"
    if not optimizer.state or not accumulation.is_empty:
        return "make at least one whole step first, so that the state and the kernels exist"
    return None
