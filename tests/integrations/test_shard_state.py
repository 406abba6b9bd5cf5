import pytest
from ranks import HERE, assert_all_pass, outcomes


@pytest.mark.slow
def test_in_the_trainer_and_in_lightning_on_two_ranks(tmp_path, subtests):
    script = HERE / "integrations/on_shard_state.py"
    assert_all_pass(outcomes(2, script, tmp_path), subtests)
