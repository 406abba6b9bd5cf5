import signal

import pytest
from ranks import HERE, assert_all_pass, launch, outcomes

QUICK = (
    "norms.",
    "agreement.",
    "monitoring.",
    "ten_updates",
    "ddp_lets_each_rank",
    "ranks_that_should_agree",
    "gradients_take",
    "bits_of_unsharded_ddp",
    "ddp_averages_unused",
)


def test_on_two_ranks(tmp_path, subtests):
    assert_all_pass(outcomes(2, "on_arrangements.py", tmp_path, *QUICK), subtests)


@pytest.mark.slow
def test_the_rest_on_two_ranks(tmp_path, subtests):
    assert_all_pass(outcomes(2, "on_arrangements.py", tmp_path, "--except", *QUICK), subtests)


@pytest.mark.slow
def test_on_four_ranks(tmp_path, subtests):
    assert_all_pass(outcomes(4, "on_arrangements.py", tmp_path), subtests)


@pytest.mark.slow
def test_with_a_default_group_that_rejects_cpu_tensors(tmp_path, subtests):
    assert_all_pass(outcomes(2, "on_cuda_only_group.py", tmp_path), subtests)


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 4])
def test_a_kill_during_a_save_resumes_bit_for_bit(tmp_path, size):
    script = HERE / "engines/on_kills.py"
    first = launch(size, script, cwd=tmp_path, check=False)
    assert [code for code, _ in first] == [0, -signal.SIGKILL, 0, 0][:size], first
    assert all("identical" in output for _, output in launch(size, script, cwd=tmp_path))
