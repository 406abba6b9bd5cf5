"""Kills, full disks and bad bytes."""

import errno
import json
import os
import random
import shutil
import sys
import threading

import pytest
import torch
import xxhash
from support import TinyModel, assert_same_bits, llama, python

from stepwell import (
    CheckpointError,
    Checkpoints,
    StepwellWarning,
    export_checkpoint,
    verify_checkpoints,
)

posix = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and resource limits")


def flip(path, offset=None):
    data = bytearray(path.read_bytes())
    data[len(data) // 2 if offset is None else offset] ^= 1
    path.write_bytes(data)


def files_in(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize("damage", [flip, lambda path: os.truncate(path, 10), os.unlink])
def test_any_damaged_file_is_named_and_the_older_checkpoint_used(new_run, tmp_path, damage):
    new_run().save_at(1, 2)
    for path in files_in(tmp_path / "checkpoint-2"):
        original = path.read_bytes()
        damage(path)
        with pytest.warns(StepwellWarning, match=f"{path}.*resuming from checkpoint-1"):
            assert new_run().checkpoints.resume() == 1
        with pytest.raises(CheckpointError, match=f"{path}.*try checkpoint-1"):
            new_run().checkpoints.resume(tmp_path / "checkpoint-2")
        path.write_bytes(original)
    assert new_run().checkpoints.resume() == 2


def test_any_flipped_bit_is_caught(new_run, tmp_path):
    new_run().save_at(1, metrics={"loss": 0.1})
    folder = tmp_path / "checkpoint-1"
    for path in files_in(folder):
        offsets = range(path.stat().st_size)
        for offset in (
            offsets if path.name == "manifest.json" else random.Random(0).sample(offsets, 20)
        ):
            flip(path, offset)
            assert path.name in verify_checkpoints(folder)[folder][0]
            flip(path, offset)


def test_emptied_checkpoints_are_passed_over_and_then_set_aside(new_run, tmp_path, on_disk):
    new_run().save_at(1, 2, 3)
    for path in files_in(tmp_path / "checkpoint-2") + files_in(tmp_path / "checkpoint-3"):
        path.write_bytes(b"")
    run = new_run(keep=1)
    with pytest.warns(StepwellWarning) as warnings:
        assert run.checkpoints.resume() == 1
    assert len(warnings) == 2
    with pytest.warns(StepwellWarning, match="set-aside"):
        run.save_at(2)
    assert on_disk() == ["checkpoint-2", "checkpoint-2.set-aside-1", "checkpoint-3.set-aside-1"]
    assert new_run().checkpoints.resume() == 2


def test_with_none_whole_there_is_no_silent_fresh_start(new_run, tmp_path):
    new_run().save_at(1)
    flip(tmp_path / "checkpoint-1/model.safetensors")
    with pytest.raises(CheckpointError, match=r"no checkpoint .* is whole.*model.safetensors"):
        new_run().checkpoints.resume()
    with pytest.raises(CheckpointError, match="absent is not a folder"):
        new_run().checkpoints.resume(tmp_path / "absent")


def rewrite_manifest(folder, old, new):
    """As the format's documentation says."""
    raw = (folder / "manifest.json").read_bytes().replace(old, new)
    digest = xxhash.xxh3_128_hexdigest(raw[45:]).encode()
    (folder / "manifest.json").write_bytes(raw[:13] + digest + raw[45:])


def test_a_newer_format_is_not_taken_for_damage(new_run, tmp_path):
    new_run().save_at(1, 2)
    rewrite_manifest(tmp_path / "checkpoint-2", b'"version": 3', b'"version": 99')
    with pytest.raises(CheckpointError, match=r"format version 99.*upgrade stepwell"):
        new_run().checkpoints.resume()


def test_a_manifest_cannot_lead_outside_its_folder(new_run, tmp_path):
    new_run().save_at(1)
    rewrite_manifest(tmp_path / "checkpoint-1", b'"generators.json"', b'"../generators.json"')
    with pytest.raises(CheckpointError, match="outside the checkpoint"):
        new_run().checkpoints.resume()


@pytest.mark.parametrize(
    "forgery",
    [
        {"folder": "state/", "companions": ["../config.json"]},
        {"folder": "../"},
        {"companions": ["/config.json"]},
        {"files": {"../model.safetensors": {"metadata": {}, "tensors": {}}}},
        {"written": {"model.safetensors": ["../model.safetensors"]}},
    ],
    ids=str,
)
def test_a_layout_cannot_lead_outside_its_folder_or_the_exports(tmp_path, forgery):
    with Checkpoints(tmp_path / "run", {"model": llama()}) as checkpoints:
        folder = checkpoints.save(1)
    old = (path := folder / "layouts/model.json").read_bytes()
    new = json.dumps(json.loads(old) | forgery, separators=",:").encode().ljust(len(old))
    path.write_bytes(new)
    rewrite_manifest(folder, *(xxhash.xxh3_128_hexdigest(each).encode() for each in (old, new)))
    with pytest.raises(CheckpointError, match="outside the checkpoint"):
        export_checkpoint(folder, tmp_path / "out")
    assert [each.name for each in tmp_path.iterdir()] == ["run"]


def test_everything_is_flushed_before_the_rename_and_pruned_after(new_run, tmp_path, monkeypatch):
    run, events = new_run(keep=1).save_at(1), []
    fsync, rename = os.fsync, os.rename
    monkeypatch.setattr(os, "fsync", lambda fd: (events.append(os.fstat(fd).st_ino), fsync(fd)))
    monkeypatch.setattr(os, "rename", lambda a, b: (events.append(str(b)), rename(a, b)))
    folder = run.save_at(2).checkpoints.root / "checkpoint-2"
    commit = events.index(str(folder))
    assert set(events[:commit]) == {path.stat().st_ino for path in (folder, *folder.rglob("*"))}
    assert events[commit + 1] == tmp_path.stat().st_ino
    assert ".checkpoint-1.deleting" in events[commit + 2]


KILLED_AT_EACH_OPERATION = """
    import itertools, os, shutil, signal, sys, warnings, torch, stepwell
    from pathlib import Path

    torch.set_num_threads(1)
    base, step, background = Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3] == "True"
    model = torch.nn.Linear(2, 2)

    def save(checkpoints, step, value):
        model.bias.data.fill_(value)
        checkpoints.save(step)
        checkpoints.wait()

    def die_at(operation):
        count = itertools.count()
        def tick(*_):
            if next(count) == operation:
                os.kill(os.getpid(), signal.SIGKILL)
        events = {"open", "os.mkdir", "os.rename", "os.remove", "os.rmdir"}
        sys.addaudithook(lambda event, _: event in events and tick())
        fsync = os.fsync
        os.fsync = lambda descriptor: (tick(), fsync(descriptor))

    for operation in itertools.count():
        root = base / str(operation)
        checkpoints = stepwell.Checkpoints(root, {"model": model}, keep=1, background=background)
        save(checkpoints, 20, 1)
        checkpoints.close()
        if not (child := os.fork()):
            die_at(operation)
            save(checkpoints, step, 2)
            os._exit(0)
        status = os.waitpid(child, 0)[1]
        with warnings.catch_warnings(record=True) as seen:
            checkpoints = stepwell.Checkpoints(root, {"model": model}, keep=1)
            print(checkpoints.resume(), int(model.bias[0]), end=" ")
        print(any("never committed" in str(warning.message) for warning in seen))
        save(checkpoints, 40, 3)
        assert set(os.listdir(root)) - {".lock"} == {"checkpoint-40"}, os.listdir(root)
        if status == 0:
            break
        assert os.WTERMSIG(status) == signal.SIGKILL
"""


@posix
@pytest.mark.parametrize(("step", "background"), [(30, False), (30, True), (20, False)])
def test_a_kill_at_every_file_operation_leaves_the_old_or_the_new(tmp_path, step, background):
    """With keep=1, for a new step and for one that replaces the only checkpoint."""
    outcomes = python(KILLED_AT_EACH_OPERATION, tmp_path, step, background).splitlines()
    assert len(outcomes) > 25
    assert list(dict.fromkeys(outcomes)) == ["20 1 False", "20 1 True", f"{step} 2 False"]


@pytest.mark.parametrize("background", [False, True])
def test_a_full_disk_at_any_flush_is_named_and_loses_nothing(
    new_run, on_disk, monkeypatch, background
):
    run = new_run(keep=1, background=background).save_at(1)
    run.checkpoints.wait()
    fsync = os.fsync
    for failing in range(8):
        calls = iter(range(100))

        def full(descriptor, calls=calls, failing=failing):
            if next(calls) == failing:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            fsync(descriptor)

        monkeypatch.setattr(os, "fsync", full)
        with pytest.raises(CheckpointError, match=": No space left"), run.checkpoints:
            run.save_at(2)
        assert (on_disk(), new_run().checkpoints.resume()) == (["checkpoint-1"], 1)
    monkeypatch.undo()
    run.save_at(2).checkpoints.wait()
    assert on_disk() == ["checkpoint-2"]


@posix
def test_a_write_that_the_system_cuts_short_loses_nothing(tmp_path):
    printed = python(
        """
        import os, resource, sys, torch, stepwell
        state = {"model": torch.nn.Linear(300, 300)}
        checkpoints = stepwell.Checkpoints(sys.argv[1], state, keep=1)
        checkpoints.save(1)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        try:
            checkpoints.save(2)
        except stepwell.CheckpointError as error:
            print(error, sorted(os.listdir(sys.argv[1])), checkpoints.resume())
        """,
        tmp_path,
    )
    assert "File too large" in printed
    assert printed.endswith("['.lock', 'checkpoint-1'] 1\n")


def test_a_background_save_holds_the_values_at_the_time_of_the_call(new_run, tmp_path, monkeypatch):
    release, fsync = threading.Event(), os.fsync

    def held_back(descriptor):
        assert threading.current_thread() is threading.main_thread() or release.wait(30)
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", held_back)
    run = new_run(background=True).save_at(3)
    with torch.no_grad():
        for param in run.model.parameters():
            for tensor in (param, *run.stepper.optimizer.state[param].values()):
                tensor.add_(1)
    assert not (tmp_path / "checkpoint-3").exists()
    release.set()
    run.checkpoints.wait()
    run.checkpoints.resume()
    assert_same_bits(run.state(), new_run(tmp_path / "other").save_at(3).state())


def test_restored_tensors_do_not_depend_on_the_files(new_run, tmp_path):
    expected = new_run().save_at(1).state()
    run = new_run(seed=1)
    run.checkpoints.resume()
    for path in files_in(tmp_path):
        path.write_bytes(bytes(path.stat().st_size))
    shutil.rmtree(tmp_path)
    assert_same_bits(run.state(), expected)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda root: Checkpoints(root, {"data": [1]}), "state_dict"),
        (lambda root: Checkpoints(root, {"../up": TinyModel()}), "cannot name a file"),
        (lambda root: Checkpoints(root, {}, keep=0), "keep=0"),
        (lambda root: Checkpoints(root, {}, every=0.5), "every=0.5"),
        (lambda root: Checkpoints(root, {}).save(-1), "step -1"),
        (lambda root: Checkpoints(root, {}).save(1.5), "step=1.5"),
        (lambda root: Checkpoints(root, {}).save(1, {"loss": "low"}), "metric 'loss'"),
        (lambda root: Checkpoints(f"{__file__}/run", {}), "is a file"),
    ],
)
def test_bad_arguments_are_named(tmp_path, mistake, message):
    with pytest.raises(CheckpointError, match=message):
        mistake(tmp_path)
