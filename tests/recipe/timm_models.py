"""Skeletons of timm's models, with the depths and decays that timm 1.0.32 gives their parameters.

To record timm_models.jsonl again, run this file where timm is installed.
"""

import json
from pathlib import Path

import torch
from torch import nn

FILE = Path(__file__).with_suffix(".jsonl")
MODELS = {
    "vit_tiny_patch16_224": {"depth": 3},
    "deit_tiny_distilled_patch16_224": {"depth": 2},
    "swin_tiny_patch4_window7_224": {"depths": (2, 1, 3, 1)},
    "swinv2_tiny_window8_256": {"depths": (1, 2, 1, 1)},
    "resnet10t": {},
    "convnext_atto": {"depths": (1, 1, 2, 1)},
    "test_efficientnet": {},
}
LAYERS = {"Linear": lambda: nn.Linear(1, 1), "Conv2d": lambda: nn.Conv2d(1, 1, 1)}


def skeleton(name):
    """The model, and for each parameter its depth and whether timm decays it."""
    saved = next(e for e in map(json.loads, FILE.read_text().splitlines()) if e["name"] == name)
    model, answers = nn.Module(), {}
    model.no_weight_decay = lambda: set(saved["marks"])
    for key, kind, shape, *answers[key] in saved["parameters"]:
        *path, last = key.split(".")
        owner = model
        for depth, part in enumerate(path, 1):
            if part not in dict(owner.named_children()):
                make = LAYERS.get(kind, nn.Module) if depth == len(path) else nn.Module
                owner.add_module(part, make())
                owner.get_submodule(part)._parameters.clear()
            owner = owner.get_submodule(part)
        owner._parameters[last] = nn.Parameter(torch.empty(shape, device="meta"))
    return model, answers


def record(name, options):
    import timm
    from timm.optim import param_groups_layer_decay, param_groups_weight_decay

    model = timm.create_model(name, **options)
    marks = sorted(getattr(model, "no_weight_decay", set)())
    layers = param_groups_layer_decay(model, layer_decay=2)
    depths = {p: int(g["lr_scale"]).bit_length() - 1 for g in layers for p in g["params"]}
    decayed = set(param_groups_weight_decay(model, 1, no_weight_decay_list=marks)[1]["params"])
    rows = []
    for key, param in model.named_parameters():
        owner = model.get_submodule(key.rpartition(".")[0])
        kind = next((kind for kind in LAYERS if isinstance(owner, vars(nn)[kind])), "")
        rows.append([key, kind, list(param.shape), depths[param], param in decayed])
    return json.dumps({"name": name, "marks": marks, "parameters": rows}, separators=",:")


if __name__ == "__main__":
    FILE.write_text("".join(record(*each) + "\n" for each in MODELS.items()))
