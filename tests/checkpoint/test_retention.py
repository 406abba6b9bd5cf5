import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stepwell import Best, CheckpointError, StepwellWarning
from stepwell.checkpoint.policy import Facts, Retention


def test_save_if_due_obeys_every_and_keep(new_run, on_disk):
    checkpoints = new_run(every=5, keep=2).checkpoints
    saved = [step for step in (0, 4, 5, 5, 10, 11, 100) if checkpoints.save_if_due(step)]
    assert (saved, on_disk()) == ([5, 10, 100], ["checkpoint-10", "checkpoint-100"])


def test_retention_is_decided_from_the_disk(new_run, on_disk):
    for step in (1, 2, 3):
        run = new_run(keep=1)
        run.checkpoints.resume()
        run.save_at(step)
    assert on_disk() == ["checkpoint-3"]


def test_the_best_and_the_latest_stay_even_after_the_folder_moves(new_run, tmp_path, on_disk):
    root = tmp_path / "0"
    for step, loss in enumerate([1.0, 3.0, math.nan, 2.0, 4.0], 1):
        run = new_run(root, keep=2, keep_best=Best("loss", "min", 1))
        run.checkpoints.resume()
        run.save_at(step, metrics={"loss": loss})
        root = root.rename(tmp_path / str(step))
    assert on_disk(root) == ["checkpoint-1", "checkpoint-4", "checkpoint-5"]


def test_a_misspelt_metric_is_warned_of(new_run):
    with pytest.warns(StepwellWarning, match="did you mean 'eval_loss'"):
        new_run(keep_best=Best("eval_los")).save_at(1, metrics={"eval_loss": 1})


@given(
    losses=st.dictionaries(st.integers(0, 30), st.none() | st.floats(-9, 9), min_size=1),
    keep=st.none() | st.integers(1, 4),
)
def test_the_newest_and_the_best_never_expire(losses, keep):
    retention = Retention(keep, Best("m", "max"), None)
    reasons = retention.reasons({step: Facts({"m": loss}) for step, loss in losses.items()})
    kept = {step: loss for step, loss in losses.items() if reasons[step]}
    assert set(sorted(losses)[-(keep or 1) :]) <= kept.keys()
    assert len(kept) <= (keep or 1) + 1
    assert max(set(losses.values()) - {None}, default=None) in kept.values()


def test_another_runs_folder_is_refused_at_the_first_chance(new_run, on_disk):
    new_run().save_at(5, 6, 7)
    with pytest.raises(CheckpointError, match=r"checkpoint-5.*from another run; call resume"):
        new_run(keep=3).save_at(1)
    with pytest.raises(CheckpointError, match="from another run"):
        new_run(every=100).checkpoints.save_if_due(1)
    assert on_disk() == ["checkpoint-5", "checkpoint-6", "checkpoint-7"]


def test_a_second_writer_is_refused(new_run):
    first, second = new_run().save_at(1), new_run()
    second.checkpoints.resume()
    first.save_at(2)
    with pytest.raises(CheckpointError, match="checkpoint-2 from another run"):
        second.save_at(3)


def test_going_back_keeps_the_later_checkpoints_out_of_the_way(new_run, tmp_path, on_disk):
    run = new_run(keep=3).save_at(1, 5)
    with pytest.raises(CheckpointError, match="before step 5"):
        run.checkpoints.save(2)
    run.checkpoints.resume(tmp_path / "checkpoint-1")
    with pytest.warns(StepwellWarning, match="checkpoint-5.set-aside-1"):
        run.save_at(2)
    assert on_disk() == ["checkpoint-1", "checkpoint-2", "checkpoint-5.set-aside-1"]
    assert new_run().checkpoints.resume() == 2
    assert new_run().checkpoints.resume(tmp_path / "checkpoint-5.set-aside-1") == 5


def test_only_stepwells_own_checkpoints_are_deleted(new_run, tmp_path, on_disk):
    new_run().save_at(2)
    for name in ("checkpoint-1", "checkpoint-best", "logs"):
        (tmp_path / name).mkdir()
    run = new_run(keep=1)
    run.checkpoints.resume()
    run.save_at(3, 3)
    assert on_disk() == ["checkpoint-1", "checkpoint-3", "checkpoint-best", "logs"]
