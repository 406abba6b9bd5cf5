"""The runs behind format-1.pt, which `record` made with the release of that format.

Never record it again. This file uses only what that release had.
"""

import pickle
from pathlib import Path

import torch
import xxhash
from torch import nn

import stepwell

FIXTURE = Path(__file__).with_name("format-1.pt")
RULES = {
    "AdamW": {"lr": 1e-2},
    "Adam": {"lr": 1e-2, "weight_decay": 0.1, "amsgrad": True},
    "SGD": {"lr": 0.1, "momentum": 0.9, "dampening": 0.1, "weight_decay": 0.1},
    "Lion": {"lr": 1e-2, "weight_decay": 0.1, "decouple_lr": True},
    "StableAdamW": {"lr": 1e-2},
    "CAME": {"lr": 1e-3},
    "Apollo": {"lr": 1e-2, "rank": 8},
    "Muon": {"lr": 2e-2},
}
PRECISIONS = [(torch.float32, 32, 32), (torch.bfloat16, 8, 24), (torch.bfloat16, 4, 16)]
CASES = [(rule, *precision) for rule in RULES for precision in PRECISIONS] + [
    ("AdamW", torch.bfloat16, 32, 32),
    ("AdamW", torch.float16, 32, 32),
    ("AdamW", torch.bfloat16, 16, 32),
]


def values(shape, seed):
    """The same on every processor, which torch.randn does not promise."""
    return torch.randint(-999, 1000, shape, generator=torch.Generator().manual_seed(seed)) / 1024


def build(rule, dtype, state_bits, master_bits, weights=None):
    shapes = [(64, 64) if state_bits < 32 else (9, 8), (5,), (2, 3, 4)]
    weights = weights or [values(shape, 0).to(dtype) for shape in shapes]
    params = [nn.Parameter(weight.detach().clone()) for weight in weights]
    bits = {"state_bits": state_bits, "master_bits": master_bits}
    return vars(stepwell)[rule](params, max_grad_norm=5.0, **RULES[rule], **bits)


def train(optimizer, steps):
    """Gives a digest of every master, and a sample of them."""
    params = optimizer.param_groups[0]["params"]
    for step in steps:
        for param in params:
            param.grad = values(param.shape, 1 + step).to(param.dtype)
        optimizer.step()
    optimizer.zero_grad()
    masters = torch.cat([optimizer.master(param).flatten() for param in params])
    return xxhash.xxh3_64_hexdigest(masters.numpy()), masters[-128:].clone()


def record():
    runs = {}
    for case in CASES:
        train(optimizer := build(*case), range(2))
        end = train(build(*case), range(5))
        runs[str(case)] = optimizer, optimizer.state_dict(), end
    recipes = {}
    for rule in RULES:
        recipe = stepwell.load_recipe({"optimizer": {"name": rule.lower(), "lr": 0.01}})
        recipes[rule] = pickle.dumps(recipe), recipe.to_dict()
    torch.save({"runs": runs, "recipes": recipes}, FIXTURE)
