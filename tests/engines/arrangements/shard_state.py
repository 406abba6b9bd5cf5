"""Replicas that divide the state and the update give what each would have given alone."""

import copy
import io
import random
from contextlib import nullcontext
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from common import RECIPE, Net, check_against_one_process, step, window
from matrix import RULES, SHAPES, STATE_BITS, WEIGHTS, build, small_weights
from ranks import on_all_ranks, scenario
from safetensors.torch import load_file
from support import assert_same_bits, run, set_gradients
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from wrappers import RANK, SIZE, WRAP, weights_of

import stepwell
from stepwell import Checkpoints, OptimizerError, Stepper, StepwellWarning, Topology
from stepwell.distributed import rows
from stepwell.distributed.shards import is_dtensor, local, whole
from stepwell.runtime.state import fitting

ALONE = Topology([dist.new_group([rank]) for rank in range(SIZE)][RANK])
ELEMENTWISE = "AdamW", "Adam", "SGD", "Lion", "AdEMAMix", "ScheduleFreeAdamW"
FEW_ROWS = [(1, 4100), (3, 1400), (8192,), (1,)]


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def everything(optimizer):
    """Each parameter's weight, master and state, whole."""
    return [
        {"weight": p.detach().clone(), "value": whole(optimizer.master(p))}
        | {name: whole(value).clone() for name, value in optimizer.state.get(p, {}).items()}
        for p in params_of(optimizer)
    ]


def pair(rule, dtype, shapes=(*SHAPES, *FEW_ROWS), backend="reference", **options):
    """A sharded optimizer and an unsharded one. Two of the weights are not contiguous."""
    for sharded in (True, False):
        params = small_weights(dtype, shapes)
        for index, param in enumerate(params):
            if param.dim() == 4:
                param.data = param.data.contiguous(memory_format=torch.channels_last)
            elif param.dim() == 2 and index == 1:
                param.data = param.data.T.contiguous().T
        yield build(rule, params, shard_state=sharded, backend=backend, **options)


def steps_with_gaps(optimizers, seed, steps=4):
    """Parameters go without a gradient at random, and the second step has a NaN."""
    chance = random.Random(seed)
    for k in range(steps):
        lists = list(map(params_of, optimizers))
        set_gradients(k, *lists)
        for params in zip(*lists, strict=True):
            is_unused = chance.random() < 0.25
            for param in params:
                param.grad = None if is_unused else param.grad
        for params in lists if k == 1 else ():
            params[2].grad = torch.zeros_like(params[2])
            params[2].grad[-1, -1] = torch.nan
        for optimizer in optimizers:
            with pytest.warns(StepwellWarning, match="parameter 2") if k == 1 else nullcontext():
                optimizer.step()
        yield [optimizer.last_step for optimizer in optimizers]


def keeps_every_bit(rule, dtype, **options):
    optimizers = list(pair(rule, dtype, monitor_every=2, **options))
    for ours, theirs in steps_with_gaps(optimizers, repr((rule, dtype, options))):
        assert (ours.skipped, ours.culprit) == (ours.step == 2, theirs.culprit)
        assert_close(ours.grad_norm, theirs.grad_norm, rtol=1e-14, atol=0, equal_nan=True)
        for name, figures in theirs.parameters.items():
            assert_close(
                ours.parameters[name].grad_norm, figures.grad_norm, rtol=0, atol=0, equal_nan=True
            )
            if ours.monitored:
                for key in ("weight_norm", "update_norm"):
                    assert getattr(ours.parameters[name], key) == pytest.approx(
                        getattr(figures, key), rel=1e-5
                    )
    assert_same_bits(*map(everything, optimizers))
    return optimizers


@scenario(*ELEMENTWISE)
def elementwise_rules_keep_every_bit_at_any_precision(rule):
    weights = [each for each in WEIGHTS if each[0] != torch.float64]
    chance = random.Random(rule)
    for state_bits, (dtype, master_bits) in zip(STATE_BITS, chance.sample(weights, 4), strict=True):
        keeps_every_bit(rule, dtype, state_bits=state_bits, master_bits=master_bits)


@scenario()
def compiled_kernels_keep_every_bit():
    keeps_every_bit("AdamW", torch.float32, backend="numba")
    keeps_every_bit("AdamW", torch.bfloat16, backend="numba", state_bits=8, master_bits=24)


@scenario("AdamW", "ScheduleFreeAdamW")
def averages_and_other_wrappings_keep_every_bit(rule):
    options = {"adaptive_clip": 1.01, "cautious_decay": True, "state_device": "cpu"}
    options |= {"ema_decay": 0.9} if rule == "AdamW" else {}
    optimizers = keeps_every_bit(rule, torch.bfloat16, **options)
    before = everything(optimizers[0])
    with optimizers[0].averaged(), optimizers[1].averaged():
        assert_same_bits(*([p.detach() for p in params_of(each)] for each in optimizers))
        assert not torch.equal(params_of(optimizers[0])[0], before[0]["weight"])
    assert_same_bits(everything(optimizers[0]), before)
    for switch in ("eval", "train") if rule == "ScheduleFreeAdamW" else ():
        for optimizer in optimizers:
            getattr(optimizer, switch)()
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        assert_same_bits(*map(everything, optimizers))


@scenario(*(rule for rule in RULES if rule not in ELEMENTWISE))
def the_other_rules_agree_to_rounding_error(rule):
    optimizers = list(pair(rule, torch.float64))
    list(steps_with_gaps(optimizers, rule))
    assert_close(*map(everything, optimizers), rtol=1e-8, atol=1e-9)
    narrow = next(pair(rule, torch.bfloat16, state_bits=8, master_bits=24))
    weights = [param.detach() for param in params_of(run(narrow, range(2)))]
    assert_same_bits(weights, on_all_ranks(weights)[0])


@scenario()
def any_shapes_are_gathered_in_bounded_buckets():
    chance, mesh = random.Random(0), rows.replica_mesh(Topology(), [torch.ones(1)])
    shapes = [[chance.randint(1, 9) for _ in range(chance.randint(1, 3))] for _ in range(60)]
    shapes += [[501, 3], [4000]]
    torch.manual_seed(0)
    expected = [torch.randn(s).to(chance.choice([torch.float32, torch.bfloat16])) for s in shapes]
    for least_in_place in (2**30, 64):
        tensors = [torch.full_like(each, torch.nan) for each in expected]
        for tensor, values in zip(tensors, expected, strict=True):
            if len(chunks := tensor.chunk(SIZE)) > RANK:
                chunks[RANK].copy_(values.chunk(SIZE)[RANK])
        with (
            patch.multiple(rows, BUCKET_BYTES=2048, _LEAST_IN_PLACE=least_in_place),
            patch.object(dist, "all_gather", wraps=dist.all_gather) as spy,
        ):
            rows.gather_rows(tensors, mesh)
        assert_same_bits(tensors, expected)
        assert max(sum(t.nbytes for t in call.args[0]) for call in spy.call_args_list) <= 2048


@scenario()
def a_rank_holds_its_share_of_the_state():
    shapes = [(256, 64), (128, 96), (64,), (4096,)]
    ours, theirs = (
        sum(
            local(t).untyped_storage().nbytes()
            for s in run(o, [0]).state.values()
            for t in s.values()
        )
        for o in pair("AdamW", torch.bfloat16, shapes, ema_decay=0.9)
    )
    assert ours < 1.01 * theirs / SIZE


def stepper_on(engine, *, seed=0, dtype=torch.bfloat16, **options):
    model, topology = Net(dtype, seed=seed), ALONE if engine == "alone" else None
    if engine.startswith("fsdp"):
        model = WRAP[engine](model)
    elif engine != "alone":
        model = DistributedDataParallel(model, find_unused_parameters=True)
    options = (
        RECIPE["optimizer"] | {"shard_state": engine != "ddp", "backend": "reference"} | options
    )
    return Stepper(model, RECIPE | {"optimizer": options}, topology=topology)


def to(stepper, steps):
    while stepper.step_count < steps:
        step(stepper, window(stepper.step_count, RANK))
    return stepper


def checkpoints_of(stepper, root, **options):
    return Checkpoints(root, {"model": stepper.model, "stepper": stepper}, **options)


@scenario()
def a_stepper_ends_with_the_bits_of_unsharded_ddp():
    steppers = [to(stepper_on(engine, ema_decay=0.9), 5) for engine in ("sharded", "ddp")]
    assert_same_bits(*(everything(each.optimizer) for each in steppers))
    assert steppers[0].check_replicas() == {}
    stepper = stepper_on("sharded", dtype=torch.float32)
    check_against_one_process(stepper, lambda: weights_of(stepper.model))


@scenario((32, 32), (8, 24))
def checkpoints_go_to_and_from_other_engines(state_bits, master_bits):
    options = {"state_bits": state_bits, "master_bits": master_bits, "ema_decay": 0.9}
    first = to(stepper_on("sharded", **options), 3)
    with checkpoints_of(first, f"divided-{state_bits}", background=True) as checkpoints:
        folder = checkpoints.save(3)
    assert (folder / f"shards/state/stepper.rank{RANK}.safetensors").exists()
    assert not (folder / "ranks/1/differences.json").exists()
    saved = everything(first.optimizer)
    for engine in ("sharded", "ddp", "fsdp2", "alone", *["fsdp1"] * (state_bits == 32)):
        other, root = stepper_on(engine, seed=1, **options), f"{engine}-{state_bits}"
        root += f"-{RANK}" * (engine == "alone")
        with checkpoints_of(other, root) as checkpoints:
            with (
                pytest.warns(StepwellWarning, match="ranks") if engine == "alone" else nullcontext()
            ):
                checkpoints.resume(folder)
            moved = checkpoints.save(3)
        back = stepper_on("sharded", seed=2, **options)
        with pytest.warns(StepwellWarning, match="ranks") if engine == "alone" else nullcontext():
            checkpoints_of(back, "unused").resume(on_all_ranks(moved)[0])
        assert_same_bits(everything(back.optimizer), saved)
    assert_same_bits(*(everything(to(each, 5).optimizer) for each in (back, first)))


@scenario()
def an_export_has_the_whole_masters_and_averages():
    stepper = to(stepper_on("sharded", ema_decay=0.9), 2)
    folder, optimizer = checkpoints_of(stepper, "exported").save(2), stepper.optimizer
    for ema, value in enumerate([optimizer.master, optimizer.average]):
        out = f"export-{ema}-{RANK}"
        (file,) = stepwell.export_checkpoint(folder, out, dtype=torch.float32, ema=bool(ema))
        expected = {name: whole(value(p)) for name, p in stepper.model.module.named_parameters()}
        assert_same_bits({name: load_file(file)[name] for name in expected}, expected)


@scenario()
def a_rank_reads_only_its_own_rows():
    folder = checkpoints_of(to(stepper_on("sharded"), 1), "own-rows").save(1)
    second, original = stepper_on("sharded"), fitting.fitted
    with patch.object(fitting, "fitted", wraps=original) as spy:
        checkpoints_of(second, "unused").resume(folder)
    assert all(is_dtensor(call.args[1]["exp_avg"].read()) for call in spy.call_args_list)
    assert spy.called


@scenario()
def a_grown_table_keeps_its_moments_though_the_ranks_rows_have_moved():
    def stepper_of(rows, sharded):
        torch.manual_seed(rows)
        model = DistributedDataParallel(nn.Embedding(rows, 8).bfloat16())
        return Stepper(model, {"optimizer": {"shard_state": sharded, "backend": "reference"}})

    def stepped(stepper):
        stepper.backward(stepper.model(torch.arange(RANK, 5)).square().sum())
        stepper.step()
        return stepper

    folder, grown = checkpoints_of(stepped(stepper_of(5, True)), "small").save(1), []
    for sharded in (True, False):
        with pytest.warns(StepwellWarning):
            checkpoints_of(stepper := stepper_of(12, sharded), "unused").resume(
                folder, strict=False
            )
        grown.append(everything(stepped(stepper).optimizer))
    assert_same_bits(*grown)
    assert grown[0][0]["step"] == 2


@scenario()
def one_ranks_state_cannot_pass_for_the_whole():
    ours, theirs = (run(each, range(2)) for each in pair("AdamW", torch.bfloat16))
    for partial in (ours.state_dict(), ours, ours.master(params_of(ours)[0]).to("cpu", copy=True)):
        with pytest.raises(OptimizerError, match="only its share"):
            torch.save(partial, io.BytesIO())
    ours.consolidate_state_dict(to=1)
    if RANK == 1:
        torch.save(state := ours.state_dict(), io.BytesIO())
        assert_same_bits(state["state"], theirs.state_dict()["state"])
    ours.consolidate_state_dict()
    for each in (ours, theirs):
        run(each, [2])
    with pytest.raises(OptimizerError, match="only its share"):  # and not a stale whole
        torch.save(ours.state_dict(), io.BytesIO())


@scenario()
def a_step_keeps_its_plan_and_takes_two_collectives():
    optimizer = run(next(pair("AdamW", torch.float32, [(5,), (1, 5), (9, 7)] * 3)), [0])
    plan = optimizer._plans[None]
    with torch.profiler.profile() as profile:
        run(optimizer, [1])
    assert optimizer._plans[None] is plan
    names = [event.name for event in profile.events() if event.name.startswith("gloo:")]
    assert names == ["gloo:all_reduce", "gloo:all_gather"]


@scenario()
def the_option_may_change_between_steps():
    ours, theirs = pair("AdamW", torch.bfloat16, state_bits=8)
    for k, sharded in enumerate([False, True, False, True]):
        ours.param_groups[0]["shard_state"] = sharded
        assert_same_bits(everything(ours), everything(theirs))
        assert_same_bits(*(everything(run(each, [k])) for each in (ours, theirs)))


@scenario()
def what_cannot_be_divided_is_refused():
    torch.manual_seed(0)
    stepper = Stepper(model := nn.Linear(4, 4), {"optimizer": {"shard_state": True}})
    stepper.backward(model(torch.full((4,), float(RANK))).sum())
    with pytest.raises(OptimizerError, match="wrap the model in DDP"):
        stepper.step()
    own, shared = small_weights(torch.float32, [(4, 4)] * 2)
    optimizer = stepwell.SGD([own, shared], shard_state=True, topology=Topology(per_rank=[own]))
    with pytest.raises(OptimizerError, match="whole model on every rank"):
        run(optimizer, [0])
    with pytest.raises(OptimizerError, match="turn one of the two off"):
        stepwell.SGD([own], shard_state=True, gradient_release=True)
    with pytest.raises(stepwell.RecipeError, match="ZeroRedundancyOptimizer around it"):
        Stepper(model, {"optimizer": {"name": "torch.optim.RMSprop", "shard_state": True}})


@scenario(ranks=4)
def on_four_ranks():
    elementwise_rules_keep_every_bit_at_any_precision("AdamW")
    averages_and_other_wrappings_keep_every_bit("ScheduleFreeAdamW")
    for rule in ("NorMuon", "CAME", "Prodigy"):
        the_other_rules_agree_to_rounding_error(rule)
    any_shapes_are_gathered_in_bounded_buckets()
    a_rank_holds_its_share_of_the_state()
    a_stepper_ends_with_the_bits_of_unsharded_ddp()
    checkpoints_go_to_and_from_other_engines(8, 24)


@scenario(ranks=4)
def two_runs_divide_their_own_state_and_resume_that_of_four():
    first = to(stepper_on("sharded"), 2)
    folder = checkpoints_of(first, "of-four").save(2)
    group = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])][RANK // 2]
    steppers = []
    for sharded in (True, False):
        model = DistributedDataParallel(Net(torch.bfloat16, seed=1), process_group=group)
        recipe = first.recipe.with_options(shard_state=sharded)
        steppers.append(stepper := Stepper(model, recipe))
        with pytest.warns(StepwellWarning, match="ranks"):
            checkpoints_of(stepper, f"unused-{RANK // 2}").resume(folder)
        assert_same_bits(everything(stepper.optimizer), everything(first.optimizer))
    assert_same_bits(*(everything(to(each, 4).optimizer) for each in steppers))
