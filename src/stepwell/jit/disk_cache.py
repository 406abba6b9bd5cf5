"""Machine code under the user's cache folder. Whatever goes wrong here only costs time."""

import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

from platformdirs import user_cache_path
from xxhash import xxh3_128_digest

_IMPORTED_AT = time.time()
_PACKAGE = Path(__file__).parents[1]
_SEAL = 16


def cached(key: str, make: Callable[[], bytes]) -> bytes:
    """What `make` gave for `key` in any process. Any number of them may ask at once."""
    if (sources := _sources()) is None or (root := _root()) is None:
        return make()
    name = xxh3_128_digest(sources + key.encode())
    path = root / name.hex()
    with suppress(OSError):
        entry = path.read_bytes()
        if entry[-_SEAL:] == xxh3_128_digest(name + entry[:-_SEAL]):
            return entry[:-_SEAL]
    made = make()
    with suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            (draft := Path(folder, path.name)).write_bytes(made + xxh3_128_digest(name + made))
            draft.replace(path)
    return made


def _root() -> Path | None:
    """None for a user with no home, as in many containers. Older platformdirs then leaves a "~"."""
    with suppress(RuntimeError):
        if (folder := user_cache_path("stepwell", appauthor=False)).is_absolute():
            return folder / "kernels"
    return None


@cache
def _sources() -> bytes | None:
    """A digest of the code that turns a graph into a kernel, since a checkout keeps its version.

    None if the files are not what this process runs: they are gone, or were replaced meanwhile.
    """
    folders = "jit", "kernels", "kernels/cpu", "precision"
    files = [_PACKAGE / "__init__.py", *(f for d in folders for f in _PACKAGE.glob(f"{d}/*.py"))]
    with suppress(OSError):
        text = b"".join(file.read_bytes() for file in sorted(files))
        if all(file.stat().st_mtime <= _IMPORTED_AT for file in files):
            return xxh3_128_digest(text)
    return None
