"""SIGTERM to all of a job's processes. These also pin what `compat.loaders` assumes of torch."""

from pathlib import Path

import preempted
import pytest
import writers
from ranks import HERE, launch
from safetensors.torch import load_file
from support import assert_same_bits

import stepwell

slow = pytest.mark.slow


def assert_holds_the_unbroken_run(root, step):
    stepper = stepwell.Stepper(model := preempted.new_model(), preempted.RECIPE)
    for row in preempted.DATA[:step]:
        stepper.backward(model(row[None]).square().mean())
        stepper.step()
    assert [path.name for path in Path(root).iterdir()] == [f"checkpoint-{step}"]
    saved = load_file(f"{root}/checkpoint-{step}/model.safetensors")
    assert_same_bits(saved, dict(model.state_dict()))


def exit_code(function, *arguments):
    with writers.process(function, *arguments) as child:
        child.join(120)
        return child.exitcode


@pytest.mark.parametrize(
    ("arguments", "step"),
    [
        (["within"], 3),
        (["between"], 4),
        (["within", "fork", False, True], 3),
        pytest.param(["between", "fork", True], 4, marks=slow),
        pytest.param(["between", "spawn"], 4, marks=slow),
    ],
    ids=["within a step", "between steps", "older workers", "torchdata", "spawned workers"],
)
def test_the_last_whole_step_is_saved_and_the_run_exits(disk, arguments, step):
    assert exit_code(preempted.train, disk.root, *arguments) == 143
    assert_holds_the_unbroken_run(disk.root, step)


def test_a_loop_that_fails_after_the_signal_is_saved_if_it_is_between_steps(disk):
    assert exit_code(preempted.train, disk.root, "fails between") == 143
    assert_holds_the_unbroken_run(disk.root, 3)
    message = Path(f"{disk.root}.warnings").read_text()
    assert "the data is gone" in message
    assert "last whole step is saved" in message


def test_a_loop_that_fails_within_a_step_says_that_it_is_not_saved(disk):
    assert exit_code(preempted.train, disk.root, "fails within") == 1
    assert disk.folders() == []
    assert "is not saved" in Path(f"{disk.root}.warnings").read_text()


def test_workers_and_pools_still_end_when_their_parent_ends_them(disk):
    assert exit_code(preempted.leave_workers_running, disk.root) == 0


def test_a_worker_that_dies_without_a_sigterm_is_still_an_error(disk):
    ours, theirs = writers.CONTEXT.Pipe()
    assert exit_code(preempted.kill_a_worker, disk.root, theirs) == 0
    assert ours.poll(0)
    assert "DataLoader worker" in ours.recv()


@slow
def test_all_ranks_save_the_same_step(tmp_path):
    results = launch(2, HERE / "preempted.py", "between", cwd=tmp_path, check=False)
    assert [code for code, _ in results] == [143, 143], results
    assert_holds_the_unbroken_run(tmp_path / "run", 4)
