"""What the command prints."""

import re
from collections import Counter
from dataclasses import asdict
from functools import partial
from typing import Any

from torch import nn

from stepwell import Recipe, RunPlan, list_optimizers, load_recipe, plan_run
from stepwell.cli.console import size, table
from stepwell.cli.figures import chart

_PRECISIONS = (32, 32), (16, 32), (8, 24), (4, 16)
_MOST_NAMES = 12


def span(recipe: Recipe) -> int:
    """The updates to draw: the run, or if it has no end, enough to show the warm-up."""
    return recipe.schedule.total_steps or max(100, 4 * recipe.schedule.warmup)


class Report:
    def __init__(
        self,
        recipe: Recipe,
        model: nn.Module | None,
        world_size: int,
        accumulate: int,
        notes: list[str],
    ) -> None:
        self._recipe, self._world_size, self._notes = recipe, world_size, notes
        self._plans: dict[str, RunPlan] = {}
        if model is None:
            return
        planned = partial(plan_run, model, world_size=world_size, micro_batches=accumulate)
        self._plans["this recipe"] = planned(recipe)
        options = recipe.to_dict()["optimizer"]
        if is_foreign := options["name"] not in list_optimizers():
            recipe = load_recipe({"no_decay": recipe.no_decay})
        for state, master in _PRECISIONS:
            bits = [f"optimizer.state_bits={state}", f"optimizer.master_bits={master}"]
            label = f"{'adamw at ' if is_foreign else ''}{state}/{master} bits"
            other = load_recipe(recipe, overrides=bits)
            self._plans[label] = planned(other)

    def to_dict(self) -> dict[str, Any]:
        recipe = self._recipe
        data = {"dialect": recipe.dialect, "recipe": recipe.to_dict(), "notes": self._notes}
        if not self._plans:
            return data
        memory = {
            label: asdict(plan.memory)
            | {"total": plan.memory.total, "checkpoint": plan.memory.checkpoint}
            for label, plan in self._plans.items()
        }
        return {
            **data,
            "groups": list(map(asdict, self._plans["this recipe"].groups)),
            "world_size": self._world_size,
            "memory": memory.pop("this recipe"),
            "other_precisions": memory,
        }

    def __str__(self) -> str:
        recipe, steps = self._recipe, span(self._recipe)
        parts = [f"Recipe (read as {recipe.dialect})\n{recipe.to_yaml().rstrip()}"]
        if self._notes:
            parts.append("Notes\n" + "\n".join(f"- {note}" for note in self._notes))
        endless = "" if recipe.schedule.total_steps else "; the run has no set length"
        parts.append(
            f"Learning rate (first {recipe.lr_at(0):.4g}, last {recipe.lr_at(steps - 1):.4g}"
            f"{endless})\n{chart(recipe.lr_at, steps)}"
        )
        if self._plans:
            return "\n\n".join([*parts, self._groups(), self._memory()])
        return "\n\n".join([*parts, "Give --model to see the groups and the memory."])

    def _groups(self) -> str:
        plan, lines = self._plans["this recipe"], ["Groups"]
        for index, group in enumerate(plan.groups):
            options = {"weight_decay": self._recipe.optimizer.weight_decay, **group.options}
            shown = ", ".join(
                f"{key}={value:.4g}" if isinstance(value, float) else f"{key}={value}"
                for key, value in options.items()
                if value is not None and (key, value) != ("lr_scale", 1)
            )
            lines.append(f"{index}: {group.elements:,} parameters; {shown}")
            for rule in group.rules:
                if len(group.rules) > 1 or rule.lr != options["lr"]:
                    lines.append(
                        f"   {rule.rule} at lr={rule.lr:.4g}: {rule.elements:,} parameters"
                    )
                lines += [f"     {name}" for name in _folded(rule.names)]
            lines += [f"     {name}" for name in _folded(() if group.rules else group.names)]
        if plan.frozen_elements:
            lines.append(f"frozen: {plan.frozen_elements:,} parameters")
        return "\n".join(lines)

    def _memory(self) -> str:
        rows: list[list[str]] = [["", "weights", "gradients", "state", "total", "checkpoint"]]
        offloads = any(plan.memory.offloaded for plan in self._plans.values())
        rows[0] += ["on the device", "on the host"] * offloads
        for label, plan in self._plans.items():
            memory = plan.memory
            counts = memory.weights, memory.gradients, memory.state, memory.total, memory.checkpoint
            places = (memory.on_device, memory.offloaded) * offloads
            rows.append([label, *map(size, (*counts, *places))])
        where = f" on each of {self._world_size} ranks" if self._world_size > 1 else ""
        return f"Memory{where}, without activations\n{table(rows)}"


def _folded(names: tuple[str, ...]) -> list[str]:
    """Names that differ only in their layer's number are shown once."""
    patterns = {name: re.sub(r"(?<![^.])\d+(?=\.)", "*", name) for name in names}
    counts, firsts = Counter(patterns.values()), {p: name for name, p in reversed(patterns.items())}
    shown = [f"{p} ({count})" if count > 1 else firsts[p] for p, count in counts.items()]
    more = len(shown) - _MOST_NAMES
    return shown if more <= 0 else [*shown[:_MOST_NAMES], f"and {more} more; see --json"]
