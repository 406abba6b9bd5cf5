"""What the releases stored opens whole, and each run goes on as it went with its release."""

import copy
import shutil
from pathlib import Path

import lightning_runs
import pytest
import torch
import torch.distributed.checkpoint as dcp
from integrations.test_trainer import trainer, weights
from releases import runs
from support import assert_same_bits
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_optimizer_state_dict

import stepwell
from stepwell.integrations.transformers import Trainer

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

RULES = [(1, rule) for rule in runs.FIRST_RULES] + [(2, rule) for rule in runs.RULES]


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folders = {version: tmp_path_factory.mktemp("stored") for version in (1, 2)}
    for version, folder in folders.items():
        shutil.unpack_archive(Path(runs.__file__).with_name(f"format-{version}.zip"), folder)
    return folders


def assert_ends_as_it_did(found, path):
    """Products and sums differ between processors, and so by a step of bf16 at most."""
    for name, weight in torch.load(path).items():
        tolerance = 2**-7 if weight.dtype == torch.bfloat16 else 1e-4
        torch.testing.assert_close(found[name], weight, rtol=tolerance, atol=1e-5, msg=name)


@pytest.mark.parametrize(("version", "rule"), RULES)
def test_a_pickle_a_state_dict_and_a_distributed_checkpoint_go_on_alike(stored, version, rule):
    folder = stored[version]
    model, unpickled, state_dict = torch.load(folder / f"{rule}.pt", weights_only=False)
    states = [{"model": model, "optimizer": unpickled}]
    for way in [None, "dcp", *(["dcp-flat"] if rule == "AdamW" else [])]:
        optimizer = runs.bare(rule, twin := runs.small())
        if way is None:
            optimizer.load_state_dict(copy.deepcopy(state_dict))
        else:
            wanted = runs.distributed_state(twin, optimizer, flat=(flat := way == "dcp-flat"))
            planner = dcp.DefaultLoadPlanner(allow_partial_load=flat)  # as the changelog says
            dcp.load(wanted, checkpoint_id=folder / f"{rule}-{way}", planner=planner)
            options = StateDictOptions(flatten_optimizer_state_dict=flat)
            set_optimizer_state_dict(twin, optimizer, wanted["optimizer"], options=options)
        twin.load_state_dict(model.state_dict())
        states.append({"model": twin, "optimizer": optimizer})
    *others, last = (runs.train(state, range(2, 5)) for state in states)
    assert_ends_as_it_did(last, folder / f"{rule}-end.pt")
    if rule == "MasterCopies":  # torch saw no state in it, and made a step before it saved
        last = runs.train(
            {"model": (twin := runs.small()), "optimizer": runs.bare(rule, twin)}, range(5)
        )
    assert_same_bits(others, [last] * len(others))


@pytest.mark.filterwarnings("ignore:the optimizer's options differ")
@pytest.mark.parametrize("name", [*runs.RECIPES, "bare-muon", "bare-layers"])
def test_a_recipes_run_goes_on_as_it_was_through_further_resumes(stored, name, tmp_path):
    source = stored[2] / name
    for step in range(2, 5):
        state = runs.with_scheduler(name[5:]) if "bare" in name else runs.with_stepper(name)
        with stepwell.Checkpoints(tmp_path, state) as checkpoints:
            assert checkpoints.resume(source) == step
            found = runs.train(state, [step])
            source = checkpoints.save(step + 1)
    assert_ends_as_it_did(found, stored[2] / f"{name}-end.pt")


@pytest.mark.filterwarnings("ignore:the optimizer's options differ")
@pytest.mark.parametrize("name", runs.RECIPES)
def test_a_stored_run_begins_a_second_stage(stored, name, tmp_path):
    plain, second = runs.with_stepper(name), runs.with_stepper(name)
    stepwell.Checkpoints(tmp_path, plain).resume(stored[2] / name)
    checkpoints = stepwell.Checkpoints(tmp_path, second)
    checkpoints.resume(stored[2] / name, restart=["schedule"], strict=False)
    found, expected = (each["stepper"].state_dict() for each in (second, plain))
    assert (found["step_count"], found["schedule_step"]) == (2, 0)
    assert_same_bits(found["optimizer"]["state"], expected["optimizer"]["state"])


@pytest.mark.filterwarnings("ignore:the optimizer's options differ")
def test_a_muon_group_whose_rate_had_no_effect_keeps_adamws_rate(stored):
    model, _, saved = torch.load(stored[2] / "Muon.pt", weights_only=False)
    options = {"max_grad_norm": 5.0, **runs.RULES["Muon"]}
    (group,) = saved["param_groups"]
    saved["param_groups"] = [group | {"params": [key]} for key in group["params"]]
    for step in range(2, 5):
        groups = [{"params": [each], "lr": options["lr"]} for each in model.parameters()]
        (optimizer := stepwell.Muon(groups, **options)).load_state_dict(saved)
        found = runs.train({"model": model, "optimizer": optimizer}, [step])
        saved = optimizer.state_dict()
    assert_ends_as_it_did(found, stored[2] / "Muon-end.pt")


def test_the_trainers_run_goes_on(stored, tmp_path):
    run = trainer(Trainer, tmp_path, arguments={"max_steps": 5})
    run.train(str(stored[2] / "trainer/checkpoint-3"))
    assert_ends_as_it_did(weights(run), stored[2] / "trainer-end.pt")


@pytest.mark.filterwarnings("ignore:.*dirpath has changed")
def test_lightnings_run_goes_on(stored, tmp_path):
    run = lightning_runs.fit(tmp_path, start=stored[2] / "lightning/last.ckpt")
    assert_ends_as_it_did(lightning_runs.weights(run), stored[2] / "lightning-end.pt")
