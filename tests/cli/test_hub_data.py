"""A Hub name as `--data`, with the real client and a small Hub on the loopback interface."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest

COMMIT = "a" * 40
CARD = """---
configs:
- config_name: en
  data_files: [{split: train, path: en-train.jsonl}, {split: test, path: en-test.jsonl}]
- config_name: fr
  data_files: [{split: train, path: fr-train.jsonl}]
---
"""
FILES = {"README.md": CARD} | {
    f"{name}.jsonl": json.dumps({"id": 1, "text": name * 9}) + "\n"
    for name in ("en-train", "en-test", "fr-train")
}

CLIENT = """
import json, sys, datasets
from stepwell import StepwellError
from stepwell.cli.train.corpus import Corpus
from stepwell.cli.train.sources import find

datasets.config.USE_PARQUET_EXPORT = False  # that service has a host of its own

def read(name, config, split, column):
    try:
        return ["".join(text) for text in Corpus(name, find(name, config, split), column)]
    except StepwellError as error:
        return str(error)

print(json.dumps([read(*request) for request in json.loads(sys.argv[1])]))
"""


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        name, headers, body = path.rpartition("/")[2], {"X-Repo-Commit": COMMIT}, None
        entries = [
            {"type": "file", "path": name, "size": len(text), "oid": COMMIT}
            for name, text in FILES.items()
        ]
        if "/datasets/some/notes" not in path:
            headers = {"X-Error-Code": "RepoNotFound"}
        elif "/resolve/" in path and name in FILES:
            body = FILES[name]
            headers["ETag"] = hashlib.sha1(body.encode()).hexdigest()
        elif "/paths-info/" in path or path.endswith(f"/tree/{COMMIT}"):
            body = json.dumps(entries)
        elif "/resolve/" in path or "/tree/" in path:
            headers["X-Error-Code"] = "EntryNotFound"
        else:
            body = json.dumps({"id": "some/notes", "sha": COMMIT})
        self.send_response(404 if body is None else 200)
        for key, value in {**headers, "Content-Length": len(body or "")}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write((body or "").encode())

    do_HEAD = do_POST = do_GET


@pytest.mark.slow
def test_a_hub_dataset_is_fetched_once_and_then_read_offline(tmp_path):
    def client(*requests, offline):
        env = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        env |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_TOKEN": "hf_test"}
        env |= {"HF_HOME": str(tmp_path / "hf"), "HF_HUB_OFFLINE": str(int(offline))}
        env |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_XET": "1", "no_proxy": "127.0.0.1"}
        command = [sys.executable, "-c", CLIENT, json.dumps(requests)]
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    good = [("some/notes", "en", None, None), ("some/notes", "en", "test", None)]
    bad = {
        ("some/notes", None, None, None): "['en', 'fr'] (choose with --data-config)",
        ("some/notes", "en", "dev", None): "no split 'dev', only 'train', 'test'",
        ("some/notes", "en", None, "body"): "some/notes: there is no 'body', only 'id', 'text'",
        ("some/other", None, None, None): "doesn't exist on the Hub",
    }
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            train, test, *errors = client(*good, *bad, offline=False)
        finally:
            server.shutdown()
    assert [train, test] == client(*good, offline=True) == [["en-train" * 9], ["en-test" * 9]]
    for error, message in zip(errors, bad.values(), strict=True):
        assert message in error
