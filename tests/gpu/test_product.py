"""The Stepper and checkpoints on the device. Without a GPU they run on the CPU, and over gloo."""

import os

import pytest
import torch
from gpu import workloads
from matrix import small_weights
from ranks import launch
from support import assert_same_bits, run, snapshot

import stepwell
from stepwell.checkpoint.entries.object import following


def test_a_background_save_resumes_exactly_with_the_state_on_either_side(device, tmp_path):
    plain = workloads.assert_resumes(device, tmp_path / "plain")
    assert_same_bits(workloads.assert_resumes(device, tmp_path / "host", state_device="cpu"), plain)
    assert_same_bits(workloads.assert_resumes(device, tmp_path / "graph", capturable=True), plain)


@pytest.mark.slow
def test_ddp_shard_state_and_fsdp2_are_exact_on_every_card_with_and_without_offload(
    device, tmp_path
):
    """On NCCL. `shard_state` divides nothing unless there are at least two cards."""
    size = torch.cuda.device_count() or 2
    cards = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(size))))
    env = {"CUDA_VISIBLE_DEVICES": cards, "NCCL_SOCKET_IFNAME": "lo", "PYTHONWARNINGS": "default"}
    results = launch(size, workloads.__file__, device, cwd=tmp_path, env=env)
    assert all("passed" in output and "StepwellWarning" not in output for _, output in results)


def test_offloaded_state_lies_in_one_slab_within_a_tenth_of_its_size(device):
    params = small_weights(torch.bfloat16, [(515, 130), (4099,), (300, 16), (77,)] * 5, device)
    optimizer = run(stepwell.AdamW(params, state_bits=8, master_bits=24, state_device="cpu"), [0])
    tensors = [t for state in optimizer.state.values() for k, t in state.items() if k != "step"]
    assert all(t.is_cpu and t.is_pinned() == (device == "cuda") for t in tensors)
    span = max(t.data_ptr() + t.nbytes for t in tensors) - min(t.data_ptr() for t in tensors)
    assert span < 1.1 * sum(t.nbytes for t in tensors)


@pytest.mark.parametrize("state_device", [None, "cpu"])
def test_state_that_was_moved_away_comes_back_with_the_next_step(device, state_device):
    def build():
        params = small_weights(torch.bfloat16, device=device)
        return stepwell.AdamW(params, state_bits=8, master_bits=24, state_device=state_device)

    optimizer = build()
    for step, place in enumerate(["cpu", device, "cpu"]):
        run(optimizer, [step]).move_state(place)
        assert {t.device.type for s in optimizer.state.values() for t in s.values()} == {place}
    pair = run(optimizer, [3]), run(build(), range(4))
    assert_same_bits(*(each.state_dict()["state"] for each in pair))
    assert_same_bits(*map(snapshot, pair))


def test_a_generator_follows_its_rank_to_another_device():
    assert following({0: "a", 1: "own", 2: "c"}, then=1, now=0) == {0: "own", 1: "a", 2: "c"}
    assert following({0: "own"}, then=0, now=3) == {3: "own"}
