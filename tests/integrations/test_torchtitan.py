"""`make test-versions` runs this in an environment that has torchtitan."""

import json
import signal
from importlib.util import find_spec

import pytest
from integrations.forking import launch
from ranks import assert_all_pass

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not find_spec("torchtitan"), reason="needs torchtitan"),
]


def test_torchtitans_trainer_on_two_ranks(tmp_path, subtests):
    lines = (json.dumps({"text": f"{n} times {n} is {n * n}"}) for n in range(200))
    (tmp_path / "text.jsonl").write_text("\n".join(lines))
    saved = tmp_path / "signalled" / "checkpoint"

    signalled = "integrations.on_torchtitan:run_until_signal"
    codes, output = launch(signalled, "SIGKILL", 4, cwd=tmp_path)
    assert -signal.SIGKILL in codes, output
    assert (saved / "checkpoint-2").is_dir()
    codes, output = launch(signalled, "SIGTERM", 4, cwd=tmp_path)
    assert codes == [128 + signal.SIGTERM] * 2, output
    assert (saved / "checkpoint-5").is_dir()

    codes, output = launch("integrations.on_torchtitan:run_all", cwd=tmp_path)
    assert codes == [0, 0], output
    for rank in range(2):
        assert_all_pass(json.loads((tmp_path / f"outcomes{rank}.json").read_text()), subtests)
