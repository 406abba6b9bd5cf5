"""Wrappers, dtypes and folders as people have them, and exports that need few files."""

import argparse
import os
from pathlib import Path

import lightning
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import TinyModel, assert_same_bits
from torch import nn

import stepwell
from stepwell import CheckpointError, Checkpoints, export_checkpoint

NEWER = "float8_e8m0fnu", "float8_e4m3fnuz", "float8_e5m2fnuz", "float4_e2m1fn_x2"


class Own(torch.optim.Optimizer):
    def __init__(self, params, held):
        super().__init__(params, {})
        self.held = held

    def state_dict(self):
        return self.held

    def load_state_dict(self, state):
        self.held = state


@pytest.mark.parametrize(
    "held",
    [
        {"state.0.step": torch.tensor(3.0)},
        [{"state": {}, "param_groups": []}],
        {"state": {}, "param_groups": {"inner": 1}},
        {"options": argparse.Namespace(at=Path("a"), edges=torch.eye(2)), "raw": b"1"},
    ],
)
def test_an_optimizer_with_a_state_dict_of_its_own_gets_it_back(tmp_path, held):
    model = nn.Linear(2, 2)
    Checkpoints(tmp_path, {"model": model, "optimizer": Own(model.parameters(), held)}).save(1)
    Checkpoints(
        tmp_path, {"model": model, "optimizer": (own := Own(model.parameters(), {}))}
    ).resume()
    assert repr(own.held) == repr(held)
    assert not any(stepwell.verify_checkpoints(tmp_path, finite=True).values())
    with pytest.raises(CheckpointError, match="another kind of optimizer"):
        Checkpoints(
            tmp_path, {"model": model, "optimizer": torch.optim.SGD(model.parameters())}
        ).resume()


def test_a_fabric_run_resumes_exactly_and_exports_its_masters(tmp_path):
    def run(root, until):
        fabric, model = lightning.Fabric(accelerator="cpu", devices=1), TinyModel(torch.bfloat16)
        model, optimizer = fabric.setup(model, stepwell.AdamW(model.parameters()))
        with Checkpoints(root, {"model": model, "optimizer": optimizer}, background=True) as saves:
            for step in range(saves.resume(), until):
                fabric.backward(model(torch.arange(10)))
                optimizer.step()
                optimizer.zero_grad()
                saves.save(step + 1)
        return {name: optimizer.master(p) for name, p in model.module.named_parameters()}

    run(tmp_path / "a", 2)
    assert_same_bits(masters := run(tmp_path / "a", 4), run(tmp_path / "b", 4))
    (file,) = export_checkpoint(tmp_path / "a", tmp_path / "out", dtype=torch.float32)
    assert_same_bits({name: load_file(file)[name] for name in masters}, masters)


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("name", NEWER)
def test_every_dtype_of_safetensors_loads_saves_and_exports(tmp_path, name, background):
    def built(first):
        bits = torch.arange(first, first + 6, dtype=torch.uint8).view(3, 2).t()
        (model := nn.Module()).register_buffer("scale", bits.view(vars(torch)[name]))
        return model

    expected = built(1).scale.view(torch.uint8).contiguous().view(vars(torch)[name])
    save_file({"scale": expected}, tmp_path / "model.safetensors")
    with Checkpoints(tmp_path / "run", {"model": built(9)}, background=background) as checkpoints:
        checkpoints.resume(tmp_path / "model.safetensors", weights_only=True)
        folder = checkpoints.save(1)
    cast = {} if "fnuz" in name else {"dtype": torch.float32}  # which would ruin packed values
    for file in (
        folder / "model.safetensors",
        *export_checkpoint(folder, tmp_path / "out", **cast),
    ):
        assert_same_bits(load_file(file), {"scale": expected})


def test_an_export_needs_only_the_files_that_it_reads(new_run, tmp_path):
    run = new_run(tmp_path / "run").save_at(1, 2)
    for name in ("state/stepper.safetensors", "state/stepper.json", "generators.json"):
        (tmp_path / "run/checkpoint-2" / name).unlink()
        (file,) = export_checkpoint(tmp_path / "run", tmp_path / Path(name).name)
        assert_same_bits(
            *({k: d[k] for k in load_file(file)} for d in (load_file(file), run.model.state_dict()))
        )
    assert new_run(tmp_path / "new").checkpoints.resume(tmp_path / "run", weights_only=True) == 2
    with pytest.raises(CheckpointError, match=r"stepper\.json is missing"):
        export_checkpoint(tmp_path / "run", tmp_path / "masters", dtype=torch.float32)


def test_an_export_fills_a_linked_or_mounted_folder_and_leaves_it_in_place(new_run, tmp_path):
    new_run(tmp_path / "run").save_at(1)
    (tmp_path / "volume/lost+found").mkdir(parents=True)
    (tmp_path / "volume/.files.staging-0123abcd").mkdir()  # of an export that was killed
    (tmp_path / "out").symlink_to("volume")
    before = (tmp_path / "volume").stat().st_ino
    export_checkpoint(tmp_path / "run", tmp_path / "out")
    assert sorted(os.listdir(tmp_path / "volume")) == ["lost+found", "model.safetensors"]  # noqa: PTH208
    assert ((tmp_path / "out").is_symlink(), (tmp_path / "volume").stat().st_ino) == (True, before)
