"""DeepSpeed's ZeRO stages. The engine scales, clips and skips; the optimizer sees flat shards."""

import math
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from stepwell.distributed.topology import Topology
from stepwell.engines.base import Engine
from stepwell.engines.forward_gate import ForwardGate
from stepwell.errors import TrainingError
from stepwell.recipe.schema import Recipe
from stepwell.runtime.grad_stats import Controls
from stepwell.runtime.optimizer import Optimizer
from stepwell.runtime.result import Outcome


class DeepSpeed(Engine):
    name = "deepspeed"
    lockstep = True
    owns_optimizer = True
    whole_windows_only = "DeepSpeed keeps the gradients, and cannot rescale them"

    model: Any

    def __init__(self, engine: Any, recipe: Recipe, topology: Topology) -> None:
        self.model, self.optimizer = engine, engine.basic_optimizer
        self.topology = topology.including(engine)
        self.ranks = self.topology.size
        self.copies = self.ranks // engine.dp_world_size
        self.stage = int(engine.zero_optimization_stage())
        check_recipe(recipe, self.stage)
        check_optimizer(self.optimizer)
        if (limit := engine.gradient_clipping()) != (recipe.clip.norm or 0):
            raise TrainingError(clip_conflict(limit, recipe))
        if engine.lr_scheduler is not None:
            raise TrainingError(
                "the DeepSpeed engine has a scheduler, but the Stepper sets every rate; "
                "read that block with load_recipe, and leave it out of the engine's config"
            )
        if self.stage < 3:  # by default it would apply non-finite gradients of other dtypes
            engine.optimizer.check_grad_overflow = True
        self._synced = self._holds_gradients = False
        self._gate = ForwardGate([engine.module])
        self.set_sync(True)

    def begin_window(self, before_forward: Callable[[], None]) -> None:
        self._gate.callback = before_forward

    def set_sync(self, sync: bool) -> None:
        self.model.set_gradient_accumulation_boundary(sync)

    def end_window(self) -> None:
        self._gate.callback = None
        self.set_sync(True)

    def backward(self, loss: Tensor) -> None:
        if self._synced:
            raise TrainingError(
                "DeepSpeed has reduced this step's gradients already; to add up several backward "
                "passes, use accumulate() with one in each micro-batch"
            )
        self._synced = self.model.is_gradient_accumulation_boundary()
        self._holds_gradients = True
        self.model.backward(loss, scale_wrt_gas=False)
        if not self._synced:
            self.model.step()  # between boundaries this only counts the micro-batch

    def update(self, controls: Controls) -> Outcome:
        if not self._synced:
            raise TrainingError("DeepSpeed has no gradients; call stepper.backward(loss) first")
        # Only fp16 is scaled, and the optimizer of bf16 with fp32 sums has no loss_scale at all.
        is_scaled = self.model.fp16_enabled()
        scale = float(self.model.optimizer.loss_scale) if is_scaled else 1.0
        self.model.step()
        self._synced = self._holds_gradients = False
        norm = math.inf if self.model.optimizer.overflow else self.model.get_global_grad_norm()
        loss = controls.loss
        if loss is not None and self.ranks > 1:
            loss = self.topology.gather(loss.float().reshape(1)).mean()
        return Outcome.from_engine(float(norm), scale, loss)

    def zero_grad(self) -> None:
        if self._holds_gradients:
            raise TrainingError(
                "DeepSpeed cannot drop the gradients that it holds; finish the window and call "
                "step(), or restart from a checkpoint"
            )

    def adopt(self, new: Collection[Tensor], gone: Collection[Tensor]) -> dict[Tensor, str]:
        reason = "ZeRO has partitioned the optimizer for good; start a new run from these weights"
        return dict.fromkeys(new, reason)

    def close(self) -> None:
        self._gate.remove()

    def backs_off_from(self, scale: float) -> bool:
        return bool(self.model.dynamic_loss_scale() and self.model.fp16_enabled() and scale > 1)


def check_recipe(recipe: Recipe, stage: int) -> None:
    if not stage:
        raise TrainingError("DeepSpeed without ZeRO is not supported; use stage 1, or DDP")
    wanted = {
        "clip.value": recipe.clip.value,
        "skip.spike_sigmas": recipe.skip.spike_sigmas,
        "monitor.every": recipe.monitor.every,
    }
    if asked := [key for key, value in wanted.items() if value]:
        raise TrainingError(
            f"DeepSpeed runs the update by itself, and has no {asked[0]}; remove it, or use FSDP2"
        )


def check_optimizer(optimizer: torch.optim.Optimizer) -> None:
    if not isinstance(optimizer, Optimizer):
        return
    if not optimizer._IS_ELEMENTWISE:
        raise TrainingError(
            f"{type(optimizer).__name__} needs each parameter's shape, and ZeRO flattens them; "
            "use FSDP2, or AdamW, Adam, Lion or SGD"
        )
    own = "max_grad_norm", "max_grad_value", "gradient_release", "adaptive_clip", "ema_decay"
    if asked := [key for group in optimizer.param_groups for key in own if group[key]]:
        raise TrainingError(
            f"under ZeRO the optimizer sees one shard at a time, so it cannot have {asked[0]}; "
            "remove it, and clip through the recipe or use FSDP2"
        )


def clip_conflict(limit: float, recipe: Recipe) -> str:
    return (
        f"DeepSpeed's gradient_clipping is {limit}, but the recipe's clip.norm is "
        f'{recipe.clip.norm}; make them agree, or write "auto"'
    )
