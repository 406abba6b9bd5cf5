"""The real command, in processes of its own, killed with SIGKILL."""

import json
import os
import random
import subprocess
import sys
import time

import pytest
import torch
import transformers

from stepwell.cli.train.corpus import builtin_documents

KILLS = int(os.environ.get("STEPWELL_KILLS", "6"))
STEPS = 12 * KILLS


def wait_for(condition, process):
    deadline = time.monotonic() + 120
    while not condition() and process.poll() is None:
        assert time.monotonic() < deadline
        time.sleep(0.0005)


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_a_run_killed_at_random_moments_ends_with_the_same_bytes(tmp_path):
    config = transformers.GPT2Config(
        vocab_size=256, n_positions=32, n_embd=32, n_layer=2, n_head=2, resid_pdrop=0.1
    )
    transformers.GPT2LMHeadModel(config).to(torch.bfloat16).save_pretrained(tmp_path / "model")
    lines = builtin_documents()[0][:2000].splitlines()
    (tmp_path / "data.jsonl").write_text("\n".join(json.dumps({"text": line}) for line in lines))

    def start(out):
        options = f"--steps {STEPS} --save-every 2 --eval-every 5 --keep 1 --out {out} --seq-len 32"
        command = f"train --model model --data data.jsonl --batch-size 4 --accumulate 3 {options}"
        with (tmp_path / "log").open("w") as log:
            return subprocess.Popen(
                [sys.executable, "-m", "stepwell", *command.split()],
                cwd=tmp_path,
                env={**os.environ, "PYTHONIOENCODING": "ascii"},  # which the sample is not
                stdout=log,
                stderr=log,
            )

    out, generator, torn_saves = tmp_path / "killed", random.Random(0), 0
    for kill in range(KILLS):
        before = set(out.glob("checkpoint-*"))
        process = start("killed")
        try:
            wait_for(lambda before=before: set(out.glob("checkpoint-*")) - before, process)
            if kill % 2:
                time.sleep(generator.uniform(0, 0.1))
            else:
                wait_for(lambda: any(out.glob(".*.staging-*")), process)
                time.sleep(generator.uniform(0, 0.003) if kill else 0)
        finally:
            process.kill()
        assert process.wait() in (-9, 0), (tmp_path / "log").read_text()
        torn_saves += any(out.glob(".*.staging-*"))
    assert torn_saves

    results = []
    for name in ("killed", "unbroken"):
        assert start(name).wait(600) == 0, (tmp_path / "log").read_text()
        last = tmp_path / name / f"checkpoint-{STEPS}"
        rows = map(json.loads, (tmp_path / name / "metrics.jsonl").read_text().splitlines())
        files = {path.name: path.read_bytes() for path in last.rglob("*.*")}
        results.append((files, [{**row, "tokens_per_second": None} for row in rows]))
    assert "model.safetensors" in results[0][0]
    assert results[0] == results[1]
