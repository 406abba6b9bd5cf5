"""Scenarios on DDP, FSDP2 and tensor parallelism. Every rank runs this file."""

import errno
import json
import os
import signal
import sys
import time
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from common import RECIPE, Net, check_against_one_process, die_in_a_save, step, whole, window
from ranks import run_scenarios
from safetensors.torch import load_file
from support import assert_same_bits
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import stepwell
from stepwell import CheckpointError, Checkpoints, Stepper, StepwellWarning, TrainingError

dist.init_process_group("gloo", timeout=timedelta(seconds=60))
RANK, SIZE = dist.get_rank(), dist.get_world_size()
MESH = init_device_mesh("cpu", (SIZE,))
LOW_BIT = {**RECIPE, "optimizer": {"lr": 1e-2, "state_bits": 8, "master_bits": 24}}


def fsdp(model, mesh=MESH):
    fully_shard(model.block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def split(model, mesh=MESH):
    plan = {"block.0": ColwiseParallel(), "block.2": RowwiseParallel()}
    return parallelize_module(model, mesh, plan)


WRAP = {"ddp": DistributedDataParallel, "fsdp2": fsdp}
STEADY = partial(DistributedDataParallel, find_unused_parameters=True)


def weights_of(model):
    return {name: whole(param) for name, param in model.named_parameters()}


def on_all_ranks(value):
    values = [None] * SIZE
    dist.all_gather_object(values, value)
    return values


def matches_one_process(wrap, **options):
    model = Net()
    check_against_one_process(Stepper(wrap(model), RECIPE), partial(weights_of, model), **options)


def ddp_takes_windows_of_unequal_length():
    matches_one_process(DistributedDataParallel, windows=lambda k, rank: window(k, rank, 2 + rank))


def fsdp2_refuses_windows_of_unequal_length_on_all_ranks():
    with pytest.raises(TrainingError, match=r"\[1, 2.*\] micro-batches"):
        step(Stepper(fsdp(Net()), RECIPE), window(0, RANK, 1 + RANK))


def gradients_sync_on_the_last_micro_batch_only():
    stepper, synced = Stepper(DistributedDataParallel(model := Net()), RECIPE), []
    for batch in stepper.accumulate(window(0, RANK, 2)):
        stepper.backward(stepper.model(batch))
        first, *others = on_all_ranks(model.gate.bias.grad)
        synced.append((stepper.syncing, all(map(first.equal, others))))
    assert synced == [(False, False), (True, True)]


def replicas_stay_identical_under_stochastic_rounding():
    recipe = {**RECIPE, "optimizer": {"state_bits": 4, "master_bits": 16}}
    stepper = Stepper(DistributedDataParallel(model := Net(torch.bfloat16)), recipe)
    torch.manual_seed(RANK)
    for k in range(4):
        step(stepper, window(k, RANK))
    first, *others = on_all_ranks([model.state_dict(), stepper.state_dict()])
    assert_same_bits(others, [first] * (SIZE - 1))


def a_nan_on_one_rank_skips_on_all(engine, clip):
    recipe = {**RECIPE, "clip": {"norm": clip}, "skip": {"max_consecutive": 1}}
    stepper = Stepper(WRAP[engine](model := Net()), recipe)
    step(stepper, window(0, RANK))
    before = {name: weight.clone() for name, weight in weights_of(model).items()}
    stepper.backward(stepper.model(window(1, 0)[0]))
    if RANK == 1:
        grad = model.block[2].weight.grad
        (grad.to_local() if engine == "fsdp2" else grad)[0, 0] = torch.nan
    with pytest.raises(TrainingError, match=r"gradient of block.2.weight was not finite"):
        stepper.step()
    assert_same_bits(weights_of(model), before)
    assert {state["step"].item() for state in stepper.optimizer.state.values()} == {1}


def one_norm_counts_replicas_once_in_one_collective():
    other = init_device_mesh("cpu", (1, SIZE))
    values = [torch.tensor([3.0, 4]), torch.tensor([12.0]), torch.tensor([84.0, 0]), torch.ones(3)]
    places = [(MESH, [Shard(0)]), (other, [Shard(0), Replicate()]), None, (MESH, [Replicate()])]
    params = []
    for value, place in zip(values, places, strict=True):
        params.append(
            nn.Parameter(value.clone() if place is None else distribute_tensor(value, *place))
        )
        params[-1].grad = params[-1].detach().clone()
    with torch.profiler.profile() as profile:
        assert stepwell.gradient_norm(params[:3]) == pytest.approx(85)
    assert sum(event.name.startswith("gloo:") for event in profile.events()) == 1
    assert stepwell.max_gradient(params) == 84
    assert stepwell.clip_grad_norm_(params[:1], 1) == 5
    assert whole(params[0].grad).tolist() == pytest.approx([0.6, 0.8])


RULES = {
    "AdamW": {},
    "Lion": {},
    "SGD": {"momentum": 0.9},
    "StableAdamW": {},
    "CAME": {},
    "Muon": {"matrices": "all"},
    "Apollo": {"rank": 4},
    "Apollo-svd": {"rank": 4, "proj": "svd", "proj_type": "reverse_std"},
    "Apollo-mini": {"rank": 1, "scale_type": "tensor"},
}
SHAPES = [(67, 70), (70, 67), (1, 33), (5,), (4, 3, 5), (64, 64 * SIZE), (4096 * SIZE,)]


def trained(rule, dtype, dim, **options):
    generator, params = torch.Generator().manual_seed(0), []

    def drawn(shape):
        value = torch.randn(shape, generator=generator).to(dtype)
        return (
            value
            if dim is None
            else distribute_tensor(value, MESH, [Shard(min(dim, len(shape) - 1))])
        )

    params = [nn.Parameter(drawn(shape)) for shape in SHAPES]
    optimizer = getattr(stepwell, rule.partition("-")[0])(params, lr=0.01, **RULES[rule], **options)
    for _ in range(3):
        for param in params:
            param.grad = drawn(param.shape)
        optimizer.step()
    return [whole(optimizer.master(param)) for param in params], optimizer


def a_sharded_rule_gives_the_unsharded_result(rule):
    backend = "numba" if rule in ("AdamW", "CAME") else "reference"
    expected, _ = trained(rule, torch.float32, None, max_grad_norm=1, backend=backend)
    for dim in (0, 1):
        actual, _ = trained(rule, torch.float32, dim, max_grad_norm=1, backend=backend)
        torch.testing.assert_close(actual, expected, rtol=0, atol=2e-6)


def row_shards_give_the_unsharded_bits_at_every_precision():
    for bits in ((32, 32), (16, 24), (8, 24), (4, 16)):
        options = dict(zip(("state_bits", "master_bits"), bits, strict=True))
        expected, alone = trained("AdamW", torch.bfloat16, None, **options)
        actual, sharded = trained("AdamW", torch.bfloat16, 0, **options)
        assert_same_bits(actual, expected)
        held = [t.to_local() for s in sharded.state.values() for t in s.values() if t.dim()]
        everything = [t for s in alone.state.values() for t in s.values() if t.dim()]
        assert sum(t.nbytes for t in held) < 1.05 * sum(t.nbytes for t in everything) / SIZE
        by_column, _ = trained("AdamW", torch.bfloat16, 1, **options)
        torch.testing.assert_close(by_column, expected, rtol=0.03, atol=0.05)


def an_optimizer_built_after_a_forward_pass_is_right_or_refused():
    model = fsdp(Net())
    loss = model(window(0, 0)[0])
    stale = stepwell.AdamW(model.parameters())
    loss.backward()
    with pytest.raises(stepwell.OptimizerError, match=r"call model.reshard\(\)"):
        stale.step()
    with pytest.raises(TrainingError, match="holds other tensors"):
        Stepper(model, {}, optimizer=stale)
    model = fsdp(Net())
    model(window(0, 0)[0])
    check_against_one_process(Stepper(model, RECIPE), partial(weights_of, model))


def what_cannot_be_right_is_refused():
    with pytest.raises(TrainingError, match="before ddp has averaged"):
        Stepper(DistributedDataParallel(Net()), {"optimizer": {"gradient_release": True}})


class Counter:
    def __init__(self, value):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


class Run:
    def __init__(self, engine, root, seed=0, recipe=LOW_BIT, **options):
        self.model = Net(torch.bfloat16, dropout=0.1, seed=seed)
        self.stepper = Stepper(
            {**WRAP, "split": split, "steady": STEADY}[engine](self.model), recipe
        )
        self.data = Counter(seed + (0 if engine == "split" else RANK))
        torch.manual_seed(self.data.value)
        state = {"model": self.model, "stepper": self.stepper, "data": self.data}
        self.checkpoints = Checkpoints(root, state, **options)

    def to(self, steps):
        while self.stepper.step_count < steps:
            step(self.stepper, window(self.stepper.step_count, self.data.value))
        return self

    def state(self):
        optimizer = self.stepper.optimizer
        return {
            name: {"master": whole(optimizer.master(param))}
            | {key: whole(value).clone() for key, value in optimizer.state[param].items()}
            for name, param in self.model.named_parameters()
        }


def a_resumed_run_equals_an_unbroken_one(engine, rule):
    recipe = {**LOW_BIT, "optimizer": {**LOW_BIT["optimizer"], "name": rule}}
    root, background = f"resume-{engine}-{rule}", rule == "adamw"
    first = Run(engine, root, recipe=recipe, background=background, consolidate=True).to(2)
    folder = first.checkpoints.save(2)
    saved = {name: whole(value).clone() for name, value in first.model.state_dict().items()}
    first.to(5).checkpoints.close()
    second = Run(engine, root, seed=5, recipe=recipe)
    assert second.checkpoints.resume() == 2
    assert_same_bits(second.to(5).state(), first.state())
    del saved["head.weight"]
    assert_same_bits(load_file(folder / "model.safetensors"), saved)


def a_resume_that_ddp_will_round_differently_warns():
    Run("ddp", "regrouped").checkpoints.save(0)
    with pytest.warns(StepwellWarning, match="find_unused_parameters=True"):
        Run("ddp", "regrouped").checkpoints.resume()


def names_are_the_same_under_every_wrapper():
    def compiled(model):
        return torch.compile(model, backend="eager")

    def state(wrap, seed):
        model = wrap(Net(seed=seed))
        return {"model": model, "stepper": Stepper(model, RECIPE)}

    wraps = [DistributedDataParallel, lambda m: DistributedDataParallel(compiled(m)), fsdp]
    wraps.append(lambda m: compiled(DistributedDataParallel(m)))
    for index, saver in enumerate(wraps):
        folder = Checkpoints(f"names-{index}", state(saver, 0)).save(0)
        for loader in wraps:
            Checkpoints("unused", loaded := state(loader, 1)).resume(folder)
            assert_same_bits(
                list(map(whole, loaded["model"].parameters())), list(map(whole, Net().parameters()))
            )


def saves_for_other_world_sizes(engine):
    run = Run(engine, f"resplit-{engine}").to(3)
    assert (run.checkpoints.save(3) / "model.safetensors").exists() == (engine == "ddp")
    state = run.state()
    if not RANK:
        torch.save(state, f"resplit-{engine}.pt")


def resumes_from_another_world_size(source, engine):
    path = Path(sys.argv[2]) / f"resplit-{source}"
    run = Run(engine, f"from-{source}-{engine}", seed=9)
    with pytest.warns(
        StepwellWarning, match="own state of 'data', the generators.*no longer exact"
    ):
        assert run.checkpoints.resume(path) == 3
    assert_same_bits(run.state(), torch.load(f"{path}.pt"))
    assert run.data.value == RANK % 2
    run.to(4).checkpoints.save(4)


def one_rank_commits_after_a_slow_one_and_prunes():
    run, fsync = Run("fsdp2", "slow", keep=1), os.fsync
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOCAL_RANK", "0")
        patch.setattr(os, "fsync", lambda fd: (time.sleep(0.02 * RANK), fsync(fd)))
        for count in range(1, 21):
            folder = run.checkpoints.save(count)
            assert stepwell.verify_checkpoints(folder.parent) == {folder: []}
            dist.barrier()


def a_failure_on_one_rank_raises_on_all(background):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    run = Run("fsdp2", f"failing-{background}", keep=1, background=background).to(1)
    run.checkpoints.save(1)
    run.checkpoints.wait()
    with pytest.MonkeyPatch.context() as patch:
        if RANK == 1:
            patch.setattr(os, "fsync", full)
        with pytest.raises(CheckpointError, match="No space left"), run.checkpoints:
            run.checkpoints.save(2)
    run.data.value = object() if RANK == 1 else 0
    with pytest.raises(CheckpointError, match="checkpoints hold no pickles"):
        run.checkpoints.save(2)
    assert os.listdir(run.checkpoints.root) == ["checkpoint-1"]  # noqa: PTH208


def ranks_agree_on_signals_and_clocks():
    run = Run("ddp", "signals", on_signal=True, every_seconds=1e9)
    with run.checkpoints as checkpoints:
        assert checkpoints.save_if_due(1) is None
        if RANK == 1:
            signal.raise_signal(signal.SIGUSR1)
        assert checkpoints.save_if_due(2)
    assert Run("ddp", "clocks", every_seconds=1e-9 if RANK else 1e9).checkpoints.save_if_due(1)


def torchs_distributed_checkpoints_carry_our_optimizer_and_are_read():
    first, second = (Run("fsdp2", "unused", seed=seed) for seed in (0, 1))
    names = "model", "optimizer"
    saved = get_state_dict(first.to(2).model, first.stepper.optimizer)
    dcp.save({"app": dict(zip(names, saved, strict=True))}, checkpoint_id="dcp")
    blank = dict(zip(names, get_state_dict(second.model, second.stepper.optimizer), strict=True))
    dcp.load({"app": blank}, checkpoint_id="dcp")
    set_state_dict(
        second.model,
        second.stepper.optimizer,
        model_state_dict=blank["model"],
        optim_state_dict=blank["optimizer"],
    )
    assert_same_bits(second.state(), first.state())
    third = Run("fsdp2", "unused", seed=2)
    third.checkpoints.resume("dcp", weights_only=True)
    assert_same_bits(weights_of(third.model), weights_of(first.model))


def killed_or_not(engine):
    """The first launch ends in a kill. The second finishes the run, and one that was unbroken."""
    run = Run(engine, "run", every=2)
    start = run.checkpoints.resume()
    for count in range(start + 1, 7):
        run.to(count)
        if (start, count) == (0, 4):
            die_in_a_save(rank=int(engine == "fsdp2"))
        run.checkpoints.save_if_due(count)
    assert start == 2
    assert_same_bits(run.state(), Run(engine, "unbroken").to(6).state())
    print(json.dumps("identical"), flush=True)
    dist.barrier()
    os._exit(0)


def scenarios(kind):
    if kind == "three":
        pairs = [("ddp", "fsdp2"), ("fsdp2", "fsdp2"), ("fsdp2", "ddp")]
        yield from (partial(resumes_from_another_world_size, *pair) for pair in pairs)
        yield partial(a_sharded_rule_gives_the_unsharded_result, "Muon")
        yield partial(a_resume_that_ddp_will_round_differently_warns)
        for engine in ("steady", "fsdp2"):
            yield partial(a_resumed_run_equals_an_unbroken_one, engine, "adamw")
        yield named(partial(matches_one_process, fsdp), "fsdp2_matches_one_process")
        return
    if kind == "four":
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        both = lambda model: fsdp(split(model, mesh["tp"]), mesh["dp"])  # noqa: E731
        yield named(partial(matches_one_process, partial(fsdp, mesh=mesh)), "hybrid")
        yield named(partial(matches_one_process, both, data_rank=RANK // 2, data_ranks=2), "2d")
        return
    for engine, wrap in WRAP.items():
        yield named(partial(matches_one_process, wrap), f"{engine}_matches_one_process")
        yield from (partial(a_nan_on_one_rank_skips_on_all, engine, clip) for clip in (0, 1))
        yield partial(saves_for_other_world_sizes, engine)
    yield named(partial(matches_one_process, split, data_rank=0, data_ranks=1), "tensor_parallel")
    yield from (partial(a_sharded_rule_gives_the_unsharded_result, rule) for rule in RULES)
    runs = [("ddp", "adamw"), ("split", "adamw"), ("fsdp2", "adamw"), ("fsdp2", "came")]
    yield from (partial(a_resumed_run_equals_an_unbroken_one, *each) for each in runs)
    yield from (partial(a_failure_on_one_rank_raises_on_all, each) for each in (False, True))
    yield from map(
        partial,
        (
            ddp_takes_windows_of_unequal_length,
            fsdp2_refuses_windows_of_unequal_length_on_all_ranks,
            gradients_sync_on_the_last_micro_batch_only,
            replicas_stay_identical_under_stochastic_rounding,
            one_norm_counts_replicas_once_in_one_collective,
            row_shards_give_the_unsharded_bits_at_every_precision,
            an_optimizer_built_after_a_forward_pass_is_right_or_refused,
            what_cannot_be_right_is_refused,
            names_are_the_same_under_every_wrapper,
            one_rank_commits_after_a_slow_one_and_prunes,
            ranks_agree_on_signals_and_clocks,
            torchs_distributed_checkpoints_carry_our_optimizer_and_are_read,
        ),
    )


def named(scenario, name):
    scenario.name = name
    return scenario


if sys.argv[1] in WRAP:
    killed_or_not(sys.argv[1])
run_scenarios(
    {
        vars(each).get("name") or "-".join(map(str, [each.func.__name__, *each.args])): each
        for each in scenarios(sys.argv[1])
    }
)
