"""Rule x weight dtype x precision: in full for AdamW, and pairwise for the rest."""

import torch
from support import DTYPES, parameters
from torch import nn

import stepwell

# Whole blocks; an odd width; rows shorter than a block; a long vector; and some too small to pack.
SHAPES = [(64, 96), (64, 96), (71, 75), (600, 7), (16, 10, 3, 9), (4099,), (3, 5), (), (0, 4)]
RULES = {
    "AdamW": lambda params, **extras: stepwell.AdamW(params, 1e-2, **extras),
    "Adam": lambda params, **extras: stepwell.Adam(
        params, 1e-2, weight_decay=0.1, amsgrad=True, **extras
    ),
    "SGD": lambda params, **extras: stepwell.SGD(params, 0.5, 0.9, nesterov=True, **extras),
    "Lion": lambda params, **extras: stepwell.Lion(params, 1e-2, weight_decay=0.1, **extras),
    "StableAdamW": lambda params, **extras: stepwell.StableAdamW(params, 1e-2, **extras),
    "CAME": lambda params, **extras: stepwell.CAME(params, 1e-3, **extras),
    "Apollo": lambda params, **extras: stepwell.Apollo(
        params, 1e-2, rank=60, update_proj_gap=4, **extras
    ),
    "Muon": lambda params, **extras: stepwell.Muon(
        params, 5e-2, adamw_lr=1e-2, matrices="all", **extras
    ),
    "NorMuon": lambda params, **extras: stepwell.NorMuon(
        params, 5e-2, adamw_lr=1e-2, matrices="stack", **extras
    ),
    "Adafactor": lambda params, **extras: stepwell.Adafactor(
        params, 1e-2, beta1=0.9, relative_step=False, scale_parameter=False, **extras
    ),
    "AdEMAMix": lambda params, **extras: stepwell.AdEMAMix(params, 1e-2, t_beta3=20, **extras),
    "Prodigy": lambda params, **extras: stepwell.Prodigy(params, d0=3e-3, **extras),
    "ScheduleFreeAdamW": lambda params, **extras: stepwell.ScheduleFreeAdamW(
        params, 1e-2, weight_decay=0.1, **extras
    ),
}
STATE_BITS, MASTER_BITS = [32, 16, 8, 4], [32, 24, 16]
# master_bits matters to bf16 alone, so each of its values is a kind of weight.
WEIGHTS = [(torch.bfloat16, bits) for bits in MASTER_BITS] + [
    (dtype, bits) for dtype, bits in zip(DTYPES[:2] + DTYPES[3:], MASTER_BITS, strict=True)
]
# Every kernel takes half a second to compile, so these rules take three kinds of weight each.
THINNED = {"NorMuon", "Adafactor", "AdEMAMix", "Prodigy", "ScheduleFreeAdamW"}
CASES = [("AdamW", *weight, bits) for weight in WEIGHTS for bits in STATE_BITS] + [
    (rule, *weight, STATE_BITS[(row + column) % 4])
    for row, rule in enumerate(list(RULES)[1:])
    for column, weight in enumerate(WEIGHTS)
    if rule not in THINNED or column in (0, 1, 3 + row % 3)
]


def masters(optimizer):
    params = optimizer.param_groups[0]["params"]
    return torch.cat([optimizer.master(param).cpu().double().flatten() for param in params])


def build(rule, params, **extras):
    return RULES[rule](params, max_grad_norm=20.0, **extras)


def small_weights(dtype, shapes=SHAPES, device="cpu"):
    return [nn.Parameter(param.detach().to(device) / 16) for param in parameters(dtype, shapes)]
