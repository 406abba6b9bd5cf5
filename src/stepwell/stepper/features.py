"""A Stepper's optional parts: which of them a recipe turns on, and which cannot go together."""

import torch

from stepwell.engines.base import Engine
from stepwell.engines.updates import parameters_of
from stepwell.errors import TrainingError
from stepwell.optim.copies import MasterCopies
from stepwell.recipe.schema import Recipe
from stepwell.runtime.optimizer import Optimizer
from stepwell.stepper.guards.spikes import SpikeGuard
from stepwell.stepper.loss_scale import LossScale

CANNOT_ACCUMULATE = (
    "gradient_release updates during each backward, so it cannot accumulate; use one micro-batch "
    "a step, or turn gradient_release off"
)


def loss_scale_for(engine: Engine, recipe: Recipe, *, fp16_products: bool) -> LossScale | None:
    if engine.owns_optimizer:
        return None
    params, enabled = parameters_of(engine.optimizer), recipe.loss_scale.enabled
    if enabled is None:
        enabled = fp16_products or any(param.dtype == torch.float16 for param in params)
    if enabled and engine.topology.stages > 1:
        raise TrainingError(
            "a pipeline's schedule runs the backward pass without a loss scale; use bf16 or fp32, "
            "or set loss_scale.enabled to false"
        )
    return LossScale(recipe.loss_scale, params[0].device) if enabled else None


def spike_guard_for(optimizer: torch.optim.Optimizer, recipe: Recipe) -> SpikeGuard | None:
    if (sigmas := recipe.skip.spike_sigmas) is None:
        return None
    return SpikeGuard(sigmas, recipe.skip.spike_window, parameters_of(optimizer)[0].device)


def releases_gradients(engine: Engine, recipe: Recipe, *, scaled: bool) -> bool:
    """Whether backward does the update. If so, nothing may need all the gradients first."""
    if not engine.optimizer.param_groups[0].get("gradient_release"):
        return False
    if engine.name != "local":
        raise TrainingError(
            f"gradient_release would update before {engine.name} has averaged the ranks' "
            "gradients; turn it off"
        )
    if scaled:
        raise TrainingError(
            "gradient_release cannot undo the updates before an overflow, so it cannot go with "
            "loss scaling; use bf16 weights, or set loss_scale.enabled to false"
        )
    if problem := recipe.why_no_release():
        raise TrainingError(problem)
    return True


def accumulate_in_fp32(engine: Engine) -> None:
    """Autograd then widens each 16-bit gradient as it arrives, and adds in fp32."""
    optimizer = engine.optimizer
    narrow = [param for param in engine.model.parameters() if param.element_size() == 2]
    narrow = [
        param for param in narrow if param.requires_grad and param.grad_dtype != torch.float32
    ]
    if narrow and engine.name != "local":
        raise TrainingError(
            f"{engine.name} keeps the gradients, so accumulation.fp32 cannot; turn it off, and use "
            "the engine's own setting, such as FSDP2's reduce_dtype"
        )
    if narrow and not isinstance(optimizer, Optimizer | MasterCopies):
        raise TrainingError(
            f"{type(optimizer).__name__} cannot take fp32 gradients for 16-bit weights; "
            "use stepwell's optimizer, or turn accumulation.fp32 off"
        )
    for param in narrow:
        grad, param.grad = param.grad, None
        param.grad_dtype = torch.float32
        param.grad = None if grad is None else grad.float()
