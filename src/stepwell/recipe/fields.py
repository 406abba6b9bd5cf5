"""The types that a recipe is made of. Values are converted by these, never by the file format."""

from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from stepwell.errors import suggestion


def _number(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _whole_number(value: object) -> object:
    """Take 1e4 for a whole number too, which YAML reads as text."""
    if isinstance(value, str) and "e" in value.lower():
        try:
            return float(value)
        except ValueError:
            raise ValueError("should be a whole number") from None
    return _number(value)


def lowered(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


Finite = Annotated[float, BeforeValidator(_number), Field(allow_inf_nan=False)]
Number = Annotated[Finite, Field(ge=0)]
Positive = Annotated[Number, Field(gt=0)]
Fraction = Annotated[Number, Field(le=1)]
Beta = Annotated[Number, Field(lt=1)]
Integer = Annotated[int, Field(ge=-(2**53), le=2**53), BeforeValidator(_whole_number)]
Count = Annotated[Integer, Field(ge=0)]
PositiveCount = Annotated[Count, Field(gt=0)]
Whole = BeforeValidator(lambda value: int(value) if str(value).isdecimal() else value)
AnyCase = BeforeValidator(lowered)


class Section(BaseModel):
    """An immutable mapping with known keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        if data is None:  # a heading with nothing under it
            return {}
        if isinstance(data, dict) and cls.model_config["extra"] == "forbid":
            known = list(cls.model_fields)
            for key in data:
                if key not in known:
                    raise UnknownKeyError(str(key), known)
        return data

    def changed(self, **values: Any) -> Self:
        """A checked copy with other `values`."""
        return self.model_validate({**self.model_dump(), **values})


class UnknownKeyError(ValueError):
    def __init__(self, key: str, known: list[str]) -> None:
        super().__init__(f"is not a known key; {suggestion(key.rpartition('.')[2], known)}")
        self.key = key
