"""Gradients that backward frees or widens, and the engines and recipes that rule those out."""

import torch

from stepwell.engines.base import Engine
from stepwell.errors import TrainingError
from stepwell.optim.copies import MasterCopies
from stepwell.recipe.schema import Recipe
from stepwell.runtime.guarded import GuardedOptimizer

CANNOT_ACCUMULATE = (
    "gradient_release updates during each backward, so it cannot accumulate; use one micro-batch "
    "a step, or turn gradient_release off"
)


def check_release(engine: Engine, recipe: Recipe) -> None:
    """When backward makes the update, nothing may need all the gradients first."""
    if engine.name != "local":
        raise TrainingError(
            f"gradient_release would update before {engine.name} has averaged the ranks' "
            "gradients; turn it off"
        )
    if problem := recipe.why_no_release():
        raise TrainingError(problem)


def accumulate_in_fp32(engine: Engine, optimizer: GuardedOptimizer) -> None:
    """Autograd then widens each 16-bit gradient as it arrives, and adds in fp32."""
    narrow = [param for param in engine.model.parameters() if param.element_size() == 2]
    narrow = [
        param for param in narrow if param.requires_grad and param.grad_dtype != torch.float32
    ]
    if narrow and engine.name != "local":
        raise TrainingError(
            f"{engine.name} keeps the gradients, so accumulation.fp32 cannot; turn it off, and use "
            "the engine's own setting, such as FSDP2's reduce_dtype"
        )
    if narrow and isinstance(optimizer, MasterCopies) and optimizer.master_bits == 16:
        raise TrainingError(
            f"{type(optimizer.inner).__name__} cannot take fp32 gradients for 16-bit weights; "
            "give it master copies, or turn accumulation.fp32 off"
        )
    for param in narrow:
        grad, param.grad = param.grad, None
        param.grad_dtype = torch.float32
        param.grad = None if grad is None else grad.float()
