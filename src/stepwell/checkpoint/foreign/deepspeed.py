"""DeepSpeed's ZeRO checkpoints, whose fp32 masters lie in flat vectors that the ranks share.

Stages 1 and 2 cut each group's vector into one stretch a rank. Stage 3 cuts each parameter, padded
to a multiple of the ranks, and every rank's vectors hold its pieces in order.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, Self

import torch

from stepwell.checkpoint.foreign.weights import ForeignRun
from stepwell.checkpoint.format.lazy import Assembled, LazyTensor, Part
from stepwell.checkpoint.format.pickles import check_archive, load_archive
from stepwell.checkpoint.layouts.base import Weights
from stepwell.checkpoint.stores.paths import DamagedError, Location, inside, matching
from stepwell.checkpoint.stores.reading import read_limited
from stepwell.checkpoint.stores.snapshot import Check
from stepwell.errors import CheckpointError
from stepwell.names import canonical
from stepwell.text import decoded


class DeepSpeed(ForeignRun):
    """`folder` is that of a tag, such as `global_step100`."""

    kind = "deepspeed"

    @classmethod
    def found_in(cls, folder: Location) -> Self | None:
        if _has_states(folder):
            return cls(folder)
        if (latest := folder / "latest").is_file():
            return cls(
                inside(
                    folder,
                    decoded(read_limited(latest, 4096), latest, DamagedError).strip(),
                    latest,
                )
            )
        tags = [*sorted(folder.glob("global_step*"), key=_number), folder / "pytorch_model"]
        return next((cls(tag) for tag in reversed(tags) if _has_states(tag)), None)

    @property
    def step(self) -> int | None:
        return step if isinstance(step := self._models[0].get("global_steps"), int) else None

    def checks(self) -> Sequence[Check]:
        paths = matching(self.folder, "*_states.pt")
        return [*(partial(check_archive, path) for path in paths), self.weights]

    def weights(self, entry: str | None = None) -> Weights:
        """A weight that only the masters hold is cast from its master, as the engine casts it."""
        first, masters = self._models[0], self.engine_masters()
        module = {canonical(k): v for k, v in first["module"].items() if isinstance(v, LazyTensor)}
        tensors = module | self._frozen()
        for name, master in masters.items():
            if name not in module or module[name].shape != master.shape:
                tensors[name] = master.to(module.get(name, master).dtype)
        shared = {
            canonical(k): canonical(v) for k, v in dict(first.get("shared_params", {})).items()
        }
        aliases = {name: other for name, other in shared.items() if other in tensors}
        return Weights({k: v for k, v in tensors.items() if k not in aliases}, aliases)

    def engine_masters(self, entry: str | None = None) -> Mapping[str, LazyTensor]:
        if not (groups := self._models[0].get("param_shapes")):
            return {}  # saved without ZeRO
        pieces = self._stage_3(groups) if self._is_stage_3 else self._stages_1_and_2(groups)
        masters = {}
        for name, shape, stretches in pieces:
            if sum(len(indices) for _, indices in stretches) < math.prod(shape):
                raise DamagedError(f"the optimizer shards in {self.folder} end before {name} does")
            masters[canonical(name)] = _joined(shape, stretches)
        return masters

    def _stages_1_and_2(self, groups: Sequence[Mapping[str, Any]]) -> Iterator[Any]:
        paddings = self._optimizers[0].get("param_alignment_paddings")
        for index, shapes in enumerate(groups):
            vectors = [each["single_partition_of_fp32_groups"][index] for each in self._optimizers]
            start = 0
            for place, (name, shape) in enumerate(shapes.items()):
                yield name, shape, _stretches(vectors, start, math.prod(shape))
                start += math.prod(shape) + (paddings[index][place] if paddings else 0)

    def _stage_3(self, groups: Sequence[Mapping[str, Any]]) -> Iterator[Any]:
        ranks, start = [each["fp32_flat_groups"] for each in self._optimizers], 0
        for name, shape in (pair for shapes in groups for pair in shapes.items()):
            count = -(-math.prod(shape) // len(ranks))
            yield name, shape, [s for vectors in ranks for s in _stretches(vectors, start, count)]
            start += count

    def _frozen(self) -> dict[str, LazyTensor]:
        frozen: dict[str, LazyTensor] = {}
        for name, shape in (self._models[0].get("frozen_param_shapes") or {}).items():
            pieces = [model["frozen_param_fragments"][name] for model in self._models]
            stretches = [(piece, range(piece.shape.numel())) for piece in pieces]
            frozen[canonical(name)] = _joined(shape, stretches) if self._is_stage_3 else pieces[0]
        return frozen

    @property
    def _is_stage_3(self) -> bool:
        return any(self.folder.glob("zero_pp_rank_*_model_states.pt"))

    @cached_property
    def _models(self) -> list[dict[str, Any]]:
        paths = matching(self.folder, "*_model_states.pt")
        if odd := [path for path in paths if not path.name.endswith("mp_rank_00_model_states.pt")]:
            raise CheckpointError(
                f"{odd[0]} is part of a model-parallel or mixture-of-experts checkpoint, which "
                "stepwell cannot join; use DeepSpeed's own converter"
            )
        if not self._is_stage_3:
            return [load_archive(self.folder / "mp_rank_00_model_states.pt")]
        name = "zero_pp_rank_{}_mp_rank_00_model_states.pt".format
        ranks = load_archive(self.folder / name(0))["dp_world_size"]
        return [load_archive(self.folder / name(rank)) for rank in range(ranks)]

    @cached_property
    def _optimizers(self) -> list[dict[str, Any]]:
        """Each rank's optimizer shard. Rank 0's gives their number, so a missing one is named."""
        prefix = "bf16_" if any(self.folder.glob("bf16_zero_pp_rank_*")) else ""

        def shard(rank: int) -> Any:
            path = self.folder / f"{prefix}zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"
            return load_archive(path)["optimizer_state_dict"]

        count = (first := shard(0))["partition_count"]
        return [first, *map(shard, range(1, max(count) if isinstance(count, list) else count))]


def _stretches(
    vectors: Sequence[LazyTensor], start: int, count: int
) -> list[tuple[LazyTensor, range]]:
    """Where elements `start` to `start + count` are, if `vectors` are laid end to end."""
    stretches = []
    for vector in vectors:
        if indices := range(vector.shape.numel())[max(0, start) : max(0, start + count)]:
            stretches.append((vector, indices))
        start -= vector.shape.numel()
    return stretches


def _joined(shape: Sequence[int], stretches: Sequence[tuple[LazyTensor, range]]) -> LazyTensor:
    """The stretches end to end, without the padding that follows the tensor."""
    parts, place = [], 0
    for vector, indices in stretches:
        length = min(len(indices), math.prod(shape) - place)
        parts.append(Part.run(vector, indices.start, length, place))
        place += length
    if place < math.prod(shape):
        raise ValueError("a parameter's pieces end before it does")
    return Assembled.of(shape, stretches[0][0].dtype if stretches else torch.float32, parts)


def _has_states(folder: Location) -> bool:
    return any(folder.glob("*mp_rank_*_states.pt"))


def _number(path: Location) -> int:
    return int("0" + "".join(filter(str.isdecimal, path.name)))
