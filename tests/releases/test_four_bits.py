"""What the releases stored at `state_bits=4` opens with the very same moments."""

import json
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from ranks import assert_all_pass, outcomes
from releases import four_bits
from releases.four_bits import Net, bare, digest, moments, resumed, train
from support import assert_same_bits
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

import stepwell

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    shutil.unpack_archive(four_bits.ARCHIVE, folder, filter="data")
    return folder


def recorded(stored, version, name):
    return json.loads((stored / f"{version}/digests.json").read_text())[name]


def assert_has_todays_codes(optimizer):
    kinds = [state["exp_avg_sq"].dtype for state in optimizer.state.values()]
    assert torch.int8 in kinds
    assert torch.uint8 not in kinds


@pytest.mark.parametrize("bits", [4, 8, 32])
@pytest.mark.parametrize(("version", "rule"), [(1, "AdamW"), *((2, r) for r in four_bits.RULES)])
def test_a_state_dict_opens_at_any_precision(stored, version, rule, bits):
    _, state_dict = torch.load(stored / f"{version}/{rule}.pt", weights_only=False)
    (optimizer := bare(rule, bits=bits)["optimizer"]).load_state_dict(state_dict)
    assert moments(optimizer) == recorded(stored, version, rule)


@pytest.mark.parametrize(("version", "rule"), [(1, "AdamW"), (2, "ScheduleFreeAdamW")])
def test_a_pickle_is_read_and_goes_on_as_its_state_dict_does(stored, version, rule):
    unpickled, state_dict = torch.load(stored / f"{version}/{rule}.pt", weights_only=False)
    model, loaded = bare(rule).values()
    for param, saved in zip(model.parameters(), unpickled.param_groups[0]["params"], strict=True):
        param.data.copy_(saved)
    loaded.load_state_dict(state_dict)
    found = []
    for optimizer in (unpickled, loaded):
        params, before = optimizer.param_groups[0]["params"], optimizer.torch_state_dict()["state"]
        squares = [digest(state["exp_avg_sq"]) for state in before.values()]
        assert squares == [each["exp_avg_sq"] for each in recorded(stored, version, rule)]
        for param in params:
            param.grad = torch.ones_like(param)
        optimizer.step()
        assert_has_todays_codes(optimizer)
        found.append([params, moments(optimizer)])
    assert_same_bits(*found)


@pytest.mark.parametrize(("version", "rule"), [(1, "AdamW"), (2, "AdamW"), (2, "Apollo")])
def test_a_checkpoint_opens_before_and_after_the_first_step(stored, version, rule):
    folder = stored / f"{version}/{rule}"
    assert not any(stepwell.verify_checkpoints(folder, finite=True).values())
    for steps in (0, 1):
        optimizer = resumed(folder, train(bare(rule), steps))["optimizer"]
        assert_has_todays_codes(optimizer)
        assert moments(optimizer) == recorded(stored, version, rule)


@pytest.mark.parametrize("version", [1, 2])
def test_fsdp2s_shards_open_in_one_process(stored, version):
    optimizer = resumed(stored / f"{version}/fsdp2", bare(model=Net()))["optimizer"]
    assert_has_todays_codes(optimizer)
    assert moments(optimizer) == recorded(stored, version, "fsdp2")


@pytest.mark.parametrize("name", ["fsdp1", "flat"])
def test_fsdp1s_runs_are_decoded_for_one_process(stored, name):
    optimizer = resumed(stored / "2" / name, bare(model=Net(), bits=32))["optimizer"]
    assert moments(optimizer) == recorded(stored, 2, name)


@pytest.mark.parametrize("rule", ["AdamW", "Apollo"])
def test_a_matrix_with_new_rows_keeps_the_moments_of_its_old_ones(stored, rule):
    shapes = four_bits.ODD_SHAPES if rule == "AdamW" else four_bits.SHAPES
    state = bare(rule, Net(shapes | {"matrix": (65, 65) if rule == "Apollo" else (70, 65)}))
    same = resumed(stored / "2" / rule, bare(rule))["optimizer"]
    grown = resumed(stored / "2" / rule, state, strict=False)["optimizer"]
    found, expected = (each.torch_state_dict()["state"][0] for each in (grown, same))
    assert_same_bits(*(each["exp_avg_sq"][:64] for each in (found, expected)))


def test_an_export_has_the_decoded_moments(stored, tmp_path):
    stepwell.export_checkpoint(stored / "2/AdamW", tmp_path / "out", to="trainer")
    expected = recorded(stored, 2, "AdamW")
    states = torch.load(tmp_path / "out/optimizer.pt")["state"].values()
    for name in ("exp_avg", "exp_avg_sq"):
        assert {digest(each[name]) for each in states} == {each[name] for each in expected}


def test_the_trainers_checkpoint_opens(stored, tmp_path):
    optimizer = four_bits.in_trainer(tmp_path, str(stored / "2/trainer/checkpoint-2"))
    assert moments(optimizer) == recorded(stored, 2, "trainer")


@pytest.mark.filterwarnings("ignore:.*dirpath has changed")
def test_lightnings_checkpoint_opens(stored, tmp_path):
    optimizer = four_bits.in_lightning(tmp_path, stored / "2/lightning/last.ckpt")
    assert moments(optimizer) == recorded(stored, 2, "lightning")


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(("name", "run"), [("dcp", "AdamW"), ("fsdp2-dcp", "fsdp2")])
def test_a_distributed_checkpoint_opens_with_our_planner(stored, version, name, run):
    folder = stored / f"{version}/{name}"
    model, optimizer = bare(model=None if name == "dcp" else Net()).values()
    wanted = get_optimizer_state_dict(model, optimizer)
    with pytest.raises(dcp.CheckpointException, match=r"Size mismatch.*exp_avg_sq"):
        dcp.load(wanted, checkpoint_id=folder)
    dcp.load(wanted, checkpoint_id=folder, planner=stepwell.LoadPlanner())
    set_optimizer_state_dict(model, optimizer, wanted)
    assert_has_todays_codes(optimizer)
    assert moments(optimizer) == recorded(stored, version, run)


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 3])
def test_on_ranks(stored, tmp_path, subtests, size):
    assert_all_pass(outcomes(size, "on_four_bits.py", tmp_path, stored), subtests)
