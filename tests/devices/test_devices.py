"""Other devices than the CPU, as far as stand-ins show them. `gpu/test_cards.py` has the rest."""

import gc
import subprocess
import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from ranks import assert_all_pass, outcomes
from support import TinyModel, assert_same_bits, parameters, run, set_gradients, snapshot
from torch import nn

import stepwell
from stepwell.checkpoint.entries.object import Generators
from stepwell.compat.devices import table_device
from stepwell.kernels.pinned import Slab

HERE = Path(__file__).parent


@pytest.mark.skipif(torch.accelerator.is_available(), reason="torch takes one kind of accelerator")
def test_whole_runs_on_a_device_without_float64():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", HERE / "on_lean.py"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_ranks_on_other_devices(tmp_path, subtests):
    assert_all_pass(outcomes(2, HERE / "on_ranks.py", tmp_path), subtests)


def test_each_of_intels_cards_is_asked_for_float64(monkeypatch):
    def properties(device):
        return SimpleNamespace(has_fp64=device.index == 1)

    monkeypatch.setattr(torch.xpu, "get_device_properties", properties)
    names = "xpu:0", "xpu:1", "mps:0", "cuda:1"
    homes = [str(table_device.__wrapped__(torch.device(name))) for name in names]
    assert homes == ["cpu", "xpu:1", "cpu", "cuda:1"]


@pytest.mark.parametrize("module", [torch.cuda, torch.xpu], ids=["cuda", "xpu"])
def test_a_capture_that_would_miss_the_update_is_refused(module, monkeypatch):
    optimizer = run(stepwell.AdamW(params := parameters(), capturable=True), [0])
    set_gradients(1, params)
    before = snapshot(optimizer)
    monkeypatch.setattr(module, "is_initialized", lambda: True)
    monkeypatch.setattr(module, "is_current_stream_capturing", lambda: True)
    with pytest.raises(stepwell.OptimizerError, match="would miss the update on cpu"):
        optimizer.step()
    assert_same_bits(snapshot(optimizer), before)


@pytest.mark.parametrize("release", [False, True])
def test_the_warm_up_before_a_capture_leaves_no_trace(release, monkeypatch):
    """The stand-in for a graph runs its work at once, which must then make one ordinary step."""
    for name in ("CUDAGraph", "Stream", "current_stream"):
        monkeypatch.setattr(torch.cuda, name, Mock())
    for name in ("graph", "stream"):
        monkeypatch.setattr(torch.cuda, name, lambda *given, **named: nullcontext())
    monkeypatch.setattr("stepwell.stepper.capture._why_not", lambda *given: None)
    fork = partial(torch.random.fork_rng, [])
    monkeypatch.setattr(torch.random, "fork_rng", lambda *given, **named: fork())
    results = []
    for captures in (True, False):
        model = TinyModel(dropout=0.5)
        model.block[2] = nn.BatchNorm1d(8)
        recipe = {"optimizer": {"capturable": True, "gradient_release": release}}
        stepper = stepwell.Stepper(model, recipe)

        def work(stepper=stepper):
            for batch in stepper.accumulate([torch.arange(12)], weight=len):
                stepper.backward(stepper.model(batch))

        work(), stepper.step()
        if captures:
            stepper.capture(work)
            assert stepper.tokens_seen == 12
        else:
            work(), stepper.step()
        results.append([dict(model.state_dict()), snapshot(stepper.optimizer), torch.rand(3)])
    assert_same_bits(*results)


def test_on_rocm_torch_pins_the_state_and_it_outlasts_the_kernels(monkeypatch):
    card, zeros, events = torch.device("cuda:1"), torch.zeros, []

    def pinned_zeros(*size, pin_memory, **named):
        events.append(pin_memory)
        return zeros(*size, **named)

    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch, "zeros", pinned_zeros)
    monkeypatch.setattr(torch.cuda, "synchronize", events.append)
    with Slab(1024) as slab:
        row = slab.zeros((2, 3), torch.int8, (1, 2), user=card).detach()[0]
    gc.collect()
    assert (row.stride(), row.tolist(), events) == ((2,), [0, 0, 0], [True])
    del row
    assert events == [True, card]


@pytest.mark.parametrize("module", [torch.cuda, torch.xpu], ids=["cuda", "xpu"])
def test_a_generator_follows_its_rank_to_another_card(module, monkeypatch):
    restored = {}
    monkeypatch.setattr(module, "is_initialized", lambda: True)
    monkeypatch.setattr(module, "device_count", lambda: 2)
    monkeypatch.setattr(module, "get_rng_state_all", lambda: ["idle", "used"])
    monkeypatch.setattr(module, "set_rng_state", lambda state, at: restored.update({at: state}))
    monkeypatch.setattr(module, "current_device", lambda: 1)
    state = Generators().state_dict()
    monkeypatch.setattr(module, "current_device", lambda: 0)
    Generators().load_state_dict(state)
    assert restored == {0: "used", 1: "idle"}
