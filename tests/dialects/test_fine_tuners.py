"""LLaMA-Factory v1, ms-swift, torchtune and kohya."""

import math

import pytest
import torch
import transformers
from support import llama

import stepwell
from stepwell import RecipeError, load_recipe

V1 = {"train_dataset": "d", "cutoff_len": 8, "micro_batch_size": 1, "learning_rate": "1e-5"}
SWIFT = {"model": "m", "deepspeed": "zero2", "warmup_ratio": 0.05, "num_train_epochs": 1}
MEGATRON = {"rlhf_type": "grpo", "global_batch_size": 4, "train_iters": 100}
TUNE = {"optimizer": {"_component_": "torch.optim.AdamW", "lr": "3e-4", "fused": True}}
GUI = {"LoRA_type": "Standard", "optimizer": "AdamW", "learning_rate": "1", "lr_warmup": "0"}
TOML = {"network_module": "networks.lora", "optimizer_type": "AdamW", "learning_rate": 1}


def options(model, recipe, key):
    groups = stepwell.build_optimizer(model, recipe).param_groups
    return {name: group[key] for group in groups for name in group["param_names"]}


def rates(recipe, total):
    return [recipe.lr_at(k) for k in range(total)]


def transformers_rates(kind, peak, warmup, total, **extra):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    (factor,) = transformers.get_scheduler(kind, optimizer, warmup, total, extra).lr_lambdas
    return pytest.approx([peak * factor(k) for k in range(total)], abs=1e-12)


def test_llamafactory_v1_is_torchs_adamw_at_a_constant_rate():
    recipe = load_recipe(V1)
    assert (recipe.dialect, rates(recipe, 2), recipe.clip.norm) == (
        "llamafactory-v1",
        [1e-5] * 2,
        1,
    )
    assert set(options(llama(), recipe, "weight_decay").values()) == {0.01}


def test_llamafactory_v1_gives_muon_the_hidden_matrices():
    recipe = load_recipe(V1 | {"optim_config": {"name": "muon", "wd": 0.2, "lr": 1}})
    config = recipe.optimizer
    assert (config.lr, config.adamw_lr, config.weight_decay) == (1e-5, 1e-5, 0.2)
    assert (config.adamw_betas, config.adjust_lr_fn) == ((0.9, 0.95), "match_rms_adamw")
    used = options(llama(), recipe, "use_muon")
    assert used["model.layers.0.mlp.up_proj.weight"]
    assert not used["lm_head.weight"]
    assert "lr has no effect in optim_config" in recipe.notes[0]


def test_llamafactory_v1_clips_by_deepspeeds_config(tmp_path):
    (tmp_path / "z.json").write_text('{"gradient_clipping": 0.3}')
    plugin = {"name": "deepspeed", "config_file": str(tmp_path / "z.json")}
    assert load_recipe(V1 | {"dist_config": plugin}).clip.norm == 0.3


@pytest.mark.parametrize(("extra", "peak"), [({}, 1e-4), ({"train_type": "full"}, 1e-5)])
def test_swift_has_defaults_of_its_own(extra, peak):
    recipe = load_recipe(SWIFT | extra, total_steps=90)
    assert (recipe.optimizer.betas, recipe.optimizer.weight_decay) == ((0.9, 0.95), 0.1)
    assert rates(recipe, 90) == transformers_rates("cosine", peak, 5, 90)
    assert len(recipe.notes) == 1


def test_swifts_megatron_warms_up_and_decays_to_its_floor():
    extra = {"train": {"tuner_type": "lora"}, "lr_warmup_fraction": 0.1, "min_lr": "1e-5"}
    recipe = load_recipe(MEGATRON | extra)
    assert [recipe.lr_at(k) for k in (0, 5, 10, 55, 100)] == pytest.approx(
        [0, 5e-5, 1e-4, 5.5e-5, 1e-5]
    )
    assert (recipe.optimizer.betas, recipe.no_decay) == ((0.9, 0.95), "vectors_and_biases")
    ramp = {"weight_decay_incr_style": "linear", "start_weight_decay": 0.1, "end_weight_decay": 0.3}
    assert load_recipe(MEGATRON | ramp).weight_decay_at(50) == pytest.approx(0.2)


def test_torchtune_decays_everything_and_clips_only_when_asked():
    cosine = "torchtune.training.lr_schedulers.get_cosine_schedule_with_warmup"
    config = TUNE | {"lr_scheduler": {"_component_": cosine, "num_warmup_steps": 7}}
    recipe = load_recipe(config | {"profiler": {"warmup_steps": 3}}, total_steps=40)
    assert rates(recipe, 40) == transformers_rates("cosine", 3e-4, 7, 40)
    assert (recipe.weight_decay_at(0), recipe.no_decay, recipe.clip.norm) == (0.01, "nothing", None)
    assert not load_recipe(TUNE | {"clip_grad_norm": "inf"}).clip.norm
    assert load_recipe(TUNE | {"clip_grad_norm": "2"}).clip.norm == 2
    assert load_recipe(TUNE, overrides=["optimizer.lr=1"]).lr_at(0) == 1
    with pytest.raises(RecipeError, match="give total_steps="):
        load_recipe(config)


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        ("AdamW", '"weight_decay=0.1" "betas=0.9,0.99"', {"name": "adamw", "betas": (0.9, 0.99)}),
        ("adamw8bit", "", {"name": "bitsandbytes.optim.AdamW8bit", "weight_decay": 0.01}),
        ("Prodigy", "decouple=True d0=0.0001", {"name": "prodigy", "d0": 1e-4, "lr": 1}),
        ("Prodigy", "slice_p=11", {"name": "prodigyopt.Prodigy"}),
        ("AdamWScheduleFree", "warmup_steps=3", {"name": "schedule_free_adamw", "warmup_steps": 3}),
        ("SGDNesterov", "", {"name": "sgd", "momentum": 0.9, "nesterov": True}),
        ("RAdam", "", {"name": "torch.optim.RAdam"}),
    ],
)
def test_kohyas_optimizers(name, arguments, expected):
    config = load_recipe(GUI | {"optimizer": name, "optimizer_args": arguments}).optimizer
    assert {key: dict(config)[key] for key in expected} == expected


@pytest.mark.parametrize(
    ("config", "kind", "warmup", "extra"),
    [
        (GUI | {"lr_warmup": 10}, "cosine", 4, {}),
        (GUI | {"epoch": 3, "lr_scheduler_num_cycles": ""}, "cosine_with_restarts", 0,
         {"num_cycles": 3}),
        (TOML | {"lr_warmup_steps": 0.25, "lr_scheduler_power": 2}, "polynomial", 11, {"power": 2}),
        (TOML | {"lr_scheduler_min_lr_ratio": 0.1}, "cosine_with_min_lr", 0, {"min_lr_rate": 0.1}),
        (TOML | {"lr_warmup_steps": 3, "lr_decay_steps": 0.2}, "warmup_stable_decay", 3,
         {"num_decay_steps": 9}),
    ],
)  # fmt: skip
def test_kohyas_schedules(config, kind, warmup, extra):
    recipe = load_recipe({"a": config, "b": {"lr_scheduler": kind, "max_train_steps": "45"}})
    assert rates(recipe, 45) == transformers_rates(kind, 1, warmup, 45, **extra)


def test_kohyas_additional_parameters_beat_its_fields():
    line = '--max_grad_norm=0 --lr_scheduler_type "CosineAnnealingLR" --lr_scheduler_args "T_max=8"'
    recipe = load_recipe(GUI | {"max_grad_norm": 1, "additional_parameters": line}, total_steps=20)
    assert rates(recipe, 20) == pytest.approx(
        [(1 + math.cos(math.pi * k / 8)) / 2 for k in range(20)]
    )
    assert recipe.clip.norm == 0


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (GUI | {"unet_lr": 4, "text_encoder_lr": "2"}, [4, 4, 2, 2]),
        (GUI | {"unet_lr": 4, "text_encoder_lr": 0}, [4, 4, 0, 0]),
        (GUI | {"unet_lr": 0, "text_encoder_lr": 2}, [0, 0, 2, 2]),
        (GUI | {"unet_lr": 0, "text_encoder_lr": 0}, [1, 1, 1, 1]),
        (TOML | {"text_encoder_lr": [2, 3]}, [1, 1, 2, 3]),
        (TOML | {"unet_lr": 2, "network_args": ["loraplus_unet_lr_ratio=4"]}, [2, 8, 1, 1]),
        (GUI | {"sdxl": True, "learning_rate_te": 9, "learning_rate_te2": 3}, [1, 1, 1, 3]),
    ],
)
def test_kohyas_parts_keep_their_own_rates(config, expected):
    parts = {"lora_unet_a": ["lora_down", "lora_up"], "lora_te1_a": ["lora_up"]}
    parts["text_encoder_2"] = ["text_model"]
    network = torch.nn.ModuleDict(
        {
            part: torch.nn.ModuleDict({name: torch.nn.Linear(2, 2, bias=False) for name in names})
            for part, names in parts.items()
        }
    )
    found = options(network, load_recipe(config), "lr")
    assert [found[name] for name, _ in network.named_parameters()] == expected


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (V1 | {"lr_scheduler_config": {"name": "x"}}, "names a plugin"),
        (V1 | {"optim_config": {"name": "soap"}}, "optim_config.name is 'soap'"),
        (SWIFT | {"vit_lr": 1}, "vit_lr is for the modules"),
        (SWIFT | {"optimizer": "muonclip"}, "optimizer is 'muonclip'"),
        (MEGATRON | {"lr_decay_style": "WSD"}, "needs lr_wsd_decay_iters"),
        (TUNE | {"lr_scheduler": {"_component_": "my.steps"}}, "only torchtune's own cosine"),
        (GUI | {"optimizer": "Adafactor"}, "sets its own rate"),
        (GUI | {"optimizer": "Sophia"}, "neither kohya's nor torch's"),
        (GUI | {"down_lr_weight": "1,0"}, "each block of the U-Net"),
        (GUI | {"additional_parameters": '--a "b'}, "close the quote"),
    ],
)
def test_what_a_recipe_cannot_hold_is_refused(config, message):
    with pytest.raises(RecipeError, match=message):
        load_recipe(config, total_steps=9)
