"""torchrun --nproc-per-node 2 examples/ddp.py"""

import torch.distributed as dist
from loop import build_model, train
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("gloo")
train(DistributedDataParallel(build_model()), dist.get_rank())
dist.destroy_process_group()
