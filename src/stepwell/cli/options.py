"""The options that several commands have."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import torch
from typer import Option

Overrides = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Change the recipe, as in optimizer.lr=1e-4."),
]
Dialect = Annotated[
    str | None, Option(help="Whose spelling the recipe has, as in verl-fsdp.  [default: detected]")
]
Section = Annotated[
    str | None, Option(help="The block to read, where there are several, as in critic.optim.")
]
Host = Annotated[
    Path | None, Option(help="For a DeepSpeed config, the trainer's, which fills in its 'auto'.")
]
AsJSON = Annotated[bool, Option("--json", help="Print the result as JSON.")]


class DType(StrEnum):
    auto = "auto"
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"

    @property
    def torch(self) -> torch.dtype | None:
        dtypes = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
        return dtypes.get(self)
