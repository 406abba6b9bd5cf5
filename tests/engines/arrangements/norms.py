"""The global norm of the bare optimizers, and what `Topology` infers."""

import copy
import pickle
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from common import Net, window
from ranks import on_all_ranks, scenario
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy
from wrappers import RANK, SIZE, WRAP, fsdp1, fsdp2, tensor_parallel

import stepwell
from stepwell import Topology, TrainingError
from stepwell.distributed.checksums import fingerprints


def with_gradient(*values):
    param = nn.Parameter(torch.zeros(len(values)))
    param.grad = torch.tensor(values, dtype=torch.float32)
    return param


def clips_as_one_process(wrap, data_ranks, early=False):
    alone, model = Net(), Net()
    options = {"lr": 1e-2, "eps": 1e-5}
    ours = stepwell.AdamW(model.parameters(), max_grad_norm=0.1, **options) if early else None
    model = wrap(model)
    ours = ours or stepwell.AdamW(model.parameters(), max_grad_norm=0.1, **options)
    theirs = torch.optim.AdamW(alone.parameters(), **options)
    for k in range(10):
        batches = {rank: (window(k, rank)[0][0], torch.ones(50)) for rank in data_ranks}
        model(batches[RANK]).backward()
        (sum(map(alone, batches.values())) / len(batches)).backward()
        norm = torch.nn.utils.clip_grad_norm_(alone.parameters(), 0.1).item()
        assert stepwell.gradient_norm(model.parameters()) == pytest.approx(norm, rel=2e-4)
        for optimizer in (ours, theirs):
            optimizer.step()
            optimizer.zero_grad()
        assert ours.last_step.grad_norm == pytest.approx(norm, rel=2e-4)
    with FullyShardedDataParallel.summon_full_params(model):
        if isinstance(model, FullyShardedDataParallel):
            actual, expected = dict(model.named_parameters()), dict(alone.named_parameters())
            torch.testing.assert_close(actual, expected, rtol=0, atol=3e-5)


@scenario(("flat", False), ("fsdp1", False), ("fsdp1", True))
def fsdp1_clips_by_the_global_norm(engine, built_before_wrapping):
    clips_as_one_process(WRAP[engine], range(SIZE), built_before_wrapping)


@scenario()
def fsdp1_without_sharding_counts_each_gradient_once():
    strategy = ShardingStrategy.NO_SHARD
    clips_as_one_process(lambda model: fsdp1(model, sharding_strategy=strategy), range(SIZE))


@scenario(ranks=4)
def hybrid_fsdp1_counts_each_shard_once():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    options = {"sharding_strategy": ShardingStrategy.HYBRID_SHARD, "device_mesh": mesh}
    clips_as_one_process(lambda model: fsdp1(model, **options), range(SIZE))


@scenario("fsdp1", "fsdp2", ranks=4)
def runs_on_sub_groups_have_their_own_norms(engine):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("run", "data"))["data"]
    options = {"mesh": mesh} if engine == "fsdp2" else {"process_group": mesh.get_group()}
    clips_as_one_process(lambda model: WRAP[engine](model, **options), mesh.mesh.tolist())


@scenario()
def a_rank_with_no_piece_of_any_gradient_still_takes_part():
    model = Net().requires_grad_(False)
    model.gate.bias.requires_grad_(True)
    model = fsdp1(model)
    optimizer = stepwell.SGD(model.parameters(), lr=0.1, max_grad_norm=1)
    model((torch.arange(7), torch.ones(7))).backward()
    assert on_all_ranks(model.gate.bias.grad is None).count(True) == 1
    optimizer.step()
    first, second = on_all_ranks(optimizer.last_step.grad_norm)
    assert first == second > 0


@scenario("flat", "fsdp1")
def rules_that_need_shapes_are_refused_under_fsdp1(engine):
    model = WRAP[engine](Net())
    model(window(0, 0)[0]).backward()
    for rule in (stepwell.Muon, stepwell.CAME, stepwell.Apollo, stepwell.StableAdamW):
        with pytest.raises(stepwell.OptimizerError, match=r"needs each parameter's shape.*FSDP2"):
            rule(model.parameters(), lr=0.1).step()


@scenario()
def declared_tensors_count_on_every_rank_even_in_a_copied_optimizer():
    params = [with_gradient(12.0), with_gradient(3.0 + RANK)]
    topology = Topology(per_rank=params[1])
    assert [topology.kind(param) for param in params] == ["replica", "per_rank"]
    assert stepwell.gradient_norm(params, topology=topology) == 13
    optimizer = stepwell.SGD(params, lr=1, max_grad_norm=1, topology=topology)
    for each in (copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer)), optimizer):
        for own, param in zip(each.param_groups[0]["params"], params, strict=True):
            own.grad = param.grad
        each.step()
        assert each.last_step.grad_norm == 13
    assert "topology" not in optimizer.state_dict()["param_groups"][0]


@scenario()
def a_group_that_rejects_cpu_tensors_is_never_given_one():
    group = dist.new_group(backend="cuda:gloo", timeout=timedelta(seconds=17))
    with pytest.raises(RuntimeError, match="No backend type"):
        dist.all_reduce(torch.ones(1), group=group)
    param = with_gradient(3.0 + RANK)
    topology = Topology(group, per_rank=[param])
    assert stepwell.gradient_norm(param, topology=topology) == 5
    assert topology.side_group(private=True).timeout == timedelta(seconds=17)


@scenario()
def fingerprints_are_the_same_in_any_sharding():
    expected = fingerprints(Net().state_dict())
    for wrap in (fsdp2, tensor_parallel):
        assert fingerprints(wrap(Net()).state_dict()) == expected


@scenario()
def a_stated_group_must_cover_the_model():
    own = [dist.new_group([rank]) for rank in range(SIZE)]
    with pytest.raises(TrainingError, match=f"also spans ranks {1 - RANK}"):
        Topology(own[RANK]).including(fsdp2(Net()))
    with pytest.raises(TrainingError, match="no process group or mesh with this rank"):
        Topology(own[1 - RANK])
    with pytest.raises(TrainingError, match="give the modules or tensors"):
        Topology(per_rank=["experts.*"])
