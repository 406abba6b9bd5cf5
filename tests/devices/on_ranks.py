"""Two ranks on the CPU, with the limits of other devices put on them."""

from contextlib import ExitStack
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from ranks import run_scenarios
from support import assert_same_bits, parameters, run
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import stepwell

dist.init_process_group("gloo")
RANK, MESH = dist.get_rank(), init_device_mesh("cpu", (2,))


def sharded():
    torch.manual_seed(0)
    return fully_shard(nn.Linear(4, 6), mesh=MESH)


def no_float64_travels_on_a_device_that_lacks_it():
    def checked(collective, place):
        def call(*given, **named):
            assert given[place].dtype != torch.float64
            return collective(*given, **named)

        return call

    model = sharded()
    optimizer = stepwell.AdamW(model.parameters(), adaptive_clip=2.0, monitor_every=1)
    (model(torch.ones(1, 4)).sum() * 1e30).backward()
    with (
        patch("stepwell.distributed.shards.widest_float", lambda device: torch.float32),
        patch.object(dist, "all_reduce", checked(dist.all_reduce, 0)),
        patch.object(dist, "all_gather", checked(dist.all_gather, 1)),
    ):
        optimizer.step()
    norms = [each.grad_norm for each in optimizer.last_step.parameters.values()]
    assert norms == pytest.approx([24**0.5 * 1e30, 6**0.5 * 1e30])
    assert optimizer.last_step.grad_norm == pytest.approx(30**0.5 * 1e30)


def a_step_makes_no_device_tensor_from_a_list():
    """That would wait for a GPU. A tensor that is meant for the host says "cpu"."""
    make = torch.tensor

    def only_for_the_host(values, **named):
        assert named.get("device") == "cpu"
        return make(values, **named)

    for kind, options in [(stepwell.Prodigy, {}), (stepwell.AdamW, {"gradient_release": True})]:
        params = parameters()
        topology = stepwell.Topology(per_rank=params[0])
        optimizer = run(kind(params, topology=topology, **options), [0])
        with (
            patch.object(torch, "tensor", only_for_the_host),
            patch.object(torch.Tensor, "new_tensor", None),
        ):
            run(optimizer, [1])
        assert optimizer.state[params[0]]["step"] == 2


def release_waits_for_an_offloaded_gradient():
    """As in torch 2.11, the hooks run while the gradient's copy to pinned memory is only queued."""
    queued, results = [], []

    def delay(param):
        grad = param.grad.to_local().detach()
        queued.append((grad, grad.clone()))
        grad.zero_()

    def synchronize():
        while queued:
            torch.Tensor.copy_(*queued.pop())

    stream = SimpleNamespace(synchronize=synchronize)
    for is_late in (True, False):
        model = sharded()
        with ExitStack() as stack:
            if is_late:
                for param in model.parameters():
                    param.register_post_accumulate_grad_hook(delay)
                stack.enter_context(patch.object(torch.Tensor, "is_pinned", lambda self: True))
                stack.enter_context(
                    patch("stepwell.runtime.release.current_stream", lambda: stream)
                )
            optimizer = stepwell.SGD(model.parameters(), 0.1, gradient_release=is_late)
            model(torch.ones(1, 4) + RANK).sum().backward()
            optimizer.step()
        results.append([param.to_local() for param in model.parameters()])
    assert_same_bits(*results)


SCENARIOS = [
    no_float64_travels_on_a_device_that_lacks_it,
    a_step_makes_no_device_tensor_from_a_list,
    release_waits_for_an_offloaded_gradient,
]
run_scenarios({each.__name__: each for each in SCENARIOS})
