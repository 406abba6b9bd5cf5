import sys
import types

import pytest
import torch
import transformers
from support import TinyModel, llama, train
from torch import nn

import stepwell


def settings(model, *groups, keys=("lr", "weight_decay")):
    recipe = stepwell.load_recipe({"optimizer": {"lr": 1, "weight_decay": 0.1}, "groups": groups})
    pairs = [
        (name, tuple(group[key] for key in keys))
        for group in stepwell.build_optimizer(model, recipe).param_groups
        for name in group["param_names"]
    ]
    assert len(dict(pairs)) == len(pairs)
    return dict(pairs)


def test_by_default_only_matrices_decay_tied_appear_once_and_frozen_not_at_all():
    model = TinyModel()
    model.block[2].bias.requires_grad_(False)
    assert settings(model) == {
        "embed.weight": (1, 0.1),
        "block.0.weight": (1, 0.1),
        "block.0.bias": (1, 0),
        "block.2.weight": (1, 0),
    }


def test_the_first_match_wins_under_canonical_and_tied_names():
    model = TinyModel()
    model.block = torch.compile(model.block, backend="eager")
    assert settings(
        torch.compile(model, backend="eager"),
        {"match": ["head.*", "block.2.bias"], "weight_decay": 0.7},
        {"match": "block.*", "lr_scale": 0.5},
    ) == {
        "embed.weight": (1, 0.7),
        "block.2.bias": (1, 0.7),
        "block.0.weight": (0.5, 0.1),
        "block.0.bias": (0.5, 0),
        "block.2.weight": (0.5, 0),
    }


def test_a_group_sets_any_optimizer_option():
    found = settings(TinyModel(), {"match": "embed*", "betas": ["0.5", 0.6]}, keys=["betas"])
    assert (found["embed.weight"], found["block.0.bias"]) == (((0.5, 0.6),), ((0.9, 0.999),))


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ([{"match": "*attn*"}], r"groups.0.match: '\*attn\*' matches no parameter.*embed.weight"),
        ([{"match": ["embed*", "bias"]}], r"try '\*bias\*'"),
        ([{"match": "*"}, {"match": "embed*"}], "groups.1.match.*first match wins"),
        ([{"match": "block.2.*"}], "only frozen"),
    ],
)
def test_a_pattern_that_selects_nothing_is_an_error(groups, message):
    model = TinyModel()
    model.block[2].requires_grad_(False)
    with pytest.raises(stepwell.RecipeError, match=message):
        settings(model, *groups)


def test_the_optimizer_is_the_recipes_with_its_clip():
    recipe = stepwell.load_recipe({"optimizer": {"name": "adam"}, "clip": {"norm": 2}})
    optimizer = stepwell.build_optimizer(TinyModel(), recipe)
    assert (type(optimizer), optimizer.param_groups[0]["max_grad_norm"]) == (stepwell.Adam, 2)
    with pytest.raises(stepwell.RecipeError, match="no trainable parameters"):
        stepwell.build_optimizer(TinyModel().requires_grad_(False), recipe)


@pytest.mark.parametrize("name", stepwell.list_optimizers())
def test_a_recipes_defaults_are_the_optimizers(name):
    config = stepwell.load_recipe({"optimizer": {"name": name, "lr": 1.0}}).optimizer
    direct = config.builds(TinyModel().parameters(), lr=1.0).defaults
    built = config.builds(TinyModel().parameters(), **config.options()).defaults
    assert built == direct | config.builds._RECIPE_DEFAULTS | {"lr": 1.0}


def test_muon_leaves_embeddings_and_heads_to_adamw_unless_told():
    config = transformers.LlamaConfig(
        vocab_size=24,
        hidden_size=8,
        intermediate_size=24,
        num_hidden_layers=1,
        num_attention_heads=1,
    )
    unnamed = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4), nn.Linear(4, 9))

    def adamws(model, *groups):
        recipe = stepwell.load_recipe({"optimizer": {"name": "muon"}, "groups": groups})
        built = stepwell.build_optimizer(model, recipe).param_groups
        return {name for group in built if not group["use_muon"] for name in group["param_names"]}

    llama = transformers.LlamaForCausalLM(config)
    assert adamws(llama) == {"model.embed_tokens.weight", "lm_head.weight"}
    assert adamws(llama, {"match": "lm_head*", "use_muon": True}) == {"model.embed_tokens.weight"}
    assert adamws(unnamed) == {"0.weight", "2.weight"}


def test_muons_adamw_rate_follows_the_schedule_and_lr_scale():
    model = nn.Linear(1, 1)
    recipe = {
        "optimizer": {"name": "muon", "lr": 0.5, "adamw_lr": 0.01},
        "schedule": {"warmup_steps": 4},
        "groups": [{"match": "bias", "lr_scale": 3}],
    }
    stepper, moves = stepwell.Stepper(model, recipe), []
    for _ in range(3):
        before = model.bias.item()
        stepper.backward(model.bias.sum())
        stepper.step()
        moves.append(before - model.bias.item())
    assert moves == pytest.approx([0, 0.0075, 0.015], abs=1e-6)

    given = stepwell.Muon(model.parameters(), adamw_lr=0.01, weight_decay=0)
    stepper, before = (
        stepwell.Stepper(model, {"optimizer": {"lr": 0.5}}, optimizer=given),
        model.bias.item(),
    )
    stepper.backward(model.bias.sum())
    stepper.step()
    assert before - model.bias.item() == pytest.approx(0.01, abs=1e-6)


def test_layer_wise_decay_slows_each_layer_below_the_top():
    model = llama()
    rates = settings(model, {"match": "*", "layer_decay": 0.5, "lr_scale": 8}, keys=["lr"])
    levels = {"embed_tokens": 1, "layers.0": 2, "layers.1": 4, "model.norm": 8, "lm_head": 8}
    assert rates == {name: tuple(v for k, v in levels.items() if k in name) for name in rates}


def test_a_group_selects_by_kind_or_regular_expression_and_may_be_optional():
    groups = (
        {"match": "*attn*", "optional": True, "lr_scale": 9},
        {"match": "block*", "kind": "linear", "lr_scale": 2},
        {"match": r"re:block\.\d\.bias", "lr_scale": 3},
    )
    assert settings(TinyModel(), *groups, keys=["lr"]) == {
        "block.0.weight": (2,),
        "block.0.bias": (3,),
        "block.2.bias": (3,),
        "block.2.weight": (1,),
        "embed.weight": (1,),
    }
    with pytest.raises(stepwell.RecipeError, match="no regular expression"):
        settings(TinyModel(), {"match": "re:("})


@pytest.mark.parametrize("bits", [(32, 32), (16, 32), (8, 24), (4, 16)])
@pytest.mark.parametrize("name", stepwell.list_optimizers())
def test_planned_bytes_are_those_allocated(name, bits):
    options = {"sgd": {"momentum": 0.9}, "apollo": {"rank": 64, "proj": "svd"}}.get(name, {})
    options |= {"state_bits": bits[0], "master_bits": bits[1], "backend": "reference"}
    recipe = stepwell.load_recipe({"optimizer": {"name": name, "lr": 0.1, **options}})
    with torch.device("meta"):
        memory = stepwell.plan_run(TinyModel(torch.bfloat16, width=99), recipe).memory
    stepper = stepwell.Stepper(model := TinyModel(torch.bfloat16, width=99), recipe)
    train(stepper, 1)
    states = stepper.optimizer.state.values()
    assert memory.state == sum(tensor.nbytes for state in states for tensor in state.values())
    assert memory.weights == memory.gradients == sum(p.nbytes for p in model.parameters())


def test_zeros_placeholders_are_routed_by_their_true_shapes_and_never_stepped_flat():
    model = TinyModel()
    expected = settings(model)
    for param in model.parameters():
        param.ds_shape, param.data = param.shape, torch.empty(0)
    assert settings(model) == expected
    muon = stepwell.load_recipe({"optimizer": {"name": "muon"}})
    with pytest.raises(stepwell.OptimizerError, match="have been flattened"):
        stepwell.build_optimizer(model, muon).step()
    with pytest.raises(stepwell.RecipeError, match="muon would update no matrix"):
        stepwell.build_optimizer(nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9)), muon)


def test_a_clip_that_is_not_reached_leaves_muons_update_alone():
    def stepped(clip):
        torch.manual_seed(0)
        model = nn.Linear(128, 128, bias=False)
        stepper = stepwell.Stepper(model, {"optimizer": {"name": "muon"}, "clip": {"norm": clip}})
        stepper.backward((model.weight * torch.randn(128, 128)).sum() * 1e-3)
        assert stepper.step().grad_norm < 1
        return model.weight

    assert torch.equal(stepped(1), stepped(0))


class Plain(stepwell.SGD):
    def __init__(self, params, lr):
        super().__init__(params, lr)


@pytest.mark.parametrize(("clip", "moved"), [({"norm": 1}, [0.6, 0.8]), ({"value": 1}, [1.0, 1.0])])
def test_a_subclass_of_ours_that_is_named_by_its_path_is_clipped(monkeypatch, clip, moved):
    monkeypatch.setitem(sys.modules, "mine", types.SimpleNamespace(Plain=Plain))
    model = nn.ParameterList([torch.zeros(2)])
    recipe = stepwell.load_recipe({"optimizer": {"name": "mine.Plain", "lr": 1}, "clip": clip})
    optimizer = stepwell.build_optimizer(model, recipe)
    model[0].grad = torch.tensor([-3.0, -4.0])
    optimizer.step()
    assert model[0].tolist() == pytest.approx(moved, rel=1e-5)
