"""A folder in a bucket, which has no rename.

Each save writes its files under a prefix of its own, `checkpoint-<step>/save-<random>/`. The commit
is a conditional put of `checkpoint-<step>/manifest.json`, which names that prefix.
"""

import secrets
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain, count
from pathlib import Path

from stepwell.checkpoint.stores.base import COMMITTED, SAVE, Blocks, Store, Survey, Undeleted
from stepwell.checkpoint.stores.chunks import Recorder
from stepwell.checkpoint.stores.client import Bucket
from stepwell.checkpoint.stores.fetching import Fetcher
from stepwell.checkpoint.stores.lease import SECONDS, Lease, leased
from stepwell.checkpoint.stores.manifest import MOST_BYTES, NAME, FileRecord, Manifest
from stepwell.checkpoint.stores.paths import Listing, StoreError, StorePath, check_new_name
from stepwell.checkpoint.stores.reading import streamed
from stepwell.checkpoint.stores.snapshot import BucketSnapshot, Snapshot
from stepwell.errors import CheckpointError
from stepwell.threads import in_parallel

_DOOMED = ".deleting"
"""Marks a folder of plain files, which was copied here or is another tool's, as deleted."""
_SURVEYS = 20


def _is_committed(listing: Listing) -> bool:
    """Whether a folder claims to be a checkpoint: it has more than saves without a manifest."""
    has_more = bool(listing.files) or not all(map(SAVE.fullmatch, listing.folders))
    return has_more and _DOOMED not in listing.files


class BucketStore(Store):
    root: StorePath
    is_remote = True

    def __init__(self, root: StorePath, lease_seconds: float = SECONDS) -> None:
        assert isinstance(root.source, Bucket)
        self.root, self._bucket, self._seconds = root, root.source, lease_seconds
        self._lease: Lease | None = None
        self._in_doubt: dict[str, str] = {}
        """By checkpoint, a save whose manifest may yet arrive and replace the one that is there."""
        self._written: list[str] | None = None

    @property
    def identity(self) -> object:
        return self._bucket.identity, self.root.key

    def survey(self) -> Survey:
        listings = self._listings()
        committed = {_step(name): name for name, each in listings.items() if _is_committed(each)}
        unfinished = [
            f"{name}/{save}"
            for name, each in listings.items()
            if not each.files and not _is_committed(each)
            for save in each.folders
            if not self._is_set_aside(f"{name}/{save}")
        ]
        return Survey(dict(sorted(committed.items())), unfinished)

    def sizes(self, key: str, names: Collection[str]) -> dict[str, int]:
        return self._bucket.sizes((self.root / key).key)

    def revision(self) -> None:
        """Always None: the lease keeps others out, and listing at each save would be slow."""

    def stamp(self) -> object:
        if (manifest := self._bucket.head((self.root / NAME).key)) is not None:
            return manifest.e_tag
        return _is_committed(self._children("")) or self.root.is_file() or None

    def snapshot(self, manifest: Manifest, is_current: Callable[[], bool]) -> Snapshot:
        problems = partial(self.size_problems, manifest.folder, manifest.files)
        return BucketSnapshot(self.root, manifest, is_current, Fetcher(self._bucket), problems)

    def write(self, key: str, name: str, blocks: Blocks, size: int = 0) -> FileRecord:
        check_new_name(name)
        recorder, path = Recorder(), self.root / key / name
        if self._written is not None:
            self._written.append(path.key)
        self._bucket.write(path.key, recorder.passing(blocks), size)
        return recorder.record()

    @contextmanager
    def local_folder(self, key: str) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="stepwell-") as folder:
            yield Path(folder)

    def adopt(self, key: str, name: str, folder: Path) -> FileRecord:
        return self.write(key, name, streamed(folder / name), (folder / name).stat().st_size)

    def amend(self, name: str, manifest: Manifest) -> None:
        self._confirm()
        key = (self.root / name / NAME).key
        version, content = self._bucket.head(key), manifest.to_bytes(manifest.folder)
        if version is None or self._bucket.swap(key, content, version) is None:
            raise CheckpointError(
                f"another writer has changed {self.root / name}; stop one of the two runs"
            )

    @contextmanager
    def staged(self, *, replace: bool = False) -> Iterator[Store]:
        """A bucket has no rename, so each file appears as it is finished."""
        draft, written = BucketStore(self.root), list[str]()
        draft._written = written
        try:
            yield draft
        except BaseException:
            with suppress(StoreError):  # the first error is the one to report
                self._bucket.delete(written[::-1])
            raise

    def lock(self) -> object:
        self._lease = leased(self._bucket, self.root, self.root.key, self._seconds)
        return self._lease, self._lease.lapses

    def unlock(self) -> None:
        self._lease = None

    def sweep(self, only: str | None = None) -> Undeleted:
        """Files without a manifest may also be a copy that is under way.

        So they go only if a writer was killed here, or if this process has left them.
        """
        assert self._lease is not None
        undeleted, lease = Undeleted(), self._lease
        listings = self._listings() if only is None else {only: self._children(only)}
        for name, listing in listings.items():
            if not _is_committed(listing):
                if lease.follows_a_kill or name in lease.touched or _DOOMED in listing.files:
                    undeleted |= self._attempt(name, partial(self._clear, name))
            elif len(saves := list(filter(SAVE.fullmatch, listing.folders))) > 1 or (
                saves and len(listing.files) > 1
            ):
                undeleted |= self._attempt(name, partial(self._clear_unused, name))
        return undeleted

    def begin(self, name: str) -> str:
        assert self._lease is not None
        self._lease.touched.add(name)
        if (self.root / name / _DOOMED).is_file():  # the mark would hide the new checkpoint too
            self._clear(name)
        return f"{name}/save-{secrets.token_hex(8)}"

    def commit(self, key: str, manifest: Manifest, *, replace: bool) -> None:
        checkpoint, _, save = key.partition("/")
        content, target = manifest.to_bytes(save), (self.root / checkpoint / NAME).key
        self.check_written(key, manifest.files)
        found = self._bucket.read_small(target, MOST_BYTES) if replace else None
        earlier, expected = found or (b"", None)
        self._confirm()
        if expected is not None:
            self._in_doubt[checkpoint] = save
        version = self._bucket.swap(target, content, expected)
        self._in_doubt.pop(checkpoint, None)
        if version is None:
            raise CheckpointError(
                f"another writer has committed {self.root / checkpoint}; stop one of the two runs"
            )
        try:
            self._confirm()
        except CheckpointError:
            # This process may have stalled for so long that a new writer swept the files away.
            if self.size_problems(key, manifest.files):
                if expected is not None:
                    self._bucket.swap(target, earlier, version)
                elif (now := self._bucket.head(target)) and now.e_tag == version.e_tag:
                    self._bucket.delete([target])
            raise

    def _files_in(self, key: str) -> list[str]:
        return list(self.sizes(key, ()))

    def _rescue(self, key: str, target: str) -> None:
        places = chain([target], (f"{target}.{number}" for number in count(1)))
        name = next(each for each in places if not (self.root / each).is_file())
        self.write("", name, streamed(self.root / key), (self.root / key).stat().st_size)

    def _delete(self, name: str) -> Undeleted:
        def delete() -> None:
            listing, folder = self._children(name), self.root / name
            self._confirm().touched.add(name)
            if listing.files == [NAME] and all(map(SAVE.fullmatch, listing.folders)):
                self._bucket.delete([(folder / NAME).key])
            elif any(listing):
                self._bucket.write((folder / _DOOMED).key, [b""])
            self._in_doubt.pop(name, None)
            self._clear(name)

        return self._attempt(name, delete)

    def delete_file(self, name: str) -> None:
        self._bucket.delete([(self.root / name).key])

    def delete_run(self) -> Undeleted:
        self.lock()
        try:
            names = self.survey().committed.values()
            return {path: why for name in names for path, why in self.delete(name).items()}
        finally:
            self.unlock()

    def set_aside(self, step: int) -> str:
        """The manifest moves in among the save's own files, which then make a checkpoint alone."""
        folder = self.root / (name := f"checkpoint-{step}")
        delete: Callable[[str], Undeleted] = self._delete  # a copy has any added files too
        if (manifest := Manifest.read_if_whole(folder)) is not None and manifest.folder:
            target = f"{name}/{manifest.folder}"
            self.write(target, NAME, [manifest.to_bytes()])
            delete = self.delete
        else:
            names = (f"{name}.set-aside-{number}" for number in count(1))
            target = next(each for each in names if not (self.root / each).is_dir())
            for file, size in self._bucket.sizes(folder.key).items():
                self._bucket.write((self.root / target / file).key, streamed(folder / file), size)
        if undeleted := delete(name):
            raise StoreError(undeleted[str(folder)])
        return target

    def _listings(self) -> dict[str, Listing]:
        """Each checkpoint's folder takes a request, and a live writer may move on meanwhile.

        So those that are not committed are looked at again, until nothing changes.
        """
        listings: dict[str, Listing] = {}
        for _ in range(_SURVEYS):
            names = filter(COMMITTED.fullmatch, self._children("").folders)
            unsure = [n for n in names if n not in listings or not _is_committed(listings[n])]
            found = dict(zip(unsure, in_parallel(self._occupied, unsure, 16), strict=True))
            is_settled = (
                all(map(_is_committed, found.values())) or found.items() <= listings.items()
            )
            listings |= found
            if is_settled:
                break
        return {name: listing for name, listing in listings.items() if any(listing)}

    def _children(self, name: str) -> Listing:
        return self._bucket.children((self.root / name).key)

    def _occupied(self, name: str) -> Listing:
        """Under Azure's hierarchical namespace a folder outlasts its files, and counts as none."""
        listing = self._children(name)
        if listing.files or not listing.folders:
            return listing
        used = {file.partition("/")[0] for file in self._bucket.sizes((self.root / name).key)}
        return Listing([each for each in listing.folders if each in used], [])

    def _is_set_aside(self, save: str) -> bool:
        return (self.root / save / NAME).is_file()

    def _clear_unused(self, name: str) -> None:
        """What a replaced checkpoint, or a killed attempt to replace it, has left in its folder."""
        if (manifest := Manifest.read_if_whole(self.root / name)) is not None:
            self._clear(name, keep=lambda part: part == manifest.folder or not SAVE.fullmatch(part))

    def _clear(self, name: str, keep: Callable[[str], bool] = lambda part: False) -> None:
        folder = self.root / name
        files = self._bucket.sizes(folder.key)
        parts = {file: file.partition("/")[0] for file in files}
        spared = {
            part for part in parts.values() if SAVE.fullmatch(part) and f"{part}/{NAME}" in files
        }
        spared.add(self._in_doubt.get(name, ""))
        doomed = [file for file, part in parts.items() if part not in spared and not keep(part)]
        if doomed:
            self._confirm()  # after the listing, which therefore holds nothing of a new writer's
        self._bucket.delete([(folder / file).key for file in doomed if file != _DOOMED])
        self._bucket.delete([(folder / file).key for file in doomed if file == _DOOMED])
        if len(doomed) == len(files) and not spared - {""} and (self.root / name).is_dir():
            with suppress(StoreError):  # an empty folder only costs later listings a request
                self._delete_folders(name)

    def _delete_folders(self, key: str) -> None:
        for folder in self._children(key).folders:
            self._delete_folders(f"{key}/{folder}")
        self.delete_file(key)

    def _attempt(self, name: str, delete: Callable[[], None]) -> Undeleted:
        try:
            delete()
        except StoreError as error:
            return {str(self.root / name): str(error)}
        return {}

    def _confirm(self) -> Lease:
        assert self._lease is not None
        self._lease.confirm()
        return self._lease


def _step(name: str) -> int:
    return int(name.removeprefix("checkpoint-"))
