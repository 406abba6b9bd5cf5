"""Reading text files as people save them."""

import json
import os
from pathlib import Path

from stepwell.errors import StepwellError


def read_text(
    path: str | os.PathLike[str], error: type[StepwellError], max_bytes: int | None = None
) -> str:
    """The file's text with `\\n` line ends: UTF-8, or whatever its byte-order mark says.

    Any failure is raised as `error`.
    """
    try:
        with Path(path).open("rb") as file:
            data = file.read(-1 if max_bytes is None else max_bytes + 1)
    except OSError as cause:
        raise error(f"cannot read {path}: {cause.strerror}; check the path") from cause
    if max_bytes is not None and len(data) > max_bytes:
        raise error(f"{path} is over the limit of {max_bytes:,} bytes; is it the right file?")

    return decoded(data, path, error)


def decoded(data: bytes, path: object, error: type[StepwellError]) -> str:
    """As `read_text`, for bytes that came from `path`."""
    encoding = json.detect_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as cause:
        line = data.count(b"\n", 0, cause.start) + 1
        raise error(
            f"{path}, line {line}: byte {data[cause.start]:#04x} is not valid "
            f"{encoding.removesuffix('-sig').upper()}; save the file as UTF-8"
        ) from cause
    if "\0" in text or encoding.endswith(("-le", "-be")):  # a guess, made without a mark
        raise error(
            f"{path} holds NUL bytes, so it is binary or UTF-16 without a byte-order mark; "
            "save it as UTF-8 text"
        )
    return text.replace("\r\n", "\n").replace("\r", "\n")
