"""Ctrl-C at any line, signal handlers, failed resumes, and folders that will not go."""

import errno
import gc
import os
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import pytest
import torch
import writers
from writers import Filled

import stepwell
from stepwell import CheckpointError, Checkpoints, StepwellWarning
from stepwell.checkpoint.stores.paths import ChangedError

slow = pytest.mark.slow


def traced(work, at_line, within="checkpoint"):
    """Run `work`, and call `at_line(place)` before each line in a folder of stepwell's."""

    folder = str(Path(stepwell.__file__).parent / within)

    def trace(frame, event, argument):
        if not frame.f_code.co_filename.startswith(folder):
            return None
        if event == "line":
            at_line((frame.f_code.co_filename, frame.f_lineno))
        return trace

    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(None)


@pytest.mark.parametrize(
    ("place", "stride"),
    [("disk", 25), *(pytest.param(*each, marks=slow) for each in [("disk", 1), ("minio", 35)])],
    indirect=["place"],
)
@pytest.mark.parametrize("background", [False, True])
@pytest.mark.filterwarnings("ignore:.*never committed")
def test_an_interrupt_at_any_line_loses_nothing_and_an_emergency_save_works(
    place, background, stride
):
    lines = {}
    with place.checkpoints(model := Filled(1), keep=1, background=background) as checkpoints:

        def save():
            checkpoints.save(int(model.value))
            checkpoints.wait()

        save()
        model.fill(2)
        traced(save, lines.setdefault)
        for step, line in enumerate(list(lines)[::stride], 3):

            def interrupt(place, line=line):
                if place == line:
                    raise KeyboardInterrupt

            model.fill(step)
            with suppress(KeyboardInterrupt):
                traced(save, interrupt)
            if step % 2:  # otherwise the emergency save meets the first one still under way
                assert place.resume() in [(step - 1, step - 1), (step, step)], line
            save()
            assert place.resume() == (step, step), line
            assert set(place.folders()) - {".lease"} == {f"checkpoint-{step}"}, line
    assert len(lines) > 200


def test_a_second_checkpoints_waits_for_a_save_that_is_under_way(disk, monkeypatch):
    began, release, fsync = threading.Event(), threading.Event(), os.fsync
    first = disk.save(1).checkpoints(Filled(2), keep=1, background=True)
    second = disk.checkpoints(Filled(3), keep=1)
    for each in (first, second):
        each.resume()
    first.save_if_due(1)
    monkeypatch.setattr(os, "fsync", lambda fd: (began.set(), release.wait(30), fsync(fd)))
    first.save(2)
    assert began.wait(30)
    threading.Timer(0.1, release.set).start()
    with pytest.raises(CheckpointError, match="checkpoint-2 from another run"):
        second.save(3)
    first.wait()
    assert disk.folders() == ["checkpoint-2"]


def test_a_signal_handler_cannot_save_inside_a_save(disk):
    refusals = []

    def handler(number, frame):
        with pytest.raises(CheckpointError, match="under way in this thread") as refusal:
            checkpoints.save(2)
        refusals.append(refusal)

    earlier = signal.signal(signal.SIGUSR2, handler)
    try:
        with disk.checkpoints(Filled(2), keep=1) as checkpoints:
            with disk.before_each_change(lambda: signal.raise_signal(signal.SIGUSR2)):
                checkpoints.save(2)
            assert refusals
    finally:
        signal.signal(signal.SIGUSR2, earlier)
    assert disk.resume() == (2, 2)


def test_an_interrupted_optimizer_step_refuses_the_save_and_nothing_changes(disk):
    model = Filled()
    optimizer = stepwell.SGD([{"params": [each]} for each in model], lr=1, backend="reference")
    for param in model:
        param.grad = torch.ones_like(param)

    def interrupt(place):
        if model[0][0] != 0:
            raise KeyboardInterrupt

    state = {"model": model, "optimizer": optimizer}
    with Checkpoints(disk.root, state, keep=1, background=True) as checkpoints:
        checkpoints.save(1)
        checkpoints.wait()
        before = disk.contents()
        with pytest.raises(KeyboardInterrupt):
            traced(optimizer.step, interrupt, within="")
        with pytest.raises(stepwell.OptimizerError, match="a step was interrupted"):
            checkpoints.save(2)
        assert disk.contents() == before
        checkpoints.save(checkpoints.resume() + 1)


class Loader:
    __slots__ = ("error",)  # so it has no weak references

    def __init__(self):
        self.error = None

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        if self.error:
            raise self.error


@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
def test_half_loaded_state_cannot_be_saved_until_a_resume_succeeds(disk, tmp_path, error):
    state = {"model": Filled(), "data": Loader()}
    with Checkpoints(disk.root, state, keep=1) as checkpoints:
        checkpoints.save(1)
        state["data"].error = error
        with pytest.raises(error):
            checkpoints.resume()
        for each in (checkpoints, Checkpoints(tmp_path / "other", state)):
            with pytest.raises(CheckpointError, match="'model', 'data', which a failed resume"):
                each.save(2)
        checkpoints.resume(weights_only=True)
        with pytest.raises(CheckpointError, match="save 'data', which"):
            checkpoints.save(2)
        state["data"].error = None
        checkpoints.save(checkpoints.resume() + 1)
    assert disk.folders() == ["checkpoint-2"]


def test_a_resume_that_is_refused_before_it_loads_leaves_the_state_savable(disk, tmp_path):
    checkpoints = Checkpoints(tmp_path / "other", {"model": Filled(size=5)})
    with pytest.raises(CheckpointError, match="another model"):
        checkpoints.resume(disk.save(1).root)
    assert checkpoints.save(1).is_dir()


@pytest.mark.parametrize("operation", ["unlink", "rename"])
@pytest.mark.parametrize("background", [False, True])
def test_a_folder_that_will_not_go_is_one_warning_and_goes_later(
    disk, monkeypatch, operation, background
):
    real = vars(os)[operation]

    def refuse(path, *others, **options):
        if str(path).endswith((".nfs001", "/checkpoint-1")):
            raise OSError(errno.EBUSY, os.strerror(errno.EBUSY))
        real(path, *others, **options)

    with disk.checkpoints(Filled(), keep=1, background=background) as checkpoints:
        path, _ = checkpoints.save(1), checkpoints.wait()
        (path / ".nfs001").touch()
        monkeypatch.setattr(os, operation, refuse)
        with pytest.warns(StepwellWarning, match="cannot delete.*checkpoint-1.*busy") as warnings:
            _ = [checkpoints.save(step) for step in (2, 3, 4)], checkpoints.wait()
        assert (len(warnings), len(disk.folders())) == (1, 2)
        monkeypatch.undo()
        checkpoints.save(5)
    assert disk.folders() == ["checkpoint-5"]


def test_a_save_goes_on_after_the_whole_folder_was_deleted(disk):
    with disk.checkpoints(Filled(2), keep=2) as checkpoints:
        checkpoints.save(1)
        shutil.rmtree(disk.root)
        checkpoints.save(2)
    assert (disk.folders(), disk.resume()) == (["checkpoint-2"], (2, 2))


def test_a_closed_checkpoints_leaves_no_thread_and_no_descriptor(disk):
    def count():
        gc.collect()
        return len(list(Path("/proc/self/fd").iterdir())), threading.active_count()

    before = disk.save(1, background=True) and count()
    for step in (2, 3, 4):
        disk.save(step, background=True)
    assert count()[0] <= before[0]
    assert count()[1] <= before[1] + 1


@slow
@pytest.mark.parametrize("same_step", [False, True], ids=["pruning", "replacing"])
@pytest.mark.filterwarnings("ignore:.*never committed")
def test_readers_beside_a_live_process_see_no_damage_and_no_mix(disk, same_step):
    ready, values = writers.CONTEXT.Event(), set()
    with writers.process(writers.save_for_ever, disk.root, {"keep": 1}, same_step, ready, 0.002):
        assert ready.wait(120)
        for _ in range(100):
            with suppress(ChangedError):
                assert not any(disk.call(stepwell.verify_checkpoints, finite=True).values())
                assert not any(info.problem for info in disk.call(stepwell.inspect_checkpoints))
            with suppress(ChangedError):
                step, value = disk.resume()
                assert step == (1 if same_step else value) > 0
                values.add(value)
    assert len(values) > 10


@slow
def test_random_kills_and_interrupts_resume_bit_for_bit(minio):
    """A few of each. The benchmark has them all."""
    counts = ["--kills", "4", "--bucket-kills", "8", "--interrupts", "40"]
    command = [sys.executable, "-m", "benchmarks.kills", *counts]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[3], text=True)
    assert output.count("all exact") == 3
