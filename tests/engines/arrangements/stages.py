"""The data's division in every arrangement, and runs that go on with another split or model."""

import pytest
import torch
from arrangements.saves import ALONE, Alone
from common import RECIPE, whole
from jobs import GRID, ON_FOUR, ON_TWO, Job, Mixture, in_one_process
from ranks import on_all_ranks, scenario
from support import assert_same_bits
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.testing import assert_close
from torchdata.stateful_dataloader import StatefulDataLoader
from wrappers import MESH, RANK, SIZE, weights_of

from stepwell import (
    CheckpointError,
    Checkpoints,
    DataLoader,
    Stepper,
    StepwellWarning,
    Topology,
    TrainingError,
)


@scenario(*ON_TWO)
def the_data_follows_the_runs_topology(kind):
    job, loader = Job(kind), DataLoader(range(8))
    Checkpoints("unused", {"model": job.model, "stepper": job.stepper, "data": loader})
    assert list(map(int, loader)) == list(range(job.data_rank, 8, job.data_ranks))


@scenario(*ON_FOUR, ranks=4)
def the_data_follows_a_grid(kind):
    the_data_follows_the_runs_topology(kind)


@scenario(("data", 2), ("model", 1), ranks=4)
def unwrapped_pipelines_divide_the_data_whichever_way_they_lie(dimension, apart):
    loader = DataLoader(range(2), topology=Topology(pipeline=GRID.get_group(dimension)))
    assert list(map(int, loader)) == [RANK % 2 if apart == 2 else RANK // 2]


@scenario()
def a_loader_that_was_measured_for_other_ranks_is_refused():
    model = parallelize_module(nn.Linear(4, 4), MESH, ColwiseParallel())
    loader = DataLoader(range(8))
    assert len(loader) == 4
    with pytest.raises(TrainingError, match="divided among 2 ranks, but 1 of"):
        Checkpoints("unused", {"model": model, "data": loader})
    assert len(DataLoader(range(8), topology=Topology.of(model))) == 8


@scenario()
def ranks_with_seeds_of_their_own_are_refused():
    state = {"data": DataLoader(range(8), shuffle=True, seed=RANK)}
    with pytest.raises(TrainingError, match="the same seed"), Checkpoints("seeds", state) as saves:
        saves.save_if_due(0)


@scenario()
def another_loader_is_refused_on_other_ranks():
    folder = Checkpoints("stateful", {"data": StatefulDataLoader(range(RANK, 8, 2))}).save(1)
    alone = Checkpoints(f"unused{RANK}", {"data": StatefulDataLoader(range(8))}, topology=ALONE)
    with pytest.raises(CheckpointError, match=r'saved by 2 ranks.*restart=\["data"\]'):
        alone.resume(folder)
    with pytest.warns(StepwellWarning, match="dropout"):
        assert alone.resume(folder, restart=["data"]) == 1


@scenario("ddp", "fsdp2")
def a_last_sample_that_only_one_rank_gets_is_the_whole_update(engine):
    rows, recipe = torch.arange(15.0).view(3, 5).sin(), {"optimizer": {"name": "sgd", "lr": 0.1}}
    steppers = (
        Stepper(wrapped(engine, Mixture()), recipe),
        Stepper(Mixture(), recipe, topology=ALONE),
    )
    loaders, losses = (DataLoader(rows, 1), DataLoader(rows, 2, topology=ALONE)), []
    for stepper, loader in zip(steppers, loaders, strict=True):
        for batch in loader:
            for part in stepper.accumulate([batch]):
                stepper.backward(stepper.model(part).square().mean())
            losses.append(stepper.step().loss)
    assert_close(losses[:2], losses[2:], rtol=1e-5, atol=0)
    assert_close(*([whole(p) for p in each.model.parameters()] for each in steppers))


def wrapped(engine, model):
    if engine == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    if engine == "fsdp2":
        return fully_shard(model, mesh=MESH)
    cpu = torch.device("cpu")
    return FullyShardedDataParallel(model, device_id=cpu, use_orig_params=engine == "fsdp1")


def moments_of(stepper):
    states = stepper.state_dict()["optimizer"]["state"]
    return {name: {key: whole(each) for key, each in states[name].items()} for name in states}


@scenario()
def a_pipeline_goes_on_under_another_split_and_in_one_process():
    first = Job("pipeline").to(4)
    folder = first.checkpoints("split-early").save(4)
    moments = {n: s for part in on_all_ranks(moments_of(first.stepper)) for n, s in part.items()}
    with pytest.warns(StepwellWarning, match="dropout"):
        (alone := Alone()).resume(folder)
    assert_same_bits(moments_of(alone.stepper), moments)
    (sharded := Job("fsdp2", seed=1)).checkpoints("unused").resume(folder)
    assert_same_bits(moments_of(sharded.stepper), moments)
    for source in (folder, sharded.checkpoints("split-none").save(4)):
        (second := Job("late_pipeline", seed=1)).checkpoints("unused").resume(source)
        own, expected = weights_of(second.to(10).model), in_one_process(SIZE // 2)[1]
        assert_close(own, {name: expected[name] for name in own}, rtol=0, atol=5e-5)


@scenario(ranks=4)
def a_sharded_pipeline_goes_on_under_another_split():
    a_pipeline_goes_on_under_another_split_and_in_one_process()


@scenario("ddp", "fsdp2", "fsdp1", "flat")
def a_sharded_table_grows_with_its_moments(engine):
    def build(rows, seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(5, 6), nn.Linear(6, rows))
        weight, model = model[1].weight.detach().clone(), wrapped(engine, model)
        recipe = {**RECIPE, "optimizer": {"lr": 1e-2, "ema_decay": 0.9}, "no_decay": "nothing"}
        return {"model": model, "stepper": Stepper(model, recipe)}, weight

    def saved(state, root):
        state["stepper"].backward(state["model"](torch.ones(5)).square().sum())
        state["stepper"].step()
        return Checkpoints(root, state).save(1)

    (first, _), (second, fresh) = build(7, 0), build(10, 1)
    folder = saved(first, f"small-{engine}")
    with pytest.warns(StepwellWarning, match=r"with new rows: 1\.weight, 1\.bias$"):
        Checkpoints("unused", second).resume(folder, strict=False)
    states = []
    for rows, each in ((7, folder), (10, Checkpoints(f"large-{engine}", second).save(1))):
        model = nn.Sequential(nn.Linear(5, 6), nn.Linear(6, rows))
        stepper = Stepper(model, second["stepper"].recipe, topology=ALONE)
        with pytest.warns(StepwellWarning, match="dropout"):
            Checkpoints(f"unused{RANK}", {"model": model, "stepper": stepper}).resume(each)
        states.append({"weight": model[1].weight.data, **stepper.optimizer.state[model[1].weight]})
    rest = {"weight": fresh[7:], "ema": fresh[7:]}
    for key in ("weight", "ema", "exp_avg", "exp_avg_sq"):
        assert_same_bits(
            states[1][key], torch.cat([states[0][key], rest.get(key, torch.zeros(3, 6))])
        )
    saved(second, f"later-{engine}")
