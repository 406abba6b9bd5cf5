"""torchrun --nproc-per-node 2 examples/ddp.py"""

import torch.distributed as dist
from launch import join
from loop import build_model, train
from torch.nn.parallel import DistributedDataParallel

device = join()
train(DistributedDataParallel(build_model().to(device)), dist.get_rank())
dist.destroy_process_group()
