"""Ranks that share a bucket and no folder. Usage: in_a_bucket.py save|resume|zero URL PORT"""

import os
import sys
import tempfile
import warnings

import stores
import torch
import torch.distributed as dist
from support import assert_same_bits
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import stepwell


def build(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(700, 701), nn.LayerNorm(701), nn.Linear(701, 5), nn.Tanh())
    if dist.is_initialized():
        fully_shard(model)
    return {
        "model": model,
        "stepper": stepwell.Stepper(model, {"optimizer": {"backend": "reference"}}),
    }


def step(stepper):
    stepper.backward(stepper.model(torch.full((2, 700), stepper.step_count + 0.5)).square().sum())
    return stepper.step().step


def whole(state):
    optimizer = state["stepper"].optimizer
    tensors = [
        tensor.detach()
        for param in state["model"].parameters()
        for tensor in (
            param,
            optimizer.state[param]["exp_avg"],
            optimizer.state[param]["exp_avg_sq"],
        )
    ]
    return [each.full_tensor() if isinstance(each, DTensor) else each.clone() for each in tensors]


def save(url, options):
    state = build(0)
    with stepwell.Checkpoints(
        url, state, keep=2, background=True, consolidate=True, **options
    ) as saves:
        for _ in range(3):
            saves.save(step(state["stepper"]))
            torch.save(
                whole(state), f"{HOME}/step{state['stepper'].step_count}.{dist.get_rank()}.pt"
            )
    other = build(1)
    assert stepwell.Checkpoints(url, other, **options).resume() == 3
    step(state["stepper"]), step(other["stepper"])
    assert_same_bits(whole(other), whole(state))


def resume(url, options):
    """Checkpoint 3 has a flipped byte by now, in a block that only one of the ranks reads."""
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        state = build(2)
        assert stepwell.Checkpoints(url, state, **options).resume() == 2
    assert any("does not match its hash; resuming" in str(each.message) for each in seen)
    assert_same_bits(whole(state), torch.load(f"{HOME}/step2.0.pt"))


def zero(url, options):
    import deepspeed

    def run(stage, seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(700, 33), nn.Linear(33, 5))
        config = {"train_micro_batch_size_per_gpu": 2, "zero_optimization": {"stage": stage}}
        config["zero_optimization"]["reduce_bucket_size"] = 1000
        optimizer = torch.optim.AdamW(model.parameters())
        engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
        return engine, stepwell.Checkpoints(f"{url}/{stage}", {"model": engine}, **options)

    def train(engine):
        engine.backward(loss := engine(torch.ones(2, 700)).square().sum())
        engine.step()
        return loss.item()

    for stage in (2, 3):
        first, checkpoints = run(stage, 0)
        train(first)
        with checkpoints:
            checkpoints.save(1)
        second, checkpoints = run(stage, 1)
        assert checkpoints.resume() == 1
        assert [train(second) for _ in range(3)] == [train(first) for _ in range(3)]


if __name__ == "__main__":
    HOME = os.getcwd()  # noqa: PTH109
    dist.init_process_group("gloo")
    os.chdir(own := tempfile.mkdtemp(dir=HOME))
    tempfile.tempdir = own
    globals()[sys.argv[1]](sys.argv[2], {"storage_options": stores.s3_options(int(sys.argv[3]))})
    dist.barrier()
    os._exit(0)  # gloo's threads now and then abort an orderly exit
