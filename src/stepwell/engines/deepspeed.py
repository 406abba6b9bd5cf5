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
from stepwell.kernels.decision import Slot
from stepwell.optim.copies import MasterCopies
from stepwell.recipe.schema import Recipe
from stepwell.runtime.arguments import is_elementwise
from stepwell.runtime.grad_stats import Controls, Measurement
from stepwell.runtime.guarded import GuardedOptimizer
from stepwell.runtime.optimizer import Optimizer
from stepwell.runtime.result import StepResult


class DeepSpeed(Engine):
    name = "deepspeed"
    lockstep = True
    owns_optimizer = True
    whole_windows_only = "DeepSpeed keeps the gradients, and cannot rescale them"

    model: Any

    def __init__(self, engine: Any, recipe: Recipe, topology: Topology) -> None:
        super().__init__(engine, topology.including(engine))
        self.ranks, self.data_ranks = self.topology.size, engine.dp_world_size
        self.stage = int(engine.zero_optimization_stage())
        check_recipe(recipe, self.stage)
        check_optimizer(engine.basic_optimizer)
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

    def guard(self, optimizer: torch.optim.Optimizer, master_bits: int) -> GuardedOptimizer:
        return _EngineStep(self, optimizer)

    def widen_gradients(self) -> None:
        if self.model.get_data_types()[1].itemsize == 2:
            raise TrainingError(
                "DeepSpeed was set up to add gradients in 16 bits, which loses the later terms of "
                "a long window; set accumulation.fp32: true before Accelerate prepares the model, "
                "or data_types.grad_accum_dtype: fp32 in DeepSpeed's config. accumulation.fp32: "
                "false accepts the loss"
            )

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

    def before_update(self) -> None:
        if not self._synced:
            raise TrainingError("DeepSpeed has no gradients; call stepper.backward(loss) first")

    def update(self, loss: Tensor | None) -> Tensor:
        """The engine's own step, and what it decided. It tells only the norm."""
        # Only fp16 is scaled, and the optimizer of bf16 with fp32 sums has no loss_scale at all.
        is_scaled = self.model.fp16_enabled()
        scale = float(self.model.optimizer.loss_scale) if is_scaled else 1.0
        self.model.step()
        self._synced = self._holds_gradients = False
        norm = math.inf if self.model.optimizer.overflow else self.model.get_global_grad_norm()
        if loss is not None and self.ranks > 1:
            loss = self.topology.gather(loss.float().reshape(1)).mean()
        numbers = dict.fromkeys(Slot, 0.0) | {
            Slot.NORM: float(norm),
            Slot.PEAK: -1.0,
            Slot.SKIP: float(not math.isfinite(norm)),
            Slot.LOSS: math.nan if loss is None else float(loss),
            Slot.LOSS_SCALE: scale,
        }
        return torch.tensor(list(numbers.values()), dtype=torch.float64, device="cpu")

    def zero_grad(self) -> None:
        if self._holds_gradients:
            raise TrainingError(
                "DeepSpeed cannot drop the gradients that it holds; finish the window and call "
                "step(), or restart from a checkpoint"
            )

    def adopt(self, new: Collection[Tensor], gone: Collection[Tensor]) -> Collection[Tensor]:
        return ()  # ZeRO has partitioned the optimizer for good

    def close(self) -> None:
        self._gate.remove()


class _EngineStep(MasterCopies):
    """The guards around DeepSpeed's step. The engine has fp32 copies of its own."""

    def __init__(self, engine: DeepSpeed, optimizer: torch.optim.Optimizer) -> None:
        super().__init__(optimizer, master_bits=16)
        self._engine = engine

    def update(self, controls: Controls) -> StepResult:
        backs_off = self._engine.model.dynamic_loss_scale()
        return super().update(controls if backs_off else controls._replace(min_loss_scale=math.inf))

    def zero_grad(self, set_to_none: bool = True) -> None:
        """The engine has dropped the gradients in its step."""

    def _update(self, controls: Controls, *, monitored: bool) -> Measurement:
        self._writing.is_set = True
        return Measurement(self._engine.update(controls.loss), None, self._engine.topology)


def check_recipe(recipe: Recipe, stage: int | None = None) -> None:
    if stage == 0:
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
    if isinstance(optimizer, MasterCopies):
        raise TrainingError(
            "DeepSpeed keeps master weights and guards the step by itself; remove MasterCopies, "
            "or the recipe's master_bits"
        )
    if not isinstance(optimizer, Optimizer):
        return
    if not is_elementwise(optimizer.rule):
        raise TrainingError(
            f"{type(optimizer).__name__} needs each parameter's shape, and ZeRO flattens them; "
            "use FSDP2, or AdamW, Adam, Lion or SGD"
        )
    own: tuple[str, ...] = (
        "max_grad_norm",
        "max_grad_value",
        "gradient_release",
        "adaptive_clip",
        "ema_decay",
    )
    own += "spike_sigmas", "monitor_every", "shard_state"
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
