"""Saving a module: in its library's layout where it has one, and always so that it resumes."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from torch import Tensor, nn

from stepwell.checkpoint.entries.base import Entry, Restore, state_files
from stepwell.checkpoint.entries.weights import place, prepare_weights
from stepwell.checkpoint.format.tensors import Files, check_storable
from stepwell.checkpoint.format.text import dump_json
from stepwell.checkpoint.layouts import base, peft, transformers
from stepwell.checkpoint.layouts.base import WEIGHTS, Layout, Weights, layout_file, own_file
from stepwell.checkpoint.layouts.frozen import UNCHECKED, Frozen, examine, is_watched, toggled
from stepwell.checkpoint.layouts.libraries import layout_of
from stepwell.checkpoint.layouts.module_state import ModuleState
from stepwell.checkpoint.layouts.pieces import Arrangement, arranged, inverse, names_in
from stepwell.compat.adapters import hidden_state, load_hidden_state
from stepwell.compat.fsdp1 import unflattened
from stepwell.compat.modules import original_classes
from stepwell.distributed.topology import Topology
from stepwell.errors import CheckpointError, listing, warn
from stepwell.names import names_of, unwrap
from stepwell.recipe.roles import embeddings, not_decayed
from stepwell.stepper.parameters import set_trainable

_RESERVED = re.compile(r"state|weights|shards|ranks|layouts|modules|latest|global_step\d+")
"""The names at the top of a checkpoint that are not free for a module's folder."""


@dataclass(frozen=True)
class ModuleEntry(Entry):
    kind: ClassVar[str] = "module"
    target: nn.Module
    trainable_only: bool | None = None
    """Whether to leave out unchanged frozen tensors. None does so for a model with adapters."""
    in_engine: bool = False
    """Whether DeepSpeed runs it. Under ZeRO-3 the weights are then only in the engine's shards."""
    main: nn.Module | None = None
    """The entry "model", whose adapters have the first claim on the names of folders."""
    optimizers: Mapping[str, Mapping[Tensor, str]] = field(default_factory=dict)
    """For each optimizer and Stepper in the state, the names that it has for parameters."""
    topology: Topology | None = None

    def watch(self, *, has_begun: bool) -> None:
        """Note the frozen tensors as they are now, so that a save can tell which have changed."""
        toggled(self.target)
        if not is_watched(self.target) and self._leaves_out:
            with unflattened(self.target):
                state = ModuleState(self.target)
                is_late = has_begun and not peft.adapters_of(state.module)
                examine(state, self.topology, is_late=is_late)

    def collect(self) -> Files:
        with unflattened(self.target):
            return self._files()

    def _files(self) -> Files:
        state = ModuleState(self.target)
        adapters, hollow = peft.adapters_of(state.module), state.hollow
        if hollow and not self.in_engine:
            raise CheckpointError(
                f"cannot save {self.name!r}: {listing(hollow)} are ZeRO-3's empty placeholders; "
                "put the Stepper or the DeepSpeed engine in the state"
            )
        frozen = (
            examine(state, self.topology)
            if self._leaves_out or adapters
            else Frozen({}, set(), set())
        )
        left_out = frozen.unchanged if self._leaves_out and not hollow else {}
        layout = self._layout(state, frozen) if adapters or not left_out else None
        needed = layout.names if layout else set()
        needed |= {
            state.aliases.get(n, n) for n in state.tensors if peft.is_adapters_own(n, adapters)
        }
        left_out = {
            n: mark for n, mark in left_out.items() if state.aliases.get(n, n) not in needed
        }
        if unchecked := [name for name, mark in left_out.items() if mark == UNCHECKED]:
            warn(
                f"the frozen {listing(unchecked)} of {self.name!r} are offloaded, or sharded in a "
                "quantised form, so a resume cannot tell if they have changed; load the same base"
            )
        aliases = {name: first for name, first in state.aliases.items() if name not in left_out}
        kept = {n: t for n, t in state.tensors.items() if n not in left_out and n not in aliases}

        notes = {"aliases": aliases, "extra": state.extra, **self._about_training()}
        if trainable := toggled(self.target):
            notes["trainable"] = trainable
        if left_out:
            notes["frozen"] = left_out
        if adapters:
            notes["adapter"] = hidden_state(state.module)
            notes |= {"adapters": list(adapters), "active_adapters": peft.in_use(state.module)}
            altered = {state.aliases.get(n, n) for n in frozen.changed | frozen.trained}
            notes["beyond_adapter"] = sorted(altered - needed)
        if hollow:
            notes["in_engine"], kept = {name: name for name in kept}, {}
        kept |= state.computed
        check_storable(kept, self.name)

        files: Files = {}
        if layout is not None:
            files, kept = self._library_files(layout, kept, now=not state.is_sharded)
        if self.name == "model" and layout is None and not left_out and not hollow:
            files[WEIGHTS] = kept
        elif kept:
            files[own_file(self.name)] = kept
        if buffers := state.unlisted_buffers():
            unlisted = {
                "buffers": buffers,
                "settings": transformers.position_settings(state.module),
            }
            files |= state_files(f"{self.stem(0)}/buffers", unlisted)
        return files | state_files(self.stem(0), notes)

    def prepare(self, state: Weights) -> Restore:
        with unflattened(self.target):
            load = prepare_weights(self.target, state, self.topology)

        @unflattened(self.target)
        def restore() -> None:
            if not (state.resumes and self.in_engine):
                load()
            if state.hidden:
                load_hidden_state(unwrap(self.target), state.hidden, resumed=state.resumes)
            for name, tensors in state.for_peft.items():
                peft.load_adapter(unwrap(self.target), name, tensors)
            self._load_unlisted(state)
            for param, name in names_of(self.target).items() if state.trainable else ():
                set_trainable(param, state.trainable.get(name, param.requires_grad))
            toggled(self.target, also=state.trainable)

        return restore

    def _load_unlisted(self, state: Weights) -> None:
        """A model built on the meta device has no values in the buffers that its state dict lacks.

        They follow from its settings, so those of a model with other settings stay as they are.
        Without a config, only a run that goes on is taken to have the same.
        """
        if not state.unlisted:
            return
        settings = transformers.position_settings(unwrap(self.target))
        if settings == state.unlisted["settings"] and (state.resumes or settings is not None):
            saved = state.unlisted["buffers"]
            for name, buffer in ModuleState(self.target).unlisted_buffers().items():
                if name in saved and saved[name].shape == buffer.shape:
                    place(saved[name], buffer)

    def _about_training(self) -> dict[str, Any]:
        """What an export needs to match the module with its optimizer, without either at hand."""
        names, exempt = names_of(self.target), not_decayed(unwrap(self.target), "biases_and_norms")
        trained_by = {
            entry: {theirs[param]: name for param, name in names.items() if param in theirs}
            for entry, theirs in self.optimizers.items()
        }
        decayed = {
            name: param not in exempt for param, name in names.items() if param.requires_grad
        }
        notes = {"trained_by": trained_by, "decayed": decayed, "is_engines": self.in_engine}
        notes["embeddings"] = sorted(
            names[p] for p in embeddings(unwrap(self.target)) if p in names
        )
        return notes if len(decayed) == len(names) else notes | {"order": list(names.values())}

    @property
    def _leaves_out(self) -> bool:
        if self.trainable_only is None:
            return bool(peft.adapters_of(unwrap(self.target)))
        return self.trainable_only

    @property
    def _folder(self) -> str:
        if self.name == "model":
            return ""
        taken: Collection[str] = () if self.main is None else peft.adapters_of(unwrap(self.main))
        is_free = not (_RESERVED.fullmatch(self.name) or "." in self.name or self.name in taken)
        return f"{self.name}/" if is_free else f"modules/{self.name}/"

    def _layout(self, state: ModuleState, frozen: Frozen) -> Layout | None:
        """None, with a warning, if the library fails: that must not cost the run its checkpoint."""
        try:
            with original_classes(state.module):
                return layout_of(state, frozen.trained)
        except Exception as error:  # noqa: BLE001 (a library may raise anything; it is reported)
            warn(
                f"{self.name!r} is saved and will resume, but from_pretrained cannot open it, as "
                f"its library failed to lay it out ({type(error).__name__}: {error}); resume it "
                "into the model, and save that in a form that the library takes"
            )
            state.computed.clear()
            return None

    def _library_files(
        self, layout: Layout, tensors: Mapping[str, Tensor], *, now: bool
    ) -> tuple[Files, dict[str, Tensor]]:
        """The files, and the tensors that cannot be read back from them.

        Unless `now`, only the configs are written. The weights are laid out later, from the shards.
        """
        folder, rest = self._folder, dict(tensors)
        files: Files = {folder + name: content for name, content in layout.companions.items()}
        written: dict[str, list[str]] = {}
        shapes: dict[str, tuple[int, ...]] = {}
        for path, file in layout.files.items() if now else ():
            moved = (each for each in file.tensors.values() if isinstance(each, Arrangement))
            sources = {
                n: tensors[n].detach().contiguous() for n in set().union(*map(names_in, moved))
            }
            shapes |= {name: tuple(tensor.shape) for name, tensor in sources.items()}
            sources = {**tensors, **sources}
            chosen = {key: arranged(source, sources) for key, source in file.tensors.items()}
            parts = base.split(folder + path, chosen, file.metadata, base.MAX_SHARD_SIZE)
            written[path] = [name for name in parts if name.endswith(".safetensors")]
            files |= parts
            for name in inverse(file.tensors, shapes):
                rest.pop(name, None)
        record = layout.to_json() | {"folder": folder, "written": written, "shapes": shapes}
        files[layout_file(self.name)] = dump_json(record, layout_file(self.name))
        return files, rest
