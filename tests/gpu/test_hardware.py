"""What only a real GPU can show."""

import pytest
import torch
from matrix import build, masters, small_weights
from support import assert_same_bits, run, set_gradients, snapshot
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
