"""Every older stored form, turned into today's.

A function gives today's form without changing its argument.
"""

import re
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from importlib import import_module
from math import prod
from types import ModuleType
from typing import Any

import torch
import xxhash

State = dict[str, Any]
UNRECORDED_WEIGHTS = "model.safetensors", "adapter_model.safetensors"
"""Where the model's tensors are if it has no layout. Format 1 had none for an adapter either."""
_FABRIC = re.compile(r"(^|:)_forward_module\.(module\.)?")
_WERE_BYTES = (
    *(torch.float8_e4m3fnuz, torch.float8_e5m2fnuz),
    *(torch.float8_e8m0fnu, torch.float4_e2m1fn_x2),
)

_GROUPING = (
    "groups",
    "no_decay",
    "optimizer.weight_decay",
    "optimizer.use_muon",
    "optimizer.matrices",
    "schedule.weight_decay_shape",
)
_BY_ROLE = "lr_scale", "weight_decay", "scheduled_decay", "matrices", "use_muon"
_FROM_GROUP = "adamw_lr", "adamw_betas", "adamw_eps", "momentum", "beta2", "matrices"
"""Muon's options that a group's own `lr`, `betas` and `eps` now set, or whose default is new."""
_RENAMED = {
    "stepwell.Adafactor": "adafactor",
    "stepwell.AdEMAMix": "ademamix",
    "transformers.optimization.Adafactor": "adafactor",
    "bitsandbytes.optim.AdEMAMix": "ademamix",
    "bitsandbytes.optim.AdEMAMix8bit": "ademamix",
}


def optimizer_state(state_dict: Mapping[str, Any]) -> State:
    """Formats 1 and 2 kept the count of skips in each group, and format 1 had no `matrices`."""
    groups = [dict(group) for group in state_dict["param_groups"]]
    if not (counts := [g.pop("skipped_steps") for g in groups if "skipped_steps" in g]):
        return dict(state_dict)
    for group in groups:
        _add_matrices(group)
    return {**state_dict, "param_groups": groups, "guards": {"skipped_steps": int(max(counts))}}


def optimizer_pickle(state: Mapping[str, Any], defaults: Mapping[str, Any]) -> State:
    """The attributes of a pickled optimizer, with `defaults` for the options that it lacks."""
    if "_skipped_steps" not in state:
        return dict(state)
    own, *groups = (dict(each) for each in (state["defaults"], *state["param_groups"]))
    for group in (own, *groups):
        _add_matrices(group)
        group |= {**defaults, **group}
    guards = {"skipped_steps": state["_skipped_steps"]}
    rest = {key: value for key, value in state.items() if key != "_skipped_steps"}
    return {**rest, "defaults": own, "param_groups": groups, "guards": guards}


def eight_bit_codes(packed: torch.Tensor, shape: Sequence[int], *, signed: bool) -> torch.Tensor:
    """The same values under the same scales. Formats 1 and 2 gave any moment 4 bits.

    A signed code is a sign and a size, whose step halves. An unsigned one counted whole octaves,
    and now counts eighths.
    """
    columns = prod(shape[1:] or shape)  # a vector is one row
    codes = torch.stack([packed & 15, packed >> 4], -1).flatten(1)[:, :columns]
    wide = (codes & 8) << 4 | (codes & 7) << 1 if signed else codes << 3
    return wide.view(torch.int8).reshape(shape)


def are_cast_codes(moment: torch.Tensor) -> bool:
    """Whether floats are 8-bit codes that were cast. Formats 1 and 2 recorded no dtypes.

    Codes are whole numbers, and a block's largest is near the end of their range.
    """
    first = moment.flatten()[:4096]
    return bool((first == first.round()).all()) and 100 <= float(first.abs().max()) <= 128


def master_copies_pickle(state: Mapping[str, Any]) -> State:
    """The inner optimizer used to hold the fp32 copies as its parameters."""
    if "_masters" not in state:
        return dict(state)
    inner = state["inner"]
    for group, outer in zip(inner.param_groups, state["param_groups"], strict=True):
        group.update(outer)
    for param, master in state["_masters"].items():
        inner.state[param] = {**inner.state.pop(master, {}), "master_copy": master.detach()}
    return {"inner": inner}


def stepper_recipe(state: Mapping[str, Any], name: str) -> State:
    """The recipe in a Stepper's state, for a run whose optimizer now has this `name`.

    In formats 1 and 2 some names stood for other classes, and Muon took only 2-D tensors unasked.
    """
    optimizer = dict(state["recipe"]["optimizer"])
    if "built_groups" in state:
        if _RENAMED.get(optimizer["name"]) == name:
            optimizer = {k: v for k, v in optimizer.items() if v is not None} | {"name": name}
        if "use_muon" in optimizer and optimizer.get("matrices") == "2d":
            del optimizer["matrices"]
    return {**state["recipe"], "optimizer": optimizer}


def stepper_state(state: Mapping[str, Any], changes: Sequence[str] | None) -> State:
    """Formats 1 and 2 kept the guards and the groups' first options beside the optimizer's state.

    Args:
        changes: How the recipe differs from the saved one, if the recipe built the optimizer.
    """
    if "built_groups" not in state:
        return dict(state)
    built, optimizer = state["built_groups"], state["optimizer"]
    groups = [] if optimizer is None else optimizer_state(optimizer)["param_groups"]
    late = list(enumerate(groups))[state.get("early_groups", len(built)) :]
    # Under the same recipe these differ only where stepwell now sees another role in a parameter.
    # With no record of them, the saved values hold.
    is_same = changes is not None and not any(each.startswith(_GROUPING) for each in changes)
    unknown = list(_BY_ROLE if is_same else ())
    if changes is None and any("use_muon" in group for group in groups):
        unknown += _FROM_GROUP
    if state["recipe"]["optimizer"]["name"] in _RENAMED:  # whose class had this default
        unknown.append("scale_parameter")
    for group, options in zip(groups, built, strict=False):
        if options:
            group["initial_options"] = {k: v for k, v in options.items() if k not in unknown}
    spikes = state["spikes"]
    return {
        "plateau": None,
        "requires_grad": {},
        "buffer_averages": None,
        **state,
        "optimizer": optimizer and {**optimizer, "param_groups": groups},
        "added": {n: any(built[at : at + 1]) for at, group in late for n in group["params"]},
        "guards": {
            "skipped_steps": state["skipped_steps"],
            "skipped_in_a_row": state["skipped_in_a_row"],
            "recent_skips": state.get("recent_skips", []),
            "log_norms": spikes and spikes["log_norms"],
        },
    }


def state_json(data: Any, version: int) -> Any:
    """An entry's JSON. Formats 1 and 2 had tags of their own for extra state and for Lightning.

    They also had Fabric's wrapper in the names of parameters.
    """
    if version >= 3 or not isinstance(data, list | dict | str):
        return data
    if isinstance(data, str):
        return _FABRIC.sub(r"\1", data)
    if isinstance(data, list):
        return [state_json(item, version) for item in data]
    if "$tensor" in data:
        return data
    data = {state_json(key, version): state_json(item, version) for key, item in data.items()}
    if (kind := data.get("stepwell.type")) in ("path", "namespace", "attributes", "omegaconf"):
        return {f"${kind}": data["value"]}
    match data.get("stepwell.tensor"):
        case None:
            return data
        case "BytesIO":
            return {"$buffer": data["parts"]}
        case "quantized":
            return {"$quantized": data["parts"]}
        case layout:
            return {"$sparse": [layout, data["block"], *data["parts"]]}


def shard_index(index: State, shape_of: Callable[[int, str], Sequence[int]]) -> State:
    """Formats 1 and 2 listed every block, and only its writer's file had its shape."""

    def stacks(key: str, blocks: Sequence[Any]) -> list[Any]:
        named = ((rank, corner, own[0] if own else key) for rank, corner, *own in blocks)
        return [[rank, corner, shape_of(rank, own), own] for rank, corner, own in named]

    return {
        key: {**entry, "stacks": stacks(key, entry["blocks"])} if "blocks" in entry else entry
        for key, entry in index.items()
    }


def own_differences(record: Mapping[str, Any], rank: int) -> State:
    """Format 2 had every rank's differences in the one file."""
    files = record.get("files", {}).items()
    return {name: by_rank[str(rank)] for name, by_rank in files if str(rank) in by_rank}


def module_notes(notes: Mapping[str, Any], *, has_engine: bool) -> State:
    """Format 1 did not say which module DeepSpeed ran, which was always the main one."""
    return {"is_engines": has_engine, **notes}


def is_unrecorded_adapter(entry: str, files: Collection[str]) -> bool:
    """For a module without a layout: format 1 wrote PEFT's files, by their own keys."""
    return entry == "model" and "adapter_config.json" in files


def was_saved_as_bytes(saved: torch.dtype, live: torch.dtype) -> bool:
    """Formats 1 and 2 wrote the newer one-byte floats as uint8."""
    return saved is torch.uint8 and live in _WERE_BYTES


def first_fingerprint(tensor: torch.Tensor, blocks: Iterable[memoryview]) -> str:
    """Format 1's mark of a frozen tensor, from its bytes."""
    digest = xxhash.xxh3_64(f"{tensor.dtype}{list(tensor.shape)}".encode())
    for block in blocks:
        digest.update(block)
    return digest.hexdigest()


def trained_by(
    notes: Mapping[str, Any], module: str, optimizer: str, names: Sequence[str], *, is_main: bool
) -> Mapping[str, str]:
    """A module's name for each of its parameters, by the name that an optimizer has for it.

    Format 1 recorded none. A name began with its module's entry, unless that was the main one.
    """
    if "trained_by" in notes:
        return dict(notes["trained_by"].get(optimizer, {}))
    own = {name: name.removeprefix(f"{module}:") for name in names}
    return {
        name: bare for name, bare in own.items() if ":" not in bare and (is_main or bare != name)
    }


def model_config(config: Mapping[str, Any]) -> State:
    """Format 1 wrote the name of the class that FSDP2 makes, such as FSDPLlamaForCausalLM."""
    if not isinstance(names := config.get("architectures"), list):
        return dict(config)
    return {**config, "architectures": [str(name).removeprefix("FSDP") for name in names]}


def is_log_row(row: Mapping[str, Any]) -> bool:
    """Format 1's log had no events file beside it, so a row itself must show who wrote it."""
    return "tokens_per_second" in row


def _add_matrices(group: State) -> None:
    if "use_muon" in group or "update_proj_gap" in group:  # Muon and Apollo
        group.setdefault("matrices", "2d")


class _Optimi(ModuleType):
    """Pickles of format 1 look for `Lion` and `StableAdamW` in this module."""

    def __getattr__(self, name: str) -> object:
        if name not in ("Lion", "StableAdamW"):
            raise AttributeError(name)
        return vars(import_module("stepwell"))[name]


sys.modules["stepwell.optim.optimi"] = _Optimi("stepwell.optim.optimi")
