import pytest
from ranks import assert_all_pass, outcomes


def test_on_two_ranks(tmp_path, subtests):
    assert_all_pass(outcomes(2, "on_arrangements.py", tmp_path), subtests)


@pytest.mark.slow
def test_on_four_ranks(tmp_path, subtests):
    assert_all_pass(outcomes(4, "on_arrangements.py", tmp_path), subtests)
