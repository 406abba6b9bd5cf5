"""The ways to spread `common.Net` over ranks. Only a rank imports this file."""

import re

import torch
import torch.distributed as dist
from common import whole
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

RANK, SIZE = dist.get_rank(), dist.get_world_size()
MESH = init_device_mesh("cpu", (SIZE,))


def fsdp2(model, mesh=MESH, **options):
    fully_shard(model.block, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def fsdp1(model, use_orig_params=True, **options):
    return FullyShardedDataParallel(
        model,
        auto_wrap_policy=ModuleWrapPolicy({torch.nn.Sequential}),
        device_id=torch.device("cpu"),
        use_orig_params=use_orig_params,
        **options,
    )


def tensor_parallel(model, mesh=MESH):
    plan = {"block.0": ColwiseParallel(), "block.2": RowwiseParallel()}
    return parallelize_module(model, mesh, plan)


def weights_of(model):
    """Copies of the whole parameters, under the model's own names, as torch itself gathers them."""
    with FullyShardedDataParallel.summon_full_params(model):
        for each in model.modules():
            if isinstance(each, FSDPModule):
                each.reshard()
        return {
            re.sub(r"(_fsdp_wrapped_)?module\.", "", name): whole(param).clone()
            for name, param in model.named_parameters()
        }


WRAP = {
    "ddp": DistributedDataParallel,
    "fsdp2": fsdp2,
    "fsdp1": fsdp1,
    "flat": lambda model, **options: fsdp1(model, use_orig_params=False, **options),
}
