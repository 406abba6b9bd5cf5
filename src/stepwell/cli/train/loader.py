"""Shuffled batches whose position is state."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from stepwell import CheckpointError
from stepwell.cli.train.engines import World
from stepwell.cli.train.tokens import IGNORED


class Loader:
    """Each epoch's order follows from the seed and the epoch, so two numbers are its position.

    That is the same on all ranks, so a run can go on with another number of them.
    """

    def __init__(
        self, sequences: Tensor, batch_size: int, seed: int, model: str | None, world: World
    ) -> None:
        self._rank, self._ranks = world.rank, world.size
        self._sequences, self._batch_size, self._seed = sequences, batch_size, seed
        digest = xxhash.xxh3_64()
        for part in sequences.split(4096):
            digest.update(part.contiguous().numpy().data)
        self._identity = {
            "--model": model,
            "--seed": seed,
            "--seq-len": sequences.shape[1],
            "--data or --tokenizer": f"tokens that hash to {digest.hexdigest()}",
        }
        self._start(epoch=0, position=0)

    def __len__(self) -> int:
        """The number of micro-batches that a rank has in an epoch."""
        return -(-len(self._sequences) // (self._batch_size * self._ranks))

    def window(self, size: int) -> list[Tensor]:
        """The next `size` micro-batches, or what is left of the epoch."""
        if self._position == len(self._order):
            self._start(self._epoch + 1, position=0)
        rows = self._order[self._position :][: size * self._batch_size * self._ranks]
        self._position += len(rows)
        batches = list(self._sequences[rows].split(self._batch_size))
        blank = torch.full_like(batches[0][:1], IGNORED)  # so that no rank's window is shorter
        return [*batches, *[blank] * (-len(batches) % self._ranks)][self._rank :: self._ranks]

    def state_dict(self) -> dict[str, Any]:
        return {"epoch": self._epoch, "position": self._position, "identity": self._identity}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for option, now in self._identity.items():
            if (then := state["identity"][option]) != now:
                raise CheckpointError(
                    f"that run had another {option} ({then}, not {now}); repeat its options, or "
                    "start a new run with another --out"
                )
        self._start(state["epoch"], state["position"])

    def _start(self, epoch: int, position: int) -> None:
        self._epoch, self._position = epoch, position
        generator = np.random.default_rng([self._seed, epoch])
        self._order = torch.from_numpy(generator.permutation(len(self._sequences)))
