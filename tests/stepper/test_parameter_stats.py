import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from matrix import RULES, build, small_weights
from support import TinyModel, assert_same_bits, llama, set_gradients, snapshot, train
from torch import nn

import stepwell
from stepwell import ParameterStats, Stepper

EVERY_STEP = {"monitor": {"every": 1}}


def norm(tensor):
    return tensor.detach().double().norm().item()


def assert_right(stepper, params, master=None, scale=1):
    """One step's figures, beside torch's norms of the gradients and of copies of the masters."""
    master = master or stepper.optimizer.master
    grads = {n: 0 if p.grad is None else norm(p.grad) / scale for n, p in params.items()}
    before = {name: master(param).double().clone() for name, param in params.items()}
    report = stepper.step()
    assert list(report.parameters) == list(params)
    for name, param in params.items():
        found, after = report.parameters[name], master(param).double()
        assert found.grad_norm == pytest.approx(grads[name], rel=1e-6, nan_ok=True), name
        assert found.weight_norm == pytest.approx(
            norm(after), rel=4e-3 * (not found.update_norm) + 1e-4
        )
        assert found.update_norm == pytest.approx(norm(after - before[name]), rel=1e-4), name
    return report


CASES = [(rule, torch.float32, 32, 32, "numba") for rule in RULES if rule != "Adam"] + [
    ("AdamW", torch.bfloat16, *bits, backend)
    for bits in [(32, 32), (8, 24), (4, 16)]
    for backend in ("numba", "reference")
]


@pytest.mark.parametrize(("rule", "dtype", "state_bits", "master_bits", "backend"), CASES, ids=str)
def test_the_norms_are_right_and_monitoring_changes_no_bit(
    rule, dtype, state_bits, master_bits, backend
):
    def start(recipe):
        shapes = [(64, 96), (71, 75), (300, 500), (3, 5), (), (0, 4)]
        model = nn.ParameterList(small_weights(dtype, shapes))
        bits = {"state_bits": state_bits, "master_bits": master_bits}
        optimizer = build(rule, list(model), backend=backend, **bits)
        return model, Stepper(model, recipe, optimizer=optimizer)

    (model, stepper), (twin, plain) = start(EVERY_STEP), start({})
    for step in range(3):
        set_gradients(step, model, twin)
        model[step].grad = twin[step].grad = None  # as for an idle expert
        assert_right(stepper, dict(model.named_parameters()))
        assert plain.step().parameters["3"].weight_norm is None
    assert_same_bits(snapshot(stepper.optimizer), snapshot(plain.optimizer))


@pytest.mark.parametrize("kind", ["torch", "copies"])
def test_another_librarys_optimizer_gets_them_too(kind):
    model = TinyModel(torch.float32 if kind == "torch" else torch.bfloat16)
    optimizer, master = torch.optim.RMSprop(model.parameters()), torch.Tensor.detach
    if kind == "copies":
        optimizer = stepwell.MasterCopies(optimizer)
        master = optimizer.master
    stepper = Stepper(model, {"clip": {"norm": 0.01}, **EVERY_STEP}, optimizer=optimizer)
    for _ in range(2):
        stepper.backward(model(torch.arange(12)))
        model.block[0].bias.grad = None
        assert_right(stepper, dict(model.named_parameters()), master)


def test_they_are_without_the_loss_scale_and_an_overflow_moves_nothing():
    model = TinyModel(torch.float16)
    stepper = Stepper(model, {"loss_scale": {"initial": 2**20}, **EVERY_STEP})
    for scale in (2**power for power in range(20, 10, -1)):
        stepper.backward(model(torch.arange(12)))
        if not (
            report := assert_right(stepper, dict(model.named_parameters()), scale=scale)
        ).skipped:
            break
    assert (report.step > 1, report.skipped, stepper.recent_skips) == (True, False, {})


def test_released_gradients_give_the_same_figures(monkeypatch):
    monkeypatch.setattr("stepwell.runtime.release.BUCKET_BYTES", 300)
    recipes = ({"optimizer": {"gradient_release": on}, "monitor": {"every": 2}} for on in (0, 1))
    kept, released = (train(Stepper(TinyModel(), recipe), 4) for recipe in recipes)
    assert [r.parameters for r in released] == [r.parameters for r in kept]
    assert [r.parameters["embed.weight"].update_norm is None for r in kept] == [True, False] * 2


def test_a_report_keeps_its_figures_while_a_lora_run_goes_on_and_changes():
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(llama(), peft.LoraConfig(r=2, target_modules=["q_proj"]))
    stepper, tokens, seen = Stepper(model, {}), torch.arange(9)[None], []
    for step in range(3):
        model.lm_head.requires_grad_(step > 0)
        stepper.backward(model(tokens, labels=tokens).loss)
        grads = {n: norm(p.grad) for n, p in model.named_parameters() if p.requires_grad}
        seen.append((stepper.step(), grads))
    assert [len(grads) for _, grads in seen] == [4, 5, 5]
    for report, grads in seen:
        assert {n: s.grad_norm for n, s in report.parameters.items()} == pytest.approx(grads)
        assert math.hypot(*grads.values()) == pytest.approx(report.grad_norm)


def test_a_parameter_outside_the_model_is_named_by_its_place_and_integers_are_left_out():
    model = nn.Linear(1, 1, bias=False)
    codes = nn.Parameter(torch.ones(2, dtype=torch.uint8), requires_grad=False)
    optimizer = torch.optim.SGD([model.weight, nn.Parameter(torch.ones(())), codes])
    stepper = Stepper(model, {"optimizer": {"lr": 0.5}, **EVERY_STEP}, optimizer=optimizer)
    for _ in range(2):
        optimizer.param_groups[0]["params"][1] = temperature = nn.Parameter(torch.ones(()))
        stepper.backward(3 * temperature)
        _, other = stepper.step().parameters.items()
        assert other == ("parameter 1 of group 0 (shape [])", ParameterStats(3, 0.5, 1.5))


@settings(max_examples=12)
@given(planted=st.integers(0, 20), factor=st.sampled_from([1e5, math.inf, math.nan]))
def test_a_spike_planted_in_one_layer_is_named(planted, factor):
    model, tokens = llama(), torch.arange(9)[None]
    stepper = Stepper(model, {"optimizer": {"lr": 0}, "skip": {"spike_sigmas": 6}})
    name, param = list(model.named_parameters())[planted]
    for step in range(1, 11):
        stepper.backward(model(tokens, labels=tokens).loss)
        if step == 9:
            param.grad.fill_(factor)
        assert stepper.step().culprit == (name if step == 9 else None)
    assert stepper.recent_skips == {9: name}


def test_a_spike_is_blamed_on_what_grew_and_not_on_what_is_always_large():
    model = nn.ParameterDict({"large": torch.zeros(()), "small": torch.zeros(())})
    stepper = Stepper(model, {"skip": {"spike_sigmas": 2}})
    for small in [1] * 9 + [9]:
        stepper.backward(10 * model["large"] + small * model["small"])
        report = stepper.step()
    assert (report.spike, report.culprit) == (True, "small")


def test_a_nan_that_backward_spreads_is_blamed_on_the_layer_where_it_began():
    model = nn.Sequential(*(nn.Linear(2, 2, bias=False) for _ in range(4)))
    stepper = Stepper(model, {})
    (hidden := model[:2](torch.ones(2))).register_hook(lambda grad: grad * math.nan)
    stepper.backward(model[2:](hidden).sum())
    assert stepper.step().culprit == "1.weight"


def test_monitoring_may_be_turned_on_at_a_resume_and_keeps_to_the_steps():
    first = Stepper(TinyModel(), {})
    train(first, 4)
    second = Stepper(TinyModel(), {"monitor": {"every": 3}})
    second.load_state_dict(first.state_dict())
    reports = train(second, 5)
    assert [r.step for r in reports if r.parameters["block.0.bias"].weight_norm] == [6, 9]
