"""A module as a checkpoint holds it: its tensors by name, and the files that its library opens."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch

from stepwell import migrations
from stepwell.checkpoint.format import limits
from stepwell.checkpoint.format.lazy import Derived, LazyTensor
from stepwell.checkpoint.format.shards import is_sharded
from stepwell.checkpoint.format.tensors import TensorFile
from stepwell.checkpoint.layouts import base
from stepwell.checkpoint.layouts.base import ADAPTER_CONFIG, ADAPTER_WEIGHTS, WEIGHTS, Layout
from stepwell.checkpoint.layouts.module_state import COMPUTED
from stepwell.checkpoint.layouts.pieces import arranged_lazily, inverse
from stepwell.checkpoint.saved import Weights
from stepwell.checkpoint.stores.manifest import inside, load_json
from stepwell.precision.masters import unless_stale, weight_format

if TYPE_CHECKING:
    from stepwell.checkpoint.native import NativeReader

LazyFiles = dict[str, TensorFile[LazyTensor] | bytes]


def own_file(entry: str) -> str:
    """The file for those of a module's tensors that no library's file holds."""
    return f"weights/{entry}.safetensors"


def layout_file(entry: str) -> str:
    return f"layouts/{entry}.json"


def library_files(layout: Layout, tensors: Mapping[str, LazyTensor], limit: int) -> LazyFiles:
    """Each file of weights and any index, to be streamed from the module's `tensors`."""
    files: LazyFiles = {}
    for path, file in layout.files.items():
        chosen = {key: arranged_lazily(source, tensors) for key, source in file.tensors.items()}
        files |= base.split(path, chosen, file.metadata, limit)
    return files


class StoredModule:
    def __init__(self, saved: "NativeReader", entry: str) -> None:
        self._saved, self._entry = saved, entry

    @cached_property
    def notes(self) -> dict[str, Any]:
        return dict(self._saved.state(f"state/{self._entry}"))

    @cached_property
    def layout(self) -> Layout | None:
        """None for a module of no library, or if the checkpoint records none."""
        if not (record := self._record):
            return None
        folder, prefix = self._saved.folder, record["folder"]
        companions = {n: (folder / f"{prefix}{n}").read_bytes() for n in record["companions"]}
        return Layout.from_json(record, companions)

    @cached_property
    def tensors(self) -> dict[str, LazyTensor]:
        """By the module's names, with those that its library computed; or else by the file's."""
        saved, record = self._saved, self._record
        tensors = dict(saved.tensors(own_file(self._entry)))
        if (keys := self.notes.get("in_engine")) is not None:  # under ZeRO-3
            theirs = saved.engine.weights().tensors
            return tensors | {key: theirs[name] for key, name in keys.items()}
        if self.layout is None:
            tops = (WEIGHTS, ADAPTER_WEIGHTS) if self._entry == "model" else ()
            return {key: t for name in tops for key, t in saved.tensors(name).items()} | tensors
        for path, parts in record["written"].items():
            found = {key: t for part in parts for key, t in saved.tensors(part).items()}
            sources = inverse(self.layout.files[path].tensors, record["shapes"])
            tensors = {
                name: arranged_lazily(each, found) for name, each in sources.items()
            } | tensors
        return tensors

    def weights(self) -> Weights:
        tensors = {name: t for name, t in self.tensors.items() if not name.startswith(COMPUTED)}
        notes = self.notes
        return Weights(tensors, notes["aliases"], notes["extra"], notes.get("frozen", {}))

    def optimizers(self) -> Iterator[tuple[Any, dict[str, Any]]]:
        """For each optimizer that trains the module: its Stepper's state if any, and its own.

        The optimizer's state is cut down to the module's parameters, under the module's names.
        """
        for stepper, optimizer, names in self._trainers():
            groups = [
                {**group, "params": [names[name] for name in group["params"] if name in names]}
                for group in optimizer["param_groups"]
            ]
            states = {names[n]: each for n, each in optimizer["state"].items() if n in names}
            groups = [group for group in groups if group["params"]]
            yield stepper, {"state": states, "param_groups": groups}

    def buffer_averages(self) -> dict[str, LazyTensor]:
        """The EMA that a Stepper has kept, for each of `tensors` that is a float buffer."""
        found: dict[str, LazyTensor] = {}
        for stepper, _, names in self._trainers():
            if saved := (stepper or {}).get("buffer_averages"):
                theirs, own = next(iter(names.items()))
                prefix, values = theirs.removesuffix(own), saved["values"]
                found |= {
                    key: values[prefix + key] for key in self.tensors if prefix + key in values
                }
        return {key: each for key, each in found.items() if each.shape == self.tensors[key].shape}

    def _trainers(self) -> Iterator[tuple[Any, Mapping[str, Any], Mapping[str, str]]]:
        for entry, kind in self._saved.manifest.entries.items():
            if kind not in ("stepper", "optimizer"):
                continue
            state = self._saved.state(f"state/{entry}", lazily=True)
            stepper, optimizer = (state, state["optimizer"]) if kind == "stepper" else (None, state)
            if optimizer and (names := self._names_in(entry, optimizer)):
                yield stepper, optimizer, names

    def _parameter_states(self) -> dict[str, Mapping[str, Any]]:
        """The optimizer's state for each of `tensors` that has any."""
        states = (each for _, optimizer in self.optimizers() for each in optimizer["state"].items())
        keyed = {self.notes["aliases"].get(name, name): state for name, state in states}
        return {
            key: state
            for key, state in keyed.items()
            if key in self.tensors and type(state) is dict
        }

    def masters(self) -> dict[str, LazyTensor]:
        if "zero" in self._saved.manifest.entries.values():
            is_run = self.notes.get("is_engines", self._entry == self._saved.main_module)
            theirs = self._saved.engine.masters() if is_run else {}
            return {self.notes["aliases"].get(name, name): each for name, each in theirs.items()}
        masters = {}
        for key, state in self._parameter_states().items():
            hidden = [state[n] for n in ("remainder", "master", "master_copy") if n in state]
            if hidden and hidden[0].shape == self.tensors[key].shape:
                masters[key] = _master(self.tensors[key], hidden[0])
        return masters

    def consolidated(self) -> LazyFiles:
        """The whole files of a sharded module, to be streamed from its shards."""
        if self.layout is not None and not self._record["written"]:
            files = library_files(self.layout, self.tensors, base.MAX_SHARD_SIZE)
            return {self._record["folder"] + name: each for name, each in files.items()}
        is_apart = is_sharded(WEIGHTS, self._saved.manifest.files) or "in_engine" in self.notes
        is_plain = self._entry == "model" and self.layout is None
        return {WEIGHTS: TensorFile(self.tensors, {})} if is_plain and is_apart else {}

    @property
    def is_bare_adapter(self) -> bool:
        """Whether this is a PEFT adapter whose checkpoint records no layout."""
        is_top = self._entry == "model" and not self._record
        return is_top and ADAPTER_CONFIG in self._saved.manifest.files

    def _names_in(self, entry: str, optimizer: Mapping[str, Any]) -> Mapping[str, str]:
        """The module's name for each of its parameters, by the name that `entry` has for it."""
        theirs = [str(name) for group in optimizer["param_groups"] for name in group["params"]]
        is_main = self._entry == self._saved.main_module
        names = migrations.trained_by(self.notes, self._entry, entry, theirs, is_main=is_main)
        return {name: names[name] for name in theirs if name in names}

    @cached_property
    def _record(self) -> dict[str, Any]:
        if (name := layout_file(self._entry)) not in self._saved.manifest.files:
            return {}
        record = dict(load_json(path := self._saved.folder / name, limits.INDEX_BYTES))
        parts = [part for parts in record["written"].values() for part in parts]
        for listed in (record["folder"] or ".", *record["companions"], *record["files"], *parts):
            inside(self._saved.folder, listed, path)  # an export reads and writes by these names
        return record


def _master(weight: LazyTensor, hidden: LazyTensor) -> LazyTensor:
    """As the optimizer would load it: a stale master yields to its weight."""

    def load(weights: torch.Tensor, rest: torch.Tensor) -> torch.Tensor:
        if rest.is_floating_point():
            return unless_stale(rest, weights)
        return weight_format(weights.dtype, 16 + 8 * rest.element_size()).load([weights, rest])

    return Derived(weight.shape, torch.float32, [weight, hidden], load)
