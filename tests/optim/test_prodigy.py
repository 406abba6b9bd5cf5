"""Prodigy on problems with a minimum, since noise alone gives its estimate nothing to grow on."""

import copy
import json
import math

import prodigyopt
import pytest
import torch
from support import TinyModel, assert_same_bits, parameters, snapshot, train, wide_copies
from torch.testing import assert_close

import stepwell

SHAPES = [(37, 19), (5,), (), (2, 3, 4, 5)]


def descend(optimizer, steps, *, rates=lambda step: 1.0):
    """Noisy gradients of the distance to a target. The last parameter misses one step in four."""
    params = [param for group in optimizer.param_groups for param in group["params"]]
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for param in params:
            noise = torch.randn(param.shape, generator=generator).to(param.dtype)
            param.grad = param.detach() - 3 + noise
        params[-1].grad = None if step % 4 == 3 else params[-1].grad
        for group in optimizer.param_groups:
            group["lr"] = rates(step) * group.get("lr_scale", 1)
        optimizer.step()
    return params


def in_two_groups(params):
    return [{"params": params[:1]}, {"params": params[1:], "weight_decay": 0}]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"weight_decay": 0.1, "use_bias_correction": True, "safeguard_warmup": True, "d_coef": 2},
        {"weight_decay": 0.1, "decouple": False, "growth_rate": 1.2, "beta3": 0.9, "eps": 0.1},
        {"betas": (0.0, 0.99), "d0": 1e-3},
    ],
    ids=str,
)
def test_it_follows_prodigyopt_through_a_warm_up_from_zero(backend, options):
    params = parameters(torch.float64, SHAPES)
    theirs = prodigyopt.Prodigy(in_two_groups(wide_copies(params)), **options)
    ours = stepwell.Prodigy(in_two_groups(params), backend=backend, **options)
    ends = [
        descend(each, range(50), rates=lambda step: min(1, step / 5)) for each in (ours, theirs)
    ]
    assert_close(*ends, rtol=1e-8, atol=1e-8)
    assert theirs.param_groups[0]["d"] > 100 * theirs.d0
    for name in ("d", "d_max", "d_hat", "d_numerator", "k"):
        assert float(ours.param_groups[1][name]) == pytest.approx(theirs.param_groups[1][name])


@pytest.mark.parametrize(
    ("dtype", "state_bits", "master_bits", "error"),
    [(torch.float32, 32, 32, 0.02), (torch.bfloat16, 32, 32, 0.02), (torch.bfloat16, 8, 24, 0.25)],
    ids=str,
)
def test_the_estimate_survives_low_precision(dtype, state_bits, master_bits, error):
    params = [torch.nn.Parameter(p.detach() / 32) for p in parameters(dtype, [(64, 128), (5,)])]
    theirs = prodigyopt.Prodigy([torch.nn.Parameter(p.detach().double()) for p in params])
    ours = stepwell.Prodigy(params, state_bits=state_bits, master_bits=master_bits)
    for each in (ours, theirs):
        descend(each, range(80))
    assert float(ours.param_groups[0]["d"]) == pytest.approx(theirs.param_groups[0]["d"], rel=error)


def test_a_groups_lr_is_a_factor_on_the_shared_estimate():
    params = [torch.nn.Parameter(torch.zeros(9, dtype=torch.float64)) for _ in range(3)]
    groups = [{"params": [p], "lr": lr} for p, lr in zip(params, (1, 0.25, 0), strict=True)]
    optimizer = stepwell.Prodigy(groups)
    for _ in range(10):
        for param in params:
            param.grad = torch.ones_like(param)
        optimizer.step()
    assert_close(params[1], params[0] / 4)
    assert not params[2].any()
    with pytest.raises(stepwell.OptimizerError, match="share one d, but have d_coef"):
        optimizer.add_param_group({"params": parameters(), "d_coef": 2})
    optimizer.add_param_group({"params": parameters()})
    assert len({float(group["d"]) for group in optimizer.param_groups}) == 1


@pytest.mark.filterwarnings("ignore:skipped a step")
def test_the_estimate_can_be_logged_and_neither_a_skip_nor_an_idle_step_moves_it():
    optimizer = stepwell.Prodigy(params := parameters(shapes=SHAPES))
    fresh, group, logged = copy.deepcopy(optimizer.state_dict()), optimizer.param_groups[0], []
    for step in range(10):
        logged.append(group["d"])
        descend(optimizer, [step])
    assert logged[0] == 1e-6 < logged[-2] < logged[-1]
    before = json.dumps(optimizer.torch_state_dict()["param_groups"])
    params[0].grad[0, 0] = math.inf
    optimizer.step()
    optimizer.zero_grad()
    optimizer.step()
    assert json.dumps(optimizer.torch_state_dict()["param_groups"]) == before
    optimizer.load_state_dict(fresh)
    assert optimizer.param_groups[0]["d"] == 1e-6


@pytest.mark.parametrize("groups", [[], [{"match": "block.0.*", "eps": 1e-7}]], ids=["same", "new"])
def test_a_recipe_resumes_its_estimate_whatever_the_groups(tmp_path, groups):
    def session(until, recipe):
        stepper = stepwell.Stepper(
            model := TinyModel(), {"optimizer": {"name": "prodigy"}, **recipe}
        )
        with stepwell.Checkpoints(tmp_path, {"model": model, "stepper": stepper}) as checkpoints:
            start = checkpoints.resume()
            train(stepper, until - start)
            if not start:
                checkpoints.save(until)
                train(stepper, 1)
        return stepper.optimizer

    first = session(12, {})
    if groups:
        with pytest.warns(stepwell.StepwellWarning, match="groups"):
            second = session(13, {"groups": groups})
    else:
        assert_same_bits(snapshot(second := session(13, {})), snapshot(first))
    assert first.param_groups[0]["d"] > 1e-5
    for group in second.param_groups:
        assert float(group["d"]) == pytest.approx(float(first.param_groups[0]["d"]))


def test_gradient_release_is_refused():
    with pytest.raises(stepwell.OptimizerError, match="turn gradient_release off"):
        stepwell.Prodigy(parameters(), gradient_release=True)
