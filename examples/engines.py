"""One small regression on each engine. Only the lines that wrap the model differ.

    torchrun --nproc-per-node 2 examples/engines.py ddp    # or fsdp1, fsdp2, accelerate, zero

For zero without a GPU, set DS_ACCELERATOR=cpu. See docs/engines.md.
"""

import argparse

import torch
import torch.distributed as dist
from common import join
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel

import stepwell

RECIPE = {
    "optimizer": {"name": "adamw", "lr": 3e-2, "state_bits": 8},
    "schedule": {"name": "cosine", "total_steps": 30, "warmup_steps": 3},
    "clip": {"norm": 1.0},
}


def build_model() -> nn.Sequential:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 1))


def micro_batches(step: int, rank: int) -> list[Tensor]:
    """The data follows from the step, so there is no loader to save."""
    generator = torch.Generator().manual_seed(1000 * step + rank)
    return [torch.randn(size, 8, generator=generator) for size in (24, 8)]


def with_torch(model: nn.Module, engine: str) -> stepwell.Stepper:
    device = join()
    if engine == "ddp":
        model = DistributedDataParallel(model.to(device))
    elif engine == "fsdp1":
        model = FullyShardedDataParallel(model, device_id=device)
    else:
        model = fully_shard(model, mesh=init_device_mesh(device.type, (dist.get_world_size(),)))
    return stepwell.Stepper(model, RECIPE)


def with_accelerate(model: nn.Module, engine: str) -> stepwell.Stepper:
    from accelerate import Accelerator, DeepSpeedPlugin, InitProcessGroupKwargs

    has_gpu = torch.cuda.is_available()
    if engine == "zero":
        accelerator = Accelerator(
            deepspeed_plugin=DeepSpeedPlugin(hf_ds_config={"zero_optimization": {"stage": 2}}),
            kwargs_handlers=[InitProcessGroupKwargs(backend="nccl" if has_gpu else "gloo")],
        )
    else:
        accelerator = Accelerator(cpu=not has_gpu)
    return stepwell.Stepper(model, RECIPE, accelerator=accelerator)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=["ddp", "fsdp1", "fsdp2", "accelerate", "zero"])
    engine = parser.parse_args().engine
    build = with_accelerate if engine in ("accelerate", "zero") else with_torch
    stepper = build(build_model(), engine)
    device, rank = next(stepper.model.parameters()).device, stepper.topology.rank

    state = {"model": stepper.model, "stepper": stepper}
    with stepper, stepwell.Checkpoints(f"runs/{engine}", state, every=10, keep=2) as checkpoints:
        checkpoints.resume()
        while not stepper.done:
            for batch in stepper.accumulate(micro_batches(stepper.step_count, rank), weight=len):
                inputs = batch.to(device)
                stepper.backward((stepper.model(inputs) - inputs[:, :1]).square().mean())
            report = stepper.step()
            if checkpoints.save_if_due(report.step) and rank == 0:
                print(f"{stepper.engine}: step {report.step}, loss {report.loss:.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
