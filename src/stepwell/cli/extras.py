"""Packages that only some commands need, and their errors as messages."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from safetensors import SafetensorError

from stepwell import StepwellError


def require(package: str, purpose: str) -> None:
    if find_spec(package) is None:
        raise StepwellError(f"{purpose} needs {package}; run: pip install {package}")


@contextmanager
def loading(option: str, name: str) -> Iterator[str]:
    """Around a `from_pretrained` of `name`, which it yields with any `~` expanded."""
    name = str(Path(name).expanduser()) if name.startswith("~") else name
    if not Path(name).is_dir() and (name.startswith((".", "/")) or Path(name).exists()):
        raise StepwellError(f"{option} {name} is not a folder; give a folder or a Hub name")
    try:
        yield name
    except (OSError, ValueError, ImportError, SafetensorError) as cause:
        reason = str(cause).strip().partition("\n")[0]
        raise StepwellError(
            f"cannot load {option} {name}: {reason} (give a Hub name, or a folder such as "
            "runs/train/checkpoint-300)"
        ) from cause
