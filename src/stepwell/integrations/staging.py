"""Moving files between a bucket and the local folders that transformers reads and writes."""

from collections.abc import Iterable
from pathlib import Path

from stepwell.checkpoint.stores.client import Bucket
from stepwell.checkpoint.stores.paths import Location, StorePath, name_within, streamed


def download(files: Iterable[Location], folder: Location, to: Path) -> Path:
    """Copy `files`, which lie under `folder`, to the same places under `to`."""
    for file in files:
        target = to / name_within(file, folder)
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("wb") as copy:
            copy.writelines(streamed(file))
    return to


def upload(folder: Path, to: StorePath) -> None:
    """Copy all the files under `folder`. Configs go last, as readers start there."""
    assert isinstance(to.source, Bucket)
    files = (path for path in folder.rglob("*") if path.is_file())
    for path in sorted(files, key=lambda path: path.name.endswith("config.json")):
        to.source.write((to / name_within(path, folder)).key, streamed(path), path.stat().st_size)
