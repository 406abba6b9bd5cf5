"""Sorting a model's parameters into a recipe's groups, and building its optimizer."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import closing
from operator import attrgetter
from typing import Any, NamedTuple, Self, cast

import torch
from torch import Tensor, nn

from stepwell.compat import fsdp1
from stepwell.distributed.shards import shape_of
from stepwell.distributed.topology import Topology
from stepwell.errors import RecipeError, listing
from stepwell.names import Modules, all_names
from stepwell.optim.copies import MasterCopies
from stepwell.recipe import roles
from stepwell.recipe.depths import Named, depths_of
from stepwell.recipe.foreign import build_foreign
from stepwell.recipe.groups import GroupConfig, matches, time_limit
from stepwell.recipe.optimizers import ForeignConfig, NativeConfig
from stepwell.recipe.schema import ClipConfig, Recipe
from stepwell.runtime.groups import parameters_of
from stepwell.runtime.guarded import GuardedOptimizer
from stepwell.runtime.options import GuardArguments, GuardOptions
from stepwell.runtime.resume import keep_saved_schedule, note_initial_groups

Options = dict[str, Any]
Chosen = Mapping[Tensor, Options]


class Stages(NamedTuple):
    """A pipeline's stages, among which a layer's depth is counted."""

    own: int = 0
    others: Sequence[Named] = ()
    """The parameters of the other stages."""

    @classmethod
    def around(cls, model: nn.Module, recipe: Recipe, topology: Topology) -> Self:
        """All ranks call this."""
        if topology.stages == 1 or all(group.layer_decay == 1 for group in recipe.groups):
            return cls()
        if isinstance(model, Modules):
            raise RecipeError(
                "layer_decay cannot tell the order of several pipeline stages on one rank; give "
                "each block an lr_scale"
            )
        with closing(topology.side_group()) as group:
            everyones = group.gather_objects(list(roles.in_order(model, topology.stage).values()))
        found = dict.fromkeys(Named(*each) for named in everyones for each in named)
        return cls(topology.stage, [each for each in found if each.stage != topology.stage])


ONE_STAGE = Stages()


def build_optimizer(
    model: nn.Module, recipe: Recipe, *, bare: bool = False, chosen: Chosen | None = None
) -> torch.optim.Optimizer:
    """The recipe's optimizer over the model's trainable parameters, for a host's own loop.

    Args:
        bare: For an engine that clips and keeps master weights by itself.
        chosen: The parameters to train instead, each with options that beat the recipe's.
    """
    groups = parameter_groups(model, recipe, only=chosen)
    groups = _with_flat_parameters(_as_chosen(groups, chosen, recipe) if chosen else groups, model)
    if bare:
        return optimizer_over(groups, recipe.model_copy(update={"clip": ClipConfig()}))
    optimizer = optimizer_over(groups, recipe)
    has_narrow = any(param.element_size() == 2 for param in parameters_of(optimizer))
    needs_wrapper = guards_of(recipe) or (has_narrow and recipe.master_bits == 32)
    if needs_wrapper and not isinstance(optimizer, GuardedOptimizer):
        optimizer = MasterCopies(optimizer, master_bits=recipe.master_bits, **guards_of(recipe))
    if isinstance(optimizer, GuardedOptimizer):
        optimizer.watch(model)
    return optimizer


def optimizer_over(groups: list[Options], recipe: Recipe) -> torch.optim.Optimizer:
    """The recipe's optimizer over `groups`, which `parameter_groups` made."""
    if isinstance(config := recipe.optimizer, ForeignConfig):
        optimizer = build_foreign(config, groups)
        if config.master_bits == 32 and not isinstance(optimizer, GuardedOptimizer):
            optimizer = MasterCopies(optimizer)
    else:
        assert isinstance(config, NativeConfig)
        if problem := config.builds.why_pointless([config.options() | group for group in groups]):
            raise RecipeError(f"{config.name} {problem}")
        optimizer = config.builds(groups, **config.options())
    note_initial_groups(optimizer)
    if isinstance(optimizer, GuardedOptimizer):
        set_guards(optimizer, recipe)
    if recipe.schedule.keep_saved:
        keep_saved_schedule(optimizer)
    return optimizer


def set_guards(optimizer: GuardedOptimizer, recipe: Recipe) -> None:
    """Give the optimizer what the recipe's `clip`, `skip` and `monitor` sections say."""
    optimizer.configure("the recipe", **guards_of(recipe))


def guards_of(recipe: Recipe) -> GuardArguments:
    settings: GuardArguments = {
        "max_grad_norm": recipe.clip.norm or None,
        "max_grad_value": recipe.clip.value or None,
        "max_skips": recipe.skip.max_consecutive,
        "spike_sigmas": recipe.skip.spike_sigmas,
        "spike_window": recipe.skip.spike_window,
        "monitor_every": recipe.monitor.every,
    }
    defaults = vars(GuardOptions())
    return cast(GuardArguments, {k: v for k, v in settings.items() if v != defaults[k]})


def parameter_groups(
    model: nn.Module,
    recipe: Recipe,
    stages: Stages = ONE_STAGE,
    *,
    only: Collection[Tensor] | None = None,
) -> list[Options]:
    """The recipe's groups in order, then the rest; each split where the defaults differ.

    `only` chooses the parameters, in place of all that are trainable. A pattern may then miss.
    """
    with fsdp1.unflattened(model):
        return _groups(model, recipe, stages, only)


def _as_chosen(groups: list[Options], chosen: Chosen, recipe: Recipe) -> list[Options]:
    """Split by the chosen options. Parameters from outside the model come last."""
    known = {param for group in groups for param in group["params"]}
    others = [param for param in chosen if param not in known]
    names = [f"outside.{index}" for index in range(len(others))]
    peak, parts = recipe.optimizer.lr, dict[str, Options]()
    outside = {"lr": peak, "lr_scale": 1.0, "params": others, "param_names": names}
    for index, group in enumerate([*groups, outside]):
        for param, name in zip(group["params"], group["param_names"], strict=True):
            own = chosen[param]
            own = own | {"lr_scale": own["lr"] / peak} if "lr" in own and peak else own
            empty = {**group, **own, "params": [], "param_names": []}
            part = parts.setdefault(repr((index, sorted(own.items()))), empty)
            part["params"].append(param)
            part["param_names"].append(name)
    return list(parts.values())


def _with_flat_parameters(groups: list[Options], model: nn.Module) -> list[Options]:
    """Without use_orig_params, FSDP1 gives gradients only to its flat parameters."""
    flats = [param for param in model.parameters() if fsdp1.is_flat_parameter(param)]
    owners = {view: flat for flat in flats for view in fsdp1.views_of(flat)}
    first: dict[Tensor, tuple[int, str]] = {}
    merged = []
    for index, group in enumerate(groups):
        named: dict[Tensor, str] = {}
        for param, name in zip(group["params"], group["param_names"], strict=True):
            holder = owners.get(param, param)
            other, other_name = first.setdefault(holder, (index, name))
            if other != index:
                raise RecipeError(
                    f"FSDP1 has flattened {other_name} and {name} into one parameter, and the "
                    "recipe gives them different options; use use_orig_params=True or a Stepper, "
                    "or give both the same options, as no_decay: nothing does"
                )
            named.setdefault(holder, name)
        merged.append({**group, "params": list(named), "param_names": list(named.values())})
    return merged


def _groups(
    model: nn.Module, recipe: Recipe, stages: Stages, only: Collection[Tensor] | None
) -> list[Options]:
    names = all_names(model)
    trainable = [p for p in names if (p.requires_grad if only is None else p in only)]
    if not trainable:
        raise RecipeError("the model has no trainable parameters; set requires_grad on some")
    if lazy := [names[param][0] for param in trainable if nn.parameter.is_lazy(param)]:
        raise RecipeError(
            f"{listing(lazy)} belong to lazy layers, and a recipe sorts parameters by their "
            "shapes; run one forward pass first"
        )

    groups, options_of = [], _options(model, recipe, stages)
    unclaimed = dict.fromkeys(trainable)
    for index, config in enumerate(recipe.groups):
        claimed, eligible = set(), roles.of_kind(model, config.kind)
        for pattern in config.match:
            with time_limit(pattern):
                matching = {p for p in eligible if any(matches(pattern, n) for n in names[p])}
            if matching.isdisjoint(unclaimed) and not config.optional and only is None:
                why = _why_empty(pattern, config.kind, matching, names)
                raise RecipeError(f"groups.{index}.match: {why}")
            claimed |= matching
        groups += _split(config, [p for p in unclaimed if p in claimed], options_of)
        unclaimed = {p: None for p in unclaimed if p not in claimed}
    groups += _split(GroupConfig(match=("*",)), list(unclaimed), options_of)
    return [{**group, "param_names": [names[p][0] for p in group["params"]]} for group in groups]


def _split(
    config: GroupConfig, params: list[Tensor], options_of: Callable[[GroupConfig, Tensor], Options]
) -> list[Options]:
    """One group for each set of options that `params` end up with."""
    parts: dict[str, Options] = {}
    for param in sorted(params, key=lambda param: len(shape_of(param)) < 2):
        options = options_of(config, param)
        part = parts.setdefault(repr(sorted(options.items())), {**options, "params": []})
        part["params"].append(param)
    return list(parts.values())


def _options(
    model: nn.Module, recipe: Recipe, stages: Stages
) -> Callable[[GroupConfig, Tensor], Options]:
    """How a parameter's options differ from the optimizer's."""
    embeddings, tables, heads = roles.embeddings(model), roles.tables(model), roles.heads(model)
    exempt, kernels = roles.not_decayed(model, recipe.no_decay), roles.convolutions(model)
    named = roles.in_order(model, stages.own)
    depths = depths_of(sorted([*stages.others, *named.values()], key=attrgetter("stage")))
    scheduled = recipe.schedule.weight_decay_shape != "constant"

    def options_of(config: GroupConfig, param: Tensor) -> Options:
        scale = config.lr_scale * config.layer_decay ** depths[named[param]]
        options: Options = {"lr": recipe.optimizer.lr * scale, "lr_scale": scale}
        options |= recipe.optimizer.options_by_role(
            embedding=param in embeddings, table=param in tables, head=param in heads
        )
        options |= {"weight_decay": 0.0} if param in exempt else {}
        options |= config.options
        if param in kernels and isinstance(own := recipe.optimizer, NativeConfig):
            dimensions = len(shape_of(param))
            options |= own.builds.options_for_convolution(own.options() | options, dimensions)
        return (
            options | {"scheduled_decay": "weight_decay" not in options} if scheduled else options
        )

    return options_of


def _why_empty(
    pattern: str, kind: str | None, matching: set[Tensor], names: dict[Tensor, list[str]]
) -> str:
    if not matching:
        every = [aliases[0] for aliases in names.values()]
        hint = f"try '*{pattern}*'" if any(pattern in name for name in every) else "check it"
        whose = f"{kind} parameter's" if kind else "parameter's"
        return f"{pattern!r} matches no {whose} whole name ({listing(every)}); {hint}"
    if not any(param.requires_grad for param in matching):
        return (
            f"{pattern!r} matches only frozen parameters; remove it, or unfreeze them. If they "
            "are unfrozen later, set optional: true"
        )
    return (
        f"{pattern!r} matches only what earlier groups took, and the first match wins; move it up"
    )
