"""The default group rejects CPU tensors, as NCCL does. Only the models have a CPU group."""

from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist
from common import RECIPE, Net, check_against_one_process, step, whole, window
from ranks import run_scenarios
from support import assert_same_bits
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel

from stepwell import Checkpoints, Stepper, Topology

dist.init_process_group("cuda:gloo", timeout=timedelta(seconds=60))
RANK, GROUP = dist.get_rank(), dist.new_group(backend="gloo")
WRAP = {
    "ddp": partial(DistributedDataParallel, process_group=GROUP),
    "fsdp1": partial(FullyShardedDataParallel, process_group=GROUP, device_id=torch.device("cpu")),
    "fsdp2": partial(
        fully_shard,
        mesh=DeviceMesh.from_group(GROUP, "cpu"),
        offload_policy=CPUOffloadPolicy(pin_memory=False),
    ),
}


def the_default_group_is_strict():
    with pytest.raises(RuntimeError, match="No backend type"):
        dist.all_reduce(torch.ones(1))


def weights(wrapped, model):
    with FullyShardedDataParallel.summon_full_params(wrapped):
        return {name: whole(param).clone() for name, param in model.named_parameters()}


def trains_saves_and_resumes(engine, stated):
    def start(seed):
        wrapped = WRAP[engine](model := Net(seed=seed))
        topology = Topology(dist.group.WORLD) if stated else None
        stepper = Stepper(wrapped, RECIPE, topology=topology, check_replicas_every=4)
        options = {"background": True, "consolidate": True, "every_seconds": 1e-9}
        state = {"model": wrapped, "stepper": stepper}
        return (
            stepper,
            partial(weights, wrapped, model),
            Checkpoints(f"{engine}{stated}", state, **options),
        )

    first, ours, checkpoints = start(0)
    check_against_one_process(first, ours)
    with checkpoints:
        assert checkpoints.save_if_due(10)
    second, theirs, checkpoints = start(1)
    assert checkpoints.resume() == 10
    for stepper in (first, second):
        step(stepper, window(0, RANK))
    assert_same_bits(theirs(), ours())


def lora_on_offloaded_shards_saves_and_resumes():
    import peft

    def start():
        model = peft.get_peft_model(Net(), peft.LoraConfig(r=2, target_modules=["block.0"]))
        stepper = Stepper(WRAP["fsdp2"](model), RECIPE)
        return stepper, Checkpoints("lora", {"model": model, "stepper": stepper}, consolidate=True)

    first, checkpoints = start()
    for k in range(2):
        step(first, window(k, RANK))
    assert (checkpoints.save(2) / "adapter_model.safetensors").exists()
    second, checkpoints = start()
    checkpoints.resume()
    assert len({step(each, window(2, RANK)).grad_norm for each in (first, second)}) == 1


scenarios = {
    f"{e}-{s}": partial(trains_saves_and_resumes, e, s) for e in WRAP for s in (False, True)
}
scenarios |= {
    "strict": the_default_group_is_strict,
    "lora": lora_on_offloaded_shards_saves_and_resumes,
}
run_scenarios(scenarios, GROUP)
