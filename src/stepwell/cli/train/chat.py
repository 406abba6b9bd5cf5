"""Conversations through a chat template, with the loss on the assistant's tokens."""

import re
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import datetime
from os.path import commonprefix
from typing import Any, Self

import numpy as np
import torch
from jinja2 import TemplateError
from torch import Tensor
from transformers import PreTrainedTokenizerBase
from transformers.utils.chat_template_utils import render_jinja_template

from stepwell import StepwellError
from stepwell.cli.console import say
from stepwell.cli.train.corpus import Conversation, Form, Message, checked
from stepwell.cli.train.tokens import (
    BLOCK,
    HELD_OUT_MOST,
    HELD_OUT_SHARE,
    IGNORED,
    Stream,
    as_context,
)

END_OF_SEQUENCE = -1
"""In a stream, this follows each sequence, but a `Form` follows a conversation's last one."""

_JOINED = "{{ messages[0].content }}{% for m in messages[1:] %}"
_JOINED += "{% generation %}{{ m.content }}{% endgeneration %}{% endfor %}"
_ALPACA = """\
{% for m in messages %}
{% if m.role == 'assistant' %}
### Response:
{{ m.content }}{{ '' if loop.last else '\\n\\n' }}{% elif m.role == 'system' %}
{{ m.content }}

{% else %}
### Instruction:
{{ m.instruction | default(m.content) }}

{% if m.input %}
### Input:
{{ m.input }}

{% endif %}
{% endif %}
{% endfor %}
{% if add_generation_prompt %}
### Response:
{% endif %}"""
_TODAY = datetime(2025, 1, 1)
"""Some templates write the date, and the tokens must be the same when a run resumes."""
_ROLES = ("system", "developer", "user", "assistant", "tool")
_LONGEST_TOKEN = 64
_DATE_CALL = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_GENERATION_TAG = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")

Span = tuple[int, int]


class Template:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        if not tokenizer.is_fast:
            raise StepwellError(
                "this tokenizer cannot tell which tokens are the assistant's, as it gives no "
                "offsets; name one that has a tokenizer.json with --tokenizer"
            )
        self._tokenizer = tokenizer
        self._variables = tokenizer.special_tokens_map
        self._special = {*tokenizer.added_tokens_decoder, *tokenizer.all_special_ids}
        self._checked: set[str] = set()
        starts_with_bos = tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]
        self._start = "{{ bos_token }}" if starts_with_bos else ""

    def source(self, form: Form, tools: list[Any] | None = None) -> str:
        """The Jinja template for conversations of that form."""
        if form is Form.JOINED:
            return self._start + _JOINED
        if self._tokenizer.chat_template:
            return self._tokenizer.get_chat_template(tools=tools)
        if form is Form.ALPACA:
            return self._start + _ALPACA
        raise StepwellError(
            "the data holds conversations, but the tokenizer has no chat template; give "
            "--chat-template FILE with a Jinja template, or a --model or --tokenizer with one"
        )

    def prompt(self, text: str, form: Form) -> str:
        """What the model reads before it answers a user's `text`."""
        chat = Conversation("--prompt", [{"role": "user", "content": text}], form=form)
        return self._render(chat, chat.messages, add_generation_prompt=True)[0]

    def tokens(self, chat: Conversation) -> Tensor:
        """The conversation's sequences, each with its end mark."""
        answers = [i for i, message in enumerate(chat.messages) if message["role"] == "assistant"]
        if not answers:
            roles = ", ".join(dict.fromkeys(repr(message["role"]) for message in chat.messages))
            raise StepwellError(
                f"{chat.place} has no message with the role 'assistant', only {roles or 'none'}; "
                "rename the role, or drop the record"
            )
        source = self.source(chat.form, chat.tools)
        for role in (message["role"] for message in chat.messages):
            if role not in _ROLES and f"'{role}'" not in source.replace('"', "'"):
                raise StepwellError(  # many templates would drop the message without a word
                    f"{chat.place}: the chat template does not know the role {role!r}; "
                    f"rename it to one of {', '.join(_ROLES)}"
                )
        if source not in self._checked:  # one for images may drop content that is a plain string
            self._before_content(chat, answers[0])
            self._checked.add(source)
        learnt = [index for index in answers if chat.messages[index].get("weight") != 0]
        texts = (
            self._tagged_answers(chat, answers, learnt) if _GENERATION_TAG.search(source) else []
        )
        texts = texts or self._find_answers(chat, learnt, "add_generation_prompt" in source)
        mark = torch.tensor([END_OF_SEQUENCE], dtype=torch.int32)
        tokens = torch.cat([part for text in texts for part in (self._encode(*text), mark)])
        tokens[-1] = int(chat.form)
        return tokens

    def _tagged_answers(
        self, chat: Conversation, answers: list[int], learnt: list[int]
    ) -> list[tuple[str, list[Span]]]:
        """Nothing, if some answers are not learnt and the tags do not tell which is which."""
        answers = [index for index in answers if index <= learnt[-1]]
        messages = chat.messages[: learnt[-1] + 1]
        text, spans = self._render(chat, messages, return_assistant_tokens_mask=True)
        if answers == learnt:
            return [(text, spans)]
        if len(spans) != len(answers):
            return []
        return [(text, [spans[answers.index(index)] for index in learnt])]

    def _find_answers(
        self, chat: Conversation, answers: list[int], can_prompt: bool
    ) -> list[tuple[str, list[Span]]]:
        """An answer is what the template adds to the prompt for it.

        Some templates write a turn differently once another follows, for example without its
        reasoning. A new sequence then starts, so that each answer is learnt as it is generated.
        """
        texts: list[tuple[str, list[Span]]] = []
        for index in answers:
            history = chat.messages[:index]
            text = self._render(chat, chat.messages[: index + 1])[0]
            prompt = ""
            if history and can_prompt:
                prompt = self._render(chat, history, add_generation_prompt=True)[0]
            if not prompt or not text.startswith(prompt):
                prompt = commonprefix([text, self._before_content(chat, index)])  # noqa: RUF071
            goes_on = texts and prompt.startswith(texts[-1][0]) and self._stops(texts[-1][0])
            spans = texts.pop()[1] if goes_on else []
            texts.append((text, [*spans, (len(prompt), len(text))]))
        return texts

    def _before_content(self, chat: Conversation, index: int) -> str:
        """What two different answers in place of message `index` have in common."""
        history, in_parts = chat.messages[:index], isinstance(chat.messages[index]["content"], list)
        contents = ([{"type": "text", "text": text}] if in_parts else text for text in "<>")
        one, other = (
            self._render(chat, [*history, {"role": "assistant", "content": content}])[0]
            for content in contents
        )
        if one == other:
            raise StepwellError(
                f"{chat.place}: the chat template leaves out what the assistant says; "
                "give another with --chat-template"
            )
        return commonprefix([one, other])  # noqa: RUF071

    def _render(
        self, chat: Conversation, messages: list[Message], **options: bool
    ) -> tuple[str, list[Span]]:
        """`apply_chat_template` gives no spans, and masks wrongly if one ends outside a token."""
        source = self.source(chat.form, chat.tools)
        source = _DATE_CALL.sub(lambda call: repr(_TODAY.strftime(call[2])), source)
        arguments: dict[str, Any] = {**self._variables, **options}
        try:
            rendered: Any = render_jinja_template(
                [messages], tools=chat.tools, chat_template=source, **arguments
            )
        except (TemplateError, TypeError, ValueError, RecursionError) as cause:
            raise StepwellError(
                f"{chat.place}: the chat template fails on it ({cause}); mend the messages, "
                "or give another template with --chat-template"
            ) from cause
        (text,), spans = rendered
        return checked(text, chat.place), spans[0] if spans else []

    def _encode(self, text: str, answers: list[Span]) -> Tensor:
        """The text is tokenised whole, and a token that reaches into an answer is part of it."""
        encoded = self._tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        ids = torch.tensor(encoded["input_ids"], dtype=torch.int32)
        begins, ends = torch.tensor(encoded["offset_mapping"]).reshape(-1, 2).T
        is_answer = torch.zeros(len(ids), dtype=torch.bool)
        for begin, end in answers:
            is_answer |= (ends > begin) & ((begins < end) | (ends <= end))
        tokens = torch.where(is_answer, ids, as_context(ids))
        if self._stops(text):
            return tokens
        return torch.cat([tokens, tokens.new_tensor([self._tokenizer.eos_token_id])])

    def _stops(self, text: str) -> bool:
        """Whether a special token ends the text. If none does, an end-of-text token must follow."""
        last = self._tokenizer.encode(text.rstrip()[-_LONGEST_TOKEN:], add_special_tokens=False)[
            -1:
        ]
        return self._tokenizer.eos_token_id is None or self._special.issuperset(last)


@dataclass(frozen=True)
class Padded:
    """Sequences of their own lengths, so that no conversation sees another."""

    tokens: Stream
    spans: np.ndarray
    firsts: np.ndarray
    """Each conversation's first row."""
    length: int

    @classmethod
    def of(cls, tokens: Stream, length: int | None) -> Self:
        """Cut to `length`, if there is one."""
        bounds, firsts = array("q"), array("q")
        total, cut, longest, is_first = 0, 0, 0, True
        for begin, end in _spans(tokens):
            stop = end if length is None else min(end, begin + length)
            total, cut, longest = total + 1, cut + (stop < end), max(longest, end - begin)
            if (tokens[begin + 1 : stop] >= 0).any():
                if is_first:
                    firsts.append(len(bounds) // 2)
                bounds.extend((begin, stop))
                is_first = False
            is_first |= tokens[end : end + 1].item() != END_OF_SEQUENCE
        spans = np.frombuffer(bounds, np.int64).reshape(-1, 2)
        way_out = f"--seq-len {longest} would hold them all"
        if not firsts:
            raise StepwellError(
                f"no conversation has an answer within {length or longest} tokens; "
                + (way_out if cut else "check the data and the chat template")
            )
        if cut:
            say(
                f"note: {cut:,} of {total:,} sequences are cut to {length} tokens, and "
                f"{total - len(spans):,} of those are left out as no answer remains; {way_out}"
            )
        return cls(tokens, spans, np.frombuffer(firsts, np.int64), length or longest)

    def __len__(self) -> int:
        return len(self.spans)

    def __getitem__(self, row: int) -> Tensor:
        return self.tokens[slice(*self.spans[row].tolist())]

    def scan(self) -> Iterator[Tensor]:
        return (self[row][None] for row in range(len(self)))

    def split(self) -> tuple[Self, Self]:
        """The sequences to train on, and those of the last conversations, which are held out."""
        if len(self.firsts) < 2:
            raise StepwellError(
                "training and evaluation need a conversation each, but there is only one; give "
                "--data more, or give --eval-data"
            )
        held = max(1, int(len(self.firsts) * HELD_OUT_SHARE))
        first = self.firsts[-1]
        for row in reversed(self.firsts[-held:]):
            if np.diff(self.spans[row:]).sum() > HELD_OUT_MOST:
                break
            first = row
        return replace(self, spans=self.spans[:first]), replace(self, spans=self.spans[first:])


def form_of(tokens: Stream) -> Form | None:
    """That of the last conversation, or None for plain text."""
    last = int(tokens[len(tokens) - 1 :])
    return Form(last) if last < 0 else None


def _spans(tokens: Stream) -> Iterator[Span]:
    begin = 0
    for offset in range(0, len(tokens), BLOCK):
        block = tokens[offset : offset + BLOCK]
        is_end = (block < 0) & (block > IGNORED)
        for end in (offset + is_end.nonzero().flatten()).tolist():
            yield begin, end
            begin = end + 1
