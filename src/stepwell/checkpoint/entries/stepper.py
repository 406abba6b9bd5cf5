"""A Stepper's state, with its optimizer's."""

from dataclasses import dataclass
from typing import ClassVar

from stepwell.checkpoint.entries.base import Restore, state_files
from stepwell.checkpoint.entries.flat import by_model_names, for_holders
from stepwell.checkpoint.entries.optimizer import placed
from stepwell.checkpoint.format.tensors import Files
from stepwell.checkpoint.format.values import read_all
from stepwell.checkpoint.native import NativeReader
from stepwell.distributed.topology import Topology
from stepwell.names import names_of
from stepwell.stepper.stepper import Stepper


@dataclass(frozen=True)
class StepperEntry:
    kind: ClassVar[str] = "stepper"
    per_rank: ClassVar[bool] = False
    stem: str
    target: Stepper
    topology: Topology

    def files(self) -> Files:
        stepper, state = self.target, self.target.state_dict()
        if (named := state["optimizer"]) is not None:
            names = names_of(stepper.model)
            state["optimizer"] = by_model_names(named, stepper.optimizer, names, self.topology)
        return state_files(self.stem, state)

    def prepare(self, saved: NativeReader) -> Restore:
        stepper, state = self.target, saved.state(self.stem, lazily=True)
        names = names_of(stepper.model)
        if state.get("optimizer") is not None:
            state["optimizer"] = for_holders(state["optimizer"], stepper.optimizer, names)
        stepper.check_state_dict(state)

        def restore() -> None:
            optimizer = state.pop("optimizer")
            optimizer = optimizer and placed(optimizer, stepper.optimizer, names)
            stepper.load_state_dict(read_all(state) | {"optimizer": optimizer}, assign=True)

        return restore
