"""A Stepper's forward pass, backward pass and update, captured in a CUDA graph."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from stepwell.compat.autograd import following_the_capture
from stepwell.engines.base import Engine
from stepwell.errors import TrainingError
from stepwell.recipe.schema import Recipe
from stepwell.runtime.grad_stats import Controls
from stepwell.runtime.groups import parameters_of
from stepwell.runtime.optimizer import Optimizer
from stepwell.runtime.result import StepResult
from stepwell.stepper.accumulation import Accumulation


@dataclass(frozen=True)
class CapturedStep:
    graph: torch.cuda.CUDAGraph
    result: StepResult
    """Each replay rewrites it."""
    optimizer: Optimizer
    accumulation: Accumulation
    tokens: int
    batches: int
    tensors: tuple[object, ...]
    """The optimizer's state and groups when it was captured. Loading a state replaces both."""

    def replay(self, controls: Controls) -> None:
        now, accumulation = (self.optimizer.state, self.optimizer.param_groups), self.accumulation
        if any(new is not old for new, old in zip(now, self.tensors, strict=True)):
            raise TrainingError("a state was loaded since this step was captured; capture it again")
        if not accumulation.is_empty:
            raise TrainingError(
                "the Stepper holds gradients that a replay would ignore; call step()"
            )
        accumulation.tokens_seen += self.tokens
        accumulation.batches += self.batches
        self.optimizer.replay(self.graph, self.result, controls)


def capture(
    work: Callable[[], object],
    step: Callable[[], StepResult],
    engine: Engine,
    optimizer: torch.optim.Optimizer,
    recipe: Recipe,
    accumulation: Accumulation,
) -> CapturedStep:
    """`step` calls `work` and updates. Capturing makes no step, so every count is put back."""
    if problem := _why_not(engine, optimizer, recipe, accumulation):
        raise TrainingError(f"this step cannot be captured: {problem}")
    assert isinstance(optimizer, Optimizer)
    graph, tokens, batches = torch.cuda.CUDAGraph(), accumulation.tokens_seen, accumulation.batches
    # torch's own stream for captures is on whichever device was current at the first of them.
    device = parameters_of(optimizer)[0].device
    stream = torch.cuda.Stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    try:
        with torch.cuda.stream(stream), following_the_capture():
            if not optimizer.guard_options.gradient_release:  # under which `work` would update
                _warm_up(work, engine.model, device)
                accumulation.drop()
                accumulation.tokens_seen, accumulation.batches = tokens, batches
            # Other threads go on meanwhile, such as a loader's that pins memory.
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                result = step()
        added = accumulation.tokens_seen - tokens, accumulation.batches - batches
    finally:
        torch.cuda.current_stream(device).wait_stream(stream)
        optimizer.accept_interrupted_step()
        accumulation.drop()
        accumulation.tokens_seen, accumulation.batches = tokens, batches
    tensors = optimizer.state, optimizer.param_groups
    return CapturedStep(graph, result, optimizer, accumulation, *added, tensors)


def _warm_up(work: Callable[[], object], model: torch.nn.Module, device: torch.device) -> None:
    """Libraries prepare for each stream at its first use, which a capture may forbid."""
    kept = [(buffer, buffer.clone()) for buffer in model.buffers()]
    try:
        with torch.random.fork_rng([device], device_type=device.type):
            work()
    finally:
        for buffer, values in kept:
            buffer.detach().copy_(values)


def _why_not(
    engine: Engine, optimizer: torch.optim.Optimizer, recipe: Recipe, accumulation: Accumulation
) -> str | None:
    if not isinstance(optimizer, Optimizer) or not optimizer.param_groups[0]["capturable"]:
        return "use one of stepwell's optimizers, with capturable: true"
    if [device.type for device in {param.device for param in parameters_of(optimizer)}] != ["cuda"]:
        return "the parameters are not all on one CUDA device; move them, or call step()"
    if engine.ranks > 1:
        return "the ranks agree on each window on the host; call step()"
    if recipe.schedule.weight_decay_shape != "constant":
        return "a graph would keep one weight decay; make it constant, or call step()"
    if optimizer.guard_options.monitor_every == 1:
        return "a monitored step does not use the graph; raise monitor.every, or call step()"
    if not optimizer.state or not accumulation.is_empty:
        return "make at least one whole step first, so that the state and the kernels exist"
    return None
