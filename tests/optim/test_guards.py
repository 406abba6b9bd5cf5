"""The guards and the monitor, on a bare optimizer in a loop of the user's own."""

import copy
import math
import pickle

import pytest
import torch
from support import TinyModel, assert_same_bits, parameters, set_gradients, snapshot

import stepwell
from stepwell import OptimizerError, StepwellWarning, TrainingError

pytestmark = pytest.mark.filterwarnings("ignore:skipped a")

NAMES = "abc"
KINDS = [*sorted({kind.__name__ for kind in stepwell.list_optimizers().values()}), "MasterCopies"]


def build(kind="AdamW", dtype=torch.bfloat16, **options):
    named = list(zip(NAMES, parameters(dtype, [(6, 5), (5,), (4, 4)]), strict=True))
    if kind == "MasterCopies":
        return stepwell.MasterCopies(torch.optim.AdamW(named, lr=0.01), **options)
    return vars(stepwell)[kind](named, lr=1 if kind == "Adafactor" else 0.01, **options)


def step(optimizer, seed, **factors):
    params = optimizer.param_groups[0]["params"]
    set_gradients(seed, params)
    for name, factor in factors.items():
        params[NAMES.index(name)].grad *= factor
    optimizer.step()
    return optimizer.last_step


@pytest.mark.parametrize("kind", KINDS)
def test_a_run_of_skips_stops_any_optimizer_and_names_the_last_bad_gradient(kind):
    optimizer = build(kind)
    step(optimizer, 0)
    before = snapshot(optimizer)
    for seed in range(9):
        with pytest.warns(StepwellWarning, match="gradient of b is not finite"):
            assert step(optimizer, seed, a=math.nan, b=math.inf).culprit == "b"
    with pytest.raises(TrainingError, match=r"10 steps in a row .* step 11, .* of c .* max_skips"):
        step(optimizer, 9, c=math.nan)
    assert_same_bits(snapshot(optimizer), before)
    assert optimizer.recent_skips == {**dict.fromkeys(range(2, 11), "b"), 11: "c"}
    assert not step(optimizer, 10).skipped


def test_a_good_step_ends_the_run_of_skips_and_none_never_stops():
    limited, endless = build(max_skips=2), build(max_skips=None)
    for seed in range(30):
        step(limited, seed, a=math.nan if seed % 2 else 1)
        step(endless, seed, a=math.nan)
    assert (limited.skipped_steps, endless.skipped_steps) == (15, 30)


def test_a_grad_scaler_may_back_off_but_not_for_ever():
    model = TinyModel(torch.float16)
    optimizer = stepwell.AdamW(model.parameters(), max_skips=3)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**6)

    def train():
        for _ in range(20):
            optimizer.zero_grad()
            scaler.scale(model(torch.arange(8)) * math.nan).backward()
            scaler.step(optimizer)
            scaler.update()

    with pytest.raises(TrainingError, match="3 steps in a row"):
        train()
    assert optimizer.skipped_steps == 6 + 3


def through_a_state_dict(optimizer, fresh):
    for own, trained in zip(
        *(o.param_groups[0]["params"] for o in (fresh, optimizer)), strict=True
    ):
        own.data.copy_(trained)
    fresh.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    return fresh


@pytest.mark.parametrize("kind", ["AdamW", "Muon", "MasterCopies"])
@pytest.mark.parametrize(
    "restart", [through_a_state_dict, lambda o, _: pickle.loads(pickle.dumps(o))]
)
def test_spikes_and_skips_are_counted_across_a_resume(kind, restart):
    options = {"spike_sigmas": 6, "spike_window": 12, "max_skips": 2}
    optimizer = build(kind, **options)
    for seed in range(10):
        step(optimizer, seed)
    optimizer = restart(optimizer, build(kind, **options))
    step(optimizer, 10)
    before = snapshot(optimizer)
    result = step(optimizer, 11, b=1e3)
    assert (result.step, result.skipped, result.spike, result.culprit) == (12, True, True, "b")
    assert_same_bits(snapshot(optimizer), before)
    step(optimizer, 12, a=math.nan)
    optimizer = restart(optimizer, build(kind, **options))
    with pytest.raises(TrainingError, match="2 steps in a row"):
        step(optimizer, 13, a=math.nan)


@pytest.mark.parametrize("kind", KINDS)
def test_each_parameters_norms_are_those_of_its_master(kind):
    optimizer = build(kind, monitor_every=2, max_grad_norm=0.5)
    params = optimizer.param_groups[0]["params"]
    assert step(optimizer, 0).parameters["a"].weight_norm is None
    before = list(map(optimizer.master, params))
    stats = step(optimizer, 1).parameters
    for name, param, old in zip(NAMES, params, before, strict=True):
        new = optimizer.master(param)
        norms = [each.double().norm().item() for each in (param.grad, new, new - old)]
        found = stats[name].grad_norm, stats[name].weight_norm, stats[name].update_norm
        assert found == pytest.approx(norms, rel=1e-3)


def test_unnamed_parameters_go_by_their_places_and_release_reports_alike():
    results = []
    for release in (False, True):
        model = TinyModel()
        optimizer = stepwell.SGD(model.parameters(), gradient_release=release, monitor_every=1)
        model(torch.arange(8)).backward()
        optimizer.step()
        results.append(dict(optimizer.last_step.parameters))
    assert results[0] == results[1]
    assert next(iter(results[0])) == "parameter 0 of group 0 (shape [16, 8])"


def test_a_recipe_sets_the_guards_of_an_optimizer_for_another_loop():
    model = TinyModel()
    recipe = {"skip": {"max_consecutive": 2, "spike_sigmas": 5}, "monitor": {"every": 1}}
    optimizer = stepwell.build_optimizer(model, recipe)
    (model(torch.arange(8)) * math.nan).backward()
    optimizer.step()
    assert list(optimizer.last_step.parameters) == [name for name, _ in model.named_parameters()]
    assert optimizer.last_step.monitored
    with pytest.raises(TrainingError, match=r"2 steps in a row .* block\.2\.bias"):
        optimizer.step()


def test_a_stepper_keeps_the_optimizers_own_guards_and_refuses_a_second_value():
    model = TinyModel()
    optimizer = stepwell.AdamW(model.parameters(), max_skips=None, monitor_every=1)
    stepper = stepwell.Stepper(model, {}, optimizer=optimizer)
    for _ in range(12):
        stepper.backward(model(torch.arange(8)) * math.nan)
        assert stepper.step().monitored
    with pytest.raises(TrainingError, match="monitor_every=1, but the recipe sets 5"):
        stepwell.Stepper(model, {"monitor": {"every": 5}}, optimizer=optimizer)
    with pytest.raises(TrainingError, match="give one torch optimizer"):
        stepwell.Stepper(model, {}, optimizer=[optimizer, optimizer])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_skips": 0}, "max_skips=0"),
        ({"spike_sigmas": -1}, "spike_sigmas=-1"),
        ({"spike_window": 10**15}, "from 2 to 1,000,000"),
        ({"monitor_every": 1.5}, "monitor_every=1.5"),
        ({"spike_sigmas": 6, "gradient_release": True}, "cannot skip spikes"),
    ],
    ids=str,
)
def test_a_bad_guard_is_refused_at_once(options, message):
    with pytest.raises(OptimizerError, match=message):
        build(**options)


def test_the_replays_of_a_graph_are_counted_on_the_device_and_stop_the_run(monkeypatch):
    optimizer = build(capturable=True, max_skips=3)
    step(optimizer, 0)
    with monkeypatch.context() as patch:  # what a capture records then runs at once
        patch.setattr("stepwell.runtime.guarded.is_capturing", lambda: True)
        for seed, factor in enumerate([math.nan, 1, math.nan, math.nan]):
            step(optimizer, seed, a=factor)
        assert optimizer.skipped_steps == 3
        step(optimizer, 5, a=math.nan)
    with pytest.raises(TrainingError, match=r"3 steps in a row .* step 6"):
        optimizer.state_dict()
