import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from stepwell import RecipeError, load_recipe

AUTO = {
    "optimizer": {"type": "AdamW", "params": {"lr": "auto", "weight_decay": "auto"}},
    "scheduler": {
        "type": "WarmupDecayLR",
        "params": dict.fromkeys(
            ["warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"], "auto"
        ),
    },
    "gradient_clipping": "auto",
    "train_batch_size": "auto",
}
BARE = {"zero_optimization": {"stage": 3}, "gradient_clipping": "auto"}
HOST = {
    "learning_rate": "2e-4",
    "weight_decay": 0.1,
    "warmup_ratio": 0.1,
    "max_steps": 50,
    "max_grad_norm": 0.3,
    "lr_scheduler_type": "cosine",
}


@pytest.mark.parametrize("kind", ["WarmupLR", "WarmupDecayLR", "WarmupCosineLR"])
@given(
    total=st.integers(1, 30),
    warmup=st.integers(1, 33),
    ramp=st.sampled_from(["log", "linear"]),
    low=st.floats(0, 0.5),
)
def test_any_schedule_matches_deepspeeds_scheduler(kind, total, warmup, ramp, low):
    from deepspeed.runtime import lr_schedules

    params = {"warmup_num_steps": warmup, "warmup_type": ramp}
    params |= {} if kind == "WarmupLR" else {"total_num_steps": total}
    if kind == "WarmupCosineLR":
        params |= {"warmup_min_ratio": low, "cos_min_ratio": low / 2}
    else:
        params |= {"warmup_min_lr": low, "warmup_max_lr": 0.75}
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    scheduler, theirs = vars(lr_schedules)[kind](optimizer, **params), []
    for _ in range(total + 5):
        theirs.append(optimizer.param_groups[0]["lr"])
        scheduler.step()
    adam = {"type": "Adam", "params": {"lr": 1}}
    recipe = load_recipe({"optimizer": adam, "scheduler": {"type": kind, "params": params}})
    assert list(map(recipe.lr_at, range(total + 5))) == pytest.approx(theirs, abs=1e-12)


def test_auto_is_named_or_filled_from_a_host_or_overrides(tmp_path):
    with pytest.raises(RecipeError, match=r'params.lr, .*total_num_steps, gradient_clip.* "auto"'):
        load_recipe(AUTO)
    recipe = load_recipe(AUTO, host=HOST)
    assert [recipe.lr_at(k) for k in (1, 6, 51)] == [0, 2e-4, 0]
    assert (recipe.weight_decay_at(0), recipe.clip.norm, recipe.no_decay) == (0.1, 0.3, "nothing")

    (tmp_path / "ds.json").write_text(json.dumps(AUTO))
    (tmp_path / "host.json").write_text(json.dumps({**HOST, "deepspeed": "ds.json"}))
    assert load_recipe(tmp_path / "host.json") == recipe == load_recipe({**HOST, "deepspeed": AUTO})
    for keys in (
        ["optimizer.lr", "optimizer.weight_decay", "schedule.warmup_steps", "clip.norm"],
        ["learning_rate", "weight_decay", "warmup_steps", "max_grad_norm"],
        ["optimizer.params.lr", "optimizer.params.weight_decay",
         "scheduler.params.warmup_num_steps", "gradient_clipping"],
    ):  # fmt: skip
        sets = [f"{key}={value}" for key, value in zip(keys, [2e-4, 0.1, 5, 0.3], strict=True)]
        assert load_recipe(AUTO, total_steps=50, overrides=sets) == recipe


def test_without_its_blocks_the_hosts_optimizer_and_schedule_apply():
    with pytest.raises(RecipeError, match=r'gradient_clipping is "auto".*no optimizer block'):
        load_recipe(BARE)
    assert load_recipe(BARE, host=HOST) == load_recipe(HOST)
    assert load_recipe(BARE, overrides=["clip.norm=2", "optimizer.lr=3"]).lr_at(0) == 3


def test_a_conflict_with_the_host_is_an_error():
    with pytest.raises(RecipeError, match=r"gradient_clipping is 1.*max_grad_norm gives 0.3"):
        load_recipe({**AUTO, "gradient_clipping": 1}, host=HOST)
    with pytest.raises(RecipeError, match="host= goes with a DeepSpeed config"):
        load_recipe(HOST, host=HOST)


@pytest.mark.parametrize(
    ("kind", "params", "expected"),
    [
        ("Adam", {}, ("adamw", 0)),
        ("Adam", {"adam_w_mode": False}, ("adam", 0)),
        ("adamw", {"torch_adam": True}, ("adamw", 0.01)),
        ("Lion", {"weight_decay": "1e-1"}, ("lion", 0.1)),
    ],
)
def test_the_optimizer_block(kind, params, expected):
    config = load_recipe({"optimizer": {"type": kind, "params": params}}).optimizer
    assert (config.name, config.weight_decay) == expected


def test_the_loss_scale():
    def scale(**fp16):
        config = load_recipe({"optimizer": {"type": "Adam"}, "fp16": {"enabled": True, **fp16}})
        return config.loss_scale.initial, config.loss_scale.growth_interval

    assert (scale(initial_scale_power=3), scale(loss_scale=128)) == ((8, 1000), (128, None))
