"""The weight formats, on tensors and as compiled code."""

import math

import pytest
import torch
from support import assert_same_bits
from torch import nn

import stepwell
from stepwell.kernels.cpu import half
from stepwell.precision.masters import SplitMaster
from stepwell.precision.rounding import nearest

EVERY_BF16 = torch.arange(-(2**15), 2**15, dtype=torch.int32).short().view(torch.bfloat16)
FINITE_BF16 = EVERY_BF16[EVERY_BF16.isfinite()]
EDGES = [-32768, -32767, -1, 0, 1, 32767]


def edge_masters():
    tops = EVERY_BF16.view(torch.int16).int() << 16
    lows = torch.tensor([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], dtype=torch.int32)
    return (tops[:, None] | lows).flatten().view(torch.float32)


def test_splitting_is_exact_and_nan_stays_nan():
    masters = edge_masters()
    weights, remainders = SplitMaster().store(masters, nearest)
    loaded, numbers = SplitMaster().load([weights, remainders]), ~masters.isnan()
    assert_same_bits(loaded[numbers], masters[numbers])
    assert weights[~numbers].isnan().all()
    assert loaded[~numbers].isnan().all()


def test_the_weight_is_the_nearest_bf16():
    masters = edge_masters()
    masters = masters[masters.abs() < 3e38]
    weights, _ = SplitMaster().store(masters, nearest)
    error, least = ((w.double() - masters.double()).abs() for w in (weights, masters.bfloat16()))
    assert torch.equal(error, least)


@pytest.mark.parametrize("remainder", EDGES)
def test_any_stale_remainder_decodes_within_half_a_step(remainder):
    stale = torch.full(FINITE_BF16.shape, remainder, dtype=torch.int16)
    master, weight = SplitMaster().load([FINITE_BF16, stale]).double(), FINITE_BF16.double()
    half_step = 2.0 ** (weight.abs().clamp(min=2.0**-126).log2().floor() - 8)
    assert ((master - weight).abs() <= half_step).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_compiled_formats_match_on_every_weight(dtype):
    """A step at rate 0 only loads and stores."""
    weights = EVERY_BF16.view(dtype).repeat(len(EDGES))
    weights = weights.where(~weights.isnan(), math.nan)
    hidden = {
        "remainder": torch.tensor(EDGES, dtype=torch.int16).repeat_interleave(2**16),
        "master": weights.float() * (1 + torch.randn(len(weights)) * 2**-11),
    }
    results = []
    for backend in ("reference", "numba"):
        param = nn.Parameter(weights.clone())
        param.grad = torch.zeros_like(param)
        optimizer = stepwell.AdamW([param], lr=0, backend=backend)
        optimizer.state[param].update({key: value.clone() for key, value in hidden.items()})
        optimizer.step()
        results.append([param.detach(), optimizer.master(param)])
    torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True)


def test_fp16_conversions_without_hardware_are_torchs():
    exactly = {"rtol": 0, "atol": 0, "equal_nan": True}
    every = EVERY_BF16.view(torch.float16)
    torch.testing.assert_close(half.widen(every), every.float(), **exactly)
    nudges = torch.tensor([0, 0xFFF, 0x1000, 0x1001], dtype=torch.int32)
    near_ties = (every.float().view(torch.int32)[:, None] | nudges).view(torch.float32)
    for values in (near_ties, edge_masters()):
        torch.testing.assert_close(half.narrow(values), values.half(), **exactly)
