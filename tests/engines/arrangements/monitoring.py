"""Each parameter's norms, and the culprit, however the ranks divide the model."""

import math
import warnings
from dataclasses import astuple

import torch
import torch.distributed as dist
from common import RECIPE, Net, step, window
from ranks import on_all_ranks, scenario
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from wrappers import RANK, SIZE, WRAP, fsdp2, tensor_parallel, weights_of

from stepwell import Checkpoints, JSONLinesLogger, RollBack, Stepper, Topology, read_log
from stepwell.distributed.shards import local

MONITORED = {**RECIPE, "monitor": {"every": 2}}
SGD = {"name": "sgd", "lr": 0.5, "momentum": 0, "weight_decay": 0}


def figures(report):
    return {n: [x for x in astuple(s) if x is not None] for n, s in report.parameters.items()}


def match_one_process(model, data_rank=RANK, data_ranks=SIZE):
    stepper, alone = Stepper(model, {"optimizer": SGD, "monitor": {"every": 2}}), Net()
    for k in range(4):
        report, expected = step(stepper, window(k, data_rank)), {}
        batches = [batch for rank in range(data_ranks) for batch in window(k, rank)]
        alone([torch.cat(parts) for parts in zip(*batches, strict=True)]).backward()
        for name, param in alone.named_parameters():
            grad, param.grad = param.grad, None
            param.data -= (update := SGD["lr"] * grad)
            expected[name] = [t.norm().item() for t in ((grad, param, update) if k % 2 else [grad])]
        if k // 2 == RANK:  # reading them involves no other rank
            torch.testing.assert_close(figures(report), expected, rtol=1e-3, atol=1e-7)
    assert list(report.parameters) == list(expected)


@scenario(*WRAP)
def norms_are_those_of_one_process(engine):
    match_one_process(WRAP[engine](Net()))


@scenario()
def norms_under_tensor_parallelism():
    match_one_process(tensor_parallel(Net()), data_rank=0, data_ranks=1)


@scenario(ranks=4)
def norms_on_a_hybrid_mesh():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    match_one_process(fsdp2(Net(), mesh))


@scenario(1e4, math.nan)
def a_spike_in_one_ranks_shard_is_named_on_all(value):
    model = fsdp2(Net())
    stepper = Stepper(model, {"skip": {"spike_sigmas": 6}})
    for k in range(1, 11):
        stepper.backward(model((torch.arange(7), torch.ones(7))))
        if (k, RANK) == (9, 1):
            local(model.block[2].bias.grad)[0] = value
        assert stepper.step().culprit == ("block.2.bias" if k == 9 else None)


@scenario("ddp", "fsdp2")
def one_ranks_bad_batches_roll_all_back_and_rank_0_logs(engine):
    def job(root, numbers):
        model = WRAP[engine](Net())
        stepper = Stepper(model, MONITORED)
        state, rule = {"model": model, "stepper": stepper}, RollBack(after=2)
        options = {"every": 2, "roll_back": rule, "loggers": [JSONLinesLogger()]}
        with warnings.catch_warnings(action="ignore"), Checkpoints(root, state, **options) as saves:
            for number in numbers:
                loss = model((window(number, RANK)[0][0], torch.ones(50)))
                stepper.backward(loss * (math.nan if RANK and number in (4, 5) else 1))
                report = stepper.step()
                saves.log(report.step, report)
                saves.save_if_due(report.step)
        dist.barrier()
        return weights_of(model), read_log(root).rows

    weights, rows = job(f"rolled-{engine}", range(1, 9))
    expected, clean = job(f"clean-{engine}", [1, 2, 6, 7, 8])
    torch.testing.assert_close(weights, expected, rtol=0, atol=0)
    assert (rows, len(rows)) == (clean, 5)


@scenario()
def stages_with_the_same_names_stay_apart_and_one_may_grow_alone():
    model = nn.ParameterDict({"weight": torch.zeros(())})
    stepper = Stepper(model, {}, topology=Topology(pipeline=dist.group.WORLD))
    expected = {"stage0.weight": [1], "stage1.weight": [2]}
    for _ in range(2):
        for param in model.parameters():
            param.grad = torch.tensor(1.0 + RANK)
        assert on_all_ranks(figures(stepper.step(losses=[]))) == [expected] * 2
        if RANK:
            model["late"] = torch.zeros(())
        expected["stage1.late"] = [2]


@scenario()
def each_ranks_own_experts_count_together_under_their_name():
    model = nn.ParameterDict({"shared": torch.zeros(()), "expert": torch.zeros(())})
    stepper = Stepper(model, {}, topology=Topology(per_rank=model["expert"]))
    model["shared"].grad, model["expert"].grad = torch.tensor(12.0), torch.tensor(3.0 + RANK)
    assert figures(stepper.step()) == {"shared": [12], "expert": [5]}
