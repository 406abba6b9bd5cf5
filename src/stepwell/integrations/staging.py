"""Moving files between a bucket and the local folders that transformers reads and writes."""

import shutil
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from stepwell.checkpoint.stores.bucket import Bucket
from stepwell.checkpoint.stores.paths import Location, StorePath, name_within

_BLOCK = 2**24


def download(files: Iterable[Location], folder: Location, to: Path) -> Path:
    """Copy `files`, which lie under `folder`, to the same places under `to`."""
    for file in files:
        target = to / name_within(file, folder)
        target.parent.mkdir(parents=True, exist_ok=True)
        with file.open("rb") as source, target.open("wb") as copy:
            shutil.copyfileobj(source, copy, _BLOCK)
    return to


def upload(folder: Path, to: StorePath) -> None:
    """Copy the files that are directly in `folder`. Configs go last, as readers start there."""
    assert isinstance(to.source, Bucket)
    files = (path for path in folder.iterdir() if path.is_file())
    for path in sorted(files, key=lambda path: path.name.endswith("config.json")):
        with path.open("rb") as file:
            blocks = iter(partial(file.read, _BLOCK), b"")
            to.source.write((to / path.name).key, blocks, path.stat().st_size)
