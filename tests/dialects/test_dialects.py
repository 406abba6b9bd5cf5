import argparse
import dataclasses
import json

import pytest
import torch
import transformers
import yaml
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf
from support import llama

import stepwell
from stepwell import RecipeError, StepwellWarning, load_recipe

FSDP = {"_target_": "verl.workers.config.FSDPOptimizerConfig", "lr": "1e-6", "clip_grad": 1.0}
PPO = {
    "actor_rollout_ref": {
        "actor": {"optim": FSDP, "grad_clip": 1.0, "ppo_epochs": 1},
        "rollout": {"max_steps": 3},
    },
    "critic": {"optim": {**FSDP, "lr": "1e-5", "lr_warmup_steps_ratio": 0.1}},
    "trainer": {"total_training_steps": None},
}


def options(model, recipe, key):
    groups = stepwell.build_optimizer(model, recipe).param_groups
    return {name: group[key] for group in groups for name in group["param_names"]}


def noted(recipe, *words):
    return all(any(word in note for note in recipe.notes) for word in words)


@pytest.mark.parametrize(
    ("dialect", "config", "decay", "clip", "exempt"),
    [
        ("verl-fsdp", {"lr": 1, "clip_grad": 2}, 0.01, 2, "nothing"),
        ("verl-megatron", {"lr": 1, "lr_decay_style": "cosine"}, 0.01, 1, "vectors_and_biases"),
        ("verl-veomni", {"lr": 1, "lr_min": 0}, 0.01, 1, "nothing"),
        ("verl-torchtitan", {"lr": 1, "decay_type": "sqrt"}, 0.01, 1, "nothing"),
        ("torchtitan", {"optimizer": {"lr": 1}, "training": {"steps": 9}}, 0.1, 1, "nothing"),
        ("specforge", {"lr": 1, "total_steps": 9}, 0, 0.5, "nothing"),
        ("specforge", {"training": {"learning_rate": 1, "strategy": "eagle3"}}, 0, 0.5, "nothing"),
        ("maxent-grpo", {"learning_rate": 1, "maxent_tau": 1}, 0, 1, "biases_and_norms"),
        ("transformers", {"learning_rate": 1, "seed": 3}, 0, 1, "biases_and_norms"),
        ("transformers", {"learning_rate": 1, "stage": "sft"}, 0, 1, "biases_and_norms"),
        ("axolotl", {"learning_rate": 1, "optimizer": "adamw_8bit"}, 0, 1, "biases_and_norms"),
        ("deepspeed", {"optimizer": {"type": "Adam", "params": {"lr": 1}}}, 0, 1, "nothing"),
        (
            "hparams",
            {"hparams": {"learning_rate": 1, "optimizer_type": "AdamW"}},
            0.01,
            1,
            "nothing",
        ),
        ("stepwell", {"optimizer": {"lr": 1}}, 0.01, None, "vectors"),
    ],
)
@pytest.mark.parametrize("nested", [False, True])
def test_a_dialect_is_detected_and_brings_its_defaults(
    dialect, config, decay, clip, exempt, nested
):
    source = {"job": {"name": "x"}, "deep": {"down": config}} if nested else config
    recipe = load_recipe(source, total_steps=300)
    assert (recipe.dialect, recipe.optimizer.name, recipe.optimizer.lr) == (dialect, "adamw", 1)
    assert (recipe.weight_decay_at(0), recipe.clip.norm, recipe.no_decay) == (decay, clip, exempt)
    assert load_recipe(source, dialect=dialect.upper(), total_steps=300) == recipe


def test_several_blocks_are_listed_and_a_section_picks_one():
    with pytest.raises(RecipeError, match=r"actor_rollout_ref.actor.optim \(.*, critic.optim \("):
        load_recipe(PPO)
    for section in ("actor_rollout_ref.actor.optim", "actor_rollout_ref"):
        recipe = load_recipe(PPO, section=section)
        assert (recipe.lr_at(7), recipe.schedule.total_steps, recipe.notes) == (1e-6, None, ())
    with pytest.raises(RecipeError, match=r"critic.optim: .*step count; set total_training_steps"):
        load_recipe(PPO, section="critic")
    counted = {**PPO, "trainer": {"total_training_steps": "50"}}
    recipe = load_recipe(counted, section="critic", overrides=["critic.optim.lr=0.5"])
    assert (recipe.schedule.total_steps, recipe.lr_at(5)) == (50, 0.5)


def test_every_form_of_input_gives_one_recipe(tmp_path):
    @dataclasses.dataclass
    class McoreOptimizerConfig:
        lr: float = 1e-4
        betas: tuple = (0.9, 0.95)
        total_training_steps: int = 20

    plain = dataclasses.asdict(McoreOptimizerConfig())
    expected = load_recipe(plain, dialect="verl-megatron")
    block = {**plain, "_target_": "verl.McoreOptimizerConfig", "lr": "${base.rate}"}
    whole = {"base": {"rate": 1e-4, "out": "${oc.env:UNSET_HERE}", "data": "???"}, "optim": block}
    (tmp_path / "c.yaml").write_text(yaml.safe_dump(json.loads(json.dumps(whole))), "utf-16")
    node = OmegaConf.create(whole)
    for source in (McoreOptimizerConfig(), node, node.optim, tmp_path / "c.yaml"):
        assert load_recipe(source) == expected
    assert load_recipe(argparse.Namespace(**plain), dialect="verl-megatron") == expected


def test_training_arguments_give_the_trainers_own_optimizer_and_curve(tmp_path):
    arguments = transformers.TrainingArguments(
        tmp_path,
        learning_rate=3e-4,
        weight_decay=0.1,
        adam_beta2=0.98,
        max_steps=30,
        warmup_steps=0.11,
        lr_scheduler_type="cosine",
        max_grad_norm=0,
    )
    model = llama()
    model.extra = torch.nn.ModuleDict({"norm1": torch.nn.RMSNorm(8), "ln": torch.nn.LayerNorm(8)})
    recipe, trainer = load_recipe(arguments), transformers.Trainer(model, arguments)
    trainer.create_optimizer_and_scheduler(30)
    names = {param: name for name, param in model.named_parameters()}
    for key in ("weight_decay", "betas", "eps"):
        theirs = {names[p]: g[key] for g in trainer.optimizer.param_groups for p in g["params"]}
        assert options(model, recipe, key) == theirs
    factor = trainer.lr_scheduler.lr_lambdas[0]
    assert list(map(recipe.lr_at, range(30))) == pytest.approx(
        [3e-4 * factor(k) for k in range(30)]
    )
    assert (recipe.clip.norm, recipe.notes) == (0, ())


SHAPES = st.sampled_from(["linear", "cosine", "1-sqrt"])
CYCLES = {"num_cycles": st.sampled_from([0.25, 0.5, 1, 3])}
FLOOR = {"min_lr_rate": st.floats(0, 1)}
KWARGS = {
    "linear": ({}, {}),
    "constant": ({}, {}),
    "constant_with_warmup": ({}, {}),
    "cosine": ({}, CYCLES),
    "cosine_with_restarts": ({}, CYCLES),
    "polynomial": ({}, {"power": st.floats(0.5, 3), "lr_end": st.floats(0, 0.9)}),
    "inverse_sqrt": ({}, {"timescale": st.integers(1, 50)}),
    "cosine_with_min_lr": (FLOOR, CYCLES),
    "cosine_warmup_with_min_lr": (FLOOR, {**CYCLES, "warmup_lr_rate": st.floats(0, 1)}),
    "warmup_stable_decay": (
        {"num_decay_steps": st.integers(0, 40)},
        {**CYCLES, "warmup_type": SHAPES, "decay_type": SHAPES, "min_lr_ratio": st.floats(0, 1)}
        | {"num_stable_steps": st.integers(0, 20)},
    ),
}


@pytest.mark.filterwarnings("ignore:Both num_training_steps")
@pytest.mark.parametrize("kind", KWARGS)
@given(total=st.integers(1, 30), warmup=st.integers(0, 33), data=st.data())
def test_any_schedule_of_transformers_matches_its_scheduler(kind, total, warmup, data):
    extra = data.draw(st.fixed_dictionaries(KWARGS[kind][0], optional=KWARGS[kind][1]))
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    (factor,) = transformers.get_scheduler(kind, optimizer, warmup, total, extra).lr_lambdas
    config = {"lr_scheduler_type": kind, "warmup_steps": warmup, "lr_scheduler_kwargs": extra}
    recipe = load_recipe({"learning_rate": 1, "max_steps": total, **config})
    assert list(map(recipe.lr_at, range(total))) == pytest.approx(
        list(map(factor, range(total))), abs=1e-12
    )


@pytest.mark.parametrize(
    ("style", "extra", "eighths"),
    [
        ("Inverse_Square_Root", {"lr_decay_steps": 4, "min_lr": 1},
         [0, 8, 32**0.5, 8 / 3**0.5, 4, 1]),
        ("wsd", {"lr_wsd_decay_style": "constant", "lr_wsd_decay_steps": 2, "lr_decay_steps": 3},
         [0, 8, 8, 8, 0, 0]),
        ("WSD", {"lr_wsd_decay_style": "minus_sqrt", "lr_wsd_decay_steps": 4, "lr_decay_steps": 5},
         [0, 8, 4, 8 - 32**0.5, 8 - 48**0.5, 0]),
    ],
)  # fmt: skip
def test_megatron_takes_verls_documented_spellings(style, extra, eighths):
    config = {"lr": 8, "total_training_steps": 6, "lr_warmup_steps": 1, "lr_decay_style": style}
    assert list(map(load_recipe(config | extra).lr_at, range(6))) == pytest.approx(eighths)


def test_verls_options_reach_the_optimizer():
    extra = {"adam_beta2": 0.9, "adam_eps": "1e-6", "weight_decay": 0.5, "overlap": True}
    recipe = load_recipe(
        {"lr": 1, "betas": [0.8, 0.99], "lr_decay_style": "constant"}
        | {"override_optimizer_config": extra, "use_checkpoint_opt_param_scheduler": True}
    )
    assert (recipe.optimizer.betas, recipe.optimizer.eps) == ((0.8, 0.9), 1e-6)
    assert (recipe.weight_decay_at(0), recipe.schedule.keep_saved) == (0.01, True)
    assert noted(recipe, "config.weight_decay has no effect", "config.overlap has no effect")
    lion = {**FSDP, "optimizer": "Lion", "optimizer_impl": "stepwell", "betas": [0.5, 0.6]}
    assert load_recipe(lion).optimizer.betas == (0.9, 0.99)
    assert noted(load_recipe(lion), "betas has no effect")
    fused = load_recipe({**FSDP, "override_optimizer_config": {"fused": True, "eps": 1e-5}})
    assert (fused.optimizer.eps, noted(fused, "fused has no effect")) == (1e-5, True)


def test_deprecated_aliases_win_and_warn():
    with pytest.warns(StepwellWarning, match="grad_clip is deprecated"):
        assert load_recipe({**FSDP, "grad_clip": 3}).clip.norm == 3
    with pytest.warns(StepwellWarning, match="warmup_style is deprecated"):
        assert load_recipe({**FSDP, "warmup_style": "cosine"}, total_steps=2).lr_at(2) == 0


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({**FSDP, "min_lr_ratio": 0.1, "num_cycles": 2}, ["min_lr_ratio", "num_cycles"]),
        ({**FSDP, "lr_warmup_steps": 2, "lr_warmup_steps_ratio": 0.5}, ["lr_warmup_steps_ratio"]),
        ({**FSDP, "offload_policy": 1}, ["offload_policy has no effect"]),
        ({**FSDP, "lr_warmup_steps": 20}, ["outlasts the run"]),
        ({"lr": 1, "lr_min": 0, "lr_warmup_steps": 3}, ["lr_warmup_steps has no effect"]),
        ({"lr": 1, "min_lr": 0, "weight_decay_incr_style": "cosine"}, ["weight_decay_incr_style"]),
        ({"lr": 1, "decay_type": "sqrt", "clip_grad": 2}, ["10000", "clip_grad applies"]),
        ({"lr_scheduler_type": "constant", "warmup_ratio": 0.1}, ["constant_with_warmup"]),
        ({"learning_rate": 1, "optim": "sgd", "adam_beta1": 0.5}, ["adam_beta1 has no effect"]),
        ({"learning_rate": 1, "deepspeed": "absent.json"}, ["absent.json was not found"]),
        ({"maxent_tau": 1, "lr_scheduler_type": "polynomial"}, ["plain cosine"]),
    ],
)
def test_a_key_without_effect_is_noted(config, words):
    assert noted(load_recipe(config, total_steps=10), *words)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({**FSDP, "weight_decy": 0}, "weight_decy is not a known key; did you mean 'weight_decay'"),
        ({**FSDP, "eps": 1}, "put it in override_optimizer_config"),
        ({**FSDP, "lr": "-1e-3"}, "lr is '-1e-3', but should be greater"),
        ({**FSDP, "lr_scheduler_type": "linear"}, "lr_scheduler_type is 'linear'.*'cosine'"),
        ({"lr": 1, "lr_decay_style": "WSD"}, "needs lr_wsd_decay_steps"),
        ({"lr": 1, "min_lr": 2}, "min_lr is 2.0, above the peak"),
        ({"lr": 1, "min_lr": 0, "lr_warmup_steps": 10}, "must end before the decay"),
        ({"lerning_rate": 1}, "lerning_rate is not a known key; did you mean 'learning_rate'"),
        ({"learning_rate": 1, "warmup_step": 5}, "did you mean 'warmup_steps'"),
        ({"learning_rate": 1, "Weight_Decay": 5}, "did you mean 'weight_decay'"),
        ({"learning_rate": float("nan")}, "learning_rate is nan"),
        ({"lr_scheduler_type": "cosin"}, "did you mean 'cosine'"),
        ({"lr_scheduler_type": "greedy"}, "follows a metric"),
        ({"lr_scheduler_type": "linear", "lr_scheduler_kwargs": '{"power": 2}'}, "no option of"),
        ({"lr_scheduler_type": "cosine_with_min_lr"}, "one of min_lr and min_lr_rate"),
        ({"learning_rate": 1, "optim": "adamw_torh"}, "optim has .*did you mean 'adamw_torch'"),
        ({"learning_rate": 1, "optim_args": "epz=1"}, "optimizer.epz is not a known key"),
        ({"learning_rate": 1, "use_galore": True}, "use_galore asks for"),
        ({"maxent_tau": 1, "optim": "sophia"}, "unknown name 'sophia'"),
        ({"optimizer": {"lr": 1, "beta_1": 0}, "training": {}}, "optimizer.beta_1 is not a known"),
        ({"optimizer": {"type": "Adam"}, "scheduler": {"type": "OneCycle"}}, "scheduler.type is"),
    ],
)
def test_a_mistake_is_named_in_the_dialects_own_keys(config, message):
    with pytest.raises(RecipeError, match=message):
        load_recipe(config, total_steps=10)


def test_unrelated_keys_are_ignored():
    others = {"max_samples": 9, "adam_beta3": 0.5, "eval_steps": 1, "vit_learning_rate": 2}
    assert load_recipe({"learning_rate": 1, "max_steps": 5, **others}).lr_at(0) == 1


def test_overrides_take_native_keys_and_the_dialects():
    config = {"learning_rate": 1, "warmup_ratio": 0.5, "lr_scheduler_type": "cosine"}
    sets = ["schedule.total_steps=10", "adam_beta1=0.5", "optimizer.lr=2", "optimizer.state_bits=8"]
    recipe = load_recipe(config, overrides=[*sets, "lr_scheduler_kwargs.num_cycles=1"])
    assert [recipe.lr_at(k) for k in (5, 10)] == [2, 2]
    assert (recipe.optimizer.betas[0], recipe.optimizer.state_bits) == (0.5, 8)
    with pytest.raises(RecipeError, match=r"no key of transformers.*'learning_rate'"):
        load_recipe(config, overrides=["learningrate=1"])
    inner = {"hparams": {"learning_rate": 1, "optimizer_type": "adam"}}
    assert load_recipe(inner, overrides=["hparams.learning_rate=3"]).lr_at(0) == 3


@pytest.mark.parametrize(
    ("extra", "total", "warmup"),
    [
        ({}, 1000, 30),
        ({}, 9000, 100),
        ({}, 40, 2),
        ({"warmup_ratio": 0.07}, 100, 7),
        ({"warmup_steps": 0.1}, 95, 10),
    ],
)
def test_axolotls_warm_up(extra, total, warmup):
    recipe = load_recipe({"base_model": "m", "learning_rate": 1, **extra}, total_steps=total)
    assert (recipe.schedule.name, recipe.schedule.warmup_steps) == ("cosine", warmup)


def test_axolotls_floor_and_groups():
    config = {"base_model": "m", "learning_rate": 1, "weight_decay": 0.1, "warmup_steps": 0}
    config |= {"cosine_min_lr_ratio": 0.5, "cosine_constant_lr_ratio": 0.4, "embedding_lr": 0.25}
    config |= {"lr_groups": [{"name": "o", "modules": ["o_proj"], "lr": 3}]}
    recipe = load_recipe(config, total_steps=10)
    assert [recipe.lr_at(k) for k in (0, 2, 4, 9)] == pytest.approx([1, 0.75, 0.5, 0.5])
    rates, decays = (options(llama(), recipe, key) for key in ("lr", "weight_decay"))
    assert (rates["lm_head.weight"], decays["lm_head.weight"]) == (0.25, 0)
    assert [rates[f"model.layers.1.self_attn.{x}_proj.weight"] for x in "oq"] == [3, 1]


@pytest.mark.parametrize(
    ("config", "rank", "projected"),
    [
        ({"use_apollo": True}, 16, ("_proj",)),
        ({"use_apollo": True, "apollo_target": "q_proj, up_proj"}, 16, ("q_proj", "up_proj")),
        ({"optim": "apollo_adamw", "optim_target_modules": "all-linear"}, 128, ("_proj", "head")),
        ({"optim": "apollo_adamw", "optim_target_modules": [".*.mlp.*"], "optim_args": "rank=4"},
         4, ("mlp",)),
        ({"total_steps": 9, "optimizer_type": "apollo"}, 1, ("",)),
    ],
)  # fmt: skip
def test_apollo_projects_what_its_framework_would(config, rank, projected):
    ranks = options(llama(), load_recipe({"learning_rate": 1, **config}, total_steps=9), "rank")
    assert ranks == {name: rank * any(part in name for part in projected) for name in ranks}


def test_specforges_fork(tmp_path):
    (tmp_path / "apollo.json").write_text('{"rank": 8, "scale": "32"}')
    (tmp_path / "c.yaml").write_text(
        "lr: 1e-4\nuse_fp32_params: false\noptimizer_type: APOLLO\noptimizer_config: apollo.json"
    )
    config = load_recipe(tmp_path / "c.yaml").optimizer
    assert (config.rank, config.scale, config.scale_type) == (8, 32, "tensor")
    assert (config.eps, config.master_bits) == (1e-6, 16)
    with pytest.raises(RecipeError, match="num_epochs gives no step count"):
        load_recipe({"training": {"num_epochs": 2}})


@pytest.mark.parametrize(
    "given",
    [
        {},
        {"factor": 0.5, "patience": 1, "cooldown": 2, "min_lr": 0.02},
        {"mode": "max", "patience": 0, "threshold": 0.3, "threshold_mode": "abs", "eps": 0},
    ],
)
def test_reduce_lr_on_plateau_cuts_the_rate_as_in_transformers(given):
    config = {"learning_rate": 1, "warmup_ratio": 0.1, "lr_scheduler_kwargs": given}
    recipe = load_recipe(config | {"lr_scheduler_type": "reduce_lr_on_plateau"})
    assert any("warm-up has no effect" in note for note in recipe.notes)
    first, second = (torch.optim.SGD([torch.zeros(1)], lr=1) for _ in range(2))
    ours = stepwell.Scheduler(first, recipe)
    theirs = transformers.get_scheduler("reduce_lr_on_plateau", second, 3, 30, given)
    for metric in torch.rand(60).tolist():
        ours.observe(metric)
        theirs.step(metric)
        assert ours.get_last_lr() == pytest.approx(theirs.get_last_lr(), rel=1e-9, abs=0)
    assert ours.get_last_lr()[0] < 1
