"""What the release of format 1 wrote opens whole, and goes on as it did."""

import pickle

import pytest
import torch
from optim.released import CASES, FIXTURE, RULES, build, signatures, train

import stepwell


@pytest.fixture(scope="module")
def released():
    return torch.load(FIXTURE, weights_only=False)


@pytest.mark.filterwarnings("ignore:Muon leaves")
@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_pickle_a_state_dict_and_a_new_run_go_on_as_before(released, case):
    unpickled, state_dict, (digest, sample) = released["runs"][str(case)]
    loaded = build(*case, unpickled.param_groups[0]["params"])
    loaded.load_state_dict(state_dict)
    ends = [
        train(build(*case), range(5)),
        train(loaded, range(2, 5)),
        train(unpickled, range(2, 5)),
    ]
    for our_digest, our_sample in ends:
        if case[0] in ("CAME", "Apollo", "Muon"):  # torch's products differ between processors
            assert (our_sample - sample).abs().mean() < (1e-6 if case[2] == 32 else 2e-4)
        else:
            assert our_digest == digest


@pytest.mark.parametrize("rule", RULES)
def test_a_recipe_keeps_its_values_and_unpickles(released, rule):
    pickled, then = released["recipes"][rule]
    fresh = stepwell.load_recipe({"optimizer": {"name": rule.lower(), "lr": 0.01}})
    assert fresh.differences(then) == []
    assert then["optimizer"].keys() <= fresh.to_dict()["optimizer"].keys()
    assert stepwell.load_recipe(then) == pickle.loads(pickle.dumps(fresh)) == fresh
    stepper = stepwell.Stepper(
        torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in "ab")), pickle.loads(pickled)
    )
    assert stepper.recipe == fresh


def test_every_call_that_worked_still_binds(released):
    stepwell.Recipe.model_rebuild()  # pydantic writes the signature only at the first use
    now = signatures()
    for label, every in released["signatures"].items():
        then = [each for each in every if not each[0].startswith("_")]
        positional = [name for name, kind, _ in then if kind.startswith("POSITIONAL")]
        assert [name for name, _, _ in now[label]][: len(positional)] == positional, label
        defaults = {name: default for name, _, default in now[label]}
        for name, _, default in then:
            assert name in defaults, (label, name)
            assert default is None or defaults[name] in (default, f"{default}.0"), (label, name)
        added = [each for each in now[label] if each[0] not in {name for name, _, _ in every}]
        assert all(default or kind.startswith("VAR") for _, kind, default in added), label
