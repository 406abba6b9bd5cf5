"""Stores as they really behave: down for a while, without locks, and with keys in a profile."""

import fcntl
import itertools
import os
import time
from pathlib import Path

import pytest
import stores
import writers
from writers import Filled

import stepwell
from stepwell import CheckpointError, StepwellWarning
from stepwell.checkpoint.stores import client


def with_default_retries(bucket):
    del bucket.options["storage_options"]["retry_config"]
    return bucket


@pytest.mark.slow
@pytest.mark.parametrize("fault", [503, "lose"])
def test_a_save_outlasts_obstores_own_retries(bucket, fault):
    with with_default_retries(bucket).checkpoints(Filled(7)) as checkpoints:
        checkpoints.save(1)
        end = time.monotonic() + 15
        with bucket.obeying(lambda *request: fault if time.monotonic() < end else None):
            checkpoints.save(2)
    assert bucket.resume() == (2, 7)


def test_requests_are_repeated_for_over_five_minutes_and_no_longer(monkeypatch):
    class Clock:
        now = 0

        def monotonic(self):
            return self.now

        def sleep(self, seconds):
            self.now += seconds

    def busy():
        raise OSError("Server returned non-2xx status code: 503 Service Unavailable")

    options = stores.s3_options(9)  # no request is sent
    del options["retry_config"]
    monkeypatch.setattr(client, "time", clock := Clock())
    with pytest.raises(CheckpointError, match="503"):
        client.Bucket("s3://runs", options)._request("write", "key", busy)
    assert 300 < clock.now < 360


def test_a_background_run_trains_through_an_outage_and_saves_after_it(bucket):
    options = {"every": 2, "background": True, "outage_seconds": 3600}
    with bucket.checkpoints(model := Filled(), **options) as checkpoints:
        checkpoints.save_if_due(1)
        with bucket.obeying(lambda *_: 503), pytest.warns(StepwellWarning, match="goes on"):
            for step in range(2, 8):
                checkpoints.save_if_due(step)
        model.fill(8)
        checkpoints.save_if_due(8)
    assert bucket.resume() == (8, 8)


@pytest.mark.filterwarnings("ignore:the run goes on")
def test_a_background_run_stops_after_the_stated_time_without_a_commit(bucket):
    with bucket.checkpoints(Filled(), every=1, background=True, outage_seconds=1) as checkpoints:
        checkpoints.save(1)
        checkpoints.wait()
        began = time.monotonic()
        with bucket.obeying(lambda *_: 503), pytest.raises(CheckpointError, match="503"):
            for step in itertools.takewhile(lambda n: n < 10_000, itertools.count(2)):
                checkpoints.save_if_due(step)
        assert time.monotonic() - began >= 1


def test_a_mount_without_locks_has_a_lease(disk, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", writers.no_locks)
    disk.options["lease_seconds"] = 2
    ours, theirs = writers.CONTEXT.Pipe()
    with writers.process(writers.hold_without_locks, disk.root, disk.options, theirs):
        ours.send(1)
        assert ours.poll(60)
        assert ours.recv() is None
        with pytest.raises(CheckpointError, match="another process is saving"):
            disk.save(2)
    assert disk.save(2).folders() == ["checkpoint-1", "checkpoint-2"]


def test_the_lock_is_on_a_file_as_nfs_needs(disk, monkeypatch):
    locked, flock = [], fcntl.flock

    def watched(descriptor, how):
        locked.append((os.fstat(descriptor).st_ino, fcntl.fcntl(descriptor, fcntl.F_GETFL) & 3))
        flock(descriptor, how)

    monkeypatch.setattr(fcntl, "flock", watched)
    with disk.checkpoints(Filled()) as checkpoints:
        checkpoints.save(1)
        assert locked == [(Path(disk.root, ".lock").stat().st_ino, os.O_RDWR)]
    assert not Path(disk.root, ".lock").exists()


@pytest.mark.parametrize("by_option", [False, True])
def test_an_aws_profile_gives_the_keys_the_region_and_the_endpoint(
    bucket, tmp_path, monkeypatch, by_option
):
    endpoint = bucket.options["storage_options"]["endpoint"]
    (tmp_path / "config").write_text(
        f"[profile lab]\nregion = us-east-1\nendpoint_url = {endpoint}"
    )
    keys = f"aws_access_key_id = {stores.KEY}\naws_secret_access_key = {stores.SECRET}"
    (tmp_path / "credentials").write_text(f"[lab]\n{keys}")
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    if not by_option:
        monkeypatch.setenv("AWS_PROFILE", "lab")
    options = {"profile": "lab"} if by_option else {}
    found = client.completed(bucket.root, options)  # so that no request goes anywhere else
    assert (found["endpoint"], "credential_provider" in found) == (endpoint, True)
    bucket.options["storage_options"], signers = options, set()
    with bucket.obeying(lambda method, path, headers: signers.add(headers["Authorization"])):
        assert bucket.save(3).resume() == (3, 3)
    assert all(f"Credential={stores.KEY}/" in each for each in signers)
    with pytest.raises(CheckpointError, match="ProfileNotFound"):
        stepwell.Checkpoints(bucket.root, {}, storage_options={"profile": "absent"})


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({"endpoint": "127.0.0.1:9"}, "endpoint is no URL"),
        ({"access_key_id": "key\n"}, "access_key_id has a line break"),
        ({"endpont": "x"}, "endpont"),
        ({"client_options": "fast"}, "client_options"),
        ({"retry_config": 3}, "retry_config"),
    ],
)
def test_a_bad_option_is_named(option, message):
    with pytest.raises(CheckpointError, match=message):
        stepwell.Checkpoints(stores.new_url(), {}, storage_options=stores.s3_options(9) | option)
