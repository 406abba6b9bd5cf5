"""Interrupts, huge gradients and lazy layers."""

import contextlib
import copy
import itertools
import sys

import pytest
import torch
from matrix import RULES, masters, small_weights
from support import assert_same_bits, run, set_gradients, snapshot
from torch import nn

import stepwell


@contextlib.contextmanager
def interrupted_at(line):
    """Ctrl-C before the given one of the lines that stepwell runs."""
    lines = itertools.count()

    def trace(frame, event, _):
        if not frame.f_globals["__name__"].startswith("stepwell"):
            return None
        if event == "line" and next(lines) == line:
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(None)
        torch.set_grad_enabled(True)


@pytest.mark.parametrize("way", ["optimizer", "stepper", "release"])
def test_an_interrupted_step_is_whole_or_not_begun_or_else_refuses_to_be_saved(way):
    def start():
        torch.manual_seed(0)
        options = {"weight_decay": 0.1, "gradient_release": way == "release"}  # two groups
        stepper = stepwell.Stepper(nn.Linear(4, 4), {"optimizer": options})
        target = stepper if way == "stepper" else stepper.optimizer

        def step():
            (stepper.backward if way == "stepper" else torch.Tensor.backward)(
                stepper.model(torch.ones(4)).sum()
            )
            target.step()

        step()
        return stepper, target, step

    def state(stepper):
        return stepper.step_count, snapshot(stepper.optimizer)

    stepper, _, step = start()
    whole = {1: state(stepper)}
    step()
    whole[2], seen = state(stepper), set()
    for line in itertools.count(0, 5):
        stepper, target, step = start()
        with contextlib.suppress(KeyboardInterrupt), interrupted_at(line):
            step()
            break
        target.zero_grad()
        try:
            target.state_dict()
        except stepwell.StepwellError as error:
            seen.add(str(error).partition(": a step was ")[2][:11])
            target.accept_interrupted_step()
            target.state_dict()
        else:
            seen.add(count := int(stepper.optimizer.state[stepper.model.bias]["step"]))
            assert_same_bits(state(stepper), whole[count])
    assert seen >= {1, "interrupted"}


def test_after_an_interrupt_a_step_is_refused_until_a_state_is_loaded(monkeypatch):
    def build():
        return stepwell.SGD([{"params": [p]} for p in small_weights(torch.float32, [(3,), (4,)])])

    def interrupt(_):
        raise KeyboardInterrupt

    optimizer = run(build(), [0])
    saved = copy.deepcopy(optimizer.state_dict())
    with monkeypatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
        patch.setattr(torch.autograd.graph, "increment_version", interrupt)
        optimizer.step()
    with pytest.raises(stepwell.OptimizerError, match="cannot step: a step was interrupted"):
        optimizer.step()
    optimizer.load_state_dict(saved)
    assert int(run(optimizer, [1]).state_dict()["state"][0]["step"]) == 2


@pytest.mark.parametrize("rule", [rule for rule in RULES if rule != "SGD"])
@pytest.mark.parametrize("state_bits", [32, 16, 8, 4])
def test_no_finite_gradient_gives_nan_or_a_leap(rule, state_bits):
    """Huge throughout, or in one element or row beside idle ones; then ordinary steps."""

    def moved(size, spread):
        params = small_weights(torch.float32, [(64, 64), (4096,)])
        optimizer = RULES[rule](params, state_bits=state_bits, backend="reference")
        start = masters(optimizer)
        for step in range(3):
            set_gradients(step, params)
            for param in params if step == 0 else ():
                param.grad[-8:] = 0
                param.grad[spread] = param.grad[spread].clamp(-1, 1) * size
            optimizer.step()
        assert optimizer.skipped_steps == 0
        return (masters(optimizer) - start).abs().max()

    for spread in (slice(None), 3):
        usual = moved(1e6, spread)
        for size in (1e19, 1e25, 3.3e38):
            assert moved(size, spread) < 30 * usual, (size, spread)


def test_lazy_layers_train_as_with_torch_and_a_recipe_asks_for_a_forward_pass():
    def model():
        torch.manual_seed(0)
        return nn.Sequential(nn.LazyLinear(16), nn.Tanh(), nn.LazyLinear(4))

    ends = []
    for build in (
        torch.optim.AdamW,
        stepwell.AdamW,
        lambda p: stepwell.AdamW(p, gradient_release=True),
    ):
        optimizer = build((lazy := model()).parameters())
        optimizer.step()
        for _ in range(3):
            lazy(torch.ones(2, 8)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        ends.append(list(lazy.parameters()))
    torch.testing.assert_close(ends[1:], ends[:1] * 2)
    with pytest.raises(stepwell.RecipeError, match=r"lazy layers.*forward pass first"):
        stepwell.Stepper(model(), {})
