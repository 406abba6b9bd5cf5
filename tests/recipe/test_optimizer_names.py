import copy
import sys
from importlib import import_module

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import TinyModel, assert_same_bits, python, train

import stepwell
from stepwell import RecipeError, load_recipe


def build(name, model=None, **options):
    recipe = load_recipe({"optimizer": {"name": name, "lr": 1e-2, **options}})
    return stepwell.build_optimizer(model or TinyModel(), recipe)


@pytest.mark.parametrize(
    ("name", "kind", "bits"),
    [
        ("ADAMW_torch_fused", stepwell.AdamW, 32),
        ("adamw_8bit", stepwell.AdamW, 8),
        ("torch.optim.Adam", stepwell.Adam, 32),
        ("stepwell.StableAdamW", stepwell.StableAdamW, 32),
        ("lion-8bit", stepwell.Lion, 8),
        ("apollo_adamw", stepwell.Apollo, 32),
    ],
)
def test_generic_names_and_torchs_build_ours(name, kind, bits):
    optimizer = build(name)
    assert (type(optimizer), optimizer.defaults["state_bits"]) == (kind, bits)


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("adamw_bnb_8bit", "bitsandbytes.optim.AdamW8bit"),
        ("BNB-AdamW8bit", "bitsandbytes.optim.AdamW8bit"),
        ("bnb-lion8bit", "bitsandbytes.optim.Lion8bit"),
        ("paged_adamw_8bit", "bitsandbytes.optim.PagedAdamW8bit"),
        ("paged_adamw_32bit", "bitsandbytes.optim.PagedAdamW32bit"),
        ("optimi-adamw", "optimi.AdamW"),
        ("optimi-stableadamw", "optimi.StableAdamW"),
        ("torch.optim.NAdam", "torch.optim.NAdam"),
    ],
)
def test_another_librarys_name_builds_that_very_class(name, path):
    module, _, last = path.rpartition(".")
    kind = getattr(import_module(module), last)
    optimizer, direct = build(name), kind(TinyModel().parameters(), lr=1e-2)
    assert type(optimizer) is kind
    for key in direct.defaults.keys() & {"betas", "beta1", "beta2", "eps", "weight_decay"}:
        assert optimizer.defaults[key] == direct.defaults[key]


def verl(impl, name, **extra):
    return {"lr": 1e-2, "optimizer_impl": impl, "optimizer": name, "lr_warmup_steps": 2} | {
        "override_optimizer_config": extra
    }


FOREIGN = {
    "bnb": {"optimizer": {"name": "adamw_bnb_8bit"}, "clip": {"norm": 0.5}},
    "bnb-copies": {"optimizer": {"name": "bnb-lion8bit", "master_bits": 32}},
    "ademamix": verl("bitsandbytes.optim", "AdEMAMix"),
    "optimi": {"hparams": {"optimizer_type": "optimi-stableadamw", "learning_rate": 1e-2}},
    "torchao": verl("torchao.optim", "_AdamW", bf16_stochastic_round=True),
    "torchao-8bit": {"learning_rate": 1e-2, "max_steps": 9, "optim": "adamw_torch_8bit"},
    "adafactor": {"learning_rate": 1e-2, "max_steps": 9, "optim": "adafactor"},
    "copies": {"optimizer": {"name": "torch.optim.NAdam", "master_bits": 32}},
}


@pytest.mark.parametrize("name", FOREIGN)
def test_other_optimizers_train_and_resume_bit_for_bit(name, tmp_path):
    def run(root, steps):
        model = TinyModel(torch.bfloat16, width=64)
        stepper = stepwell.Stepper(model, FOREIGN[name])
        checkpoints = stepwell.Checkpoints(root, {"model": model, "stepper": stepper})
        reports = train(stepper, steps - checkpoints.resume())
        checkpoints.save(steps)
        return model.state_dict(), reports

    with torch.compiler.set_stance("force_eager"):  # torchao compiles its step
        whole, reports = run(tmp_path / "a", 6)
        run(tmp_path / "b", 3)
        assert_same_bits(run(tmp_path / "b", 6)[0], whole)
    assert not torch.equal(whole["embed.weight"], TinyModel(torch.bfloat16, width=64).embed.weight)
    assert not any(report.skipped for report in reports)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_master_copies_follow_fp32_and_adopt_an_edit(dtype):
    narrow, wide = (torch.nn.Parameter(torch.ones(4, dtype=d)) for d in (dtype, torch.float32))
    copies = stepwell.MasterCopies(torch.optim.RMSprop([narrow], lr=1))
    plain = torch.optim.RMSprop([wide], lr=1e-5)
    copies.param_groups[0]["lr"] = 1e-5
    for _ in range(200):
        for param, optimizer in ((narrow, copies), (wide, plain)):
            param.grad = torch.full_like(param, 0.5)
            optimizer.step()
    assert_same_bits(copies.master(narrow), wide.detach())
    assert_same_bits(narrow.detach(), wide.detach().to(dtype))
    twin = copy.deepcopy(copies)
    assert_same_bits(twin.state_dict(), copies.state_dict())
    narrow.data[0] = 7
    copies.step()
    assert narrow.tolist() == pytest.approx([7, 1, 1, 1], abs=0.01)


def test_a_missing_package_is_an_error_at_build_time_with_both_ways_out(monkeypatch):
    monkeypatch.setitem(sys.modules, "optimi", None)
    recipe = load_recipe({"optimizer": {"name": "optimi-stableadamw"}})
    with pytest.raises(RecipeError, match=r"pip install torch-optimi.*\{name: stableadamw\}"):
        stepwell.build_optimizer(TinyModel(), recipe)


def test_loading_imports_nothing():
    printed = python("""
        import sys, stepwell
        stepwell.load_recipe({"optimizer": {"name": "wave.AdamW"}})
        print("wave" in sys.modules)
    """)
    assert printed == "False\n"


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("json.loads", {}, "not a subclass of torch.optim.Optimizer"),
        ("torch.nn.Linear", {}, "not a subclass"),
        ("torch.optim.nadam", {}, "did you mean 'NAdam'"),
        ("torch.optim.NAdam", {"epz": 1}, "optimizer.epz is no option.*'eps'"),
        ("torch.optim.NAdam", {"eps": -1}, "refuses the recipe's options"),
        ("torch.optim.NAdam", {"eps": "nan"}, "give finite numbers"),
        ("torch.optim.NAdam", {"master_bits": 24}, "master_bits"),
    ],
)
def test_a_bad_class_or_option_is_named(name, options, message):
    with pytest.raises(RecipeError, match=message):
        build(name, **options)


@pytest.mark.parametrize("name", stepwell.list_optimizers())
def test_each_optimizer_refuses_what_it_lacks_and_honours_zero_decay(name):
    with pytest.raises(RecipeError, match="did you mean 'weight_decay'"):
        build(name, weight_deacy=0)
    with pytest.raises(RecipeError, match="differentiable is not a known key"):
        build(name, args="differentiable=True")
    assert {group["weight_decay"] for group in build(name, weight_decay=0).param_groups} == {0}


@pytest.mark.parametrize(
    "args",
    [
        "weight_decay=1e-2 eps=1e-8 betas=(0.9,0.95)",
        "weight_decay=1e-2,eps=1e-8,betas=(0.9,0.95),",
        " weight_decay = 1e-2, betas=(0.9, 0.95)  eps=1e-8",
        ["weight_decay=.01", "eps=1e-8", "betas=[0.9, 0.95]"],
        {"weight_decay": "1e-2", "eps": 1e-8, "betas": ["0.9", 0.95]},
    ],
)
@pytest.mark.parametrize("name", ["stableadamw", "optimi-stableadamw"])
def test_every_form_of_arguments_gives_one_config(name, args):
    plain = {"name": name, "lr": 1, "weight_decay": 0.01, "eps": 1e-8, "betas": (0.9, 0.95)}
    block = {"learning_rate": 1, "optimizer_type": name, "optimizer_args": args}
    expected = load_recipe({"optimizer": plain}).optimizer
    assert load_recipe({"optimizer": {"name": name, "lr": 1, "args": args}}).optimizer == expected
    assert load_recipe({"hparams": block}).optimizer == expected


SCALARS = st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9) | st.text("ab ,=()")


@given(
    st.dictionaries(st.sampled_from("xyz"), SCALARS | st.tuples(SCALARS, SCALARS)),
    st.sampled_from([" ", ",", ", "]),
)
def test_any_literals_come_back(values, gap):
    args = gap.join(f"{name}={value!r}" for name, value in values.items())
    assert load_recipe({"optimizer": {"name": "a.B", "args": args}}).optimizer.model_extra == values


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("eps=open('made', 'w')", "no literal"),
        ("eps=1e-8*2", "no literal"),
        ("eps=" + "(" * 999, "no literal"),
        ("eps", "write name=value"),
        ("eps=1 eps=2", "gives eps twice"),
        ("lr=1", "both as a key and in args"),
        ([3], "name=value strings"),
    ],
    ids=range(7),
)
def test_arguments_are_never_evaluated(args, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(RecipeError, match=message):
        build("adamw", args=args)
    assert not list(tmp_path.iterdir())
