"""TRL's trainers on two ranks. The arguments are the base model's folder, and engines."""

import gc
import signal
import sys
from functools import partial
from pathlib import Path

import accelerate
import pytest
import stores
import torch
import transformers
import trl
from accelerate.state import AcceleratorState, DistributedType, PartialState
from ranks import on_all_ranks, run_scenarios
from support import assert_same_bits
from trainer_runs import Signal
from trl_runs import SYNCED, logged, make

from stepwell import StepwellWarning, read_log
from stepwell.distributed.shards import is_dtensor

BASE, *ENGINES = sys.argv[1:]
engine = None
SETTINGS = {"ddp_backend": "gloo", "max_steps": 4, "save_steps": 3}


def use_fsdp2_on_cpu():
    """Accelerate turns FSDP on only for accelerators. All that follows runs on a CPU too."""
    original = accelerate.Accelerator.__init__

    def forced(self, *args, **kwargs):
        original(self, *args, **kwargs)
        if engine != "fsdp2":
            return
        self.state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
        self.state.fsdp_plugin = accelerate.FullyShardedDataParallelPlugin(
            fsdp_version=2,
            state_dict_type="SHARDED_STATE_DICT",
            auto_wrap_policy="transformer_based_wrap",
        )

    accelerate.Accelerator.__init__ = forced


def build(method, out, more=(), **options):
    AcceleratorState._reset_state(reset_partial_state=True)
    settings = SETTINGS | dict(more)
    if engine.startswith("zero"):
        config = dict.fromkeys(["train_micro_batch_size_per_gpu", "gradient_clipping"], "auto")
        config |= {"gradient_accumulation_steps": "auto"}
        config["zero_optimization"] = {
            "stage": int(engine[-1]),
            "stage3_param_persistence_threshold": 10,
        }
        settings |= {"deepspeed": config, "use_cpu": False}
    return make(method, BASE, f"{engine}-{out}", more=settings, **options)


def weights(run):
    params = dict(run.model.named_parameters())
    if engine == "zero3":
        import deepspeed

        with deepspeed.zero.GatheredParameters(list(params.values())):
            return {name: param.detach().clone() for name, param in params.items()}
    return {n: (p.full_tensor() if is_dtensor(p) else p).detach() for n, p in params.items()}


def resumes_exactly(method, **options):
    unbroken = build(method, f"{method}-unbroken", **options)
    unbroken.train()
    wrapper = {"ddp": "DistributedDataParallel", "fsdp2": "FSDP"}.get(engine, "DeepSpeedEngine")
    assert type(unbroken.model_wrapped).__name__.startswith(wrapper)
    assert unbroken.accelerator.num_processes == 2
    expected = weights(unbroken)
    resumed = build(method, method, **options)
    resumed.train(f"{unbroken.args.output_dir}/checkpoint-3")
    assert_same_bits(weights(resumed), expected)
    if method == "SFT":
        stock = build(method, "stock", {"save_strategy": "no"}, library=trl, **options)
        stock.train()
        torch.testing.assert_close(weights(stock), expected, rtol=0, atol=2e-5)
        assert logged(stock, "grad_norm") == pytest.approx(logged(unbroken, "grad_norm"), rel=1e-3)


def passes_over_damage_in_a_bucket():
    with stores.moto() as port:
        port, url = on_all_ranks((port, stores.new_url()))[0]
        options = {"checkpoint_dir": url, "storage_options": stores.s3_options(port)}
        (unbroken := build("SFT", "bucket", **options)).train()
        expected = weights(unbroken)
        if unbroken.is_world_process_zero():
            name = "optimizer.rank1" if engine == "fsdp2" else "optimizer"
            stores.flip_a_bit(port, f"{url}/checkpoint-4", f"{name}.safetensors")
        on_all_ranks(None)
        resumed = build("SFT", "bucket", **options)
        with pytest.warns(StepwellWarning, match="resuming from checkpoint-3|went on"):
            resumed.train(True)
        assert_same_bits(weights(resumed), expected)
        on_all_ranks(None)


class Noting(transformers.TrainerCallback):
    """Every rank writes into the checkpoint, and one of them over a file that it has."""

    def on_save(self, args, state, control, **_):
        folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
        (folder / f"rank{args.process_index}.txt").write_text("mine")
        if state.is_world_process_zero:
            (folder / "model.safetensors").write_text("theirs")
            (folder / "config.json").write_text("{}")


def saves_in_the_background_and_on_sigterm():
    """The signal comes to one rank only."""
    options = {"checkpoints": {"background": True}, "recipe": {"monitor": {"every": 2}}}
    (unbroken := build("SFT", "calm", {"save_steps": 1}, **options)).train()
    callbacks = [Signal(signal.SIGTERM, 2)] if unbroken.args.process_index else []
    with pytest.raises(SystemExit, match="143"):
        build("SFT", "signalled", {"save_steps": 1}, callbacks=callbacks, **options).train()
    resumed = build("SFT", "signalled", recipe=options["recipe"], callbacks=[Noting()])
    resumed.train(True)
    assert_same_bits(weights(resumed), weights(unbroken))
    (again := build("SFT", "again")).train(f"{resumed.args.output_dir}/checkpoint-3")
    assert_same_bits(weights(again), weights(unbroken))
    assert len(list(Path(resumed.args.output_dir).glob("*/rank?.txt"))) == 4
    rows = read_log(resumed.args.output_dir).rows
    assert ["grad_norm/lm_head.weight" in row for row in rows] == [False, True] * 2


def pushes():
    more = {"push_to_hub": True, "hub_model_id": "me/model", "hub_token": "t"}
    run = build("SFT", "pushed", more | {"max_steps": 2, "save_steps": 2})
    run.train()
    run.push_to_hub()
    final = weights(run)
    if run.is_world_process_zero():
        torch.save(final, "final.pt")


if "fsdp2" in ENGINES:
    use_fsdp2_on_cpu()
else:
    import deepspeed.comm.torch

    deepspeed.comm.torch.build_shm_op = lambda: None  # gloo serves, and needs no compiler
    # Without an accelerator, Accelerate would take each of DeepSpeed's ranks for a run of its own.
    PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.NO)
gc.freeze()  # the Trainer collects garbage several times a run
SCENARIOS = {
    "SFT with LoRA": (partial(resumes_exactly, "SFT", lora=True), "ddp fsdp2 zero3"),
    "DPO with a synced reference": (
        partial(resumes_exactly, "DPO", more=SYNCED),
        "fsdp2 zero2 zero3",
    ),
    "GRPO with reused completions": (
        partial(resumes_exactly, "GRPO", more={"num_iterations": 2}),
        "ddp fsdp2 zero3",
    ),
    "damage in a bucket": (passes_over_damage_in_a_bucket, "ddp fsdp2"),
    "a signal, and a callback that writes": (saves_in_the_background_and_on_sigterm, "ddp fsdp2"),
    "a push": (pushes, "fsdp2 zero3"),
}


def on(name, scenario):
    global engine
    engine = name
    scenario()


run_scenarios(
    {
        f"{title} on {name}": partial(on, name, scenario)
        for name in ENGINES
        for title, (scenario, names) in SCENARIOS.items()
        if name in names.split()
    }
)
