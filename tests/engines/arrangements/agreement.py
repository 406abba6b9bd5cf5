"""With default settings the ranks make the joined batch's update, or all of them stop."""

from collections import OrderedDict
from functools import partial

import pytest
import torch
import torch.distributed as dist
from common import RECIPE, Net, check_against_one_process, whole
from ranks import on_all_ranks, scenario
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.pipelining import PipelineStage
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import stepwell
from stepwell import Checkpoints, Stepper, TrainingError

RANK, CPU = dist.get_rank(), torch.device("cpu")
SGD = {"optimizer": {"name": "sgd", "lr": 0.1}}
WRAP = {
    "ddp": DistributedDataParallel,
    "fsdp2": fully_shard,
    "fsdp1": partial(FullyShardedDataParallel, device_id=CPU, use_orig_params=True),
    "flat": partial(FullyShardedDataParallel, device_id=CPU),
}


def small():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))


def rows(seed, count=6):
    return torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))


def update(stepper, batch):
    for each in stepper.accumulate([batch]):
        stepper.backward(stepper.model(each).square().mean())
    return stepper.step()


def matches_one_process(model, wrapped):
    weights = lambda: {name: whole(param) for name, param in model.named_parameters()}  # noqa: E731
    check_against_one_process(Stepper(wrapped, RECIPE), weights)


@scenario()
def a_static_graph_accumulates():
    matches_one_process(model := Net(), DistributedDataParallel(model, static_graph=True))


@scenario(1.0, 6.0)
def fsdp2s_divide_factor_is_allowed_for(factor):
    fully_shard((model := Net()).block)
    fully_shard(model)
    for unit in (model, model.block):
        unit.set_gradient_divide_factor(factor)
        unit.set_force_sum_reduction_for_comms(True)
    matches_one_process(model, model)


@scenario("ddp", "fsdp2")
def ranks_count_by_their_rows(engine):
    torch.manual_seed(0)
    model = nn.Linear(4, 4)
    model(torch.cat([rows(0, 1), rows(1, 9)])).square().mean().backward()
    right = float(stepwell.gradient_norm(model.parameters()))
    model.zero_grad()
    report = update(Stepper(WRAP[engine](model), SGD), rows(RANK, 1 + 8 * RANK))
    assert report.grad_norm == pytest.approx(right)


@scenario()
def a_rank_without_a_backward_pass_takes_on_the_loss_scale():
    stepper = Stepper(DistributedDataParallel(nn.Linear(4, 4)), SGD)
    for batch in stepper.accumulate([rows(RANK)]):
        if RANK:
            with torch.autocast("cpu", torch.float16):
                stepper.backward(stepper.model(batch).float().square().mean() / 99)
    assert stepper.step().loss_scale == 2**16


@scenario(0, 2)
def an_unwrapped_model_stops_the_run_at_its_first_update(warmup):
    stepper = Stepper(small(), SGD | {"schedule": {"warmup_steps": warmup}})
    if warmup:
        update(stepper, rows(RANK))
    with pytest.raises(TrainingError, match=r"differ in 0.weight.*Wrap the model"):
        update(stepper, rows(RANK))


@scenario(False, True)
def replicas_that_drift_are_saved_and_then_stop_the_run(background):
    def run():
        stepper = Stepper(DistributedDataParallel(model := small()), SGD)
        state = {"model": model, "stepper": stepper}
        return model, stepper, Checkpoints(f"drift-{background}", state, background=background)

    model, stepper, checkpoints = run()
    update(stepper, rows(RANK))
    model[0].bias.data.fill_(RANK)
    with pytest.raises(TrainingError, match=r"differ in 0\.bias"):
        stepper.check_replicas()
    with pytest.raises(TrainingError, match=r"0\.bias.*saved in .*checkpoint-1"), checkpoints:
        checkpoints.save(1)
    model, _, checkpoints = run()
    with checkpoints:
        assert (checkpoints.resume(), model[0].bias[0]) == (1, RANK)


@scenario(*WRAP)
def evaluating_the_ema_sees_it_and_leaves_training_alone(engine):
    def losses(wrap, *, evaluates):
        stepper = Stepper(wrap(small()), {"optimizer": {"lr": 0.1, "ema_decay": 0.5}})
        for step in range(3):
            yield update(stepper, rows(step)).loss
            with torch.no_grad():
                for is_averaged in (False, True) if evaluates else ():
                    with stepper.averaged() if is_averaged else torch.no_grad():
                        yield stepper.model.eval()(rows(9)).square().mean().item()
            stepper.model.train()

    found = list(losses(WRAP[engine], evaluates=True))
    assert found[::3] == list(losses(WRAP[engine], evaluates=False))
    assert_close(found, list(losses(lambda model: model, evaluates=True)), rtol=1e-3, atol=0)


@scenario()
def layer_decay_counts_the_blocks_of_all_stages():
    recipe = {"groups": [{"match": "*", "layer_decay": 0.5}]}
    for names in ([2 * RANK, 2 * RANK + 1], [0, 1]):
        part = nn.Sequential(OrderedDict((str(name), nn.Linear(4, 4, False)) for name in names))
        groups = Stepper(PipelineStage(part, RANK, 2, CPU), recipe).optimizer.param_groups
        scales = on_all_ranks([group["lr_scale"] for group in groups])
        assert scales == [[1 / 16, 1 / 8], [1 / 4, 1 / 2]]


@scenario()
def a_weight_that_two_stages_share_counts_once_or_is_refused():
    torch.manual_seed(0)
    stage = PipelineStage(part := nn.Linear(4, 4, False), RANK, 2, CPU)
    part.weight.grad = torch.ones(4, 4)
    with pytest.raises(TrainingError, match=r"are one weight.*per_rank"):
        Stepper(stage, SGD).step()
    topology = stepwell.Topology(per_rank={part.weight: dist.group.WORLD})
    assert Stepper(stage, SGD, topology=topology).step().grad_norm == 4
