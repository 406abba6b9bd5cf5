"""The text to train on, as a list of documents."""

import json
import re
from pathlib import Path

from stepwell import StepwellError
from stepwell.errors import listing
from stepwell.text import read_text

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_VISIBLE = re.compile(r"\S")
_SURROGATE = re.compile(r"[\ud800-\udfff]")


def builtin_documents() -> list[str]:
    """The prose of Python's own manual, without its code, tables and headings.

    Its topics repeat each other, which would leak into the held-out text.
    """
    from pydoc_data.topics import topics

    parts = (part for _, text in sorted(topics.items()) for part in text.split("\n\n"))
    paragraphs = dict.fromkeys(" ".join(part.split()) for part in parts)
    return ["\n".join(p for p in paragraphs if p[:1].isalpha() and p.endswith((".", ":")))]


def read_documents(path: Path, field: str) -> list[str]:
    """A text file is one document; JSON Lines hold one each."""
    text = read_text(path.expanduser(), StepwellError)
    if path.suffix.lower() in _JSON_SUFFIXES:
        documents = [_text_of(record, field, place) for place, record in _records(text, path)]
    else:
        documents = [text]
    if not (documents := [document for document in documents if document.strip()]):
        raise StepwellError(
            f"{path} has no text: it is empty or blank; give --data a file that has"
        )
    return documents


def _records(text: str, path: Path) -> list[tuple[str, object]]:
    """Each JSON value, with where it is. One list of records, as in a .json file, will also do."""
    decoder, records = json.JSONDecoder(), []
    line, end = 1, 0
    while match := _VISIBLE.search(text, end):
        line += text.count("\n", end, match.start())
        try:
            value, end = decoder.raw_decode(text, match.start())
        except json.JSONDecodeError as cause:
            raise StepwellError(
                f"{path}, line {line}: this is not JSON ({cause.msg}: line {cause.lineno}); "
                "write one object a line, or name a text file .txt"
            ) from cause
        if isinstance(value, list):
            records += [(f"{path}, line {line}, item {i}", item) for i, item in enumerate(value, 1)]
        else:
            records.append((f"{path}, line {line}", value))
        line += text.count("\n", match.start(), end)
    return records


def _text_of(record: object, field: str, place: str) -> str:
    if not isinstance(record, dict):
        raise StepwellError(f'{place}: this is not an object; write {{"{field}": "..."}}')
    if field not in record:
        raise StepwellError(
            f"{place}: there is no {field!r}, only {listing(map(repr, record)) or 'nothing'}; "
            "name the right key with --text-field"
        )
    text = record[field]
    if not isinstance(text, str):
        raise StepwellError(f"{place}: {field!r} is {json.dumps(text)[:40]}; make it a string")
    if _SURROGATE.search(text):
        raise StepwellError(
            f"{place}: {field!r} holds half a surrogate pair; mend or drop the line"
        )
    return text
