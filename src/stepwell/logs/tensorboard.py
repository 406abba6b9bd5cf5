"""Event files for TensorBoard."""

import time
from importlib.util import find_spec
from typing import Any

from stepwell.errors import StepwellError
from stepwell.logs.paths import OptionalPath, local_path, writing
from stepwell.logs.protocol import LogEvent, Logger, Row


class TensorBoardLogger(Logger):
    """Writes numbers as scalars, and culprits and events as text. Needs the `tensorboard` extra.

    After a resume or a roll-back, TensorBoard hides the steps that are made again.

    Args:
        folder: By default, `tensorboard/` in the run's folder.
    """

    def __init__(self, folder: OptionalPath = None) -> None:
        if find_spec("tensorboard") is None:
            raise StepwellError("TensorBoardLogger needs tensorboard; run: pip install tensorboard")
        self._given = folder
        self._writer: Any = None
        self._opened = 0

    def start(self, root: str, step: int) -> None:
        from torch.utils.tensorboard.writer import SummaryWriter

        self.close()
        # Files are read in the order of their names, which begin with the time in whole seconds.
        time.sleep(max(0, self._opened + 1 - time.time()))
        with writing(folder := local_path(self._given, root, "tensorboard")):
            self._writer = SummaryWriter(str(folder), purge_step=step + 1)
        self._opened = int(time.time())

    def write(self, step: int, row: Row) -> None:
        for key, value in row.items():
            if isinstance(value, str):
                self._add_text(key, value, step)
            elif value is not None:
                self._writer.add_scalar(key, value, step)

    def mark(self, event: LogEvent) -> None:
        self._add_text(f"events/{event.kind}", event.detail or event.kind, event.step)

    def flush(self) -> None:
        self._writer.flush()

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()
            self._writer = None

    def _add_text(self, key: str, text: str, step: int) -> None:
        self._writer.add_text(key, f"    {text}", step)  # indented, so not read as Markdown
