"""What a stored run says about its data, and the check that a command goes on with that run."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from stepwell import CheckpointError, Checkpoints, DataLoader
from stepwell.cli.train.tokens import Sequences, collate

Identity = Mapping[str, str | int | None]
"""By option, what must stay the same."""


class TrainingData(DataLoader[Any]):
    """Its state also holds the run's identity."""

    def __init__(
        self, sequences: Sequences, batch_size: int, seed: int, identity: Identity
    ) -> None:
        super().__init__(sequences, batch_size, shuffle=True, seed=seed, collate_fn=collate)
        self._identity = {**identity, "--seed": seed}

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"identity": self._identity}

    def check_state_dict(self, state: Mapping[str, Any]) -> None:
        for option, now in sorted(self._identity.items(), reverse=True):  # the data's come last
            if (then := state["identity"].get(option)) != now:
                raise CheckpointError(
                    f"that run had another {option} ({then}, not {now}); repeat its options, or "
                    "start a new run with another --out"
                )
        super().check_state_dict(state)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.check_state_dict(state)
        super().load_state_dict(state)


class Stored(NamedTuple):
    """What is needed of a stored run before its state can be built. A new run has the defaults."""

    step: int = 0
    epoch: int = 0
    position: int = 0
    seq_len: int | None = None

    @classmethod
    def read(cls, out: str) -> "Stored":
        """From the newest checkpoint. The resume verifies the file, and reports any damage."""
        with Checkpoints(out, {}) as checkpoints:
            folders = {
                int(match[1]): manifest.parent
                for manifest in checkpoints.root.glob("checkpoint-*/manifest.json")
                if (match := re.fullmatch(r"checkpoint-(\d+)", manifest.parent.name))
            }
        for step in sorted(folders, reverse=True):
            for file in folders[step].rglob("data.json"):
                try:
                    state = json.loads(file.read_bytes())
                    length = int(state["identity"]["--seq-len"])
                    return cls(step, int(state["epoch"]), int(state["position"]), length)
                except (OSError, ValueError, KeyError, TypeError):
                    continue  # as the resume does, to an older checkpoint
        return cls()

    def steps_for(self, epochs: float, sequences: int, per_step: int) -> int:
        """The step at which the epochs end. The steps so far may have had another size."""
        per_epoch = math.ceil(sequences / per_step)
        done = (self.epoch + 1) * per_epoch - math.ceil((sequences - self.position) / per_step)
        return self.step + max(0, math.ceil(round(epochs * per_epoch, 6)) - done)
