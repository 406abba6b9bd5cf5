"""The loader in real runs of several ranks."""

import json
import runpy
import signal
from pathlib import Path

import pytest
import torch
from ranks import assert_all_pass, launch, outcomes
from safetensors.torch import load_file
from torch.testing import assert_close

import stepwell

HERE = Path(__file__).parent
pytestmark = pytest.mark.slow


def samples_of(root, step):
    files = root.parent.glob(f"{root.name}-{step}-*.json")
    return sorted(index for file in files for index in json.loads(file.read_text()))


def test_a_run_that_is_killed_and_resumed_on_other_ranks_is_the_unbroken_one(tmp_path):
    """Step 5 ends an epoch with two samples for three ranks, and step 10 ends the next."""
    for ranks, workers, batch_size, killed_at in ((2, 0, 3, 3), (3, 1, 2, 7), (1, 2, 4, 11)):
        ended = launch(
            ranks, HERE / "on_ranks.py", workers, batch_size, killed_at, cwd=tmp_path, check=False
        )
        assert -signal.SIGKILL in [code for code, _ in ended], ended
    launch(2, HERE / "on_ranks.py", 1, 6, cwd=tmp_path)
    model = runpy.run_path(str(HERE / "on_ranks.py"))["run"](tmp_path / "whole", 0, 12)
    seen, expected = ([samples_of(tmp_path / n, k) for k in range(1, 15)] for n in ("run", "whole"))
    assert seen == expected
    assert sorted(index for batch in seen[:5] for index in batch) == list(range(50))
    saved = load_file(tmp_path / "run/checkpoint-14/model.safetensors")
    assert_close(saved, dict(model.state_dict()), rtol=0, atol=1e-6)


@pytest.mark.filterwarnings("ignore::UserWarning:lightning")
def test_in_accelerate_fabric_and_lightning(tmp_path, monkeypatch, subtests):
    from lightning_runs import DATA, SEEN, KilledError, leg

    monkeypatch.chdir(tmp_path)
    with pytest.raises(KilledError):
        leg(4, kill=1)
    seen = SEEN[:-1]
    assert_all_pass(outcomes(2, HERE / "in_hosts.py", tmp_path), subtests)
    with pytest.warns(stepwell.StepwellWarning, match="dropout"):
        leg(4, start="last")
    unbroken = stepwell.DataLoader(DATA[:13], 13, True)
    assert torch.equal(
        torch.cat([*seen, torch.load("seen0.pt"), *SEEN]), torch.cat([*unbroken, *unbroken])
    )
