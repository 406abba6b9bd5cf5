"""`torch.distributed.checkpoint` gives the right state at any precision, or is refused."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support import assert_same_bits, parameters, run
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

import stepwell

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

SHAPES = [(64, 65), (4097,), (4096, 1), (5,)]
PRECISIONS = [(32, 32), (16, 24), (8, 24), (8, 32), (4, 16)]


def built(state_bits, master_bits):
    model = torch.nn.ParameterList(parameters(torch.bfloat16, SHAPES))
    return model, stepwell.AdamW(model, state_bits=state_bits, master_bits=master_bits)


def saved(folder, model, optimizer, options=None):
    run(optimizer, range(2))
    dcp.save(get_optimizer_state_dict(model, optimizer, options=options), checkpoint_id=folder)
    return optimizer


def loaded(folder, model, optimizer, planner=None, options=None):
    wanted = get_optimizer_state_dict(model, optimizer, options=options)
    dcp.load(wanted, checkpoint_id=folder, planner=planner)
    set_optimizer_state_dict(model, optimizer, wanted, options=options)
    return optimizer


def assert_same_state(found, expected):
    assert_same_bits(*(each.state_dict()["state"] for each in (found, expected)))


@pytest.mark.parametrize("new", PRECISIONS, ids=str)
@pytest.mark.parametrize("old", PRECISIONS, ids=str)
def test_it_converts_as_load_state_dict_does(tmp_path, old, new):
    _, expected = built(*new)
    expected.load_state_dict(saved(tmp_path, *built(*old)).state_dict())
    found = loaded(tmp_path, *built(*new), stepwell.LoadPlanner())
    if (old[0], new[0]) == (32, 16):  # torch casts between floats, and breaks ties its own way
        states = (each.state_dict()["state"] for each in (found, expected))
        torch.testing.assert_close(*states, rtol=2**-7, atol=0)
    else:
        assert_same_state(found, expected)


@pytest.mark.parametrize("precision", PRECISIONS, ids=str)
def test_it_loads_a_flattened_state_dict(tmp_path, precision):
    options = StateDictOptions(flatten_optimizer_state_dict=True)
    expected = saved(tmp_path, *built(*precision), options)
    found = loaded(tmp_path, *built(*precision), stepwell.LoadPlanner(), options)
    assert_same_state(found, expected)


def test_it_loads_what_torchs_adamw_saved_for_bf16_weights(tmp_path):
    (model, _), (_, expected) = built(32, 32), built(32, 32)
    expected.load_state_dict(saved(tmp_path, model, torch.optim.AdamW(model)).state_dict())
    assert_same_state(loaded(tmp_path, *built(32, 32), stepwell.LoadPlanner()), expected)


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize(
    ("old", "new"),
    [((8, 32), (32, 32)), ((8, 24), (16, 24)), ((8, 32), (8, 24)), ((32, 24), (32, 32))],
    ids=str,
)
def test_what_torchs_planner_has_cast_is_refused(tmp_path, old, new, flat):
    options = StateDictOptions(flatten_optimizer_state_dict=flat)
    saved(tmp_path, *built(*old), options)
    with pytest.raises(stepwell.OptimizerError, match=r"has since been cast to.*LoadPlanner"):
        loaded(tmp_path, *built(*new), options=options)


@pytest.mark.parametrize("bits", [32, 16, 8])
def test_cast_codes_are_told_by_their_values_where_no_dtypes_were_saved(tmp_path, bits):
    model, optimizer = built(bits, 32)
    run(optimizer, range(2))
    state_dict = get_optimizer_state_dict(model, optimizer)
    state_dict["param_groups"][0]["foreach"] = None  # as in formats 1 and 2
    dcp.save(state_dict, checkpoint_id=tmp_path)
    if bits == 8:
        with pytest.raises(stepwell.OptimizerError, match="saved as int8"):
            loaded(tmp_path, *built(32, 32))
    else:
        found = loaded(tmp_path, *built(32, 32))
        assert_same_bits(*(each.torch_state_dict()["state"] for each in (found, optimizer)))


def test_a_precision_that_was_edited_since_the_last_step_is_no_cast():
    (_, optimizer), (_, twin) = built(8, 24), built(8, 24)
    run(optimizer, range(2))
    optimizer.param_groups[0]["state_bits"] = 32
    twin.load_state_dict(optimizer.state_dict())
    assert_same_bits(*(each.torch_state_dict()["state"] for each in (twin, optimizer)))
