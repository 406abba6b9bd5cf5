"""What to train on: a stream of documents, or of conversations."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, Self

from stepwell import StepwellError
from stepwell.cli.console import say
from stepwell.cli.train import readers
from stepwell.cli.train.sources import FORMATS, DataFile, unpacked
from stepwell.errors import listing

Document = Iterable[str]
"""A text, whole or in blocks."""
Message = dict[str, Any]

_CHAT_COLUMNS = ("messages", "conversations")
_LAYOUTS = ("text", *_CHAT_COLUMNS, "prompt,completion", "instruction,output")
_ALPACA_COLUMNS = ("input", "system", "history")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_WEIGHT_KEYS = ("weight", "loss", "train", "training")
"""As OpenAI, ms-swift and axolotl say whether an answer is learnt."""
_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']""")
_SURROGATE = re.compile(r"[\ud800-\udfff]")


class Form(IntEnum):
    """How a conversation's messages become text. In a stream, the value marks its end."""

    CHAT = -2
    """Through the tokenizer's chat template."""
    JOINED = -3
    """A prompt and its completion, with nothing around them."""
    ALPACA = -4
    """Through the chat template if there is one, and else under Alpaca's headings."""


@dataclass(frozen=True)
class Conversation:
    place: str
    messages: list[Message]
    """An answer that is read but not learnt has the "weight" 0."""
    tools: list[Any] | None = None
    form: Form = Form.CHAT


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

    def without(self, held_out: "Corpus") -> Self:
        """A folder may hold the files to evaluate on. If it has no others, it is trained on too."""
        paths = {file.path.resolve() for file in held_out.files}
        rest = [file for file in self.files if file.path.resolve() not in paths]
        return replace(self, files=rest or self.files)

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
            item = self._item(record, place, in_table=kind != "json")
            if item is None or (isinstance(item, Conversation) and _is_all_masked(item)):
                empty += 1
            else:
                yield place, item
        if empty:
            rows = f"{empty:,} row{'s' * (empty > 1)}"
            say(f"note: {file.name}: left out {rows} with nothing to learn")

    def _item(
        self, record: dict[str, Any], place: str, *, in_table: bool
    ) -> Document | Conversation | None:
        """None if the text or the answer is empty."""
        *first, column = self._layout(list(record), place)
        value, where = record[column], f"{place}: {column!r}"
        if value == "" or (value is None and in_table):
            return None
        if first and first[0].lower() == "instruction":
            return _alpaca(record, record[first[0]], _string(value, where), place)
        if first:
            prompt, completion = (
                _parsed(each, place) if in_table and _is_messages_as_text(each) else each
                for each in (record[first[0]], value)
            )
            return _pair(prompt, completion, _tools(record, place), place)
        is_json_text = in_table and isinstance(value, str) and value.startswith("[")
        if isinstance(value, list) or (
            column.lower() in _CHAT_COLUMNS and (self.column is None or is_json_text)
        ):
            return Conversation(
                where, _messages(_parsed(value, where), where), _tools(record, place)
            )
        return [_string(value, where)]

    def _layout(self, columns: Sequence[str], place: str) -> list[str]:
        """The one column to train on, or those of the prompt and the answer."""
        if self.column is not None and self.column in columns:
            return [self.column]
        spelt = {name.lower(): name for name in reversed(columns)}
        layouts = _LAYOUTS if self.column is None else (self.column,)
        for layout in layouts:
            keys = [key.strip() for key in layout.split(",", 1)]
            if all(key.lower() in spelt for key in keys):
                return [key if key in columns else spelt[key.lower()] for key in keys]
        there = listing((repr(column[:60]) for column in columns), most=50) or "nothing"
        raise StepwellError(
            f"{place}: there is no {' or '.join(map(repr, layouts))}, only {there}; name the right "
            "column with --text-field, or a prompt's and an answer's: --text-field question,answer"
        )

    def _choose(self, columns: Sequence[str], place: str) -> list[str]:
        """The columns of a table that are read."""
        layout = self._layout(columns, place)
        others = ("tools", *_ALPACA_COLUMNS) if len(layout) > 1 else ("tools",)
        return [name for name in columns if name in layout or name.lower() in others]


def checked(text: str, place: str) -> str:
    if _SURROGATE.search(text):
        raise StepwellError(f"{place} holds half a surrogate pair; mend or drop the record")
    return text


def _is_messages_as_text(value: Any) -> bool:
    return isinstance(value, str) and bool(_MESSAGES_AS_TEXT.match(value))


def _string(value: Any, place: str) -> str:
    if not isinstance(value, str):
        raise StepwellError(
            f"{place} is {_brief(value)}; make it a string, or name another column with "
            "--text-field"
        )
    return checked(value, place)


def _pair(prompt: Any, completion: Any, tools: list[Any] | None, place: str) -> Conversation:
    """As TRL has them: two strings, or two lists of messages. Only the completion is learnt."""
    asked = _turns(prompt, "user", f"{place}: the prompt")
    messages = [each | {"weight": 0} for each in asked]
    messages += _turns(completion, "assistant", f"{place}: the completion")
    is_plain = isinstance(prompt, str) and isinstance(completion, str)
    return Conversation(place, messages, tools, Form.JOINED if is_plain else Form.CHAT)


def _turns(value: Any, role: str, place: str) -> list[Message]:
    if isinstance(value, list):
        return _messages(_parsed(value, place), place)
    return [{"role": role, "content": _string(value, place)}]


def _alpaca(record: dict[str, Any], instruction: Any, output: str, place: str) -> Conversation:
    """With LLaMA-Factory's "system", and its "history" of earlier questions and answers."""
    given = {name.lower(): value for name, value in record.items() if value is not None}
    system, text = (_string(given.get(key, ""), f"{place}: {key!r}") for key in ("system", "input"))
    instruction = _string(instruction, f"{place}: 'instruction'")
    messages: list[Message] = [{"role": "system", "content": system}] if system else []
    for turn in _parsed(given.get("history"), f"{place}: 'history'") or []:
        match turn:
            case [str(asked), str(answer)]:
                messages.append({"role": "user", "content": asked})
                messages.append({"role": "assistant", "content": answer})
            case _:
                raise StepwellError(
                    f"{place}: 'history' holds {_brief(turn)}; make it a list of pairs, such as "
                    '[["Hello", "Hi"]]'
                )
    content = "\n\n".join(filter(None, (instruction, text)))
    messages.append({"role": "user", "content": content, "instruction": instruction, "input": text})
    messages.append({"role": "assistant", "content": output})
    return Conversation(place, messages, form=Form.ALPACA)


def _tools(record: dict[str, Any], place: str) -> list[Any] | None:
    return _parsed(record.get("tools"), f"{place}: 'tools'") or None


def _parsed(value: Any, place: str) -> Any:
    """CSV, and tables that avoid nested types, hold lists as JSON text."""
    try:
        return _without_nulls(json.loads(value) if value and isinstance(value, str) else value)
    except RecursionError:
        raise StepwellError(f"{place} is nested too deeply; mend or drop the record") from None
    except ValueError as cause:
        raise StepwellError(f"{place} holds text that is not JSON: {cause}") from cause


def _messages(value: Any, place: str) -> list[Message]:
    parts = value if isinstance(value, list) else [value]
    return [_message(part, place) | _weight(part, place) for part in parts]


def _message(message: Any, place: str) -> Message:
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


def _weight(message: Message, place: str) -> Message:
    for key in _WEIGHT_KEYS:
        if (weight := message.get(key, 1)) in (0, "0"):
            return {"weight": 0}
        if weight not in (1, "1"):
            raise StepwellError(
                f"{place} has a message whose {key!r} is {_brief(weight)}; give 1 to learn an "
                "answer, or 0 to leave it out of the loss"
            )
    return {}


def _is_all_masked(chat: Conversation) -> bool:
    weights = {each.get("weight", 1) for each in chat.messages if each["role"] == "assistant"}
    return weights == {0}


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
