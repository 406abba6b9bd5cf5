"""A loop over blocks, cut into several loops where it would wait: for a maximum or a quotient.

Packing a block is one long chain: the second moment, its maximum, the first moment in those units,
its maximum, and the codes. A processor cannot look far enough ahead to work on the next block
meanwhile. So each stage of the chain walks a short strip of blocks before the next stage begins,
and leaves its values on the stack.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

I64 = ir.IntType(64)

STRIP = 16
"""The most blocks in a strip."""


class Builder(ir.IRBuilder):  # type: ignore[misc]
    """Emits one stage of a strip's loop. The first stage's also emits all code around it."""

    def __init__(self, block: Any, earlier: Builder | None = None) -> None:
        super().__init__(block)
        self.depth: int = 0 if earlier is None else earlier.depth + 1
        self.turn: Any = None
        """Within a strip, the number of the block at hand."""
        self.ends_at_quotients = False
        """This pays only if much work follows, which would otherwise queue up behind them."""
        self._later: Builder | None = None
        self._taken: dict[int, Any] = {}

    @contextmanager
    def strip(self, blocks: Any) -> Iterator[None]:
        """Repeat the code for 1 to `STRIP` blocks, stage by stage."""
        before, block = self.block, self.append_basic_block()
        self.branch(block)
        self.position_at_end(block)
        self._begin(before)
        yield
        stage, done = self, self.append_basic_block()
        while stage._later is not None:
            stage._end(blocks, stage._later.block)
            stage = stage._later
        stage._end(blocks, done)
        self.position_at_end(done)
        self.turn = self._later = None

    def next_stage(self) -> Builder:
        """Outside a strip there is only one."""
        if self.turn is not None and self._later is None:
            self._later = Builder(self.append_basic_block(), self)
            self._later._begin(self.block)
        return self._later or self

    def taken(self, value: Any, source: Builder) -> Any:
        """What `source` has made of the same block."""
        if source is self or not isinstance(value, ir.Instruction) or value.parent != source.block:
            return value
        if id(value) not in self._taken:
            slots = source.on_stack(value.type, STRIP)
            source.store(value, source.gep(slots, [source.turn]))
            self._taken[id(value)] = self.load(self.gep(slots, [self.turn]))
        return self._taken[id(value)]

    def on_stack(self, kind: Any, count: int = 1) -> Any:
        with self.goto_entry_block():
            return self.alloca(kind, count)

    def _begin(self, before: Any) -> None:
        self.turn = self.phi(I64)
        self.turn.add_incoming(I64(0), before)

    def _end(self, blocks: Any, following: Any) -> None:
        self.turn.add_incoming(turn := self.add(self.turn, I64(1)), self.block)
        self.cbranch(self.icmp_signed("<", turn, blocks), self.block, following)
