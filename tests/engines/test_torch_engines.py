import signal

import pytest
import torch
from engines.common import RECIPE, Net
from ranks import HERE, assert_all_pass, launch, outcomes
from safetensors.torch import load_file
from support import assert_same_bits

import stepwell


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two")
    return folder, outcomes(2, "on_torch.py", folder, "two")


def test_on_two_ranks(two, subtests):
    assert_all_pass(two[1], subtests)


@pytest.mark.slow
def test_on_three_ranks(two, tmp_path, subtests):
    assert_all_pass(outcomes(3, "on_torch.py", tmp_path, "three", two[0]), subtests)


@pytest.mark.slow
def test_on_a_mesh_of_four(tmp_path, subtests):
    assert_all_pass(outcomes(4, "on_torch.py", tmp_path, "four"), subtests)


@pytest.mark.parametrize("engine", ["ddp", "fsdp2"])
def test_a_checkpoint_of_two_ranks_resumes_in_one_process_and_exports(two, tmp_path, engine):
    model, path = Net(torch.bfloat16, seed=3), two[0] / f"resplit-{engine}"
    recipe = {**RECIPE, "optimizer": {"lr": 1e-2, "state_bits": 8, "master_bits": 24}}
    stepper = stepwell.Stepper(model, recipe)
    with pytest.warns(stepwell.StepwellWarning, match="no longer exact|also holds 'data'"):
        stepwell.Checkpoints(tmp_path, {"model": model, "stepper": stepper}).resume(path)
    optimizer, expected = stepper.optimizer, torch.load(f"{path}.pt")
    actual = {
        n: {"master": optimizer.master(p), **optimizer.state[p]}
        for n, p in model.named_parameters()
    }
    assert_same_bits(actual, expected)
    (file,) = stepwell.export_checkpoint(path, tmp_path / "out", dtype=torch.float32)
    exported = load_file(file)
    assert_same_bits(
        [exported[name] for name in expected], [s["master"] for s in expected.values()]
    )


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["ddp", "fsdp2"])
def test_killing_a_rank_in_a_save_and_restarting_gives_the_unbroken_run(tmp_path, engine):
    script = HERE / "engines/on_torch.py"
    (_, survivor), (killed, _) = sorted(launch(2, script, engine, cwd=tmp_path, check=False))[::-1]
    assert (killed, "lost contact with another rank" in survivor) == (-signal.SIGKILL, True)
    assert all("identical" in output for _, output in launch(2, script, engine, cwd=tmp_path))
