"""The folders of transformers' Trainer and of Accelerate's `save_state`."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, Self

from stepwell.checkpoint.foreign.deepspeed import DeepSpeed
from stepwell.checkpoint.foreign.distributed import Distributed
from stepwell.checkpoint.foreign.huggingface import HuggingFace
from stepwell.checkpoint.foreign.states import CONTROLLER, Progress, TrainingState
from stepwell.checkpoint.format.lazy import LazyTensor
from stepwell.checkpoint.format.pickles import check_archive, load_archive
from stepwell.checkpoint.format.text import read_object
from stepwell.checkpoint.layouts.base import Weights
from stepwell.checkpoint.saved import HIDDEN, SavedRun, Trained
from stepwell.checkpoint.stores.base import COMMITTED
from stepwell.checkpoint.stores.paths import Location
from stepwell.checkpoint.stores.snapshot import Check
from stepwell.errors import CheckpointError
from stepwell.logs import history

_ARCHIVES = (
    "optimizer*.pt",
    "optimizer*.bin",
    "scheduler*",
    "scaler.pt",
    "rng_state*",
    "random_states*",
)


def logged_at(step: int | None, log_history: Iterable[object]) -> dict[str, float | None]:
    """The numbers that the Trainer logged at `step`."""
    rows = [row for row in log_history if isinstance(row, dict) and row.get("step") == step]
    logged = {name: value for row in rows for name, value in row.items() if name != "step"}
    return dict(history.as_numbers({k: v for k, v in logged.items() if type(v) in (int, float)}))


class TrainerFolder(TrainingState):
    def __init__(self, folder: Location, source: SavedRun) -> None:
        """`source` has the weights."""
        super().__init__(folder)
        self.kind = "accelerate" if any(folder.glob("random_states_*")) else "trainer"
        self._source = source

    @classmethod
    def around(cls, folder: Location, source: SavedRun) -> Self | None:
        marks = history.NAME, *_ARCHIVES
        return cls(folder, source) if any(any(folder.glob(mark)) for mark in marks) else None

    @cached_property
    def progress(self) -> Progress:
        return Progress.read(self.folder)

    @property
    def step(self) -> int | None:
        """Accelerate's folders record no step, so there it is the optimizer's count of updates."""
        if (step := self.progress.global_step) is not None:
            return step
        if self.kind == "trainer" and (named := COMMITTED.fullmatch(self.folder.name)):
            return int(named[1])
        counts = [state["step"] for _, state in self.optimizer_states() if "step" in state]
        read = (int(count.read() if isinstance(count, LazyTensor) else count) for count in counts)
        return max(read, default=self._source.step)

    def weights(self, entry: str | None = None) -> Weights:
        return self._source.weights()

    def engine_masters(self, entry: str | None = None) -> Mapping[str, LazyTensor]:
        return self._source.engine_masters()

    @property
    def metrics(self) -> dict[str, float | None]:
        return logged_at(self.step, self.progress.log_history or ())

    def optimizers(self, entry: str | None = None, *, tensors: bool = True) -> Iterator[Trained]:
        if tensors and any(key in state for _, state in self.optimizer_states() for key in HIDDEN):
            raise CheckpointError(
                f"{self.folder} does not say which weights its optimizer's masters belong to; "
                "resume it with stepwell and save again, or export the weights as they are"
            )
        return iter(())

    def checks(self) -> Sequence[Check]:
        paths = sorted({path for mark in _ARCHIVES for path in self.folder.glob(mark)})
        checks: list[Check] = [
            *self._source.checks(),
            *(partial(check_archive, path) for path in paths),
        ]
        if sharded := Distributed.found_in(self.folder / "optimizer_0"):
            checks += sharded.checks()[:-1]
        return [*checks, partial(Progress.read, self.folder)]

    def checks_of_weights(self) -> Sequence[Check]:
        return [*self._source.checks(), partial(Progress.read, self.folder)]

    def check_placeholders(self) -> None:
        """Check any file of weights beside ZeRO's shards, since `from_pretrained` would open it."""
        (HuggingFace.found_in(self.folder) or self._source).check_placeholders()

    def holds(self) -> list[str]:
        if self.why_weights_only():
            return ["weights"]
        optional = {
            "schedule": self._first("scheduler.pt", "scheduler.bin"),
            "generators": self._generators_file(0),
            "loss scale": self._first("scaler.pt"),
            "controller": self._controller_file(),
        }
        return ["weights", "step", "moments", *(name for name, path in optional.items() if path)]

    def why_weights_only(self) -> str | None:
        if isinstance(self._source, DeepSpeed):
            return self._source.why_weights_only()
        if not self._first("optimizer.pt", "optimizer.bin", "optimizer_0"):
            return f"{self.folder} has no optimizer state"
        has_progress = bool(self.progress.model_fields_set)
        if self.kind == "trainer" and not (has_progress or self._generators_file(0)):
            return (
                f"{self.folder} lacks {history.NAME} and the generators, so its save was cut short"
            )
        return None

    @cached_property
    def optimizer(self) -> Mapping[str, Any]:
        if path := self._first("optimizer.pt", "optimizer.bin"):
            state: Mapping[str, Any] = load_archive(path)
        elif sharded := Distributed.found_in(self.folder / "optimizer_0"):
            state = sharded.state()["optimizer"]
            state = {**state, "param_groups": list(state["param_groups"].values())}
        else:
            state = {"state": {}, "param_groups": []}
        return state

    def schedule(self) -> Any:
        return (path := self._first("scheduler.pt", "scheduler.bin")) and load_archive(path)

    def scaler(self) -> Any:
        return (path := self._first("scaler.pt")) and load_archive(path)

    def generators(self, rank: int) -> Any:
        return (path := self._generators_file(rank)) and load_archive(path)

    def controller(self) -> dict[str, Any]:
        """The state of maxent-grpo's controller, from the checkpoint or from the run's folder."""
        return read_object(path) if (path := self._controller_file()) else {}

    def _generators_file(self, rank: int) -> Location | None:
        names = [f"rng_state_{rank}.pth", f"random_states_{rank}.pkl"]
        return self._first(*names, *([] if rank else ["rng_state.pth"]))

    def _controller_file(self) -> Location | None:
        paths = self.folder / CONTROLLER, self.folder.parent / CONTROLLER
        return next((path for path in paths if path.is_file()), None)

    def _first(self, *names: str) -> Location | None:
        return next((self.folder / name for name in names if (self.folder / name).exists()), None)
