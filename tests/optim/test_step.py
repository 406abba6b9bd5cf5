"""Skipping, refusing, and living in torch's ecosystem."""

import gc
import math
import weakref

import pytest
import torch
from support import DTYPES, assert_same_bits, parameters, run, set_gradients, snapshot
from torch import nn
from torch.testing import assert_close

import stepwell
from stepwell import OptimizerError, StepwellWarning


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("clip", [None, 1.0])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_non_finite_step_changes_nothing_and_is_reported(backend, dtype, clip, bad):
    params = parameters(dtype)
    named = list(zip("abcde", params, strict=True))
    optimizer = run(stepwell.AdamW(named, max_grad_norm=clip, backend=backend), range(2))
    before = snapshot(optimizer)
    params[4].grad.view(-1)[-1] = bad
    with pytest.warns(StepwellWarning, match="gradient of e is not finite"):
        optimizer.step()
    assert_same_bits(snapshot(optimizer), before)
    assert (optimizer.skipped_steps, optimizer.last_step.skipped) == (1, True)

    unbroken = run(stepwell.AdamW(parameters(dtype), max_grad_norm=clip, backend=backend), range(3))
    assert_same_bits(snapshot(run(optimizer, [2])), snapshot(unbroken))
    assert not optimizer.last_step.skipped


def test_huge_finite_gradients_are_clipped_not_skipped(backend):
    param = nn.Parameter(torch.zeros(100))
    param.grad = torch.full((100,), 1e30)
    optimizer = stepwell.AdamW([param], lr=0.1, max_grad_norm=1.0, backend=backend)
    optimizer.step()
    assert optimizer.last_step.grad_norm == pytest.approx(1e31)
    assert_close(param.detach(), torch.full((100,), -0.1))


def test_gradients_are_not_rewritten_and_a_limit_of_zero_is_off(backend):
    results = []
    for limit in (None, 0, 0.1):
        params = parameters()
        set_gradients(0, params)
        grads = [param.grad.clone() for param in params]
        optimizer = stepwell.AdamW(params, max_grad_norm=limit, backend=backend)
        optimizer.step()
        assert_same_bits([param.grad for param in params], grads)
        results.append(snapshot(optimizer))
    assert_same_bits(results[1], results[0])
    assert not torch.equal(results[2][0]["exp_avg"], results[0][0]["exp_avg"])


def test_a_step_without_gradients_does_nothing(backend):
    optimizer = stepwell.AdamW(parameters(), max_grad_norm=1.0, backend=backend)
    assert optimizer.last_step is None
    optimizer.step()
    assert (len(optimizer.state), optimizer.last_step.grad_norm) == (0, 0)


@pytest.mark.parametrize("warmed_up", [False, True])
def test_a_sparse_gradient_is_refused_before_anything_changes(backend, warmed_up):
    model = nn.ModuleDict({"dense": nn.Linear(3, 3), "table": nn.Embedding(5, 3, sparse=True)})
    optimizer = stepwell.AdamW(model.named_parameters(), backend=backend)
    run(optimizer, range(warmed_up)).zero_grad()
    before = snapshot(optimizer)
    model["dense"](model["table"](torch.tensor([1]))).sum().backward()
    with pytest.raises(OptimizerError, match=r"table.weight has a sparse gradient.*sparse=False"):
        optimizer.step()
    assert_same_bits(snapshot(optimizer), before)


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (lambda: torch.ones(3, dtype=torch.complex64), "complex.*view_as_real"),
        (lambda: torch.eye(3).to_sparse(), "sparse"),
        (lambda: torch.ones(3).to(torch.float8_e4m3fn), "float8_e4m3fn"),
    ],
)
def test_unusable_parameters_are_refused_when_added(tensor, message):
    with pytest.raises(OptimizerError, match=message):
        stepwell.AdamW([nn.Parameter(tensor())])
    optimizer = stepwell.AdamW(parameters())
    with pytest.raises(OptimizerError, match=message):
        optimizer.add_param_group({"params": [nn.Parameter(tensor())]})
    assert len(optimizer.param_groups) == 1


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda p, state: p.untyped_storage().resize_(0), "no memory"),
        (lambda p, state: p.grad.untyped_storage().resize_(0), "no memory"),
        (lambda p, state: state["exp_avg"].untyped_storage().resize_(0), "no memory"),
        (lambda p, state: setattr(p, "data", torch.ones(7)), "its gradient is"),
        (lambda p, state: setattr(p, "data", torch.ones(1).expand(64)), "share memory"),
        (lambda p, state: state.update(exp_avg=torch.ones(3)), r"exp_avg is \[3\]"),
    ],
)
def test_tensors_that_changed_under_the_optimizer_raise_and_never_crash(spoil, message):
    (param,) = parameters(shapes=[(64,)])
    optimizer = run(stepwell.AdamW([param]), range(2))
    spoil(param, optimizer.state[param])
    with pytest.raises(OptimizerError, match=message):
        optimizer.step()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lr": -1}, "lr=-1"),
        ({"lr": math.nan}, "lr=nan"),
        ({"lr": "1e-3"}, "is a str"),
        ({"betas": (0.9, 1.0)}, r"betas\[1\]=1.0"),
        ({"betas": 0.9}, "betas=0.9"),
        ({"eps": -1e-8}, "eps"),
        ({"weight_decay": -0.1}, "weight_decay"),
        ({"max_grad_norm": -1}, "max_grad_norm"),
        ({"differentiable": True}, "differentiable"),
        ({"state_bits": 7}, "state_bits=7"),
        ({"master_bits": 7}, "master_bits=7"),
        ({"backend": "nubma"}, "did you mean 'numba'"),
    ],
    ids=str,
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        stepwell.AdamW(parameters(), **options)
    with pytest.raises(stepwell.StepwellError, match=message):
        stepwell.AdamW([{"params": parameters(), **options}])


def test_groups_cannot_have_different_global_clips():
    first, *rest = parameters()
    with pytest.raises(OptimizerError, match="max_grad_norm holds for all groups"):
        stepwell.AdamW([{"params": [first], "max_grad_norm": 2}, {"params": rest}], max_grad_norm=1)


def test_closures_and_hooks():
    param, calls = nn.Parameter(torch.tensor([3.0])), []
    optimizer = stepwell.AdamW([param], lr=0.5, weight_decay=0)
    optimizer.register_step_pre_hook(lambda *_: calls.append(param.item()))
    optimizer.register_step_post_hook(lambda *_: calls.append(param.item()))

    def closure():
        loss = param.square().sum()
        loss.backward()
        return loss

    assert optimizer.step(closure).item() == 9
    assert calls == pytest.approx([3, 2.5])


def test_autograd_notices_the_write(backend):
    (param,) = parameters(shapes=[(4,)])
    loss = (param * param).sum()
    run(stepwell.AdamW([param], backend=backend), [0])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_compiled_training_step_gives_the_same_bits():
    params = parameters(torch.bfloat16)
    optimizer = stepwell.AdamW(params, max_grad_norm=1.0)
    step = torch.compile(lambda: optimizer.step(), backend="eager")
    for index in range(3):
        set_gradients(index, params)
        step()
    eager = run(stepwell.AdamW(parameters(torch.bfloat16), max_grad_norm=1.0), range(3))
    assert_same_bits(snapshot(optimizer), snapshot(eager))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_grad_scaler(backend, dtype):
    scaled, plain = (parameters(dtype, [(8,)]) for _ in range(2))
    optimizers = [stepwell.AdamW(p, max_grad_norm=1.0, backend=backend) for p in (scaled, plain)]
    scaler = torch.amp.GradScaler("cpu", init_scale=256.0)
    for factor in (2.0, math.inf, 3.0):
        scaler.scale((scaled[0].float() * factor).sum()).backward()
        scaler.step(optimizers[0])
        scaler.update()
        optimizers[0].zero_grad()
        if factor != math.inf:
            plain[0].grad = torch.full_like(plain[0], factor)
            optimizers[1].step()
    assert scaler.get_scale() == 128
    assert_same_bits(*map(snapshot, optimizers))


def test_state_follows_swapped_recast_and_offloaded_tensors(backend):
    optimizer = run(stepwell.AdamW(parameters(shapes=[(40,)]), backend=backend), [0])
    (param,) = optimizer.param_groups[0]["params"] = parameters(shapes=[(50,)])
    run(optimizer, [0, 1])
    for key, value in optimizer.state[param].items():  # as an offloading trainer does
        optimizer.state[param][key] = value.clone()
    param.data = param.data.clone()
    run(optimizer, [2])
    unbroken = run(stepwell.AdamW(parameters(shapes=[(50,)]), backend=backend), range(3))
    assert_same_bits(snapshot(optimizer), snapshot(unbroken))

    param.grad, param.data = None, param.data.bfloat16()
    assert_close(
        run(optimizer, [3]).master(param),
        snapshot(run(unbroken, [3]))[0]["weight"],
        atol=0.01,
        rtol=0,
    )
    assert optimizer.state[param]["step"] == 4


def test_no_gradient_or_replaced_state_is_kept_alive(backend):
    (param,) = parameters(shapes=[(40,)])
    optimizer = run(stepwell.AdamW([param], backend=backend), range(2))
    watched = [weakref.ref(param.grad), weakref.ref(optimizer.state[param]["exp_avg"])]
    optimizer.zero_grad()
    optimizer.state.clear()
    gc.collect()
    assert [ref() for ref in watched] == [None, None]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("value", [0.0, -0.0, 2.5, -1e-3])
def test_a_weight_edited_from_outside_is_adopted(backend, dtype, value):
    (param,) = parameters(dtype, [(500,)])
    optimizer = run(stepwell.AdamW([param], backend=backend), range(3))
    param.data.fill_(value)
    edited = param.detach().clone()
    assert_close(optimizer.master(param), edited.float(), rtol=2**-8, atol=1e-38)
    optimizer.param_groups[0]["lr"] = 0
    run(optimizer, [3])
    assert torch.equal(param.detach(), edited)


def test_master_is_a_copy_and_needs_no_state():
    params = parameters()
    optimizer = stepwell.AdamW(params)
    optimizer.master(params[0]).zero_()
    assert_same_bits(optimizer.master(params[0]), parameters()[0])
    assert not optimizer.state
    with pytest.raises(OptimizerError, match="not one of the optimizer's"):
        optimizer.master(torch.ones(3))
