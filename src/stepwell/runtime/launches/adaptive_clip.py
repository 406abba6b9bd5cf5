"""Clipping each gradient to a multiple of its own usual norm, after AdaGC (Wang et al. 2025).

It needs no other tensor's gradient, so it works under gradient release. AdaGC warms up under a
global clip, which release cannot have. Here the first updates get a looser limit instead.
"""

import torch
from torch import Tensor

_GAIN = 0.01
_WARMUP_STEPS, _WARMUP_MULTIPLE = 100, 4.0


def adaptive_clip(
    norms: Tensor, usual: Tensor, step: Tensor, multiple: float
) -> tuple[Tensor, ...]:
    """The factor on each gradient, and the next running mean of the clipped norms.

    A mean of 0 says that no gradient has been seen yet, as with LoRA's A before B has moved.
    """
    loose = torch.full_like(step, max(multiple, _WARMUP_MULTIPLE))
    limit = usual * loose.where(step <= _WARMUP_STEPS, multiple)
    factors = (limit / norms).where((norms > limit) & (usual > 0), 1.0)
    gain = step.reciprocal().clamp(min=_GAIN).where(usual > 0, 1.0)
    return factors, usual.lerp(norms * factors, gain).where(norms > 0, usual)
