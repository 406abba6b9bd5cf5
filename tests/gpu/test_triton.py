import copy
import math
from pathlib import Path

import pytest
import torch
from matrix import CASES, build, masters, small_weights
from support import DTYPES, assert_same_bits, python, run, set_gradients, snapshot, wide_copies
from torch import nn

import stepwell
from stepwell.kernels import backends
from stepwell.kernels.gpu import backend as gpu
from stepwell.kernels.reference import ReferenceBackend

# Whole tiles and a part; an odd width; and some too small to pack.
SHAPES = [(65, 64), (33, 125), (3, 5), (0, 4)]


def moved(params, device):
    return [nn.Parameter(param.detach().to(device, copy=True)) for param in params]


@pytest.mark.parametrize(("rule", "dtype", "master_bits", "state_bits"), CASES, ids=str)
def test_it_agrees_skips_and_resumes_bit_for_bit_by_way_of_the_cpu(
    device, rule, dtype, master_bits, state_bits
):
    bits = {"state_bits": state_bits, "master_bits": master_bits}
    params = small_weights(dtype, SHAPES, device)
    first = run(build(rule, params, backend="triton", **bits), [0])
    on_cpu = build(rule, moved(params, "cpu"), backend="reference", **bits)
    on_cpu.load_state_dict(first.state_dict())
    second = build(rule, moved(params, device), backend="triton", **bits)
    second.load_state_dict(on_cpu.state_dict())

    params[1].grad[32, 124] = math.nan
    with pytest.warns(stepwell.StepwellWarning):
        assert (first.step(), first.skipped_steps) == (None, 1)
    assert_same_bits(snapshot(on_cpu), snapshot(first))
    assert_same_bits(snapshot(run(second, [1])), snapshot(run(first, [1])))

    reference = build(rule, small_weights(dtype, SHAPES, device), backend="reference", **bits)
    start, expected = masters(reference), masters(run(reference, range(2)))
    # A last-place difference now and then tips a rounding. On a GPU, bf16 products magnify that.
    exact = state_bits == master_bits == 32
    error = 0.03 if device == "cuda" and rule in ("Muon", "Apollo") else 5e-5 if exact else 0.01
    assert (masters(first) - expected).norm() < error * (expected - start).norm()
    assert first.last_step.grad_norm == pytest.approx(reference.last_step.grad_norm, rel=1e-12)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_views_and_gradients_that_move_agree_with_torch(device, dtype):
    """Unaligned, strided and transposed, with gradients at another alignment each step."""
    memory = torch.randn(4, 9000, device=device).to(dtype)
    before = memory.clone()
    views = (
        memory[0, 1:8200],
        memory[1, :100:2],
        memory[2, :4200].view(60, 70).t(),
        memory[3, :4096],
    )
    params = [nn.Parameter(view) for view in views]
    copies = wide_copies(params)
    ours = stepwell.AdamW(params, lr=0.01, max_grad_norm=1.0, backend="triton")
    theirs = torch.optim.AdamW(copies, lr=0.01)
    for step in range(3):
        set_gradients(step, params, copies)
        for param in params:
            padded = nn.functional.pad(param.grad.flatten(), (step, 0))
            param.grad = padded[step:].view(param.shape)
        ours.step()
        assert ours.last_step.max_grad == max(c.grad.abs().max().item() for c in copies)
        nn.utils.clip_grad_norm_(copies, 1.0)
        theirs.step()
    torch.testing.assert_close([ours.master(p) for p in params], copies, rtol=1e-5, atol=1e-6)
    for untouched in (
        (0, 0),
        (0, slice(8200, None)),
        (1, slice(1, None, 2)),
        (3, slice(4096, None)),
    ):
        assert torch.equal(memory[untouched], before[untouched])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_nan_is_not_hidden_and_names_its_tensor(device, dtype):
    params = small_weights(dtype, [(5,), (9000,)], device)
    optimizer = stepwell.SGD(list(zip("ab", params, strict=True)), backend="triton")
    set_gradients(0, params)
    params[1].grad[0], params[1].grad[5000] = math.inf, -math.nan
    with pytest.warns(stepwell.StepwellWarning, match="gradient of b"):
        assert (optimizer.step(), optimizer.skipped_steps) == (None, 1)
    assert math.isnan(optimizer.last_step.max_grad)


def test_a_step_has_one_launch_a_pass_however_many_tensors_and_whatever_the_rate(
    device, monkeypatch
):
    kernels, run_kernel = [], gpu._Grid.run
    monkeypatch.setattr(gpu._Grid, "run", lambda *a: (kernels.append(a[1]), run_kernel(*a)))
    params = small_weights(torch.bfloat16, [(size, 3) for size in range(1, 12)], device)
    optimizer = stepwell.AdamW(params, max_grad_norm=1.0, backend="triton")
    for step in range(3):
        optimizer.param_groups[0]["lr"] = 1 / (1 + step)
        run(optimizer, [step])
    assert (len(kernels), len(set(map(id, kernels)))) == (6, 2)


def test_a_copy_of_an_optimizer_goes_on_alike(device):
    optimizer = run(
        stepwell.AdamW(small_weights(torch.float32, SHAPES, device), backend="triton"), [0]
    )
    twin = copy.deepcopy(optimizer)
    assert_same_bits(snapshot(run(twin, [1])), snapshot(run(optimizer, [1])))


def test_auto_takes_triton_once_it_has_passed_its_trial(device):
    assert type(backends.checked_triton_or_reference(torch.device(device))) is gpu.TritonBackend


def out_of_order(*_):
    raise RuntimeError("no compiler")


@pytest.mark.parametrize(
    ("owner", "name", "fault", "reason"),
    [
        (gpu, "_launch", lambda *_: [], "disagreed with the reference"),
        (gpu, "_launch", out_of_order, "RuntimeError: no compiler"),
        (backends, "find_spec", lambda _: None, "Triton is not installed"),
    ],
)
def test_otherwise_it_takes_the_reference_and_says_why(
    device, monkeypatch, owner, name, fault, reason
):
    monkeypatch.setattr(owner, name, fault)
    with pytest.warns(stepwell.StepwellWarning, match=f"slower reference backend.*{reason}"):
        assert type(backends.checked_triton_or_reference(torch.device(device))) is ReferenceBackend


def test_another_device_is_told_of_the_reference_once():
    with pytest.warns(stepwell.StepwellWarning, match="do not run on mps") as warnings:
        chosen = [backends.backend_for("auto", torch.device("mps")) for _ in range(3)]
    assert (len(warnings), type(chosen[2])) == (1, ReferenceBackend)
    with pytest.raises(stepwell.OptimizerError, match="do not run on mps"):
        backends.backend_for("triton", torch.device("mps"))


def test_the_benchmark_runs_without_the_recipes_dependencies():
    """A machine with a GPU may have torch and Triton, and no way to install pydantic."""
    root = Path(__file__).parents[2]
    printed = python(
        """
        import runpy, sys
        sys.modules.update(pydantic=None, yaml=None, safetensors=None, bitsandbytes=None)
        sys.path[:0], sys.argv[1:] = sys.argv[1:], ["--smoke", "--rounds", "2"]
        runpy.run_module("benchmarks.gpu", run_name="__main__")
        """,
        root,
        root / "src",
    )
    assert printed.count("| smoke | stepwell") == 4
