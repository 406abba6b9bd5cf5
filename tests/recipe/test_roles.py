"""Each parameter gets the rule, the decay and the rate of its role, on real libraries' models."""

import pytest
import transformers
from recipe.timm_models import skeleton
from torch import nn

import stepwell

TEXT = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 11}


def planned(model, recipe):
    return stepwell.plan_run(model, stepwell.load_recipe(recipe)).groups


def option(model, recipe, key):
    optimizer = stepwell.build_optimizer(model, recipe)
    return {name: group[key] for group in optimizer.param_groups for name in group["param_names"]}


def layers(factor):
    return {"groups": [{"match": "*", "layer_decay": factor}]}


@pytest.mark.parametrize(
    "name",
    [
        "vit_tiny_patch16_224",
        "deit_tiny_distilled_patch16_224",
        "swin_tiny_patch4_window7_224",
        "swinv2_tiny_window8_256",
    ],
)
def test_layer_decay_is_timms(name):
    model, answers = skeleton(name)
    theirs = {name: 0.75**depth for name, (depth, _) in answers.items()}
    assert option(model, layers(0.75), "lr_scale") == pytest.approx(theirs)


def test_layer_decay_counts_each_of_clips_towers_by_itself():
    config = transformers.CLIPConfig(
        text_config={**TEXT, "num_hidden_layers": 2, "bos_token_id": 0, "eos_token_id": 1},
        vision_config={**TEXT, "num_hidden_layers": 4, "image_size": 8, "patch_size": 4},
    )
    levels = {
        "text_model.embeddings": 3,
        **{f"text_model.encoder.layers.{at}.": 2 - at for at in range(2)},
        "vision_model.embeddings": 5,
        "vision_model.pre_layrnorm": 5,
        **{f"vision_model.encoder.layers.{at}.": 4 - at for at in range(4)},
    }
    for name, scale in option(transformers.CLIPModel(config), layers(0.5), "lr_scale").items():
        depth = next((depth for part, depth in levels.items() if name.startswith(part)), 0)
        assert scale == 0.5**depth, name


@pytest.mark.parametrize(
    "name", ["vit_tiny_patch16_224", "swin_tiny_patch4_window7_224", "swinv2_tiny_window8_256"]
)
def test_a_models_own_marks_exempt_from_decay_as_in_timm(name):
    model, answers = skeleton(name)
    ours = option(model, {"optimizer": {"weight_decay": 1}}, "weight_decay")
    marks = tuple(f"{each}." for each in model.no_weight_decay())  # timm misses a marked module
    assert ours == {n: decays and not n.startswith(marks) for n, (_, decays) in answers.items()}


def test_a_mark_on_a_parameter_holds_unless_the_recipe_decays_everything():
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    model[0].weight._no_weight_decay = True
    assert list(option(model, {}, "weight_decay").values()) == [0, 0.01]
    assert set(option(model, {"no_decay": "nothing"}, "weight_decay").values()) == {0.01}


def left_to_adamw(model, rule):
    shapes = {name: param.shape for name, param in model.named_parameters()}
    rules = [
        each for group in planned(model, {"optimizer": {"name": rule}}) for each in group.rules
    ]
    names = [name for each in rules if each.rule == "MuonAdamW" for name in each.names]
    return {name for name in names if len(shapes[name]) > 1}


@pytest.mark.parametrize("rule", ["muon", "normuon"])
@pytest.mark.parametrize(
    ("name", "left"),
    [
        ("vit_tiny_patch16_224", {"cls_token", "pos_embed", "head.weight"}),
        ("resnet10t", {"fc.weight"}),
        ("convnext_atto", {"head.fc.weight"}),
        ("test_efficientnet", {"classifier.weight"}),
    ],
)
def test_muon_takes_convolutions_and_leaves_tokens_tables_and_heads(rule, name, left):
    assert left_to_adamw(skeleton(name)[0], rule) == left


def test_muon_leaves_swins_tables_of_relative_positions():
    model, _ = skeleton("swin_tiny_patch4_window7_224")
    tables = {name for name, _ in model.named_parameters() if name.endswith("bias_table")}
    assert left_to_adamw(model, "muon") == tables | {"head.fc.weight"}


def test_muon_takes_experts_and_leaves_a_language_models_ends():
    experts = {"moe_intermediate_size": 8, "num_experts": 4, "num_experts_per_tok": 2}
    config = transformers.Qwen3MoeConfig(**TEXT, **experts, num_hidden_layers=1)
    left = left_to_adamw(transformers.Qwen3MoeForCausalLM(config), "muon")
    assert left == {"model.embed_tokens.weight", "lm_head.weight"}
