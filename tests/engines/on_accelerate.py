"""Scenarios under Accelerate, on the engine that the argument names. Every rank runs this file.

Further arguments choose scenarios by a part of their names.
"""

import errno
import os
import sys
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator, DeepSpeedPlugin, FullyShardedDataParallelPlugin
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType, InitProcessGroupKwargs
from common import (
    LONG_RECIPE,
    RECIPE,
    Net,
    check_against_one_process,
    check_long_window,
    die_in_a_save,
    long_window_model,
    step,
    whole,
    window,
)
from ranks import run_scenarios
from safetensors.torch import load_file
from support import assert_same_bits

import stepwell
from stepwell import CheckpointError, Checkpoints, Stepper, StepwellWarning, TrainingError

GLOO = InitProcessGroupKwargs(backend="gloo", timeout=timedelta(seconds=400))
RANK = int(os.environ["RANK"])


def zero(stage, precision="no", offload="none", **config):
    AcceleratorState._reset_state()
    config["zero_optimization"] = {"stage": stage, "reduce_bucket_size": 1000}
    config["zero_optimization"] |= {
        "stage3_param_persistence_threshold": 10,
        "sub_group_size": 3000,
    }
    config["zero_optimization"] |= {
        "allgather_bucket_size": 1000,
        "stage3_prefetch_bucket_size": 99,
    }
    if offload != "none":
        config["zero_optimization"]["offload_optimizer"] = {"device": offload}
    plugin = DeepSpeedPlugin(hf_ds_config=config, zero3_init_flag=False)
    return Accelerator(mixed_precision=precision, deepspeed_plugin=plugin, kwargs_handlers=[GLOO])


def masters(model):
    from deepspeed.utils import safe_get_full_fp32_param

    trained = ((name, p) for name, p in model.named_parameters() if p.requires_grad)
    return {name: safe_get_full_fp32_param(param).detach().clone() for name, param in trained}


def zero_matches_one_process(stage, own_optimizer):
    adam = {"lr": "auto", "eps": "auto", "weight_decay": "auto", "torch_adam": True}
    config = {"optimizer": {"type": "AdamW", "params": adam}} if own_optimizer else {}
    stepper = Stepper(model := Net(), RECIPE, accelerator=zero(stage, **config))
    assert (stepper.engine, isinstance(stepper.optimizer, stepwell.AdamW)) == (
        "deepspeed",
        not own_optimizer,
    )
    check_against_one_process(stepper, partial(masters, model))


def zero_skips_a_nan_on_all_ranks(stage):
    stepper = Stepper(model := Net(), RECIPE, accelerator=zero(stage, "bf16"))
    step(stepper, window(0, RANK))
    before = masters(model)
    stepper.backward(stepper.model(window(1, 0)[0]) * (torch.nan if RANK else 1))
    report = stepper.step()
    assert (report.skipped, report.max_grad, stepper.skipped_steps) == (True, None, 1)
    assert_same_bits(masters(model), before)
    assert not step(stepper, window(2, RANK)).skipped


def zero_offloads_our_optimizer(stage):
    stepper = Stepper(model := Net(), RECIPE, accelerator=zero(stage, offload="cpu"))
    assert isinstance(stepper.optimizer, stepwell.AdamW)
    check_against_one_process(stepper, partial(masters, model))


def zero_1_sums_bf16_gradients_in_fp32():
    accelerator = zero(1, "bf16", data_types={"grad_accum_dtype": "fp32"})
    stepper = Stepper(model := Net(), RECIPE, accelerator=accelerator)
    assert type(stepper.model.optimizer).__name__ == "BF16_Optimizer"
    other = Stepper(twin := Net(), RECIPE, accelerator=zero(1, "bf16"))
    for k in range(4):
        ours, theirs = (step(each, window(k, RANK)) for each in (stepper, other))
        assert (ours.grad_norm, ours.loss_scale) == (pytest.approx(theirs.grad_norm, rel=0.05), 1)
    before = masters(model)
    for name, start in Net(torch.bfloat16).named_parameters():
        moves = [(each[name] - start).flatten() for each in (before, masters(twin))]
        assert torch.cosine_similarity(*moves, dim=0) > 0.98
    stepper.backward(stepper.model(window(1, 0)[0]) * (torch.nan if RANK else 1))
    assert stepper.step().skipped
    assert_same_bits(masters(model), before)


def zero_sums_a_long_window_in_fp32_or_refuses(stage):
    stepper = Stepper(long_window_model(), LONG_RECIPE, accelerator=zero(stage, "bf16"))
    with pytest.raises(TrainingError, match=r"set accumulation\.fp32: true"):
        next(stepper.accumulate(range(17)))
    recipe = LONG_RECIPE | {"accumulation": {"fp32": True}}
    stepper = Stepper(model := long_window_model(), recipe, accelerator=zero(stage, "bf16"))
    check_long_window(stepper, lambda: masters(model)["block.0.weight"])


def a_long_window_is_summed_in_fp32():
    check_long_window(Stepper(long_window_model(), LONG_RECIPE, accelerator=on_torch()))


def zero_raises_on_all_ranks_for_a_window_that_is_cut_short(stage, cutting):
    stepper = Stepper(Net(), RECIPE, accelerator=zero(stage))
    with pytest.raises(TrainingError, match=r"cannot rescale|have come apart"):
        for batch in stepper.accumulate(window(0, RANK)):
            stepper.backward(stepper.model(batch))
            if RANK in cutting:
                break
        stepper.step()
    with pytest.raises(TrainingError, match="cannot drop"):
        stepper.zero_grad()


def zero_refuses_what_cannot_be_right():
    for name in ("muon", "came", "apollo", "stableadamw"):
        with pytest.raises(TrainingError, match="needs each parameter's shape"):
            Stepper(Net(), {"optimizer": {"name": name, "lr": 1}}, accelerator=zero(2))
    with pytest.raises(TrainingError, match="gradient_clipping is 3"):
        Stepper(Net(), RECIPE, accelerator=zero(2, gradient_clipping=3))
    with pytest.raises(TrainingError, match="has a scheduler, and the recipe its own"):
        Stepper(Net(), RECIPE, accelerator=zero(2, scheduler={"type": "WarmupLR", "params": {}}))
    with pytest.raises(TrainingError, match=r"config has .*lr=0.5, unlike the recipe's"):
        Stepper(
            Net(), RECIPE, accelerator=zero(2, optimizer={"type": "AdamW", "params": {"lr": 0.5}})
        )
    with pytest.raises(TrainingError, match="micro-batches"):
        step(Stepper(Net(), RECIPE, accelerator=zero(3)), window(0, RANK, 1 + RANK))


class Run:
    def __init__(self, stage, root, seed=0, **options):
        self.model = Net(dropout=0.1, seed=seed)
        self.model.block[0].bias.requires_grad_(False)
        recipe = {**RECIPE, "optimizer": {"lr": 1e-2, "state_bits": 8}}
        self.stepper = Stepper(self.model, recipe, accelerator=zero(stage, "bf16"))
        torch.manual_seed(seed + RANK)
        self.checkpoints = Checkpoints(
            root, {"model": self.model, "stepper": self.stepper}, **options
        )

    def to(self, steps):
        while self.stepper.step_count < steps:
            step(self.stepper, window(self.stepper.step_count, RANK))
        return masters(self.model)


def zero_resumes_consolidates_and_exports(stage):
    first = Run(stage, f"ours{stage}", consolidate=True)
    saved, folder = first.to(3), first.checkpoints.save(3)
    first.stepper.model.save_checkpoint(f"theirs{stage}")
    expected = first.to(6)
    second = Run(stage, f"ours{stage}", seed=4)
    assert second.checkpoints.resume() == 3
    assert_same_bits(second.to(6), expected)

    published = load_file(folder / "model.safetensors")
    assert_same_bits({n: published[n] for n in saved}, {n: m.bfloat16() for n, m in saved.items()})
    assert_same_bits(published["block.0.bias"], Net(torch.bfloat16).block[0].bias.detach())
    third = Run(stage, "unused", seed=5)
    third.checkpoints.resume(f"theirs{stage}", weights_only=True)
    assert_same_bits(masters(third.model), saved)
    if not RANK:
        torch.save(saved, f"masters{stage}.pt")


def zero_3_never_publishes_placeholders_nor_hangs_on_a_full_disk():
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    run = Run(3, "hollow")
    assert not (run.checkpoints.save(0) / "model.safetensors").exists()
    with pytest.raises(CheckpointError, match="empty placeholders"):
        Checkpoints("bare", {"model": run.model}).save(0)
    with pytest.MonkeyPatch.context() as patch:
        if RANK:
            patch.setattr(torch, "save", full)
        with pytest.raises(CheckpointError, match="No space left"):
            run.checkpoints.save(1)


def zero_saves_200_megabytes():
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(2500, 2500) for _ in range(8)))
    Stepper(model, {}, accelerator=zero(3)).model.save_checkpoint("large")


def killed_or_not():
    run = Run(3, "run", every=2)
    start = run.checkpoints.resume()
    for count in range(start + 1, 7):
        result = run.to(count)
        if (start, count) == (0, 4):
            die_in_a_save(rank=1)
        run.checkpoints.save_if_due(count)
    assert start == 2
    assert_same_bits(result, Run(3, "unbroken").to(6))
    print("identical", flush=True)
    dist.barrier()
    os._exit(0)


def on_torch(precision="no"):
    AcceleratorState._reset_state(reset_partial_state=True)
    accelerator = Accelerator(cpu=True, mixed_precision=precision, kwargs_handlers=[GLOO])
    if sys.argv[1] == "ddp":
        return accelerator
    plugin = FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type="SHARDED_STATE_DICT")
    if precision != "no":
        plugin.set_mixed_precision(precision)
    # Accelerate turns FSDP on only for accelerators. All that follows from it runs on a CPU too.
    accelerator.state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
    accelerator.state.fsdp_plugin = plugin
    return accelerator


def weights_of(model):
    return {name: whole(param).clone() for name, param in model.named_parameters()}


def matches_one_process():
    stepper = Stepper(model := Net(), RECIPE, accelerator=on_torch())
    assert stepper.engine == sys.argv[1]
    check_against_one_process(stepper, partial(weights_of, model))


def several_modules_match_one_process(calls_prepared):
    """The loop may call the modules that it gave, which under DDP are inside the wrappers."""
    if not calls_prepared and sys.argv[1] != "ddp":
        return
    ours, plain = (torch.nn.ModuleDict({"a": Net(), "b": Net(seed=1)}) for _ in range(2))
    recipe = {"optimizer": {"name": "sgd", "lr": 0.1}}
    stepper = Stepper(dict(ours) if calls_prepared else ours, recipe, accelerator=on_torch())
    called = stepper.model if calls_prepared else ours
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.1)
    for k in range(3):
        batches = [window(4 * k, rank)[0] for rank in range(2)]
        for batch in stepper.accumulate([batches[RANK]] * 2):
            stepper.backward(called["a"](batch) + called["b"](batch))
        stepper.step()
        (sum(net(batch) for net in plain.values() for batch in batches) / 2).backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(weights_of(ours), weights_of(plain))


def mixed_precision_is_accelerates():
    stepper, seen = Stepper(model := Net(), RECIPE, accelerator=on_torch("bf16")), set()
    model.gate.register_forward_hook(lambda module, inputs, output: seen.add(output.dtype))
    assert (step(stepper, window(0, RANK)).skipped, seen) == (False, {torch.bfloat16})


def plain_loop(kind, steps, seed=0, load=None, save=None, **options):
    accelerator, model = on_torch(), Net(seed=seed)
    prepared, optimizer = accelerator.prepare(model, kind(model.parameters(), eps=1e-5, **options))
    if load:
        accelerator.load_state(load)
    for k in steps:
        accelerator.backward(prepared(window(4 * k, RANK)[1]))
        optimizer.step()
        optimizer.zero_grad()
    if save:
        accelerator.save_state(save)
        accelerator.wait_for_everyone()
    return weights_of(model)


def our_optimizer_survives_prepare_save_state_and_load_state():
    loop = partial(plain_loop, stepwell.AdamW, state_bits=8, max_grad_norm=0.5)
    loop(range(2), save="ours")
    assert_same_bits(loop(range(2, 4), seed=1, load="ours"), loop(range(4)))


def shard_state_goes_through_prepare_save_state_and_load_state():
    def stepper_of(sharded, seed=0):
        recipe = stepwell.load_recipe(RECIPE).with_options(shard_state=sharded)
        accelerator = on_torch()
        return Stepper(Net(seed=seed), recipe, accelerator=accelerator), accelerator

    loop = partial(plain_loop, stepwell.AdamW, range(2), max_grad_norm=0.5)
    assert_same_bits(loop(shard_state=True), loop())
    first, accelerator = stepper_of(True)
    step(first, window(0, RANK))
    accelerator.save_state("divided")
    accelerator.wait_for_everyone()
    second, accelerator = stepper_of(False, seed=1)
    accelerator.load_state("divided")
    states = [each.optimizer.state_dict()["state"].items() for each in (first, second)]
    assert_same_bits(*({k: {n: whole(t) for n, t in s.items()} for k, s in e} for e in states))


def a_run_goes_on_from_save_state():
    plain_loop(torch.optim.AdamW, range(2), save="theirs", weight_decay=0)
    recipe = {"optimizer": {"eps": 1e-5, "weight_decay": 0}}
    stepper = Stepper(model := Net(seed=1), recipe, accelerator=on_torch())
    with pytest.warns(StepwellWarning, match="is accelerate's, and does not hold"):
        assert Checkpoints("new", {"model": model, "stepper": stepper}).resume("theirs") == 2
    for k in range(2, 4):
        stepper.backward(stepper.model(window(4 * k, RANK)[1]))
        stepper.step()
    expected = plain_loop(torch.optim.AdamW, range(4), weight_decay=0)
    torch.testing.assert_close(weights_of(model), expected, rtol=0, atol=1e-6)
    assert stepwell.verify_checkpoints("theirs", finite=True) == {Path("theirs").absolute(): []}


if sys.argv[1] == "kill":
    killed_or_not()
if sys.argv[1] == "zero":
    by_stage = zero_skips_a_nan_on_all_ranks, zero_resumes_consolidates_and_exports
    chosen = [
        *(partial(zero_matches_one_process, s, own) for s in (1, 2, 3) for own in (False, True)),
        *(partial(each, stage) for each in by_stage for stage in (1, 2, 3)),
        *(partial(zero_offloads_our_optimizer, stage) for stage in (2, 3)),
        partial(zero_1_sums_bf16_gradients_in_fp32),
        *(partial(zero_sums_a_long_window_in_fp32_or_refuses, stage) for stage in (1, 2, 3)),
        partial(zero_raises_on_all_ranks_for_a_window_that_is_cut_short, 2, (0, 1)),
        partial(zero_raises_on_all_ranks_for_a_window_that_is_cut_short, 3, (1,)),
        partial(zero_refuses_what_cannot_be_right),
        partial(zero_saves_200_megabytes),
        partial(zero_3_never_publishes_placeholders_nor_hangs_on_a_full_disk),
    ]
else:
    chosen = [
        partial(matches_one_process),
        *(partial(several_modules_match_one_process, each) for each in (True, False)),
        partial(mixed_precision_is_accelerates),
        partial(a_long_window_is_summed_in_fp32),
        partial(our_optimizer_survives_prepare_save_state_and_load_state),
        partial(a_run_goes_on_from_save_state),
    ]
    if sys.argv[1] == "ddp":
        chosen.append(partial(shard_state_goes_through_prepare_save_state_and_load_state))
named = {"-".join(map(str, [each.func.__name__, *each.args])): each for each in chosen}
run_scenarios({n: each for n, each in named.items() if any(p in n for p in sys.argv[2:] or [""])})
