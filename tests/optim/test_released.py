"""What the release of format 1 wrote opens whole, and goes on as it did."""

import copy
import pickle

import pytest
import torch
from optim.released import CASES, FIXTURE, RULES, build, train
from support import assert_same_bits

import stepwell


@pytest.fixture(scope="module")
def released():
    return torch.load(FIXTURE, weights_only=False)


def opened(released, case):
    """The unpickled optimizer, and one that has loaded the state dict."""
    unpickled, state_dict, _ = copy.deepcopy(released["runs"][str(case)])
    loaded = build(*case, unpickled.param_groups[0]["params"])
    loaded.load_state_dict(state_dict)
    return unpickled, loaded


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_pickle_and_a_state_dict_open_bit_for_bit(released, case):
    stored = released["runs"][str(case)][1]["state"]
    unpickled, loaded = opened(released, case)
    moments, states = loaded.torch_state_dict()["state"], loaded.state_dict()["state"]
    assert_same_bits(unpickled.torch_state_dict()["state"], moments)
    for key, state in stored.items():
        for name, value in state.items():
            if name.endswith("_sq") and value.dtype == torch.uint8:  # octaves below the scale
                octaves = torch.stack([value % 16, value // 16], -1).view(-1, 32)
                expected = state[f"{name}_scale"].view(-1, 1).float() / 2.0**octaves
                assert_same_bits(moments[key][name].view(-1, 32), expected)
            elif case[0] == "Lion" and value.dtype == torch.uint8:  # a sign, and eighths
                codes = torch.stack([value % 16, value // 16], -1).view(-1, 32).float()
                sizes = codes % 8 / 8 * state[f"{name}_scale"].view(-1, 1)
                assert torch.equal(moments[key][name].view(-1, 32), sizes.where(codes < 8, -sizes))
            else:
                assert_same_bits(states[key][name], value)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_pickle_a_state_dict_and_a_new_run_go_on_as_before_within_rounding(released, case):
    rule, _, state_bits, _ = case
    fresh, (_, sample) = build(*case), released["runs"][str(case)][2]
    if rule == "Muon":  # as the changelog says
        fresh.param_groups[0]["matrices"] = "2d"
    unpickled, loaded = (train(each, range(2, 5)) for each in opened(released, case))
    assert_same_bits(unpickled, loaded)
    # The masters' rounding, and the moments', which is a share of the distance moved.
    least, share = {32: (1e-6, 0), 16: (1e-6, 0.01), 8: (2e-5, 0.03), 4: (3e-3, 0.15)}[state_bits]
    allowed = least + share * (sample - train(build(*case), [])[1]).abs().mean()
    for _, ours in (loaded, train(fresh, range(5))):
        assert (ours - sample).abs().mean() < allowed


@pytest.mark.parametrize("rule", RULES)
def test_a_recipe_keeps_its_values(released, rule):
    _, then = released["recipes"][rule]
    fresh = stepwell.load_recipe({"optimizer": {"name": rule.lower(), "lr": 0.01}})
    assert fresh.differences(then) == []
    assert then["optimizer"].keys() <= fresh.to_dict()["optimizer"].keys()
    fresh = fresh.changed(accumulation={"fp32": False})  # which is no longer the default
    assert stepwell.load_recipe(then) == pickle.loads(pickle.dumps(fresh)) == fresh
