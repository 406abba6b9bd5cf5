"""Runs at `state_bits=4` from the releases that gave a second moment 4-bit codes too.

`python -m releases.four_bits OUT VERSION` saves them, on two ranks and then alone. ARCHIVE
holds what ca55e62 (under 1/) and bff7548 (under 2/) wrote. Never write it again. Beside each run
are digests of its moments, as its own release decoded them.
"""

import json
import os
import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import xxhash
from optim.released import values
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor

import stepwell

ARCHIVE = Path(__file__).with_name("four-bits.tar.xz")
SHAPES = {"matrix": (64, 65), "vector": (4160,)}
ODD_SHAPES = {**SHAPES, "odd": (4097,), "kernel": (16, 29, 3, 3), "column": (4096, 1)}
RULES = {
    "AdamW": {},
    "Adam": {"amsgrad": True},
    "StableAdamW": {},
    "CAME": {},
    "Apollo": {"rank": 64},
    "Muon": {},
    "NorMuon": {},
    "Adafactor": {"relative_step": False},
    "AdEMAMix": {},
    "Prodigy": {},
    "ScheduleFreeAdamW": {},
    "Lion": {},
}
WRAP = {
    "fsdp2": fully_shard,
    "fsdp1": lambda m: FullyShardedDataParallel(
        m, device_id=torch.device("cpu"), use_orig_params=True
    ),
    "flat": lambda m: FullyShardedDataParallel(m, device_id=torch.device("cpu")),
}


class Net(nn.Module):
    """Its gradients span many octaves, and depend on neither the weights nor the input."""

    def __init__(self, shapes=SHAPES):
        super().__init__()
        self.shapes = shapes
        for name, shape in shapes.items():
            self.register_parameter(name, nn.Parameter(torch.zeros(shape)))

    def forward(self, x=None):
        terms = (getattr(self, n) * values(shape, 1) ** 3 for n, shape in self.shapes.items())
        return {"loss": sum(term.sum() for term in terms)}


def bare(rule="AdamW", model=None, bits=4):
    model = Net(ODD_SHAPES if rule == "AdamW" else SHAPES) if model is None else model
    optimizer = vars(stepwell)[rule](model.parameters(), lr=1e-3, state_bits=bits, **RULES[rule])
    return {"model": model, "optimizer": optimizer}


def under_zero(stage):
    from accelerate import Accelerator, DeepSpeedPlugin
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state()
    config = {"zero_optimization": {"stage": stage, "reduce_bucket_size": 1000}}
    plugin = DeepSpeedPlugin(hf_ds_config=config, zero3_init_flag=False)
    recipe = {"optimizer": {"lr": 1e-3, "state_bits": 4}}
    model = Net({"matrix": (130, 65)})
    stepper = stepwell.Stepper(model, recipe, accelerator=Accelerator(deepspeed_plugin=plugin))
    return {"model": stepper.model, "stepper": stepper}


def train(state, steps=2):
    for _ in range(steps):
        loss = state["model"](torch.ones(1))["loss"]
        if "stepper" in state:
            state["stepper"].backward(loss)
            state["stepper"].step()
        else:
            loss.backward()
            state["optimizer"].step()
            state["optimizer"].zero_grad()
    return state


def in_trainer(folder, start=None):
    from transformers import TrainingArguments

    from stepwell.integrations.transformers import Trainer

    arguments = TrainingArguments(folder, max_steps=2, use_cpu=True, report_to=[])
    recipe = {"optimizer": {"lr": 1e-3, "state_bits": 4}}
    run = Trainer(Net(), arguments, train_dataset=[{"x": 0.0}] * 16, recipe=recipe)
    run.train(start)
    return run.optimizer.optimizer


def in_lightning(folder, start=None):
    import lightning

    from stepwell.integrations.lightning import Stepwell

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def training_step(self, batch):
            return self.net()["loss"]

        def configure_optimizers(self):
            return bare(model=self.net)["optimizer"]

    saver = lightning.pytorch.callbacks.ModelCheckpoint(folder, "last")
    settings = {"logger": False, "accelerator": "cpu", "max_epochs": 1}
    run = lightning.Trainer(callbacks=[saver, Stepwell()], **settings)
    run.fit(Module(), torch.utils.data.DataLoader([0.0, 0.0]), ckpt_path=start)
    return run.optimizers[0]


def digest(tensor):
    """Of every bit but a zero's sign."""
    part = tensor.to_local() if isinstance(tensor, DTensor) else tensor
    return xxhash.xxh3_64_hexdigest((part + 0.0).contiguous().numpy().tobytes())


def moments(optimizer):
    """Digests of this rank's state, as an optimizer with 32-bit state loads it."""
    held = [param for group in optimizer.param_groups for param in group["params"]]
    params = held or list(optimizer.state)  # between steps, ZeRO-3 empties the groups
    wide = type(optimizer)(params, lr=1e-3, **RULES[type(optimizer).__name__])
    states = {key: optimizer.state.get(param, {}) for key, param in enumerate(params)}
    wide.load_state_dict(wide.state_dict() | {"state": states})
    return [{name: digest(value) for name, value in wide.state[p].items()} for p in params]


def save(folder, state):
    with stepwell.Checkpoints(folder, state) as checkpoints:
        checkpoints.save(2)


def resumed(folder, state, **options):
    with warnings.catch_warnings(action="ignore"), stepwell.Checkpoints(folder, state) as saves:
        assert saves.resume(**options) == 2
    return state


def record_alone(out, version):
    digests = {}
    for rule in RULES if version == 2 else ["AdamW"]:
        model, optimizer = (state := train(bare(rule))).values()
        torch.save((optimizer, optimizer.state_dict()), out / f"{rule}.pt")
        if rule in ("AdamW", "Apollo"):
            save(out / rule, state)
        if rule == "AdamW":
            dcp.save(get_optimizer_state_dict(model, optimizer), checkpoint_id=out / "dcp")
        digests[rule] = moments(optimizer)
    if version == 2:
        digests["trainer"] = moments(in_trainer(out / "trainer"))
        digests["lightning"] = moments(in_lightning(out / "lightning"))
    for name in (name for name in WRAP if (out / name).exists()):
        digests[name] = moments(resumed(out / name, bare(model=Net(), bits=32))["optimizer"])
    return digests


def record_on_ranks(out, version):
    digests = {}
    for name in WRAP if version == 2 else ["fsdp2"]:
        save(out / name, state := train(bare(model=WRAP[name](Net()))))
        digests[name] = moments(state["optimizer"])
        if name == "fsdp2":
            dcp.save(get_optimizer_state_dict(*state.values()), checkpoint_id=out / "fsdp2-dcp")
    for stage in (2, 3):
        save(out / f"zero{stage}", state := train(under_zero(stage)))
        digests[f"zero{stage}"] = moments(state["stepper"].optimizer)
    return digests


if __name__ == "__main__":
    out, version, rank = Path(sys.argv[1]), int(sys.argv[2]), os.environ.get("RANK", "")
    if rank:
        dist.init_process_group("gloo")
    recorded = (record_on_ranks if rank else record_alone)(out, version)
    (out / f"digests{rank}.json").write_text(json.dumps(recorded))
    os._exit(0)
