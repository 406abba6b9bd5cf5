"""What only a real GPU can show."""

from functools import partial

import pytest
import torch
from gpu.workloads import recipe
from matrix import build, masters, small_weights
from support import TinyModel, assert_same_bits, run, set_gradients, snapshot
from torch import nn

import stepwell

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize("rule", ["AdamW", "SGD", "Lion", "StableAdamW", "CAME", "Muon"])
def test_a_step_does_not_wait_for_the_device(rule, backend):
    params = small_weights(torch.bfloat16, device="cuda")
    optimizer = run(build(rule, params, state_bits=8, master_bits=24, backend=backend), [0])
    set_gradients(1, params)
    torch.cuda.set_sync_debug_mode("error")
    try:
        optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert optimizer.state[params[0]]["step"] == 2


def test_it_runs_on_the_current_stream():
    expected = run(build("AdamW", small_weights(torch.float32, device="cuda")), [0, 1])
    params = small_weights(torch.float32, device="cuda")
    optimizer = run(build("AdamW", params), [0])
    set_gradients(1, params)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for param in params:
            param.grad.neg_()
        torch.cuda._sleep(10**8)  # a launch on another stream would see the wrong signs
        for param in params:
            param.grad.neg_()
        optimizer.step()
    torch.cuda.synchronize()
    assert_same_bits(snapshot(optimizer), snapshot(expected))


def test_a_tensor_of_more_than_two_billion_elements():
    if torch.cuda.mem_get_info()[0] < 24 * 2**30:
        pytest.skip("needs 24 GiB")
    param = nn.Parameter(torch.zeros(2**31 + 5000, dtype=torch.bfloat16, device="cuda"))
    param.grad = torch.ones_like(param)
    param.grad[-1] = -2
    options = {"lr": 0.5, "state_bits": 8, "master_bits": 24, "backend": "triton"}
    optimizer = stepwell.AdamW([param], **options)
    optimizer.step()
    assert optimizer.last_step.grad_norm == pytest.approx((param.numel() + 3) ** 0.5, rel=1e-12)
    assert [*map(float, param.detach()[:-1].aminmax()), param[-1].item()] == [-0.5, -0.5, 0.5]


def test_a_model_on_several_devices_has_one_norm():
    devices = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    together = build("AdamW", small_weights(torch.float32))
    params = [
        nn.Parameter(param.detach().to(devices[index % len(devices)]))
        for index, param in enumerate(small_weights(torch.float32))
    ]
    spread = run(build("AdamW", params), range(3))
    torch.testing.assert_close(masters(spread), masters(run(together, range(3))), rtol=0, atol=1e-6)
    assert spread.last_step.grad_norm == pytest.approx(together.last_step.grad_norm, rel=1e-12)


def stepper_for(dtype=torch.bfloat16, **optimizer):
    return stepwell.Stepper(TinyModel(dtype, width=128).cuda(), recipe(**optimizer))


def accumulate(stepper, batches):
    for batch in stepper.accumulate(batches, weight=len):
        stepper.backward(stepper.model(batch))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dtype": torch.float16},
        {"state_device": "cpu"},
        {"capturable": True},
        {"ema_decay": 0.9, "adaptive_clip": 1.05},
    ],
    ids=str,
)
def test_a_steppers_loop_has_no_hidden_wait(options):
    stepper, batches = stepper_for(**options), torch.randint(16, (5, 2, 12), device="cuda")
    for index, window in enumerate(batches):
        torch.cuda.set_sync_debug_mode("error" if index > 1 else "default")
        try:
            if index == 4:  # the debug mode does not see a wait for an event
                torch.cuda._sleep(10**9)
            accumulate(stepper, window)
            report = stepper.step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert not torch.cuda.current_stream().query()
    assert (report.step, report.loss > 0) == (5, True)


@pytest.mark.parametrize("rule", ["AdamW", "StableAdamW", "CAME", "Muon"])
@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_a_captured_step_replays_with_the_bits_of_eager_ones(rule, backend):
    def start():
        params = small_weights(torch.bfloat16, device="cuda")
        optimizer = build(
            rule, params, state_bits=8, master_bits=24, capturable=True, backend=backend
        )
        group = optimizer.param_groups[0]
        group["lr"] = torch.tensor(group["lr"], device="cuda")
        return params, run(optimizer, [0]), group["lr"]

    (params, captured, rate), (twins, eager, eager_rate) = start(), start()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured.step()
    for step in range(1, 5):
        set_gradients(step, twins)
        if step == 2:
            twins[0].grad[0, 0] = torch.nan
        torch._foreach_copy_([p.grad for p in params], [p.grad for p in twins])
        rate.mul_(0.5), eager_rate.mul_(0.5)
        graph.replay()
        eager.step()
        assert captured.last_step.skipped == (step == 2)
    assert_same_bits(snapshot(captured), snapshot(eager))
    assert captured.skipped_steps == 1


@pytest.mark.parametrize(
    "options", [{}, {"dtype": torch.float16}, {"state_device": "cpu"}], ids=str
)
def test_a_captured_stepper_goes_on_as_an_eager_one(options):
    data, results = torch.randint(16, (10, 2, 12), device="cuda"), []
    for captures in (True, False):
        stepper, window = stepper_for(capturable=True, **options), data[0].clone()

        def eager(stepper=stepper, window=window):
            accumulate(stepper, window)
            return stepper.step()

        reports = [eager()]  # every other step is monitored, and so is eager too
        step = stepper.capture(partial(accumulate, stepper, window)) if captures else eager
        for index, batches in enumerate(data[1:]):
            window.copy_(batches)
            reports.append(eager() if index == 3 else step())
        state = stepper.state_dict()
        results.append(
            ([{**r.to_dict(), **r.parameters} for r in reports], state, snapshot(stepper.optimizer))
        )
    assert_same_bits(*results)


def test_what_a_graph_would_get_wrong_is_refused():
    for capturable, message in [(False, "pass capturable=True"), (True, "run one step")]:
        params = small_weights(torch.float32, device="cuda")
        optimizer = run(stepwell.AdamW(params, capturable=capturable), range(not capturable))
        set_gradients(0, params)
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            params[0].grad.neg_()
            with pytest.raises(stepwell.OptimizerError, match=message):
                optimizer.step()
    stepper = stepper_for(capturable=True)
    work = partial(accumulate, stepper, torch.randint(16, (2, 12), device="cuda"))
    work(), stepper.step()
    replay = stepper.capture(work)
    stepper.load_state_dict(stepper.state_dict())
    with pytest.raises(stepwell.TrainingError, match="capture it again"):
        replay()


def test_offload_and_moving_free_the_device():
    params = [nn.Parameter(torch.zeros(4096, 4096, device="cuda"))]
    params[0].grad = torch.ones_like(params[0])
    before, slack = torch.cuda.memory_allocated(), 2**22
    torch.cuda.reset_peak_memory_stats()
    stepwell.AdamW(params, state_device="cpu").step()
    assert torch.cuda.max_memory_allocated() < before + slack
    (optimizer := stepwell.AdamW(params)).step()
    assert torch.cuda.memory_allocated() >= before + 2 * params[0].nbytes
    optimizer.move_state("cpu")
    assert torch.cuda.memory_allocated() < before + slack


def test_released_gradients_give_the_bits_of_kept_ones():
    results = []
    for release in (True, False):
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(6))).cuda().bfloat16()
        optimizer = stepwell.AdamW(model.parameters(), state_bits=8, gradient_release=release)
        for batch in torch.randn(3, 4, 2048, device="cuda").bfloat16():
            model(batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        results.append(snapshot(optimizer))
    assert_same_bits(*results)
