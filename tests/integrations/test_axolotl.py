"""axolotl pins its own transformers, so `make test-versions` runs this in another environment."""

import json
import random
import signal
from importlib.util import find_spec

import pytest
import torch
import yaml
from integrations.forking import launch
from safetensors.torch import load_file
from tiny_base import save_base

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not find_spec("axolotl"), reason="needs axolotl"),
]

EXACT, ROUNDING = {"rtol": 0, "atol": 0}, {"rtol": 0, "atol": 1e-5}
OURS = {"plugins": ["stepwell.integrations.axolotl.Plugin"]}
FSDP2 = {
    "fsdp_version": 2,
    "fsdp_config": {
        "auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
        "transformer_layer_cls_to_wrap": "LlamaDecoderLayer",
        "state_dict_type": "SHARDED_STATE_DICT",
    },
}
LORA = {"adapter": "lora", "lora_r": 4, "lora_alpha": 8, "lora_target_linear": True}
DPO = {"rl": "dpo", "datasets": [{"path": "rows.jsonl", "ds_type": "json", "split": "train"}]}
CONFIG = {
    "base_model": "base",
    "datasets": [{"path": "rows.jsonl", "ds_type": "json", "type": "completion"}],
    **{"dataset_prepared_path": "prepared", "dataset_num_proc": 1, "dataloader_num_workers": 0},
    **{"sequence_len": 32, "micro_batch_size": 2, "gradient_accumulation_steps": 1, "seed": 1},
    **{"learning_rate": 1e-3, "weight_decay": 0.1, "adam_epsilon": 1e-6, "warmup_steps": 2},
    **{"max_steps": 7, "save_steps": 2, "auto_resume_from_checkpoints": True},
    **{"bf16": False, "attn_implementation": "sdpa"},
}


class Runs:
    def __init__(self, folder):
        self.folder, words = folder, random.Random(0)
        save_base(folder / "base", hidden_size=64, intermediate_size=128)
        keys = "text", "prompt", "chosen", "rejected"
        rows = ({k: " ".join(words.choices("abcdef", k=6)) for k in keys} for _ in range(12))
        (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))

    def start(self, name, settings, *signalled, size=2):
        config = self.folder / f"{name}.yml"
        config.write_text(yaml.safe_dump(CONFIG | settings | {"output_dir": name}))
        function = "integrations.on_axolotl:train"
        return launch(function, str(config), *signalled, cwd=self.folder, size=size)

    def weights(self, name, settings, size=2):
        """Those that a run leaves in its `output_dir`."""
        codes, output = self.start(name, settings, size=size)
        assert not any(codes), output
        file = "adapter_model" if "adapter" in settings else "model"
        return load_file(self.folder / name / f"{file}.safetensors")

    def log(self, checkpoint):
        progress = json.loads((self.folder / checkpoint / "trainer_state.json").read_text())
        return [row for row in progress["log_history"] if "loss" in row]

    def steps(self, name):
        manifests = (self.folder / name).glob("checkpoint-*/manifest.json")
        return sorted(int(each.parent.name.split("-")[1]) for each in manifests)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return Runs(tmp_path_factory.mktemp("axolotl"))


def test_8_bit_state_under_fsdp2_survives_both_signals(runs):
    settings = OURS | FSDP2 | {"optimizer": "adamw_bnb_8bit"}
    settings |= {"stepwell": {"checkpoints": {"background": True}}}
    codes, output = runs.start("signalled", settings, signal.SIGKILL, 4)
    assert -signal.SIGKILL in codes, output
    codes, output = runs.start("signalled", settings, signal.SIGTERM, 4)
    assert codes == [128 + signal.SIGTERM] * 2, output
    assert runs.steps("signalled") == [2, 4, 5]
    resumed = runs.weights("signalled", settings)
    torch.testing.assert_close(resumed, runs.weights("unbroken", settings), **EXACT)

    logs = (runs.log(f"{name}/checkpoint-7") for name in ("signalled", "unbroken"))
    assert len({log[-1]["tokens/total"] for log in logs}) == 1
    state = (runs.folder / "signalled/checkpoint-7/state/optimizer.json").read_text()
    assert '"state_bits":8' in state.replace(" ", "")


def test_fsdp2_agrees_with_stock_axolotl_and_takes_its_run_over(runs):
    settings = FSDP2 | {"embedding_lr_scale": 0.5, "cosine_min_lr_ratio": 0.1}
    settings |= {"lr_groups": [{"name": "mlp", "modules": ["mlp"], "lr": 3e-3}]}
    whole = FSDP2["fsdp_config"] | {"final_state_dict_type": "FULL_STATE_DICT"}  # not in bf16
    stock = runs.weights("stock", settings | {"fsdp_config": whole})
    torch.testing.assert_close(runs.weights("ours", OURS | settings), stock, **ROUNDING)
    settings |= {"resume_from_checkpoint": "stock/checkpoint-4"}
    torch.testing.assert_close(runs.weights("switched", OURS | settings), stock, **ROUNDING)


def test_dpo_with_lora_plus_agrees_with_stock_axolotl_and_resumes(runs):
    settings = DPO | LORA | {"loraplus_lr_ratio": 4, "lora_dropout": 0.1}
    ours = runs.weights("dpo", OURS | settings, size=1)
    torch.testing.assert_close(ours, runs.weights("stock_dpo", settings, size=1), **ROUNDING)
    settings |= OURS | {"resume_from_checkpoint": "dpo/checkpoint-4"}
    torch.testing.assert_close(runs.weights("resumed_dpo", settings, size=1), ours, **EXACT)


def test_a_recipe_and_checkpoint_options_apply(runs):
    recipe = {"optimizer": {"name": "muon"}, "monitor": {"every": 1}}
    recipe["schedule"] = {"name": "constant"}
    section = {"recipe": recipe, "checkpoints": {"keep": 1}, "checkpoint_dir": "elsewhere"}
    runs.weights("recipe", OURS | {"cosine_min_lr_ratio": 0.1, "stepwell": section}, size=1)
    assert runs.steps("elsewhere") == [7]
    last = runs.folder / "elsewhere/checkpoint-7"
    assert "ns_steps" in (last / "state/optimizer.json").read_text()
    assert {row["learning_rate"] for row in runs.log(last)} == {1e-3}
    assert "layers.0" in (runs.folder / "elsewhere/metrics.jsonl").read_text()


def test_axolotls_own_schedule_peaks_at_the_recipes_rate(runs):
    section = {"recipe": {"optimizer": {"lr": 5e-3}}}
    runs.weights("rex", OURS | {"lr_scheduler": "rex", "stepwell": section}, size=1)
    assert max(row["learning_rate"] for row in runs.log("rex/checkpoint-7")) == pytest.approx(5e-3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"optimizer": "adopt_adamw"}, "unknown name 'adopt_adamw'"),
        ({"stepwell": {"checkpoints": {"backgrond": True}}}, "no option 'backgrond'"),
        ({"stepwell": {"recipes": {}}}, "stepwell.recipes"),
        (LORA | {"relora": True, "jagged_restart_steps": 2}, "remove that setting"),
    ],
)
def test_refusals(runs, settings, message):
    codes, output = runs.start("refused", OURS | settings, size=1)
    assert codes == [1]
    assert message in output
