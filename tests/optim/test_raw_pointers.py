"""A kernel never gets memory that is not the tensor's value, whatever was done between steps."""

import copy
import random
from array import array

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same_bits, parameters, run, set_gradients, snapshot, wide_copies
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.testing._internal.two_tensor import TwoTensor

import stepwell
from stepwell import OptimizerError
from stepwell.compat.tensor_facts import EMPTY, Fact, Facts


def within_a_bucket(tensor):
    return torch.cat([torch.ones(904), tensor.flatten()])[904:].view(tensor.shape)


def shrunk_in_place(tensor):
    """An allocator may well give the smaller storage its old address."""
    storage, size = tensor.untyped_storage(), tensor.nbytes - 4
    storage.resize_(0).resize_(size)
    return tensor


def freed(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


SAME_VALUE = {
    "a copy": torch.clone,
    "a view into a bucket": within_a_bucket,
    "transposed": lambda t: t.mT.contiguous().mT,
    "strided": lambda t: torch.stack([t, t], -1)[..., 0],
    "a negated view": lambda t: torch._neg_view(-t),
    "a parameter": nn.Parameter,
}
NO_VALUE = {
    "freed": freed,
    "in a freed bucket": lambda t: freed(within_a_bucket(t)),
    "shrunk": shrunk_in_place,
    "wrapped": lambda t: TwoTensor(t, t),
    "sparse": torch.Tensor.to_sparse,
}


def warmed_up(**options):
    return run(stepwell.AdamW(parameters(shapes=[(64, 64)] * 2), **options), range(2))


def first(optimizer):
    return optimizer.param_groups[0]["params"][0]


def edit(optimizer, what, change):
    param = first(optimizer)
    if what == "grad":
        param.grad = change(param.grad)
    else:
        optimizer.state[param][what] = change(optimizer.state[param][what])


@pytest.mark.parametrize("change", SAME_VALUE)
@pytest.mark.parametrize("what", ["grad", "exp_avg"])
def test_the_same_value_in_other_memory_gives_the_same_bits(what, change):
    optimizer, untouched = warmed_up(), warmed_up()
    edit(optimizer, what, SAME_VALUE[change])
    optimizer.step(), untouched.step()
    assert_same_bits(snapshot(optimizer), snapshot(untouched))


@pytest.mark.parametrize("change", NO_VALUE)
@pytest.mark.parametrize("what", ["grad", "exp_avg"])
def test_a_tensor_without_readable_memory_is_refused(what, change, capfd):
    optimizer = warmed_up()
    before = first(optimizer).detach().clone()
    edit(optimizer, what, NO_VALUE[change])
    with pytest.raises(OptimizerError, match=r"no memory|wrapped|sparse"):
        optimizer.step()
    if what == "grad" and change != "sparse":
        with pytest.raises(OptimizerError):
            stepwell.gradient_norm(first(optimizer))
    assert torch.equal(first(optimizer), before)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("steps", [0, 2])
def test_autograds_lazy_zero_is_a_gradient_of_zeros(steps):
    params = parameters(shapes=[(64, 64)])
    pair = stepwell.AdamW(params), torch.optim.AdamW(wide_copies(params))
    for optimizer in pair:
        run(optimizer, range(steps)).zero_grad()
        torch.sgn(first(optimizer)).sum().backward()
        first(optimizer).grad = first(optimizer).grad[:]
        optimizer.step()
    torch.testing.assert_close(*map(first, pair))


@pytest.mark.parametrize("name", ["exp_avg", "step"])
def test_state_that_is_recast_where_it_lies_is_converted(name):
    optimizer = warmed_up()
    tensor = optimizer.state[first(optimizer)][name]
    narrow = tensor.view(-1).view(torch.bfloat16)[: tensor.numel()].view(tensor.shape)
    tensor.data = narrow.copy_(tensor.bfloat16())  # the same object, at the same address
    twin = copy.deepcopy(optimizer.state_dict()["state"][0][name].float())
    expected = warmed_up()
    expected.state[first(expected)][name] = twin
    assert_same_bits(*(snapshot(run(each, [2])) for each in (optimizer, expected)))


def test_state_that_shares_one_tensor_is_given_its_own():
    optimizer, zeros = stepwell.AdamW(params := parameters(shapes=[(40,)] * 2)), torch.zeros(40)
    for param in params:
        optimizer.state[param] = {"step": 0, "exp_avg": zeros, "exp_avg_sq": zeros}
    fresh = stepwell.AdamW(parameters(shapes=[(40,)] * 2))
    assert_same_bits(*(snapshot(run(each, range(2))) for each in (optimizer, fresh)))


@given(seed=st.integers(0, 10**6))
def test_any_run_of_edits_and_missing_gradients_follows_torch(seed):
    choose, params = random.Random(seed), parameters(shapes=[(6, 5)] * 4)
    copies = wide_copies(params)
    ours, theirs = stepwell.AdamW(params), torch.optim.AdamW(copies)
    for step in range(8):
        set_gradients(step, params, copies)
        for param, twin in zip(params, copies, strict=True):
            change, state = choose.choice(list(SAME_VALUE.values())), ours.state.get(param)
            match choose.randrange(10):
                case 0 | 1 | 2:
                    param.grad = twin.grad = None
                case 3:
                    param.grad = change(param.grad)
                case 4 if state:
                    state["exp_avg_sq"] = change(state["exp_avg_sq"])
                case 5 if state:
                    del ours.state[param], theirs.state[twin]
                case 6:
                    param.data = param.data.clone()
        option = choose.choice([{"lr": choose.random()}, {"betas": (choose.random(), 0.9)}, {}])
        for optimizer in (ours, theirs):
            optimizer.param_groups[0].update(option)
            optimizer.step()
    torch.testing.assert_close(params, copies, rtol=1e-4, atol=1e-5)
    assert [int(ours.state[p].get("step", 0)) for p in params] == [
        int(theirs.state[p].get("step", 0)) for p in copies
    ]


@pytest.mark.parametrize("rule", ["AdamW", "StableAdamW", "CAME", "Muon", "Apollo"])
def test_missing_gradients_and_new_rates_need_no_new_plan(rule, backend, monkeypatch):
    def build(params):
        return vars(stepwell)[rule](params, lr=1e-2, backend=backend)

    params, alone = (parameters(shapes=[(12, 8)] * 3 + [(0, 3), (5,)]) for _ in range(2))
    together, apart = run(build(params), [0]), [build([param]) for param in alone]
    set_gradients(0, alone)
    for optimizer in apart:
        optimizer.step()
    monkeypatch.setattr("stepwell.runtime.optimizer.UpdatePlan", None)
    for step in range(1, 6):
        set_gradients(step, params, alone)
        params[step - 1].grad = alone[step - 1].grad = None
        for optimizer in (together, *apart):
            optimizer.param_groups[0].update(lr=0.01 / step, weight_decay=0.1 * step)
            optimizer.step()
    expected = [snapshot(each)[0] for each in apart]
    torch.testing.assert_close(snapshot(together), expected, rtol=1e-4, atol=1e-6)


def test_an_option_that_is_edited_in_place_is_checked_and_used():
    rate, betas = torch.tensor(0.1), [0.9, 0.99]
    optimizer = warmed_up(lr=rate, betas=betas)
    expected = warmed_up(lr=rate.item(), betas=(0.9, 0.99))
    rate.mul_(2)
    betas[0] = 0.5
    expected.param_groups[0].update(lr=rate.item(), betas=(0.5, 0.99))
    assert_same_bits(*(snapshot(run(each, [2])) for each in (optimizer, expected)))
    betas[1] = 1.5
    for _ in range(2):
        with pytest.raises(OptimizerError, match=r"betas\[1\]=1.5"):
            optimizer.step()


def test_the_native_facts_are_pythons():
    base = torch.ones(6, 4, dtype=torch.bfloat16)
    tensors = [base[2:], base.t(), nn.Parameter(torch.ones(3).double()), torch.ones(())]
    facts = Facts(tensors)
    assert list(zip(*map(facts.column, list(Fact)[Fact.NUMEL :]), strict=True)) == [
        (
            t.numel(),
            t.is_contiguous(),
            t.storage_offset(),
            t.untyped_storage().nbytes(),
            t.data_ptr(),
        )
        for t in tensors
    ]
    assert len(set(facts.column(Fact.DTYPE))) == 3
    assert facts.hold_for(tuple(tensors))
    assert not any(facts.hold_for((*tensors[:3], other)) for other in (None, 1.0, torch.ones(())))
    like, sizes = Facts([torch.ones(0), torch.ones(2), torch.ones(2)]), array("q", [4] * 3)
    found = like.addresses_of((torch.ones(0), None, moved := torch.ones(2)), sizes)
    assert list(found) == [EMPTY, 0, moved.data_ptr()]


def test_hooks_the_profiler_and_an_overriding_subclass_each_see_a_step_once():
    class Overriding(stepwell.SGD):
        def step(self, closure=None):
            return super().step(closure)

    for kind in (stepwell.SGD, Overriding):
        optimizer, calls = kind(parameters()), []
        with register_optimizer_step_post_hook(lambda *_, calls=calls: calls.append("global")):
            run(optimizer, [0])
        with torch.profiler.profile() as profile:
            run(optimizer, [1])
        names = [event.name for event in profile.events() if event.name.startswith("Optimizer.")]
        assert (calls, names) == (["global"], [f"Optimizer.step#{kind.__name__}.step"])
