"""From documents to a stream of tokens, and from the stream to sequences.

Streams and sequences are tensors of int32. A token that the model reads but is not trained to
write, such as one of a prompt, is stored as `as_context(token)`, which is below `IGNORED`.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, Self

import torch
import xxhash
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedTokenizerBase

from stepwell import StepwellError
from stepwell.cli.train.corpus import Document

IGNORED = -100
"""The label that transformers' losses leave out. It pads a sequence."""
HELD_OUT_SHARE = 0.05
HELD_OUT_MOST = 2**14
BLOCK = 2**18
"""How many characters are tokenised, or tokens scanned, at a time."""

Batch = dict[str, Tensor]

_FEWEST_TOKENS = 40
_PIECE = 2**16
_WORD_END = re.compile(r"(?<=\S)\s")


class Stream(Protocol):
    """A flat tensor, or a file that is read like one."""

    def __len__(self) -> int: ...
    def __getitem__(self, span: slice, /) -> Tensor: ...


class Sequences(Protocol):
    """The rows to train on, of at most `length` tokens each."""

    @property
    def length(self) -> int: ...
    def __len__(self) -> int: ...
    def __getitem__(self, row: int, /) -> Tensor: ...

    def scan(self) -> Iterator[Tensor]:
        """All the rows in order, in blocks of a bounded size."""


class Summary(NamedTuple):
    targets: int
    highest_token: int
    digest: str

    @classmethod
    def of(cls, sequences: Sequences) -> Self:
        digest, targets, highest = xxhash.xxh3_64(), 0, 0
        for block in sequences.scan():
            digest.update(block.contiguous().numpy().data)
            targets += count_targets(batch := _as_batch(block))
            highest = max(highest, int(batch["input_ids"].max()))
        return cls(targets, highest, digest.hexdigest())


def as_context(tokens: Tensor) -> Tensor:
    """Its own inverse."""
    return IGNORED - 1 - tokens


def collate(rows: list[Tensor]) -> Batch:
    """Padding is only ever at the end, where causal attention keeps it from mattering."""
    return _as_batch(pad_sequence(rows, batch_first=True, padding_value=IGNORED).long())


def _as_batch(rows: Tensor) -> Batch:
    is_context = rows < IGNORED
    inputs = torch.where(is_context, as_context(rows), rows.clamp(min=0))
    return {"input_ids": inputs, "labels": rows.masked_fill(is_context, IGNORED)}


def count_targets(batch: Batch) -> int:
    """How many tokens a batch predicts."""
    return int((batch["labels"][:, 1:] != IGNORED).sum())


def tokenise(documents: Iterable[str], tokenizer: PreTrainedTokenizerBase) -> Tensor:
    return torch.cat(list(document_tokens(([text] for text in documents), tokenizer)))


def document_tokens(
    documents: Iterable[Document], tokenizer: PreTrainedTokenizerBase
) -> Iterator[Tensor]:
    """One stream, with the tokenizer's end-of-text token after each document."""
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    for batch in _batches(piece for document in documents for piece in _pieces(document)):
        texts = [text for text, _ in batch]
        rows = tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
        ids = [i for row, (_, last) in zip(rows, batch, strict=True) for i in row + end * last]
        yield torch.tensor(ids, dtype=torch.int32)


def _pieces(document: Document) -> Iterator[tuple[str, bool]]:
    """A tokenizer needs many times its text's size, so long documents are cut between words.

    The cuts are part of a run's data: moving them would keep saved runs from resuming.
    """
    text, start, was_cut = "", 0, False
    for block in document:
        searched = len(text) - start
        text, start = text[start:] + block, 0
        while cut := _WORD_END.search(text, max(start + _PIECE, searched)):
            yield text[start : cut.start()], False
            start, was_cut = cut.start(), True
    if was_cut or text.strip():
        yield text[start:], True


def _batches(pieces: Iterable[tuple[str, bool]]) -> Iterator[list[tuple[str, bool]]]:
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        if (size := size + len(piece[0])) >= BLOCK:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


@dataclass(frozen=True)
class Packed:
    """The stream's first `count` tokens, cut into sequences.

    Neighbours share a token, so that every token but the first is predicted once.
    """

    tokens: Stream
    count: int
    length: int

    def __len__(self) -> int:
        return -(-(self.count - 1) // (self.length - 1))

    def __getitem__(self, row: int) -> Tensor:
        return self._run(row, 1)[0]

    def scan(self) -> Iterator[Tensor]:
        rows = max(1, BLOCK // self.length)
        return (self._run(first, rows) for first in range(0, len(self), rows))

    def _run(self, first: int, rows: int) -> Tensor:
        stride = self.length - 1
        tokens = self.tokens[first * stride : min((first + rows) * stride + 1, self.count)]
        padded = torch.nn.functional.pad(tokens, (0, -(len(tokens) - 1) % stride), value=IGNORED)
        return padded.unfold(0, self.length, stride)

    def split(self) -> tuple[Self, Self]:
        """The sequences to train on, and those held out from the stream's end."""
        if self.count < _FEWEST_TOKENS:
            raise StepwellError(
                f"the data has only {self.count} tokens; give --data at least {_FEWEST_TOKENS}"
            )
        held = min(int(self.count * HELD_OUT_SHARE), HELD_OUT_MOST)
        held_out = replace(self, tokens=self.tokens[self.count - held :], count=held)
        return replace(self, count=self.count - held), held_out
