"""What every store must do. Each test runs on a disk, on moto, and if slow on MinIO and Azurite."""

import itertools
import warnings
from contextlib import ExitStack

import pytest
import torch
import writers
from safetensors.torch import load
from support import TinyModel, assert_same_bits, train
from writers import Filled

import stepwell
from stepwell import Best, CheckpointError, StepwellWarning
from stepwell.checkpoint.stores import snapshot

slow = pytest.mark.slow


@pytest.mark.parametrize("background", [pytest.param(False, marks=slow), True])
def test_a_run_resumes_bit_for_bit_and_keeps_the_newest_and_the_best(place, background):
    def run(place, until):
        stepper = stepwell.Stepper(model := TinyModel(torch.bfloat16, dropout=0.2), {})
        options = {"every": 2, "keep": 1, "keep_best": Best("loss"), "background": background}
        options["at_end"] = False
        state = {"model": model, "stepper": stepper}
        with stepwell.Checkpoints(place.root, state, **options, **place.options) as checkpoints:
            for step in range(checkpoints.resume() + 1, until + 1):
                train(stepper, 1)
                checkpoints.save_if_due(step, {"loss": abs(step - 2)})
        return model.state_dict(), stepper.state_dict(), checkpoints.log_history

    run(place, 5)
    resumed = run(place, 7)
    stepper = stepwell.Stepper(model := TinyModel(torch.bfloat16, dropout=0.2), {})
    train(stepper, 7)
    assert_same_bits(resumed[:2], (model.state_dict(), stepper.state_dict()))
    assert [row["step"] for row in resumed[2]] == [2, 4, 6]
    assert place.folders() == ["checkpoint-2", "checkpoint-6"]


@pytest.mark.parametrize("step", [pytest.param(2, marks=slow), 1], ids=["new", "again"])
def test_a_crash_at_each_operation_leaves_the_old_or_the_new(place, step):
    """A crash leaves the store as it was just then, so each such state is copied and resumed."""
    states = []
    with place.save(1).checkpoints(model := Filled(), keep=1) as checkpoints:
        checkpoints.resume()
        model.fill(9)
        with place.before_each_change(lambda: states.append(place.contents())):
            checkpoints.save(step)
    outcomes = []
    for state, _ in itertools.groupby(states):
        crashed = place.another()
        for name, content in state.items():
            crashed.write(name, content)
        with warnings.catch_warnings(), crashed.checkpoints(model.fill(0), keep=1) as restarted:
            warnings.filterwarnings("ignore", ".*never committed")
            outcomes.append((restarted.resume(), model.value))
            restarted.save(3)
        assert crashed.folders() == ["checkpoint-3"]
    assert len(outcomes) >= 8
    assert [outcome for outcome, _ in itertools.groupby(outcomes)] == [(1, 1), (step, 9)]


@pytest.mark.parametrize("again", [False, pytest.param(True, marks=slow)], ids=["new", "again"])
@pytest.mark.filterwarnings("ignore:cannot delete", "ignore:.*never committed")
def test_a_store_that_fails_from_any_operation_on_loses_nothing(place, again):
    errors = set()
    with place.checkpoints(model := Filled(1), keep=1) as checkpoints:
        checkpoints.save(step := 1)
        for working in itertools.count():
            before, count = place.resume(), itertools.count()
            step += not again
            model.fill(working + 2)
            with place.before_each_change(lambda c=count, w=working: next(c) >= w):
                try:
                    checkpoints.save(step)
                    allowed = [(step, working + 2)]
                except CheckpointError as error:
                    errors.add(str(error))
                    allowed = [before, (step, working + 2)]
            assert place.resume() in allowed
            if len(allowed) == 1:
                break
        checkpoints.save(step + 1)
    assert working >= 6
    assert all("No space left" in each or "507" in each for each in errors), errors
    assert place.folders() == [f"checkpoint-{step + 1}"]


def test_a_flipped_byte_or_a_lost_file_is_named_and_the_older_checkpoint_used(place):
    place.save(1, 2)
    for name in (name for name in place.names() if name.startswith("checkpoint-2")):
        original, file = place.read(name), name.rpartition("/")[2]
        place.flip(name)
        with pytest.warns(StepwellWarning, match=f"{file}.*resuming from checkpoint-1"):
            assert place.resume() == (1, 1)
        place.write(name, original)
    place.delete(place.find(2, "model.safetensors"))
    first, second = place.call(stepwell.verify_checkpoints).values()
    assert (first, second[0].endswith("model.safetensors is missing")) == ([], True)
    with pytest.raises(CheckpointError, match=r"model.safetensors is missing; try checkpoint-1"):
        place.resume(f"{place.root}/checkpoint-2")
    with pytest.warns(StepwellWarning, match="resuming from checkpoint-1|which is now"):
        place.save(3, keep=1)
    assert place.resume() == (3, 3)


def test_of_racing_writers_exactly_one_saves(place):
    places = {each.root: each for each in (place, place.another(), place.another())}
    options = place.options and place.options | {"lease_seconds": 3}
    barrier, results = writers.CONTEXT.Barrier(3), writers.CONTEXT.Queue()
    with ExitStack() as stack:
        for value in (1, 2, 3):
            stack.enter_context(
                writers.process(writers.race, list(places), options, value, barrier, results)
            )
        outcomes = [results.get(timeout=120) for _ in range(9)]
    for root, each in places.items():
        (winner,) = (value for at, value, error in outcomes if at == root and error is None)
        assert each.resume() == (1, winner)
    assert all("another process is saving" in error for *_, error in outcomes if error)


def test_a_dead_writer_keeps_nobody_out(place):
    ours, theirs = writers.CONTEXT.Pipe()
    with writers.process(writers.hold, place.root, place.options, theirs):
        ours.send(1)
        assert ours.recv() is None
    assert place.save(2).folders() == ["checkpoint-1", "checkpoint-2"]


def test_going_back_sets_later_checkpoints_aside_for_good(place):
    with place.save(1, 5).checkpoints(model := Filled(), keep=1) as checkpoints:
        checkpoints.resume(f"{place.root}/checkpoint-1")
        with pytest.warns(StepwellWarning, match="went on from before checkpoint-5") as seen:
            checkpoints.save(2)
        model.fill(7)
        checkpoints.save(5)
    aside = str(seen[0].message).rpartition("which is now ")[2]
    assert place.save(6, keep=1).resume() == (6, 6)
    assert place.resume(f"{place.root}/{aside}") == (5, 5)


def test_a_used_folder_is_refused_unless_it_is_overwritten(place):
    place.save(4).write("notes.txt", b"mine")
    refused = place.checkpoints(Filled())
    with pytest.raises(CheckpointError, match="checkpoint-4 from another run"):
        refused.save(1)
    assert place.save(1, overwrite=True).folders() == ["checkpoint-1", "notes.txt"]


def test_inspect_verify_export_and_prune(place):
    place.save(1, 2, 3, 4).flip(place.find(4, "generators.safetensors"))
    infos = place.call(stepwell.inspect_checkpoints)
    assert [(str(i.path), i.step, i.elements) for i in infos] == [
        (f"{place.root}/checkpoint-{step}", step, {"float32": 12}) for step in (1, 2, 3, 4)
    ]
    problems = place.call(stepwell.verify_checkpoints, finite=True).values()
    assert list(map(bool, problems)) == [False, False, False, True]
    out = place.another()
    place.flip(place.find(4, "model.safetensors"), -1)  # an export checks only what it reads
    with pytest.raises(CheckpointError, match="does not match its hash"):
        place.call(stepwell.export_checkpoint, out.root)
    storage = place.options.get("storage_options")
    stepwell.export_checkpoint(f"{place.root}/checkpoint-3", out.root, storage_options=storage)
    assert_same_bits(load(out.read("model.safetensors")), dict(Filled(3).state_dict()))
    assert out.checkpoints(model := Filled()).resume(out.root, weights_only=True) == 0
    assert model.value == 3
    verdicts = place.call(stepwell.prune_checkpoints, 1, keep_every=2).values()
    assert [why and why[:7] for why in verdicts] == [None, "milesto", "newest", "damaged"]
    assert place.folders() == ["checkpoint-2", "checkpoint-3", "checkpoint-4"]


def test_the_runs_own_process_may_prune_between_saves(place):
    with place.checkpoints(Filled(3)) as checkpoints:
        for step in (1, 2, 3):
            checkpoints.save(step)
            if step == 2:
                place.call(stepwell.prune_checkpoints, 1)
    assert place.folders() == ["checkpoint-2", "checkpoint-3"]


def test_files_that_vanish_during_a_save_fail_it_and_nothing_is_pruned(place):
    deleted = []

    def once_they_are_there():
        for name in () if deleted else place.names():
            if "checkpoint-2" in name and name.endswith("/model.safetensors"):
                deleted.append(name)
                place.delete(name)

    with place.save(1).checkpoints(Filled(), keep=1) as checkpoints:
        checkpoints.resume()
        with (
            place.before_each_change(once_they_are_there),
            pytest.raises(CheckpointError, match=r"model.safetensors is missing, although"),
        ):
            checkpoints.save(2)
    assert (place.folders(), place.resume()) == (["checkpoint-1"], (1, 1))


@pytest.mark.parametrize("same_step", [False, True], ids=["pruned", "replaced"])
@pytest.mark.parametrize("reader", ["resume", pytest.param("verify", marks=slow)])
def test_a_checkpoint_that_goes_while_it_is_read_is_no_damage_and_no_mix(
    place, reader, same_step, monkeypatch
):
    """The writer moves on just before one of the reader's reads, and each of them has its turn."""
    monkeypatch.setattr(snapshot, "AHEAD", 0)  # as for a checkpoint that is too large to keep
    with place.checkpoints(model := Filled(value := 1), keep=1) as writer:
        writer.save(1)

        def move_on():
            nonlocal value
            model.fill(value := value + 1)
            writer.save(1 if same_step else value)

        for turn in itertools.count(0, place.stride):
            before = value
            with place.before_read(turn, move_on):
                if reader == "resume":
                    assert place.resume() in {(1 if same_step else v, v) for v in (before, value)}
                else:
                    assert not any(place.call(stepwell.verify_checkpoints, finite=True).values())
            if value == before:
                break
    assert value > 2
