"""Train mode and eval mode, and what is saved in each."""

import copy
import io

import pytest
import schedulefree
import torch
from safetensors.torch import load_file
from support import TinyModel, assert_same_bits, parameters, run, snapshot, train, wide_copies
from torch.testing import assert_close

import stepwell

SHAPES = [(400, 500), (5,), ()]  # enough elements for some to fall on a tie between two bf16s
WEIGHTS = [(torch.float32, 32), (torch.float16, 32), *((torch.bfloat16, n) for n in (32, 24, 16))]


def params_of(optimizer):
    return optimizer.param_groups[0]["params"]


def trained_pair(steps=10):
    ours = stepwell.ScheduleFreeAdamW(params := parameters(torch.float64), 0.1, weight_decay=0.1)
    theirs = schedulefree.AdamWScheduleFree(wide_copies(params), 0.1, weight_decay=0.1)
    for each in (ours, theirs):
        each.train()
        run(each, range(steps))
    return ours, theirs


def test_eval_and_train_give_schedulefrees_weights_even_after_an_edit_between_them():
    pair = trained_pair()
    for each in pair:
        each.eval()
        each.eval()
    assert_close(*map(params_of, pair))
    for each in pair:
        params_of(each)[0].data[3] = 0.5
        each.train()
        each.train()
    assert_close(*map(params_of, pair))


def test_a_run_switches_from_schedulefree_in_eval_mode():
    _, theirs = trained_pair()
    theirs.eval()
    ours = stepwell.ScheduleFreeAdamW(wide_copies(params_of(theirs)))
    ours.load_state_dict(copy.deepcopy(theirs.state_dict()))
    for each in (ours, theirs):
        each.train()
        run(each, range(10, 15))
    assert_close(params_of(ours), params_of(theirs))


@pytest.mark.parametrize(("dtype", "master_bits"), WEIGHTS, ids=str)
def test_evaluating_and_saving_in_eval_mode_lose_no_bit(dtype, master_bits):
    def build(params):
        return stepwell.ScheduleFreeAdamW(params, master_bits=master_bits, backend="reference")

    expected = snapshot(run(build(parameters(dtype, SHAPES)), range(5)))
    first, file = run(build(params := parameters(dtype, SHAPES)), range(3)), io.BytesIO()
    averages = list(map(first.average, params))
    first.eval()
    assert_same_bits([p.detach() for p in params], [each.to(dtype) for each in averages])
    assert_same_bits(list(map(first.average, params)), averages)
    assert_close(list(map(first.master, params)), averages, rtol=2.0 ** (9 - master_bits), atol=0)
    torch.save([params, first.state_dict()], file)

    file.seek(0)
    weights, state_dict = torch.load(file, weights_only=True)
    second = build(weights)
    second.load_state_dict(state_dict)
    for optimizer in (copy.deepcopy(first), first, second):
        with pytest.raises(stepwell.OptimizerError, match=r"call optimizer.train\(\)"):
            optimizer.step()
        optimizer.train()
        assert_same_bits(snapshot(run(optimizer, range(3, 5))), expected)


@pytest.mark.parametrize("mode", ["train", "eval"])
def test_a_checkpoint_resumes_in_either_mode(tmp_path, mode):
    def session():
        recipe = {"optimizer": {"name": "schedule_free_adamw", "warmup_steps": 6}}
        stepper = stepwell.Stepper(model := TinyModel(torch.bfloat16), recipe)
        with stepwell.Checkpoints(tmp_path, {"model": model, "stepper": stepper}) as checkpoints:
            if not checkpoints.resume():
                train(stepper, 4)
                getattr(stepper.optimizer, mode)()
                checkpoints.save(4)
        stepper.optimizer.train()
        train(stepper, 4)
        return snapshot(stepper.optimizer)

    assert_same_bits(session(), session())


@pytest.mark.parametrize(("mode", "ema"), [("train", True), ("eval", False)])
def test_an_export_has_every_bit_of_the_average(tmp_path, mode, ema):
    model = TinyModel(torch.bfloat16)
    stepper = stepwell.Stepper(model, {"optimizer": {"name": "schedule_free_adamw"}})
    with stepwell.Checkpoints(tmp_path / "run", {"model": model, "stepper": stepper}) as saves:
        train(stepper, 4)
        expected = {name: stepper.optimizer.average(p) for name, p in model.named_parameters()}
        getattr(stepper.optimizer, mode)()
        saves.save(4)
    stepwell.export_checkpoint(tmp_path / "run", tmp_path / "out", dtype=torch.float32, ema=ema)
    exported = load_file(tmp_path / "out" / "model.safetensors")
    assert_same_bits({name: exported[name] for name in expected}, expected)


def test_gradient_release_gives_the_same_run_and_updates_nothing_in_eval_mode():
    ends = []
    for release in (False, True):
        model = TinyModel()
        optimizer = stepwell.ScheduleFreeAdamW(model.parameters(), gradient_release=release)
        for _ in range(4):
            model(torch.arange(9)).backward()
            optimizer.step()
            optimizer.zero_grad()
        optimizer.eval()
        ends.append(snapshot(optimizer))
    with pytest.raises(stepwell.OptimizerError, match="eval mode"):
        model(torch.arange(9)).backward()
    assert_same_bits(snapshot(optimizer), ends[0])


def test_cautious_decay_shrinks_z_where_its_step_is_towards_zero():
    def first_step(**options):
        (param,) = params = parameters(torch.float64, [(50,)])
        optimizer = run(stepwell.ScheduleFreeAdamW(params, 0.1, **options), [0])
        return param.grad, torch.stack([param.detach(), optimizer.state[param]["z"]])

    (grad, plain), (_, decayed) = first_step(), first_step(weight_decay=0.5)
    agrees = grad * parameters(torch.float64, [(50,)])[0] >= 0
    assert_close(first_step(weight_decay=0.5, cautious_decay=True)[1], decayed.where(agrees, plain))
