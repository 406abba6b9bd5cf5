import copy
import math
import os
from pathlib import Path

import pytest
import torch
from custom_rules import Transcendental
from hypothesis import given
from hypothesis import strategies as st
from matrix import CASES, RULES, build, masters, small_weights
from support import DTYPES, assert_same_bits, python, run, set_gradients, snapshot, wide_copies
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

import stepwell
from stepwell.kernels import backends
from stepwell.kernels.decision import Limits, Slot, decide_on_device, decide_on_host
from stepwell.kernels.gpu import backend as gpu
from stepwell.kernels.reference import ReferenceBackend
from stepwell.kernels.trial import Tried
from stepwell.kernels.uploads import addresses_of

# Whole tiles and a part; an odd width; and some too small to pack.
SHAPES = [(65, 64), (33, 125), (3, 5), (0, 4)]
# The interpreter is slow, so it takes a sample. `make ptx` and `make gpu` take the whole matrix.
INTERPRETED = os.environ["TRITON_INTERPRET"] == "1"
SAMPLE = [("AdamW", torch.bfloat16, 24, 8), ("AdamW", torch.float16, 32, 4)] + [
    (rule, torch.float32, 32, 32) for rule in ("SGD", "StableAdamW", "Muon")
]
MATRIX = SAMPLE if INTERPRETED else CASES
PRECISIONS = [(32, 32)] if INTERPRETED else [(32, 32), (8, 24)]


def moved(params, device):
    return [nn.Parameter(param.detach().to(device, copy=True)) for param in params]


@pytest.mark.parametrize(("rule", "dtype", "master_bits", "state_bits"), MATRIX, ids=str)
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


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_gradients_of_any_size_and_alignment_are_measured_as_in_double(device, dtype):
    """Each has a whole tile and a part. In the last ones, the tiles differ in size."""
    info, base = torch.finfo(dtype), torch.randn(9000, dtype=torch.float64).clamp(-4, 4)
    extremes = [max(info.tiny / 16, 1e-140), min(info.max / 4, 1e140)]
    scales = [0, 1, *extremes, *([] if dtype == torch.float16 else [1e-20, 3e-10, 2e17, 1e19])]
    grads = [base * scale for scale in scales]
    grads += [base.index_fill(0, torch.tensor(8500), odd) for odd in (extremes[1], math.inf)]
    grads = [grad.to(device, dtype) for grad in grads]
    grads += [grads[1][1:], grads[3][1:]]
    table = addresses_of(grads, grads[0].device)
    sizes = gpu.TritonBackend().prepare_measure(grads, dtype)(grads, table)
    wide = [grad.cpu().double() for grad in grads]
    expected = [[math.fsum(each.square().tolist()), each.abs().max().item()] for each in wide]
    torch.testing.assert_close(sizes.tolist(), expected, rtol=1e-13, atol=0)


class Operations(TorchDispatchMode):
    """Every torch operation and every launch, but not the interpreter's own operations."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.names, self.kernels, launch = [], set(), gpu.launch

        def counted(kernel, *arguments):
            self.names.append(kernel.__name__)
            self.kernels.add(id(kernel))
            with _disable_current_modes():
                launch(kernel, *arguments)

        monkeypatch.setattr(gpu, "launch", counted)

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        if function.namespace == "aten":
            self.names.append(str(function))
        return function(*arguments, **(options or {}))


@pytest.mark.parametrize("bits", [{}, {"state_bits": 8, "master_bits": 24}], ids=str)
@pytest.mark.parametrize("count", [2, 12])
def test_a_step_has_12_operations_at_most_whatever_the_rate_and_the_gradients(
    device, monkeypatch, count, bits
):
    shapes = [(64, 64), *((size, 3) for size in range(1, count))]
    params = small_weights(torch.bfloat16, shapes, device)
    optimizer = run(stepwell.AdamW(params, max_grad_norm=1.0, backend="triton", **bits), [0])
    operations, kernels = Operations(monkeypatch), []
    for step in range(1, 3):
        optimizer.param_groups[0]["lr"] = 1 / (1 + step)
        set_gradients(step, params)
        if count > 2:
            params[step].grad = None
        operations.names.clear()
        with operations:
            optimizer.step()
        assert 5 <= len(operations.names) <= 12, operations.names
        kernels.append(len(operations.kernels))
    assert kernels[0] == kernels[1]
    assert [int(optimizer.state[p]["step"]) for p in params[:3]] == ([3, 2, 2], [3, 3])[count == 2]


def test_a_released_bucket_has_12_operations_at_most(device, monkeypatch):
    params = small_weights(torch.bfloat16, [(size, 3) for size in range(1, 12)], device)
    optimizer = run(stepwell.AdamW(params, gradient_release=True, backend="triton"), [0])
    set_gradients(1, params)
    with Operations(monkeypatch) as operations:
        optimizer.step()
    assert 5 <= len(operations.names) <= 12, operations.names
    assert all(param.grad is None for param in params)


@pytest.mark.parametrize("bits", [(8, 24), (4, 16)][: 1 if INTERPRETED else 2], ids=str)
@pytest.mark.parametrize("rule", ["AdamW", "CAME"])
def test_narrow_matrices_agree_with_the_reference(device, rule, bits):
    """LoRA's, in whole tiles and a part of one, beside a width that has no kernel of its own."""
    shapes, ends = [(300, 16), (16, 300), (530, 8), (1030, 4), (350, 12)], []
    for backend in ("triton", "reference"):
        params = small_weights(torch.bfloat16, shapes[: 5 if rule == "AdamW" else 1], device)
        optimizer = build(rule, params, backend=backend, state_bits=bits[0], master_bits=bits[1])
        start = [optimizer.master(param) for param in params]
        run(optimizer, range(2))
        ends.append([optimizer.master(p) - s for p, s in zip(params, start, strict=True)])
    for ours, expected in zip(*ends, strict=True):
        assert (ours - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_users_rule_and_every_wrapping_agree_with_the_reference(device, dtype):
    extras = {"ema_decay": 0.9, "ema_warmup": True, "cautious_decay": True, "adaptive_clip": 1.05}
    ends = []
    for backend in ("triton", "reference"):
        params = small_weights(dtype, SHAPES, device)
        optimizer = run(Transcendental(params, backend=backend, max_grad_value=1, **extras), [0, 1])
        ends.append([(optimizer.master(p), optimizer.average(p)) for p in params])
    torch.testing.assert_close(*ends, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(("state_bits", "master_bits"), PRECISIONS)
def test_offloaded_and_capturable_steps_give_the_bits_of_ordinary_ones(
    device, state_bits, master_bits
):
    results, bits = [], {"state_bits": state_bits, "master_bits": master_bits}
    rate = torch.tensor(0.5, dtype=torch.float64, device=device)
    for options in (
        {"lr": 0.5},
        {"lr": 0.5, "state_device": "cpu"},
        {"lr": rate, "capturable": True},
    ):
        params = small_weights(torch.bfloat16, SHAPES, device)
        optimizer = stepwell.AdamW(params, max_grad_norm=1.0, backend="triton", **bits, **options)
        run(optimizer, [0])
        optimizer.param_groups[0]["lr"] /= 4
        run(optimizer, [1]).state_dict()  # which waits for the kernels
        results.append(snapshot(optimizer))
    assert_same_bits(results[1], results[0])
    assert_same_bits(results[2], results[0])


def test_a_capturable_step_makes_no_host_read_and_no_new_table(device, monkeypatch):
    params = small_weights(torch.bfloat16, SHAPES, device)
    rate = torch.tensor(0.1, device=device)
    optimizer = stepwell.AdamW(params, rate, max_grad_norm=1.0, capturable=True, backend="triton")
    run(optimizer, [0])
    params[0].grad[0, 0] = math.nan
    before = snapshot(optimizer)
    with monkeypatch.context() as patch, Operations(patch) as operations:
        patch.setattr("stepwell.runtime.guarded.is_capturing", lambda: True)
        for name in ("tolist", "item", "__float__", "__bool__"):
            patch.setattr(torch.Tensor, name, out_of_order)
        patch.setattr(gpu, "uploaded", out_of_order)
        optimizer.step()
    assert not [name for name in operations.names if "scalar" in name or "copy" in name]
    assert (optimizer.skipped_steps, optimizer.last_step.skipped) == (1, True)
    assert_same_bits(snapshot(optimizer), before)


@pytest.mark.parametrize(("state_bits", "master_bits"), PRECISIONS)
def test_a_monitored_step_gives_the_norms_and_the_same_bits(device, state_bits, master_bits):
    results = []
    for every in (None, 1):
        model = nn.ParameterList(small_weights(torch.bfloat16, SHAPES, device))
        bits = {"state_bits": state_bits, "master_bits": master_bits}
        optimizer = build("AdamW", list(model), backend="triton", **bits)
        stepper = stepwell.Stepper(model, {"monitor": {"every": every}}, optimizer=optimizer)
        before = list(map(optimizer.master, model))
        set_gradients(0, model)
        model[2].grad = None
        report = stepper.step()
        results.append(snapshot(optimizer))
    assert_same_bits(*results)
    for stats, param, old in zip(report.parameters.values(), model, before, strict=True):
        new = optimizer.master(param)
        expected = [new.norm().item(), (new - old).norm().item()]
        assert [stats.weight_norm, stats.update_norm] == pytest.approx(expected, rel=1e-5)


def test_a_copy_of_an_optimizer_goes_on_alike(device):
    optimizer = run(
        stepwell.AdamW(small_weights(torch.float32, SHAPES, device), backend="triton"), [0]
    )
    twin = copy.deepcopy(optimizer)
    assert_same_bits(snapshot(run(twin, [1])), snapshot(run(optimizer, [1])))


@pytest.fixture
def tried(device, monkeypatch):
    """Makes backend="auto" what it is on a GPU, in a process that has made no trial yet."""
    place = torch.empty(0, device=device).device
    backend = backends.tried_triton_or_reference(place)
    assert type(backend) is Tried
    for module in ("update.sorting", "update.batch", "update.plan", "grad_stats"):
        monkeypatch.setattr(f"stepwell.runtime.{module}.backend_for", lambda *_: backend)
    return backend


def two_steps(device, rule="AdamW", shapes=((300, 16),), **options):
    params = small_weights(torch.bfloat16, shapes, device)
    return snapshot(run(build(rule, params, state_bits=8, master_bits=24, **options), range(2)))


@pytest.mark.parametrize("rule", ["AdamW", "CAME"])
def test_auto_takes_each_kernel_once_it_has_passed_its_trial(device, rule, request):
    expected = two_steps(device, rule, backend="triton")
    request.getfixturevalue("tried")
    assert_same_bits(two_steps(device, rule), expected)


@pytest.mark.skipif(INTERPRETED, reason="left to make ptx")
@pytest.mark.parametrize("rule", RULES)
def test_no_rules_kernels_fail_their_trials(device, tried, rule):
    """A failure would be a warning, which is an error here."""
    params = small_weights(torch.bfloat16, [(64, 96)], device)
    optimizer = run(build(rule, params, state_bits=4, master_bits=16, ema_decay=0.9), [0])
    assert optimizer.state[params[0]]["step"] == 1


@given(
    squares=st.lists(
        st.floats(0, 1e30) | st.sampled_from([math.inf, math.nan]), min_size=1, max_size=4
    ),
    max_norm=st.sampled_from([math.inf, 0.5]),
    scale=st.sampled_from([None, 1024.0]),
    limit=st.sampled_from([None, 10.0]),
)
def test_every_backend_decides_alike(squares, max_norm, scale, limit):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    sizes = torch.tensor([[each, each**0.5] for each in squares], dtype=torch.float64)
    numbers = [each and torch.tensor(each, device=device) for each in (scale, limit, 3.0)]
    limits, table = Limits(max_norm, *numbers), sizes.to(device)
    expected = decide_on_host(sizes, limits)
    for decision in (decide_on_device(table, limits), gpu.TritonBackend().decide(table, limits)):
        if expected[Slot.SKIP]:  # then there is no factor, and any row at fault will do
            assert (
                expected[Slot.NORM].isfinite()
                or not sizes[int(decision[Slot.CULPRIT]), 0].isfinite()
            )
            decision[Slot.FACTOR] = expected[Slot.FACTOR]
        decision[Slot.CULPRIT] = expected[Slot.CULPRIT]
        torch.testing.assert_close(decision.cpu(), expected, equal_nan=True)


def out_of_order(*_):
    raise RuntimeError("no compiler")


@pytest.mark.parametrize(
    ("fault", "reason"),
    [(lambda *_: [], "disagreed with the reference"), (out_of_order, "RuntimeError: no compiler")],
)
def test_otherwise_it_takes_the_reference_for_that_kernel_and_says_why(
    device, monkeypatch, request, fault, reason
):
    expected = two_steps(device, backend="reference")
    request.getfixturevalue("tried")
    monkeypatch.setattr(gpu._Launch, "__call__", fault)
    with pytest.warns(stepwell.StepwellWarning, match=f"slower reference.*{reason}") as warnings:
        assert_same_bits(two_steps(device), expected)
    assert len(warnings) == 1


def test_a_lack_of_memory_in_a_trial_is_no_verdict(device, monkeypatch, tried):
    def exhausted(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    params = small_weights(torch.float32, SHAPES, device)
    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(gpu, "launch", exhausted)
        run(optimizer := stepwell.SGD(params), [0])
    assert run(optimizer, [0]).state[params[0]]["step"] == 1


def test_without_triton_it_takes_the_reference(device, monkeypatch):
    monkeypatch.setattr(backends, "find_spec", lambda _: None)
    with pytest.warns(stepwell.StepwellWarning, match="Triton is not installed"):
        assert type(backends.tried_triton_or_reference(torch.device(device))) is ReferenceBackend


def test_another_device_is_told_of_the_reference_once():
    with pytest.warns(stepwell.StepwellWarning, match="do not run on mps") as warnings:
        chosen = [backends.backend_for("auto", torch.device("mps")) for _ in range(3)]
    assert (len(warnings), type(chosen[2])) == (1, ReferenceBackend)
    with pytest.raises(stepwell.OptimizerError, match="do not run on mps"):
        backends.backend_for("triton", torch.device("mps"))


@pytest.mark.slow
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
    assert printed.count("| smoke | stepwell") == 6
