"""What every rule can have around it: an EMA, cautious decay, an adaptive clip, and a way out."""

import copy
import math
import pickle

import pytest
import torch
from matrix import RULES, build, masters, small_weights
from support import assert_same_bits, parameters, run, set_gradients, snapshot, wide_copies
from torch import nn

import stepwell
from stepwell import OptimizerError

SHAPES = [(64, 64), (9, 8), (5,)]
BITS = [(32, 32), (8, 24), (4, 16)]


def params_of(optimizer):
    return optimizer.param_groups[0]["params"]


@pytest.mark.parametrize(
    ("rule", "bits", "kernels"),
    [(rule, BITS[index % 3], "reference") for index, rule in enumerate(RULES)]
    + [("AdamW", bits, "numba") for bits in BITS[:2]],
    ids=str,
)
def test_the_ema_is_that_of_the_stored_masters_and_changes_no_other_bit(rule, bits, kernels):
    def start(**extras):
        options = {"state_bits": bits[0], "master_bits": bits[1], "backend": kernels}
        return build(rule, small_weights(torch.bfloat16, SHAPES), **options, **extras)

    optimizer = start(ema_decay=0.75)
    expected = [optimizer.master(param).double() for param in params_of(optimizer)]
    for step in range(4):
        run(optimizer, [step])
        for average, param in zip(expected, params_of(optimizer), strict=True):
            average.lerp_(optimizer.master(param).double(), 0.25)
    params_of(optimizer)[0].grad[0, 0] = math.inf
    with pytest.warns(stepwell.StepwellWarning):
        optimizer.step()
    averages = [optimizer.average(param).double() for param in params_of(optimizer)]
    torch.testing.assert_close(averages, expected, rtol=1e-6, atol=3e-8)
    assert_same_bits(masters(optimizer), masters(run(start(), range(4))))

    resumed = start(ema_decay=0.75)
    torch._foreach_copy_([p.data for p in params_of(resumed)], params_of(optimizer))
    resumed.load_state_dict(optimizer.state_dict())
    assert_same_bits(*(snapshot(run(each, [5])) for each in (resumed, optimizer)))


def test_a_warming_ema_starts_as_the_weights_and_slows_down():
    """timm's ModelEmaV3 with use_warmup: the decay is 1 - step ** (-2 / 3), up to ema_decay."""
    (param,) = parameters(shapes=[(9,)])
    optimizer = stepwell.SGD([param], 0.1, ema_decay=0.6, ema_warmup=True, backend="reference")
    expected = param.detach().clone()
    for step in range(1, 8):
        run(optimizer, [step])
        expected.lerp_(param.detach(), 1 - min(0.6, 1 - step ** (-2 / 3)))
        torch.testing.assert_close(optimizer.average(param), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_model_holds_the_averages_only_inside_the_block(dtype):
    params = small_weights(dtype, SHAPES)
    groups = [{"params": params[:2], "ema_decay": 0.9}, {"params": params[2:]}]
    optimizer = run(stepwell.AdamW(groups, 0.1, backend="reference"), range(3))
    before, averages = snapshot(optimizer), [optimizer.average(p).to(dtype) for p in params[:2]]
    with pytest.raises(ZeroDivisionError), optimizer.averaged():
        assert_same_bits([p.data for p in params], [*averages, before[2]["weight"]])
        for refused in (optimizer.step, optimizer.state_dict, lambda: pickle.dumps(optimizer)):
            with pytest.raises(OptimizerError, match="holds the averages"):
                refused()
        raise ZeroDivisionError
    assert_same_bits(snapshot(optimizer), before)
    with pytest.raises(OptimizerError, match="no average; pass ema_decay"):
        optimizer.average(params[2])


@pytest.mark.parametrize("rule", ["AdamW", "Adam", "SGD", "Lion", "StableAdamW", "CAME", "Muon"])
def test_cautious_decay_acts_only_where_the_update_and_the_weight_agree_in_sign(rule):
    def stepped(decay, cautious):
        optimizer = build(rule, small_weights(torch.float64, SHAPES), backend="reference")
        run(optimizer, range(2)).param_groups[0].update(weight_decay=decay, cautious_decay=cautious)
        return masters(optimizer), masters(run(optimizer, [2])), optimizer

    before, undecayed, optimizer = stepped(0, False)
    decayed = stepped(0.5, False)[1]
    if rule in ("Adam", "SGD"):  # their decay would join the gradient, so it is taken out of that
        decayed = undecayed - optimizer.param_groups[0]["lr"] * 0.5 * before
    agree = (before - undecayed) * before >= 0
    assert 0.2 < agree.double().mean() < 0.8
    torch.testing.assert_close(stepped(0.5, True)[1], decayed.where(agree, undecayed))


@pytest.mark.parametrize("release", [False, True])
def test_the_adaptive_clip_holds_one_tensors_spike_to_its_usual_norm(backend, release):
    calm, spiking, late = params = [nn.Parameter(torch.zeros(100)) for _ in range(3)]
    options = {"adaptive_clip": 1.05, "gradient_release": release, "backend": backend}
    optimizer = stepwell.SGD(params, 1.0, **options)

    def moves(*sizes):
        before = [param.detach().clone() for param in params]
        sum(size * param.sum() for size, param in zip(sizes, params, strict=True)).backward()
        optimizer.step()
        optimizer.zero_grad()
        return [(old - new).mean().item() for old, new in zip(before, params, strict=True)]

    assert moves(1, 2, 0) == [1, 2, 0]
    assert moves(1, 2000, 0) == pytest.approx([1, 2.1, 0])
    for _ in range(110):
        moves(1, 2, 0)
    usual = optimizer.state[spiking]["grad_norm_avg"].item() / 10
    assert usual == pytest.approx(2, rel=0.05)
    assert moves(1, 2000, 3) == pytest.approx([1, 1.05 * usual, 3], rel=1e-4)
    assert optimizer.state[calm]["grad_norm_avg"] == 10
    assert optimizer.state[late]["grad_norm_avg"] == 30
    twin = copy.deepcopy(optimizer)
    assert_same_bits(snapshot(run(twin, [0])), snapshot(run(optimizer, [0])))


def test_the_adaptive_clip_soon_follows_a_gradient_that_starts_near_zero():
    param = nn.Parameter(torch.zeros(100))  # as LoRA's A, whose gradient grows with B
    optimizer = stepwell.SGD([param], 1.0, adaptive_clip=1.05)
    for size in [0, 1e-4, *[1] * 70]:
        param.detach().zero_()
        param.grad = torch.full_like(param, size)
        optimizer.step()
    assert param.mean().item() == pytest.approx(-1)


@pytest.mark.parametrize("name", ["AdamW", "SGD"])
@pytest.mark.parametrize(("state_bits", "error"), [(32, 1e-5), (8, 0.05)])
def test_torchs_optimizer_goes_on_from_our_torch_state_dict(name, state_bits, error):
    params, options = (
        small_weights(torch.bfloat16, SHAPES),
        {"momentum": 0.9} if name == "SGD" else {},
    )
    ours = vars(stepwell)[name](
        params, 0.01, state_bits=state_bits, ema_decay=0.9, backend="reference", **options
    )
    start, copies = masters(run(ours, range(5))), wide_copies(map(ours.master, params))
    theirs = vars(torch.optim)[name](copies, 1.0)
    theirs.load_state_dict(ours.torch_state_dict())
    for step in range(5, 8):
        set_gradients(step, params, copies)
        ours.step(), theirs.step()
    end = torch.cat([each.detach().flatten() for each in copies])
    assert (masters(ours) - end).norm() < error * (end - start).norm()
    assert not {"ema", "remainder", "exp_avg_scale"} & theirs.state[copies[0]].keys()


def test_a_plan_tells_the_hosts_bytes_from_the_devices():
    model = nn.Linear(256, 256).bfloat16()
    options = {"state_device": "cpu", "ema_decay": 0.9, "backend": "reference"}
    memory = stepwell.plan_run(model, recipe := stepwell.load_recipe({"optimizer": options})).memory
    state = run(stepwell.build_optimizer(model, recipe), [0]).state.values()
    assert memory.offloaded == sum(t.nbytes for each in state for t in each.values()) - 8
    assert memory.on_device == memory.weights + memory.gradients + 8
