"""Reading text files as people save them."""

import io
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from stepwell.errors import StepwellError


def read_text(
    path: str | os.PathLike[str], error: type[StepwellError], max_bytes: int | None = None
) -> str:
    """A whole file, as `lines_of` reads it. Any failure is raised as `error`."""
    with opened(path, path, error) as file:
        data = file.read(-1 if max_bytes is None else max_bytes + 1)
    if max_bytes is not None and len(data) > max_bytes:
        raise error(f"{path} is over the limit of {max_bytes:,} bytes; is it the right file?")
    return decoded(data, path, error)


def decoded(data: bytes, name: object, error: type[StepwellError]) -> str:
    return "".join(lines_of(io.BufferedReader(io.BytesIO(data)), name, error))


@contextmanager
def opened(
    path: str | os.PathLike[str], name: object, error: type[StepwellError]
) -> Iterator[io.BufferedReader]:
    try:
        with Path(path).open("rb") as file:
            yield file
    except OSError as cause:
        raise error(f"cannot read {name}: {cause.strerror}; check the path") from cause


def lines_of(
    file: io.BufferedReader, name: object, error: type[StepwellError], longest: int = -1
) -> Iterator[str]:
    """UTF-8, UTF-16 or UTF-32, with `\\n` line ends. A line over `longest` comes in parts."""
    number = 1
    try:
        with io.TextIOWrapper(file, json.detect_encoding(file.peek(4))) as text:
            while line := text.readline(longest):
                if "\0" in line:
                    raise error(f"{name} holds NUL bytes, so it is not text; is it the right file?")
                yield line
                number += line.endswith("\n")
    except UnicodeDecodeError as cause:
        number += cause.object.count(b"\n", 0, cause.start)
        raise error(
            f"{name}, line {number}: byte {cause.object[cause.start]:#04x} is not valid "
            f"{cause.encoding.upper()}; save the file as UTF-8"
        ) from cause
