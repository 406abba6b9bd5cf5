"""A format-1 checkpoint that two FSDP2 ranks saved, and the files as other programs read them."""

import json
from pathlib import Path

import pytest
import torch
import xxhash
from safetensors.torch import load
from support import assert_same_bits
from torch import nn
from writers import Filled

import stepwell

SHARDED = Path(__file__).parent.parent / "format-1-sharded"
"""Written by version 0.1.0. Never write it again."""


class Whole:
    """The weights and moments, which the ranks also saved gathered."""

    def state_dict(self):
        return {}

    def load_state_dict(self, saved):
        self.saved = saved


def test_a_sharded_checkpoint_of_format_1_opens_whole_and_trains_on(place):
    for path in filter(Path.is_file, SHARDED.rglob("*")):
        place.write(f"checkpoint-2/{path.relative_to(SHARDED).as_posix()}", path.read_bytes())
    model = nn.Sequential(nn.Linear(5, 7), nn.Linear(7, 3))
    stepper = stepwell.Stepper(model, {"optimizer": {"lr": 0.01, "backend": "reference"}})
    state = {"model": model, "stepper": stepper, "whole": Whole()}
    with stepwell.Checkpoints(place.root, state, keep=1, **place.options) as checkpoints:
        with pytest.warns(stepwell.StepwellWarning, match="saved by 2 ranks"):
            assert checkpoints.resume() == 2
        for name, param in model.named_parameters():
            moments = stepper.optimizer.state[param]
            restored = [param.detach(), moments["exp_avg"], moments["exp_avg_sq"]]
            assert_same_bits(restored, state["whole"].saved[name])
        stepper.backward(model(torch.ones(5)).sum())
        checkpoints.save(stepper.step().step)
    assert place.folders() == ["checkpoint-3"]


def test_the_manifest_is_as_documented_and_says_todays_version(place):
    manifest = json.loads(place.save(7).read("checkpoint-7/manifest.json"))
    assert (manifest["version"], "folder" in manifest) == (3, bool(place.options))
    folder = "/".join(filter(None, ["checkpoint-7", manifest.get("folder")]))
    for name, record in manifest["files"].items():
        content = place.read(f"{folder}/{name}")
        assert record == {"size": len(content), "xxh3_128": xxhash.xxh3_128_hexdigest(content)}
    assert_same_bits(load(place.read(f"{folder}/model.safetensors")), dict(Filled(7).state_dict()))
