"""A user's rule, through the public interface."""

import inspect
import pickle
from dataclasses import dataclass, replace

import pytest
import torch
from custom_rules import RMSprop, RMSpropRule, Transcendental, transcendental
from matrix import masters, small_weights
from support import TinyModel, assert_same_bits, run, set_gradients, snapshot, train, wide_copies

import stepwell
from stepwell import OptimizerError, RecipeError
from stepwell.runtime.registry import REGISTRY


@pytest.fixture
def registered():
    yield stepwell.register_optimizer("mine", aliases={"hasty": {"alpha": 0.5}})(RMSprop)
    del REGISTRY["mine"]


@pytest.mark.parametrize(("state_bits", "error"), [(32, 1e-5), (8, 0.05)])
def test_it_follows_its_original_and_survives_pickling(backend, state_bits, error):
    params = small_weights(torch.bfloat16, [(64, 64), (7,)])
    copies, ours = wide_copies(params), RMSprop(params, state_bits=state_bits, backend=backend)
    start, theirs = masters(ours), torch.optim.RMSprop(copies)
    for step in range(10):
        set_gradients(step, params, copies)
        ours.step(), theirs.step()
    goal = torch.cat([each.detach().flatten() for each in copies])
    assert (masters(ours) - goal).norm() < error * (goal - start).norm()
    twin = pickle.loads(pickle.dumps(ours))
    assert_same_bits(snapshot(run(twin, [10])), snapshot(run(ours, [10])))


def test_exp_log_pow_and_state_that_starts_from_the_weights_at_its_own_precision(backend):
    (param,) = params = small_weights(torch.bfloat16, [(64, 64)])
    start = expected = param.detach().double()
    optimizer = Transcendental(params, state_bits=4, backend=backend)
    for step in range(1, 5):
        run(optimizer, [step])
        count = torch.tensor(step, dtype=torch.float64)
        expected = transcendental(expected, param.grad.double(), start, count, 1e-2, 0.1, 0.7)
    torch.testing.assert_close(optimizer.master(param), expected.float())
    assert torch.equal(optimizer.state[param]["start"], start.float())
    assert optimizer.state[param]["last"].dtype == torch.uint8


def test_its_name_keys_and_checks_are_the_recipes(registered):
    assert stepwell.list_optimizers()["mine"] is RMSprop
    assert list(inspect.signature(RMSprop).parameters)[:4] == ["params", "lr", "alpha", "eps"]
    recipe = {
        "optimizer": {"name": "Mine_8bit", "lr": "1e-3"},
        "groups": [{"match": "embed.*", "alpha": 0.5}],
        "clip": {"norm": 1},
    }
    stepper = stepwell.Stepper(TinyModel(torch.bfloat16, width=64), recipe)
    reports = train(stepper, 20)
    assert reports[-1].loss < reports[0].loss
    assert [group["alpha"] for group in stepper.optimizer.param_groups] == [0.5, 0.99, 0.99]
    assert stepwell.load_recipe({"optimizer": {"name": "hasty"}}).optimizer.alpha == 0.5
    for key, message in [("alpha", "less than 1"), ("alhpa", "did you mean 'alpha'")]:
        with pytest.raises(RecipeError, match=message):
            stepwell.load_recipe({"optimizer": {"name": "mine", key: 1}})


def test_by_its_path_it_needs_no_registration():
    recipe = {"optimizer": {"name": "custom_rules.RMSprop", "master_bits": 24}, "clip": {"norm": 1}}
    stepper = stepwell.Stepper(TinyModel(torch.bfloat16), recipe)
    train(stepper, 1)
    assert type(stepper.optimizer) is RMSprop
    assert stepper.optimizer.state[stepper.model.embed.weight]["remainder"].dtype == torch.int8


@pytest.mark.parametrize(
    ("name", "kind", "message"),
    [
        ("adamw", RMSprop, "is the name of AdamW"),
        ("My Rule", RMSprop, "lower case"),
        ("mine", torch.optim.SGD, "subclass stepwell.Optimizer"),
    ],
)
def test_a_bad_registration_is_refused(name, kind, message):
    with pytest.raises(OptimizerError, match=message):
        stepwell.register_optimizer(name)(kind)


@pytest.mark.parametrize(
    ("update", "message"),
    [
        (lambda self, e: {"weight": e.weight if e.grad > 0 else 0}, r"use \.where"),
        (lambda self, e: {"weight": e.weight * (2 if self.lr > 1 else 1)}, "option itself"),
        (lambda self, e: {"weight": torch.tanh(e.grad)}, "cannot be traced"),
        (lambda self, e: {"weight": e.weight.add_(1)}, "add_"),
        (lambda self, e: {"weight": e["square"]}, "did you mean 'square_avg'"),
        (lambda self, e: {"weight": e.weight * torch.ones(1)}, "pass it as an input"),
        (lambda self, e: e.weight, "must return a dict"),
    ],
)
def test_what_cannot_be_traced_is_named_and_changes_nothing(update, message):
    rule = dataclass(frozen=True)(type("Faulty", (RMSpropRule,), {"update": update}))
    optimizer = type("Mine", (stepwell.Optimizer,), {"rule": rule})(small_weights(torch.float32))
    before = masters(optimizer)
    with pytest.raises(OptimizerError, match=message):
        run(optimizer, [0])
    assert torch.equal(masters(optimizer), before)
    assert optimizer.state_dict()["state"][0]["step"] == 0


def test_a_rule_that_is_no_frozen_dataclass_is_refused():
    with pytest.raises(OptimizerError, match="frozen=True"):
        type("Mine", (stepwell.Optimizer,), {"rule": type("Plain", (RMSpropRule,), {})})
    assert replace(RMSpropRule(), lr=2).rate(torch.Size([3])) == 2


def test_a_subclass_with_a_step_of_its_own_has_it_run_under_a_stepper():
    class Counting(stepwell.AdamW):
        calls = 0

        def step(self, closure=None):
            self.calls += 1
            return super().step(closure)

    results = []
    for kind in (stepwell.AdamW, Counting):
        model = TinyModel(torch.float16)
        stepper = stepwell.Stepper(model, {"clip": {"norm": 1}}, optimizer=kind(model.parameters()))
        results.append(([r.to_dict() for r in train(stepper, 8)], snapshot(stepper.optimizer)))
    assert_same_bits(*results)
    assert stepper.optimizer.calls == 8
    assert stepper.optimizer.skipped_steps == stepper.skipped_steps > 0
