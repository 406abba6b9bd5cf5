"""Muon, NorMuon and Apollo on stacks, convolutions and fused weights."""

import inspect

import pytest
import pytorch_optimizer
import torch
import transformers
from support import assert_same_bits, parameters, run, set_gradients, snapshot, wide_copies
from torch import nn
from torch.testing import assert_close

import stepwell
from stepwell.optim import muon

PARTS = {
    "stack": ((3, 12, 7), {"matrices": "all"}, lambda t: t.unbind()),
    "stack of stacks": ((2, 2, 5, 9), {"matrices": "stack"}, lambda t: t.flatten(0, 1).unbind()),
    "Conv2d": ((8, 3, 2, 2), {"matrices": "all"}, lambda t: [t.flatten(1)]),
    "Conv1d": ((16, 2, 3), {"matrices": "flatten"}, lambda t: [t.flatten(1)]),
    "fused": ((22, 6), {"split": [16, 3, 3]}, lambda t: t.split([16, 3, 3])),
    "fused stack": (
        (2, 11, 4),
        {"matrices": "all", "split": (8, 3)},
        lambda t: [part for matrix in t for part in matrix.split([8, 3])],
    ),
}


def follows_on_each_part(case, ours, theirs, steps, tolerance=1e-9):
    shape, options, parts_of = PARTS[case]
    params = parameters(torch.float64, [shape] * 2)
    parts = wide_copies([part for param in params for part in parts_of(param)])
    ours, theirs = ours(params, **options), theirs(parts)
    for step in range(steps):
        set_gradients(step, params, scale=30.0 if step % 11 == 7 else 1.0)
        grads = [grad for param in params for grad in parts_of(param.grad)]
        for part, grad in zip(parts, grads, strict=True):
            part.grad = grad.clone()
        ours.step()
        theirs.step()
    actual = [part for param in params for part in parts_of(param)]
    assert_close(actual, parts, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("case", PARTS)
@pytest.mark.parametrize("adjust", [None, "match_rms_adamw"])
def test_muon_equals_torchs_on_each_matrix(backend, case, adjust, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)  # torch's cast
    monkeypatch.setattr(muon, "_ELEMENTS_AT_ONCE", 200)
    shared = {"lr": 0.02, "adjust_lr_fn": adjust}
    follows_on_each_part(
        case,
        lambda params, **options: stepwell.Muon(params, backend=backend, **shared, **options),
        lambda parts: torch.optim.Muon(parts, **shared),
        steps=10,
    )


@pytest.mark.parametrize("case", PARTS)
@pytest.mark.parametrize(
    ("adjust", "scale"), [(None, "preserve_norm"), ("match_rms_adamw", "match_rms")]
)
def test_normuon_follows_pytorch_optimizers_on_each_matrix(case, adjust, scale, monkeypatch):
    """That package iterates in bf16 by default, and is given fp64 here."""
    names = vars(inspect.getmodule(pytorch_optimizer.NorMuon))
    iterate = names[name := "zero_power_via_newton_schulz_5"]
    monkeypatch.setitem(names, name, lambda g, **rest: iterate(g, dtype=g.dtype, **rest))
    shared = {"weight_decay": 0.1, "beta2": 0.9}
    follows_on_each_part(
        case,
        lambda params, **options: stepwell.NorMuon(
            params, adjust_lr_fn=adjust, backend="reference", **shared, **options
        ),
        lambda parts: pytorch_optimizer.NorMuon(
            [{"params": parts, "use_muon": True}], update_scale=scale, foreach=False, **shared
        ),
        steps=50,
    )


@pytest.mark.parametrize("case", list(PARTS)[:4])
@pytest.mark.parametrize(
    "keys",
    [{}, {"proj": "svd", "proj_type": "reverse_std"}, {"scale_type": "tensor", "rank": 1}],
    ids=str,
)
def test_apollo_treats_each_matrix_as_it_would_alone(case, keys):
    shared = {"lr": 0.01, "rank": 3, "update_proj_gap": 4, "backend": "reference", **keys}
    follows_on_each_part(
        case,
        lambda params, **options: stepwell.Apollo(params, **shared, **options),
        lambda parts: stepwell.Apollo(parts, **shared),
        steps=10,
    )


@pytest.mark.parametrize("count", [2, 7])
def test_a_list_of_coefficients_gives_one_iteration_each(count):
    listed = [[3 - index / 4, -3.5 + index / 2, 1.4 - index / 5] for index in range(count)]
    (param,) = params = parameters(torch.float64, [(6, 9)])
    start = param.detach().clone()
    run(stepwell.Muon(params, 1, 0, ns_coefficients=listed, backend="reference"), [0])
    left, values, right = torch.linalg.svd(param.grad / param.grad.norm(), full_matrices=False)
    for a, b, c in listed:
        values = a * values + b * values**3 + c * values**5
    assert_close(start - param, left * values @ right)
    recipe = stepwell.load_recipe({"optimizer": {"name": "muon", "ns_coefficients": listed}})
    assert recipe.optimizer.ns_coefficients == tuple(map(tuple, listed))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split": [4, 4]}, "adds up to 8 rows, but a matrix in its group has 9"),
        ({"split": [9, 0]}, r"split\[1\]=0"),
        ({"ns_coefficients": [(1, 2, 3)] * 2, "ns_steps": 3}, "lists 2 iterations"),
        ({"ns_coefficients": []}, "lists 0 iterations"),
        ({"matrices": "stacks"}, "did you mean 'stack'"),
    ],
    ids=str,
)
def test_options_that_do_not_fit_are_refused_at_construction(options, message):
    with pytest.raises(stepwell.OptimizerError, match=message):
        stepwell.Muon(parameters(shapes=[(9, 4), (9,)]), **options)


def test_a_processor_that_is_fast_at_bf16_iterates_in_it(monkeypatch):
    moves = []
    for fast in (False, True):
        monkeypatch.setattr(muon, "has_fast_bf16", lambda device, fast=fast: fast)
        params = [nn.Parameter(torch.zeros(shape)) for shape in [(128, 130), (9, 130)]]
        run(stepwell.Muon(params, backend="reference"), [0])
        moves.append(params)
    (large, small), (rough, still_exact) = moves
    assert 1e-4 < (rough - large).norm() / large.norm() < 0.05
    assert torch.equal(small, still_exact)


def experts_and_convolutions():
    sizes = {"hidden_size": 8, "intermediate_size": 12, "vocab_size": 24, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "num_local_experts": 3}
    language = transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes, **heads))
    return nn.ModuleDict(
        {"lm": language, "audio": nn.Conv1d(2, 24, 3), "image": nn.Conv2d(2, 4, 3)}
    )


def rules_in_plan(model, recipe):
    groups = stepwell.plan_run(model, stepwell.load_recipe(recipe)).groups
    return {n: (each.rule, each.lr) for g in groups for each in g.rules for n in each.names}


@pytest.mark.parametrize(
    ("section", "groups"),
    [
        ({"name": "muon"}, []),
        ({"name": "normuon"}, []),
        (
            {"name": "muon", "matrices": "2d"},
            [{"match": ["*experts*", "audio*", "image*"], "matrices": "all"}],
        ),
    ],
    ids=str,
)
def test_a_recipe_stacks_experts_and_flattens_a_conv1d(section, groups):
    model, label = experts_and_convolutions(), {"muon": "Muon", "normuon": "NorMuon"}
    recipe = {"optimizer": {**section, "lr": 1}, "groups": groups}
    rules, name = rules_in_plan(model, recipe), label[section["name"]]
    assert rules["audio.weight"] == (name, 2)  # the root of 24 rows over 6 columns
    assert rules["lm.model.layers.0.mlp.experts.gate_up_proj"] == (name, 3**0.5)
    assert rules["lm.lm_head.weight"][0] == "MuonAdamW"
    recipe["optimizer"]["backend"] = "reference"
    state = run(stepwell.build_optimizer(model, stepwell.load_recipe(recipe)), [0]).state
    assert all("momentum_buffer" in state[p] for p in model.parameters() if p.dim() > 2)


def test_a_run_whose_experts_had_adamw_goes_on_so():
    def build(matrices):
        return stepwell.Muon(parameters(shapes=[(6, 5), (2, 3, 4)]), matrices=matrices)

    first, second = run(build("2d"), range(2)), build("all")
    for param, trained in zip(
        *(each.param_groups[0]["params"] for each in (second, first)), strict=True
    ):
        param.data.copy_(trained)
    with pytest.warns(stepwell.StepwellWarning, match="matrices stays 2d"):
        second.load_state_dict(first.state_dict())
    assert_same_bits(snapshot(run(second, [2])), snapshot(run(first, [2])))
