"""Parameters that are unfrozen, replaced or added after the Stepper was built."""

import copy

import pytest
import torch
from support import assert_same_bits
from torch import nn

import stepwell
from stepwell import CheckpointError, Checkpoints, Stepper, TrainingError

RECIPE = {
    "optimizer": {"lr": 1e-2, "weight_decay": 0.1, "master_bits": 16},
    "groups": [{"match": "0.*", "lr_scale": 0.1, "optional": True}],
    "clip": {"norm": 1.0},
}


def network(dtype=torch.float32):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.Linear(8, 2))
    model[0].requires_grad_(False)
    return model.to(dtype)


def train(stepper, step):
    rows = torch.randn(4, 8, generator=torch.Generator().manual_seed(step))
    stepper.backward(stepper.model(rows.to(stepper.model[2].weight)).float().square().mean())
    return stepper.step()


def unfreeze(stepper):
    stepper.model[0].requires_grad_(True)


def unfreeze_into_a_group_of_ones_own(stepper):
    unfreeze(stepper)
    named = list(stepper.model[0].named_parameters(prefix="0"))
    stepper.optimizer.add_param_group({"params": named, "lr_scale": 0.3, "betas": (0.5, 0.6)})


def freeze(stepper):
    stepper.model[2].requires_grad_(False)


def replace(stepper):
    torch.manual_seed(1)
    stepper.model[3] = nn.Linear(8, 2).to(stepper.model[2].weight)


def add(stepper):
    torch.manual_seed(1)
    stepper.model.append(nn.Linear(2, 2).to(stepper.model[2].weight))


def remove(stepper):
    del stepper.model[3]


def options_by_name(optimizer):
    groups = optimizer.param_groups
    return {n: (g["lr_scale"], g["weight_decay"]) for g in groups for n in g["param_names"]}


@pytest.mark.parametrize("name", ["adamw", "muon", "torch.optim.AdamW"])
@pytest.mark.parametrize("change", [unfreeze, replace, add, remove])
def test_the_recipes_groups_follow_the_model(change, name):
    recipe = stepwell.load_recipe({**RECIPE, "optimizer": {"name": name, "weight_decay": 0.1}})
    stepper = Stepper(model := network(), recipe)
    train(stepper, 0)
    change(stepper)
    before = copy.deepcopy(model.state_dict())
    train(stepper, 1)
    for key, param in model.named_parameters():
        assert param.equal(before[key]) != param.requires_grad, key
        assert param.grad is None
    built = stepwell.build_optimizer(model, recipe)
    assert options_by_name(stepper.optimizer) == options_by_name(built)
    assert set(stepper.optimizer.state) == {p for p in model.parameters() if p.requires_grad}


def test_a_language_models_grown_vocabulary_is_trained():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=8, num_hidden_layers=1, **sizes))
    stepper = Stepper(model, {})
    for size in (8, 12):
        model.resize_token_embeddings(size, mean_resizing=False)
        before, tokens = copy.deepcopy(model.state_dict()), torch.arange(size)[None]
        stepper.backward(model(input_ids=tokens, labels=tokens).loss)
        stepper.step()
        assert not any(param.equal(before[name]) for name, param in model.named_parameters())


@pytest.mark.parametrize("way_out", ["add", "freeze", "another optimizer"])
def test_an_optimizer_of_ones_own_must_be_given_what_is_unfrozen(way_out):
    model = network()
    stepper = Stepper(
        model, {}, optimizer=torch.optim.SGD(model[2].parameters()), batches_per_epoch=4
    )
    train(stepper, 0)
    unfreeze(stepper)
    before = model[0].weight.clone()
    with pytest.raises(TrainingError, match=r"^0.bias, 0.weight became trainable.*add_param_group"):
        train(stepper, 1)
    if way_out == "add":
        stepper.optimizer.add_param_group({"params": model[0].parameters()})
    elif way_out == "freeze":
        model[0].requires_grad_(False)
    else:
        model.other = torch.optim.SGD(model[0].parameters())
    assert stepper.step().step == 2
    assert stepper.epoch == 0.5
    assert torch.equal(model[0].weight, before) == (way_out != "add")


def job(root, until, change, dtype, *, at_start=False):
    stepper = Stepper(model := network(dtype), RECIPE)
    if at_start and any(root.glob("checkpoint-[3-9]")):
        change(stepper)
    with Checkpoints(root, {"model": model, "stepper": stepper}) as checkpoints:
        for step in range(checkpoints.resume(), until):
            if step == 2:
                change(stepper)
            train(stepper, step)
        checkpoints.save(until)
    return model.state_dict(), stepper.state_dict()


@pytest.mark.parametrize("stop", [2, 4])
@pytest.mark.parametrize(
    "change", [unfreeze, unfreeze_into_a_group_of_ones_own, freeze, replace, add, remove]
)
def test_the_same_script_resumes_exactly(tmp_path, change, stop):
    options = {"dtype": torch.bfloat16, "at_start": change in (add, remove)}
    job(tmp_path / "broken", stop, change, **options)
    assert_same_bits(*(job(tmp_path / run, 6, change, **options) for run in ("broken", "whole")))


def test_going_back_to_before_an_unfreezing_undoes_it():
    stepper = Stepper(model := network(), RECIPE)
    train(stepper, 0)
    saved, results = copy.deepcopy((model.state_dict(), stepper.state_dict())), []
    for _ in range(2):
        model.load_state_dict(saved[0])
        stepper.load_state_dict(saved[1])
        train(stepper, 1)
        unfreeze(stepper)
        train(stepper, 2)
        results.append(copy.deepcopy((model.state_dict(), stepper.state_dict())))
    assert_same_bits(*results)


def test_a_run_that_trained_other_parameters_from_its_start_is_still_refused():
    saved = Stepper(network().requires_grad_(), RECIPE).state_dict()
    with pytest.raises(CheckpointError, match=r"trained 0.bias, 0.weight as well"):
        Stepper(network(), RECIPE).load_state_dict(saved)
