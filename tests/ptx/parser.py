"""From the text of a PTX module to its entry function's instructions."""

import re
from typing import NamedTuple

_STATEMENT = re.compile(r"(?:@(?P<guard>\S+)\s+)?(?P<opcode>[\w.:]+)\s*(?P<operands>.*)", re.DOTALL)
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|[^,\s]+")


class Instruction(NamedTuple):
    """`@%p1 ld.global.v2.b32 {%r1, %r2}, [%rd1 + 8]` has the name "ld" and two operands."""

    guard: str | None
    name: str
    modifiers: tuple[str, ...]
    operands: tuple[str | tuple[str, ...], ...]
    """A vector is a tuple of its registers, and an address a tuple of its terms."""

    def __str__(self):
        return f"{'.'.join((self.name, *self.modifiers))} {self.operands}"


class Code(NamedTuple):
    parameters: list[str]
    instructions: list[Instruction]
    labels: dict[str, int]


def parse(text):
    text = re.sub(r"//.*|^\s*\.(?:loc|file)\s.*", "", text, flags=re.MULTILINE)
    entry = text[text.index(".entry") :].partition(".section")[0]
    heading, _, body = entry.partition("{")
    code = Code(re.findall(r"\w+_param_\d+", heading), [], {})
    for statement in body.split(";"):
        # Braces here open or close a scope. A vector's come after the opcode.
        while label := re.match(r"([$\w]+):(?!:)", statement := statement.lstrip("{} \t\n")):
            code.labels[label[1]], statement = len(code.instructions), statement[label.end() :]
        if statement and not statement.startswith("."):  # registers need no declaration here
            code.instructions.append(_instruction(statement))
    return code


def _instruction(statement):
    parts = _STATEMENT.fullmatch(statement)
    name, *modifiers = parts["opcode"].split(".")
    operands = (
        tuple(re.findall(r"[^\s,+]+", each[1:-1])) if each[0] in "{[" else each
        for each in _OPERAND.findall(parts["operands"])
    )
    return Instruction(parts["guard"], name, tuple(modifiers), tuple(operands))
