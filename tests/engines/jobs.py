"""One small mixture of experts, trained in each arrangement of ranks. Only a rank imports this."""

from functools import cache

import torch
import torch.distributed as dist
import torch.distributed.nn.functional as collectives
from common import RECIPE, whole
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import ShardingStrategy, fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from wrappers import MESH, RANK, SIZE, fsdp1, weights_of

import stepwell
from stepwell import Checkpoints, Stepper, Topology

ON_TWO = "fsdp1", "flat", "declared_experts", "meshed_experts", "pipeline", "shard_state"
ON_FOUR = "tensor_parallel", "meshed_experts", "declared_experts", "pipeline", "hybrid_flat"
ON_FOUR += ("shard_state",)
GRID = init_device_mesh("cpu", (SIZE // 2, 2), mesh_dim_names=("data", "model"))


class Experts(nn.Module):
    """Every row goes to every expert. With a `group`, each rank has only some of the experts."""

    group = None

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(2, 70, 70) / 10)

    def forward(self, rows):
        weight = self.weight.to_local() if isinstance(self.weight, DTensor) else self.weight
        if self.group is None:
            return (rows @ weight).tanh().sum(0)
        weight = weight * 1
        weight.register_hook(lambda grad: grad / 2)  # it sums two ranks' losses, not their mean
        slots = [rows if rank == self.group.rank() else torch.zeros_like(rows) for rank in range(2)]
        everyones = collectives.all_reduce(torch.cat(slots), group=self.group)
        outputs = collectives.all_reduce((everyones @ weight).tanh().sum(0), group=self.group)
        return outputs.chunk(2)[self.group.rank()]


class Mixture(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.block = nn.Sequential(nn.Linear(5, 64), nn.Tanh(), nn.Linear(64, 70))
        self.experts, self.head = Experts(), nn.Linear(70, 1)

    def forward(self, rows):
        for layer in (self.block, self.experts, self.head):
            rows = rows if layer is None else layer(rows)
        return rows


def rows_of(k, rank):
    return torch.randn(8, 5, generator=torch.Generator().manual_seed(100 * k + rank))


def loss_of(outputs, targets):
    return (outputs - targets).float().square().mean()


@cache
def in_one_process(data_ranks):
    """The norms and losses of ten updates by torch's AdamW, and the weights after them."""
    model, recipe, figures = Mixture(), stepwell.load_recipe(RECIPE), []
    groups = [
        {"params": [p for p in model.parameters() if p.dim() > 1]},
        {"params": [p for p in model.parameters() if p.dim() < 2], "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(groups, weight_decay=0.1, eps=1e-5)
    for k in range(10):
        rows = torch.cat([rows_of(k, rank) for rank in range(data_ranks)])
        (loss := loss_of(model(rows), rows[:, :1])).backward()
        figures.append([nn.utils.clip_grad_norm_(model.parameters(), 0.5).item(), loss.item()])
        for group in optimizer.param_groups:
            group["lr"] = recipe.lr_at(k)
        optimizer.step()
        optimizer.zero_grad()
    return figures, dict(model.named_parameters())


class Job:
    data_rank, data_ranks, schedule, topology = RANK, SIZE, None, None

    def __init__(self, kind, recipe=RECIPE, seed=0, dtype=torch.float32):
        self.inner, self.dtype = Mixture(seed).to(dtype), dtype
        self.trainable = self.model = self.inner
        self.recipe = recipe
        vars(Job)[kind](self, self.inner)
        self.stepper = Stepper(self.trainable, self.recipe, topology=self.topology)

    def shard_state(self, model):
        self.trainable = DistributedDataParallel(model, find_unused_parameters=SIZE > 2)
        self.recipe = stepwell.load_recipe(self.recipe).with_options(shard_state=True)

    def fsdp1(self, model, **options):
        self.trainable = self.model = fsdp1(model, **options)

    def flat(self, model):
        self.fsdp1(model, use_orig_params=False)

    def hybrid_flat(self, model):
        strategy = ShardingStrategy.HYBRID_SHARD
        self.fsdp1(model, use_orig_params=False, sharding_strategy=strategy, device_mesh=GRID)

    def fsdp2(self, model, mesh=MESH):
        fully_shard(model.block, mesh=mesh)
        fully_shard(model, mesh=mesh)

    def tensor_parallel(self, model):
        plan = {"block.0": ColwiseParallel(), "block.2": RowwiseParallel()}
        self.fsdp2(parallelize_module(model, GRID["model"], plan), GRID["data"])
        self.data_rank, self.data_ranks = RANK // 2, SIZE // 2

    def declared_experts(self, model):
        """Plain tensors that DDP ignores. On four ranks, two hold each expert."""
        experts, holders = model.experts, GRID.get_group("data")
        experts.weight = nn.Parameter(experts.weight[RANK % 2, None].clone())
        experts.group = GRID.get_group("model")
        experts.weight.register_hook(lambda grad: _mean(grad, holders))
        model._ddp_params_and_buffers_to_ignore = ["experts.weight"]
        self.trainable = DistributedDataParallel(model, find_unused_parameters=SIZE > 2)
        self.topology = Topology(per_rank={experts: holders} if SIZE > 2 else [experts])

    def meshed_experts(self, model):
        experts = model.experts
        experts.weight = nn.Parameter(distribute_tensor(experts.weight, GRID["model"], [Shard(0)]))
        experts.group = GRID.get_group("model")
        fully_shard(experts, mesh=GRID["data"], shard_placement_fn=lambda param: Shard(1))
        self.fsdp2(model)

    def pipeline(self, model, first=("block",)):
        """On four ranks, FSDP2 shards each stage."""
        for name in first if RANK % 2 else {"block", "experts", "head"}.difference(first):
            setattr(model, name, None)
        if SIZE > 2:
            fully_shard(model, mesh=GRID["data"])
        group = GRID.get_group("model")
        self.trainable = PipelineStage(model, RANK % 2, 2, torch.device("cpu"), group=group)
        self.schedule = Schedule1F1B(self.trainable, n_microbatches=4, loss_fn=loss_of)
        self.data_rank, self.data_ranks = RANK // 2, SIZE // 2

    def late_pipeline(self, model):
        self.pipeline(model, first=("block", "experts"))

    def step(self):
        stepper = self.stepper
        rows = rows_of(stepper.step_count, self.data_rank).to(self.dtype)
        if self.schedule is None:
            for part in stepper.accumulate(rows.chunk(2), weight=len):
                stepper.backward(loss_of(stepper.model(part), part[:, :1]))
            return stepper.step()
        losses = []
        for _ in stepper.accumulate([rows], tokens=len):
            self.schedule.step(*([] if RANK % 2 else [rows]), target=rows[:, :1], losses=losses)
        return stepper.step(losses=losses)

    def to(self, steps):
        while self.stepper.step_count < steps:
            self.step()
        return self

    def checkpoints(self, root, **options):
        return Checkpoints(root, {"model": self.model, "stepper": self.stepper}, **options)

    def state(self):
        """This rank's weights, and whatever its optimizer holds."""
        states = self.stepper.state_dict()["optimizer"]["state"]
        copies = {n: {k: whole(v).clone() for k, v in s.items()} for n, s in states.items() if s}
        return weights_of(self.model), copies


def _mean(grad, group):
    dist.all_reduce(grad := grad / group.size(), group=group)
    return grad
