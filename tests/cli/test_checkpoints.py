import json
from pathlib import Path

import pytest
import torch
import transformers
from support import llama

import stepwell


@pytest.fixture
def run(cli):
    stepper = stepwell.Stepper(model := llama().bfloat16(), {})
    state = {"model": model, "stepper": stepper}
    with stepwell.Checkpoints(
        "[run]", state, keep=9, keep_best=stepwell.Best("loss")
    ) as checkpoints:
        for step in range(1, 6):
            stepper.backward(model(torch.ones(1, 2, dtype=torch.long)).logits.sum())
            stepper.step()
            checkpoints.save(step, {"loss": step})
    return Path("[run]")


def test_inspect(cli, run):
    code, out, _ = cli("inspect", run / "checkpoint-2")
    assert code == 0
    for part in (
        "kind: stepwell",
        "step: 2",
        "bfloat16, with masters",
        "model, stepper, generators",
    ):
        assert part in out
    assert [each["step"] for each in json.loads(cli("inspect", run, "--json")[1])] == [
        1,
        2,
        3,
        4,
        5,
    ]


def test_verify_names_the_file_and_prune_counts_only_what_is_whole(cli, run):
    assert cli("verify", run, "--finite")[0] == 0
    (run / "checkpoint-5/config.json").write_text("{}")
    code, out, _ = cli("verify", run)
    assert (code, "[run]/checkpoint-5/config.json has 2 bytes" in out) == (1, True)
    out = cli("prune", run, "--keep", 1, "--dry-run")[1]
    assert (out.count("would delete"), len(list(run.iterdir()))) == (2, 5)
    kept = [each["kept_as"] for each in json.loads(cli("prune", run, "--keep", 1, "--json")[1])]
    assert kept[:4] == ["best", None, None, "newest"]
    assert sorted(path.name[-1] for path in run.iterdir()) == ["1", "4", "5"]


def test_export_opens_in_transformers(cli, run):
    code, out, _ = cli("export", run, "out", "--dtype", "float32", "--max-shard-size", "4KB")
    assert (code, "model.safetensors.index.json" in out) == (0, True)
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        "out", output_loading_info=True
    )
    assert (model.dtype, any(report.values())) == (torch.float32, False)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["inspect", "absent"], "is not a folder"),
        (["verify", "."], "holds no checkpoint"),
        (["prune", ".", "--keep", 1], "has no checkpoints"),
        (["export", ".", "out", "--max-shard-size", "big"], "such as 500MB"),
    ],
)
def test_a_mistake_is_one_message(cli, arguments, message):
    code, out, errors = cli(*arguments)
    assert (bool(code), out, message in errors) == (True, "", True)
