"""verl needs an older transformers, so `make test-all` runs this in an environment of its own."""

import json
from importlib.util import find_spec
from pathlib import Path

import pytest
from ranks import assert_all_pass, launch
from tiny_base import save_base

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("verl"), reason="needs verl")]


def test_verls_fsdp_engines_on_two_ranks(tmp_path, subtests):
    base = save_base(tmp_path / "base", hidden_size=64, intermediate_size=128)
    launch(
        2,
        Path(__file__).with_name("on_verl.py"),
        base,
        cwd=tmp_path,
        env={"TORCHDYNAMO_DISABLE": "1"},
    )
    for rank in range(2):
        assert_all_pass(json.loads((tmp_path / f"outcomes{rank}.json").read_text()), subtests)
