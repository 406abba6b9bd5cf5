"""A Weights & Biases run."""

from importlib.util import find_spec
from typing import Any

from stepwell.errors import StepwellError
from stepwell.logs.protocol import LogEvent, Logger, Row


class WandbLogger(Logger):
    """Logs to Weights & Biases. Needs the `wandb` extra.

    Each start of a script is one W&B run, in a group that is named after the run's folder. Pass
    `id=..., resume="allow"` to go on with one run instead. Charts use the `step` column as their
    axis, because W&B drops rows whose own step goes back, as it does after a resume.

    Args:
        options: The arguments of `wandb.init`, such as `project` or `mode="offline"`.
    """

    def __init__(self, **options: Any) -> None:
        if find_spec("wandb") is None:
            raise StepwellError("WandbLogger needs wandb; run: pip install wandb")
        self._options = options
        self.run: Any = None
        """The `wandb.Run`, from the first row until `Checkpoints` is closed."""

    def start(self, root: str, step: int) -> None:
        import wandb

        if self.run is None:
            name = root.rstrip("/").rpartition("/")[2][:128]  # the longest that W&B takes
            defaults: dict[str, Any] = {"group": name, "reinit": "create_new"}
            self.run = wandb.init(**defaults | self._options)
            self.run.define_metric("*", step_metric="step")

    def write(self, step: int, row: Row) -> None:
        values = {k: int(v) if isinstance(v, bool) else v for k, v in row.items() if v is not None}
        self.run.log({**values, "step": step})

    def mark(self, event: LogEvent) -> None:
        self.write(event.step, {f"events/{event.kind}": 1, "events/detail": event.detail or None})

    def flush(self) -> None:
        """W&B's own process has the rows already."""

    def close(self) -> None:
        if self.run is not None:
            self.run.finish()
            self.run = None
