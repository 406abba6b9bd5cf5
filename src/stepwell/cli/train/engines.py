"""Joining the other ranks, under `torchrun` or `accelerate launch`, and wrapping the model."""

import os
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from stepwell import Recipe, Stepper, StepwellError
from stepwell.cli.extras import require
from stepwell.cli.train.settings import Engine

STAGES = {Engine.deepspeed: 2, Engine.zero1: 1, Engine.zero2: 2, Engine.zero3: 3}


@dataclass(frozen=True)
class World:
    engine: Engine
    device: torch.device
    rank: int = 0
    size: int = 1

    def stepper(
        self, model: nn.Module, recipe: Recipe, batches_per_epoch: int, *, monitored: bool
    ) -> Stepper:
        accelerator = None
        if self.engine is Engine.ddp:
            # Otherwise DDP regroups its buckets after a start, and so reorders its sums.
            model = DistributedDataParallel(model, find_unused_parameters=self.size > 2)
        elif self.engine is Engine.fsdp2:
            _shard(model, self)
        elif self.engine is not Engine.local:
            accelerator = _accelerator(self, next(model.parameters()).dtype)
        is_zero = accelerator is not None and accelerator.distributed_type == "DEEPSPEED"
        if monitored and not is_zero and recipe.monitor.every is None:
            every = max(10, (recipe.schedule.total_steps or 0) // 200)  # enough for the plot's map
            recipe = recipe.changed(monitor={"every": every})
        return Stepper(model, recipe, accelerator=accelerator, batches_per_epoch=batches_per_epoch)


def join(engine: Engine, device_name: str) -> World:
    device, size = _device(device_name), int(os.environ.get("WORLD_SIZE", "1"))
    if engine is Engine.auto:
        plugins = (os.environ.get(f"ACCELERATE_USE_{name}") for name in ("FSDP", "DEEPSPEED"))
        engine = (
            Engine.accelerate if "true" in plugins else Engine.ddp if size > 1 else Engine.local
        )
    if engine is Engine.local and size > 1:
        raise StepwellError(f"--engine local cannot use this run's {size} ranks; choose another")
    if "RANK" not in os.environ and engine not in (Engine.local, Engine.accelerate):
        raise StepwellError(
            f"--engine {engine} needs a launcher: torchrun --nproc-per-node 2 -m stepwell train"
        )
    if engine is Engine.local or "RANK" not in os.environ:
        return World(engine, device)
    if device.type != "cpu":
        device = torch.device(device.type, int(os.environ.get("LOCAL_RANK", "0")))
        torch.accelerator.set_device_index(device)
    dist.init_process_group(dist.get_default_backend_for_device(device))
    return World(engine, device, dist.get_rank(), size)


def leave() -> None:
    if dist.is_available() and dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()


def _shard(model: nn.Module, world: World) -> None:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(world.device.type, (world.size,))
    stack = max((m for m in model.modules() if isinstance(m, nn.ModuleList)), key=len, default=())
    for module in (*stack, model):
        fully_shard(module, mesh=mesh)


def _accelerator(world: World, dtype: torch.dtype) -> Any:
    require("accelerate", f"--engine {world.engine}")
    from accelerate import Accelerator, DeepSpeedPlugin, InitProcessGroupKwargs

    handlers = [InitProcessGroupKwargs(backend=dist.get_backend())] if dist.is_initialized() else []
    if world.engine is Engine.accelerate:
        on_cpu = world.device.type == "cpu" and os.environ.get("ACCELERATE_USE_DEEPSPEED") != "true"
        return Accelerator(cpu=on_cpu, kwargs_handlers=handlers)
    require("deepspeed", f"--engine {world.engine}")
    config = {"zero_optimization": {"stage": STAGES[world.engine]}}
    return Accelerator(
        mixed_precision={torch.bfloat16: "bf16", torch.float16: "fp16"}.get(dtype, "no"),
        deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=config, zero3_init_flag=False),
        kwargs_handlers=handlers,
    )


def _device(name: str) -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if name == "auto":
        return accelerator or torch.device("cpu")
    present = ["cpu"]
    if accelerator is not None:
        count = torch.accelerator.device_count()
        present += [accelerator.type, *(f"{accelerator.type}:{index}" for index in range(count))]
    if name not in present:
        raise StepwellError(f"--device {name} is not available; choose from {', '.join(present)}")
    return torch.device(name)
