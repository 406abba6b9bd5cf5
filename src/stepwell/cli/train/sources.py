"""From what `--data` names to files on this machine: `datasets` finds, fetches and unpacks them."""

import glob
import os
import re
import tarfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from lzma import LZMAError
from pathlib import Path, PurePath
from tempfile import TemporaryDirectory
from types import ModuleType

from stepwell import StepwellError
from stepwell.cli.console import say
from stepwell.cli.extras import require
from stepwell.errors import listing

Splits = Sequence[str]

FORMATS = {
    **dict.fromkeys([".txt", ".text", ".md", ".rst"], "text"),
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "json"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
    **{".csv": "csv", ".tsv": "tsv", ".arrow": "arrow"},
}
_PACKED = (".gz", ".bz2", ".xz", ".zst", ".zstd", ".lz4", ".zip", ".tar", ".tgz")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")


@dataclass(frozen=True)
class DataFile:
    path: Path
    name: str
    """What messages call the file. The path of an unpacked or fetched one would mean nothing."""
    suffix: str
    """The suffix that gives the format, such as `.csv` for `a.CSV.gz`."""
    is_packed: bool = False

    @classmethod
    def at(cls, path: Path, name: str) -> "DataFile":
        plain = PurePath(path.name.lower())
        while plain.suffix in _PACKED:
            plain = PurePath(plain.stem)
        return cls(path, name, plain.suffix, is_packed=path.suffix.lower() in _PACKED)


def datasets_library() -> ModuleType:
    """Imported only when needed, as that takes a second or two."""
    require("datasets", "this --data")
    import datasets

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # or reading a local file goes online
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)  # it logs each error that it raises
    library: ModuleType = datasets
    return library


def cache_folder() -> Path:
    folder = Path(datasets_library().config.HF_DATASETS_CACHE, "stepwell").expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def find(
    data: str, config: str | None = None, split: str | None = None, usual: Splits = ("train",)
) -> list[DataFile]:
    """The files of a path, a pattern or a Hub name, in an order that depends on names alone.

    Args:
        usual: Without a `split`, the first of these that the data has is taken.
    """
    path = Path(os.path.expanduser(data))  # noqa: PTH111, as pathlib raises on `~$draft.txt`
    if not data or _URL.match(data):
        raise StepwellError("--data takes a local file, a folder, a pattern or a Hub name; no URL")
    try:
        exists, file = path.exists(), DataFile.at(path, data)
        looks_local = file.suffix in FORMATS or file.is_packed or path.parent.exists()
        if not exists and not looks_local and _HUB_NAME.fullmatch(data):
            return _on_hub(data, config, [split] if split else usual)
        if config is not None:
            raise StepwellError(f"--data-config is for a Hub name, not for {data}; leave it out")
        if path.is_dir():
            return _in_folder(path, data, split, usual)
        if split is not None:
            raise StepwellError(f"--data-split is for a folder or a Hub name, not for {data}")
        if not exists and glob.escape(data) != data:
            if not (paths := _matches(str(path), Path.cwd())):
                raise StepwellError(f"no file matches --data {data}; check the pattern")
            return [DataFile.at(match, str(match)) for match in paths]
        path.stat()
    except OSError as cause:
        raise StepwellError(f"cannot read {data}: {cause.strerror}; check the path") from cause
    return [file]


def unpacked(file: DataFile) -> Iterator[DataFile]:
    """The file itself, or what it holds, which stays on disk until the next is asked for."""
    if not file.is_packed:
        yield file
        return
    datasets_library()
    from datasets.utils.extract import ExtractManager

    with TemporaryDirectory(prefix="unpacked-", dir=cache_folder()) as scratch:
        try:
            path = Path(ExtractManager(scratch).extract(str(file.path)))
        except (
            *(OSError, EOFError, ImportError),
            *(zlib.error, LZMAError, zipfile.BadZipFile, tarfile.TarError),
        ) as cause:
            raise StepwellError(f"cannot unpack {file.name}: {cause}") from cause
        if path.is_dir():
            for member in _in_folder(path, file.name, None, ["train"]):
                yield from unpacked(member)
        else:
            yield DataFile(path, file.name, file.suffix)


def _matches(pattern: str, folder: Path) -> list[Path]:
    resolve = datasets_library().data_files.resolve_pattern
    try:
        return sorted(map(Path, resolve(pattern, glob.escape(str(folder)))))
    except FileNotFoundError:
        return []


def _in_folder(folder: Path, name: str, split: str | None, usual: Splits) -> list[DataFile]:
    folder = folder.resolve()
    files, others = [], []
    for path in _matches("**", folder):
        file = DataFile.at(path, str(PurePath(name, path.relative_to(folder))))
        if path.name == "state.json" and path.with_name("dataset_info.json").exists():
            continue  # written by `save_to_disk`
        if file.suffix in FORMATS or file.is_packed:
            files.append(file)
        else:
            others.append(file.name)
    if not files:
        raise StepwellError(
            f"{name} has no file that ends in {', '.join(FORMATS)}; "
            "to read other files as text, give a pattern such as 'src/**/*.py'"
        )
    if others:
        say(f"note: left out, as the suffix gives no known format: {listing(others)}")
    folders = (Path(root, child) for root, children, _ in os.walk(folder) for child in children)
    if links := [str(path) for path in folders if path.is_symlink()]:
        say(f"note: left out, as links to folders are not followed: {listing(links)}")
    splits = _splits(folder, {file.path for file in files})
    if split is None and (len(splits) == 1 or splits.keys().isdisjoint(usual)):
        return files
    split = _chosen([split] if split else usual, list(splits), name)
    if left_out := [file.name for file in files if file.path not in splits[split]]:
        say(f"note: left out, as not in the split {split!r}: {listing(left_out)}")
    return [file for file in files if file.path in splits[split]]


def _chosen(wanted: Splits, there: Splits, name: str) -> str:
    if (split := next((each for each in wanted if each in there), None)) is None:
        raise StepwellError(
            f"{name} has no split {' or '.join(map(repr, wanted))}, only "
            f"{', '.join(map(repr, there))}; choose one with --data-split or --eval-split"
        )
    return split


def _splits(folder: Path, paths: set[Path]) -> dict[str, set[Path]]:
    """By the words that `datasets` knows, if all files have one: `training.md` alone is prose."""
    keywords = datasets_library().data_files.SPLIT_KEYWORDS
    split_of = {word: str(split) for split, words in keywords.items() for word in words}
    splits: dict[str, set[Path]] = {}
    for path in sorted(paths):
        words = re.findall("[a-z]+", str(path.relative_to(folder)).lower())
        if (split := next(filter(None, map(split_of.get, words)), None)) is None:
            return {"train": paths}
        splits.setdefault(split, set()).add(path)
    return splits


def _on_hub(name: str, config: str | None, wanted: Splits) -> list[DataFile]:
    """The Arrow files that `datasets` keeps of it, so a resume needs no network."""
    datasets = datasets_library()
    with _hub_errors(name, datasets):
        builder = datasets.load_dataset_builder(name, config)
        splits = builder.config.data_files or builder.info.splits or wanted
        split = _chosen(wanted, list(map(str, splits)), name)
        say(f"fetching {name}, unless it is in the cache")
        builder.download_and_prepare()
        files = builder.as_dataset(split).cache_files
    return [DataFile(Path(file["filename"]), name, ".arrow") for file in files]


@contextmanager
def _hub_errors(name: str, datasets: ModuleType) -> Iterator[None]:
    try:
        yield
    except StepwellError:
        raise
    except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as cause:
        reason = " ".join(str(cause).partition("Example of usage")[0].split())
        hint = "choose with --data-config" if "config" in reason.lower() else "check the name"
        raise StepwellError(
            f"--data {name} is no local path, and cannot be loaded from the Hub: {reason} ({hint})"
        ) from cause
