import math
import warnings

import pytest
import torch
from support import TinyModel, assert_same_bits, snapshot, train
from torchdata.stateful_dataloader import StatefulDataLoader

import stepwell
from stepwell import CheckpointError, Checkpoints, RollBack, Stepper, TrainingError

RECIPE = {"schedule": {"name": "cosine", "total_steps": 24}, "skip": {"spike_sigmas": 4}}


def job(root, bad, stop=None, rule=None, factor=1e4, dropout=0.1, skip=(), **options):
    """Trains on numbered batches, of which the `bad` ones have huge gradients."""
    model = TinyModel(dropout=dropout)
    stepper, used = Stepper(model, RECIPE), []
    loader = StatefulDataLoader([n for n in range(1, 99) if n not in skip], batch_size=None)
    state = {"model": model, "stepper": stepper, "loader": loader}
    options = {"every": 4, "roll_back": rule or RollBack(), **options}
    with (
        warnings.catch_warnings(record=True, action="always") as caught,
        Checkpoints(root, state, loggers=[stepwell.JSONLinesLogger()], **options) as checkpoints,
    ):
        checkpoints.resume()
        for number in loader:
            tokens = torch.randint(16, (12,), generator=torch.Generator().manual_seed(number))
            stepper.backward(model(tokens) * (factor if number in bad else 1))
            report = stepper.step()
            used.append((report.step, number))
            checkpoints.log(report.step, report)
            checkpoints.save_if_due(stepper.step_count)
            if stepper.done or number == stop:
                break
    said = [str(each.message) for each in caught if each.category is stepwell.StepwellWarning]
    return snapshot(stepper.optimizer), used, said


@pytest.mark.parametrize(("factor", "background"), [(1e4, False), (math.nan, True)])
def test_it_ends_as_a_run_that_never_saw_the_bad_stretch(tmp_path, factor, background):
    rule = RollBack(after=2)
    options = {"factor": factor, "dropout": 0, "background": background, "rule": rule}
    state, used, said = job(tmp_path / "a", {19, 22}, **options)
    assert used[20:24] == [(21, 21), (22, 22), (17, 23), (18, 24)]
    assert said[0].startswith("steps 19, 22 were skipped because of ")
    assert "rolled back to checkpoint-16" in said[0]
    assert_same_bits(state, job(tmp_path / "b", (), dropout=0, skip=range(17, 23))[0])
    log, clean = (stepwell.read_log(tmp_path / name) for name in "ab")
    assert log.rows == clean.rows
    assert [each.step for each in log.events if each.kind == "roll_back"] == [16]


@pytest.mark.parametrize("stop", [14, 17, 18, 20, 23, 28])
def test_a_stop_at_any_point_resumes_to_the_same_bits(tmp_path, stop):
    options = {"bad": {14, 15, 18, 26, 27, 28}, "factor": math.inf}
    expected, _, said = job(tmp_path / "a", **options)
    assert sum("rolled back" in each for each in said) == 2
    job(tmp_path / "b", stop=stop, **options)
    assert_same_bits(job(tmp_path / "b", **options)[0], expected)
    assert stepwell.read_log(tmp_path / "b").rows == stepwell.read_log(tmp_path / "a").rows


def test_a_roll_back_stays_on_its_own_branch(tmp_path):
    stepper = Stepper(model := TinyModel(), {})
    state = {"model": model, "stepper": stepper}
    with Checkpoints(tmp_path, state, every=2) as checkpoints:
        for _ in range(4):
            checkpoints.save_if_due(train(stepper, 1)[0].step)
    with Checkpoints(tmp_path, state, roll_back=RollBack()) as checkpoints:
        checkpoints.resume(tmp_path / "checkpoint-2")
        train(stepper, 3)
        with pytest.warns(stepwell.StepwellWarning, match="rolled back to checkpoint-2"):
            for _ in range(3):
                stepper.backward(model(torch.arange(4)) * math.nan)
                checkpoints.save_if_due(stepper.step().step)


def test_the_limit_holds_across_restarts(tmp_path):
    options = {"bad": {6, 7, 8, 14, 15, 16}, "factor": math.nan, "rule": RollBack(limit=1)}
    job(tmp_path, stop=13, **options)
    with pytest.raises(TrainingError, match=r"rolled back 1 time\(s\) already; lower the rate"):
        job(tmp_path, **options)


def test_skips_that_are_far_apart_do_not_set_it_off(tmp_path):
    _, used, said = job(tmp_path, {5, 10, 15}, factor=math.nan, rule=RollBack(within=10))
    assert (len(used), said) == (24, [])


def test_which_checkpoint_it_takes(tmp_path):
    assert "checkpoint-8," in job(tmp_path / "a", {7, 9, 10}, factor=math.nan, keep=1)[2][0]
    with pytest.raises(TrainingError, match=r"no checkpoint to roll back to.*save\(0\)"):
        job(tmp_path / "c", {1, 2, 3}, factor=math.nan)

    class Damaging(set):
        def __contains__(self, number):
            if number == 9:
                (tmp_path / "d/checkpoint-8/model.safetensors").write_bytes(b"")
            return number in (9, 10, 11)

    first, second, *_ = job(tmp_path / "d", Damaging(), factor=math.nan)[2]
    assert ("cannot roll back to checkpoint-8" in first, "checkpoint-4," in second) == (True, True)


def test_named_data_goes_on_and_other_objects_go_back(tmp_path):
    class Counter:
        count = 0

        def state_dict(self):
            return {"count": self.count}

        def load_state_dict(self, state):
            self.count = state["count"]

    model, position, other = TinyModel(), Counter(), Counter()
    stepper, rule = Stepper(model, {}), RollBack(after=1, data="position")
    state = {"model": model, "stepper": stepper, "position": position, "other": other}
    with Checkpoints(tmp_path, state, roll_back=rule) as checkpoints:
        checkpoints.save(0)
        stepper.backward(model(torch.randint(16, (12,))) * math.inf)
        position.count = other.count = stepper.step().step
        generator = torch.get_rng_state()
        with pytest.warns(stepwell.StepwellWarning, match="rolled back to checkpoint-0"):
            checkpoints.save_if_due(1)
        assert (stepper.step_count, position.count, other.count) == (0, 1, 0)
        assert torch.equal(torch.get_rng_state(), generator)
        with pytest.raises(CheckpointError, match=r"pass stepper\.step_count"):
            checkpoints.save_if_due(2)


def test_settings_that_could_not_work_are_refused(tmp_path):
    state = {"stepper": Stepper(model := TinyModel(), {}), "model": model}
    for build, message in [
        (lambda: RollBack(after=0), "after"),
        (lambda: RollBack(after=5, within=4), "could never be reached"),
        (lambda: Checkpoints(tmp_path, state, roll_back=True), "give a stepwell.RollBack"),
        (lambda: Checkpoints(tmp_path, {}, roll_back=RollBack()), "add one to the state"),
        (lambda: Checkpoints(tmp_path, state, roll_back=RollBack(data="model")), "no data"),
        (lambda: Checkpoints(tmp_path, state, roll_back=RollBack(after=10)), "max_consecutive"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            build()
