"""verl's own FSDP engine on two CPU ranks. The argument is the base model's folder.

verl knows only accelerators, so a CPU platform is plugged into its registry.
"""

import contextlib
import gc
import os
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import verl.plugin.platform as platforms
from ranks import run_scenarios
from support import assert_same_bits
from verl.plugin.platform.platform_cuda import PlatformCUDA


class Index(str):
    """verl gives a device's index to `.to()` as it is, and also writes it after a colon."""

    def __format__(self, _):
        return "0"


class Memory:
    """Stands for `torch.cuda`, which verl asks about memory."""

    __isabstractmethod__ = False

    def __getattr__(self, name):
        return lambda *_, **__: (0, 0) if name == "mem_get_info" else 0


class CPU(PlatformCUDA):
    device_name, vendor_name, device_module = "cpu", "any", Memory()

    def is_available(self):
        return False

    def current_device(self):
        return Index("cpu")

    def communication_backend_name(self):
        return "gloo"


platforms.set_platform(CPU())

from tensordict import TensorDict  # noqa: E402
from verl.trainer.config import CheckpointConfig  # noqa: E402
from verl.utils import fsdp_utils, tensordict_utils  # noqa: E402
from verl.workers import config  # noqa: E402
from verl.workers.engine import EngineRegistry  # noqa: E402
from verl.workers.engine.fsdp import transformer_impl  # noqa: E402

import stepwell  # noqa: E402

BASE = sys.argv[1]
FSDP = transformer_impl.FSDP
dist.init_process_group("gloo")
gc.freeze()  # verl collects garbage at each move


def without_syncing(self, *args, original=FSDP.__init__, **kwargs):
    """FSDP1 can broadcast the first weights only on a GPU. Here every rank has loaded them."""
    original(self, *args, **kwargs | {"sync_module_states": False, "param_init_fn": None})


FSDP.__init__ = without_syncing
transformer_impl.get_init_weight_context_manager = lambda **_: contextlib.nullcontext


class Copying(torch.overrides.TorchFunctionMode):
    """Makes `.to()` copy, as it does between two devices."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        more = {"copy": True} if function is torch.Tensor.to else {}
        return function(*args, **(kwargs or {}) | more)


def build(strategy, bits=32, *, ours=False, library="stepwell", lora=0, contents=(), **more):
    torch.manual_seed(0)
    model = config.HFModelConfig(
        path=BASE,
        override_config={"attn_implementation": "sdpa"},
        use_remove_padding=False,
        enable_gradient_checkpointing=False,
        external_lib="stepwell.integrations.verl.switch" if ours else None,
        **({"lora_rank": lora, "target_modules": "all-linear"} if lora else {}),
    )
    optim = config.FSDPOptimizerConfig(
        lr=1e-2,
        optimizer_impl=library,
        clip_grad=0.3,
        total_training_steps=5,
        lr_scheduler_type="cosine",
        override_optimizer_config=({"state_bits": bits} if bits < 32 else {}) | more,
    )
    precision = {"mixed_precision": {"param_dtype": "fp32"}} if bits == 32 else {}
    engine = config.FSDPEngineConfig(strategy=strategy, use_torch_compile=False, **precision)
    assert not engine.use_orig_params
    arguments = model, engine, optim, CheckpointConfig(**dict(contents))
    stock = transformer_impl.FSDPEngineWithLMHead
    made = EngineRegistry.new("language_model", strategy, *arguments) if ours else stock(*arguments)
    made.initialize()
    return made


def loss(model_output, data, dp_group):
    return -model_output["log_probs"].values().mean(), {}


def train(engine, steps, *, moving=False):
    for step in steps:
        tokens = (torch.arange(12).view(2, 6) * (3 + step) + 5 * dist.get_rank()) % 22 + 2
        rows = {"input_ids": tokens, "position_ids": torch.arange(6).expand(2, 6)}
        rows["loss_mask"] = torch.ones_like(tokens)
        nested = partial(torch.nested.as_nested_tensor, layout=torch.jagged)
        batch = TensorDict({key: nested(list(each)) for key, each in rows.items()}, batch_size=2)
        settings = {"use_dynamic_bsz": False, "micro_batch_size_per_gpu": 1, "pad_token_id": 0}
        settings |= {"use_remove_padding": False, "use_fused_kernels": False, "temperature": 1.0}
        tensordict_utils.assign_non_tensor(batch, **settings)
        with engine.train_mode():
            engine.metrics = engine.train_batch(batch, loss)["metrics"]
        engine.lr_scheduler_step()
        if moving:
            before = addresses(engine)
            with Copying():
                fsdp_utils.offload_fsdp_optimizer(engine.optimizer)
                fsdp_utils.load_fsdp_optimizer(engine.optimizer, "cpu")
            assert addresses(engine) != before
    return engine


def local(tensor):
    return tensor.to_local() if isinstance(tensor, dist.tensor.DTensor) else tensor


def addresses(engine):
    values = (each for state in engine.optimizer.state.values() for each in state.values())
    return [local(each).data_ptr() for each in values if isinstance(each, torch.Tensor)]


def shards(engine):
    return [local(param).detach().clone() for param in engine.module.parameters()]


def matches_torchs_adamw(strategy):
    ours = train(build(strategy), range(4))
    assert type(ours.optimizer) is stepwell.AdamW
    stock = train(build(strategy, library="torch.optim"), range(4))
    torch.testing.assert_close(shards(ours), shards(stock), rtol=0, atol=1e-5)


def survives_moves_and_verls_checkpoints(strategy, bits):
    folder, expected = f"stock-{strategy}-{bits}", shards(train(build(strategy, bits), range(4)))
    first = train(build(strategy, bits), range(2), moving=True)
    kinds = {each.dtype for state in first.optimizer.state.values() for each in state.values()}
    assert bool(kinds & {torch.int8, torch.uint8}) == (bits == 8)
    first.save_checkpoint(folder, global_step=2)
    second = build(strategy, bits, ours=bits == 32)  # our manager hands the folder on to verl's
    second.load_checkpoint(folder)
    assert_same_bits(shards(train(second, range(2, 4), moving=True)), expected)


def resumes_from_our_checkpoints(strategy, bits, lora=0):
    root, make = (
        Path(f"ours-{strategy}-{bits}-{lora}"),
        partial(build, strategy, bits, ours=True, lora=lora),
    )
    first = make()
    for step in (1, 2):
        train(first, [step - 1], moving=True)
        first.save_checkpoint(f"{root}/global_step_{step}/actor", None, step, max_ckpt_to_keep=1)
    expected = shards(train(first, range(2, 4)))
    (folder,) = root.glob("*/actor")
    assert {path.suffix for path in folder.glob("*/**/*.*")} <= {".json", ".safetensors"}
    (second := make()).load_checkpoint(str(folder))
    second.save_checkpoint(str(folder), global_step=2)
    assert_same_bits(shards(train(second, range(2, 4))), expected)
    dist.barrier()
    if dist.get_rank() == 0:
        os.truncate(max(folder.rglob("*.safetensors"), key=os.path.getsize), 100)
    dist.barrier()
    with pytest.raises(stepwell.CheckpointError, match=r"no checkpoint in .* is whole"):
        make().load_checkpoint(str(folder))


def saves_a_whole_model(strategy):
    import transformers

    contents = {"save_contents": ["model", "hf_model"], "load_contents": ["model"]}
    first = train(build(strategy, ours=True, contents=contents), range(1))
    first.save_checkpoint(f"whole-{strategy}", global_step=1)
    whole = transformers.AutoModelForCausalLM.from_pretrained(f"whole-{strategy}/checkpoint-1")
    expected = fsdp_utils.get_fsdp_full_state_dict(first.module, False, rank0_only=False)
    for name, weight in expected.items():
        assert torch.equal(whole.state_dict()[name], weight)
    (second := build(strategy, ours=True, contents=contents)).load_checkpoint(f"whole-{strategy}")
    assert_same_bits(shards(second), shards(first))


def saves_in_the_background(strategy):
    """The driver leaves the tracker to the workers, and writes `data.pt` after their calls."""
    root = Path(f"async-{strategy}")
    tracker = root / "latest_checkpointed_iteration.txt"
    make = partial(build, strategy, ours=True, contents={"async_save": True}, monitor_every=2)
    first = make()
    for step in (1, 2):
        train(first, [step - 1])
        assert any(key.startswith("weight_norm/") for key in first.metrics) == (step == 2)
        first.save_checkpoint(f"{root}/global_step_{step}/actor", None, step, max_ckpt_to_keep=1)
        assert (tracker.read_text() if tracker.exists() else "0") == str(step - 1)
        assert (root / "global_step_1/actor").exists()
        dist.barrier()
        if dist.get_rank() == 0:
            torch.save({}, root / f"global_step_{step}/data.pt")
    expected = shards(train(first, range(2, 4)))
    first.checkpoint_manager.wait()
    dist.barrier()
    assert (tracker.read_text(), len(list(root.glob("*/actor")))) == ("2", 1)
    (second := make()).load_checkpoint(f"{root}/global_step_2/actor")
    assert_same_bits(shards(train(second, range(2, 4))), expected)


def takes_options_or_refuses_them(strategy):
    from stepwell.integrations.verl import use_checkpoints

    try:
        use_checkpoints({"roll_back": {}})
        with pytest.raises(stepwell.CheckpointError, match="roll_back cannot apply"):
            build(strategy, ours=True)
        use_checkpoints({"consolidate": True})
        train(build(strategy, ours=True), [0]).save_checkpoint(f"all-{strategy}", global_step=1)
        assert Path(f"all-{strategy}/checkpoint-1/model.safetensors").exists()
    finally:
        use_checkpoints({})


scenarios = {}
for strategy in ("fsdp", "fsdp2"):
    calls = [(matches_torchs_adamw,), (saves_a_whole_model,), (resumes_from_our_checkpoints, 32, 2)]
    calls += [(survives_moves_and_verls_checkpoints, bits) for bits in (32, 8)]
    calls += [(resumes_from_our_checkpoints, 8), (saves_in_the_background,)]
    calls += [(takes_options_or_refuses_them,)]
    for function, *more in calls:
        scenarios[f"{function.__name__} {strategy} {more}"] = partial(function, strategy, *more)
run_scenarios(scenarios)
