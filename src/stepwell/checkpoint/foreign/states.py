"""Another tool's optimizer, schedule and generators, in the form that our entries load."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from pathlib import PureWindowsPath
from typing import Any, Self

import torch
from pydantic import BaseModel, ValidationError
from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from stepwell.checkpoint.entries.base import Entry, resuming
from stepwell.checkpoint.entries.object import GENERATORS
from stepwell.checkpoint.entries.optimizer import OptimizerEntry, StepperEntry
from stepwell.checkpoint.foreign.moments import for_optimizer, progress_in
from stepwell.checkpoint.foreign.positions import state_by_name
from stepwell.checkpoint.foreign.weights import ForeignRun
from stepwell.checkpoint.format.text import read_object
from stepwell.checkpoint.format.values import read_all
from stepwell.checkpoint.stores.base import COMMITTED
from stepwell.checkpoint.stores.paths import DamagedError, Location
from stepwell.distributed.ranks import Ranks
from stepwell.errors import CheckpointError, listing, warn
from stepwell.logs import history
from stepwell.names import names_of
from stepwell.recipe.fields import Count, Number
from stepwell.recipe.problems import problems
from stepwell.runtime.named import named_state_dict

CONTROLLER = "controller_state.json"
_FOR_EACH_GROUP = {"base_lrs", "_last_lr", "lr_lambdas", "min_lrs", "max_lrs"}
_GENERATOR_KEYS = {
    "python": ("python", "random_state"),
    "numpy": ("numpy", "numpy_random_seed"),
    "torch": ("cpu", "torch_manual_seed"),
    "cuda": ("cuda", "torch_cuda_manual_seed"),
}


class Progress(BaseModel):
    """What stepwell reads of `trainer_state.json`, which people also edit by hand."""

    global_step: Count | None = None
    epoch: Number | None = None
    num_input_tokens_seen: Count | None = None
    best_global_step: Count | None = None
    best_model_checkpoint: str | None = None
    log_history: list[Any] | None = None

    @classmethod
    def read(cls, folder: Location) -> Self:
        try:
            return cls.model_validate(read_object(folder / history.NAME, is_state=True))
        except ValidationError as errors:
            raise DamagedError(f"in {folder / history.NAME}, {next(problems(errors))}") from None

    @property
    def best_step(self) -> int | None:
        """The path comes first, since the step that was evaluated best may not be saved."""
        name = PureWindowsPath(self.best_model_checkpoint or "").name  # which takes either slash
        return int(match[1]) if (match := COMMITTED.fullmatch(name)) else self.best_global_step


class TrainingState(ForeignRun):
    """Another tool's checkpoint that a run can go on from."""

    @property
    @abstractmethod
    def progress(self) -> Progress:
        """How far the run had got."""

    @property
    @abstractmethod
    def optimizer(self) -> Mapping[str, Any]:
        """Its state dict, by position or by name."""

    @abstractmethod
    def schedule(self) -> Any:
        """The scheduler's state dict, if there is one."""

    @abstractmethod
    def scaler(self) -> Any:
        """The `GradScaler`'s state dict, if there is one."""

    def generators(self, rank: int) -> Any:
        return None

    def controller(self) -> dict[str, Any]:
        return {}

    def optimizer_states(self) -> Iterator[tuple[str, Mapping[str, Any]]]:
        return ((str(key), state) for key, state in self.optimizer.get("state", {}).items())

    def states_for(
        self, entries: Mapping[str, Entry], ranks: Ranks, *, weights_only: bool
    ) -> dict[str, Any]:
        """A warning lists what the checkpoint lacks."""
        states = super().states_for(entries, ranks, weights_only=weights_only)
        if weights_only:
            return states
        model, lacking = self.model_among(entries).target, []
        for name, entry in entries.items():
            if entry.target is not model:
                with resuming(self.folder, entry):
                    is_generators = name == GENERATORS
                    state = (
                        _generators(self, ranks.rank) if is_generators else _for(self, entry, model)
                    )
                if state:
                    states[name] = state
                else:
                    lacking.append(
                        "this rank's generators" if is_generators else f"the state of {name!r}"
                    )
        if self.controller() and not any("controller" in name for name in entries):
            warn(f"{CONTROLLER} is not restored; add an entry called 'controller' to the state")
        if any(param.element_size() == 2 and param.requires_grad for param in model.parameters()):
            lacking.append("master weights")
        if any(isinstance(each, StepperEntry) for each in entries.values()):
            lacking.append("a recipe (this run's applies)")
        if lacking:
            warn(f"{self.folder} is {self.kind}'s, and does not hold {listing(lacking, most=16)}")
        return states


def _for(saved: TrainingState, entry: Entry, model: nn.Module) -> Any:
    name, target, state = entry.name, entry.target, None
    if isinstance(entry, StepperEntry):
        state = _for_stepper(saved, entry, model)
    elif isinstance(entry, OptimizerEntry):
        state = _with_moments(saved, entry, named_state_dict(target, entry.names), model)
        indices = _their_groups(saved, target, model)
        for own, index in zip(state["param_groups"], indices, strict=True):
            theirs = saved.optimizer["param_groups"][index]
            own |= {key: read_all(theirs[key]) for key in progress_in(theirs, target)}
    elif isinstance(target, LRScheduler):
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
    return None if isinstance(target, nn.Module) else state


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


def _for_stepper(saved: TrainingState, entry: StepperEntry, model: nn.Module) -> dict[str, Any]:
    state, progress = entry.target.state_dict(), saved.progress
    if state["optimizer"] is None:
        raise CheckpointError("DeepSpeed cannot take its moments; use weights_only=True")
    state |= {
        "optimizer": _with_moments(saved, entry, state["optimizer"], model),
        **dict.fromkeys(["step_count", "schedule_step"], saved.step or 0),
        "tokens_seen": progress.num_input_tokens_seen or 0,
        "epoch": (progress.epoch or 0.0).as_integer_ratio(),
    }
    if scaler := read_all(saved.scaler()):
        state["loss_scale"] = {"scale": scaler["scale"], "good_steps": scaler["_growth_tracker"]}
    return state


def _with_moments(
    saved: TrainingState, entry: OptimizerEntry, own: dict[str, Any], model: nn.Module
) -> dict[str, Any]:
    """`own`, the optimizer's named state dict, with the saved state in it."""
    theirs, optimizer = saved.optimizer, entry.optimizer
    groups = [group["params"] for group in optimizer.param_groups]
    state = state_by_name(theirs, model, groups, by_trainer=saved.kind == "trainer")
    names = names_of(model)
    renamed = {name: entry.names.get(param, name) for param, name in names.items()}
    state = {renamed.get(name, name): each for name, each in state.items()}
    trained = {name for group in own["param_groups"] for name in group["params"]}
    if unknown := sorted(state.keys() - trained):
        raise CheckpointError(
            f"its optimizer trained {listing(unknown)} as well; train the same parameters, or use "
            "weights_only=True"
        )
    params = {entry.names.get(param, name): param for param, name in names.items()}
    by_param = {params[name]: each for name, each in state.items()}
    if by_param or saved.step:
        by_param = for_optimizer(by_param, theirs["param_groups"][0], optimizer)
    return {**own, "state": {name: by_param[params[name]] for name in state}}


def _generators(run: TrainingState, rank: int) -> dict[str, Any]:
    saved = read_all(run.generators(rank)) or {}
    state = {
        name: saved[key] for name, keys in _GENERATOR_KEYS.items() for key in keys if key in saved
    }
    if isinstance(state.get("cuda"), torch.Tensor):  # of the one device in use
        state["cuda"] = [state["cuda"]] * torch.cuda.device_count()
    return state
