"""A small training job, for one device or for ranks on NCCL. As a script it is one rank's."""

import os
import sys

import torch
import torch.distributed as dist
from support import TinyModel, assert_same_bits

import stepwell
from stepwell.distributed.shards import whole


def recipe(**optimizer):
    return {
        "optimizer": {"lr": 1e-2, "state_bits": 8, "master_bits": 24, **optimizer},
        "schedule": {"name": "cosine", "total_steps": 12, "warmup_steps": 2},
        "clip": {"norm": 1.0},
        "skip": {"spike_sigmas": 6},
        "monitor": {"every": 2},
    }


def job(device, root, until, wrap=lambda model: model, **optimizer):
    """One start: build, resume, train with dropout and accumulation, and save in the background."""
    model = wrap(TinyModel(torch.bfloat16, dropout=0.1, width=128).to(device))
    torch.manual_seed(1 + (dist.get_rank() if dist.is_initialized() else 0))
    stepper = stepwell.Stepper(model, recipe(**optimizer))
    state = {"model": model, "stepper": stepper}
    with stepper, stepwell.Checkpoints(root, state, every=2, background=True) as checkpoints:
        for _ in range(checkpoints.resume(), until):
            for batch in stepper.accumulate(torch.randint(16, (2, 12), device=device)):
                stepper.backward(model(batch))
            checkpoints.save_if_due(stepper.step().step)
    return [whole(stepper.optimizer.master(param)).cpu() for param in stepper.optimizer.state]


def assert_resumes(device, root, **options):
    unbroken = job(device, f"{root}/unbroken", 6, **options)
    job(device, f"{root}/broken", 5, **options)
    resumed = job(device, f"{root}/broken", 6, **options)
    assert_same_bits(*(sorted(each, key=lambda t: float(t.sum())) for each in (resumed, unbroken)))
    return unbroken


def assert_shard_state_keeps_the_bits(device, wrap):
    plain = job(device, "replicated", 6, wrap)
    for name, options in ("divided", {}), ("divided-offloaded", {"state_device": "cpu"}):
        divided = assert_resumes(device, name, wrap=wrap, shard_state=True, **options)
        assert_same_bits(divided, plain)
    muon = [job(device, f"muon-{on}", 2, wrap, name="muon", shard_state=on) for on in (True, False)]
    torch.testing.assert_close(*muon, rtol=0, atol=2e-3)


def assert_long_windows_are_exact(device, wrap):
    stepper = stepwell.Stepper(wrap(torch.nn.Linear(8, 8).to(device, torch.bfloat16)), {})
    for batch in stepper.accumulate(torch.ones(512, 8, dtype=torch.bfloat16, device=device)):
        stepper.backward(stepper.model(batch).sum())
    assert stepper.step().max_grad == 1


def main(kind):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.nn.parallel import DistributedDataParallel

    if kind == "cuda":  # counted from the last card, so that a rank's device is not its number
        torch.cuda.set_device(torch.cuda.device_count() - 1 - int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if kind == "cuda" else "gloo")
    mesh, device = (
        init_device_mesh(kind, (dist.get_world_size(),)),
        torch.empty(0, device=kind).device,
    )
    wrappers = {
        "ddp": lambda model: DistributedDataParallel(model, find_unused_parameters=True),
        "fsdp2": lambda model: fully_shard(model, mesh=mesh),
    }
    for name, wrap in wrappers.items():
        plain = assert_resumes(device, name, wrap=wrap)
        offloaded = assert_resumes(device, f"{name}-offloaded", wrap=wrap, state_device="cpu")
        assert_same_bits(offloaded, plain)
    assert_shard_state_keeps_the_bits(device, wrappers["ddp"])
    for wrap in wrappers.values():
        assert_long_windows_are_exact(device, wrap)
    dist.barrier()
    print("passed", flush=True)
    os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1])
