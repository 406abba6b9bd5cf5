"""What must not grow with a run's age, and the limits on what a checkpoint may hold."""

import json
import multiprocessing
import os
import struct
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors import SafetensorError
from safetensors.torch import load, save
from writers import Filled

import stepwell
from stepwell import Best, CheckpointError, Checkpoints, StepwellWarning
from stepwell.checkpoint.format.tensors import read_tensors
from stepwell.checkpoint.policy import SavePolicy
from stepwell.logs import history


@pytest.mark.parametrize("limits", [{}, {"keep": 1, "keep_every": 2, "keep_best": Best("loss")}])
def test_a_save_does_not_look_at_the_checkpoints_that_are_kept(disk, monkeypatch, limits):
    with disk.checkpoints(Filled(), **limits) as checkpoints:
        for step in range(2, 12, 2):
            checkpoints.save(step, {"loss": step})
        touched = []

        def watched(operation):
            def run(path, *arguments, **options):
                touched.append(str(path))
                return operation(path, *arguments, **options)

            return run

        monkeypatch.setattr(os, "scandir", watched(os.scandir))
        monkeypatch.setattr(Path, "open", watched(Path.open))
        checkpoints.save(12, {"loss": 12})
        monkeypatch.undo()
    assert all("checkpoint-12" in path for path in touched)
    assert len(disk.folders()) == 6


def test_a_checkpoint_that_is_deleted_by_hand_no_longer_counts_as_kept(disk):
    with disk.checkpoints(Filled(), keep=2) as checkpoints:
        checkpoints.save(1)
        checkpoints.save(2).rename(f"{disk.root}/mine")
        os.utime(disk.root, (0, 0))  # the clock's tick may be longer than this test
        checkpoints.save(3)
    assert disk.folders() == ["checkpoint-1", "checkpoint-3", "mine"]


@pytest.mark.parametrize("rows", [0, 1, 256, 257, 513, 3000])
def test_a_long_log_is_encoded_as_it_grows_and_reads_back(disk, monkeypatch, rows):
    with disk.checkpoints(Filled()) as checkpoints:
        for step in range(rows):
            checkpoints.log(step, {"loss": step / 7})
            checkpoints.log(step, {"lr": 0.5})
        encoded, encode = [], history._rows
        monkeypatch.setattr(history, "_rows", lambda rows: (encoded.extend(rows), encode(rows))[1])
        checkpoints.save(rows)
        assert len(encoded) <= 256
        checkpoints.resume()
        folder = checkpoints.save(rows + 1, {"loss": 1})
    expected = [{"loss": step / 7, "step": step, "lr": 0.5} for step in range(rows)]
    state = json.loads((folder / "trainer_state.json").read_text())
    assert state["log_history"] == [*expected, {"loss": 1, "step": rows + 1}]


def test_every_saves_when_the_step_jumps_past_a_multiple_also_after_a_resume(disk):
    def saved(steps):
        with disk.checkpoints(Filled(), every=10) as checkpoints:
            checkpoints.resume()
            return [step for step in steps if checkpoints.save_if_due(step)]

    assert saved(range(3, 28, 3)) == [12, 21]
    assert saved([24, 27, 30, 30, 33, 75]) == [30, 75]


@given(st.integers(1, 12), st.lists(st.integers(1, 30), max_size=20))
def test_each_multiple_is_followed_by_one_save(every, jumps):
    cadence, step = SavePolicy(every, None, None, False, None, lambda: None), 0
    for jump in jumps:
        passes = any(each % every == 0 for each in range(step + 1, step + jump + 1))
        step += jump
        assert cadence.by_progress(step) == passes


def test_a_huge_manifest_is_damage_and_is_not_read(disk):
    os.truncate(f"{disk.save(1, 2).root}/checkpoint-2/manifest.json", 2**40)
    with pytest.warns(StepwellWarning, match=r"manifest.json has .* over the limit of 67,108,864"):
        assert disk.resume() == (1, 1)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("model.safetensors.index.json", None, "over the limit"),
        ("model.safetensors.index.json", b"[" * 100_000, "nested too deeply"),
        ("model.safetensors", struct.pack("<Q", 2**39), "header would be"),
        ("model.safetensors", struct.pack("<Q", 100_000) + b"[" * 100_000, "is damaged"),
    ],
    ids=["huge index", "deep index", "huge header", "deep header"],
)
def test_a_huge_or_deep_index_or_header_is_refused(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content or b"")
    if len(content or b"") < 100:
        os.truncate(tmp_path / name, 2**40)
    assert message in stepwell.verify_checkpoints(tmp_path)[tmp_path][0]


class Holder:
    def __init__(self, value):
        self.value = value

    def state_dict(self):
        return self.value

    def load_state_dict(self, value):
        self.value = value


@pytest.mark.parametrize("wrap", [lambda v: [v], lambda v: {1: v}, lambda v: (v,)])
def test_whatever_depth_is_saved_resumes_and_a_deeper_one_is_refused(tmp_path, wrap):
    value = 7
    for _ in range(100):
        value = wrap(value)
    checkpoints = Checkpoints(tmp_path, {"deep": (holder := Holder(value))})
    checkpoints.save(1)
    holder.value = wrap(value)
    with pytest.raises(CheckpointError, match=r"deep\[.*more than 100 levels"):
        checkpoints.save(2)
    assert (checkpoints.resume(), holder.value) == (1, value)


def test_a_state_that_holds_itself_is_refused(tmp_path):
    (value := []).append(value)
    with pytest.raises(CheckpointError, match="holds itself"):
        Checkpoints(tmp_path, {"loop": Holder(value)}).save(1)


@pytest.mark.parametrize("depth", [101, 700, 100_000])
@pytest.mark.parametrize("name", ["config.json", "trainer_state.json"])
def test_another_tools_deep_json_is_refused(tmp_path, name, depth):
    (folder := tmp_path / "theirs").mkdir()
    (folder / "model.safetensors").write_bytes(save({"weight": torch.ones(1)}))
    (folder / name).write_text('{"text_config":' * depth + "1" + "}" * depth)
    with pytest.raises(CheckpointError, match=f"{name} is nested too deeply: over 100"):
        stepwell.export_checkpoint(folder, tmp_path / "out")


def test_an_archive_that_holds_itself_is_damage(tmp_path):
    (loop := []).append(loop)
    torch.save({"weight": torch.ones(1), "loop": loop}, tmp_path / "pytorch_model.bin")
    assert "is damaged" in stepwell.verify_checkpoints(tmp_path)[tmp_path][0]


def test_a_modules_extra_state_that_holds_itself_is_refused(tmp_path):
    class Looped(torch.nn.Module):
        def get_extra_state(self):
            (loop := []).append(loop)
            return loop

    with pytest.raises(CheckpointError, match=r"model.*holds itself"):
        Checkpoints(tmp_path, {"model": Looped()}).save(1)


def _use_locked_folders():
    """Permissions do not bind a superuser, so this runs in a process that gives that up."""
    if not os.getuid():
        os.setuid(65534)
    with tempfile.TemporaryDirectory() as name:
        top, state = Path(name), {"model": Filled()}
        run, other = top / "parent/run", top / "other"
        for root in (run, other):
            with Checkpoints(root, state) as checkpoints:
                checkpoints.save(1)
        for locked in (run.parent, run, run / "checkpoint-1"):
            locked.chmod(0)
            for use in (
                lambda path: Checkpoints(path, state).resume(),
                lambda path: Checkpoints(other, state).resume(path),
                lambda path: stepwell.prune_checkpoints(path, 1),
                lambda path: stepwell.export_checkpoint(path, top / "out"),
                lambda path: stepwell.export_checkpoint(path, top / "out", best=True),
                lambda path: stepwell.export_checkpoint(other, path / "checkpoint-1"),
                stepwell.inspect_checkpoints,
                stepwell.verify_checkpoints,
            ):
                with pytest.raises(CheckpointError, match=r"parent/run.*: Permission denied"):
                    use(run)
            locked.chmod(0o700)


def test_a_folder_that_cannot_be_entered_is_named(tmp_path):
    with Checkpoints(tmp_path, {"model": Filled()}) as checkpoints:
        checkpoints.save(1)
    stepwell.inspect_checkpoints(tmp_path)  # the child may not be allowed to import anything more
    stepwell.export_checkpoint(tmp_path, tmp_path / "out")
    child = multiprocessing.get_context("fork").Process(target=_use_locked_folders)
    child.start()
    child.join()
    assert child.exitcode == 0


def test_a_tilde_that_names_no_user_is_part_of_the_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert Checkpoints("~no such user", {}).root == tmp_path / "~no such user"


_VALUES = st.sampled_from([None, -1, 0, 1, 2, 3, 8, 24, 2**70, 1.5, "F16", [], [2, 3], [0, 24]])


@given(st.sampled_from("ab"), st.sampled_from(["dtype", "shape", "data_offsets"]), _VALUES)
def test_a_header_is_taken_exactly_when_the_safetensors_library_takes_it(
    tmp_path_factory, key, field, value
):
    raw = save({"a": torch.ones(2, 3), "b": torch.ones(4, dtype=torch.bfloat16)})
    end = 8 + int.from_bytes(raw[:8], "little")
    header = json.loads(raw[8:end])
    header[key][field] = value
    text = json.dumps(header).encode()
    path = tmp_path_factory.mktemp("header") / "model.safetensors"
    path.write_bytes(struct.pack("<Q", len(text)) + text + raw[end:])
    try:
        expected = load(path.read_bytes())
    except SafetensorError:
        with pytest.raises(CheckpointError):
            read_tensors(path)
    else:
        assert all(tensor.read().equal(expected[k]) for k, tensor in read_tensors(path).items())


@pytest.mark.parametrize(
    ("value", "files", "message"),
    [
        ({"k" * 10_000: [torch.zeros(1)] * 10_100}, {}, "header would pass the limit"),
        (10**5000, {}, "cannot save 'held'.*digits"),
        (1, {"c:d": b""}, "cannot name a file"),
        (1, {"a\\b": b""}, "cannot name a file"),
        (1, {"generators.json": b""}, "cannot name a file"),
    ],
    ids=["header", "integer", "drive", "backslash", "generators"],
)
def test_what_a_reader_would_refuse_is_not_committed(tmp_path, value, files, message):
    with Checkpoints(tmp_path, {"held": (holder := Holder(7))}, keep=1) as checkpoints:
        checkpoints.save(1)
        holder.value = value
        with pytest.raises(CheckpointError, match=message):
            checkpoints.save(2, files=files)
        assert (checkpoints.resume(), holder.value) == (1, 7)


def test_a_log_past_its_limit_loses_its_oldest_rows(disk, monkeypatch):
    monkeypatch.setattr("stepwell.checkpoint.manager.STATE_BYTES", 20_000)
    with disk.checkpoints(Filled()) as checkpoints:
        for step in range(2000):
            checkpoints.log(step, {"loss": 1})
        with pytest.warns(StepwellWarning, match="leaves out the oldest rows"):
            folder = checkpoints.save(2000)
        checkpoints.resume()
        steps = [row["step"] for row in checkpoints.log_history]
    assert 10_000 < (folder / "trainer_state.json").stat().st_size <= 20_000
    assert steps == list(range(steps[0], 2000))


@pytest.mark.parametrize("log", [b"{", b"[]", b"[" * 100_000, b" " * 300_000], ids=len)
def test_a_log_that_cannot_be_read_does_not_stop_a_resume(disk, monkeypatch, log):
    monkeypatch.setattr("stepwell.checkpoint.resume.STATE_BYTES", 200_000)
    with disk.checkpoints(Filled(4)) as checkpoints:
        checkpoints.save(1, files={"trainer_state.json": log})
    with pytest.warns(StepwellWarning, match="the log history starts afresh"):
        assert disk.resume() == (1, 4)
