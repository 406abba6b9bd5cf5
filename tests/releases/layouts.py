"""Runs whose files format 2 laid out in ways of its own.

`python -m releases.layouts OUT` saves them, alone and then under torchrun.
format-2-layouts.zip holds what version 0.1 (bff7548) wrote. Never write it again.
"""

import io
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import stepwell

ARCHIVE = Path(__file__).with_name("format-2-layouts.zip")


class Odd(nn.Module):
    def __init__(self, value):
        super().__init__()
        self.register_buffer("edges", (value * torch.eye(3)).to_sparse_csr())
        self.register_buffer("scale", torch.full((4,), value).to(torch.float8_e4m3fnuz))
        self.register_buffer("table", torch.full((40_000,), value))
        self.extra = {"bytes": io.BytesIO(bytes([int(value)]))}

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state

    def values(self):
        return [self.edges.to_dense(), self.scale, self.table, self.extra["bytes"].getvalue()]


def in_fabric(steps):
    import lightning

    torch.manual_seed(0)
    model = nn.Linear(2, 2)
    fabric = lightning.Fabric(accelerator="cpu", devices=1)
    model, optimizer = fabric.setup(model, torch.optim.Adam(model.parameters()))
    for _ in range(steps):
        model.bias.grad = torch.ones(2)
        optimizer.step()
    return {"model": model, "optimizer": optimizer}


def of_rank(rank, *, sharded, blank=False):
    """The ranks share the weight, and each has its own statistics."""
    model = nn.Sequential(nn.Linear(3, 5, bias=False), nn.BatchNorm1d(5, affine=False))
    model[0].weight.data = torch.arange(15.0).view(5, 3) * (not blank)
    model[1].running_mean.fill_(0 if blank else rank + 1)
    return fully_shard(model) if sharded else model


def main(out):
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
        with stepwell.Checkpoints(
            out / "ranks", {"model": of_rank(dist.get_rank(), sharded=True)}
        ) as saves:
            saves.save(1)
        os._exit(0)
    import stores
    from obstore.store import from_url

    stepwell.Checkpoints(out / "fabric", in_fabric(2)).save(1)
    with stores.moto() as port:
        url, options = stores.new_url(), stores.s3_options(port)
        with stepwell.Checkpoints(url, {"model": Odd(3.0)}, storage_options=options) as saves:
            saves.save(1)
        client = from_url(url, **options, client_options={"allow_http": True})
        for meta in client.list().collect():
            (path := out / "bucket" / meta["path"]).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(client.get(meta["path"]).bytes())


if __name__ == "__main__":
    main(Path(sys.argv[1]))
