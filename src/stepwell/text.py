"""Reading text files as people save them."""

import codecs
import os
from pathlib import Path

from stepwell.errors import StepwellError

# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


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

    encoding = next((name for mark, name in _MARKS.items() if data.startswith(mark)), "utf-8")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as cause:
        line = data.count(b"\n", 0, cause.start) + 1
        raise error(
            f"{path}, line {line}: byte {data[cause.start]:#04x} is not valid "
            f"{encoding.removesuffix('-sig').upper()}; save the file as UTF-8"
        ) from cause
    if "\0" in text:
        raise error(
            f"{path} holds NUL bytes, so it is binary or UTF-16 without a byte-order mark; "
            "save it as UTF-8 text"
        )
    return text.replace("\r\n", "\n").replace("\r", "\n")
