"""A module as a checkpoint holds it: its tensors by name, and the files that its library opens."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from stepwell import migrations
from stepwell.checkpoint.format.lazy import LazyTensor
from stepwell.checkpoint.format.shards import index_file
from stepwell.checkpoint.format.tensors import TensorFile
from stepwell.checkpoint.format.text import load_json
from stepwell.checkpoint.layouts import base
from stepwell.checkpoint.layouts.base import WEIGHTS, Layout, Weights, layout_file, own_file
from stepwell.checkpoint.layouts.module_state import COMPUTED
from stepwell.checkpoint.layouts.pieces import arranged_lazily, inverse
from stepwell.checkpoint.saved import Trained
from stepwell.checkpoint.stores.paths import check_name
from stepwell.stepper import averages

if TYPE_CHECKING:
    from stepwell.checkpoint.native import NativeRun

LazyFiles = dict[str, TensorFile[LazyTensor] | bytes]


def library_files(layout: Layout, tensors: Mapping[str, LazyTensor], limit: int) -> LazyFiles:
    """Each file of weights and any index, to be streamed from the module's `tensors`."""
    files: LazyFiles = {}
    for path, file in layout.files.items():
        chosen = {key: arranged_lazily(source, tensors) for key, source in file.tensors.items()}
        files |= base.split(path, chosen, file.metadata, limit)
    return files


class StoredModule:
    def __init__(self, saved: "NativeRun", entry: str) -> None:
        self._saved, self._entry = saved, entry

    @cached_property
    def notes(self) -> dict[str, Any]:
        saved = self._saved
        has_engine = "zero" in saved.entries.values() and self._entry == saved.main_module
        return migrations.module_notes(saved.state(f"state/{self._entry}"), has_engine=has_engine)

    @cached_property
    def layout(self) -> Layout | None:
        """None for a module of no library, or if the checkpoint records none."""
        if not (record := self._record):
            return None
        paths = {name: self._saved.file(record["folder"] + name) for name in record["companions"]}
        return Layout.from_json(record, {name: path.read_bytes() for name, path in paths.items()})

    @cached_property
    def tensors(self) -> dict[str, LazyTensor]:
        """By the module's names, with those that its library computed; or else by the file's."""
        saved, record = self._saved, self._record
        tensors = dict(saved.tensors(own_file(self._entry)))
        if (keys := self.notes.get("in_engine")) is not None:  # under ZeRO-3
            theirs = saved.engine.weights().tensors
            return tensors | {key: theirs[name] for key, name in keys.items()}
        if not record:
            tops = migrations.UNRECORDED_WEIGHTS if self._entry == "model" else ()
            return {key: t for name in tops for key, t in saved.tensors(name).items()} | tensors
        files = Layout.from_json(record, {}).files
        for path, parts in record["written"].items():
            found = {key: t for part in parts for key, t in saved.tensors(part).items()}
            sources = inverse(files[path].tensors, record["shapes"])
            tensors = {
                name: arranged_lazily(each, found) for name, each in sources.items()
            } | tensors
        return tensors

    def weights(self, *, resumes: bool = False) -> Weights:
        tensors = {name: t for name, t in self.tensors.items() if not name.startswith(COMPUTED)}
        notes = self.notes
        frozen, hidden = notes.get("frozen", {}), notes.get("adapter", {})
        weights = Weights(tensors, notes["aliases"], notes["extra"], frozen, hidden)
        return (
            replace(weights, trainable=notes.get("trainable", {}), resumes=True)
            if resumes
            else weights
        )

    def optimizers(self, *, tensors: bool = True) -> Iterator[Trained]:
        for stepper, optimizer, names in self._trainers(tensors=tensors):
            groups = [
                {**group, "params": [names[name] for name in group["params"] if name in names]}
                for group in optimizer["param_groups"]
            ]
            states = {names[n]: each for n, each in optimizer["state"].items() if n in names}
            groups = [group for group in groups if group["params"]]
            yield Trained(stepper, {"state": states, "param_groups": groups})

    def buffer_averages(self) -> dict[str, LazyTensor]:
        """The EMA that a Stepper or a host has kept of each float buffer among `tensors`."""
        found: dict[str, LazyTensor] = {}
        has_hosts = averages.ENTRY in self._saved.entries
        hosts = has_hosts and self._saved.state(f"state/{averages.ENTRY}", lazily=True)
        for stepper, _, names in self._trainers():
            if saved := hosts if stepper is None else stepper.get("buffer_averages"):
                theirs, own = next(iter(names.items()))
                prefix, values = theirs.removesuffix(own), saved["values"]
                found |= {
                    key: values[prefix + key] for key in self.tensors if prefix + key in values
                }
        return {key: each for key, each in found.items() if each.shape == self.tensors[key].shape}

    def _trainers(self, *, tensors: bool = True) -> Iterator[tuple[Any, Any, Mapping[str, str]]]:
        for entry, stepper, optimizer in self._saved.every_optimizer(tensors=tensors):
            if names := self._names_in(entry, optimizer):
                yield stepper, optimizer, names

    def consolidated(self) -> LazyFiles:
        """The whole files of a sharded module, to be streamed from its shards."""
        if self.layout is not None and not self._record["written"]:
            files = library_files(self.layout, self.tensors, base.MAX_SHARD_SIZE)
            return {self._record["folder"] + name: each for name, each in files.items()}
        is_apart = self._saved.has(index_file(WEIGHTS)) or "in_engine" in self.notes
        is_plain = self._entry == "model" and self.layout is None
        return {WEIGHTS: TensorFile(self.tensors, {})} if is_plain and is_apart else {}

    def _names_in(self, entry: str, optimizer: Mapping[str, Any]) -> Mapping[str, str]:
        """The module's name for each of its parameters, by the name that `entry` has for it."""
        theirs = [str(name) for group in optimizer["param_groups"] for name in group["params"]]
        is_main = self._entry == self._saved.main_module
        names = migrations.trained_by(self.notes, self._entry, entry, theirs, is_main=is_main)
        return {name: names[name] for name in theirs if name in names}

    @cached_property
    def _record(self) -> dict[str, Any]:
        if not self._saved.has(name := layout_file(self._entry)):
            return {}
        record = dict(load_json(path := self._saved.file(name)))
        parts = [part for parts in record["written"].values() for part in parts]
        for listed in (record["folder"] or ".", *record["companions"], *record["files"], *parts):
            check_name(listed, path)  # an export reads and writes by these names
        return record
