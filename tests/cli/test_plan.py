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


def test_shard_state_divides_only_the_state_and_a_long_window_doubles_the_gradients(cli, plan):
    Path("ddp.yaml").write_text("optimizer: {shard_state: true}")
    for accumulate, gradients in ((16, 2), (17, 4)):
        options = "--model", "70b", "--world-size", 8, "--accumulate", accumulate, "--json"
        memory = json.loads(cli("plan", "ddp.yaml", *options)[1])["memory"]
        per_weight = [memory[key] / 70_553_706_496 for key in ("weights", "gradients", "state")]
        assert per_weight == pytest.approx([2, gradients, 10 / 8])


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


# A LoRA adds rank * (inputs + outputs) weights to a layer. The model has two blocks.
ATTENTION, MLP, EMBEDDING = 2 * (32 + 32), 2 * (32 + 48), 100 * 32
LINEAR = 4 * ATTENTION + 3 * MLP
WHOLE = 2 * EMBEDDING + 2 * (4 * 32 * 32 + 3 * 32 * 48) + 5 * 32
AXOLOTL = "base_model: x\nmicro_batch_size: 1\nlearning_rate: 1e-4\n"
FACTORY = "stage: sft\ntemplate: llama3\nplot_loss: true\nlearning_rate: 1e-4\n"
TRL = "learning_rate: 1e-4\nwarmup_steps: 1\nweight_decay: 0\n"
VERL = """
actor_rollout_ref:
  model: {lora_rank: 4, target_modules: all-linear, exclude_modules: null}
  actor: {optim: {_target_: verl.workers.config.FSDPOptimizerConfig, lr: 1e-6}}
critic:
  model: {lora_rank: 0}
  optim: {_target_: verl.workers.config.FSDPOptimizerConfig, lr: 1e-5}
"""


@pytest.fixture
def counted(cli):
    transformers.LlamaConfig(
        vocab_size=100,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=2,
        dtype="bfloat16",
    ).save_pretrained("tiny")

    def run(config, *options):
        Path("config.yaml").write_text(config)
        arguments = "--steps", 9, "--model", "tiny", "--json", *options
        code, out, errors = cli("plan", "config.yaml", *arguments)
        assert code == 0, errors
        result = json.loads(out)
        return sum(group["elements"] for group in result["groups"]), result

    return run


@pytest.mark.parametrize(
    ("config", "options", "expected"),
    [
        (AXOLOTL + "adapter: lora\nlora_r: 4\nlora_target_modules: [q_proj]", [], 4 * ATTENTION),
        (
            AXOLOTL + "adapter: lora\nlora_r: 4\nlora_target_linear: true\n"
            "lora_target_modules: [lm_head]\nlora_modules_to_save: [embed_tokens]",
            [],
            4 * (LINEAR + 32 + 100) + EMBEDDING,
        ),
        (TRL + "use_peft: true", [], 16 * 2 * ATTENTION),
        (TRL + "use_peft: true\nlora_r: 2\nuse_dora: true", [], 2 * 2 * ATTENTION + 4 * 32),
        (TRL + "use_peft: false\nlora_r: 2", [], WHOLE),
        (FACTORY, [], 8 * LINEAR),
        (FACTORY + "lora_target: up_proj,down_proj\nloraplus_lr_ratio: 16", [], 8 * 2 * MLP),
        (FACTORY + "finetuning_type: full\nlora_rank: 8", [], WHOLE),
        (FACTORY, ["--lora-rank", 0], WHOLE),
        ("train_dataset: x\npeft_config: {name: lora, r: 2}", [], 2 * LINEAR),
        ("tuner_type: lora\nlora_rank: 2\nlearning_rate: 1e-4", [], 2 * LINEAR),
        (
            "tuner_type: lora\nlora_rank: 2\nlearning_rate: 1e-4",
            ["--set", "tuner_type=full"],
            WHOLE,
        ),
        (VERL, ["--section", "actor_rollout_ref.actor.optim"], 4 * LINEAR),
        (VERL, ["--section", "critic.optim"], WHOLE),
        ("optimizer: {lr: 1e-4}", ["--lora-rank", 3], 3 * LINEAR),
    ],
)
def test_a_configs_lora_is_counted(counted, config, options, expected):
    trained, result = counted(config, *options)
    assert trained == expected
    assert any("LoRA" in note for note in result["notes"]) == (expected != WHOLE)


def test_a_loras_checkpoint_has_no_base_and_a_quantised_base_is_noted(counted):
    trained, result = counted(AXOLOTL + "adapter: qlora\nlora_r: 4\nlora_target_linear: true")
    memory = result["memory"]
    assert memory["weights"] == 2 * WHOLE + 4 * trained
    assert memory["checkpoint"] == 4 * trained + memory["state"]
    assert any("quantised base" in note for note in result["notes"])


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (FACTORY + "finetuning_type: freeze", "finetuning_type: freeze"),
        (AXOLOTL + "adapter: lora\nlora_r: 4\npeft_layers_to_transform: [0]", "peft_layers_to"),
        (AXOLOTL + "adapter: lora", "lora_r: Field required"),
        ("optimizer: {_component_: torch.optim.AdamW}\nmodel: {lora_rank: 8}", "model.lora_rank"),
    ],
)
def test_a_lora_that_is_not_counted_is_said_to_be_so(counted, config, reason):
    trained, result = counted(config)
    assert trained == WHOLE
    assert any(f"not counted ({reason}" in note for note in result["notes"])
