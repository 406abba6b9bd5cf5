"""The updates are torch's, to rounding error."""

import inspect

import pytest
import torch
from support import DTYPES, parameters, set_gradients, wide_copies
from torch import nn
from torch.testing import assert_close

import stepwell


def assert_tracks(optimizer, params, copies):
    for param, copy in zip(params, copies, strict=True):
        tolerance = 1e-13 if param.dtype == torch.float64 else 3e-6
        assert_close(optimizer.master(param), copy.detach(), rtol=tolerance, atol=tolerance)


def compare(name, params, backend, *, steps=100, clip=None, **options):
    copies = wide_copies(params)
    ours = vars(stepwell)[name](params, max_grad_norm=clip, backend=backend, **options)
    theirs = vars(torch.optim)[name](copies, **options)
    for step in range(steps):
        set_gradients(step, params, copies, scale=0.01 if step % 3 else 1.0)  # some steps unclipped
        ours.step()
        if clip:
            norm = torch.cat([copy.grad.flatten().double() for copy in copies]).norm()
            assert ours.last_step.grad_norm == pytest.approx(norm.item(), rel=1e-11)
            nn.utils.clip_grad_norm_(copies, clip)
        theirs.step()
    assert_tracks(ours, params, copies)
    return ours


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("clip", [None, 1.0])
def test_100_adamw_updates_agree(backend, dtype, clip):
    compare("AdamW", parameters(dtype), backend, clip=clip, lr=1e-2, weight_decay=0.1)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Adam", {}),
        ("Adam", {"weight_decay": 0.1}),
        ("Adam", {"weight_decay": 0.1, "decoupled_weight_decay": True}),
        ("Adam", {"weight_decay": 0.1, "maximize": True, "amsgrad": True}),
        ("AdamW", {"amsgrad": True, "betas": (0.8, 0.9)}),
        ("AdamW", {"maximize": True}),
        ("AdamW", {"betas": (0.0, 0.0), "eps": 1e-3}),
        ("AdamW", {"lr": torch.tensor(2.0**-7, dtype=torch.float64)}),
        ("AdamW", {"foreach": True}),
        ("AdamW", {"fused": True}),
    ],
    ids=str,
)
def test_every_option_agrees(backend, name, options):
    compare(name, parameters(torch.float64), backend, clip=1.0, **options)


def test_dtypes_mix_in_one_model(backend):
    params = [p for seed, dtype in enumerate(DTYPES) for p in parameters(dtype, seed=seed)]
    compare("AdamW", params, backend, steps=30)


def test_tensors_larger_than_a_chunk_agree(backend):
    shapes = [(1, 300_001), (700, 401), (31,), (32,), (33,)]
    compare("AdamW", parameters(torch.bfloat16, shapes), backend, steps=3, clip=1.0)


@pytest.mark.parametrize("name", ["Adam", "AdamW"])
def test_arguments_and_defaults_are_torchs(name):
    ours = inspect.signature(vars(stepwell)[name]).parameters
    theirs = inspect.signature(vars(torch.optim)[name]).parameters
    for key, argument in theirs.items():
        assert (ours[key].default, ours[key].kind) == (argument.default, argument.kind)
    assert list(ours)[:6] == list(theirs)[:6]


def test_groups_schedulers_and_missing_gradients(backend):
    """One clip covers all groups; options are read at each step; counts are per parameter."""
    params = parameters(torch.bfloat16)
    copies = wide_copies(params)

    def groups(ps):
        return [{"params": ps[:2], "weight_decay": 0.5}, {"params": ps[2:], "amsgrad": True}]

    ours = stepwell.AdamW(groups(params), max_grad_norm=0.5, backend=backend)
    theirs = torch.optim.AdamW(groups(copies))
    schedulers = [torch.optim.lr_scheduler.OneCycleLR(o, 0.02, 41) for o in (ours, theirs)]
    for step in range(40):
        set_gradients(step, params, copies)
        params[step % 5].grad = copies[step % 5].grad = None
        ours.step()
        nn.utils.clip_grad_norm_(copies, 0.5)
        theirs.step()
        for scheduler in schedulers:
            scheduler.step()
    assert_tracks(ours, params, copies)
    assert [ours.state[p]["step"].item() for p in params] == [32] * 5


def test_clipping_by_value_agrees(backend):
    params = parameters()
    copies = wide_copies(params)
    ours = stepwell.AdamW(params, max_grad_value=0.3, backend=backend)
    theirs = torch.optim.AdamW(copies)
    for step in range(20):
        set_gradients(step, params, copies)
        ours.step()
        nn.utils.clip_grad_value_(copies, 0.3)
        theirs.step()
    assert_tracks(ours, params, copies)


LAYOUTS = {
    "transposed": lambda t: t.transpose(0, 3).contiguous().transpose(0, 3),
    "channels_last": lambda t: t.contiguous(memory_format=torch.channels_last),
    "strided": lambda t: t.repeat_interleave(2, dim=3)[..., ::2],
    "offset": lambda t: torch.cat([t.flatten()[:1], t.flatten()])[1:].view(t.shape),
    "contiguous": torch.clone,
}


@pytest.mark.parametrize("weight_layout", LAYOUTS)
@pytest.mark.parametrize("grad_layout", ["contiguous", "channels_last", "strided"])
def test_any_layout_agrees(backend, weight_layout, grad_layout):
    params = [nn.Parameter(LAYOUTS[weight_layout](torch.randn(6, 3, 4, 5).bfloat16()))]
    strides, copies = params[0].stride(), wide_copies(params)
    ours = stepwell.AdamW(params, lr=0.01, max_grad_norm=1.0, backend=backend)
    theirs = torch.optim.AdamW(copies, lr=0.01)
    for step in range(6):
        set_gradients(step, params, copies)
        if step != 3:  # the layout changes under a running optimizer, and changes back
            params[0].grad = LAYOUTS[grad_layout](params[0].grad)
        ours.step()
        nn.utils.clip_grad_norm_(copies, 1.0)
        theirs.step()
    assert_tracks(ours, params, copies)
    assert params[0].stride() == strides


def test_a_view_is_updated_without_touching_its_neighbours(backend):
    memory = torch.ones(3, 200, dtype=torch.bfloat16)
    params = [nn.Parameter(memory[0, ::2]), nn.Parameter(memory[1, 1:46])]
    optimizer = stepwell.AdamW(params, lr=0.25, weight_decay=0, backend=backend)
    for param in params:
        param.grad = torch.ones(1, dtype=torch.bfloat16).expand_as(param)
    optimizer.step()
    expected = torch.ones_like(memory)
    expected[0, ::2] = expected[1, 1:46] = 0.75
    assert torch.equal(memory, expected)


def test_a_tied_weight_listed_twice_is_counted_and_updated_once(backend):
    params = parameters(shapes=[(9, 9)])
    copies = wide_copies(params)
    with pytest.warns(UserWarning, match="duplicate"):
        ours = stepwell.AdamW(params * 2, backend=backend)
    set_gradients(0, params, copies)
    ours.step()
    torch.optim.AdamW(copies).step()
    assert_tracks(ours, params, copies)
    assert ours.last_step.grad_norm == pytest.approx(copies[0].grad.norm().item())


def test_parameters_that_share_memory_get_both_updates(backend):
    def pair():
        memory = torch.ones(600_000)
        return [nn.Parameter(memory), nn.Parameter(memory)]

    params, copies = pair(), pair()
    set_gradients(0, params, copies)
    ours = stepwell.AdamW(params, lr=0.1, backend=backend)
    ours.step()
    torch.optim.AdamW(copies, lr=0.1, foreach=False).step()
    assert_tracks(ours, params, copies)


def test_fp32_gradients_on_bf16_weights(backend):
    params = parameters(torch.bfloat16)
    copies = wide_copies(params)
    set_gradients(0, copies)
    for param, copy in zip(params, copies, strict=True):
        param.grad_dtype = torch.float32
        param.grad = copy.grad.clone()
    ours = stepwell.AdamW(params, backend=backend)
    ours.step()
    torch.optim.AdamW(copies).step()
    assert_tracks(ours, params, copies)


@pytest.mark.parametrize("lr", [1e-4, 1e-6])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_updates_far_below_a_16_bit_step_are_not_lost(dtype, lr):
    params = [nn.Parameter(torch.ones(40, dtype=dtype))]
    copies = wide_copies(params)
    ours = stepwell.AdamW(params, lr=lr, weight_decay=0)
    theirs = torch.optim.AdamW(copies, lr=lr, weight_decay=0)
    params[0].grad, copies[0].grad = torch.ones_like(params[0]), torch.ones(40)
    for _ in range(500):
        ours.step()
        theirs.step()
    assert_close(1 - ours.master(params[0]), 1 - copies[0].detach(), rtol=1e-3, atol=0)
    assert torch.equal(params[0].detach(), copies[0].detach().to(dtype))
