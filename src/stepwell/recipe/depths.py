"""How many layers below the top each parameter is, for layer-wise decay (Clark et al. 2020).

It goes by names alone, so the stages of a pipeline can put theirs together.

- A stack is a numbered container, and its elements are blocks. An element that holds a stack of
  like blocks itself, as a stage of a Swin or a ResNet does, stands for those.
- A tower is the part of the model around some stacks, such as CLIP's text model.
- What precedes a tower's first block, and any embedding, is one more layer below that block. What
  follows the last block is the top, but as in timm, an image model's final `norm` goes with that
  block.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

Path = tuple[str, ...]

_STACK_NAMES = frozenset({"blocks", "layers"})


class Named(NamedTuple):
    """A parameter, in the model's order."""

    stage: int
    name: str
    is_embedding: bool


def depths_of(params: Sequence[Named]) -> dict[Named, int]:
    paths = {param: tuple(param.name.split(".")) for param in params if not param.is_embedding}
    blocks = _blocks(paths.values())
    parents = {_parent(block) for block in blocks.values()}
    roots = sorted({_root(parent, parents) for parent in parents}, key=len, reverse=True)
    towers: dict[Path | None, list[Named]] = defaultdict(list)
    for param in params:
        path = tuple(param.name.split("."))
        towers[next((root for root in roots if path[: len(root)] == root), None)].append(param)

    depths: dict[Named, int] = {}
    for members in towers.values():
        numbers: dict[tuple[int, Path], int] = {}
        levels = {}
        for param in members:
            if (block := blocks.get(paths.get(param, ()))) is not None:
                levels[param] = numbers.setdefault((param.stage, block), len(numbers) + 1)
            else:  # between two blocks it goes with the next, as a stage's downsampling does
                levels[param] = len(numbers) + 1 if numbers and not param.is_embedding else 0
        reads_images = not any(param.is_embedding for param in members)
        for param, level in levels.items():
            is_norm = reads_images and paths[param][-2:][0].startswith("norm")
            is_final_norm = is_norm and level > len(numbers) and "head" not in paths[param]
            depths[param] = len(numbers) + 1 - level + is_final_norm if numbers else 0
    shared = (param for param in towers.get(None, ()) if param.is_embedding)
    return depths | dict.fromkeys(shared, max(depths.values(), default=0))


def _blocks(paths: Iterable[Path]) -> dict[Path, Path]:
    """The block of each parameter that is in one."""
    numbered = {path: at for path in paths if (at := _first_number(path, 0)) is not None}
    children: dict[Path, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for path in numbered:
        for at in range(len(path) - 2):  # so a block has modules inside, and is no bare layer
            if path[at].isdecimal():
                children[path[:at]][path[at]].add(path[at + 1])

    def is_stack(container: Path) -> bool:
        """A Sequential of bare layers, such as a head, is none beside a stack of real blocks."""
        return container in children or not children or not _STACK_NAMES.isdisjoint(container[-1:])

    def has_like_blocks(container: Path) -> bool:
        is_named = container[-1] in _STACK_NAMES or container[-1].isdecimal()
        return (
            is_named
            and container in children
            and bool(set.intersection(*children[container].values()))
        )

    blocks = {}
    for path, at in numbered.items():
        if is_stack(path[:at]):
            while (inner := _first_number(path, at + 1)) is not None and has_like_blocks(
                path[:inner]
            ):
                at = inner
            blocks[path] = path[: at + 1]
    # What a stage has beside its blocks is in no block.
    stages = {block[:end] for block in blocks.values() for end in range(len(block))}
    return {path: block for path, block in blocks.items() if block not in stages}


def _first_number(path: Path, start: int) -> int | None:
    return next((at for at in range(start, len(path) - 1) if path[at].isdecimal()), None)


def _parent(block: Path) -> Path:
    """The module that has the block's outermost stack."""
    first = next(at for at, part in enumerate(block) if part.isdecimal())
    return block[: max(0, first - 1)]


def _root(parent: Path, parents: set[Path]) -> Path:
    """The largest module around `parent` that has no other module's stacks."""
    others = [other for other in parents if other[: len(parent)] != parent]
    ends = range(len(parent) + 1)
    return next(parent[:end] for end in ends if all(o[:end] != parent[:end] for o in others))
