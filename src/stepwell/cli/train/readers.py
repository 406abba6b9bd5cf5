"""The text or the records of one file, a part at a time."""

import csv
import glob
import io
import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from tempfile import TemporaryDirectory
from typing import Any

from stepwell import StepwellError
from stepwell.cli.train.sources import FORMATS, DataFile, datasets_library

Record = tuple[str, dict[str, Any]]
"""Where a record is, and the record."""
Choose = Callable[[Sequence[str], str], list[str]]
"""Given a table's columns and its name, picks the columns to read."""

_BLOCK = 2**18
_ROWS = 256
_LONGEST_CELL = 2**27
_VISIBLE = re.compile(r"\S")
_NOT_TEXT = re.compile(r"[\0\udc80-\udcff]")  # NUL, or a byte that could not be decoded


def text_blocks(file: DataFile, *, whole_lines: bool = False) -> Iterator[str]:
    """With `\\n` line ends, from UTF-8 or whatever a byte-order mark says."""
    line = 1
    with _open(file) as text:
        while block := text.read(_BLOCK) + (text.readline() if whole_lines else ""):
            bad = _NOT_TEXT.search(block)
            if text.encoding.endswith(("-le", "-be")) or (bad and bad[0] == "\0"):
                raise StepwellError(
                    f"{file.name} holds NUL bytes, so it is binary or UTF-16 without a byte-order "
                    f"mark; save it as UTF-8 text, or with the right suffix of {', '.join(FORMATS)}"
                )
            line += block.count("\n", 0, bad.start() if bad else None)
            if bad:
                raise StepwellError(
                    f"{file.name}, line {line}: byte {ord(bad[0]) & 0xFF:#04x} is not valid "
                    "UTF-8; save the file as UTF-8"
                )
            yield block


@contextmanager
def _open(file: DataFile) -> Iterator[io.TextIOWrapper]:
    try:
        with file.path.open("rb") as raw:
            encoding = json.detect_encoding(raw.peek(4)[:4])
            yield io.TextIOWrapper(raw, encoding, errors="surrogateescape")
    except OSError as cause:
        raise StepwellError(f"cannot read {file.name}: {cause.strerror}; check it") from cause
    except UnicodeDecodeError as cause:
        raise StepwellError(
            f"{file.name} is not valid {cause.encoding.upper()}; save the file as UTF-8"
        ) from cause


def json_records(file: DataFile) -> Iterator[Record]:
    """One list of records, as in a .json file, will also do.

    The JSON reader of `datasets` will not: it makes a date of the text "2020-01-01", and fails on
    UTF-16 and on a key that first appears late in a file.
    """
    for line, value in _json_values(file):
        is_list = isinstance(value, list)
        for item, record in enumerate(value if is_list else [value], 1):
            place = f"{file.name}, line {line}" + f", item {item}" * is_list
            if not isinstance(record, dict):
                raise StepwellError(f'{place}: this is not an object; write {{"text": "..."}}')
            yield place, record


def _json_values(file: DataFile) -> Iterator[tuple[int, Any]]:
    decoder, blocks = json.JSONDecoder(), text_blocks(file, whole_lines=True)
    text, end, line = "", 0, 1
    while True:
        match = _VISIBLE.search(text, end)
        start = match.start() if match else len(text)
        line += text.count("\n", end, start)
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as cause:
            # A value may go on in later blocks. Doubling what is read keeps a long one linear.
            wanted = 1 + (len(text) - start) // _BLOCK if cause.pos == len(text) else 0
            if more := "".join(islice(blocks, wanted)):
                text, end = text[start:] + more, 0
                continue
            if not match:
                return
            at = line + text.count("\n", start, cause.pos)
            raise StepwellError(
                f"{file.name}, line {line}: this is not JSON ({cause.msg}: line {at}); "
                "write one object a line, or name a text file .txt"
            ) from cause
        except (RecursionError, ValueError) as cause:
            fault = "is nested too deeply" if isinstance(cause, RecursionError) else "is too long"
            raise StepwellError(
                f"{file.name}, line {line}: a value {fault} to read; mend or drop the line"
            ) from None
        yield line, value
        line += text.count("\n", start, end)


def csv_records(file: DataFile, choose: Choose) -> Iterator[Record]:
    """Every cell is read as text, so that `007` and `NA` stay as they are."""
    for _ in text_blocks(file):  # which names the line of a wrong byte
        pass
    with _open(file) as text:
        header = next((line for line in text if line.strip()), None)
        encoding = text.encoding
    if header is None:
        return
    separator = max("\t,;|" if file.suffix == ".tsv" else ",;\t|", key=header.count)
    csv.field_size_limit(_LONGEST_CELL)
    is_spaced = f"{separator} " in header  # as in `id, text`
    cells = next(csv.reader([header], delimiter=separator, skipinitialspace=is_spaced))
    names = [name.strip() for name in cells]
    try:
        chosen = choose(names, file.name)
    except StepwellError as cause:
        raise StepwellError(f"{cause}, and see that the first line names the columns") from None
    if names.count(chosen[0]) > 1:
        raise StepwellError(f"{file.name} has two columns named {chosen[0]!r}; rename one")

    # pandas takes a cell too many for an index, and shifts the rest, unless it has a column.
    keys = [str(index) for index in range(len(names) + 1)]
    datasets = datasets_library()
    options = {
        "features": datasets.Features(dict.fromkeys(keys, datasets.Value("string"))),
        "engine": "python",  # the faster one passes over misplaced quotes
        "skipinitialspace": is_spaced,
        "chunksize": _ROWS,
    }
    with _stream(
        file, "csv", names=keys, sep=separator, encoding=encoding, na_filter=False, **options
    ) as rows:
        for number, row in enumerate(islice(rows, 1, None), 2):
            *cells, extra = (cell or "" for cell in row.values())
            if extra.strip():
                raise StepwellError(
                    f"{file.name}, row {number} has more cells than the header; "
                    f"put double quotes around text that holds {separator!r}"
                )
            record = {name: cells[names.index(name)].replace("\r\n", "\n") for name in chosen}
            yield f"{file.name}, row {number}", record


def table_records(file: DataFile, choose: Choose) -> Iterator[Record]:
    """Parquet or Arrow."""
    builder = FORMATS[file.suffix]
    with _stream(file, builder) as dataset:
        rows = dataset.select_columns(choose(dataset.column_names, file.name))
        if builder == "parquet":
            rows = _parquet_rows(file, rows.features)
        for number, row in enumerate(rows, 1):
            yield f"{file.name}, row {number}", row


def _parquet_rows(file: DataFile, features: Any) -> Iterator[dict[str, Any]]:
    """`datasets` would read a whole row group at a time, and pandas puts a million rows in one."""
    from pyarrow.parquet import ParquetFile

    with ParquetFile(file.path, buffer_size=_BLOCK, pre_buffer=False) as parquet:
        for batch in parquet.iter_batches(_ROWS, columns=list(features), use_threads=False):
            yield from map(features.decode_example, batch.to_pylist())


@contextmanager
def _stream(file: DataFile, builder: str, **options: Any) -> Iterator[Any]:
    datasets, pattern = datasets_library(), glob.escape(str(file.path.absolute()))
    try:
        with TemporaryDirectory() as locks:
            yield datasets.load_dataset(
                builder,
                data_files=pattern,
                split="train",
                streaming=True,
                cache_dir=locks,
                **options,
            )
    except StepwellError:
        raise
    except (OSError, ValueError, csv.Error) as cause:
        way_out = (
            "put double quotes around a cell that holds a separator or a quote, and double its own"
            if builder == "csv"
            else "check that the file is whole, and that its suffix is right"
        )
        raise StepwellError(
            f"cannot read {file.name} as {FORMATS[file.suffix]}: {str(cause).strip()}; {way_out}"
        ) from cause
