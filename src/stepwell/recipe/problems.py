"""pydantic's errors as sentences that name the key."""

import reprlib
from collections.abc import Iterator

from pydantic import ValidationError

from stepwell.recipe.fields import UnknownKeyError
from stepwell.recipe.groups import GroupError

_PLAIN_WORDS = {
    "model_type": "should be a section of keys and values",
    "tuple_type": "should be a list",
    "float_parsing": "should be a number",
    "float_type": "should be a number",
    "int_parsing": "should be a whole number",
    "int_from_float": "should be a whole number",
    "int_type": "should be a whole number",
    "bool_parsing": "should be true or false",
}


def problems(errors: ValidationError, within: tuple[str | int, ...] = ()) -> Iterator[str]:
    for error in errors.errors():
        place, value = (*within, *error["loc"]), error["input"]
        cause = error.get("ctx", {}).get("error")
        if isinstance(cause, GroupError):
            yield from problems(cause.errors, (*place, cause.index))
            continue
        if isinstance(cause, UnknownKeyError):
            place = (*place, cause.key)
        key = ".".join(map(str, place))
        if error["type"] == "missing":
            yield f"{key} is missing; add it"
        elif cause is not None and isinstance(value, dict | list):
            yield f"{key} {cause}".lstrip()
        else:
            words = _PLAIN_WORDS.get(error["type"], cause or error["msg"].removeprefix("Input "))
            yield f"{key} is {reprlib.repr(value)}, but {str(words).replace('Tuple ', '')}"
