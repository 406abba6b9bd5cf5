"""Clipping each gradient to a multiple of its own usual norm, after AdaGC (Wang et al. 2025).

It needs no other tensor's gradient, so it works under gradient release. AdaGC warms up under a
global clip, which release cannot have. Here the clip acts from the start, and it is the usual norm
that warms up: it follows the gradients quickly, since their size changes most early on.
"""

from torch import Tensor

_GAIN = 0.01
_WARMUP_STEPS, _WARMUP_GAIN, _WARMUP_MULTIPLE = 100, 0.1, 4.0


def adaptive_clip(
    norms: Tensor, usual: Tensor, step: Tensor, multiple: float
) -> tuple[Tensor, ...]:
    """The factor on each gradient, and the next running mean of the clipped norms.

    A mean of 0 says that no gradient has been seen yet, as with LoRA's A before B has moved.
    """
    is_early, is_known = step <= _WARMUP_STEPS, usual > 0
    limit = usual * multiple
    factors = (limit / norms).where((norms > limit) & is_known, 1.0)
    most = (usual * max(multiple, _WARMUP_MULTIPLE)).where(is_early, limit)
    gain = step.reciprocal().clamp(min=_WARMUP_GAIN).where(is_early, _GAIN)
    mean = usual.lerp(norms.minimum(most), gain).where(is_known, norms)
    return factors, mean.where(norms > 0, usual)
