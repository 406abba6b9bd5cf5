"""Conversations through a chat template, with the loss on the assistant's tokens."""

import re
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from os.path import commonprefix
from typing import Any

import numpy as np
import torch
from jinja2 import TemplateError
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedTokenizerBase
from transformers.utils.chat_template_utils import render_jinja_template

from stepwell import StepwellError
from stepwell.cli.console import say
from stepwell.cli.train.corpus import Conversation, checked
from stepwell.cli.train.tokens import (
    BLOCK,
    HELD_OUT_MOST,
    HELD_OUT_SHARE,
    IGNORED,
    Stream,
    as_context,
)

END_OF_SEQUENCE, END_OF_CONVERSATION = -1, -2
"""In a stream, one of them follows each sequence. No token is stored as either."""

_TODAY = datetime(2025, 1, 1)
"""Some templates write the date, and the tokens must be the same when a run resumes."""
_ROLES = ("system", "developer", "user", "assistant", "tool")
_LONGEST_TOKEN = 64
_DATE_CALL = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_GENERATION_TAG = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")

Span = tuple[int, int]


class Template:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        if not tokenizer.chat_template:
            raise StepwellError(
                "the data holds conversations, but the tokenizer has no chat template; give "
                "--chat-template FILE with a Jinja template, or a --model or --tokenizer with one"
            )
        if not tokenizer.is_fast:
            raise StepwellError(
                "this tokenizer cannot tell which tokens are the assistant's, as it gives no "
                "offsets; name one that has a tokenizer.json with --tokenizer"
            )
        self._tokenizer = tokenizer
        self._variables = tokenizer.special_tokens_map
        self._special = {*tokenizer.added_tokens_decoder, *tokenizer.all_special_ids}
        self._is_checked = False

    def prompt(self, text: str) -> str:
        """What the model reads before it answers a user's `text`."""
        chat = Conversation("--prompt", [{"role": "user", "content": text}])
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
        source = self._tokenizer.get_chat_template(tools=chat.tools)
        for role in (message["role"] for message in chat.messages):
            if role not in _ROLES and f"'{role}'" not in source.replace('"', "'"):
                raise StepwellError(  # many templates would drop the message without a word
                    f"{chat.place}: the chat template does not know the role {role!r}; "
                    f"rename it to one of {', '.join(_ROLES)}"
                )
        if not self._is_checked:  # a template for images may drop content that is a plain string
            self._before_content(chat, answers[0])
            self._is_checked = True
        if _GENERATION_TAG.search(source):
            messages = chat.messages[: answers[-1] + 1]
            texts = [self._render(chat, messages, return_assistant_tokens_mask=True)]
        else:
            texts = self._find_answers(chat, answers, "add_generation_prompt" in source)
        mark = torch.tensor([END_OF_SEQUENCE], dtype=torch.int32)
        tokens = torch.cat([part for text in texts for part in (self._encode(*text), mark)])
        tokens[-1] = END_OF_CONVERSATION
        return tokens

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
        self, chat: Conversation, messages: list[dict[str, Any]], **options: bool
    ) -> tuple[str, list[Span]]:
        """`apply_chat_template` gives no spans, and masks wrongly if one ends outside a token."""
        source = self._tokenizer.get_chat_template(tools=chat.tools)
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
    length: int

    def __len__(self) -> int:
        return len(self.spans)

    def batch(self, rows: Iterable[int]) -> Tensor:
        sequences = [self.tokens[slice(*self.spans[row].tolist())] for row in rows]
        return pad_sequence(sequences, batch_first=True, padding_value=IGNORED)

    def scan(self) -> Iterator[Tensor]:
        return (self.batch([row]) for row in range(len(self)))


def is_chat(tokens: Stream) -> bool:
    return tokens[len(tokens) - 1 :].tolist() == [END_OF_CONVERSATION]


def split_conversations(tokens: Stream, length: int) -> tuple[Padded, Tensor]:
    """The sequences to train on, and those of the last conversations, which are held out."""
    bounds, firsts = array("q"), array("q")  # `firsts` has each conversation's first row
    total, cut, longest, is_first = 0, 0, 0, True
    for begin, end in _spans(tokens):
        total, cut, longest = total + 1, cut + (end - begin > length), max(longest, end - begin)
        stop = min(end, begin + length)
        if (tokens[begin + 1 : stop] >= 0).any():
            if is_first:
                firsts.append(len(bounds) // 2)
            bounds.extend((begin, stop))
            is_first = False
        is_first |= tokens[end : end + 1].item() == END_OF_CONVERSATION
    spans = np.frombuffer(bounds, np.int64).reshape(-1, 2)
    way_out = f"--seq-len {longest} would hold them all"
    if len(firsts) < 2:
        raise StepwellError(
            f"training and evaluation need a conversation each, but only {len(firsts)} has an "
            f"answer within {length} tokens; " + (way_out if cut else "give --data more")
        )
    if cut:
        say(
            f"note: {cut:,} of {total:,} sequences are cut to {length} tokens, and "
            f"{total - len(spans):,} of those are left out as no answer remains; {way_out}"
        )
    held = max(1, int(len(firsts) * HELD_OUT_SHARE))
    first = firsts[-1]
    for row in reversed(firsts[-held:]):
        if np.diff(spans[row:]).sum() > HELD_OUT_MOST:
            break
        first = row
    held_out = Padded(tokens, spans, length).batch(range(first, len(spans)))
    return Padded(tokens, spans[:first], length), held_out


def _spans(tokens: Stream) -> Iterator[Span]:
    begin = 0
    for offset in range(0, len(tokens), BLOCK):
        block = tokens[offset : offset + BLOCK]
        is_end = (block == END_OF_SEQUENCE) | (block == END_OF_CONVERSATION)
        for end in (offset + is_end.nonzero().flatten()).tolist():
            yield begin, end
            begin = end + 1
