import pytest
from models import BASES
from ranks import assert_all_pass, outcomes


@pytest.mark.slow
def test_every_kind_of_model_opens_loads_and_resumes_under_fsdp2(published, tmp_path, subtests):
    (root,) = {published(name).parent for name in BASES}
    assert_all_pass(outcomes(2, "on_layouts.py", tmp_path, root, "."), subtests)
