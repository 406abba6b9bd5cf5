"""Restoring a run's state from another tool's checkpoint."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from stepwell.checkpoint.entries.base import Restore, Stateful
from stepwell.checkpoint.entries.flat import for_holders
from stepwell.checkpoint.entries.generators import Generators
from stepwell.checkpoint.entries.optimizer import placed
from stepwell.checkpoint.foreign.positions import state_by_name
from stepwell.checkpoint.foreign.trainer import CONTROLLER, TrainingState
from stepwell.checkpoint.format.values import read_all
from stepwell.errors import CheckpointError, listing, warn
from stepwell.names import names_of
from stepwell.optim.adam import Adam
from stepwell.runtime.named import load_named_state_dict, named_state_dict
from stepwell.stepper.stepper import Stepper

_FOR_EACH_GROUP = {"base_lrs", "_last_lr", "lr_lambdas", "min_lrs", "max_lrs"}
_GENERATOR_KEYS = {
    "python": ("python", "random_state"),
    "numpy": ("numpy", "numpy_random_seed"),
    "torch": ("cpu", "torch_manual_seed"),
    "cuda": ("cuda", "torch_cuda_manual_seed"),
}


def prepare_training_state(
    saved: TrainingState, state: Mapping[str, Stateful], model: nn.Module, rank: int
) -> list[Restore]:
    """The steps that restore all but the weights. A warning lists what `saved` lacks."""
    steps, lacking = [], []
    for name, target in state.items():
        if target is model:
            continue
        if (step := _prepare(saved, name, target, model)) is None:
            lacking.append(f"the state of {name!r}")
        else:
            steps.append(step)
    if generators := read_all(saved.generators(rank)):
        steps.append(partial(_restore_generators, generators))
    else:
        lacking.append("this rank's generators")
    if saved.controller() and not any("controller" in name for name in state):
        warn(f"{CONTROLLER} is not restored; add an entry called 'controller' to the state")
    if any(param.element_size() == 2 and param.requires_grad for param in model.parameters()):
        lacking.append("master weights")
    if any(isinstance(target, Stepper) for target in state.values()):
        lacking.append("a recipe (this run's applies)")
    if lacking:
        warn(f"{saved.folder} is {saved.kind}'s, and does not hold {listing(lacking, most=16)}")
    return steps


def _prepare(saved: TrainingState, name: str, target: Stateful, model: nn.Module) -> Restore | None:
    if isinstance(target, Stepper):
        return _for_stepper(saved, target, model)
    if isinstance(target, torch.optim.Optimizer):
        names = names_of(model)
        named = _with_moments(saved, target, named_state_dict(target, names), model)
        for own, index in zip(
            named["param_groups"], _their_groups(saved, target, model), strict=True
        ):
            theirs = saved.optimizer["param_groups"][index]
            own |= {key: read_all(theirs[key]) for key in theirs.keys() & {"lr", "initial_lr"}}
        return lambda: load_named_state_dict(
            target, names, placed(for_holders(named, target, names), target, names), assign=True
        )
    state = None
    if isinstance(target, LRScheduler):
        indices = _their_groups(saved, target.optimizer, model)
        state = _regrouped(read_all(saved.schedule()), indices)
    elif isinstance(target, torch.amp.GradScaler):
        state = read_all(saved.scaler())
    elif "controller" in name and (state := saved.controller()) and "tau" in state:
        tau = state["tau"]
        state = {
            "tau_log": math.log(tau) if tau > 0 else -math.inf,
            "tau_entropy_ema": tau,
            **state,
        }
    return partial(target.load_state_dict, state) if state else None


def _their_groups(
    saved: TrainingState, optimizer: torch.optim.Optimizer, model: nn.Module
) -> list[int]:
    """For each of the optimizer's groups, the index of the saved group that had its parameters.

    The two may differ: for LoRA, the Trainer has an empty group for biases, and a recipe has none.
    """
    theirs, names = saved.optimizer, names_of(model)
    groups = [group["params"] for group in optimizer.param_groups]
    states = state_by_name(theirs, model, groups, by_trainer=saved.kind == "trainer")
    index_of = {
        id(theirs["state"][key]): index
        for index, group in enumerate(theirs["param_groups"])
        for key in group.get("params", ())
        if key in theirs["state"]
    }
    indices = []
    for own, params in enumerate(groups):
        found = (index_of.get(id(states.get(names.get(param, "")))) for param in params)
        fallback = min(own, len(theirs["param_groups"]) - 1)
        indices.append(next((index for index in found if index is not None), fallback))
    return indices


def _regrouped(schedule: Any, indices: list[int]) -> Any:
    """A scheduler's state with an item in its lists for each group of this run's optimizer."""
    if not isinstance(schedule, dict):
        return schedule
    result = dict(schedule)
    for key in result.keys() & _FOR_EACH_GROUP:
        result[key] = [schedule[key][index] for index in indices]
    if "_schedulers" in result:
        result["_schedulers"] = [_regrouped(each, indices) for each in schedule["_schedulers"]]
    return result


def _for_stepper(saved: TrainingState, stepper: Stepper, model: nn.Module) -> Restore:
    state, progress = stepper.state_dict(), saved.progress
    if state["optimizer"] is None:
        raise CheckpointError("DeepSpeed cannot take its moments; use weights_only=True")
    named = _with_moments(saved, stepper.optimizer, state["optimizer"], model)
    state |= {
        **dict.fromkeys(["step_count", "schedule_step"], saved.step or 0),
        "tokens_seen": progress.num_input_tokens_seen or 0,
        "epoch": (progress.epoch or 0.0).as_integer_ratio(),
    }
    if scaler := read_all(saved.scaler()):
        state["loss_scale"] = {"scale": scaler["scale"], "good_steps": scaler["_growth_tracker"]}
    names = names_of(model)
    return lambda: stepper.load_state_dict(
        state
        | {
            "optimizer": placed(
                for_holders(named, stepper.optimizer, names), stepper.optimizer, names
            )
        },
        assign=True,
    )


def _with_moments(
    saved: TrainingState, optimizer: torch.optim.Optimizer, own: dict[str, Any], model: nn.Module
) -> dict[str, Any]:
    """`own`, the optimizer's named state dict, with the saved state in it."""
    theirs = saved.optimizer
    are_adams = all({"exp_avg", "exp_avg_sq"} <= each.keys() for each in theirs["state"].values())
    if not are_adams or not isinstance(optimizer, Adam | torch.optim.Adam):
        raise CheckpointError(
            f"only AdamW's moments can be taken from {saved.kind}, and only into AdamW or Adam; "
            "start a new run from these weights with weights_only=True"
        )
    groups = [group["params"] for group in optimizer.param_groups]
    state = state_by_name(theirs, model, groups, by_trainer=saved.kind == "trainer")
    trained = {name for group in own["param_groups"] for name in group["params"]}
    if unknown := sorted(state.keys() - trained):
        raise CheckpointError(
            f"its optimizer trained {listing(unknown)} as well; train the same parameters, or use "
            "weights_only=True"
        )
    return {**own, "state": state}


def _restore_generators(saved: Mapping[str, Any]) -> None:
    state = {
        name: saved[key] for name, keys in _GENERATOR_KEYS.items() for key in keys if key in saved
    }
    if isinstance(state.get("cuda"), torch.Tensor):  # of the one device in use
        state["cuda"] = [state["cuda"]] * torch.cuda.device_count()
    Generators().load_state_dict(state)
