"""A run's folder on each kind of store, with a back door to its files and to its operations."""

import errno
import itertools
import os
import secrets
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest
import stores
from obstore.store import from_url
from writers import Filled

import stepwell


class Place:
    def checkpoints(self, model, **options):
        return stepwell.Checkpoints(self.root, {"model": model}, **self.options | options)

    def save(self, *steps, **options):
        """A new process's worth of work: resume, save each step filled with its number, close."""
        with self.checkpoints(model := Filled(), **options) as checkpoints:
            checkpoints.resume()
            for step in steps:
                model.fill(step)
                checkpoints.save(step)
        return self

    def resume(self, path=None):
        """The step, and the value of the weights."""
        return self.checkpoints(model := Filled()).resume(path), model.value

    def call(self, function, *arguments, **options):
        storage = self.options.get("storage_options")
        return function(self.root, *arguments, storage_options=storage, **options)

    def folders(self):
        return sorted({name.split("/")[0] for name in self.names()})

    def contents(self):
        return {name: self.read(name) for name in self.names()}

    def find(self, step, ending):
        folder = f"checkpoint-{step}/"
        (name,) = (n for n in self.names() if n.startswith(folder) and n.endswith(ending))
        return name

    def flip(self, name, offset=None):
        data = bytearray(self.read(name))
        data[len(data) // 2 if offset is None else offset] ^= 1
        self.write(name, bytes(data))


class Disk(Place):
    stride = 2
    """A test that has a case for each read takes every so many."""

    def __init__(self, folder):
        self.root, self.options = str(folder / secrets.token_hex(4)), {}

    def folders(self):
        return sorted({path.name for path in Path(self.root).iterdir()} - {".lock"})

    def another(self):
        return Disk(Path(self.root).parent)

    def names(self):
        paths = set(Path(self.root).rglob("*")) - {Path(self.root, ".lock")}
        return sorted(path.relative_to(self.root).as_posix() for path in paths if path.is_file())

    def read(self, name):
        return Path(self.root, name).read_bytes()

    def write(self, name, content):
        Path(self.root, name).parent.mkdir(parents=True, exist_ok=True)
        Path(self.root, name).write_bytes(content)

    def delete(self, name):
        Path(self.root, name).unlink()

    @contextmanager
    def before_each_change(self, hook):
        """If `hook()` is true, the operation fails as on a full disk."""

        def watched(operation):
            def run(*arguments, **options):
                if hook():
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                return operation(*arguments, **options)

            return run

        with pytest.MonkeyPatch.context() as patch:
            for name in ("mkdir", "fsync", "rename", "unlink", "rmdir"):
                patch.setattr(os, name, watched(vars(os)[name]))
            yield

    @contextmanager
    def before_read(self, turn, act):
        count = itertools.count()

        def watched(operation):
            def run(*arguments, **options):
                if next(count) == turn:
                    act()
                return operation(*arguments, **options)

            return run

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Path, "open", watched(Path.open))
            patch.setattr(Path, "is_file", watched(Path.is_file))
            yield


class InBucket(Place):
    stride = 11

    def __init__(self, proxy, scheme, options_for):
        self.proxy, self._scheme, self._options_for = proxy, scheme, options_for
        self.root = stores.new_url(scheme)
        self.options = {"storage_options": options_for(proxy.server_port), "lease_seconds": 600}
        direct = options_for(proxy.target) | {"client_options": {"allow_http": True}}
        self._client = from_url(self.root, **direct)

    def another(self):
        return InBucket(self.proxy, self._scheme, self._options_for)

    def names(self):
        return sorted(meta["path"] for meta in self._client.list().collect())

    def read(self, name):
        return bytes(self._client.get(name).bytes())

    def write(self, name, content):
        self._client.put(name, content, use_multipart=False)

    def delete(self, name):
        self._client.delete(name)

    @contextmanager
    def obeying(self, rule):
        self.proxy.rule = rule
        try:
            yield
        finally:
            self.proxy.rule = None

    def before_each_change(self, hook):
        """If `hook()` is true, the request fails as on a full store."""
        lock = threading.Lock()

        def rule(method, path, headers):
            with lock:
                return 507 if method not in ("GET", "HEAD") and hook() else None

        return self.obeying(rule)

    def before_read(self, turn, act):
        count = itertools.count()
        return self.obeying(lambda *request: act() if next(count) == turn else None)


def _behind_a_proxy(server):
    with server() as port, stores.Proxy(port) as proxy:
        yield proxy


@pytest.fixture(scope="session")
def moto():
    yield from _behind_a_proxy(stores.moto)


@pytest.fixture(scope="session")
def minio():
    if not stores.minio_program():
        pytest.skip("MinIO is not installed; run: make minio")
    yield from _behind_a_proxy(stores.minio)


@pytest.fixture(scope="session")
def azurite():
    if not stores.azurite_program():
        pytest.skip("Azurite is not installed; run: npm install --global azurite")
    yield from _behind_a_proxy(stores.azurite)


def _place(request):
    if request.param == "disk":
        return Disk(request.getfixturevalue("tmp_path"))
    proxy = request.getfixturevalue(request.param)
    if request.param == "azurite":
        return InBucket(proxy, "az", stores.azure_options)
    return InBucket(proxy, "s3", stores.s3_options)


_REAL = [pytest.param(name, marks=pytest.mark.slow) for name in ("minio", "azurite")]


@pytest.fixture(params=["disk", "moto", *_REAL])
def place(request):
    return _place(request)


@pytest.fixture(params=["moto", _REAL[0]])
def bucket(request):
    return _place(request)


@pytest.fixture
def disk(tmp_path):
    return Disk(tmp_path)
