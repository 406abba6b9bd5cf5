"""Two ranks, each a ZeRO-3 run of its own, start from the same saved weights."""

import os
import sys

import deepspeed
import deepspeed.comm.torch
import torch
import torch.distributed as dist
from deepspeed.utils import safe_get_full_fp32_param
from torch import nn

import stepwell

# gloo serves, and needs no compiler.
sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
deepspeed.init_distributed("gloo")
own = [dist.new_group([rank]) for rank in range(2)][dist.get_rank()]


class Groups:
    """What DeepSpeed asks of a model-parallel framework."""

    get_data_parallel_group = get_model_parallel_group = staticmethod(lambda: own)
    get_data_parallel_world_size = get_model_parallel_world_size = staticmethod(lambda: 1)
    get_data_parallel_rank = get_model_parallel_rank = staticmethod(lambda: 0)


model = nn.Linear(3, 5)
config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}}
config["zero_optimization"]["reduce_bucket_size"] = 1000
optimizer = torch.optim.AdamW(model.parameters())
engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config, mpu=Groups)[0]
run = stepwell.Checkpoints(
    f"run{dist.get_rank()}", {"model": engine}, topology=stepwell.Topology(own)
)
run.resume("weights.pt", weights_only=True)
assert safe_get_full_fp32_param(model.weight).equal(torch.load("weights.pt")["weight"])
dist.barrier()
os._exit(0)  # gloo's threads now and then abort an orderly exit
