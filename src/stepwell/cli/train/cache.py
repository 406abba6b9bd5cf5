"""A corpus's tokens in a file, so that data may be larger than memory and is tokenised once."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import IO, Any

import numpy as np
import torch
import xxhash
from filelock import FileLock
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from stepwell import StepwellError, __version__
from stepwell.cli.console import say, size
from stepwell.cli.train.chat import Template
from stepwell.cli.train.corpus import Conversation, Corpus, builtin_documents
from stepwell.cli.train.sources import cache_folder
from stepwell.cli.train.tokens import Stream, document_tokens, tokenise

_TOKEN = np.dtype("<i4")
_SMALLEST_CACHED = 2**20
_READING = 2
"""Raised whenever the same data comes to give other tokens."""


class TokenFile:
    """Read, not mapped: mapped pages would count towards the process's memory."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._count = file.seek(0, os.SEEK_END) // _TOKEN.itemsize

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, span: slice, /) -> Tensor:
        start, stop, _ = span.indices(self._count)
        self._file.seek(start * _TOKEN.itemsize)
        data = self._file.read(max(stop - start, 0) * _TOKEN.itemsize)
        return torch.from_numpy(np.frombuffer(data, _TOKEN).astype(np.int32))


@contextmanager
def tokens_of(corpus: Corpus | None, tokenizer: PreTrainedTokenizerBase) -> Iterator[Stream]:
    """None is Python's manual. Small data is tokenised at each start, and leaves nothing behind."""
    if corpus is None:
        yield tokenise(builtin_documents(), tokenizer)
        return
    with ExitStack() as stack:
        file: IO[bytes]
        try:
            total = sum(source.path.stat().st_size for source in corpus.files)
            if total < _SMALLEST_CACHED:
                file = stack.enter_context(TemporaryFile())
                _write(corpus, tokenizer, file)
            else:
                file = stack.enter_context(_cached(corpus, tokenizer, total).open("rb"))
        except OSError as cause:
            raise StepwellError(
                f"cannot tokenise {corpus.name}: {cause}. Tokens take 4 bytes each; to keep them "
                "elsewhere, set HF_DATASETS_CACHE to a folder with room"
            ) from cause
        yield TokenFile(file)


def _cached(corpus: Corpus, tokenizer: PreTrainedTokenizerBase, total: int) -> Path:
    """One rank writes the file, while the others that share the folder wait."""
    path = cache_folder() / f"{_key(corpus, tokenizer)}.tokens"
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            say(f"tokenising {size(total)} into {path}")
            draft = path.with_suffix(".partial")
            try:
                with draft.open("wb") as file:
                    _write(corpus, tokenizer, file)
                    os.fsync(file.fileno())
                draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)
    return path


def _key(corpus: Corpus, tokenizer: PreTrainedTokenizerBase) -> str:
    """From the files' bytes, not their dates, so that changed data never meets old tokens."""
    libraries = [version(name) for name in ("datasets", "transformers", "tokenizers")]
    with TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        saved = [_hash(path) for path in sorted(Path(folder).rglob("*")) if path.is_file()]
    data = [(source.suffix, _hash(source.path)) for source in corpus.files]
    parts = [__version__, _READING, libraries, saved, data, corpus.column]
    return xxhash.xxh3_128_hexdigest(repr(parts).encode())


def _hash(path: Path) -> str:
    algorithm: Any = xxhash.xxh3_128
    with path.open("rb") as file:
        return str(hashlib.file_digest(file, algorithm).hexdigest())


def _write(corpus: Corpus, tokenizer: PreTrainedTokenizerBase, file: IO[bytes]) -> None:
    rest = iter(corpus)
    first = next(rest, ())
    items: Iterator[Any] = chain([first], rest)  # a corpus has only one kind
    if isinstance(first, Conversation):
        parts: Iterator[Tensor] = map(Template(tokenizer).tokens, items)
    else:
        parts = document_tokens(items, tokenizer)
    for part in parts:
        file.write(part.numpy().astype(_TOKEN).tobytes())
    if not file.tell():
        raise StepwellError(
            f"{corpus.name} has no text: it is empty or blank; give a file that has"
        )
    file.flush()
