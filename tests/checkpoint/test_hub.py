"""The real client, against as much of the Hub's API as an upload needs, on loopback."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import stores
import torch
from huggingface_hub import constants
from integrations.test_trainer import trainer
from safetensors.torch import load
from transformers.trainer import hf_api

from stepwell import CheckpointError, Checkpoints, Hub, ScheduleFreeAdamW, StepwellWarning
from stepwell.integrations.transformers import Trainer

PUSHING = {"push_to_hub": True, "hub_model_id": "me/model", "hub_token": "hf_made_up"}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        status, answer = 200, {}
        if self.path == "/api/repos/create":
            status = 409 if server.created or server.is_public else 200
            server.created.append(json.loads(body))
            answer = {"url": f"{server.url}/me/model"}
        elif self.path == "/api/validate-yaml":  # the Trainer's model card
            pass
        elif "/branch/" in self.path:
            server.branches.add(self.path.rpartition("/")[2])
        elif "/preupload/" in self.path:
            files = json.loads(body)["files"]
            answer["files"] = [{**f, "uploadMode": "regular", "shouldIgnore": False} for f in files]
        elif (server.arrived.set() or server.gate.wait(60)) and server.failures:
            server.failures -= 1
            status, answer = 400, {"error": "try again"}
        else:
            lines = [json.loads(line) for line in body.splitlines()]
            files = [line["value"] for line in lines if line["key"] == "file"]
            contents = {file["path"]: base64.b64decode(file["content"]) for file in files}
            server.commits.append((self.path.rpartition("/")[2], contents))
            server.files -= {
                each["value"]["path"] for each in lines if each["key"] == "deletedFile"
            }
            server.files |= contents.keys()
            answer = {"commitUrl": f"{server.url}/me/model/commit/0", "commitOid": "0" * 40}
        self.answer(status, answer)

    def do_GET(self):
        if "/tree/" in self.path:
            listed = [{"type": "file", "path": n, "size": 1, "oid": "0"} for n in self.server.files]
            self.answer(200, listed)
        else:
            self.answer(200, {"id": "me/model", "private": not self.server.is_public})

    def answer(self, status, answer):
        content = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.created, server.branches, server.commits, server.failures = [], set(), [], 0
        server.is_public, server.gate = False, threading.Event()
        server.files, server.arrived = set(), threading.Event()
        server.gate.set()
        server.hub = lambda **more: Hub(
            "me/model", token="t", endpoint=server.url, backoff=0, **more
        )
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(hf_api(), "endpoint", server.url)  # the Trainer's client is made once
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_uploads_retry_and_slow_ones_keep_only_the_newest_waiting(
    server, new_run, tmp_path, on_disk
):
    server.gate.clear()
    server.failures = 1
    run = new_run(keep=1, hub=server.hub(revision="run-1")).save_at(1)
    assert server.arrived.wait(60)
    run.save_at(2, 3, 4, 5)
    assert on_disk() == ["checkpoint-1", "checkpoint-5"]
    weights = [(tmp_path / name / "model.safetensors").read_bytes() for name in on_disk()]
    server.gate.set()
    run.checkpoints.close()
    assert server.commits == [("run-1", {"model.safetensors": each}) for each in weights]
    assert (on_disk(), server.branches) == (["checkpoint-5"], {"run-1"})
    assert all(each.get("private") or each["visibility"] == "private" for each in server.created)


def test_an_upload_that_keeps_failing_is_a_warning_unless_it_is_the_last(server, new_run):
    server.failures = 2
    run = new_run(hub=server.hub(attempts=2), background=True).save_at(1)
    with pytest.warns(StepwellWarning, match="checkpoint-1 is saved, but not uploaded"):
        run.checkpoints.wait()
    run.save_at(2).checkpoints.close()
    assert len(server.commits) == 1
    server.failures = 99
    with (
        pytest.warns(StepwellWarning),
        pytest.raises(CheckpointError, match="checkpoint-3 is saved"),
    ):
        run.save_at(3).checkpoints.close()


def test_an_upload_replaces_older_weights_and_nothing_else(server, new_run):
    theirs = {"README.md", "onnx/model.safetensors", "checkpoint-1/model.safetensors"}
    older = {
        "model-00001-of-00002.safetensors",
        "model.safetensors.index.json",
        "pytorch_model.bin",
    }
    server.files = theirs | older | {"adapter_config.json"}
    new_run(hub=server.hub()).save_at(1).checkpoints.close()
    assert server.files == theirs | {"model.safetensors"}


def test_a_schedule_free_run_uploads_its_average(server, tmp_path):
    model = torch.nn.Linear(4, 4)
    optimizer = ScheduleFreeAdamW(model.parameters(), lr=0.1, backend="reference")
    for _ in range(3):
        model(torch.randn(4)).sum().backward()
        optimizer.step()
    state = {"model": model, "optimizer": optimizer}
    with Checkpoints(tmp_path, state, hub=server.hub(strategy="checkpoint")) as checkpoints:
        checkpoints.save(3)
    files = server.commits[0][1]
    weights = [load(files[f"{at}model.safetensors"])["weight"] for at in ("", "last-checkpoint/")]
    torch.testing.assert_close(weights, [optimizer.average(model.weight), model.weight])
    assert not torch.allclose(*weights)


def test_at_the_end_only_the_last_goes_up(server, new_run):
    run = new_run(hub=server.hub(strategy="end"))
    with run.checkpoints as checkpoints:
        run.save_at(1, 2).checkpoints.wait()
        assert not server.commits
    last = (checkpoints.root / "checkpoint-2/model.safetensors").read_bytes()
    assert server.commits == [("main", {"model.safetensors": last})]


def test_an_uploaded_checkpoint_resumes(server, new_run, tmp_path):
    new_run(hub=server.hub(strategy="checkpoint")).save_at(4).checkpoints.close()
    for name, content in server.commits[0][1].items():
        (tmp_path / "download" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "download" / name).write_bytes(content)
    assert new_run().checkpoints.resume(tmp_path / "download/last-checkpoint") == 4


def test_a_checkpoint_in_a_bucket_is_uploaded_as_a_plain_folder(server, new_run, tmp_path):
    with stores.moto() as port:
        options = {
            "storage_options": stores.s3_options(port),
            "hub": server.hub(strategy="checkpoint"),
        }
        new_run(stores.new_url(), **options).save_at(4).checkpoints.close()
    for name, content in server.commits[0][1].items():
        (tmp_path / "download" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "download" / name).write_bytes(content)
    assert (tmp_path / "download/last-checkpoint/model.safetensors").is_file()
    assert new_run().checkpoints.resume(tmp_path / "download/last-checkpoint") == 4


def test_placeholders_are_not_uploaded(server, tmp_path):
    model = torch.nn.Linear(2, 2)
    model.weight.data = torch.empty(0)
    with (
        pytest.warns(StepwellWarning),
        pytest.raises(CheckpointError, match="placeholders for weight"),
        Checkpoints(tmp_path, {"model": model}, hub=server.hub()) as checkpoints,
    ):
        checkpoints.save(1)
    assert not server.created


def test_a_public_repository_gets_nothing_unless_that_was_asked_for(server, new_run, tmp_path):
    server.is_public = True
    with pytest.warns(StepwellWarning), pytest.raises(CheckpointError, match="me/model is public"):
        new_run(tmp_path / "a", hub=server.hub()).save_at(1).checkpoints.close()
    with pytest.raises(CheckpointError, match="hub_private_repo=False"):
        trainer(Trainer, tmp_path / "b", arguments=PUSHING)
    assert not server.commits
    new_run(tmp_path / "c", hub=server.hub(private=False)).save_at(1).checkpoints.close()
    assert len(server.commits) == 1


def test_the_trainer_pushes_in_private_and_writes_its_token_nowhere(server, tmp_path):
    run = trainer(Trainer, tmp_path, arguments=PUSHING)
    run.train()
    run.push_to_hub()
    assert all(each.get("private") or each["visibility"] == "private" for each in server.created)
    assert "training_args.bin" in server.commits[-1][1]
    written = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    pushed = [content for _, files in server.commits for content in files.values()]
    assert not any(b"hf_made_up" in content for content in written + pushed)
    assert torch.load(tmp_path / "training_args.bin", weights_only=False).hub_token is None
    assert run.args.hub_token == "hf_made_up"


def test_bad_settings_are_named():
    with pytest.raises(CheckpointError, match="did you mean 'every_save'"):
        Hub("me/model", strategy="every-save")
    with pytest.raises(CheckpointError, match="cannot name a repository"):
        Hub("a/b/c")
