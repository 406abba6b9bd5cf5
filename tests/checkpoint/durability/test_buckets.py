"""What only an object store has: URLs, credentials, a lease, lost replies, and costly reads."""

import itertools
import json
import os
import pickle
import random
import re
import shutil
import signal
import time
import traceback
from pathlib import Path

import pytest
import stores
import torch
import writers
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same_bits
from writers import Filled

import stepwell
from stepwell import CheckpointError, Checkpoints, StepwellWarning
from stepwell.checkpoint.stores import chunks, fetching, snapshot
from stepwell.checkpoint.stores.chunks import LONGEST, Chunks, Recorder
from stepwell.checkpoint.stores.client import Bucket


@pytest.mark.parametrize(
    ("root", "message"),
    [
        ("nosuch://bucket/run", "cannot use nosuch:// URLs"),
        (Path("nosuch://bucket/run"), "cannot use nosuch:// URLs"),
        ("https://me:hunter2@127.0.0.1/run", "cannot use https:// URLs"),
        ("s3://me:hunter2@bucket/run", "has a password"),
        ("s3://me:hunter2/x@bucket/run", "has a password"),
        ("az://bucket/run?sig=hunter2", "or a query"),
        ("s3://", "no place in a bucket"),
        ("s3://bucket/../run", "no place in a bucket"),
    ],
)
def test_a_url_that_is_not_ours_is_refused_and_makes_no_folder(
    tmp_path, monkeypatch, root, message
):
    monkeypatch.chdir(tmp_path)
    options = {"storage_options": stores.s3_options(1)}
    for use in (
        lambda: Checkpoints(root, {}, **options),
        lambda: Checkpoints("run", {}, **options).resume(root),
        lambda: stepwell.verify_checkpoints(root, **options),
    ):
        with pytest.raises(CheckpointError, match=message) as refusal:
            use()
        assert "hunter2" not in str(refusal.value)
    assert not any(tmp_path.iterdir())


def test_a_file_url_is_a_folder(tmp_path):
    assert Checkpoints((tmp_path / "a b").as_uri(), {}).save(1) == tmp_path / "a b/checkpoint-1"


def test_a_url_survives_pathlib_odd_names_and_the_environment(bucket, monkeypatch):
    options = bucket.options["storage_options"]
    for name in ("endpoint", "access_key_id", "secret_access_key", "region"):
        monkeypatch.setenv(f"AWS_{name.upper()}", options[name])
    root = f"{bucket.root}/é [1] 100%/"
    with Checkpoints.from_arguments({"output_dir": root}, {"model": Filled(3)}) as checkpoints:
        path = checkpoints.save(3)
    assert str(path) == f"{root}checkpoint-3" == pickle.loads(pickle.dumps(path))
    assert "é [1] 100%/checkpoint-3/manifest.json" in bucket.names()
    assert Checkpoints(Path(root), {"model": (model := Filled())}).resume(path) == model.value == 3


def test_credentials_reach_no_message_and_no_file(bucket):
    def everything_in(error):
        causes = [error]
        for each in causes:
            causes += filter(None, {each.__cause__, each.__context__})
        return "".join([*traceback.format_exception(error), *map(repr, causes)])

    with bucket.checkpoints(Filled()) as checkpoints:
        texts = [repr(path := checkpoints.save(1)), str(pickle.dumps(path)), str(bucket.contents())]
        for status, use in itertools.product(
            (403, 500), (checkpoints.resume, lambda: checkpoints.save(2))
        ):
            with bucket.obeying(lambda *_, s=status: s), pytest.raises(CheckpointError) as error:
                use()
            texts.append(everything_in(error.value))
            assert str(status) in texts[-1]
    assert not [text for text in texts if stores.KEY in text or stores.SECRET in text]


@pytest.mark.parametrize(
    ("change", "message"),
    [({"secret_key_id": "x"}, "'secret_key_id' is not valid"), ({}, "NoSuchBucket")],
)
def test_a_wrong_option_or_bucket_is_named_and_is_no_fresh_start(bucket, change, message):
    options = bucket.options["storage_options"] | change
    with pytest.raises(CheckpointError, match=message):
        Checkpoints("s3://absent/run", {}, storage_options=options).resume()


def test_an_outage_is_not_taken_for_damage(bucket):
    bucket.save(1, 2)
    with bucket.obeying(lambda method, path, _: 503 if "checkpoint-2/save" in path else None):
        for use in (bucket.resume, lambda: bucket.call(stepwell.verify_checkpoints)):
            with pytest.raises(CheckpointError, match=r"cannot read .*503"):
                use()


@pytest.mark.parametrize("fault", [503, "drop", "lose"])
def test_passing_errors_and_lost_replies_are_retried(bucket, fault):
    count = itertools.count()
    seen = set()

    def rule(method, path, headers):
        request = method, path, headers["If-Match"]
        is_first, _ = request not in seen, seen.add(request)
        return fault if is_first and (method != "GET" or next(count) % 2) else None

    with bucket.obeying(rule):
        assert bucket.save(1, 1, 2, keep=1).resume() == (2, 2)
    assert bucket.folders() == ["checkpoint-2"]


@pytest.mark.parametrize("bucket", ["moto"], indirect=True)  # MinIO would check the signature
def test_a_store_that_ignores_conditions_is_refused(bucket):
    def strip(method, path, headers):
        del headers["If-None-Match"]

    with bucket.obeying(strip), pytest.raises(CheckpointError, match="ignores conditional puts"):
        bucket.save(1)
    assert bucket.names() == []


def test_a_lease_from_another_machine_is_waited_out(bucket):
    bucket.save(1).write(".lease", json.dumps({"host": "far", "pid": 1, "seconds": 0.5}).encode())
    start = time.monotonic()
    bucket.save(2)
    assert time.monotonic() - start >= 0.5
    assert bucket.folders() == ["checkpoint-1", "checkpoint-2"]


def test_a_writer_that_stalls_past_its_lease_can_neither_commit_nor_prune(bucket):
    ours, theirs = writers.CONTEXT.Pipe()
    options = bucket.options | {"lease_seconds": 0.5, "keep": 1}
    with writers.process(writers.hold, bucket.root, options, theirs) as stalled:
        ours.send(1)
        assert ours.recv() is None
        os.kill(stalled.pid, signal.SIGSTOP)
        bucket.save(2)
        os.kill(stalled.pid, signal.SIGCONT)
        for step in (2, 3):  # which check refuses it depends on where it was stopped
            ours.send(step)
            assert re.search("lost its lease|another (run|writer)", ours.recv())
        assert (bucket.resume(), bucket.folders()[-2:]) == (
            (2, 2),
            ["checkpoint-1", "checkpoint-2"],
        )


def test_a_lease_that_was_renewed_too_late_is_no_proof_that_nobody_else_saved(bucket):
    """MinIO lets a stalled renewal succeed after another writer has come and gone."""

    def stall(method, path, headers):
        if method == "PUT" and path.endswith(".lease") and not stalled:
            stalled.append(bucket.write("checkpoint-2/trainer_state.json", b"{}"))
            time.sleep(0.6)

    stalled = []
    with bucket.checkpoints(Filled(1), lease_seconds=0.5) as checkpoints:
        checkpoints.save(1)
        with bucket.obeying(stall):
            time.sleep(1.5)
        with pytest.raises(CheckpointError, match="checkpoint-2 from another run"):
            checkpoints.save(3)


def test_a_commit_that_arrives_after_its_files_were_swept_is_taken_back(bucket):
    """The writer stalls just before its put, and meanwhile another takes over and sweeps."""

    def take_over(method, path, headers):
        if method == "PUT" and path.endswith("manifest.json") and not swept:
            swept.extend(set(bucket.names()) - before)
            for name in swept:
                bucket.delete(name)
            bucket.write(".lease", b'{"id": "another"}')

    swept = []
    with bucket.checkpoints(model := Filled(1)) as checkpoints:
        checkpoints.save(1)
        before, _ = set(bucket.names()), model.fill(2)
        with bucket.obeying(take_over), pytest.raises(CheckpointError, match="lost its lease"):
            checkpoints.save(1)
    assert (set(bucket.names()), bucket.resume()) == (before, (1, 1))


def test_a_forked_child_is_refused_rather_than_left_hanging(bucket):
    ours, theirs = writers.CONTEXT.Pipe()
    with writers.process(writers.use_a_bucket_after_a_fork, bucket.root, bucket.options, theirs):
        assert ours.poll(120)
        assert "start it with the 'spawn' method" in ours.recv()
        assert ours.recv() == "the parent goes on"


def test_a_checkpoint_copied_to_or_from_a_bucket_opens(bucket, disk, tmp_path):
    for name, content in disk.save(1, 2).contents().items():
        bucket.write(name, content)
    assert bucket.resume() == (2, 2)
    assert bucket.save(2, 3, keep=2).folders() == ["checkpoint-2", "checkpoint-3"]
    shutil.rmtree(disk.root)
    for name, content in bucket.contents().items():
        disk.write(name, content)
    assert (disk.resume(), disk.resume(f"{disk.root}/checkpoint-2")) == ((3, 3), (2, 2))


def test_another_tools_checkpoint_opens_from_a_bucket_and_is_never_pruned(bucket, tmp_path):
    torch.save(Filled(5).state_dict(), tmp_path / "weights")
    bucket.write("checkpoint-1/pytorch_model.bin", (tmp_path / "weights").read_bytes())
    with bucket.checkpoints(model := Filled(), overwrite=True, keep=1) as checkpoints:
        checkpoints.resume(bucket.root, weights_only=True)
        with pytest.warns(StepwellWarning, match="not stepwell's"):
            checkpoints.save(1)
    assert (model.value, bucket.folders()) == (5, ["checkpoint-1", "checkpoint-1.set-aside-1"])
    assert (
        bucket.read("checkpoint-1.set-aside-1/pytorch_model.bin")
        == (tmp_path / "weights").read_bytes()
    )


def test_a_half_deleted_copy_does_not_doom_a_later_save_of_its_step(bucket):
    bucket.write("checkpoint-2/.deleting", b"")
    with bucket.checkpoints(Filled(2)) as checkpoints:
        with bucket.obeying(lambda method, path, _: 403 if "delete" in path else None):
            with pytest.warns(StepwellWarning, match="cannot delete"):
                checkpoints.save(1)
            with pytest.raises(CheckpointError, match=r"cannot save .*checkpoint-2"):
                checkpoints.save(2)
        checkpoints.save(2)
    assert bucket.resume() == (2, 2)


@pytest.mark.parametrize("bucket", ["moto"], indirect=True)
def test_googles_conditions_are_on_generations(bucket, monkeypatch):
    """GCS has no emulator of this API, so its client's conditions are put into S3's words."""
    conditions = set()

    def as_s3(method, path, headers):
        headers["Authorization"] = f"AWS {stores.KEY}:unchecked"
        if generation := headers["x-goog-if-generation-match"]:
            conditions.add(name := "If-None-Match" if generation == "0" else "If-Match")
            headers[name] = "*" if generation == "0" else f'"{int(generation):032x}"'

    def as_gcs(headers):
        return {"x-goog-generation": int(headers.get("Etag", "0").strip('"'), 16)}

    monkeypatch.setattr(bucket.proxy, "extra_headers", as_gcs)
    endpoint = bucket.options["storage_options"]["endpoint"]
    options = {"base_url": endpoint, "bearer_token": stores.SECRET, "skip_signature": True}
    bucket.root, bucket.options = bucket.root.replace("s3:", "gs:"), {"storage_options": options}
    with bucket.obeying(as_s3):
        assert bucket.save(1, 1, 2, keep=1).resume() == (2, 2)
    assert (bucket.folders(), conditions) == (["checkpoint-2"], {"If-None-Match", "If-Match"})


class _Memory:
    """As much of a bucket as a `Fetcher` uses."""

    top = "memory:"

    def __init__(self, data):
        self.data = data

    def read(self, key, start, length):
        return memoryview(self.data[start : start + length])


@given(st.lists(st.tuples(st.integers(0, 19_999), st.integers(1, 3000)), max_size=40))
def test_reads_in_any_order_give_the_files_bytes_within_fixed_buffers(reads):
    """With all sizes scaled down."""
    data, recorder = random.Random(0).randbytes(20_000), Recorder()
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"LONGEST": 400, "SMALL": 10, "_ENOUGH": 50}.items():
            patch.setattr(chunks, name, value)
        for name, value in {"LONGEST": 400, "AHEAD": 1200, "_HALF_READ": 800, "_WASTE": 1}.items():
            patch.setattr(fetching, name, value)
        list(recorder.passing(data[start : start + 500] for start in range(0, 20_000, 500)))
        fetcher = fetching.Fetcher(_Memory(data))
        file = fetching.ChunkedFile("file", Chunks(recorder.record()))
        for offset, length in reads:
            fetcher.fill(
                file, offset, buffer := memoryview(bytearray(min(length, 20_000 - offset)))
            )
            assert buffer == data[offset : offset + length]
            assert fetcher._coming_bytes + fetcher._half_read_bytes <= 2 * 1200 + 800


def layers(seed):
    """With tensors of every size class, whose order in the file is not the module's."""
    torch.manual_seed(seed)
    model = torch.nn.Sequential(*(torch.nn.Linear(160, 160) for _ in range(12)))
    model.register_buffer("table", torch.randn(4_500_000))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(160)).sum().backward()
    optimizer.step()
    return {"model": model, "optimizer": optimizer}


def test_a_large_resume_fetches_each_byte_once_and_checks_it_on_the_way(bucket, monkeypatch):
    monkeypatch.setattr(snapshot, "AHEAD", 0)  # so that it counts as large
    saved, state = layers(0), layers(1)
    with Checkpoints(bucket.root, saved, **bucket.options) as checkpoints:
        checkpoints.save(1)
    size, bucket.proxy.fetched = bucket.call(stepwell.inspect_checkpoints)[0].bytes, 0
    checkpoints = Checkpoints(bucket.root, state, **bucket.options)
    assert checkpoints.resume() == 1
    assert 0.99 * size < bucket.proxy.fetched < 1.02 * size
    assert_same_bits(*({k: v.state_dict() for k, v in each.items()} for each in (state, saved)))

    out = bucket.another()  # whose upload reads from the same store as it goes
    bucket.call(stepwell.export_checkpoint, out.root)
    assert out.read("model.safetensors") == bucket.read(bucket.find(1, "model.safetensors"))

    bucket.flip(bucket.find(1, "model.safetensors"))
    with pytest.raises(CheckpointError, match=r"does not match its hash.*now half loaded"):
        checkpoints.resume()
    with pytest.raises(CheckpointError, match="a failed resume left half loaded"):
        checkpoints.save(2)


def test_damage_that_shows_only_while_loading_still_gives_the_older_checkpoint(bucket, monkeypatch):
    monkeypatch.setattr(snapshot, "AHEAD", 0)
    with bucket.checkpoints(model := Filled(1, size=70_000)) as checkpoints:
        checkpoints.save(1)
        model.fill(2)
        checkpoints.save(2)
        bucket.flip(bucket.find(2, "model.safetensors"), -1)
        with pytest.warns(StepwellWarning, match="resuming from checkpoint-1"):
            assert checkpoints.resume() == model.value == 1


def test_a_save_makes_as_many_requests_late_in_a_run_as_early(bucket):
    counts = []
    with bucket.checkpoints(Filled(), keep=1, keep_every=2) as checkpoints:
        for step in range(2, 12, 2):
            bucket.proxy.requests.clear()
            checkpoints.save(step)
            counts.append(len(bucket.proxy.requests))
            listed = [path for _, path in bucket.proxy.requests if "list-type" in path]
    assert len(set(counts[1:])) == 1
    assert all("checkpoint-10" in path for path in listed)


@given(st.lists(st.sampled_from([0, 1, 300, 2**16, 2**16 + 1, 2**18, LONGEST + 5]), max_size=6))
def test_chunks_cover_a_file_whatever_its_blocks(lengths):
    recorder, blocks = Recorder(), [bytes([n]) * length for n, length in enumerate(lengths)]
    data = b"".join(recorder.passing(blocks))
    found = Chunks(recorder.record())
    assert (data == b"".join(blocks), found.bounds[-1]) == (True, len(data))
    for index, (start, stop) in enumerate(itertools.pairwise(found.bounds)):
        assert stop - start <= LONGEST
        assert found.matches(index, data[start:stop])
        assert not found.matches(index, data[start:stop] + b"x")


@pytest.mark.parametrize("bucket", ["moto"], indirect=True)
@pytest.mark.parametrize("deletable", [False, True])
def test_folders_that_outlast_their_files_count_as_none(bucket, monkeypatch, deletable):
    """As under Azure's hierarchical namespace, which no emulator has."""
    folders, real = set(), dict(vars(Bucket))

    def write(self, key, *rest):
        folders.update(map(str, Path(key).parents))
        real["write"](self, key, *rest)

    def delete(self, keys):
        folders.difference_update(keys if deletable else ())
        real["delete"](self, keys)

    def children(self, key):
        listing = real["children"](self, key)
        kept = {Path(each).name for each in list(folders) if str(Path(each).parent) == key}
        return listing._replace(folders=sorted({*listing.folders, *kept}))

    for method in (write, delete, children):
        monkeypatch.setattr(Bucket, method.__name__, method)
    assert bucket.save(1, 2, 3, keep=1).resume() == (3, 3)
    assert [info.step for info in bucket.call(stepwell.inspect_checkpoints)] == [3]
    assert any("checkpoint-1" in each for each in folders) != deletable
