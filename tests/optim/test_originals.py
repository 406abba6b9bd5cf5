"""At 32 bits each rule follows its original package over 50 updates."""

import copy
import inspect

import apollo_torch
import came_pytorch
import optimi
import prodigyopt
import pytest
import schedulefree
import torch
from support import assert_same_bits, parameters, run, set_gradients, snapshot, wide_copies
from torch.testing import assert_close
from transformers.optimization import Adafactor

import stepwell

SHAPES = [(37, 19), (37, 19), (12, 40), (9, 9), (5,), (), (2, 3, 4, 5), (1, 6)]
MATRICES = SHAPES[:4]
ORIGINALS = {
    "SGD": torch.optim.SGD,
    "Muon": torch.optim.Muon,
    "Lion": optimi.Lion,
    "StableAdamW": optimi.StableAdamW,
    "CAME": came_pytorch.CAME,
    "Apollo": apollo_torch.APOLLOAdamW,
    "Adafactor": Adafactor,
    "Prodigy": prodigyopt.Prodigy,
    "ScheduleFreeAdamW": schedulefree.AdamWScheduleFree,
}


def follow(name, backend, options, *, dtype=torch.float64, shapes=SHAPES, groups=lambda ps: ps):
    """Returns how far each weight moved, under our optimizer and under the original."""
    params = parameters(dtype, shapes)
    copies, start = wide_copies(params), wide_copies(params)
    ours = vars(stepwell)[name](groups(params), backend=backend, **options)
    if name in ("Lion", "StableAdamW"):  # optimi picks Triton wherever it is installed
        options = {**options, "triton": False}
    theirs = ORIGINALS[name](groups(copies), **options)
    if name == "ScheduleFreeAdamW":
        theirs.train()
    for step in range(50):
        # The bursts set off update clipping and the limit on a norm's growth.
        set_gradients(step, params, copies, scale=30.0 if step % 11 == 7 else 1.0)
        ours.step()
        theirs.step()
    ends = [ours.master(param) for param in params], copies
    return [[(b - a).detach() for a, b in zip(start, end, strict=True)] for end in ends]


CASES = [
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "weight_decay": 0.1}),
    ("SGD", {"momentum": 0.9, "dampening": 0.3, "maximize": True}),
    ("SGD", {"momentum": 0.99, "nesterov": True, "weight_decay": 0.1}),
    ("Lion", {}),
    ("Lion", {"betas": (0.8, 0.95), "weight_decay": 0.1}),
    ("Lion", {"weight_decay": 1e-4, "decouple_lr": True, "max_lr": 0.02}),
    ("StableAdamW", {}),
    ("StableAdamW", {"betas": (0.8, 0.999), "eps": 0.5, "weight_decay": 0.1}),
    ("StableAdamW", {"weight_decay": 1e-4, "decouple_lr": True}),
    ("CAME", {}),
    ("CAME", {"weight_decay": 0.1, "clip_threshold": 0.5, "eps": (1e-2, 1e-3)}),
    ("Apollo", {"weight_decay": 0.1, "eps": 0.1}),
    ("Apollo", {"correct_bias": False}),
    ("Adafactor", {"lr": None}),
    ("Adafactor", {"lr": None, "warmup_init": True, "beta1": 0.9, "weight_decay": 0.1}),
    ("Adafactor", {"relative_step": False, "scale_parameter": False, "clip_threshold": 0.5}),
    ("Adafactor", {"relative_step": False, "eps": (1e-2, 1.0), "decay_rate": -0.5}),
    ("ScheduleFreeAdamW", {}),
    ("ScheduleFreeAdamW", {"warmup_steps": 9, "weight_decay": 0.1, "r": 1, "weight_lr_power": 1}),
]


@pytest.mark.parametrize(("name", "options"), CASES, ids=str)
def test_in_double_precision(backend, name, options):
    def groups(params):
        return [{"params": params}] if name != "Apollo" else without_rank(params)

    moves = follow(name, backend, {"lr": 0.01, **options}, groups=groups)
    assert_close(*moves, rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize(
    "options", [{}, {"t_alpha": 20, "t_beta3": 30, "alpha": 8, "eps": 0.1}], ids=str
)
def test_ademamix(backend, options, monkeypatch):
    """The reference compounds its warm-ups over a group's parameters, so each gets a group."""
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # bitsandbytes looks for kernels as it loads
    from bitsandbytes.optim.ademamix import _ReferenceAdEMAMix

    monkeypatch.setitem(ORIGINALS, "AdEMAMix", _ReferenceAdEMAMix)
    moves = follow("AdEMAMix", backend, options, groups=lambda ps: [{"params": [p]} for p in ps])
    assert_close(*moves, rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_adafactor_in_single_precision(backend, dtype):
    assert_close(*follow("Adafactor", backend, {}, dtype=dtype), rtol=1e-5, atol=1e-5)


def test_a_run_switches_from_transformers_adafactor_and_a_schedule_scales_its_rate():
    theirs = run(Adafactor(parameters(torch.float64, SHAPES)), range(5))
    params = wide_copies(theirs.param_groups[0]["params"])
    ours = stepwell.Adafactor(params)
    ours.load_state_dict(copy.deepcopy(theirs.state_dict()))
    assert_close(*(run(each, range(5, 9)).param_groups[0]["params"] for each in (ours, theirs)))
    start, ours.param_groups[0]["lr"] = wide_copies(params)[0], 0.25
    moves = [run(each, [9]).param_groups[0]["params"][0] - start for each in (ours, theirs)]
    assert_close(moves[0], moves[1] / 4)


@pytest.mark.parametrize("name", ["Adafactor", "AdEMAMix"])
def test_a_recipe_names_ours_by_its_short_name_or_its_path(name):
    recipe = stepwell.load_recipe({"optimizer": {"name": name.lower(), "lr": 0.01}})
    assert type(stepwell.build_optimizer(torch.nn.Linear(4, 4), recipe)) is vars(stepwell)[name]
    assert stepwell.load_recipe({"optimizer": {"name": f"stepwell.{name}", "lr": 0.01}}) == recipe


def without_rank(params):
    """As in the original, a group without a rank is AdamW's, beside one that has a rank."""
    return [{"params": params}, {"params": parameters(shapes=[(2, 2)]), "rank": 1}]


@pytest.mark.parametrize("name", ["SGD", "Lion", "StableAdamW", "CAME", "ScheduleFreeAdamW"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_in_single_precision(backend, name, dtype):
    assert_close(*follow(name, backend, {"lr": 0.01}, dtype=dtype), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("keys", "options"),
    [
        ({}, {}),
        ({"rank": 1, "scale_type": "tensor", "scale": 128}, {"weight_decay": 0.1}),
        ({"rank": 64, "scale": 4}, {"scale_front": True, "eps": 0.01}),
        ({"scale": 4}, {"disable_nl": True, "correct_bias": False}),
        ({"proj_type": "reverse_std", "scale_type": "tensor"}, {}),
        ({"proj_type": "left", "scale_type": "tensor"}, {}),
        ({"proj_type": "right", "scale_type": "tensor"}, {}),
    ],
    ids=str,
)
def test_apollo_with_svd(backend, keys, options):
    usual = {"rank": 4, "proj": "svd", "scale_type": "channel", "scale": 1, "proj_type": "std"}

    def groups(params):
        return [
            {"params": params[:4], **usual, "update_proj_gap": 8, **keys},
            {"params": params[4:]},
        ]

    moves = follow("Apollo", backend, {"lr": 0.01, **options}, dtype=torch.float32, groups=groups)
    assert_close(*moves, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("keys", [{"rank": 16}, {"rank": 1, "scale_type": "tensor"}], ids=str)
def test_apollo_with_random_projections_moves_as_the_original_does(keys):
    usual = {"proj": "random", "scale_type": "channel", "scale": 1, "proj_type": "std"}

    def groups(params):
        return [{"params": params, **usual, "update_proj_gap": 5, **keys}]

    (ours,), (theirs,) = follow("Apollo", "auto", {}, shapes=[(400, 200)], groups=groups)
    assert torch.cosine_similarity(ours.flatten(), theirs.flatten(), dim=0) > 0.93
    assert ours.norm() / theirs.norm() == pytest.approx(1, abs=0.1)


def test_apollo_projects_matrices_by_default_and_keeps_no_random_matrix():
    matrix, vector = params = parameters(shapes=[(600, 300), (600,)])
    state = run(stepwell.Apollo(params), [0]).state
    shapes = {name: list(tensor.shape) for name, tensor in state[matrix].items()}
    assert shapes == {
        "step": [],
        "exp_avg": [256, 600],
        "exp_avg_sq": [256, 600],
        "update_norm": [],
    }
    assert state[vector]["exp_avg"].shape == (600,)


def test_apollo_wakes_up_after_a_zero_gradient():
    """As LoRA's first matrix gets on the first step."""
    (param,) = parameters(shapes=[(20, 10)])
    optimizer, start = stepwell.Apollo([param], rank=4), param.detach().clone()
    param.grad = torch.zeros_like(param)
    optimizer.step()
    run(optimizer, [0])
    assert (param - start).abs().mean() > 1e-4


@pytest.mark.parametrize(
    "options",
    [{}, {"nesterov": False, "momentum": 0.8}, {"adjust_lr_fn": "match_rms_adamw"}],
    ids=str,
)
def test_muon(backend, options, monkeypatch):
    """torch iterates in bf16. With that cast taken out, the two agree to rounding error."""
    options = {"lr": 0.01, **options}
    for ours, theirs in zip(*follow("Muon", backend, options, shapes=MATRICES), strict=True):
        assert (ours - theirs).norm() < 0.03 * theirs.norm()
    monkeypatch.setattr(torch.Tensor, "bfloat16", lambda tensor: tensor.clone())
    assert_close(*follow("Muon", backend, options, shapes=MATRICES), rtol=1e-9, atol=1e-11)


def test_muon_runs_adamw_on_the_rest_and_one_scheduler_drives_both(backend):
    params = parameters(torch.float64, SHAPES[3:7])
    copies = wide_copies(params)
    groups = [{"params": params[:1], "use_muon": False}, {"params": params[1:], "matrices": "2d"}]
    adamw = {"lr": 3e-3, "betas": (0.8, 0.9), "eps": 1e-3}
    ours = stepwell.Muon(groups, backend=backend, **{f"adamw_{k}": v for k, v in adamw.items()})
    theirs = torch.optim.AdamW(copies, weight_decay=0.1, **adamw)
    schedulers = [torch.optim.lr_scheduler.LinearLR(o, 0.1, 1, 8) for o in (ours, theirs)]
    for step in range(12):
        set_gradients(step, params, copies)
        for each in (ours, theirs, *schedulers):
            each.step()
    assert_close(params, copies, rtol=1e-12, atol=1e-12)


def test_a_muon_step_under_the_limit_is_the_same_with_clipping_on_and_off():
    results = [
        snapshot(run(stepwell.Muon(parameters(shapes=[(128, 128)]), max_grad_norm=limit), [0]))
        for limit in (None, 1000)
    ]
    assert_same_bits(*results)


@pytest.mark.parametrize("name", ORIGINALS)
def test_arguments_and_defaults_are_the_originals(name):
    ours = inspect.signature(vars(stepwell)[name]).parameters
    theirs = dict(inspect.signature(ORIGINALS[name]).parameters)
    theirs.pop("gradient_release", None)  # one of our keywords for all
    positional = [name for name, each in theirs.items() if each.kind is not each.KEYWORD_ONLY]
    assert list(ours)[: len(positional)] == positional
    for key in theirs.keys() - ({"lr"} if name == "CAME" else set()):  # its None is refused
        assert ours[key].default == theirs[key].default, key


def test_optimis_group_keys_are_understood():
    optimizer = stepwell.Lion([{"params": parameters(), "beta2": 0.5}], lr=1)
    assert optimizer.param_groups[0]["betas"] == (0.9, 0.5)


@pytest.mark.parametrize(
    ("name", "options"),
    [("SGD", {"momentum": 0.9, "dampening": 0.5}), ("CAME", {}), ("Muon", {"ns_steps": 0})],
    ids=str,
)
def test_a_run_switches_from_the_original(name, options):
    theirs = run(ORIGINALS[name](parameters(shapes=MATRICES), lr=0.01, **options), range(5))
    ours = vars(stepwell)[name](wide_copies(theirs.param_groups[0]["params"]), lr=1)
    ours.load_state_dict(copy.deepcopy(theirs.state_dict()))
    ends = [run(each, range(5, 10)).param_groups[0]["params"] for each in (ours, theirs)]
    assert_close(*ends, rtol=0, atol=3e-4 if name == "Muon" else 1e-6)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("SGD", {"nesterov": True}, "needs a momentum"),
        ("Lion", {"decouple_lr": True, "max_lr": 0}, "max_lr=0"),
        ("CAME", {"betas": (0.9, 0.99)}, "not 3 numbers"),
        ("Apollo", {"proj": "svdd"}, "did you mean 'svd'"),
        ("Apollo", {"rank": 2.5}, "rank=2.5"),
        ("Apollo", {"update_proj_gap": 0}, "update_proj_gap=0"),
        ("Adafactor", {}, "relative_step=False, or leave lr out"),
        ("Adafactor", {"relative_step": False, "warmup_init": True}, "set relative_step=True"),
        ("AdEMAMix", {"betas": (0, 0.9, 0.9), "t_beta3": 5}, "first above 0"),
        ("Prodigy", {"slice_p": 11}, "leave slice_p out"),
        ("Prodigy", {"decouple": False, "cautious_decay": True}, "decouple=True"),
        ("ScheduleFreeAdamW", {"betas": (0, 0.9)}, r"betas\[0\]"),
        ("Muon", {"adjust_lr_fn": "rms"}, "adjust_lr_fn='rms'"),
        ("Muon", {"adamw_betas": (0.9, 1)}, r"adamw_betas\[1\]"),
    ],
    ids=str,
)
def test_bad_options_are_named(name, options, message):
    with pytest.raises(stepwell.OptimizerError, match=message):
        vars(stepwell)[name](parameters(), lr=0.1, **options)


@pytest.mark.parametrize("name", [*ORIGINALS, "Adam", "AdamW"])
def test_a_misspelt_argument_gets_a_suggestion(name):
    with pytest.raises(TypeError, match="did you mean 'state_bits'"):
        vars(stepwell)[name](parameters(), lr=0.1, statebits=8)


def test_a_parameter_that_changes_rule_starts_its_count_afresh():
    (param,) = parameters(shapes=[(9, 9)])
    optimizer = run(stepwell.Muon([param], weight_decay=0, adamw_lr=0.25), range(30))
    optimizer.param_groups[0]["use_muon"] = False
    before = param.detach().clone()
    run(optimizer, [30])
    assert_close(before - param, 0.25 * param.grad.sign())
