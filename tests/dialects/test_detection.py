"""A dialect is chosen on evidence, and no setting is dropped in silence."""

import random

import pytest

from stepwell import RecipeError, load_recipe
from stepwell.dialects import Dialect, list_dialects
from stepwell.dialects.base import DIALECTS

CONFIGS = {
    "transformers": {"learning_rate": 1, "num_train_epochs": 1},
    "axolotl": {"learning_rate": 1, "base_model": "m", "micro_batch_size": 1},
    "llamafactory-v1": {"learning_rate": 1, "micro_batch_size": 1, "sample_backend": "hf"},
    "ms-swift": {"learning_rate": 1, "num_train_epochs": 1, "tuner_type": "lora"},
    "ms-swift-megatron": {"lr": 1, "min_lr": 0, "micro_batch_size": 1, "tuner_type": "lora"},
    "verl-megatron": {"lr": 1, "min_lr": 0},
    "verl-fsdp": {"lr": 1, "lr_warmup_steps": 2, "lr_scheduler_type": "cosine"},
    "kohya": {"learning_rate": 1, "optimizer_type": "AdamW", "network_dim": 8},
    "hparams": {"learning_rate": 1, "optimizer_type": "AdamW", "lr_scheduler": "cosine"},
    "torchtune": {"optimizer": {"_component_": "torch.optim.AdamW", "lr": 1}},
    "torchtitan": {"optimizer": {"lr": 1}, "training": {"max_norm": 1}},
    "deepspeed": {"optimizer": {"type": "Adam", "params": {"lr": 1}}},
    "specforge": {"training": {"learning_rate": 1, "strategy": "eagle3"}},
    "maxent-grpo": {"learning_rate": 1, "num_train_epochs": 1, "maxent_tau": 1},
}
SETTINGS = {
    **{"lr": 0.5, "base_lr": 0.5, "learning_rate": 0.5, "max_lr": 0.5, "vision_lr": 0.5},
    **{"optimizer_name": "lion", "opt": "lion", "scheduler_type": "step", "--lr-schedule": "x"},
    **{"warmup": 0.1, "warmup_iters": 5, "num_warmup_steps": 5, "wd": 0.3, "beta2": 0.5},
    **{"grad_norm_clip": 3, "gradient_clip_val": 3, "optimizer_kwargs": {"eps": 1}},
}


@pytest.fixture
def registry():
    before = dict(DIALECTS)
    yield DIALECTS
    DIALECTS.clear()
    DIALECTS.update(before)


@pytest.mark.parametrize("seed", range(3))
def test_the_order_of_the_dialects_decides_nothing(registry, seed):
    pairs = random.Random(seed).sample(sorted(registry.items()), len(registry))
    registry.clear()
    registry.update(pairs)
    found = {name: load_recipe(config, total_steps=50).dialect for name, config in CONFIGS.items()}
    assert found == {name: name for name in CONFIGS}


@pytest.mark.parametrize("place", ["beside", "below", "above"])
@pytest.mark.parametrize("name", CONFIGS)
def test_a_setting_under_another_key_is_never_silent(name, place):
    config = CONFIGS[name]
    plain = load_recipe(config, total_steps=50)
    for key, value in SETTINGS.items():
        changed = {
            "beside": {**config, key: value},
            "below": {**config, "extras": [{"deep": {key: value}}]},
            "above": {"run": config, key: value},
        }[place]
        try:
            recipe = load_recipe(changed, total_steps=50)
        except RecipeError:
            continue
        assert (recipe, recipe.notes) != (plain, plain.notes), key


def test_lr_in_a_transformers_config_is_refused_until_the_dialect_is_confirmed():
    config = {"lr": 2e-4, "max_steps": 100, "lr_scheduler_type": "cosine"}
    with pytest.raises(RecipeError, match="fit transformers, which would ignore lr"):
        load_recipe(config)
    recipe = load_recipe(config, dialect="transformers")
    assert recipe.notes == ("lr has no effect, as transformers does not read it",)


def test_a_note_says_whose_defaults_were_assumed():
    (note,) = load_recipe({"learning_rate": 1, "optim": "adamw_torch", "max_steps": 9}).notes
    assert note.startswith("the defaults of transformers were assumed for weight_decay, ")
    assert "lr_scheduler_type; no key proves the framework" in note
    assert "learning_rate" not in note
    (note,) = load_recipe(CONFIGS["axolotl"], total_steps=9).notes
    assert "defaults of axolotl" in note
    assert "no key proves" not in note


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (CONFIGS["deepspeed"] | {"pipe_parallel_size": 1}, "config of GPT-NeoX .*write the optim"),
        (CONFIGS["deepspeed"] | {"lr_decay_style": "cosine"}, "would ignore lr_decay_style"),
        (CONFIGS["transformers"] | {"with_tracking": True}, "config of open-instruct"),
        ({"run_name": "a", "optimizer": {"decay_norm_and_bias": True}}, "config of OLMo"),
        ({"optimizer": {"class_path": "torch.optim.AdamW"}}, "config of LitGPT"),
        ({"run": "a", "net": "b", "optimizer": {"lr": 1}}, "no recipe.*from a framework that"),
        ({"learning_rate": 1, "epochs": 3, "net": "b", "data": "c"}, "from a framework that"),
        ({"lr": 1, "min_lr": 0, "epochs": 3, "net": "b", "data": "c"}, "from a framework that"),
        ({"model": "a", "port": 1}, "no key sets an optimizer"),
        (CONFIGS["axolotl"] | {"sample_backend": "hf"}, r"fit axolotl \(base_model\) and llamaf"),
        ({"defaults": [{"optim@optim": "fsdp"}], "data": {}}, "compose the config first"),
        ({"defaults": ["base"], **CONFIGS["transformers"]}, "compose the config first"),
        ({"defaults": [{"optim": "a"}], "optim": CONFIGS["verl-fsdp"]}, "compose the config first"),
        ({"recipe": "a.yaml", "run": CONFIGS["maxent-grpo"]}, "takes settings from a.yaml"),
        ({"optimizer": {"lr": 1}, "clip": {}, "seed": 1}, "seed is not a known key"),
    ],
)
def test_what_is_not_read_is_refused_as_such(config, message):
    with pytest.raises(RecipeError, match=message):
        load_recipe(config, total_steps=9)


def test_hydra_defaults_for_other_sections_only_get_a_note():
    config = {"defaults": [{"data": "a"}, "_self_"], "optim": CONFIGS["verl-fsdp"]}
    assert "`defaults` were not read" in load_recipe(config, total_steps=9).notes[0]


def test_a_dialect_registers_itself_and_gets_every_check(registry):
    class Mine(Dialect):
        dialect = "mine"
        marks = ("my_cluster.name",)

        step_size: float = 0.5
        weight_decay: float = 0.25

        def translate(self, context):
            return {"optimizer": {"lr": self.step_size, "weight_decay": self.weight_decay}}

    config = {"my_cluster": {"name": "a"}, "step_size": "1e-2"}
    recipe = load_recipe(config, overrides=["weight_decay=0"])
    assert (recipe.dialect, recipe.lr_at(0), recipe.weight_decay_at(0)) == ("mine", 0.01, 0)
    assert "mine" in list_dialects()
    with pytest.raises(RecipeError, match="would ignore warmup_steps"):
        load_recipe(config | {"warmup_steps": 3})
    with pytest.raises(RecipeError, match="called 'axolotl' already"):

        class Other(Mine):
            dialect = "axolotl"


def test_a_defaults_key_that_lists_no_files_is_ignored():
    assert load_recipe({"defaults": True, "learning_rate": 0.5, "max_steps": 2}).lr_at(0) == 0.5
