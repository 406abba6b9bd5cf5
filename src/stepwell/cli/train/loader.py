"""Shuffled batches whose position is state."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from stepwell import CheckpointError
from stepwell.cli.train.engines import World
from stepwell.cli.train.tokens import IGNORED, Sequences, count_tokens, inputs_and_labels


class Loader:
    """Each epoch's order follows from the seed and the epoch, so two numbers are its position.

    That is the same on all ranks, so a run can go on with another number of them.
    """

    def __init__(
        self, sequences: Sequences, batch_size: int, seed: int, model: str | None, world: World
    ) -> None:
        self._rank, self._ranks = world.rank, world.size
        self._sequences, self._batch_size, self._seed = sequences, batch_size, seed
        digest = xxhash.xxh3_64()
        self.token_count = self.highest_token = 0
        for part in sequences.scan():
            digest.update(part.contiguous().numpy().data)
            self.token_count += count_tokens(part)
            self.highest_token = max(self.highest_token, int(inputs_and_labels(part)[0].max()))
        self._identity = {
            "--model": model,
            "--seed": seed,
            "--seq-len": sequences.length,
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
        starts = range(0, len(rows), self._batch_size)
        batches = [
            self._sequences.batch(rows[start : start + self._batch_size].tolist())
            for start in starts[self._rank :: self._ranks]
        ]
        if len(batches) * self._ranks < len(starts):  # so that no rank's window is shorter
            batches.append(torch.full_like(self._sequences.batch([0]), IGNORED))
        return batches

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
        count = len(self._sequences)
        self._order = np.arange(count, dtype=np.min_scalar_type(count))
        np.random.default_rng([self._seed, epoch]).shuffle(self._order)
