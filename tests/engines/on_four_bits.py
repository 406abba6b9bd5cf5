"""Opens the releases' 4-bit runs, from the folder that the argument names. Every rank runs this."""

import json
import sys
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from common import whole
from ranks import run_scenarios
from releases.four_bits import WRAP, Net, bare, digest, moments, resumed, save, train, under_zero
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.nn.parallel import DistributedDataParallel

import stepwell

dist.init_process_group("gloo", timeout=timedelta(seconds=400))
STORED = Path(sys.argv[1])


def recorded(version, name, rank=""):
    return json.loads((STORED / f"{version}/digests{rank}.json").read_text())[name]


def assert_same_whole_moments(optimizer, expected):
    states = optimizer.torch_state_dict()["state"].values()
    found = [{name: digest(whole(t)) for name, t in each.items()} for each in states]
    assert found == expected, (found, expected)


def the_same_shards(version, name):
    state = under_zero(int(name[-1])) if "zero" in name else bare(model=WRAP[name](Net()))
    resumed(STORED / f"{version}/{name}", state)
    optimizer = state["stepper"].optimizer if "zero" in name else state["optimizer"]
    assert moments(optimizer) == recorded(version, name, dist.get_rank())
    train(state)


def under_fsdp2(version, name, bits):
    state = resumed(STORED / f"{version}/{name}", bare(model=WRAP["fsdp2"](Net()), bits=bits))
    assert_same_whole_moments(state["optimizer"], recorded(version, name))
    train(state)


def under_fsdp1(name):
    state = resumed(STORED / "2" / name, bare(model=WRAP["fsdp1"](Net()), bits=32))
    save(name, state)
    assert moments(resumed(name, bare(model=Net(), bits=32))["optimizer"]) == recorded(2, name)


def with_shard_state(version):
    model = DistributedDataParallel(Net())
    optimizer = stepwell.AdamW(model.parameters(), lr=1e-3, state_bits=4, shard_state=True)
    state = resumed(STORED / f"{version}/fsdp2", {"model": model, "optimizer": optimizer})
    assert_same_whole_moments(optimizer, recorded(version, "fsdp2"))
    train(state)


def a_distributed_checkpoint(version):
    model, optimizer = (state := bare(model=WRAP["fsdp2"](Net()))).values()
    wanted = get_optimizer_state_dict(model, optimizer)
    dcp.load(wanted, checkpoint_id=STORED / f"{version}/fsdp2-dcp", planner=stepwell.LoadPlanner())
    set_optimizer_state_dict(model, optimizer, wanted)
    assert_same_whole_moments(optimizer, recorded(version, "fsdp2"))
    train(state)


def into_another_precision(saved_bits, bits):
    saved = train(bare(model=WRAP["fsdp2"](Net()), bits=saved_bits))
    folder = f"dcp-{saved_bits}-{bits}"
    dcp.save(get_optimizer_state_dict(*saved.values()), checkpoint_id=folder)
    expected = bare(model=WRAP["fsdp2"](Net()), bits=bits)["optimizer"]
    expected.load_state_dict(saved["optimizer"].state_dict())
    model, optimizer = bare(model=WRAP["fsdp2"](Net()), bits=bits).values()
    wanted = get_optimizer_state_dict(model, optimizer)
    dcp.load(wanted, checkpoint_id=folder, planner=stepwell.LoadPlanner())
    set_optimizer_state_dict(model, optimizer, wanted)
    assert moments(optimizer) == moments(expected)


chosen = [
    *(partial(into_another_precision, *bits) for bits in [(8, 32), (32, 8), (4, 8), (8, 4)]),
    *(partial(with_shard_state, version) for version in (1, 2)),
    *(partial(under_fsdp2, version, "fsdp2", 4) for version in (1, 2)),
    *(partial(under_fsdp2, 2, name, 32) for name in ("fsdp1", "flat")),
    *(partial(under_fsdp1, name) for name in WRAP),
]
if dist.get_world_size() == 2:  # as many as saved them
    chosen += [partial(a_distributed_checkpoint, version) for version in (1, 2)]
    chosen += [partial(the_same_shards, 2, name) for name in WRAP]
    chosen += [partial(the_same_shards, v, f"zero{stage}") for v in (1, 2) for stage in (2, 3)]
named = {"-".join(map(str, [each.func.__name__, *each.args])): each for each in chosen}
run_scenarios({n: each for n, each in named.items() if any(p in n for p in sys.argv[2:] or [""])})
