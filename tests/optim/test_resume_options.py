"""At a resume the program's changed options win, and the run's edits are restored."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given
from hypothesis import strategies as st
from support import TinyModel, assert_same_bits, run, snapshot
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.optim import lr_scheduler

import stepwell
from stepwell import StepwellWarning

pytestmark = pytest.mark.filterwarnings("ignore:the optimizer's options differ", "ignore:torch.dis")


def by_state_dict(old, new, folder):
    for name in old:
        torch.save(old[name].state_dict(), folder / name)
        new[name].load_state_dict(torch.load(folder / name, weights_only=True))


def by_checkpoints(old, new, folder):
    stepwell.Checkpoints(folder, new).resume(old.pop("checkpoints").save(1))


def by_torchs_checkpoint(old, new, folder, *, flat=False):
    options = StateDictOptions(flatten_optimizer_state_dict=flat)
    saved, wanted = (
        {"optimizer": get_optimizer_state_dict(each["model"], each["optimizer"], options=options)}
        for each in (old, new)
    )
    dcp.save(saved, checkpoint_id=folder)
    dcp.load(wanted, checkpoint_id=folder)
    set_optimizer_state_dict(new["model"], new["optimizer"], wanted["optimizer"], options=options)
    for name in old.keys() - {"optimizer"}:
        new[name].load_state_dict(old[name].state_dict())


def by_torchs_flat_checkpoint(old, new, folder):
    by_torchs_checkpoint(old, new, folder, flat=True)


WAYS = [by_state_dict, by_checkpoints, by_torchs_checkpoint, by_torchs_flat_checkpoint]


def start(kind=stepwell.AdamW, schedule=None, way=None, folder=None, **options):
    model = TinyModel()
    state = {"model": model, "optimizer": kind(model.parameters(), **options)}
    state |= {"scheduler": schedule(state["optimizer"])} if schedule else {}
    if way is by_checkpoints:
        state["checkpoints"] = stepwell.Checkpoints(folder, dict(state))
    return state


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", [stepwell.AdamW, stepwell.StableAdamW])
def test_a_changed_option_wins_and_an_edited_one_is_restored(way, kind, tmp_path):
    old = start(kind, None, way, tmp_path, lr=0.1, eps=1e-5, max_grad_value=3.0, spike_sigmas=4)
    run(old["optimizer"], range(2)).param_groups[0].update(eps=1e-3, seed=7, weight_decay=0.3)
    new = start(kind, lr=0.01, eps=1e-5, max_grad_norm=1.0, weight_decay=0.2, spike_sigmas=4)
    with pytest.warns(StepwellWarning, match=r"max_grad_norm: None -> 1\.0"):
        way(old, new, tmp_path)
    changed = {"lr": 0.01, "max_grad_norm": 1.0, "max_grad_value": None, "weight_decay": 0.2}
    assert (changed | {"eps": 1e-3, "seed": 7}).items() <= new["optimizer"].param_groups[0].items()
    assert new["optimizer"].guards.state_dict() == old["optimizer"].guards.state_dict()


def test_checkpoints_give_another_librarys_optimizer_the_same_rule(tmp_path):
    old = start(torch.optim.AdamW, None, by_checkpoints, tmp_path, lr=0.1)
    run(old["optimizer"], range(2)).param_groups[0]["eps"] = 1e-3
    by_checkpoints(old, new := start(torch.optim.AdamW, lr=0.01), tmp_path)
    assert [new["optimizer"].param_groups[0][key] for key in ("lr", "eps")] == [0.01, 1e-3]


VALUES = st.sampled_from([0.25, 0.5, 0.75])


@given(
    st.sampled_from(["lr", "weight_decay", "max_grad_norm", "ema_decay"]),
    st.lists(st.tuples(VALUES, st.none() | VALUES), min_size=2, max_size=5),
)
def test_the_rule_holds_over_any_chain_of_resumes(key, runs):
    saved = expected = earlier = None
    for built, edited in runs:
        optimizer = stepwell.AdamW([torch.nn.Parameter(torch.ones(1))], **{"lr": 0.1, key: built})
        if saved is not None:
            optimizer.load_state_dict(saved)
        expected = expected if built == earlier else built
        assert optimizer.param_groups[0][key] == expected
        optimizer.param_groups[0][key] = expected = edited or expected
        saved, earlier = optimizer.state_dict(), built


SCHEDULES = {
    "lambda": lambda o: lr_scheduler.LambdaLR(o, lambda k: min(1, k / 4)),
    "step": lambda o: lr_scheduler.StepLR(o, 2, 0.5),
    "one cycle": lambda o: lr_scheduler.OneCycleLR(o, o.defaults["lr"], total_steps=10),
    "ours": lambda o: stepwell.Scheduler(o, {"schedule": {"name": "cosine", "total_steps": 10}}),
}


def rates(state, steps):
    found = []
    for step in range(steps):
        found.append(run(state["optimizer"], [step]).param_groups[0]["lr"])
        state["scheduler"].step()
    return found


@pytest.mark.parametrize("way", [by_state_dict, by_checkpoints])
@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("lr", [0.1, 0.02])
def test_a_schedule_goes_on_from_where_it_was_at_the_new_rate(way, schedule, lr, tmp_path):
    rates(old := start(stepwell.AdamW, SCHEDULES[schedule], way, tmp_path, lr=0.1), 3)
    way(old, new := start(schedule=SCHEDULES[schedule], lr=lr), tmp_path)
    assert rates(new, 5) == pytest.approx(rates(start(schedule=SCHEDULES[schedule], lr=lr), 8)[3:])


def test_an_optimizer_that_was_given_no_option_takes_the_saved_ones():
    old, new = start(lr=0.1, amsgrad=True)["optimizer"], start()["optimizer"]
    new.load_state_dict(run(old, range(2)).state_dict())
    assert [new.param_groups[0][key] for key in ("lr", "amsgrad")] == [0.1, True]
    (stated := start(lr=1e-3)["optimizer"]).load_state_dict(old.state_dict())
    assert [stated.param_groups[0][key] for key in ("lr", "amsgrad")] == [1e-3, False]


@pytest.mark.parametrize(
    ("kind", "then", "now", "kept"),
    [
        (stepwell.Apollo, {"rank": 2}, {"rank": 4, "scale": 2.0}, {"rank": 2, "scale": 2.0}),
        (
            stepwell.Muon,
            {"use_muon": False},
            {"momentum": 0.5},
            {"use_muon": False, "momentum": 0.5},
        ),
        (stepwell.Adafactor, {"beta1": 0.9}, {"clip_threshold": 2.0}, {"beta1": 0.9}),
        (stepwell.SGD, {"lr": 0.1}, {"lr": 0.1, "momentum": 0.9}, {"momentum": 0.9}),
        (stepwell.AdamW, {"ema_decay": 0.9}, {"state_bits": 8}, {"ema_decay": None}),
    ],
)
def test_an_option_that_decided_the_state_stays_or_the_state_is_converted(kind, then, now, kept):
    old, new = start(kind, **then)["optimizer"], start(kind, **now)["optimizer"]
    new.load_state_dict(run(old, range(2)).state_dict())
    assert kept.items() <= run(new, [2]).param_groups[0].items()
    counts = {int(state["step"]) for state in new.state.values()}
    assert counts == ({1} if kind is stepwell.SGD else {3})  # its momentum begins now


def test_parameters_that_change_groups_keep_their_state_and_their_edits():
    def build(*groups):
        named = dict((model := TinyModel()).named_parameters())
        parts = [{"params": [(n, named[n]) for n in named if n.endswith(ends)]} for ends in groups]
        return model, stepwell.AdamW(parts, lr=0.1)

    (first, old), (second, new) = build("weight", "bias"), build(("weight", "bias"))
    scheduler = lr_scheduler.LambdaLR(new, lambda k: 1.0)
    run(old, range(2)).param_groups[1]["weight_decay"] = 0.0
    second.load_state_dict(first.state_dict())
    new.load_state_dict(copy.deepcopy(old.state_dict()))
    assert_same_bits(snapshot(run(new, [2])), snapshot(run(old, [2])))
    scheduler.step()
    assert [(g["lr"], g["weight_decay"]) for g in new.param_groups] == [(0.1, 0.01), (0.1, 0.0)]


def test_a_refused_state_dict_changes_nothing():
    old, new = run(start(stepwell.Lion, lr=0.1)["optimizer"], [0]), start(lr=0.5)["optimizer"]
    groups = new.param_groups
    with pytest.raises(stepwell.OptimizerError, match="another kind of optimizer"):
        new.load_state_dict(old.state_dict())
    assert new.param_groups is groups
    assert groups[0]["lr"] == 0.5


@pytest.mark.parametrize("way", [by_torchs_checkpoint, by_torchs_flat_checkpoint])
def test_torchs_own_distributed_checkpoint_loads_under_any_new_option(way, tmp_path):
    old, new = start(torch.optim.AdamW, lr=0.1), start(lr=0.1, max_grad_norm=1e6, spike_sigmas=6)
    run(old["optimizer"], range(2)).zero_grad()
    way(old, new, tmp_path)
    assert new["optimizer"].guard_options.max_grad_norm == 1e6
    ends = (run(each["optimizer"], [2]).param_groups[0]["params"] for each in (new, old))
    torch.testing.assert_close(*ends, rtol=0, atol=1e-6)
