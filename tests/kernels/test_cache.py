"""The cache of compiled kernels on disk."""

import ctypes
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import python

from stepwell.jit import disk_cache, llvm

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="sets XDG_CACHE_HOME")


def result_of(number):
    """What a kernel that writes `number` writes."""
    cell = ctypes.c_int64()
    code = f"""
        define void @write(i64 %address) {{
            %cell = inttoptr i64 %address to ptr
            store i64 {number}, ptr %cell
            ret void
        }}"""
    address = llvm.loaded(number, lambda: code)("write")
    ctypes.CFUNCTYPE(None, ctypes.c_int64)(address)(ctypes.addressof(cell))
    return cell.value


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "stepwell" / "kernels"


@pytest.fixture
def compilations(monkeypatch):
    codes, compiled = [], llvm._compiled
    monkeypatch.setattr(llvm, "_compiled", lambda code: codes.append(code) or compiled(code))
    return codes


def test_an_entry_serves_only_its_code_processor_and_compiler(folder, compilations, monkeypatch):
    assert [result_of(number) for number in (1, 2, 1, 2)] == [1, 2, 1, 2]
    assert len(compilations) == 2
    generic = llvm.target()._replace(processor="", features="")
    monkeypatch.setattr(llvm, "target", lambda: generic)
    assert result_of(1) == 1
    monkeypatch.setattr(llvm.llvmlite, "__version__", "another")
    assert result_of(1) == 1
    assert len(compilations) == len(list(folder.iterdir())) == 4
    assert folder.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    "damage",
    [
        lambda entry, other: b"",
        lambda entry, other: entry[: len(entry) // 2],
        lambda entry, other: bytes(len(entry)),
        lambda entry, other: entry[:70] + bytes([entry[70] ^ 1]) + entry[71:],
        lambda entry, other: other,
    ],
    ids=["empty", "cut", "zeroed", "a flipped bit", "another kernel's"],
)
def test_a_damaged_entry_is_compiled_again_once(folder, compilations, damage):
    result_of(1)
    (path,) = folder.iterdir()
    result_of(2)
    (other,) = set(folder.iterdir()) - {path}
    path.write_bytes(damage(path.read_bytes(), other.read_bytes()))
    assert [result_of(1), result_of(1)] == [1, 1]
    assert len(compilations) == 3


def test_edited_sources_get_entries_of_their_own_or_none(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(disk_cache, "_PACKAGE", package := tmp_path / "package")
    monkeypatch.setattr(disk_cache, "_sources", disk_cache._sources.__wrapped__)
    assert disk_cache.cached("key", lambda: b"no sources") == b"no sources"
    (package / "precision").mkdir(parents=True)
    for name in ("__init__.py", "precision/codecs.py"):
        (package / name).write_text("edited while this process runs")
        assert disk_cache.cached("key", lambda: b"of unknown code") == b"of unknown code"
        os.utime(package / name, (0, 0))
        assert disk_cache.cached("key", name.encode) == name.encode()
        assert disk_cache.cached("key", lambda: b"made again") == name.encode()
    assert len(list(folder.iterdir())) == 2


def test_a_cache_that_cannot_be_written_only_costs_time(folder, compilations):
    folder.parent.write_text("a file, where even root cannot make a folder")
    assert [result_of(1), result_of(1)] == [1, 1]
    assert len(compilations) == 2


def test_a_user_with_no_home_only_loses_time(compilations, tmp_path, monkeypatch):
    monkeypatch.delenv("HOME", raising=False)
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    monkeypatch.chdir(tmp_path)
    assert [result_of(1), result_of(1)] == [1, 1]
    assert len(compilations) == 2
    assert not list(tmp_path.iterdir())


def test_processes_that_start_at_once_leave_what_the_next_needs(folder):
    code = """
        import stepwell, torch, xxhash
        from stepwell.jit import llvm
        from support import parameters, raw_bytes, run
        {}
        params = parameters(torch.bfloat16, [(70, 100)])
        optimizer = run(stepwell.AdamW(params, max_grad_norm=1.0, state_bits=8), range(3))
        print(xxhash.xxh3_64_hexdigest(raw_bytes(optimizer.master(params[0]))))
    """
    with ThreadPoolExecutor() as pool:
        first = set(pool.map(python, [code.format("")] * 3))
    assert [path.is_file() for path in folder.iterdir()] == [True] * 3  # checks, norm, update
    assert first == {python(code.format("del llvm._compiled"))}
