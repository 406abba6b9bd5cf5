"""The trainer's private helpers: what it saves, which checkpoint it resumes, and how it starts."""

from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any

from stepwell.compat.lightning.packages import in_each

Choose = Callable[[Any, Any, Callable[[], Any]], Any]
"""Takes a trainer, its `ckpt_path`, and a call for Lightning's own choice. Gives a path or None."""
_REQUEST = "_stepwell_request"


def choose_checkpoints_with(choose: Choose, is_ours: Callable[[Any], bool]) -> None:
    """Have `choose` say what a `ckpt_path` stands for, in each trainer that `is_ours`.

    Lightning decides that before it calls any hook, so its class has to be changed. `choose` is
    called later, once the callbacks are set up and the ranks are connected.
    """
    for kind in in_each("trainer.connectors.checkpoint_connector", "_CheckpointConnector"):
        kind._parse_ckpt_path = _put_off(kind._parse_ckpt_path, is_ours)
        kind.resume_start = _chosen(kind.resume_start, choose, is_ours)


def _put_off(parse: Callable[..., Any], is_ours: Callable[[Any], bool]) -> Callable[..., Any]:
    @wraps(parse)
    def note_request(self: Any, state_fn: Any, ckpt_path: Any, *more: Any, **options: Any) -> Any:
        stock = cache(partial(parse, self, state_fn, ckpt_path, *more, **options))
        path = ckpt_path if ckpt_path in ("last", "hpc") and is_ours(self.trainer) else stock()
        vars(self)[_REQUEST] = ckpt_path, stock
        return path

    return note_request


def _chosen(
    start: Callable[..., None], choose: Choose, is_ours: Callable[[Any], bool]
) -> Callable[..., None]:
    @wraps(start)
    def start_chosen(self: Any, checkpoint_path: Any = None, *more: Any, **options: Any) -> None:
        if (request := vars(self).pop(_REQUEST, None)) and is_ours(self.trainer):
            checkpoint_path = choose(self.trainer, *request)
        start(self, checkpoint_path, *more, **options)

    return start_chosen


def dump(trainer: Any) -> dict[str, Any]:
    """What `trainer.save_checkpoint` would give its plugin. All ranks call this."""
    checkpoint: dict[str, Any] = trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
    return checkpoint


def metrics_of(trainer: Any) -> dict[str, Any]:
    """`trainer.callback_metrics`, without the collectives that reading that property may start."""
    metrics: dict[str, Any] = trainer._logger_connector._callback_metrics
    return metrics


def is_logged(trainer: Any, step: int) -> bool:
    return bool(trainer.log_every_n_steps and step % trainer.log_every_n_steps == 0)


def is_trial(trainer: Any) -> bool:
    return bool(trainer.fast_dev_run)


def has_plugin(trainer: Any, kind: type) -> bool:
    """Reading `strategy.checkpoint_io` would give the strategy its default plugin."""
    return isinstance(trainer.strategy._checkpoint_io, kind)


def is_spawned(trainer: Any) -> bool:
    """Whether this process ends with the fit, and hands the weights to its parent in a file."""
    launchers = in_each("strategies.launchers", "_MultiProcessingLauncher")
    return isinstance(trainer.strategy.launcher, launchers)


def uploads_files(logger: Any) -> bool:
    """Whether it was given `log_model`. Such a logger passes over a checkpoint that is a folder."""
    return bool(vars(logger).get("_log_model"))
