"""The command's options."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import torch
from torch import nn
from typer import Argument, Option

from stepwell import Recipe, load_recipe
from stepwell.cli.console import say
from stepwell.cli.extras import loading, require
from stepwell.cli.figures import save_plot
from stepwell.cli.options import AsJSON, Dialect, DType, Host, Overrides, Section
from stepwell.cli.plan.report import Report, span

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def plan(
    recipe: Annotated[Path, Argument(help="YAML, JSON or TOML, in any dialect.")],
    model: Annotated[
        str | None, Option(help="A Hub name or a folder. Only its config is read.")
    ] = None,
    steps: Annotated[int | None, Option(min=1, help="Updates.  [default: the recipe's]")] = None,
    overrides: Overrides = None,
    dialect: Dialect = None,
    section: Section = None,
    host: Host = None,
    dtype: Annotated[DType, Option(help="Of the weights; auto is the model's own.")] = DType.auto,
    world_size: Annotated[
        int, Option(min=1, help="Ranks that shard the model, or with shard_state its state.")
    ] = 1,
    accumulate: Annotated[int, Option(min=1, help="Micro-batches in one update.")] = 1,
    lora_rank: Annotated[
        int | None,
        Option(min=0, help="Count a LoRA on every linear layer, or 0.  [default: the config's]"),
    ] = None,
    plot: Annotated[Path | None, Option(help="Also draw the curves to this PNG.")] = None,
    emit: Annotated[bool, Option("--emit", help="Print only the native YAML.")] = False,
    as_json: AsJSON = False,
) -> None:
    """Show a recipe's settings, curve, groups and memory, without running it."""
    chosen = load_recipe(
        recipe,
        dialect=dialect,
        section=section,
        total_steps=steps,
        overrides=overrides or [],
        host=host,
    )
    if plot is not None:
        _plot(chosen, plot)
    if emit:
        for note in chosen.notes:
            say(f"note: {note}")
        print(chosen.to_yaml(), end="")
        return
    skeleton: nn.Module | None = None
    notes = list(chosen.notes)
    if model is not None:
        skeleton = base = _skeleton(model, dtype)
        from stepwell.cli.plan.lora import Lora, find_lora  # which imports transformers

        if lora_rank is None:
            lora, left_out = find_lora(recipe, chosen.dialect, section, overrides or [])
            notes += left_out
        else:
            lora = Lora.on_every_layer(lora_rank) if lora_rank else None
        if lora is not None:
            skeleton = lora.add_to(base)
            notes.append(f"the groups and the memory are those of a LoRA of rank {lora.rank}")
    report = Report(chosen, skeleton, world_size, accumulate, notes)
    print(json.dumps(report.to_dict()) if as_json else report)


def _skeleton(name: str, dtype: DType) -> "PreTrainedModel":
    """The model on the meta device, where it takes no memory."""
    require("transformers", "--model")
    from transformers import (
        MODEL_FOR_CAUSAL_LM_MAPPING,
        AutoConfig,
        AutoModel,
        AutoModelForCausalLM,
    )

    with loading("--model", name) as found:
        config = AutoConfig.from_pretrained(found, trust_remote_code=False)
        kind: Any = (
            AutoModelForCausalLM if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING else AutoModel
        )
        with torch.device("meta"):
            model: PreTrainedModel = kind.from_config(config, dtype=dtype.torch or config.dtype)
    return model


def _plot(recipe: Recipe, path: Path) -> None:
    steps = range(0, span(recipe), max(1, span(recipe) // 5000))
    curves = {"learning rate": recipe.lr_at}
    if recipe.schedule.weight_decay_shape != "constant":
        curves["weight decay"] = recipe.weight_decay_at
    save_plot(path, {name: {name: (steps, list(map(at, steps)))} for name, at in curves.items()})
