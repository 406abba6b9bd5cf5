"""Rates recorded from each framework's own scheduler, which a case's `source` names.

Where the manual lists an upstream accident, the case holds the corrected curve.
"""

import json
from pathlib import Path

import pytest
import yaml

from stepwell import load_recipe

LINES = (Path(__file__).parent / "schedules.jsonl").read_text().splitlines()
CASES = {case["id"]: case for case in map(json.loads, LINES)}


@pytest.mark.parametrize("give_steps", [True, False])
@pytest.mark.parametrize("name", CASES)
def test_the_curve_is_the_frameworks_and_survives_emitting(name, give_steps):
    case = CASES[name]
    steps = case["total_steps"] if give_steps else None
    recipe = load_recipe(case["config"], dialect=case["dialect"], total_steps=steps)
    emitted = load_recipe(yaml.safe_load(recipe.to_yaml()))
    assert (emitted, emitted.dialect) == (recipe, "stepwell")
    updates = range(case["total_steps"])
    assert [recipe.lr_at(k) for k in updates] == pytest.approx(
        case["lr"], rel=0, abs=1e-10 * max(case["lr"])
    )
    if "weight_decay" in case:
        assert [recipe.weight_decay_at(k) for k in updates] == pytest.approx(case["weight_decay"])
