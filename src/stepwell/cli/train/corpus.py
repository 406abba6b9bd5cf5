"""What to train on: a stream of documents, or of conversations."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from stepwell import StepwellError
from stepwell.cli.console import say
from stepwell.cli.train import readers
from stepwell.cli.train.sources import FORMATS, DataFile, unpacked
from stepwell.errors import listing

Document = Iterable[str]
"""A text, whole or in blocks."""

_CHAT_COLUMNS = ("messages", "conversations")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_SURROGATE = re.compile(r"[\ud800-\udfff]")


@dataclass(frozen=True)
class Conversation:
    place: str
    messages: list[dict[str, Any]]
    tools: list[Any] | None = None


def builtin_documents() -> list[str]:
    """The prose of Python's own manual, without its code, tables and headings.

    Its topics repeat each other, which would leak into the held-out text.
    """
    from pydoc_data.topics import topics

    parts = (part for _, text in sorted(topics.items()) for part in text.split("\n\n"))
    paragraphs = dict.fromkeys(" ".join(part.split()) for part in parts)
    return ["\n".join(p for p in paragraphs if p[:1].isalpha() and p.endswith((".", ":")))]


@dataclass(frozen=True)
class Corpus:
    """A text file is one document. A record is one document, or one conversation."""

    name: str
    files: list[DataFile]
    column: str | None = None

    def __iter__(self) -> Iterator[Document | Conversation]:
        has_chats, unsure = None, []
        for file in (member for packed in self.files for member in unpacked(packed)):
            is_text = FORMATS.get(file.suffix, "text") == "text"
            if is_text and (file.suffix not in FORMATS or self.column not in (None, "text")):
                unsure.append(file.name)
            items = [(file.name, readers.text_blocks(file))] if is_text else self._records(file)
            for place, item in items:
                if has_chats not in (None, is_chat := isinstance(item, Conversation)):
                    raise StepwellError(
                        f"{place}: the data mixes conversations and plain text; give --data one "
                        "kind, for example with a pattern such as 'data/*.jsonl'"
                    )
                has_chats = is_chat
                yield item
        if unsure:
            say(
                f"note: read whole as plain text, with no columns: {listing(unsure)}. "
                "A table needs its suffix, such as .csv or .jsonl"
            )

    def _records(self, file: DataFile) -> Iterator[tuple[str, Document | Conversation]]:
        kind, empty = FORMATS[file.suffix], 0
        if kind == "json":
            records = readers.json_records(file)
        elif kind in ("csv", "tsv"):
            records = readers.csv_records(file, self._choose)
        else:
            records = readers.table_records(file, self._choose)
        for place, record in records:
            column = self._choose(list(record), place)[0]
            value = record[column]
            if kind != "json" and value in (None, ""):
                empty += 1
            elif self._holds_messages(column, value, kind):
                yield place, _conversation(value, record.get("tools"), f"{place}: {column!r}")
            elif isinstance(value, str):
                yield place, [checked(value, f"{place}: {column!r}")]
            else:
                raise StepwellError(
                    f"{place}: {column!r} is {_brief(value)}; make it a string, "
                    "or name another column with --text-field"
                )
        if empty:
            say(f"note: {file.name}: left out {empty:,} empty row{'s' * (empty > 1)}")

    def _holds_messages(self, column: str, value: Any, kind: str) -> bool:
        is_json_text = kind != "json" and isinstance(value, str) and value.startswith("[")
        return isinstance(value, list) or (
            column.lower() in _CHAT_COLUMNS and (self.column is None or is_json_text)
        )

    def _choose(self, columns: Sequence[str], place: str) -> list[str]:
        """The column to train on, and then `tools` if it is there."""
        wanted = ("text", *_CHAT_COLUMNS) if self.column is None else (self.column,)
        in_any_case = (name for key in wanted for name in columns if name.lower() == key.lower())
        for column in chain(wanted, in_any_case):
            if column in columns:
                return [column, *({"tools"} & set(columns) - {column})]
        there = listing((repr(column[:60]) for column in columns), most=50) or "nothing"
        raise StepwellError(
            f"{place}: there is no {wanted[0]!r}, only {there}; name the right column with "
            "--text-field"
        )


def checked(text: str, place: str) -> str:
    if _SURROGATE.search(text):
        raise StepwellError(f"{place} holds half a surrogate pair; mend or drop the record")
    return text


def _conversation(messages: Any, tools: Any, place: str) -> Conversation:
    """CSV, and tables that avoid nested types, hold messages and tools as JSON text."""
    try:
        messages, tools = (
            _without_nulls(json.loads(value) if value and isinstance(value, str) else value)
            for value in (messages, tools)
        )
    except RecursionError:
        raise StepwellError(f"{place} is nested too deeply; mend or drop the record") from None
    except ValueError as cause:
        raise StepwellError(f"{place} or 'tools' is text that is not JSON: {cause}") from cause
    parts = messages if isinstance(messages, list) else [messages]
    return Conversation(place, [_message(part, place) for part in parts], tools or None)


def _message(message: Any, place: str) -> dict[str, Any]:
    match message:
        case {"role": str(role), "content": str() | list()}:
            return {**message, "role": _role(role)}
        case {"role": str(role), "tool_calls": list()} if "content" not in message:
            return {**message, "role": _role(role), "content": ""}
        case {"from": str(role), "value": str(content)}:
            return {"role": _role(role), "content": content}
    raise StepwellError(
        f"{place} holds {_brief(message)}; make it a string, or a list of messages such as "
        '{"role": "user", "content": "Hello"}'
    )


def _role(name: str) -> str:
    name = name.strip().lower()
    return _SHAREGPT_ROLES.get(name, name)


def _without_nulls(value: Any) -> Any:
    """A table gives each message the keys of all the others, which a template would act on."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _brief(value: Any) -> str:
    if isinstance(value, dict):
        return f"an object with {listing(map(repr, value)) or 'nothing'}"
    return "a list" if isinstance(value, list) else json.dumps(value, default=repr)[:40]
