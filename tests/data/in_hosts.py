"""The loader on two ranks of Accelerate, Fabric and Lightning. Every rank runs this file."""

import lightning
import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning_runs import DATA, SEEN, KilledError, Recording, leg
from ranks import on_all_ranks, run_scenarios

import stepwell
from stepwell import Checkpoints, DataLoader

dist.init_process_group("gloo")
RANKS = {"devices": 2, "strategy": "ddp", "plugins": [TorchElasticEnvironment()]}


def joined(batches):
    return torch.cat([batch for each in zip(*on_all_ranks(batches), strict=True) for batch in each])


def under_accelerate():
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    model, loader = torch.nn.Linear(4, 1), DataLoader(DATA[:9], 2, True)
    model, optimizer, prepared = accelerator.prepare(
        model, stepwell.AdamW(model.parameters()), loader
    )
    assert prepared is loader
    seen, syncs = [], []
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(batch).mean())
            optimizer.step()
            optimizer.zero_grad()
        seen.append(batch), syncs.append(accelerator.sync_gradients)
        if len(seen) == 2:
            accelerator.save_state("accelerate")
    assert (syncs, optimizer.optimizer.skipped_steps) == ([False, True, True], 0)
    alone = stepwell.Topology([dist.new_group([rank]) for rank in range(2)][dist.get_rank()])
    assert torch.equal(joined(seen), next(iter(DataLoader(DATA[:9], 9, True, topology=alone))))
    accelerator.load_state("accelerate")
    assert torch.equal(torch.cat(list(loader)), seen[2])


def under_fabric():
    fabric = lightning.Fabric(accelerator="cpu", **RANKS)
    fabric.launch()
    first, second = fabric.setup_dataloaders(DataLoader(range(9), 2), DataLoader(range(9), 1))
    with Checkpoints("fabric", {"data": first}) as checkpoints:
        seen = [next(iter(first))]
        checkpoints.save(1)
    Checkpoints("fabric", {"data": second}).resume()
    assert joined([*seen, *second]).tolist() == list(range(9))


def under_lightning():
    """It goes on from a run of one process, and is killed for another to go on."""
    options = {**RANKS, "strategy": "ddp_find_unused_parameters_true", "start": "last", "kill": 5}
    with pytest.warns(stepwell.StepwellWarning, match="dropout"), pytest.raises(KilledError):
        leg(2, **options)
    torch.save(joined(SEEN[:-1]), f"seen{dist.get_rank()}.pt")


def predictions_under_lightning():
    trainer = lightning.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False, **RANKS)
    parts = on_all_ranks(trainer.predict(Recording(), DataLoader(DATA[:13], 2)))
    assert sorted(torch.cat([b for part in parts for b in part]).tolist()) == sorted(
        DATA[:13].tolist()
    )


run_scenarios(
    {
        each.__name__: each
        for each in (under_accelerate, under_fabric, under_lightning, predictions_under_lightning)
    }
)
