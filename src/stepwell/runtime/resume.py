"""The one rule for options at a resume, for any torch optimizer.

An option that the program now sets differently wins. One that the run edited as it went is
restored. To tell the two apart, each group keeps the options that the program built it with.
"""

import math
import numbers
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepwell.errors import listing, warn
from stepwell.runtime.groups import Group
from stepwell.runtime.options import WHOLE_OPTIMIZER
from stepwell.runtime.schedulers import note_changed_groups

INITIAL = "initial_options"
AS_SAVED = "<as saved>"
"""An initial option that the program leaves to the checkpoint."""

_MEMBERS = "params", "param_names"
_RATES = "lr", "initial_lr"
_ONE_CYCLE = "max_lr", "min_lr"
_SAME_UPDATE = frozenset(
    {"backend", "state_bits", "master_bits", "gradient_release", "state_device", "capturable"}
    | {"foreach", "fused", "triton", "kahan_sum", "monitor_every", "max_skips", "shard_state"}
)
"""These say how the optimizer runs, so a change is not worth a warning."""

Fits = Callable[[Group, Sequence[tuple[Tensor, Mapping[str, Any]]]], bool]


class Rules(NamedTuple):
    """What a resume needs to know of one of stepwell's optimizers."""

    added: Collection[str] = ()
    """The options that stepwell adds to the original optimizer's."""
    fits: Fits | None = None
    """Whether a group with these options can take these parameters with their saved states."""
    defaults: Mapping[str, Any] = {}
    """Those of the rule's options."""
    is_blank: bool = False
    """Whether the program gave none of those, as in `AdamW(params)`, and so sets none."""


def note_initial(group: Group, options: Mapping[str, Any]) -> None:
    """Record `options` as the ones that the program gave the group."""
    plain = {key: as_plain(value) for key, value in options.items() if key not in _MEMBERS}
    group[INITIAL] = group.get(INITIAL, {}) | {k: v for k, v in plain.items() if v is not ...}


def note_initial_groups(optimizer: torch.optim.Optimizer) -> None:
    """For another library's optimizer. Once it has stepped, the run may have edited any option."""
    for group in optimizer.param_groups:
        if INITIAL not in group and not any(optimizer.state.get(p) for p in group["params"]):
            options = {key: value for key, value in group.items() if key != "initial_lr"}
            note_initial(group, options | {"lr": group.get("initial_lr", group.get("lr"))})


def keep_saved_schedule(optimizer: torch.optim.Optimizer) -> None:
    """At a resume, the options that follow from a schedule will be the checkpoint's."""
    keys = "lr", "weight_decay", "scheduled_decay", "peak_lr", "max_lr"
    for group in optimizer.param_groups:
        note_initial(group, dict.fromkeys(keys, AS_SAVED))


def as_plain(value: object) -> object:
    """`value` as immutable data that JSON can hold, or `...` if it is anything else."""
    if isinstance(value, bool | int | str | None):
        return value
    if isinstance(value, numbers.Real) or (isinstance(value, Tensor) and value.numel() == 1):
        return float(value)
    if isinstance(value, Sequence):
        return ... if ... in (items := tuple(map(as_plain, value))) else items
    return str(value) if isinstance(value, torch.device) else ...


@contextmanager
def resumed(
    optimizer: torch.optim.Optimizer,
    keys: Sequence[Sequence[Hashable]],
    saved: Mapping[str, Any],
    rules: Rules,
    *,
    quiet: bool = False,
) -> Iterator[list[Group]]:
    """Give the groups with which the run goes on, for the block to load by position.

    The optimizer has those groups already, unless the block fails. One of the program's groups is
    split only if its parameters end up with different options, and the new groups come last.

    Args:
        keys: For each parameter of each of the optimizer's groups, its key in `saved`.
        saved: An unpacked state dict.
        quiet: Whether to leave out the warning that lists what the program has changed.
    """
    live, earlier = optimizer.param_groups, saved["param_groups"]
    places = {key: index for index, group in enumerate(earlier) for key in group["params"]}
    parts: list[tuple[bool, int, Group, list[int]]] = []
    changes: dict[str, bool] = {}
    for index, (group, members) in enumerate(zip(live, keys, strict=True)):
        by_place: dict[int, list[int]] = {} if members else {min(index, len(earlier) - 1): []}
        for at, key in enumerate(members):
            by_place.setdefault(places[key], []).append(at)
        by_options: dict[str, list[int]] = {}
        for place, positions in by_place.items():
            options, changed = resumed_options(earlier[place], group, rules)
            states = [
                (group["params"][at], saved["state"].get(members[at], {})) for at in positions
            ]
            for key in _needed_by_state(options, earlier[place], changed, states, rules.fits):
                changed[key] = f"{key} stays {earlier[place][key]}, as the saved state needs", False
                options[key] = earlier[place][key]
            changes.update(each for key, each in changed.items() if key not in _SAME_UPDATE)
            label = _label(options) if len(by_place) > 1 else ""
            if label not in by_options:
                parts.append((bool(by_options), index, options, by_options.setdefault(label, [])))
            by_options[label][:] = sorted(by_options[label] + positions)

    parts.sort(key=itemgetter(0))
    shared = {key: parts[0][2][key] for key in WHOLE_OPTIMIZER if parts and key in rules.added}
    groups, own = [], []
    for _, index, options, positions in parts:
        columns = {name: live[index][name] for name in _MEMBERS if name in live[index]}
        if len(positions) < len(keys[index]):  # not always, as ZeRO's groups have more names
            columns = {name: [each[at] for at in positions] for name, each in columns.items()}
        own.append(options | shared | columns)
        groups.append(own[-1] | {"params": [keys[index][at] for at in positions]})
    optimizer.param_groups = own
    try:
        yield groups
    except BaseException:
        optimizer.param_groups = live
        raise

    for group, original in zip(optimizer.param_groups, live, strict=False):
        if original.get("capturable") and isinstance(original["lr"], Tensor):
            group["lr"] = original["lr"].fill_(float(group["lr"]))  # a graph reads it in place
    rates = [[as_plain(group.get("initial_lr")) for group in each] for each in (groups, earlier)]
    if len(groups) != len(live) or rates[0] != rates[1]:
        note_changed_groups(optimizer, [index for _, index, _, _ in parts])
    if told := [text for text, applies in changes.items() if not (quiet and applies)]:
        warn(f"the optimizer's options differ from the saved run's: {listing(told, most=8)}")


def resumed_options(
    saved: Group, live: Group, rules: Rules
) -> tuple[Group, dict[str, tuple[str, bool]]]:
    """One group's options. Also, for each that the program sets differently, a description and
    whether the program's value applies."""
    then, now, added = saved.get(INITIAL, {}), live.get(INITIAL, {}), rules.added
    options = {key: value for key, value in (live | saved).items() if key not in _MEMBERS}
    unset = [key for key in rules.defaults if rules.is_blank and key not in added]
    options |= {INITIAL: now | {key: then[key] for key in unset if key in then}} if now else {}
    now = now | dict.fromkeys(unset, AS_SAVED)
    changed = {}
    for key, wanted in now.items():
        if key in _RATES or key not in saved or wanted == AS_SAVED:
            continue
        value = as_plain(saved[key])
        # With no record, a rule's own option counts as edited, as torch takes it.
        is_extra = key in added and key not in rules.defaults
        initial = as_plain(then.get(key, value if is_extra else wanted))
        if wanted != initial:
            options[key] = wanted
        elif key in added and value == initial:  # the program may have set it after building
            options[key] = live[key]
        elif not then and wanted not in (value, rules.defaults.get(key, value)):
            changed[key] = f"{key} stays {value}, since the run may have edited it", False
        if as_plain(options[key]) != value:
            changed[key] = f"{key}: {value} -> {options[key]}", True
    lost_schedule = saved.get("scheduled_decay") and not live.get("scheduled_decay")
    if lost_schedule and now.get("weight_decay") != AS_SAVED:  # the saved decay was the schedule's
        del options["scheduled_decay"]
        options |= {key: live[key] for key in ("weight_decay", "scheduled_decay") if key in live}

    if "initial_lr" in saved and "initial_lr" in live:  # a scheduler has set both
        old, new = float(saved["initial_lr"]), float(live["initial_lr"])
    else:
        old, new = then.get("lr"), now.get("lr")
    if old == new or {old, new, now.get("lr", 0)} & {None, AS_SAVED}:
        return options, changed
    if now.get("lr_scale") and options["lr_scale"] != now["lr_scale"]:  # the saved factor holds
        new = new / now["lr_scale"] * options["lr_scale"]
    if not math.isclose(old, new, rel_tol=1e-14):
        changed["lr"] = f"lr: {old} -> {new}", True
        if "initial_lr" not in saved:
            options["lr"] = new
        else:  # the schedule goes on from where it was, at the new height
            options |= {key: saved[key] * (new / old) if old else new for key in _RATES}
            options |= {key: live[key] for key in _ONE_CYCLE if key in live and key not in now}
            options["initial_lr"] = new if "initial_lr" in live else options["initial_lr"]
    return options, changed


def _label(options: Group) -> str:
    """The same for groups that can be one. A scheduled rate follows from another option."""
    is_scheduled = "lr_scale" in options or "initial_lr" in options
    return repr([(key, options[key]) for key in sorted(options) if key != "lr" or not is_scheduled])


def _needed_by_state(
    options: Group,
    saved: Group,
    changed: Collection[str],
    states: Sequence[tuple[Tensor, Mapping[str, Any]]],
    fits: Fits | None,
) -> list[str]:
    """Those of the changed options that decided what state the parameters have."""

    def fits_with(kept: Collection[str]) -> bool:
        return fits is None or fits(options | {key: saved[key] for key in kept}, states)

    if not changed or fits_with([]) or not fits_with(kept := list(changed)):
        return []
    for key in changed:
        if fits_with(others := [other for other in kept if other != key]):
            kept = others
    return kept
