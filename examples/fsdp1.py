"""torchrun --nproc-per-node 2 examples/fsdp1.py"""

import torch.distributed as dist
from launch import join
from loop import build_model, train
from torch.distributed.fsdp import FullyShardedDataParallel

device = join()
train(FullyShardedDataParallel(build_model(), device_id=device), dist.get_rank())
dist.destroy_process_group()
