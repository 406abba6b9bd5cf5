"""Whatever is in a recipe, it trains or is one of our errors, within seconds and a memory cap."""

import json
import random
import resource
import subprocess
import sys
import time
import traceback
import warnings
from pathlib import Path

import pytest
import torch
import yaml
from torch import nn

import stepwell

NUMBERS = [0, 1, 2, -1, 0.5, 1e-300, 1e15, 1e300, 2**53, 10**400, "1e999", "nan", "-0.0", "٣"]
OTHERS = [None, True, "", "auto", "\0", "é" * 999, [], {}, [[]], [1, 2, 3], {"a": {"b": 1}}, "${a}"]
PATTERNS = ["*", "[", "re:(", "re:a{99999999999999999999}", "re:" + "(" * 2000 + ")" * 2000]
FOREIGN = [
    {"learning_rate": 1e-4, "max_steps": 9, "lr_scheduler_type": "cosine", "warmup_ratio": 0.1},
    {"learning_rate": 1e-4, "max_steps": 9, "optim": "lion_32bit", "optim_args": "a=1"},
    {"optimizer": {"type": "AdamW", "params": {"lr": 1e-3}}, "zero_optimization": {"stage": 1}},
    {"optim": {"lr": 1e-3, "lr_warmup_steps_ratio": 0.1, "total_training_steps": 9}},
    {"optimizer": {"lr": 1e-3}, "training": {"steps": 9, "max_norm": 1.0, "warmup_steps": 2}},
    {"optimizer": {"_component_": "torch.optim.AdamW", "lr": 1e-3}, "clip_grad_norm": 1.0},
    {"network_module": "networks.lora", "optimizer_type": "AdamW", "max_train_steps": 9},
]
MARKS = [*"[]{}:,\"'&*!|>%@`#=.\n\t\0\\", "!!bool ", "!!set ", "!!binary ", "<<: ", "---\n", "? "]


def native(rng):
    name = rng.choice([*stepwell.list_optimizers(), "rmsprop"])
    shape = rng.choice(["constant", "cosine", "linear", "wsd", "inverse_sqrt", "polynomial"])
    schedule = {"name": shape, "total_steps": 9, "warmup_steps": 2}
    schedule |= {"decay_steps": 2} if shape == "wsd" else {}
    recipe = stepwell.load_recipe(
        {"optimizer": {"name": name, "lr": 0.01}, "schedule": schedule}
    ).to_dict()
    recipe["optimizer"] |= {"backend": "reference"} if name != "rmsprop" else {}
    return recipe | {"groups": [{"match": rng.choice(PATTERNS + ["*"] * 20), "layer_decay": 0.5}]}


def mutated(rng, data):
    data = json.loads(json.dumps(data))
    for _ in range(rng.choice([1, 1, 2])):
        holder = data
        key = rng.choice(list(holder) if rng.random() < 0.5 else list(holder)[:2])
        while holder[key] and isinstance(holder[key], dict | list) and rng.random() < 0.95:
            holder = holder[key]
            key = rng.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
        holder[key] = json.loads(json.dumps(rng.choice(NUMBERS * 2 + OTHERS)))
    return data


def as_toml(data, prefix=""):
    for key, value in data.items():
        if isinstance(value, dict):
            yield from as_toml(value, f"{prefix}{key}.")
        elif value is not None and key != "groups":
            yield f"{prefix}{key} = {json.dumps(value)}\n"


def source(rng):
    data = mutated(rng, native(rng) if rng.random() < 0.7 else rng.choice(FOREIGN))
    if (suffix := rng.choice([None, None, "yaml", "json", "toml"])) is None:
        return data
    text = {"yaml": yaml.dump, "json": json.dumps, "toml": lambda d: "".join(as_toml(d))}[suffix](
        data
    )
    for _ in range(rng.randrange(3)):
        at = rng.randrange(len(text) + 1)
        text = text[:at] + rng.choice(MARKS) * rng.choice([1, 1, 50_000]) + text[at:]
    (path := Path(f"recipe.{suffix}")).write_text(text)
    return path


def attempt(recipe):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    stepper = stepwell.Stepper(model, recipe)
    for _ in range(2):
        stepper.backward(model(torch.ones(4)).sum())
        stepper.step()


def fuzz(seeds):
    attempt({"optimizer": {"backend": "reference"}})
    used = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_DATA, (used + 2**30, resource.RLIM_INFINITY))
    warnings.simplefilter("ignore")
    for seed in seeds:
        recipe, start = source(random.Random(seed)), time.process_time()
        try:
            attempt(recipe)
        except stepwell.StepwellError:
            pass
        except Exception:  # noqa: BLE001
            print(seed, *traceback.format_exc().splitlines()[-4:], sep="\n")
        if time.process_time() - start > 20:
            print(seed, "is slow")


@pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory is Linux's")
def test_no_recipe_gives_another_error_or_runs_away(tmp_path):
    command = [sys.executable, __file__, "0", "1000"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=280)
    assert (run.returncode, run.stdout) == (0, ""), run.stderr[-2000:]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.toml", "a" + ".a" * 200_000 + "=1", "nested too deeply"),
        ("a.toml", "[a" + '."a"' * 100_000 + "]", "nested too deeply"),
        ("a.toml", "a = {b" + " . 'c'" * 100_000 + "=1}", "nested too deeply"),
        ("a.yaml", "optimizer: {lr: !!bool x}", "neither true nor false"),
        ("a.yaml", "groups: [{match: 're:(.*.*)*(.*.*)*x'}]", "takes over 2 s"),
        ("a.yaml", "optimizer: {name: muon, ns_steps: 1e15}", "ns_steps"),
        ("a.yaml", "schedule: {total_steps: " + "9" * 400 + "}", "total_steps"),
    ],
    ids=lambda value: value[:24],
)
def test_what_would_hang_is_named(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(stepwell.RecipeError, match=cause):
        stepwell.Stepper(nn.ModuleDict({"a" * 40: nn.Linear(1, 1)}), tmp_path / name)


if __name__ == "__main__":
    fuzz(range(*map(int, sys.argv[1:])))
