"""Other frameworks' configs. Each dialect translates its keys into a native recipe's data.

To add a framework, subclass `Dialect`.
"""

import pkgutil
from importlib import import_module

from stepwell.dialects.base import DIALECTS, NATIVE, Context, Dialect

__all__ = ["Context", "Dialect", "list_dialects"]


def list_dialects() -> list[str]:
    """The names that `load_recipe` takes as `dialect=`, including any dialect that you define."""
    return [NATIVE, *sorted(DIALECTS)]


for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    import_module(_module.name)  # a dialect registers itself when its class is defined
