"""The text or the records of one file, a part at a time."""

import csv
import glob
import json
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, dropwhile, islice
from tempfile import TemporaryDirectory
from typing import Any

from stepwell import StepwellError
from stepwell.cli.train.sources import FORMATS, DataFile, datasets_library
from stepwell.text import lines_of, opened

Record = tuple[str, dict[str, Any]]
"""Where a record is, and the record."""
Choose = Callable[[Sequence[str], str], list[str]]
"""Given a table's columns and its name, picks the columns to read."""

_BLOCK = 2**18
_ROWS = 256
_LONGEST_CELL = 2**27
_VISIBLE = re.compile(r"\S")


def lines(file: DataFile, longest: int = -1) -> Iterator[str]:
    with opened(file.path, file.name, StepwellError) as raw:
        yield from lines_of(raw, file.name, StepwellError, longest)


def text_blocks(file: DataFile) -> Iterator[str]:
    return lines(file, _BLOCK)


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
    decoder, rest = json.JSONDecoder(), lines(file)
    text, end, line = "", 0, 1
    while True:
        match = _VISIBLE.search(text, end)
        start = match.start() if match else len(text)
        line += text.count("\n", end, start)
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as cause:
            # A value may go on in later lines. Doubling what is read keeps a long one linear.
            wanted = 1 + text.count("\n", start) if cause.pos == len(text) else 0
            if more := "".join(islice(rest, wanted)):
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
    rest = dropwhile(str.isspace, lines(file))
    if (header := next(rest, None)) is None:
        return
    # csv.Sniffer fails on a table of one column, and pandas then splits "text" at each "t".
    separator = max("\t,;|" if file.suffix == ".tsv" else ",;\t|", key=header.count)
    csv.field_size_limit(_LONGEST_CELL)
    rows = csv.reader(
        chain([header], rest),
        delimiter=separator,
        skipinitialspace=f"{separator} " in header,
        strict=True,
    )
    try:
        names = [name.strip() for name in next(rows)]
        chosen = choose(names, f"{file.name}, whose first line must name the columns")
        if twice := [name for name in chosen if names.count(name) > 1]:
            raise StepwellError(f"{file.name} has two columns named {twice[0]!r}; rename one")
        for number, cells in enumerate(rows, 2):
            if "".join(cells[len(names) :]).strip():
                raise StepwellError(
                    f"{file.name}, row {number} has more cells than the header; "
                    f"put double quotes around text that holds {separator!r}"
                )
            if cells:
                record = dict.fromkeys(names, "") | dict(zip(names, cells, strict=False))
                yield f"{file.name}, row {number}", record
    except csv.Error as cause:
        raise StepwellError(
            f"cannot read {file.name} as {FORMATS[file.suffix]}: {cause}; put double quotes "
            "around a cell that holds a separator or a quote, and double its own"
        ) from cause


def table_records(file: DataFile, choose: Choose) -> Iterator[Record]:
    """Parquet or Arrow."""
    builder, pattern = FORMATS[file.suffix], glob.escape(str(file.path.absolute()))
    try:
        with TemporaryDirectory() as locks:
            dataset = datasets_library().load_dataset(
                builder, data_files=pattern, split="train", streaming=True, cache_dir=locks
            )
            rows = dataset.select_columns(choose(dataset.column_names, file.name))
            if builder == "parquet":
                rows = _parquet_rows(file, rows.features)
            for number, row in enumerate(rows, 1):
                yield f"{file.name}, row {number}", row
    except StepwellError:
        raise
    except (OSError, ValueError) as cause:
        raise StepwellError(
            f"cannot read {file.name} as {builder}: {str(cause).strip()}; check that the file is "
            "whole, and that its suffix is right"
        ) from cause


def _parquet_rows(file: DataFile, features: Any) -> Iterator[dict[str, Any]]:
    """`datasets` would read a whole row group at a time, and pandas puts a million rows in one."""
    from pyarrow.parquet import ParquetFile

    with ParquetFile(file.path, buffer_size=_BLOCK, pre_buffer=False) as parquet:
        for batch in parquet.iter_batches(_ROWS, columns=list(features), use_threads=False):
            yield from map(features.decode_example, batch.to_pylist())
