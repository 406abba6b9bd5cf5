"""Tracing a conversion, and streaming its results in both directions, against running it."""

import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from stepwell.checkpoint.format import lazy as lazy_tensors
from stepwell.checkpoint.layouts import pieces
from stepwell.checkpoint.layouts.tracing import Computed, compute, trace

STEPS = {
    "split": lambda ts, d: [c.contiguous() for t in ts for c in t.chunk(2, d % t.dim())],
    "unstack": lambda ts, d: [c for t in ts for c in (t.unbind(0) if t.dim() > 1 else [t])],
    "transpose": lambda ts, d: [t.transpose(0, d % t.dim()).contiguous() for t in ts],
    "flatten": lambda ts, d: [t.reshape(-1) for t in ts],
    "fold": lambda ts, d: [t.reshape(2, -1) if t.numel() % 2 == 0 else t for t in ts],
    "stack": lambda ts, d: [torch.stack(_alike(ts), dim=d % (ts[0].dim() + 1))],
    "join": lambda ts, d: [torch.cat(_alike(ts), d % ts[0].dim()), *ts[2:]],
    "thin": lambda ts, d: [t[::2] for t in ts],
    "scale": lambda ts, d: [ts[0] * 2, *ts[1:]],
    "edit": lambda ts, d: [torch.zeros_like(ts[0]).add_(ts[0]).neg_(), *ts[1:]],
    "edit a copy": lambda ts, d: [ts[0].clone().add_(1), *ts],
}


def _alike(tensors):
    return [tensor for tensor in tensors if tensor.shape == tensors[0].shape]


def lazy(tensors):
    return {name: lazy_tensors.Computed.of(t.contiguous()) for name, t in tensors.items()}


def streamed(source, tensors):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lazy_tensors, "_BLOCK", 5)
        return torch.cat(list(pieces.arranged_lazily(source, lazy(tensors)).blocks()))


@settings(max_examples=40)
@given(st.lists(st.tuples(st.sampled_from(list(STEPS)), st.integers(0, 3)), max_size=4))
def test_a_traced_conversion_gives_what_the_conversion_gives(steps):
    def convert(tensors):
        results = list(tensors.values())
        for name, dim in steps:
            results = STEPS[name](results, dim)
        return {f"key{n}": tensor for n, tensor in enumerate(results)}

    real = dict(zip("ab", map(torch.clone, torch.arange(144.0).view(2, 3, 4, 6)), strict=True))
    stand_ins = {name: torch.empty_like(tensor, device="meta") for name, tensor in real.items()}
    expected, traced = convert(real), trace(convert, stand_ins)
    moved = {key: each for key, each in traced.items() if not isinstance(each, Computed)}
    computed = compute(convert, stand_ins, traced, real.get)
    assert {*moved, *computed} == expected.keys()
    assert not computed or {"scale", "edit", "edit a copy"} & {name for name, _ in steps}
    assert all(torch.equal(tensor, expected[key]) for key, tensor in computed.items())
    for key, source in moved.items():
        source = pieces.from_json(json.loads(json.dumps(pieces.to_json(source))))
        assert torch.equal(pieces.arranged(source, real), expected[key])
        assert torch.equal(streamed(source, real), expected[key])
    for name, source in pieces.inverse(moved, dict.fromkeys(real, (3, 4, 6))).items():
        assert torch.equal(streamed(source, expected), real[name])


def test_split_experts_are_views_that_give_back_the_fused_tensor():
    def convert(tensors):
        halves = [half.contiguous() for half in tensors["fused"].chunk(2, dim=1)]
        return {f"{e}.{h}": halves[h][e] for e in range(3) for h in range(2)}

    fused = torch.randn(3, 4, 5)
    traced = trace(convert, {"fused": fused.to("meta")})
    written = {key: pieces.arranged(source, {"fused": fused}) for key, source in traced.items()}
    assert all(each.untyped_storage() is fused.untyped_storage() for each in written.values())
    (source,) = pieces.inverse(traced, {"fused": fused.shape}).values()
    assert torch.equal(streamed(source, written), fused)
    del traced["1.1"]
    assert not pieces.inverse(traced, {"fused": fused.shape})
