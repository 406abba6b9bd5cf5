"""A Stepper's state, with its optimizer's."""

from dataclasses import dataclass
from typing import ClassVar

from stepwell.checkpoint.format.tensors import Files
from stepwell.checkpoint.format.values import read_all
from stepwell.checkpoint.handlers.base import Restore, state_files
from stepwell.checkpoint.handlers.optimizer import placed
from stepwell.checkpoint.readers.native import NativeReader
from stepwell.names import names_of
from stepwell.stepper.stepper import Stepper


@dataclass(frozen=True)
class StepperEntry:
    kind: ClassVar[str] = "stepper"
    per_rank: ClassVar[bool] = False
    stem: str
    target: Stepper

    def files(self) -> Files:
        return state_files(self.stem, self.target.state_dict())

    def prepare(self, saved: NativeReader) -> Restore:
        stepper, state = self.target, saved.state(self.stem, lazily=True)
        stepper.check_state_dict(state)

        def restore() -> None:
            names = names_of(stepper.model)
            optimizer = state.pop("optimizer")
            optimizer = optimizer and placed(optimizer, stepper.optimizer, names)
            stepper.load_state_dict(read_all(state) | {"optimizer": optimizer}, assign=True)

        return restore
