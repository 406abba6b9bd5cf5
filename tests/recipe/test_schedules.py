import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from stepwell import load_recipe


def curve(count, **schedule):
    recipe = load_recipe({"optimizer": {"lr": 1.0}, "schedule": schedule})
    return [recipe.lr_at(k) for k in range(count)]


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ({"warmup_steps": 2}, [0, 4, 8, 7, 6, 5, 4, 3, 2, 1, 0, 0, 0]),
        ({"total_steps": 4, "min_lr_ratio": 0.5}, [8, 7, 6, 5, 4, 4]),
        ({"total_steps": 4, "warmup_steps": 4, "min_lr_ratio": 0.25}, [0, 2, 4, 6, 2, 2]),
        ({"name": "cosine", "total_steps": 4, "warmup_ratio": 0.3}, [0, 8, 6, 2, 0, 0]),
        ({"name": "constant", "total_steps": 4, "warmup_steps": 2}, [0, 4, 8, 8, 8, 8]),
        ({"name": "constant", "total_steps": None, "warmup_steps": 2}, [0, 4, 8, 8]),
    ],
)
def test_curves_match_tables_in_eighths(schedule, expected):
    rates = curve(len(expected), **{"name": "linear", "total_steps": 10, **schedule})
    assert [8 * rate for rate in rates] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("ours", "theirs", "floor"),
    [
        ("constant", "constant_with_warmup", 0),
        ("linear", "linear", 0),
        ("cosine", "cosine", 0),
        ("cosine", "cosine_with_min_lr", 0.1),
    ],
)
def test_curves_match_transformers(ours, theirs, floor):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    extra = {"min_lr_rate": floor} if floor else None
    (factor,) = transformers.get_scheduler(theirs, optimizer, 50, 1000, extra).lr_lambdas
    rates = curve(1001, name=ours, total_steps=1000, warmup_steps=50, min_lr_ratio=floor)
    assert rates == pytest.approx([factor(k) for k in range(1001)], abs=1e-12)


@given(
    name=st.sampled_from(["linear", "cosine"]),
    warmup=st.integers(0, 20),
    decay=st.integers(1, 20),
    floor=st.floats(0, 1),
)
def test_a_decay_rises_to_the_peak_falls_to_the_floor_and_holds(name, warmup, decay, floor):
    total = warmup + decay
    rates = curve(total + 3, name=name, total_steps=total, warmup_steps=warmup, min_lr_ratio=floor)
    assert rates[:warmup] == sorted(rates[:warmup])
    assert rates[warmup:] == sorted(rates[warmup:], reverse=True)
    assert [rates[warmup], *rates[total:]] == pytest.approx([1, floor, floor, floor])
