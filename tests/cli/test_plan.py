import json
from pathlib import Path

import pytest
import transformers

import stepwell

CONFIG = "learning_rate: 1e-4\nwarmup_ratio: 0.1\nweight_decay: 0.1\noptim: adamw_8bit\n"


@pytest.fixture
def plan(cli):
    Path("[sft].yaml").write_text(CONFIG)
    transformers.LlamaConfig(
        vocab_size=128256,
        hidden_size=8192,
        intermediate_size=28672,
        num_hidden_layers=80,
        num_attention_heads=64,
        num_key_value_heads=8,
        dtype="bfloat16",
    ).save_pretrained("70b")
    return lambda *arguments: cli("plan", "[sft].yaml", *arguments)


def test_it_shows_the_recipe_the_curve_the_groups_and_the_memory(plan):
    code, out, _ = plan("--steps", 100, "--model", "70b", "--plot", "lr.png")
    assert code == 0
    for part in ("read as transformers", "warmup_steps: 10", "█", "141.11 GB", "4/16 bits"):
        assert part in out
    assert "model.layers.*.mlp.up_proj.weight (80)" in out
    assert Path("lr.png").read_bytes().startswith(b"\x89PNG")


def test_memory_falls_with_the_ranks(plan):
    one, eight = (
        json.loads(plan("--steps", 9, "--model", "70b", "--world-size", size, "--json")[1])
        for size in (1, 8)
    )
    count = sum(group["elements"] for group in one["groups"])
    assert (count, one["memory"]["weights"]) == (70_553_706_496, 2 * count)
    assert one["other_precisions"]["32/32 bits"]["state"] / count == pytest.approx(10)
    assert one["memory"]["total"] / eight["memory"]["total"] == pytest.approx(8, rel=1e-4)


def test_another_librarys_state_is_not_guessed(plan):
    out = plan("--steps", 9, "--model", "70b", "--set", "optim=paged_adamw_8bit", "--json")[1]
    assert json.loads(out)["memory"]["state"] is None


def test_emit_prints_only_a_native_recipe(plan):
    Path("native.yaml").write_text(plan("--steps", 100, "--emit")[1])
    assert stepwell.load_recipe("native.yaml") == stepwell.load_recipe(
        "[sft].yaml", total_steps=100
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "[sft].yaml: warmup_ratio=0.1 needs the run's step count"),
        (["--steps", 9, "--model", "./absent"], "is not a folder"),
        (["--steps", 9, "--plot", "no/such.png"], "cannot write no/such.png"),
    ],
)
def test_a_mistake_is_one_message(plan, arguments, message):
    code, out, errors = plan(*arguments)
    assert (code, out, message in errors) == (1, "", True)
