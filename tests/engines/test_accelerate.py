import shutil
import signal

import pytest
import torch
from engines.common import Net
from ranks import HERE, assert_all_pass, launch, outcomes
from safetensors.torch import load_file
from support import EXPORT_PEAK, assert_same_bits, python

import stepwell

slow = pytest.mark.slow


@pytest.mark.parametrize("engine", ["ddp", pytest.param("fsdp2", marks=slow)])
def test_on_torchs_engines(tmp_path, subtests, engine):
    assert_all_pass(outcomes(2, "on_accelerate.py", tmp_path, engine), subtests)


@pytest.fixture(scope="module")
def zero(tmp_path_factory):
    folder = tmp_path_factory.mktemp("zero")
    return folder, outcomes(2, "on_accelerate.py", folder, "zero")


@slow
def test_on_zero(zero, subtests):
    assert_all_pass(zero[1], subtests)


@slow
@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize("source", ["ours{}", "theirs{}", "theirs{}/global_step3"])
def test_zeros_shards_export_bit_for_bit(zero, tmp_path, source, stage):
    path, masters = zero[0] / source.format(stage), torch.load(zero[0] / f"masters{stage}.pt")
    assert not any(stepwell.verify_checkpoints(path, finite=True).values())
    for dtype in (None, torch.float32):
        (file,) = stepwell.export_checkpoint(path, tmp_path / str(dtype), dtype=dtype)
        exported, expected = load_file(file), Net(torch.bfloat16).state_dict() | masters
        expected["head.weight"] = expected["embed.weight"]
        assert_same_bits(exported.pop("gain"), Net().gain)  # the engine casts no buffers
        del expected["gain"]
        assert_same_bits(exported, {n: v.to(dtype or torch.bfloat16) for n, v in expected.items()})


@slow
def test_zeros_shards_are_read_without_deepspeed_and_a_missing_one_is_named(zero, tmp_path):
    folder = shutil.copytree(zero[0] / "theirs3", tmp_path / "copy")
    code = "import sys, stepwell; sys.modules['deepspeed'] = None\n"
    code += "stepwell.export_checkpoint(*sys.argv[1:])"
    python(code, folder, tmp_path / "out")
    shard = next(folder.glob("*/*zero_pp_rank_1_*optim_states.pt"))
    shard.unlink()
    assert stepwell.verify_checkpoints(folder) == {folder: [f"{shard} is missing"]}
    (folder / "latest").write_text("../../elsewhere")
    with pytest.raises(stepwell.CheckpointError, match="outside the checkpoint"):
        stepwell.export_checkpoint(folder, tmp_path / "other")


@slow
def test_merging_zeros_shards_holds_about_one_tensor(zero, tmp_path):
    assert int(python(EXPORT_PEAK, zero[0] / "large", tmp_path)) < 50e6
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(2500, 2500) for _ in range(8))).bfloat16()
    assert_same_bits(load_file(tmp_path / "model.safetensors"), dict(model.state_dict()))


@slow
def test_killing_a_rank_of_zero_in_a_save_and_restarting_gives_the_unbroken_run(tmp_path):
    script = HERE / "engines/on_accelerate.py"
    assert launch(2, script, "kill", cwd=tmp_path, check=False)[1][0] == -signal.SIGKILL
    assert all("identical" in output for _, output in launch(2, script, "kill", cwd=tmp_path))
