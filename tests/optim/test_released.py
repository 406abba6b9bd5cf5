"""What the release of format 1 wrote opens whole, and goes on as it did."""

import pickle

import pytest
import torch
from optim.released import CASES, FIXTURE, RULES, build, train

import stepwell


@pytest.fixture(scope="module")
def released():
    return torch.load(FIXTURE, weights_only=False)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_pickle_a_state_dict_and_a_new_run_go_on_as_before(released, case):
    unpickled, state_dict, (digest, sample) = released["runs"][str(case)]
    loaded = build(*case, unpickled.param_groups[0]["params"])
    loaded.load_state_dict(state_dict)
    if case[0] == "Muon":  # as the changelog says
        (fresh := build(*case)).param_groups[0]["matrices"] = "2d"
    else:
        fresh = build(*case)
    ends = [
        train(fresh, range(5)),
        train(loaded, range(2, 5)),
        train(unpickled, range(2, 5)),
    ]
    for our_digest, our_sample in ends:
        if case[0] in ("CAME", "Apollo", "Muon"):  # torch's products differ between processors
            assert (our_sample - sample).abs().mean() < (1e-6 if case[2] == 32 else 2e-4)
        else:
            assert our_digest == digest


@pytest.mark.parametrize("rule", RULES)
def test_a_recipe_keeps_its_values(released, rule):
    _, then = released["recipes"][rule]
    fresh = stepwell.load_recipe({"optimizer": {"name": rule.lower(), "lr": 0.01}})
    assert fresh.differences(then) == []
    assert then["optimizer"].keys() <= fresh.to_dict()["optimizer"].keys()
    fresh = fresh.changed(accumulation={"fp32": False})  # which is no longer the default
    assert stepwell.load_recipe(then) == pickle.loads(pickle.dumps(fresh)) == fresh
