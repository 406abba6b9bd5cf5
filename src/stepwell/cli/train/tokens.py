"""From documents to sequences of tokens."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from stepwell import StepwellError

IGNORED = -100
"""The label that transformers' losses leave out. It pads the last sequence."""

_HELD_OUT_SHARE = 0.05
_HELD_OUT_MOST = 2**14
_FEWEST_TOKENS = 40
_PIECE = 2**16
_WORD_END = re.compile(r"(?<=\S)\s")


def tokenise(documents: Sequence[str], tokenizer: PreTrainedTokenizerBase) -> Tensor:
    """One stream, with the tokenizer's end-of-text token after each document."""
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    pieces, parts = _pieces(documents), []
    while batch := list(islice(pieces, 64)):
        texts = [text for text, _ in batch]
        rows = tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
        ids = [i for row, (_, last) in zip(rows, batch, strict=True) for i in row + end * last]
        parts.append(torch.tensor(ids, dtype=torch.int32))
    return torch.cat(parts)


def _pieces(documents: Sequence[str]) -> Iterator[tuple[str, bool]]:
    """A tokenizer needs many times its text's size, so long documents are cut between words."""
    for document in documents:
        start = 0
        while cut := _WORD_END.search(document, start + _PIECE):
            yield document[start : cut.start()], False
            start = cut.start()
        yield document[start:], True


def split(tokens: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """The sequences to train on, and those held out from the stream's end."""
    if len(tokens) < _FEWEST_TOKENS:
        raise StepwellError(
            f"the data has only {len(tokens)} tokens; give --data at least {_FEWEST_TOKENS}"
        )
    held = min(int(len(tokens) * _HELD_OUT_SHARE), _HELD_OUT_MOST)
    return _sequences(tokens[:-held], length), _sequences(tokens[-held:], length)


def _sequences(tokens: Tensor, length: int) -> Tensor:
    """Neighbours share a token, so that every token but the first is predicted once."""
    padding = -(len(tokens) - 1) % (length - 1)
    padded = torch.nn.functional.pad(tokens, (0, padding), value=IGNORED)
    return padded.unfold(0, length, length - 1)


def count_tokens(batch: Tensor) -> int:
    """How many tokens a batch predicts."""
    return int((batch[:, 1:] != IGNORED).sum())
