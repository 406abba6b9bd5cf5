"""Where a logger's files go."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from stepwell.errors import StepwellError

OptionalPath = str | os.PathLike[str] | None


def local_path(given: OptionalPath, root: str, name: str) -> Path:
    """The path that the user gave, or else `name` in the run's folder."""
    if "://" in (text := f"{root}/{name}" if given is None else os.fspath(given)):
        raise StepwellError(
            f"cannot append to {text}, which is in a bucket; give the logger a local path"
        )
    return Path(text).expanduser().absolute()


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as cause:
        raise StepwellError(
            f"cannot write {path}: {cause.strerror}. Earlier checkpoints are whole; make room or "
            "choose another path, and run again"
        ) from cause
