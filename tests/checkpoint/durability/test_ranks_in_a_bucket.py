"""Several ranks, each with a working folder and a temporary folder of its own."""

import in_a_bucket
import pytest
import torch
from ranks import HERE, launch
from safetensors.torch import load
from support import assert_same_bits

import stepwell

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("bucket", ["minio"], indirect=True)]


def run(size, job, bucket, folder):
    launch(size, HERE / "in_a_bucket.py", job, bucket.root, bucket.proxy.server_port, cwd=folder)


def test_two_fsdp2_ranks_save_and_one_or_three_resume(bucket, tmp_path):
    run(2, "save", bucket, tmp_path)
    assert bucket.folders() == ["checkpoint-2", "checkpoint-3"]
    assert not list(tmp_path.rglob("*.safetensors"))
    expected = torch.load(tmp_path / "step3.0.pt")
    consolidated = load(bucket.read(bucket.find(3, "/model.safetensors")))
    assert_same_bits(consolidated["0.weight"], expected[0])

    state = in_a_bucket.build(3)
    with pytest.warns(stepwell.StepwellWarning, match="saved by 2 ranks"):
        assert stepwell.Checkpoints(bucket.root, state, **bucket.options).resume() == 3
    assert_same_bits(in_a_bucket.whole(state), expected)

    bucket.flip(bucket.find(3, "stepper.rank1.safetensors"), -1)
    run(3, "resume", bucket, tmp_path)


def test_zeros_shards_go_to_a_bucket_and_come_back(bucket, tmp_path):
    run(2, "zero", bucket, tmp_path)
    assert sum("optim_states" in name for name in bucket.names()) == 4
