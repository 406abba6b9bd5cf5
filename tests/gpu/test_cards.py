"""Any maker's card, and a model on another card than the current one."""

import threading

import pytest
import torch
from matrix import RULES, build, masters, small_weights
from support import TinyModel, assert_same_bits, run, set_gradients, snapshot

import stepwell

pytestmark = [
    pytest.mark.skipif(not torch.accelerator.is_available(), reason="needs a GPU"),
    pytest.mark.filterwarnings("ignore:.*Triton's kernels do not run on"),
]
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA or ROCm")


@pytest.fixture
def card():
    """The last one, which is not the current one if there are several."""
    kind = torch.accelerator.current_accelerator().type
    return torch.device(kind, torch.accelerator.device_count() - 1)


@pytest.mark.parametrize("rule", RULES)
def test_every_rule_updates_as_on_the_cpu(rule, card, monkeypatch):
    monkeypatch.setattr("stepwell.optim.muon.has_fast_bf16", lambda device: False)
    monkeypatch.setattr("stepwell.runtime.update.batch.has_fast_bf16", lambda device: False)
    ours, expected = (
        run(build(rule, small_weights(torch.float32, device=each), backend="reference"), range(3))
        for each in (card, "cpu")
    )
    close = torch.isclose(masters(ours), masters(expected), rtol=0, atol=1e-4)
    assert close.double().mean() > 0.999  # a rounding may tip one of Lion's signs


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_huge_and_tiny_gradients_are_measured(scale, card):
    optimizer = stepwell.SGD(params := small_weights(torch.float32, device=card), max_grad_norm=1.0)
    set_gradients(0, params, scale=scale)
    norm = torch.cat([param.grad.cpu().double().flatten() for param in params]).norm().item()
    optimizer.step()
    assert optimizer.last_step.grad_norm == pytest.approx(norm, rel=1e-5, abs=0)


@pytest.mark.parametrize("state_device", [None, "cpu"])
def test_a_run_with_dropout_resumes_exactly(state_device, card, tmp_path):
    results = []
    for resumes in (False, True):
        model = TinyModel(torch.bfloat16, dropout=0.5, width=128).to(card)
        recipe = {"optimizer": {"state_bits": 8, "state_device": state_device}}
        stepper = stepwell.Stepper(model, recipe)
        state = {"model": model, "stepper": stepper}
        with stepwell.Checkpoints(tmp_path, state, background=True) as checkpoints:
            if resumes:
                checkpoints.resume()
            while stepper.step_count < 4:
                stepper.backward(model(torch.arange(12, device=card)))
                if stepper.step().step == 2:
                    checkpoints.save(2)
        stepper.state_dict()  # which waits for the kernels
        results.append(snapshot(stepper.optimizer))
    assert_same_bits(*results)


@needs_cuda
def test_a_stepper_is_captured_on_its_own_card_while_a_thread_pins_memory(card):
    results = []
    for captures in (True, False):
        model = TinyModel(width=128).to(card)
        stepper = stepwell.Stepper(model, {"optimizer": {"capturable": True}})
        batch, pinned = torch.arange(12, device=card), []

        def work(stepper=stepper, batch=batch, pinned=pinned):
            thread = threading.Thread(target=lambda: pinned.append(torch.ones(2**20).pin_memory()))
            thread.start(), thread.join()
            stepper.backward(stepper.model(batch))

        work(), stepper.step()
        step = stepper.capture(work) if captures else lambda s=stepper, w=work: (w(), s.step())
        for _ in range(3):
            step()
        results.append(snapshot(stepper.optimizer))
    assert_same_bits(*results)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two cards")
def test_a_graph_on_another_card_is_refused(card):
    params = small_weights(torch.float32, device=card)
    optimizer = run(stepwell.AdamW(params, capturable=True), [0])
    with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=torch.cuda.Stream(0)):
        torch.ones(1, device="cuda:0")
        with pytest.raises(stepwell.OptimizerError, match="would miss the update"):
            optimizer.step()
