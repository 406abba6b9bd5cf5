"""Hyperparameters without pickle. One that cannot be stored has to be given again at a load."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from torch import nn, optim

from stepwell.checkpoint.host import is_storable
from stepwell.errors import CheckpointError, listing, warn

_TYPES = {
    "hyper_parameters": "hparams_type",
    "datamodule_hyper_parameters": "datamodule_hparams_type",
}
"""The keys for a model's and a data module's, each with the key for their container's class."""
_ABSENT = "stepwell_absent_hyperparameters"
"""The key for those that were left out, each with its name if it is a class of `_KINDS`."""
_KINDS = nn.Module, optim.Optimizer, optim.lr_scheduler.LRScheduler


def storable(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """A resume does not use the hyperparameters, so an object among them must not stop a save."""
    if "state_dict" not in checkpoint:  # it is Fabric's, whose loads take all as it is
        return dict(checkpoint)
    rest = {key: value for key, value in checkpoint.items() if key not in _TYPES.values()}
    for key in _TYPES.keys() & rest.keys():
        if is_storable(given := rest[key]):
            continue
        rest[key] = {name: value for name, value in given.items() if is_storable(value)}
        absent = {name: _name_of(given[name]) for name in given if name not in rest[key]}
        rest[_ABSENT] = {**rest.get(_ABSENT, {}), key: absent}
        if lost := [name for name, kind in absent.items() if kind is None]:
            warn(
                f"checkpoints hold no pickles, and leave out the hyperparameter {listing(lost)}; "
                "name it in save_hyperparameters(ignore=...), and pass it to load_from_checkpoint"
            )
    return rest


def restore(checkpoint: dict[str, Any]) -> None:
    """Put back the classes that the program has imported. A checkpoint imports nothing."""
    for key, absent in checkpoint.get(_ABSENT, {}).items():
        for name, wanted in list(absent.items()):
            if wanted and len(found := {k for k in _classes() if _path(k) == wanted}) == 1:
                checkpoint[key][name] = found.pop()
                del absent[name]
    for key, type_key in _TYPES.items():
        if "state_dict" in checkpoint and type(checkpoint.get(key, {})) is not dict:
            checkpoint[type_key] = type(checkpoint[key])


def check_given(checkpoint: Mapping[str, Any], key: str, given: Collection[str]) -> None:
    """Refuse to build a module with a default in place of the value that it was trained with."""
    if missing := [name for name in checkpoint.get(_ABSENT, {}).get(key, ()) if name not in given]:
        raise CheckpointError(
            f"the checkpoint could not hold the hyperparameter {listing(missing)}; pass what the "
            f"run had, as in load_from_checkpoint(..., {missing[0]}=...)"
        )


def _name_of(value: object) -> str | None:
    is_known = isinstance(value, type) and issubclass(value, _KINDS)
    return _path(value) if is_known and "<locals>" not in _path(value) else None


def _path(kind: Any) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _classes() -> Iterator[type]:
    kinds: list[type] = [*_KINDS]
    for kind in kinds:
        yield kind
        kinds += kind.__subclasses__()
