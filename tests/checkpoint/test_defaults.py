"""With default settings, a run is saved, and its resume is complete."""

import errno
import gc
import math
import os
import signal
import subprocess
import sys
import time

import pytest
import torch
from support import TinyModel, assert_same_bits, llama, python, train
from torch import nn

import stepwell
from stepwell import Best, CheckpointError, Checkpoints, Stepper, StepwellWarning


@pytest.fixture(autouse=True)
def _no_earlier_watcher():
    gc.collect()


def by_hand(model, optimizer):
    model(torch.ones(2, 4)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


@pytest.fixture
def full_disk(monkeypatch):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    return lambda: monkeypatch.setattr(os, "fsync", fail)


@pytest.mark.parametrize("kind", [torch.optim.AdamW, stepwell.AdamW])
def test_a_loop_without_a_stepper_saves_its_last_step(tmp_path, on_disk, kind):
    model = nn.Linear(4, 4)
    optimizer = kind(model.parameters())
    with Checkpoints(tmp_path, {"model": model, "optimizer": optimizer}, every=5) as checkpoints:
        for step in range(1, 8):
            by_hand(model, optimizer)
            checkpoints.save_if_due(step)
    assert on_disk() == ["checkpoint-5", "checkpoint-7"]


def test_a_loop_that_breaks_before_its_save_if_due_saves_the_steppers_step(new_run, on_disk):
    run = new_run()
    with run.checkpoints as checkpoints:
        checkpoints.save_if_due(train(run.stepper, 1)[0].step)
        train(run.stepper, 1)
    assert on_disk() == ["checkpoint-2"]


def test_weights_that_changed_after_the_loop_are_not_saved_as_its_step(tmp_path, on_disk):
    model = nn.Linear(4, 4)
    with (
        pytest.warns(StepwellWarning, match="last step is not saved: the state has changed"),
        Checkpoints(tmp_path, {"model": model}) as checkpoints,
    ):
        checkpoints.save_if_due(1)
        nn.init.zeros_(model.weight)
    assert on_disk() == []


def test_without_a_cadence_it_saves_every_half_hour(new_run, monkeypatch):
    now = [0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    with new_run().checkpoints as checkpoints:
        due = [now[0] for now[0] in range(600, 4000, 600) if checkpoints.save_if_due(now[0])]
    assert due == [1800, 3600]


def test_a_process_that_never_calls_save_if_due_dies_at_once(tmp_path):
    code = (
        "import os, sys, time, stepwell; saves = stepwell.Checkpoints(sys.argv[1], {}); "
        "saves.resume(); saves.save(1); os.kill(os.getpid(), 15); time.sleep(60)"
    )
    assert subprocess.run([sys.executable, "-c", code, tmp_path]).returncode == -signal.SIGTERM


def test_sigterm_saves_each_checkpoints_of_a_loop_and_none_of_an_earlier_one(tmp_path, on_disk):
    earlier, *both = (Checkpoints(tmp_path / name, {}) for name in "abc")
    earlier.save_if_due(1)
    with pytest.raises(SystemExit, match="143"), both[0], both[1]:
        for step in range(1, 9):
            if step == 3:
                signal.raise_signal(signal.SIGTERM)
            for each in both:
                each.save_if_due(step)
    assert [on_disk(tmp_path / name) for name in "abc"] == [[], *[["checkpoint-3"]] * 2]
    earlier.close()


def test_sigterm_saves_though_a_logger_and_the_save_before_have_failed(
    new_run, on_disk, full_disk, monkeypatch
):
    run = new_run(every=2, background=True, loggers=[logger := stepwell.JSONLinesLogger()])
    with (
        pytest.warns(StepwellWarning) as said,
        pytest.raises(SystemExit, match="143"),
        run.checkpoints as checkpoints,
    ):
        checkpoints.log(1, {"loss": 1})
        checkpoints.save_if_due(1)
        logger.flush = lambda: None
        full_disk()
        checkpoints.save_if_due(2)
        for _ in range(1000):  # training goes on, and hears of it
            checkpoints.save_if_due(3)
            time.sleep(0 if said else 0.01)
        monkeypatch.undo()
        logger.flush = lambda: 1 / 0
        signal.raise_signal(signal.SIGTERM)
        checkpoints.save_if_due(3)
    assert [name for name in on_disk() if "checkpoint" in name] == ["checkpoint-3"]
    assert "No space left" in str(said[0].message)
    assert "JSONLinesLogger failed" in str(said[1].message)


def test_a_failed_background_save_is_reported_without_a_with_block(tmp_path):
    printed = python(
        """
        import resource, sys, torch, stepwell
        sys.stderr = sys.stdout
        state = {"model": torch.nn.Linear(300, 300)}
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        stepwell.Checkpoints(sys.argv[1], state, background=True).save(1)
        """,
        tmp_path,
    )
    assert "the last background save failed" in printed
    assert "File too large" in printed


def test_what_an_optimizer_trains_is_saved_though_the_state_does_not_name_it(tmp_path):
    def build(seed):
        torch.manual_seed(seed)
        model, scale = (
            nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)),
            nn.Parameter(torch.rand(3)),
        )
        state = {"stepper": Stepper(model, {}), "other": torch.optim.Adam([scale])}
        return model, scale, state

    model, scale, state = build(0)
    state["stepper"].backward(model(torch.randn(5, 4)).abs().mean() * scale.sum())
    for each in state.values():
        each.step()
    Checkpoints(tmp_path, state).save(1)
    again, its_scale, state = build(1)
    assert Checkpoints(tmp_path, state).resume() == 1
    assert_same_bits([again.state_dict(), its_scale], [model.state_dict(), scale])


def test_a_resume_restores_what_the_run_froze_but_not_what_the_script_now_sets(tmp_path):
    def build():
        model = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(3)))
        model[0].requires_grad_(False)
        return model

    with Checkpoints(tmp_path, {"model": (model := build())}) as checkpoints:
        model[0].requires_grad_(True)
        model[1].requires_grad_(False)
        checkpoints.save(1)
    for step in (2, 3):  # it is remembered through a later save too
        (model := build())[2].requires_grad_(False)
        with Checkpoints(tmp_path, {"model": model}) as checkpoints:
            checkpoints.resume()
            checkpoints.save(step)
        assert [param.requires_grad for param in model.parameters()] == [True, False, False]


@pytest.mark.parametrize("weights_only", [False, True])
def test_a_model_built_on_the_meta_device_resumes(tmp_path, weights_only):
    model, tokens = llama(initializer_range=1.0), torch.arange(20)[None]
    Checkpoints(tmp_path, {"model": model}).save(1)
    with torch.device("meta"):
        again = llama()
    for buffer in again.to_empty(device="cpu").buffers():
        buffer.zero_()
    Checkpoints(tmp_path, {"model": again}).resume(tmp_path, weights_only=weights_only)
    assert_same_bits(again(tokens).logits, model(tokens).logits)


def test_a_model_with_another_rotary_base_keeps_its_own_frequencies(tmp_path):
    Checkpoints(tmp_path, {"model": llama()}).save(1)
    longer = llama(rope_parameters={"rope_type": "default", "rope_theta": 1e6})
    before = longer.model.rotary_emb.inv_freq.clone()
    Checkpoints(tmp_path, {"model": longer}).resume()
    assert_same_bits(longer.model.rotary_emb.inv_freq, before)


def test_a_save_that_would_drop_an_entry_is_refused_unless_it_is_given_up(new_run, tmp_path):
    new_run().save_at(1)
    state = {"model": TinyModel(torch.bfloat16)}
    with Checkpoints(tmp_path, state, keep=1, at_end=False) as checkpoints:
        with pytest.warns(StepwellWarning, match="also holds 'stepper'"):
            checkpoints.resume()
        for save in (checkpoints.save, checkpoints.save_if_due):
            with pytest.raises(CheckpointError, match=r"state\['stepper'\] = None"):
                save(2)
        state["stepper"] = None
        assert checkpoints.save(2).is_dir()


def test_a_second_save_of_a_step_keeps_its_metrics_and_added_files(new_run, tmp_path, on_disk):
    run = new_run(keep=1, keep_best=Best("loss")).save_at(1, metrics={"loss": 0.1})
    (tmp_path / "checkpoint-1/eval.json").write_text("{}")
    run.save_at(1).save_at(2, 3, metrics={"loss": 0.9})
    assert on_disk() == ["checkpoint-1", "checkpoint-3"]
    assert (tmp_path / "checkpoint-1/eval.json").read_text() == "{}"


def test_a_mask_of_infinities_does_not_hide_the_last_finite_weights(tmp_path, on_disk):
    model = nn.Linear(4, 4)
    model.register_buffer("mask", torch.full((2,), -math.inf))
    with Checkpoints(tmp_path, {"model": model}, keep=1) as checkpoints:
        for step in range(1, 6):
            nn.init.constant_(model.bias, math.nan if step > 2 else step)
            checkpoints.save(step)
    assert on_disk() == ["checkpoint-2", "checkpoint-5"]


def test_a_root_that_is_a_checkpoint_is_refused(new_run, tmp_path):
    new_run().save_at(1)
    for call in (Checkpoints.resume, lambda each: each.save_if_due(1)):
        with pytest.raises(CheckpointError, match="is a checkpoint, not a run's folder"):
            call(new_run(tmp_path / "checkpoint-1").checkpoints)


def test_a_mount_that_cannot_rename_is_refused_at_the_first_step(new_run, monkeypatch):
    def rename(*arguments, **options):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(os, "rename", rename)
    with pytest.raises(CheckpointError, match=r"cannot commit a checkpoint in .* not implemented"):
        new_run(every=1000).checkpoints.save_if_due(1)
