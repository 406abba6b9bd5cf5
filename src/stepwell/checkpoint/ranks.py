"""Agreement between the ranks of a run. In one process there is nothing to agree on."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from stepwell.distributed.shards import rank, world_size
from stepwell.errors import CheckpointError

T = TypeVar("T")


class Ranks:
    """It has a gloo group of its own, so a thread can use it while training goes on."""

    def __init__(self, *, alone: bool = False) -> None:
        self.rank, self.size = (0, 1) if alone else (rank(), world_size())
        self._group = dist.new_group(backend="gloo") if self.size > 1 else None

    def each(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result. If `work` raises on any rank, this raises on all."""
        if self._group is None:
            return [work()]
        try:
            result = work()
        except BaseException as error:
            self._gather((f"{type(error).__name__}: {error}", None))
            raise
        outcomes = self._gather((None, result))
        for index, (problem, _) in enumerate(outcomes):
            if problem is not None:
                raise CheckpointError(f"rank {index} failed with {problem}")
        return [result for _, result in outcomes]

    def first(self, work: Callable[[], T]) -> T:
        """Rank 0 does the work, and all get its result."""
        result: Any = self.each(lambda: None if self.rank else work())[0]
        return result  # type: ignore[no-any-return]

    def _gather(self, outcome: tuple[str | None, Any]) -> list[Any]:
        outcomes: list[Any] = [None] * self.size
        try:
            dist.all_gather_object(outcomes, outcome, group=self._group)
        except RuntimeError as cause:
            raise CheckpointError(
                f"lost contact with another rank ({cause}). Committed checkpoints are whole; "
                "restart the run"
            ) from cause
        return outcomes


ALONE = Ranks(alone=True)
