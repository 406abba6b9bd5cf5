"""torchrun --nproc-per-node 2 examples/fsdp2.py"""

import torch.distributed as dist
from launch import join
from loop import build_model, train
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

device = join()
mesh = init_device_mesh(device.type, (dist.get_world_size(),))
train(fully_shard(build_model(), mesh=mesh), dist.get_rank())
dist.destroy_process_group()
