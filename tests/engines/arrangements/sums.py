"""16-bit gradients are added up in fp32 on every engine, over micro-batches and over ranks."""

from functools import partial
from unittest.mock import patch

import pytest
import torch
from common import LONG_RECIPE, Net, check_long_window, counted, long_window_model, window
from jobs import GRID
from ranks import on_all_ranks, scenario
from support import assert_same_bits
from torch import nn
from torch.distributed.fsdp import (
    CPUOffload,
    MixedPrecision,
    MixedPrecisionPolicy,
    ShardingStrategy,
)
from torch.distributed.pipelining import PipelineStage
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from wrappers import MESH, RANK, SIZE, WRAP, fsdp1, fsdp2, weights_of

from stepwell import MasterCopies, Stepper, TrainingError

BF16 = torch.bfloat16
WAYS = WRAP | {
    "bucket_views": partial(DistributedDataParallel, gradient_as_bucket_view=True),
    "no_shard": partial(fsdp1, sharding_strategy=ShardingStrategy.NO_SHARD),
    "mixed_fsdp1": partial(fsdp1, mixed_precision=MixedPrecision(param_dtype=BF16)),
    "mixed_fsdp2": partial(fsdp2, mp_policy=MixedPrecisionPolicy(param_dtype=BF16)),
}


def stepper_on(way, model=long_window_model, wrap=None, **accumulation):
    wrapped = (wrap or WAYS[way])(model(torch.float32 if "mixed" in way else BF16))
    return Stepper(wrapped, LONG_RECIPE | {"accumulation": accumulation})


@scenario("ddp", "fsdp2", "fsdp1")
def the_mean_of_512_micro_batches_is_exact_by_default(way):
    check_long_window(stepper_on(way))


@scenario(*WAYS)
def long_and_short_windows_take_turns(way):
    for sharded in (True, False):
        stepper = stepper_on(way, sharded=sharded)
        for _ in range(2):
            check_long_window(stepper, length=32)
            for batch in stepper.accumulate(torch.ones(2, 64, dtype=BF16)):
                stepper.backward(stepper.model(batch).sum())
            grads = [p.grad for p in stepper.model.parameters() if p.grad is not None]
            assert all(grad.dtype == BF16 for grad in grads) or "mixed" in way
            assert stepper.step().grad_norm == pytest.approx(128**0.5)


@scenario(*WAYS)
def the_sum_over_ranks_is_in_fp32_if_the_recipe_asks(way):
    stepper = stepper_on(way, fp32=True)
    for length in (1, 2):
        check_long_window(stepper, length=length)
    stepper.backward(stepper.model(torch.full((64,), 1 + RANK / 128, dtype=BF16)).sum())
    assert stepper.step().max_grad == 1 + (SIZE - 1) / 256


@scenario()
def fsdp1_offloads_fp32_sums():
    offloading = partial(WRAP["flat"], cpu_offload=CPUOffload(offload_params=True))
    with (  # these two need a GPU
        patch.object(torch.Tensor, "pin_memory", lambda tensor: tensor),
        patch.object(torch.cpu.Stream, "synchronize", create=True),
    ):
        stepper = stepper_on("offloaded", wrap=offloading)
        for _ in range(2):
            check_long_window(stepper, length=32)
            stepper.backward(stepper.model(torch.ones(64, dtype=BF16)).sum())
            assert stepper.step().max_grad == 1


@scenario(ranks=4)
def hybrid_meshes_sum_in_fp32():
    hybrid = {"sharding_strategy": ShardingStrategy.HYBRID_SHARD, "device_mesh": GRID}
    for wrap in (partial(fsdp2, mesh=GRID), partial(fsdp1, **hybrid)):
        check_long_window(stepper_on("hybrid", wrap=wrap), length=32)


@scenario()
def tensor_parallel_gradients_are_summed_in_fp32():
    plan = {"block.0": ColwiseParallel(output_layouts=Replicate())}
    stepper = Stepper(parallelize_module(long_window_model(), MESH, plan), LONG_RECIPE)
    for batch in stepper.accumulate([torch.ones(1, 64, dtype=BF16)] * 512):
        stepper.backward(stepper.model(batch).sum())
    assert stepper.step().max_grad == 1


@scenario("ddp", "static_graph", "fsdp2", "fsdp1", "flat")
def a_whole_model_follows_fp32_through_uneven_windows_that_are_cut_short(way):
    """Also for another library's optimizer without copies, which gets the sum rounded once."""
    wrap = partial(DistributedDataParallel, static_graph=True) if way == "static_graph" else None
    for foreign in (False, True):
        model, twin = (wrap or WAYS[way])(Net(BF16)), Net(BF16).float()
        recipe = {"optimizer": {"name": "torch.optim.SGD", "lr": 0.0, "master_bits": 16}}
        stepper = Stepper(
            model, recipe if foreign else {"optimizer": {"lr": 0, "backend": "reference"}}
        )
        for k, length in enumerate([20, 2, 20]):
            lengths = [length if way != "ddp" or rank else 3 for rank in range(SIZE)]
            windows = [window(k, rank, lengths[rank]) for rank in range(SIZE)]
            for index, batch in enumerate(stepper.accumulate(windows[RANK], weight=counted)):
                if (k, index) == (2, 18):
                    break
                stepper.backward(stepper.model(batch))
            used = [batch for each in windows for batch in each[: 18 if k == 2 else None]]
            twin.zero_grad()
            twin([torch.cat(parts) for parts in zip(*used, strict=True)]).backward()
            expected = nn.utils.get_total_norm([param.grad for param in twin.parameters()])
            assert stepper.step().grad_norm == pytest.approx(expected.item(), rel=0.02)


@scenario("ddp", "fsdp2")
def a_weight_that_is_unfrozen_later_is_summed_in_fp32_too(way):
    for fp32 in (None, True):
        (inner := Net(BF16)).gate.requires_grad_(False)
        stepper = Stepper(WAYS[way](inner), LONG_RECIPE | {"accumulation": {"fp32": fp32}})
        for k, length in enumerate([17, 17, 2]):
            for batch in stepper.accumulate(window(k, RANK, length), weight=counted):
                stepper.backward(stepper.model(batch))
            if k:
                assert inner.gate.weight.grad.dtype == (torch.float32 if fp32 or k == 1 else BF16)
            assert not stepper.step().skipped
            inner.gate.requires_grad_(True)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(4, 2, sparse=True)
        self.branches = nn.ModuleList(nn.Linear(2, 1) for _ in range(3))

    def forward(self, index):
        return self.branches[index](self.table(torch.tensor(RANK))).sum()


@scenario()
def ddp_averages_unused_and_sparse_gradients_and_then_reduces_by_itself_again():
    model = DistributedDataParallel(Branches().bfloat16(), find_unused_parameters=True)
    stepper = Stepper(model, {}, optimizer=MasterCopies(torch.optim.SGD(model.parameters(), 0.1)))
    for index in stepper.accumulate([RANK] * 32):
        stepper.backward(model(index))
    biases = [branch.bias.grad for branch in model.module.branches]
    assert_same_bits(biases, [torch.tensor([0.5])] * 2 + [None])
    stepper.step()
    stepper.backward(model(2))
    stepper.step()
    assert_same_bits(*on_all_ranks(weights_of(model)))


@scenario()
def a_pipeline_stage_under_ddp_is_refused():
    module = DistributedDataParallel(long_window_model(), process_group=GRID.get_group("data"))
    stage = PipelineStage(module, RANK, 2, torch.device("cpu"), group=GRID.get_group("model"))
    with pytest.raises(TrainingError, match="shard the stage with FSDP2"):
        Stepper(stage, {"accumulation": {"fp32": True}})
