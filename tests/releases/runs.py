"""The runs behind format-1.zip and format-2.zip, which `record` made with those releases.

Never record them again. This file uses only what the releases had. Each run is saved after two
steps, and its weights after five are kept beside that.
"""

import shutil
import sys
import tempfile
import warnings
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from optim.released import RULES as FIRST_RULES
from optim.released import values
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict

import stepwell

RULES = FIRST_RULES | {
    "NorMuon": {"lr": 2e-2},
    "Adafactor": {"lr": 1e-2, "relative_step": False},
    "AdEMAMix": {"lr": 1e-2, "ema_decay": 0.9},
    "Prodigy": {"d0": 1e-3},
    "ScheduleFreeAdamW": {"lr": 1e-2, "adaptive_clip": 1.1},
    "MasterCopies": {"lr": 1e-2},
}
COSINE = {"name": "cosine", "total_steps": 8, "warmup_steps": 1}
RECIPES = {
    "muon": {"optimizer": {"name": "muon", "lr": 0.02}, "schedule": COSINE},
    "layers": {
        "optimizer": {"lr": 0.02, "weight_decay": 0.5, "ema_decay": 0.9},
        "groups": [{"match": "*", "layer_decay": 0.5}],
        "skip": {"spike_sigmas": 6, "spike_window": 4},
        "schedule": COSINE,
    },
    "adafactor": {"optimizer": {"name": "adafactor", "lr": 0.01, "relative_step": False}},
    "ademamix": {"optimizer": {"name": "ademamix", "lr": 0.01}},
    "copies": {"optimizer": {"name": "rmsprop", "lr": 0.01, "master_bits": 32}},
}


class Mixture(nn.Module):
    """It has a parameter of each role, and marks of its own."""

    def __init__(self, dtype=torch.float32):
        super().__init__()
        self.pos_embed = nn.Parameter(torch.empty(3, 4))
        self.embed, self.stem = nn.Embedding(5, 4), nn.Conv1d(4, 4, 2)
        self.blocks = nn.Sequential(
            *(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)) for _ in "ab")
        )
        self.experts = nn.Parameter(torch.empty(2, 4, 3))
        self.norm, self.head = nn.BatchNorm1d(4), nn.Linear(4, 2)
        for seed, param in enumerate(self.parameters()):
            param.data = values(param.shape, seed)
        self.to(dtype)

    def no_weight_decay(self):
        return {"pos_embed"}


def small(dtype=torch.bfloat16):
    return nn.ParameterDict({"w": values((9, 8), 0).to(dtype), "b": values((5,), 0).to(dtype)})


def bare(rule, model):
    if rule == "MasterCopies":
        return stepwell.MasterCopies(torch.optim.AdamW(model.parameters(), **RULES[rule]))
    return vars(stepwell)[rule](model.parameters(), max_grad_norm=5.0, **RULES[rule])


def with_stepper(name):
    model = Mixture(torch.bfloat16 if name == "copies" else torch.float32)
    return {"model": model, "stepper": stepwell.Stepper(model, RECIPES[name])}


def with_scheduler(name):
    model, recipe = Mixture(), stepwell.load_recipe(RECIPES[name])
    optimizer = stepwell.build_optimizer(model, recipe)
    scheduler = stepwell.Scheduler(optimizer, recipe)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def train(state, steps):
    """Gives the weights."""
    for step in steps:
        for param in state["model"].parameters():
            param.grad = values(param.shape, 100 + step).to(param.dtype)
        for name in ("stepper", "optimizer", "scheduler"):
            if name in state:
                state[name].step()
    state["model"].zero_grad()
    return {name: param.detach().clone() for name, param in state["model"].named_parameters()}


def distributed_state(model, optimizer, *, flat):
    options = StateDictOptions(flatten_optimizer_state_dict=flat)
    return {"optimizer": get_optimizer_state_dict(model, optimizer, options=options)}


def record_rules(folder, rules):
    for rule in rules:
        state = {"model": (model := small()), "optimizer": (optimizer := bare(rule, model))}
        train(state, range(2))
        torch.save((model, optimizer, optimizer.state_dict()), folder / f"{rule}.pt")
        for flat in (False, True) if rule == "AdamW" else (False,):
            saved = distributed_state(model, optimizer, flat=flat)
            dcp.save(saved, checkpoint_id=folder / f"{rule}-dcp{'-flat' * flat}")
        torch.save(train(state, range(2, 5)), folder / f"{rule}-end.pt")


def record_checkpoints(folder):
    runs = {name: with_stepper(name) for name in RECIPES}
    runs |= {f"bare-{name}": with_scheduler(name) for name in ("muon", "layers")}
    for name, state in runs.items():
        train(state, range(2))
        with stepwell.Checkpoints(folder / name, state) as checkpoints:
            checkpoints.save(2)
        torch.save(train(state, range(2, 5)), folder / f"{name}-end.pt")


def record_hosts(folder):
    import lightning_runs
    from integrations.test_trainer import trainer, weights

    from stepwell.integrations.transformers import Trainer

    (run := trainer(Trainer, folder / "trainer", arguments={"max_steps": 5})).train()
    shutil.rmtree(folder / "trainer/checkpoint-5")
    torch.save(weights(run), folder / "trainer-end.pt")
    lightning_runs.fit("lightning", max_epochs=1, saving={"save_top_k": 0})
    shutil.copytree("lightning", folder / "lightning")
    torch.save(lightning_runs.weights(lightning_runs.fit("whole")), folder / "lightning-end.pt")


def record(version):
    """Run it from an empty folder."""
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(action="ignore"):
        record_rules(folder := Path(scratch), FIRST_RULES if version == 1 else RULES)
        if version == 2:
            record_checkpoints(folder)
            record_hosts(folder)
        shutil.make_archive(Path(__file__).with_name(f"format-{version}"), "zip", folder)


if __name__ == "__main__":
    record(int(sys.argv[1]))
